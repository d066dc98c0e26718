"""Config <-> the dpo_argument.json of PaddleNLP's run_dpo.py. What is lost on the way is always listed."""

import collections
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.config import PROJECTIONS, TOGGLES, Config
from workbench.data.batches import length
from workbench.data.pairs import Pair, message_text
from workbench.data.schedule import split_pairs
from workbench.data.tokens import load_tokenizer
from workbench.errors import InputError, refuse
from workbench.files import user_path, write_atomically
from workbench.model.architecture import Architecture
from workbench.model.describe import paddlenlp_gap
from workbench.model.source import find_model
from workbench.rules import STOCK_LOSSES, Resolved, resolve

LAUNCH_FILE = "dpo_argument.json"

_RENAMED = {"model_name_or_path": "model", "train_dataset_path": "data"}
_FUSED = ("use_flash_attention", "use_fused_rms_norm", "use_fused_rope")  # those that its script passes on
# The same name and the same meaning on both sides.
_SAME = (
    "max_seq_len", "max_prompt_len", "seed", "loss_type", "beta", "label_smoothing", "sft_loss_ratio",
    "pref_loss_ratio", "simpo_gamma", "dpop_lambda", "reference_free", "ref_model_update_steps", "max_steps",
    "num_train_epochs", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm",
    "lora", "lora_rank", "recompute", "tensor_parallel_degree", "pipeline_parallel_degree",
    "sequence_parallel", "tensor_parallel_output", "save_steps", "eval_steps", "output_dir", *_FUSED,
)  # fmt: skip
# PaddleNLP's defaults, where they are not the workbench's.
_THEIR_DEFAULTS = {
    "max_seq_len": 4096, "max_prompt_len": 2048, "seed": 42, "learning_rate": 5e-5,
    "lr_scheduler_type": "linear", "num_train_epochs": 1.0, "chat_template": "none",
}  # fmt: skip
# Why a setting is not written, where the reason is not just that PaddleNLP has no such option.
_NOT_WRITTEN = {
    "model_overrides": "PaddleNLP reads the model's own config.json; export the model, and name that",
    "shuffle": "PaddleNLP always shuffles",
    "packing": "PaddleNLP always packs",
    "share_prompt": "PaddleNLP always shares the prompt",
    "lora_target_modules": "PaddleNLP's script adapts every projection",
    "router_aux_loss_coef": "PaddleNLP's DPO criterion leaves the balance loss out",
    "resume_from_checkpoint": "PaddleNLP cannot read this checkpoint; export it, and name that as the model",
    "device": "the file is for a GPU cluster",
    "use_fused_head_and_loss_fn": "PaddleNLP's models do not give its criterion what this needs",
    **dict.fromkeys(["use_fused_linear", "use_fused_dropout_add"], "PaddleNLP's models never read it"),
    **dict.fromkeys(["fuse_attention_qkv", "fuse_attention_ffn"], "set it in the model's config.json"),
}
_NOT_READ = {
    **dict.fromkeys(["bf16", "fp16"], "on CPU the workbench computes in float32"),
    **dict.fromkeys(["save_steps", "eval_steps", "warmup_steps"], "PaddleNLP would not act on it either"),
    "lora_alpha": "PaddleNLP's script ignores it too",
    "rslora_plus": "its scale is carried over, but not its higher rate for B",
}
# Written in another form, or of no concern outside the workbench.
_HANDLED = (
    *_SAME, *_RENAMED.values(), "eval_data", "columns", "chat_template", "dtype", "trainer", "pairs_per_step",
    "micro_batches", "lora_alpha", "fused", "ranks", "partial_send_recv", "sharding", "rounds",
    "stall_seconds",
)  # fmt: skip


def is_launch_file(values: Mapping[str, Any]) -> bool:
    return any(key in values for key in _RENAMED)


