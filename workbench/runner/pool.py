"""Starts ranks, keeps them warm between jobs, and says which one failed and why."""

import atexit
import contextlib
import dataclasses
import json
import multiprocessing
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait

import psutil

from workbench import protocol, wire
from workbench.data import helpers
from workbench.errors import OutOfMemoryError, RunError, StoppedError
from workbench.runner.launch import Launch

START_SECONDS = 120
RELEASE_SECONDS = 60
MPIEXEC_EXIT_SECONDS = 1
TICK_SECONDS = 0.05
SILENT_SECONDS = 1.5  # three pulses
LOG_BYTES = 200_000
WARM_RANKS = 10
"""Beyond this many idle ranks, the least recently used are ended. Each holds about 0.45 GB."""


class _Watch:
    """Notices when no rank is getting anywhere."""

    def __init__(self, stall_seconds: float) -> None:
        self.stall_seconds = stall_seconds
        self.pulses: dict[int, protocol.Pulse] = {}  # each rank's last
        self._pulse_times: dict[int, float] = {}
        # Until the first message, the ranks may still be importing Paddle, which is no stall.
        self._deadline = time.monotonic() + max(stall_seconds, START_SECONDS)

    def heard(self, rank: int, message: protocol.Message) -> None:
        if isinstance(message, protocol.Pulse):
            is_progress = rank not in self.pulses or self.pulses[rank].beats != message.beats
            self.pulses[rank] = message
            self._pulse_times[rank] = time.monotonic()
            if not is_progress:
                return
        self._deadline = time.monotonic() + self.stall_seconds

    def check(self, busy_ranks: Iterable[int]) -> None:
        """Raises a RunError that blames the ranks which are silent, or are not themselves waiting for another."""
        now = time.monotonic()
        if now <= self._deadline:
            return
        alive = {rank for rank, at in self._pulse_times.items() if now - at < SILENT_SECONDS}
        stuck = sorted(rank for rank in busy_ranks if not (rank in alive and self.pulses[rank].waiting))
        who = f"rank {', '.join(map(str, stuck))} stalled" if stuck else "all ranks wait for each other"
        raise RunError(f"{who}: no progress for {self.stall_seconds:g} s (stall_seconds)")


