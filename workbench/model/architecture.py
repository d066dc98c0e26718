"""The shape of a decoder, read from a config.json. What the decoder cannot do is refused here."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from workbench.errors import ConfigError, ImpossibleError, suggest

FAMILIES = ("llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "mixtral", "granitemoe")
_DENSE = ("llama", "qwen2", "qwen3")
_OF_EXPERTS = (
    "num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob",
    "shared_expert_intermediate_size", "decoder_sparse_step", "mlp_only_layers",
)  # fmt: skip

# Options that exist in some config.json, with the only values that the decoder implements.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "router_jitter_noise": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "alibi": (False,),
    "mlp_bias": (False,),
    "rope_scaling_factor": (1,),
    "rope_scaling_type": (),
    "use_long_sequence_strategies": (False,),
    "quantization_config": (),
    "auto_map": (),
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    family: str
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    tied: bool = False
    eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    sliding_window: int | None = None  # sequences must stay within it
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    init_scale: float = 0.02
    # Mixture of experts
    experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    shared_width: int = 0
    normalise_top_k: bool = False
    moe_layers: tuple[int, ...] = ()
    # Granite's constants
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def expert_parameters(self) -> int:
        """Of the routed experts, over all layers."""
        return len(self.moe_layers) * self.experts * 3 * self.hidden * self.expert_width

    @property
    def parameters(self) -> int:
        q, kv = self.heads * self.head_width, self.kv_heads * self.head_width
        attention = 2 * self.hidden * (q + kv) + self.qkv_bias * (q + 2 * kv) + self.output_bias * self.hidden
        norms = 2 * self.hidden + self.qk_norm * 2 * self.head_width
        moe = self.hidden * (self.experts + 3 * self.shared_width + bool(self.shared_width))
        dense_layers = self.layers - len(self.moe_layers)
        return (
            self.hidden * (self.vocab * (2 - self.tied) + 1)
            + self.layers * (attention + norms)
            + dense_layers * 3 * self.hidden * self.mlp_width
            + len(self.moe_layers) * moe
            + self.expert_parameters
        )


class _Reader:
    """Typed access to a config.json, which remembers the keys that were asked for."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values, self.origin, self.asked = values, origin, set[str]()

    def error(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {key}={self.values.get(key)!r} {problem}")

    def conflict(self, key: str, problem: str) -> ImpossibleError:
        """The value might do beside others."""
        return ImpossibleError(*self.error(key, problem).args)

    def get(self, key: str, kind: type, default: Any = ...) -> Any:
        self.asked.add(key)
        value: Any = self.values.get(key)
        if value is None:
            if default is ...:
                raise self.error(key, "is missing; give it in config.json or model_overrides")
            return default
        if (kind is float and type(value) is int) or (kind is int and type(value) is float and value.is_integer()):
            value = kind(value)
        if type(value) is not kind:
            raise self.error(key, f"should be of type {kind.__name__}")
        if isinstance(value, int | float) and kind is not bool and not (value > 0 or value == default):
            raise self.error(key, "must be positive")
        return value


def _rope(read: _Reader, default_theta: float) -> dict[str, Any]:
    key = "rope_scaling" if read.get("rope_scaling", dict, None) else "rope_parameters"
    options = read.get(key, dict, {})
    kind = options.get("rope_type", options.get("type", "default"))
    if kind not in tuple(_ROPE_KEYS) or options.get("partial_rotary_factor", 1) != 1:
        raise read.error(key, f"is not implemented; the rotary types are {', '.join(_ROPE_KEYS)}")
    inner = _Reader(options, f"{read.origin}, {key}")
    return {
        "rope_theta": read.get("rope_theta", float, None) or inner.get("rope_theta", float, default_theta),
        "rope_scaling": {name: inner.get(name, float) for name in _ROPE_KEYS[kind]} or None,
    }


def _experts(read: _Reader, family: str, layers: int) -> dict[str, Any]:
    if family in ("mixtral", "granitemoe"):
        count, width = read.get("num_local_experts", int), read.get("intermediate_size", int)
        found = {"normalise_top_k": True, "moe_layers": tuple(range(layers))}
    elif family.endswith("_moe"):
        count = read.get("num_experts", int, None) or read.get("num_local_experts", int)
        width = read.get("moe_intermediate_size", int)
        every, dense = read.get("decoder_sparse_step", int, 1), read.get("mlp_only_layers", list, [])
        found = {
            "normalise_top_k": read.get("norm_topk_prob", bool, False),
            "moe_layers": tuple(i for i in range(layers) if (i + 1) % every == 0 and i not in dense),
        }
        if family == "qwen2_moe":
            found["shared_width"] = read.get("shared_expert_intermediate_size", int)
    else:
        return {}
    if (top_k := read.get("num_experts_per_tok", int)) > count:
        raise read.conflict("num_experts_per_tok", f"is more than the {count} experts")
    return {"experts": count, "top_k": top_k, "expert_width": width, **found} if found["moe_layers"] else {}


def idle_overrides(family: str, overrides: Mapping[str, Any]) -> list[str]:
    """Those about experts, in a dense model. Another model of the same study may read them."""
    return [key for key in overrides if key in _OF_EXPERTS and family in _DENSE]


def read_architecture(config: Mapping[str, Any], overrides: Mapping[str, Any], origin: str) -> Architecture:
    read = _Reader({**config, **overrides}, f"model {origin}")
    if (family := read.get("model_type", str)) not in FAMILIES:
        raise read.error("model_type", f"is not implemented; the families are {', '.join(FAMILIES)}")
    if not all(str(name).endswith("ForCausalLM") for name in read.get("architectures", list, [])):
        raise read.error("architectures", "is not a causal language model")
    for key, allowed in _FIXED.items():
        value = read.values.get(key)
        # PaddleNLP saves a quantization_config of empty options with every model.
        inert = isinstance(value, dict) and "quant_type" in value and not value.get("weight_quantize_algo")
        if value is not None and value not in allowed and not inert:
            fix = f"; the decoder implements only {allowed[0]!r}" if allowed else ""
            raise read.error(key, f"is not implemented{fix}")

    hidden, layers = read.get("hidden_size", int), read.get("num_hidden_layers", int)
    heads = read.get("num_attention_heads", int)
    kv_heads = read.get("num_key_value_heads", int, heads)
    head_width = read.get("head_dim", int, 128 if family == "qwen3" else hidden // heads)
    if heads % kv_heads:
        raise read.conflict("num_key_value_heads", f"must divide the {heads} attention heads")
    if head_width % 2 or not head_width:
        raise read.conflict("num_attention_heads", f"leaves heads {head_width} wide; rotary needs an even width")
    qwen2, granite = family.startswith("qwen2"), family == "granitemoe"
    windowed = family == "mixtral" or ("qwen" in family and read.get("use_sliding_window", bool, False))
    bias = not qwen2 and family != "mixtral" and read.get("attention_bias", bool, False)
    architecture = Architecture(
        family=family,
        vocab=read.get("vocab_size", int),
        hidden=hidden,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        mlp_width=read.get("intermediate_size", int),
        tied=read.get("tie_word_embeddings", bool, False),
        eps=read.get("rms_norm_eps", float, 1e-5 if family == "mixtral" else 1e-6),
        sliding_window=read.get("sliding_window", int, None) if windowed else None,
        qkv_bias=read.get("qkv_bias", bool, True) if qwen2 else bias,
        output_bias=bias,
        qk_norm=family.startswith("qwen3"),
        init_scale=read.get("initializer_range", float, 0.02),
        embedding_scale=read.get("embedding_multiplier", float, 1.0) if granite else 1.0,
        attention_scale=read.get("attention_multiplier", float, 1.0) if granite else None,
        residual_scale=read.get("residual_multiplier", float, 1.0) if granite else 1.0,
        logit_scale=1 / read.get("logits_scaling", float, 1.0) if granite else 1.0,
        **_rope(read, 1e6 if family == "mixtral" else 1e4),
        **_experts(read, family, layers),
    )
    for key in overrides.keys() - read.asked - _FIXED.keys() - {*idle_overrides(family, overrides)}:
        problem = f"a {family} model does not read this key. {suggest(key, read.asked)}"
        raise ConfigError(f"model_overrides.{key}={overrides[key]!r}: {problem}")
    return architecture
