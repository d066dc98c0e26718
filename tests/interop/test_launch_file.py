"""dpo_argument.json, both ways."""

import dataclasses
import json
import re
from pathlib import Path

import pytest

import workbench as wb
from workbench.data.read import read_pairs
from workbench.handoff.launch_import import is_launch_file, read_launch_file
from workbench.rules import refuse_unread, resolve
from workbench.runner.prepared import PreparedRun

# The options that run_dpo.py adds to TrainingArguments. Its classes are not in the installed package.
SCRIPT_OPTIONS = {
    str: ["model_name_or_path", "train_dataset_path", "dev_dataset_path", "loss_type"],
    int: ["max_seq_len", "max_prompt_len", "ref_model_update_steps", "lora_rank"],
    float: ["beta", "simpo_gamma", "label_smoothing", "pref_loss_ratio", "sft_loss_ratio", "dpop_lambda"],
    bool: ["reference_free", "lora", "flash_mask"],
}
THEIRS = {
    "model_name_or_path": "tiny-dense", "train_dataset_path": "train.jsonl", "dev_dataset_path": "dev.jsonl",
    "per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "num_train_epochs": 1,
    "max_steps": 100, "learning_rate": 1e-6, "warmup_steps": 10, "evaluation_strategy": "steps",
    "eval_steps": 50, "save_strategy": "no", "save_steps": 500, "max_seq_len": 4096, "max_prompt_len": 2048,
    "do_train": True, "do_eval": True, "tensor_parallel_degree": 2, "sharding": "stage1", "benchmark": False,
    "use_flash_attention": True, "beta": 0.2, "loss_type": "simpo", "reference_free": True, "lora_rank": 16,
    "ref_model_update_steps": -1, "unified_checkpoint": True, "bf16": True,
}  # fmt: skip


def written(config):
    warnings = wb.write_launch_file(config, "out")
    return json.loads(Path("out/dpo_argument.json").read_text()), "\n".join(warnings)


def test_reading_carries_over_or_reports():
    assert is_launch_file(THEIRS) and not is_launch_file({"model": "tiny-moe", "beta": 0.1})
    config, notes = read_launch_file(THEIRS)
    assert config.given() == {
        "model": "tiny-dense", "data": "train.jsonl", "eval_data": "dev.jsonl", "eval_steps": 50,
        "pairs_per_step": 8, "micro_batches": 8, "max_steps": 100, "learning_rate": 1e-6, "warmup_steps": 10,
        "max_seq_len": 4096, "max_prompt_len": 2048, "ranks": 2, "tensor_parallel_degree": 2,
        "use_flash_attention": True, "beta": 0.2, "loss_type": "simpo",
        "seed": 42, "lr_scheduler_type": "linear", "chat_template": "none",
    }  # fmt: skip
    assert {re.split("[=:]", note)[0] for note in notes[1:]} == {
        "bf16", "save_steps", "num_train_epochs", "reference_free", "lora_rank", "unified_checkpoint", "sharding",
        "ignore_eos_token", "the trained weights",
    }  # fmt: skip
    refuse_unread([resolve(config)])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"lr_scheduler_type": "constant"}, {"lr_scheduler_type": "constant", "warmup_steps": 0}),
        ({"lr_scheduler_type": "constant_with_warmup"}, {"lr_scheduler_type": "constant", "warmup_steps": 10}),
        ({"lora": True, "rslora_plus": True}, {"lora_rank": 16, "lora_alpha": 16.0}),
        ({"loss_type": "orpo", "sft_loss_ratio": 0.0}, {"sft_loss_ratio": None}),
    ],
)
def test_reading_follows_what_paddlenlp_would_do(values, expected):
    assert read_launch_file(THEIRS | values)[0].model_dump(include=set(expected)) == expected


@pytest.mark.parametrize("change", [{"max_steps": "many"}, {"beta": -1}, {"train_dataset_path": None}])
def test_bad_values_are_named(change):
    with pytest.raises(wb.InputError, match=next(iter(change))):
        read_launch_file(THEIRS | change)


@pytest.mark.parametrize(
    "values",
    [
        {"eval_data": 0.1, "eval_steps": 5, "save_steps": 5, "warmup_steps": 2, "ref_model_update_steps": 3},
        {"lora": True, "lora_rank": 4, "loss_type": "dpop", "num_train_epochs": 2, "lr_scheduler_type": "cosine"},
        {"ranks": 4, "tensor_parallel_degree": 2, "pipeline_parallel_degree": 2, "sequence_parallel": True},
    ],
)
def test_paddlenlp_parses_the_file_and_it_reads_back(values):
    from paddlenlp.trainer import PdArgumentParser, TrainingArguments
    from paddlenlp.transformers.configuration_utils import llmmetaclass

    config = wb.Config(model="tiny-dense", beta=0.3, **values)
    arguments, _ = written(config)
    training = dataclasses.dataclass(llmmetaclass(type("Training", (TrainingArguments,), {"__annotations__": {}})))
    options = [(name, kind, None) for kind, names in SCRIPT_OPTIONS.items() for name in names]
    parser = PdArgumentParser((training, dataclasses.make_dataclass("Script", options)))
    parsed, script = parser.parse_json_file("out/dpo_argument.json")  # raises on any key that it lacks
    assert (script.beta, parsed.learning_rate, parsed.warmup_steps) == (0.3, 1e-3, config.warmup_steps)

    back = read_launch_file(arguments)[0]
    same = values.keys() - {"eval_data"} | {"model", "beta", "lr_scheduler_type"}
    assert back.model_dump(include=same) == config.model_dump(include=same)


