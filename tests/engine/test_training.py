"""Whole runs: learning, the reference, adapters, evaluation, and the layout of tokens."""

import json
import math

import numpy as np
import pytest

import workbench as wb
from support import assert_one_rank_gradient, finished, worst_error
from workbench.catalog.kernels import KERNEL_OF_TOGGLE, TOGGLES
from workbench.data.batches import pack
from workbench.data.tokens import Example

DENSE = {"model": "tiny-dense"}


def test_the_shared_prompt_row():
    batch = pack(
        [Example(*map(np.array, ([1, 10, 11], [20, 21, 22, 2], [30, 31, 2])), 0)], [0], share_prompt=True, packing=True
    )
    assert batch.tokens.ids.tolist() == [1, 10, 11, 20, 21, 22, 11, 30, 31]
    assert batch.tokens.positions.tolist() == [0, 1, 2, 3, 4, 5, 2, 3, 4]
    assert dict(zip(batch.targets.tolist(), batch.labels.tolist(), strict=True)) == {
        2: 20,
        3: 21,
        4: 22,
        5: 2,
        6: 30,
        7: 31,
        8: 2,
    }
    assert batch.spans.tolist() == [[0, 2, 0, 0], [2, 6, 0, 2], [6, 9, 0, 2]]


@pytest.mark.parametrize("model", ["tiny-dense", "tiny-moe"])
def test_presets_learn_the_builtin_pairs(model):
    run = finished(model=model, max_steps=10, pairs_per_step=8, eval_data=0.1, eval_steps=4)
    evaluation = run.table("evaluation")
    assert evaluation["step"].tolist() == [4, 8, 10]
    assert evaluation["loss"].iloc[-1] < 0.2
    assert evaluation["rewards/accuracies"].iloc[-1] > 0.9
    pairs = run.table("pairs")
    assert not set(pairs.query("split == 'train'")["origin"]) & set(pairs.query("split == 'held-out'")["origin"])


@pytest.mark.slow
@pytest.mark.parametrize("toggle", TOGGLES)
def test_each_toggle_changes_the_code_and_not_the_gradient(toggle):
    assert_one_rank_gradient(fused=False, hidden_dropout=0.1, **{toggle: True})
    off, on = (
        finished(fused=False, max_steps=1, pairs_per_step=1, **{toggle: value}).implementations
        for value in (False, True)
    )
    assert [name for name in on if on[name] != off[name]] == [toggle]


@pytest.mark.parametrize("share_prompt", [False, True])
@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_token_layouts(share_prompt, packing, fused):
    assert_one_rank_gradient(**DENSE, share_prompt=share_prompt, packing=packing, fused=fused)


def test_token_zero_is_an_ordinary_token():
    scores = wb.score(wb.Config(**DENSE, data=[{"prompt": "p", "chosen": "a\0\0\0b", "rejected": "ab"}])).iloc[0]
    assert scores["chosen_tokens"] == scores["rejected_tokens"] + 3
    assert scores["chosen_logp"] < scores["rejected_logp"] - 3 * 4


def test_dropout_is_on_for_the_policy_alone():
    noisy, quiet = (finished(**DENSE, hidden_dropout=p, max_steps=1).steps.iloc[0] for p in (0.3, 0.0))
    assert abs(noisy["logps/chosen"] - quiet["logps/chosen"]) > 0.01
    assert noisy["logps/chosen"] - noisy["rewards/chosen"] / 0.1 == pytest.approx(quiet["logps/chosen"], abs=1e-3)


def test_lora_gradient_is_the_full_gradient_projected():
    """With B at 0, dB = scale * dW @ A.T."""
    from workbench.weights.pieces import Piece
    from workbench.weights.stored import draw

    name, base = "model.layers.2.mlp.up_proj", wb.Config(**DENSE, pairs_per_step=3)
    adapted = wb.gradients(
        base.replace(lora=True, lora_rank=4, lora_alpha=12, lora_target_modules=["up_proj", "k_proj"])
    )
    assert len(adapted) == 4 * 2 * 2
    down = draw(Piece.whole(f"{name}.lora_A.weight", 4, 128), None, 0)
    want = 3 * wb.gradients(base)[f"{name}.weight"] @ down.T
    assert worst_error({name: adapted[f"{name}.lora_B.weight"]}, {name: want})[0] < 1e-4


def test_with_lora_the_reference_is_the_model_without_adapters():
    steps = finished(
        **DENSE, lora=True, data=[{"prompt": "p", "chosen": "yes", "rejected": "no"}], pairs_per_step=1
    ).steps
    assert steps["rewards/margins"][2] > 0.01
    np.testing.assert_allclose(
        steps["logps/chosen"] - steps["rewards/chosen"] / 0.1, steps["logps/chosen"][0], atol=1e-4
    )


def test_the_reference_is_updated_by_optimizer_steps():
    losses = finished(**DENSE, ref_model_update_steps=2, micro_batches=3, max_steps=5).steps["loss"]
    assert [loss == pytest.approx(math.log(2), abs=1e-6) for loss in losses] == [True, False, True, False, True]


def test_evaluation_is_against_the_reference_that_was_trained_against():
    run = finished(**DENSE, ref_model_update_steps=2, max_steps=2, eval_data=0.03)
    assert run.table("evaluation")["rewards/margins"][0] > 0.1


def test_epochs_take_every_pair_and_reshuffle():
    data = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(7)]
    seen = finished(**DENSE, data=data, num_train_epochs=2, max_steps=None).table("pairs")["origin"].tolist()
    assert len(seen) == 14 and len(set(seen[:7])) == len(set(seen[7:])) == 7
    assert seen[:7] != seen[7:]


@pytest.mark.slow
def test_reference_values_are_cached_by_all_that_decides_them(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    file = tmp_path / "pairs.jsonl"

    def write(reply):
        file.write_text(
            "\n".join(json.dumps({"prompt": f"Tell me {n}.", "chosen": reply, "rejected": "Never."}) for n in range(4))
        )

    def entries_after(**changes):
        settings = {**DENSE, "data": file, "shuffle": False, **changes}
        cached = finished(**settings, precompute_reference=True)
        np.testing.assert_allclose(cached.steps["loss"], finished(**settings).steps["loss"], atol=1e-5)
        assert cached.table("phases")["reference"].sum() == 0
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache" / "reference").iterdir()}

    write("Gladly, here.")
    first = entries_after()
    assert entries_after(beta=0.3, fused=False) == first
    changes = [
        {"max_seq_len": 20},
        {"chat_template": "none"},
        {"seed": 1},
        {"model_overrides": {"num_hidden_layers": 2}},
    ]
    assert [len(entries_after(**change)) for change in changes] == [2, 3, 4, 5]
    write("Gladly, there")
    assert len(entries_after()) == 6


def test_time_by_operator_names_every_kernel():
    operators = finished(ranks=2, profile_operators=True, max_steps=1).table("operators")
    assert set(operators["operator"]) == {*KERNEL_OF_TOGGLE.values(), "other", "communication"}
    assert set(operators.query("operator == 'attention'")["direction"]) == {"forward", "backward"}


@pytest.mark.slow
def test_a_small_run_after_a_large_one_reports_its_own_memory():
    wb.shutdown()
    small = {**DENSE, "max_steps": 2}
    fresh = finished(**small).peak_memory_bytes
    large = finished(**small, model_overrides={"hidden_size": 768, "intermediate_size": 2048}).peak_memory_bytes
    assert large > 1.5 * fresh
    assert finished(**small).peak_memory_bytes == pytest.approx(fresh, rel=0.1)
