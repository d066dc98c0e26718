"""The native trainer against PaddleNLP's own DPOTrainer."""

import numpy as np
import pytest

import workbench as wb
from workbench.catalog.losses import PADDLENLP_LOSSES
from workbench.results.parity import compare
from workbench.rules import resolve

WITH_TOKEN_0 = [{"prompt": f"Say {n}", "chosen": f"\0{n}\0\0!", "rejected": f"no\0{n}"} for n in range(8)]
SETTINGS = {
    "dense": {"model": "tiny-dense"},
    "moe": {"model": "tiny-moe", "max_steps": 2, "data": WITH_TOKEN_0},
    "token 0, padded, every option": {
        "model": "tiny-dense", "data": WITH_TOKEN_0, "packing": False, "sft_loss_ratio": 0.5,
        "warmup_steps": 1, "lr_scheduler_type": "cosine", "weight_decay": 0.1, "ref_model_update_steps": 2,
        "label_smoothing": 0.1, "pref_loss_ratio": 0.7, "fuse_attention_qkv": False, "recompute": True,
    },
}  # fmt: skip
SLOW_SETTINGS = {loss: {"model": "tiny-dense", "loss_type": loss} for loss in PADDLENLP_LOSSES} | {
    "moe in full": {"model": "tiny-moe"},
    "mixtral": {
        "model": "tiny-dense",
        "model_overrides": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    },
    "reference-free": {"model": "tiny-dense", "reference_free": True, "warmup_steps": 2, "max_grad_norm": 0},
}


def both(settings, folder):
    """Each trainer's runs in one go, so that its worker starts once."""
    configs = [wb.Config(**{"max_steps": 5, "pairs_per_step": 2} | values) for values in settings.values()]
    runs = [
        [wb.run(config.replace(trainer=trainer, output_dir=folder)) for config in configs]
        for trainer in ("native", "paddlenlp")
    ]
    wb.shutdown()
    return dict(zip(settings, zip(*runs, strict=True), strict=True))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return both(SETTINGS, tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def slow_runs(tmp_path_factory):
    return both(SLOW_SETTINGS, tmp_path_factory.mktemp("runs"))


def assert_agree(native, stock):
    assert (native.error, stock.error) == (None, None)
    assert stock.implementations["trainer"].startswith("PaddleNLP 3")
    for column in ("loss", "learning_rate", "tokens", "logps/chosen", "logps/rejected"):
        np.testing.assert_allclose(stock.steps[column], native.steps[column], rtol=2e-4, err_msg=column)
    np.testing.assert_allclose(stock.steps["grad_norm"], native.steps["grad_norm"], rtol=2e-3)
    np.testing.assert_allclose(stock.steps["rewards/margins"], native.steps["rewards/margins"], atol=2e-3)
    parity = compare(native, stock)
    assert parity.verdict == "same", parity.reason


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_trainers_agree(runs, name):
    assert_agree(*runs[name])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SLOW_SETTINGS)
def test_trainers_agree_on_every_loss(slow_runs, name):
    assert_agree(*slow_runs[name])


def test_phases_fill_the_step(runs):
    stock = runs["dense"][1]
    phases = stock.table("phases")[["reference", "forward", "backward", "optimizer"]]
    assert (phases > 0).all(axis=None)
    np.testing.assert_allclose(phases.sum(axis=1), stock.steps["seconds"], rtol=1e-6)


@pytest.mark.slow
def test_it_is_timed_in_rounds_like_any_row():
    config = wb.Config(model="tiny-dense", data=WITH_TOKEN_0, max_steps=2, pairs_per_step=2, rounds=5)
    row = wb.ablate(config, trainer=["native", "paddlenlp"]).table().iloc[1]
    assert row["parity"] == "same"
    assert row["speedup_low"] < row["speedup"] < row["speedup_high"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"ranks": 2}, "NCCL"),
        ({"loss_type": "robust"}, "PaddleNLP has one of"),
        ({"use_fused_rope": True}, "on CPU"),
        ({"model_overrides.norm_topk_prob": True}, "ignores norm_topk_prob"),
        ({"model_overrides.tie_word_embeddings": True}, "ignores tie_word_embeddings"),
        ({"model_overrides.decoder_sparse_step": 2}, "every layer"),
        ({"model_overrides.head_dim": 32}, "ignores head_dim"),
        ({"model_overrides.model_type": "qwen3_moe"}, "has no qwen3_moe"),
    ],
)
def test_what_it_cannot_do_is_refused(values, message):
    with pytest.raises(wb.ConfigError, match=message):
        resolve(wb.Config(trainer="paddlenlp", **values))
