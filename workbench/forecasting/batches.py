"""The sizes of every rank's batches, from the pairs' lengths alone.

These are `data.batches.deal` and `pack` for all ranks at once, since a search lays out thousands of
pairs hundreds of times. The tests hold the two to the same answers.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from workbench.arrays import Array
from workbench.config import Config
from workbench.data.schedule import halves
from workbench.forecasting.ranks import Ranks


class Batches(NamedTuple):
    """Each array is [ranks of a stage, batches]. A micro-batch is one batch, or two halves."""

    pairs: Array
    tokens: Array  # with padding
    real: Array  # tokens without padding, in this tensor rank's slice
    targets: Array  # tokens that predict a response
    visible_scores: Array  # query-key pairs of one head that the mask allows
    all_scores: Array  # those that plain attention computes


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    """One step's pairs."""

    lengths: Array  # [pairs, 3] tokens of the prompt, the chosen and the rejected response
    context: Array | int = 0  # [pairs] those of the responses' tokens that are not scored

    @property
    def prompts(self) -> Array:
        return self.lengths[:, 0]

    @property
    def responses(self) -> Array:
        return self.lengths[:, 1:]

    def deal_alike(self, data_ranks: int) -> bool:
        """Whether all those ranks get the same."""
        are_equal = not (np.ptp(self.lengths, axis=0).any() or np.ptp(self.context))
        return are_equal and len(self.lengths) % data_ranks == 0

    def batches(self, c: Config, ranks: Ranks, window: int | None = None) -> Batches:
        """A sliding `window` changes only the visible scores."""
        grid = ranks.grid
        data_ranks = ranks.of_a_stage // grid.tensor
        pairs = _of_the_first(self, data_ranks, grid.data)
        return _pack(pairs, (data_ranks, c.micro_batches, halves(c)), grid.tensor, c.share_prompt, c.packing, window)


@functools.lru_cache(maxsize=64)
def _of_the_first(pairs: Pairs, count: int, data_ranks: int) -> Pairs:
    """The pairs of the first `count` data ranks. Dealt among those alone, each goes where it went."""
    if count == data_ranks:
        return pairs
    is_theirs = _deal(pairs, (data_ranks,)) < count
    return Pairs(pairs.lengths[is_theirs], np.broadcast_to(pairs.context, len(is_theirs))[is_theirs])


def _position_in(group: Array) -> Array:
    """For each item, how many earlier items are in its group."""
    order = np.argsort(group, kind="stable")
    positions = np.empty_like(group)
    positions[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return positions


@functools.lru_cache(maxsize=256)
def _deal(pairs: Pairs, splits: tuple[int, ...]) -> Array:
    """The batch of each pair, after splitting the step into splits[0] shares, each of those into splits[1], and so on.

    At each level the longest pair goes first, each to the share with the fewest tokens so far.
    """
    sizes = pairs.lengths.sum(axis=1)
    if not splits:
        return np.zeros_like(sizes)
    *outer, shares = splits
    longest_first = np.argsort(-sizes, kind="stable")
    sizes = sizes[longest_first]
    parent = _deal(pairs, tuple(outer))[longest_first]
    turn = _position_in(parent)
    share = turn % shares  # which is the answer if all pairs are equally long
    if shares > 1 and sizes[0] > sizes[-1]:
        loads = np.zeros((parent.max() + 1, shares), np.int64)
        by_turn = np.split(np.argsort(turn, kind="stable"), np.cumsum(np.bincount(turn))[:-1])
        for dealt in by_turn:  # one pair of every parent at once
            share[dealt] = loads[parent[dealt]].argmin(axis=1)
            loads[parent[dealt], share[dealt]] += sizes[dealt]
    return (parent * shares + share)[np.argsort(longest_first)]


@functools.lru_cache(maxsize=64)
def _pack(
    pairs: Pairs, splits: tuple[int, int, int], tensor: int, share_prompt: bool, packing: bool, window: int | None
) -> Batches:
    """`splits` are data ranks, micro-batches and halves. Batches are numbered through all of them."""
    batch_of_pair = _deal(pairs, splits)
    batches = math.prod(splits)
    data_ranks = splits[0]

    def by_batch(batch_of_item: Array, values: Array | None = None) -> Array:
        """The sum of each batch's values, or its number of items."""
        return np.bincount(batch_of_item, values, batches).astype(np.int64)

    # A prompt's last token leads each response, and a response's last token is only a label.
    prompts = pairs.prompts - 1
    responses = pairs.responses
    if share_prompt:
        row_tokens = prompts + responses.sum(axis=1)
        batch_of_row = batch_of_pair
    else:
        row_tokens = (prompts[:, None] + responses).ravel()
        batch_of_row = np.repeat(batch_of_pair, 2)
    if packing:
        row_tokens = by_batch(batch_of_row, row_tokens)
        batch_of_row = np.arange(batches)

    # A batch has at least one row, and its rows are padded to the longest and to a multiple of the tensor degree.
    width = np.ones(batches, np.int64)
    np.maximum.at(width, batch_of_row, row_tokens)
    width = -(-width // tensor) * tensor
    tokens = np.maximum(by_batch(batch_of_row), 1) * width

    # Rows lie end to end, and each tensor rank takes an equal slice of that.
    row_starts = _position_in(batch_of_row) * width[batch_of_row]
    slice_edges = np.arange(tensor + 1)[:, None] * (tokens // tensor)[batch_of_row]  # [tensor + 1, rows]
    real_before_edge = np.clip(slice_edges - row_starts, 0, row_tokens)
    real = np.stack([by_batch(batch_of_row, in_slice) for in_slice in np.diff(real_before_edge, axis=0)])

    # Each response sees the prompt and half of itself, and each copy of the prompt half of itself.
    prompt_copies = 1 if share_prompt else 2
    visible = (responses * (prompts[:, None] + responses / 2)).sum(axis=1) + prompt_copies * prompts**2 / 2
    if window:  # of a sequence's triangle of scores, it hides the corner: a triangle of the tokens past the window
        in_prompt = np.maximum(prompts - window, 0) ** 2 / 2
        in_sequences = np.maximum(prompts[:, None] + responses - window, 0) ** 2 / 2
        visible = visible - (in_sequences - in_prompt[:, None]).sum(axis=1) - prompt_copies * in_prompt

    def by_rank(values: Array) -> Array:
        """From [batches], or [tensor, batches], to [ranks of a stage, that rank's batches]."""
        grid = np.broadcast_to(values, (tensor, batches)).reshape(tensor, data_ranks, -1)
        return grid.swapaxes(0, 1).reshape(data_ranks * tensor, -1)

    return Batches(
        pairs=by_rank(by_batch(batch_of_pair)),
        tokens=by_rank(tokens),
        real=by_rank(real),
        targets=by_rank(by_batch(batch_of_pair, responses.sum(axis=1) - pairs.context)),
        visible_scores=by_rank(by_batch(batch_of_pair, visible)),
        all_scores=by_rank(tokens * width),
    )
