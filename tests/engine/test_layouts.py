"""However a step is split, its gradient and its losses are those of one rank."""

import math

import numpy as np
import pytest

import workbench as wb
from support import assert_one_rank_gradient, finished, one_rank_twin, sent
from workbench import rules
from workbench.parallel.schedule import one_forward_one_backward
from workbench.topology.grid import Grid

TENSOR, PIPELINE = {"tensor_parallel_degree": 2}, {"pipeline_parallel_degree": 2, "micro_batches": 3}
SEQUENCE, SHARDED = TENSOR | {"sequence_parallel": True}, {"sharding": "stage1"}
TIED = {"model_overrides": {"tie_word_embeddings": True, "vocab_size": 263}}

LAYOUTS = {
    "data": {"ranks": 2},
    "sharded": {"ranks": 2, **SHARDED},
    "tensor": {"ranks": 2, **TENSOR},
    "sequence": {"ranks": 2, **SEQUENCE},
    "pipeline": {"ranks": 2, **PIPELINE},
    "uneven stages": {"ranks": 3, "pipeline_parallel_degree": 3, "micro_batches": 2},
    "tensor 4": {"ranks": 4, "tensor_parallel_degree": 4},
    "tensor+data": {"ranks": 4, **TENSOR},
    "tensor+sharded": {"ranks": 4, **TENSOR, **SHARDED},
    "sequence+data": {"ranks": 4, **SEQUENCE},
    "sequence+sharded": {"ranks": 4, **SEQUENCE, **SHARDED},
    "pipeline+data": {"ranks": 4, **PIPELINE},
    "pipeline+sharded": {"ranks": 4, **PIPELINE, **SHARDED},
    "tensor+pipeline": {"ranks": 4, **TENSOR, **PIPELINE},
    "sequence+pipeline": {"ranks": 4, **SEQUENCE, **PIPELINE},
}
_losses = {}


def assert_like_one_rank(**settings):
    assert_one_rank_gradient(**settings)
    twin = one_rank_twin(wb.Config(**settings))
    if repr(twin) not in _losses:
        _losses[repr(twin)] = finished(**twin, fused=False).steps
    got, want = finished(**settings).steps, _losses[repr(twin)]
    np.testing.assert_allclose(got["loss"], want["loss"], atol=2e-5)
    np.testing.assert_allclose(got["grad_norm"], want["grad_norm"], rtol=2e-4)
    assert got["loss"][0] == pytest.approx(math.log(2), abs=1e-6)
    assert got["rewards/margins"][0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param(model, name, marks=[pytest.mark.exhaustive] * (model == "tiny-dense" and layout["ranks"] == 4))
        for name, layout in LAYOUTS.items()
        for model in ("tiny-dense", "tiny-moe")
    ],
)
def test_each_axis_and_each_pair(model, layout):
    """On tiny-moe, experts are spread over every stage as well."""
    assert_like_one_rank(model=model, **LAYOUTS[layout])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["sharded", "tensor", "sequence+sharded", "pipeline+data"])
