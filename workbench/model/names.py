"""The weights' global names, and where each lies in the files of transformers and of PaddleNLP.

Global names are those of a Hugging Face checkpoint of Llama or Qwen, with matrices as [outputs, inputs].
"""

import dataclasses
import re
from collections.abc import Iterator

import numpy as np

from workbench.data.batches import Array
from workbench.model.architecture import Architecture

Shape = tuple[int, ...]

_MIXTRAL = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def _layer_shapes(model: Architecture, layer: int) -> Iterator[tuple[str, Shape]]:
    hidden, q, kv = model.hidden, model.heads * model.head_width, model.kv_heads * model.head_width
    yield "input_layernorm.weight", (hidden,)
    yield "post_attention_layernorm.weight", (hidden,)
    for kind, shape in {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}.items():
        yield f"self_attn.{kind}_proj.weight", shape
        if model.output_bias if kind == "o" else model.qkv_bias:
            yield f"self_attn.{kind}_proj.bias", shape[:1]
        if model.qk_norm and kind in "qk":
            yield f"self_attn.{kind}_norm.weight", (model.head_width,)
    mlps = {"mlp": model.mlp_width}
    if layer in model.moe_layers:
        yield "mlp.gate.weight", (model.experts, hidden)
        mlps = {f"mlp.experts.{expert}": model.expert_width for expert in range(model.experts)}
        if model.shared_width:
            yield "mlp.shared_expert_gate.weight", (1, hidden)
            mlps["mlp.shared_expert"] = model.shared_width
    for mlp, width in mlps.items():
        yield f"{mlp}.gate_proj.weight", (width, hidden)
        yield f"{mlp}.up_proj.weight", (width, hidden)
        yield f"{mlp}.down_proj.weight", (hidden, width)


def named_shapes(model: Architecture) -> Iterator[tuple[str, Shape]]:
    """Every weight of the model, under its global name."""
    yield "model.embed_tokens.weight", (model.vocab, model.hidden)
    for layer in range(model.layers):
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in _layer_shapes(model, layer))
    yield "model.norm.weight", (model.hidden,)
    if not model.tied:
        yield "lm_head.weight", (model.vocab, model.hidden)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a named weight lies in a stored tensor."""

    key: str
    shape: Shape  # of the stored tensor
    rows: Array  # the outputs of the stored tensor that are this weight's
    expert: int | None = None  # index into a stack
    transposed: bool = False

    def _oriented(self, stored: Array) -> Array:
        matrix = stored if self.expert is None else stored[self.expert]
        return matrix.T if self.transposed else matrix

    def take(self, stored: Array) -> Array:
        return self._oriented(stored)[self.rows]

    def put(self, stored: Array, values: Array) -> None:
        self._oriented(stored)[self.rows] = values


@dataclasses.dataclass(frozen=True)
class Layout:
    """A way to store a model. Only PaddleNLP joins projections."""

    model: Architecture
    paddlenlp: bool = False
    joined_qkv: bool = False
    joined_ffn: bool = False

    def place(self, name: str, shape: Shape) -> Place:
        model, key, rows, outputs = self.model, name, np.arange(shape[0]), shape[0]
        if model.family == "granitemoe":
            if found := re.fullmatch(r"(.*)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight", name):
                side, parts = ("output", 1) if found[3] == "down" else ("input", 2)
                return Place(
                    f"{found[1]}.block_sparse_moe.{side}_linear.weight",
                    (model.experts, parts * outputs, shape[1]),
                    rows + outputs * (found[3] == "up"),
                    int(found[2]),
                )
            key = key.replace(".mlp.gate.", ".block_sparse_moe.router.layer.")
        if model.family == "mixtral":
            for old, new in _MIXTRAL.items():
                key = key.replace(old, new)
        if not self.paddlenlp:
            return Place(key, shape, rows)

        if self.joined_qkv and (found := re.search(r"\b([qkv])_proj", key)):
            # Each key-value head's queries, then its key, then its value.
            group, outputs = (model.heads // model.kv_heads, (model.heads + 2 * model.kv_heads) * model.head_width)
            heads = np.split(np.arange(outputs).reshape(model.kv_heads, group + 2, -1), [group, group + 1], 1)
            key, rows = key.replace(found[0], "qkv_proj"), heads["qkv".index(found[1])].ravel()
        if self.joined_ffn and (found := re.search(r"\b(gate|up)_proj", key)):
            key = key.replace(found[0], "gate_up_fused_proj")
            rows, outputs = rows + outputs * (found[1] == "up"), 2 * outputs
        # Its names begin with the family, and its matrices are [inputs, outputs].
        transposed = len(shape) == 2 and "embed_tokens" not in key
        stored = (shape[1], outputs) if transposed else (outputs, *shape[1:])
        return Place(re.sub(r"^model\.", f"{model.family}.", key), stored, rows, transposed=transposed)

    def places(self) -> Iterator[tuple[str, Shape, Place]]:
        return ((name, shape, self.place(name, shape)) for name, shape in named_shapes(self.model))
