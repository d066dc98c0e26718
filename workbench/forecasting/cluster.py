"""Fits a GPU profile to a team's own cluster: its transfers to timings of collectives, and its compute to real runs."""

import os
import re
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq, least_squares

from workbench.arrays import Array
from workbench.config import Config
from workbench.errors import InputError, refuse
from workbench.files import user_path
from workbench.forecasting import nccl_tests
from workbench.forecasting.fitting import fit_collectives, read_timings, rounded
from workbench.forecasting.hardware import SHIPPED, Hardware, HardwareLike, Network, Spread, load_hardware
from workbench.forecasting.ranks import Ranks
from workbench.forecasting.record import config_of
from workbench.forecasting.scenario import Scenario
from workbench.forecasting.transfers import Call
from workbench.results.phrases import counted, listed
from workbench.results.run import RunRecord
from workbench.results.timing import timing_of_training
from workbench.text import read_text
from workbench.topology.grid import Grid

MOST_PACE = 10.0
"""If compute must be scaled by more than this, either way, the run is not what its Config and lengths describe."""
USABLE_MEMORY = 0.99  # the driver keeps the rest


class Fitted(NamedTuple):
    hardware: Hardware
    remarks: list[str]  # on what was fitted, and on what was not used


def fit_cluster(
    files: Sequence[str | os.PathLike[str]], runs: Sequence[RunRecord], like: HardwareLike | None,
    lengths: Sequence[int] | None,
) -> Fitted:  # fmt: skip
    """What neither the files nor the runs tell stays as in `like`, which by default goes by the GPU that they name."""
    texts = {str(file): read_text(user_path(file)) for file in files}
    tests = {
        name: nccl_tests.read_tests(text, name) for name, text in texts.items() if nccl_tests.is_their_output(text)
    }
    devices = [test.device for own in tests.values() for test in own]
    devices += [run.source.device for run in runs if run.source and run.source.device]
    hardware, remarks = start_from(like, list(dict.fromkeys(devices)))

    if tables := [name for name in texts if name not in tests]:
        collectives = fit_collectives(pd.concat(read_timings(user_path(name)) for name in tables))
        hardware = with_values(hardware, f"fitted to {_names(tables)}", collectives=collectives)
    if tests:
        hardware = _fit_tests(hardware, tests, remarks)
    if runs:
        hardware = _anchor(hardware, runs, lengths, remarks)
    return Fitted(hardware, remarks)


def _names(paths: Sequence[str]) -> str:
    return listed(os.path.basename(path) for path in paths)


def with_values(hardware: Hardware, source: str, **values: object) -> Hardware:
    return hardware.model_copy(update=values | {"sources": hardware.sources | {", ".join(values): source}})


def start_from(like: HardwareLike | None, devices: list[str]) -> Fitted:
    shipped = [path.stem for path in SHIPPED.glob("*.json")]
    known = sorted({name for name in shipped for device in devices if name in re.findall(r"\w+", device.lower())})
    if like is None and len(known) > 1:
        raise InputError(f"these are of different GPUs: {listed(devices)}. Calibrate each by itself", field="table")
    base = load_hardware(like or (known[0] if known else "h100"))
    sources = {fields: f"as in {base.name}: {text}" for fields, text in base.sources.items()}
    hardware = base.model_copy(update={"sources": sources})
    remarks = [f"What was not measured is as in {base.name}."]
    if devices and like is None and not known:
        remarks.append(f"No profile is of {listed(devices)}, so check its memory_bytes and rates.")
    sizes = {int(size) for device in devices for size in re.findall(r"(\d{2,3}) ?GB", device)}
    if like is None and len(sizes) == 1:
        hardware = with_values(
            hardware, f"that of {devices[0]}", memory_bytes=rounded(sizes.pop() * 2**30 * USABLE_MEMORY)
        )
    return Fitted(hardware, remarks)


# ---- Transfers


def _fit_tests(hardware: Hardware, by_file: dict[str, list[nccl_tests.Test]], remarks: list[str]) -> Hardware:
    """A test on one host replaces that collective's curve, and those on several give the network."""
    for name, own in by_file.items():
        if unused := sum(test.op is None for test in own):
            remarks.append(f"{name}: {counted(unused, 'table')} of a collective that no forecast makes, not used.")
        if broken := sum(test.broken_rows for test in own):
            remarks.append(f"{name}: {counted(broken, 'row')} cut off or cut into, not used.")
    tests = [test for own in by_file.values() for test in own if test.op]
    if not tests:
        problem = "time no all-reduce, all-gather, reduce-scatter or all-to-all"
        raise InputError(f"the tests in {_names(list(by_file))} {problem}", field="table")
    source = f"fitted to nccl-tests in {_names(list(by_file))}"

    if inside := [test for test in tests if test.hosts == 1]:
        curves = fit_collectives(pd.concat(pd.DataFrame(test._asdict()) for test in inside))
        merged = {op: own | curves.get(op, {}) for op, own in hardware.collectives.items()}
        which = listed((f"{test.op} on {test.ranks} GPUs" for test in inside), most=12)
        others = hardware.sources.get("collectives")
        hardware = with_values(hardware, f"{which}: {source}. The others: {others}", collectives=merged)
        remarks.append(f"Inside a node: fitted {which}.")
    if between := [test for test in tests if test.hosts > 1]:
        network, error = _fit_network(hardware, between)
        hardware = with_values(hardware, source, networks={"measured": network})
        rate = 1 / network.crossing_seconds(1e9)
        remarks.append(f"Between nodes: each GPU sends 1 GB at {rate:.3g} GB/s. The fit's median error is {error:.0%}.")
    return hardware


