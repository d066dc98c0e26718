"""The ranks that a forecast's arrays run over, and whom each of them sends to."""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import numpy as np

from workbench.arrays import Array
from workbench.catalog.cost import Amount
from workbench.topology.grid import Axis, Grid

FEWEST_SAMPLED = 64
"""Ranks in a sample. Fewer would save no time."""


class Sides(NamedTuple):
    """A quantity for the peers on a rank's own node, and for those on other nodes."""

    inside: Amount
    between: Amount


class Places(NamedTuple):
    """Among the members of each rank's group: its `own`, and those on its node, which run from `first` up to `end`."""

    first: Array
    own: Array
    end: Array


class Group:
    """Whom each rank sends to."""

    def __init__(self, groups: Array, group_of_rank: Array, places: Places) -> None:
        self._groups = groups  # [groups, members]
        self._group_of_rank = group_of_rank
        self.places = places
        self.size = groups.shape[1]
        self.stride = int(groups[0, 1] - groups[0, 0]) if self.size > 1 else 1
        self.on_node = places.end - places.first  # members, with the rank itself
        self.most_on_node = int(self.on_node.max())
        self.peers = Sides(self.on_node - 1, self.size - self.on_node)  # how many
        self.leaves_nodes = bool(self.peers.between.any())

    def members(self) -> Array:
        """[ranks, members], the rank itself included."""
        return self._groups[self._group_of_rank]


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The first `of_a_stage` ranks of every pipeline stage: all of them, unless it is a `sample`."""

    grid: Grid
    of_a_stage: int

    @classmethod
    def all(cls, grid: Grid) -> Self:
        return cls(grid, grid.ranks // grid.pipeline)

    def sample(self) -> Self:
        """Whole nodes, tensor groups and expert groups, in groups of their real sizes.

        The other ranks repeat these, but for their pairs. Where those are dealt alike too, a step takes as long and its
        fullest rank holds as much.
        """
        period = math.lcm(self.grid.node, self.grid.tensor, self.grid.expert)
        if self.of_a_stage % period:
            return self
        enough = math.ceil(FEWEST_SAMPLED / self.grid.pipeline / period) * period
        return dataclasses.replace(self, of_a_stage=min(enough, self.of_a_stage))

    def __len__(self) -> int:
        return self.grid.pipeline * self.of_a_stage

    @functools.cached_property
    def numbers(self) -> Array:
        return np.arange(self.grid.ranks).reshape(self.grid.pipeline, -1)[:, : self.of_a_stage].ravel()

    @functools.cached_property
    def stage(self) -> Array:
        return np.arange(self.grid.pipeline).repeat(self.of_a_stage)

    def on_every_stage(self, values: Array) -> Array:
        """From [ranks of a stage] to [ranks]."""
        return np.tile(values, self.grid.pipeline)

    def group(self, axis: Axis) -> Group:
        return _group(self, axis)

    def neighbours(self, stages_on: int) -> Group:
        """Each rank with the one in its place so many pipeline stages on.

        The first stage follows the last, as it does for virtual stages.
        """
        own = self.numbers
        others = (own + stages_on * (self.grid.ranks // self.grid.pipeline)) % self.grid.ranks
        shares_node = others // self.grid.node == own // self.grid.node
        first = np.zeros_like(own)
        return Group(np.stack([own, others], axis=1), np.arange(len(own)), Places(first, first, 1 + shares_node))


@functools.lru_cache(maxsize=64)
def _group(ranks: Ranks, axis: Axis) -> Group:
    groups = ranks.grid.members(axis)
    size = groups.shape[1]
    # With the groups end to end, and each one's ranks counted from a start of its own, all are in ascending order.
    starts = np.arange(len(groups)) * 2 * ranks.grid.ranks
    in_order = (starts[:, None] + groups).ravel()
    position = np.full(ranks.grid.ranks, -1)  # which stays for a middle stage's ranks, along the axis "ends"
    position[groups.ravel()] = np.arange(groups.size)
    group_of_rank, own = np.divmod(position[ranks.numbers], size)
    node_start = starts[group_of_rank] + ranks.numbers // ranks.grid.node * ranks.grid.node
    node_end = node_start + min(ranks.grid.node, ranks.grid.ranks)
    first, end = np.searchsorted(in_order, [node_start, node_end]) - group_of_rank * size
    is_member = group_of_rank >= 0
    return Group(groups, group_of_rank, Places(np.where(is_member, first, own), own, np.where(is_member, end, own + 1)))
