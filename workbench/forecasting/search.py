"""The best layout for a number of devices."""

import collections
import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from workbench.catalog.architecture import Architecture
from workbench.catalog.dispatchers import DISPATCHERS, forecastable
from workbench.config import Config
from workbench.config.config import OVERLAP_NAMES
from workbench.errors import ConfigError, ImpossibleError, impossible
from workbench.forecasting.memory import Footprint
from workbench.forecasting.record import modelled
from workbench.forecasting.scenario import Scenario
from workbench.forecasting.shapes import architecture_of
from workbench.forecasting.step import Step
from workbench.results.phrases import amount, between
from workbench.results.run import RunRecord
from workbench.results.statistics import is_tie
from workbench.rules import Resolved, has_two_hops, refuse_unread

GRID = ("tensor_parallel_degree", "pipeline_parallel_degree", "expert_parallel_degree")
REFINED = 8
"""The fastest grids of the first round, on which every option is then tried."""
FIRST_DISPATCHER = "alltoallv_dedup"
"""Grids are first compared under it, since it sends few bytes at any top-k and any number of ranks.

Those whose experts span nodes are compared under a dispatcher that is made for nodes.
"""
MOST_VIRTUAL_STAGES = 4
MICRO_BATCHES_A_STAGE = 8
"""A pipeline starts with so many for each stage after the first, which keeps its bubble under an eighth."""
_MICRO_BATCH_COUNTS = [2**n for n in range(13)]  # 1 to 4,096

Settings = dict[str, Any]
Objections = Callable[[Config, Architecture], Iterable[str]]
"""A trainer's, to a layout's effective values."""


class Choice(NamedTuple):
    config: Config
    reason: str
    runs: list[RunRecord]  # forecasts of it, and then of the nearest alternatives


class _Trial(NamedTuple):
    excess: float  # bytes over the memory limit, so that what fits sorts first
    seconds: float  # infinite if it does not fit
    state_fits: bool = True  # without the activations, which are all that recomputation frees


def divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


def _without_inapplicable(resolved: Resolved) -> Config:
    """The given Config without those of the user's settings that this grid does not read, but satisfies anyway.

    `sequence_parallel=False` is true of a grid without tensor parallelism, as is any setting at its default, and
    `sharding` has nothing to do where no gradient is summed. `sequence_parallel=True` stays, and rules that grid out.
    """
    given = resolved.given
    unread = given.model_fields_set & resolved.unused.keys()
    at_default = {name for name in unread if getattr(given, name) == Config.model_fields[name].default}
    satisfied = at_default | (unread & {"sharding"})
    return given.replace(**dict.fromkeys(satisfied)) if satisfied else given


