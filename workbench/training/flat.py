"""Weights that are kept, reduced and gathered together, and where each lies in their flat buffer."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from workbench.arrays import Array
from workbench.model.weights import Weight
from workbench.parallel.communicator import Communicator
from workbench.weights.pieces import Piece
from workbench_kernels._bfloat16 import narrow_into
from workbench_kernels._buffers import view

Reader = Callable[[Piece], Array]

OUTSIDE = -1
"""In place of a layer: the embedding and the head, and all norms and biases, which are too small to go alone."""


def fill(target: Tensor, values: Array) -> None:
    """Copies into a flat tensor, or into a slice of one."""
    if target.place.is_cpu_place() and target.dtype != paddle.bfloat16:
        view(target)[:] = values.ravel()
    else:
        narrow_into(paddle.to_tensor(values.ravel().astype(np.float32)), target)


def on_host(x: Tensor) -> Array:
    return view(x) if x.place.is_cpu_place() else x.numpy()


class Fragment(NamedTuple):
    """A run of a piece's elements, and where it lies in a part of the buffer."""

    piece: Piece
    first: int  # within the flattened piece
    span: slice
    is_redundant: bool  # it is of an expert that an earlier slot holds too


class Flat:
    """Weights of one layer that the same ranks hold. If it is `sharded`, each of those owns an equal run of the buffer."""

    def __init__(self, weights: list[Weight], layer: int, comm: Communicator, *, sharded: bool) -> None:
        self.weights = weights
        self.layer = layer
        self.group = comm[weights[0].reduce_over]
        self.sharded = sharded and self.group.size > 1
        shards = self.group.size if self.sharded else 1
        shard = self.group.index if self.sharded else 0
        self.own_size = -(-sum(weight.size for weight in weights) // shards)
        self.size = self.own_size * shards
        self.own = slice(shard * self.own_size, (shard + 1) * self.own_size)

    def views(self, buffer: Tensor) -> Iterator[Tensor]:
        """Each weight's part of a whole buffer, in its shape."""
        at = 0
        for weight in self.weights:
            yield buffer[at : at + weight.size].view(weight.shape).detach()
            at += weight.size

    def fragments(self, part: slice | None = None) -> Iterator[Fragment]:
        """What lies in a part of the buffer, by default this rank's own."""
        part = part or self.own
        start = 0
        for weight in self.weights:
            for index, (piece, at) in enumerate(weight.offsets(start)):
                lo, hi = max(at, part.start), min(at + piece.size, part.stop)
                if lo < hi:
                    yield Fragment(piece, lo - at, slice(lo - part.start, hi - part.start), index in weight.redundant)
            start += weight.size

    def load(self, target: Tensor, read: Reader) -> None:
        """Fills a whole buffer, or this rank's part of one."""
        for piece, first, span, _ in self.fragments(slice(0, self.size) if target.shape[0] == self.size else None):
            fill(target[span], read(piece).ravel()[first : first + span.stop - span.start])


def flats_of(weights: list[Weight], comm: Communicator, *, sharded: bool) -> list[Flat]:
    """A flat's layer is the one whose backward completes its gradient."""
    alike = collections.defaultdict(list)
    for weight in weights:
        is_matrix = len(weight.shape) > 1
        in_layer = re.match(r"model\.layers\.(\d+)", weight.pieces[0].name)
        layer = int(in_layer[1]) if in_layer and is_matrix else OUTSIDE
        alike[layer, weight.reduce_over, weight.distinct, is_matrix].append(weight)
    return [Flat(members, layer, comm, sharded=sharded) for (layer, *_), members in sorted(alike.items())]


def whole_index(piece: Piece, first: int, count: int) -> Array:
    """Where a fragment's elements lie in the flattened whole tensor."""
    row, column = np.divmod(np.arange(first, first + count), len(piece.columns))
    return (row + piece.rows.start) * (piece.shape[1] if len(piece.shape) > 1 else 1) + column + piece.columns.start