def test_the_data_passes_paddlenlps_checker():
    from paddlenlp.trl.trl_data import check_preference_data

    def pair(*roles, chosen="好"):
        prompt = [{"role": role, "content": f"{role} {i}"} for i, role in enumerate(roles)]
        return {"prompt": prompt, "chosen": chosen, "rejected": "bad"}

    data = [pair("user"), pair("user", "assistant", "user"), pair("system", "user"), pair("assistant", "user")]
    config = wb.Config(model="tiny-dense", data=data)
    arguments, warnings = written(config)
    path = Path(arguments["train_dataset_path"])
    rows = [check_preference_data(json.loads(line)) for line in path.read_bytes().splitlines()]
    assert [(row["src"], row["tgt"]) for row in rows] == [
        (["user 0"], []),
        (["user 0", "user 2"], ["assistant 1"]),
        (["system 0\nuser 1"], []),
        (["", "user 1"], ["assistant 0"]),
    ]
    assert all(row["response"] == ["好", "bad"] for row in rows)  # the checker puts the chosen one first
    assert read_pairs(str(path)).pairs[:2] == read_pairs(config.data).pairs[:2]
    assert "in 1 pair(s), system or tool text" in warnings


@pytest.mark.parametrize(
    ("values", "warning"),
    [
        ({"loss_type": "robust"}, "PaddleNLP will refuse it"),
        ({"loss_type": ["sigmoid", "sft"]}, "takes one loss"),
        ({"ld_alpha": 0.5}, "ld_alpha=0.5"),
        ({"dispatch": "allgather"}, "dispatch='allgather'"),
        ({"lora": True, "lora_alpha": 5}, "twice the rank"),
        ({"lora": True}, "lora_experts=False: not written; PaddleNLP adapts the routed experts too"),
        ({"lora": True, "lora_experts": True}, "adapts the routers too"),
        ({"ranks": 4, "pipeline_parallel_degree": 2, "sharding": "stage3"}, "takes only stage1"),
        ({"ranks": 2, "pipeline_parallel_degree": 2, "virtual_pp_degree": 2, "micro_batches": 2}, "on two stages"),
        ({"shuffle": False}, "always shuffles"),
        ({"router_aux_loss_coef": 0.01}, "balance loss"),
        ({"model_overrides.norm_topk_prob": True}, "ignores norm_topk_prob"),
        ({"use_fused_linear": True}, "never read it"),
        ({"use_flash_attention": True}, "written as false"),
        ({"chat_template": "auto"}, "uses none"),
    ],
)
def test_each_difference_has_its_warning(values, warning):
    plain = wb.Config(fused=False, chat_template="none")
    assert warning not in written(plain)[1]
    assert warning in written(plain.replace(**values))[1]


def test_adapters_on_experts_are_what_paddlenlp_does():
    assert "lora_experts" not in written(wb.Config(lora=True, lora_experts=True))[1]


def test_pairs_are_held_out_as_in_a_run():
    data = [{"prompt": f"Say {n}", "chosen": f"{n}", "rejected": "no"} for n in range(10)]
    config = wb.Config(model="tiny-dense", data=data, eval_data=0.2)
    arguments, _ = written(config)
    train, dev = (read_pairs(arguments[f"{name}_dataset_path"]).pairs for name in ("train", "dev"))
    job = PreparedRun(resolve(config))
    assert dev == [job.pairs[i] for i in job.schedule.held_out]
    assert len(train) == 8 and not any(pair in train for pair in dev)


def test_a_users_data_is_never_replaced():
    Path("out").mkdir()
    Path("out/train.jsonl").write_text("mine")
    with pytest.raises(wb.InputError, match="name another folder"):
        written(wb.Config())
    assert Path("out/train.jsonl").read_text() == "mine"


@pytest.mark.parametrize("name", ["dpo_argument.json", "train.jsonl"])
def test_only_an_untouched_export_is_replaced(name):
    written(wb.Config())
    assert written(wb.Config(beta=0.3))[0]["beta"] == 0.3
    Path("out", name).write_text("mine")
    with pytest.raises(wb.InputError, match="name another folder"):
        written(wb.Config())
    assert Path("out", name).read_text() == "mine"


def test_sharding_is_carried_over_if_there_are_ranks_to_shard_over():
    Path("theirs.json").write_text(json.dumps(THEIRS))
    with pytest.warns(UserWarning, match="sharding='stage1': there is one data-parallel rank"):
        assert wb.load_config("theirs.json").sharding == "none"
    with pytest.warns(UserWarning, match="bf16"):
        assert wb.load_config("theirs.json", ranks=4).sharding == "stage1"
        assert wb.load_config("theirs.json", ranks=3, tensor_parallel_degree=1).sharding == "stage1"
    alone = wb.Config(model="tiny-dense", ranks=2, tensor_parallel_degree=2, sharding="stage1")
    assert written(alone)[0]["sharding"] == "stage1"  # the cluster may have more
