"""A dispatcher, a kernel or a model that is added to the catalog shows in the widgets and the figures by itself."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from workbench.catalog import registry
from workbench.catalog.dispatchers import DISPATCHERS, forecastable
from workbench.catalog.families import PRESETS, SHAPES
from workbench.studies import STUDIES
from workbench.sweeps.result import Sweep
from workbench.ui import Controls, DispatchSweep, Forecast

MOE = wb.Config(model="Mixtral-8x7B", dtype="bfloat16", ranks=8, lora=True, max_seq_len=128)


def never_run(x, experts, weights, exchange):
    raise NotImplementedError


def sends(times):
    """Declares so many times the copies that alltoallv sends."""
    return lambda traffic: traffic.round_trip(times * traffic.copies)


def sends_nothing(traffic):
    traffic.round_trip(0 * traffic.copies)
    traffic.permuted_rows = traffic.kept_rows = 0 * traffic.permuted_rows


@pytest.fixture(params=["built in", "registered"])
def six_more(request, monkeypatch):
    """Adds six dispatchers, of which the last is faster than any other."""
    for number, traffic in enumerate([sends(2), sends(3), sends(4), sends(5), sends(6), sends_nothing]):
        if request.param == "registered":
            wb.register("dispatcher", never_run, name=f"new{number}", traffic=traffic)
        else:
            monkeypatch.setitem(
                DISPATCHERS, f"new{number}", dataclasses.replace(DISPATCHERS["alltoallv"], traffic=traffic)
            )


def legend_of(figure):
    (legend,) = figure.legends
    return {
        text.get_text(): patch.get_facecolor() for text, patch in zip(legend.texts, legend.get_patches(), strict=True)
    }


@pytest.mark.slow
def test_every_dispatcher_has_a_colour_of_its_own(six_more):
    colours = legend_of(wb.plots.scaling(MOE, ranks=[8]))
    assert set(colours) == set(forecastable(with_nodes=False)) and len(set(colours.values())) == len(colours) > 8
    assert legend_of(wb.plots.crossover(MOE, hardware="a100", ranks=[8], top_k=[4])) == {"new5": colours["new5"]}

    point = {
        "ranks": 2,
        "link": None,
        "hidden": 8,
        "tokens": 8,
        "top_k": 1,
        "basis": "measured",
        "oversubscribed": False,
        **dict.fromkeys(["speedup", "speedup_low", "speedup_high"], 1.0),
    }
    rows = [point | {"dispatch": name, "bytes_sent": 1, "formula_bytes": 1, "seconds": 1} for name in DISPATCHERS]
    sweep = Sweep("dispatch", pd.DataFrame(rows), {"experts": 8, "backward": True, "routing": "uniform"})
    assert len(set(legend_of(sweep.figure()).values())) == len(DISPATCHERS)


@pytest.mark.slow
def test_the_widgets_offer_every_dispatcher(six_more):
    assert [tick.description for tick in DispatchSweep().dispatchers.children] == list(DISPATCHERS)
    assert list(Forecast(MOE)._controls["dispatch"].options) == forecastable()


def test_a_ready_made_study_has_every_built_in_dispatcher():
    assert STUDIES["dispatchers"].axes == {"dispatch": [name for name in DISPATCHERS if name != "two_hop"]}


def test_a_sweep_on_screen_offers_a_new_dispatcher_and_keeps_its_ticks():
    tool = DispatchSweep()
    for tick in tool.dispatchers.children:
        tick.value = not tick.value
    before = [tick.value for tick in tool.dispatchers.children]
    wb.register("dispatcher", never_run)
    assert [tick.description for tick in tool.dispatchers.children] == list(DISPATCHERS)
    assert [tick.value for tick in tool.dispatchers.children] == [*before, False]


@pytest.mark.slow
def test_a_forecast_on_screen_offers_a_new_dispatcher_if_it_declares_its_traffic():
    listeners = list(registry.listeners)
    widget = Forecast(MOE.replace(dispatch="alltoallv_dedup"))
    wb.register("dispatcher", never_run, name="silent")
    wb.register("dispatcher", never_run, name="declared", traffic=sends(2))
    menu = widget._controls["dispatch"]
    assert "declared" in menu.options and "silent" not in menu.options
    assert widget.config.dispatch == "alltoallv_dedup"

    widget.set(dispatch="declared")
    first = widget._summary.value
    assert widget.study[0].config["dispatch"] == "declared" and "bench-error" not in first
    wb.register("dispatcher", never_run, name="declared", traffic=sends(3))  # its cell is run again
    assert widget._drawing.wait(30)
    assert widget._summary.value != first and "bench-error" not in widget._summary.value

    wb.register("dispatcher", never_run, name="free", traffic=sends_nothing)
    widget._search()
    assert widget._controls["dispatch"].value == "free"
    widget.close()
    assert registry.listeners == listeners


def test_new_models_are_offered(monkeypatch):
    monkeypatch.setitem(SHAPES, "Another-8x7B", SHAPES["Mixtral-8x7B"])
    widget = Forecast(MOE)
    widget.set(model="Another-8x7B")
    assert widget.study[0].config["model"] == "Another-8x7B"

    for number in range(9):
        monkeypatch.setitem(PRESETS, f"tiny-{number}", PRESETS["tiny-dense"])
    controls = Controls(groups=["model"])
    box = next(field for field in controls._fields if field.name == "model")._other
    assert list(box.options) == list(PRESETS)
    box.value = "tiny-8"
    assert controls.config.model == "tiny-8"


NEW_KERNELS = """
KERNELS["toy"] = Kernel(_elementwise, Toggle("use_toy", "Toy", "New.", common=True))
KERNELS["odd"] = Kernel(_elementwise, Toggle("use_odd", "Odd", "New.", common=True), Block("odd part", lambda _: False))
"""
WITH_NEW_KERNELS = """
import workbench as wb
from workbench.cli.inspect import reference

assert {"use_toy", "use_odd"} <= {field.name for field in wb.ui.Controls(groups=["kernels"])._fields}
assert {"toy", "odd"} <= {tick.description for tick in wb.ui.KernelSweep().kernels}
assert "`use_toy`" in reference()
axes = wb.Workbench("fusions").axes
assert "use_toy" in axes and "use_odd" not in wb.studies.STUDIES["fusions"].axes
assert wb.forecast(use_toy=[False, True]).labels == ["toy off", "toy on"]
"""


def test_new_kernels_are_offered(tmp_path):
    """In a copy of the package, since a toggle becomes a setting when that is imported."""
    catalog = shutil.copytree(Path(wb.__file__).parent, tmp_path / "later" / "workbench") / "catalog" / "kernels.py"
    catalog.write_text(catalog.read_text().replace("\nKERNEL_OF_TOGGLE =", f"{NEW_KERNELS}\nKERNEL_OF_TOGGLE ="))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "later")}
    done = subprocess.run([sys.executable, "-c", WITH_NEW_KERNELS], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
