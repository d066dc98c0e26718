"""A study belongs to its folder: it has a name, grows there, and is found, stopped and continued by anyone."""

import datetime
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import workbench as wb
from support import until
from workbench.data import tokens
from workbench.results import activity, listing
from workbench.runner import folders
from workbench.runner.experiment import Experiment
from workbench.runner.plan import make_plan
from workbench.runner.saved_plan import ablation_of

BASE = wb.Config(model="tiny-dense", model_overrides={"num_hidden_layers": 1}, pairs_per_step=2, max_steps=2, rounds=0)
RELEASED = Path(__file__).parents[1] / "released" / "format-1"


@pytest.fixture(autouse=True)
def _leave_nothing_running():
    yield
    for study in listing.studies():
        wb.stop(study.folder)


def ids(study):
    return [run.id for run in study]


def test_a_study_that_grows_trains_only_what_is_new_and_reopens_in_its_order():
    first = wb.ablate(BASE, beta=[0.1, 0.2])
    assert first.folder == Path("runs/tiny-dense-beta").resolve()
    wider = wb.ablate(BASE, beta=[0.3, 0.1, 0.2])
    assert (wider.folder, ids(wider)[1:]) == (first.folder, ids(first))
    deeper = wb.ablate(BASE, beta=[0.3, 0.1, 0.2], packing=[True, False])
    assert (deeper.folder, ids(deeper)[::2]) == (first.folder, ids(wider))
    assert wb.load(first.folder).runs == deeper.runs
    (row,) = wb.list_studies().to_dict("records")
    assert (row["name"], row["status"], row["folder"]) == ("tiny-dense-beta", "finished", str(first.folder))
    assert list(row["axes"].items()) == [("beta", [0.3, 0.1, 0.2]), ("packing", [True, False])]


def test_other_rounds_train_nothing_and_time_only_what_is_missing():
    untimed = wb.ablate(BASE, packing=[True, False])
    five, six = (wb.ablate(BASE.replace(rounds=rounds), packing=[True, False]) for rounds in (5, 6))
    assert ids(untimed) == ids(five) == ids(six) and six.rounds[:5] == five.rounds and len(six.rounds) == 6
    assert {run.given["rounds"] for run in wb.load(six.folder)} == {6}


def test_other_studies_get_folders_of_their_own():
    wb.ablate(BASE, beta=[0.1, 0.2])
    wb.ablate(BASE.replace(output_dir="runs/mine"), packing=[True, False])
    others = [(BASE.replace(seed=1), {"beta": [0.1, 0.2]}), (BASE, {"packing": [True, False]})]
    assert [Experiment(make_plan(*one)).folder.name for one in others] == ["tiny-dense-beta-2", "tiny-dense-packing"]
    assert (
        wb.run(BASE).config["output_dir"] == wb.run(BASE).config["output_dir"] == os.path.abspath("runs/tiny-dense-run")
    )


def test_a_name_is_any_text_and_finds_its_study_whatever_the_settings():
    unnamed = wb.ablate(BASE)
    name = "../Q3: 试验 <b>"
    named = wb.ablate(BASE.replace(study_name=name))
    assert (named.runs, wb.load(named.folder)[0].config["study_name"]) == (unnamed.runs, name)
    assert wb.ablate(BASE.replace(study_name=name, seed=1)).folder == named.folder == listing.find(name).folder
    other = wb.ablate(BASE.replace(study_name="Q3 试验 b", seed=1))
    assert other.folder == Path("runs/Q3-试验-b").resolve()
    assert wb.list_studies()["name"].tolist() == ["Q3 试验 b", name]


def test_only_its_name_or_its_folder_lets_a_study_grow_and_never_its_copy():
    named = wb.ablate(BASE.replace(study_name="Published"), beta=[0.1, 0.2])
    unnamed = wb.ablate(BASE, packing=[True, False])
    elsewhere = wb.ablate(BASE.replace(study_name="X", output_dir="elsewhere"))
    wb.ablate(BASE.replace(output_dir=unnamed.folder), packing=[True, False])
    for study in (named, unnamed):
        shutil.copytree(study.folder, f"runs/A-backup-of-{study.folder.name}")

    def folder_of(config, **axes):
        return Experiment(make_plan(config, axes)).folder

    assert folder_of(BASE.replace(study_name="Published"), beta=[0.1, 0.7]) == named.folder
    assert folder_of(BASE, beta=[0.1, 0.2]) == named.folder and not folder_of(BASE, beta=[0.1, 0.7]).exists()
    assert folder_of(BASE, packing=[True, False], seed=[0, 1]) == unnamed.folder
    assert folder_of(BASE.replace(study_name="X"), seed=[0, 1]) == elsewhere.folder == wb.load("X").folder


@pytest.mark.slow
def test_a_smaller_plan_does_not_make_the_study_forget_what_it_has_left_undone():
    def stop_in_the_third(experiment, _):
        if experiment.progress.current == 2:
            experiment.stop()

    Experiment(make_plan(BASE, {"beta": [0.1, 0.2, 0.3, 0.4]}), listener=stop_in_the_third).run()
    study = wb.ablate(BASE, beta=[0.1, 0.2])
    assert listing.find(study.folder).status == "stopped"
    assert [run.config["beta"] for run in wb.resume(study.folder).finished] == [0.1, 0.2, 0.3, 0.4]
    wb.ablate(BASE, beta=[0.1, 0.2])
    assert listing.find(study.folder).status == "finished"


