"""An Architecture as other libraries need to be told it, and what PaddleNLP would get wrong about it."""

from typing import Any

from workbench.model.architecture import Architecture

CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
}
PADDLENLP_FAMILIES = ("llama", "qwen2", "qwen2_moe", "mixtral")


def _rope_type(model: Architecture) -> str | None:
    if not model.rope_scaling:
        return None
    return "llama3" if "low_freq_factor" in model.rope_scaling else "linear"


def config_json(model: Architecture) -> dict[str, Any]:
    """The inverse of `read_architecture`. It leaves nothing to a default, since libraries differ on those."""
    family, scaling = model.family, None
    if model.rope_scaling:
        scaling = {"rope_type": _rope_type(model), **model.rope_scaling}
        if length := scaling.get("original_max_position_embeddings"):
            scaling["original_max_position_embeddings"] = int(length)
    values: dict[str, Any] = {
        "model_type": family,
        "architectures": [CLASSES[family]],
        "vocab_size": model.vocab,
        "hidden_size": model.hidden,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_width,
        "intermediate_size": model.mlp_width,
        "tie_word_embeddings": model.tied,
        "rms_norm_eps": model.eps,
        "rope_theta": model.rope_theta,
        "rope_scaling": scaling,
        "initializer_range": model.init_scale,
        "qkv_bias" if family.startswith("qwen2") else "attention_bias": model.qkv_bias,
    }
    if family in ("mixtral", "granitemoe"):
        values |= {"num_local_experts": model.experts, "num_experts_per_tok": model.top_k}
    elif family.endswith("_moe"):
        values["mlp_only_layers"] = [layer for layer in range(model.layers) if layer not in model.moe_layers]
        values |= {  # a model with no expert layer still needs valid sizes
            "decoder_sparse_step": 1,
            "num_experts": model.experts or 1,
            "num_experts_per_tok": model.top_k or 1,
            "moe_intermediate_size": model.expert_width or 1,
            "norm_topk_prob": model.normalise_top_k,
        }
    if family == "qwen2_moe":
        values["shared_expert_intermediate_size"] = model.shared_width or 1
    if family == "granitemoe":
        values |= {
            "embedding_multiplier": model.embedding_scale,
            "attention_multiplier": model.attention_scale,
            "residual_multiplier": model.residual_scale,
            "logits_scaling": 1 / model.logit_scale,
        }
    if model.sliding_window:
        values |= {"sliding_window": model.sliding_window, "use_sliding_window": True}
    return values


def paddlenlp_gap(model: Architecture) -> str | None:
    """Why PaddleNLP 3.0.0b4 cannot build this model, or would silently build another."""
    family, rope = model.family, _rope_type(model)
    gaps = {
        f"has no {family} model": family not in PADDLENLP_FAMILIES,
        f"ignores {rope} rope_scaling in {family}": rope and (family, rope) != ("llama", "llama3"),
        "ignores head_dim": model.head_width * model.heads != model.hidden,
        f"fixes the attention biases of {family}": model.qkv_bias != family.startswith("qwen2"),
        f"ignores tie_word_embeddings in {family}": model.tied and family in ("qwen2_moe", "mixtral"),
        "ignores norm_topk_prob in qwen2_moe": family == "qwen2_moe" and model.normalise_top_k,
        "gives every layer experts": family == "qwen2_moe" and len(model.moe_layers) != model.layers,
    }
    return next((f"PaddleNLP {gap}" for gap, present in gaps.items() if present), None)
