"""Advice about showing, naming and exporting results."""

import re

import pytest

import workbench as wb
from advice.sites import follows
from support import finished
from workbench.results.trace import chrome_trace


@pytest.fixture
def study():
    return wb.forecast(wb.Config(ranks=2), lengths=(8, 4, 4), dispatch=["allgather", "alltoallv"])


def meant(message):
    return re.search(r"Did you mean '(.*)'\?", message)[1]


@follows("report/sections.py", "there is no section")
def test_a_mistyped_section(told, study):
    section = meant(told(study.report, sections=["metod"]))
    assert '<h2 id="method">' in study.report(sections=[section]).read_text()


@follows("results/authoring.py", "give a dict from label to name")
def test_names_that_do_not_say_whose_they_are(told, study):
    assert "a list of 2 names" in told(study.annotate, names="old")
    study.annotate(names=["old", "new"])
    study.annotate(names={"new": "newer"})
    assert study.labels == ["old", "newer"]


@follows("results/authoring.py", "give each run its own name")
def test_one_name_for_two_runs(told, study):
    told(study.annotate, names=["ours", "ours"])
    study.annotate(names=["theirs", "ours"])
    assert study.labels == ["theirs", "ours"]


@follows("results/authoring.py", "there is no run")
def test_a_name_for_a_mistyped_label(told, study):
    study.annotate(names={meant(told(study.annotate, names={"alltoalv": "ours"})): "ours"})
    assert study.labels == ["allgather", "ours"]


@follows("results/trace.py", "choose a real run")
def test_a_trace_of_a_forecast(told, study):
    told(chrome_trace, study[0])
    assert "traceEvents" in chrome_trace(finished(model="tiny-dense", max_steps=2, pairs_per_step=2))


@follows("ui/pages.py", "there is no panel")
def test_a_mistyped_panel(told, study):
    results = wb.ui.Results(study, panels=[meant(told(wb.ui.Results, study, panels=["step_tim"]))])
    results.wait(120)
    assert "<img" in results._body.value


@follows("report/page.py", "run one first")
def test_a_report_of_nothing(told):
    told(wb.Study().report)
    assert wb.Study([finished(model="tiny-dense", max_steps=2, pairs_per_step=2)]).report().is_file()


@pytest.mark.slow
@follows("report/page.py", "name a file")
def test_a_report_in_place_of_a_folder(told, study, tmp_path):
    assert study.report(told(study.report, tmp_path).rpartition("such as ")[2]).is_file()
