"""Advice about the user's own losses, dispatchers and kernels."""

import runpy
import sys

import pytest

import workbench as wb
from advice.doing import SMALL_MODEL, case, suggested, write
from advice.sites import follows
from workbench.catalog import registry

API, PORTABLE = "api/extending.py", "catalog/portable.py"
REGISTRY, TRAFFIC = "catalog/registry.py", "catalog/traffic.py"
LOSS = "@wb.register('loss')\ndef mine(s):\n    return {}\n"
DISPATCHER = """
def sends(t):
    {}
@wb.register('dispatcher', traffic=sends)
def mine(x, experts, weights, exchange):
    return x
"""
SOUND = "t.round_trip(t.copies)"


def run_cell(source):
    runpy.run_path(write("cell.py", f"import threading\nimport workbench as wb\n{source}"))


CLOSURE = "def make(k):\n    def part(s):\n        return k\n    return part\nfirst = make(1)\n{0} = 2\n"

CELLS = [
    case(API, "say what it is", LOSS.replace("('loss')", "").format(0), LOSS.format(0)),
    case(
        API, "takes a function", "wb.register('loss', 'mine')", "def mine(s):\n    return 0\nwb.register('loss', mine)"
    ),
    case(
        REGISTRY,
        "with another name",
        LOSS.replace("mine", "ipo").format(0),
        LOSS.replace("mine", "ipo").replace("'loss'", "'loss', name='mine'").format(0),
    ),
    case(PORTABLE, "write it with `def`", "wb.register('loss', lambda s: 0, name='mine')", LOSS.format(0)),
    case(
        PORTABLE,
        "give it a method",
        "class Knobs:\n    k = 1\n" + LOSS.format("Knobs.k"),
        "class Knobs:\n    k = 1\n    def f(self): pass\n" + LOSS.format("Knobs.k"),
    ),
    case(
        PORTABLE,
        "rename one",
        CLOSURE.format("k") + LOSS.format("first(s) + k"),
        CLOSURE.format("j") + LOSS.format("first(s) + j"),
    ),
    case(PORTABLE, "further up", LOSS.format("k") + "k = 1", "k = 1\n" + LOSS.format("k")),
    case(
        PORTABLE,
        "ranks cannot import",
        "import my_tools\n" + LOSS.format("my_tools.one()"),
        "from my_tools import one\n" + LOSS.format("one()"),
    ),
    case(
        PORTABLE, "build it inside", "lock = threading.Lock()\n" + LOSS.format("lock"), LOSS.format("threading.Lock()")
    ),
    case(
        TRAFFIC,
        "got rows of shape",
        DISPATCHER.format("t.round_trip(t.tokens)"),
        DISPATCHER.format("t.round_trip(t.tokens.sum(axis=1)); " + SOUND),
    ),
    case(TRAFFIC, "declares nothing", DISPATCHER.format("return t.copies"), DISPATCHER.format(SOUND)),
    case(
        TRAFFIC,
        "{name} needs one count",
        DISPATCHER.format(SOUND + "; t.kept_rows = 1"),
        DISPATCHER.format(SOUND + "; t.kept_rows = t.tokens.sum(axis=1)"),
    ),
    case(TRAFFIC, "from 0 up", DISPATCHER.format("t.round_trip(-t.copies)"), DISPATCHER.format(SOUND)),
]


@pytest.mark.parametrize(("bad", "good"), CELLS)
def test_a_cell(told, monkeypatch, tmp_path, bad, good):
    write("my_tools.py", "def one():\n    return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    told(run_cell, bad)
    run_cell(good)
    sys.modules.pop("my_tools", None)
    assert registry.has("loss", "mine") or registry.has("dispatcher", "mine")


def mine(*arguments):
    return arguments


@follows(REGISTRY, "cannot register a")
@follows(API, "a kernel needs")
@follows(API, "reads:")
def test_unknown_names(told):
    wb.register(*suggested(told(wb.register, "los", mine)), mine)
    for toggle in suggested(told(wb.register, "kernel", mine)):
        wb.register("kernel", mine, replaces=toggle)
        assert "mine" in wb.Config.choices(toggle)
    wb.register("loss", mine, reads=suggested(told(wb.register, "loss", mine, reads=["betta"])))


@follows("forecasting/scenario.py", "register it with traffic=")
def test_a_dispatcher_with_no_cost(told):
    wb.register("dispatcher", mine)
    told(wb.forecast, wb.Config(ranks=2, dispatch="mine"))
    run_cell(DISPATCHER.format(SOUND))
    assert len(wb.forecast(wb.Config(ranks=2, dispatch="mine"))) == 1


@pytest.mark.slow
@follows("training/objective.py", "must return a tensor")
@follows("cli/check.py", "with --register")
def test_a_loss_from_its_first_run_to_its_check(told, workbench):
    config = wb.Config(model=SMALL_MODEL, loss_type="sigmoid", max_steps=1, pairs_per_step=2)
    run_cell(LOSS.format("-s.margin.mean()"))
    told.text(wb.run(config.replace(loss_type="mine")).error)
    run_cell(LOSS.format("-s.margin"))
    assert wb.run(config.replace(loss_type="mine", output_dir="study")).status == "ok"
    registry.install([])
    told.text(workbench("check", "study", status=2)[1])
    workbench("check", "study", "--register", "cell.py")
