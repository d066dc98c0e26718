"""What a study shows, in a few sentences. Every word of them is computed from its runs."""

import collections
import math
from collections.abc import Iterator
from typing import get_args

from workbench.catalog.kernels import TOGGLES
from workbench.results import clauses, gaps, labels, manifest, phrases, quality, quality_findings
from workbench.results.comparison import Comparison
from workbench.results.decision import decisions
from workbench.results.effects import Effect, effects
from workbench.results.phrases import amount, counted, listed
from workbench.results.run import RunRecord
from workbench.results.series import BATCHES
from workbench.results.skew import skew_of
from workbench.results.statistics import Verdict, is_tie
from workbench.results.stopping import more_seconds
from workbench.results.study import StudyRecord
from workbench.results.volume import bytes_per_step

MOST_SENTENCES = 5
"""Of one kind; the rest are counted."""


def findings(study: StudyRecord) -> list[str]:
    """The decision first, then the results, what went wrong, and what limits them."""
    return [*what_to_use(study), *results(study), *problems(study), *choices(study), *notices(study)]


def of_each_run(study: StudyRecord) -> list[str]:
    """A sentence for each finished run, which recommends nothing."""
    finished = [row for row in study.comparisons if row.run.status == "ok"]
    return [_alone(study, row) if row.is_baseline else _against_baseline(study, row) for row in finished]


def _capped(sentences: list[str], about_the_rest: str) -> list[str]:
    if len(sentences) <= MOST_SENTENCES:
        return sentences
    return [*sentences[:MOST_SENTENCES], f"{len(sentences) - MOST_SENTENCES} more {about_the_rest}."]


# ---- Results


def what_to_use(study: StudyRecord) -> list[str]:
    of_speed = _capped([decision.text for decision in decisions(study)], "sets of runs are left to the table")
    of_quality = quality_findings.decision(study) if quality.leads(study) else None
    return [of_quality, *of_speed] if of_quality else of_speed


def results(study: StudyRecord) -> list[str]:
    """Of quality if that leads; and then of the runs' speed, and of a grid's axes."""
    if not quality.leads(study):
        return _of_speed(study)
    of_quality = _capped(quality_findings.results(study), "are in study.quality()")
    return [*of_quality, quality_findings.yardsticks(study), *(_of_speed(study) if study.rounds else _of_skew(study))]


def _of_speed(study: StudyRecord) -> list[str]:
    of_axes = _capped([_of_effect(effect) for effect in effects(study)], "are in study.effects()")
    return [
        *_of_runs(study),
        *of_axes,
        *_of_skew(study),
        *_capped(list(_of_gaps(study)), "are in the panel forecast_gap"),
    ]


def _of_gaps(study: StudyRecord) -> Iterator[str]:
    for real, forecast in gaps.forecast_pairs(study):
        found = {gap.figure: gap for gap in gaps.gaps(study, real, forecast)}
        ratio = found[gaps.STEP].ratio
        sentence = f"{clauses.name(study, real)} took {ratio:.2f}× its forecast on {forecast.forecast['hardware']}"
        if forecast.spread:
            sentence += f", {'within' if is_tie(ratio, forecast.spread) else 'outside'} the range"
        parts = [found[name] for name in (gaps.COMPUTE, gaps.EXPOSED) if name in found and found[name].real >= 0]
        if len(parts) > 1:
            most = max(parts, key=lambda gap: abs(gap.real - gap.modelled))
            sentence += f". They differ most in {most.figure}: {amount(most.real, 'seconds')} against "
            sentence += amount(most.modelled, "seconds")
        yield f"{sentence}."


def _of_skew(study: StudyRecord) -> Iterator[str]:
    """Of the first run that waits for it."""
    for run in study:
        if skew := skew_of(run):
            yield (
                f"{clauses.name(study, run)} waits {skew.waiting:.0%} of its step ({run.basis}) for the busiest rank's "
                f"experts, which get {skew.busiest:.2f}× the mean load (counted). With this run as expert_placement "
                f"that is {skew.when_placed:.2f}× on steps that the placement has not seen, which would save about "
                f"{skew.saving:.0%} of the step (modelled)."
            )
            return


