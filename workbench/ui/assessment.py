"""What a form's values come to, as far as that is known yet: their plan at once, and then the check of it."""

from typing import Any, NamedTuple

from workbench.catalog.losses import LOSSES
from workbench.config import Config
from workbench.errors import ImpossibleError, InputError
from workbench.runner.preflight import Preflight
from workbench.ui.form import Draft, Form

OF_LOSSES = {name for loss in LOSSES.values() for name in loss.reads}
"""The settings that only some losses read."""


class Weighed(NamedTuple):
    refused: dict[Any, str]  # why
    is_decided: bool  # by the other settings, so that no value would change a run


class Assessment:
    """Of the form as it is now. `idle_before` is the `idle` of the assessment that this one replaces."""

    def __init__(self, form: Form, idle_before: dict[str, str]) -> None:
        self.values = form.values
        self.last_edited = form.last_edited
        self.draft: Draft | None = None
        self.error: Exception | None = None
        self._preflight: Preflight | None = None
        self._weighed: dict[str, Weighed] = {}
        try:
            self.draft = form.draft()
        except Exception as error:
            self.error = error
            self.idle = self._still_idle(idle_before)
        else:
            self.idle = self.draft.idle
            self._preflight = Preflight(self.draft.plan)

    @property
    def blamed(self) -> str | None:
        """The setting to change."""
        return self.error.field if isinstance(self.error, InputError) else None

    @property
    def unchecked(self) -> list[str] | None:
        """What the check left out; None until it has passed."""
        return self._preflight.unchecked if self._preflight and self._preflight.has_passed else None

    @property
    def is_final(self) -> bool:
        return self.error is not None or self.unchecked is not None

    def still_holds(self, form: Form) -> bool:
        """After a registration, which changes no value: a plan that has only built-in parts stays as it is."""
        if self.error or not self.draft or form.values is not self.values or form.design != self.draft.design:
            return False
        return not any(run.user_code for run in self.draft.plan.runs) and not self.draft.plan.impossible

    def weigh(self, name: str, offered: list[Any]) -> Weighed:
        """What choosing each of the `offered` values for a setting would come to."""
        if self.draft and name not in self._weighed:
            is_all = not Config.settings()[name].open and offered == Config.choices(name)
            is_decided = is_all and name not in self.values and self.draft.is_decided(name, offered)
            self._weighed[name] = Weighed(self.draft.refused_choices(name, offered), is_decided)
        return self._weighed.get(name, Weighed({}, is_decided=False))

    def check(self, seconds: float) -> None:
        """Goes on looking for what Run would refuse."""
        try:
            if self._preflight:
                self._preflight.advance(seconds)
        except Exception as error:
            self.error = error

    def _still_idle(self, before: dict[str, str]) -> dict[str, str]:
        """With no plan to go by. Whatever may be the cause, or what the advice asks for, must be within reach."""
        idle = {name: why for name, why in before.items() if name not in (*self.values, self.blamed)}
        if isinstance(self.error, ImpossibleError):
            return {name: why for name, why in idle.items() if name in OF_LOSSES}
        return idle
