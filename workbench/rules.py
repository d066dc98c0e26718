"""The rules between a Config's fields and its model: what is refused, what is unused, what is implied."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

from workbench import registry
from workbench.config import KERNELS, TOGGLES, Config
from workbench.errors import impossible, refuse
from workbench.machine import cores
from workbench.model.architecture import Architecture, idle_overrides, read_architecture
from workbench.model.describe import paddlenlp_gap
from workbench.model.source import PRESETS, find_model
from workbench.parallel.grid import Grid

STOCK_LOSSES = ("sigmoid", "hinge", "ipo", "kto_pair", "sppo_hard", "nca_pair", "dpop", "or", "orpo", "simpo")

# What PaddleNLP's trainer cannot do here: field -> (the one value that works, why).
_ON_CPU = "PaddleNLP's version raises, switches itself off or is never read on CPU"
_STOCK_LIMITS: dict[str, tuple[Any, str]] = {
    "ranks": (1, "its parallel layers need NCCL"),
    "device": ("cpu", "it is run here in one CPU process"),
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


@dataclasses.dataclass(frozen=True)
class Resolved:
    """A Config after the rules."""

    given: Config
    config: Config  # every value that is read is explicit; the unused ones are back at their defaults
    architecture: Architecture
    unused: dict[str, str]  # field -> why this run does not read it
    notices: list[str]  # what the rules changed
    code: list[dict[str, Any]]  # the user's code that this run calls, as it was then: its cell may be run again

    @property
    def grid(self) -> Grid:
        return grid_of(self.config)

    def values(self) -> dict[str, Any]:
        """The effective values as JSON, with None for what is unused."""
        return self.config.model_dump(mode="json") | dict.fromkeys(self.unused.keys() & Config.model_fields)


def _registered(c: Config) -> list[dict[str, Any]]:
    used = [("loss", name) for name in c.losses] + [("dispatcher", c.dispatch)]
    used += [("kernel", getattr(c, toggle)) for toggle in KERNELS]
    rows = [(kind, name, table.get(name)) for kind, table in registry.TABLES.items() for k, name in used if k == kind]
    return [
        {"kind": kind, "name": name, "entry": dataclasses.asdict(entry)}
        for kind, name, entry in rows
        if entry and entry.source
    ]


def grid_of(c: Config) -> Grid:
    return Grid(c.ranks, c.tensor_parallel_degree, c.pipeline_parallel_degree, c.expert_parallel_degree or 1)


def needs_reference(c: Config) -> bool:
    return any(registry.LOSSES[name].reference for name in c.losses) and not c.reference_free


def _unused(c: Config, model: Architecture) -> Iterator[tuple[Sequence[str], str]]:
    read = {field for name in c.losses for field in registry.LOSSES[name].reads}
    optional = {field for entry in registry.LOSSES.values() if not entry.source for field in entry.reads}
    yield sorted(optional - read), f"the {' + '.join(c.losses)} loss does not read it"
    if "f_divergence_type" not in read or c.f_divergence_type != "alpha_divergence":
        yield ["f_alpha_divergence_coef"], "only f_divergence_type='alpha_divergence' reads it"
    if not needs_reference(c):
        yield ["precompute_reference", "ref_model_update_steps"], "there is no reference model"
    if not c.lora:
        yield ["lora_rank", "lora_alpha", "lora_target_modules"], "lora is off"
    if c.max_steps:
        yield ["num_train_epochs"], "max_steps is given"
    if c.eval_data is None:
        yield ["eval_steps"], "there is no eval_data"
    dispatch = ["dispatch", "capacity_factor", "dual_batch_overlap", "expert_parallel_degree", "use_fused_moe_permute"]
    if not model.experts:
        overrides = [f"model_overrides.{key}" for key in idle_overrides(model.family, c.model_overrides)]
        yield [*dispatch, "record_routing", "router_aux_loss_coef", *overrides], "the model has no experts"
    if c.trainer == "paddlenlp":
        yield dispatch, "PaddleNLP has no dispatcher"
        if model.family == "mixtral":
            yield ["fuse_attention_qkv", "fuse_attention_ffn"], "PaddleNLP's mixtral never joins projections"
    if "capacity_factor" not in registry.DISPATCHERS[c.dispatch].reads:
        yield ["capacity_factor"], f"{c.dispatch} drops nothing"
    if c.tensor_parallel_degree == 1:
        yield ["sequence_parallel", "tensor_parallel_output"], "tensor_parallel_degree is 1"
    if 1 in (c.tensor_parallel_degree, c.pipeline_parallel_degree):
        yield ["partial_send_recv"], "it needs both tensor and pipeline parallelism"
    if c.ranks == 1:
        yield (["link", "intra_node_link", "ranks_per_node", "sharding", "backend", "hosts"], "there is one rank")
    stages, tensor = c.pipeline_parallel_degree, c.tensor_parallel_degree
    summed_over_tensor_ranks = tensor > 1 and (model.experts or model.qk_norm or c.lora or c.sequence_parallel)
    if c.ranks == stages * tensor and not (summed_over_tensor_ranks or (model.tied and stages > 1)):
        yield ["sharding"], "no gradient is summed over several ranks"
    if (c.ranks_per_node or 1) == 1:
        yield ["intra_node_link"], "ranks_per_node is 1"
    elif c.ranks_per_node == c.ranks:
        yield ["link"], "all ranks are in one node; see intra_node_link"


def unavailable(c: Config) -> dict[str, str]:
    """The toggles that cannot be on under this Config, and why."""
    if c.trainer == "paddlenlp":
        return dict.fromkeys(KERNELS, _ON_CPU) | {"use_fused_adamw": "PaddleNLP runs Paddle's own AdamW"}
    if c.tensor_parallel_degree > 1 and not c.tensor_parallel_output:
        return {"use_fused_head_and_loss_fn": "tensor_parallel_output=False gathers the logits that it never builds"}
    return {}


def _refusals(c: Config, model: Architecture) -> Iterator[tuple[str, str]]:
    """(field, problem and fix), on effective values."""
    tensor, losses = c.tensor_parallel_degree, set(c.losses)
    if c.dtype == "float16":
        yield "dtype", "needs loss scaling, which is not implemented; use float32, or bfloat16 on a GPU"
    if c.dtype == "bfloat16" and c.device == "cpu":
        yield ("dtype", "Paddle has no bfloat16 matrix product on CPU; use float32 (bfloat16 files are widened)")
    if c.device == "gpu" and c.backend == "mpi":
        yield "backend", "the MPI library here cannot read GPU memory; use paddle"
    if c.hosts and c.backend == "paddle":
        yield ("hosts", "only MPI starts ranks on other hosts; start backend='paddle' with paddle.distributed.launch")
    if c.hosts and c.ranks % len(c.hosts):
        yield "hosts", f"cannot take equal shares of {c.ranks} ranks"
    if (c.hosts or c.backend == "paddle") and (c.link or c.intra_node_link):
        yield ("link" if c.link else "intra_node_link", "links are emulated on one machine's clock, with backend='mpi'")
    if (c.max_prompt_len or 0) > c.max_seq_len - 2:
        yield "max_prompt_len", f"leaves no room for two responses in max_seq_len {c.max_seq_len}"
    if model.sliding_window and c.max_seq_len > model.sliding_window:
        yield ("max_seq_len", f"sliding-window attention is not implemented; stay within {model.sliding_window}")
    if c.model in PRESETS and model.vocab < PRESETS[c.model]["vocab_size"]:
        yield "model_overrides", f"the byte tokenizer needs a vocab_size of {PRESETS[c.model]['vocab_size']}"
    if model.kv_heads % tensor:
        yield "tensor_parallel_degree", f"must divide the model's {model.kv_heads} key-value heads"
    if model.output_bias and tensor > 1:
        yield ("tensor_parallel_degree", "a bias on the attention output (attention_bias) cannot be split; use 1")
    if c.capacity_factor and c.precompute_reference:
        yield ("precompute_reference", "with capacity_factor, a pair's score depends on its batch; leave one out")
    if c.pipeline_parallel_degree > model.layers:
        yield "pipeline_parallel_degree", f"is more than the model's {model.layers} layers"
    if model.experts % (c.expert_parallel_degree or 1):
        stage = c.ranks // c.pipeline_parallel_degree
        fits = max(n for n in range(1, model.experts + 1) if model.experts % n == stage % n == 0)
        yield "expert_parallel_degree", f"must divide the model's {model.experts} experts; set it to {fits}"
    if "exo_pair" in losses and c.label_smoothing == 0:
        yield "label_smoothing", "exo_pair needs it above 0; try 0.001"
    if losses & {"robust", "udpo"} and c.label_smoothing >= 0.5:
        yield "label_smoothing", "robust and udpo need it below 0.5"
    if "orpo" in losses and c.sft_loss_ratio != 1:
        yield "sft_loss_ratio", "orpo is `or` with sft_loss_ratio 1; use loss_type='or'"
    if c.f_divergence_type == "alpha_divergence" and c.f_alpha_divergence_coef == 1:
        yield "f_alpha_divergence_coef", "at 1 the divergence is reverse_kl; ask for that"
    for name in c.losses:
        if c.reference_free and registry.LOSSES[name].reference and "reference_free" not in registry.LOSSES[name].reads:
            yield "reference_free", f"{name} needs the reference; take it out of the list"
    if c.ref_model_update_steps and (c.lora or c.precompute_reference):
        yield ("ref_model_update_steps", f"with {'lora' if c.lora else 'precompute_reference'} the reference is fixed")
    only_routed_mlps = not model.shared_width and len(model.moe_layers) == model.layers
    if c.lora and only_routed_mlps and {*c.lora_target_modules} <= {"gate_proj", "up_proj", "down_proj"}:
        yield "lora_target_modules", "routed experts get no adapters; name an attention projection"
    if c.trainer == "paddlenlp":
        if gap := paddlenlp_gap(model):
            yield "model", f"{gap}; use trainer='native'"
        if len(c.losses) > 1 or c.losses[0] not in STOCK_LOSSES:
            yield "loss_type", f"PaddleNLP has one of {', '.join(STOCK_LOSSES)}; use trainer='native'"
        for field, (allowed, reason) in _STOCK_LIMITS.items():
            if getattr(c, field) != allowed:
                yield field, f"trainer='paddlenlp' needs {allowed!r}: {reason}"


def _implied(c: Config) -> dict[str, Any]:
    """Values for the fields whose default depends on others."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return {
        "max_prompt_len": c.max_seq_len // 2,
        "sft_loss_ratio": float("orpo" in c.losses),
        "max_steps": None if c.num_train_epochs else 10,
        "learning_rate": 1e-3 if c.model in PRESETS else 1e-4 if c.lora else 1e-5,
        "lora_alpha": 2.0 * c.lora_rank,
        "expert_parallel_degree": c.ranks // c.pipeline_parallel_degree,
        "backend": "paddle" if c.device == "gpu" else "mpi",
        "threads": int(asked) if asked.isdecimal() and int(asked) else max(1, cores() // c.ranks_per_host),
        "ranks_per_node": c.ranks_per_host if c.hosts else 1,
        **{toggle: c.fused and toggle not in unavailable(c) for toggle in TOGGLES},
    }


