"""What the two sweep widgets share: each sweep is saved, can be opened again, and can be taken away."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import ipywidgets as widgets

from workbench.errors import InputError
from workbench.sweeps.result import Kind, Sweep, load_sweep, sweep_source
from workbench.ui import markup, shell
from workbench.ui.sweep_table import sweep_table_html
from workbench.ui.takeaway import Shown, Takeaways, free_path
from workbench.ui.tool import Tool

FOLDER = Path("runs/sweeps")

Arguments = dict[str, Any]
"""Of a sweep's function, in the form that `Sweep.arguments` has."""

_OUTDATED = "The controls are not those of the sweep below. Copy as Python and the exports are of that sweep."


class SweepTool(Tool[Sweep]):
    """A subclass gives `_arguments` and `_set_controls`, and has its controls call `_control_changed`."""

    def __init__(
        self, kind: Kind, title: str, question: str, controls: Sequence[Any], measure: Callable[..., Sweep]
    ) -> None:
        self._kind = kind
        self._measure = measure
        self._folder = FOLDER.absolute()
        self._arguments_of_result: Arguments = {}
        self._is_listing = False  # this class is setting the menu, and not the user
        self._saved = widgets.Dropdown(description="Saved sweeps")
        self._takeaways = Takeaways(f"{kind}-sweep", shell.styled(self._saved, "saved"))
        self._outdated = widgets.HTML()
        super().__init__(title, question, controls, self._sweep, over_result=[self._takeaways, self._outdated])
        self._saved.observe(self._saved_picked, "value")
        self._list_saved(None)
        self._after_drawing("")

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Shows a saved sweep, and sets the controls as they were for it."""
        if self._bar.running:
            raise InputError("a sweep is running, and would replace the one that is opened")
        sweep = load_sweep(path)
        if sweep.kind != self._kind:
            raise InputError(f"{path} holds a sweep of {sweep.kind}, not of {self._kind}", field="path")
        self._set_controls(sweep.arguments)
        self._arguments_of_result = sweep.arguments
        self._bar.failure = None
        self._bar.error.value = ""
        self._bar.status.value = markup.soft(f"Opened {os.path.relpath(path)}.")
        self._list_saved(Path(path).absolute())
        self._show(sweep)
        return self

    def render(self, result: Sweep) -> str:
        """The result as HTML."""
        html = ""
        if "unfinished" in result.about:
            html += markup.notes([f"This sweep is unfinished: {result.about['unfinished']}."])
        html += markup.figure_html(result.figure(), self._title) + sweep_table_html(result)
        if machine := result.environment:
            html += markup.soft(f"Run at {machine['date']}, on {machine['cores']} cores of {machine['processor']}.")
        return html

    def _arguments(self) -> Arguments:
        """What the controls say."""
        raise NotImplementedError

    def _set_controls(self, arguments: Arguments) -> None:
        raise NotImplementedError

    # ---- Running

    def _sweep(self, stop: threading.Event) -> Sweep:
        self._arguments_of_result = self._arguments()
        return self._measure(**self._arguments_of_result, stop=stop, say=self.say)

    def _work(self, stop: threading.Event) -> str:
        self._list_saved(None)
        shell.set_idle(self._saved, "a sweep is running")
        path = None
        try:
            super()._work(stop)
            sweep = self.result
            assert sweep
            path = sweep.save(free_path(str(self._folder / f"{self._kind}-{time.strftime('%Y-%m-%d-%H%M%S')}.json")))
        finally:
            self._list_saved(path)
        part = "It is unfinished. What was measured is saved" if "unfinished" in sweep.about else "Saved"
        return f"{part} in {os.path.relpath(path)}."

    # ---- Saved sweeps

    def _list_saved(self, chosen: Path | None) -> None:
        """The newest come first."""
        paths = sorted(self._folder.glob(f"{self._kind}-*.json"), key=lambda path: path.stem, reverse=True)
        self._is_listing = True
        try:
            self._saved.options = [("open one…", None), *((path.stem, path) for path in paths)]
            self._saved.value = chosen if chosen in paths else None
        finally:
            self._is_listing = False
        shell.set_idle(self._saved, None if paths else "no sweep has been saved here yet")

    def _saved_picked(self, change: Any) -> None:
        if change.new and not self._is_listing:
            try:
                self.load(change.new)
            except Exception as error:  # in a callback it would go unseen
                self._show(None)
                self._bar.status.value = ""
                self._bar.error.value = markup.error_html(error)

    # ---- Taking it away

    def _control_changed(self, _: Any = None) -> None:
        self._bar.error.value = ""
        if self.result is None:
            self._takeaways.code.clear()
        self._say_if_outdated()

    def _say_if_outdated(self) -> None:
        try:
            is_outdated = self._arguments() != self._arguments_of_result
        except InputError:
            is_outdated = True
        self._outdated.value = markup.notes([_OUTDATED]) if self.result and is_outdated else ""

    def _after_drawing(self, html: str) -> None:
        super()._after_drawing(html)
        self._say_if_outdated()
        if sweep := self.result:
            self._takeaways.offer(Shown(lambda: sweep_source(sweep.kind, sweep.arguments), html, lambda: sweep.table))
        else:
            self._takeaways.offer(Shown(lambda: sweep_source(self._kind, self._arguments())))
