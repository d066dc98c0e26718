"""Resuming gives the run that was never interrupted."""

import datetime
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import workbench as wb
from support import finished, sent
from workbench.catalog.architecture import Architecture
from workbench.data import tokens
from workbench.runner import pool
from workbench.runner.experiment import Experiment
from workbench.runner.launch import Launch
from workbench.runner.plan import make_plan
from workbench.weights.checkpoints import Checkpoint

# Eight pairs, three a step: step 4 is in the middle of the second epoch.
DATA = [{"prompt": f"Count to {n}.", "chosen": "Sure: " + "1" * n, "rejected": "No." + "!" * n} for n in range(8)]
BASE = {
    "data": DATA,
    "pairs_per_step": 3,
    "max_steps": 6,
    "save_steps": 4,
    "lr_scheduler_type": "cosine",
    "hidden_dropout": 0.1,
}


def saved(run, step):
    return Path(run.config["output_dir"]) / "checkpoints" / run.id / f"step-{step}"


def state(folder):
    found = Checkpoint.find(folder)
    return {key: found.whole(*key.split("/")) for key in found.fragments()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"model": "tiny-dense"},
        {"model": "tiny-dense", "lora": True, "precompute_reference": True},
        {"model": "tiny-dense", "ref_model_update_steps": 3, "ranks": 2, "sharding": "stage1"},
        {"ranks": 2},
        {"ranks": 2, "expert_parallel_degree": 1},
        {"ranks": 2, "sharding": "stage1"},
        {"ranks": 2, "sharding": "stage1", "dtype": "bfloat16", "ref_model_update_steps": 3, "overlap": "paired"},
        {"ranks": 2, "sharding": "stage2", "dispatch_dtype": "float8", "forced_routing": 2},
        {"ranks": 2, "sharding": "stage3", "dtype": "bfloat16", "ref_model_update_steps": 3},
        {"ranks": 2, "pipeline_parallel_degree": 2, "virtual_pp_degree": 2, "micro_batches": 2},
        {"ranks": 4, "sharding": "stage1", "expert_parallel_degree": 2, "tensor_parallel_degree": 2},
    ],
    ids=str,
)
def test_the_same_layout_resumes_bit_for_bit(layout):
    whole = finished(**BASE, **layout)
    resumed = finished(**BASE, **layout, resume_from_checkpoint=saved(whole, 4))
    columns = ["step", "loss", "grad_norm", "rewards/chosen"]
    assert resumed.steps[columns].values.tolist() == whole.steps[columns][4:].values.tolist()
    got, want = state(saved(resumed, 6)), state(saved(whole, 6))
    assert got.keys() == want.keys() and any(key.startswith("second_moment") for key in want)
    assert all(np.array_equal(got[key], want[key]) for key in want)


@pytest.mark.slow
def test_other_layouts_open_it_and_the_ledger_shows_what_is_broadcast():
    whole = finished(**BASE, ranks=4, tensor_parallel_degree=2, sharding="stage1", dispatch="allgather")
    model = Architecture(**whole.architecture)
    layouts = [
        {},
        {"ranks": 2},
        {"ranks": 2, "sharding": "stage1"},
        {"ranks": 2, "pipeline_parallel_degree": 2, "fused": False},
    ]
    runs = [finished(**BASE, **layout, resume_from_checkpoint=saved(whole, 4)) for layout in layouts]
    for run in runs:
        np.testing.assert_allclose(run.steps["loss"], whole.steps["loss"][4:], atol=1e-5)
    dense = 4 * (model.parameters - model.expert_parameters)
    assert [sent(run, purpose="checkpoint") for run in runs] == [0, 3 * dense, 0, 0]
    assert sent(runs[1], purpose="checkpoint", rank=0) == 3 * dense


def test_a_folder_gives_its_newest_checkpoint_and_bad_ones_are_refused_by_name():
    settings = {"model": "tiny-dense", "save_steps": 1, "output_dir": "out"}
    first = finished(**settings, max_steps=2)
    assert finished(**settings, max_steps=3, resume_from_checkpoint="out").steps["step"].tolist() == [3]
    again = wb.Config(**settings, max_steps=4, pairs_per_step=5, resume_from_checkpoint=saved(first, 2))
    for change, message in [
        ({"model": "tiny-moe"}, "another model: 'tiny-dense'"),
        ({"seed": 1}, "another model"),
        ({"shuffle": False}, "other pairs"),
        ({"lora": True}, "lora=False"),
        ({"max_steps": 2}, "at step 2 already"),
        ({"resume_from_checkpoint": "nowhere"}, "holds no checkpoint"),
    ]:
        with pytest.raises(wb.InputError, match=message):
            wb.run(again.replace(**change))
    for name, place in (("rank-0.safetensors", -5), ("checkpoint.json", 70)):
        file = saved(first, 2) / name
        damaged = bytearray(file.read_bytes())
        damaged[place] ^= 1
        file.write_bytes(damaged)
        with pytest.raises(wb.InputError, match=f"{name} is damaged"):
            wb.run(again)


