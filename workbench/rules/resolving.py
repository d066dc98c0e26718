"""A Config as it was given -> the values that a run reads."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from workbench import machine
from workbench.catalog.architecture import MLP_PROJECTIONS, Architecture
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.catalog.families import PRESETS
from workbench.catalog.kernels import KERNEL_OF_TOGGLE, TOGGLES
from workbench.catalog.losses import LOSSES
from workbench.catalog.registry import USER_KERNELS
from workbench.catalog.user_code import UserCode
from workbench.config import Config, kernel_choice
from workbench.errors import ImpossibleError, InputError, impossible, refuse
from workbench.rules.derived import grid_of
from workbench.rules.refusals import refusals, refused_degrees
from workbench.rules.unused import unused_settings
from workbench.topology.grid import Grid
from workbench.weights.describe import read_architecture
from workbench.weights.source import find_model


@dataclasses.dataclass(frozen=True)
class Resolved:
    """A Config after the rules."""

    given: Config
    config: Config  # every value that is read is explicit; the unused ones are back at their defaults
    architecture: Architecture
    unused: dict[str, str]  # field -> why this run does not read it
    notices: list[str]  # what the rules changed
    user_code: list[UserCode]  # that this run calls, as it was then: its cell may be run again

    @property
    def grid(self) -> Grid:
        return grid_of(self.config)

    @property
    def code(self) -> list[dict[str, Any]]:
        """The user's code as a run stores it."""
        return [code.stored() for code in self.user_code]

    def values(self) -> dict[str, Any]:
        """The effective values as JSON, with None for what is unused."""
        return self.config.model_dump(mode="json") | dict.fromkeys(self.unused.keys() & Config.model_fields)


def _user_code(c: Config) -> list[UserCode]:
    found = [LOSSES[name].user_code for name in c.losses]
    found += [DISPATCHERS[c.dispatch].user_code]
    found += [USER_KERNELS.get(getattr(c, toggle)) for toggle in KERNEL_OF_TOGGLE]
    return [code for code in found if code]


def unavailable(c: Config) -> dict[str, str]:
    """The toggles that cannot be on under this Config, and why."""
    if c.trainer == "paddlenlp":
        on_cpu = "PaddleNLP's version raises, switches itself off or is never read on CPU"
        return dict.fromkeys(KERNEL_OF_TOGGLE, on_cpu) | {"use_fused_adamw": "PaddleNLP runs Paddle's own AdamW"}
    if c.tensor_parallel_degree > 1 and not c.tensor_parallel_output:
        return {"use_fused_head_and_loss_fn": "tensor_parallel_output=False gathers the logits that it never builds"}
    return {}


def _default_learning_rate(c: Config) -> float:
    if c.model in PRESETS:
        return 1e-3
    return 1e-4 if c.lora else 1e-5


def implied(c: Config) -> dict[str, Any]:
    """Values for the fields whose default depends on others."""
    return {
        "max_prompt_len": c.max_seq_len // 2,
        "sft_loss_ratio": max(LOSSES[name].sft_loss_ratio for name in c.losses),
        "max_steps": None if c.num_train_epochs else 10,
        "learning_rate": _default_learning_rate(c),
        "lora_alpha": 2.0 * c.lora_rank,
        "expert_parallel_degree": c.ranks // c.pipeline_parallel_degree,
        "backend": "paddle" if c.device == "gpu" else "mpi",
        "threads": machine.threads_for_each(c.ranks_per_host, machine.cores()),
        "ranks_per_node": c.ranks_per_host if c.hosts else 1,
        **{toggle: c.fused and toggle not in unavailable(c) for toggle in TOGGLES},
    }


def _adjustments(given: Config, model: Architecture, unused: Collection[str]) -> Iterator[tuple[dict[str, Any], str]]:
    """Values that other settings or the model decide, each with its notice."""
    if "partial_send_recv" not in unused and given.partial_send_recv and given.sequence_parallel:
        reason = "the tensor ranks hold different tokens, and gathering their slices would mix them up"
        yield {"partial_send_recv": False}, f"partial_send_recv is off: under sequence parallelism {reason}."
    joins = given.fused if given.fuse_attention_qkv is None else given.fuse_attention_qkv
    projects_queries_directly = model.latent_rank and not model.latent_query_rank
    if joins and projects_queries_directly and (given.tensor_parallel_degree > 1 or model.qkv_bias):
        reason = "has a bias" if model.qkv_bias else "stays whole on each tensor rank"
        yield (
            {"fuse_attention_qkv": False},
            f"fuse_attention_qkv is off: unlike the queries', the latent's projection {reason}.",
        )
    projections = (*model.attention_projections, *MLP_PROJECTIONS)
    absent = [name for name in given.lora_target_modules if name not in projections]
    if given.lora and absent and "lora_target_modules" in given.model_fields_set:
        yield {}, f"The model has no {' or '.join(absent)} to adapt. It has {', '.join(projections)}."
    elif given.lora and absent:
        yield (
            {"lora_target_modules": projections},
            f"lora_target_modules are the model's own: {', '.join(projections)}.",
        )


