"""Every dispatcher gives one rank's gradient, and sends exactly what its formula says."""

import itertools
import math

import numpy as np
import pytest

import workbench as wb
from support import assert_one_rank_gradient, finished, sent, worst_error
from workbench.catalog.architecture import Architecture
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.parallel import dispatch

RANKS = [2, 3, 4]


@pytest.mark.parametrize("name", DISPATCHERS)
@pytest.mark.parametrize(
    ("ranks", "overlap", "permute"),
    [
        # Every pair of values is in the default run.
        pytest.param(ranks, overlap, permute, marks=[pytest.mark.exhaustive] * ((ranks + overlap + permute) % 2))
        for ranks, overlap, permute in itertools.product(RANKS, [False, True], [False, True])
    ],
)
def test_gradient_equals_one_ranks(ranks, name, overlap, permute):
    """Token counts differ between ranks, so this also covers allgather's padding."""
    assert_one_rank_gradient(ranks=ranks, dispatch=name, dual_batch_overlap=overlap, use_fused_moe_permute=permute)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", DISPATCHERS)
@pytest.mark.parametrize("fused", [False, True])
def test_ranks_with_no_pairs(ranks, name, fused):
    assert_one_rank_gradient(ranks=ranks, dispatch=name, pairs_per_step=1, dual_batch_overlap=fused, fused=fused)


@pytest.mark.slow
@pytest.mark.parametrize("name", DISPATCHERS)
def test_replicated_expert_groups_with_the_balance_loss(name):
    assert_one_rank_gradient(ranks=4, expert_parallel_degree=2, dispatch=name, router_aux_loss_coef=0.5)


@pytest.mark.parametrize("name", DISPATCHERS)
def test_the_router_gets_a_gradient_from_the_weights_and_from_the_balance_loss(name):
    base = wb.Config(ranks=2, dispatch=name, pairs_per_step=3)
    router = "model.layers.1.mlp.gate.weight"
    assert np.linalg.norm(wb.gradients(base)[router]) > 1e-4
    assert np.linalg.norm(wb.gradients(base.replace(pref_loss_ratio=0, router_aux_loss_coef=1))[router]) > 1e-2


def test_the_balance_loss_is_one_when_every_expert_is_chosen():
    """With top-E, f is 1/E for every expert and the probabilities sum to 1."""
    run = finished(
        ranks=2, max_steps=1, router_aux_loss_coef=0.25, model_overrides={"num_experts": 4, "num_experts_per_tok": 4}
    )
    assert run.steps["loss"][0] == pytest.approx(math.log(2) + 0.25, abs=1e-5)


def first_experts(x, experts, weights, exchange):
    """Every token goes to the first rank's first experts: the other ranks receive nothing."""
    forced = np.where(experts >= 0, np.arange(experts.shape[1]), -1)
    return getattr(dispatch, INNER)(x, forced, weights, exchange)


def every_pair_of_experts(x, experts, weights, exchange):
    """Exactly uniform top-2 routing over 8 experts, for a multiple of 28 tokens."""
    pairs = np.array([(a, b) for a in range(8) for b in range(a)])
    return getattr(dispatch, INNER)(x, pairs[np.arange(len(experts)) % 28], weights, exchange)


INNER = ""


def around(function, name, monkeypatch):
    monkeypatch.setitem(globals(), "INNER", name)
    wb.register("dispatcher", function, name="forced")
    return "forced"


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", DISPATCHERS)
@pytest.mark.parametrize("fused", [False, True])
def test_ranks_that_receive_no_tokens(ranks, name, fused, monkeypatch):
    base = wb.Config(dispatch=around(first_experts, name, monkeypatch), pairs_per_step=3, fused=fused)
    got, want = wb.gradients(base.replace(ranks=ranks)), wb.gradients(base)
    assert not got["model.layers.0.mlp.experts.23.up_proj.weight"].any()
    assert worst_error(got, want)[0] < 1e-4


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", ["allgather", "alltoallv", "alltoallv_dedup", "alltoall_padded"])
def test_ledger_equals_the_formula_under_uniform_routing(ranks, name, monkeypatch):
    # BOS, two role marks, 11 of prompt, and 20 + 21 of replies with an EOS each, less the shared prompt's last.
    pairs = [{"prompt": f"question {i:02}", "chosen": "a" * 20, "rejected": "b" * 21} for i in range(ranks)]
    run = finished(
        ranks=ranks, dispatch=around(every_pair_of_experts, name, monkeypatch), data=pairs,
        pairs_per_step=ranks, max_steps=1, model_overrides={"num_experts": 8},
    )  # fmt: skip
    W, T, H, E, k = ranks, 56, 128, 8, 2
    assert run.steps["copies"][0] == W * T * k * 4
    d = W * (1 - math.comb(E - E // W, k) / math.comb(E, k))
    elements = {
        "allgather": 2 * (W - 1) * T * H,
        "alltoallv": 2 * k * T * H * (W - 1) / W,
        "alltoallv_dedup": round(2 * d * T * H * (W - 1) / W),
        "alltoall_padded": 2 * E * math.ceil(T * k / E) * H * (W - 1) / W,
    }[name]
    for rank in range(ranks):
        for pass_name in ("reference", "forward", "backward"):
            where = {"rank": rank, "pass_": pass_name, "layer": 2}
            assert sent(run, purpose="dispatch", **where) + sent(run, purpose="combine", **where) == 4 * elements
    model = Architecture(**run.architecture)
    assert sent(run, purpose="gradients", rank=0) == 2 * (W - 1) * 4 * (model.parameters - model.expert_parameters) / W


def test_a_capacity_drops_the_lowest_weights_and_counts_them():
    def checked(x, experts, weights, exchange):
        permute, values = exchange.permute, weights.numpy()

        def spy(x, kept, *rest):
            for expert in range(exchange.experts):
                stay, go = values[kept == expert], values[(experts == expert) & (kept < 0)]
                assert len(go) == 0 or (len(stay) == rest[-1] and go.max() <= stay.min())
            return permute(x, kept, *rest)

        exchange.permute = spy
        return dispatch.alltoall_padded(x, experts, weights, exchange)

    wb.register("dispatcher", checked)
    run = finished(ranks=2, dispatch="checked", capacity_factor=1.0, max_steps=1)
    step = run.steps.iloc[0]
    assert 0 < step["dropped"] < step["copies"]
    slots = step["copies"] - step["dropped"] + step["padding"]
    assert sent(run, purpose="dispatch", pass_="forward") == slots * 128 * 4 / 2
    assert any("dropped" in notice for notice in run.notices)


@pytest.mark.slow
def test_overlap_hides_communication_that_is_otherwise_exposed():
    def hidden_share(overlap):
        calls = finished(ranks=2, link="100MbE", dual_batch_overlap=overlap, max_steps=1).table("calls")
        return calls[calls["purpose"] == "combine"]["hidden"].sum()

    assert hidden_share(True) > 3 * hidden_share(False)


def test_recorded_routing_has_every_token_of_every_layer():
    run = finished(ranks=2, record_routing=True, max_steps=2)
    routing = run.arrays["routing"]
    assert routing.shape == (run.steps["copies"].sum() // 2, 5)
    assert [sorted(set(routing[:, i])) for i in range(3)] == [[1, 2], [0, 1], [0, 1, 2, 3]]
    away = (routing[:, 3:] // 12 != routing[:, 1:2]).sum()
    assert sent(run, purpose="dispatch", pass_="forward") == away * 128 * 4
