"""Speed-ups with intervals, from timing rounds."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

LEVEL = 0.05


@dataclasses.dataclass(frozen=True)
class Speedup:
    """Above 1 is faster than the baseline. Without shared rounds there is a ratio and no interval."""

    ratio: float
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    rounds: int = 0
    winner: bool = False  # differs from its baseline after Holm's correction over the whole study

    @property
    def clear(self) -> bool:
        """The 95% interval does not cover 1."""
        return self.low is not None and self.high is not None and not self.low <= 1 <= self.high

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return f"{self.ratio:.2f}× (no interval)"
        return f"{self.ratio:.2f}× [{self.low:.2f}, {self.high:.2f}]" + ("" if self.clear else ", no clear difference")


def mean_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean, half the width of its 95% interval by Student's t, and the p-value against 0."""
    from scipy.special import stdtr, stdtrit

    mean, freedom = statistics.fmean(values), len(values) - 1
    error = statistics.stdev(values) / math.sqrt(len(values))
    p_value = 2 * stdtr(freedom, -abs(mean) / error) if error else float(mean == 0)
    return mean, float(stdtrit(freedom, 1 - LEVEL / 2)) * error, float(p_value)


def speedup(baseline: Sequence[float], other: Sequence[float]) -> Speedup:
    """From the two runs' times in the same rounds. Steps within a round are not independent; rounds are."""
    mean, half, p_value = mean_interval([math.log(a / b) for a, b in zip(baseline, other, strict=True)])
    return Speedup(math.exp(mean), math.exp(mean - half), math.exp(mean + half), p_value, len(other))


def holm(p_values: Sequence[float]) -> list[bool]:
    """Which of several comparisons stand, with a 5% chance that any does so falsely."""
    standing = [False] * len(p_values)
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > LEVEL / (len(p_values) - place):
            break
        standing[index] = True
    return standing
