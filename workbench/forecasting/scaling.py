"""How a forecast changes with the number of ranks and with top-k."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from workbench.catalog.dispatchers import DISPATCHERS, forecastable
from workbench.config import Config
from workbench.errors import ImpossibleError, refuse
from workbench.forecasting.scenario import Scenario
from workbench.forecasting.search import divisors
from workbench.forecasting.shapes import architecture_of
from workbench.rules import has_two_hops


def _resized(base: Config, ranks: int) -> Config:
    """On other ranks, with as many pairs for each, and experts spread no further than they can be."""
    stage = max(ranks // base.pipeline_parallel_degree, 1)
    experts = architecture_of(base).experts
    return base.replace(
        ranks=ranks,
        pairs_per_step=max(base.pairs_per_step * ranks // base.ranks, 1),
        expert_parallel_degree=math.gcd(stage, base.expert_parallel_degree or experts) if experts else None,
    )


def _figures(scenario: Scenario, base: Config, ranks: int, **changes: Any) -> Iterator[dict[str, Any]]:
    """One row, or none if the configuration is impossible, or its dispatcher only repeats another there."""
    try:
        resolved = scenario.resolve(_resized(base, ranks).replace(**changes))
        if DISPATCHERS[resolved.config.dispatch].needs_nodes and not has_two_hops(resolved.config):
            return
        steps = list(scenario.steps(resolved))
    except ImpossibleError:
        return
    seconds = sum(step.seconds for step in steps)
    yield {
        "ranks": ranks,
        "dispatch": steps[0].c.dispatch,
        "expert_parallel_degree": steps[0].c.expert_parallel_degree,
        "seconds": seconds / len(steps),
        "tokens_per_second": sum(step.walk.pairs.lengths.sum() for step in steps) / seconds,
        "fits": all(step.fits for step in steps),
    }


def _dispatchers(base: Config) -> list[str | None]:
    if architecture_of(base).experts and not base.capacity_factor:
        return [*forecastable()]
    return [base.given().get("dispatch")]


def scaling_rows(base: Config, scenario: Scenario, ranks: Iterable[int] | None = None) -> list[dict[str, Any]]:
    """Weak scaling of each dispatcher: by default at base's own ranks, and at doublings up to those or 1,024."""
    least = base.tensor_parallel_degree * base.pipeline_parallel_degree
    if ranks is None:
        doublings = int(math.log2(max(1024, base.ranks) / least))
        ranks = sorted({base.ranks, *(least * 2**n for n in range(doublings + 1))})
    cases = itertools.product(map(int, ranks), _dispatchers(base))
    return [row for count, name in cases for row in _figures(scenario, base, count, dispatch=name)]


def crossover_rows(
    base: Config, scenario: Scenario, ranks: Iterable[int] | None = None, top_k: Iterable[int] | None = None
) -> list[dict[str, Any]]:
    """Each dispatcher at each top-k, with the experts spread over all of a stage's `ranks`."""
    if not (experts := architecture_of(base).experts):
        raise refuse("model", base.model, "has no experts, and so no dispatcher to choose")
    if ranks is None:
        ranks = [stage * base.pipeline_parallel_degree for stage in divisors(experts, most=experts) if stage > 1]
    if top_k is None:
        top_k = [k for k in (1, 2, 4, 8, 16) if k <= experts]
    rows = []
    for count, k in itertools.product(ranks, top_k):
        changes = {"expert_parallel_degree": None, "model_overrides.num_experts_per_tok": k}
        for name in _dispatchers(base):
            rows += [row | {"top_k": k} for row in _figures(scenario, base, count, dispatch=name, **changes)]
    return rows
