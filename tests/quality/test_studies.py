"""Real studies of which training is better."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from support import finished
from workbench.files import sealed_json, unsealed_json
from workbench.results.reproduce import config_of

BASE = wb.Config(
    model="tiny-dense", model_overrides={"num_hidden_layers": 1}, eval_data=0.2, max_steps=6, eval_steps=3, rounds=0,
    reply_tokens=4,
)  # fmt: skip
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def rates(tmp_path_factory):
    return wb.ablate(
        BASE.replace(output_dir=tmp_path_factory.mktemp("rates")), learning_rate=[1e-9, 1e-3], seed=[0, 1, 2]
    )


def held_out(run):
    return run.table("held_out").query("step == step.max()")


def test_a_sound_rate_is_better_than_one_of_nearly_0(rates):
    table = rates.quality()
    assert list(table.index) == [
        "learning_rate=1e-09",
        "learning_rate=0.001",
        "starting model",
        "pick the longer",
        "pick the shorter",
    ]
    idle, sound, start, longer, shorter = (row for _, row in table.iterrows())
    assert (sound.verdict, sound.seeds, sound.pairs, idle.accuracy) == ("better", 3, 51, 0.5)
    assert sound.difference_low > 0.2 and not sound.explained_by_length
    assert idle.likelihood_accuracy == start.likelihood_accuracy and idle.drift < 1e-4 < sound.drift
    pairs = held_out(rates[0])
    assert (
        longer.accuracy
        == 1 - shorter.accuracy
        == pytest.approx(np.mean(np.sign(pairs["chosen_tokens"] - pairs["rejected_tokens"]) / 2 + 0.5))
    )
    assert rates.findings()[0].startswith("learning_rate=0.001 trains a better model than learning_rate=1e-09")
    assert not any("one seed" in sentence for sentence in rates.findings())
    assert list(rates.table().columns[:4]) == ["seed", "learning_rate", "accuracy", "likelihood_accuracy"]
    assert wb.load(rates.folder).quality().equals(table)
    assert json.loads(json.dumps(rates.to_dict(), allow_nan=False))["quality"][1]["verdict"] == "better"


def test_a_selection_keeps_its_figures_and_a_baseline_turns_them(rates):
    one = rates.select([3])
    assert one.quality().iloc[0].equals(rates.quality().iloc[1])
    assert rates.select(baseline=4).quality()["verdict"].iloc[0] == "worse"
    assert "With one seed" in " ".join(rates.select([0, 3]).standalone().findings())


def test_all_seeds_hold_out_the_same_pairs_and_split_seed_chooses_others(rates):
    assert len({tuple(held_out(run)["origin"]) for run in rates}) == 1
    other = wb.run(BASE.replace(split_seed=5, reply_tokens=None))
    assert set(held_out(other)["origin"]) != set(held_out(rates[0])["origin"])
    assert "Not compared in quality" in " ".join((rates + other).findings())


def test_the_measures_are_against_the_starting_model_under_every_loss():
    """Against `wb.score` of the starting model and of the export."""
    pairs = [{"prompt": f"Say {n}.", "chosen": f"it is {n}.", "rejected": "NO!" * (n + 1)} for n in range(6)]
    base = BASE.replace(eval_data=pairs, reply_tokens=None, eval_replies=0, max_steps=3, save_steps=3)
    variants = [{}, {"loss_type": "simpo"}, {"ref_model_update_steps": 1}, {"lora": True, "ranks": 2, "beta": 0.5}]
    study = wb.ablate([base.replace(**changes) for changes in variants])
    start = wb.score(base.replace(data=pairs))
    for run, (_, row) in zip(study, study.quality().iterrows(), strict=False):
        after = wb.score(wb.Config(model=wb.export(run, run.id), data=pairs))
        chosen, rejected = ((after - start)[f"{side}_logp"] for side in ("chosen", "rejected"))
        assert row.accuracy == np.mean(chosen > rejected)
        assert row.chosen_change == pytest.approx(np.mean(chosen / start["chosen_tokens"]), abs=1e-4)
        by_token = [after[f"{side}_logp"] / after[f"{side}_tokens"] for side in ("chosen", "rejected")]
        assert row.likelihood_accuracy == np.mean(by_token[0] > by_token[1])
        assert (
            row.drift
            >= np.mean((chosen.abs() + rejected.abs()) / (start["chosen_tokens"] + start["rejected_tokens"])) - 1e-5
        )


def test_where_the_chosen_reply_is_only_shorter_length_explains_the_result():
    rng = np.random.default_rng(0)

    def text(least, most):
        return "".join(rng.choice(list("abcdefgh "), rng.integers(least, most)))

    pairs = [{"prompt": f"Q{n}", "chosen": "x" + text(3, 9), "rejected": "x" + text(15, 30)} for n in range(120)]
    study = wb.ablate(
        BASE.replace(data=pairs, max_steps=10, eval_replies=0, reply_tokens=None), loss_type=["sigmoid", "simpo"]
    )
    table = study.quality()
    assert table.loc["pick the shorter", "accuracy"] == 1 and table["explained_by_length"].iloc[:2].all()
    said = " ".join(study.findings())
    assert (
        "Length explains the accuracy by log-ratio of sigmoid and simpo: picking the shorter reply scores 100.0%"
        in said
    )
    assert "length explains the result" in study.findings()[0]


def test_it_warns_when_both_replies_become_less_likely():
    @wb.register("loss")
    def forgetting(s):
        return s.chosen + 2 * s.rejected

    study = wb.ablate(BASE.replace(eval_replies=0, reply_tokens=None), loss_type=["sft", "forgetting"])
    assert study.quality()["both_less_likely"].iloc[:2].tolist() == [False, True]
    assert "Both replies became less likely under forgetting," in " ".join(study.findings())


@pytest.mark.slow
def test_runs_share_the_reference_unless_they_are_timed():
    base = BASE.replace(eval_data=None, eval_steps=None, reply_tokens=None, ranks=2, model="tiny-moe", max_steps=2)

    def runs_the_reference(run):
        return "reference" in set(run.ledger.query("during == 'step'")["pass"])

    shared = wb.ablate(base, beta=[0.1, 0.2])
    assert not any(map(runs_the_reference, shared)) and "precompute" not in set(shared[1].ledger["during"])
    assert "was scored once" in " ".join(shared[0].notices) and config_of(shared[0]).precompute_reference
    assert list(wb.ablate(base.replace(output_dir=shared.folder), beta=[0.2])) == [shared[1]]
    timed = wb.ablate(base.replace(rounds=5, output_dir=shared.folder), beta=[0.1, 0.2])
    assert all(map(runs_the_reference, timed))
    np.testing.assert_allclose(shared[1].arrays["gradient 2"], timed[1].arrays["gradient 2"], atol=1e-6)
    assert all(
        map(runs_the_reference, wb.ablate(base.replace(output_dir="bytes"), dispatch=["allgather", "alltoallv"]))
    )


def test_a_study_that_grows_from_one_run_keeps_its_bytes_comparable_and_passes_its_check(workbench):
    base = BASE.replace(ranks=2, sharding="stage3", max_steps=2, eval_steps=None, reply_tokens=None, output_dir="grown")
    first = wb.run(base.replace(beta=0.1))
    study = wb.ablate(base, beta=[0.1, 0.2])
    assert study[0] == first and len({run.ledger.query("during == 'step'")["bytes_sent"].sum() for run in study}) == 1
    assert "No replies of beta=0.1." in " ".join(study.findings())
    assert study.quality().loc["starting model", "reply_tokens"] > 0
    assert workbench("check", "grown")[0].count("passed") == 2


def test_pairs_are_the_same_by_content_and_not_by_place():
    def trained(name, sides, **changes):
        rows = (dict(zip(["prompt", *sides], [f"Say {n}.", f"it is {n}.", "NO!"], strict=True)) for n in range(6))
        Path(name).write_text("\n".join(map(json.dumps, rows)))
        return wb.run(BASE.replace(eval_data=name, max_steps=1, eval_steps=None, reply_tokens=None, **changes))

    first = trained("pairs.jsonl", ["chosen", "rejected"])
    turned = trained("pairs.jsonl", ["rejected", "chosen"], beta=0.2)
    copied = trained("copy.jsonl", ["chosen", "rejected"], beta=0.3)
    assert wb.Study([first, turned, copied]).quality()["verdict"].iloc[:3].notna().tolist() == [False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "said"), [(1, "the last update diverged: learning_rate=1e+30."), (3, "failed")])
def test_a_run_that_diverged_is_named_and_the_other_keeps_its_quality(steps, said):
    base = BASE.replace(max_steps=steps, eval_steps=None, eval_replies=0, reply_tokens=None)
    study = wb.ablate(base, learning_rate=[1e-3, 1e30])
    findings = " ".join(study.findings())
    assert said in findings and "prefers the chosen reply in" in findings and "nan%" not in findings
    assert len(study.quality()) == 4 and study.report().exists()


def test_a_folder_of_best_checkpoints_is_as_ambiguous_as_any():
    base = BASE.replace(max_steps=1, eval_steps=None, eval_replies=0, reply_tokens=None, keep_best_checkpoint=True)
    study = wb.ablate(base, learning_rate=[1e-4, 1e-3])
    for folder in (study.folder, study.folder / "checkpoints"):
        with pytest.raises(wb.InputError, match="holds runs that differ in learning_rate"):
            wb.generate(folder, "Hello")
    with pytest.raises(wb.InputError, match="give one column"):
        wb.generate(study[0], pd.DataFrame({"prompt": ["Hello"]}))


def test_the_best_checkpoint_is_of_the_most_accurate_evaluation():
    pairs = [
        {"prompt": f"Q{n}", "chosen": f"{n * 7919 % 1000}", "rejected": f"{n * 104729 % 997}"} for n in range(1, 81)
    ]
    settings = {"data": pairs, "eval_steps": 1, "max_steps": 8, "keep_best_checkpoint": True, "reply_tokens": None}
    run = wb.run(BASE.replace(**settings, ranks=2, sharding="stage1"))
    accuracy = wb.plots.quality_curves.data(run).set_index("step")["accuracy"].drop(0)
    assert 1 < accuracy.idxmax() < 8 and run.best_checkpoint.name == f"step-{accuracy.idxmax()}"
    assert list(Path(run.config["output_dir"]).rglob("step-*")) == [run.best_checkpoint]
    assert json.loads((wb.export(run, "best") / "export.json").read_text())["step"] == accuracy.idxmax()


def test_stored_runs_and_checkpoints_keep_the_split_that_they_had():
    """The first release split by the seed, and knew no split_seed."""
    settings = BASE.replace(seed=3, save_steps=2, reply_tokens=None).given()
    whole = finished(**settings | {"split_seed": 3, "max_steps": 4})
    checkpoint = Path(shutil.copytree(Path(whole.config["output_dir"], "checkpoints", whole.id, "step-2"), "old"))
    manifest = unsealed_json((checkpoint / "checkpoint.json").read_bytes(), 1)
    del manifest["config"]["split_seed"]
    (checkpoint / "checkpoint.json").write_bytes(sealed_json(manifest | {"format": 1}))
    resumed = finished(**settings | {"max_steps": 4, "resume_from_checkpoint": "old"})
    assert held_out(resumed).reset_index(drop=True).equals(held_out(whole).reset_index(drop=True))

    old = {
        field: {k: v for k, v in getattr(whole, field).items() if k != "split_seed"} for field in ("config", "given")
    }
    assert config_of(whole.model_copy(update=old)).split_seed == 3


def test_a_study_of_the_first_release_has_its_quality():
    study = wb.load(Path(__file__).parents[1] / "released/format-1")
    row = study.quality().iloc[0]
    last = study[0].table("evaluation").iloc[-1]
    assert row.accuracy == pytest.approx(last["rewards/accuracies"], abs=0.5 / last["pairs"]) and np.isnan(row.drift)


@pytest.mark.slow
def test_replies_are_those_of_the_trained_model_and_stay_text():
    pairs = [{"prompt": f"{HOSTILE} {n}", "chosen": "<b>", "rejected": "no"} for n in range(6)]
    base = BASE.replace(data=pairs, eval_data=pairs, learning_rate=2e-2, max_steps=20, eval_steps=None, reply_tokens=8)
    study = wb.ablate(base.replace(save_steps=20, ranks=2, tensor_parallel_degree=2), loss_type=["sft", "sigmoid"])
    replies = study[0].table("replies").set_index("model")
    assert set(replies.loc["trained", "reply"]) == {"<b>"} and study.quality()["reply_tokens"].iloc[0] == 4
    for model, source in (("start", base), ("trained", study[1])):
        stored = study[1].table("replies").set_index("model").loc[model]
        assert wb.generate(source, stored["prompt"], max_new_tokens=8)["reply"].tolist() == stored["reply"].tolist()
    widget = wb.ui.Results(study, "replies")
    widget.wait()
    for html in (study.report().read_text(), widget._body.value):
        assert HOSTILE not in html and "&lt;b&gt;</div>" in html and "starting model" in html


@pytest.mark.slow
def test_the_report_and_the_panels_lead_with_quality(rates):
    html = rates.report().read_text()
    assert html.index("trains a better model") < html.index("pick the longer") < html.index('alt="Held-out quality')
    assert html.index('id="quality"') < html.index('id="replies"') < html.index('id="time"')
    data = wb.plots.quality_against_time.data(rates)
    for row in data.query("step > 0").itertuples():
        as_good = data.query("seconds <= @row.seconds and accuracy >= @row.accuracy")
        assert row.frontier == (len(as_good) == 1)
    assert not list(rates.folder.rglob("*.safetensors"))  # the weights that wrote the replies are gone


def test_the_command_prints_quality_first(rates, workbench):
    sets = [word for name, value in BASE.given().items() for word in ("--set", f"{name}={json.dumps(value)}")]
    out, _ = workbench(
        "ablate",
        *sets,
        "--set",
        f"output_dir={rates.folder}",
        "--vary",
        "learning_rate=1e-9,1e-3",
        "--vary",
        "seed=0,1,2",
    )
    assert out.index("pick the shorter") < out.index("step_seconds")