def test_with_replicated_experts(layout):
    assert_like_one_rank(
        **LAYOUTS[layout], expert_parallel_degree=max(1, LAYOUTS[layout]["ranks"] // 2 - ("pipe" in layout))
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", [pytest.param("tiny-dense", marks=pytest.mark.exhaustive), "tiny-moe"])
def test_all_axes_on_eight_ranks(model):
    experts = {"expert_parallel_degree": 2} if model == "tiny-moe" else {}
    assert_like_one_rank(model=model, ranks=8, **SEQUENCE, **PIPELINE, **experts)


EXTRAS = {
    "tied, uneven vocabulary": TIED,
    "plain kernels": TIED | {"fused": False},
    "lora": {"lora": True, "warmup_steps": 1},
    "recompute and dropout": {"recompute": True, "hidden_dropout": 0.2, "router_aux_loss_coef": 0.3},
    "overlap": {"dual_batch_overlap": True, "recompute": True, "dispatch": "alltoallv_dedup"},
    "paired": {"overlap": "paired", "recompute": True, "router_aux_loss_coef": 0.3, **TIED},
    "padded rows": {
        "packing": False,
        "share_prompt": False,
        "dispatch": "allgather",
        "router_aux_loss_coef": 0.3,
        "hidden_dropout": 0.2,
    },
    "one pair": {"pairs_per_step": 1, "dispatch": "alltoall_padded"},
    "coupled loss": {"loss_type": ["kto_pair", "aot"], "precompute_reference": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("layout", ["sequence+sharded", "tensor+pipeline"])
def test_layouts_compose_with_the_rest(layout, extra):
    assert_one_rank_gradient(**LAYOUTS[layout], **EXTRAS[extra])


@pytest.mark.parametrize("layout", ["tensor", "sequence"])
def test_gathered_logits(layout):
    assert_one_rank_gradient(**LAYOUTS[layout], **TIED, tensor_parallel_output=False)


@pytest.mark.parametrize("layout", ["tensor", "sequence+sharded", "pipeline"])
def test_both_adapter_halves_are_reduced(layout):
    """A's gradient is 0 until B has moved, so this takes parity's second step."""
    base = wb.Config(lora=True, max_steps=2, pairs_per_step=5, rounds=0)
    row = wb.ablate([base, base.replace(**LAYOUTS[layout])]).comparisons[1]
    assert row.parity.verdict == "same", row.parity
    assert np.abs(row.run.arrays["gradient 2"]).sum(axis=1).min() > 0


@pytest.mark.parametrize("micro_batches", [2, 3])
@pytest.mark.parametrize("loss", ["sigmoid", "orpo", "aot_unpaired"])
def test_seven_pairs_in_any_number_of_micro_batches(micro_batches, loss):
    assert_one_rank_gradient(model="tiny-dense", pairs_per_step=7, micro_batches=micro_batches, loss_type=loss)


def test_label_smoothing_with_the_fused_head():
    assert_one_rank_gradient(model="tiny-dense", label_smoothing=0.2, use_fused_head_and_loss_fn=True)


@pytest.mark.slow
def test_token_accuracy_looks_across_vocabulary_shards():
    settings = {"model": "tiny-dense", "loss_type": "sft", "eval_data": 0.05, "max_steps": 6, "learning_rate": 3e-3}
    one = finished(**settings).table("evaluation")["token_accuracy"][0]
    assert 0.05 < one < 1
    split = finished(**settings, ranks=4, tensor_parallel_degree=4)
    assert split.table("evaluation")["token_accuracy"][0] == pytest.approx(one)


@pytest.mark.slow
def test_partial_send_divides_the_stage_bytes_by_the_tensor_degree():
    whole, partial = (finished(**LAYOUTS["tensor+pipeline"], partial_send_recv=on, max_steps=1) for on in (False, True))
    assert sent(whole, purpose="pipeline") == 2 * sent(partial, purpose="pipeline") > 0
    assert whole.steps["grad_norm"][0] == partial.steps["grad_norm"][0]


@pytest.mark.slow
def test_partial_send_is_turned_off_under_sequence_parallelism_and_would_be_wrong(monkeypatch):
    config = wb.Config(**LAYOUTS["sequence+pipeline"], model="tiny-dense", partial_send_recv=True, max_steps=2)
    ruled = wb.run(config)
    assert ruled.config["partial_send_recv"] is False
    assert "partial_send_recv is off" in ruled.notices[0]

    def past_the_rule(given):
        resolved = rules.resolve(given)
        return rules.Resolved(**vars(resolved) | {"config": resolved.config.replace(partial_send_recv=True)})

    monkeypatch.setattr("workbench.runner.plan.resolve", past_the_rule)
    assert wb.Study([ruled, wb.run(config)]).comparisons[1].parity.verdict == "differs"


def test_sharding_trades_half_the_gradient_bytes_for_parameters():
    plain, sharded = (finished(model="tiny-dense", ranks=2, max_steps=1, sharding=s) for s in ("none", "stage1"))
    assert (
        sent(sharded, purpose="gradients")
        == sent(sharded, purpose="parameters")
        == sent(plain, purpose="gradients") / 2
    )


def test_one_forward_one_backward_keeps_few_batches_in_flight():
    def order(stage, stages, paired):
        turns = one_forward_one_backward(stage, stages, 4, paired=paired)
        return " ".join("".join(f"{k[0]}{n}" for k, n in turn._asdict().items() if n is not None) for turn in turns)

    for paired in (False, True):
        stages = [order(stage, 3, paired) for stage in range(3)]
        assert stages == ["f0 f1 f2 b0 f3 b1 b2 b3", "f0 f1 b0 f2 b1 f3 b2 b3", "f0 b0 f1 b1 f2 b2 f3 b3"]
    assert order(0, 1, paired=True) == "f0 f1b0 f2b1 f3b2 b3"


def test_grid_groups():
    grid = Grid(8, tensor=2, pipeline=2, expert=2)
    found = {axis: grid.group(axis, 5) for axis in ("tensor", "data", "pipeline", "expert", "replicas", "ends")}
    assert found == {
        "tensor": (4, 5),
        "data": (5, 7),
        "pipeline": (1, 5),
        "expert": (4, 5),
        "replicas": (5, 7),
        "ends": (1, 3, 5, 7),
    }