def _overlap(given: Config) -> Iterator[tuple[dict[str, Any], str | None]]:
    """Makes `overlap` and `dual_batch_overlap` agree.

    Where they contradict each other, the older name decides: a program that knows only that one may change it in a run's
    effective values, which hold both.
    """
    overlap = given.overlap
    linear = kernel_choice(given, "linear")
    notice = None
    if given.dual_batch_overlap and overlap == "paired":
        raise impossible("dual_batch_overlap", True, "means overlap='halves', and overlap is 'paired'. Leave it out")
    if "dual_batch_overlap" in given.model_fields_set and overlap != "paired":
        overlap = "halves" if given.dual_batch_overlap else "none"
    if "overlap" in given.model_fields_set and overlap != given.overlap:
        notice = (
            f"overlap is {overlap}, and not {given.overlap}, since dual_batch_overlap is {given.dual_batch_overlap}."
        )
    elif overlap == "paired" and (given.fused if linear is None else linear) is not True:
        notice = "No weight's gradient is held back for overlap: only the built-in fused linear kernel can do that."
    yield {"overlap": overlap, "dual_batch_overlap": overlap == "halves"}, notice


def _memory_notices(c: Config, model: Architecture) -> Iterator[str]:
    grid = grid_of(c)
    shards_experts = model.experts and grid.expert < grid.data * grid.tensor
    is_plain = c.device == "cpu" and kernel_choice(c, "linear") is not True
    if c.sharding_stage == 3 and is_plain and (shards_experts or c.dtype == "bfloat16"):
        yield "Stage 3 saves less here: the plain linear keeps copies of experts and of bfloat16 weights for backward."
    if c.recompute_granularity == "core_attn" and kernel_choice(c, "attention") is True:
        yield "core_attn saves next to nothing beside flash attention, which keeps no scores."


def _architecture_of(c: Config) -> Architecture:
    return read_architecture(find_model(c.model).config, c.model_overrides, c.model)


def make_config(values: Mapping[str, Any]) -> Config:
    """`Config(**values)`, but where that asks for ranks to suit a degree that the model refuses, the degree is blamed."""
    try:
        return Config(**values)
    except ImpossibleError as error:
        if error.field != "ranks":
            raise
        whole = {"tensor_parallel_degree": None, "pipeline_parallel_degree": None}
        unsplit = Config(**{**values, **whole, "expert_parallel_degree": None, "ranks_per_node": None})
        split = unsplit.model_copy(update={name: int(float(values.get(name) or 1)) for name in whole})
        try:
            model = _architecture_of(split)
        except InputError:  # such as a shape that only a forecast knows
            raise error from None
        for field, problem in refused_degrees(split, model, split.ranks):
            raise impossible(field, getattr(split, field), problem) from None
        raise


def resolve(given: Config, architecture: Architecture | None = None) -> Resolved:
    """Applies the rules, or raises a ConfigError. Reads the model's config.json unless given its shape."""
    model = architecture or _architecture_of(given)
    unused = unused_settings(given, model)
    for toggle, reason in unavailable(given).items():
        if getattr(given, toggle) and toggle not in unused:
            raise impossible(toggle, getattr(given, toggle), f"cannot apply: {reason}. Leave it out")

    values = implied(given) | given.model_dump(exclude_none=True)
    notices = []
    if given.fused and given.trainer == "native":
        notices += [f"{toggle} is off: {reason}." for toggle, reason in unavailable(given).items()]
    for adjusted, notice in chain(_adjustments(given, model, unused), _overlap(given)):
        values |= adjusted
        if notice:
            notices.append(notice)
    c = Config(**values | dict.fromkeys(unused))
    if c.expert_parallel_degree == 1 and given.model_fields_set & {"dispatch", "overlap", "dual_batch_overlap"}:
        holding_down = {
            "ranks": c.ranks == c.pipeline_parallel_degree,
            "expert_parallel_degree": given.expert_parallel_degree,
        }
        too_low = " and ".join(name for name, does in holding_down.items() if does)
        notices.append(f"No token travels, since each rank holds all the experts: raise {too_low}.")
    notices += _memory_notices(c, model)

    if first := next(refusals(c, model), None):
        field, problem = first
        raise impossible(field, getattr(c, field), problem)
    return Resolved(given, c, model, unused, notices, _user_code(c))


def refuse_unread(study: Sequence[Resolved]) -> None:
    """An option that was set, and that no run of the study reads, is a mistake."""
    for resolved in study:
        given = resolved.given
        values = {field: getattr(given, field) for field in given.model_fields_set}
        values |= {f"model_overrides.{key}": value for key, value in given.model_overrides.items()}
        for field in sorted(values):
            if all(field in other.unused for other in study):
                raise refuse(field, values[field], f"would be ignored, because {resolved.unused[field]}. Leave it out")
