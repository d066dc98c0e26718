"""The transfers of a step, counted by the ledger's rules, and how long each takes. Arrays are by rank."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.arrays import Array
from workbench.catalog.cost import Amount
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.catalog.traffic import PURPOSES, Declared, Traffic
from workbench.config import Config
from workbench.forecasting.hardware import Hardware, Leg
from workbench.forecasting.ranks import Group, Ranks, Sides
from workbench.rules import grid_of
from workbench.topology.link import parse_link

_OPPOSITE = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}
_RINGS = ("all_gather", "reduce_scatter", "all_reduce")


class Splits:
    """The rows that each rank sends to each member in an uneven all-to-all, among evenly spaced ranks.

    `rows` [ranks, members] may stop after any number of whole groups, which the later ranks then repeat.
    """

    def __init__(self, rows: Array, group: Group, back: "Splits | None" = None) -> None:
        self._rows = rows
        first, own, end = group.places
        self._row_of_rank = np.arange(len(own)) % len(rows)
        running = np.zeros((len(rows), group.size + 1))
        np.cumsum(rows, axis=1, out=running[:, 1:])

        def to_members(start: Amount, stop: Amount) -> Array:
            return running[self._row_of_rank, stop] - running[self._row_of_rank, start]

        inside = to_members(first, own) + to_members(own + 1, end)
        self.sent = Sides(inside, to_members(0, first) + to_members(end, group.size))
        by_group = rows.reshape(-1, group.size, group.stride, group.size)
        self.back = back or Splits(by_group.swapaxes(1, 3).reshape(rows.shape), group, self)  # of the reply

    def rows(self) -> Array:
        """[ranks, members], for all ranks."""
        return self._rows[self._row_of_rank]


class Duration(NamedTuple):
    seconds: Array
    hideable: Array  # the part that could pass behind compute


@dataclasses.dataclass(frozen=True)
class Call:
    """A transfer that each rank makes `calls` times in a pass."""

    purpose: str
    op: str
    group: Group
    size: Amount  # bytes to each peer over all the calls; with `splits`, bytes of one row
    calls: Amount
    splits: Splits | None = None
    blocks: bool = False  # nothing can run behind it
    leg: Leg | None = None  # DeepEP makes it in one kernel with the pass's other calls of this leg

    def reverse(self) -> "Call":
        """The call that carries its gradient."""
        splits = self.splits.back if self.splits else None
        return dataclasses.replace(self, op=_OPPOSITE.get(self.op, self.op), splits=splits)

    @functools.cached_property
    def sent(self) -> Sides:
        """Bytes, over all the calls."""
        inside, between = self.splits.sent if self.splits else self.group.peers
        return Sides(self.size * inside, self.size * between)

    @functools.cached_property
    def load(self) -> Sides:
        """Bytes of one call, in the busier of a link's two directions."""
        busier = Sides(*map(np.maximum, self.sent, self.reverse().sent)) if self.splits else self.sent
        calls = np.maximum(self.calls, 1)
        return Sides(busier.inside / calls, busier.between / calls)

    @property
    def _hops(self) -> int:
        """An all-reduce is a reduce-scatter and then an all-gather."""
        return 2 if self.op == "all_reduce" else 1

    def duration(self, c: Config, hardware: Hardware) -> Duration:
        """Of all the calls, on each rank."""
        if self.op == "recv":  # its time is the send's
            nothing = np.zeros(len(self.group.peers.inside))
            return Duration(nothing, nothing)
        size = self.load
        real = self._on_hardware(size, c, hardware)
        whole = np.maximum(real, self._on_emulated_links(size, c))
        if hardware.device == "cpu" and (c.link or c.intra_node_link):
            # To emulate a link, the ranks find the latest time of arrival with a small all-reduce of their own.
            emulation_overhead = hardware.curve("all_reduce", self.group.size).latency
            real = real + emulation_overhead
            whole = whole + emulation_overhead
        return self.lasting(whole, real, hardware)

    def lasting(self, whole: Array, real: Array, hardware: Hardware) -> Duration:
        """If each call takes `whole` seconds, of which all but `real` are an emulated link's delay."""
        # That delay needs no processor. Of the real transfer, only the profile's share can be hidden.
        share = hardware.overlap
        if self.purpose in PURPOSES and hardware.dispatch_overlap is not None:
            share = hardware.dispatch_overlap
        hideable = np.zeros_like(whole) if self.blocks else whole - real * (1 - share)
        return Duration(whole * self.calls, hideable * self.calls)

    def _on_hardware(self, size: Sides, c: Config, hardware: Hardware) -> Array:
        """Seconds of one call that sends `size` bytes."""
        total = size.inside + size.between
        if not hardware.networks:  # its curves hold between any two ranks
            return hardware.curve(self.op, self.group.size).seconds(total)

        is_ring = self.op in _RINGS
        on_node = self.group.on_node
        # In a ring, what is meant for other nodes passes through a neighbour on this one.
        through_node = np.where(on_node > 1, total, size.inside) if is_ring else size.inside
        inside = hardware.curve(self.op, self.group.most_on_node).seconds(through_node)
        if c.link or not self.group.leaves_nodes:  # a link stands in for the profile's network
            return inside

        network = hardware.network
        if is_ring:  # it leaves a node once, and the node's members share that load over their own adapters
            crossing = total / on_node
            nodes = self.group.size / on_node
            if self.op == "all_reduce":  # which sums inside each node first: between two, that about halves the load
                crossing = crossing * (1 - 1 / nodes) / (1 - 1 / self.group.size)
            # Assumed: where latency matters, the library switches to a tree over the nodes, and pays it once a level.
            latencies = self._hops * np.maximum(np.log2(nodes), 1)
        else:
            crossing = size.between
            latencies = 1
        across = np.maximum(inside, network.crossing_seconds(crossing)) + latencies * network.latency
        return np.where(self.group.peers.between > 0, across, inside)

    def _on_emulated_links(self, size: Sides, c: Config) -> Amount:
        """Seconds of one call, as `topology.link.Wire` imposes them beside the real transfer."""
        slowest: Amount = 0.0
        for name, sent, peers in zip((c.intra_node_link, c.link), size, self.group.peers, strict=True):
            if name:
                link = parse_link(name)
                seconds = sent / link.bytes_per_second + self._hops * link.latency
                slowest = np.maximum(slowest, np.where(peers > 0, seconds, 0.0))
        return slowest