def _of_runs(study: StudyRecord) -> list[str]:
    """A sentence for each finished run that no decision tells of; or, if there are many, a tally and the extremes."""
    finished = [row for row in study.comparisons if row.run.status == "ok"]
    if not finished:
        return [] if study.whole.finished else ["No run has finished."]
    compared = [row for row in finished if not row.is_baseline]
    told = {decision.told for decision in decisions(study)[:MOST_SENTENCES]}
    if len(compared) > MOST_SENTENCES:
        extremes = [_against_baseline(study, row) for row in _extremes(compared) if row.run not in told]
        return [_tally(study, compared), *extremes]
    mentioned = {run for row in compared for run in (row.run, row.baseline)}
    alone = [_alone(study, row) for row in finished if row.run not in mentioned or row.run.basis == "imported"]
    return [*(_against_baseline(study, row) for row in compared if row.run not in told), *alone]


def _extremes(rows: list[Comparison]) -> list[Comparison]:
    """The two fastest and the slowest: of those that clearly differ from their baseline, if any does."""
    ratios = {row.run: row.speedup.ratio for row in rows if row.speedup}
    timed = [row for row in rows if row.speedup]
    winners = [row for row in rows if row.speedup and row.speedup.verdict in ("faster", "slower")]
    ranked = sorted(winners or timed, key=lambda row: ratios[row.run], reverse=True)
    return ranked if len(ranked) <= 3 else [*ranked[:2], ranked[-1]]


def _alone(study: StudyRecord, row: Comparison) -> str:
    """The sentence of a run that is in no comparison, or is imported."""
    name = clauses.name(study, row.run)
    if row.run.basis == "imported":
        return f"{name} {listed(_of_an_import(row))}."
    if not row.timing:
        return f"{name} finished, with no step after warm-up to time."
    speed = f"{row.timing.tokens_per_second:,.0f} tokens/s, {phrases.timing_basis([row.run])}"
    if ends := row.forecast_figures:
        speed = f"range {phrases.between(ends['step_seconds_low'], ends['step_seconds_high'], 'seconds')}; {speed}"
    parts = [f"takes {amount(row.timing.step_seconds, 'seconds')} a step ({speed})"]
    if sent := bytes_per_step(row.run):
        parts.append(f"sends {amount(sent, 'bytes')} a step")
    losses = [loss for loss in row.run.columns("steps")["loss"] if loss is not None]
    if len(losses) > 1:
        parts.append(f"goes from a loss of {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps")
    return f"{name} {listed(parts)}."


def _of_an_import(row: Comparison) -> Iterator[str]:
    """A clause for each thing that its files tell."""
    figures = {
        name: value for name, value in row.imported_figures.items() if value is not None and math.isfinite(value)
    }
    if row.timing:
        evidence = "too few steps for an interval"
        if "step_seconds_low" in figures:
            low, high = (amount(figures[f"step_seconds_{end}"], "seconds") for end in ("low", "high"))
            evidence = f"95% interval {low} to {high}"
        yield f"takes {amount(row.timing.step_seconds, 'seconds')} a step ({evidence}, imported)"
    else:
        yield "has no timed step"
    if (sent := bytes_per_step(row.run)) > 0:
        yield f"sends {amount(sent, 'bytes')} a step"
    if figures.get("exposed_seconds") or figures.get("hidden_seconds"):
        exposed, hidden = (amount(figures[f"{kind}_seconds"], "seconds") for kind in ("exposed", "hidden"))
        yield f"has {exposed} of communication exposed and {hidden} hidden"
    if (rows := row.run.arrays.get("routing")) is not None:
        yield f"holds the routing of {counted(len(set(rows[:, 0].tolist())), 'step')}"


