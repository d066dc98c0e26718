"""Placing experts, and routing of a given skew, as arithmetic."""

import numpy as np
import pytest

from workbench.topology.placement import Placement, place, place_loads
from workbench.topology.routing import popularity, sampled_choices

# The example in the README of deepseek-ai/EPLB: loads, and its answer for 8 GPUs on 2 nodes.
EPLB = [
    ([90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86], [5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1]),
    ([20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27], [7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1]),
]


def busiest(loads, placement):
    return (loads / placement.copies)[placement.slots].reshape(placement.ranks, -1).sum(axis=1).max()


@pytest.mark.parametrize(("loads", "theirs"), EPLB)
def test_no_worse_than_eplb_on_its_example(loads, theirs):
    ours = place_loads(np.array(loads), 8, redundant=4, ranks_per_node=4)
    assert len(ours.slots) == 16 and set(ours.slots) == set(range(12))
    assert busiest(np.array(loads), ours) <= busiest(np.array(loads), Placement(np.array(theirs), 8))


def test_experts_that_fire_together_share_a_node():
    random = np.random.default_rng(0)
    teams = random.permutation(16).reshape(2, 8)
    chosen = random.permuted(teams[np.arange(4000) % 2], axis=1)[:, :3]
    placed = place(chosen, 16, 4, ranks_per_node=2)
    assert {frozenset(node) for node in placed.slots.reshape(2, 8)} == set(map(frozenset, teams))
    assert placed.rank_loads(chosen).max() < 1.02 * chosen.size / 4


def test_copies_share_an_experts_tokens_and_padding_goes_nowhere():
    placed = Placement(np.array([2, 0, 1, 2]), 2)
    experts = np.array([[2, 0], [-1, -1], [1, 2], [2, 1]])
    slots = placed.slots_of(experts)
    assert slots.tolist() == [[0, 1], [-1, -1], [2, 3], [0, 2]]
    assert (placed.experts_in(slots) == experts).all()
    assert placed.is_redundant.tolist() == [False, False, False, True]


@pytest.mark.parametrize(("experts", "top_k", "skew"), [(24, 2, 1), (32, 8, 3), (32, 8, 4), (4, 4, 1), (24, 1, 24)])
def test_sampled_choices_are_distinct_and_as_popular_as_asked(experts, top_k, skew):
    chosen = sampled_choices(experts, top_k, skew)
    assert (np.diff(np.sort(chosen), axis=1) > 0).all()
    shares = np.bincount(chosen.ravel(), minlength=experts) / len(chosen)
    np.testing.assert_allclose(shares, popularity(experts, top_k, skew), atol=0.015)
    assert shares.max() / shares.mean() == pytest.approx(skew, rel=0.06)