def _fit_network(hardware: Hardware, tests: Sequence[nccl_tests.Test]) -> tuple[Network, float]:
    """The one with which a forecast of these collectives is nearest, and the median size of its errors."""
    if (sizes := len({sent for test in tests for sent in test.sent})) < 3:
        raise InputError(f"a fit needs at least 3 message sizes, and the tests between nodes have {sizes}")
    config = Config()
    calls = []
    for test in tests:
        group = Ranks.all(Grid(test.ranks, node=max(test.ranks // test.hosts, 1))).group("world")
        calls += [Call("gradients", test.op or "", group, sent / (test.ranks - 1), 1) for sent in test.sent]
    measured = np.concatenate([test.seconds for test in tests])

    def network(logarithms: Array) -> Network:
        return Network(**dict(zip(("bandwidth", "latency", "ramp"), np.exp(logarithms), strict=True)))

    def errors(logarithms: Array) -> Array:
        trial = hardware.model_copy(update={"networks": {"": network(logarithms)}})
        return np.log([call.duration(config, trial).seconds.max() for call in calls] / measured)

    # From a slow start: a network that is faster than the links inside a node has no effect to be fitted by.
    bounds = np.log([(1e5, 1e-7, 1e-12), (1e12, 10, 1e-3)])
    fit = least_squares(errors, np.log([1e9, 1e-5, 1e-8]), bounds=bounds, loss="soft_l1", f_scale=0.05)
    found = Network(**{name: rounded(value) for name, value in network(fit.x)})
    return found, float(np.median(np.abs(np.expm1(fit.fun))))


# ---- Compute


def pace(ratios: Callable[[float], Sequence[float]]) -> float | None:
    """The factor on compute time at which the `ratios` of forecast to real steps have a geometric mean of 1, if any."""

    def bias(logarithm: float) -> float:
        return float(np.mean(np.log(ratios(np.exp(logarithm)))))

    limit = np.log(MOST_PACE)
    return float(np.exp(brentq(bias, -limit, limit, xtol=1e-6))) if bias(-limit) <= 0 <= bias(limit) else None


def _real_seconds(run: RunRecord, hardware: Hardware) -> float:
    if run.basis == "modelled":
        raise refuse("runs", run, "is a forecast, and not a real run")
    config_of(run)  # which refuses an import that has none
    if run.config.get("device") != hardware.device:
        raise refuse("runs", run, f"ran on a {run.config.get('device')}, and {hardware.name} is of a {hardware.device}")
    if not (timing := timing_of_training(run)):
        raise refuse("runs", run, "has no step after warm-up")
    return timing.step_seconds


def _anchor(
    hardware: Hardware, runs: Sequence[RunRecord], lengths: Sequence[int] | None, remarks: list[str]
) -> Hardware:
    """All rates of compute are scaled by one factor. Transfers and memory stay as they are."""
    real = [_real_seconds(run, hardware) for run in runs]
    scenarios = [Scenario(hardware, lengths, run if "routing" in run.arrays else "uniform") for run in runs]
    configs = [scenario.resolve(config_of(run)) for scenario, run in zip(scenarios, runs, strict=True)]

    def ratios(factor: float) -> list[float]:
        found = []
        for scenario, resolved, seconds in zip(scenarios, configs, real, strict=True):
            scenario.hardware = hardware.slowed(factor)
            found.append(statistics.fmean(step.seconds for step in scenario.steps(resolved)) / seconds)
        return found

    before = 1 / statistics.geometric_mean(ratios(1))
    tokens = listed(scenario.pairs(resolved).source for scenario, resolved in zip(scenarios, configs, strict=True))
    if not (factor := pace(ratios)):
        problem = f"took {before:.3g}× as long as forecast with {tokens}, which the speed of compute cannot explain"
        raise refuse("runs", list(runs), f"{problem}. Check the Config, and give the pairs' tokens as lengths=")

    names = listed(run.source.name if run.source else run.id for run in runs)
    anchored = hardware.slowed(factor)
    remarks.append(f"{names} took {before:.2f}× the forecast, with {tokens}. Compute now takes {factor:.2f}× as long.")
    worst = float(np.exp(np.abs(np.log(ratios(factor))).max()))
    if hardware.spread and worst > min(hardware.spread.dense, hardware.spread.moe):
        spread = Spread(**{kind: max(own, round(worst, 2)) for kind, own in hardware.spread})
        anchored = with_values(anchored, f"widened to hold {names}", spread=spread)
        remarks.append(f"The runs are still up to {worst:.2f}× from their forecasts, so the range is widened to that.")
    earlier = f"; and before that, {hardware.sources['rates']}" if "rates" in hardware.sources else ""
    return with_values(anchored, f"divided by {factor:.4g}, to meet {names}{earlier}", rates=anchored.rates)
