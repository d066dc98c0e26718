"""Effective values that cannot be run, on this machine, model or trainer."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

from workbench.catalog.architecture import MLP_PROJECTIONS, Architecture
from workbench.catalog.families import PRESETS
from workbench.catalog.losses import LOSSES, PADDLENLP_LOSSES
from workbench.config import Config
from workbench.weights.describe import paddlenlp_gap

Refusals = Iterator[tuple[str, str]]
"""A setting, and what is wrong with its effective value, with a fix."""

# What PaddleNLP's trainer cannot do here: field -> (the one value that works, why).
_PADDLENLP_LIMITS: dict[str, tuple[Any, str]] = {
    "ranks": (1, "its parallel layers need NCCL"),
    "device": ("cpu", "it is run here in one CPU process"),
    "dtype": ("float32", "Paddle has no bfloat16 matrix product on a CPU"),
    "recompute_granularity": ("full", "it is run here with whole layers recomputed"),
    "micro_batches": (1, "it would average over micro-batches and not over pairs"),
    "share_prompt": (True, "its rows always share the prompt"),
    "lora": (False, "it is run here with all weights trained"),
    "f_divergence_type": ("reverse_kl", "it has no f-divergences"),
    "ld_alpha": (None, "it has no length damping"),
    "loss_weights": (None, "it takes one loss"),
    "hidden_dropout": (0.0, "its models have no such dropout"),
    "router_aux_loss_coef": (0.0, "its DPO criterion leaves the balance loss out"),
    "precompute_reference": (False, "it runs the reference at every step"),
    "eval_data": (None, "it is run here for timing and parity only"),
    "save_steps": (0, "its checkpoints are pickles in another layout"),
    "resume_from_checkpoint": (None, "it cannot read this workbench's checkpoints"),
    "profile_operators": (False, "its operators are not this workbench's"),
    "record_routing": (False, "its router is not this workbench's"),
}


def _refused_by_machine(c: Config) -> Refusals:
    if c.dtype == "float16":
        yield "dtype", "needs loss scaling, which is not implemented; use float32 or bfloat16"
    if c.device == "gpu" and c.backend == "mpi":
        yield "backend", "the MPI library here cannot read GPU memory; use paddle"
    if c.hosts and c.backend == "paddle":
        yield "hosts", "only MPI starts ranks on other hosts; leave it out, and use paddle.distributed.launch"
    if c.hosts and c.ranks % len(c.hosts):
        yield "hosts", f"cannot take equal shares of {c.ranks} ranks; list a number of hosts that divides them"
    if links := " and ".join(name for name in ("link", "intra_node_link") if getattr(c, name)):
        if c.device == "gpu":
            yield "device", f"links are emulated between CPU ranks only; use cpu, or leave out {links}"
        if c.backend == "paddle":
            yield "backend", f"links are emulated under MPI only; use mpi, or leave out {links}"
        if c.hosts:
            yield "hosts", f"links are emulated on one machine's clock; leave it out, or leave out {links}"


def refused_degrees(c: Config, model: Architecture, ranks: int) -> Refusals:
    """Each with the largest degree that suits both the model and so many `ranks`."""
    tensor = c.tensor_parallel_degree
    pipeline = c.pipeline_parallel_degree
    if model.kv_heads % tensor:
        largest = math.gcd(model.kv_heads, ranks // math.gcd(ranks, pipeline))
        problem = f"must divide the model's {model.kv_heads} key-value heads"
        yield "tensor_parallel_degree", f"{problem}; with ranks={ranks}, set it to {largest}"
    if pipeline > model.layers:
        free_ranks = ranks // math.gcd(ranks, tensor)
        largest = max(stages for stages in range(1, model.layers + 1) if free_ranks % stages == 0)
        problem = f"is more than the model's {model.layers} layers"
        yield "pipeline_parallel_degree", f"{problem}; with ranks={ranks}, set it to {largest}"


def _refused_by_model(c: Config, model: Architecture) -> Refusals:
    if (c.max_prompt_len or 0) > (room := c.max_seq_len - 2):
        yield "max_prompt_len", f"leaves no room for two responses in max_seq_len {c.max_seq_len}; use {room} or less"
    if model.rope_scaling and c.max_seq_len > (longest := model.rope_scaling.get("max_position_embeddings", math.inf)):
        yield "max_seq_len", f"beyond {longest:.0f}, dynamic rope_scaling makes a pair's score depend on its batch"
    if c.model in PRESETS and model.vocab < PRESETS[c.model]["vocab_size"]:
        yield "model_overrides", f"the byte tokenizer needs a vocab_size of {PRESETS[c.model]['vocab_size']}"
    yield from refused_degrees(c, model, c.ranks)
    stages = c.pipeline_parallel_degree
    if stages * c.virtual_pp_degree > model.layers:
        problem = f"makes more chunks than the model's {model.layers} layers"
        yield "virtual_pp_degree", f"{problem}; set it to {model.layers // stages}"
    if c.virtual_pp_degree > 1 and c.micro_batches % stages:
        problem = f"is not a multiple of the {stages} stages, which virtual_pp_degree takes in waves"
        yield "micro_batches", f"{problem}; set it to {c.micro_batches + -c.micro_batches % stages}"


def _refused_by_experts(c: Config, model: Architecture) -> Refusals:
    degree = c.expert_parallel_degree or 1
    if lacking := -(model.experts + c.redundant_experts) % degree:
        if c.redundant_experts:
            problem = f"with the {model.experts} experts, does not fill {degree} ranks evenly"
            yield "redundant_experts", f"{problem}; set it to {c.redundant_experts + lacking}"
        largest = math.gcd(model.experts, c.ranks // c.pipeline_parallel_degree)
        yield "expert_parallel_degree", f"must divide the model's {model.experts} experts; set it to {largest}"
    if c.redundant_experts and c.capacity_factor:
        yield "redundant_experts", "under capacity_factor, copies would change what is dropped; leave it out"
    if isinstance(c.forced_routing, float) and c.forced_routing * model.top_k > model.experts:
        most = math.floor(100 * model.experts / model.top_k) / 100
        yield "forced_routing", f"is more than all tokens at top-{model.top_k} of {model.experts}; set it to {most:g}"


def _adaptable(c: Config, model: Architecture) -> list[str]:
    """The model's projections that can get adapters."""
    has_unrouted_mlps = model.shared_width or len(model.moe_layers) < model.layers
    return [*model.attention_projections, *(MLP_PROJECTIONS if has_unrouted_mlps or c.lora_experts else ())]


