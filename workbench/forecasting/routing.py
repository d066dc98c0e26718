"""Where tokens go: evenly, with a skew, or as in a run that recorded its routing."""

import functools
import statistics
from typing import Any, NamedTuple

import numpy as np

from workbench.config import Config
from workbench.data.batches import Array
from workbench.errors import refuse
from workbench.model.architecture import Architecture
from workbench.results.run import Run

RoutingLike = str | float | Run
SKEWED = 3.0
"""granite-3.1-1b-a400m loads its busiest expert 2 to 4 times the mean on HH text, by layer."""

# With these and the pairs' lengths unchanged, each rank has the tokens that it had in the recorded run.
_DECIDE_BATCHES = (
    "model", "data", "seed", "shuffle", "ranks", "tensor_parallel_degree", "pipeline_parallel_degree",
    "pairs_per_step", "micro_batches", "dual_batch_overlap", "share_prompt", "packing",
)  # fmt: skip


class Load(NamedTuple):
    """What the ranks of a stage ask of the `ranks` of their expert group, in one layer over a whole step."""

    copies: Array  # [stage, ranks] for that rank's experts
    tokens: Array  # [stage, ranks] that have any copy there
    busiest: Array  # [stage, batches] the most copies for one expert


def reach(experts: int, top_k: int, held: Any) -> Any:
    """The chance that a token picks any of `held` experts: 1 − C(E − held, k) / C(E, k)."""
    left = experts - np.arange(top_k)
    return 1 - np.prod(np.maximum(left - np.asarray(held)[..., None], 0) / left, axis=-1)


@functools.lru_cache(maxsize=64)
def _popularity(experts: int, top_k: int, skew: float) -> Array:
    """Each expert's share of the tokens: a power law in which the first has `skew` times the mean."""
    low, high, places = 0.0, 16.0, np.arange(1.0, experts + 1)
    for _ in range(40):
        power = (low + high) / 2
        low, high = (power, high) if np.mean(places**-power) * skew > 1 else (low, power)
    weights = np.random.default_rng(0).permutation(places**-low)
    return weights * top_k / weights.sum()


def _expected(real: Array, popularity: Array, reached: Array) -> Load:
    ranks, top = len(reached), min(popularity.max(), 1.0)
    # Chance alone makes one of the equally popular experts the busiest: take the median of their maximum.
    luck = statistics.NormalDist().inv_cdf(0.5 ** (1 / ranks / int(np.sum(popularity > 0.95 * top))))
    busiest = np.minimum(np.ceil(real * top + luck * np.sqrt(real * top * (1 - top))), real)
    tokens = real.sum(axis=1, keepdims=True)
    return Load(tokens * popularity.reshape(ranks, -1).sum(axis=1), tokens * reached, busiest)


def _hits(chosen: Array, experts: int, ranks: int) -> Array:
    """[tokens, ranks]: how many of a token's experts each rank holds."""
    return (chosen[:, :, None] // (experts // ranks) == np.arange(ranks)).sum(axis=1)


class Skewed:
    """The busiest expert gets `skew` times the mean. At 1, routing is uniform."""

    by_layer = False

    def __init__(self, skew: float, model: Architecture) -> None:
        self.model = model
        self.skew = min(skew, model.experts / model.top_k) if model.experts else 1.0  # at most every token
        self.name = "uniform" if self.skew == 1 else f"skewed, the busiest expert at {self.skew:g}× the mean"

    def load(self, c: Config, step: int, layer: int, real: Array) -> Load:
        experts, top_k = self.model.experts, self.model.top_k
        popularity = _popularity(experts, top_k, self.skew)
        held = popularity.reshape(c.expert_parallel_degree or 1, -1).sum(axis=1) * experts / top_k
        return _expected(real, popularity, reach(experts, top_k, held))


class Recorded:
    """A run's own choices, token for token, where the batches are the run's; elsewhere, their frequencies."""

    by_layer, name = True, "recorded"

    def __init__(self, run: Run, model: Architecture) -> None:
        if "routing" not in run.arrays:
            raise refuse("routing", run, "has no routing; run a model with experts, with record_routing=True")
        self.run, self.rows, self.model = run, run.arrays["routing"], model  # step, rank, layer, *experts
        experts, top_k = run.architecture["experts"], run.architecture["top_k"]
        if (experts, top_k) != (model.experts, model.top_k):
            loads = [np.bincount(self._rows(n)[:, 3:].ravel(), minlength=experts) for n in np.unique(self.rows[:, 2])]
            skew = np.mean([load.max() / load.mean() for load in loads])
            problem = f"is top-{top_k} of {experts} experts, not top-{model.top_k} of {model.experts}"
            raise refuse("routing", run, f"{problem}; to carry over its skew alone, give routing={skew:.1f}")
        self._frequencies = functools.cache(self._count)

    def _rows(self, layer: int) -> Array:
        return self.rows[self.rows[:, 2] == layer]

    def _count(self, layer: int, ranks: int) -> tuple[Array, Array]:
        chosen, experts = self._rows(layer)[:, 3:], self.model.experts
        popularity = np.bincount(chosen.ravel(), minlength=experts) / len(chosen)
        return popularity, (_hits(chosen, experts, ranks) > 0).mean(axis=0)

    def load(self, c: Config, step: int, layer: int, real: Array) -> Load:
        layers, ranks = self.run.architecture["moe_layers"], c.expert_parallel_degree or 1
        layer = layers[self.model.moe_layers.index(layer) % len(layers)]
        if all(getattr(c, name) == self.run.config[name] for name in _DECIDE_BATCHES):
            rows = self._rows(layer)
            rows = rows[rows[:, 0] == step]  # rank by rank, and batch by batch
            if np.array_equal(np.bincount(rows[:, 1] % len(real), minlength=len(real)), real.sum(axis=1)):
                return self._replay(rows[:, 3:], real, ranks)
        return _expected(real, *self._frequencies(layer, ranks))

    def _replay(self, chosen: Array, real: Array, ranks: int) -> Load:
        by_rank = np.split(_hits(chosen, self.model.experts, ranks), np.cumsum(real.sum(axis=1))[:-1])
        busiest = [np.bincount(batch.ravel(), minlength=1).max() for batch in np.split(chosen, np.cumsum(real)[:-1])]
        return Load(
            np.stack([hits.sum(axis=0) for hits in by_rank]),
            np.stack([(hits > 0).sum(axis=0) for hits in by_rank]),
            np.reshape(busiest, real.shape),
        )


def routing_for(given: RoutingLike, model: Architecture) -> Skewed | Recorded:
    if isinstance(given, Run):
        return Recorded(given, model) if model.experts else Skewed(1, model)
    skew = {"uniform": 1.0, "skewed": SKEWED}.get(given) if isinstance(given, str) else given
    if not isinstance(skew, int | float) or not 1 <= skew < np.inf:
        forms = "uniform, skewed, the busiest expert's load over the mean (1 or more), or a recorded run"
        raise refuse("routing", given, f"give {forms}")
    return Skewed(skew, model)
