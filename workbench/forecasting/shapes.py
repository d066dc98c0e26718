"""Large models by name, as the numbers of their config.json. There are no weights behind them."""

import json
from pathlib import Path
from typing import Any

from workbench.config import Config
from workbench.errors import refuse, suggest
from workbench.files import user_path
from workbench.model.architecture import Architecture, read_architecture
from workbench.model.source import PRESETS, find_model

_KEYS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size",
    "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
)  # fmt: skip


def _shape(*values: Any, **more: Any) -> dict[str, Any]:
    return dict(zip(_KEYS, values, strict=True)) | more


_QWEN3 = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
SHAPES = {
    "Llama-3-8B": _shape("llama", 128256, 4096, 14336, 32, 32, 8),
    "Qwen2-7B": _shape("qwen2", 152064, 3584, 18944, 28, 28, 4),
    "Mixtral-8x7B": _shape(
        "mixtral", 32000, 4096, 14336, 32, 32, 8, num_local_experts=8, num_experts_per_tok=2
    ),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, moe_intermediate_size=768, **_QWEN3),
    "Qwen3-235B-A22B": _shape(
        "qwen3_moe", 151936, 4096, 12288, 94, 64, 4, moe_intermediate_size=1536, **_QWEN3
    ),
    # In the keys of qwen2_moe, which costs the same: its two shared experts are one of twice the width.
    "ERNIE-4.5-21B-A3B": _shape(
        "qwen2_moe", 103424, 2560, 12288, 28, 20, 4,
        num_experts=64, num_experts_per_tok=6, moe_intermediate_size=1536, mlp_only_layers=[0],
        shared_expert_intermediate_size=3072, qkv_bias=False, tie_word_embeddings=True,
    ),
}  # fmt: skip


def describe(model: str) -> tuple[dict[str, Any], Path | None]:
    """The config.json of a shape, a file or any model that can be run; and its folder, if it has one."""
    if shape := {name.lower(): shape for name, shape in SHAPES.items()}.get(model.lower()):
        return shape, None
    path = user_path(model)
    if path.is_file():
        try:
            return dict(json.loads(path.read_bytes())), path.parent if path.name == "config.json" else None
        except (OSError, TypeError, ValueError) as error:
            raise refuse("model", model, f"is not a readable config.json ({error})") from error
    if model not in PRESETS and "/" not in model and not path.is_dir():
        hint = suggest(model, [*SHAPES, *PRESETS])
        raise refuse("model", model, f"is not a built-in shape, a config.json, a folder or a hub name. {hint}")
    source = find_model(model)
    return source.config, source.folder


def architecture_of(c: Config) -> Architecture:
    return read_architecture(describe(c.model)[0], c.model_overrides, c.model)
