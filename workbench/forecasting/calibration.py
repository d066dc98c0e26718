"""Makes hardware profiles: from short runs on this machine, or from a table of collective timings."""

import itertools
import os
import re
import string
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from workbench.config import Config
from workbench.data.batches import Array
from workbench.errors import InputError, refuse
from workbench.forecasting.hardware import COLLECTIVES, Curve, Hardware, HardwareLike, Rates, load_hardware, profiles
from workbench.forecasting.scenario import Scenario
from workbench.forecasting.step import Step
from workbench.results.environment import environment
from workbench.results.run import Run
from workbench.rules import resolve
from workbench.runner import pool as pools
from workbench.runner.collector import Collector
from workbench.runner.experiment import execute
from workbench.runner.job import Job, order
from workbench.runner.launch import Launch
from workbench.runner.plan import make_plan
from workbench.runner.record import record

ROUNDS = 2
"""Other work on a machine only ever slows a run, so each is made again later and the faster one counts."""

_STEPS = 8  # of a run whose times count
_TABLE = ("op_name", "nccl_dtype", "num_gpus", "message_size", "latency")
_ITEM_BYTES = {"int8": 1, "half": 2, "bfloat16": 2, "float": 4}
_SIZES = [4**n for n in range(4, 12)]  # float32 elements: 1 KB to 16 MB


def _fit(terms: Array, measured: Array) -> Array:
    """Non-negative coefficients with the least squared relative error."""
    relative = terms / measured[:, None]
    scale = np.maximum(np.linalg.norm(relative, axis=0), 1e-30)
    return nnls(relative / scale, np.ones(len(measured)))[0] / scale


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _rate(price: float) -> float | None:
    return _rounded(1 / price) if price else None


def _sent(op: Any, ranks: Any, whole: Any) -> Any:
    return whole * (ranks - 1) / ranks * (1 + (op == "all_reduce"))


def fit_collectives(timings: pd.DataFrame) -> dict[str, dict[int, Curve]]:
    """From the columns op, ranks, sent (bytes from one rank) and seconds."""
    curves: dict[str, dict[int, Curve]] = {}
    for (op, ranks), rows in timings.groupby(["op", "ranks"]):
        if rows["sent"].nunique() < 3:
            raise InputError(f"a fit needs at least 3 message sizes, and {op} on {ranks} ranks has fewer")
        latency, ramp, price = _fit(rows["sent"].to_numpy()[:, None] ** [0, 0.5, 1], rows["seconds"].to_numpy())
        curve = Curve(latency=_rounded(latency), ramp=_rounded(ramp), bandwidth=_rate(price))
        curves.setdefault(op, {})[int(ranks)] = curve
    return curves


def read_timings(path: str | os.PathLike[str]) -> pd.DataFrame:
    """A CSV of nccl-tests results, with message_size in elements of the whole array and latency in ms."""
    try:
        table = pd.read_csv(path, usecols=list(_TABLE))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: expected a CSV with the columns {', '.join(_TABLE)} ({error})") from error
    op, item = table["op_name"].replace("alltoall", "all_to_all"), table["nccl_dtype"].map(_ITEM_BYTES)
    ranks, size, latency = (pd.to_numeric(table[name], errors="coerce") for name in _TABLE[2:])
    good = op.isin(COLLECTIVES) & (ranks >= 2) & (size > 0) & (latency > 0) & np.isfinite(ranks * size * latency * item)
    if not good.all():
        wanted = f"{'/'.join(COLLECTIVES)}, {'/'.join(_ITEM_BYTES)}, 2 or more GPUs, a size and a time"
        raise InputError(f"{path}, line {good.idxmin() + 2}: expected {wanted}")
    if missing := [name for name in COLLECTIVES if name not in set(op)]:
        raise InputError(f"{path} has no rows of {missing[0]}; a profile needs {', '.join(COLLECTIVES)}")
    return pd.DataFrame({"op": op, "ranks": ranks, "sent": _sent(op, ranks, size * item), "seconds": latency / 1e3})