def read_launch_file(values: Mapping[str, Any]) -> tuple[Config, list[str]]:
    """The Config that trains as PaddleNLP would, and a line for each thing that was not carried over."""
    left = {key: value for key, value in values.items() if value is not None}
    notes: list[str] = []

    def count(key: str, default: int) -> int:
        """PaddleNLP writes -1 for "not set"."""
        if type(value := left.pop(key, default)) is not int:
            raise refuse(key, value, "should be a whole number")
        return value if value > 0 else default

    for key in _RENAMED:
        if key not in left:
            raise InputError(f"the launch file has no {key}; add it")
    found: dict[str, Any] = _THEIR_DEFAULTS | {ours: left.pop(key) for key, ours in _RENAMED.items()}
    for key in ("max_steps", "ref_model_update_steps", "tensor_parallel_degree", "pipeline_parallel_degree"):
        found[key] = count(key, 0) or None
    tensor, pipeline = found["tensor_parallel_degree"] or 1, found["pipeline_parallel_degree"] or 1
    found["ranks"] = tensor * pipeline
    found["micro_batches"] = count("gradient_accumulation_steps", 1)
    found["pairs_per_step"] = pairs = count("per_device_train_batch_size", 8) * found["micro_batches"]
    notes.append(
        f"the batch size: PaddleNLP counts packed rows on each device; pairs_per_step={pairs} "
        "stands for one pair a row, on one data-parallel rank"
    )
    if left.pop("do_eval", False) or left.get("evaluation_strategy", "no") != "no":
        found["eval_data"] = left.pop("dev_dataset_path", None)
    for strategy, key, default in (
        ("save_strategy", "save_steps", "steps"),
        ("evaluation_strategy", "eval_steps", "no"),
    ):
        if left.get(strategy, default) != "epoch" and left.pop(strategy, default) == "steps":
            found[key] = left.pop(key, None)
    if (schedule := left.get("lr_scheduler_type")) in (
        "linear",
        "cosine",
        "constant",
        "constant_with_warmup",
    ):
        found["lr_scheduler_type"] = left.pop("lr_scheduler_type").removesuffix("_with_warmup")
    if left.get("sharding") == "stage1":
        found["sharding"] = left.pop("sharding")
    if "disable_partial_send_recv" in str(left.get("pipeline_parallel_config")):
        found["partial_send_recv"] = False
    if left.pop("rslora", False) or left.get("rslora_plus"):  # a scale of 4 / √rank
        found["lora_rank"] = count("lora_rank", 8)
        found["lora_alpha"] = 4 * math.sqrt(found["lora_rank"])
    # What is still there of these, PaddleNLP would not have acted on, or the workbench cannot.
    stays = {"save_steps", "eval_steps", "lr_scheduler_type", *["warmup_steps"] * (schedule == "constant")}
    found |= {key: left.pop(key) for key in _SAME if key in left and key not in stays}
    if "max_prompt_len" not in values and type(found["max_seq_len"]) is int and found["max_seq_len"] < 2050:
        del found["max_prompt_len"]  # the default would leave no room for responses
    if found.get("loss_type") == "orpo":
        found["sft_loss_ratio"] = None  # the script overrules it

    # The model's files may not be at hand, and a stand-in is enough to learn which settings go unread.
    config = Config(**found)
    unused = resolve(config, Architecture("llama", 2**20, 2 * tensor, pipeline, tensor, tensor, 2, 2)).unused
    notes += [
        f"{key}={values[key]!r}: {why}" for key, why in unused.items() if found.get(key) and values.get(key)
    ]
    notes += [
        f"{key}={value!r}: {_NOT_READ.get(key, 'has no counterpart here')}"
        for key, value in left.items()
        if value not in (False, "") and key != "do_train"
    ]
    return config.replace(**dict.fromkeys(unused)), notes


def _record(pair: Pair) -> dict[str, Any]:
    """PaddleNLP knows only alternating turns, so system and tool turns join the user's text."""
    turns = [[json.dumps(tool, ensure_ascii=False) for tool in pair.tools or ()]]
    for message in pair.prompt:
        if (message["role"] == "assistant") == len(turns) % 2:
            turns.append([])
        turns[-1].append(message_text(message))
    texts = ["\n".join(turn) for turn in turns] + [""] * (len(turns) % 2 == 0)
    responses = [pair.chosen_text, pair.rejected_text]
    return {"src": texts[::2], "tgt": texts[1::2], "response": responses, "sort": [1, 0]}


