"""Prints the forecast's tables of errors, for docs/forecast_errors.md.

    python benchmarks/forecast_errors.py --tables ../shared/data/collectives --keep runs/forecast-errors

It calibrates, runs the held-out configurations, and compares. Leave the machine idle meanwhile (about
five minutes). With --keep, the measurements are saved, and those already there are not made again.
"""

import argparse
import collections
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import workbench as wb
from workbench.data.read import read_pairs
from workbench.forecasting import calibration, fitting
from workbench.forecasting.fitting import step_seconds
from workbench.forecasting.hardware import Hardware

PAIRS = 16
DENSE = wb.Config(model="tiny-dense", model_overrides={"hidden_size": 256, "intermediate_size": 640}, max_steps=7)
MOE = wb.Config(model="tiny-moe", model_overrides={"moe_intermediate_size": 128}, max_steps=7, record_routing=True)
# None of these is used to calibrate. The first set was seen while the model's form was chosen.
FIRST = [
    (DENSE, {}),
    (DENSE, {"lora": True}),
    (DENSE, {"fused": False}),
    (DENSE, {"ranks": 2}),
    (DENSE, {"ranks": 2, "link": "1GbE", "sharding": "stage1"}),
    (DENSE, {"ranks": 2, "tensor_parallel_degree": 2}),
    (DENSE, {"ranks": 2, "pipeline_parallel_degree": 2, "micro_batches": 4}),
    (MOE, {}),
    (MOE, {"recompute": True}),
    (MOE, {"ranks": 2, "dispatch": "allgather"}),
    (MOE, {"ranks": 2, "dispatch": "alltoallv"}),
    (MOE, {"ranks": 2, "dispatch": "alltoallv_dedup"}),
    (MOE, {"ranks": 2, "dispatch": "alltoall_padded"}),
    (MOE, {"ranks": 2, "dispatch": "allgather", "link": "1GbE"}),
    (MOE, {"ranks": 2, "dispatch": "alltoallv", "link": "1GbE"}),
    (MOE, {"ranks": 2, "dispatch": "alltoallv", "link": "1GbE", "dual_batch_overlap": True}),
    (MOE, {"ranks": 2, "dispatch": "alltoallv_dedup", "link": "10GbE"}),
    (MOE, {"ranks": 2, "dispatch": "alltoallv_dedup", "link": "500Mbit/s+100us"}),
]
WIDE = DENSE.replace(model_overrides={"hidden_size": 320, "intermediate_size": 512, "num_hidden_layers": 3})
SPARSE = MOE.replace(model_overrides={"hidden_size": 160, "num_experts": 12, "num_experts_per_tok": 4})
SECOND = [
    (WIDE, {"share_prompt": False}),
    (WIDE, {"lora": True, "lora_rank": 16}),
    (WIDE, {"use_flash_attention": False, "micro_batches": 4}),
    (WIDE, {"ranks": 2, "link": "10GbE", "precompute_reference": True}),
    (WIDE, {"ranks": 2, "link": "1GbE", "tensor_parallel_degree": 2, "sequence_parallel": True}),
    (WIDE, {"ranks": 2, "link": "1GbE", "micro_batches": 2}),
    (SPARSE, {"loss_type": "simpo"}),
    (SPARSE, {"fused": False, "micro_batches": 4}),
    (SPARSE, {"ranks": 2, "dispatch": "alltoallv", "lora": True}),
    (SPARSE, {"ranks": 2, "dispatch": "alltoallv", "link": "2.5Gbit/s+40us"}),
    (SPARSE, {"ranks": 2, "dispatch": "allgather", "link": "1GbE", "dual_batch_overlap": True}),
    (SPARSE, {"ranks": 2, "dispatch": "alltoallv_dedup", "link": "1GbE"}),
    (SPARSE, {"ranks": 2, "dispatch": "alltoall_padded", "capacity_factor": 1.25, "link": "1GbE"}),
    (SPARSE, {"ranks": 2, "pipeline_parallel_degree": 2, "micro_batches": 2}),
]


def show(title: str, rows: list[dict[str, Any]]) -> None:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(str, row.values()) for row in rows)]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def measure(sets: dict[str, list[wb.Config]], folder: Path) -> dict[str, list[wb.Run]]:
    """The fastest of each configuration's rounds, as `calibrate` takes it."""
    made = collections.defaultdict(list)
    for turn, (name, configs) in itertools.product(range(calibration.ROUNDS), sets.items()):
        for n, config in enumerate(configs):
            place = folder / f"round-{turn}" / f"{name}-{n}"
            run = wb.load(place)[0] if place.is_dir() else wb.run(config.replace(output_dir=place))
            made[name, n].append(run)
    gaps = [max(times := list(map(step_seconds, runs))) / min(times) - 1 for runs in made.values()]
    print(f"Rounds of one configuration differ by {np.median(gaps):.0%} (median) and {max(gaps):.0%} (worst).")
    return {name: [min(made[name, n], key=step_seconds) for n in range(len(sets[name]))] for name in sets}


