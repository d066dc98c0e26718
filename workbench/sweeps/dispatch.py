"""One MoE layer alone on real ranks, under each dispatcher, with routing of the user's choice."""

import itertools
import math
import os
import statistics
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench import registry
from workbench.config import Config
from workbench.data.batches import Array
from workbench.errors import InputError, refuse
from workbench.machine import cores, memory_bytes
from workbench.results import store
from workbench.results.run import Run, last_recording
from workbench.results.statistics import speedup
from workbench.results.study import Study
from workbench.rules import Resolved, resolve
from workbench.runner.accounting import account
from workbench.runner.job import order
from workbench.runner.plan import MOST_RUNS
from workbench.sweeps.result import Sweep, counts, events_of, gather, listed


def uniform_volume(
    dispatch: str, ranks: int, tokens: int, hidden: int, experts: int, top_k: int, capacity_factor: float | None = None
) -> float:
    """Elements that leave one rank in a layer's forward pass, there and back, if routing is perfectly even."""
    missed = math.comb(experts - experts // ranks, top_k) / math.comb(experts, top_k)
    rows = {
        "allgather": ranks * tokens,
        "alltoallv": top_k * tokens,
        "alltoallv_dedup": ranks * (1 - missed) * tokens,
        "alltoall_padded": experts * math.ceil((capacity_factor or 1) * tokens * top_k / experts),
    }.get(dispatch, math.nan)
    return 2 * rows * hidden * (ranks - 1) / ranks


def drawn_routing(shape: tuple[int, ...], experts: int, top_k: int, skew: float, seed: int = 0) -> Array:
    """[*shape, top_k] distinct experts. The nth most popular is chosen in proportion to n ** -skew."""
    random = np.random.default_rng(seed)
    popularity = -skew * np.log(random.permutation(experts) + 1)
    return np.argsort(-(popularity + random.gumbel(size=(*shape, experts))), axis=-1)[..., :top_k]


def replayed_routing(run: Run, ranks: int, tokens: int | None) -> Array:
    """[layers, ranks, tokens, top_k]: each layer's recorded tokens, in order, cut into equal runs."""
    rows = run.arrays["routing"]
    layers = np.stack([rows[rows[:, 2] == layer, 3:] for layer in np.unique(rows[:, 2])])
    each = tokens or layers.shape[1] // ranks
    if not 0 < each * ranks <= layers.shape[1]:
        raise refuse("tokens", each, f"the run recorded {layers.shape[1]} tokens, too few for {ranks} ranks")
    return layers[:, : each * ranks].reshape(len(layers), ranks, each, -1)


def _recorded(routing: Any) -> Run | None:
    if routing in ("uniform", "skewed"):
        return None
    if isinstance(routing, str | os.PathLike):
        if not os.path.isdir(routing):
            raise refuse("routing", routing, "is not uniform, skewed, or the folder of a recorded run")
        routing = store.load(routing)
    return last_recording(routing if isinstance(routing, Study) else [routing])


def sweep_dispatch(
    *, tokens: Any = None, hidden: Any = None, top_k: Any = None, ranks: Any = 2, link: Any = None,
    dispatch: Any = None, experts: int | None = None, expert_width: int | None = None,
    routing: Any = "uniform", skew: float | None = None, capacity_factor: float | None = None,
    backward: bool = True, rounds: int = 8,
    stop: threading.Event | None = None, say: Callable[[str], None] | None = None,
) -> Sweep:  # fmt: skip
    """Times the layer and counts its bytes, for every combination of the first six arguments.

    Each takes one value or a list. `tokens` is for each rank. `routing` is "uniform", "skewed" (by
    `skew`, default 1), or a run with `record_routing` or its folder, whose shape is then the default
    and whose layers are replayed one a round. Speed-ups are against the first dispatcher.
    """
    run, total = _recorded(routing), counts("experts", 24 if experts is None else experts)[0]
    shape: dict[str, Any] = (
        run.architecture
        if run
        else {"hidden": 256, "experts": total, "expert_width": 128, "top_k": [k for k in (1, 2, 4, 8) if k <= total]}
    )
    for name, value in (("top_k", top_k), ("experts", experts)):
        if run and value is not None:
            raise refuse(name, value, "is fixed by the recorded routing. Leave it out")
    if skew is not None and not (routing == "skewed" and 0 <= skew < math.inf):
        raise refuse("skew", skew, "is a number from 0 up, for routing='skewed'")
    skew = 0.0 if routing != "skewed" else 1.0 if skew is None else skew
    names = list(dict.fromkeys(listed("dispatch", registry.DISPATCHERS.keys() if dispatch is None else dispatch)))
    axes: dict[str, list[Any]] = {
        "ranks": counts("ranks", ranks, least=2),
        "link": listed("link", link),
        "hidden": counts("hidden", shape["hidden"] if hidden is None else hidden),
        "tokens": [None] if run and tokens is None else counts("tokens", 512 if tokens is None else tokens),
        "top_k": counts("top_k", shape["top_k"] if top_k is None else top_k),
    }
    for size in (size for size in axes["ranks"] if shape["experts"] % size):
        raise refuse("ranks", size, f"must divide the {shape['experts']} experts")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    if len(points) > MOST_RUNS:
        raise InputError(f"{len(points)} combinations are more than the limit of {MOST_RUNS}")
    drawn = f"skewed ({skew:g})" if skew else "uniform"
    about: dict[str, Any] = {
        "experts": shape["experts"],
        "expert_width": shape["expert_width"] if expert_width is None else expert_width,
        "routing": f"replayed from {run.config['model']}, run {run.id}" if run else drawn,
        "backward": backward,
        "capacity_factor": capacity_factor,
    }
    rounds = counts("rounds", rounds, least=5)[0]
    layers = [[_layer(point, name, about) for name in names] for point in points]  # all are checked first
    if capacity_factor is not None and all("capacity_factor" in one.unused for one in layers[0]):
        raise refuse("capacity_factor", capacity_factor, "none of these dispatchers reads it. Leave it out")

    replays = [replayed_routing(run, point["ranks"], point["tokens"]) for point in points] if run else []

    def rows() -> Iterator[dict[str, Any]]:
        for place, (point, each) in enumerate(zip(points, layers, strict=True)):
            if say:
                say(f"Combination {place + 1} of {len(points)}")
            size = (rounds, point["ranks"], point["tokens"])
            choices = replays[place] if run else drawn_routing(size, about["experts"], point["top_k"], skew)
            yield from _measure(point | {"tokens": choices.shape[2]}, each, choices, rounds, about, stop)

    return gather("dispatch", rows(), about)


def _layer(point: dict[str, Any], dispatch: str, about: dict[str, Any]) -> Resolved:
    shape = {
        "model_type": "mixtral", "num_hidden_layers": 1, "head_dim": 2, "hidden_size": point["hidden"],
        "num_local_experts": about["experts"], "num_experts_per_tok": point["top_k"],
        "intermediate_size": about["expert_width"],
    }  # fmt: skip
    settings = {"ranks": point["ranks"], "link": point["link"], "capacity_factor": about["capacity_factor"]}
    layer = resolve(Config(model_overrides=shape, dispatch=dispatch, **settings))
    if (needed := 4 * layer.architecture.expert_parameters * (1 + about["backward"])) > memory_bytes():
        problem = f"the experts need at least {needed / 1e9:.1f} GB, and this machine has {memory_bytes() / 1e9:.1f}"
        raise refuse("hidden", point["hidden"], f"{problem}; try fewer or narrower experts, or wb.forecast")
    return layer


def _measure(
    point: dict[str, Any], layers: list[Resolved], choices: Array, rounds: int, about: dict[str, Any],
    stop: threading.Event | None,
) -> Iterator[dict[str, Any]]:  # fmt: skip
    values = {
        "configs": [layer.config.given() for layer in layers],
        "registered": [row for layer in layers for row in layer.code],
        "rounds": len(choices) * math.ceil(rounds / len(choices)),  # every layer of a replay counts alike
        "backward": about["backward"],
    }
    job = order("training.layer_timing:run", layers[0], values, {"experts": choices.astype(np.int32)})
    samples = [(events, account(events, one_clock=True)) for events in events_of(layers[0], job, stop)]
    config, first = layers[0].config, None
    for layer in layers:
        name = layer.config.dispatch
        own = [(events, timing) for events, timing in samples if events[0]["dispatch"] == name]
        seconds = [timing.seconds for _, timing in own]
        first = first or seconds
        calls = [call for _, timing in own for call in timing.calls]
        share = 1 / (len(own) * point["ranks"])  # of one rank, in one round
        sent = sum(call["bytes_sent"] for call in calls)
        routing = sum(call["bytes_sent"] for call in calls if call["purpose"] == "routing")
        ratio = speedup(first, seconds)
        even = uniform_volume(
            name,
            point["ranks"],
            point["tokens"],
            point["hidden"],
            about["experts"],
            point["top_k"],
            layer.config.capacity_factor,
        )
        yield point | {
            "link": config.link,
            "dispatch": name,
            "bytes_sent": round(share * (sent - routing), 0),
            "formula_bytes": round(4 * even * (1 + about["backward"]), 0),
            "routing_bytes": round(share * routing, 0),
            **{
                key: share * sum(event[key] for events, _ in own for event in events.values())
                for key in ("dropped", "padding")
            },
            "seconds": statistics.fmean(seconds),
            "exchange_seconds": share * sum(call["exposed"] for call in calls),
            "speedup": ratio.ratio,
            "speedup_low": ratio.low,
            "speedup_high": ratio.high,
            "basis": "emulated" if config.link else "measured",
            "oversubscribed": config.ranks * (config.threads or 1) > cores(),
        }
