"""Writes a checkpoint as a model folder that transformers, PaddleNLP and the workbench load."""

import collections
import json
import math
import os
import shutil
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import numpy as np
import safetensors

from workbench.arrays import Array
from workbench.catalog.families import FAMILIES
from workbench.config import Config
from workbench.data.tokens import load_tokenizer
from workbench.errors import InputError, refuse
from workbench.files import user_path
from workbench.results.run import RunRecord
from workbench.results.study import StudyRecord
from workbench.weights.adapter import EXPERT_STACKS, PEFT_PREFIX
from workbench.weights.checkpoints import Checkpoint
from workbench.weights.describe import config_json, paddlenlp_gap
from workbench.weights.names import Layout
from workbench.weights.pieces import Piece
from workbench.weights.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_model
from workbench.weights.start import open_model
from workbench.weights.stored import draw, save_tensors

SHARD_BYTES = 2 * 10**9
"""One shard is in memory at a time."""
RECORD = "export.json"

# Of a run's settings. The rest may name registered code, which this process need not have.
_READ = (
    "model", "model_overrides", "seed", "lora", "lora_rank", "lora_alpha", "lora_experts", "chat_template",
    "max_seq_len",
)  # fmt: skip
_ROUTED = ".mlp.experts."
_TYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}
# Keys of config.json that the decoder does not read, and other libraries do.
_KEPT = ("max_position_embeddings", "max_window_layers", "bos_token_id", "eos_token_id", "pad_token_id")
_COPIED = (
    "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json",
)  # fmt: skip


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def _joined_ids(*values: int | list[int] | None) -> list[int]:
    """The token ids of several settings, of which each may hold one, a list or none."""
    lists = (value if isinstance(value, list) else [value] for value in values)
    return list(dict.fromkeys(token for tokens in lists for token in tokens if token is not None))


def _one_or_list(ids: list[int]) -> int | list[int] | None:
    return ids if len(ids) > 1 else next(iter(ids), None)


def _find(source: RunRecord | StudyRecord | str | os.PathLike[str]) -> Checkpoint:
    """The newest checkpoint of `source`. Refuses a folder of runs that trained different models."""
    if isinstance(source, StudyRecord):
        source = source[0] if len(source) == 1 else (source.folder or source)
    if isinstance(source, RunRecord):
        if not source.config.get("save_steps"):
            raise InputError(
                "this run kept no weights; set save_steps (such as to max_steps) and run it again", field="save_steps"
            )
        return Checkpoint.find(Path(source.config["output_dir"]) / "checkpoints" / source.id)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"export takes one Run, a study's folder or a checkpoint, got {type(source).__name__}")
    found = Checkpoint.find(Path(source))
    root = user_path(source).resolve()
    all_runs = found.folder.parent.parent  # a checkpoint lies in <all runs>/<run>/step-<number>
    for folder in sorted(all_runs.glob("*/step-*")):
        is_of_another_run = root in folder.parents and folder.parent != found.folder.parent
        if is_of_another_run and (differing := found.differences(Checkpoint(folder).manifest.config)):
            raise InputError(
                f"{source} holds runs that differ in {differing[0]}; name one, such as "
                f"{found.folder.parent} or {folder.parent}"
            )
    return found


