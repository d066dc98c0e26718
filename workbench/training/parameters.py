"""Allocates a decoder's weights, and keeps the trainable ones in flat buckets that are reduced and updated whole."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from workbench.data.batches import Array
from workbench.model.weights import Piece, Weight
from workbench.parallel.communicator import Communicator, Label, Pending
from workbench_kernels._buffers import view

Reader = Callable[[Piece], Array]


def fill(target: Tensor, values: Array) -> None:
    """Copies into a flat tensor, or into a slice of one."""
    if target.place.is_cpu_place():
        view(target)[:] = values.ravel()
    else:
        paddle.assign(paddle.to_tensor(values.ravel()).astype(target.dtype), output=target)


def on_host(x: Tensor) -> Array:
    return view(x) if x.place.is_cpu_place() else x.numpy()


def load_frozen(weight: Weight, read: Reader, dtype: str) -> None:
    flat = paddle.empty([weight.size], dtype)
    for piece, at in weight.offsets():
        fill(flat[at : at + piece.size], read(piece))
    weight.value = flat.reshape(weight.shape)


class Fragment(NamedTuple):
    """A run of a piece's elements, and where it lies in the bucket."""

    piece: Piece
    first: int  # within the flattened piece
    span: slice


class Bucket:
    """Weights that are reduced over the same ranks at the same time. Each weight is a view into it."""

    def __init__(self, weights: list[Weight], layer: int, comm: Communicator, sharded: bool, dtype: str) -> None:
        first = weights[0]
        self.weights, self.layer, self.group = weights, layer, comm[first.reduce_over]
        self.decays = len(first.shape) > 1
        self.sharded = sharded and self.group.size > 1
        parts = self.group.size if self.sharded else 1
        size = -(-sum(weight.size for weight in weights) // parts)
        part = self.group.index if self.sharded else 0
        self.own = slice(part * size, (part + 1) * size)  # what this rank updates

        twins = 1 if first.distinct else comm["tensor"].size
        self.copies = twins * self.group.size // parts  # ranks that update the same elements
        self.leads = first.distinct or comm["tensor"].index == 0
        self.speaks = self.leads and (self.sharded or self.group.index == 0)  # one of those copies

        self.values, self.gradients = (paddle.zeros([size * parts], "float32") for _ in range(2))
        self.moments = [paddle.zeros([size], "float32") for _ in range(2)]
        # Under bfloat16 the model computes with a narrow copy, and `values` are the master weights.
        self.narrow = None if dtype == "float32" else [paddle.zeros([size * parts], dtype) for _ in range(2)]
        values, gradients = self.narrow or (self.values, self.gradients)
        at = 0
        for weight in weights:
            weight.value = values[at : at + weight.size].view(weight.shape).detach()
            weight.value.stop_gradient = False
            weight.value._copy_gradient_from(gradients[at : at + weight.size].view(weight.shape))
            at += weight.size

    def fragments(self, within: slice | None = None) -> Iterator[Fragment]:
        within, start = within or slice(0, self.values.shape[0]), 0
        for weight in self.weights:
            for piece, at in weight.offsets(start):
                lo, hi = max(at, within.start), min(at + piece.size, within.stop)
                if lo < hi:
                    yield Fragment(piece, lo - at, slice(lo, hi))
            start += weight.size

    def load(self, read: Reader) -> None:
        for piece, _, span in self.fragments():
            fill(self.values[span], read(piece))
        self.publish()

    def publish(self) -> None:
        """Makes a change to `values` the model's."""
        if self.narrow:
            paddle.assign(self.values.astype(self.narrow[0].dtype), output=self.narrow[0])

    def widen(self) -> None:
        """Adds up micro-batches in float32."""
        if self.narrow:
            self.gradients.add_(self.narrow[1].astype("float32"))
            self.narrow[1].zero_()

    def start_reduction(self) -> Pending:
        self.widen()
        label = Label("gradients", "backward", self.layer)
        if self.sharded:
            return self.group.reduce_scatter(self.gradients, label, out=self.gradients[self.own])
        return self.group.all_reduce(self.gradients, label)

    def start_sharing(self, purpose: str) -> Pending:
        """After each rank has changed its own shard of the weights."""
        if not self.sharded:
            return Pending(self.values)
        self.gradients.zero_()
        return self.group.all_gather(self.values[self.own].clone(), Label(purpose, layer=self.layer), out=self.values)


def make_buckets(weights: list[Weight], comm: Communicator, sharded: bool, dtype: str) -> list[Bucket]:
    """A bucket's layer is the one whose backward completes it. Layer -1 is complete only at the end."""
    sorted_weights = collections.defaultdict(list)
    for weight in weights:
        matrix, found = len(weight.shape) > 1, re.match(r"model\.layers\.(\d+)", weight.pieces[0].name)
        layer = int(found[1]) if found and matrix else -1  # norms and biases are too small to go alone
        sorted_weights[layer, weight.reduce_over, weight.distinct, matrix].append(weight)
    return [Bucket(members, key[0], comm, sharded, dtype) for key, members in sorted(sorted_weights.items())]


def whole_index(piece: Piece, first: int, count: int) -> Array:
    """Where a fragment's elements lie in the flattened whole tensor."""
    row, column = np.divmod(np.arange(first, first + count), len(piece.columns))
    return (row + piece.rows.start) * (piece.shape[1] if len(piece.shape) > 1 else 1) + column + piece.columns.start
