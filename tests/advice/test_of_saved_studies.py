import json
import re
import shutil
from pathlib import Path

import pytest

import workbench as wb
from advice.sites import follows
from lasting.test_nothing_lost import put_a_file_in_its_place, study_with
from support import until
from workbench.api.results import as_study
from workbench.catalog import registry
from workbench.results import listing

BASE = wb.Config(model="tiny-dense", model_overrides={"num_hidden_layers": 1}, pairs_per_step=1, max_steps=2, rounds=0)


def meant(message):
    return re.search("Did you mean '(.*)'", message)[1]


@follows("runner/folders.py", "call .save(folder)")
def test_a_study_whose_folder_went(told):
    study = study_with(put_a_file_in_its_place, BASE.replace(max_steps=3, output_dir="study"), beta=[0.1, 0.2])
    told.text(study.unsaved)
    assert wb.load(as_study(study).save("elsewhere")).runs == study.runs


@follows("results/listing.py", "suggest(wanted")
@follows("results/listing.py", "Give one's folder")
def test_a_study_by_a_mistyped_or_shared_name(told):
    study = wb.ablate(BASE.replace(study_name="monday"))
    assert wb.resume(meant(told(wb.resume, "mondey"))).runs == study.runs
    shutil.copytree(study.folder, "runs/copy")
    for folder in told(wb.stop, "monday").rpartition(": ")[2].split(", "):
        assert wb.stop(folder).runs == study.runs


@follows("runner/saved_plan.py", "Register it first")
def test_continuing_a_study_of_registered_code(told):
    def mine(scores):
        return -scores.margin

    wb.register("loss")(mine)
    study = wb.ablate(BASE.replace(loss_type="mine"))
    registry.install([])
    told(wb.resume, study.folder)
    wb.register("loss")(mine)
    assert wb.resume(study.folder).runs == study.runs


@follows("runner/saved_plan.py", "Continue it from")
def test_continuing_from_another_working_folder(told, monkeypatch):
    Path("pairs.jsonl").write_text(json.dumps({"prompt": "a", "chosen": "b", "rejected": "c"}))
    study = wb.ablate(BASE.replace(data="pairs.jsonl"))
    monkeypatch.chdir("runs")
    monkeypatch.chdir(told(wb.resume, study.folder).rpartition(" from ")[2])
    assert wb.resume(study.folder).runs == study.runs


@pytest.mark.slow
@follows("cli/studies.py", "write it as RUN=NAME")
@follows("cli/studies.py", "the study has no run")
def test_naming_runs_in_a_report_from_the_shell(told, workbench):
    folder = str(wb.ablate(BASE, beta=[0.1, 0.25]).folder)
    told.text(workbench("report", folder, "--name", "beta=0.1", status=2)[1])
    mistyped = told.text(workbench("report", folder, "--baseline", "bet=0.25", status=2)[1])
    Path("notes.md").write_text("*Déjà* vu", "utf-16")
    options = ["--name", "beta=0.1=β=small", "--baseline", meant(mistyped), "--title", "Ours", "--notes", "notes.md"]
    workbench("report", folder, *options)
    assert wb.load(folder).labels == ["β=small", "beta=0.25"]
    assert all(text in Path("report.html").read_text("utf-8") for text in ("<h1>Ours", "<em>Déjà</em> vu"))


@pytest.mark.slow
@follows("cli/train.py", "Leave --report out")
def test_a_report_of_a_detached_study(told, workbench):
    Path("config.json").write_text(json.dumps(BASE.given()))
    told.text(workbench("ablate", "config.json", "--detach", "--report", "report.html", status=2)[1])
    folder = workbench("ablate", "config.json", "--detach")[0].strip()
    until(lambda: listing.find(folder).status == "finished")
    workbench("report", folder)
    assert "tiny-dense" in Path("report.html").read_text()
