"""Training in bfloat16: its gradients, its bytes, and its place in a study."""

import numpy as np
import pytest

import workbench as wb
from support import finished, one_rank_twin, sent
from workbench.catalog.dispatchers import DISPATCHERS

NARROW = {"dtype": "bfloat16"}


def distance(got, want):
    """Over all weights."""
    return np.sqrt(
        sum(np.sum((got[name] - want[name]) ** 2) for name in want) / sum(np.sum(w**2) for w in want.values())
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model": "tiny-dense"},
        {"model": "tiny-dense", "lora": True, "ranks": 2, "sharding": "stage1", "recompute": True},
        {"model": "tiny-dense", "ranks": 2, "tensor_parallel_degree": 2, "tensor_parallel_output": False},
        {"model": "tiny-dense", "ranks": 2, "tensor_parallel_degree": 2, "backend": "paddle"},
        {"model": "tiny-dense", "ranks": 2, "pipeline_parallel_degree": 2, "micro_batches": 2},
        {"ranks": 2, "tensor_parallel_degree": 2, "sequence_parallel": True},
        {"ranks": 2, "dispatch": "allgather", "backend": "paddle"},
        *({"ranks": 2, "dispatch": name, "overlap": "paired"} for name in DISPATCHERS),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_the_gradient_is_near_the_plain_twins_and_float32s(settings):
    config = wb.Config(**NARROW, pairs_per_step=5, **settings)
    twin = wb.Config(**one_rank_twin(config), fused=False)
    got = wb.gradients(config)
    assert distance(got, wb.gradients(twin)) < 2e-2
    assert 1e-3 < distance(got, wb.gradients(twin.replace(dtype="float32"))) < 4e-2


@pytest.mark.slow
def test_activations_travel_in_half_the_bytes_and_gradients_whole():
    settings = {"ranks": 4, "tensor_parallel_degree": 2, "pipeline_parallel_degree": 2, "dispatch": "allgather"}
    wide, narrow = (finished(**settings, max_steps=1, dtype=dtype) for dtype in ("float32", "bfloat16"))
    for purpose in ("dispatch", "combine", "pipeline"):
        assert sent(wide, purpose=purpose) == 2 * sent(narrow, purpose=purpose) > 0
    assert sent(wide, purpose="gradients") == sent(narrow, purpose="gradients") > 0


def test_updates_too_small_for_bfloat16_add_up_in_the_master_weights():
    wide, narrow = (finished(model="tiny-dense", learning_rate=1e-6, dtype=dtype) for dtype in ("float32", "bfloat16"))
    moved = [np.linalg.norm(run.arrays["weights after 3"]) for run in (wide, narrow)]
    assert moved[1] == pytest.approx(moved[0], rel=0.05)
    assert narrow.steps["loss"][0] == pytest.approx(np.log(2))


@pytest.mark.slow
def test_dtype_is_an_axis_with_a_speed_up_bytes_and_a_distance():
    base = wb.Config(ranks=2, max_steps=2, pairs_per_step=5, rounds=0, dispatch="allgather")
    study = wb.ablate(base, dtype=["float32", "bfloat16"], overlap=["none", "paired"])
    wide, _, narrow, narrow_paired = study.comparisons
    assert (narrow.baseline, narrow_paired.baseline) == (wide.run, narrow.run)
    assert narrow.speedup and narrow_paired.parity.verdict == "same"
    true = distance(wb.gradients(base.replace(**NARROW)), wb.gradients(base))
    assert (narrow.parity.verdict, narrow.parity.error) == ("not comparable", pytest.approx(true, rel=0.2))
    assert study.table()["parity_error"].iloc[2] == narrow.parity.error
    (sentence,) = (line for line in study.findings() if "away from that in float32" in line)
    assert "fewer bytes" in sentence and f"{100 * narrow.parity.error:.2g}%" in sentence
    assert "bfloat16" in narrow.run.implementations["use_fused_linear"]
    assert "bfloat16" not in narrow.run.implementations["use_flash_attention"]


def test_a_dispatch_sweep_over_both_types():
    sweep = wb.sweep_dispatch(dtype=["float32", "bfloat16"], top_k=2, tokens=48, hidden=32, rounds=5)
    wide, narrow = (rows.reset_index() for _, rows in sweep.table.groupby("dtype", sort=False))
    for column in ("bytes_sent", "formula_bytes"):
        assert wide[column].tolist() == pytest.approx((2 * narrow[column]).tolist(), abs=2)
    assert "number type" in sweep.figure().get_label()
