"""Watches the routers: adds the balance loss, counts drops, and records choices when asked to."""

import numpy as np
import paddle

from workbench.arrays import Array
from workbench.catalog.architecture import Architecture
from workbench.config import Config
from workbench.model.moe import Choice, Contest
from workbench.parallel import tape as tapes
from workbench.parallel.communicator import Communicator
from workbench.parallel.experts import Routed
from workbench.protocol import Copies

NEAR_TIE = {"float32": 1e-3, "bfloat16": 1e-2}
"""A token is noted when its best unchosen expert, or group, comes within this share of its worst chosen one.
So is one whose weight is as close to being dropped, or to being kept."""


def _is_nearly_tied(contest: Contest, near: float) -> Array:
    """[tokens]."""
    ranked = np.sort(contest.ranking.numpy())
    if contest.winners == ranked.shape[1]:
        return np.zeros(len(ranked), bool)
    worst_chosen = ranked[:, -contest.winners]
    best_unchosen = ranked[:, -contest.winners - 1]
    return worst_chosen - best_unchosen < near * np.abs(worst_chosen)


def _is_nearly_tied_for_a_slot(choice: Choice, reached: Array, near: float) -> Array:
    """[tokens]. A prompt that is not shared invites such ties: its two copies differ only by rounding."""
    weights = choice.weights.astype("float32").numpy()
    is_dropped = reached != choice.experts
    is_tied = np.zeros_like(is_dropped)
    for expert in np.unique(choice.experts[is_dropped]):
        kept = reached == expert
        dropped = is_dropped & (choice.experts == expert)
        worst_kept = weights[kept].min(initial=np.inf)
        best_dropped = weights[dropped].max()
        is_tied |= kept & (weights - best_dropped < near * weights)
        is_tied |= dropped & (worst_kept - weights < near * weights)
    return is_tied.any(axis=1)


class RouterWatch:
    def __init__(self, c: Config, model: Architecture, comm: Communicator) -> None:
        self.config = c
        self.model = model
        self.tensor_group = comm["tensor"]
        self.begin(1, note_ties=False)

    def begin(self, pairs: int, *, note_ties: bool) -> None:
        """Starts a step of so many pairs, over all ranks."""
        self.balance_loss = 0.0  # this rank's share
        self.copies = Copies()
        self._pairs = pairs
        self._note_ties = note_ties
        self._routing: list[Array] = []
        self._ties: list[Array] = []

    def routing(self) -> Array | None:
        """Rows of (layer, *experts), one for each token and layer."""
        return np.concatenate(self._routing) if self._routing else None

    def ties(self) -> Array | None:
        """Rows of (layer, the token's identity, *experts), for the tokens whose choice was nearly tied."""
        return np.concatenate(self._ties) if self._ties else None

    def __call__(self, routed: Routed) -> None:
        tape = tapes.current()
        if self.config.router_aux_loss_coef and tape.pass_name in ("forward", "recompute"):
            self._balance(routed, tape)
        if self._note_ties and tape.pass_name in ("forward", "reference"):
            self._note(routed, tape.layer + (self.model.layers if tape.pass_name == "reference" else 0))
        if tape.pass_name != "forward":
            return
        is_real = routed.batch.tokens.pair >= 0
        self.copies.routed += int(is_real.sum()) * self.model.top_k
        self.copies.dropped += int(routed.dropped)
        self.copies.padding += int(routed.padding)
        if self.config.record_routing:
            self._routing.append(np.insert(routed.choice.experts, 0, tape.layer, axis=1)[is_real])

    def _note(self, routed: Routed, layer: int) -> None:
        tokens = routed.batch.tokens
        experts = routed.choice.experts
        near = NEAR_TIE["bfloat16" if self.config.dispatch_dtype else self.config.dtype]
        nearly_tied = np.zeros(len(tokens), bool)
        for contest in routed.choice.contests:
            nearly_tied |= _is_nearly_tied(contest, near)
        if routed.reached is not None:
            for_a_slot = _is_nearly_tied_for_a_slot(routed.choice, routed.reached, near)
            experts = np.where(for_a_slot[:, None], routed.reached, experts)
            nearly_tied |= for_a_slot
        rows = np.column_stack([np.full(len(tokens), layer), tokens.identity, experts])
        self._ties.append(rows[(tokens.pair >= 0) & nearly_tied])

    def _balance(self, routed: Routed, tape: tapes.Tape) -> None:
        """Adds this rank's part of E · Σₑ fₑ Pₑ, averaged over pairs and layers (Fedus et al. 2021, Switch Transformers).

        For one pair, with its prompt counted once, fₑ is expert e's share of the copies, and Pₑ its mean probability.
        The loss is linear in the probabilities, so it is their sum with a constant slope for each.
        A sigmoid router's probabilities are its scores over their sum, as in DeepSeek-V3.
        """
        model = self.model
        tokens = routed.batch.tokens
        counted = (tokens.pair >= 0) & ~tokens.repeat
        pair = np.searchsorted(routed.batch.pairs, tokens.pair)  # [tokens], numbered within the batch
        load = np.zeros((len(routed.batch.pairs) + 1, model.experts), np.float32)  # a spare row, so never empty
        np.add.at(load, (pair[counted, None], routed.choice.experts[counted]), 1)
        load = self.tensor_group.all_reduce(paddle.to_tensor(load), tape.label("routing")).wait().numpy()

        # fₑ is load / copies, and a token's weight in Pₑ is top_k / copies.
        copies = np.maximum(load.sum(axis=1, keepdims=True), 1)
        scale = self.config.router_aux_loss_coef * model.experts * model.top_k / (len(model.moe_layers) * self._pairs)
        slopes = np.where(counted[:, None], (load / copies**2)[pair] * scale, 0)  # [tokens, experts]
        scores = routed.scores
        probabilities = scores / scores.sum(axis=1, keepdim=True) if model.router_sigmoid else scores
        loss = (probabilities * paddle.to_tensor(slopes.astype(np.float32))).sum()
        tape.add_loss(loss)
        if tape.pass_name == "forward":
            self.balance_loss += float(loss)
