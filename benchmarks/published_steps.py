"""Forecasts published GPU training runs as the next-token steps that they were, through the workbench's cost model.

    python benchmarks/published_steps.py STEPS.csv MODELS.csv [--json]

A forecast reads only a row's settings. The shipped profiles were fitted to some of these rows: for errors on rows that
were left out, see gpu_profiles.py.
"""

import argparse
import csv
import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench import rules
from workbench.arrays import Array
from workbench.catalog.architecture import Architecture
from workbench.catalog.traffic import Traffic
from workbench.config import Config
from workbench.errors import InputError
from workbench.forecasting.batches import Batches, Pairs
from workbench.forecasting.hardware import Hardware, load_hardware
from workbench.forecasting.parts import Part, Recomputed
from workbench.forecasting.ranks import Ranks
from workbench.forecasting.routing import SKEWED, Skewed
from workbench.forecasting.step import Step
from workbench.forecasting.walk import Walk

Row = Mapping[str, str]

# Flash attention has had three generations, and the third needs a Hopper. The table does not say which a run had, so
# that is assumed from its framework and the time of its runs. A profile's rate is that of Paddle's default.
GENERATION_GAIN = 1.8
NEWEST_ATTENTION = {"a100": 2, "h100": 3, "h200": 3}
PADDLES_ATTENTION = 2
_ATTENTION_GENERATIONS = {"llm-foundry": 1, "paddlenlp": 2, "torchtitan": 2}

_SHARDING = {"none": "none", "zero1": "stage1", "zero2": "stage2", "zero3": "stage3"}
_DISPATCHERS = {
    "": "alltoallv",
    "alltoall": "alltoallv",
    "allgather": "allgather",
    "deepep": "two_hop",
    "hybridep": "two_hop",
}


class UnmodelledError(Exception):
    """The row uses something that the cost model does not have."""


class Gpu(NamedTuple):
    """A GPU of the table, as a change to a shipped profile."""

    profile: str
    memory: float = 1  # its size, and then its bandwidth and its clock, each over the profile's
    bandwidth: float = 1
    clock: float = 1

    def of(self, profiles: Mapping[str, Hardware], framework: str) -> Hardware:
        base = profiles[self.profile]
        rates = base.rates["bfloat16"]
        changes = {
            kind: getattr(rates, kind) * self.clock for kind in ("matrix_flops", "grouped_flops", "attention_flops")
        }
        generation = min(_ATTENTION_GENERATIONS.get(framework, 3), NEWEST_ATTENTION[self.profile])
        changes["attention_flops"] *= GENERATION_GAIN ** (generation - PADDLES_ATTENTION)
        for kind in ("activation_bytes", "unfused_bytes", "unfused_scores", "weight_bytes", "updated_parameters"):
            changes[kind] = getattr(rates, kind) * self.bandwidth
        own = {"bfloat16": rates.model_copy(update=changes)}
        return base.model_copy(update={"rates": own, "memory_bytes": base.memory_bytes * self.memory})


GPUS = {
    "a100_80gb": Gpu("a100"),
    "a100_40gb": Gpu("a100", memory=40 / 80, bandwidth=1555 / 2039),
    "h100_80gb": Gpu("h100"),
    # Power goes about as the cube of the clock.
    "h100_96gb_500w": Gpu("h100", memory=96 / 80, bandwidth=2400 / 3350, clock=(500 / 700) ** (1 / 3)),
    "h200_141gb": Gpu("h200"),
}


def _known(table: Mapping[str, Any], row: Row, column: str) -> Any:
    if row[column] not in table:
        raise UnmodelledError(f"{column} is {row[column]!r}")
    return table[row[column]]


