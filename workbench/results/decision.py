"""What to use, by how much, and why. There is one decision for each set of runs with the same mathematics."""

from typing import NamedTuple

from workbench.results import clauses, parity, phrases
from workbench.results.comparison import Comparison
from workbench.results.phrases import amount, listed
from workbench.results.run import PHASES, RunRecord
from workbench.results.statistics import is_tie, judged
from workbench.results.study import StudyRecord


class Decision(NamedTuple):
    use: RunRecord | None  # None if nothing can be recommended yet
    text: str
    told: RunRecord | None = None  # the run whose comparison with its baseline the text gives in full


def decisions(study: StudyRecord) -> list[Decision]:
    """There is none for real runs without an interval, or for a run that no other can stand in for."""
    alternatives: dict[RunRecord, list[Comparison]] = {}
    for row in study.comparisons:
        if row.run.basis == "imported":  # nothing shows that it trains the same model
            continue
        has_evidence = row.speedup and (row.speedup.has_interval or row.run.basis == "modelled")
        if has_evidence and not row.is_baseline and row.run.mathematics == row.baseline.mathematics:
            alternatives.setdefault(row.baseline, []).append(row)
    return [
        (_among_forecasts if baseline.basis == "modelled" else _among_real_runs)(study, rows)
        for baseline, rows in alternatives.items()
    ]


def _ratio(row: Comparison) -> float:
    assert row.speedup
    return row.speedup.ratio


def _with_verdict(rows: list[Comparison], verdict: str) -> list[Comparison]:
    return [row for row in rows if row.speedup and row.speedup.verdict == verdict]


def _named(study: StudyRecord, rows: list[Comparison]) -> str:
    return listed((clauses.name(study, row.run) for row in rows), most=3)


def _among_real_runs(study: StudyRecord, rows: list[Comparison]) -> Decision:
    sound = [row for row in rows if row.parity.verdict == "same"]
    unsound = [row for row in _with_verdict(rows, "faster") if row.parity.verdict != "same"]
    undecided = _with_verdict(sound, "undecided")
    baseline = rows[0].baseline
    kept = clauses.name(study, baseline)

    if parity.departure(baseline) and not all(parity.departure(row.run) for row in rows):
        return Decision(None, f"No decision: {kept} does not follow AdamW, so it is no measure of the others.")
    if faster := _with_verdict(sound, "faster"):
        best = max(faster, key=_ratio)
        decision = _switch(study, best)
        remarks = _close_behind(study, best, [row for row in faster + undecided if row is not best])
        unsound = [row for row in unsound if _ratio(row) > _ratio(best)]
    else:
        remarks = []
        if undecided:
            decision = Decision(None, f"No decision yet: more timing must tell {_named(study, undecided)} from {kept}.")
        elif equivalent := _with_verdict(sound, "equivalent"):
            within = phrases.percent(study.resolution)
            text = f"Keep {kept}, or use {_named(study, equivalent)}: they are equivalent in speed, within {within}."
            decision = Decision(baseline, text)
        elif sound:
            decision = _keep(study, max(sound, key=_ratio), kept, is_only=len(sound) == 1)
        else:
            decision = Decision(baseline, f"Keep {kept}: no other run is shown to train the same model.")
    if unsound:
        remarks.append(f"Faster, but not shown to train the same model: {_named(study, unsound)}.")
    return decision._replace(text=" ".join([decision.text, *remarks]))


def _switch(study: StudyRecord, best: Comparison) -> Decision:
    speed = clauses.speed(best, clauses.name(study, best.baseline), study.resolution)
    text = f"Use {clauses.name(study, best.run)}: it {speed} and {clauses.parity(best)}."
    return Decision(best.run, text + _why(study, best.run, best.baseline), best.run)


def _keep(study: StudyRecord, runner_up: Comparison, kept: str, *, is_only: bool) -> Decision:
    """Every other sound run is slower than the baseline."""
    name = clauses.name(study, runner_up.run)
    factor, evidence = clauses.times(runner_up)
    rival = name if is_only else f"the next best, {name}"
    text = f"Keep {kept}: it is {factor} faster than {rival} ({evidence}), which {clauses.parity(runner_up)}."
    return Decision(runner_up.baseline, text + _why(study, runner_up.baseline, runner_up.run), runner_up.run)


def _close_behind(study: StudyRecord, best: Comparison, rivals: list[Comparison]) -> list[str]:
    """Being the furthest ahead of the baseline does not make a run faster than these."""
    against_best = [study.speedup(best.run, row.run) for row in rivals]
    verdicts = [found.verdict for found in judged([found for found in against_best if found], study.resolution)]
    remarks = []
    for verdict, words in (("equivalent", "Equivalent to it"), ("undecided", "Not shown to be slower than it")):
        if close := [row for row, own in zip(rivals, verdicts, strict=True) if own == verdict]:
            remarks.append(f"{words}: {_named(study, close)}.")
    return remarks


def _among_forecasts(study: StudyRecord, rows: list[Comparison]) -> Decision:
    baseline = rows[0].baseline
    kept = clauses.name(study, baseline)
    ratios = {baseline: 1.0} | {row.run: _ratio(row) for row in rows}
    fitting = sorted((run for run in ratios if run.fits), key=lambda run: -ratios[run])
    if not fitting:
        return Decision(None, f"None of these {len(rows) + 1} configurations is forecast to fit.")
    best, *others = fitting
    if tied := [run for run in others if is_tie(ratios[best] / ratios[run], best.spread, run.spread)]:
        names = listed((clauses.name(study, run) for run in tied), most=3)
        text = (
            f"A tie: {clauses.name(study, best)} is the fastest forecast that fits, but its lead over {names} is within "
            f"the range of a forecast ({max(run.spread or 1 for run in (best, *tied)):.2f}× either way). Only a real "
            "run can decide."
        )
        return Decision(None, text)
    if best == baseline:
        return Decision(baseline, f"Keep {kept}: nothing else that fits is forecast to be faster.")
    row = next(row for row in rows if row.run == best)
    text = f"Use {clauses.name(study, best)}: it {clauses.speed(row, kept, study.resolution)}"
    text += "." if baseline.fits else f", and {kept} does not fit."
    return Decision(best, text + (_why(study, best, baseline) if ratios[best] > 1 else ""), best)


def _why(study: StudyRecord, winner: RunRecord, loser: RunRecord) -> str:
    """A sentence, after a space, on the phase that the winner saves most in, and on its bytes. It may be empty."""
    of_winner = study.timing(winner)
    of_loser = study.timing(loser)
    assert of_winner and of_loser, "they have a speed-up"
    ours = of_winner.phases
    theirs = of_loser.phases
    reasons = []
    savings = {name: theirs[name] - ours[name] for name in PHASES if name in ours and theirs[name] > ours[name]}
    if savings:
        phase = max(savings, key=lambda name: savings[name])
        seconds = f"{amount(ours[phase], 'seconds')} a step against {amount(theirs[phase], 'seconds')}"
        reasons.append(f"saves most in {_PHASE_NAMES.get(phase, phase)} ({seconds})")
    if volume := clauses.volume(winner, loser, clauses.name(study, loser)):
        reasons.append(volume)
    return f" It {listed(reasons)}." if reasons else ""


_PHASE_NAMES = {
    "reference": "the reference's pass",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
}
