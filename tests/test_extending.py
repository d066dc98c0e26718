"""`wb.register`, and the examples of docs/extending.md as a notebook would run them."""

import importlib
import re
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb
from forecasting.test_bytes import assert_exact
from support import assert_one_rank_gradient, finished, sent
from workbench.catalog.portable import source_of
from workbench.parallel.dispatch import alltoallv
from workbench.runner.experiment import Experiment
from workbench.runner.plan import make_plan


@pytest.fixture
def cell():
    shell = InteractiveShell()

    def run(source):
        shell.run_cell(source, store_history=True).raise_error()
        return shell.user_ns

    return run


def test_the_documented_examples(cell):
    for block in re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/extending.md").read_text(), re.DOTALL
    ):
        names = cell(block)
    assert names["run"].steps["loss"][0] == pytest.approx(1)
    assert [names[study].comparisons[1].parity.verdict for study in ("dispatchers", "kernels")] == ["same", "same"]
    built_in, own = names["dispatchers"]
    assert sent(own, purpose="dispatch") == sent(built_in, purpose="dispatch")
    assert "choice_by_choice" in wb.Config.choices("dispatch")
    assert_exact(ranks=2, dispatch="choice_by_choice")


def test_an_edited_cell_never_meets_stale_code_or_a_saved_run(cell):
    source = """
import paddle as pd
import workbench as wb
OFFSET = {}

class Shift(pd.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x + OFFSET
    @staticmethod
    def backward(ctx, dy):
        return dy

@wb.register("loss")
def mine(s):
    return Shift.apply(-s.margin)
"""
    for offset in (1.0, 2.0):
        cell(source.format(offset))
        (run,) = wb.ablate(wb.Config(model="tiny-dense", loss_type="mine", max_steps=1, rounds=0, output_dir="same"))
        assert run.steps["loss"][0] == pytest.approx(offset)


def test_what_cannot_be_sent_or_is_not_read_is_refused():
    handle = object()

    def needs_an_object(s):
        return handle

    def linear_loss(s):
        return -s.margin.mean()

    for arguments, options, message in [
        (("loss", needs_an_object), {}, "uses handle"),
        (("loss", lambda s: s), {}, "write it with `def`"),
        (("loss", linear_loss), {"name": "ipo"}, "built-in"),
        (("kernel", linear_loss), {}, "replaces="),
        (("optimizer", linear_loss), {}, "cannot register"),
    ]:
        with pytest.raises(wb.InputError, match=message):
            wb.register(*arguments, **options)
    wb.register("loss", linear_loss)
    with pytest.raises(wb.InputError, match="does not read it"):
        finished(loss_type="linear_loss", beta=0.2)
    assert "one value for each pair" in wb.run(wb.Config(loss_type="linear_loss")).error


def test_a_kept_tensor_can_be_used_on_both_sides_of_a_collective():
    def around(x, experts, weights, exchange):
        doubled = exchange.keep(x * 2)
        return alltoallv(doubled / 2, experts, weights, exchange) + doubled - x * 2

    wb.register("dispatcher", around)
    assert_one_rank_gradient(ranks=2, dispatch="around")


@pytest.mark.slow
def test_helpers_from_the_users_own_file_travel_too(cell, tmp_path, monkeypatch):
    (tmp_path / "my_helpers.py").write_text("SHIFT = 3.0\ndef shifted(x):\n    return x + SHIFT\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = cell(
        "import my_helpers\nfrom my_helpers import shifted\n"
        "def f(s): return shifted(s.a)\ndef g(s): return my_helpers.shifted(s.a)"
    )
    wb.register("loss", names["f"])
    assert finished(model="tiny-dense", loss_type="f", max_steps=1).steps["loss"][0] == pytest.approx(3)
    with pytest.raises(wb.InputError, match="from my_helpers import"):
        wb.register("loss", names["g"])


def test_a_loss_built_on_a_built_in_reads_its_settings_and_keeps_its_defaults():
    def make(scale):
        def scaled(s, scale=scale):
            from workbench.training.losses import sigmoid

            return scale * sigmoid(s)

        return scaled

    wb.register("loss", make(2))
    wb.register("loss", make(1), name="other", reads=["sft_loss_ratio"])
    settings = {"model": "tiny-dense", "max_steps": 1, "beta": 0.5, "sft_loss_ratio": 0.0}
    own, built_in = (finished(**settings, loss_type=name).steps["grad_norm"][0] for name in ("scaled", "sigmoid"))
    assert own == pytest.approx(2 * built_in)
    with pytest.raises(wb.InputError, match="'simpo' is a built-in"):
        wb.register("loss", make(1), name="SimPO")
    with pytest.raises(wb.InputError, match="say what it is"):
        wb.register(make(1))