def _data_file(pairs: list[Pair], name: str, warnings: list[str]) -> bytes:
    kept = [pair for pair in pairs if pair.chosen_text and pair.rejected_text]
    if len(kept) < len(pairs):
        warnings.append(
            f"{name}: {len(pairs) - len(kept)} pair(s) left out; PaddleNLP refuses an empty response"
        )
    if joined := sum(bool(p.tools or {m["role"] for m in p.prompt} - {"user", "assistant"}) for p in kept):
        warnings.append(f"{name}: in {joined} pair(s), system or tool text was joined to the user's turn")
    return "".join(json.dumps(_record(pair), ensure_ascii=False) + "\n" for pair in kept).encode()


def _arguments(resolved: Resolved, rows: int) -> dict[str, Any]:
    c, values = resolved.config, resolved.values()
    found = {key: values[key] for key in _SAME if values[key] is not None}
    found |= {
        "loss_type": c.losses[0],
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": rows,
        "do_train": True,
        "do_eval": c.eval_data is not None,
        "evaluation_strategy": "steps" if c.eval_steps else "no",
        "save_strategy": "steps" if c.save_steps else "no",
        "logging_steps": 1,
        "sharding": "stage1" if c.sharding == "stage1" else None,
    }
    # Flash attention without its flash mask would let the rejected response see the chosen one.
    masked = bool(c.use_flash_attention) and resolved.architecture.family in ("llama", "qwen2")
    masked &= c.dtype == "bfloat16"  # and it takes 16-bit types only
    found |= {key: bool(found[key]) for key in _FUSED} | {"use_flash_attention": masked, "flash_mask": masked}
    if c.lr_scheduler_type == "constant" and c.warmup_steps:
        found["lr_scheduler_type"] = "constant_with_warmup"
    if c.dtype == "bfloat16":
        found |= {"bf16": True, "fp16_opt_level": "O2"}
    if c.pipeline_parallel_degree > 1:
        whole = c.sequence_parallel or not c.partial_send_recv
        found["pipeline_parallel_config"] = (
            "enable_clear_every_step_cache" + " disable_partial_send_recv" * whole
        )
    never = [key for key in ("save_steps", "eval_steps", "ref_model_update_steps") if not found.get(key)]
    return {key: value for key, value in found.items() if value is not None and key not in never}


def _differences(resolved: Resolved, written: Mapping[str, Any]) -> Iterator[str]:
    c, model, given = resolved.config, resolved.architecture, resolved.given
    yield (
        "run_dpo.py sets ignore_eos_token=True, which drops the first token of each rejected response; "
        "set it to False there"
    )
    if gap := paddlenlp_gap(model):
        yield f"model={c.model!r}: {gap}"
    if model.family in ("qwen2_moe", "mixtral"):
        yield f"model: PaddleNLP 3.0.0b4's {model.family} fails under Paddle 3.3; see docs/export.md"
    if len(c.losses) > 1:
        yield f"loss_type={c.losses!r}: PaddleNLP takes one loss; only the first was written"
    if c.losses[0] not in STOCK_LOSSES:
        yield f"loss_type={c.losses[0]!r}: PaddleNLP will refuse it; it has {', '.join(STOCK_LOSSES)}"
    if c.lora and c.lora_alpha != 2 * c.lora_rank:
        yield f"lora_alpha={c.lora_alpha!r}: PaddleNLP's script always takes twice the rank"
    if c.lora and model.experts and c.lora_target_modules == PROJECTIONS:
        yield "lora=True: PaddleNLP adapts the routed experts too"
    if c.ref_model_update_steps and written["gradient_accumulation_steps"] > 1:
        yield "ref_model_update_steps: PaddleNLP counts micro-batches, not optimizer steps"
    if c.use_flash_attention and not written["use_flash_attention"]:
        yield "use_flash_attention: written as false; PaddleNLP's needs bfloat16, and Llama or Qwen2"
    if fused := [key for key in _FUSED if written[key]]:
        yield f"{', '.join(fused)}: PaddleNLP's versions work only on a GPU"
    if own := [key for key in _FUSED if isinstance(getattr(c, key), str)]:
        yield f"{', '.join(own)}: PaddleNLP will run its own kernel, not the registered one"
    if c.ranks > 1:
        yield f"ranks={c.ranks}: is not in the file; start as many processes with paddle.distributed.launch"

    ignored = collections.defaultdict(list)
    for name, field in Config.model_fields.items():
        asked = getattr(given, name) != field.default or (name == "device" and name in given.model_fields_set)
        active = getattr(c, name) if name in TOGGLES else asked or (name == "dispatch" and c.ranks > 1)
        if (
            active
            and name not in _HANDLED
            and name not in resolved.unused
            and (name, c.device) != ("device", "gpu")
        ):
            reason = _NOT_WRITTEN.get(name, "PaddleNLP has no such option")
            ignored[reason].append(f"{name}={getattr(c, name)!r}")
    yield from (f"{', '.join(names)}: not written; {reason}" for reason, names in ignored.items())


