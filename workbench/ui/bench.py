"""The whole workbench: ready-made studies, controls, Run and Stop, results, and the saved studies."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import ipywidgets as widgets

from workbench.api.results import Study
from workbench.config import Config
from workbench.errors import InputError, suggest
from workbench.results.listing import Listed
from workbench.results.reproduce import python_for
from workbench.runner.plan import Design, Plan
from workbench.runner.saved_plan import ablation_of
from workbench.studies import DEFAULT, STUDIES
from workbench.ui import markup, shell
from workbench.ui.controls import Controls
from workbench.ui.form import Values
from workbench.ui.results import Results
from workbench.ui.studies import StudiesBesideControls
from workbench.ui.study_bar import StudyBar
from workbench.ui.takeaway import CopyAsPython

_OWN_SETTINGS = ""
"""Stands where a key of `STUDIES` does, when the controls hold none of them."""
_OWN_QUESTION = "Which configuration is faster, why, and does it still train the same model?"
_TO_STUDIES = "Studies"
_TO_CONTROLS = "Back to the controls"


class Workbench(shell.Frame):
    """Takes what `wb.ablate` takes, or the name of a ready-made study: by default, the first."""

    def __init__(
        self, base: Config | str | None = None, vary: Mapping[str, Iterable[Any]] | None = None, *,
        design: Design = "grid", **axes: Iterable[Any],
    ) -> None:  # fmt: skip
        if base is None and not (vary or axes):
            base = DEFAULT
        if isinstance(base, str):
            recipe_key = base
            self.controls = _controls_of_recipe(recipe_key, has_own_axes=bool(vary or axes) or design != "grid")
        else:
            recipe_key = _OWN_SETTINGS
            self.controls = Controls(base, vary, design=design, groups=None, standalone=False, **axes)
        self.results = Results()
        self.studies = StudiesBesideControls(self._edit)

        recipes = [(recipe.name, key) for key, recipe in STUDIES.items()]
        self._recipe = widgets.Dropdown(options=[*recipes, ("Your own settings", _OWN_SETTINGS)], description="Study")
        self._page_turner = shell.button(_TO_STUDIES, "Open, compare, stop and continue saved studies", self._turn_page)
        self._heading = widgets.HTML()
        self._code = CopyAsPython(self._python)
        self._bar = StudyBar(self._plan_to_run, self.results, self._draw, shell.spacer(), self._code.button)
        self._bar.children += (self._code,)
        heading = shell.row(shell.styled(self._heading, "grow"), self._recipe, self._page_turner)
        for part in (self._recipe, self.controls, self._bar, self.results):
            shell.styled(part, "of-controls")
        super().__init__(heading, self.studies, self.controls, self._bar, self.results)

        self._name_settings(recipe_key)
        self._recipe.observe(self._recipe_picked, "value")
        self.results.listeners.append(self._leave_in_notebook)
        self.controls.form.listeners.append(self._settings_edited)

    @property
    def config(self) -> Config:
        """The settings that hold one value: the base of the ablation."""
        return self.controls.config

    @property
    def axes(self) -> Values:
        """The settings that hold several."""
        return self.controls.axes

    @property
    def design(self) -> Design:
        return self.controls.design

    @property
    def history(self) -> list[Study]:
        """The study of each Run that gave one, oldest first."""
        return self._bar.history

    @history.setter
    def history(self, studies: list[Study]) -> None:
        self._bar.history = studies

    @property
    def study(self) -> Study:
        """The latest results, as far as they are finished. Empty before the first Run."""
        return self.history[-1] if self.history else Study()

    @property
    def running(self) -> bool:
        return self._bar.running

    def run(self, *, fresh: bool = False, detach: bool = False) -> Self:
        """Presses Run, and returns at once. Does nothing while a study is running."""
        self._bar.start(fresh=fresh, detach=detach)
        return self

    def time_more(self, seconds: float | None = None) -> Self:
        """Presses Time more: the latest study's undecided comparisons are timed until decided, for at most `seconds`.

        The default is twice the estimate, and at least a minute. Returns at once, as `run` does.
        """
        self._bar.time_more(Config(timing_seconds=seconds).timing_seconds)
        return self

    def stop(self) -> None:
        """Ends the ranks, and keeps what is finished."""
        self._bar.stop()

    def wait(self, timeout: float | None = None) -> Study:
        """Blocks until the study ends, and returns it. Raises the error that the widget shows, if any."""
        self._bar.wait(timeout)
        self.results.wait(timeout)
        return self.study

    # ---- The settings

    def _name_settings(self, recipe_key: str) -> None:
        """Shows that what the controls now hold is this ready-made study, or the user's own."""
        self._named_settings = (self.controls.form.values, self.design)
        self._recipe.value = recipe_key
        question = _OWN_QUESTION if recipe_key == _OWN_SETTINGS else STUDIES[recipe_key].question
        self._heading.value = f"<h3>DPO workbench</h3>{markup.soft(question)}"

    def _recipe_picked(self, change: Any) -> None:
        if change.new != _OWN_SETTINGS:
            recipe = STUDIES[change.new]
            folder = next(iter(self.controls.form.values.get("output_dir", [])), None)  # which the user keeps
            self.controls.load(recipe.base.replace(output_dir=folder), recipe.axes, recipe.design)
            self._bar.clear()
        self._name_settings(change.new)

    def _settings_edited(self) -> None:
        self._code.clear()
        self._bar.error.value = ""
        if (self.controls.form.values, self.design) != self._named_settings:
            self._name_settings(_OWN_SETTINGS)

    def _python(self) -> str:
        draft = self.controls.form.draft()
        return python_for(draft.base.given(), draft.axes, draft.design)

    def _plan_to_run(self) -> Plan:
        self.studies.dismiss_ended()  # one of them may be about to go on
        return self.controls.form.draft().plan

    def _draw(self) -> None:
        self.results.drawing.flush()
        self.controls.drawing.flush()

    # ---- The Studies page

    def _turn_page(self) -> None:
        self._show_studies(self._page_turner.description == _TO_STUDIES)

    def _show_studies(self, shown: bool) -> None:
        self._page_turner.description = _TO_CONTROLS if shown else _TO_STUDIES
        shell.set_class(self, "on-studies", shown)
        self.studies.fold(not shown)

    def _edit(self, study: Listed) -> None:
        self.controls.load(*ablation_of(study))
        self._name_settings(_OWN_SETTINGS)
        self._bar.clear()
        self._show_studies(False)


def _controls_of_recipe(key: str, *, has_own_axes: bool) -> Controls:
    if key not in STUDIES:
        raise InputError(f"there is no ready-made study {key!r}. {suggest(key, STUDIES)}", field="base")
    if has_own_axes:
        raise InputError(f"the study {key!r} has its own axes and design; give a Config to set yours", field="base")
    recipe = STUDIES[key]
    return Controls(recipe.base, recipe.axes, design=recipe.design, standalone=False)
