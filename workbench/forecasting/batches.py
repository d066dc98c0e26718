"""The sizes of every rank's batches, from the pairs' lengths alone.

These are `data.batches.deal` and `pack` for all ranks at once, since a search lays out thousands of
pairs hundreds of times. The tests hold the two to the same answers.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from workbench.config import Config
from workbench.data.batches import Array


class Batches(NamedTuple):
    """Each array is [ranks of a stage, batches]. A micro-batch is one batch, or two halves."""

    pairs: Array
    tokens: Array  # with padding
    real: Array  # without, in this tensor rank's slice
    targets: Array
    attended: Array  # query-key pairs that the mask allows
    scores: Array  # those that unfused attention computes


def _places(group: Array) -> Array:
    """How many earlier items each item's group has."""
    order, places = np.argsort(group, kind="stable"), np.empty_like(group)
    places[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return places


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    """One step's pairs."""

    lengths: Array  # [pairs, 3] prompt, chosen, rejected

    def batches(self, c: Config) -> Batches:
        tensor = c.tensor_parallel_degree
        hands = (c.ranks // tensor // c.pipeline_parallel_degree, c.micro_batches, 1 + c.dual_batch_overlap)
        return _pack(self, hands, tensor, c.share_prompt, c.packing)


@functools.lru_cache(maxsize=256)
def _deal(pairs: Pairs, hands: tuple[int, ...]) -> Array:
    """Each pair's hand, after dealing to hands[0], within each of those to hands[1], and so on."""
    sizes = pairs.lengths.sum(axis=1)
    if not hands:
        return np.zeros_like(sizes)
    order = np.argsort(-sizes, kind="stable")
    sizes, group = sizes[order], _deal(pairs, hands[:-1])[order]
    turn = _places(group)
    hand = turn % hands[-1]  # which is the answer if all pairs are equally long
    if hands[-1] > 1 and sizes[0] > sizes[-1]:
        loads = np.zeros((group.max() + 1, hands[-1]), np.int64)
        for now in np.split(np.argsort(turn, kind="stable"), np.cumsum(np.bincount(turn))[:-1]):
            hand[now] = loads[group[now]].argmin(axis=1)
            loads[group[now], hand[now]] += sizes[now]
    return (group * hands[-1] + hand)[np.argsort(order)]


@functools.lru_cache(maxsize=64)
def _pack(pairs: Pairs, hands: tuple[int, int, int], tensor: int, share_prompt: bool, packing: bool) -> Batches:
    owner, count = _deal(pairs, hands), int(np.prod(hands))
    prompt, replies = pairs.lengths[:, :1] - 1, pairs.lengths[:, 1:]

    def total(batch: Array, values: Array | None = None) -> Array:
        return np.bincount(batch, values, count).astype(np.int64)

    sizes = (prompt + (replies.sum(axis=1, keepdims=True) if share_prompt else replies)).ravel()
    batch = np.repeat(owner, 2 - share_prompt)  # of each row
    if packing:
        sizes, batch = total(batch, sizes), np.arange(count)
    width = np.ones(count, np.int64)
    np.maximum.at(width, batch, sizes)
    width = -(-width // tensor) * tensor
    tokens = np.maximum(total(batch), 1) * width
    edges = (tokens // tensor)[batch] * np.arange(tensor + 1)[:, None] - _places(batch) * width[batch]
    real = np.stack([total(batch, part) for part in np.diff(np.clip(edges, 0, sizes), axis=0)])
    attended = (replies * (prompt + replies / 2)).sum(axis=1) + prompt[:, 0] ** 2 / (1 + share_prompt)

    def by_rank(values: Array) -> Array:
        split = np.broadcast_to(values, (tensor, count)).reshape(tensor, hands[0], -1)
        return split.swapaxes(0, 1).reshape(hands[0] * tensor, -1)

    columns = (total(owner), tokens, real, total(owner, replies.sum(axis=1)), total(owner, attended), tokens * width)
    return Batches(*map(by_rank, columns))
