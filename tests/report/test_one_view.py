"""A run has one name and one set of numbers, wherever it is shown and whatever is shown beside it."""

import csv
import html
import io
import itertools
import json
import pickle
import re
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from matplotlib.text import Text

import workbench as wb
from workbench import plots
from workbench.plots import _captions
from workbench.results import reopen, store
from workbench.results.phrases import amount
from workbench.results.reproduce import python_source, shell_command
from workbench.results.rounds import Round
from workbench.results.run import PHASES
from workbench.results.tables import to_csv
from workbench.results.timing import Timing
from workbench.results.trace import chrome_trace
from workbench.runner.plan import DESIGNS, variants

AXES = {
    "dispatch": ["allgather", "alltoallv"],
    "beta": [0.1, 0.5],  # which changes the mathematics
    "use_fused_head_and_loss_fn": [False, True],
    "data": [f"/a/long/way/down/in/the/file/system/{folder}/of/the/team/pairs.jsonl" for folder in "ab"],
}
NAMES = [
    "Ours",
    "a <b>bold</b> & “quoted” one",
    "=1+1",
    "ours, again",
    "w" * 70 + "1" + "w" * 70,
    "w" * 70 + "2" + "w" * 70,
]


def timing(seconds):
    return Timing(
        seconds=[seconds], tokens=[100], phases=dict.fromkeys((*PHASES, "hidden"), 0.0) | {"forward": seconds}
    )


@st.composite
def ablations(draw, make, name):
    """Its rounds time all finished runs and then only some, and its runs' own steps take other times than those."""
    axes = draw(st.lists(st.sampled_from(list(AXES)), min_size=1, max_size=3, unique=True))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    runs = []
    for values in variants({axis: AXES[axis] for axis in axes}, draw(st.sampled_from(list(DESIGNS)))):
        status = draw(st.sampled_from(["ok"] * 5 + ["failed", "stopped"]))
        made = make(
            values, seconds=rng.uniform(5, 9), sent=int(rng.integers(1, 10**6)), steps=0 if status == "failed" else 2,
            status=status, key=repr(values), config={"output_dir": f"/runs/{name}"},
            mathematics={"beta": values.get("beta")}, parameters=["router"], peak_memory=[int(rng.integers(1, 10**9))],
            arrays={"gradient 1": np.full((1, 4), rng.choice([1.0, 1.0, 1.0, 2.0]))},
        )  # fmt: skip
        runs.append(made)
    true_seconds = {run.id: rng.choice([1, 1.07, 2]) for run in runs if run.status == "ok"}
    entrants = [list(true_seconds)] * draw(st.sampled_from([0, 5, 6])) + [list(true_seconds)[:2]] * draw(
        st.integers(0, 3)
    )
    rounds = [
        Round(id=f"{name}{n}", timings={run: timing(true_seconds[run] * rng.normal(1, 0.03)) for run in timed})
        for n, timed in enumerate(entrants)
    ]
    return wb.Study(runs, rounds)


@st.composite
def views(draw, make):
    """A study of one or two ablations, perhaps with a forecast, against some baseline; and a selection from it."""
    study = draw(ablations(make, "monday"))
    if draw(st.booleans()):
        study += draw(ablations(make, "tuesday"))
    if draw(st.booleans()):
        study += make({"hardware": "h100", "ranks": 64}, sent=7, basis="modelled")
    places = st.integers(0, len(study) - 1)
    named = draw(st.lists(places, unique=True, max_size=len(NAMES)))
    study.annotate(names=dict(zip(named, draw(st.permutations(NAMES)), strict=False)))
    whole = study.select(baseline=draw(st.none() | places))
    return whole, whole.select(sorted(draw(st.sets(places, min_size=1))))


class Cells(NamedTuple):
    label: str
    step_time: str
    speedup: str
    tokens: str
    sent: str
    memory: str
    parity: str


def rows_in(page):
    """By number, the main text of each row's cells."""
    body = re.search(r'<table class="runs".*?<tbody>(.*?)</tbody>', page, re.DOTALL)[1]
    rows = [
        [
            html.unescape(re.sub("<small>.*</small>|<.*?>", "", cell)).strip()
            for cell in re.findall("<td.*?>(.*?)</td>", row)
        ]
        for row in body.split("</tr>")[:-1]
    ]
    return {int(number): Cells(*cells[: len(Cells._fields)]) for number, *cells in rows}


