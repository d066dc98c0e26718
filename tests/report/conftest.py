import itertools

import numpy as np
import pytest

import workbench as wb
from workbench.results.rounds import Round
from workbench.results.run import COLUMNS, PHASES
from workbench.results.timing import Timing


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """Two dispatchers on two ranks, with everything recorded."""
    base = wb.Config(
        ranks=2, link="1GbE", max_steps=2, pairs_per_step=4, rounds=0, eval_data=0.02, record_routing=True,
        profile_operators=True, output_dir=tmp_path_factory.mktemp("study"),
    )  # fmt: skip
    study = wb.ablate(base, dispatch=["allgather", "alltoallv"])
    assert [run.error for run in study] == [None, None]
    return study


@pytest.fixture
def make():
    """Makes up a run, for figures that can be worked out by hand. Tables are lists of partial rows."""
    numbers = itertools.count()

    def run(given=None, *, seconds=0.1, sent=0, steps=2, tables=None, arrays=None, config=None, **fields):
        given, numbered = given or {}, range(1, steps + 1)
        rows = {
            "steps": [{"step": s, "seconds": seconds, "tokens": 100, "warm_up": s == 1} for s in numbered],
            "phases": [{"step": s, "forward": seconds} for s in numbered],
            "calls": [{"step": s, "bytes_sent": sent} for s in numbered if sent],
        } | (tables or {})
        blank = {"during": "step", "purpose": "dispatch", "pass": "forward", "op": "all_to_all", "loss": None}
        whole = {
            name: [{key: blank.get(key, 0) for key in COLUMNS[name]} | row for row in table]
            for name, table in rows.items()
        }
        values = {"model": "tiny-moe", "ranks": 2, "dtype": "float32", "device": "cpu"} | given | (config or {})
        defaults = {"status": "ok", "basis": "measured", "mathematics": {}}
        name = f"run{next(numbers)}"
        made = wb.Run(id=name, config=values, given=given, **defaults | {"key": name} | fields)
        return made.with_contents(whole, arrays or {})

    return run


@pytest.fixture
def trained(make):
    """Likewise, with a first gradient for parity to judge."""

    def run(given, gradient=1.0, **fields):
        return make(given, arrays={"gradient 1": np.full((1, 4), gradient)}, parameters=["router"], **fields)

    return run


@pytest.fixture
def timed():
    """A study from each run's step time in each round."""

    def study(seconds):
        def timing(value):
            phases = dict.fromkeys((*PHASES, "hidden"), 0.0) | {"forward": value}
            return Timing(seconds=[value], tokens=[100], phases=phases)

        rounds = [
            Round(id=str(i), timings={run.id: timing(value) for run, value in zip(seconds, row, strict=True)})
            for i, row in enumerate(zip(*seconds.values(), strict=True))
        ]
        return wb.Study(seconds, rounds)

    return study


@pytest.fixture
def troubled(real, make):
    """Real runs beside one that failed at once, one that was stopped, and a forecast."""
    like = {"given": real[0].given, "config": real[0].config}
    return real + wb.Study(
        [
            make(steps=0, status="failed", error="rank 1 was killed", **like),
            make(steps=1, sent=10, status="stopped", **like),
            make(real[0].given, sent=1000, basis="modelled", config=real[0].config | {"ranks": 1024}),
        ]
    )
