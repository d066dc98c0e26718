"""Fits the GPU profiles to published measurements, and prints their errors on what was left out.

    python benchmarks/gpu_profiles.py ../shared/data [--write]

Kernels are fitted to timings of single operators. A few constants, of how far a training step falls short of those, are
then fitted to whole steps. --write replaces the shipped profiles.
"""

import argparse
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

import gpu_operators
import published_steps
from forecast_errors import show
from published_steps import Row
from workbench.arrays import Array
from workbench.forecasting.cluster import pace
from workbench.forecasting.hardware import SHIPPED, Hardware, Spread, load_hardware

COVERAGE = 0.95
"""The share of left-out rows that a range is made to hold."""
PRIOR_WEIGHT = 0.05
"""A constant that is e times its first guess counts as much as a row that is 5% off."""
_AMPERE = "a100"


class Shortfalls(NamedTuple):
    """Of a training step, against the operators' timings. The defaults are first guesses."""

    hopper_products: float = 1.1  # times as long: clocks fall under lasting load, and backward's layouts are worse
    ampere_products: float = 1.1
    grouped_products: float = 1.2  # times as long again, for experts
    attention: float = 1.3  # times as long: backward is less efficient than forward
    streams: float = 1.3  # times as long, for kernels bound by memory
    stall_seconds: float = 5e-4  # for each pass of a MoE layer
    exposed: float = 0.2  # the share of a transfer of weights or gradients that still costs time behind compute
    exposed_dispatch: float = 0.5  # likewise of tokens' copies, whose kernels take multiprocessors from the products

    def applied(self, base: Hardware) -> Hardware:
        rates = base.rates["bfloat16"]
        products = self.ampere_products if base.name == _AMPERE else self.hopper_products
        generations_behind = published_steps.NEWEST_ATTENTION[base.name] - published_steps.PADDLES_ATTENTION
        streams = rates.slowed(self.streams)
        own = streams.model_copy(update={
            "matrix_flops": rates.matrix_flops / products,
            "grouped_flops": rates.matrix_flops / products / self.grouped_products,
            "attention_flops": rates.attention_flops / self.attention / published_steps.GENERATION_GAIN**generations_behind,
            "operators": rates.operators,
            "stalls": 1 / self.stall_seconds,
        })  # fmt: skip
        # No float32 kernel was timed, so its products keep their flat rates.
        flat = base.rates["float32"].model_dump(include={"matrix_flops", "attention_flops"})
        float32 = own.model_copy(update=flat | dict.fromkeys(["grouped_flops", "stalls", "shapes"]))
        overlaps = {"overlap": 1 - self.exposed, "dispatch_overlap": 1 - self.exposed_dispatch}
        return base.model_copy(update={"rates": {"bfloat16": own, "float32": float32}, **overlaps})