def calibration_configs(ranks: int = 2, hosts: Sequence[str] | None = None) -> Iterator[Config]:
    """Small models that weigh the kinds of work differently: wide or deep, many tokens or few."""
    cases: list[tuple[int, int, int, int, int, dict[str, Any]]] = [
        # hidden, layers, an expert's width, pairs a rank, bytes of each text, other settings
        (512, 2, 0, 2, 50, {}),
        (384, 3, 0, 1, 8, {}),
        (64, 8, 0, 1, 10, {}),
        (160, 2, 0, 1, 400, {}),
        (96, 3, 0, 16, 30, {}),
        (192, 2, 192, 4, 50, {}),
        (96, 3, 32, 8, 40, {}),
        (64, 6, 64, 1, 20, {}),
        (64, 1, 0, 6, 50, {"use_flash_attention": False}),
        (160, 2, 0, 8, 30, {"fused": False, "use_flash_attention": True}),
        (96, 6, 0, 32, 60, {"max_steps": 3}),  # for memory alone: activations far above the idle process's drift
    ]
    for count, (hidden, layers, width, pairs, length, more) in itertools.product((1, ranks), cases):
        shape = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers}
        if width:
            shape |= {"moe_intermediate_size": width, "num_experts": 8 * ranks, "num_experts_per_tok": 3}
        texts = np.random.default_rng(0).choice(list(string.ascii_letters), (pairs * count, 3, length))
        rows = [dict(zip(("prompt", "chosen", "rejected"), map("".join, row), strict=True)) for row in texts]
        yield Config(
            model="tiny-moe" if width else "tiny-dense", model_overrides=shape,
            record_routing=bool(width) or None, data=rows, max_seq_len=4096, pairs_per_step=len(rows),
            ranks=count, hosts=hosts if count > 1 else None, **{"max_steps": _STEPS} | more,
        )  # fmt: skip


def _train(config: Config) -> Run:
    """Like `wb.run`, but it leaves no folder behind."""
    job = Job(make_plan(config).runs[0])
    collector = Collector(job, one_clock=not config.hosts)
    execute(job, job.message("train"), collector)
    return record("calibration", job, collector, "ok", None, [], {})


def time_collectives(config: Config) -> pd.DataFrame:
    resolved = resolve(config)
    job = order("training.probes:collectives", resolved, {"ops": COLLECTIVES, "sizes": _SIZES})
    with pools.turn:
        events = pools.pool_for(Launch.of(resolved.config)).run(job, config.stall_seconds, threading.Event())
        rows = [row for _, event in events if event.kind == "timings" for row in event["rows"]]
    timings = pd.DataFrame(rows, columns=["op", "sent", "seconds"]).groupby(["op", "sent"], as_index=False).mean()
    return timings.assign(ranks=config.ranks)


def step_seconds(run: Run) -> float:
    """The first two steps warm up, and stop for the parity check."""
    return float(run.steps["seconds"][2:].median())


def _modelled(hardware: Hardware, run: Run) -> Step:
    scenario = Scenario(hardware, routing=run if "routing" in run.arrays else "uniform")
    return list(scenario.steps(scenario.resolve(Config(**run.given))))[-1]


