"""A small widget around one blocking computation."""

import threading
from collections.abc import Callable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

import ipywidgets as widgets

from workbench.ui.background import Later, RunBar
from workbench.ui.markup import attempt, figure_html, soft, table_html
from workbench.ui.shell import Frame

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Drawable(Protocol):
    @property
    def table(self) -> "pd.DataFrame": ...

    def figure(self) -> "Figure": ...


Result = TypeVar("Result", bound=Drawable)


class Tool(Frame, Generic[Result]):
    """A whole small widget: a title, some controls, Run and Stop, and then a figure over a table.

    `work(stop)` blocks, should return soon after `stop` is set, and may call `say`. Run takes the last result off the
    screen, so whatever is shown is of the latest work: nothing, if that failed or was stopped before it had a result.
    """

    def __init__(
        self, title: str, question: str, controls: Sequence[Any],
        work: Callable[[threading.Event], Result | None], over_result: Sequence[Any] = (),
    ) -> None:  # fmt: skip
        self.result: Result | None = None
        self._title = title
        self._compute = work
        self._bar = RunBar(self._work)
        self._output = widgets.HTML()
        self._showing = threading.Lock()  # over `result` and the output, which the work and the drawing both set
        self._drawing = Later(self._draw, idle=True)
        self._heading = f"<h3>{escape(title)}</h3>{soft(question)}"
        super().__init__(widgets.HTML(self._heading), *controls, self._bar, *over_result, self._output)

    def run(self) -> Self:
        """Starts the work, and returns at once."""
        self._bar.run()
        return self

    def stop(self) -> None:
        """Presses Stop. Work that is still waiting for the ranks is cancelled."""
        self._bar.stop()

    def wait(self, timeout: float | None = None) -> Result | None:
        """The result, once the work has ended. Raises what the work raised."""
        self._bar.wait(timeout)
        self._drawing.wait(timeout)
        return self.result

    def say(self, text: str) -> None:
        """Shows how far the work has come."""
        self._bar.status.value = soft(text)

    def render(self, result: Result) -> str:
        """The result as HTML. Override it to add to the figure and the table."""
        return figure_html(result.figure(), self._title) + table_html(result.table)

    def _work(self, stop: threading.Event) -> str | None:
        self._show(None)
        self._show(self._compute(stop))
        return None

    def _show(self, result: Result | None) -> None:
        with self._showing:
            self.result = result
            self._output.value = "" if result is None else soft("Drawing…")
            self._after_drawing("")
        if result is not None:
            self._drawing.request()

    def _draw(self) -> None:
        result = self.result
        if result is None:
            return
        html = attempt(self.render, result)
        with self._showing:
            if self.result is result:
                self._output.value = html
                self._after_drawing(self._heading + html)

    def _after_drawing(self, html: str) -> None:
        """`html` is the result under the widget's heading, or empty if none is on screen."""
        self._leave_in_notebook(html)
