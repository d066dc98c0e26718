"""The whole workbench: ready-made studies, controls, Run and Stop, and results."""

import functools
import os
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

import ipywidgets as widgets

from workbench.api.results import Study, as_study
from workbench.config import Config
from workbench.errors import InputError, suggest
from workbench.results.reproduce import python_for
from workbench.results.stopping import more_seconds, open_pairs
from workbench.runner import pool as pools
from workbench.runner.experiment import Experiment
from workbench.runner.plan import Design
from workbench.studies import DEFAULT, STUDIES
from workbench.ui import background, markup, shell
from workbench.ui.controls import Controls
from workbench.ui.form import Draft, Values
from workbench.ui.progress import progress_html
from workbench.ui.results import Results
from workbench.ui.takeaway import CopyAsPython

_OWN_SETTINGS = ""
"""Stands where a key of `STUDIES` does, when the controls hold none of them."""
_OWN_QUESTION = "Which configuration is faster, why, and does it still train the same model?"
_PROGRESS_SECONDS = 0.5
_DRAWING_SHARE = 0.05
"""Of the time between timing rounds, at most this goes to redrawing what the rounds only refine."""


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
        self.history: list[Study] = []
        """The study of each Run that gave one, oldest first."""

        self._experiment: Experiment | None = None
        self._draft_of_study: Draft | None = None  # the controls may have been changed since
        self._progress_shown_at = 0.0
        self._results_shown_at = 0.0
        self._is_between_jobs = False  # the experiment's thread has the ranks, but is drawing
        self._between_jobs_lock = threading.Lock()

        recipes = [(recipe.name, key) for key, recipe in STUDIES.items()]
        self._recipe = widgets.Dropdown(options=[*recipes, ("Your own settings", _OWN_SETTINGS)], description="Study")
        self._heading = widgets.HTML()
        self._code = CopyAsPython(self._python)
        self._fresh = widgets.Checkbox(
            description="Run afresh", indent=False, tooltip="Do not reuse runs that are already saved"
        )
        self._more = shell.button("Time more", "Goes on timing the comparisons that are undecided", self.time_more)
        self._more.disabled = True
        extras = [self._more, self._fresh, shell.spacer(), self._code.button]
        self._bar = background.RunBar(self._work, extras, self._stop_experiment)
        self._bar.children += (self._code,)
        heading = shell.row(shell.styled(self._heading, "grow"), self._recipe)
        super().__init__(heading, self.controls, self._bar, self.results)

        self._name_settings(recipe_key)
        self._recipe.observe(self._recipe_picked, "value")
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
    def study(self) -> Study:
        """The latest results, as far as they are finished. Empty before the first Run."""
        return self.history[-1] if self.history else Study()

    @property
    def running(self) -> bool:
        return self._bar.running

    def run(self, *, fresh: bool = False) -> Self:
        """Presses Run, and returns at once. Does nothing while a study is running."""
        self._bar.run(functools.partial(self._work, fresh=fresh))
        return self

    def time_more(self, seconds: float | None = None) -> Self:
        """Presses Time more: the latest study's undecided comparisons are timed until decided, for at most `seconds`.

        The default is twice the estimate, and at least a minute. Returns at once, as `run` does.
        """
        if self._draft_of_study is None:
            raise InputError("there is no study to time yet; press Run first")
        more = Config(timing_seconds=seconds).timing_seconds or more_seconds(self.study)
        self._bar.run(functools.partial(self._work, more=more))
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
        self._name_settings(change.new)

    def _settings_edited(self) -> None:
        self._code.clear()
        self._bar.error.value = ""
        if (self.controls.form.values, self.design) != self._named_settings:
            self._name_settings(_OWN_SETTINGS)

    def _python(self) -> str:
        draft = self.controls.form.draft()
        return python_for(draft.base.given(), draft.axes, draft.design)

    # ---- Running. All but `_stop_experiment` is in the bar's thread.

    def _work(self, stop: threading.Event, fresh: bool = False, more: float | None = None) -> str:
        """With `more` seconds of timing, the latest study goes on, and is replaced in the history."""
        if more and self._draft_of_study:
            draft = self._draft_of_study
            earlier_studies = self.history[:-1]
        else:
            draft = self.controls.form.draft()
            earlier_studies = list(self.history)
            fresh = fresh or self._fresh.value

        def keep(experiment: Experiment) -> Study:
            study = as_study(experiment.study)
            if study:
                self.history = [*earlier_studies, study]
                self._draft_of_study = draft
            return study

        def listen(experiment: Experiment, has_new_results: bool) -> None:
            self._show_progress(experiment, draft.axes)
            if not has_new_results:
                return
            stage = experiment.progress.stage
            study = keep(experiment)
            if study and (stage != "timing" or self._can_afford_to_redraw()):
                self._results_shown_at = time.monotonic()
                self.results.show(study)
            if stage != "finished":
                self._draw_between_jobs(stop)

        experiment = Experiment(draft.plan, fresh=fresh, more_seconds=more, listener=listen)
        self._experiment = experiment
        self._more.disabled = True
        if stop.is_set():  # pressed while the plan was being made
            experiment.stop()
        try:
            experiment.run()
        finally:  # a run that could not be saved is still in hand
            study = keep(experiment)
            if study:
                self.results.show(study)
            self._more.disabled = not open_pairs(self.study)
        return _outcome(study, planned=len(draft.plan.runs))

    def _show_progress(self, experiment: Experiment, axes: Values) -> None:
        now = time.monotonic()
        is_first_step = experiment.progress.done == 1
        if is_first_step or now - self._progress_shown_at > _PROGRESS_SECONDS:
            self._progress_shown_at = now
            self._bar.status.value = progress_html(experiment, axes)

    def _can_afford_to_redraw(self) -> bool:
        seconds_since = time.monotonic() - self._results_shown_at
        return self.results.drawing_seconds < _DRAWING_SHARE * seconds_since

    def _draw_between_jobs(self, stop: threading.Event) -> None:
        """Drawing waits for whoever has the ranks, so during a study this thread has to do it."""
        self._is_between_jobs = True
        try:
            if not stop.is_set():
                self.results.drawing.flush()
                self.controls.drawing.flush()
        finally:
            with self._between_jobs_lock:
                self._is_between_jobs = False

    def _stop_experiment(self) -> None:
        if self._experiment:
            self._experiment.stop()
        with self._between_jobs_lock:
            if self._is_between_jobs:  # Stop must end the ranks at once, and not when the drawing is done
                pools.shutdown()


def _controls_of_recipe(key: str, *, has_own_axes: bool) -> Controls:
    if key not in STUDIES:
        raise InputError(f"there is no ready-made study {key!r}. {suggest(key, STUDIES)}", field="base")
    if has_own_axes:
        raise InputError(f"the study {key!r} has its own axes and design; give a Config to set yours", field="base")
    recipe = STUDIES[key]
    return Controls(recipe.base, recipe.axes, design=recipe.design, standalone=False)


def _outcome(study: Study, planned: int) -> str:
    statuses = [run.status for run in study]
    text = f"{statuses.count('ok')} of {planned} runs are complete"
    if failed := statuses.count("failed"):
        text += f", and {failed} failed"
    if study and study.folder:
        text += f". Saved in {os.path.relpath(study.folder)}"
    return f"{text}."