def _tally(study: StudyRecord, rows: list[Comparison]) -> str:
    """One sentence that counts the runs' verdicts, and those that train the same model."""
    verdicts = collections.Counter(row.speedup.verdict for row in rows if row.speedup and row.speedup.has_interval)
    outcomes = {verdict: verdicts[verdict] for verdict in get_args(Verdict)}
    outcomes["tied"] = sum(row.is_tie for row in rows)
    outcomes["without an interval"] = len(rows) - sum(outcomes.values())
    speeds = listed((f"{count} {outcome}" for outcome, count in outcomes.items() if count), most=5)
    baselines = {row.baseline for row in rows}
    against = clauses.name(study, baselines.pop()) if len(baselines) == 1 else "their baselines"
    basis = phrases.timing_basis([row.run for row in rows])

    sentence = f"{len(rows)} runs are compared with {against} ({basis}): {speeds}"
    if same := sum(row.parity.verdict == "same" for row in rows):
        sentence += f"; {same} {'trains' if same == 1 else 'train'} the same model"
    if partly := sum(row.parity.verdict == "same" and row.parity.undecidable for row in rows):
        sentence += f", {partly} of them as far as can be judged"
    return f"{sentence}."


def _against_baseline(study: StudyRecord, row: Comparison) -> str:
    """One sentence on bytes, speed and parity. Its first clause names the baseline."""
    baseline = clauses.name(study, row.baseline)
    if volume := clauses.volume(row.run, row.baseline, baseline):
        parts = [volume, clauses.speed(row, None, study.resolution)]
    else:
        parts = [clauses.speed(row, baseline, study.resolution)]
    if row.run.basis != "modelled":
        parts.append(clauses.parity(row))
    if not row.run.fits:
        parts.append("does not fit")
    return f"{clauses.name(study, row.run)} {listed(parts)}."


def _of_effect(effect: Effect) -> str:
    """Such as "fused on against fused off: 2.00× [1.90, 2.10], whatever the dispatch"."""
    change = f"{labels.phrase(effect.axis, effect.value)} against {labels.phrase(effect.axis, effect.first)}"
    others = listed(labels.short_name(found.axis) for found in effect.interactions)
    if all(found.change.verdict == "equivalent" for found in effect.interactions):
        return f"{change}: {effect.speedup}, whatever the {others}."
    sentence = f"{change}: {effect.speedup}, on average over {others}."
    if effect.clear_interactions:
        places = []
        for found in effect.clear_interactions:
            places.append(f"{found.at_first.figures} with {labels.phrase(found.axis, found.first)}")
            places.append(f"{found.at_value.figures} with {labels.phrase(found.axis, found.value)}")
        sentence += f" It depends on {listed(labels.short_name(found.axis) for found in effect.clear_interactions)}: "
        sentence += f"{listed(places, most=6)}."
    return sentence


# ---- What went wrong


def problems(study: StudyRecord) -> list[str]:
    """A sentence for each run that failed, was stopped, or does not train its baseline's model; and what mars quality."""
    sentences = []
    for row in study.comparisons:
        name = clauses.name(study, row.run)
        if row.run.status == "failed":
            cause, *_details = (row.run.error or "no cause was recorded").split("\n")
            sentences.append(f"{name} failed after {_steps_taken(row.run)}: {cause.rstrip('.')}.")
        elif row.run.status == "stopped":
            sentences.append(f"{name} was stopped after {_steps_taken(row.run)}.")
        elif row.parity.verdict == "differs":
            sentences.append(f"{name} differs from its baseline: {row.parity.reason}.")
    return [*_capped(sentences, "failed, were stopped or differ"), *quality_findings.warnings(study)]


def _steps_taken(run: RunRecord) -> str:
    return counted(len(run.columns("steps")["step"]), "step")


# ---- What limits the results


