"""Every row of the catalog works by itself: these tests need no edit when one is added."""

from typing import get_args

import pytest

import workbench as wb
from forecasting.test_bytes import assert_exact
from support import assert_one_rank_gradient
from workbench.catalog.cost import Work
from workbench.catalog.families import FAMILIES, PRESETS, TINY
from workbench.catalog.kernels import KERNEL_OF_TOGGLE
from workbench.forecasting.hardware import Rates
from workbench.weights.describe import config_json, read_architecture


def tiny(family):
    return {"model": "tiny-dense", "model_overrides": {"model_type": family, **FAMILIES[family].tiny}}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_reads_back_what_it_writes(family):
    model = read_architecture({**TINY, **tiny(family)["model_overrides"]}, {}, family)
    assert read_architecture(config_json(model), {}, family) == model
    assert bool(model.experts) == FAMILIES[family].has_experts


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_split_and_fused_gives_one_plain_ranks_gradient(family):
    assert_one_rank_gradient(**tiny(family), ranks=2, tensor_parallel_degree=2, sequence_parallel=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_forecast_has_its_real_ledger(family):
    assert_exact(**tiny(family), ranks=2, record_routing=FAMILIES[family].has_experts or None)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_is_offered_and_trains(preset):
    assert preset in wb.Config.choices("model")
    assert wb.run(wb.Config(model=preset, max_steps=1, pairs_per_step=1)).status == "ok"


@pytest.mark.parametrize("toggle", KERNEL_OF_TOGGLE)
def test_a_kernel_alone_gives_the_plain_gradient_and_shortens_the_forecast(toggle):
    assert_one_rank_gradient(fused=False, **{toggle: True})
    plain, fused = wb.forecast(wb.Config(fused=False), {toggle: [False, True]})
    assert fused.steps["seconds"].sum() < plain.steps["seconds"].sum()


def test_a_profile_has_a_rate_for_every_kind_of_work():
    assert tuple(Rates.model_fields) == (*get_args(Work), "shapes")
