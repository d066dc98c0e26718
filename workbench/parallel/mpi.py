"""The MPI engine: non-blocking calls, in place on Paddle's CPU buffers."""

import contextlib
import itertools
import os
import re
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from paddle import Tensor

from workbench.parallel.engine import Ranks
from workbench_kernels._buffers import Array, view

POLL_SECONDS = 0.0007


class _Request:
    def __init__(self, engine: "MpiEngine", parts: list[MPI.Request], *buffers: Any) -> None:
        self.engine, self.parts, self.buffers = engine, parts, buffers
        self.done: float | None = None

    def test(self) -> bool:
        if self.done is None and MPI.Request.Testall(self.parts):
            self.done, self.buffers = time.monotonic(), ()
        return self.done is not None

    def wait(self) -> float:
        with self.engine.lock:
            while not self.test():
                os.sched_yield()  # MPI's own wait would spin on a core that another rank may need
            self.engine.pending.remove(self)
        assert self.done is not None
        return self.done


def _unlink_shared_memory() -> None:
    """MPICH removes its segment in /dev/shm only at a tidy exit, so killed ranks would leave it until a reboot.

    Once every rank has mapped it, the name is not needed, and the memory goes with the last of them.
    """
    MPI.COMM_WORLD.Barrier()
    with contextlib.suppress(OSError):  # not Linux
        for name in set(re.findall(rb"/dev/shm/mpich_\w+$", Path("/proc/self/maps").read_bytes(), re.MULTILINE)):
            Path(name.decode()).unlink(missing_ok=True)


class MpiEngine:
    """MPI moves a large message only while it is being called, so a thread polls during compute."""

    def __init__(self) -> None:
        _unlink_shared_memory()
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.lock = threading.Lock()
        self.pending: list[_Request] = []
        self._groups: dict[Ranks, Any] = {}
        self._wake = threading.Event()
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        while self._wake.wait():
            time.sleep(POLL_SECONDS)
            with self.lock:
                if all([request.test() for request in self.pending]):  # noqa: C419  (each must be tested)
                    self._wake.clear()

    def keep_moving(self) -> None:
        self._wake.set()

    def prepare(self, groups: Sequence[Ranks], neighbours: Sequence[tuple[int, int]]) -> None:
        with self.lock:
            for ranks in groups:
                if self.rank in ranks and ranks not in self._groups:
                    self._groups[ranks] = MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl(ranks))

    def _start(self, calls: list[tuple[Any, ...]]) -> _Request:
        with self.lock:
            request = _Request(self, [call(*arguments) for call, *arguments in calls], calls)
            self.pending.append(request)
        return request

    def _swap(self, group: Ranks, outgoing: list[Array], incoming: list[Array]) -> _Request:
        """Straight to each peer. MPI's collectives copy a rank's own part only 8 KB a poll."""
        comm, me = self._groups[group], group.index(self.rank)
        peers = [(me + shift) % len(group) for shift in range(1, len(group))]
        calls = [(comm.Irecv, incoming[peer], peer, 0) for peer in peers if incoming[peer].size]
        request = self._start(calls + [(comm.Isend, outgoing[peer], peer, 0) for peer in peers if outgoing[peer].size])
        incoming[me][...] = outgoing[me]
        return request

    def all_gather(self, group: Ranks, x: Tensor, out: Tensor) -> _Request:
        own = view(x).ravel()
        return self._swap(group, [own] * len(group), list(view(out).reshape(len(group), own.size)))

    def all_to_all(self, group: Ranks, x: Tensor, out: Tensor, send: list[int], receive: list[int]) -> _Request:
        def parts(tensor: Tensor, counts: list[int]) -> list[Array]:
            array = view(tensor)
            return [array[a:b] for a, b in itertools.pairwise(itertools.accumulate(counts, initial=0))]

        return self._swap(group, parts(x, send), parts(out, receive))

    def reduce_scatter(self, group: Ranks, x: Tensor, out: Tensor) -> "_Summed":
        result = view(out).ravel()
        parts = np.empty((len(group), result.size), result.dtype)
        return _Summed(self._swap(group, list(view(x).reshape(parts.shape)), list(parts)), parts, result)

    def all_reduce(self, group: Ranks, x: Tensor, largest: bool = False) -> _Request:
        return self._start([(self._groups[group].Iallreduce, MPI.IN_PLACE, view(x), MPI.MAX if largest else MPI.SUM)])

    def broadcast(self, group: Ranks, x: Tensor) -> _Request:
        return self._start([(self._groups[group].Ibcast, view(x), 0)])

    def send(self, peer: int, x: Tensor) -> _Request:
        return self._start([(MPI.COMM_WORLD.Isend, view(x), peer, 0)])

    def receive(self, peer: int, out: Tensor) -> _Request:
        return self._start([(MPI.COMM_WORLD.Irecv, view(out), peer, 0)])


class _Summed:
    """Adds the parts once all have arrived, in rank order."""

    def __init__(self, request: _Request, parts: Array, result: Array) -> None:
        self.request, self.parts, self.result = request, parts, result

    def wait(self) -> float:
        done = self.request.wait()
        np.add(self.parts[0], self.parts[1], out=self.result)
        for part in self.parts[2:]:
            self.result += part
        return done
