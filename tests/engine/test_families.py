"""What only some families have, under every dispatcher, kernel and layout, against one plain rank and the forecast."""

import itertools

import numpy as np
import pytest

import workbench as wb
from engine.test_checkpoints import BASE, saved, state
from engine.test_layouts import EXTRAS, LAYOUTS
from forecasting.test_bytes import assert_exact
from support import assert_one_rank_gradient, finished
from workbench import rules
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.catalog.families import FAMILIES
from workbench.catalog.kernels import TOGGLES
from workbench.weights.checkpoints import Checkpoint

PRESETS = {
    family.preset: family for family in FAMILIES.values() if family.preset not in (None, "tiny-dense", "tiny-moe")
}
WITH_EXPERTS = [name for name, family in PRESETS.items() if family.has_experts]
ON_EXPERTS = {"lora": True, "lora_experts": True}


def sampled(presets, options):
    """Every preset with every option. CI takes each preset and each option at least once."""
    presets, options = list(presets), list(options)
    count = max(len(presets), len(options))
    in_ci = {(presets[i % len(presets)], options[i % len(options)]) for i in range(count)}
    return [
        pytest.param(*pair, marks=() if pair in in_ci else pytest.mark.exhaustive)
        for pair in itertools.product(presets, options)
    ]


def assert_gradient_and_ledger(preset, **settings):
    assert_one_rank_gradient(model=preset, **settings)
    assert_exact(preset, **settings, record_routing=preset in [*WITH_EXPERTS, "tiny-moe"] or None)


@pytest.mark.parametrize(("preset", "dispatch"), sampled(WITH_EXPERTS, DISPATCHERS))
def test_each_dispatcher(preset, dispatch):
    assert_gradient_and_ledger(preset, ranks=2, dispatch=dispatch, dual_batch_overlap=True, router_aux_loss_coef=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "layout"), sampled(PRESETS, ["tensor+sharded", "sequence+pipeline", "tensor 4"]))
def test_each_layout(preset, layout):
    assert_gradient_and_ledger(preset, **LAYOUTS[layout])


@pytest.mark.parametrize(("preset", "toggle"), sampled(PRESETS, TOGGLES))
def test_each_kernel_alone(preset, toggle):
    if toggle == "use_fused_moe_permute" and preset not in WITH_EXPERTS:
        preset = WITH_EXPERTS[0]
    assert_one_rank_gradient(model=preset, fused=False, **{toggle: True})


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "extra"), sampled(WITH_EXPERTS, ["lora", "overlap", "padded rows", "one pair"]))
def test_the_other_options_on_split_tensors(preset, extra):
    assert_gradient_and_ledger(preset, **LAYOUTS["sequence+sharded"], **EXTRAS[extra])


@pytest.mark.parametrize("layout", ["tensor+sharded", "sequence"])
def test_biases_on_split_inputs_are_added_once(layout):
    """A preset's biases start at 0, so this takes parity's second step."""
    biased = {"model_overrides": {"use_bias": True}}
    base = wb.Config(model="tiny-ernie", **biased, max_steps=2, pairs_per_step=5, rounds=0)
    assert wb.ablate([base, base.replace(**LAYOUTS[layout])]).comparisons[1].parity.verdict == "same"
    assert_exact("tiny-ernie", **biased, **LAYOUTS[layout])


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_resumes_bit_for_bit(preset):
    settings = {**BASE, "model": preset, "ranks": 2, "max_steps": 3, "save_steps": 2, "ref_model_update_steps": 1}
    whole = finished(**settings)
    resumed = finished(**settings, resume_from_checkpoint=saved(whole, 2))
    np.testing.assert_equal(state(saved(resumed, 3)), state(saved(whole, 3)))
    assert not any("correction_bias" in key for key in state(saved(whole, 3)))


def test_a_token_keeps_to_its_best_groups():
    run = finished(model="tiny-deepseek-v3", model_overrides={"num_experts_per_tok": 6}, record_routing=True)
    groups = run.arrays["routing"][:, 3:] // 6  # 24 experts in 4 groups
    assert max(len(set(row)) for row in groups.tolist()) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"ranks": 2},
        {"ranks": 2, "dispatch": "allgather", "fused": False, "lora_target_modules": "up_proj"},
        {**LAYOUTS["sequence+sharded"], "expert_parallel_degree": 2, "dispatch": "alltoall_padded", "recompute": True},
    ],
    ids=str,
)
def test_adapters_on_routed_experts(settings):
    """A's gradient is 0 until B has moved, so this takes parity's second step."""
    targets = settings.get("lora_target_modules")
    base = wb.Config(**ON_EXPERTS, lora_target_modules=targets, max_steps=2, pairs_per_step=5, rounds=0, fused=False)
    row = wb.ablate([base, base.replace(**{"fused": True} | settings)]).comparisons[1]
    assert row.parity.verdict == "same", row.parity
    moved = dict(zip(row.run.parameters, np.abs(row.run.arrays["gradient 2"]).sum(axis=1), strict=True))
    assert moved["model.layers.0.mlp.experts.23.up_proj.lora_A.weight"] > 0
    assert_exact(**ON_EXPERTS, **settings)


def test_an_experts_adapter_has_the_gradient_that_its_weights_implies():
    """With W + s B A and B = 0, the gradient of B is s (dW) Aᵀ."""
    whole = wb.gradients(wb.Config(model="tiny-olmoe"))
    config = wb.Config(model="tiny-olmoe", **ON_EXPERTS, ranks=2)
    run = finished(**config.given(), max_steps=1, save_steps=1)
    checkpoint = Checkpoint.find(saved(run, 1))
    gradients = wb.gradients(config)
    names = [key.removesuffix(".weight") for key in whole if ".layers.1.mlp.experts." in key]
    assert sum(whole[f"{name}.weight"].any() for name in names) > len(names) / 2  # the others got no token
    for name in names:
        expected = 2 * whole[f"{name}.weight"] @ checkpoint.whole("weight", f"{name}.lora_A.weight").T
        assert np.linalg.norm(gradients[f"{name}.lora_B.weight"] - expected) <= 1e-4 * np.linalg.norm(expected)


def test_adapters_go_to_all_of_latent_attention_unless_named():
    latent = wb.Config(model="tiny-deepseek-v3", lora=True)
    adapted = {name.split(".")[-3] for name in wb.gradients(latent)}
    assert adapted >= {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"}
    assert "no v_proj to adapt" in rules.resolve(latent.replace(lora_target_modules="o_proj v_proj")).notices[0]
    with pytest.raises(wb.ConfigError, match="names none of the model's q_a_proj"):
        rules.resolve(latent.replace(lora_target_modules="q_proj v_proj"))
