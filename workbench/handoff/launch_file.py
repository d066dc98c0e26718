"""A Config as the dpo_argument.json of PaddleNLP's run_dpo.py. What is lost on the way is always listed."""

import collections
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.arrays import Array
from workbench.catalog.families import FAMILIES
from workbench.catalog.kernels import TOGGLES
from workbench.catalog.losses import PADDLENLP_LOSSES
from workbench.config import Config, kernel_choice
from workbench.config.identity import WHOLE_STUDY
from workbench.data.batches import length
from workbench.data.pairs import Pair, message_text
from workbench.data.schedule import split_pairs
from workbench.data.tokens import Tokenizer, load_tokenizer
from workbench.errors import InputError
from workbench.files import file_hash, user_path, write_atomically
from workbench.handoff.trainers.paddle import WITH_ROUTER_ADAPTERS, WITHOUT_EXPERT_ADAPTERS
from workbench.rules import Resolved, resolve
from workbench.weights.describe import paddlenlp_gap
from workbench.weights.source import find_model

LAUNCH_FILE = "dpo_argument.json"
_SAMPLED_PAIRS = 200  # or up to twice as many, for their mean length
_FUSED = ("use_flash_attention", "use_fused_rms_norm", "use_fused_rope")  # those that its script passes on
# The same name and the same meaning on both sides.
_SAME = (
    "max_seq_len", "max_prompt_len", "seed", "loss_type", "beta", "label_smoothing", "sft_loss_ratio",
    "pref_loss_ratio", "simpo_gamma", "dpop_lambda", "reference_free", "ref_model_update_steps", "max_steps",
    "num_train_epochs", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm",
    "lora", "lora_rank", "recompute", "tensor_parallel_degree", "pipeline_parallel_degree",
    "sequence_parallel", "tensor_parallel_output", "save_steps", "eval_steps", "output_dir", *_FUSED,
)  # fmt: skip
_SAME_UNLESS_DEFAULT = ("virtual_pp_degree", "recompute_granularity")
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
# Written in another form, or of no concern outside the workbench.
_HANDLED = (
    *_SAME, "model", "data", "eval_data", "columns", "chat_template", "dtype", "trainer", "pairs_per_step",
    "micro_batches", "lora_alpha", "fused", "ranks", "partial_send_recv", "sharding", *WHOLE_STUDY,
    "stall_seconds", "lora_experts", *_SAME_UNLESS_DEFAULT,
)  # fmt: skip


def _record(pair: Pair) -> dict[str, Any]:
    """A pair in PaddleNLP's layout. That knows only alternating turns, so system and tool turns join the user's text."""
    turns = [[json.dumps(tool, ensure_ascii=False) for tool in pair.tools or ()]]  # the user's, the assistant's...
    is_assistants_turn = False
    for message in pair.prompt:
        if (message["role"] == "assistant") != is_assistants_turn:
            is_assistants_turn = not is_assistants_turn
            turns.append([])
        turns[-1].append(message_text(message))
    if is_assistants_turn:
        turns.append([])  # the responses must follow a turn of the user's
    texts = ["\n".join(turn) for turn in turns]
    responses = [pair.chosen_text, pair.rejected_text]
    return {"src": texts[::2], "tgt": texts[1::2], "response": responses, "sort": [1, 0]}


def _data_file(pairs: list[Pair], name: str, warnings: list[str]) -> bytes:
    """The content of the JSON Lines file `name`. What it loses is added to `warnings`."""
    kept = [pair for pair in pairs if pair.chosen_text and pair.rejected_text]
    if len(kept) < len(pairs):
        warnings.append(f"{name}: {len(pairs) - len(kept)} pair(s) left out; PaddleNLP refuses an empty response")
    changes = Counter(change for pair in kept for change in _changes(pair))
    warnings += [f"{name}: in {count} pair(s), {change}" for change, count in changes.items()]
    return "".join(json.dumps(_record(pair), ensure_ascii=False) + "\n" for pair in kept).encode()


def _changes(pair: Pair) -> Iterator[str]:
    """What PaddleNLP's layout cannot hold of a pair."""
    if pair.tools or any(message["role"] not in ("user", "assistant") for message in pair.prompt):
        yield "system or tool text was joined to the user's turn"
    if any(message["role"] != "assistant" for message in pair.chosen + pair.rejected):
        yield "tool or user turns inside a reply were joined to it, and will be scored"
    for key in sorted({key for message in pair.turns for key in message} - {"role", "content", "tool_calls"}):
        yield f"the key {key!r} of a message was left out"
    if pair.template_arguments:
        yield "chat_template_kwargs was left out"


