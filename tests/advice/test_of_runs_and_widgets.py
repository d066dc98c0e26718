"""Advice about runs, what is made of them, and the widgets' arguments."""

import pytest

import workbench as wb
from advice.doing import SMALL_MODEL, case, suggested, write
from advice.sites import follows

SMALL = wb.Config(model=SMALL_MODEL, max_steps=3, pairs_per_step=1)


@follows("runner/collector.py", "a lower learning_rate")
def test_a_run_that_diverges(told):
    told.text(wb.run(SMALL.replace(learning_rate=1e30)).error)
    assert wb.run(SMALL.replace(learning_rate=1e-3)).status == "ok"


@follows("ui/study_bar.py", "press Run first")
def test_timing_more(told):
    bench = wb.Workbench(SMALL.replace(rounds=0))
    told(bench.time_more)
    bench.run().wait(120)
    assert len(bench.time_more(1).wait(120)) == 1
    bench.close()


@pytest.mark.parametrize(
    ("make", "wrong"),
    [
        case("ui/bench.py", "no ready-made study", wb.Workbench, "dispach"),
        case("ui/controls.py", "no group", lambda group: wb.ui.Controls(groups=[group]), "everything"),
        case("ui/forecast.py", "no control", lambda name: wb.ui.Forecast().set(**{name: 16}), "rank"),
    ],
)
def test_an_unknown_name(told, make, wrong):
    for name in suggested(told(make, wrong)):
        make(name)


@follows("ui/bench.py", "give a Config")
def test_a_ready_made_study_with_other_axes(told):
    told(wb.Workbench, "dispatch", seed=[1, 2])
    assert wb.Workbench(wb.Config(), seed=[1, 2]).axes == {"seed": [1, 2]}


@follows("ui/data.py", "keep one value")
def test_an_axis_in_the_data_view(told):
    view = wb.ui.DataView()
    for lengths in ([64, 128], [64]):
        view._form.update({"max_seq_len": lengths})
        assert view._drawing.wait(30)
        shown = told.text(view._summary.value)
    assert "Cut at 64 tokens" in shown


@follows("ui/config_file.py", "Type the path")
def test_opening_no_file(told):
    controls = wb.ui.Controls()
    controls._file.read()
    told.text(controls._file.outcome.value)
    controls._file.path.value = write("mine.yaml", "seed: 3")
    controls._file.read()
    assert controls.config.seed == 3
