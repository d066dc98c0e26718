"""Two hops, narrow payloads, forced routing and placement, on real ranks."""

import numpy as np
import pytest

import workbench as wb
from support import assert_one_rank_gradient, finished, one_rank_twin, sent, worst_error
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.forecasting.routing import reach
from workbench.results import parity, skew

NODES = {"ranks": 4, "ranks_per_node": 2, "dispatch": "two_hop"}
SKEWED = {"forced_routing": 6, "record_routing": True}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    return finished(**SKEWED, ranks=2, max_steps=4, output_dir=folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pairs_per_step": 1, "fused": False},  # a node with no tokens
        {
            "forced_routing": 24,
            "model_overrides": {"num_experts_per_tok": 1},
            "overlap": "halves",
        },  # and that gets none
        {"overlap": "paired", "micro_batches": 2, "tensor_parallel_degree": 2, "recompute": True},
        {"backend": "paddle"},
    ],
    ids=str,
)
def test_two_hops_give_one_ranks_gradient(settings):
    assert_one_rank_gradient(**NODES, **settings)


def test_a_token_crosses_to_a_node_once_and_to_the_rank_in_its_own_place():
    run = finished(**NODES, record_routing=True, max_steps=1, model_overrides={"num_experts_per_tok": 4})
    _, rank, _, experts = np.split(run.arrays["routing"], [1, 2, 3], axis=1)
    ledger = run.ledger.query("`pass` == 'forward' and purpose in ('dispatch', 'combine')")
    crossing = ledger[ledger["rank"] // 2 != ledger["peer"] // 2]
    assert crossing["bytes_sent"].sum() == 2 * 4 * 128 * (experts // 12 != rank // 2).any(axis=1).sum()
    assert (crossing["rank"] % 2 == crossing["peer"] % 2).all()


def test_one_hop_is_noticed():
    assert "makes one hop" in " ".join(finished(ranks=2, dispatch="two_hop", max_steps=1).notices)


# ---- dispatch_dtype


@pytest.mark.parametrize(
    "settings",
    [
        *({"ranks": 2, "dispatch": name, "dispatch_dtype": "float8"} for name in list(DISPATCHERS)[:4]),
        {"ranks": 2, "dispatch_dtype": "float8", "backend": "paddle", "dispatch": "allgather", "pairs_per_step": 1},
        {"ranks": 2, "dispatch_dtype": "bfloat16", "overlap": "paired", "pairs_per_step": 1},
        {"dispatch_dtype": "float8", "lora": True, "lora_experts": True},
        {"dispatch_dtype": "float8"},
        {**NODES, "dispatch_dtype": "float8"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_narrow_payload_is_the_same_mathematics_in_any_layout(settings):
    """In one layer, since a value that is rounded the other way turns many more in the next."""
    config = wb.Config(**{"pairs_per_step": 5, "model_overrides": {"num_hidden_layers": 1}, **settings})
    twin = wb.Config(**one_rank_twin(config), fused=False)
    got = wb.gradients(config)
    price = worst_error(got, wb.gradients(twin.replace(dispatch_dtype=None)))[0]
    assert 0.02 < price < 0.15 if config.dispatch_dtype == "float8" else 1e-3 < price < 1e-2
    assert worst_error(got, wb.gradients(twin))[0] < (price / 10 if config.dispatch_dtype == "float8" else price)


def test_the_bytes_saved_stand_beside_the_price():
    base = wb.Config(ranks=2, max_steps=1, pairs_per_step=5, rounds=0, dispatch="allgather")
    study = wb.ablate(base, dispatch_dtype=[None, "bfloat16", "float8"])
    assert study.labels == ["exact dispatch", "bfloat16 dispatch", "float8 dispatch"]
    exact, half, quarter = (sent(run, purpose="dispatch") for run in study)
    assert (half, quarter) == (exact / 2, half * (1 + 4 / 128) / 2)
    assert len({sent(run, purpose="combine") for run in study}) == 1
    _, small, large = (row.parity.error for row in study.comparisons)
    assert 0 < small < large < 0.2
    (sentence,) = (
        line for line in study.findings() if f"{100 * large:.2g}% away from that with exact dispatch" in line
    )
    assert "fewer bytes" in sentence and "worst parameter" in sentence


# ---- forced_routing


@pytest.mark.slow
def test_forced_routing_has_the_skew_that_was_asked_for(recorded):
    uniform = finished(forced_routing="uniform", record_routing=True, max_steps=4)
    for run, wanted in ((recorded, 6), (uniform, 1)):
        chosen = run.arrays["routing"][:, 3:]
        loads = np.bincount(chosen.ravel())
        assert loads.max() / loads.mean() == pytest.approx(wanted, abs=0.15)
        assert (chosen[:, 0] != chosen[:, 1]).all()
        assert run.steps["loss"][0] == pytest.approx(np.log(2))  # so the reference is routed alike
    assert parity.compare(uniform, recorded).verdict == "not comparable"


def test_forced_routing_does_not_depend_on_the_layout_and_trains_the_router():
    settings = {"forced_routing": 3, "model": "tiny-deepseek-v3", "ranks": 2, "tensor_parallel_degree": 2}
    assert_one_rank_gradient(**settings, share_prompt=False, packing=False, micro_batches=2)
    assert wb.gradients(wb.Config(forced_routing=3, pairs_per_step=2))["model.layers.1.mlp.gate.weight"].any()


# ---- expert_placement


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"ranks": 2, "dispatch": "alltoall_padded"},
        {"ranks": 2, "redundant_experts": 6, "dispatch": "allgather", "max_grad_norm": 0.1},
        {"ranks": 2, "redundant_experts": 2, "lora": True, "lora_experts": True, "overlap": "paired"},
        {"ranks": 2, "redundant_experts": 2, "backend": "paddle", "fused": False},
        {**NODES, "redundant_experts": 4},
        {"ranks": 4, "expert_parallel_degree": 2, "redundant_experts": 4, "sharding": "stage3", "micro_batches": 2},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_placement_leaves_the_mathematics(recorded, settings):
    run = finished(**SKEWED, **settings, expert_placement=recorded)
    found = parity.compare(finished(**one_rank_twin(wb.Config(**run.given))), run)
    assert (found.verdict, found.agrees_to) == ("same", 3), found.reason
    assert run.arrays["placement"].shape == (4, 24 + settings.get("redundant_experts", 0))


def test_a_placement_levels_the_ranks(recorded):
    placed = finished(**SKEWED, ranks=2, seed=1, expert_placement=recorded.config["output_dir"], redundant_experts=2)
    before, after = (wb.plots.rank_load.data(run).sum() for run in (recorded, placed))
    assert before.max() / before.mean() > 1.1 and after.max() / after.mean() < 1.03
    trial = wb.plots.placement.data(recorded)
    assert trial["contiguous"][1] == pytest.approx(before.max() / before.mean(), abs=0.03) and trial["placed"][1] < 1.05
    assert "excess load" in wb.plots.placement_on(recorded, 7, redundant_experts=4).get_label()


def test_findings_put_waiting_down_to_skew_only_where_there_is_some(recorded, monkeypatch):
    monkeypatch.setattr(skew, "waiting_for_experts", lambda run: 0.2)
    found = skew.skew_of(recorded)
    assert 0.1 < found.saving < 0.2
    assert any(f"save about {found.saving:.0%}" in line for line in wb.Study([recorded]).findings())
    assert skew.skew_of(finished(ranks=2, forced_routing="uniform", record_routing=True)) is None


def test_waiting_for_experts_is_that_on_the_way_back(recorded):
    calls = recorded.table("calls").query("step > 1")
    back = calls.query(
        "(`pass` == 'backward' and purpose == 'dispatch') or (`pass` != 'backward' and purpose == 'combine')"
    )
    share = back["waiting"].sum() / 2 / recorded.steps["seconds"][1:].sum()
    assert skew.waiting_for_experts(recorded) == pytest.approx(share) and share > 0


@pytest.mark.slow
def test_a_checkpoint_does_not_depend_on_placement(recorded):
    placed = {"ranks": 2, "expert_placement": recorded, "redundant_experts": 2}
    settings = {"forced_routing": 6, "max_steps": 4, "ref_model_update_steps": 3}
    whole = finished(**settings, **placed, save_steps=2)
    folder = f"{whole.config['output_dir']}/checkpoints/{whole.id}/step-2"
    alike, elsewhere = (finished(**settings, **own, resume_from_checkpoint=folder) for own in (placed, {}))
    assert alike.steps["grad_norm"].tolist() == whole.steps["grad_norm"].tolist()[2:]
    assert elsewhere.steps["grad_norm"].tolist() == pytest.approx(alike.steps["grad_norm"].tolist(), rel=1e-4)


@pytest.mark.slow
def test_a_sweep_covers_the_new_choices():
    sweep = wb.sweep_dispatch(
        ranks=4, ranks_per_node=2, top_k=4, tokens=256, hidden=128, expert_width=8, rounds=5,
        dispatch=["alltoallv", "two_hop"], dispatch_dtype=[None, "float8"],
    )  # fmt: skip
    table = sweep.table
    assert table["bytes_sent"].tolist() == pytest.approx(table["formula_bytes"].tolist(), rel=0.03)
    assert table["bytes_between_nodes"][1] == pytest.approx(4 * 256 * 128 * 4 * reach(24, 4, 12), rel=0.03)
    assert "dispatch type" in sweep.figure().get_label()
    placements = {"expert_placement": ["contiguous", "balanced"], "redundant_experts": 2}
    skewed = wb.sweep_dispatch(routing="skewed", skew=2, top_k=1, dispatch="alltoall_padded", rounds=5, **placements)
    before, after = skewed.table["padding"]
    assert after < before / 2


def test_a_folder_keeps_its_meaning_when_placed_runs_are_recorded_in_it(tmp_path):
    recorded = finished(**SKEWED, max_steps=1, output_dir=tmp_path)
    settings = {"ranks": 2, "record_routing": True, "max_steps": 1, "expert_placement": tmp_path}
    first = finished(**settings, output_dir=tmp_path)
    np.testing.assert_array_equal(finished(**settings).arrays["placement"], first.arrays["placement"])
    assert "takes the place" in " ".join(wb.forecast(recorded, forced_routing=[2])[0].notices)
