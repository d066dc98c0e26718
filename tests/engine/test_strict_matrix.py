"""Every layout, dispatcher, number type and overlap trains as one plain rank does, under NCCL's rules."""

import itertools

import pytest

from engine.test_layouts import EXTRAS, LAYOUTS, PIPELINE, SEQUENCE, TENSOR
from strict.training import assert_like_one_plain_rank, assert_routing_stays_on_the_device
from workbench.catalog.dispatchers import DISPATCHERS

VIRTUAL = {"pipeline_parallel_degree": 2, "virtual_pp_degree": 2, "micro_batches": 4}
AXES = {
    "layout": LAYOUTS
    | {
        "data 4": {"ranks": 4},
        "replicas": {"ranks": 4, "expert_parallel_degree": 2},
        "stage 2": {"ranks": 2, "sharding": "stage2", "micro_batches": 2, "expert_parallel_degree": 2},
        "stage 3": {"ranks": 4, "sharding": "stage3", "micro_batches": 2, "expert_parallel_degree": 2},
        "pipeline+stage 3": {"ranks": 4, **PIPELINE, "sharding": "stage3"},
        "virtual": {"ranks": 4, **VIRTUAL},
    },
    "dispatch": {name: {"dispatch": name} for name in DISPATCHERS},
    # In bfloat16, rounding would send some of so few tokens to other experts.
    "dtype": {"float32": {}, "bfloat16": {"dtype": "bfloat16", "forced_routing": 2.0}},
    "overlap": {name: {"overlap": name} for name in ("none", "halves", "paired")},
}
MATRIX = list(itertools.product(*AXES.values()))


def pairs_in(case):
    return set(itertools.combinations(case, 2))


def covering(cases):
    """Some of the cases, in which every two values meet. Each is the one that adds most."""
    missing = set().union(*map(pairs_in, cases))
    while missing:
        best = max(cases, key=lambda case: len(pairs_in(case) & missing))
        missing -= pairs_in(best)
        yield best


SAMPLE = set(covering(MATRIX))


def check(**settings):
    """With a layer for each chunk, and on nodes of two ranks where that gives `two_hop` its second hop."""
    layers = max(2, settings.get("pipeline_parallel_degree", 1) * settings.get("virtual_pp_degree", 1))
    settings["model_overrides"] = {"num_hidden_layers": layers} | settings.get("model_overrides", {})
    nodes = {"ranks_per_node": 2} if settings.get("dispatch") == "two_hop" and settings["ranks"] == 4 else {}
    log = assert_like_one_plain_rank(**settings, **nodes).log
    if settings.get("fused", True):
        assert_routing_stays_on_the_device(log, waits=2 if nodes else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [case if case in SAMPLE else pytest.param(case, marks=pytest.mark.exhaustive) for case in MATRIX],
    ids="-".join,
)
def test_the_matrix(case):
    check(**{key: value for axis, name in zip(AXES.values(), case, strict=True) for key, value in axis[name].items()})


MORE = {name: {"ranks": 4, **TENSOR, **PIPELINE, **extra} for name, extra in EXTRAS.items()} | {
    "lora": {"ranks": 4, **TENSOR, **PIPELINE, **EXTRAS["lora"], "max_steps": 2},  # the first has a rate of 0
    "all axes": {"ranks": 8, **SEQUENCE, **VIRTUAL, "sharding": "stage2", "overlap": "halves", "recompute": True},
    "three virtual stages": {"ranks": 3, **VIRTUAL, "pipeline_parallel_degree": 3, "micro_batches": 6},
    "one rank": {"ranks": 1},
    "dense": {"ranks": 4, **VIRTUAL, "model": "tiny-dense", "overlap": "paired"},
    "groups of experts": {"ranks": 2, "model": "tiny-glm", "overlap": "halves", "router_aux_loss_coef": 0.3},
    "adapted experts": {"ranks": 2, "lora": True, "lora_experts": True, "overlap": "paired", "max_steps": 2},
    "float8": {"ranks": 2, "dispatch_dtype": "float8", "forced_routing": "uniform", "overlap": "halves"},
    "ranks without tokens": {"ranks": 4, "pairs_per_step": 1, "dispatch": "two_hop", "overlap": "halves"},
    "second step": {"ranks": 4, **PIPELINE, "sharding": "stage1", "overlap": "halves", "max_steps": 2},
    "second step in stage 3": {"ranks": 2, "sharding": "stage3", "overlap": "paired", "max_steps": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE)
def test_with_the_rest(name):
    check(**MORE[name])


@pytest.mark.parametrize("sharding", ["none", "stage1", "stage2", "stage3"])
@pytest.mark.parametrize("overlap", ["halves", "paired"])
def test_the_cpus_kernels_leave_a_bucket_alone_while_it_travels(sharding, overlap):
    """They add to the buckets through pointers."""
    check(ranks=2, device="cpu", **AXES["dtype"]["bfloat16"], sharding=sharding, overlap=overlap, micro_batches=2)
