"""Starts ranks, keeps them warm between jobs, and says which one failed and why."""

import atexit
import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import connection as connections
from typing import Any

import psutil

from workbench.errors import RunError
from workbench.runner.launch import Launch
from workbench.runner.messages import Message

START_SECONDS = 120
PARTING_SECONDS = 1
TICK_SECONDS = 0.05
WARM_RANKS = 10
"""Beyond this many idle ranks, the least recently used are ended. Each holds about 0.45 GB."""


class StoppedError(Exception):
    """The user stopped the job."""


class Pool:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.hellos: dict[int, Message] = {}
        self._lines: dict[Any, int] = {}  # connection -> rank
        self._processes: list[subprocess.Popen[bytes]] = []
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (lives as long as the pool)
        self._last_words = ""

    @property
    def alive(self) -> bool:
        """Whether every rank is idle and listening. A dead rank's line reads as ready."""
        return len(self._lines) == self.launch.ranks and all(self._drained(line) for line in self._lines)

    @staticmethod
    def _drained(line: Any) -> bool:
        with contextlib.suppress(EOFError, OSError):
            while line.poll():
                line.recv_bytes()  # a late pulse
            return True
        return False

    def take_log(self) -> str:
        """What the ranks have printed since the last call."""
        if self._log.closed:
            return self._last_words
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 200_000))
        text = self._log.read().decode(errors="replace")
        self._log.truncate(0)
        return text

    def _family(self) -> set[psutil.Process]:
        found = set()
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                if process.poll() is None:
                    found |= {psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)}
        return found

    def close(self) -> None:
        family = self._family()
        for line in self._lines:
            line.close()  # at which a rank exits, on any host
        if self._lines and self.launch.backend == "mpi":  # left to end by itself, mpiexec removes its file in /tmp
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._processes[0].wait(PARTING_SECONDS)
        for member in family | self._family():
            with contextlib.suppress(psutil.Error):
                member.kill()
        for process in self._processes:
            process.wait()
        self._lines, self._processes, self._last_words = {}, [], self.take_log()
        self._log.close()

    def _start(self, stop: threading.Event) -> None:
        key = secrets.token_bytes(32)
        with socket.create_server((self.launch.address(), 0), backlog=self.launch.ranks) as server:
            start = {"address": server.getsockname(), "key": key.hex(), "rank_variable": self.launch.rank_variable}
            environment = {**os.environ, "WORKBENCH_WORKER": json.dumps(start | self.launch._asdict())}
            for command, extra in self.launch.commands():
                # A session of its own, so that interrupting a cell does not hit idle workers.
                self._processes.append(
                    subprocess.Popen(
                        command, env=environment | extra, start_new_session=True,
                        stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log,
                    )
                )  # fmt: skip
            deadline = time.monotonic() + START_SECONDS
            while len(self._lines) < self.launch.ranks:
                if stop.is_set():
                    raise StoppedError
                if time.monotonic() > deadline or any(process.poll() is not None for process in self._processes):
                    said = self.take_log().strip().splitlines()[-3:]
                    raise RunError(f"only {len(self._lines)} of {self.launch.ranks} ranks started. {' '.join(said)}")
                if connections.wait([server], TICK_SECONDS):
                    self._admit(server.accept()[0], key)

    def _admit(self, caller: socket.socket, key: bytes) -> None:
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, (30).to_bytes(16, "little"))
        line = connections.Connection(caller.detach())
        try:
            connections.deliver_challenge(line, key)
            connections.answer_challenge(line, key)
            hello = Message.decode(line.recv_bytes())
        except (connections.AuthenticationError, EOFError, OSError):  # type: ignore[attr-defined]
            line.close()  # not one of ours
            return
        self._lines[line], self.hellos[hello["rank"]] = hello["rank"], hello

    def run(
        self, job: Message, stall_seconds: float, stop: threading.Event, *, patient: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[int, Message]]:
        """Yields (rank, event) until every rank is done. Whatever ends it early also ends the ranks.

        While `patient()`, a stop is passed on to the ranks, so that they can save a checkpoint first.
        """
        try:
            if not self._lines:
                self._start(stop)
            self._tell(job)
            yield from self._events(stall_seconds, stop, patient)
        except BaseException:
            self.close()
            raise

    def _tell(self, message: Message) -> None:
        raw = message.encode()
        for line, rank in self._lines.items():
            try:
                line.send_bytes(raw)
            except OSError:
                raise RunError(self._obituary(rank, None)) from None

    def _events(
        self, stall_seconds: float, stop: threading.Event, patient: Callable[[], bool]
    ) -> Iterator[tuple[int, Message]]:
        busy, told = dict(self._lines), False
        pulses: dict[int, tuple[float, Message]] = {}
        deadline = time.monotonic() + max(stall_seconds, START_SECONDS)
        while busy:
            if stop.is_set() and not patient():
                raise StoppedError
            if stop.is_set() and not told:
                self._tell(Message("stop"))
                told = True
            ready = connections.wait(list(busy), TICK_SECONDS)
            for line in ready:
                rank, last = busy[line], pulses.get(busy[line], (0.0, None))[1]
                try:
                    event = Message.decode(line.recv_bytes())  # type: ignore[union-attr]
                except (EOFError, OSError):
                    raise RunError(self._obituary(rank, last)) from None
                if event.kind == "error":
                    raise RunError(f"rank {rank} {event['cause']}")
                if event.kind == "pulse":
                    pulses[rank] = time.monotonic(), event
                else:
                    yield rank, event
                if event.kind != "pulse" or last is None or last["beats"] != event["beats"]:
                    deadline = time.monotonic() + stall_seconds
                if event.kind == "done":
                    del busy[line]
            if not ready and time.monotonic() > deadline:
                # The culprit is silent, or is not itself waiting for another rank.
                waiting = {r for r, (at, pulse) in pulses.items() if pulse["waiting"] and time.monotonic() - at < 1.5}
                stuck = sorted(set(busy.values()) - waiting)
                who = f"rank {', '.join(map(str, stuck))} stalled" if stuck else "all ranks wait for each other"
                raise RunError(f"{who}: no progress for {stall_seconds:g} s (stall_seconds)")

    def _obituary(self, rank: int, last: Message | None) -> str:
        cause = "was killed or crashed (see the run's log)"
        if len(self._processes) == self.launch.ranks:  # our own child, so its status can be read
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self._processes[rank].wait(1)
                cause = (
                    f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                )
        held = f" It held {last['memory'] / 1e9:.1f} GB; the kernel also kills when memory runs out." if last else ""
        return f"rank {rank} {cause}.{held}"


_pools: dict[Launch, Pool] = {}  # least recently used first

turn = threading.RLock()
"""Held by whoever uses the pools. Two studies at once would spoil each other's timings."""


def pool_for(launch: Launch) -> Pool:
    pool = _pools.pop(launch, None)
    if pool and not pool.alive:
        pool.close()
    while _pools and launch.ranks + sum(other.ranks for other in _pools) > WARM_RANKS:
        _pools.pop(next(iter(_pools))).close()
    _pools[launch] = pool if pool and pool.alive else Pool(launch)
    return _pools[launch]


@atexit.register
def shutdown() -> None:
    """Ends all warm workers, and frees their memory. The next run starts new ones."""
    while _pools:
        _pools.popitem()[1].close()
