"""Watches the routers: adds the balance loss, counts drops, and records choices when asked to."""

import collections

import numpy as np
import paddle

from workbench.config import Config
from workbench.data.batches import Array
from workbench.model.architecture import Architecture
from workbench.parallel import tape as tapes
from workbench.parallel.communicator import Communicator
from workbench.parallel.experts import Routed

NEAR_TIE = 1e-3
"""A token is noted when its best unchosen expert comes within this share of its worst chosen one."""


class RouterWatch:
    def __init__(self, c: Config, model: Architecture, comm: Communicator) -> None:
        self.config, self.model, self.tensor = c, model, comm["tensor"]
        self.begin(1, note_ties=False)

    def begin(self, pairs: int, note_ties: bool) -> None:
        self.pairs, self.note_ties = pairs, note_ties
        self.balance_loss = 0.0  # this rank's share
        self.counts = collections.Counter[str]()
        self.rows: dict[str, list[Array]] = collections.defaultdict(list)

    def arrays(self) -> dict[str, Array]:
        """Tables with a row for each token: its layer, its identity, then its experts."""
        return {name: np.concatenate(rows) for name, rows in self.rows.items()}

    def __call__(self, routed: Routed) -> None:
        tape = tapes.current()
        if self.config.router_aux_loss_coef and tape.pass_name in ("forward", "recompute"):
            self._balance(routed, tape)
        if tape.pass_name != "forward":
            return
        real = routed.batch.tokens.pair >= 0
        self.counts.update(copies=int(real.sum()) * self.model.top_k, dropped=routed.dropped, padding=routed.padding)

        def note(table: str, tokens: Array) -> None:
            layer = np.full(len(real), tape.layer)
            self.rows[table].append(np.column_stack([layer, routed.batch.tokens.identity, routed.experts])[tokens])

        if self.config.record_routing:
            note("routing", real)
        if self.note_ties and self.model.top_k < self.model.experts:
            ranked = np.sort(routed.probabilities.numpy())
            worst, runner_up = ranked[:, -self.model.top_k], ranked[:, -self.model.top_k - 1]
            note("ties", real & (runner_up > worst * (1 - NEAR_TIE)))

    def _balance(self, routed: Routed, tape: tapes.Tape) -> None:
        """E · Σ f·P for each pair, with its prompt counted once. It is linear in P, so ranks add their tokens' parts."""
        tokens, model = routed.batch.tokens, self.model
        counted, pair = (tokens.pair >= 0) & ~tokens.repeat, np.searchsorted(routed.batch.pairs, tokens.pair)
        load = np.zeros((len(routed.batch.pairs) + 1, model.experts), np.float32)  # never empty
        np.add.at(load, (pair[counted, None], routed.experts[counted]), 1)
        load = self.tensor.all_reduce(paddle.to_tensor(load), tape.label("routing")).wait().numpy()
        copies = np.maximum(load.sum(axis=1, keepdims=True), 1)
        scale = self.config.router_aux_loss_coef * model.experts * model.top_k / (len(model.moe_layers) * self.pairs)
        slopes = (load / copies**2)[pair] * counted[:, None] * scale
        loss = (routed.probabilities * paddle.to_tensor(slopes.astype(np.float32))).sum()
        tape.add_loss(loss)
        if tape.pass_name == "forward":
            self.balance_loss += float(loss)
