"""A sample of the ranks, on which the search compares layouts, against all of them."""

import json

import numpy as np
import pytest

import workbench as wb
from workbench.forecasting import ranks
from workbench.forecasting.scenario import Scenario
from workbench.forecasting.step import Step
from workbench.topology.grid import AXES, Grid

MOE = {"model": "Qwen3-30B-A3B", "dtype": "bfloat16", "ranks": 1536, "expert_parallel_degree": 32}
LAYOUTS = {
    "two hops": MOE | {"dispatch": "two_hop", "pipeline_parallel_degree": 3, "micro_batches": 3, "overlap": "paired"},
    "padded": MOE | {"dispatch": "alltoall_padded", "tensor_parallel_degree": 2, "sharding": "stage3"},
    "odd nodes": MOE | {"dispatch": "alltoallv", "ranks_per_node": 6, "tensor_parallel_degree": 4, "loss_type": "aot"},
    "tied": {"model": "tiny-dense", "ranks": 1024, "pipeline_parallel_degree": 4, "tensor_parallel_degree": 2,
             "model_overrides": {"tie_word_embeddings": True}, "sharding": "stage1"},
}  # fmt: skip


def sample_and_whole(config, scenario):
    resolved = scenario.resolve(config)
    sample, whole = (Step(next(scenario.walks(resolved, sampled=sampled))) for sampled in (True, False))
    assert len(sample.walk.ranks) <= config.ranks / 8
    return sample, whole


def uneven_pairs(path, count):
    sizes = np.random.default_rng(0).integers(20, 300, (count, 3))
    records = ({"prompt": "p" * a, "chosen": "c" * b, "rejected": "r" * c} for a, b, c in sizes)
    path.write_text("\n".join(map(json.dumps, records)))
    return str(path)


@pytest.mark.parametrize("pairs", [1536, 4608])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_equal_pairs_it_has_the_steps_time_and_peak(layout, pairs):
    scenario = Scenario("h100", (512, 256, 256), "skewed")
    sample, whole = sample_and_whole(wb.Config(**LAYOUTS[layout], pairs_per_step=pairs), scenario)
    assert sample.seconds == pytest.approx(whole.seconds, rel=1e-12)
    assert sample.peak_memory.max() == pytest.approx(whole.peak_memory.max(), rel=1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_any_pairs_its_ranks_are_modelled_as_among_all(layout, tmp_path):
    data = uneven_pairs(tmp_path / "pairs.jsonl", 1900)
    config = wb.Config(**LAYOUTS[layout], data=data, pairs_per_step=1900, max_steps=1)
    sample, whole = sample_and_whole(config, Scenario("h100", routing="skewed"))
    own = sample.walk.ranks.numbers
    assert len(set(whole.walk.tokens)) > 10
    np.testing.assert_allclose(sample.peak_memory, whole.peak_memory[own], rtol=1e-12)
    for phase in ("forward", "backward", "communication", "hidden"):
        np.testing.assert_allclose(sample.phases[phase], whole.phases[phase][own], rtol=1e-9)


def test_the_best_layout_also_fits_on_the_ranks_outside_the_sample(tmp_path):
    """One long pair goes to rank 0, alone. So the fullest ranks are others, which have two pairs of over half its length."""
    sizes = [900, *[700] * 254]
    records = [{"prompt": "p" * size, "chosen": "yes", "rejected": "no"} for size in sizes]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    degrees = {"tensor_parallel_degree": 1, "pipeline_parallel_degree": 1, "sharding": "none"}
    base = wb.Config(model="tiny-dense", data="pairs.jsonl", pairs_per_step=255, max_steps=1, ranks=128, **degrees)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "FEWEST_SAMPLED", 1)
        hardware = Scenario("h100").hardware.model_copy(update={"devices_per_node": 1})
        sample, whole = sample_and_whole(base, Scenario(hardware))
        assert sample.peak_memory.max() < whole.peak_memory.max()
        limit = (sample.peak_memory.max() + whole.peak_memory.max()) / 2
        layout = wb.best_layout(base, 128, hardware=hardware.model_copy(update={"memory_bytes": limit}))
    assert layout.study[0].forecast["fits"]


@pytest.mark.parametrize("per_node", [1, 3, 8, 48, 100])
@pytest.mark.parametrize("axis", AXES)
def test_peers_on_a_ranks_node_against_a_plain_count(axis, per_node):
    grid = Grid(48, tensor=2, pipeline=3, expert=8, node=per_node)
    group = ranks.Ranks.all(grid).group(axis)
    expected = [sum(peer // per_node == rank // per_node for peer in grid.group(axis, rank)) - 1 for rank in range(48)]
    assert group.peers.inside.tolist() == expected
