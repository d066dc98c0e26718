"""Expert parallelism: a MoE block that holds a share of its experts, and a dispatcher to reach the rest."""

from collections.abc import Callable
from typing import NamedTuple

from paddle import Tensor

from workbench.arrays import Array
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.config import Config
from workbench.data.batches import Batch
from workbench.model.layers import Wrapper, weights_of
from workbench.model.moe import Choice, Moe
from workbench.parallel import dispatch as dispatchers
from workbench.parallel import tape as tapes
from workbench.parallel.communicator import Group
from workbench.parallel.exchange import Exchange
from workbench.parallel.narrow import for_activations


class Routed(NamedTuple):
    """What one layer did with one batch."""

    batch: Batch
    scores: Tensor  # the router's, [tokens, experts]
    choice: Choice
    reached: Array | None  # the chosen experts with -1 for dropped copies, if the dispatcher tells
    dropped: int  # copies of tokens that reached no expert
    padding: int  # rows that were sent and held no token


class ExpertParallel(Wrapper):
    """A `Moe` that keeps this rank's share of the experts. `observe` is told what it did with each batch."""

    def __init__(self, moe: Moe, group: Group, c: Config, observe: Callable[[Routed], None]) -> None:
        super().__init__(moe)
        for weight in weights_of(moe.experts):
            weight.keep_experts(group.index, group.size)
        self.group = for_activations(group, c)
        self.observe = observe
        self.configure(c)

    def configure(self, c: Config) -> None:
        """Takes the dispatcher and its settings from `c`."""
        code = DISPATCHERS[c.dispatch].user_code
        self.config = c
        self.dispatcher = code.load() if code else getattr(dispatchers, c.dispatch)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        tape = tapes.current()
        # All that is used on both sides of the dispatcher's collectives is cut: see `tape`.
        x = tape.cut(x)
        scores = tape.cut(self.inner.scores(x))
        choice = self.inner.choose(scores, batch)
        y, exchange = self.dispatch(x, choice.experts, tape.cut(choice.weights.astype(x.dtype)))
        self.observe(Routed(batch, scores, choice, exchange.reached, exchange.dropped, exchange.padding))
        return y

    def dispatch(self, x: Tensor, experts: Array, weights: Tensor) -> tuple[Tensor, Exchange]:
        """Runs all of the block but its router. Returns its result [tokens, hidden], and the `Exchange` with its counts.

        `experts` and `weights` are [tokens, top_k]. `x` and `weights` must be leaves, as `Tape.cut` returns them.
        """
        moe = self.inner
        shared: list[Tensor] = []  # the shared expert's output, if it ran behind the dispatch
        exchange = Exchange(moe, self.group, self.config.capacity_factor)
        if moe.shared is not None and self.config.overlap != "none":
            exchange.behind = lambda: shared.append(tapes.current().cut(moe.shared(x)))
        y = self.dispatcher(x, experts, weights, exchange)
        if moe.shared is not None:
            y = y + (shared[0] if shared else moe.shared(x))
        return y, exchange
