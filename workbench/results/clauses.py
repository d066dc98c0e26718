"""The parts of a sentence about a run and its baseline: their names, bytes, speed and parity."""

import math

from workbench.results import phrases
from workbench.results.comparison import Comparison
from workbench.results.parity import number_types
from workbench.results.phrases import amount
from workbench.results.run import RunRecord
from workbench.results.study import StudyRecord
from workbench.results.volume import bytes_per_step

_SAME_VOLUME = 0.005  # a difference in bytes that would round to 0%


def name(study: StudyRecord, run: RunRecord) -> str:
    return quoted(study.label_of(run))


def quoted(label: str) -> str:
    """In quotes, if its words could be taken for the sentence's."""
    return f"“{label}”" if label.count(" ") > 1 or any(mark in label for mark in ",:;") else label


def volume(run: RunRecord, other: RunRecord, baseline: str) -> str | None:
    """None if they send the same, or if that is not known. `baseline` is what to call the other."""
    ours = bytes_per_step(run)
    theirs = bytes_per_step(other)
    if (not ours and not theirs) or math.isnan(ours + theirs):
        return None
    if not ours:
        return f"sends nothing a step where {baseline} sends {amount(theirs, 'bytes')}"
    if not theirs:
        return f"sends {amount(ours, 'bytes')} a step where {baseline} sends nothing"
    ratio = ours / theirs
    if ratio >= 2:
        return f"sends {ratio:.1f}× as many bytes as {baseline}"
    if abs(ratio - 1) > _SAME_VOLUME:
        return f"sends {abs(ratio - 1):.0%} {'fewer' if ratio < 1 else 'more'} bytes than {baseline}"
    return None


def times(row: Comparison) -> tuple[str, str]:
    """Of a run that has an interval: the factor by which the faster of the two wins, and the evidence in brackets."""
    assert row.speedup and row.speedup.low and row.speedup.high
    ratio, low, high = row.speedup.ratio, row.speedup.low, row.speedup.high
    if row.speedup.verdict == "slower":
        ratio, low, high = 1 / ratio, 1 / high, 1 / low
    return f"{ratio:.2f}×", f"95% interval {low:.2f} to {high:.2f}, {phrases.timing_basis([row.run, row.baseline])}"


def speed(row: Comparison, baseline: str | None, resolution: float) -> str:
    """`baseline` is None if the sentence has named it already."""

    def naming(preposition: str) -> str:
        return f" {preposition} {baseline}" if baseline else ""

    speedup = row.speedup
    if speedup is None:
        return f"cannot be told{naming('from')} in speed without a step after warm-up"
    if not speedup.has_interval:
        basis = phrases.timing_basis([row.run, row.baseline])
        ratio = f"{speedup.ratio:.2f}× the speed{naming('of')}"
        if row.run.basis == "modelled":
            return f"is forecast to run at {ratio} ({basis}{'; a tie' if row.is_tie else ''})"
        if row.run.basis == "imported":
            return f"ran at {ratio} ({basis}; no interval without five timed lines or steps of each, so no winner)"
        return f"ran at {ratio} ({basis}; no interval without five shared timing rounds, so no winner)"
    factor, evidence = times(row)
    match speedup.verdict:
        case "faster" | "slower":
            return f"is {factor} {speedup.verdict}{naming('than')} ({evidence})"
        case "equivalent":
            return f"is equivalent{naming('to')} in speed, within {phrases.percent(resolution)} ({factor}, {evidence})"
        case "undecided":
            reason = " after Holm's correction" if speedup.clear else ""
            return f"is undecided{naming('against')} in speed{reason} ({factor}, {evidence})"


def parity(row: Comparison) -> str:
    match row.parity.verdict:
        case "same" if row.parity.undecidable:
            return f"trains the same model up to step {row.parity.agrees_to} (later steps cannot be judged)"
        case "same":
            return "trains the same model"
        case "not checked":
            return "is not checked for parity"
        case "differs":
            return "does not train the same model"
        case "not comparable" if row.parity.is_across_types:
            types = number_types(row.baseline, row.run)
            preposition = "with" if types.endswith("dispatch") else "in"
            overall, worst = map(phrases.distance, (row.parity.error, row.parity.errors["gradient 1"]))
            return (
                f"has a first gradient {overall} away from that {preposition} {types} ({worst} in the worst parameter)"
            )
        case "not comparable":
            return f"is not comparable in what it trains ({row.parity.reason})"