def _arguments(resolved: Resolved, rows: int) -> dict[str, Any]:
    """The launch file's settings, without its paths. A step takes `rows` packed rows on each data-parallel rank."""
    c = resolved.config
    values = resolved.values()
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
        "sharding": resolved.given.sharding
        if resolved.given.sharding_stage
        else None,  # the cluster may have more ranks
    }
    found |= {key: values[key] for key in _SAME_UNLESS_DEFAULT if getattr(c, key) != Config.model_fields[key].default}
    # Flash attention without its flash mask would let the rejected response see the chosen one.
    theirs = FAMILIES[resolved.architecture.family].paddlenlp
    takes_mask = bool(theirs and theirs.flash_mask) and c.dtype == "bfloat16"  # and it takes 16-bit types only
    masked = bool(kernel_choice(c, "attention")) and takes_mask
    found |= {key: bool(found[key]) for key in _FUSED} | {"use_flash_attention": masked, "flash_mask": masked}
    if c.lr_scheduler_type == "constant" and c.warmup_steps:
        found["lr_scheduler_type"] = "constant_with_warmup"
    if c.dtype == "bfloat16":
        found |= {"bf16": True, "fp16_opt_level": "O2"}
    if c.pipeline_parallel_degree > 1:
        found["pipeline_parallel_config"] = "enable_clear_every_step_cache"
        if c.sequence_parallel or not c.partial_send_recv:
            found["pipeline_parallel_config"] += " disable_partial_send_recv"
    switched_off = [key for key in ("save_steps", "eval_steps", "ref_model_update_steps") if not found.get(key)]
    return {key: value for key, value in found.items() if value is not None and key not in switched_off}


def _differences(resolved: Resolved, written: Mapping[str, Any]) -> Iterator[str]:
    """A line for each thing that PaddleNLP will do differently, given the `written` arguments."""
    c = resolved.config
    model = resolved.architecture
    yield (
        "run_dpo.py sets ignore_eos_token=True, which drops the first token of each rejected response; "
        "set it to False there"
    )
    if gap := paddlenlp_gap(model, c.max_seq_len):
        yield f"model={c.model!r}: {gap}"
    if (theirs := FAMILIES[model.family].paddlenlp) and theirs.needs_repair:
        yield f"model: PaddleNLP 3.0.0b4's {model.family} fails under Paddle 3.3; see docs/export.md"
    if len(c.losses) > 1:
        yield f"loss_type={c.losses!r}: PaddleNLP takes one loss; only the first was written"
    if c.losses[0] not in PADDLENLP_LOSSES:
        yield f"loss_type={c.losses[0]!r}: PaddleNLP will refuse it; it has {', '.join(PADDLENLP_LOSSES)}"
    if c.lora and c.lora_alpha != 2 * c.lora_rank:
        yield f"lora_alpha={c.lora_alpha!r}: PaddleNLP's script always takes twice the rank"
    if c.lora and model.experts:
        yield from _adapter_differences(c, model.family)
    if c.ref_model_update_steps and written["gradient_accumulation_steps"] > 1:
        yield "ref_model_update_steps: PaddleNLP counts micro-batches, not optimizer steps"
    if kernel_choice(c, "attention") and not written["use_flash_attention"]:
        yield "use_flash_attention: written as false; PaddleNLP's needs bfloat16, and Llama or Qwen2"
    if fused := [key for key in _FUSED if written[key]]:
        yield f"{', '.join(fused)}: PaddleNLP's versions work only on a GPU"
    if own := [key for key in _FUSED if isinstance(getattr(c, key), str)]:
        yield f"{', '.join(own)}: PaddleNLP will run its own kernel, not the registered one"
    if c.sharding_stage > 1 and c.pipeline_parallel_degree > 1:
        yield f"sharding={c.sharding!r}: PaddleNLP's pipeline takes only stage1"
    if c.virtual_pp_degree > 1:
        yield from _interleaving_differences(c, model.layers, written["gradient_accumulation_steps"])
    if c.ranks > 1:
        yield f"ranks={c.ranks}: is not in the file; start as many processes with paddle.distributed.launch"
    yield from _not_written(resolved)


def _interleaving_differences(c: Config, layers: int, accumulation_steps: int) -> Iterator[str]:
    stages = c.pipeline_parallel_degree
    refused = {
        "on two stages": stages == 2,
        "with fewer gradient_accumulation_steps than stages": accumulation_steps < stages,
        f"where its chunks do not divide the {layers} layers": layers % (stages * c.virtual_pp_degree),
    }
    if cases := [case for case, applies in refused.items() if applies]:
        yield f"virtual_pp_degree={c.virtual_pp_degree}: Paddle refuses it {', and '.join(cases)}"


def _adapter_differences(c: Config, family: str) -> Iterator[str]:
    """The file cannot say whether experts get adapters: the script decides that by the model's family."""
    if family in WITHOUT_EXPERT_ADAPTERS:
        yield f"lora_experts={c.lora_experts}: not written; PaddleNLP adapts no expert of {family}, routed or shared"
    elif not c.lora_experts:
        yield "lora_experts=False: not written; PaddleNLP adapts the routed experts too"
    if family in WITH_ROUTER_ADAPTERS:
        yield "lora=True: PaddleNLP adapts the routers too"


