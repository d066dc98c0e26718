import csv
import io

import numpy as np
import pytest

import workbench as wb
from workbench.results.phrases import amount
from workbench.results.reproduce import shell_command
from workbench.results.rounds import Round
from workbench.results.tables import to_csv
from workbench.results.timing import Timing


def rounds(name, seconds):
    timings = {run.id: Timing(seconds=[value], tokens=[1], phases={}) for run, value in seconds.items()}
    return [Round(id=f"{name}{n}", timings=timings) for n in range(5)]


NOISE = np.array([1, 1.02, 0.98, 1.01, 0.99])


def test_a_difference_that_holm_rejects_names_no_winner(trained, timed):
    runs = [trained({"micro_batches": i}) for i in range(5)]
    pair = {runs[0]: 1.07 * NOISE**3, runs[1]: np.ones(5)}
    assert "faster" in timed(pair).findings()[0]
    text = " ".join(timed(pair | dict.fromkeys(runs[2:], np.full(5, 1.07))).findings())
    assert "undecided against micro_batches=0 in speed after Holm" in text and "faster" not in text


def test_no_rounds_no_winner(make):
    (sentence,) = wb.Study([make({"packing": False}, seconds=0.3), make({"packing": True})]).findings()
    assert "3.00× the speed of packing off" in sentence
    assert "no winner" in sentence


def test_a_sentence_calls_a_run_and_its_baseline_by_their_labels(make):
    runs = [make({"beta": b, "dispatch": d}, mathematics={"beta": b}) for b in (1, 2) for d in "xy"]
    assert [text.partition(" (")[0] for text in wb.Study(runs).findings()] == [
        f"“beta={beta}, y” ran at 1.00× the speed of “beta={beta}, x”" for beta in (1, 2)
    ]


def test_many_runs_are_tallied_and_one_that_differs_is_still_named(trained, timed):
    runs = [trained({"micro_batches": i}, gradient=2.0 if i == 5 else 1.0) for i in range(12)]
    found = timed({run: NOISE if i == 0 else np.full(5, 0.45 + i / 10) for i, run in enumerate(runs)}).findings()
    assert found[0].startswith("Use micro_batches=1:")
    assert "5 faster and 6 slower; 10 train the same model" in found[1]
    assert [text.split()[0][14:] for text in found[2:]] == ["2", "11", "5"]
    assert "differs from its baseline: gradient 1 of router" in found[-1]


def test_failures_and_limits_are_said(troubled, make):
    crowded = make({"fused": False}, environment={"cores": 1}, notices=["Two pairs were cut."])
    text = " ".join((troubled + crowded).findings())
    for said in ("rank 1 was killed", "stopped after 1 step", "Oversubscribed", "were cut", "a GPU run", "on a CPU"):
        assert said in text
    assert wb.Study().findings() == ["No run has finished."]


@pytest.mark.parametrize("name", ["=1+1", "@x", " -2", "+a", "\tb"])
def test_csv_keeps_formulas_as_text_and_numbers_as_numbers(make, name):
    study = wb.Study([make({"model": name, "simpo_gamma": -1}), make({"model": 'a,"b"\n中', "simpo_gamma": 1})])
    first, second = csv.DictReader(io.StringIO(to_csv(study)))
    assert (first["model"], first["simpo_gamma"], second["model"]) == (f"'{name}", "-1", 'a,"b"\n中')
    assert first["run"][0] == second["baseline"][0] == "'"


def test_amounts_round_into_the_next_unit():
    assert [amount(size, "bytes") for size in (0, 999, 999_999, 1_234_567)] == ["0 B", "999 B", "1 MB", "1.23 MB"]


def test_sentences_are_a_list_that_a_notebook_shows_as_text():
    said = wb.Sentences(["<b>one</b>", "two"])
    assert said == ["<b>one</b>", "two"] and str(said) == "<b>one</b>\ntwo"
    assert said._repr_html_().count("<p ") == 2 and "&lt;b&gt;one" in said._repr_html_()


def test_runs_made_afresh_are_compared_with_the_baseline_made_beside_them(make):
    def generation(name, seconds):
        runs = [make({"dispatch": dispatch}, key=dispatch) for dispatch in ("allgather", "alltoallv")]
        return wb.Study(runs, rounds(name, dict(zip(runs, seconds, strict=True))))

    both = generation("old", [2, 1]) + generation("new", [9, 3])
    assert [both.runs.index(row.baseline) for row in both.comparisons] == [0, 0, 2, 2]
    assert [row.speedup.low for row in both.comparisons] == pytest.approx([1, 2, 1, 3])
    assert shell_command(both) == "workbench ablate --vary dispatch=allgather,alltoallv"
    assert {row.baseline for row in both.select(baseline=0).comparisons} == {both[0]}


def test_step_times_come_from_the_rounds_that_all_runs_shared(make):
    a, b, c = (make({"seed": seed}) for seed in range(3))
    study = wb.Study([a, b, c], rounds("quiet", {a: 1, b: 1}) + rounds("busy", {a: 4, b: 4, c: 3}))
    assert study.table()["step_seconds"].tolist() == [4, 4, 3]
    assert study.select([a, b]).table()["step_seconds"].tolist() == [4, 4]
    assert study.select([a, b]).standalone().table()["step_seconds"].tolist() == [2.5, 2.5]


@pytest.mark.parametrize(("spread", "said"), [(0.2, True), (0.01, False)])
def test_an_interval_too_wide_to_decide_asks_for_more_time(make, timed, spread, said):
    study = timed({make({"seed": 0}): [1] * 6, make({"seed": 1}): [1 + spread, 1 - spread] * 3})
    assert any("more of timing would decide" in sentence for sentence in study.findings()) == said
