"""What a release promises: its names keep working, and what it stored keeps opening.

The files under released/ are never regenerated. A new format version adds a folder beside them.
"""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import typer

import workbench as wb
from workbench import cli
from workbench.parallel.exchange import Exchange
from workbench.results.run import COLUMNS
from workbench.training.losses import Scores

RELEASED = Path(__file__).parent / "released"


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [f"{p.name}:{p.kind.name.lower()}" + ("" if p.default is p.empty else f"={p.default!r}") for p in found]


def surface():
    """Name -> its parameters, options or values."""
    found = {}
    things = {f"{module.__name__}.{name}": getattr(module, name) for module in (wb, wb.ui) for name in module.__all__}
    for name, thing in (things | {"Exchange": Exchange, "Scores": Scores}).items():
        plain = inspect.isfunction(thing) or (inspect.isclass(thing) and "__init__" in vars(thing) and "." in name)
        found[name] = parameters(thing) if plain else []
        if inspect.isclass(thing):
            for owner in (base for base in thing.__mro__ if base.__module__.startswith("workbench")):
                for key, member in vars(owner).items():
                    if not key.startswith(("_", "model_")):
                        found.setdefault(f"{name}.{key}", parameters(member) if inspect.isfunction(member) else [])
    for name, field in wb.Config.model_fields.items():
        found[f"setting {name}"] = [repr(value) for value in (field.default, *(wb.Config.choices(name) or ()))]
    for name, command in typer.main.get_command(cli.app).commands.items():
        found[f"command {name}"] = [option for parameter in command.params for option in parameter.opts]
    found |= {f"table {name}": list(columns) for name, columns in COLUMNS.items()}
    return found | {"Run fields": list(wb.Run.model_fields), "panels": list(wb.plots.PANELS)}


def test_public_names_and_signatures_still_hold():
    """Things may be added. Positional parameters keep their places, and a new one needs a default."""
    now = surface()
    for name, promised in json.loads((RELEASED / "names.json").read_text()).items():
        assert set(promised) <= set(now.get(name, [None])) and name in now, name
        positional = [item for item in promised if ":positional" in item]
        assert now[name][: len(positional)] == positional, name
        assert not [
            item
            for item in set(now[name]) - set(promised)
            if item.endswith(("_keyword", "_only")) and ":var" not in item
        ], name


def test_a_format_1_study_opens_whole():
    study, want = (wb.load(RELEASED / "format-1"), json.loads((RELEASED / "format-1" / "expected.json").read_text()))
    assert (len(study), len(study.rounds), study.notices) == (2, 5, [])
    for row, saved in zip(study.comparisons, want, strict=True):
        assert row.run.steps["loss"].tolist() == saved["losses"]
        assert {name: len(row.run.table(name)) for name in saved["rows"]} == saved["rows"]
        assert {name: list(array.shape) for name, array in row.run.arrays.items()} == saved["arrays"]
        assert (row.parity.verdict, row.speedup.low) == ("same", pytest.approx(saved["speedup_low"]))
    assert "alltoallv" in study.report().read_text()


def test_a_format_1_checkpoint_resumes():
    first = wb.load(RELEASED / "format-1")[0]
    settings = first.given | {
        "resume_from_checkpoint": RELEASED / "format-1" / "step-2",
        "output_dir": None,
        "rounds": 0,
    }
    resumed = wb.run(wb.Config(**settings))
    np.testing.assert_allclose(resumed.steps["loss"], first.steps["loss"][2:], atol=1e-5)


def test_a_format_1_forecast_opens_with_its_profile():
    (run,) = wb.load(RELEASED / "format-1" / "forecast")
    assert (run.basis, run.forecast["memory_limit_bytes"]) == ("modelled", run.forecast["profile"]["memory_bytes"])
    assert 8 in wb.plots.scaling_curve.data(run)["ranks"].tolist()
