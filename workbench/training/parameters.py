"""Allocates a decoder's weights, and keeps the trainable ones in flat buckets that are reduced and updated whole."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from workbench.arrays import Array
from workbench.model.weights import Weight
from workbench.parallel.communicator import Communicator, Label, Pending
from workbench.weights.pieces import Piece
from workbench_kernels._bfloat16 import narrow_into
from workbench_kernels._buffers import view
from workbench_kernels._gradients import add_up_in

Reader = Callable[[Piece], Array]


def fill(target: Tensor, values: Array) -> None:
    """Copies into a flat tensor, or into a slice of one."""
    if target.place.is_cpu_place() and target.dtype != paddle.bfloat16:
        view(target)[:] = values.ravel()
    else:
        narrow_into(paddle.to_tensor(values.ravel().astype(np.float32)), target)


def on_host(x: Tensor) -> Array:
    return view(x) if x.place.is_cpu_place() else x.numpy()


def load_frozen(weight: Weight, read: Reader, dtype: str) -> None:
    flat = paddle.empty([weight.size], weight.dtype or dtype)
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
        self.weights = weights
        self.layer = layer
        self.group = comm[first.reduce_over]
        self.decays = len(first.shape) > 1
        self.sharded = sharded and self.group.size > 1
        shards = self.group.size if self.sharded else 1
        shard = self.group.index if self.sharded else 0
        size = -(-sum(weight.size for weight in weights) // shards)  # of a shard
        self.own = slice(shard * size, (shard + 1) * size)  # what this rank updates

        # The ranks that update the same elements: all of the group unless it shards them, and all of the tensor group
        # unless their gradients differ. One of them counts in fingerprints and writes checkpoints.
        tensor = comm["tensor"]
        self.replicas = self.group.size // shards * (1 if first.distinct else tensor.size)
        self.is_first_replica = (self.sharded or self.group.index == 0) and (first.distinct or tensor.index == 0)

        self.values, self.gradients = (paddle.zeros([size * shards], "float32") for _ in range(2))
        self.moments = [paddle.zeros([size], "float32") for _ in range(2)]
        # Under bfloat16 the model computes with a narrow copy, and `values` are the master weights.
        self.narrow = None if dtype == "float32" else paddle.zeros([size * shards], dtype)
        values = self.values if self.narrow is None else self.narrow
        at = 0
        for weight in weights:
            weight.value = values[at : at + weight.size].view(weight.shape).detach()
            weight.value.stop_gradient = False
            add_up_in(weight.value, self.gradients[at : at + weight.size].view(weight.shape))
            at += weight.size

    def fragments(self, within: slice | None = None) -> Iterator[Fragment]:
        within = within or slice(0, self.values.shape[0])
        start = 0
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
        """Copies the master weights to those that the model computes with. Call it after changing `values`."""
        if self.narrow is not None:
            narrow_into(self.values, self.narrow)

    def start_reduction(self) -> Pending:
        label = Label("gradients", "backward", self.layer)
        if self.sharded:
            return self.group.reduce_scatter(self.gradients, label, out=self.gradients[self.own])
        return self.group.all_reduce(self.gradients, label)

    def start_gathering(self, purpose: str) -> Pending:
        """Gathers the weights after each rank has changed its own shard, and clears the other shards' gradients."""
        if not self.sharded:
            return Pending(self.values)
        self.gradients.zero_()
        return self.group.all_gather(self.values[self.own].clone(), Label(purpose, layer=self.layer), out=self.values)


def make_buckets(weights: list[Weight], comm: Communicator, *, sharded: bool, dtype: str) -> list[Bucket]:
    """A bucket's layer is the one whose backward completes it. Layer -1 is complete only at the end."""
    alike = collections.defaultdict(list)
    for weight in weights:
        is_matrix = len(weight.shape) > 1
        in_layer = re.match(r"model\.layers\.(\d+)", weight.pieces[0].name)
        layer = int(in_layer[1]) if in_layer and is_matrix else -1  # norms and biases are too small to go alone
        alike[layer, weight.reduce_over, weight.distinct, is_matrix].append(weight)
    return [Bucket(members, layer, comm, sharded, dtype) for (layer, *_), members in sorted(alike.items())]


def whole_index(piece: Piece, first: int, count: int) -> Array:
    """Where a fragment's elements lie in the flattened whole tensor."""
    row, column = np.divmod(np.arange(first, first + count), len(piece.columns))
    return (row + piece.rows.start) * (piece.shape[1] if len(piece.shape) > 1 else 1) + column + piece.columns.start
