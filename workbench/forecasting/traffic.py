"""The transfers of a step, by the ledger's rules, and how long each takes. Arrays are by rank."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench.config import Config
from workbench.data.batches import Array
from workbench.forecasting.hardware import Hardware
from workbench.forecasting.routing import Load
from workbench.model.architecture import Architecture
from workbench.parallel.grid import Axis, Grid
from workbench.parallel.link import parse_link

_OPPOSITE = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


class Group:
    """Whom each rank sends to: the others along an axis, or its neighbour `shift` ranks on."""

    def __init__(self, grid: Grid, per_node: int, axis: Axis | int) -> None:
        self.ranks, self.per_node = np.arange(grid.ranks), per_node
        if isinstance(axis, int):
            self.size, self._rows, self._row = (2, np.stack([self.ranks, self.ranks + axis], axis=1), self.ranks)
            near = self._rows[:, 1] // per_node == self.ranks // per_node
        else:
            self._rows = np.array(grid.groups(axis))
            self.size, self._row = self._rows.shape[1], np.zeros_like(self.ranks)
            self._row[self._rows] = np.arange(len(self._rows))[:, None]
            place = self._row * grid.ranks + self.ranks // per_node
            _, which, together = np.unique(place, return_inverse=True, return_counts=True)
            near = together[which] - 1
        self.peers = np.stack([near, self.size - 1 - near])  # [inside the node or between nodes, ranks]

    def members(self) -> Array:
        return self._rows[self._row]

    @functools.cached_property
    def sides(self) -> Array:
        """[inside or between, ranks, members], with neither for the rank itself."""
        members, own = self.members(), self.ranks[:, None]
        near = members // self.per_node == own // self.per_node
        return np.stack([near & (members != own), ~near])


group_of = functools.lru_cache(maxsize=64)(Group)


class Splits:
    """Rows of an uneven all-to-all over consecutive ranks: [ranks, members]."""

    def __init__(self, rows: Array, group: Group, back: "Splits | None" = None) -> None:
        self.rows, self.sent = rows, np.einsum("srm,rm->sr", group.sides, rows)
        blocks = rows.reshape(-1, group.size, group.size)
        self.back = back or Splits(blocks.swapaxes(1, 2).reshape(rows.shape), group, self)


@dataclasses.dataclass(frozen=True)
class Call:
    """Like transfers. Over all `calls`, a peer gets `size` bytes, or that for each of its rows."""

    purpose: str
    op: str
    group: Group
    size: Any
    calls: Any
    splits: Splits | None = None
    blocks: bool = False  # nothing can run behind it

    def reverse(self) -> "Call":
        """What carries its gradient."""
        return dataclasses.replace(self, op=_OPPOSITE.get(self.op, self.op), splits=self.splits and self.splits.back)

    @functools.cached_property
    def sent(self) -> Array:
        """[inside or between, ranks]"""
        return self.size * (self.splits.sent if self.splits else self.group.peers)

    def seconds(self, c: Config, hardware: Hardware) -> tuple[Array, Array]:
        """How long the calls take on each rank, and how much of that could pass behind compute."""
        group, calls = self.group, np.maximum(self.calls, 1)
        near, far = (np.maximum(self.sent, self.reverse().sent) if self.splits else self.sent) / calls
        if self.op == "recv":  # its time is the send's
            return 0 * near, 0 * near
        network = None if c.link else next(iter(hardware.networks.values()), None)
        local, crosses = group.peers[0] + 1, group.peers[1] > 0
        ring, hops = self.op in ("all_gather", "reduce_scatter", "all_reduce"), 1 + (self.op == "all_reduce")
        curve = hardware.curve(self.op, int(local.max()) if hardware.networks else group.size)
        own = whole = curve.seconds(near + far * (ring & (local > 1)) if hardware.networks else near + far)
        if network:
            # A ring leaves a node once, and the node's members share that load over their own adapters.
            crossing = (near + far) / local if ring else far
            steps = hops * np.maximum(np.log2(group.size / local), 1) if ring else 1
            own = whole = np.maximum(own, crosses * crossing / network.bandwidth) + crosses * steps * network.latency
        for text, size, peers in zip((c.intra_node_link, c.link), (near, far), group.peers, strict=True):
            if text:  # as `parallel.link.Wire` imposes it, beside the real transfer
                link = parse_link(text)
                whole = np.maximum(whole, (peers > 0) * (size / link.bytes_per_second + hops * link.latency))
        if hardware.device == "cpu" and (c.link or c.intra_node_link):  # the ranks agree on the time of arrival
            note = hardware.curve("all_reduce", group.size).latency
            own, whole = own + note, whole + note
        hideable = (whole - own * (1 - hardware.overlap)) * (not self.blocks)
        return whole * self.calls, hideable * self.calls


class Dispatch(NamedTuple):
    """One MoE layer's exchange over a step. Each count is [ranks]."""

    forward: list[Call]
    backward: list[Call]
    computed: Array  # rows that go through this rank's experts
    moved: Array  # rows that it gathers, scatters or copies around them
    kept: Array  # rows that it holds for backward, besides the experts' own
    padding: Array  # rows that are sent and hold no token


