"""Top-k routing is not continuous: rounding can send a token whose experts are nearly tied the other way."""

import math

import numpy as np

from workbench.protocol import UPDATES_WITH_TIES
from workbench.results.distances import first_update
from workbench.results.run import RunRecord

LARGEST_EFFECT = 0.2
"""No relative error beyond this is put down to flipped tokens, however many."""


def _update_in(run: RunRecord, step: int) -> int:
    """Updates count from 1, at the first step that changed the weights."""
    return step - first_update(run) + 1


def _near_ties(run: RunRecord, update: int, *, of_reference: bool = False) -> dict[tuple[int, int], list[int]]:
    """The experts that were chosen, from the lowest, by layer and token, where the router's scores were all but tied."""
    if "ties" not in run.arrays:
        return {}
    ties = run.arrays["ties"]
    rows = ties[(ties[:, 0] == update) & ((ties[:, 1] >= run.architecture["layers"]) == of_reference)]
    places = zip(rows[:, 1].tolist(), rows[:, 2].tolist(), strict=True)
    return dict(zip(places, np.sort(rows[:, 3:]).tolist(), strict=True))


def flipped_tokens(baseline: RunRecord, run: RunRecord, step: int) -> int:
    """How many tokens went to other experts in a step, of either model, where rounding can have been the cause.

    It can only if, up to the first such token's layer, the routers saw nearly the same scores in both runs. Mostly the
    same tokens are then nearly tied.
    """
    update = _update_in(baseline, step)
    return max(_flipped(baseline, run, update, of_reference) for of_reference in (False, True))


def _flipped(baseline: RunRecord, run: RunRecord, update: int, of_reference: bool) -> int:
    ours = _near_ties(run, update, of_reference=of_reference)
    theirs = _near_ties(baseline, update, of_reference=of_reference)
    layers = [layer for layer, token in ours.keys() & theirs.keys() if ours[layer, token] != theirs[layer, token]]
    if not layers:
        return 0
    tied_here, tied_there = ({place for place in ties if place[0] == min(layers)} for ties in (ours, theirs))
    return len(layers) if _are_mostly_shared(tied_here, tied_there) else 0


def routers_agree(baseline: RunRecord, run: RunRecord, step: int) -> bool:
    """Whether both runs' routers saw nearly the same scores in a step. If not, tokens flip that were never tied."""
    update = _update_in(baseline, step)
    return _are_mostly_shared(set(_near_ties(run, update)), set(_near_ties(baseline, update)))


def _are_mostly_shared(ours: set[tuple[int, int]], theirs: set[tuple[int, int]]) -> bool:
    return 2 * len(ours & theirs) >= len(ours | theirs)


def are_recorded(run: RunRecord, step: int) -> bool:
    """Whether a flip in this step would show. A model without experts has none to miss."""
    if not run.architecture.get("experts"):
        return True
    if run.config.get("trainer") == "paddlenlp":
        return False
    update = _update_in(run, step)
    if "departures" not in run.arrays:  # stored by the first release
        return update in (1, 2)
    return update <= UPDATES_WITH_TIES


def first_flip(baseline: RunRecord, run: RunRecord) -> int | None:
    """The first step in which rounding sent a token elsewhere, or may have done so unseen."""
    for step in baseline.vectors("steps")["step"].tolist():
        if not (are_recorded(baseline, step) and are_recorded(run, step)) or flipped_tokens(baseline, run, step):
            return int(step)
    return None


def largest_effect(run: RunRecord, flips: int) -> float:
    """The relative error in a gradient that so many flipped tokens can explain.

    A gradient is a sum of nearly unrelated terms, one for each token, so k of n tokens carry √(k/n) of its norm. Twice
    that allows for the tokens that weigh more than others.
    """
    tokens = float(run.vectors("steps")["tokens"].mean())
    return min(2 * math.sqrt(flips / tokens), LARGEST_EFFECT)