class _Trained:
    """A checkpoint, and the model that its training started from."""

    def __init__(self, checkpoint: Checkpoint, moved_to: str | None) -> None:
        saved = checkpoint.manifest
        c = Config(**{name: checkpoint.setting(name) for name in _READ})
        self.checkpoint = checkpoint
        self.config = c
        self.source = find_model(moved_to or saved.config["model"], saved.commits)
        self.start = open_model(self.source, c, saved)
        if self.start.origin != saved.origin:
            raise InputError(
                f"{self.source.name} is no longer the model that {checkpoint.folder} was trained from; "
                "give the original's folder as model=",
                field="model",
            )
        self.model = self.start.model
        self.files = self.start.files
        self.tokenizer = load_tokenizer(self.source.tokenizer_folder, saved.template or c.chat_template)
        stored = (key.partition("/") for key in checkpoint.fragments())  # such as "weight/lm_head.weight"
        self.trained_names = {name for kind, _, name in stored if kind == "weight"}

    def base(self, piece: Piece) -> Array:
        """A weight as it was before training."""
        return self.files.read(piece) if self.files else draw(piece, self.model, self.config.seed)

    def merged(self, piece: Piece) -> Array:
        """A weight as it is after training. With LoRA that is W + B A × alpha / rank."""
        c = self.config
        if piece.name in self.trained_names:
            return self.checkpoint.whole("weight", piece.name)
        stem = piece.name.removesuffix("weight")
        if f"{stem}lora_A.weight" not in self.trained_names:
            return self.base(piece)
        down = self.checkpoint.whole("weight", f"{stem}lora_A.weight")  # [rank, inputs]
        up = self.checkpoint.whole("weight", f"{stem}lora_B.weight")  # [outputs, rank]
        return self.base(piece) + up @ down * np.float32((c.lora_alpha or 0) / c.lora_rank)

    def base_for_peft(self) -> dict[str, str] | None:
        """The keys of adapter_config.json that name the base model, if transformers would load just these weights."""
        if not self.files or self.files.layout.paddlenlp or self.files.adapter:
            return None
        if self.config.model_overrides or not self.start.is_as_described:
            return None
        if snapshot := self.source.snapshot:
            return {"base_model_name_or_path": snapshot.repository, "revision": snapshot.commit}
        return {"base_model_name_or_path": str(self.source.folder)}

    def _kept_keys(self) -> dict[str, Any]:
        defaults = {
            "max_position_embeddings": max(2048, self.config.max_seq_len),
            "bos_token_id": self.tokenizer.bos_id,
            "eos_token_id": self.tokenizer.eos_id,
        }
        given = self.source.config | self.config.model_overrides
        return defaults | {key: given[key] for key in _KEPT if key in given}

    def description(self, dtype: str) -> dict[str, Any]:
        """The exported model's config.json."""
        kept = self._kept_keys()
        kept["eos_token_id"] = _one_or_list(_joined_ids(kept["eos_token_id"], self.tokenizer.reply_stop_id()))
        return kept | config_json(self.model) | {"dtype": dtype, "torch_dtype": dtype}

    def generation_config(self) -> dict[str, Any]:
        """The starting model's, with every token that ends its replies, or that replies were trained to end in."""
        kept = self._kept_keys()
        own = self.source.generation_config()
        if own is None:
            own = {key: value for key, value in kept.items() if key.endswith("_token_id")}
        ends = [own.get("eos_token_id"), kept["eos_token_id"], self.tokenizer.eos_id, self.tokenizer.reply_stop_id()]
        return own | {"eos_token_id": _one_or_list(_joined_ids(*ends))}

    def notices_of_outside_base(self) -> list[str]:
        """PEFT generates with the base model's settings, and not with those beside the adapters."""
        settings = self.source.generation_config() or self.source.config
        stop = self.tokenizer.reply_stop_id()
        if stop is None or stop in _joined_ids(settings.get("eos_token_id")):
            return []
        return [
            f"Replies were trained to end in token {stop}, at which the base model does not stop. With PEFT, pass "
            "generation_config=GenerationConfig.from_pretrained(this folder) to generate()."
        ]


def _shards(sizes: dict[str, int]) -> list[list[str]]:
    """The keys of `sizes`, in order, in runs of at most SHARD_BYTES. A larger tensor has a shard to itself."""
    shards: list[list[str]] = []
    room = 0
    for key, size in sizes.items():
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(key)
        room -= size
    return shards


def _write_model(folder: Path, layout: Layout, read: Callable[[Piece], Array], description: dict[str, Any]) -> None:
    """Writes the weights that `read` gives, and `description` as their config.json."""
    dtype = np.dtype(_TYPES[description["dtype"]])
    shapes = {}  # of each stored tensor
    members = collections.defaultdict(list)  # the weights in it, since a layout may store several as one
    for name, shape, where in layout.places():
        shapes[where.key] = where.shape
        members[where.key].append((Piece.whole(name, *shape), where))
    sizes = {key: math.prod(shape) * dtype.itemsize for key, shape in shapes.items()}
    shards = _shards(sizes)
    is_sharded = len(shards) > 1

    file_of = {}
    for number, keys in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if is_sharded else "model.safetensors"
        tensors = {}
        for key in keys:
            tensor = np.empty(shapes[key], dtype)
            for piece, where in members[key]:
                where.put(tensor, read(piece))
            # Paddle stores bfloat16 as uint16.
            tensors[key] = tensor.view(np.uint16) if layout.paddlenlp and dtype == ml_dtypes.bfloat16 else tensor
            file_of[key] = file
        save_tensors(tensors, folder / file, {"format": "np" if layout.paddlenlp else "pt"})
    if is_sharded:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of}
        _write_json(folder / "model.safetensors.index.json", index)
    _write_json(folder / "config.json", description)


