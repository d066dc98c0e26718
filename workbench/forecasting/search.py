"""The best layout for a number of devices."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

from workbench.config import Config
from workbench.errors import ConfigError, impossible, refuse
from workbench.forecasting.hardware import HardwareLike
from workbench.forecasting.routing import RoutingLike
from workbench.forecasting.runs import as_study, modelled
from workbench.forecasting.scenario import Scenario
from workbench.forecasting.shapes import architecture_of
from workbench.forecasting.traffic import DISPATCHERS
from workbench.results.phrases import UNCHECKED, amount
from workbench.results.study import Study
from workbench.rules import Resolved, refuse_unread

GRID = ("tensor_parallel_degree", "pipeline_parallel_degree", "expert_parallel_degree")
REFINED = 8
"""The fastest grids of the first round, on which every option is then tried."""

Settings = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The choice, why, and forecasts of it (first) and of the nearest alternatives."""

    config: Config
    reason: str
    study: Study

    def __repr__(self) -> str:
        return f"{self.config!r}\n{self.reason}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.reason)}</p><p><code>{escape(repr(self.config))}</code></p>"


class _Trial(NamedTuple):
    excess: float  # bytes over the memory limit, so that what fits sorts first
    seconds: float


def divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


def _without_idle(resolved: Resolved) -> Config:
    """Less what this grid has no use for, if that was a default or `sharding`.

    `sequence_parallel=False` is met by a grid without tensor parallelism, where `True` asks for one with it.
    """
    given, fields = resolved.given, Config.model_fields
    unread = given.model_fields_set & resolved.unused.keys()
    idle = [name for name in unread if name == "sharding" or getattr(given, name) == fields[name].default]
    return given.replace(**dict.fromkeys(idle)) if idle else given


