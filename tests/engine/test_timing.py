"""Timing rounds on real ranks. Nothing here depends on how long a step takes, beyond a planted pause."""

import itertools
import json
import os
import time
from pathlib import Path

import pytest

import workbench as wb
from workbench.results import statistics
from workbench.results.reproduce import shell_command
from workbench.results.stopping import Rule
from workbench.runner import rounds, timing
from workbench_kernels import adamw

TINY = wb.Config(model="tiny-dense", model_overrides={"num_hidden_layers": 1}, pairs_per_step=1, max_steps=3)


def pausing(*arguments):
    time.sleep(0.15)
    return adamw.fused(*arguments)


def register_loggers(log):
    """Two optimizers that write down each update: which of them made it, and the step."""

    def first(slots, step, *rest):
        with open(log, "a") as file:
            print("first", step, file=file)
        return adamw.fused(slots, step, *rest)

    def second(slots, step, *rest):
        with open(log, "a") as file:
            print("second", step, file=file)
        return adamw.fused(slots, step, *rest)

    for kernel in (first, second):
        wb.register("kernel", kernel, replaces="use_fused_adamw")


def logged_rounds(**settings):
    """A study of two runs, and the updates of each of its rounds."""
    log = os.path.abspath("log")
    register_loggers(log)
    study = wb.ablate(TINY.replace(rounds=5, **settings), use_fused_adamw=["first", "second"])
    updates = [line.split() for line in Path(log).read_text().splitlines()][6:]  # after training
    assert len(updates) == 5 * 8
    return study, [updates[start : start + 8] for start in range(0, len(updates), 8)]


@pytest.mark.slow
def test_resident_runs_take_each_step_in_turn():
    study, updates = logged_rounds()
    turns = [own[start : start + 2] for own in updates for start in range(0, 8, 2)]
    assert [sorted(turn) for turn in turns] == 5 * [[["first", step], ["second", step]] for step in "1123"]
    assert {turn[0][0] for turn in turns} == {"first", "second"}
    assert all(entry.resident and not entry.sequential for entry in study.rounds)
    assert "were resident together" in study.report().read_text()


@pytest.mark.slow
def test_runs_that_do_not_fit_together_are_timed_one_after_another(monkeypatch):
    monkeypatch.setattr(rounds, "free_memory_bytes", lambda: 0)
    study, updates = logged_rounds()
    assert all(len(list(itertools.groupby(name for name, _ in own))) == 2 for own in updates)
    assert study.comparisons[1].speedup.has_interval
    assert "did not fit into memory together" in " ".join(study.findings())
    assert "were timed one after another" in study.report().read_text()


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_running_out_of_memory_while_resident_fails_no_run(is_killed, monkeypatch):
    marker = os.path.abspath("has failed")
    monkeypatch.setattr(timing, "kills_for_memory", lambda: int(is_killed and os.path.exists(marker)))

    def fails_once_in_timing(slots, step, rate, *rest):
        if rate == 0 and not os.path.exists(marker):
            open(marker, "w").close()
            if is_killed:
                os.kill(os.getpid(), 9)
            raise MemoryError
        return adamw.fused(slots, step, rate, *rest)

    wb.register("kernel", fails_once_in_timing, replaces="use_fused_adamw")
    study = wb.ablate(TINY.replace(rounds=5), use_fused_adamw=[True, "fails_once_in_timing"])
    assert [run.status for run in study] == ["ok", "ok"]
    assert [entry.resident for entry in study.rounds] == 5 * [False]


@pytest.mark.slow
def test_runs_on_different_numbers_of_ranks_are_resident_together():
    study = wb.ablate(TINY.replace(rounds=5, pairs_per_step=2), ranks=[1, 2])
    assert [(entry.resident, len(entry.timings)) for entry in study.rounds] == 5 * [(True, 2)]


@pytest.mark.slow
def test_timing_ends_with_a_verdict_which_the_json_has():
    wb.register("kernel", pausing, replaces="use_fused_adamw")
    study = wb.ablate(TINY, use_fused_adamw=[True, "pausing"])
    speedup = json.loads(json.dumps(study.to_dict()))["runs"][1]["speedup"]
    assert (speedup["verdict"], speedup["winner"], speedup["seconds_to_decide"]) == ("slower", True, None)
    assert not any(entry.at_limit for entry in study.rounds)
    assert study.findings()[0].startswith("Keep ") and "saves most in the optimizer" in study.findings()[0]
    assert wb.ablate(TINY, use_fused_adamw=[True, "pausing"]).rounds == study.rounds == wb.load(study.folder).rounds


@pytest.mark.slow
def test_a_limit_ends_the_timing_and_a_higher_one_goes_on_from_there():
    wb.register("kernel", pausing, replaces="use_fused_adamw")
    short = wb.ablate(TINY.replace(timing_seconds=2), use_fused_adamw=[True, "pausing"])
    assert len(short.rounds) < 5 and short.comparisons[1].speedup.verdict == "undecided"
    assert "Timing reached its limit" in " ".join(short.findings())
    longer = wb.ablate(TINY.replace(timing_seconds=100), use_fused_adamw=[True, "pausing"])
    assert (longer.runs, longer.rounds[: len(short.rounds)]) == (short.runs, short.rounds)
    assert longer.comparisons[1].speedup.verdict == "slower"
    assert "timing_seconds=100" in shell_command(longer.select([0]))


@pytest.mark.slow
def test_only_a_round_that_the_limit_made_the_last_is_marked_so(monkeypatch):
    monkeypatch.setattr(Rule, "has_time_for", lambda rule, study, runs: len(study.rounds) < rule.seconds / 1000)
    monkeypatch.setattr(statistics, "holm", lambda p_values: [False for _ in p_values])  # no verdict by chance
    for limit in (6000, 6000, 8000):
        study = wb.ablate(TINY.replace(timing_seconds=limit, resolution=0.001), stall_seconds=[600, 601])
    assert [count for count, entry in enumerate(study.rounds, start=1) if entry.at_limit] == [6, 8]
    assert wb.load(study.folder).rounds == study.rounds and len(study.rounds) == 8
    assert "where time ran out" in study.report().read_text()


@pytest.mark.slow
def test_another_resolution_judges_the_same_rounds_anew():
    axes = {"stall_seconds": [600, 601]}
    fine = wb.ablate(TINY.replace(rounds=30, resolution=0.001), axes)
    coarse = wb.ablate(TINY.replace(rounds=30, resolution=0.99), axes)
    assert coarse.rounds == fine.rounds and wb.load(fine.folder).resolution == 0.99
    assert fine.comparisons[1].speedup.verdict != coarse.comparisons[1].speedup.verdict == "equivalent"


@pytest.mark.parametrize("setting", [{"resolution": 0.1}, {"timing_seconds": 10}])
def test_settings_for_timing_are_never_ignored_in_silence(setting):
    (name,) = setting
    with pytest.raises(wb.InputError, match="rounds is 0"):
        wb.ablate(TINY.replace(rounds=0, **setting), packing=[True, False])
    with pytest.raises(wb.InputError, match="whole study"):
        wb.ablate(TINY, {name: [0.1, 0.2]})
    assert any(name in notice for notice in wb.run(TINY.replace(**setting)).notices)