def test_a_study_under_way_keeps_the_code_that_it_began_with(cell):
    source = "import workbench as wb\n@wb.register('loss')\ndef flat(s):\n    return 0 * s.margin + {}"
    cell(source.format(3))
    plan = make_plan(wb.Config(model="tiny-dense", loss_type="flat", max_steps=1, pairs_per_step=1))
    cell(source.format(5))
    (run,) = Experiment(plan, ablation=False).run()
    assert run.steps["loss"].tolist() == [3] and "+ 3" in run.registered[0]["entry"]["source"]


def test_a_reloaded_file_sends_its_new_source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for factor in ("2", "30"):
        (tmp_path / "my_losses.py").write_text(f"def mine(s):\n    return {factor} * s.margin\n")
        importlib.invalidate_caches()
        assert f"return {factor} *" in source_of(importlib.reload(importlib.import_module("my_losses")).mine)


def test_names_are_followed_scope_by_scope(cell):
    names = cell(
        "scale = 0.5\ndef shadowed(s: 'Unknown'):\n    f = lambda x, scale: x * scale\n    return f(s, scale)\n"
        "def early(s): return defined_below(s)"
    )
    exec(source_of(names["shadowed"]), alone := {})
    assert alone["shadowed"](4) == 2
    with pytest.raises(wb.InputError, match="defined_below, which is not defined yet"):
        wb.register("loss", names["early"])


DECORATED = """
import functools
import workbench as wb

def register_doubled(function):
    @functools.wraps(function)
    def doubled(s):
        return 2 * function(s)
    return doubled

def bare_doubled(function):
    def mine(s):
        return 2 * function(s)
    return mine

def add_loss(function):
    return wb.register("loss", function)

as_loss = wb.register("loss")
"""


@pytest.mark.parametrize(
    ("decorators", "value"),
    [
        (['wb.register("loss")', "register_doubled"], 6),
        (['wb.register(\n    "loss",\n)', "register_doubled", "register_doubled"], 12),
        (["as_loss", "register_doubled"], 6),
        (["add_loss"], 3),
        (["as_loss", "bare_doubled"], 6),
    ],
)
def test_every_decorator_runs_once_on_the_ranks_but_the_one_that_registers(cell, decorators, value):
    name = "inner" if "bare_doubled" in decorators else "mine"
    cell(DECORATED + "".join(f"@{text}\n" for text in decorators) + f"def {name}(s):\n    return 0 * s.margin + 3")
    run = finished(model="tiny-dense", loss_type="mine", max_steps=1, pairs_per_step=1)
    assert run.steps["loss"].tolist() == [value]
    assert "wb.register" not in run.registered[0]["entry"]["source"]


def test_a_registered_function_can_be_another_ones_helper(cell):
    cell("import workbench as wb\n@wb.register('loss')\ndef three(s):\n    return 0 * s.margin + 3")
    cell("@wb.register('loss')\ndef four(s):\n    return three(s) + 1")
    run = finished(model="tiny-dense", loss_type="four", max_steps=1, pairs_per_step=1)
    assert run.steps["loss"].tolist() == [4] and "register" not in run.registered[0]["entry"]["source"]


