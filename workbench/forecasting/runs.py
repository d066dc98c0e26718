"""Forecasts as ordinary runs, which the same tables, panels and report can show."""

import dataclasses
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.config import Config
from workbench.errors import refuse
from workbench.files import digest, user_path
from workbench.forecasting.hardware import HardwareLike
from workbench.forecasting.routing import RoutingLike
from workbench.forecasting.scenario import Scenario, arguments_of
from workbench.forecasting.step import Step, fullest
from workbench.results import store
from workbench.results.environment import environment
from workbench.results.run import COLUMNS, Run
from workbench.results.study import Study
from workbench.rules import Resolved
from workbench.runner.plan import Design, join_axes, make_plan

DETAIL = 2048
"""Up to this many ranks² × layers, transfers are listed by layer and by peer."""


def forecast(
    base: Config | Run | Sequence[Config] | None = None, vary: Mapping[str, Iterable[Any]] | None = None, *,
    hardware: HardwareLike | Sequence[HardwareLike] | None = None, lengths: Sequence[int] | None = None,
    routing: RoutingLike | None = None, design: Design = "grid", **axes: Iterable[Any],
) -> Study:  # fmt: skip
    """Like `ablate`, but nothing is run and no weights are loaded. Every figure is modelled.

    `hardware` is a profile, h100 by default, or a list of them. `lengths` (prompt, chosen, rejected) stands
    in for the data. `routing` is "uniform", "skewed", the busiest expert's load over the mean, or a run that
    recorded it. A Run as `base` gives its Config, and the defaults of those three that it has.
    """
    axes, asked = join_axes(vary, axes), routing not in (None, "uniform")
    if isinstance(base, Run):
        own: dict[str, Any] = {"routing": base if "routing" in base.arrays else None}
        then = arguments_of(base) if base.forecast else own
        if routing is None and then["routing"] == "recorded":
            raise refuse("base", base, "was forecast on a recorded routing, which it does not keep; give routing=")
        hardware = then.get("hardware") if hardware is None else hardware
        lengths = then.get("lengths") if lengths is None else lengths
        routing, base = then["routing"] if routing is None else routing, config_of(base)
    profiles: Any = axes.pop("hardware", "h100" if hardware is None else hardware)
    if not (profiles := profiles if isinstance(profiles, list | tuple) else [profiles]):
        raise refuse("hardware", profiles, "name at least one profile, such as h100")
    runs, notices = [], []
    for profile in profiles:
        scenario = Scenario(profile, lengths, "uniform" if routing is None else routing)
        plan = make_plan(Config() if base is None else base, axes, design, local=False, settle=scenario.resolve)
        runs += [modelled(scenario, resolved) for resolved in plan.runs]
        notices += [f"Not forecast, {changes}: {reason}" for changes, reason in plan.impossible]
    if asked and not any(run.architecture["experts"] for run in runs):
        raise refuse("routing", routing, "would be ignored, because the model has no experts. Leave it out")
    return as_study(runs, notices)


def as_study(runs: list[Run], notices: Iterable[str] = ()) -> Study:
    """Forecasts are saved only if `output_dir` is set."""
    folder = runs[0].config["output_dir"] and user_path(runs[0].config["output_dir"]).resolve()
    if folder:
        store.check_writable(folder)
        for run in runs:
            store.write_run(folder, run)
    return Study(runs, folder=folder, notices=notices)


def config_of(run: Run) -> Config:
    """What a run was given, to forecast it or forecast it again."""
    given = {name: value for name, value in run.given.items() if name not in ("hardware", "output_dir")}
    return Config(**given | dict.fromkeys(run.unused))