def _refused_by_adapters(c: Config, model: Architecture) -> Refusals:
    if c.lora and {*c.lora_target_modules}.isdisjoint(_adaptable(c, model)):
        names_experts = model.experts and not {*c.lora_target_modules}.isdisjoint(MLP_PROJECTIONS)
        advice = "; to adapt its routed experts, set lora_experts=True" if names_experts else ""
        yield "lora_target_modules", f"names none of the model's {', '.join(_adaptable(c, model))}{advice}"
    if c.lora_experts and {*c.lora_target_modules}.isdisjoint(MLP_PROJECTIONS):
        yield "lora_experts", f"needs one of {', '.join(MLP_PROJECTIONS)} in lora_target_modules"


def _refused_by_objective(c: Config) -> Refusals:
    for name in c.losses:
        loss = LOSSES[name]
        if loss.requires and not loss.requires.holds(getattr(c, loss.requires.field)):
            yield loss.requires.field, loss.requires.problem
        if c.reference_free and loss.reference and "reference_free" not in loss.reads:
            yield "reference_free", f"{name} needs the reference; leave this out, or take {name} out of loss_type"
    if c.f_divergence_type == "alpha_divergence" and c.f_alpha_divergence_coef == 1:
        yield "f_alpha_divergence_coef", "at 1 the divergence is reverse_kl; leave out this and f_divergence_type"
    if c.capacity_factor and c.precompute_reference:
        yield "precompute_reference", "with capacity_factor, a pair's score depends on its batch; leave one out"
    if c.forced_routing and c.precompute_reference:
        yield (
            "precompute_reference",
            "with forced_routing, a pair's score depends on its place in the step; use only one",
        )
    if c.ref_model_update_steps and (c.lora or c.precompute_reference):
        cause = "lora" if c.lora else "precompute_reference"
        yield "ref_model_update_steps", f"with {cause} the reference is fixed; leave it out"


def _refused_by_trainer(c: Config, model: Architecture) -> Refusals:
    if c.trainer != "paddlenlp":
        return
    if gap := paddlenlp_gap(model, c.max_seq_len):
        yield "model", f"{gap}; use trainer='native'"
    if len(c.losses) > 1 or c.losses[0] not in PADDLENLP_LOSSES:
        yield "loss_type", f"PaddleNLP has one of {', '.join(PADDLENLP_LOSSES)}; use trainer='native'"
    for field, (allowed, reason) in _PADDLENLP_LIMITS.items():
        if getattr(c, field) != allowed:
            yield field, f"trainer='paddlenlp' cannot do that: {reason}. Leave it out, or use trainer='native'"


def refusals(c: Config, model: Architecture) -> Refusals:
    return chain(
        _refused_by_machine(c),
        _refused_by_model(c, model),
        _refused_by_experts(c, model),
        _refused_by_adapters(c, model),
        _refused_by_objective(c),
        _refused_by_trainer(c, model),
    )