def test_a_users_file_whose_name_begins_like_the_librarys_travels_too(cell, tmp_path, monkeypatch):
    (tmp_path / "workbench_utils.py").write_text("def shifted(x):\n    return x + 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    wb.register("loss", cell("from workbench_utils import shifted\ndef f(s): return shifted(s.a)")["f"])
    assert finished(model="tiny-dense", loss_type="f", max_steps=1).steps["loss"][0] == pytest.approx(3)


def test_a_dispatcher_is_forecast_only_if_it_declares_its_traffic():
    def same(x, experts, weights, exchange):
        return alltoallv(x, experts, weights, exchange)

    def traffic(t):
        t.counts(t.held)
        t.round_trip(t.copies)

    base = wb.Config(model="Mixtral-8x7B", dtype="bfloat16", ranks=8, lora=True)
    wb.register("dispatcher", same)
    with pytest.raises(wb.InputError, match="register it with traffic="):
        wb.forecast(base.replace(dispatch="same"))
    wb.register("dispatcher", same, traffic=traffic)
    study = wb.forecast(base, dispatch=["alltoallv", "same"])
    assert study[1].forecast == study[0].forecast
    assert "same" in set(wb.plots.crossover_map.data(study)["dispatch"])

    with pytest.raises(wb.InputError, match="traffic= is for dispatchers"):
        wb.register("loss", same, traffic=traffic)


def also(change):
    return lambda t: (t.round_trip(t.copies), change(t))


@pytest.mark.parametrize(
    ("traffic", "message"),
    [
        (lambda t: t.copies * t.token_bytes, "declares nothing"),
        (lambda t: t.round_trip(100), "one count for each rank"),
        (lambda t: t.round_trip(t.tokens), "one count for each rank"),
        (lambda t: t.round_trip([100] * t.ranks), "one count for each rank"),
        (lambda t: t.round_trip(-t.copies), "from 0 up"),
        (lambda t: t.round_trip(t.copies * float("nan")), "from 0 up"),
        (lambda t: t.counts(t.copies), "one number"),
        (lambda: None, "TypeError"),
        (also(lambda t: t.copies.fill(0)), "read-only"),
        (also(lambda t: setattr(t, "expert_row", t.expert_rows)), "expert_row, which is not a member"),
        (also(lambda t: setattr(t, "padding_rows", 0)), "padding_rows needs one count"),
    ],
)
def test_a_faulty_declaration_is_refused_at_once(traffic, message):
    with pytest.raises(wb.InputError, match=f"the traffic of 'faulty' .*{message}"):
        wb.register("dispatcher", alltoallv, name="faulty", traffic=traffic)
    with pytest.raises(wb.InputError, match="faulty"):
        wb.forecast(wb.Config(dispatch="faulty"))


@pytest.mark.parametrize(
    "text",
    [
        "def three(s): return 3\nmine = register_doubled(three)",
        "def three(s): return 3\nsix = register_doubled(three)\ndef mine(s): return six(s)",
        "@bare_doubled\ndef six(s): return 3\ndef mine(s): return six(s)",
        "def helper(): return 1\nold = helper\ndef helper(): return 5\ndef mine(s): return old() + helper()",
        "LOW = float('-inf')\ndef mine(s): return max(LOW, 6)",
        """
def marked(f):
    f.weight = 2
    return f
def make():
    @marked
    def three(s): return 3
    def mine(s): return getattr(three, "weight", 1) * three(s)
    return mine
mine = make()
""",
    ],
)
def test_the_source_that_is_sent_computes_what_the_cell_does(cell, text):
    function = cell(DECORATED + text)["mine"]
    on_a_rank = {}
    exec(source_of(function), on_a_rank)
    assert on_a_rank[function.__name__](None) == function(None) == 6


def test_each_of_stacked_registrations_gets_the_decorators_below_it(cell):
    stack = "@wb.register('loss', name='six')\n@register_doubled\n@wb.register('loss', name='three', coupled=None)\n"
    cell(DECORATED + stack + "def mine(s):\n    return 0 * s.margin + 3")
    for name, value in (("six", 6), ("three", 3)):
        run = finished(model="tiny-dense", loss_type=name, max_steps=1, pairs_per_step=1)
        assert run.steps["loss"].tolist() == [value]
        assert "wb.register" not in run.registered[0]["entry"]["source"]


def test_a_record_class_travels_with_the_function_that_uses_it(cell):
    names = cell("""
from typing import NamedTuple

class Sides(NamedTuple):
    chosen: float
    rejected: float

    def margin(self):
        return self.chosen - self.rejected

def mine():
    return Sides(5.0, 2.0).margin()
""")
    on_a_rank = {}
    exec(source_of(names["mine"]), on_a_rank)
    assert on_a_rank["mine"]() == 3


def test_a_helper_defined_further_down_a_function_is_named(cell):
    source = """
import workbench as wb

def setup():
    @wb.register("loss")
    def mine(s):
        return later(s)

    def later(s):
        return -s.margin

setup()
"""
    with pytest.raises(wb.InputError, match="uses later, which is not defined yet"):
        cell(source)
