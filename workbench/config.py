"""One frozen, validated Config. Keys are flat, and take PaddleNLP's name where it has one.

A Config checks each value, and the rank arithmetic. The rules that need the model are in `rules`.
None always means "not given", so the effective values of a run are themselves a valid Config.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, get_args

import pydantic

from workbench import registry
from workbench.errors import ConfigError, impossible, refuse, suggest
from workbench.model.source import PRESETS
from workbench.parallel import link as links
from workbench.settings import Setting, group

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

_model = group("model", mathematics=True)
_objective = group("objective", mathematics=True)
_trainer = group("trainer", mathematics=True)
_execution = group("trainer")
_dispatch = group("dispatch")
_kernels = group("kernels")
_parallel = group("parallel")
_output = group("output")


def _kernel(module: str, label: str, help: str, common: bool = False) -> Any:
    def choices() -> list[Any]:
        own = [name for name, entry in registry.USER_KERNELS.items() if entry.replaces == module]
        return [False, True, *own]

    return _kernels(None, label, help, kernel=module, choices=choices, common=common)


def _among(values: Any) -> Callable[[], list[Any]]:
    return lambda: list(values)


class Config(pydantic.BaseModel):
    """The settings of one run. See docs/config.md, or `Config.settings()`."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    # fmt: off
    model: str = _model("tiny-moe", "Model", "A preset, a folder, or a name on the Hugging Face hub.",
        common=True, choices=_among(PRESETS), open=True)
    model_overrides: dict[str, pydantic.JsonValue] = _model({}, "Model overrides",
        "Values that replace those of the model's config.json, such as num_experts_per_tok.", common=True)
    dtype: Literal["float32", "bfloat16", "float16"] = _model("float32", "Number type",
        "bfloat16 keeps float32 master weights and needs a GPU.", choices=_among(["float32", "bfloat16"]))
    data: str = _model("builtin", "Data",
        "Preference pairs: a file, a folder, a hub name, a list of dicts, a DataFrame or a datasets object.",
        common=True, choices=_among(["builtin"]), open=True)
    eval_data: float | str | None = _model(None, "Held-out data",
        "Pairs to evaluate on, given like data; or the share of data to hold out, such as 0.1.")
    columns: dict[str, str] | None = _model(None, "Columns",
        "Which columns hold prompt, chosen and rejected, where the layout is not recognised.")
    chat_template: str = _model("auto", "Chat template",
        "auto takes the model's own; none joins the texts; otherwise a Jinja file or text.",
        choices=_among(["auto", "none"]), open=True)
    max_seq_len: int = _model(1024, "Longest pair", "Most tokens in a prompt and both responses together.", ge=4)
    max_prompt_len: int | None = _model(None, "Longest prompt",
        "Tokens of the prompt that are kept when a pair is too long. Default: half of max_seq_len.", ge=1)
    shuffle: bool = _model(True, "Shuffle", "Take the pairs in a new seeded order in each epoch.")
    seed: int = _model(0, "Seed", "Decides the order of pairs, random weights, adapters and dropout.", ge=0, lt=2**32)

    loss_type: str | tuple[str, ...] = _objective("sigmoid", "Loss", "A preference loss, or a list to be summed.",
        common=True, choices=_among(registry.LOSSES))
    loss_weights: tuple[float, ...] | None = _objective(None, "Loss weights",
        "One weight for each loss in the list, not normalised. Default: 1 each.")
    beta: float = _objective(0.1, "β", "How strongly the policy is held to the reference.", gt=0, common=True)
    label_smoothing: float = _objective(0.0, "Label smoothing", "The chance that a label is wrong.", ge=0, lt=1)
    sft_loss_ratio: float | None = _objective(None, "SFT weight",
        "Weight of the chosen responses' cross-entropy. Default: 0, or 1 for orpo.", ge=0)
    pref_loss_ratio: float = _objective(1.0, "Preference weight", "Weight of the preference loss.", ge=0)
    simpo_gamma: float = _objective(0.5, "SimPO γ", "The margin that simpo aims for.")
    dpop_lambda: float = _objective(50.0, "DPOP λ", "Penalty on a chosen response that becomes less likely.", ge=0)
    ld_alpha: float | None = _objective(None, "Length damping α",
        "Weight of the tokens past the shorter response's length.", ge=0, le=1)
    discopop_tau: float = _objective(0.05, "DiscoPOP τ", "Temperature of discopop's blend.", gt=0)
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = _objective(
        "reverse_kl", "f-divergence", "The divergence from the reference that the loss implies.")
    f_alpha_divergence_coef: float = _objective(0.5, "α of the divergence", "The α of alpha_divergence.")
    reference_free: bool = _objective(False, "Reference-free", "Take the reference's log-probabilities as 0.")
    ref_model_update_steps: int = _objective(0, "Reference update",
        "Copy the policy to the reference after every this many optimizer steps; 0 never does.", ge=0)
    router_aux_loss_coef: float = _objective(0.0, "Balance loss", "Weight of the router's balance loss.", ge=0)

    trainer: Literal["native", "paddlenlp"] = _execution("native", "Trainer",
        "paddlenlp runs PaddleNLP's own DPOTrainer and model classes on the same batches.", common=True)
    pairs_per_step: int = _trainer(8, "Pairs a step", "Pairs in one optimizer step, over all ranks.", ge=1, common=True)
    micro_batches: int = _execution(1, "Micro-batches", "Parts in which a rank takes its share of a step.", ge=1, le=4096)
    max_steps: int | None = _trainer(None, "Steps", "Optimizer steps. Default: 10, unless epochs are given.",
        ge=1, le=10**7, common=True)
    num_train_epochs: float | None = _trainer(None, "Epochs", "Passes over the data, in place of max_steps.", gt=0, le=1e4)
    learning_rate: float | None = _trainer(None, "Learning rate",
        "AdamW's peak rate. Default: 1e-3 for presets, else 1e-4 with LoRA and 1e-5 without.", gt=0, common=True)
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = _trainer("constant", "Schedule",
        "How the rate falls after warm-up.")
    warmup_steps: int = _trainer(0, "Warm-up steps", "Steps over which the rate rises from 0.", ge=0)
    weight_decay: float = _trainer(0.0, "Weight decay", "Decoupled decay of matrices; norms and biases are spared.", ge=0)
    max_grad_norm: float = _trainer(1.0, "Clip norm", "Gradients are scaled down to this norm; 0 never clips.", ge=0)
    lora: bool = _trainer(False, "LoRA", "Train adapters only. The reference is the model with adapters off.", common=True)
    lora_rank: int = _trainer(8, "LoRA rank", "Inner width of each adapter.", ge=1, le=4096)
    lora_alpha: float | None = _trainer(None, "LoRA α", "Adapters are scaled by α / rank. Default: twice the rank.", gt=0)
    lora_target_modules: tuple[str, ...] = _trainer(PROJECTIONS, "LoRA targets",
        "Projections that get adapters, in attention, dense MLPs and shared experts. Routed experts get none.")
    precompute_reference: bool = _execution(False, "Precompute reference",
        "Score the reference once before training, and keep the values on disk for other runs.")
    share_prompt: bool = _execution(True, "Share the prompt", "Compute a pair's prompt once for both responses.")
    packing: bool = _execution(True, "Packing", "Join a micro-batch into one row, in place of padded rows.")
    recompute: bool = _execution(False, "Recompute", "Keep only each layer's input, and run it again in backward.")
    hidden_dropout: float = _trainer(0.0, "Dropout", "On the policy's attention and MLP outputs.", ge=0, lt=1)

    dispatch: str = _dispatch("alltoallv", "Dispatcher", "How tokens reach their experts.",
        common=True, choices=_among(registry.DISPATCHERS))
    capacity_factor: float | None = _dispatch(None, "Capacity factor",
        "Slots for each expert over the even share; overflow is dropped. Default: room for all.",
        gt=0, le=1024, mathematics=True)
    dual_batch_overlap: bool = _dispatch(False, "Dual-batch overlap",
        "Split each batch in two, so that one half's exchange runs behind the other's compute.", common=True)
    record_routing: bool = _dispatch(False, "Record routing", "Keep every token's experts, for panels and replay.")

    fused: bool = _kernels(True, "Fused", "The value of every toggle that is not given, where it applies.", common=True)
    use_fused_rms_norm: bool | str | None = _kernel("rms_norm", "RMSNorm", "Normalise and scale in one pass.", True)
    use_fused_rope: bool | str | None = _kernel("rope", "Rotary embedding", "Turn queries and keys in one pass.", True)
    use_fused_linear: bool | str | None = _kernel("linear", "Linear",
        "Bias in the product, all experts in one call, weight gradients added in place.")
    use_fused_dropout_add: bool | str | None = _kernel("dropout_add", "Dropout and add",
        "Dropout, scale and residual in one pass. Without dropout it is a threaded scale-and-add.")
    use_fused_swiglu: bool | str | None = _kernel("swiglu", "SwiGLU", "Gate and multiply in one pass.", True)
    use_flash_attention: bool | str | None = _kernel("attention", "Flash attention",
        "Tiled attention that skips masked blocks and never builds the score matrix.", True)
    use_fused_head_and_loss_fn: bool | str | None = _kernel("head", "Head and loss",
        "Log-probabilities in tiles, and the last dense MLP, for response tokens only.")
    use_fused_moe_permute: bool | str | None = _kernel("moe_permute", "MoE permute",
        "Sort, gather and weighted un-permute of the tokens' copies.")
    use_fused_adamw: bool | str | None = _kernel("adamw", "AdamW", "Clip, update and clear gradients in one pass.")
    fuse_attention_qkv: bool | None = _kernels(None, "Joined QKV", "One product for queries, keys and values.")
    fuse_attention_ffn: bool | None = _kernels(None, "Joined gate and up", "One product for an MLP's gate and up.")
    profile_operators: bool = _kernels(False, "Time by operator", "After training, time each operator in one more step.")

    ranks: int = _parallel(1, "Ranks", "Worker processes.", ge=1, le=2**20, common=True)
    expert_parallel_degree: int | None = _parallel(None, "Expert degree",
        "Ranks that share one set of experts. Default: all ranks of a stage.", ge=1)
    tensor_parallel_degree: int = _parallel(1, "Tensor degree", "Ranks that share each matrix.", ge=1, common=True)
    pipeline_parallel_degree: int = _parallel(1, "Pipeline degree", "Stages that share the layers.", ge=1, common=True)
    sequence_parallel: bool = _parallel(False, "Sequence parallel", "Split the tokens between tensor-parallel blocks.")
    partial_send_recv: bool = _parallel(True, "Partial send",
        "Each tensor rank sends one slice to the next stage. Off under sequence parallelism.")
    tensor_parallel_output: bool = _parallel(True, "Split logits", "Leave logits split by vocabulary, not gathered.")
    sharding: Literal["none", "stage1"] = _parallel("none", "Sharding",
        "stage1 splits optimizer state over the ranks that hold the same weights.")
    backend: Literal["mpi", "paddle"] | None = _parallel(None, "Backend",
        "MPI, or paddle.distributed (Gloo or NCCL). Default: mpi on CPU, paddle on GPU.")
    device: Literal["cpu", "gpu"] = _parallel("cpu", "Device", "The gpu path has not been run on a GPU.")
    threads: int | None = _parallel(None, "Threads", "For each rank. Default: its share of the cores.", ge=1, le=1024)
    hosts: tuple[str, ...] | None = _parallel(None, "Hosts", "Hosts for mpiexec; each takes an equal run of ranks.")
    link: str | None = _parallel(None, "Link",
        "A network to emulate between nodes: a name, or bandwidth+latency such as 2.5Gbit/s+40us.",
        common=True, choices=_among(links.NAMED), open=True)
    ranks_per_node: int | None = _parallel(None, "Ranks a node",
        "Consecutive ranks that stand for one node. Default: 1, or those of one host.", ge=1)
    intra_node_link: str | None = _parallel(None, "Link inside a node", "Like link, between the ranks of one node.",
        choices=_among(links.NAMED), open=True)
    stall_seconds: float = _parallel(600.0, "Stall limit", "A run fails after this long without progress.", gt=0)

    output_dir: str | None = _output(None, "Folder",
        "Where runs and checkpoints are saved. Default: a folder under runs/, named after the settings.", common=True)
    rounds: int | None = _output(None, "Timing rounds",
        "Shuffled replays that give the interval: 0, or at least 5. Default: 12 in an ablation, else 0.", ge=0, le=1000)
    save_steps: int = _output(0, "Save every",
        "Write a checkpoint after every this many steps, at the end and on Stop; 0 never does.", ge=0)
    eval_steps: int = _output(0, "Evaluate every", "Steps between evaluations; there is always one at the end.", ge=0)
    resume_from_checkpoint: str | None = _output(None, "Resume from",
        "A checkpoint, or a folder whose newest one is taken.", mathematics=True)
    # fmt: on

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**_nest(values))
        except pydantic.ValidationError as error:
            raise _explain(error, values) from None

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        return _SETTINGS

    @classmethod
    def choices(cls, name: str) -> list[Any] | None:
        """The values to offer for a field, or None if it takes free text or numbers."""
        if offered := _SETTINGS[name].choices:
            return list(offered())
        annotation = cls.model_fields[name].annotation
        if annotation in (bool, bool | None):
            return [False, True]
        options = [value for part in (annotation, *get_args(annotation)) for value in get_args(part)]
        return [value for value in options if isinstance(value, str)] or None

    def given(self) -> dict[str, Any]:
        """The values that were set explicitly, as JSON."""
        return self.model_dump(mode="json", exclude_unset=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with changes. `model_overrides.key` reaches into the model; None takes a value back."""
        return type(self)(**{**self.given(), **changes})

    @property
    def losses(self) -> tuple[str, ...]:
        return (self.loss_type,) if isinstance(self.loss_type, str) else self.loss_type

    @property
    def ranks_per_host(self) -> int:
        return max(1, self.ranks // len(self.hosts)) if self.hosts else self.ranks

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{key}={value!r}' for key, value in self.given().items())})"

    __str__ = __repr__

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _plain(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        """Takes values as people write them: paths, NumPy scalars, any case, one item for a list."""
        name = info.field_name or ""
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if getattr(value, "shape", None) == ():
            value = value.item()
        if isinstance(value, bool) and not cls.choices(name):
            raise ValueError("takes no true or false")
        if isinstance(value, str):
            if name in ("lora_target_modules", "hosts", "loss_weights"):
                return value.replace(",", " ").split()
            if name == "loss_type" and len(several := re.findall(r"[^,+\s]+", value.lower())) > 1:
                return several
            known = {str(choice).lower(): choice for choice in cls.choices(name) or ()}
            return known.get(value.strip().lower(), value)
        return value

    @pydantic.field_validator("data", "eval_data", mode="before")
    @classmethod
    def _records(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, str | int | float | os.PathLike):
            return value
        from workbench.data.read import store_records

        return store_records(value)

    @pydantic.field_validator("eval_data")
    @classmethod
    def _share(cls, value: float | str) -> float | str:
        if isinstance(value, str) and value.replace(".", "", 1).isdecimal():
            value = float(value)
        if isinstance(value, float) and not 0 < value < 1:
            raise ValueError("a share to hold out lies between 0 and 1")
        return value

    @pydantic.field_validator("link", "intra_node_link", mode="before")
    @classmethod
    def _link(cls, value: Any) -> str:
        return links.link_name(value)

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        named: list[tuple[str, Any, Any]] = [("loss_type", name, registry.LOSSES) for name in self.losses]
        named += [("lora_target_modules", name, PROJECTIONS) for name in self.lora_target_modules]
        named += [("dispatch", self.dispatch, registry.DISPATCHERS)]
        named += [(name, getattr(self, name) or False, self.choices(name)) for name in KERNELS]
        for field, value, known in named:
            if value not in known:
                raise refuse(field, value, f"is unknown. {suggest(value, map(str, known))}")
        for field in ("loss_type", "lora_target_modules", "hosts", "output_dir"):
            if getattr(self, field) in ((), ""):
                raise refuse(field, getattr(self, field), "is empty; name one, or leave the setting out")
        if self.loss_weights is not None and len(self.loss_weights) != len(self.losses):
            raise impossible("loss_weights", self.loss_weights, f"needs one weight for each of {self.losses}")
        tensor, pipeline = self.tensor_parallel_degree, self.pipeline_parallel_degree
        if self.ranks % (tensor * pipeline):
            problem = f"is not a multiple of tensor_parallel_degree {tensor} × pipeline_parallel_degree {pipeline}"
            raise impossible("ranks", self.ranks, f"{problem}; use {tensor * pipeline} or a multiple")
        for field, whole, what in (
            ("expert_parallel_degree", self.ranks // pipeline, "ranks of a stage"),
            ("ranks_per_node", self.ranks, "ranks"),
        ):
            if whole % (getattr(self, field) or 1):
                raise impossible(field, getattr(self, field), f"must divide the {whole} {what}")
        return self


_SETTINGS = {
    name: next(item for item in field.metadata if isinstance(item, Setting))
    for name, field in Config.model_fields.items()
}
KERNELS = {name: setting.kernel for name, setting in _SETTINGS.items() if setting.kernel}
"""Toggle -> module of workbench_kernels."""
TOGGLES = (*KERNELS, "fuse_attention_qkv", "fuse_attention_ffn")
"""What `fused` sets."""


def _nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drops what is None, and moves `field.key` into the field's mapping."""
    nested = {key: value for key, value in values.items() if "." not in key and value is not None}
    for key, value in values.items():
        field, _, inner = key.partition(".")
        if field not in _SETTINGS or (inner and field not in ("model_overrides", "columns")):
            raise refuse(key, value, f"is not a setting. {suggest(key, _SETTINGS)}")
        if inner and isinstance(held := nested.get(field, {}), Mapping):
            nested[field] = {k: v for k, v in {**held, inner: value}.items() if k != inner or v is not None}
    return nested


def _explain(error: pydantic.ValidationError, values: Mapping[str, Any]) -> ConfigError:
    first = error.errors()[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        return cause
    field = str(first["loc"][0])
    problem = str(cause or first["msg"][0].lower() + first["msg"][1:])
    value = values.get(field, first["input"])
    return refuse(field, value if len(repr(value)) < 200 else "…", f"{problem}. ({_SETTINGS[field].help})")