def test_a_silent_process_is_running_if_it_is_still_the_one_that_left_the_mark():
    """As when it is suspended. Taken for dead, it would come to share its journal with another."""
    mark = activity.Mark(Path(), [], activity.Progress())
    mark.write()
    (path,) = Path("running").iterdir()
    began = psutil.Process().create_time()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(activity, "SILENT_SECONDS", 0)
        for last_heard, is_running in ((began + 0.1, True), (began - 10, False)):
            os.utime(path, (last_heard, last_heard))
            assert bool(activity.running(Path())) == is_running


def test_refused_input_leaves_no_folder():
    for detach in (False, True):
        with pytest.raises(wb.InputError, match=r"missing\.jsonl"):
            wb.ablate(BASE.replace(data="missing.jsonl"), detach=detach)
    assert not Path("runs").exists() and wb.list_studies().empty


def test_a_study_elsewhere_is_listed_where_it_was_started_and_continues_after_a_move(monkeypatch):
    study = wb.ablate(BASE.replace(output_dir="elsewhere/mine"), beta=[0.1, 0.2])
    wb.run(BASE.replace(output_dir=study.folder))  # which leaves it that study
    assert wb.list_studies()["axes"].tolist() == wb.list_studies("elsewhere")["axes"].tolist() == [{"beta": [0.1, 0.2]}]
    shutil.move("elsewhere", "moved")
    assert wb.list_studies().empty
    monkeypatch.chdir("moved")
    assert wb.resume("mine")[1] == study[1] and not Path("elsewhere").exists()


def test_a_template_that_writes_the_date_does_not_make_yesterdays_runs_useless(monkeypatch):
    config = BASE.replace(chat_template="{{ strftime_now('%d %B') }}{% for m in messages %}{{ m.content }}{% endfor %}")
    yesterday = wb.ablate(config, packing=[True])
    monkeypatch.setattr(tokens, "STARTED", tokens.STARTED + datetime.timedelta(days=1))
    today = wb.ablate(config, packing=[True, False])
    assert today[0] == yesterday[0] and today.comparisons[1].parity.verdict == "same"


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_without_its_plan_a_study_is_listed_and_continued_from_its_runs(damage):
    study = wb.ablate(BASE, beta=[0.1, 0.2])
    damage(study.folder / "study.json")
    assert wb.list_studies()[["axes", "status"]].values.tolist() == [[{"beta": [0.1, 0.2]}, "finished"]]
    assert wb.resume(study.folder).runs == study.runs


def test_the_first_releases_folders_are_listed_and_still_found_by_their_hash():
    rows = wb.list_studies(RELEASED)
    assert sorted(rows["name"]) == ["forecast", "format-1"] and set(rows["status"]) == {"finished"}
    plan = make_plan(wb.Config(model="tiny-dense", threads=1), {"beta": [0.1, 0.2]})
    Path("runs/study-4878eddc").mkdir(parents=True)  # as b05cfe7 names it
    assert folders.existing(plan, ablation=True) == Path("runs/study-4878eddc").resolve()


@pytest.mark.parametrize("design", ["grid", "one-at-a-time", "cumulative"])
def test_a_saved_study_gives_back_its_axes_and_design(design, monkeypatch):
    monkeypatch.setattr(Experiment, "_carry_out", lambda _: None)
    axes = {"packing": [True, False], "model_overrides.hidden_size": [64, 128], "pipeline_parallel_degree": [1, 2]}
    axes |= {"beta": [0.1, 0.3, 0.2]}
    study = wb.ablate(BASE, axes, design=design)
    plan = make_plan(*ablation_of(listing.find(study.folder)))
    assert folders.identities(plan) == folders.identities(make_plan(BASE, axes, design))
    assert folders.existing(plan, ablation=True) == study.folder


def test_a_failed_study_says_why():
    wb.ablate(BASE.replace(max_grad_norm=0, max_steps=5), learning_rate=[1e-3, 1e30])
    (study,) = listing.studies()
    assert study.status == "failed" and "learning_rate" in study.manifest.error


def shell(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "workbench", *arguments], capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.slow
def test_a_detached_study_outlives_its_shell_and_others_list_stop_and_continue_it():
    Path("config.json").write_text(json.dumps(BASE.given()))
    folder = Path(shell("ablate", "config.json", "--vary", "max_steps=2,100000", "--detach").strip())
    (row,) = json.loads(shell("list", "--json"))
    assert (row["status"], row["folder"], row["axes"]) == ("running", str(folder), {"max_steps": [2, 100000]})
    until(lambda: listing.find(folder).progress.step > 2)
    assert [run.status for run in wb.load(folder)] == ["ok"]
    shell("stop", row["name"])
    before = wb.load(folder)
    assert [run.status for run in before] == ["ok", "stopped"] and "stopped" in shell("list")

    shell("resume", str(folder), "--detach")
    until(lambda: listing.find(folder).progress.step)
    assert [run.status for run in wb.load(folder)] == ["ok"]
    after = wb.stop(folder)
    assert after.runs == before.runs and len(after[1].steps) > len(before[1].steps)
    assert after[1].steps[: len(before[1].steps)].equals(before[1].steps)  # with their seconds, so not taken again
    assert after[1].steps["step"].tolist() == list(range(1, len(after[1].steps) + 1))
    assert (folder / "detached.log").read_text() == ""


@pytest.mark.slow
def test_a_detached_study_gets_registered_code_and_the_same_study_here_waits_for_it():
    @wb.register("loss")
    def mine(scores):
        return -scores.margin

    base = BASE.replace(loss_type="mine")
    started = wb.ablate(base, seed=[0, 1], detach=True)
    assert activity.running(started.folder)
    here = wb.ablate(base, seed=[0, 1])
    assert [run.status for run in here] == ["ok", "ok"] and wb.load(started.folder).runs == here.runs
    assert any("2 finished run(s) were taken" in notice for notice in here.notices)
