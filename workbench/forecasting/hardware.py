"""Hardware profiles: small JSON files of rates, each with its source."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import pydantic
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from workbench.catalog.architecture import Architecture
from workbench.catalog.cost import Amount, Shapes, Work
from workbench.errors import refuse, suggest
from workbench.files import cache_root, data_dir, data_root, user_path, write_atomically

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
SHIPPED = Path(__file__).with_name("profiles")


class _Data(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Rates(_Data):
    """What one rank gets through in a second, of each kind of `Work`. None is for work that takes no time."""

    matrix_flops: PositiveFloat | None
    attention_flops: PositiveFloat | None
    activation_bytes: PositiveFloat | None
    unfused_bytes: PositiveFloat | None
    unfused_scores: PositiveFloat | None
    weight_bytes: PositiveFloat | None
    updated_parameters: PositiveFloat | None
    operators: PositiveFloat | None
    grouped_flops: PositiveFloat | None = None
    stalls: PositiveFloat | None = None
    shapes: Shapes | None = None  # None where a rate is the same for every shape

    def seconds(self, work: Mapping[Work, Amount]) -> Amount:
        return sum(amount / rate for kind, amount in work.items() if (rate := getattr(self, kind)))

    def slowed(self, factor: float) -> Self:
        rates = {kind: getattr(self, kind) for kind in get_args(Work)}
        return self.model_copy(update={kind: rate / factor for kind, rate in rates.items() if rate})


class Curve(_Data):
    """Seconds for a collective in which a rank sends n bytes: latency + ramp·√n + n / bandwidth.

    The middle term is there because a transfer only reaches its full bandwidth at tens of megabytes.
    """

    latency: NonNegativeFloat
    ramp: NonNegativeFloat
    bandwidth: PositiveFloat | None

    def seconds(self, sent: Any) -> Any:
        return self.latency + self.ramp * np.sqrt(sent) + sent / (self.bandwidth or np.inf)


class Network(_Data):
    bandwidth: PositiveFloat  # bytes a second, each way, for each device
    latency: NonNegativeFloat
    ramp: NonNegativeFloat = 0  # as in `Curve`

    def crossing_seconds(self, sent: Any) -> Any:
        """Without the latency."""
        return self.ramp * np.sqrt(sent) + sent / self.bandwidth


Leg = Literal["out", "back"]
"""Towards the experts, or from them."""


class Relay(_Data):
    """One of DeepEP's kernels. It passes tokens on inside a node while others are still crossing between nodes."""

    one_node: Curve
    passing_on: Curve  # for the bytes inside a node, where there are several
    doubling_latency: NonNegativeFloat  # for each doubling of the nodes

    def seconds(self, inside: Any, between: Any, nodes: int, network: Network) -> Any:
        if nodes == 1:
            return self.one_node.seconds(inside)
        crossing = self.passing_on.latency + network.crossing_seconds(between)
        return np.maximum(self.passing_on.seconds(inside), crossing) + self.doubling_latency * np.log2(nodes)


class Spread(_Data):
    """The factors, either way, within which a forecast lay of most real steps that it had not been fitted to."""

    dense: float = pydantic.Field(ge=1)
    moe: float = pydantic.Field(ge=1)


class Hardware(_Data):
    """A kind of node. See docs/hardware.md for the fields."""

    name: str
    device: Literal["cpu", "gpu"]
    devices_per_node: PositiveInt
    memory_bytes: PositiveFloat
    idle_bytes: NonNegativeFloat
    activation_factor: NonNegativeFloat
    overlap: float = pydantic.Field(ge=0, le=1)
    jitter: NonNegativeFloat
    rates: dict[str, Rates] = pydantic.Field(min_length=1)  # by dtype on a GPU, by threads on a CPU
    collectives: dict[str, dict[PositiveInt, Curve]]  # by operation and number of ranks
    networks: dict[str, Network]  # the first is used; with none, `collectives` holds between nodes too
    sources: dict[str, str]
    dispatch_overlap: float | None = pydantic.Field(None, ge=0, le=1)  # in place of `overlap`, for tokens' copies
    deepep: dict[Leg, Relay] = {}
    spread: Spread | None = None

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        if missing := [op for op in COLLECTIVES if not self.collectives.get(op)]:
            raise ValueError(f"there are no timings of {missing[0]}")
        if len(self.deepep) == 1:
            raise ValueError("deepep has only one of its two legs")
        if self.device == "cpu" and not all(key.isdecimal() for key in self.rates):
            raise ValueError("a CPU's rates go by the number of threads")
        return self

    @property
    def network(self) -> Network:
        return next(iter(self.networks.values()))

    def spread_for(self, model: Architecture) -> float | None:
        if not self.spread:
            return None
        return self.spread.moe if model.experts else self.spread.dense

    def slowed(self, factor: float) -> Self:
        """On which all compute takes so many times as long."""
        return self.model_copy(update={"rates": {key: rates.slowed(factor) for key, rates in self.rates.items()}})

    def curve(self, op: str, ranks: int) -> Curve:
        """That of the nearest group size. A send is taken as an all-to-all of two."""
        curves = self.collectives.get(op) or self.collectives["all_to_all"]
        return curves[min(curves, key=lambda size: abs(np.log(size / ranks)))]

    def rates_for(self, dtype: str, threads: int) -> Rates:
        if self.device == "cpu":
            return self.rates[min(self.rates, key=lambda key: abs(int(key) - threads))]
        if dtype not in self.rates:
            raise refuse("dtype", dtype, f"the profile {self.name} has rates for {', '.join(self.rates)} only")
        return self.rates[dtype]

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """By default in the user's data folder, where it is found by its name."""
        file = user_path(path) if path else data_dir("hardware") / f"{self.name}.json"
        write_atomically(file, self.model_dump_json(indent=1, exclude_defaults=True).encode() + b"\n")
        return file


HardwareLike = str | os.PathLike[str] | Hardware


def profiles() -> dict[str, Path]:
    """Those that `calibrate` has saved, and those that ship. The first release saved them in the cache."""
    folders = (cache_root() / "hardware", data_root() / "hardware", SHIPPED)
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.json"))}


def load_hardware(which: HardwareLike) -> Hardware:
    """From a name or a file, either of which may end in one of its networks: `h100+ethernet`."""
    if isinstance(which, Hardware):
        return which
    text = str(which)
    known = profiles()
    name, _, network = (text, "", "") if Path(text).is_file() else text.partition("+")
    path = known.get(name) or known.get(name.lower()) or user_path(name)
    if not path.is_file():
        fix = "Run `workbench calibrate` first." if name == "local" else suggest(name, known)
        raise refuse("hardware", text, f"is neither a profile nor a file. {fix}")
    try:
        hardware = Hardware.model_validate_json(path.read_bytes())
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise refuse("hardware", text, f"{'.'.join(map(str, first['loc'])) or path}: {first['msg']}") from None
    if not network:
        return hardware
    if (network := network.lower()) not in hardware.networks:
        fix = suggest(network, hardware.networks) if hardware.networks else "Set link instead."
        raise refuse("hardware", text, f"has no such network. {fix}")
    chosen = {"name": f"{hardware.name}+{network}", "networks": {network: hardware.networks[network]}}
    return hardware.model_copy(update=chosen)
