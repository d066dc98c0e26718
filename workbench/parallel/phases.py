"""What a rank computes when, for the timeline."""

import contextlib
from collections.abc import Callable, Iterator

from workbench.protocol import Phase


class PhaseClock:
    """`with clock("forward"): ...` records a phase. One that begins inside another interrupts it."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._ended: list[Phase] = []
        self._running: str | None = None
        self._since = 0.0

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        interrupted = self._running
        self.change_to(name)
        yield
        self.change_to(interrupted)

    def change_to(self, name: str | None) -> None:
        if name == self._running:
            return
        now = self._now()
        if self._running:
            self._ended.append(Phase(self._running, self._since, now))
        self._running = name
        self._since = now

    def drain(self) -> list[Phase]:
        """Returns the phases that have ended since the last call."""
        ended = self._ended
        self._ended = []
        return ended