def choices(study: StudyRecord) -> list[str]:
    """What the reader does not see, and the baseline that was chosen."""
    sentences = []
    if hidden := study.hidden:
        sentence = (
            f"Showing {len(study)} of {len(study.whole)} runs, with the names and figures that they have among all"
        )
        if baselines := set(hidden) & set(study.baselines.values()):
            names = listed(clauses.name(study, run) for run in hidden if run in baselines)
            sentence += f". Hidden, and still {'a baseline' if len(baselines) == 1 else 'baselines'}: {names}"
        sentences.append(f"{sentence}.")
    if study.baseline:
        name = clauses.name(study, study.baseline)
        if study.baseline.status == "ok":
            sentences.append(f"The chosen baseline is {name}.")
        else:
            sentences.append(f"{name} was chosen as the baseline, but did not finish, so the usual ones stand.")
    return sentences


def notices(study: StudyRecord) -> list[str]:
    """The limits of the figures, then the study's own notices, then its runs'. Each is said once."""
    runs_with: dict[str, list[RunRecord]] = {}
    for run in study:
        for notice in run.notices:
            runs_with.setdefault(notice, []).append(run)
    of_runs: list[str] = []
    of_imports: list[str] = []  # which say what a figure lacks or assumes, and so are all shown
    for notice, runs in runs_with.items():
        (of_imports if runs[0].basis == "imported" else of_runs).append(_attributed(study, notice, runs))
    capped = _capped(of_runs, "are in the runs' notices")
    return list(dict.fromkeys([*limits(study), *study.notices, *capped, *of_imports]))


def _attributed(study: StudyRecord, notice: str, runs: list[RunRecord]) -> str:
    """The notice with the runs that it is about, unless it is about all."""
    if len(runs) == len(study):
        return notice
    names = (clauses.name(study, run) for run in runs)
    return f"{notice.removesuffix('.')} ({listed(names, most=3)})."


def limits(study: StudyRecord) -> Iterator[str]:
    if quality.leads(study):
        yield from quality_findings.limits(study)
    if oversubscribed := [run for run in study if run.oversubscribed]:
        yield _attributed(study, f"Oversubscribed: {phrases.OVERSUBSCRIBED}.", oversubscribed)
    if seconds := study.seconds_to_decide:
        yield _more_timing(study, seconds)
    if any(entry.seconds and not entry.resident and len(entry.timings) > 1 for entry in study.rounds):
        yield (
            "The runs did not fit into memory together, so they were timed one after another and not step by step in "
            "turn. That needs more time for the same interval."
        )
    # A forecast for a GPU has this among its own notices, and it is then said there.
    forecasts = [run for run in study if run.basis == "modelled"]
    yield from dict.fromkeys(text for run in forecasts if (text := phrases.how_checked(run.spread)) not in run.notices)
    if any(
        run.basis == "imported" and (timing := study.timing(run)) and len(timing.seconds) >= BATCHES for run in study
    ):
        yield phrases.NOT_INTERLEAVED
    if any(run.basis == "imported" and "calls" in run.stored_tables for run in study):
        yield phrases.TRACED_WAITING
    varies_kernels = any(name in (*TOGGLES, "fused") for name in study.varied)
    if varies_kernels and any(run.ran_on_cpu for run in study):
        yield phrases.CPU_ONLY


def _more_timing(study: StudyRecord, seconds: float) -> str:
    undecided = sum(found.seconds_to_decide is not None for found in study.speedups.values())
    limit = math.ceil(study.whole.timing_seconds + more_seconds(study.whole))
    change = f"timing_seconds={limit}"
    if any(run.config.get("rounds") for run in study):
        if study.folder and not manifest.read(study.folder):  # without one, other rounds would get another folder
            change += f", output_dir={str(study.folder)!r}"
        change += " and no rounds"
    return (
        f"Undecided at a resolution of {phrases.percent(study.resolution)}: {counted(undecided, 'comparison')}. An "
        f"estimated {phrases.duration(seconds)} more of timing would decide; to go on, run again with {change}."
    )
