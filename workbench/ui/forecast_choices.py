"""The state behind the Forecast widget's controls, with no widget in it."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

from workbench.catalog.dispatchers import DISPATCHERS
from workbench.config import Config
from workbench.errors import InputError
from workbench.forecasting.hardware import Hardware, HardwareLike, load_hardware
from workbench.forecasting.routing import routing_for
from workbench.forecasting.scenario import Scenario, filling
from workbench.forecasting.shapes import architecture_of
from workbench.results.run import RunRecord
from workbench.rules import Resolved

LENGTHS = ("prompt", "chosen", "rejected")
EXPERT_DEGREE = "expert_parallel_degree"
AS_DTYPE = "as the number type"
"""A menu's word for no `dispatch_dtype`."""


@dataclasses.dataclass(frozen=True)
class Choices:
    """`values` lie over `base`. Beside settings, they are hardware, routing, recorded, and the `LENGTHS` if no data is.

    The value of the expert degree is only a wish, since the degree must divide both the experts and a stage's ranks. It
    comes true again when the ranks allow it. None wishes for the most.
    """

    base: Config
    values: Mapping[str, Any]
    profiles: Mapping[str, HardwareLike]  # by the names that `hardware` takes
    recording: RunRecord | None

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, values={**self.values, **changes})

    @functools.cached_property
    def config(self) -> Config:
        """Without the settings that this model and layout would not read, or that the controls hold at their default."""
        given = self._resolved.given
        at_default = [
            name
            for name in self.values.keys() & Config.model_fields.keys() - {"model"}
            if getattr(given, name) == Config.model_fields[name].default
        ]
        return given.replace(**dict.fromkeys([*self._resolved.unused, *at_default]))

    @property
    def arguments(self) -> dict[str, Any]:
        """`hardware`, `lengths` and `routing`, as a forecast takes them beside its Config."""
        routing = self.values["routing"]
        if self._replays:
            routing = self.recording
        elif routing == 1 or not self._experts or self.base.forced_routing:
            routing = "uniform"
        return {"hardware": self.profiles[self.values["hardware"]], "lengths": self._lengths, "routing": routing}

    @property
    def expert_degrees(self) -> list[int]:
        """All that are possible."""
        ranks_a_stage = max(self.values["ranks"] // self.values["pipeline_parallel_degree"], 1)
        slots = self._experts + self.base.redundant_experts if self._experts else 0
        return [n for n in range(1, slots + 1) if slots % n == 0 and ranks_a_stage % n == 0] or [1]

    @property
    def expert_degree(self) -> int:
        wish = self.values[EXPERT_DEGREE]
        return max(degree for degree in self.expert_degrees if wish is None or degree <= wish)

    def possible(self, name: str, candidates: Iterable[Any]) -> list[Any]:
        """Those that could be forecast. All of them while the choices are refused, as the way out may take two moves."""
        if self._is_refused:
            return list(candidates)
        return [
            value for value in candidates if value == self.values[name] or not self.but(**{name: value})._is_refused
        ]

    @property
    def idle(self) -> dict[str, str]:
        """The values that have no effect, and why."""
        if self._is_refused:
            return {}
        idle = dict(self._resolved.unused)
        if not self._experts:
            idle |= dict.fromkeys(["routing", "recorded"], "the model has no experts")
            return idle
        idle.pop("dispatch_dtype", None)  # only that value of it has none
        if self.base.forced_routing:
            idle |= dict.fromkeys(["routing", "recorded"], "forced_routing decides it")
        elif self._replays:
            idle["routing"] = "the recorded routing has its own"
        elif self.recording_refusal:
            idle["recorded"] = "it is of other experts"
        dispatcher = DISPATCHERS[self._resolved.config.dispatch]
        may_pad = dispatcher.user_code or "capacity_factor" in dispatcher.reads  # to the busiest expert's load
        if self.expert_degree == 1 and not may_pad:
            idle.setdefault("routing", "each rank holds all the experts")
        return idle

    @functools.cached_property
    def recording_refusal(self) -> str | None:
        """Why the recorded routing cannot stand for this model's."""
        try:
            if self.recording:
                routing_for(self.recording, architecture_of(self._of_model))
        except InputError as error:
            return str(error)
        return None

    @property
    def _replays(self) -> bool:
        is_ruled_out = self.recording_refusal or self.base.forced_routing
        return bool(self.values.get("recorded") and self._experts and not is_ruled_out)

    @property
    def _lengths(self) -> list[int] | None:
        return [self.values[name] for name in LENGTHS] if LENGTHS[0] in self.values else None

    @functools.cached_property
    def _hardware(self) -> Hardware:
        return load_hardware(self.profiles[self.values["hardware"]])

    @functools.cached_property
    def _of_model(self) -> Config:
        """The base with the chosen model. The hardware decides the device, and overrides were meant for the first model."""
        base = self.base.replace(model=self.values["model"], device=None)
        return base if base.model == self.base.model else base.replace(model_overrides=None)

    @functools.cached_property
    def _experts(self) -> int:
        return architecture_of(self._of_model).experts

    @functools.cached_property
    def _resolved(self) -> Resolved:
        settings = {name: value for name, value in self.values.items() if name in Config.model_fields}
        if settings["dispatch_dtype"] == AS_DTYPE:
            settings["dispatch_dtype"] = None
        fills_a_stage = self.expert_degree * settings["pipeline_parallel_degree"] == settings["ranks"]
        if settings[EXPERT_DEGREE] is not None or not fills_a_stage:  # else it stays open, and grows with the ranks
            settings[EXPERT_DEGREE] = self.expert_degree
        if self._lengths and self._lengths != filling(self.base):  # a run of this Config must not cut such pairs
            settings |= {"max_seq_len": max(sum(self._lengths), 4), "max_prompt_len": self.values["prompt"]}
        return Scenario(self._hardware).resolve(self._of_model.replace(**settings))

    @functools.cached_property
    def _is_refused(self) -> bool:
        try:
            self._hardware.rates_for(self._resolved.config.dtype, threads=1)
        except InputError:
            return True
        return False