def architecture(row: Row) -> Architecture:
    """From a row of the models' table. An MLP of two matrices stands as a gated one with as many weights."""

    def number(column: str) -> int:
        return int(row[column] or 0)

    def gated(column: str) -> int:
        return number(column) if row["mlp"] == "gated" else round(number(column) * 2 / 3)

    layers = number("layers")
    remarks: dict[str, Any] = {}  # what the table has no column for
    if "every other layer has a window of 128" in row["notes"]:
        remarks |= {"sliding_window": 128, "full_attention_layers": tuple(range(1, layers, 2))}
    if "4 of 8 expert groups" in row["notes"]:
        remarks |= {"expert_groups": 8, "top_groups": 4}
    if number("kv_lora_rank"):
        remarks |= {
            "latent_rank": number("kv_lora_rank"),
            "latent_query_rank": number("q_lora_rank"),
            "latent_value_width": number("v_head_dim"),
            "unturned_width": number("head_dim") - number("qk_rope_head_dim"),
        }
    return Architecture(
        family="deepseek_v3" if number("experts") else "llama",
        vocab=number("vocab"),
        hidden=number("hidden"),
        layers=layers,
        heads=number("heads"),
        kv_heads=number("kv_heads"),
        head_width=number("head_dim"),
        mlp_width=gated("intermediate"),
        tied=row["tied"] == "true",
        experts=number("experts"),
        top_k=number("topk"),
        expert_width=gated("expert_intermediate"),
        shared_width=gated("expert_intermediate") * number("shared_experts"),
        shared_gate=False,
        moe_layers=tuple(range(number("dense_layers"), layers)) if number("experts") else (),
        **remarks,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Sequences(Pairs):
    """Each is a "pair" of one reply and nothing else, so every token is a target and no prompt is shared.

    Under context parallelism, each piece of a sequence stands as a data rank's own, with its even share of the whole
    sequence's scores. The keys and values that go round are taken to be hidden.
    """

    pieces: int = 1

    def batches(self, c: Config, ranks: Ranks, window: int | None = None) -> Batches:
        own = super().batches(c, ranks, window)
        return own if window else own._replace(visible_scores=own.visible_scores * self.pieces)


class _TheirWalk(Walk):
    """Where these trainers differ from the engine."""

    def _experts(self, traffic: Traffic) -> None:
        """They keep the experts' results for backward, but not both ends of each transfer, as the engine's tape does."""
        traffic.kept_rows = traffic.expert_rows
        super()._experts(traffic)

    def stage_of(self, layer: int) -> int:
        """If the chunks do not divide the layers, those with the head and the embedding are the short ones."""
        chunks = self.grid.pipeline * self.grid.virtual
        sizes = np.full(chunks, math.ceil(self.model.layers / chunks))
        from_the_ends = [chunks - 1, *range(chunks - 1)]
        sizes[from_the_ends[: sizes.sum() - self.model.layers]] -= 1
        return int(np.searchsorted(sizes.cumsum(), layer, side="right")) % self.grid.pipeline


class _FsdpStep(Step):
    @functools.cached_property
    def memory(self) -> dict[str, Array]:
        """PyTorch's FSDP casts a shard when it gathers it, and keeps no bfloat16 copy beside the float32 one."""
        found = Step.memory.func(self)
        own_parameters = found["optimizer"] / 8
        return found | {"weights": found["weights"] - 2 * own_parameters}


def _selectively(part: Part, walk: Walk, redone: set[str]) -> Recomputed:
    """What backward runs again of a layer, for kinds of recomputation that the engine does not have."""
    streams = {"activation_bytes": part.dense.forward["activation_bytes"]}
    if redone == {"op"}:  # all but attention and every other product; the inputs of those that are redone are freed too
        dense = streams | {"matrix_flops": part.dense.forward["matrix_flops"] / 2}
        gathers = [call for call in part.forward if call.op == "all_gather"]
        return Recomputed(dense, {}, gathers, part.kept_bytes / 2, part.kept_bytes / 2)
    if unknown := redone - {"norm", "act", "mla_up_proj", "moe", "mlp", "attn", "core_attn"}:
        raise UnmodelledError(f"it recomputes {', '.join(map(repr, sorted(unknown)))}")
    # Norms, activations and the latents' projections cost little to redo, and their outputs are about a third of what
    # a layer keeps.
    freed = part.kept_bytes / 3
    dense = {}
    if redone & {"attn", "core_attn"}:
        dense["attention_flops"] = part.dense.forward["attention_flops"]
    if "mlp" in redone and not part.experts.forward:
        model = walk.model
        share = 3 * model.mlp_width / (3 * model.mlp_width + 2 * (model.heads + model.kv_heads) * model.head_width)
        dense["matrix_flops"] = part.dense.forward["matrix_flops"] * share
    if "moe" not in redone:
        return Recomputed(dense, {}, [], freed, freed)
    freed = part.dense.kept_bytes / 3 + part.experts.kept_bytes
    dense["stalls"] = part.dense.forward["stalls"]
    return Recomputed(
        dense, part.experts.forward, [call for call in part.forward if call.purpose != "tensor"], freed, freed
    )


def _config(row: Row, model: Architecture) -> Config:
    """The effective settings."""
    gpus, tensor, pipeline, virtual, context = (int(row[name] or 1) for name in ("gpus", "tp", "pp", "vpp", "cp"))
    if row["precision"] != "bf16":
        raise UnmodelledError(f"precision is {row['precision']!r}")
    if int(row["etp"] or 1) > 1:
        raise UnmodelledError("its experts are split by tensor parallelism")
    if missing := [name for name in ("global_batch", "seq_len") if not row[name]]:
        raise UnmodelledError(f"it has no {missing[0]}")
    sequences = int(row["global_batch"])
    data = gpus // (tensor * pipeline * context)
    sharding = _known(_SHARDING, row, "sharding")
    settings = {
        "dtype": "bfloat16",
        "device": "gpu",
        "loss_type": "sft",
        "lora": _known({"full": False, "lora": True}, row, "trained"),
        "lora_rank": 16,
        "ranks": gpus,
        "pairs_per_step": sequences * context,
        "micro_batches": math.ceil(sequences / data / int(row["micro_batch"] or 1)),
        "tensor_parallel_degree": tensor,
        "sequence_parallel": True,
        "pipeline_parallel_degree": pipeline,
        "sharding": sharding,
        "recompute": row["recompute"] != "none",
        "recompute_granularity": "full" if row["recompute"] == "full" else "core_attn",
    }
    if pipeline > 1 and sharding == "stage3":  # a pipeline keeps its weights gathered, and reduces once
        settings["sharding"] = "stage1"
    if model.experts:
        settings["expert_parallel_degree"] = int(row["ep"] or 1)
        settings["dispatch"] = _known(_DISPATCHERS, row, "dispatcher")
    try:
        effective = rules.resolve(Config(**settings), model).config
    except InputError as error:
        raise UnmodelledError(str(error)) from None
    return effective.model_copy(update={"virtual_pp_degree": virtual, "ranks_per_node": min(gpus, 8)})


def forecast(row: Row, models: Mapping[str, Row], profiles: Mapping[str, Hardware]) -> Step:
    model = architecture(_known(models, row, "model"))
    hardware = _known(GPUS, row, "gpu").of(profiles, row["framework"])
    c = _config(row, model)
    pieces = int(row["cp"] or 1)
    sequences = _Sequences(np.tile([1, int(row["seq_len"]) // pieces, 0], (c.pairs_per_step, 1)), pieces=pieces)
    routing = Skewed(SKEWED if row["routing"] == "real" else 1, model)
    if row["routing"] == "balanced":  # a token's experts are neighbours
        groups = model.experts // model.top_k
        routing = Skewed(1, dataclasses.replace(model, expert_groups=groups, top_groups=1))
    walk = _TheirWalk(c, model, hardware, sequences, routing)
    if row["ep_overlap"] == "true":  # every pass has a partner, as with halves, but the batches have stayed whole
        walk.c = c.model_copy(update={"overlap": "halves"})
    kind, _, redone = row["recompute"].partition(":")
    if kind == "selective":
        for part in walk.parts:
            if part.layers:
                part.recomputed = _selectively(
                    part, walk, set((redone or "core_attn").split("+"))
                )  # Megatron's default
    elif kind not in ("none", "full"):
        raise UnmodelledError(f"recompute is {kind!r}")
    return (_FsdpStep if row["sharding"] == "zero3" else Step)(walk)


def read_table(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def shipped_profiles() -> dict[str, Hardware]:
    return {gpu.profile: load_hardware(gpu.profile) for gpu in GPUS.values()}


def answer(row: Row, models: Mapping[str, Row], profiles: Mapping[str, Hardware]) -> dict[str, Any]:
    try:
        step = forecast(row, models, profiles)
    except UnmodelledError as error:
        return {"id": row["id"], "seconds": None, "fits": None, "reason": str(error)}
    spread = step.hardware.spread_for(step.walk.model)
    assert spread, "every shipped profile has one"
    found = {"id": row["id"], "seconds": step.seconds, "low": step.seconds / spread, "high": step.seconds * spread}
    return found | {"fits": step.fits, "memory_bytes": int(step.peak_memory.max())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    models = {row["model"]: row for row in read_table(arguments.models)}
    profiles = shipped_profiles()
    rows = read_table(arguments.steps)
    answers = [answer(row, models, profiles) for row in rows]
    if arguments.json:
        print(json.dumps({"rows": answers}, indent=1))
        return
    for row, found in zip(rows, answers, strict=True):
        if found["seconds"]:
            fits = "fits" if found["fits"] else "does not fit"
            forecast_text = f"{found['seconds']:.3g} s [{found['low']:.3g}, {found['high']:.3g}] modelled, {fits}"
            print(f"{row['id']:40} {forecast_text}; published: {row.get('step_seconds') or 'unknown'}")
    for found in answers:
        if not found["seconds"]:
            print(f"{found['id']:40} not modelled: {found['reason']}")


if __name__ == "__main__":
    main()