def assert_findings_agree(view, table):
    """Each sentence that compares two runs gives their labels, and the table's ratio and interval."""
    sentences = [sentence.replace("“", "").replace("”", "") for sentence in view.findings()]
    names = {label: re.escape(label.replace("“", "").replace("”", "")) for label in view.whole.labels}
    for sentence in sentences:
        figures = re.search(r"([\d.]+)× (?:faster|slower|the speed)|\(([\d.]+)×, 95%", sentence)
        if not figures:
            continue
        ratios = [
            ratio
            for label, row in table.iterrows()
            if re.search(rf"(^|Use |than |next best, ){names[label]}(:| \(| is | ran | sends )", sentence)
            and re.search(rf"(Keep|than|of|to|against|as) {names[row['baseline']]}[ :,]", sentence)
            for ratio in (row["speedup"], 1 / row["speedup"])
        ]
        assert (figures[1] or figures[2]) in [f"{ratio:.2f}" for ratio in ratios], sentence
    for label in table.index[table["status"] != "ok"][:1]:
        is_told = any(re.match(rf"{names[label]} (failed|was stopped)", sentence) for sentence in sentences)
        assert is_told or any("more failed" in sentence for sentence in sentences)


def assert_panels_agree(view, table):
    columns = {
        plots.step_time: {"clock": "step_seconds"},
        plots.speedups: {"ratio": "speedup", "low": "speedup_low", "high": "speedup_high", "baseline": "baseline"},
        plots.waterfall: {"after": "step_seconds"},
        plots.pareto: {"step_seconds": "step_seconds", "bytes_per_step": "bytes_per_step", "baseline": "baseline"},
        plots.memory: {"largest": "peak_memory_bytes"},
        plots.volume_by_purpose: {"dispatch": "bytes_per_step"},
    }
    assert list(plots.step_time.data(view).index) == list(table.dropna(subset="step_seconds").index)
    for panel, same in columns.items():
        for label, row in panel.data(view).iterrows():
            for own, of_table in same.items():
                expected = table.loc[label, of_table]
                assert row[own] == pytest.approx(np.nan if expected is None else expected, nan_ok=True), (
                    panel.name,
                    own,
                )


@settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_every_screen_and_file_agrees(make, tmp_path, data):
    whole, view = data.draw(views(make))
    table = view.table()
    assert len(set(whole.labels)) == len(whole)

    # Hiding changes nothing about the runs that stay.
    of_whole = list(csv.DictReader(io.StringIO(to_csv(whole))))
    exported = list(csv.DictReader(io.StringIO(to_csv(view))))
    numbers = [whole.runs.index(run) for run in view]
    for number, row in zip(numbers, exported, strict=True):
        assert {name: _as_number(text) for name, text in row.items()} == {
            name: _as_number(text) for name, text in of_whole[number].items()
        }
    assert _captions.styles(view).items() <= _captions.styles(whole).items()

    assert_findings_agree(view, table)
    assert_panels_agree(view, table)

    with mock.patch.object(plots.Panel, "draw_if_any", return_value=None):  # their data is checked above
        report = view.report(tmp_path / "report.html").read_text()
        details = [run._repr_html_() for run in view]
    in_report = rows_in(report)
    assert list(in_report) == numbers
    for number, run, (label, row), line, page in zip(numbers, view, table.iterrows(), exported, details, strict=True):
        cells = in_report[number]
        assert rows_in(page) == {number: cells}
        assert cells.label == label == line["run"].removeprefix("'")
        assert f"<b>#{number}</b> {html.escape(label, quote=False)}\n" in report
        assert "No run has finished" not in page
        if run.status != "failed":
            assert (
                cells.step_time
                == amount(row["step_seconds"], "seconds")
                == amount(float(line["step_seconds"]), "seconds")
            )
            assert cells.sent == amount(row["bytes_per_step"], "bytes")
            assert plots.step_time.data(run)["clock"].to_dict() == {label: row["step_seconds"]}
        if run.status == "ok":
            assert cells.speedup.startswith("baseline" if row["baseline"] == label else f"{row['speedup']:.2f}×")


def _as_number(text):
    """A column of whole numbers is written as floats once one of them is missing."""
    try:
        return float(text)
    except ValueError:
        return text


def test_a_hidden_baseline_remains_the_baseline_and_is_named(trained, timed):
    runs = [trained({"dispatch": name}) for name in "abc"]
    study = timed({run: seconds * np.linspace(1, 1.01, 5) for run, seconds in zip(runs, [4, 2, 1], strict=True)})
    view = study.select([1, 2])
    assert view.table()["speedup"].tolist() == pytest.approx([2, 4])
    assert view.findings()[-1].endswith("Hidden, and still a baseline: a.")
    assert view.standalone().table()["speedup"].tolist() == pytest.approx([1, 2])
    assert study.select([2], baseline=1).table()["speedup"].tolist() == pytest.approx([2])