def resolve(given: Config, architecture: Architecture | None = None) -> Resolved:
    """Applies the rules, or raises a ConfigError. Reads the model's config.json unless given its shape."""
    model = architecture or read_architecture(find_model(given.model).config, given.model_overrides, given.model)
    unused: dict[str, str] = {}
    for fields, reason in _unused(given, model):
        unused = dict.fromkeys(fields, reason) | unused
    for toggle, reason in unavailable(given).items():
        if getattr(given, toggle) and toggle not in unused:
            raise impossible(toggle, getattr(given, toggle), f"cannot apply: {reason}. Leave it out")
    values = _implied(given) | given.model_dump(exclude_none=True)
    notices = []
    if given.fused and given.trainer == "native":
        notices += [f"{toggle} is off: {reason}." for toggle, reason in unavailable(given).items()]
    if "partial_send_recv" not in unused and given.partial_send_recv and given.sequence_parallel:
        values["partial_send_recv"] = False
        notices.append(
            "partial_send_recv is off: under sequence parallelism the tensor ranks hold different tokens, "
            "and gathering their slices would mix them up."
        )
    config = Config(**values | dict.fromkeys(unused))
    if config.expert_parallel_degree == 1 and given.model_fields_set & {"dispatch", "dual_batch_overlap"}:
        notices.append(
            "No token travels, since each rank holds all the experts: raise ranks or expert_parallel_degree."
        )
    for field, problem in _refusals(config, model):
        raise impossible(field, getattr(config, field), problem)
    return Resolved(given, config, model, unused, notices, _registered(config))


def refuse_unread(study: Sequence[Resolved]) -> None:
    """An option that was set, and that no run of the study reads, is a mistake."""
    for resolved in study:
        given = resolved.given
        values = {field: getattr(given, field) for field in given.model_fields_set}
        values |= {f"model_overrides.{key}": value for key, value in given.model_overrides.items()}
        for field in sorted(values):
            if all(field in other.unused for other in study):
                raise refuse(field, values[field], f"would be ignored, because {resolved.unused[field]}. Leave it out")
