"""A saved study against the same configurations run again: what has changed?"""

import collections
import dataclasses
import math

from workbench.results import parity, ties
from workbench.results.run import RunRecord
from workbench.results.statistics import Speedup
from workbench.results.study import StudyRecord


@dataclasses.dataclass(frozen=True)
class Recheck:
    """One configuration, then and now."""

    label: str
    error: str | None = None  # why it does not run any more; nothing else is known then
    gradients: parity.Parity | None = None
    bytes_then: int = 0  # in the steps that were compared
    bytes_now: int = 0
    bytes_changed: bool = False  # in any of them, for any purpose
    speedup_then: Speedup | None = None  # None for a baseline
    speedup_now: Speedup | None = None
    has_fallen: bool = False

    @property
    def passed(self) -> bool:
        differs = self.gradients is not None and self.gradients.verdict == "differs"
        return not (self.error or differs or self.bytes_changed or self.has_fallen)


def has_fallen(then: Speedup, now: Speedup, resolution: float) -> bool:
    """By more than the resolution, and by more than the two intervals together allow. They are independent."""
    if not (then.low and now.high):
        return False
    noise = math.hypot(math.log(then.ratio / then.low), math.log(now.high / now.ratio))
    return math.log(then.ratio / now.ratio) > max(noise, math.log1p(resolution))


def _bytes_sent(run: RunRecord, before_step: float) -> collections.Counter[tuple[int, str]]:
    calls = run.columns("calls")
    sent = collections.Counter[tuple[int, str]]()
    for step, during, purpose, size in zip(
        *(calls[name] for name in ("step", "during", "purpose", "bytes_sent")), strict=True
    ):
        if during == "step" and step < before_step:
            sent[step, purpose] += size
    return sent


def recheck(saved: StudyRecord, again: StudyRecord, repeats: dict[RunRecord, RunRecord]) -> list[Recheck]:
    """`repeats` gives, for each saved run to check, its repeat in `again`."""
    found = []
    for then, now in repeats.items():
        label = saved.label_of(then)
        if now.status != "ok":
            found.append(Recheck(label, error=now.error or now.status))
            continue
        gradients = parity.compare_records(then, now)
        # Once rounding has sent a token to another expert, other bytes are no fault.
        is_exact = not any(gradients.errors.values())
        end = ties.first_flip(then, now) if gradients.verdict == "same" and not is_exact else None
        bytes_then, bytes_now = (_bytes_sent(run, end or math.inf) for run in (then, now))
        row = Recheck(label, None, gradients, bytes_then.total(), bytes_now.total(), bytes_then != bytes_now)
        baseline = saved.baselines[then]
        if baseline != then and baseline in repeats and repeats[baseline].status == "ok":
            before = saved.speedups.get(then)
            after = again.speedup(repeats[baseline], now)
            fallen = bool(before and after and has_fallen(before, after, saved.resolution))
            row = dataclasses.replace(row, speedup_then=before, speedup_now=after, has_fallen=fallen)
        found.append(row)
    return found
