"""What every widget here shares: the styling, Run and Stop, and drawing that keeps out of the ranks' way.

Threads only ever set traits. `with output:` and pyplot are not safe outside the kernel's own thread.
"""

import base64
import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from html import escape
from importlib import resources
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

import ipywidgets as widgets

from workbench.errors import InputError, RunError
from workbench.plots import to_png
from workbench.runner import pool as pools

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


def styled(widget: Any, *classes: str) -> Any:
    """Adds classes of style.css, which are named without their prefix here."""
    for name in classes:
        widget.add_class(f"bench-{name}")
    return widget


def switch(widget: Any, name: str, on: bool) -> None:
    (widget.add_class if on else widget.remove_class)(f"bench-{name}")


def row(*children: Any) -> Any:
    return styled(widgets.HBox(children), "row")


def stack(*children: Any) -> Any:
    return styled(widgets.VBox(children), "stack")


def button(text: str, tooltip: str, action: Callable[[], object], *classes: str) -> Any:
    made = styled(widgets.Button(description=text, tooltip=tooltip), *classes)
    made.on_click(lambda _: action())
    return made


def soft(text: str) -> str:
    return f'<div class="bench-soft">{escape(text)}</div>'


def notes(texts: Iterable[str]) -> str:
    return "".join(f'<div class="bench-note">{escape(text)}</div>' for text in dict.fromkeys(texts))


def code_html(text: str) -> str:
    return f'<pre class="bench-code">{escape(text)}</pre>'


def error_html(error: BaseException) -> str:
    """Bad input is one sentence. Anything else is a bug, and keeps its traceback."""
    body = escape(str(error))
    if not isinstance(error, InputError | RunError | OSError):
        trace = "".join(traceback.format_exception(error))
        body = f"<details><summary>{type(error).__name__}: {body}</summary>{code_html(trace)}</details>"
    return f'<div class="bench-error" role="alert">{body}</div>'


def attempt(render: Callable[..., str], *arguments: Any) -> str:
    """Some HTML, or the reason that there is none: an error in a callback would go unseen."""
    try:
        return render(*arguments)
    except Exception as error:
        return error_html(error)


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def figure_html(figure: "Figure", description: str) -> str:
    source, width = data_url("image/png", to_png(figure)), round(figure.get_figwidth() * 96)
    return f'<img class="bench-figure" width="{width}" alt="{escape(description)}" src="{source}">'


def table_html(table: "pd.DataFrame") -> str:
    named = any(table.index.names)
    cells = table.to_html(
        classes="bench-table", border=0, index=named, na_rep="", float_format="{:.4g}".format, max_rows=300
    )
    return f'<div class="bench-scroll">{cells}</div>'


@functools.cache
def _style() -> str:
    return f"<style>{resources.files('workbench.ui').joinpath('style.css').read_text('utf-8')}</style>"


class Frame(widgets.VBox):
    """The outside of a widget that can stand alone in a cell. It brings the style sheet."""

    def __init__(self, *children: Any) -> None:
        super().__init__([styled(widgets.HTML(_style()), "hidden"), *children])
        self.add_class("bench")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: a widget; run this cell in JupyterLab to see it>"


class Later:
    """Calls a function in the background. Requests that come before it starts count as one.

    With `idle`, it waits until no ranks are at work, since it would take their cores and spoil their
    timings. Whoever is running the ranks may call `flush` between jobs.
    """

    def __init__(self, function: Callable[[], object], *, delay: float = 0.0, idle: bool = False) -> None:
        self._function, self._delay = function, delay
        self._guard: Any = pools.turn if idle else contextlib.nullcontext()
        self._lock, self._done, self._due = threading.Lock(), threading.Event(), False
        self._done.set()

    def request(self) -> None:
        with self._lock:
            self._due = True
            if self._done.is_set():
                self._done.clear()
                threading.Thread(target=self._serve, daemon=True).start()

    def flush(self) -> None:
        with self._guard:
            with self._lock:
                due, self._due = self._due, False
            if due:
                self._function()

    def wait(self, timeout: float | None = None) -> bool:
        return self._done.wait(timeout)

    def _serve(self) -> None:
        while True:
            time.sleep(self._delay)
            try:
                self.flush()
            except Exception:
                traceback.print_exc()  # to the log; the next request must still be served
            with self._lock:
                if not self._due:
                    return self._done.set()


