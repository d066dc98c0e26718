"""How far a run is from its baseline, step by step, as relative errors. `parity` judges them."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.arrays import Array
from workbench.results.run import RunRecord

FLIPPED_STEPS = 3
"""Taken off the distance between two runs' weights, in learning rates: about what two elements with flipped signs add.
In a small tensor, a single one would otherwise exceed any useful tolerance."""

FLOOR = 1e-3
"""A tensor smaller than this share of the typical one is measured against that size, not its own."""

STATE = ("first moment", "second moment", "weights")
_FIRST_FINGERPRINTS = {1: ("gradient 1", "update"), 2: ("gradient 2",)}  # by update
_COLUMNS = {"loss": "loss", "gradient norm": "grad_norm"}


class Distance(NamedTuple):
    quantity: str
    error: float  # of the worst parameter
    parameter: str | None  # None for a single number
    overall: float  # of all parameters as one vector
    experts_pooled: float  # like `error`, with all experts as one parameter
    is_exact: bool  # bit for bit, which an `error` of 0 need not be


def _norms(fingerprints: Array) -> Array:
    """From [parameters, cells] to each parameter's L2 norm."""
    wide = fingerprints.astype(np.float64)
    return np.sqrt(np.einsum("pc,pc->p", wide, wide))


def _floored(norms: Array) -> Array:
    typical = np.sqrt(np.mean(norms**2))
    return np.maximum(norms, max(FLOOR * typical, 1e-30))


class Yardstick:
    """Measures runs against one baseline. What depends on the baseline alone is worked out once for all of them."""

    def __init__(self, baseline: RunRecord) -> None:
        self.baseline = baseline
        self._sizes: dict[str, Array] = {}  # by array

    @functools.cached_property
    def _is_expert(self) -> Array:
        return np.array([".experts." in name for name in self.baseline.parameters])

    @functools.cached_property
    def _first_rate(self) -> float:
        return next(rate for rate in self.baseline.vectors("steps")["learning_rate"] if rate)

    @functools.cached_property
    def _weight(self) -> Array:
        """[parameters]. Adam blows a tensor's gradient that is all rounding noise up to a full-sized step."""
        gradient = _norms(self.baseline.arrays["gradient 1"])
        return np.where(gradient > 0, gradient / _floored(gradient), 1.0)

    def distances_and_sizes(self, run: RunRecord, array: str) -> tuple[Array, Array]:
        """[parameters] each. A distance is infinite where it is NaN."""
        expected = self.baseline.arrays[array]
        distances = _norms(run.arrays[array] - expected)
        if array == "update" or array.startswith("weights"):
            distances = np.maximum(distances - FLIPPED_STEPS * self._first_rate, 0) * self._weight
        if array not in self._sizes:
            self._sizes[array] = _floored(_norms(expected))
        return np.where(np.isnan(distances), np.inf, distances), self._sizes[array]

    def of_fingerprint(self, run: RunRecord, quantity: str, array: str) -> Distance:
        distances, sizes = self.distances_and_sizes(run, array)
        errors = distances / sizes
        is_expert = self._is_expert
        of_experts = np.linalg.norm(distances[is_expert]) / np.linalg.norm(sizes[is_expert]) if is_expert.any() else 0.0
        return Distance(
            quantity,
            error=float(errors.max()),
            parameter=run.parameters[int(errors.argmax())],
            overall=float(np.linalg.norm(distances) / np.linalg.norm(sizes)),
            experts_pooled=float(errors[~is_expert].max(initial=of_experts)),
            is_exact=np.array_equal(run.arrays[array], self.baseline.arrays[array]),
        )


def relative_errors(baseline: RunRecord, run: RunRecord, quantity: str) -> Array:
    """The relative L2 error of each of `run.parameters`, in a fingerprint of `run.arrays`."""
    distances, sizes = Yardstick(baseline).distances_and_sizes(run, quantity)
    return distances / sizes


def _of_column(baseline: RunRecord, run: RunRecord, column: str, steps: int) -> Array:
    """[steps]. A value that has come near 0 is measured against the mean size of those up to it."""
    expected, got = (one.vectors("steps")[column][:steps] for one in (baseline, run))
    mean_sizes = np.cumsum(np.abs(expected)) / np.arange(1, steps + 1)
    return np.abs(got - expected) / np.maximum(np.maximum(np.abs(expected), mean_sizes), 1e-30)


def first_update(run: RunRecord) -> int:
    """The step that first changed the weights."""
    steps = run.vectors("steps")
    return int(steps["step"][np.argmax(steps["learning_rate"] > 0)])


def by_step(yardstick: Yardstick, run: RunRecord) -> Iterator[tuple[int, list[Distance]]]:
    """Each step, with the distances in all that both runs recorded of it, the most telling first."""
    baseline = yardstick.baseline
    numbers = [
        step for step, _ in zip(*(one.vectors("steps")["step"].tolist() for one in (baseline, run)), strict=False)
    ]
    of_columns = {quantity: _of_column(baseline, run, column, len(numbers)) for quantity, column in _COLUMNS.items()}
    first = first_update(baseline)
    recorded = run.arrays.keys() & baseline.arrays.keys()

    def of_fingerprints(arrays: dict[str, str]) -> list[Distance]:
        return [yardstick.of_fingerprint(run, quantity, name) for quantity, name in arrays.items() if name in recorded]

    for row, step in enumerate(numbers):
        update = step - first + 1
        found = of_fingerprints({name: name for name in _FIRST_FINGERPRINTS.get(update, ())})
        for quantity, errors in of_columns.items():
            if not np.isnan(error := float(errors[row])):
                found.append(Distance(quantity, error, None, error, error, is_exact=error == 0))
        yield step, found + of_fingerprints({quantity: f"{quantity} after {update}" for quantity in STATE})
