"""Stages 2 and 3, virtual stages and partial recomputation: one rank's model, in less memory."""

import itertools

import pytest

import workbench as wb
from support import assert_one_rank_gradient, finished, one_rank_twin, sent
from workbench.parallel.schedule import Trip, one_forward_one_backward, trips
from workbench.results import parity

DENSE = {"model": "tiny-dense"}
TIED = {"model_overrides": {"tie_word_embeddings": True}}
VIRTUAL = {"pipeline_parallel_degree": 2, "virtual_pp_degree": 2, "micro_batches": 4}


def name(settings):
    return "-".join(str(value) if isinstance(value, str) else key for key, value in settings.items())


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"sharding": "stage2", "ranks": 2, "micro_batches": 2, "overlap": "halves"},
        {"sharding": "stage2", "ranks": 2, "fused": False, "recompute": True, **DENSE},
        {"sharding": "stage3", "ranks": 2, "micro_batches": 3, "overlap": "paired"},
        {"sharding": "stage3", "ranks": 2, "fused": False, "expert_parallel_degree": 1, "pairs_per_step": 1},
        {"sharding": "stage3", "ranks": 2, "lora": True, "overlap": "paired", "micro_batches": 2, "warmup_steps": 1},
        {"sharding": "stage3", "ranks": 2, "recompute": True, "loss_type": "aot", "ref_model_update_steps": 2, **TIED},
        {"ranks": 2, **VIRTUAL, "overlap": "halves", "link": "10GbE"},
        {"ranks": 2, **VIRTUAL, **DENSE, **TIED, "sharding": "stage3", "loss_type": "kto_pair"},
        {"ranks": 2, "backend": "paddle", **VIRTUAL, "overlap": "paired"},
        {"ranks": 2, "backend": "paddle", "sharding": "stage3", "micro_batches": 2},
        {"ranks": 4, "sharding": "stage3", "tensor_parallel_degree": 2, "sequence_parallel": True},
        {"ranks": 4, **VIRTUAL, "sharding": "stage2", "overlap": "paired"},
    ],
    ids=name,
)
def test_it_trains_one_ranks_model(settings):
    run = finished(**settings)
    twin = finished(**one_rank_twin(wb.Config(**run.given)))
    found = parity.compare(twin, run)
    assert (found.verdict, found.agrees_to) == ("same", 3), found.reason


@pytest.mark.parametrize("granularity", ["full_attn", "core_attn"])
@pytest.mark.parametrize("model", ["tiny-olmoe", "tiny-deepseek-v3"])
def test_partial_recomputation_leaves_the_gradient(granularity, model):
    settings = {"recompute": True, "recompute_granularity": granularity, "use_flash_attention": False}
    assert_one_rank_gradient(model=model, ranks=2, tensor_parallel_degree=2, **settings)


def by_kind(*runs):
    return [row for _, row in wb.plots.memory_by_kind.data(wb.Study(runs)).iterrows()]


@pytest.mark.slow
def test_each_granularity_keeps_less_than_the_one_before():
    plain = {**DENSE, "use_flash_attention": False, "max_steps": 2}
    granularities = ("core_attn", "full_attn", "full")
    runs = [finished(**plain), *(finished(**plain, recompute=True, recompute_granularity=g) for g in granularities)]
    kept = [row["activations"] for row in by_kind(*runs)]
    assert all(less < 0.9 * more for more, less in itertools.pairwise(kept)), kept


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_stage_shards_one_more_kind_and_is_forecast_so(dtype):
    settings = {**DENSE, "ranks": 4, "max_steps": 1, "micro_batches": 2, "dtype": dtype}
    runs = [finished(**settings, sharding=stage) for stage in ("none", "stage1", "stage2", "stage3")]
    whole, *sharded = by_kind(*runs)
    for stage, (run, row) in enumerate(zip(runs[1:], sharded, strict=True), 1):
        for kind, from_stage in (("optimizer", 1), ("gradients", 2), ("reference", 3)):
            assert row[kind] == whole[kind] / (4 if stage >= from_stage else 1)
        modelled = wb.forecast(run)[0].forecast["memory_bytes"]
        for kind in ("weights", "reference", "gradients", "optimizer", "buffers"):
            assert row[kind] == pytest.approx(modelled[kind], rel=0.25 if kind == "buffers" else 0), kind
    assert sharded[-1]["weights"] == whole["weights"] / 4


def test_stage_3_gathers_a_layer_for_each_pass_and_ahead_of_its_use():
    run = finished(**DENSE, ranks=2, sharding="stage3", micro_batches=2, max_steps=2, link="1GbE")
    unit = sent(run, purpose="gradients", layer=1)  # a reduce-scatter for each micro-batch
    for pass_name in ("reference", "forward", "backward"):
        assert sent(run, purpose="parameters", pass_=pass_name, layer=1) == unit
    hidden = (
        run.table("calls").query("purpose == 'parameters' and `pass` == 'forward'").groupby("layer")["hidden"].sum()
    )
    assert hidden[1:].min() > 0


@pytest.mark.parametrize(("stages", "virtual", "micro_batches"), [(2, 2, 2), (2, 3, 4), (3, 2, 6), (4, 2, 8)])
def test_the_interleaved_schedule_has_the_bubble_of_its_formula(stages, virtual, micro_batches):
    """A chunk's forward takes 1, and its backward 2."""
    order = trips(stages, virtual, micro_batches)
    queues = [
        list(one_forward_one_backward(stage, stages, micro_batches, paired=False, virtual=virtual))
        for stage in range(stages)
    ]
    clocks, done = [0] * stages, {}
    for _ in range(6 * stages * len(order)):
        for stage, queue in enumerate(queues):
            if not queue:
                continue
            is_forward = queue[0].forward is not None
            micro_batch, chunk = order[queue[0].forward if is_forward else queue[0].backward]
            trip = Trip(micro_batch, chunk if is_forward else virtual - 1 - chunk)
            depth = trip.chunk * stages + stage
            depth = depth if is_forward else 2 * virtual * stages - 1 - depth
            if depth == 0 or (micro_batch, depth - 1) in done:
                clocks[stage] = max(clocks[stage], done.get((micro_batch, depth - 1), 0)) + (1 if is_forward else 2)
                done[micro_batch, depth] = clocks[stage]
                queue.pop(0)
    assert not any(queues)
    assert max(clocks) == 3 * (virtual * micro_batches + stages - 1)


def test_virtual_stages_cross_more_borders():
    settings = {**DENSE, **VIRTUAL, "ranks": 2, "max_steps": 1}
    plain, interleaved = (finished(**settings | {"virtual_pp_degree": chunks}) for chunks in (1, 2))
    assert sent(interleaved, purpose="pipeline") == 3 * sent(plain, purpose="pipeline")
    assert wb.forecast(interleaved)[0].forecast["bubble_seconds"] < wb.forecast(plain)[0].forecast["bubble_seconds"]