def write_launch_file(config: Config, folder: str | os.PathLike[str]) -> list[str]:
    """Writes dpo_argument.json and its data. Returns a warning for whatever PaddleNLP will do differently."""
    resolved, target = resolve(config.replace(trainer=None)), user_path(folder).resolve()
    c, source = resolved.config, find_model(config.model)
    tokenizer, (pairs, pool, held_out) = load_tokenizer(source.folder, c.chat_template), split_pairs(c)

    # PaddleNLP packs pairs into rows of max_seq_len and counts the rows, so the batch size is an estimate.
    sample = pool[:: max(1, len(pool) // 200)]
    tokens = sum(length(tokenizer.encode(pairs[i], c.max_seq_len, c.max_prompt_len or 1)) for i in sample)
    row = max(1, c.max_seq_len * len(sample) // tokens)
    rows = max(1, round(c.pairs_per_step / row / resolved.grid.data))
    arguments = {"model_name_or_path": str(source.folder) if source.local else c.model}
    arguments |= _arguments(resolved, rows) | {"output_dir": str(target / "checkpoints")}
    warnings = [
        f"pairs_per_step={c.pairs_per_step}: PaddleNLP counts packed rows; at about {row} pair(s) a row, "
        f"gradient_accumulation_steps={rows} gives about {row * rows * resolved.grid.data} a step"
    ]
    if not source.in_paddlenlp_layout():
        warnings.append(
            f"model={c.model!r}: PaddleNLP's script loads only its own layout; name one of its models in "
            "model_name_or_path, or a folder exported with layout='paddlenlp'"
        )
    if tokenizer.template:
        warnings.append("chat_template: PaddleNLP's script uses none, so it will train on other tokens")
    warnings += _differences(resolved, arguments)

    files = {}
    for name, indices in (("train", pool), ("dev", held_out)):
        if len(indices):
            path = target / f"{name}.jsonl"
            files[path] = _data_file([pairs[i] for i in indices], path.name, warnings)
            arguments[f"{name}_dataset_path"] = str(path)
    files[target / LAUNCH_FILE] = (json.dumps(arguments, indent=2) + "\n").encode()
    for path in files:
        if path.exists() and not (target / LAUNCH_FILE).exists():
            raise InputError(f"{path} exists, and is not from an earlier launch file; name another folder")
        if any(path == user_path(str(data)).resolve() for data in (c.data, c.eval_data)):
            raise InputError(f"{path} is this Config's own data, and would be replaced; name another folder")
    try:
        for path, content in files.items():
            write_atomically(path, content)
    except OSError as error:
        raise InputError(error.strerror) from error
    return warnings
