"""A report's title, notes, names and sections, and how they stay with the study."""

import re

import pytest

import workbench as wb
from workbench import plots
from workbench.api.results import as_study
from workbench.report.notes import notes_html
from workbench.results import store
from workbench.ui import exports

WRITING = {"title": "Which <dispatcher>?", "notes": "We **ship** it.", "sections": ["method", "Findings"]}


@pytest.fixture
def saved(make, tmp_path):
    """Three runs in a folder, named as the store names them."""
    for place, name in enumerate("abc"):
        run = make({"dispatch": name}, sent=10, key=name * 16, order=[0, place])
        store.write_run(tmp_path / "study", run.model_copy(update={"id": store.name_run(run.key, "first")}))
    return wb.load(tmp_path / "study")


def headings(path):
    return re.findall(r"<h[12].*?>(.*?)</h", path.read_text())


def test_what_the_author_gives_is_in_the_report_and_stays_with_the_study(saved):
    view = saved.select([1])
    page = saved.report("first.html", names={"b": "Ours"}, **WRITING)
    assert headings(page) == ["Which &lt;dispatcher&gt;?", "Notes", "Method", "Findings"]
    assert "We <strong>ship</strong> it." in page.read_text() and 'href="#run-' not in page.read_text()
    assert (saved.labels, view.labels) == (["a", "Ours", "c"], ["Ours"])

    again = wb.load(saved.folder)
    assert again.report("second.html").read_text() == page.read_text()
    assert again["Ours"] == again["b"] == saved[1]
    again.annotate(names={"b": "Ours"})  # as when its cell is run again
    again.annotate(title="", names={"Ours": "", 2: "Theirs"})
    latest = wb.load(saved.folder)
    assert (latest.labels, latest.authored.notes) == (["a", "b", "Theirs"], WRITING["notes"])
    assert headings(latest.report())[0] == "tiny-moe: dispatch"


def test_a_report_opens_with_the_decision_and_two_panels_and_repeats_neither(trained, timed):
    runs = [trained({"dispatch": name}, sent=sent) for name, sent in [("a", 9), ("b", 5)]]
    page = timed({runs[0]: [2, 2.1, 2, 2.1, 2], runs[1]: [1] * 5}).report(notes="Mine").read_text()
    marks = ['class="decision">Use b', 'alt="Volume by purpose', 'alt="Step time by phase', "<p>Mine", "<table"]
    assert [page.count(mark) for mark in marks] == [1] * 5
    assert sorted(marks, key=page.index) == marks


def test_panels_and_sections_with_nothing_to_show_are_left_out(make):
    forecast = wb.forecast(wb.Config(ranks=2), lengths=(8, 4, 4))[0]
    gone = wb.Study([forecast.model_copy(update={"given": forecast.given | {"model": "./gone"}})])
    assert plots.scaling_curve.applies(gone)
    page = gone.report(sections=["Routing", "Forecast", "Memory"])
    assert headings(page)[1:] == ["Memory"] and "nothing to show" not in page.read_text()


def test_a_continued_study_keeps_its_names(tmp_path):
    base = wb.Config(model="tiny-dense", max_steps=1, pairs_per_step=1, rounds=0, output_dir=tmp_path / "study")
    wb.ablate(base, beta=[0.1]).annotate(title="Betas", names=["usual"])
    grown = wb.ablate(base, beta=[0.1, 0.5])
    assert (grown.labels, grown.authored.title) == (["usual", "beta=0.5"], "Betas")


def test_a_name_is_of_one_run_even_if_that_is_made_again(saved):
    saved.annotate(names={"a": "Ours"})
    repeat = saved[0].model_copy(update={"id": store.name_run(saved[0].key, "again")})
    store.write_run(saved.folder, repeat)
    afresh = as_study(wb.Study([repeat, saved[1]], folder=saved.folder))
    assert afresh.labels == ["a", "b"] and wb.load(saved.folder)["Ours"] == saved[0]
    afresh.annotate(names={0: "Ours"})
    assert wb.load(saved.folder)["Ours"] == repeat
    assert exports.table(afresh).path != exports.table(wb.load(saved.folder)).path == saved.folder / "table.csv"


def test_two_notebooks_do_not_undo_each_others_writing(saved):
    other = wb.load(saved.folder)
    saved.annotate(title="Mine", names={0: "first"})
    other.annotate(notes="Yours", names={1: "second"})
    both = wb.load(saved.folder)
    assert (both.authored.title, both.authored.notes, both.labels) == ("Mine", "Yours", ["first", "second", "c"])


def test_a_sum_keeps_the_names_and_saves_nothing(saved, make):
    saved.annotate(title="Of three", names={0: "first"})
    both = wb.Study([make({"dispatch": "d"})]) + saved[0]
    assert (both.labels, (saved + both).authored.title) == (["d", "first"], "")
    assert headings(both.report(title="Of two", names=["x", "y"], sections=[])) == ["Of two"]
    assert wb.load(saved.folder).authored == saved.authored


def test_a_folder_that_cannot_be_written_still_gives_its_report(saved, tmp_path):
    (tmp_path / "file").write_text("")
    saved.folder = tmp_path / "file" / "study"  # as unwritable for root as for anyone
    with pytest.warns(UserWarning, match="were not saved"):
        assert headings(saved.report(title="Mine", sections=[])) == ["Mine"]


def test_a_damaged_file_is_named_and_is_not_written_over(saved):
    (saved.folder / "authored.json").write_text('{"notes": "half')
    study = wb.load(saved.folder)
    assert len(study) == 3 and "authored.json is damaged" in study.notices[0]
    with pytest.warns(UserWarning, match="were not saved"):
        study.annotate(title="Mine")
    assert (saved.folder / "authored.json").read_text() == '{"notes": "half'


@pytest.mark.parametrize(
    "bad",
    [{"notes": 3}, {"names": {7: "x"}}, {"names": {0: "b"}}, {"names": {0: 1}}, {"names": ["x"]}, {"sections": [None]}],
    ids=repr,
)
def test_bad_input_changes_nothing(saved, tmp_path, bad):
    with pytest.raises(wb.InputError) as refusal:
        saved.report(title="Mine", **bad)
    assert [refusal.value.field] == list(bad)
    assert saved.authored.title == "" and not [*tmp_path.glob("*.html"), *saved.folder.glob("*.json")]


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("<script>alert(1)</script>", "<p>&lt;script&gt;alert(1)&lt;/script&gt;</p>"),
        ("a <img src=x onerror=y>", "<p>a &lt;img src=x onerror=y&gt;</p>"),
        ("[a](javascript:alert(1))", "<p>[a](javascript:alert(1))</p>"),
        ("![<b>](https://example.org/a.png)", '<p><a href="https://example.org/a.png">&lt;b&gt;</a></p>'),
        ("![a](data:image/png;base64,AA==)", '<p><img src="data:image/png;base64,AA==" alt="a" /></p>'),
        ("# Why", "<h3>Why</h3>"),
    ],
)
def test_notes_run_nothing_and_fetch_nothing(markdown, expected):
    assert notes_html(markdown).strip() == expected
