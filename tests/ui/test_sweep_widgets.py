"""The sweep widgets show only their latest sweep, save it, open it again, and give its code."""

import threading
from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from support import finished
from taken import copied, exported_page, exported_table
from workbench.runner import pool
from workbench.sweeps import kernels
from workbench.ui import DispatchSweep, KernelSweep

PATIENCE = 120
COUNTED = [
    "ranks",
    "link",
    "hidden",
    "tokens",
    "top_k",
    "dispatch",
    "bytes_sent",
    "routing_bytes",
    "dropped",
    "padding",
]


def small_dispatch_sweep(*recorded):
    tool = DispatchSweep(*recorded)
    for name, text in {"top_k": "2", "tokens": "16", "hidden": "32", "link": "", "experts": "6", "rounds": "5"}.items():
        (tool.axes | tool.fixed)[name].value = text
    return tool


def small_kernel_sweep():
    tool = KernelSweep()
    tool._set_controls({"kernels": ["swiglu"], "widths": ["tiny"], "tokens": [8, 16], "rounds": 1})
    return tool


@pytest.mark.slow
def test_a_dispatch_sweep_is_copied_exported_and_opened_again():
    tool = small_dispatch_sweep()
    assert tool.fixed["capacity_factor"].disabled and tool.skew.disabled and tool._takeaways.export_csv.disabled
    for tick in tool.dispatchers.children:
        tick.value = tick.name in ("allgather", "alltoall_padded")
    tool.fixed["capacity_factor"].value = "1.0"
    tool.routing.value = "skewed"
    tool.axes["link"].value = "null, 10gbe"
    sweep = tool.run().wait(PATIENCE)
    assert sweep.about["experts"] == 6 and sweep.table["dropped"].any() and tool._outdated.value == ""

    tool.axes["tokens"].value = "32"
    assert "are not those of the sweep below" in tool._outdated.value
    pd.testing.assert_frame_equal(copied(tool)["sweep"].table[COUNTED], sweep.table[COUNTED])
    assert exported_table(tool)["seconds"].tolist() == pytest.approx(sweep.table["seconds"].tolist())
    assert tool._output.value in exported_page(tool) and tool._output.value in tool._snapshot.html

    later = DispatchSweep()
    later._saved.index = 1
    pd.testing.assert_frame_equal(later.wait(PATIENCE).table, sweep.table)
    assert later._output.value == tool._output.value
    assert later._arguments() == sweep.arguments and later._outdated.value == ""


def test_a_replay_is_copied_and_opened_again():
    tool = small_dispatch_sweep(finished(ranks=2, record_routing=True, max_steps=1))
    tool.routing.value = "replayed"
    assert tool.axes["top_k"].disabled and tool.fixed["experts"].disabled
    sweep = tool.run().wait(PATIENCE)
    pd.testing.assert_frame_equal(copied(tool)["sweep"].table[COUNTED], sweep.table[COUNTED])
    later = DispatchSweep().load(sweep.save("replay.json"))
    assert later.wait(PATIENCE).about == sweep.about
    assert (later.routing.value, later._outdated.value) == ("replayed", "")


@pytest.mark.slow
def test_a_kernel_sweep_is_copied_before_and_after_it_is_run():
    tool = small_kernel_sweep()
    before = copied(tool)["sweep"]
    sweep = tool.run().wait(PATIENCE)
    assert before.arguments == copied(tool)["sweep"].arguments == sweep.arguments == tool._arguments()
    pd.testing.assert_frame_equal(wb.load_sweep(tool._saved.value).table, sweep.table)
    with pytest.raises(wb.InputError, match="holds a sweep of kernels"):
        DispatchSweep().load(tool._saved.value)


@pytest.mark.parametrize("make", [small_dispatch_sweep, small_kernel_sweep])
def test_an_early_stop_or_a_refusal_shows_no_earlier_sweep(make):
    tool = make()
    first = tool.run().wait(PATIENCE)
    with pool.lock:  # so that nothing can be measured
        tool.run().stop()
        assert tool.wait(PATIENCE) is None
    assert (tool._output.value, tool._snapshot.html, tool._saved.value) == ("", "", None)
    assert tool._takeaways.export_html.disabled

    tool._saved.index = 1
    assert tool.wait(PATIENCE).table.equals(first.table)
    tool._set_controls(first.arguments | {"rounds": [5, 6]})
    with pytest.raises(wb.InputError, match="takes one value"):
        tool.run().wait(PATIENCE)
    assert (tool.result, tool._output.value) == (None, "")


@pytest.mark.slow
def test_a_kernel_sweep_that_is_stopped_keeps_the_sizes_that_had_finished(monkeypatch):
    tool = small_kernel_sweep()
    tool.tokens.value = ", ".join(map(str, range(8, 500)))
    finished_sizes = threading.Semaphore(0)
    row = kernels._row
    monkeypatch.setattr(kernels, "_row", lambda *arguments: finished_sizes.release() or row(*arguments))
    tool.run()
    assert finished_sizes.acquire(timeout=PATIENCE) and finished_sizes.acquire(timeout=PATIENCE)
    tool.stop()
    sweep = tool.wait(PATIENCE)
    assert sweep.table["tokens"].tolist()[:2] == [8, 9] and "This sweep is unfinished" in tool._output.value
    assert wb.load_sweep(tool._saved.value).about["unfinished"] == "it was stopped"


@pytest.mark.slow
def test_a_sweep_that_cannot_be_saved_is_still_shown():
    Path("runs").write_text("a file in the folder's place")
    tool = small_kernel_sweep()
    with pytest.raises(OSError, match="could not write"):
        tool.run().wait(PATIENCE)
    assert tool._drawing.wait(PATIENCE) and exported_table(tool)["tokens"].tolist() == [8, 16]


@pytest.mark.slow
def test_the_command_saves_a_sweep_and_a_damaged_file_is_refused(workbench):
    workbench("kernels", "--kernels=swiglu", "--widths=tiny", "--tokens=8", "--set=threads=1", "--save=saved.json")
    tool = KernelSweep().load("saved.json")
    assert tool.wait(PATIENCE).arguments["config"] == {"threads": 1}
    assert "are not those" in tool._outdated.value  # no control holds the threads
    assert copied(tool)["sweep"].about["threads"] == 1

    Path("saved.json").write_text(Path("saved.json").read_text().replace("swiglu", "rope"))
    for name, cause in (("saved.json", "checksum"), ("absent.json", "No such file")):
        with pytest.raises(wb.InputError, match=f"{name} cannot be read.*{cause}"):
            wb.load_sweep(name)
