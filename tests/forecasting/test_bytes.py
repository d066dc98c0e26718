"""Given a run's batches and routing, the forecast's ledger is the run's, row for row."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from engine.test_layouts import EXTRAS, LAYOUTS, PIPELINE, SEQUENCE, TIED
from support import finished
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.data.schedule import micro_batches
from workbench.data.tokens import Example
from workbench.forecasting.batches import Pairs
from workbench.forecasting.ranks import Ranks

KEY = ["step", "rank", "purpose", "pass", "layer", "op"]


def assert_exact(model="tiny-moe", max_steps=1, **settings):
    recording = {"record_routing": True} if model == "tiny-moe" else {}
    run = finished(model=model, max_steps=max_steps, **recording | settings)
    (modelled,) = wb.forecast(run)

    def rows(of, table, key, values):
        found = of.table(table).query("during == 'step'")
        # Only the policy's routing is recorded. The reference's differs after an update, and under dropout.
        unknown = (found["pass"] == "reference") & ((found["step"] > 1) | ("hidden_dropout" in settings))
        unknown &= found["purpose"].isin(["dispatch", "combine", "routing"])
        return found[~unknown].groupby(key)[values].sum()

    for table in (("ledger", [*KEY, "peer"], ["bytes_sent"]), ("calls", KEY, ["calls", "bytes_sent"])):
        assert rows(run, *table)["bytes_sent"].sum() > 0
        pd.testing.assert_frame_equal(rows(modelled, *table), rows(run, *table), check_exact=True)


@pytest.mark.parametrize("dispatch", DISPATCHERS)
def test_each_dispatcher(dispatch):
    assert_exact(ranks=2, dispatch=dispatch, max_steps=2, micro_batches=2, dual_batch_overlap=True)


@pytest.mark.parametrize("dispatch", DISPATCHERS)
def test_each_dispatcher_paired_in_bfloat16(dispatch):
    assert_exact(ranks=2, dispatch=dispatch, micro_batches=2, overlap="paired", dtype="bfloat16")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", ["sharded", "tensor", "sequence", "pipeline"])
def test_each_axis(layout, dtype):
    assert_exact(**LAYOUTS[layout], dtype=dtype)


NODES = {"ranks": 4, "ranks_per_node": 2, "dispatch": "two_hop"}
VIRTUAL = {"pipeline_parallel_degree": 2, "virtual_pp_degree": 2, "micro_batches": 2}
AS_ON_CLUSTERS = {
    "float8 gathered": {"ranks": 2, "dispatch": "allgather", "dispatch_dtype": "float8", "dtype": "bfloat16"},
    "bfloat16 padded": {"ranks": 2, "dispatch": "alltoall_padded", "dispatch_dtype": "bfloat16", "forced_routing": 2},
    "stage 2": {"ranks": 2, "sharding": "stage2", "micro_batches": 2, "overlap": "halves", "dtype": "bfloat16"},
    "stage 3": {"ranks": 2, "sharding": "stage3", "micro_batches": 2, "recompute": True, "loss_type": "aot"},
    "stage 3, adapters": {"ranks": 2, "sharding": "stage3", "lora": True, "expert_parallel_degree": 1},
    "virtual stages": {"ranks": 2, **VIRTUAL, **TIED, "sharding": "stage3"},
    "attention again": LAYOUTS["sequence"] | {"recompute": True, "recompute_granularity": "full_attn"},
    "two hops": NODES | {"dispatch_dtype": "float8", "micro_batches": 2},
    "stage 3, split": LAYOUTS["sequence+data"] | {"sharding": "stage3", "overlap": "halves"},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", AS_ON_CLUSTERS)
def test_as_on_clusters(case):
    assert_exact(**AS_ON_CLUSTERS[case])


@pytest.mark.parametrize(
    "layout", [NODES, {"ranks": 4, "expert_parallel_degree": 2, "sharding": "stage2", "micro_batches": 2}]
)
def test_a_placement_with_copies(layout):
    recorded = finished(forced_routing=8, record_routing=True, max_steps=1)
    assert_exact(**layout, expert_placement=recorded, redundant_experts=4, forced_routing=8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dispatch", [None, *DISPATCHERS])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_with_every_dispatcher(layout, dispatch):
    assert_exact(**LAYOUTS[layout], **({"dispatch": dispatch} if dispatch else {"model": "tiny-dense"}))


@pytest.mark.exhaustive
@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("layout", ["sequence+sharded", "tensor+pipeline"])
def test_layouts_with_the_other_options(layout, extra):
    assert_exact(**LAYOUTS[layout], **EXTRAS[extra])


MORE = {
    "replicated experts": LAYOUTS["sequence+sharded"] | {"expert_parallel_degree": 2},
    "experts on every rank": LAYOUTS["pipeline+data"] | {"expert_parallel_degree": 1},
    "gathered logits": LAYOUTS["tensor"] | TIED | {"tensor_parallel_output": False},
    "gathered narrow logits": LAYOUTS["tensor"] | {"tensor_parallel_output": False, "dtype": "bfloat16"},
    "whole sends": LAYOUTS["tensor+pipeline"] | {"partial_send_recv": False},
    "dense adapters": LAYOUTS["tensor+sharded"] | {"model": "tiny-dense", "lora": True},
    "dropped copies": LAYOUTS["tensor+data"] | {"dispatch": "alltoall_padded", "capacity_factor": 0.7},
    "padded rows": LAYOUTS["tensor+data"] | {"packing": False, "share_prompt": False},
    "no reference": LAYOUTS["data"] | {"loss_type": "simpo"},
    "coupled loss": LAYOUTS["pipeline"] | {"loss_type": "aot"},
    "a dense layer": LAYOUTS["sequence+data"] | {"model_overrides": {"mlp_only_layers": [0, 3]}},
    "eight ranks": {"ranks": 8, **SEQUENCE, **PIPELINE, "expert_parallel_degree": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MORE)
def test_more_cases(case):
    assert_exact(**MORE[case])


@pytest.mark.parametrize("seed", range(24))
def test_batches_are_those_of_the_engine(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, random.choice([2, 4, 40]), (random.integers(1, 30), 3))
    data, tensor, micro = random.integers(1, 4, 3).tolist()
    flags = dict(zip(("packing", "share_prompt", "dual_batch_overlap"), random.random(3) < 0.5, strict=True))
    c = wb.Config(ranks=data * tensor, tensor_parallel_degree=tensor, micro_batches=micro, **flags)
    examples = [Example(*(np.ones(n, np.int64) for n in row), 0) for row in lengths]
    found = Pairs(lengths).batches(c, Ranks.all(wb.rules.grid_of(c)))
    for rank in range(c.ranks):
        packed = [batch for halves in micro_batches(examples, c, rank // tensor) for batch in halves]
        assert found.tokens[rank].tolist() == [len(batch.tokens) for batch in packed]
        assert found.targets[rank].tolist() == [len(batch.targets) for batch in packed]
        slices = [np.split(batch.tokens.pair, tensor)[rank % tensor] for batch in packed]
        assert found.real[rank].tolist() == [np.sum(pairs >= 0) for pairs in slices]
