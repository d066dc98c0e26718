"""Work in threads: Run and Stop, and drawing that keeps out of the ranks' way.

Threads only ever set traits. `with output:` and pyplot are not safe outside the kernel's own thread.
"""

import contextlib
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.errors import StoppedError
from workbench.results.phrases import duration
from workbench.runner import interrupts
from workbench.runner import pool as pools
from workbench.ui.markup import error_html, soft
from workbench.ui.shell import button, row, set_class, styled

Work = Callable[[threading.Event], str | None]
"""Blocks until it is done, or until soon after the event is set. It may return some text to end on."""

_INTERRUPT_BUTTON = (
    '<button class="bench-copy" data-commandlinker-command="notebook:interrupt-kernel" '
    'title="Interrupts the cell that is waiting, which stops the work">Stop</button>'
)

DOUBLE_CLICK_SECONDS = 1.5


class OnePress:
    """Takes a double click for one press. A second Stop gives up the checkpoint, so it has to be meant."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action
        self.pressed_at = -math.inf

    def __call__(self) -> None:
        if time.monotonic() - self.pressed_at > DOUBLE_CLICK_SECONDS:
            self.pressed_at = time.monotonic()
            self._action()


class Later:
    """Calls a function in the background, `delay` seconds after a request. Requests that come meanwhile count as one.

    With `idle`, it waits until no ranks are at work, since it would take their cores and spoil their timings.
    """

    def __init__(self, function: Callable[[], object], *, delay: float = 0.0, idle: bool = False) -> None:
        self._function = function
        self._delay = delay
        self._turn: Any = pools.lock if idle else contextlib.nullcontext()
        self._lock = threading.Lock()  # over the next two
        self._is_due = False
        self._done = threading.Event()  # set while no thread is serving
        self._done.set()

    def request(self) -> None:
        with self._lock:
            self._is_due = True
            if self._done.is_set():
                self._done.clear()
                threading.Thread(target=self._serve, daemon=True).start()

    def flush(self) -> None:
        """Makes a call that is due in this thread. Whoever is running the ranks may do so between jobs."""
        with self._turn:
            with self._lock:
                was_due = self._is_due
                self._is_due = False
            if was_due:
                self._function()

    def wait(self, timeout: float | None = None) -> bool:
        """Blocks until every request is served. False if the time ran out."""
        return self._done.wait(timeout)

    def _serve(self) -> None:
        while True:
            time.sleep(self._delay)
            try:
                self.flush()
            except Exception:
                traceback.print_exc()  # to the log; the next request must still be served
            with self._lock:
                if not self._is_due:
                    self._done.set()
                    return


class RunBar(widgets.VBox):
    """Run, Stop, a status and an error, around some work that gets a thread of its own.

    `work` may set `status.value` (HTML) as it goes. `extras` stand beside the buttons, and `on_stop` is called at each
    press of Stop.
    """

    def __init__(self, work: Work, extras: Sequence[Any] = (), on_stop: Callable[[], object] = lambda: None) -> None:
        self._work = work
        self._on_stop = on_stop
        self._changing = threading.RLock()  # between running and not
        self._stop = threading.Event()  # of the latest work
        self._done = threading.Event()
        self._done.set()
        self.failure: Exception | None = None

        self.run_button = button("Run", "Runs in the background", self.run, "primary")
        self._stop_clicked = OnePress(self.stop)
        self.stop_button = button("Stop", "Ends the ranks, and keeps what is finished", self._stop_clicked)
        self.status = styled(widgets.HTML(), "status")
        self.error = widgets.HTML()
        self._interrupt_button = styled(widgets.HTML(_INTERRUPT_BUTTON), "hidden")
        super().__init__(
            [row(self.run_button, self.stop_button, self._interrupt_button, *extras), self.status, self.error]
        )
        styled(self, "stack", "card")
        self._enable_buttons(running=False)

    @property
    def running(self) -> bool:
        return not self._done.is_set()

    def run(self, work: Work | None = None) -> None:
        """Starts the bar's own work, or this one. Does nothing while the last is still going."""
        with self._changing:
            if self.running:
                return
            self._stop = threading.Event()
            self._done.clear()
        self.failure = None
        self._stop_clicked.pressed_at = -math.inf
        self.status.value = soft("Starting…")
        self.error.value = ""
        self._enable_buttons(running=True)
        threading.Thread(target=self._serve, args=[work or self._work], daemon=True).start()

    def stop(self) -> None:
        with self._changing:
            if self.running:
                self._stop.set()  # the button stays live: a second press does not wait for a checkpoint
                self._on_stop()

    def close(self) -> None:
        """Presses Stop, but not for a second time, which would give up the checkpoint that is being written."""
        if not self._stop.is_set():
            self.stop()
        super().close()

    def wait(self, timeout: float | None = None) -> None:
        """Blocks until the work ends, and raises what it raised. An interrupt, SIGTERM or SIGHUP stops it."""
        try:
            with interrupts.ending_gently(self.stop), self._stopping_by_interrupt():
                if not self._done.wait(timeout):
                    raise TimeoutError(f"still running after {timeout:g} s")
        except KeyboardInterrupt:
            self.stop()
            raise
        if self.failure:
            raise self.failure

    @contextlib.contextmanager
    def _stopping_by_interrupt(self) -> Iterator[None]:
        """A kernel takes no click while it runs a cell. So meanwhile Stop is a button that has JupyterLab interrupt it."""
        holds_the_kernel = threading.current_thread() is threading.main_thread()
        set_class(self.stop_button, "hidden", holds_the_kernel)
        set_class(self._interrupt_button, "hidden", not holds_the_kernel)
        try:
            yield
        finally:
            set_class(self.stop_button, "hidden", False)
            set_class(self._interrupt_button, "hidden", True)

    def _enable_buttons(self, *, running: bool) -> None:
        self.run_button.disabled = running
        self.stop_button.disabled = not running

    def _serve(self, work: Work) -> None:
        began = time.monotonic()
        outcome = None
        status = ""
        try:
            with contextlib.suppress(StoppedError):
                outcome = work(self._stop)
            ending = "Stopped after" if self._stop.is_set() else "Finished in"
            status = f"<b>{ending} {duration(time.monotonic() - began)}.</b> {escape(outcome or '')}"
        except Exception as error:
            self.failure = error
            self.error.value = error_html(error)
        finally:
            with self._changing:
                self.status.value = status
                self._enable_buttons(running=False)
                self._done.set()
