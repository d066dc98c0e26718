"""A workbench for DPO ablations on PaddlePaddle. Importing it never loads Paddle: ranks do that."""

import importlib
from typing import TYPE_CHECKING, Any

from workbench.api import ablate, gradients, register, run, score
from workbench.config import Config
from workbench.config_text import load_config
from workbench.errors import ConfigError, InputError, RunError
from workbench.handoff.launch_file import write_launch_file
from workbench.handoff.weights import export
from workbench.results.phrases import Sentences
from workbench.results.run import Run
from workbench.results.store import load
from workbench.results.study import Study
from workbench.runner.pool import shutdown
from workbench.sweeps.dispatch import sweep_dispatch
from workbench.sweeps.kernels import sweep_kernels

if TYPE_CHECKING:
    from workbench.forecasting.calibration import calibrate
    from workbench.forecasting.runs import forecast
    from workbench.forecasting.search import best_layout
    from workbench.ui.bench import Workbench

# Loaded on first use, since widgets and plots take longer to import than all the rest.
_LAZY = {
    "Workbench": "workbench.ui.bench",
    "best_layout": "workbench.forecasting.search",
    "calibrate": "workbench.forecasting.calibration",
    "forecast": "workbench.forecasting.runs",
}

__all__ = [
    "Config",
    "ConfigError",
    "InputError",
    "Run",
    "RunError",
    "Sentences",
    "Study",
    "Workbench",
    "ablate",
    "best_layout",
    "calibrate",
    "export",
    "forecast",
    "gradients",
    "load",
    "load_config",
    "register",
    "run",
    "score",
    "shutdown",
    "sweep_dispatch",
    "sweep_kernels",
    "write_launch_file",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("plots", "ui"):
        return importlib.import_module(f"workbench.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")
