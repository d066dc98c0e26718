"""Intervals, verdicts and the rule that ends the timing, on simulated step times."""

import dataclasses
import math

import numpy as np
import pytest
import scipy.stats

import workbench as wb
from workbench.results import statistics
from workbench.results.rounds import Round
from workbench.results.statistics import Speedup
from workbench.results.stopping import Rule, open_pairs
from workbench.results.study import StudyRecord
from workbench.results.timing import Timing

STEPS = 6  # of each run in a round


def made_up_runs(count, cumulative):
    fields = {"status": "ok", "basis": "measured", "mathematics": {}}
    settings = [{"stall_seconds": number} for number in range(count)]
    if cumulative:
        settings = [{"packing": number > 0, "recompute": number > 1} for number in range(count)]
    return [wb.Run(id=f"run{n}", key=f"run{n}", config=own, given=own, **fields) for n, own in enumerate(settings)]


def simulate(rng, true_seconds, *rules, noise=0.05, sequential=True, cumulative=False):
    """A study that `rules` have timed in turn, on a machine that drifts, stalls now and then, and favours some instances."""
    study = StudyRecord(made_up_runs(len(true_seconds), cumulative))
    for rule in rules:
        study = timed_on(study, rng, true_seconds, rule, noise, sequential)
    return study


def timed_on(study, rng, true_seconds, rule, noise, sequential):
    runs = dict(zip(study, true_seconds, strict=True))
    drift = 0.0
    while timed := rule.runs_to_time(study):
        if not rule.has_time_for(study, timed):
            return StudyRecord(runs, [*study.rounds, study.rounds[-1].model_copy(update={"at_limit": True})])
        luck = rng.normal(0, 0.4 * noise, len(timed))
        seconds = [[] for _ in timed]
        for _ in range(STEPS):
            for slot in rng.permutation(len(timed)):
                drift = 0.97 * drift + rng.normal(0.01 * noise, 0.7 * noise)
                stall = rng.pareto(2.5) if rng.random() < 0.4 * noise else 0.0
                factor = math.exp(drift + luck[slot] + noise * rng.standard_t(3)) + stall
                seconds[slot].append(runs[timed[slot]] * factor)
        timings = {run.id: Timing(seconds=own, tokens=[1], phases={}) for run, own in zip(timed, seconds, strict=True)}
        entry = Round(id=str(len(study.rounds)), timings=timings, sequential=sequential, seconds=1.4 * np.sum(seconds))
        study = StudyRecord(runs, [*study.rounds, entry])
    return study


def outcomes(true_ratios, studies, limits=(None,), **options):
    """(true ratio, speed-up) for each comparison of each study."""
    rng = np.random.default_rng(0)
    rules = [Rule(None, seconds) for seconds in limits]
    for _ in range(studies):
        study = simulate(rng, [0.1, *(0.1 / ratio for ratio in true_ratios)], *rules, **options)
        yield list(zip(true_ratios, [study.speedups[run] for run in study.runs[1:]], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "least_found"),
    [([None], 0.8), ([30, 45, 60, 80, 100], 0.6)],
    ids=["the default limit", "too short a limit, raised again and again"],
)
def test_intervals_cover_the_truth_under_the_real_stopping_rule(limits, least_found):
    ratios = [1.0, 1.03, 1 / 1.05, 1 / 1.1]
    studies = list(outcomes(ratios, 250, limits))
    for column in zip(*studies, strict=True):
        assert np.mean([found.low <= true <= found.high for true, found in column]) >= 0.93
    equal, *_, slowed = ([found.verdict for _, found in column] for column in zip(*studies, strict=True))
    assert equal.count("faster") + equal.count("slower") <= 0.05 * len(studies)
    assert slowed.count("slower") >= least_found * len(studies)  # intervals that covered everything would find nothing


@pytest.mark.slow
@pytest.mark.parametrize(("sequential", "is_honest"), [(True, True), (False, False)])
def test_equal_work_rarely_has_a_winner_where_students_interval_often_would(sequential, is_honest):
    studies = list(outcomes([1.0], 200, noise=0.12, sequential=sequential))
    false_winners = np.mean([found.verdict in ("faster", "slower") for ((_, found),) in studies])
    assert (false_winners <= 0.05) == is_honest, false_winners


def test_a_confidence_sequence_of_normal_samples_hardly_ever_misses():
    """At any of 2,000 looks. Its share of the 5% is of infinitely many, and comes near only very slowly."""
    rounds = np.arange(1, 2001)
    samples = np.random.default_rng(0).normal(size=(4000, len(rounds)))
    means = (samples.cumsum(axis=1) / rounds)[:, 4:]
    variances = ((samples**2).cumsum(axis=1)[:, 4:] - rounds[4:] * means**2) / (rounds[4:] - 1)
    widths = [statistics._boundary(count) for count in rounds[4:].tolist()]
    missed = (np.abs(means) > widths * np.sqrt(variances / rounds[4:])).any(axis=1)
    assert 0.035 < missed.mean() / statistics.SEQUENCE_SHARE < 0.055


