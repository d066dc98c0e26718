"""Reads pieces of weights from a model's files, or draws them from the seed. Needs no Paddle."""

import dataclasses
import hashlib
import math
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from workbench.data.batches import Array
from workbench.errors import InputError
from workbench.model.architecture import Architecture
from workbench.model.weights import Piece


def name_seed(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


def draw(piece: Piece, model: Architecture, seed: int) -> Array:
    """The whole tensor is drawn and then cut, so every layout starts from the same weights."""
    random = np.random.default_rng([seed, name_seed(piece.name)])
    if "lora_A" in piece.name:
        bound = piece.shape[1] ** -0.5
        return random.uniform(-bound, bound, piece.shape).astype(np.float32)[piece.region]
    if "lora_B" in piece.name or len(piece.shape) == 1:
        return np.full(piece.shape, "norm" in piece.name, np.float32)[piece.region]
    return random.standard_normal(piece.shape, np.float32)[piece.region] * np.float32(model.init_scale)


def named_shapes(model: Architecture) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Every weight of the model, under its global name."""
    hidden, q, kv = model.hidden, model.heads * model.head_width, model.kv_heads * model.head_width
    yield "model.embed_tokens.weight", (model.vocab, hidden)
    for layer in range(model.layers):
        shapes: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
        }
        shapes |= {
            f"self_attn.{kind}_proj": (size, hidden) for kind, size in (("q", q), ("k", kv), ("v", kv))
        }
        shapes["self_attn.o_proj"] = (hidden, q)
        if model.qk_norm:
            shapes |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (model.head_width,))
        mlps = {"mlp": model.mlp_width}
        if layer in model.moe_layers:
            shapes["mlp.gate"] = (model.experts, hidden)
            mlps = {f"mlp.experts.{expert}": model.expert_width for expert in range(model.experts)}
            if model.shared_width:
                shapes["mlp.shared_expert_gate"], mlps["mlp.shared_expert"] = (1, hidden), model.shared_width
        for mlp, width in mlps.items():
            shapes |= {f"{mlp}.gate_proj": (width, hidden), f"{mlp}.up_proj": (width, hidden)}
            shapes[f"{mlp}.down_proj"] = (hidden, width)
        for name, shape in shapes.items():
            yield f"model.layers.{layer}.{name}.weight", shape
            if re.fullmatch(r"self_attn\.._proj", name) and (
                model.output_bias if "o_" in name else model.qkv_bias
            ):
                yield f"model.layers.{layer}.{name}.bias", shape[:1]
    yield "model.norm.weight", (hidden,)
    if not model.tied:
        yield "lm_head.weight", (model.vocab, hidden)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a named weight lies in a family's own files."""

    key: str
    shape: tuple[int, ...]  # of the stored tensor, were it not transposed
    expert: int | None = None  # index into a stack
    first_row: int = 0
    transposed: bool = False


def place(name: str, shape: tuple[int, ...], model: Architecture, paddlenlp: bool = False) -> Place:
    key, expert = name, re.fullmatch(r"(.*)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight", name)
    if model.family == "granitemoe" and expert:
        layer, number, kind = expert[1], int(expert[2]), expert[3]
        if kind == "down":
            return Place(f"{layer}.block_sparse_moe.output_linear.weight", (model.experts, *shape), number)
        stack = (model.experts, 2 * shape[0], shape[1])
        return Place(
            f"{layer}.block_sparse_moe.input_linear.weight", stack, number, shape[0] * (kind == "up")
        )
    if model.family == "granitemoe":
        key = key.replace(".mlp.gate.", ".block_sparse_moe.router.layer.")
    if model.family == "mixtral":
        for old, new in {
            ".mlp.": ".block_sparse_moe.",
            "gate_proj": "w1",
            "down_proj": "w2",
            "up_proj": "w3",
        }.items():
            key = key.replace(old, new)
    if paddlenlp:  # names begin with the family, and matrices are [inputs, outputs]
        return Place(
            re.sub(r"^model\.", f"{model.family}.", key),
            shape,
            transposed=len(shape) == 2 and "embed" not in key,
        )
    return Place(key, shape)


class _ArraysOnly(pickle.Unpickler):
    """A .pdparams file is a pickle. This one can build NumPy arrays and call nothing else."""

    _ALLOWED = frozenset(
        [(f"numpy.{core}.multiarray", "_reconstruct") for core in ("core", "_core")]
        + [
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("collections", "OrderedDict"),
            ("_codecs", "encode"),
            ("builtins", "tuple"),
        ]
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only arrays are allowed")
        return super().find_class(module.replace("numpy._core", "numpy.core"), name)


def _read_pdparams(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            items = _ArraysOnly(file).load().items()
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is not a readable weights file: {error}") from error
    arrays = {key: value[1] if isinstance(value, tuple) else value for key, value in items}
    return {key: value for key, value in arrays.items() if isinstance(value, np.ndarray)}


class WeightFiles:
    """A model's weights, in Hugging Face's layout or PaddleNLP's. Safetensors are read slice by slice."""

    def __init__(self, paths: list[Path], model: Architecture) -> None:
        self.model, self.folder = model, paths[0].parent
        self.tensors: dict[str, Any] = {}
        for path in paths:
            if path.suffix == ".pdparams":
                self.tensors |= _read_pdparams(path)
                continue
            try:
                file = safe_open(path, "np")
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is not a readable safetensors file: {error}") from error
            self.tensors |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        self.paddlenlp = f"{model.family}.embed_tokens.weight" in self.tensors

    def check(self, overridden: bool) -> None:
        """Every weight is there in its shape, and none is left over that the decoder would ignore."""
        wanted = {}
        for name, shape in named_shapes(self.model):
            where = place(name, shape, self.model, self.paddlenlp)
            wanted[where.key] = where.shape[:: -1 if where.transposed else 1]
        for key, shape in wanted.items():
            if key not in self.tensors:
                raise InputError(
                    f"{self.folder} has no weight {key}; is a shard missing, or config.json wrong?"
                )
            tensor = self.tensors[key]
            held = isinstance(tensor, np.ndarray)
            found, kind = (
                (tensor.shape, tensor.dtype.name) if held else (tuple(tensor.get_shape()), tensor.get_dtype())
            )
            if found != shape:
                raise InputError(
                    f"{self.folder}: {key} is {list(found)}, but the config asks for {list(shape)}"
                )
            if kind not in ("F64", "F32", "F16", "BF16", "U16", "float64", "float32", "float16", "uint16"):
                raise InputError(
                    f"{self.folder}: {key} is of type {kind}; quantised weights are not implemented"
                )
        for key in self.tensors.keys() - wanted.keys():
            layer = re.search(r"layers\.(\d+)\.", key)
            cut_off = overridden and layer and int(layer[1]) >= self.model.layers
            if not (cut_off or key == "lm_head.weight" or key.endswith("inv_freq")):
                raise InputError(
                    f"{self.folder} holds {key}, which a {self.model.family} decoder does not implement"
                )

    def read(self, piece: Piece) -> Array:
        where = place(piece.name, piece.shape, self.model, self.paddlenlp)
        rows, *columns = piece.region
        region = (slice(rows.start + where.first_row, rows.stop + where.first_row), *columns)
        tensor = self.tensors[where.key]
        if where.expert is not None:
            values = tensor[(slice(where.expert, where.expert + 1), *region)][0]
        else:
            values = tensor[region[::-1]].T if where.transposed else tensor[region]
        if values.dtype == np.uint16:  # how Paddle stores bfloat16
            values = values.view(ml_dtypes.bfloat16)
        assert math.prod(values.shape) == piece.size
        return values.astype(np.float32)
