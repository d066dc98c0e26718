"""The widgets. Each works alone in a cell. See docs/widgets.md."""

from workbench.ui.bench import Workbench
from workbench.ui.controls import Controls
from workbench.ui.data import DataView
from workbench.ui.forecast import Forecast
from workbench.ui.results import Results
from workbench.ui.studies import Studies
from workbench.ui.sweeps import DispatchSweep, KernelSweep

__all__ = ["Controls", "DataView", "DispatchSweep", "Forecast", "KernelSweep", "Results", "Studies", "Workbench"]
