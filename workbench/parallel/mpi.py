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
import paddle
from mpi4py import MPI
from paddle import Tensor

from workbench.parallel.engine import Ranks
from workbench_kernels._bfloat16 import sum_rows
from workbench_kernels._buffers import Array, view

POLL_SECONDS = 0.0007
"""Over a network, where a transfer stalls at each handshake and each full socket."""
POLL_SECONDS_IN_SHARED_MEMORY = 0.01
"""There a transfer is a copy by the same cores. Polling as often would cost a small step 5%, and hide nothing."""


def _add_bfloat16(incoming: Any, total: Any, _datatype: MPI.Datatype) -> None:
    own = np.frombuffer(total, np.uint16)
    sum_rows(np.stack([np.frombuffer(incoming, np.uint16), own]), own)


_SUM_OF_BFLOAT16 = MPI.Op.Create(_add_bfloat16, commute=True)  # MPI has no such type


class _Request:
    """Some MPI requests that end together. It keeps their `buffers` alive until then."""

    def __init__(self, engine: "MpiEngine", parts: list[MPI.Request], *buffers: Any) -> None:
        self.engine = engine
        self.parts = parts
        self.buffers = buffers
        self.done: float | None = None  # the time at which all were first seen to have ended

    def test(self) -> bool:
        """Whether it has ended. Asking also moves the transfer on. The caller holds the engine's lock."""
        if self.done is None and MPI.Request.Testall(self.parts):
            self.done = time.monotonic()
            self.buffers = ()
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
        self.rank = MPI.COMM_WORLD.rank
        self.size = MPI.COMM_WORLD.size
        self.lock = threading.Lock()
        self.pending: list[_Request] = []
        self._groups: dict[Ranks, Any] = {}
        self._wake = threading.Event()
        shares_memory = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size == self.size
        self._pause = POLL_SECONDS_IN_SHARED_MEMORY if shares_memory else POLL_SECONDS
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        while self._wake.wait():
            time.sleep(self._pause)
            self.keep_moving()

    def keep_moving(self) -> None:
        with self.lock:
            if all([request.test() for request in self.pending]):  # noqa: C419  (each must be tested)
                self._wake.clear()
            else:
                self._wake.set()

    def prepare(self, groups: Sequence[Ranks], *lanes: Sequence[tuple[int, int]]) -> None:
        with self.lock:
            for ranks in groups:
                if self.rank in ranks and ranks not in self._groups:
                    self._groups[ranks] = MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl(ranks))

    def _start(self, calls: list[tuple[Any, ...]]) -> _Request:
        """Each call is a non-blocking MPI function followed by its arguments."""
        with self.lock:
            request = _Request(self, [call(*arguments) for call, *arguments in calls], calls)
            self.pending.append(request)
        return request

    def _send_and_receive(self, group: Ranks, outgoing: list[Array], incoming: list[Array]) -> _Request:
        """Sends outgoing[i] to member i, and fills incoming[i] from it.

        These are point-to-point calls, because MPI's collectives copy a rank's own part only 8 KB for each poll.
        """
        comm = self._groups[group]
        me = group.index(self.rank)
        peers = [(me + shift) % len(group) for shift in range(1, len(group))]
        receives = [(comm.Irecv, incoming[peer], peer, 0) for peer in peers if incoming[peer].size]
        sends = [(comm.Isend, outgoing[peer], peer, 0) for peer in peers if outgoing[peer].size]
        request = self._start(receives + sends)
        incoming[me][...] = outgoing[me]
        return request

    def all_gather(self, group: Ranks, x: Tensor, out: Tensor) -> _Request:
        own = view(x).ravel()
        return self._send_and_receive(group, [own] * len(group), list(view(out).reshape(len(group), own.size)))

    def all_to_all(self, group: Ranks, x: Tensor, out: Tensor, send: list[int], receive: list[int]) -> _Request:
        def parts(tensor: Tensor, counts: list[int]) -> list[Array]:
            array = view(tensor)
            return [array[a:b] for a, b in itertools.pairwise(itertools.accumulate(counts, initial=0))]

        return self._send_and_receive(group, parts(x, send), parts(out, receive))

    def reduce_scatter(self, group: Ranks, x: Tensor, out: Tensor) -> "_Summed":
        result = view(out).ravel()
        parts = np.empty((len(group), result.size), result.dtype)  # each rank's contribution to `out`
        request = self._send_and_receive(group, list(view(x).reshape(parts.shape)), list(parts))
        return _Summed(request, parts, result)

    def all_reduce(self, group: Ranks, x: Tensor, largest: bool = False) -> _Request:
        operation = MPI.MAX if largest else _SUM_OF_BFLOAT16 if x.dtype == paddle.bfloat16 else MPI.SUM
        return self._start([(self._groups[group].Iallreduce, MPI.IN_PLACE, view(x), operation)])

    def broadcast(self, group: Ranks, x: Tensor) -> _Request:
        return self._start([(self._groups[group].Ibcast, view(x), 0)])

    def send(self, peer: int, x: Tensor, lane: int = 0) -> _Request:
        return self._start([(MPI.COMM_WORLD.Isend, view(x), peer, lane)])

    def receive(self, peer: int, out: Tensor, lane: int = 0) -> _Request:
        return self._start([(MPI.COMM_WORLD.Irecv, view(out), peer, lane)])


class _Summed:
    """A request that ends by adding up `parts` [ranks, elements] into `result`, in the order of the ranks."""

    def __init__(self, request: _Request, parts: Array, result: Array) -> None:
        self.request = request
        self.parts = parts
        self.result = result

    def wait(self) -> float:
        done = self.request.wait()
        if self.result.dtype == np.uint16:
            sum_rows(self.parts, self.result)
        else:
            np.add(self.parts[0], self.parts[1], out=self.result)
            for part in self.parts[2:]:
                self.result += part
        return done