class _Search:
    """Finds the fewest micro-batches that fit each grid, then improves the best one option at a time."""

    def __init__(self, base: Config, scenario: Scenario) -> None:
        self.base, self.scenario, self.model = base, scenario, architecture_of(base)
        self.trials: dict[tuple[Any, ...], _Trial] = {}
        self.resolved: dict[tuple[int, ...], Resolved] = {}

    def _free(self, options: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        """What the user has set stays as it is."""
        return {name: values for name, values in options.items() if name not in self.base.model_fields_set}

    def grids(self) -> Iterator[Settings]:
        ranks, model, refusal = self.base.ranks, self.model, None
        degrees = (divisors(ranks, model.kv_heads), divisors(ranks, model.layers), divisors(ranks, model.experts))
        free = self._free({name: values for name, values in zip(GRID, degrees, strict=True) if values})
        for values in itertools.product(*free.values()):
            grid = dict(zip(free, values, strict=True))
            try:
                resolved = self.scenario.resolve(self.base.replace(**grid))
                refuse_unread([dataclasses.replace(resolved, given=_without_idle(resolved))])
            except ConfigError as error:
                refusal = refusal or error
                continue
            self.resolved[values] = resolved
            yield grid
        if refusal and not self.resolved:
            raise refusal
        refuse_unread(list(self.resolved.values()))

    def _resolved(self, settings: Settings) -> Resolved:
        return self.resolved[tuple(settings[name] for name in GRID if name in settings)]

    def options(self, grid: Settings) -> dict[str, Sequence[Any]]:
        """The first value of each is where the search starts."""
        resolved = self._resolved(grid)
        shape, pairs = resolved.grid, math.ceil(self.base.pairs_per_step / resolved.grid.data)
        options: dict[str, Sequence[Any]] = {
            "micro_batches": sorted({min(2**n, pairs, 4096) for n in range(13)}),
            "recompute": [False, True],
        }
        if shape.data > 1 or (self.model.experts and shape.expert < shape.tensor):
            options["sharding"] = ["stage1", "none"]
        if shape.tensor > 1:
            options["sequence_parallel"] = [True, False]
        if shape.expert > 1:
            options["dual_batch_overlap"] = [False, True]
            if self.base.capacity_factor is None:
                options["dispatch"] = sorted(DISPATCHERS, key=lambda name: name != "alltoallv_dedup")
        return self._free(options)

    def trial(self, settings: Settings) -> _Trial:
        if (key := tuple(sorted(settings.items()))) not in self.trials:
            changes = {name: value for name, value in settings.items() if name not in GRID}
            steps = list(self.scenario.steps(self._resolved(settings), **changes))
            excess = max(0, *(step.peak_memory.max() - step.memory_limit for step in steps))
            self.trials[key] = _Trial(float(excess), statistics.fmean(step.seconds for step in steps))
        return self.trials[key]

    def first_guess(self, grid: Settings) -> Settings:
        options = self.options(grid)
        start = grid | {name: values[0] for name, values in options.items()}
        ladder = [{"micro_batches": n} for n in options.get("micro_batches", [])] or [{}]
        if not self.trial(start | ladder[-1]).excess:
            # A pipeline wants many micro-batches; without one, each only costs time.
            stages = self._resolved(grid).grid.pipeline
            ladder = [rung for rung in ladder[:-1] if rung["micro_batches"] >= 8 * (stages - 1)] + ladder[-1:]
            return next(start | rung for rung in ladder if not self.trial(start | rung).excess)
        return start | ladder[-1] | ({"recompute": True} if "recompute" in options else {})

    def improve(self, best: Settings) -> Settings:
        options = self.options(best)
        while True:
            moves = [best | {name: value} for name, values in options.items() for value in values]
            # Halves are as small as twice the micro-batches, so try that exchange in one move.
            if {"dual_batch_overlap", "micro_batches"} <= options.keys():
                moves.append(best | {"dual_batch_overlap": True, "micro_batches": max(best["micro_batches"] // 2, 1)})
            if (better := min([best, *moves], key=self.trial)) is best:
                return best
            best = better

    def config(self, settings: Settings) -> Config:
        plain = Config()
        chosen = {name: value for name, value in settings.items() if value != getattr(plain, name)}
        given = self.base.replace(**chosen, device="gpu" if self.scenario.hardware.device == "gpu" else None)
        return _without_idle(self.scenario.resolve(given))


def best_layout(
    base: Config, devices: int, *, hardware: HardwareLike = "h100", lengths: Sequence[int] | None = None,
    routing: RoutingLike = "uniform",
) -> Layout:  # fmt: skip
    """The fastest forecast that fits in memory, over the parallel settings that `base` leaves open.

    `devices` replaces `base.ranks`. The mathematics stays the same, so a step is always
    `base.pairs_per_step` pairs.
    """
    scenario = Scenario(hardware, lengths, routing)
    if not isinstance(base, Config):
        raise refuse("base", base, "expected a Config")
    search = _Search(base.replace(ranks=devices), scenario)
    guesses = sorted(map(search.first_guess, search.grids()), key=search.trial)
    best, *others = sorted(map(search.improve, guesses[:REFINED]), key=search.trial)
    if excess := search.trial(best).excess:
        problem = f"no layout fits {scenario.hardware.name}: the nearest is {amount(excess, 'bytes')} a rank over"
        fix = "more devices, bfloat16" if scenario.hardware.device == "gpu" else "fewer ranks_per_node"
        raise impossible("devices", devices, f"{problem}. Try {fix}, lora=True or shorter pairs")

    rivals = {"The next best grid": others[0]} if others else {}
    if dispatchers := [name for name in search.options(best).get("dispatch", []) if name != best["dispatch"]]:
        rivals["The next best dispatcher"] = min((best | {"dispatch": name} for name in dispatchers), key=search.trial)
    plans = [scenario.resolve(search.config(settings)) for settings in (best, *rivals.values())]
    study = as_study([modelled(scenario, resolved) for resolved in plans])
    too_large = sum(trial.excess > 0 for trial in search.trials.values())
    where = f"{devices} × {scenario.hardware.name}"
    opening = f"Of {len(search.trials)} layouts tried on {where}, {too_large} do not fit."
    return Layout(plans[0].given, " ".join([opening, *_reasons(study, best, rivals)]), study)


def _said(settings: Settings) -> str:
    return ", ".join(f"{name.removesuffix('_parallel_degree')}={value}" for name, value in settings.items())


def _reasons(study: Study, best: Settings, rivals: dict[str, Settings]) -> Iterator[str]:
    def costs(run: Any) -> dict[str, float]:
        phases, bubble = run.forecast["phase_seconds"], run.forecast["bubble_seconds"]
        return {
            "compute": sum(phases[name] for name in ("reference", "forward", "backward", "optimizer")),
            "exposed communication": phases["communication"],
            "pipeline bubble": bubble,
            "waiting": max(phases["waiting"] - bubble, 0),
        }

    winner, own = study[0], costs(study[0])
    seconds, shares = (
        winner.steps["seconds"].mean(),
        (f"{part / sum(own.values()):.0%} {name}" for name, part in own.items() if part),
    )
    memory = " of ".join(
        amount(size, "bytes") for size in (winner.peak_memory_bytes or 0, winner.forecast["memory_limit_bytes"])
    )
    yield f"The fastest that does ({_said(best)}) takes {amount(seconds, 'seconds')} a step, modelled:"
    yield f"{', '.join(shares)}, with {memory} on the fullest rank."
    for (title, settings), run in zip(rivals.items(), study.runs[1:], strict=False):
        changes = _said({name: value for name, value in settings.items() if best.get(name) != value})
        cause = max(own, key=lambda name, run=run: costs(run)[name] - own[name])  # type: ignore[misc]
        slower = f"takes {run.steps['seconds'].mean() / seconds - 1:.1%} longer, mostly in {cause}"
        yield f"{title} ({changes}) {slower if run.forecast['fits'] else 'does not fit'}."
    yield from (
        notice for notice in winner.notices if "pairs_per_step" in notice or "dtype" in notice or notice == UNCHECKED
    )
