"""What a form's values come to, as far as that is known yet: their plan at once, and then the check of it."""

from workbench.catalog.losses import LOSSES
from workbench.errors import ImpossibleError, InputError
from workbench.runner.preflight import Preflight
from workbench.ui.form import Draft, Form

OF_LOSSES = {name for loss in LOSSES.values() for name in loss.reads}
"""The settings that only some losses read."""


class Assessment:
    """Of the form as it is now. `idle_before` is the `idle` of the assessment that this one replaces."""

    def __init__(self, form: Form, idle_before: dict[str, str]) -> None:
        self.values = form.values
        self.last_edited = form.last_edited
        self.draft: Draft | None = None
        self.error: Exception | None = None
        self._preflight: Preflight | None = None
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
