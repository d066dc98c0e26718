"""Routing of a given skew, in place of a router's."""

import functools

import numpy as np

from workbench.arrays import Array

SAMPLED_TOKENS = 2**14
_POINTS = 32  # tokens that share an order, with evenly spaced points, which leaves the loads a third of the noise


@functools.lru_cache(maxsize=64)
def popularity(experts: int, top_k: int, skew: float) -> Array:
    """The chance that a token picks each expert: a power law in which the busiest has `skew` times the mean."""
    places = np.arange(1.0, experts + 1)
    low, high = 0.0, 16.0  # bounds of the exponent: from uniform, to the first expert taking all but 2⁻¹⁶
    for _ in range(40):  # bisection. The first expert's weight is 1, so the mean weight must be 1 / skew
        middle = (low + high) / 2
        if np.mean(places**-middle) * skew > 1:
            low = middle
        else:
            high = middle
    # Shuffled, or the first rank would hold all the popular experts; with a fixed seed, so that forecasts repeat.
    weights = np.random.default_rng(0).permutation(places**-low)
    return weights * top_k / weights.sum()


@functools.lru_cache(maxsize=8)
def sampled_choices(experts: int, top_k: int, skew: float) -> Array:
    """[SAMPLED_TOKENS, top_k] distinct experts, each of which is picked as often as its `popularity` says.

    It is systematic sampling (Madow 1949). The chances are laid end to end in a random order, and the experts are taken
    that lie under k points one apart. Drawing one after another would pick the popular ones too seldom.
    """
    random = np.random.default_rng(0)
    orders = random.permuted(np.tile(np.arange(experts), (SAMPLED_TOKENS // _POINTS, 1)), axis=1)
    order = orders.repeat(_POINTS, axis=0)
    ends = np.cumsum(popularity(experts, top_k, skew)[order], axis=1)
    offsets = random.uniform(1e-6, 1 - 1e-6, (len(orders), 1))  # clear of the rounding in `ends`
    first_point = ((offsets + np.arange(_POINTS)) / _POINTS).reshape(-1, 1)
    places = np.stack([np.sum(ends <= first_point + k, axis=1) for k in range(top_k)], axis=1)
    return np.take_along_axis(order, places, axis=1)


def skew_of(forced_routing: float | str) -> float:
    return 1.0 if isinstance(forced_routing, str) else forced_routing