class RunBar(widgets.VBox):
    """Run, Stop, a status and an error, around a blocking `work(stop)` that gets a thread of its own.

    `work` may set `status.value` (HTML) as it goes, and may return the text to end on.
    """

    def __init__(
        self, work: Callable[[threading.Event], str | None], extras: Sequence[Any] = (),
        on_stop: Callable[[], object] = lambda: None,
    ) -> None:  # fmt: skip
        self._work, self._on_stop = work, on_stop
        self._stop, self._done, self._starting = threading.Event(), threading.Event(), threading.Lock()
        self._done.set()
        self.failure: Exception | None = None
        self.run_button = button("Run", "Runs in the background", self.run, "primary")
        self.stop_button = button("Stop", "Ends the ranks, and keeps what is finished", self.stop)
        self.stop_button.disabled = True
        self.status, self.error = styled(widgets.HTML(), "status"), widgets.HTML()
        super().__init__([row(self.run_button, self.stop_button, *extras), self.status, self.error])
        styled(self, "stack", "card")

    @property
    def running(self) -> bool:
        return not self._done.is_set()

    def run(self, work: Callable[[threading.Event], str | None] | None = None) -> None:
        """Does nothing while the last work is still going."""
        with self._starting:
            if self.running:
                return
            self._done.clear()
        self._stop, self.failure = threading.Event(), None
        self.status.value, self.error.value = soft("Starting…"), ""
        self.run_button.disabled, self.stop_button.disabled = True, False
        threading.Thread(target=self._serve, args=[work or self._work], daemon=True).start()

    def stop(self) -> None:
        if self.running:
            self._stop.set()  # the button stays live: a second press does not wait for a checkpoint
            self._on_stop()

    def wait(self, timeout: float | None = None) -> None:
        """Blocks until the work ends, and raises what it raised. An interrupt stops it."""
        try:
            if not self._done.wait(timeout):
                raise TimeoutError(f"still running after {timeout:g} s")
        except KeyboardInterrupt:
            self.stop()
            raise
        if self.failure:
            raise self.failure

    def _serve(self, work: Callable[[threading.Event], str | None]) -> None:
        began, last_word = time.monotonic(), None
        try:
            with contextlib.suppress(pools.StoppedError):
                last_word = work(self._stop)
            ending = "Stopped after" if self._stop.is_set() else "Finished in"
            self.status.value = (
                f"<b>{ending} {duration(time.monotonic() - began)}.</b> {escape(last_word or '')}"
            )
        except Exception as error:
            self.failure, self.status.value, self.error.value = error, "", error_html(error)
        finally:
            self.run_button.disabled, self.stop_button.disabled = False, True
            self._done.set()


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class Drawable(Protocol):
    @property
    def table(self) -> "pd.DataFrame": ...

    def figure(self) -> "Figure": ...


Result = TypeVar("Result", bound=Drawable)


class Tool(Frame, Generic[Result]):
    """A whole small widget: a title, some controls, Run and Stop, and then a figure over a table.

    `work(stop)` blocks, should return soon after `stop` is set, and may call `say`. If it fails, or
    returns None, the last result stays.
    """

    def __init__(
        self, title: str, question: str, controls: Sequence[Any],
        work: Callable[[threading.Event], Result | None],
    ) -> None:  # fmt: skip
        self.result: Result | None = None
        self._title, self._compute = title, work
        self._bar, self._output = RunBar(self._work), widgets.HTML()
        self._drawing = Later(self._draw, idle=True)
        heading = widgets.HTML(f"<h3>{escape(title)}</h3>{soft(question)}")
        super().__init__(heading, *controls, self._bar, self._output)

    def run(self) -> Self:
        """Starts the work, and returns at once."""
        self._bar.run()
        return self

    def stop(self) -> None:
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

    def _work(self, stop: threading.Event) -> None:
        if (result := self._compute(stop)) is not None:
            self.result = result
            self._drawing.request()

    def _draw(self) -> None:
        self._output.value = attempt(self.render, self.result)
