"""Other trainers' config files mean here what they mean there. docs/trainers.md names the versions."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb
from workbench.config.text import read_values
from workbench.data.read import read_pairs
from workbench.handoff.launch_import import read_launch_file
from workbench.runner.plan import make_plan

ERNIEKIT = "erniekit.yaml"
FORMERS = "paddleformers.yaml"
NLP = "paddlenlp.json"
FACTORY = "llamafactory.yaml"
TRL = "trl.yaml"
BY_EPOCHS = {"max_steps": None, "dataset_name": "forty.jsonl"}


@pytest.fixture(autouse=True)
def _files(tmp_path):
    shutil.copytree(Path(__file__).parent / "trainer_files", tmp_path, dirs_exist_ok=True)
    rows = [
        {"question": f"Say {n}", "good": [{"role": "assistant", "content": f"{n}"}], "bad": "no"} for n in range(40)
    ]
    renamed = [{"prompt": row["question"], "chosen": row["good"], "rejected": row["bad"]} for row in rows]
    for name, records in (("odd_columns.jsonl", rows), ("forty.jsonl", renamed)):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))


def read(file, edits, **changes):
    """The Config of a sample file with `edits`, in which None takes a key out, and its notes as one text."""
    values = {key: value for key, value in (read_values(file) | edits).items() if value is not None}
    config, notes = read_launch_file(values, changes)
    return config, "\n".join(notes)


def assert_has(config, expected):
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("file", "trainer", "expected"),
    [
        (ERNIEKIT, "ERNIEKit", {"lora": True, "lora_rank": 4, "pairs_per_step": 2, "eval_data": "pairs_eval.jsonl"}),
        (FORMERS, "PaddleFormers", {
            "ranks": 4, "tensor_parallel_degree": 2, "pipeline_parallel_degree": 2, "expert_parallel_degree": 2,
            "lora": False, "pairs_per_step": 2,
        }),
        (NLP, "PaddleNLP", {"warmup_steps": 5, "lr_scheduler_type": "cosine", "chat_template": "none"}),
        (FACTORY, "LLaMA-Factory", {
            "data": "pairs.jsonl", "lora": True, "lora_rank": 4, "lora_target_modules": ("q_proj", "v_proj"),
            "beta": 0.3, "pairs_per_step": 2, "warmup_steps": 5, "chat_template": "auto", "max_seq_len": 512,
        }),
        (TRL, "TRL", {
            "lora": True, "lora_rank": 4, "lora_alpha": 12, "loss_type": "ipo", "beta": 0.3, "recompute": True,
            "pairs_per_step": 2, "warmup_steps": 5, "max_seq_len": 512,
        }),
    ],
)  # fmt: skip
def test_each_trainers_file_gives_a_config_that_can_run(file, trainer, expected):
    with pytest.warns(UserWarning, match=f"read as a file of {trainer}:"):
        config = wb.load_config(file)
    assert_has(config, expected)
    assert len(make_plan(config).runs) == 1


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"train_dataset_path": "pairs.jsonl"},
         {"lora": False, "pairs_per_step": 8, "learning_rate": 5e-5, "num_train_epochs": 1, "max_seq_len": 4096}),
        ({"train_dataset_path": "pairs.jsonl", "stage": "DPO"},
         {"lora": True, "lora_rank": 8, "pairs_per_step": 8, "max_prompt_len": 2048, "save_steps": 500}),
        ({"train_dataset_path": "pairs.jsonl", "stage": "DPO", "recompute": True}, {"pairs_per_step": 1}),
        ({"dataset": "small_pairs", "dataset_dir": ".", "stage": "dpo"},
         {"lora": True, "learning_rate": 5e-5, "num_train_epochs": 3, "max_seq_len": 4096, "recompute": True}),
        ({"dataset_name": "pairs.jsonl", "use_peft": True},
         {"lora_rank": 16, "lora_alpha": 32, "lora_target_modules": ("q_proj", "v_proj"), "learning_rate": 1e-6,
          "num_train_epochs": 3, "max_seq_len": 2048, "recompute": True}),
        ({"dataset_mixer": {"pairs.jsonl": 1.0}}, {"learning_rate": 5e-5, "recompute": False, "max_prompt_len": 512}),
    ],
)  # fmt: skip
def test_a_key_that_is_left_out_has_its_trainers_default(values, expected):
    config, _ = read_launch_file({"model_name_or_path": "tiny-dense"} | values)
    assert_has(config, expected | {"seed": 42, "lr_scheduler_type": "linear"})


@pytest.mark.parametrize(
    ("file", "edits", "expected"),
    [
        # Ranks, and the batch that follows from them
        (FORMERS, {"expert_model_parallel_size": 4}, {"ranks": 8, "pairs_per_step": 4, "sharding": "stage1"}),
        (FORMERS, {"moe_token_dispatcher_type": "alltoall"}, {"dispatch": "alltoallv"}),
        (FORMERS, {"recompute_granularity": "full"}, {"recompute": True}),
        (FORMERS, {"recompute_granularity": "core_attn"}, {"recompute": True, "recompute_granularity": "core_attn"}),
        (FORMERS, {"sharding": "stage3", "sharding_parallel_size": 2}, {"sharding": "stage3"}),
        (
            FORMERS,
            {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2, "gradient_accumulation_steps": 4},
            {"virtual_pp_degree": 2},
        ),
        (NLP, {"sharding_parallel_degree": 2, "tensor_parallel_degree": 2}, {"ranks": 4, "pairs_per_step": 4}),
        (TRL, {"num_processes": 4}, {"ranks": 4, "pairs_per_step": 8}),
        *[
            (ERNIEKIT,
             {"model_name_or_path": "tiny-moe", "tensor_parallel_degree": 2, "sharding_parallel_degree": 4,
              "moe_group": group},
             {"ranks": 8, "expert_parallel_degree": degree})
            for group, degree in (("mp", 2), ("data", 4), ("world", 8), ("dummy", 1))
        ],
        # The schedule
        (NLP, {"warmup_ratio": 0.33}, {"warmup_steps": 6}),
        (TRL, {"warmup_ratio": 0.33}, {"warmup_steps": 7}),
        (TRL, {"warmup_ratio": None, "warmup_steps": 0.1}, {"warmup_steps": 2}),
        (TRL, {"warmup_steps": 3}, {"warmup_steps": 3}),
        (TRL, {"lr_scheduler_type": "constant"}, {"warmup_steps": 0}),
        (TRL, BY_EPOCHS | {"save_strategy": "epoch"}, {"warmup_steps": 15, "save_steps": 20}),
        (ERNIEKIT, {"lr_scheduler_type": "cosine", "min_lr": 2e-5}, {"lr_scheduler_type": "constant"}),
        (ERNIEKIT, {"logging_steps": 2}, {"eval_steps": 2}),
        # Adapters
        (ERNIEKIT, {"lora_alpha": 12, "rslora": True}, {"lora_alpha": 24}),
        (FORMERS, {"fine_tuning": "lora", "lora_alpha": 12}, {"lora_alpha": None, "lora_experts": True}),
        (FACTORY, {"use_rslora": True}, {"lora_alpha": 16}),
        (FACTORY, {"finetuning_type": "full"}, {"lora": False}),
        (FACTORY, {"model_name_or_path": "tiny-moe"}, {"lora_experts": False}),
        (FACTORY, {"model_name_or_path": "tiny-moe", "lora_target": "all"}, {"lora_experts": True}),
        (TRL, {"lora_target_modules": ["self_attn.o_proj", "w1", "kv_b_proj"]},
         {"lora_target_modules": ("o_proj", "gate_proj", "kv_b_proj")}),
        # Losses
        (FACTORY, {"pref_loss": "orpo"}, {"loss_type": "orpo", "pref_loss_ratio": 0.3}),
        (FACTORY, {"pref_ftx": 0.2}, {"sft_loss_ratio": 0.2}),
        (TRL, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}, {"loss_weights": (1, 0.5)}),
        (TRL, {"sync_ref_model": True, "ref_model_mixup_alpha": 1, "use_peft": False}, {"ref_model_update_steps": 512}),
        (NLP, {"dpo_beta": 0.4, "loss_type": "dpo"}, {"beta": 0.4, "loss_type": "sigmoid"}),
        # Data
        (ERNIEKIT, {"max_prompt_len": 250}, {"max_prompt_len": 246}),
        (ERNIEKIT, {"do_eval": False}, {"eval_data": None}),
        (FACTORY, {"val_size": 1}, {"eval_data": 0.5}),
        (TRL, {}, {"chat_template": "none"}),
        (TRL, {"dataset_name": "forty.jsonl"}, {"chat_template": "auto"}),
        (TRL, {"dataset_name": "a/b", "dataset_config": "c", "eval_strategy": "steps"},
         {"data": "a/b:c:train", "eval_data": "a/b:c:test"}),
        (TRL, {"dataset_mixer": {"a/b": 1.0}, "dataset_splits": ["train_prefs", "test_prefs"], "do_eval": True},
         {"data": "a/b:train_prefs", "eval_data": "a/b:test_prefs"}),
        (TRL, {"dataset_mixture": {"datasets": [{"id": "forty.jsonl"}], "test_split_size": 10}},
         {"data": "forty.jsonl", "eval_data": 0.25}),
        (TRL, {"datasets": [{"path": "json", "data_files": "forty.jsonl"}]}, {"data": "forty.jsonl"}),
    ],
)  # fmt: skip
def test_a_key_means_what_it_means_there(file, edits, expected):
    assert_has(read(file, edits)[0], expected)


def test_what_is_worked_out_follows_the_users_changes():
    config, notes = read(TRL, {"bf16": True}, ranks=4, max_steps=100, device="gpu", beta=0.5)
    assert_has(config, {"pairs_per_step": 8, "warmup_steps": 25, "dtype": "bfloat16", "beta": 0.5})
    assert "bf16" not in notes and "the batch size" not in notes


def test_a_revision_is_text_and_pins_the_model():
    Path("c.yaml").write_text(Path(FACTORY).read_text() + "model_revision: 1234e56\n")
    assert read("c.yaml", {"model_name_or_path": "owner/name"})[0].model == "owner/name@1234e56"


def test_llama_factorys_index_names_the_file_and_its_columns():
    columns = {"prompt": "question", "chosen": "good", "rejected": "bad"}
    entry = {"file_name": "../odd_columns.jsonl", "ranking": True, "columns": columns}
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps({"My-Pairs": entry}))
    config, _ = read(FACTORY, {"dataset": "My-Pairs", "dataset_dir": None})
    pair = read_pairs(config.data, config.columns).pairs[3]
    assert (pair.prompt_text, pair.chosen_text, pair.rejected_text) == ("Say 3", "3", "no")


@pytest.mark.parametrize(
    ("file", "edits", "note"),
    [
        (FACTORY, {"template": "qwen"}, "template='qwen': names one of LLaMA-Factory's templates"),
        (FACTORY, {"quantization_bit": 4}, "quantization_bit=4: the weights are not quantised"),
        (FACTORY, {"max_samples": 1}, "max_samples=1: all pairs are used"),
        (FACTORY, {"lora_target": "q_proj,lm_head"}, "these get none: lm_head"),
        (FACTORY, {"hf_hub_token": "hunter2"}, "hf_hub_token=…"),
        (FORMERS, {"dataloader_shuffle": False}, "dataloader_shuffle=False: the order of the pairs"),
        (FORMERS, {"context_parallel_size": 2}, "a sequence is not split"),
        (NLP, {"adam_beta2": 0.95}, "adam_beta2=0.95: the optimizer is AdamW"),
        (NLP, {"dispatch": "allgather"}, "is a setting of the workbench, not of PaddleNLP"),
        (NLP, {"save_stesp": 5}, "Did you mean 'save_steps'?"),
        (ERNIEKIT, {"lora": False}, "fine_tuning='LoRA' overrules it"),
        (TRL, {"lr_scheduler_type": "polynomial"}, "linear stands in for it"),
        (TRL, {"sync_ref_model": True}, "the reference stays fixed"),
        (TRL, {"dataset_mixture": {"datasets": [{"id": "a/b", "weight": 0.5}]}}, "takes a share of the pairs"),
        (TRL, {"dataset_mixture": {"datasets": [{"id": "a/b", "columns": ["chosen"]}]}}, "columns: not read"),
        (TRL, BY_EPOCHS | {"dataset_name": "elsewhere.jsonl"}, "so there is no warm-up; set `warmup_steps`"),
    ],
)
def test_what_is_lost_is_listed_with_its_reason(file, edits, note):
    assert note not in read(file, {})[1]
    assert note in read(file, edits)[1]


@pytest.mark.parametrize(
    ("file", "edits"),
    [
        (NLP, {"adam_beta2": "0.999", "fp16": "false", "context_parallel_degree": -1, "do_train": True}),
        (TRL, {"dataset_name": None, "datasets": [{"path": "pairs.jsonl"}], "optim": "adamw_torch"}),
        (FORMERS, {"tensor_parallel_degree": 2, "bf16": False}),
    ],
)
def test_what_changes_nothing_is_not_listed(file, edits):
    assert read(file, edits) == read(file, {})


def test_a_word_of_another_key_is_not_a_slip():
    assert (
        "factor=20: is not among the keys of PaddleFormers that the workbench knows\n"
        in read(FORMERS, {"factor": 20, "other": 1})[1]
    )


@pytest.mark.parametrize(
    ("file", "edits", "message"),
    [
        ("sft.yaml", {}, "stage='SFT'"),
        (FACTORY, {"stage": None}, "no stage, so LLaMA-Factory would run SFT"),
        (TRL, {"num_generations": 8}, "num_generations=8: belongs to reinforcement learning"),
        (FACTORY, {"finetuning_type": "freeze"}, "finetuning_type='freeze'"),
        (FACTORY, {"dataset": "small_pair"}, "Did you mean 'small_pairs'"),
        (FACTORY, {"dataset": "small_pairs,more"}, "names 2 data sets"),
        (FACTORY, {"dataset_dir": "nowhere"}, "Correct dataset_dir, or set `data`"),
        (FACTORY, {"pref_beta": -1}, "pref_beta=-1 gives beta=-1"),
        (TRL, {"dataset_mixer": {"a/b": 1, "a/c": 1}}, "names 2 data sets"),
        (TRL, {"lr_scheduler_type": "cosin"}, "Did you mean 'cosine'"),
        (FORMERS, {"tensor_parallel_degree": 4}, "is another name for tensor_parallel_degree=4"),
        (NLP, {"beta": 0.1, "dpo_beta": 0.2}, "is another name for beta=0.1"),
        (ERNIEKIT, {"batch_size": "two"}, "batch_size='two': should be a whole number"),
    ],
)
def test_what_cannot_be_meant_is_refused_by_name(file, edits, message):
    with pytest.raises(wb.InputError, match=message):
        read(file, edits)


@pytest.mark.parametrize("file", [ERNIEKIT, FACTORY, TRL])
def test_a_file_as_people_save_it(file):
    lines = [line.split(": ") for line in Path(file).read_text().splitlines()]
    text = "---\n" + "".join(f'{key.upper()}:\xa0"{value}"  # 注释\n' for key, value in lines)
    Path("saved.YAML").write_text(text, "utf-16", newline="\r\n")
    assert read("saved.YAML", {})[0] == read(file, {})[0]


def test_the_command_line_shows_what_is_lost():
    command = [sys.executable, "-m", "workbench", "export", FACTORY, "out", "--launch-file"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(Path("out/dpo_argument.json").read_text())["warmup_steps"] == 5
    assert done.stderr.startswith(f"Not carried over from {FACTORY}") and "template='llama3'" in done.stderr
