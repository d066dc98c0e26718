"""`overlap`: its two names, its gradients, and what runs behind what."""

import json

import pytest

import workbench as wb
from support import assert_one_rank_gradient, finished, sent
from workbench import rules
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.protocol import HELD_BACK

PAIRED = {"ranks": 2, "overlap": "paired"}


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("name", DISPATCHERS)
def test_paired_with_every_dispatcher(name, micro_batches):
    """With 3 micro-batches, one of a rank's has no pair."""
    assert_one_rank_gradient(**PAIRED, dispatch=name, micro_batches=micro_batches, router_aux_loss_coef=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"lora": True, "lora_experts": True, "warmup_steps": 1, "micro_batches": 2},
        {"loss_type": ["kto_pair", "aot"], "micro_batches": 2},
        {"loss_type": "simpo", "micro_batches": 2, "recompute": True, "hidden_dropout": 0.2},
        {"precompute_reference": True, "sharding": "stage1"},
        {"fused": False, "micro_batches": 2},
        {"backend": "paddle", "micro_batches": 2},
        {"tensor_parallel_degree": 2, "micro_batches": 2},
        {"ranks": 4, "pipeline_parallel_degree": 2, "micro_batches": 3},
        {"ranks": 4, "expert_parallel_degree": 2, "micro_batches": 2, "link": "10GbE"},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_paired_with_the_rest(settings):
    assert_one_rank_gradient(**PAIRED | settings)


def test_the_reference_stays_without_adapters_beside_a_policy_that_has_them():
    settings = {"ranks": 2, "lora": True, "learning_rate": 1e-2, "max_steps": 4}
    plain, paired = (finished(**settings, overlap=kind) for kind in ("none", "paired"))
    assert plain.steps["loss"].iloc[-1] != pytest.approx(plain.steps["loss"][0], abs=1e-3)
    assert wb.Study([plain, paired]).comparisons[1].parity.verdict == "same"
    assert sent(plain) == sent(paired)


def test_the_timeline_shows_what_ran_behind_the_exchanges():
    run = finished(**PAIRED, link="100MbE", max_steps=1)
    spans = run.table("timeline").query("rank == 0")
    flights = spans[spans["name"].isin(["dispatch", "combine"])]
    for name in ("reference", "forward", HELD_BACK):
        starts = spans.loc[spans["name"] == name, "start"]
        assert any(((flights["start"] < start) & (start < flights["end"])).any() for start in starts), name
    figure = wb.plots.timeline(run)
    words = " ".join(text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text")))
    assert "of the time that tokens travel" in words and words.count(HELD_BACK) >= 2


def test_the_phases_of_a_paired_step_add_up_to_it():
    run = finished(**PAIRED, micro_batches=2, link="100MbE", max_steps=2)
    phases = run.table("phases").query("step == 2").drop(columns=["step", "rank", "hidden"])
    assert phases.sum(axis=1).tolist() == pytest.approx([run.steps["seconds"][1]] * 2, rel=0.1)


def effective(config):
    c = rules.resolve(config).config
    return c.overlap, c.dual_batch_overlap


def test_both_names_of_halves_are_one_run():
    older, newer = wb.Config(ranks=2, dual_batch_overlap=True), wb.Config(ranks=2, overlap="halves")
    assert effective(older) == effective(newer) == ("halves", True)
    assert len(wb.ablate([one.replace(max_steps=1, rounds=0) for one in (older, newer)])) == 1


def test_a_change_under_either_name_wins(tmp_path):
    assert effective(wb.Config(ranks=2, dual_batch_overlap=True).replace(overlap="paired")) == ("paired", False)
    assert effective(wb.Config(**PAIRED).replace(dual_batch_overlap=True)) == ("halves", True)
    assert effective(wb.Config(**PAIRED).replace(dual_batch_overlap=None)) == ("paired", False)
    file = tmp_path / "config.json"
    file.write_text(json.dumps({"ranks": 2, "dual_batch_overlap": True}))
    assert effective(wb.load_config(file, overlap="none")) == ("none", False)


def test_paired_says_when_it_cannot_hold_gradients_back():
    assert not rules.resolve(wb.Config(**PAIRED)).notices
    assert "held back" in rules.resolve(wb.Config(**PAIRED, use_fused_linear=False)).notices[0]
