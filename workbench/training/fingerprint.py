"""Small summaries of gradients, weights and the optimizer's state, by global name, from which parity is judged.

A summary is a count sketch: each element is added to one of 128 cells with a sign, both chosen by a
hash of its name and its place in the whole tensor. That is linear, so ranks' summaries simply add up
whatever the layout, and the distance between two summaries estimates the distance between the two
tensors to about 6%.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from workbench import protocol
from workbench.arrays import Array
from workbench.protocol import Quantity
from workbench.training.flat import on_host, whole_index
from workbench.training.optimizer import learning_rate
from workbench.training.parameters import Bucket
from workbench.training.task import Task
from workbench.weights.pieces import Piece
from workbench.weights.stored import name_seed
from workbench_kernels._jit import serial

CELLS = 128
CLOSELY_WATCHED = 16
"""After each of the first so many updates the first moment is sent, since it holds the latest gradient."""

Part = tuple[Piece, int, Array]
"""A run of a flattened piece's elements: the piece, the first element's place in it, and the values."""


@serial
def _sketch(values: Array, first: int, width: int, stride: int, origin: int, seed: int, cells: Array) -> None:
    """`values` start at element `first` of a block `width` wide, at `origin` in a tensor `stride` wide."""
    row, column = divmod(first, width)
    for value in values:
        h = (np.uint64(origin + row * stride + column) + seed) * np.uint64(0x9E3779B97F4A7C15)
        h = (h ^ (h >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        cells[h >> np.uint64(56)] += value  # the second half of the cells counts negative
        column += 1
        if column == width:
            row += 1
            column = 0


def _sketches(parts: Iterable[Part]) -> dict[str, Array]:
    found = {}
    for piece, first, values in parts:
        cells = np.zeros(2 * CELLS)
        stride = math.prod(piece.shape[1:])
        origin = piece.rows.start * stride + piece.columns.start
        _sketch(values, first, len(piece.columns), stride, origin, np.uint64(name_seed(piece.name)), cells)
        found[piece.name] = cells[:CELLS] - cells[CELLS:]
    return found


def _wholes(parts: Iterable[Part]) -> dict[str, Array]:
    """Whole tensors, which are zero outside the parts."""
    found = {}
    for piece, first, values in parts:
        found[piece.name] = np.zeros(piece.shape, np.float32)
        found[piece.name].ravel()[whole_index(piece, first, len(values))] = values
    return found


def parts_of(buckets: list[Bucket], quantity: Quantity) -> Iterator[Part]:
    """This rank's part. Of the ranks that hold the same elements, only one gives them."""
    for bucket in buckets:
        if bucket.is_first_replica:
            own = {
                "gradient": bucket.gradient,
                "weights": bucket.master,
                "first moment": bucket.moments[0],
                "second moment": bucket.moments[1],
            }
            flat = on_host(own[quantity])
            for piece, first, span, is_redundant in bucket.flat.fragments():
                if not is_redundant:
                    yield piece, first, flat[span]


class Fingerprints:
    """Sends the starting weights, the gradients of the first two updates, and the `state` from time to time.

    All of it is sent after updates 1, 2, 4, 8 and so on, and after the last. An update is a step that changes weights.
    """

    def __init__(
        self, job: protocol.Train, task: Task, steps: range, parts: Callable[[Quantity], Iterable[Part]],
        state: tuple[Quantity, ...] = ("weights", "first moment", "second moment"),
    ) -> None:  # fmt: skip
        self._first = next((step for step in steps if learning_rate(task.config, step, steps[-1])), steps.stop)
        self._last = steps.stop - 1
        self._whole_gradient = job.whole_gradient
        self._emit = task.emit
        self._parts = parts
        self._state = state

    def update_at(self, step: int) -> int | None:
        """None for the first step of a warm-up, whose rate is 0."""
        return step - self._first + 1 if step >= self._first else None

    def before_update(self, step: int) -> None:
        update = self.update_at(step)
        if update == 1:
            self._send("weights", update)
        if update in (1, 2):
            self._send("gradient", update)

    def after_update(self, step: int) -> None:
        update = self.update_at(step)
        if update is None:
            return
        sends_all = update.bit_count() == 1 or step == self._last
        for quantity in self._state:
            if sends_all or (quantity == "first moment" and update <= CLOSELY_WATCHED):
                self._send(quantity, update + 1)

    def _send(self, quantity: Quantity, update: int) -> None:
        if not self._whole_gradient:
            self._emit(protocol.Fingerprinted(quantity, update, _sketches(self._parts(quantity))))
        elif (quantity, update) == ("gradient", 1):
            self._emit(protocol.Fingerprinted(quantity, update, _wholes(self._parts(quantity))))
