"""Small models and pairs that any library can rebuild from names alone. Needs only NumPy."""

import zlib

import numpy as np

_SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_SHARED = {**_MOE, "shared_expert_intermediate_size": 20}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Of the four wavelengths, one is kept, one is blended and two are stretched.
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 2.0}
CASES = {
    name: {"model_type": name.partition("-")[0], **_SIZES, **options}
    for name, options in {
        "llama": {},
        "llama-tied": {"tie_word_embeddings": True},
        "llama-rope3": {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}},
        "llama-linear-bias": {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "attention_bias": True},
        "qwen2": {"tie_word_embeddings": True},
        "qwen2_moe": _SHARED,
        "qwen2_moe-normalised": {**_SHARED, "norm_topk_prob": True},
        "qwen3": {"head_dim": 16},
        "qwen3_moe": {**_MOE, "head_dim": 16, "norm_topk_prob": True, "mlp_only_layers": [0]},
        "mixtral": _LOCAL,
        "granitemoe": {**_LOCAL, **_GRANITE, "tie_word_embeddings": True},
    }.items()
}


def noise(name, shape):
    """RandomState, because its stream is the same in every version of NumPy."""
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)


def weight(key, shape):
    """Large enough that attention and routing are far from uniform, with no norm at 1 or bias at 0."""
    return noise(key, shape) * np.float32(0.2) + np.float32("norm" in key)


def summary(key, gradient):
    """A gradient's length, and its length along a seeded direction."""
    return [float(np.linalg.norm(gradient)), float((gradient * noise(f"d {key}", gradient.shape)).sum())]


# Prompt, chosen, rejected. Token 0 is in each.
PAIRS = [
    ([1, 0, 17, 42, 8, 8, 23, 31, 5], [12, 0, 44, 3, 29, 2], [0, 37, 2]),
    ([1, 49], [7, 2], [21, 14, 0, 33, 46, 9, 18, 2]),
]
SEQUENCES = [(prompt, reply, sign) for prompt, *two in PAIRS for reply, sign in zip(two, (1, -1), strict=True)]
"""The objective whose gradient is compared is the sum of sign × log-probability."""