class Pool:
    """The processes of one Launch, and a connection to each rank. They start with the first job."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.has_residents = False
        self.hellos: dict[int, protocol.Hello] = {}
        self._connections: dict[Connection, int] = {}  # to its rank
        self._processes: list[subprocess.Popen[bytes]] = []
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (lives as long as the pool)
        self._last_log = ""  # as it stood when the pool was closed

    @property
    def alive(self) -> bool:
        """Whether every rank is still connected. Ask only between jobs: it discards unread messages."""
        return len(self._connections) == self.launch.ranks and all(
            self._drained(connection) for connection in self._connections
        )

    @staticmethod
    def _drained(connection: Connection) -> bool:
        """Reads all that is waiting. False if the other end has closed."""
        with contextlib.suppress(EOFError, OSError):
            while connection.poll():
                connection.recv_bytes()  # a late pulse
            return True
        return False

    def take_log(self) -> str:
        """What the ranks have printed since the last call."""
        if self._log.closed:
            return self._last_log
        text = self._end_of_log()
        self._log.truncate(0)
        return text

    def _end_of_log(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LOG_BYTES))
        return self._log.read().decode(errors="replace")

    def _process_tree(self) -> set[psutil.Process]:
        found = set()
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                if process.poll() is None:
                    found |= {psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)}
        return found

    def close(self) -> None:
        tree = self._process_tree()  # before mpiexec ends, and its children can no longer be found
        for connection in self._connections:
            connection.close()  # at which a rank exits, on any host
        if self._connections and self.launch.backend == "mpi":
            # Left to end by itself, mpiexec removes its file in /tmp.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._processes[0].wait(MPIEXEC_EXIT_SECONDS)
        for member in tree | self._process_tree():
            with contextlib.suppress(psutil.Error):
                member.kill()
        for process in self._processes:
            process.wait()
        self._connections = {}
        self._processes = []
        self.has_residents = False
        self._last_log = self.take_log()
        self._log.close()

    def _start(self, stop: threading.Event) -> None:
        key = secrets.token_bytes(32)
        with socket.create_server((self.launch.address(), 0), backlog=self.launch.ranks) as server:
            launch = self.launch
            host, port = server.getsockname()
            start = protocol.Start(
                host, port, key.hex(), launch.rank_variable, launch.threads, launch.backend, launch.device
            )
            environment = {**os.environ, protocol.START_VARIABLE: json.dumps(dataclasses.asdict(start))}
            for command, extra in self.launch.commands():
                # A session of its own, so that interrupting a cell does not hit idle workers.
                self._processes.append(
                    subprocess.Popen(
                        command, env=environment | extra, start_new_session=True,
                        stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log,
                    )
                )  # fmt: skip
            deadline = time.monotonic() + START_SECONDS
            while len(self._connections) < self.launch.ranks:
                if stop.is_set():
                    raise StoppedError
                if time.monotonic() > deadline or any(process.poll() is not None for process in self._processes):
                    said = self._end_of_log().strip().splitlines()[-3:]
                    raise RunError(
                        f"only {len(self._connections)} of {self.launch.ranks} ranks started. {' '.join(said)}"
                    )
                if wait([server], TICK_SECONDS):
                    self._admit(server.accept()[0], key)

    def _admit(self, caller: socket.socket, key: bytes) -> None:
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, (30).to_bytes(16, "little"))  # a timeval of 30 s
        connection = Connection(caller.detach())
        try:
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            (hello,) = protocol.all_of(protocol.Hello, [wire.decode(connection.recv_bytes())])
        except (multiprocessing.AuthenticationError, EOFError, OSError):
            connection.close()  # not one of ours
            return
        self._connections[connection] = hello.rank
        self.hellos[hello.rank] = hello

    def run(
        self, job: protocol.Job, stall_seconds: float, stop: threading.Event, may_save_first: Callable[[], bool]
    ) -> Iterator[tuple[int, protocol.Event]]:
        """Yields (rank, event) until every rank is done. After anything else, the caller must close the pool.

        After `stop` it raises StoppedError, unless `may_save_first()`: the ranks are then asked to save and finish.
        """
        if not self._connections:
            self._start(stop)
        self._send(job)
        self.has_residents = isinstance(job, protocol.Build | protocol.TimeStep)
        busy = dict(self._connections)
        watch = _Watch(stall_seconds)
        asked_to_save = False
        while busy:
            if stop.is_set() and not may_save_first():
                raise StoppedError
            if stop.is_set() and not asked_to_save:
                self._send(protocol.Stop())
                asked_to_save = True
            if not wait(list(busy), timeout=0):  # only when all is read, as an unread message may show progress
                watch.check(busy.values())
            ready = wait(list(busy), TICK_SECONDS)
            for connection in [connection for connection in busy if connection in ready]:
                rank = busy[connection]
                message = self._receive(connection, watch.pulses.get(rank))
                if isinstance(message, protocol.Failed):
                    kind = OutOfMemoryError if message.out_of_memory else RunError
                    raise kind(f"rank {rank} {message.cause}")
                if isinstance(message, protocol.Event):
                    yield rank, message
                watch.heard(rank, message)
                if isinstance(message, protocol.Done):
                    del busy[connection]

    def _send(self, message: protocol.Job | protocol.Stop) -> None:
        raw = wire.encode(message)
        for connection, rank in self._connections.items():
            try:
                connection.send_bytes(raw)
            except OSError:
                raise self._death_of(rank, None) from None

    def _receive(self, connection: Connection, last_pulse: protocol.Pulse | None) -> protocol.Message:
        try:
            return wire.decode(connection.recv_bytes())
        except (EOFError, OSError):
            raise self._death_of(self._connections[connection], last_pulse) from None

    def _death_of(self, rank: int, last_pulse: protocol.Pulse | None) -> RunError:
        cause = "was killed or crashed (see the run's log)"
        if len(self._processes) == self.launch.ranks:  # our own child, so its status can be read
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self._processes[rank].wait(1)
                cause = (
                    f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                )
        message = f"rank {rank} {cause}."
        if last_pulse:
            message += f" It held {last_pulse.memory / 1e9:.1f} GB; the kernel also kills when memory runs out."
        return RunError(message)


_pools: dict[Launch, Pool] = {}  # least recently used first

lock = threading.RLock()
"""Held by whoever uses the pools. Two studies at once would spoil each other's timings."""


def pool_for(launch: Launch) -> Pool:
    pool = _pools.pop(launch, None)
    if pool and not pool.alive:
        pool.close()
    for idle in [other for other, its_pool in _pools.items() if not its_pool.has_residents]:
        if launch.ranks + sum(other.ranks for other in _pools) > WARM_RANKS:
            _pools.pop(idle).close()
    _pools[launch] = pool if pool and pool.alive else Pool(launch)
    return _pools[launch]


def release_residents() -> None:
    """Frees the runs that ranks hold for timing. Ranks that cannot do that are ended, which frees them too."""
    for pool in [pool for pool in _pools.values() if pool.has_residents]:
        try:
            list(pool.run(protocol.Release(), RELEASE_SECONDS, threading.Event(), may_save_first=lambda: False))
        except RunError:
            pool.close()


@atexit.register
def shutdown() -> None:
    """Ends all warm workers, and frees their memory. The next run starts new ones."""
    while _pools:
        _pools.popitem()[1].close()
    helpers.shutdown()