def _not_written(resolved: Resolved) -> Iterator[str]:
    """The settings that matter to this run and are not in the file: a line for each reason."""
    by_reason = collections.defaultdict(list)
    for name in Config.model_fields:
        if name not in _HANDLED and name not in resolved.unused and _matters(name, resolved):
            reason = _NOT_WRITTEN.get(name, "PaddleNLP has no such option")
            by_reason[reason].append(f"{name}={getattr(resolved.config, name)!r}")
    for reason, settings in by_reason.items():
        yield f"{', '.join(settings)}: not written; {reason}"


def _matters(name: str, resolved: Resolved) -> bool:
    """Whether the user would miss this setting: a kernel that is on, or a value of their own choice."""
    c = resolved.config
    if name in TOGGLES:
        return bool(getattr(c, name))
    if name == "device":
        return c.device != "gpu" and name in resolved.given.model_fields_set
    if name == "dispatch" and c.ranks > 1:
        return True
    return getattr(resolved.given, name) != Config.model_fields[name].default


def _checksum_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _written_here(path: Path) -> bool:
    """Whether a file is as an export left it. PaddleNLP's users have files of the same names, and may edit ours."""
    try:
        return _checksum_file(path).read_bytes() == file_hash(path).encode()
    except OSError:
        return False


def _pairs_per_row(c: Config, tokenizer: Tokenizer, pairs: Sequence[Pair], trained: Array) -> int:
    """About how many of the training pairs PaddleNLP packs into one row of max_seq_len tokens."""
    sample = trained[:: max(1, len(trained) // _SAMPLED_PAIRS)]
    tokens = sum(length(tokenizer.encode(pairs[i], c.max_seq_len, c.max_prompt_len or 1)) for i in sample)
    return max(1, c.max_seq_len * len(sample) // tokens)


def write_launch_file(config: Config, folder: str | os.PathLike[str]) -> list[str]:
    """Writes dpo_argument.json and its data. Returns a warning for whatever PaddleNLP will do differently."""
    resolved = resolve(config.replace(trainer=None))
    c = resolved.config
    target = user_path(folder).resolve()
    source = find_model(config.model)
    tokenizer = load_tokenizer(source.tokenizer_folder, c.chat_template)
    pairs, trained, held_out = split_pairs(c)

    # PaddleNLP counts packed rows, not pairs, so the batch size is an estimate.
    pairs_per_row = _pairs_per_row(c, tokenizer, pairs, trained)
    rows = max(1, round(c.pairs_per_step / pairs_per_row / resolved.grid.data))
    hub_name, _, revision = c.model.partition("@")
    arguments = {"model_name_or_path": str(source.folder) if source.local else hub_name}
    arguments |= _arguments(resolved, rows) | {"output_dir": str(target / "checkpoints")}
    warnings = [
        f"pairs_per_step={c.pairs_per_step}: PaddleNLP counts packed rows; at about {pairs_per_row} pair(s) a row, "
        f"gradient_accumulation_steps={rows} gives about {pairs_per_row * rows * resolved.grid.data} a step"
    ]
    if not source.in_paddlenlp_layout():
        warnings.append(
            f"model={c.model!r}: PaddleNLP's script loads only its own layout; name one of its models in "
            "model_name_or_path, or a folder exported with layout='paddlenlp'"
        )
    if revision and not source.local:
        warnings.append(f"model={c.model!r}: the revision is not written; PaddleNLP's script has no such option")
    if tokenizer.template:
        warnings.append("chat_template: PaddleNLP's script uses none, so it will train on other tokens")
    warnings += _differences(resolved, arguments)

    files = {}
    for name, indices in (("train", trained), ("dev", held_out)):
        if len(indices):
            path = target / f"{name}.jsonl"
            files[path] = _data_file([pairs[i] for i in indices], path.name, warnings)
            arguments[f"{name}_dataset_path"] = str(path)
    files[target / LAUNCH_FILE] = (json.dumps(arguments, indent=2) + "\n").encode()
    _write_files(files, c)
    return warnings


def _write_files(files: dict[Path, bytes], c: Config) -> None:
    """Writes nothing if one of them would replace a file of the user's."""
    for path in files:
        if path.exists() and not _written_here(path):
            raise InputError(f"{path} exists, and is not as an earlier export left it; name another folder")
        if any(path == user_path(str(data)).resolve() for data in (c.data, c.eval_data)):
            raise InputError(f"{path} is this Config's own data, and would be replaced; name another folder")
    try:
        for path, content in files.items():
            write_atomically(_checksum_file(path), hashlib.sha256(content).hexdigest().encode())
            write_atomically(path, content)
    except OSError as error:
        raise InputError(error.strerror) from error