@pytest.mark.parametrize(("sequential", "limits"), [(False, []), (True, []), (True, [30]), (True, [6, 30])])
def test_an_interval_ends_at_1_where_its_p_value_is_5_percent(sequential, limits):
    samples = np.random.default_rng(0).normal(size=30)
    low = statistics.mean_ratio(samples.tolist(), sequential=sequential, limits=limits).low
    found = statistics.mean_ratio((samples - math.log(low)).tolist(), sequential=sequential, limits=limits)
    assert (found.low, found.p_value) == pytest.approx((1, 0.05))


def test_the_shares_of_the_chance_of_error_add_up_to_it():
    assert statistics.SEQUENCE_SHARE + sum(statistics.LIMIT_SHARES) == pytest.approx(1)


@pytest.mark.parametrize(("limits", "confidence"), [([30], 0.975), ([3, 30], 0.975), ([5, 30], 0.9965)])
def test_the_interval_at_a_time_limit_is_students_at_that_limits_share(limits, confidence):
    samples = np.tile([-0.05, 0.07], 15)
    found = statistics.mean_ratio(samples.tolist(), sequential=True, limits=limits)
    expected = scipy.stats.ttest_1samp(samples, 0).confidence_interval(confidence)
    assert np.log([found.low, found.high]) == pytest.approx(expected)


def test_a_later_spell_of_noise_does_not_take_back_what_was_shown():
    quiet = [0.1, 0.11, 0.09, 0.1, 0.105, 0.095]
    before, after = (statistics.mean_ratio(samples, sequential=True) for samples in (quiet, [*quiet, 1.1, -0.9]))
    assert dataclasses.astuple(after)[:4] == pytest.approx(dataclasses.astuple(before)[:4])


def test_holm():
    assert statistics.holm([0.04, 0.001, 0.02, 0.016]) == [True, True, True, True]
    assert statistics.holm([0.03, 0.001, 0.04, 0.2]) == [False, True, False, False]


@pytest.mark.parametrize(
    ("speedup", "verdict", "winner", "text"),
    [
        (Speedup(1.5), "undecided", False, "1.50× (no interval)"),
        (Speedup(1.02, 0.98, 1.06, 0.3), "undecided", False, "1.02× [0.98, 1.06], undecided"),
        (Speedup(1.0, 0.96, 1.04, 0.9), "equivalent", False, "1.00× [0.96, 1.04], equivalent"),
        (Speedup(1.02, 1.01, 1.03, 0.001), "equivalent", True, "1.02× [1.01, 1.03], equivalent"),
        (Speedup(1.2, 1.1, 1.3, 0.001), "faster", True, "1.20× [1.10, 1.30]"),
        (Speedup(0.8, 0.7, 0.9, 0.001), "slower", True, "0.80× [0.70, 0.90]"),
        (Speedup(1.1, 1.01, 1.2, 0.03), "undecided", False, "1.10× [1.01, 1.20], undecided"),  # Holm's doing
    ],
)
def test_verdicts(speedup, verdict, winner, text):
    found, _ = statistics.judged([speedup, Speedup(1.0, 0.5, 2.0, 1.0)], resolution=0.05)
    assert (found.verdict, found.winner, str(found)) == (verdict, winner, text)


def test_time_goes_to_the_comparisons_that_are_still_open():
    study = simulate(np.random.default_rng(0), [0.1, 0.3, 0.1], Rule(None, seconds=1000))
    _, slow, copy = study.runs
    assert [study.speedups[run].verdict for run in (slow, copy)] == ["slower", "equivalent"]
    assert len(study.shared_rounds(slow)) == 5 < len(study.shared_rounds(copy))


@pytest.mark.parametrize(
    ("seconds", "cumulative", "goes_on"), [(0.05, False, True), (0.2, True, True), (0.2, False, False)]
)
def test_two_equal_runs_are_timed_on_if_they_vie_for_first_or_follow_each_other(seconds, cumulative, goes_on):
    study = simulate(np.random.default_rng(0), [0.1, seconds, seconds], Rule(None, 2000), cumulative=cumulative)
    assert not open_pairs(study) and (len(study.shared_rounds(study[1], study[2])) > 5) == goes_on


def test_a_fixed_number_of_rounds_is_taken_whatever_the_verdicts():
    study = simulate(np.random.default_rng(0), [0.1, 0.3, 0.1], Rule(7), sequential=False)
    assert len(study.whole_rounds) == len(study.rounds) == 7 and study.undecided == [study[2]]


def test_the_default_limit_still_gives_slow_steps_an_interval():
    study = simulate(np.random.default_rng(0), [100, 100], Rule(None))
    assert len(study.rounds) == 5 and study.speedups[study[1]].has_interval


@pytest.mark.slow
def test_the_estimate_of_the_time_to_decide_is_of_the_right_size():
    ratios = []
    for seed in range(40):
        cut_short = simulate(np.random.default_rng(seed), [0.1, 0.1], Rule(None, seconds=20))
        whole = simulate(np.random.default_rng(seed), [0.1, 0.1], Rule(None, seconds=1000))
        assert not whole.undecided and whole.seconds_to_decide is None
        if cut_short.undecided:
            ratios.append(cut_short.seconds_to_decide / (whole.timing_seconds - cut_short.timing_seconds))
    assert len(ratios) > 20 and 0.5 < np.median(ratios) < 2