def _adapted_module(name: str) -> str:
    """`self_attn.q_proj` for `model.layers.0.self_attn.q_proj.lora_A.weight`."""
    _model, _layers, _number, inside_layer = name.split(".", 3)
    return inside_layer.partition(".lora_")[0]


def _stacked_adapter(trained: _Trained, layer: int, projections: tuple[str, ...]) -> tuple[Array, Array]:
    """A and B of one of EXPERT_STACKS. Each joined projection has its own part of the rank, so B is block-diagonal."""
    model = trained.model
    rank = trained.config.lora_rank
    joined = len(projections)
    outputs, inputs, _ = model.mlp_projections(model.expert_width)[projections[0]]
    down = np.zeros((model.experts, joined, rank, inputs), np.float32)
    up = np.zeros((joined, outputs, joined, rank, model.experts), np.float32)
    for expert in range(model.experts):
        for index, projection in enumerate(projections):
            stem = f"model.layers.{layer}.mlp.experts.{expert}.{projection}"
            if f"{stem}.lora_A.weight" in trained.trained_names:
                down[expert, index] = trained.checkpoint.whole("weight", f"{stem}.lora_A.weight")
                up[index, :, index, :, expert] = trained.checkpoint.whole("weight", f"{stem}.lora_B.weight")
    return down.reshape(-1, inputs), up.reshape(joined * outputs, -1)


def _expert_adapters(trained: _Trained) -> tuple[dict[str, Array], dict[str, Any]]:
    """The routed experts' adapters as PEFT holds them on transformers 5, and their keys of adapter_config.json."""
    c = trained.config
    adapted = {name.split(".")[-3] for name in trained.trained_names if _ROUTED in name}
    stacks = {stack: projections for stack, projections in EXPERT_STACKS.items() if adapted & {*projections}}
    block = FAMILIES[trained.model.family].block_in_transformers
    tensors: dict[str, Array] = {}
    for layer in trained.model.moe_layers:
        module = f"model.layers.{layer}.{block}.experts"
        for projections in reversed(stacks.values()):
            down, up = _stacked_adapter(trained, layer, projections)
            tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            module += ".base_layer"
    joined = {f"experts.{stack}": len(projections) for stack, projections in stacks.items()}
    return tensors, {
        "target_parameters": list(joined),
        "rank_pattern": {target: count * c.lora_rank for target, count in joined.items()},
        "alpha_pattern": {target: count * (c.lora_alpha or 0) for target, count in joined.items()},
    }


