import gc
import html
import json
import re
import time
import weakref

import pytest

import workbench as wb
from workbench.ui import Results


def small(folder, **changes):
    layers = {"num_hidden_layers": 1}
    base = wb.Config(model_overrides=layers, max_steps=2, pairs_per_step=2, rounds=0, output_dir=folder)
    return base.replace(**changes)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    made = wb.Workbench(small(tmp_path_factory.mktemp("study")), packing=[True, False])
    made._bar.run_button.click()
    made.wait(300)
    return made


def press(results, text):
    next(
        child for child in (results._choose, *results._actions.children) if getattr(child, "description", "") == text
    ).click()
    results.wait(120)


def test_run_hands_the_study_to_the_notebook_and_shows_findings(bench):
    assert [run.config["packing"] for run in bench.study] == [True, False]
    assert "2 of 2 runs are complete" in bench._bar.status.value
    assert "<table" in bench.results._body.value and "<img" in bench.results._body.value
    assert not bench.running


def test_run_reuses_saved_runs_unless_asked_not_to(bench):
    again = wb.Workbench(bench.config)
    assert again.run().wait(300)[0] == bench.study[0]
    again._bar.fresh.value = True
    assert again.run().wait(300)[0] != bench.study[0]
    assert len(again.history) == 2


def test_an_error_is_shown_and_loses_nothing(bench):
    again = wb.Workbench(bench.config)
    study = again.run().wait(300)
    again.controls.form.update({"data": ["missing.jsonl"]})
    with pytest.raises(wb.InputError):
        again.run().wait(300)
    assert "missing.jsonl" in again._bar.error.value
    assert again.study is study and again.results.study is study


def test_the_copied_python_runs_the_same_study(bench):
    bench._code.toggle()
    namespace = {}
    exec(html.unescape(re.search("<pre.*?>(.*)</pre>", bench._code.value, re.DOTALL)[1]), namespace)
    assert [run.key for run in namespace["study"]] == [run.key for run in bench.study]


def test_only_the_tab_in_view_is_drawn_and_every_tab_draws(bench):
    results = Results(bench.study)
    results.wait(120)
    assert list(results._view.parts) == [("findings", ""), ("step_time", "")]
    for index in range(1, len(results._tabs.titles)):
        before = dict(results._view.parts)
        results._tabs.selected_index = index
        results.wait(120)
        new = [html for part, html in results._view.parts.items() if part not in before]
        assert new and all(html in results._body.value for html in new)
        assert "bench-error" not in results._body.value


def test_the_baseline_and_the_runs_shown_reach_the_exports(bench):
    results, second = Results(bench.study, panels=["findings"]), bench.study[1]
    results._baseline.value = second.id
    assert [row.baseline for row in results.view.comparisons] == [second, second]
    press(results, "Runs: 2 of 2")
    results._chip_row.children[0].value = False
    press(results, "Export CSV")
    assert len(next(bench.study.folder.glob("table-1-of-*-runs-*-against-1.csv")).read_text().splitlines()) == 2
    press(results, "Export trace")
    assert json.loads((bench.study.folder / f"packing-off-{second.id}.trace.json").read_text())["traceEvents"]


def test_runs_without_a_folder_export_beside_the_users_files(bench, tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    press(Results(wb.Study(bench.study.runs), panels=["findings"]), "Export CSV")
    assert (tmp_path / "table.csv").read_text() == "mine" and "step_seconds" in (tmp_path / "table-2.csv").read_text()


def test_one_panel_stands_alone(bench):
    results = Results(bench.study, panels=["step_time"])
    results.wait(120)
    assert results._body.value.count("<img") == 1
    with pytest.raises(wb.InputError, match="step_time"):
        Results(bench.study, panels=["step_times"])


def test_stop_keeps_what_is_finished(tmp_path):
    bench = wb.Workbench(small(tmp_path), max_steps=[2, 5000]).run()
    while "Training 2 of 2" not in (status := bench._bar.status.value) or "<polyline" not in status:
        assert bench.running
        time.sleep(0.02)
    bench._bar.stop_button.click()
    assert [run.status for run in bench.wait(300)] == ["ok", "stopped"]
    assert "Stopped" in bench._bar.status.value and "1 of 2" in bench._bar.status.value


@pytest.mark.slow
def test_time_more_goes_on_with_the_study_on_screen(tmp_path):
    bench = wb.Workbench(small(tmp_path, rounds=None, timing_seconds=0.001, resolution=0.99), stall_seconds=[600, 601])
    with pytest.raises(wb.InputError, match="press Run first"):
        bench.time_more()
    assert bench._bar.more.disabled
    before = bench.run().wait(300)
    assert before.undecided and not bench._bar.more.disabled
    bench.controls.form.update({"seed": [1]})  # which belongs to the next study
    with pytest.raises(wb.InputError, match="timing_seconds"):
        bench.time_more(-1)
    bench._bar.more.click()
    after = bench.wait(300)
    assert (after.runs, after.undecided, bench.history) == (before.runs, [], [after])
    assert bench.results.study is after and bench._bar.more.disabled


@pytest.mark.slow
def test_time_more_does_not_train_a_failed_run_again(tmp_path):
    base = small(tmp_path, max_grad_norm=0, max_steps=5)
    bench = wb.Workbench(base, learning_rate=[1e-3, 2e-3, 1e30])
    before = bench.run().wait(300)
    assert [run.status for run in before] == ["ok", "ok", "failed"]
    assert bench.time_more(1).wait(300).runs == before.runs


def test_a_closed_workbench_lets_go_of_its_results():
    bench = wb.Workbench(wb.Config(model="tiny-dense", max_steps=1, pairs_per_step=1, rounds=0))
    study = weakref.ref(bench.run().wait())
    bench.controls._planning.wait()
    bench.controls.drawing.wait()
    bench.close()
    del bench
    deadline = time.monotonic() + 10  # its threads are still on their way out
    while study() is not None and time.monotonic() < deadline:
        gc.collect()
    assert study() is None
