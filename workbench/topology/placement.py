"""Which experts each rank of an expert group holds, and how to choose that from a recorded routing.

Each rank has an equal run of slots. An expert has one slot or, if it is busy, several that share its tokens evenly.

Follows: DeepSeek-AI 2025, EPLB, for the copies and the first packing. Swaps then improve on that.
"""

import dataclasses
import functools

import numpy as np

from workbench.arrays import Array

TOGETHERNESS = 0.02
"""What it is worth to keep experts that fire together on one node, in the units of the ranks' squared excess load.

Keeping a further 2% of such pairs together is as good as levelling ranks that are 2% off the mean.
"""


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """Of one layer."""

    slots: Array  # [slots] the expert in each
    ranks: int

    @property
    def held(self) -> int:
        """Slots on each rank."""
        return len(self.slots) // self.ranks

    @functools.cached_property
    def copies(self) -> Array:
        """[experts]: how many slots each has."""
        return np.bincount(self.slots)

    @functools.cached_property
    def is_redundant(self) -> Array:
        """[slots]: whether an earlier slot holds the same expert."""
        _, first_slots = np.unique(self.slots, return_index=True)
        return first_slots[self.slots] != np.arange(len(self.slots))

    def slots_of(self, experts: Array, first_turn: int = 0) -> Array:
        """The slots for `experts` [tokens, top_k], where -1 stays. Tokens take an expert's copies in turn."""
        by_expert = np.argsort(self.slots, kind="stable")
        first_copy = np.cumsum(self.copies) - self.copies
        turn = first_turn + np.cumsum(experts[:, :1] >= 0, axis=0) - 1  # padding takes none
        return np.where(experts >= 0, by_expert[first_copy[experts] + turn % self.copies[experts]], -1)

    def experts_in(self, slots: Array) -> Array:
        """The inverse of `slots_of`."""
        return np.where(slots >= 0, self.slots[slots], -1)

    def alike(self) -> Array:
        """[pairs, 2]: all ordered pairs of slots that hold one expert with copies, each such slot with itself too."""
        return np.argwhere((self.slots[:, None] == self.slots) & (self.copies[self.slots] > 1))

    def rank_loads(self, experts: Array) -> Array:
        """[ranks]: the copies of tokens that each gets, of those in `experts` [tokens, top_k]."""
        rank_of_slot = np.arange(len(self.slots)) * self.ranks // len(self.slots)
        return np.bincount(rank_of_slot[self.slots_of(experts)].ravel(), minlength=self.ranks)


def place(chosen: Array, experts: int, ranks: int, *, ranks_per_node: int = 1, redundant: int = 0) -> Placement:
    """The placement for tokens that are routed like `chosen` [tokens, top_k]."""
    picked = np.zeros((len(chosen), experts), np.float32)
    np.put_along_axis(picked, chosen, 1, axis=1)
    together = (picked.T @ picked).astype(np.float64)  # tokens that picked both
    return place_loads(together.diagonal(), ranks, redundant, together, ranks_per_node)


def place_loads(
    loads: Array, ranks: int, redundant: int = 0, together: Array | None = None, ranks_per_node: int = 1
) -> Placement:
    """From each expert's load, and how often each two fire `together`. On a single node, those share a rank."""
    copies = np.ones(len(loads), np.int64)
    for _ in range(redundant):
        copies[np.argmax(loads / copies)] += 1
    experts = np.repeat(np.arange(len(loads)), copies)  # [slots]
    shares = (loads / copies)[experts] * ranks / loads.sum()  # of a rank's even load
    ties = np.zeros((len(experts), len(experts)))
    if together is not None:
        ties = (together / np.outer(copies, copies))[np.ix_(experts, experts)] * (experts[:, None] != experts)
        ties /= max(ties.sum(), 1)
    rank_of = _improved(_packed(shares, ranks), shares, ties, ranks_per_node if ranks_per_node < ranks else 1)
    return Placement(experts[np.argsort(rank_of, kind="stable")], ranks)


def _packed(shares: Array, ranks: int) -> Array:
    """[slots] of ranks: the heaviest first, each to the lightest rank that has room."""
    rank_of = np.empty(len(shares), np.int64)
    loads = np.zeros(ranks)
    room = np.full(ranks, len(shares) // ranks)
    for slot in np.argsort(-shares, kind="stable"):
        rank_of[slot] = rank = np.argmin(np.where(room > 0, loads, np.inf))
        loads[rank] += shares[slot]
        room[rank] -= 1
    return rank_of


def _improved(rank_of: Array, shares: Array, ties: Array, ranks_per_node: int) -> Array:
    """Makes the best swap of two slots until none helps.

    It lowers the mean of the ranks' squared loads, less TOGETHERNESS times the `ties` that lie within a node.
    """
    ranks = int(rank_of.max()) + 1
    gained = shares - shares[:, None]  # [a, b]: by a's rank, if they swap
    while True:
        load = np.bincount(rank_of, shares)[rank_of]  # [slots] of each one's rank
        unevenness = 2 * gained * (load[:, None] - load + gained) / ranks
        node_of = rank_of // ranks_per_node
        pull = (ties @ np.eye(ranks // ranks_per_node)[node_of])[:, node_of]  # [a, b]: a's ties with b's node
        moving = pull - pull.diagonal()[:, None] - ties
        joined = np.where(node_of[:, None] == node_of, 0, 2 * (moving + moving.T))
        change = np.where(rank_of[:, None] == rank_of, 0, unevenness - TOGETHERNESS * joined)
        a, b = divmod(int(change.argmin()), len(shares))
        if change[a, b] > -1e-7:
            return rank_of
        rank_of[[a, b]] = rank_of[[b, a]]
