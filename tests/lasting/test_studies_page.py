import pytest

import workbench as wb
from support import until
from workbench.results import listing

BASE = wb.Config(model="tiny-dense", model_overrides={"num_hidden_layers": 1}, pairs_per_step=2, max_steps=2, rounds=0)


@pytest.fixture
def closing():
    """Takes widgets, which are closed after the test. So is any study that is still running."""
    made = []
    yield lambda widget: made.append(widget) or widget
    for widget in made:
        widget.close()
    for study in listing.studies():
        wb.stop(study.folder)


def rows(page):
    page.wait(120)
    return {row.study.name: row for row in page._list.children}


def press(page, name, button):
    rows(page)[name]._buttons[button].click()
    page.wait(120)


def test_studies_are_opened_and_compared_oldest_first(closing):
    old, new = (wb.ablate(BASE.replace(study_name=name), packing=[True, False], fresh=True) for name in ("old", "new"))
    page = closing(wb.ui.Studies())
    assert list(rows(page)) == ["new", "old"] and page._compare.disabled
    press(page, "new", "Open")
    assert page.study.runs == new.runs
    for row in rows(page).values():
        row.tick.value = True
    page._compare.click()
    page.wait(120)
    assert page.study.runs == old.runs + new.runs and "old" in page.study.labels[0] and "new" in page.study.labels[2]
    assert "<table" in page._snapshot.html and "Finished" in page._snapshot.html

    page._root.value = "nowhere"
    page.wait(120)
    assert "nowhere is not a folder" in page._message.value and not rows(page)


def test_edit_puts_a_saved_study_into_the_controls_where_it_can_grow(closing):
    saved = wb.ablate(BASE, beta=[0.1, 0.2], packing=[True, False], design="one-at-a-time")
    wb.ablate([BASE.replace(study_name="list", seed=seed, beta=seed) for seed in (1, 2)])
    bench = closing(wb.Workbench())
    assert not rows(bench.studies)  # none is running
    bench._page_turner.click()
    press(bench.studies, "list", "Edit")
    assert "a list of Configs" in bench.studies._message.value
    press(bench.studies, saved.folder.name, "Edit")
    assert (bench.axes, bench.design) == ({"beta": [0.1, 0.2], "packing": [True, False]}, "one-at-a-time")
    bench.controls.form.update({"beta": [0.1, 0.2, 0.3]})
    grown = bench.run().wait(300)
    assert (grown.folder, len(grown)) == (saved.folder, 4) and {*saved.runs} < {*grown.runs}


def test_another_ready_made_study_takes_the_last_results_off_the_screen(closing):
    bench = closing(wb.Workbench(BASE.replace(study_name="mine")))
    study = bench.run().wait(300)
    assert bench.results.study is study and "<table" in bench._snapshot.html
    bench._recipe.value = "fusions"
    bench.results.wait(120)
    assert not bench.results.study and not bench._bar.status.value and not bench._snapshot.html
    assert bench.history == [study] and bench.config.study_name is None


@pytest.mark.slow
def test_a_detached_run_gives_the_widget_its_study_and_goes_on_when_the_widget_is_closed(closing):
    bench = closing(wb.Workbench(BASE, tensor_parallel_degree=[1, 3]))
    study = bench.run(detach=True).wait(300)
    assert [run.status for run in study] == ["ok"] and "Not run" in study.notices[0]
    assert "Finished" in bench._bar.status.value and (study.folder / "detached.log").exists()

    bench.controls.form.update({"max_steps": [10**5]})
    bench.run(detach=True)
    until(lambda: "<polyline" in bench._bar.status.value)
    assert not bench.results.study  # which was the study before
    bench.close()
    until(lambda: not bench.running)
    step = listing.studies()[0].progress.step
    until(lambda: listing.studies()[0].progress.step > step + 20)