class _Search:
    """Finds the fewest micro-batches that fit each grid, then improves the best one option at a time."""

    def __init__(self, base: Config, scenario: Scenario, objections: Objections | None = None) -> None:
        self.base = base
        self._objections = objections
        self.scenario = scenario
        self.model = architecture_of(base)
        self.trials: dict[tuple[Any, ...], _Trial] = {}
        self._whole_trials: dict[tuple[Any, ...], _Trial] = {}
        self.resolved: dict[tuple[int, ...], Resolved] = {}  # by the grid's free degrees

    def _free(self, options: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        """What the user has set stays as it is."""
        return {name: values for name, values in options.items() if name not in self.base.model_fields_set}

    def grids(self) -> Iterator[Settings]:
        """The possible values of the degrees that the user has left open. Raises the first refusal if there are none."""
        ranks = self.base.ranks
        model = self.model
        refusal = None
        objected: list[list[str]] = []
        degrees = (divisors(ranks, model.kv_heads), divisors(ranks, model.layers), divisors(ranks, model.experts))
        free = self._free({name: values for name, values in zip(GRID, degrees, strict=True) if values})
        for values in itertools.product(*free.values()):
            grid = dict(zip(free, values, strict=True))
            try:
                resolved = self.scenario.resolve(self.base.replace(**grid, **self._fewest_micro_batches(grid)))
                # A grid that would ignore something that the user asks for is no candidate.
                refuse_unread([dataclasses.replace(resolved, given=_without_inapplicable(resolved))])
            except ConfigError as error:
                refusal = refusal or error
                continue
            self.resolved[values] = resolved
            if objections := self.objections(self._start(grid)):
                objected.append(objections)
            else:
                yield grid
        if refusal and not self.resolved:
            raise refusal
        if len(objected) == len(self.resolved):
            nearest = min(objected, key=len)
            problem = f"it can run no layout with these settings. Of the nearest: {'; '.join(nearest)}"
            raise ImpossibleError(f"target: {problem}", field="target")
        refuse_unread(list(self.resolved.values()))  # a setting that applies to no grid at all is a mistake

    def _fewest_micro_batches(self, grid: Settings) -> Settings:
        """If those are open, and virtual stages that the user has set need more than one."""
        if self.base.virtual_pp_degree == 1 or "micro_batches" in self.base.model_fields_set:
            return {}
        return {"micro_batches": grid.get("pipeline_parallel_degree", self.base.pipeline_parallel_degree)}

    def _resolved(self, settings: Settings) -> Resolved:
        return self.resolved[tuple(settings[name] for name in GRID if name in settings)]

    def options(self, grid: Settings) -> dict[str, Sequence[Any]]:
        """The first value of each is where the search starts."""
        shape = self._resolved(grid).grid
        pairs_a_rank = math.ceil(self.base.pairs_per_step / shape.data)
        wave = shape.pipeline if shape.virtual > 1 else 1
        options: dict[str, Sequence[Any]] = {
            "micro_batches": sorted({math.ceil(min(n, pairs_a_rank) / wave) * wave for n in _MICRO_BATCH_COUNTS}),
            "recompute": [False, True],
            "recompute_granularity": ["full", "full_attn"],
        }
        experts_have_replicas = self.model.experts and shape.expert < shape.data * shape.tensor
        if shape.data > 1 or experts_have_replicas:
            options["sharding"] = ["stage1", "none", "stage2", "stage3"]
        if shape.pipeline > 1:
            options["virtual_pp_degree"] = divisors(self.model.layers // shape.pipeline, most=MOST_VIRTUAL_STAGES)
        if shape.tensor > 1:
            options["sequence_parallel"] = [True, False]
        if shape.expert > 1:
            if not self.base.model_fields_set.intersection(OVERLAP_NAMES):
                options["overlap"] = ["none", "paired", "halves"]
            if self.base.capacity_factor is None:
                names = forecastable(with_nodes=has_two_hops(self._resolved(grid).config))
                first = next((name for name in names if DISPATCHERS[name].needs_nodes), FIRST_DISPATCHER)
                options["dispatch"] = list(dict.fromkeys([first, *names]))
        return self._free(options)

    def objections(self, settings: Settings) -> list[str]:
        if not self._objections:
            return []
        return list(self._objections(self._resolved(settings).config.model_copy(update=settings), self.model))

    def _start(self, grid: Settings) -> Settings:
        """The first value of each option; or, one option after another, the first that meets the fewest objections."""
        options = self.options(grid)
        start = grid | {name: values[0] for name, values in options.items()}
        for name, values in options.items():
            if self.objections(start):
                moves = filter(self._has_whole_waves, (start | {name: value} for value in values))
                start = min(moves, key=lambda move: len(self.objections(move)))
        return start

    def trial(self, settings: Settings) -> _Trial:
        """On a sample of the ranks."""
        if (key := tuple(sorted(settings.items()))) not in self.trials:
            self.trials[key] = self._model(settings, sampled=True)
        return self.trials[key]

    def whole_trial(self, settings: Settings) -> _Trial:
        """As on all the ranks."""
        resolved = self._resolved(settings)
        if all(pairs.deal_alike(resolved.grid.data) for pairs in self.scenario.pairs(resolved).steps):
            return self.trial(settings)  # the sample is exact
        if (key := tuple(sorted(settings.items()))) not in self._whole_trials:
            self._whole_trials[key] = self._model(settings, sampled=False)
        return self._whole_trials[key]

    def _model(self, settings: Settings, *, sampled: bool) -> _Trial:
        changes = {name: value for name, value in settings.items() if name not in GRID}
        if changes.get("sequence_parallel"):  # as `rules.resolve` would, which is too slow to call for each trial
            changes["partial_send_recv"] = False
        if "overlap" in changes:  # likewise
            changes["dual_batch_overlap"] = changes["overlap"] == "halves"
        walks = list(self.scenario.walks(self._resolved(settings), sampled=sampled, **changes))
        footprints = [Footprint(walk) for walk in walks]
        excess = max(held.peak_memory.max() - held.memory_limit for held in footprints)
        if excess > 0:
            return _Trial(float(excess), math.inf, all(held.state_fits for held in footprints))
        return _Trial(0.0, statistics.fmean(Step(walk).seconds for walk in walks))

    def first_guesses(self) -> list[Settings]:
        """For each grid, but that a tensor group which fills its node is only widened while that helps."""
        guesses = []
        by_other_degrees = collections.defaultdict(list)
        for grid in self.grids():
            shape = self._resolved(grid).grid
            by_other_degrees[shape.pipeline, shape.expert].append(grid)
        for widening in by_other_degrees.values():
            best = _Trial(math.inf, math.inf)
            for grid in widening:
                guesses.append(self.first_guess(grid))
                trial = self.trial(guesses[-1])
                shape = self._resolved(grid).grid
                if shape.tensor >= shape.node and not best.excess and trial > best:
                    break
                best = min(best, trial)
        return guesses

    def first_guess(self, grid: Settings) -> Settings:
        """The fewest micro-batches that fit and keep a pipeline busy; or else the most, with what saves memory."""
        options = self.options(grid)
        start = self._start(grid)
        counts = (start | {"micro_batches": n} for n in options.get("micro_batches", []))
        *fewer, most = [guess for guess in counts if self._is_valid(guess)] or [start]
        if self.trial(most).excess:
            thrifty: list[Settings] = [{"recompute": True}, {"recompute": True, "sharding": "stage3"}]
            guesses = [most | {name: value for name, value in own.items() if name in options} for own in thrifty]
            *milder, last = list(filter(self._is_valid, guesses)) or [most]
            if not self.trial(most).state_fits:
                return last
            return next((guess for guess in milder if not self.trial(guess).excess), last)
        least = MICRO_BATCHES_A_STAGE * (self._resolved(grid).grid.pipeline - 1)
        fitting = (guess for guess in fewer if guess["micro_batches"] >= least and not self.trial(guess).excess)
        return next(fitting, most)

    def _is_valid(self, settings: Settings) -> bool:
        return self._has_whole_waves(settings) and not self.objections(settings)

    def _has_whole_waves(self, settings: Settings) -> bool:
        c = self._resolved(settings).config.model_copy(update=settings)
        return c.virtual_pp_degree == 1 or c.micro_batches % c.pipeline_parallel_degree == 0

    def improve(self, best: Settings, trial: Callable[[Settings], _Trial]) -> Settings:
        """Takes the best change of one option, until none is better."""
        every_option = self.options(best)
        but_recomputing = {name: values for name, values in every_option.items() if not name.startswith("recompute")}
        while True:
            # To a layout that fits without it, recomputing only adds work.
            fits_without = not trial(best).excess and not best.get("recompute", self.base.recompute)
            options = but_recomputing if fits_without else every_option
            moves = [best | {name: value} for name, values in options.items() for value in values]
            # `halves` splits each micro-batch in two. Halving their number as well keeps the batches as large as they
            # were, and the two changes may pay together where neither does alone.
            if {"overlap", "micro_batches"} <= options.keys():
                moves.append(best | {"overlap": "halves", "micro_batches": max(best["micro_batches"] // 2, 1)})
            if {"recompute", "recompute_granularity"} <= options.keys():
                moves.append(best | {"recompute": True, "recompute_granularity": "full_attn"})
            if (better := min([best, *filter(self._is_valid, moves)], key=trial)) is best:
                return best
            best = better

    def config(self, settings: Settings) -> Config:
        """The base with these settings, naming only those that are away from their defaults."""
        chosen = {name: value for name, value in settings.items() if value != Config.model_fields[name].default}
        if not chosen.get("recompute", self.base.recompute):
            chosen.pop("recompute_granularity", None)
        device = "gpu" if self.scenario.hardware.device == "gpu" else None  # None unsets it, leaving the default
        given = self.base.replace(**chosen, device=device)
        return _without_inapplicable(self.scenario.resolve(given))


def search(base: Config, scenario: Scenario, objections: Objections | None = None) -> Choice:
    """Over the settings that `base` leaves open, on its number of ranks, and only where there are no `objections`."""
    state = _Search(base, scenario, objections)
    guesses = sorted(state.first_guesses(), key=state.trial)
    best, *others = sorted((state.improve(guess, state.trial) for guess in guesses[:REFINED]), key=state.whole_trial)
    if state.whole_trial(best).excess:  # perhaps only on a rank outside the sample
        best = state.improve(best, state.whole_trial)
    hardware = scenario.hardware
    if excess := state.whole_trial(best).excess:
        problem = f"no layout fits {hardware.name}: the nearest is {amount(excess, 'bytes')} a rank over"
        fix = "more devices, bfloat16" if hardware.device == "gpu" else "fewer ranks_per_node"
        raise impossible("devices", base.ranks, f"{problem}. Try {fix}, lora=True or shorter pairs")

    rivals = {"The next best grid": others[0]} if others else {}
    swaps = (best | {"dispatch": name} for name in state.options(best).get("dispatch", []) if name != best["dispatch"])
    if dispatchers := [settings for settings in swaps if not state.objections(settings)]:
        rivals["The next best dispatcher"] = min(dispatchers, key=state.whole_trial)
    chosen = scenario.resolve(state.config(best))
    winner = modelled(scenario, chosen)
    too_large = sum(trial.excess > 0 for trial in state.trials.values())
    sentences = [
        f"Of {len(state.trials)} layouts tried on {base.ranks} × {hardware.name}, {too_large} do not fit.",
        f"The fastest that does ({_in_words(best)}) {_time_and_memory(winner)}.",
    ]
    runs = [winner]
    for title, settings in rivals.items():
        runs.append(modelled(scenario, scenario.resolve(state.config(settings))))
        changes = {name: value for name, value in settings.items() if best.get(name) != value}
        sentences.append(f"{title} ({_in_words(changes)}) {_why_worse(runs[-1], winner)}.")
    return Choice(chosen.given, " ".join([*sentences, *scenario.cautions(chosen)]), runs)


def _in_words(settings: Settings) -> str:
    usual = {"recompute_granularity": "full", "virtual_pp_degree": 1}
    told = {name: value for name, value in settings.items() if usual.get(name) != value}
    return ", ".join(f"{name.removesuffix('_parallel_degree')}={value}" for name, value in told.items())


def _step_seconds(run: RunRecord) -> float:
    return statistics.fmean(run.columns("steps")["seconds"])


def _seconds_by_cause(run: RunRecord) -> dict[str, float]:
    phases = run.forecast["phase_seconds"]
    bubble = run.forecast["bubble_seconds"]
    return {
        "compute": sum(phases[name] for name in ("reference", "forward", "backward", "optimizer")),
        "exposed communication": phases["communication"],
        "pipeline bubble": bubble,
        "waiting": max(phases["waiting"] - bubble, 0),
    }


def _time_and_memory(run: RunRecord) -> str:
    causes = _seconds_by_cause(run)
    shares = ", ".join(f"{seconds / sum(causes.values()):.0%} {name}" for name, seconds in causes.items() if seconds)
    used = amount(run.peak_memory_bytes or 0, "bytes")
    limit = amount(run.forecast["memory_limit_bytes"], "bytes")
    seconds = _step_seconds(run)
    step = f"{amount(seconds, 'seconds')} a step"
    if run.spread:
        step += f" (range {between(seconds / run.spread, seconds * run.spread, 'seconds')})"
    return f"takes {step}, modelled: {shares}, with {used} of {limit} on the fullest rank"


def _why_worse(run: RunRecord, winner: RunRecord) -> str:
    if not run.forecast["fits"]:
        return "does not fit"
    rival = _seconds_by_cause(run)
    best = _seconds_by_cause(winner)
    cause = max(rival, key=lambda name: rival[name] - best[name])
    ratio = _step_seconds(run) / _step_seconds(winner)
    longer = f"{ratio - 1:.1%} longer, mostly in {cause}"
    return f"is a tie: {longer}, which is within the range" if is_tie(ratio, winner.spread) else f"takes {longer}"