@dataclasses.dataclass
class Steps:
    """The published rows that can be modelled, and profiles with the operators' own rates."""

    table: pd.DataFrame
    unmodelled: dict[str, str]  # reasons, by id
    models: Mapping[str, Row]
    bases: Mapping[str, Hardware]

    @classmethod
    def read(cls, folder: Path, bases: Mapping[str, Hardware]) -> Self:
        models = {row["model"]: row for row in published_steps.read_table(folder / "models.csv")}
        rows = published_steps.read_table(folder / "steps.csv")
        answers = [published_steps.answer(row, models, published_steps.shipped_profiles()) for row in rows]
        unmodelled = {found["id"]: found["reason"] for found in answers if not found["seconds"]}
        return cls(pd.DataFrame([row for row in rows if row["id"] not in unmodelled]), unmodelled, models, bases)

    def __post_init__(self) -> None:
        self.measured = self.table.step_seconds.to_numpy(float)
        # A step is nearly linear in each constant. These slopes serve every fit, and owe nothing to a published time.
        first = np.array(Shortfalls())
        self._first_seconds = self.seconds(first)
        moves = np.diag(first / 4)
        self._slopes = np.column_stack(
            [(self.seconds(first + move) - self._first_seconds) / move.sum() for move in moves]
        )

    def profiles(self, constants: Array) -> dict[str, Hardware]:
        return {name: Shortfalls(*constants).applied(base) for name, base in self.bases.items()}

    def seconds(self, constants: Array) -> Array:
        profiles = self.profiles(constants)
        rows = self.table.to_dict("records")
        return np.array([published_steps.forecast(row, self.models, profiles).seconds for row in rows])

    def fit(self, kept: Array) -> Array:
        """To the `kept` rows. A framework with n rows weighs as √n rows, since its rows share its software."""
        frameworks = self.table.framework[kept]
        weights = frameworks.map(frameworks.value_counts()).to_numpy(float) ** -0.5
        weights /= weights.mean()
        first = np.array(Shortfalls())
        most = [1 if name.startswith("exposed") else np.inf for name in Shortfalls._fields]

        def misfits(trial: Array, around: Array, seconds: Array) -> Array:
            errors = np.log((seconds + self._slopes @ (trial - around))[kept] / self.measured[kept])
            tempered = np.sign(errors) * np.sqrt(0.1 * (np.hypot(errors, 0.05) - 0.05))  # squares, then sizes
            return np.concatenate([tempered * np.sqrt(weights), PRIOR_WEIGHT * np.log(trial / first)])

        def nearest(around: Array, seconds: Array) -> Array:
            return least_squares(misfits, around, bounds=(first / 10, most), x_scale=first, args=(around, seconds)).x

        constants = nearest(first, self._first_seconds)
        return nearest(constants, self.seconds(constants))

    def left_out(self) -> pd.DataFrame:
        """Each row's forecast over its published time, from a fit that saw no row of its model."""
        found = []
        for _, rows in self.table.groupby("model"):
            profiles = self.profiles(self.fit(~self.table.index.isin(rows.index)))
            for row in rows.to_dict("records"):
                step = published_steps.forecast(row, self.models, profiles)
                figures = {"ratio": self._ratio(row, profiles), "fits": step.fits, "memory": step.peak_memory.max()}
                found.append(row | figures | {"anchored": self._anchored_on(row, rows, profiles)})
        return pd.DataFrame(found)

    def _ratio(self, row: Row, profiles: Mapping[str, Hardware], slower: float = 1) -> float:
        slowed = {name: profile.slowed(slower) for name, profile in profiles.items()}
        return published_steps.forecast(row, self.models, slowed).seconds / float(row["step_seconds"])

    def _anchored_on(self, anchor: Row, rows: pd.DataFrame, profiles: Mapping[str, Hardware]) -> list[float]:
        """The ratios of the other `rows` of its framework and GPU, once `calibrate` has been given this one."""
        others = rows[(rows.framework == anchor["framework"]) & (rows.gpu == anchor["gpu"]) & (rows.id != anchor["id"])]
        slower = pace(lambda factor: [self._ratio(anchor, profiles, factor)])
        assert slower
        return [self._ratio(row, profiles, slower) for row in others.to_dict("records")]


def spread(ratios: "pd.Series[float]") -> float:
    """The least factor, either way, that holds COVERAGE of them."""
    return round(float(np.exp(np.quantile(np.abs(np.log(ratios)), COVERAGE, method="higher"))) + 0.005, 2)


def spreads(rows: pd.DataFrame) -> Spread:
    return Spread(**rows.groupby("kind").ratio.agg(spread))


def _errors(ratios: "pd.Series[float] | Array") -> dict[str, str]:
    sizes = np.abs(np.asarray(ratios) - 1)
    return {
        "Timings": str(len(sizes)),
        "Median error": f"{np.median(sizes):.1%}",
        "90th percentile": f"{np.quantile(sizes, 0.9):.1%}",
    }


