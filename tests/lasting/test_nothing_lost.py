"""Inputs that change under a study, folders that cannot be written, and checkpoints that make room."""

import errno
import json
import shutil
from pathlib import Path

import pytest

import workbench as wb
from workbench.results import store
from workbench.runner.experiment import Experiment
from workbench.runner.plan import make_plan

BASE = wb.Config(model="tiny-dense", max_steps=4, pairs_per_step=2, rounds=0, output_dir="study")


def write_pairs(count):
    records = ({"prompt": f"Why {n} of {count}?", "chosen": "So.", "rejected": "No."} for n in range(count))
    Path("pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def study_with(event, config, **axes):
    """`event` happens at the first run's second step."""
    due = [event]

    def listen(experiment, _):
        if experiment.progress.step == 2 and due:
            due.pop()()

    study = Experiment(make_plan(config, axes), listener=listen).run()
    assert not due
    return study


@pytest.mark.parametrize("event", [lambda: Path("pairs.jsonl").rename("gone"), lambda: write_pairs(30)])
def test_a_study_trains_on_and_records_what_it_read(event):
    write_pairs(10)
    config = BASE.replace(data="pairs.jsonl", eval_data=0.2, eval_replies=1, reply_tokens=2)
    first, second = study_with(event, config, beta=[0.1, 0.2])
    assert (first.status, second.status) == ("ok", "ok")
    assert first.data == second.data and second.data["pairs"] == 10
    assert first.mathematics["data"] == second.mathematics["data"]


def test_a_run_never_trains_other_weights_than_it_records():
    shutil.copytree(Path(__file__).parents[1] / "released/read-differently/model", "model")
    weights = next(Path("model").glob("*.safetensors"))
    first, second = study_with(weights.touch, BASE.replace(model="model"), beta=[0.1, 0.2])
    assert (first.status, second.status) == ("ok", "failed") and "have changed or gone" in second.error


def put_a_file_in_its_place():
    shutil.rmtree("study")
    Path("study").touch()


@pytest.mark.slow
def test_a_study_outlives_its_folder():
    study = study_with(put_a_file_in_its_place, BASE.replace(rounds=5), packing=[True, False])
    assert [(run.status, len(run.steps)) for run in study] == [("ok", 4)] * 2
    copy = wb.load(study.unsaved.partition("A copy is in ")[2].partition(";")[0])
    assert (copy.runs, copy.rounds) == (study.runs, study.rounds) and len(copy.rounds) == 5


@pytest.fixture
def full_disk(monkeypatch):
    def write_run(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "write_run", write_run)


def test_a_run_that_can_be_saved_nowhere_reaches_its_caller(full_disk, monkeypatch):
    with pytest.warns(UserWarning, match="No space left on device. The results exist only in memory"):
        run = wb.run(BASE)
    assert run.status == "ok" and len(run.steps) == 4
    monkeypatch.undo()
    (back,) = wb.load(run.save(run.config["output_dir"] + "-elsewhere"))
    assert back.steps.equals(run.steps) and back.arrays.keys() == run.arrays.keys()


@pytest.mark.filterwarnings("ignore:Not saved")
def test_the_command_prints_such_a_run_and_fails(full_disk, workbench):
    out, said = workbench("run", "--set", "model=tiny-dense", "--set", "max_steps=2", "--json", status=1)
    assert len(json.loads(out)["steps"]) == 2 and "Saved in" not in said


def kept(run):
    return sorted(path.name for path in Path("study/checkpoints", run.id).iterdir())


def test_save_total_limit_deletes_only_the_runs_own_older_checkpoints():
    other = wb.run(BASE.replace(max_steps=2, save_steps=1))
    start = f"study/checkpoints/{other.id}/step-1"
    config = BASE.replace(max_steps=11, save_steps=1, save_total_limit=2, resume_from_checkpoint=start)
    run = wb.run(config.replace(eval_data=None))
    assert (kept(other), kept(run)) == (["step-1", "step-2"], ["step-10", "step-11"])
    later = wb.run(config.replace(max_steps=12, resume_from_checkpoint=f"study/checkpoints/{run.id}"))
    assert later.steps["step"].tolist() == [12] and kept(run) == ["step-10", "step-11"]


def test_the_best_checkpoint_is_kept_besides():
    run = wb.run(BASE.replace(save_steps=1, save_total_limit=1, eval_data=0.1, eval_steps=1, keep_best_checkpoint=True))
    assert [name for name in kept(run) if name.startswith("step")] == ["step-4"] and Path(run.best_checkpoint).is_dir()