class _Exchange:
    """Has a method for each dispatcher of `parallel.dispatch`."""

    def __init__(self, c: Config, model: Architecture, group: Group, own: Array, real: Array, load: Load) -> None:
        self.c, self.model, self.group, self.own, self.real, self.load = c, model, group, own, real, load
        self.item = 4 if c.dtype == "float32" else 2
        self.held, self.row = model.experts // group.size, model.hidden * self.item
        self.copies = self._everywhere(load.copies.sum(axis=1))
        arriving = load.copies.reshape(-1, group.size, group.size).sum(axis=1)
        self.arriving = self._everywhere(arriving.ravel())

    def _everywhere(self, values: Array) -> Array:
        return np.concatenate([values] * self.c.pipeline_parallel_degree)

    def _largest(self, values: Array) -> Array:
        """In each batch, over the group."""
        return values.reshape(-1, self.group.size, values.shape[1]).max(axis=1).repeat(self.group.size, axis=0)

    def _call(self, purpose: str, op: str, size: Any, splits: Splits | None = None) -> Call:
        return Call(purpose, op, self.group, size, self.own.shape[1], splits)

    def _counts(self, numbers: int) -> Call:
        return dataclasses.replace(self._call("routing", "all_to_all", 4 * numbers * self.own.shape[1]), blocks=True)

    def _there_and_back(self, op: str, size: Any, splits: Splits | None = None) -> list[Call]:
        there = self._call("dispatch", op, size, splits)
        return [there, dataclasses.replace(there.reverse(), purpose="combine")]

    def _result(self, integers: list[Call], tensors: list[Call], *rows: Array) -> Dispatch:
        return Dispatch(integers + tensors, [call.reverse() for call in tensors], *rows)

    def allgather(self) -> Dispatch:
        rows, top_k = self._everywhere(self._largest(self.own).sum(axis=1)), self.model.top_k
        ids, weights = (self._call("routing", "all_gather", rows * top_k * item) for item in (4, self.item))
        tensors = [weights, *self._there_and_back("all_gather", rows * self.row)]
        moved, padding = self.arriving + rows * self.group.size, rows - self._everywhere(self.own.sum(axis=1))
        kept = self.arriving + 2 * rows * self.group.size
        return self._result([self._counts(1), ids], tensors, self.arriving, moved, kept, padding)

    def alltoallv(self) -> Dispatch:
        tensors = self._there_and_back("all_to_all", self.row, Splits(self._everywhere(self.load.copies), self.group))
        moved = self.copies + self.arriving * (self.group.size > 1)
        return self._result([self._counts(self.held)], tensors, self.arriving, moved, 2 * moved, 0 * moved)

    def alltoallv_dedup(self) -> Dispatch:
        splits, top_k = Splits(self._everywhere(self.load.tokens), self.group), self.model.top_k
        ids, weights = (self._call("routing", "all_to_all", top_k * item, splits) for item in (4, self.item))
        tensors = [weights, *self._there_and_back("all_to_all", self.row, splits)]
        out, back = splits.rows.sum(axis=1), splits.back.rows.sum(axis=1)
        moved, kept = self.arriving + (out + back) / 2, self.arriving + 2 * (out + back)
        return self._result([self._counts(1), ids], tensors, self.arriving, moved, kept, 0 * moved)

    def alltoall_padded(self) -> Dispatch:
        factor, model = self.c.capacity_factor, self.model
        if factor is None:
            capacity = self._largest(self.load.busiest)
        else:
            capacity = np.ceil(np.round(factor * self._largest(self.real * model.top_k) / model.experts, 9))
        slots = self._everywhere(capacity.sum(axis=1)) * model.experts
        tensors = self._there_and_back("all_to_all", slots // self.group.size * self.row)
        moved, padding = slots * (1 + (self.group.size > 1)), np.maximum(slots - self.copies, 0)
        return self._result([self._counts(1)], tensors, slots, moved, 2 * moved, padding)


DISPATCHERS: dict[str, Callable[[_Exchange], Dispatch]] = {
    name: method for name, method in vars(_Exchange).items() if not name.startswith("_")
}


def dispatch(c: Config, model: Architecture, group: Group, own: Array, real: Array, load: Load) -> Dispatch:
    """`own` is the tokens that a stage's ranks route in each batch; `real` leaves out padding."""
    return DISPATCHERS[c.dispatch](_Exchange(c, model, group, own, real, load))


def reductions(group: Group, elements: Array, sharded: bool) -> Iterator[Call]:
    """Of one bucket of float32 gradients."""
    calls = (elements > 0) * 1
    if sharded:
        shard = -(-elements // group.size) * 4
        yield Call("gradients", "reduce_scatter", group, shard, calls)
        yield Call("parameters", "all_gather", group, shard, calls)
    else:
        yield Call("gradients", "all_reduce", group, 8 * elements // group.size, calls)
