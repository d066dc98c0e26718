"""Fits a GPU's kernels to published timings of single operators: products, attention, and DeepEP's transfers."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from workbench.catalog.architecture import Architecture
from workbench.catalog.cost import Cost, Shapes
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.catalog.kernels import KERNELS
from workbench.catalog.traffic import Traffic
from workbench.config import Config
from workbench.forecasting import transfers
from workbench.forecasting.hardware import Curve, Hardware, Leg, Network, Rates, Relay
from workbench.forecasting.ranks import Ranks
from workbench.forecasting.routing import Skewed
from workbench.rules import grid_of

DEEPEP_SMS = 20
"""The streaming multiprocessors that DeepEP takes by default."""
_LEGS: dict[Leg, str] = {"out": "dispatch", "back": "combine"}


def _fit(seconds: Callable[..., Any], measured: Any, guess: Sequence[float]) -> list[float]:
    """The positive arguments with which `seconds` has the least relative error, outliers counting less."""
    found = least_squares(lambda x: np.log(seconds(*np.exp(x)) / measured), np.log(guess), loss="soft_l1", f_scale=0.05)
    return [float(f"{value:.4g}") for value in np.exp(found.x)]


def every_other(table: pd.DataFrame, size: str) -> "pd.Series[bool]":
    """The rows to leave out of a fit."""
    return table[size].rank(method="dense") % 2 == 0


# ---- Products and attention


@dataclasses.dataclass(frozen=True)
class Operators:
    """Of forward passes in inference libraries."""

    matrix_flops: float
    memory_bytes: float  # a second
    launch_seconds: float
    attention_flops: float
    idle_keys: float
    attention_launch_seconds: float

    def rates(self) -> Rates:
        memory = self.memory_bytes
        return Rates(
            matrix_flops=self.matrix_flops,
            grouped_flops=self.matrix_flops,
            attention_flops=self.attention_flops,
            activation_bytes=memory,
            unfused_bytes=memory / 3,
            unfused_scores=memory / 32,
            weight_bytes=memory,
            updated_parameters=memory / 36,
            operators=1 / self.launch_seconds,
            shapes=Shapes(self.matrix_flops / memory, self.idle_keys),
        )

    def _forward(self, *kernels: tuple[str, dict[str, Any]]) -> Any:
        rates = self.rates()
        cost = Cost(2, 1, "gpu", rates.shapes)
        for name, sizes in kernels:
            KERNELS[name].cost(cost, True, **sizes)
        return rates.seconds(cost.forward)

    def products(self, table: pd.DataFrame) -> Any:
        return self._forward(("linear", {"rows": table.m, "inputs": table.k, "outputs": table.n, "trained": False}))

    def attention(self, table: pd.DataFrame) -> Any:
        queries = table.batch * table.length * table.heads
        flops = Shapes(0, self.idle_keys).attention(table.head_dim, queries, queries * table.length / 2)
        return flops / self.attention_flops + self.attention_launch_seconds

    def experts(self, table: pd.DataFrame) -> Any:
        def seconds(row: Any) -> float:
            rows = row.tokens * row.topk / row.ep
            stack = {"rows": rows, "trained": False, "matrices": row.experts // row.ep}
            return self._forward(
                ("linear", {"inputs": row.hidden, "outputs": 2 * row.inter, **stack}),
                ("swiglu", {"elements": rows * row.inter}),
                ("linear", {"inputs": row.inter, "outputs": row.hidden, **stack}),
                ("moe_permute", {"elements": rows * row.hidden}),
            )

        return np.array([seconds(row) for row in table.itertuples()])


def fit_operators(products: pd.DataFrame, attention: pd.DataFrame) -> Operators:
    of_products = _fit(
        lambda *own: Operators(*own, 1, 0, 0).products(products), products.latency_ms / 1e3, [5e14, 2e12, 4e-6]
    )
    of_attention = _fit(
        lambda *own: Operators(*of_products, *own).attention(attention), attention.latency_ms / 1e3, [5e14, 200, 1e-5]
    )
    return Operators(*of_products, *of_attention)


# ---- DeepEP


def two_hop_calls(
    nodes: int, tokens: int, hidden: int, experts: int, top_k: int
) -> tuple[Config, list[transfers.Call]]:
    """Those of one forward pass as DeepEP's tests make it: float8 out, bfloat16 back, and at most four nodes a token."""
    c = Config(ranks=8 * nodes, expert_parallel_degree=8 * nodes, ranks_per_node=8)
    model = Architecture("deepep", 1, hidden, 1, 1, 1, 1, 1, experts=experts, top_k=top_k)
    if nodes > 4:
        model = dataclasses.replace(model, expert_groups=nodes, top_groups=4)
    batch = np.full((c.ranks, 1), tokens)
    load = Skewed(1, model).load(c, 1, 0, batch)
    traffic = Traffic(model, load, batch, batch, number_bytes=2, capacity_factor=None, dispatch_dtype="float8")
    DISPATCHERS["two_hop"].traffic(traffic)
    return c, transfers.dispatch_calls(traffic, Ranks.all(grid_of(c)), as_deepep=True)[0]


