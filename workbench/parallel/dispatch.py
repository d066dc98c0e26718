"""The ways in which tokens reach their experts.

A dispatcher takes x [tokens, hidden], each token's experts [tokens, top_k] (-1 for none), their
weights [tokens, top_k], and an `Exchange`. It returns the weighted sum of the experts' outputs,
[tokens, hidden]. A token has one copy for each of its experts. All dispatchers permute and run experts
with the same code, so that comparing them compares the exchange alone.
"""

import math

import numpy as np
import paddle
from paddle import Tensor

from workbench.arrays import Array
from workbench.parallel.exchange import Exchange
from workbench_kernels.moe_permute import Order


def allgather(x: Tensor, experts: Array, weights: Tensor, exchange: Exchange) -> Tensor:
    """Every rank gets every token, and the partial results are summed on the way back."""
    tokens = x.shape[0]
    extra = exchange.largest(tokens) - tokens  # all ranks must send the same number of rows
    exchange.padding = extra

    def padded(rows: Tensor) -> Tensor:
        return paddle.concat([rows, paddle.zeros([extra, rows.shape[1]], rows.dtype)]) if extra else rows

    wait_for_experts = exchange.all_gather(np.pad(experts, ((0, extra), (0, 0)), constant_values=-1), "routing")
    wait_for_weights = exchange.all_gather(padded(weights), "routing")
    wait_for_x = exchange.all_gather(padded(x), "dispatch")
    # [ranks * padded tokens, hidden]: what this rank's experts add to every rank's tokens
    partial = exchange.run_experts(wait_for_x(), exchange.own(wait_for_experts()), wait_for_weights())
    result = exchange.reduce_scatter(partial, "combine")()
    return result[:tokens] if extra else result


def _round_trip(rows: Tensor, sent: Array, received: Array, exchange: Exchange) -> Tensor:
    """Sends `rows`, which are sorted by expert, through their experts. Returns the outputs in the same order.

    `sent` and `received` are [ranks, experts held]: this rank's rows for each expert of each rank, and each rank's
    rows for each expert of this one.
    """
    send = sent.sum(axis=1)
    receive = received.sum(axis=1)
    arrived = exchange.all_to_all(rows, send, receive, "dispatch")()
    outputs = exchange.run_segments(arrived, received)
    return exchange.all_to_all(outputs, receive, send, "combine")()


def alltoallv(x: Tensor, experts: Array, weights: Tensor, exchange: Exchange) -> Tensor:
    """Each copy of a token travels to its expert, and is weighted when it is back."""

    def remote(rows: Tensor, order: Order) -> Tensor:
        sent = order.counts.reshape(exchange.ranks, -1)  # [ranks, experts held]
        return _round_trip(rows, sent, exchange.counts(sent), exchange)

    return exchange.permute(x, experts, weights, exchange.experts, remote)


def _once_to_each(x: Tensor, experts: Array, weights: Tensor, hops: list[Exchange]) -> Tensor:
    """A token travels once to each member of the first hop that leads to any of its experts, and gets their sum back."""
    exchange, *later_hops = hops
    ranks = np.arange(exchange.ranks)
    holders = experts // exchange.held  # [tokens, top_k] the rank of each expert, and still -1 for none
    goes_to = (holders[:, :, None] == ranks).any(axis=1)  # [tokens, ranks]

    def remote(rows: Tensor, order: Order) -> Tensor:
        send = order.counts  # [ranks]
        receive = exchange.counts(send)
        wait_for_experts = exchange.all_to_all(experts[order.token], send, receive, "routing")
        row_weights = paddle.gather(weights, paddle.to_tensor(order.token))  # [rows, top_k]
        wait_for_weights = exchange.all_to_all(row_weights, send, receive, "routing")
        wait_for_x = exchange.all_to_all(rows, send, receive, "dispatch")
        arrived = wait_for_x(), exchange.own(wait_for_experts()), wait_for_weights()
        summed = _once_to_each(*arrived, later_hops) if later_hops else exchange.run_experts(*arrived)
        return exchange.all_to_all(summed, receive, send, "combine")()

    return exchange.permute(x, np.where(goes_to, ranks, -1), None, exchange.ranks, remote)


def alltoallv_dedup(x: Tensor, experts: Array, weights: Tensor, exchange: Exchange) -> Tensor:
    """A token travels once to each rank that holds any of its experts, which sums them before replying."""
    return _once_to_each(x, experts, weights, [exchange])


def two_hop(x: Tensor, experts: Array, weights: Tensor, exchange: Exchange) -> Tensor:
    """The same, first between nodes and then inside each (DeepSeek-AI 2024, DeepSeek-V3, arXiv:2412.19437)."""
    return _once_to_each(x, experts, weights, exchange.hops())


def _drop_overflow(experts: Array, weights: Tensor, capacity: int) -> Array:
    """`experts`, with -1 for each copy that is not among the `capacity` of highest weight for its expert."""
    flat = experts.ravel()
    ranked = np.lexsort((-weights.astype("float32").numpy().ravel(), flat))  # by expert, then by falling weight
    first_of_its_expert = np.searchsorted(flat[ranked], flat[ranked])
    place = np.empty_like(ranked)  # each copy's place in its expert's queue
    place[ranked] = np.arange(flat.size) - first_of_its_expert
    return np.where(place.reshape(experts.shape) < capacity, experts, -1)


def alltoall_padded(x: Tensor, experts: Array, weights: Tensor, exchange: Exchange) -> Tensor:
    """Equal splits: every source has the same slots for every expert. Overflow is dropped, lowest weight first."""
    routed = experts[experts >= 0]  # [copies]
    if exchange.capacity_factor is None:
        busiest = np.bincount(routed, minlength=1).max()
        capacity = exchange.largest(busiest)
    else:
        allowed = exchange.capacity_factor * exchange.largest(len(routed)) / exchange.experts
        capacity = math.ceil(round(allowed, 9))  # so that rounding error in a whole number does not add a slot
        experts = _drop_overflow(experts, weights, capacity)
        exchange.reached = experts
    kept = int(np.count_nonzero(experts >= 0))
    exchange.dropped = len(routed) - kept
    exchange.padding = exchange.experts * capacity - kept
    slots = np.full((exchange.ranks, exchange.held), capacity)

    def remote(rows: Tensor, _: Order) -> Tensor:
        return _round_trip(rows, slots, slots, exchange)

    return exchange.permute(x, experts, weights, exchange.experts, remote, capacity)
