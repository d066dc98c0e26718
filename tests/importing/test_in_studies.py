"""Imported runs in tables, findings, panels, reports, folders and the command line."""

import json
import re
from pathlib import Path

import pytest

import workbench as wb
from importing import samples
from importing.samples import paddle_log, written
from workbench.results import phrases, reopen, reproduce
from workbench.results.tables import to_csv
from workbench.results.trace import chrome_trace

RELEASED = Path(__file__).parents[1] / "released" / "format-1"
CONFIG = wb.Config(model="tiny-moe", ranks=4, ranks_per_node=2)
NOISE = [9, 1.01, 0.99, 1.02, 0.98, 1.0, 1.01, 0.99]


@pytest.fixture
def imports():
    return wb.Study([
        wb.import_run(written("slow.log", paddle_log([2 * seconds for seconds in NOISE], world_size=4)), CONFIG),
        wb.import_run(written("<b>fast.log", paddle_log(NOISE))),
        wb.import_run(written("kineto.json", samples.kineto_trace())),
        wb.import_run(written("paddle.json", samples.paddle_trace())),
        wb.import_run(written("routing.jsonl", samples.router_trace())),
    ])  # fmt: skip


def test_two_logs_are_compared_with_an_interval_that_says_what_it_leaves_out(imports):
    study = imports.select([0, 1]).standalone()
    fast = study.table().iloc[1]
    assert fast["speedup_low"] < fast["speedup"] == pytest.approx(2) and fast["verdict"] == "faster"
    assert 0.95 < fast["step_seconds_low"] < 1 < fast["step_seconds_high"] < 1.05
    assert set(study.table()["parity"]) == {"not checked"} and not study.undecided
    assert phrases.NOT_INTERLEAVED in study.findings() and "same model" not in str(study.findings())


def test_beside_other_runs_they_change_nothing_of_those(imports):
    others = wb.load(RELEASED) + wb.forecast(CONFIG, lengths=(8, 4, 4))
    study = imports + others
    assert study.labels[:2] == ["slow (imported)", "<b>fast (imported)"] and study.labels[5:] == others.labels
    columns = ["step_seconds", "speedup", "baseline", "parity", "bytes_per_step"]
    assert study.table()[columns][5:].equals(others.table()[columns])
    assert set(study.table()["baseline"][:4]) == {"slow (imported)"}


@pytest.mark.slow
def test_what_a_source_lacks_is_missing_everywhere(imports):
    study = imports + wb.load(RELEASED)
    log, _, kineto, paddle, _ = study.labels[:5]
    table = study.table()
    assert table.loc[log, ["tokens_per_second", "bytes_per_step", "exposed_seconds"]].isna().all()
    assert table.loc[paddle, ["bytes_per_step", "peak_memory_bytes"]].isna().all()
    document = study.to_dict()["runs"][3]
    assert {row["bytes_sent"] for row in document["comm"]} == {None} == {row["forward"] for row in document["phases"]}
    assert "nan" not in to_csv(study).lower()

    assert wb.plots.step_time.data(study).loc[log].dropna().to_dict() == {"clock": pytest.approx(2)}
    for panel in (wb.plots.volume_by_purpose, wb.plots.pareto, wb.plots.overlap):
        shown = set(panel.data(study).index)
        assert kineto in shown and log not in shown and (paddle in shown) == (panel is wb.plots.overlap)
    assert wb.plots.volume_by_purpose.data(study).loc[kineto].dropna().to_dict() == {"unknown": 54_000}
    assert wb.plots.volume_by_collective.data(study).query("run == @paddle")["bytes_per_step"].isna().all()
    assert wb.plots.node_traffic.data(imports + wb.forecast(CONFIG)).index.str.contains("modelled").all()
    assert not wb.plots.volume_by_collective.applies(study[paddle])

    page = re.sub(r"base64,[^\"]*", "", study.report("report.html").read_text())
    assert "<b>fast (" not in page and "Imported runs" in page and not re.search(r"\bnan\b|>0 B|None \(", page)
    assert "(imported)" in chrome_trace(study[kineto])


def test_the_python_that_is_offered_makes_the_same_runs(imports):
    study = imports + wb.forecast(CONFIG)
    for source in (reproduce.python_source(study), reopen.python_source(study)):
        scope = {}
        exec(source, scope)
        assert set(scope["study"]) == set(study)
    assert reproduce.shell_command(imports) is None


def test_the_command_saves_runs_in_a_study_and_adds_to_it(imports, workbench):
    workbench("import", "slow.log", "--set", "model=tiny-moe", "--output-dir", "cluster")
    out, errors = workbench("import", "kineto.json", "--output-dir", "cluster", "--json")
    first, second = json.loads(out)["runs"]
    assert (first["config"]["ranks"], first["basis"], second["source"]["kinds"]) == (4, "imported", ["Kineto trace"])
    assert "1 of 4 ranks" in errors
    out, _ = workbench("import", "kineto.json", "--output-dir", "cluster", "--report", "report.html")
    assert "250 µs of communication exposed" in out and "kineto (imported)" in Path("report.html").read_text()

    study = wb.load("cluster")
    assert (
        len(study) == 2 and study[1].stored_tables == imports[2].stored_tables and study[1].source == imports[2].source
    )
    assert wb.list_studies()[["name", "status"]].to_numpy().tolist() == [["cluster", "finished"]]
    assert "only imported runs" in workbench("resume", "cluster", status=2)[1]
    assert "it is imported" in workbench("check", "cluster", status=2)[1]


@pytest.mark.slow
def test_a_study_that_was_run_here_takes_an_import_and_goes_on(imports):
    base = wb.Config(model="tiny-dense", model_overrides={"num_hidden_layers": 1}, max_steps=2, rounds=0)
    own = wb.ablate(base, beta=[0.1])
    wb.import_run("slow.log", CONFIG, output_dir=own.folder)
    assert wb.resume(own.folder).runs == own.runs
    assert [run.basis for run in wb.load(own.folder)] == ["measured", "imported"]


def test_the_command_joins_the_ranks_of_a_job_and_nothing_else(workbench):
    def runs(*arguments):
        document = json.loads(workbench("import", *arguments, "--json")[0])
        return [len(run["source"]["paths"]) for run in document["runs"]]

    traces = [written(f"{job}/{rank}.json", samples.kineto_trace(rank)) for job in "ab" for rank in (0, 1)]
    ranks = [written(f"workerlog.{rank}", paddle_log(NOISE)) for rank in (0, 1)]
    later = written("later.log", paddle_log(NOISE).replace("01-05", "01-06"))
    assert runs(*traces) == [2, 2] and runs("a", "b") == [1, 1]
    assert runs(*ranks, later, "a") == [2, 1, 1] and runs(later, "a", "--one-run") == [2]


def test_the_studies_page_imports_a_file(imports):
    page = wb.ui.Studies()
    form = page._form
    for path, outcome in (("gone.log", "gone.log does not exist"), (' "kineto.json"', "Imported kineto.json")):
        form.path.value = path
        form.confirm.click()
        page.wait(120)
        assert outcome in form.outcome.value and not form.confirm.disabled
    assert page.study.labels == wb.load("runs/imported").labels == ["kineto (imported)"]
    assert "250 µs" in page.results._body.value and "bench-error" not in page.results._body.value
    page.close()