def test_a_baseline_that_did_not_finish_is_not_claimed(make):
    view = wb.Study([make({"seed": 0}), make({"seed": 1}, status="stopped")]).select(baseline=1)
    assert view.findings()[-1].startswith("seed=1 was chosen as the baseline, but did not finish")
    assert "baseline is the first run" in view.report(sections=["Method"]).read_text()


def test_two_studies_of_the_same_configurations_are_told_apart(trained, timed):
    def study(config, seconds):
        runs = [trained({"dispatch": name}, key=name, config=config) for name in "ab"]
        made = timed({run: own * np.linspace(1, 1.01, 5) for run, own in zip(runs, seconds, strict=True)})
        return wb.Study(runs, [entry.model_copy(update={"id": f"{runs[0].id}-{entry.id}"}) for entry in made.rounds])

    both = study({"output_dir": "/runs/monday"}, [2, 1]) + study({"study_name": "new", "output_dir": "/x"}, [1, 2])
    assert both.labels == ["monday: a", "monday: b", "new: a", "new: b"]
    assert both.table()["study"].tolist() == ["monday", "monday", "new", "new"]
    assert [text.partition(": it is")[0] for text in both.findings()[:2]] == ["Use “monday: b”", "Keep “new: a”"]


def test_a_run_keeps_its_name_when_its_study_is_added_to_another(make):
    def study(name, axis, values, **given):
        return wb.Study(make(given | {axis: value}, config={"output_dir": name}) for value in values)

    seeds, betas = study("seeds", "seed", [0, 1], ranks=4), study("betas", "beta", [1, 2], lora=True)
    betas.annotate(names={1: "Ours"})
    assert (seeds + betas).labels == ["seeds: seed=0", "seeds: seed=1", "betas: beta=1", "Ours"]
    assert (seeds + study("one", "seed", [7], ranks=4)).labels == ["seed=0", "seed=1", "seed=7"]
    seeds.annotate(names={0: "Ours"})
    assert (seeds + betas).labels[::3] == ["seeds: Ours", "betas: Ours"]


def test_a_waterfall_steps_over_hidden_runs(make, timed):
    runs = map(make, variants(dict.fromkeys(["lora", "packing", "recompute"], (False, True)), "cumulative"))
    view = timed({run: [seconds] * 5 for run, seconds in zip(runs, [8, 4, 2, 1], strict=True)}).select([0, 2, 3])
    steps = plots.waterfall.data(view)[["change", "before", "after"]].to_numpy().tolist()
    assert steps == [["+ lora on, packing on", 8, 2], ["+ recompute on", 2, 1]]
    assert [text.get_text() for text in plots.waterfall(view).axes[0].get_yticklabels()] == [
        *view.labels,
        "all changes",
    ]


def test_a_forecast_leaves_the_real_runs_their_names(real):
    big = wb.Config(model="qwen3-30b-a3b", ranks=16, pairs_per_step=64)
    both = real + wb.forecast(big, lengths=(512, 256, 256), dispatch=["allgather", "alltoallv"])
    assert both.labels == [*real.labels, *(f"qwen3-30b-a3b, {name}, 16 ranks, h100 (modelled)" for name in real.labels)]


def test_forecasts_are_named_by_their_lengths_and_routing():
    base = wb.Config(ranks=2)
    both = wb.forecast(base, lengths=(8, 4, 4)) + wb.forecast(base, lengths=(80, 4, 4), routing="skewed")
    assert both.labels == ["8+4+4 tokens, routing=uniform", "80+4+4 tokens, routing=skewed"]


def test_long_labels_are_shortened_once_and_the_long_form_still_finds_the_run(make):
    toggles = ["use_fused_rms_norm", "use_fused_rope", "use_fused_head_and_loss_fn"]
    study = wb.Study(map(make, variants(dict.fromkeys(toggles, (False, True)), "cumulative")))
    assert study.labels[:3] == ["first run", "fused_rms_norm on", "up to fused_rope on"]
    assert study["fused_rms_norm on, fused_rope off, fused_head_and_loss_fn off"] == study[1]
    files = wb.Study(make({"data": path}) for path in AXES["data"])
    assert files.labels == [f"data=…/{folder}/of/the/team/pairs.jsonl" for folder in "ab"]


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("axes", [["packing"], ["use_fused_rms_norm", "use_fused_rope", "use_fused_head_and_loss_fn"]])
def test_a_run_has_its_name_and_columns_before_the_others_have_ended(make, axes, design):
    planned = variants(dict.fromkeys(axes, (False, True)), design)
    runs = [make(values, axes=axes, order=[0, place]) for place, values in enumerate(planned)]
    finished = wb.Study(runs)
    assert len(set(finished.labels)) == len(runs) and "#" not in "".join(finished.labels)
    for count in range(1, len(runs)):
        so_far = wb.Study(runs[:count])
        assert (so_far.labels, so_far.varied) == (finished.labels[:count], axes)
    assert wb.Study(runs[-1:]).labels != ["first run"]