def _write_adapters(folder: Path, trained: _Trained, base: dict[str, str], dtype: str) -> None:
    c = trained.config
    tensors = {name: trained.checkpoint.whole("weight", name) for name in trained.trained_names if _ROUTED not in name}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **base,
        "r": c.lora_rank,
        "lora_alpha": c.lora_alpha,
        # With their owners, because PEFT would match a plain "gate_proj" in the routed experts too.
        "target_modules": sorted(set(map(_adapted_module, tensors))),
    }
    if c.lora_experts:
        of_experts, their_settings = _expert_adapters(trained)
        tensors |= of_experts
        settings |= their_settings
    stored = {PEFT_PREFIX + name: values.astype(_TYPES[dtype]) for name, values in tensors.items()}
    save_tensors(stored, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    _write_json(folder / ADAPTER_CONFIG, settings)


def _write_tokenizer(folder: Path, trained: _Trained, paddlenlp: bool) -> None:
    """Writes the tokenizer's files, with the chat template that the run trained with, and the tokens to stop at."""
    _write_json(folder / "generation_config.json", trained.generation_config())
    tokenizer = trained.tokenizer
    origin = trained.source.tokenizer_folder
    if origin is None:
        tokenizer.backend.save(str(folder / "tokenizer.json"))
    for name in _COPIED:
        if origin and (origin / name).is_file():
            shutil.copyfile(origin / name, folder / name)
    settings = {key: value for key, value in tokenizer.settings.items() if key != "chat_template"}
    # The generic class reads tokenizer.json as it is. A family's own may split text differently.
    settings["tokenizer_class"] = "PretrainedTokenizerFast" if paddlenlp else "PreTrainedTokenizerFast"
    template = {"chat_template": tokenizer.template} if tokenizer.template else {}
    _write_json(folder / "tokenizer_config.json", settings | template)


def _earlier_export(folder: Path, overwrite: bool) -> list[Path]:
    """The files of an earlier export in `folder`, to be replaced. Refuses a folder that holds only other files."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return []
    try:
        listed = json.loads((folder / RECORD).read_bytes())["files"]
        earlier = [path for path in folder.iterdir() if path.name in listed]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{folder} exists, and is not an earlier export; name a new or empty folder") from None
    if not overwrite:
        raise InputError(
            f"{folder} holds an earlier export; name a new folder, or set overwrite=True", field="overwrite"
        )
    return earlier


def export(
    source: RunRecord | StudyRecord | str | os.PathLike[str], folder: str | os.PathLike[str], *, merge_lora: bool = True,
    layout: Literal["transformers", "paddlenlp"] = "transformers",
    dtype: Literal["float32", "bfloat16"] = "float32",
    model: str | os.PathLike[str] | None = None, overwrite: bool = False,
) -> Path:  # fmt: skip
    """Writes the newest checkpoint of a Run, a study's folder or a checkpoint path as a model folder.

    `merge_lora=False` writes the adapters alone, as PEFT does. `model` says where the starting model is
    now, if it has moved. See docs/export.md.
    """
    if layout not in ("transformers", "paddlenlp"):
        raise refuse("layout", layout, "is unknown; choose transformers or paddlenlp")
    if dtype not in _TYPES:
        raise refuse("dtype", dtype, "is unknown; choose float32 or bfloat16")
    target = user_path(folder).resolve()
    trained = _Trained(_find(source), os.fspath(model) if model else None)
    if any(target in path.resolve().parents for path in trained.source.weight_files()):
        raise InputError(f"{target} holds the model that this run started from, and still needs; name another folder")
    earlier = _earlier_export(target, overwrite)
    stored = Layout(trained.model, layout == "paddlenlp")
    if stored.paddlenlp and (gap := paddlenlp_gap(trained.model)):
        raise refuse("layout", layout, f"{gap}; use layout='transformers'")
    if not merge_lora and (stored.paddlenlp or not trained.config.lora):
        reason = "adapters apart are in PEFT's layout only" if stored.paddlenlp else "this run has no adapters"
        raise refuse("merge_lora", merge_lora, f"{reason}; leave it out")

    notices = list(trained.start.notices)
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.mkdir(parents=True)
        _write_tokenizer(draft, trained, stored.paddlenlp)
        if merge_lora:
            _write_model(draft, stored, trained.merged, trained.description(dtype))
        elif base := trained.base_for_peft():
            _write_adapters(draft, trained, base, dtype)
            notices += trained.notices_of_outside_base()
        else:
            (draft / "base").mkdir()
            _write_tokenizer(draft / "base", trained, stored.paddlenlp)
            _write_model(draft / "base", stored, trained.base, trained.description(dtype))
            _write_adapters(draft, trained, {"base_model_name_or_path": str(target / "base")}, dtype)
        saved = trained.checkpoint.manifest
        files = [*sorted(path.name for path in draft.iterdir()), RECORD]
        record = {
            "checkpoint": saved.id, "step": saved.step, "config": saved.config, "commits": saved.commits,
            "notices": notices, "files": files,
        }  # fmt: skip
        _write_json(draft / RECORD, record)
        for path in earlier:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        if target.exists():  # kept, since it may be someone's working folder
            for name in files:
                (draft / name).replace(target / name)
        else:
            draft.rename(target)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"could not write {target}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return target
