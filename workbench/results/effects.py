"""What each axis of a grid does to the step time, and where that depends on another axis."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.arrays import Array
from workbench.results.design import design_of
from workbench.results.rounds import ratio_over
from workbench.results.statistics import FEWEST_ROUNDS, Speedup, judged
from workbench.results.study import StudyRecord


@dataclasses.dataclass(frozen=True)
class Interaction:
    """How an effect changes when another axis goes from its first value to `value`."""

    axis: str
    first: Any
    value: Any
    at_first: Speedup  # the effect there
    at_value: Speedup
    change: Speedup  # the second over the first


@dataclasses.dataclass(frozen=True)
class Effect:
    """Of one value of an axis against its first, as a geometric mean over all values of the other axes."""

    axis: str
    first: Any
    value: Any
    speedup: Speedup
    interactions: list[Interaction]

    @property
    def clear_interactions(self) -> list[Interaction]:
        return [found for found in self.interactions if found.change.verdict in ("faster", "slower")]


def effects(study: StudyRecord) -> list[Effect]:
    """From the rounds that timed every run. Empty unless the runs are a finished grid of two or more axes.

    Holm's correction is over all main effects and all interactions of two axes.
    """
    rounds = study.whole_rounds
    if not study.runs or len(study.finished) < len(study) or len(rounds) < FEWEST_ROUNDS:
        return []
    grid = design_of(study.settings)
    if grid is None or grid.design != "grid" or len(grid.axes) < 2:
        return []
    log_seconds = np.log([[entry.timings[run.id].step_seconds for run in study] for entry in rounds])  # [rounds, runs]

    has_value = {  # [runs] each
        (axis, repr(value)): np.array([settings[axis] == value for settings in study.settings])
        for axis, values in grid.axes.items()
        for value in values
    }

    def mean_where(cell: Mapping[str, Any]) -> Array:
        """[rounds]"""
        is_in_cell = np.all([has_value[axis, repr(value)] for axis, value in cell.items()], axis=0)
        return log_seconds[:, is_in_cell].mean(axis=1)

    def samples(axis: str, value: Any, where: Mapping[str, Any]) -> Array:
        return mean_where({**where, axis: grid.axes[axis][0]}) - mean_where({**where, axis: value})

    def interval(values: Array) -> Speedup:
        return ratio_over(rounds, values.tolist())

    changes = [(axis, values[0], value) for axis, values in grid.axes.items() for value in values[1:]]
    tests = {}  # by the places of one change or two
    for index, (axis, _, value) in enumerate(changes):
        tests[frozenset([index])] = interval(samples(axis, value, {}))
    halves = {}
    for (index, (axis, _, value)), (other_index, (other, first, then)) in itertools.permutations(enumerate(changes), 2):
        if other != axis:
            before = samples(axis, value, {other: first})
            after = samples(axis, value, {other: then})
            halves[index, other_index] = interval(before), interval(after)
            tests[frozenset([index, other_index])] = interval(after - before)  # the same, whichever of them is first
    verdicts = dict(zip(tests, judged(list(tests.values()), study.resolution), strict=True))

    def interactions(index: int) -> list[Interaction]:
        return [
            Interaction(*other, *halves[index, other_index], verdicts[frozenset([index, other_index])])
            for other_index, other in enumerate(changes)
            if (index, other_index) in halves
        ]

    return [Effect(*change, verdicts[frozenset([index])], interactions(index)) for index, change in enumerate(changes)]