@pytest.mark.parametrize("panel", [plots.step_time, plots.pareto], ids=["axis", "legend"])
def test_names_that_a_panel_cuts_stay_distinct(make, panel):
    study = wb.Study([make({"seed": seed}, sent=1) for seed in range(2)])
    study.annotate(names=NAMES[-2:])
    assert len({text.get_text() for text in panel(study).findobj(Text) if "www" in text.get_text()}) == 2


def test_runs_too_many_to_name_keep_their_numbers(make):
    view = wb.Study(make({"seed": seed}) for seed in range(50)).select(range(10, 50))
    assert plots.step_time(view).axes[0].get_yticklabels()[0].get_text() == "#10"


def test_a_trace_says_which_run_it_holds(real):
    trace = json.loads(chrome_trace(real[1]))
    assert (trace["otherData"]["label"], trace["otherData"]["settings"]) == ("alltoallv", {"dispatch": "alltoallv"})
    assert trace["traceEvents"][0]["args"]["name"].startswith("alltoallv: rank 0")


def test_a_run_is_pickled_without_its_study(real):
    real.findings()
    assert pickle.loads(pickle.dumps(real[1])).steps.equals(real[1].steps)
    assert pickle.loads(pickle.dumps(real.select([1]))).table().equals(real.select([1]).table())


def evaluated(source):
    exec(source, names := {})
    return names["study"]


@pytest.mark.slow
def test_reproducing_keeps_the_choice_of_baseline_and_runs(tmp_path):
    grid = wb.forecast(
        wb.Config(ranks=2), lengths=(8, 4, 4), dispatch=["allgather", "alltoallv"], recompute=[False, True]
    )
    grown = wb.Study([grid[place] for place in (0, 1, 3, 2)])
    for shown, baseline in itertools.product([None, [1, 3]], [None, 2]):
        view = grown.select(shown, baseline=baseline)
        again = evaluated(python_source(view))
        assert again.baselines == view.baselines
    page = view.report(tmp_path / "report.html").read_text()
    assert f"The baseline is “{grown.labels[2]}”" in page and "baseline is the first run" not in page
    assert "baseline=" in re.search('<pre id="python">(.*?)</pre>', page, re.DOTALL)[1]


def test_no_shell_command_drops_a_choice(make):
    study = wb.Study(make({"seed": seed}) for seed in range(3))
    assert shell_command(wb.Study([make({"study_name": "mine", "seed": 1})])) == "workbench run --set seed=1"
    assert shell_command(study.select([0, 2])) == "workbench ablate --vary seed=0,2"
    assert shell_command(study.select(baseline=1)) is shell_command(study.select([1, 2])) is None


def test_reopening_gives_the_same_table(make, timed, tmp_path):
    def saved(name, seconds):
        folder = tmp_path / name
        runs = [
            make({"seed": seed}, config={"output_dir": str(folder)}, order=[0, seed]) for seed in range(len(seconds))
        ]
        for entry in timed({run: own * np.linspace(1, 1.1, 5) for run, own in zip(runs, seconds, strict=True)}).rounds:
            store.write_round(folder, entry.model_copy(update={"id": f"{name}{entry.id}"}))
        for run in runs:
            store.write_run(folder, run)
        return wb.load(folder)

    first, second = saved("first", [1, 2, 3]), saved("second", [4, 5])
    first.annotate(names={0: "saved"})
    mixed = wb.forecast(wb.Config(ranks=2), lengths=(8, 4, 4)) + second + first.select([2, 0])
    mixed.annotate(names={1: "not saved"})
    assert reopen.python_source(first) == "import workbench as wb\n\nstudy = wb.load('first')\nstudy\n"
    for view in (
        first.select([2], baseline=1),
        first.select([1, 2]).standalone(),
        mixed,
        mixed.select([0, 3], baseline=2),
    ):
        assert to_csv(evaluated(reopen.python_source(view))) == to_csv(view)
    assert reopen.python_source(wb.Study([make()])).startswith("# Not all of these runs are saved")