def fit_runs(name: str, runs: Sequence[Run], timings: pd.DataFrame) -> Hardware:
    """A profile of the machine on which the runs were measured. Each must repeat one batch."""
    here, ranks = environment(), int(timings["ranks"].max())
    hosts = max(len(run.config["hosts"] or ()) for run in runs) or 1
    measured = f"measured on {here['processor']}, {here['cores']} cores, {here['date'][:10]}"
    hardware = Hardware(
        name=name, device="cpu", devices_per_node=1, memory_bytes=here["memory_bytes"],
        idle_bytes=0, activation_factor=1, overlap=0, jitter=0, networks={},
        collectives=fit_collectives(timings), rates={"1": Rates(**dict.fromkeys(Rates.model_fields))},
        sources={
            "rates, jitter, idle_bytes, activation_factor": f"fitted to {len(runs)} runs, {measured}",
            "collectives": f"fitted to timings on {ranks} ranks of {hosts} host(s), {measured}",
            "memory_bytes": "this machine's memory, which a host's ranks share",
            "devices_per_node, networks": "assumed: any two ranks talk as the measured ones did",
            "overlap": "assumed: the cores that compute also move the bytes, so none can be hidden",
        },
    )  # fmt: skip
    steps, rates = [_modelled(hardware, run) for run in runs], {}
    timed = [(run, step) for run, step in zip(runs, steps, strict=True) if len(run.steps) >= _STEPS]
    for threads in {run.config["threads"] for run in runs}:
        work, seconds = [], []
        for run, step in timed:
            phases = run.table("phases").query("step > 2").groupby("step").mean().median()
            for phase, amounts in step.work.items() if run.config["threads"] == threads else ():
                work.append(amounts.mean(axis=1))
                seconds.append(phases[phase])
        prices = _fit(np.array(work), np.array(seconds))
        rates[str(threads)] = Rates(**dict(zip(Rates.model_fields, map(_rate, prices), strict=True)))

    activations = np.array([step.memory["activations"].max() for step in steps])
    state = np.array([step.peak_memory.max() for step in steps]) - activations
    idle, factor = _fit(activations[:, None] ** [0, 1], np.array([run.peak_memory_bytes for run in runs]) - state)
    hardware = hardware.model_copy(
        update={"rates": rates, "idle_bytes": round(idle), "activation_factor": _rounded(factor)}
    )
    slower = [step_seconds(run) / _modelled(hardware, run).seconds for run, _ in timed if run.config["ranks"] > 1]
    return hardware.model_copy(update={"jitter": _rounded(max(float(np.median(slower)) - 1, 0))})


def calibrate(
    table: str | os.PathLike[str] | None = None, *, name: str | None = None, like: HardwareLike | None = None,
    ranks: int | None = None, hosts: Sequence[str] | None = None,
    say: Callable[[str], object] | None = None,
) -> Hardware:  # fmt: skip
    """Makes a profile, and saves it under `name` for `forecast(hardware=name)`.

    Without a `table` it measures this machine's CPUs, or the `hosts`', on one rank and on `ranks`; the
    name is then "local". With one, it fits the collectives to it and takes the rest from `like`.
    """
    name = name or (re.sub(r"[^\w.-]", "-", Path(table).stem) if table else "local")
    if not re.fullmatch(r"\w[\w.-]*", name) or profiles().get(name, Path()).parent.name == "profiles":
        raise refuse("name", name, "take letters, digits and dashes, and not the name of a built-in profile")
    if (like and not table) or (table and (ranks or hosts)):
        raise InputError("like goes with a table, and ranks and hosts go without one")
    if table:
        base = load_hardware(like or "h100")
        sources = {fields: f"as in {base.name}: {text}" for fields, text in base.sources.items()}
        fitted = {"collectives": fit_collectives(read_timings(table)), "name": name}
        hardware = base.model_copy(
            update=fitted | {"sources": sources | {"collectives": f"fitted to {Path(table).name}"}}
        )
    else:
        ranks = max(2, len(hosts or ())) if ranks is None else ranks
        if ranks < 2:
            raise refuse("ranks", ranks, "collectives need at least 2")
        configs = list(calibration_configs(ranks, hosts))
        make_plan(configs[-1])  # what cannot run is refused before anything does
        runs: list[Run] = []
        for config in configs * ROUNDS:
            if say:
                say(f"Run {len(runs) + 1} of {len(configs) * ROUNDS}")
            runs.append(_train(config))
        fastest = [min(runs[n :: len(configs)], key=step_seconds) for n in range(len(configs))]
        hardware = fit_runs(name, fastest, time_collectives(configs[-1]))
    hardware.save()
    return hardware