Timed = list[tuple[Call, Duration]]


def runs_as_deepep(c: Config, hardware: Hardware) -> bool:
    is_timed = hardware.deepep and hardware.networks and not (c.link or c.intra_node_link)
    return bool(is_timed and DISPATCHERS[c.dispatch].as_deepep)


def with_durations(calls: Sequence[Call], c: Config, hardware: Hardware) -> Timed:
    """For the calls of one pass through one part. Those of one DeepEP kernel share its time by their bytes."""
    timed = [(call, call.duration(c, hardware)) for call in calls if not call.leg]
    for leg, relay in hardware.deepep.items():
        if loads := [(call, call.load) for call in calls if call.leg == leg]:
            grid = grid_of(c)
            inside = sum(load.inside for _, load in loads)
            between = sum(load.between for _, load in loads)
            seconds = relay.seconds(inside, between, grid.expert // grid.local, hardware.network)
            for call, load in loads:
                own = seconds * sum(load) / np.maximum(inside + between, 1e-30)
                timed.append((call, call.lasting(own, own, hardware)))
    return timed


def dispatch_calls(traffic: Traffic, ranks: Ranks, *, as_deepep: bool) -> tuple[list[Call], list[Call]]:
    """The calls of forward and of backward, from what a dispatcher has declared for one stage."""
    batches = traffic.tokens.shape[1]
    splits_by_rows: dict[int, Splits] = {}  # a dispatcher uses the same rows several times, and they are large

    def call_for(declared: Declared, *, in_backward: bool) -> Call:
        group = ranks.group(declared.hop)
        purpose, row_bytes = traffic.carried(declared, in_backward=in_backward)
        size: Amount = row_bytes
        splits = None
        if declared.rows.ndim == 1:
            size = ranks.on_every_stage(declared.rows) * row_bytes
        else:
            if id(declared.rows) not in splits_by_rows:
                splits_by_rows[id(declared.rows)] = Splits(declared.rows, group)
            splits = splits_by_rows[id(declared.rows)]
        comes_back = declared.is_reply != in_backward
        leg: Leg = "back" if comes_back else "out"
        call = Call(
            purpose, declared.collective, group, size, batches, splits, declared.blocks, leg if as_deepep else None
        )
        return call.reverse() if comes_back else call

    return (
        [call_for(declared, in_backward=False) for declared in traffic.declared],
        [call_for(declared, in_backward=True) for declared in traffic.declared if declared.has_gradient],
    )


def all_reduce_bytes(tensor_bytes: Amount, group: Group) -> Amount:
    """To each peer: one member's share of the tensor in the reduce-scatter, and again in the all-gather."""
    return 2 * tensor_bytes // group.size