def modelled(scenario: Scenario, resolved: Resolved) -> Run:
    c, model, hardware = resolved.config, resolved.architecture, scenario.hardware
    steps, (pairs, lengths) = list(scenario.steps(resolved)), scenario.pairs(resolved)
    worst = fullest(steps)
    peak, detailed = worst.peak_memory, c.ranks**2 * model.layers <= DETAIL
    notices = [*resolved.notices, *scenario.cautions(resolved)]
    if not worst.fits:
        notices.append(f"It does not fit: {peak.max() / 1e9:.0f} GB on a rank, of {worst.memory_limit / 1e9:.0f} GB.")
    sent = {purpose: np.mean([step.sent[purpose] for step in steps], axis=0).round() for purpose in steps[0].sent}
    summary = {
        "hardware": hardware.name,
        "lengths": lengths,
        "routing": scenario.routing(model).name if model.experts else None,
        "arguments": scenario.arguments(),
        "profile": hardware.model_dump(mode="json"),
        "parameters": model.parameters,
        "fits": worst.fits,
        "memory_limit_bytes": int(worst.memory_limit),
        "memory_bytes": {name: int(held[peak.argmax()]) for name, held in worst.memory.items()},
        "bubble_seconds": float(np.mean([step.bubble for step in steps])),
        "phase_seconds": {name: float(np.mean([s.phases[name] for s in steps])) for name in steps[0].phases},
        "bytes_inside_nodes": {purpose: int(sides[0]) for purpose, sides in sent.items()},
        "bytes_between_nodes": {purpose: int(sides[1]) for purpose, sides in sent.items()},
    }
    values = resolved.values()
    mathematics = {name: values[name] for name, setting in Config.settings().items() if setting.mathematics}
    mathematics["data"] = digest([step.lengths.tolist() for step in pairs])
    key = digest([values, mathematics, summary])
    tables = {"steps": _steps(steps), "phases": _phases(steps), "calls": _calls(steps, detailed)}
    if detailed:
        tables["ledger"] = _ledger(steps)
    return Run(
        id=f"modelled-{key}",
        key=key,
        status="ok",
        basis="modelled",
        order=[time.time(), 0],
        config=values | {"hardware": hardware.name},
        given=resolved.given.given() | {"hardware": hardware.name},
        unused=resolved.unused,
        notices=notices,
        mathematics=mathematics,
        architecture=dataclasses.asdict(model),
        environment=environment(),
        peak_memory=peak.astype(np.int64).tolist(),
        forecast=summary,
    ).with_contents({name: _stored(name, blocks) for name, blocks in tables.items()}, {})


Blocks = Iterator[dict[str, Any]]
"""Runs of rows: each value is an array, or one value for the whole run."""


def _stored(table: str, blocks: Blocks) -> bytes:
    """Column by column, since a large grid has too many rows for a dict each."""
    columns: dict[str, list[Any]] = {name: [] for name in COLUMNS[table]}
    for block in blocks:
        for name, values in columns.items():
            values += np.broadcast_to(np.asarray(block.get(name)), np.shape(block.get("rank", [0]))).tolist()
    return json.dumps(columns).encode()


def _steps(steps: list[Step]) -> Blocks:
    for number, step in enumerate(steps, 1):
        walk, model = step.walk, step.walk.model
        yield {
            "step": number,
            "seconds": step.seconds,
            "tokens": walk.pairs.lengths.sum(),
            "warm_up": False,
            "copies": walk.batches.real.sum() * model.top_k * len(model.moe_layers),
            "dropped": None if walk.c.capacity_factor else 0,
            "padding": round(sum((part.count * part.padding).sum() for part in walk.parts)),
        }


def _phases(steps: list[Step]) -> Blocks:
    for number, step in enumerate(steps, 1):
        yield {"step": number, "rank": np.arange(step.c.ranks)} | step.phases


def _transfers(steps: list[Step], by_layer: bool) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
    """Each booked call, under the ledger's key, with how often each rank makes it."""
    for number, step in enumerate(steps, 1):
        walk = step.walk
        for row in step.booked:
            for layer in row.layers if by_layer else [-1]:
                stage = ((layer + 1) * walk.grid.pipeline - 1) // walk.model.layers
                count = row.count if layer < 0 else (walk.stage == stage) * 1
                yield (number, row.call.purpose, row.pass_name, layer, row.call.op), row, count


def _named(key: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(("step", "purpose", "pass", "layer", "op"), key, strict=True)) | {"during": "step"}


def _calls(steps: list[Step], by_layer: bool) -> Blocks:
    totals: dict[tuple[Any, ...], Any] = {}
    for key, row, count in _transfers(steps, by_layer):
        values = np.broadcast_arrays(row.call.calls, row.call.sent.sum(axis=0), row.exposed, row.hidden)
        totals[key] = totals.get(key, 0) + count * np.array(values)
    for key, values in totals.items():
        ranks = np.flatnonzero(values[0])
        calls, sent = values[:2, ranks].round().astype(np.int64)
        times = {"exposed": values[2, ranks], "waiting": 0.0, "hidden": values[3, ranks]}
        yield _named(key) | times | {"rank": ranks, "calls": calls, "bytes_sent": sent}


def _ledger(steps: list[Step]) -> Blocks:
    totals: dict[tuple[Any, ...], Any] = {}
    ranks = np.arange(steps[0].c.ranks)
    for key, row, count in _transfers(steps, True):
        call, members = row.call, row.call.group.members() % len(ranks)
        sizes = (count * call.size)[:, None] * (call.splits.rows if call.splits else 1) * (members != ranks[:, None])
        np.add.at(totals.setdefault(key, np.zeros((len(ranks),) * 2)), (ranks[:, None], members), sizes)
    for key, sizes in totals.items():
        rank, peer = np.nonzero(whole := sizes.round().astype(np.int64))
        yield _named(key) | {"rank": rank, "peer": peer, "bytes_sent": whole[rank, peer]}