@pytest.mark.slow
def test_stop_saves_a_checkpoint():
    plan = make_plan(wb.Config(ranks=2, max_steps=500, save_steps=400, pairs_per_step=2))
    (run,) = Experiment(plan, ablation=False, listener=lambda e, _: e.progress.done == 2 and e.stop()).run()
    assert run.status == "stopped"
    assert Checkpoint.find(run.config["output_dir"]).manifest.step == len(run.steps) >= 2


@pytest.mark.slow
def test_an_interrupt_saves_a_checkpoint_and_the_run_before_it_is_raised():
    def interrupt(experiment, changed):
        if experiment.progress.done == 2 and not changed:
            signal.raise_signal(signal.SIGINT)

    plan = make_plan(wb.Config(max_steps=500, save_steps=400, pairs_per_step=2, output_dir="out"))
    with pytest.raises(KeyboardInterrupt, match="saved in"):
        Experiment(plan, ablation=False, listener=interrupt).run()
    (run,) = wb.load("out")
    assert run.status == "stopped" and Checkpoint.find("out").manifest.step == len(run.steps) >= 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_resuming_another_training_says_so():
    settings = {"model": "tiny-dense", "pairs_per_step": 1, "output_dir": "out"}
    finished(**settings, loss_type="ipo", max_steps=1, save_steps=1)
    same, other = (
        finished(**settings, loss_type=loss, max_steps=2, resume_from_checkpoint="out") for loss in ("ipo", "hinge")
    )
    assert same.notices == [] and "step-1, which was trained with loss_type='ipo'" in other.notices[0]


def kill_during_a_save(pids, victim, earlier_drafts):
    """Freezes the ranks whenever a checkpoint is being written, and kills one if they froze before it was whole."""

    def is_saving():
        return bool(set(Path("out").glob("checkpoints/*/.step-*")) - earlier_drafts)

    while True:
        if is_saving():
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            while any(psutil.Process(pid).status() != psutil.STATUS_STOPPED for pid in pids):
                time.sleep(0.001)
            if is_saving():
                return os.kill(victim, signal.SIGKILL)
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
        time.sleep(0.001)


@pytest.mark.slow
@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_killing_a_rank_never_loses_the_last_checkpoint(kills):
    """Every second kill falls inside a save, and the others at any moment."""
    config = wb.Config(ranks=2, pairs_per_step=2, max_steps=400, save_steps=1, output_dir="out")
    rng, reached = random.Random(0), 0
    for number in range(kills):
        plan = make_plan(config.replace(resume_from_checkpoint="out" if reached else None))
        in_a_save = number % 2 == 0
        drafts = set(Path("out").glob("checkpoints/*/.step-*"))

        def kill_soon(experiment, changed, plan=plan, in_a_save=in_a_save, drafts=drafts):
            if experiment.progress.done == 2 and not changed:
                pids = [hello.pid for hello in pool._pools[Launch.of(plan.runs[0].config)].hellos.values()]
                if in_a_save:
                    threading.Thread(target=kill_during_a_save, args=[pids, rng.choice(pids), drafts]).start()
                else:
                    threading.Timer(rng.uniform(0, 0.3), os.kill, [rng.choice(pids), signal.SIGKILL]).start()

        (run,) = Experiment(plan, ablation=False, listener=kill_soon).run()
        assert run.status == "failed" and run.steps["step"].iloc[0] == reached + 1
        reached = Checkpoint.find("out").manifest.step
        assert reached >= run.steps["step"].iloc[-1] - 1
        if in_a_save:
            assert [path.name for path in saved(run, 0).parent.glob(".step-*")] == [f".step-{reached + 1}.part"]


def test_a_second_epoch_follows_a_short_last_step_even_if_an_old_checkpoint_is_damaged():
    settings = {"model": "tiny-dense", "data": DATA, "max_steps": None, "save_steps": 1}
    first = finished(**settings, num_train_epochs=1, output_dir="out")
    (saved(first, 1) / "checkpoint.json").write_text("")
    second = finished(**settings, num_train_epochs=2, resume_from_checkpoint="out")
    assert second.steps["step"].tolist() == [3, 4]
    assert sorted(second.table("pairs")["origin"]) == sorted(first.table("pairs")["origin"])


@pytest.mark.slow
def test_a_second_stop_does_not_wait_for_the_checkpoint():
    def stop_twice(experiment, _):
        if experiment.progress.done == 1:
            experiment.stop()
            experiment.stop()

    (run,) = Experiment(make_plan(wb.Config(max_steps=500, save_steps=400)), ablation=False, listener=stop_twice).run()
    assert (run.status, len(run.steps), run.peak_memory) == ("stopped", 1, [])


def test_a_template_that_writes_the_date_resumes_on_a_later_day(monkeypatch):
    template = "{{ strftime_now('%d %B') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    settings = BASE | {"model": "tiny-dense", "chat_template": template}
    whole = finished(**settings)
    monkeypatch.setattr(tokens, "STARTED", tokens.STARTED + datetime.timedelta(days=1))
    resumed = finished(**settings, resume_from_checkpoint=saved(whole, 4))
    assert resumed.steps["loss"].tolist() == whole.steps["loss"][4:].tolist()
    assert finished(**settings).mathematics["data"] != whole.mathematics["data"]
