"""A row of a study's tables."""

import dataclasses
from typing import Any

from workbench.results.parity import Parity
from workbench.results.run import RunRecord
from workbench.results.series import step_interval
from workbench.results.statistics import Speedup, is_tie
from workbench.results.timing import Timing, traced_phases


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A run against its baseline."""

    run: RunRecord
    label: str
    baseline: RunRecord
    timing: Timing | None
    speedup: Speedup | None
    parity: Parity

    @property
    def is_baseline(self) -> bool:
        return self.run == self.baseline

    @property
    def is_tie(self) -> bool:
        """Whether it is a forecast that cannot be told from its baseline's."""
        if self.is_baseline or not self.speedup:
            return False
        return is_tie(self.speedup.ratio, self.run.spread, self.baseline.spread)

    @property
    def forecast_figures(self) -> dict[str, Any]:
        """What only a forecast with a range has."""
        if not (self.run.spread and self.timing):
            return {}
        seconds = self.timing.step_seconds
        ends = {"step_seconds_low": seconds / self.run.spread, "step_seconds_high": seconds * self.run.spread}
        return ends | {"tie": self.is_tie}

    @property
    def imported_figures(self) -> dict[str, float | None]:
        """What only an imported run has, in seconds a step: its time's 95% interval, and its traced communication."""
        if self.run.basis != "imported":
            return {}
        low, high = (self.timing and step_interval(self.timing.seconds)) or (None, None)
        phases = traced_phases(self.run)
        communication = {"exposed_seconds": phases["communication"], "hidden_seconds": phases["hidden"]}
        return {"step_seconds_low": low, "step_seconds_high": high, **communication}