def this_machine(folder: Path) -> None:
    # The same pairs at every step, so that the median step is one that the forecast covers.
    batch = {"data": _one_batch(), "pairs_per_step": PAIRS, "shuffle": False}
    held_out = {"first": FIRST, "second": SECOND}
    sets = {"calibration": list(calibration.calibration_configs())}
    sets |= {name: [base.replace(**batch, **own) for base, own in cases] for name, cases in held_out.items()}
    runs = measure(sets, folder)
    if not (timings := folder / "collectives.csv").is_file():
        calibration.time_collectives(sets["calibration"][-1]).to_csv(timings)
    local = fitting.fit_runs("local", runs["calibration"], pd.read_csv(timings))
    print(f"Collectives were {local.sources['collectives']}.")
    for name, cases in held_out.items():
        show(f"Step time and memory, {name} set", compare(runs[name], [own for _, own in cases], local))


def compare(runs: list[wb.Run], settings: list[Any], local: Hardware) -> list[dict[str, str]]:
    rows = []
    errors = []
    for run, changes in zip(runs, settings, strict=True):
        forecasts = [wb.forecast(run, hardware=local, routing=routing)[0] for routing in (None, "uniform")]
        errors.append(
            [each.steps["seconds"].mean() / step_seconds(run) - 1 for each in forecasts]
            + [each.peak_memory_bytes / run.peak_memory_bytes - 1 for each in forecasts]
        )
        said = ", ".join(f"{key}={value}" for key, value in changes.items())
        step = f"{step_seconds(run) * 1e3:.0f} ms {run.basis}"
        rows.append([run.config["model"], said, step, *map("{:+.0%}".format, errors[-1])])
    for name, summarise in (("Median", np.median), ("Worst", np.max)):
        rows.append([f"**{name}**", "", "", *map("**{:.1%}**".format, summarise(np.abs(errors), axis=0))])
    heads = ["Model", "Settings", "Step", "Time", "Time, uniform", "Memory", "Memory, uniform"]
    return [dict(zip(heads, row, strict=True)) for row in rows]


def _one_batch() -> list[dict[str, Any]]:
    return [
        {"prompt": p.prompt, "chosen": p.chosen, "rejected": p.rejected} for p in read_pairs("builtin").pairs[:PAIRS]
    ]


def nccl(tables: Path) -> None:
    rows = []
    for name in ("a100", "h100"):
        timings = fitting.read_timings(tables / f"{name}_nccl.csv")
        # Sizes alternate in bytes, so that a held-out size is not fitted in another number type.
        held_out = timings.groupby(["op", "ranks"])["sent"].rank(method="dense") % 2 == 0
        curves = fitting.fit_collectives(timings[~held_out])
        rest = timings[held_out]
        errors = pd.Series([abs(curves[r.op][r.ranks].seconds(r.sent) / r.seconds - 1) for r in rest.itertuples()])
        rows.append(
            {"GPU": name, "Held-out timings": len(errors), "Median error": f"{errors.median():.1%}"}
            | {"90th percentile": f"{errors.quantile(0.9):.1%}", "Worst": f"{errors.max():.1%}"}
        )
    show("NCCL collectives", rows)


def speed() -> None:
    def timed(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    rows = []
    search = wb.best_layout
    for model in ("Llama-3-8B", "Qwen3-30B-A3B", "Qwen3-235B-A22B"):
        base = wb.Config(model=model, dtype="bfloat16", pairs_per_step=4096)
        seconds = timed(lambda base=base: search(base, 1024))
        widget = wb.ui.Forecast(search(base, 1024).config)
        slowest = max(timed(lambda n=n, widget=widget: widget.set(prompt=n)) for n in (128, 256, 1024))
        rows.append({"Model": model, "Search": f"{seconds:.2f} s", "Slowest of 3 slider moves": f"{slowest:.2f} s"})
    show("Time to answer, for 1,024 devices", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tables", type=Path, help="the folder of NCCL timings")
    parser.add_argument("--keep", type=Path, help="a folder for the measurements")
    parser.add_argument("--skip", choices=["machine", "speed"], action="append", default=[])
    arguments = parser.parse_args()
    if "machine" not in arguments.skip:
        with tempfile.TemporaryDirectory() as spare:
            this_machine(arguments.keep or Path(spare))
        wb.shutdown()
    if arguments.tables:
        nccl(arguments.tables)
    if "speed" not in arguments.skip:
        speed()