def leg_seconds(hardware: Hardware, leg: Leg, *sizes: int) -> float:
    """As a forecast has it. `sizes` are the arguments of `two_hop_calls`."""
    c, calls = two_hop_calls(*sizes)
    timed = transfers.with_durations([call for call in calls if call.leg == leg], c, hardware)
    return float(sum(duration.seconds for _, duration in timed).max())


def read_deepep(folder: Path) -> pd.DataFrame:
    """A row for each timing of a leg, with the bytes that two_hop declares for it."""
    tables = [pd.read_csv(folder / f"h100_deepep_{name}.csv") for name in ("one_node", "multi_node")]
    rows = []
    for row in pd.concat(tables).query(f"dispatch_sms == {DEEPEP_SMS}").to_dict("records"):
        sizes = tuple(row[name] for name in ("node_num", "num_token", "hidden_size", "num_experts", "num_topk"))
        _, calls = two_hop_calls(*sizes)
        for leg, name in _LEGS.items():
            inside, between = np.sum([call.load for call in calls if call.leg == leg], axis=0).max(axis=1)
            seconds = (row[f"{name}_transmit_us"] + row[f"{name}_notify_us"]) / 1e6
            rows.append((leg, *sizes[:2], sizes, inside, between, seconds))
    return pd.DataFrame(rows, columns=["leg", "nodes", "tokens", "sizes", "inside", "between", "seconds"])


def fit_relay(timings: pd.DataFrame, network: Network) -> Relay:
    """To those of one leg."""
    one, several = timings[timings.nodes == 1], timings[timings.nodes > 1]

    def curve(latency: float, ramp: float, bandwidth: float) -> Curve:
        return Curve(latency=latency, ramp=ramp, bandwidth=bandwidth)

    one_node = curve(*_fit(lambda *own: curve(*own).seconds(one.inside), one.seconds, [3e-5, 5e-9, 3e11]))

    def relay(latency: float, bandwidth: float, doubling_latency: float) -> Relay:
        return Relay(one_node=one_node, passing_on=curve(latency, 0, bandwidth), doubling_latency=doubling_latency)

    def seconds(*own: float) -> Any:
        by_nodes = several.groupby("nodes")
        return pd.concat(relay(*own).seconds(rows.inside, rows.between, nodes, network) for nodes, rows in by_nodes)

    return relay(*_fit(seconds, several.seconds, [3e-5, 2e11, 3e-5]))


def fit_deepep(timings: pd.DataFrame, network: Network) -> dict[Leg, Relay]:
    return {leg: fit_relay(timings[timings.leg == leg], network) for leg in _LEGS}


def against_its_own_table(hardware: Hardware, folder: Path) -> list[dict[str, str]]:
    """DeepEP's README gives bandwidths between the nodes of H800s, counting the tokens that stay in theirs.

    Its rows inside one node are left out, since an H800's NVLink has half the bandwidth.
    """
    lines = []
    for row in (
        pd.read_csv(folder / "deepep_bandwidth.csv")
        .query("gpu == 'H800' and kernel == 'normal' and link == 'rdma'")
        .itertuples()
    ):
        nodes = row.ep // 8
        sizes = nodes, row.tokens, row.hidden, 256, row.topk
        line = {"Nodes": str(nodes)}
        for leg, name in _LEGS.items():
            crossing = max(call.load.between.max() for call in two_hop_calls(*sizes)[1] if call.leg == leg)
            published = crossing * nodes / (nodes - 1) / (getattr(row, f"{name}_gb_s") * 1e9)
            line[f"Error of {name}"] = f"{leg_seconds(hardware, leg, *sizes) / published - 1:+.0%}"
        lines.append(line)
    return lines
