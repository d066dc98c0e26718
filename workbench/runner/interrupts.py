"""Ctrl-C, a notebook's interrupt, SIGTERM and SIGHUP, as presses of Stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

SOFT_INTERRUPTS = 2
"""So many interrupts are presses of Stop. The next is raised wherever it falls."""


@contextlib.contextmanager
def _handling(signals: list[signal.Signals], default: Any, handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only those that still have their `default`: a program's own handlers, and nohup, are respected."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    ours = [number for number in signals if on_main_thread and signal.getsignal(number) is default]
    for number in ours:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, default)


@contextlib.contextmanager
def stopping(stop: Callable[[], None], message: str) -> Iterator[None]:
    """The block ends in its own time, with its work saved, and the interrupt is raised after it."""
    count = 0

    def interrupted(*_: Any) -> None:
        nonlocal count
        if (count := count + 1) > SOFT_INTERRUPTS:
            raise KeyboardInterrupt
        stop()

    with _handling([signal.SIGINT], signal.default_int_handler, interrupted):
        yield
    if count:
        raise KeyboardInterrupt(message)


@contextlib.contextmanager
def ending_gently(stop: Callable[[], None]) -> Iterator[None]:
    """Likewise for SIGTERM and SIGHUP, which end the process after the block.

    However many come, they are one press: a closing terminal sends several, and a second would give up the checkpoint.
    """
    received: list[int] = []

    def terminated(number: int, _: Any) -> None:
        received.append(number)
        if len(received) == 1:
            stop()

    try:
        with _handling([signal.SIGTERM, signal.SIGHUP], signal.SIG_DFL, terminated):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
