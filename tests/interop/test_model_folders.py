"""Folders as other tools leave them score as the model that they hold, and an export keeps what they came with."""

import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import workbench as wb
from support import CASES, finished
from workbench.data.tokens import load_tokenizer

PAIRS = str(CASES / "pairs.jsonl")
ONE_STEP = {"data": PAIRS, "max_steps": 1, "save_steps": 1, "pairs_per_step": 2, "learning_rate": 3e-3}
EOS, USER = 257, 258


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    small = {**ONE_STEP, "model_overrides": {"num_hidden_layers": 2}, "output_dir": root / "runs"}
    wb.export(finished(**small, model="tiny-moe"), root / "moe")
    base = wb.export(finished(**small, model="tiny-dense"), root / "base")
    adapted = finished(**ONE_STEP, model=base, lora=True, output_dir=root / "runs")
    wb.export(adapted, root / "adapter", merge_lora=False)
    return root


def copy_of(folder, file="config.json", **changes):
    copy = shutil.copytree(folder, Path(folder.name)).resolve()
    if changes:
        (copy / file).write_text(json.dumps(read(copy / file) | changes))
    return copy


def read(path):
    return json.loads(path.read_text())


def scores(folder, **settings):
    return wb.score(wb.Config(model=folder, data=PAIRS, **settings))[["chosen_logp", "rejected_logp"]].values


def assert_same_scores(folder, original):
    np.testing.assert_allclose(scores(folder), scores(original), rtol=0, atol=1e-4)


def test_a_head_that_differs_from_tied_embeddings_is_used(built):
    with pytest.warns(UserWarning, match="lm_head differs from its embeddings"):
        assert_same_scores(copy_of(built / "base", tie_word_embeddings=True), built / "base")


def test_a_head_that_equals_the_embeddings_stays_tied(built):
    folder = copy_of(built / "base", tie_word_embeddings=True)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    run = finished(**ONE_STEP, model=folder)
    assert "lm_head.weight" not in run.parameters and not any("lm_head" in notice for notice in run.notices)


def test_an_adapter_without_a_tokenizer_has_its_bases(built):
    Path("bare").mkdir()
    for file in (built / "adapter").glob("adapter_*"):
        shutil.copy(file, "bare")
    assert_same_scores("bare", built / "adapter")
    assert np.abs(scores("bare") - scores(built / "base")).max() > 0.1


def test_mistral_without_a_window_is_llama(built):
    keys = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": None}
    assert_same_scores(copy_of(built / "base", **keys), built / "base")


def test_stacked_experts(built):
    folder = copy_of(built / "moe")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for layer in range(2):
        stem = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            np.stack([tensors.pop(f"{stem}.{expert}.{name}_proj.weight") for expert in range(24)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{stem}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{stem}.down_proj": down}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert_same_scores(folder, built / "moe")


@pytest.mark.parametrize("merge_lora", [True, False])
def test_an_export_keeps_the_generation_config_of_an_adapters_base(built, merge_lora):
    base = copy_of(built / "base")
    original = shutil.copy(CASES / "c14_generation_config.json", base / "generation_config.json")
    adapter = copy_of(built / "adapter", "adapter_config.json", base_model_name_or_path=str(base))
    (adapter / "generation_config.json").unlink()
    folder = wb.export(finished(**ONE_STEP, model=adapter, lora=True), "out", merge_lora=merge_lora)
    for holder in [folder] if merge_lora else [folder, folder / "base"]:
        assert read(holder / "generation_config.json") == read(original)


def test_an_export_stops_at_the_token_that_replies_were_trained_to_end_in(built):
    run = finished(**ONE_STEP, model=built / "base", chat_template=str(CASES / "c14_other_stop.jinja"))
    folder = wb.export(run, "out")
    for file in ("generation_config.json", "config.json"):
        assert read(folder / file)["eos_token_id"] == [EOS, USER]


def test_an_export_keeps_each_named_template(built):
    named = str(CASES / "c15_named_templates.json")
    folder = wb.export(finished(**ONE_STEP, model=built / "base", chat_template=named), "out")
    assert load_tokenizer(folder).chats.keys() == {"default", "tool_use"}
    assert load_tokenizer(folder).template == load_tokenizer(None, named).template


@pytest.mark.slow
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_files_get_the_users_usual_permissions(umask):
    wb.shutdown()  # ranks take their umask when they start
    before = os.umask(umask)
    try:
        wb.export(finished(**ONE_STEP, model="tiny-dense", lora=True, output_dir="study"), "out", merge_lora=False)
    finally:
        os.umask(before)
        wb.shutdown()
    for path in Path().rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask, path