def report_steps(rows: pd.DataFrame, unmodelled: Mapping[str, str]) -> None:
    def is_in_range(row: NamedTuple) -> bool:
        """Of the range that the other models' rows would give."""
        others = rows[(rows.kind == row.kind) & (rows.model != row.model)]
        return abs(np.log(row.ratio)) <= np.log(spread(others.ratio))

    rows = rows.assign(in_range=[is_in_range(row) for row in rows.itertuples()])

    def line(name: str, own: pd.DataFrame) -> dict[str, str]:
        return {"Rows": name, "Models": str(own.model.nunique())} | _errors(own.ratio) | {
            "Median bias": f"{own.ratio.median() - 1:+.0%}",
            "In range": f"{own.in_range.sum()} of {len(own)}",
            "Said to fit": f"{own.fits.sum()} of {len(own)}",
        }  # fmt: skip

    groups = [*rows.groupby("kind"), ("all", rows), *rows.groupby("framework")]
    show("Whole steps, each model left out of the fit", [line(name, own) for name, own in groups])
    print(f"\nRanges: {spreads(rows)}")
    anchored = rows.explode("anchored").dropna(subset="anchored").astype({"anchored": float}).groupby("kind")
    show("Anchored on another run", [{"Pairs of runs": kind} | _errors(own.anchored) for kind, own in anchored])
    print("\nOut of range:", ", ".join(f"{row.id} ({row.ratio - 1:+.0%})" for row in rows[~rows.in_range].itertuples()))
    print("Not said to fit:", ", ".join(rows.id[~rows.fits]))
    print("Not modelled:", ", ".join(f"{name} ({reason})" for name, reason in unmodelled.items()) or "none")
    known = rows[rows.peak_memory_gib != ""]
    print(
        "Memory:",
        ", ".join(f"{row.id} {row.memory / 2**30 / float(row.peak_memory_gib) - 1:+.0%}" for row in known.itertuples()),
    )


def with_operators(data: Path) -> dict[str, Hardware]:
    """The shipped profiles with the rates of single operators. Prints the errors of those on the way."""
    tables = [pd.read_csv(data / "gpu" / f"{name}_bf16.csv") for name in ("gemm", "attention", "moe_experts")]
    bases = {}
    lines = []
    for name in sorted(set(tables[0].gpu)):
        products, attention, experts = (table[table.gpu == name] for table in tables)
        experts = experts.query("kernel == 'trtllm' and routing == 'balanced'")
        other_m, other_length = gpu_operators.every_other(products, "m"), gpu_operators.every_other(attention, "length")
        half = gpu_operators.fit_operators(products[~other_m], attention[~other_length])
        cases = {"products": (half.products, products[other_m]), "attention": (half.attention, attention[other_length])}
        for operator, (seconds, rest) in (cases | {"experts": (half.experts, experts)}).items():
            if len(rest):
                lines.append({"GPU": name, "Operator": operator} | _errors(seconds(rest) * 1e3 / rest.latency_ms))
        base = load_hardware(name)
        rates = base.rates | {"bfloat16": gpu_operators.fit_operators(products, attention).rates()}
        bases[name] = base.model_copy(update={"rates": rates})
    show("Operators, on sizes left out", lines)
    return bases


def with_deepep(data: Path, bases: Mapping[str, Hardware]) -> dict[str, Hardware]:
    """Likewise with DeepEP's kernels, which were timed on H100s and need a Hopper."""
    h100 = bases["h100"]
    timings = gpu_operators.read_deepep(data / "collectives")
    left_out = gpu_operators.every_other(timings, "tokens")
    half = h100.model_copy(update={"deepep": gpu_operators.fit_deepep(timings[~left_out], h100.network)})
    rest = timings[left_out]
    rest = rest.assign(
        ratio=[gpu_operators.leg_seconds(half, row.leg, *row.sizes) for row in rest.itertuples()] / rest.seconds
    )
    show(
        "DeepEP, on sizes left out",
        [{"Nodes": str(nodes)} | _errors(own.ratio) for nodes, own in [*rest.groupby("nodes"), ("all", rest)]],
    )
    show("DeepEP's own table, never fitted", gpu_operators.against_its_own_table(half, data / "gpu"))
    deepep = gpu_operators.fit_deepep(timings, h100.network)
    return {
        name: base if name == _AMPERE else base.model_copy(update={"deepep": deepep}) for name, base in bases.items()
    }


def _to_four_digits(value: object) -> object:
    if isinstance(value, dict):
        return {key: _to_four_digits(item) for key, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with gpu/ and collectives/")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    steps = Steps.read(arguments.data / "gpu", with_deepep(arguments.data, with_operators(arguments.data)))
    rows = steps.left_out()
    report_steps(rows, steps.unmodelled)
    shortfalls = Shortfalls(*steps.fit(np.ones(len(rows), bool)))
    print("Fitted to all rows:", _to_four_digits(shortfalls._asdict()))
    if arguments.write:
        for name, base in steps.bases.items():
            profile = shortfalls.applied(base).model_copy(update={"spread": spreads(rows)})
            Hardware.model_validate(_to_four_digits(profile.model_dump())).save(SHIPPED / f"{name}.json")


if __name__ == "__main__":
    main()
