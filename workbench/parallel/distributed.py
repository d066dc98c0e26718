"""The engine on `paddle.distributed`: NCCL on GPUs, Gloo on CPUs.

Point-to-point traffic gets a two-rank group for each direction. On one shared group, two neighbours
that both send before they receive would block each other, and Gloo's message tags would drift apart.

Gloo has no all-to-all or reduce-scatter, so those are built from its send and receive. Its calls also
block whatever they are told, so each group makes them on a thread of its own.
"""

import itertools
import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.base import core
from paddle.base.core import ReduceOp

from workbench.parallel.engine import Ranks


class _Request:
    def __init__(self, waits: list[Callable[[], float]], after: Callable[[], Any] | None = None) -> None:
        self.waits, self.after = waits, after

    def wait(self) -> float:
        done = max((wait() for wait in self.waits), default=time.monotonic())
        if self.after:
            self.after()
        return done


class _Channel:
    """A process group, whose calls start now and finish later, in order."""

    def __init__(self, group: Any, native: bool) -> None:
        self.group, self.thread = group, None if native else ThreadPoolExecutor(1)

    def start(self, method: str, *arguments: Any) -> Callable[[], float]:
        def call() -> Any:
            return getattr(self.group, method)(*arguments, self.thread is not None)

        def finish(task: Any, _alive: Any = arguments) -> float:
            task.wait()  # with NCCL this only makes the compute stream wait; the communicator's clock does the rest
            return time.monotonic()

        if self.thread:
            return self.thread.submit(lambda: finish(call())).result
        task = call()
        return lambda: finish(task)


class PaddleEngine:
    def __init__(self, device: str) -> None:
        self.native = device == "gpu"
        os.environ["PADDLE_DISTRI_BACKEND"] = "nccl" if self.native else "gloo"
        dist.init_parallel_env()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._channels: dict[tuple[str, Ranks], _Channel] = {}

    def prepare(self, groups: Sequence[Ranks], neighbours: Sequence[tuple[int, int]]) -> None:
        pairs = [*neighbours, *(() if self.native else itertools.permutations(range(self.size), 2))]
        for key in [("group", ranks) for ranks in groups] + [("pair", pair) for pair in pairs]:
            if key not in self._channels:
                ranks = sorted(key[1])  # every rank counts every group, and with NCCL takes part in making it
                group = dist.new_group(ranks).process_group if self.native else self._gloo_group(ranks)
                self._channels[key] = _Channel(group, self.native or group is None)

    def _gloo_group(self, ranks: list[int]) -> Any:
        """With a rendezvous store of its own. In the shared one, all Gloo groups put their addresses under the
        same keys, so `new_group` now and then reads an earlier group's, and fails or hangs."""
        if self.rank not in ranks:
            return None
        number, notices = len(self._channels) + 1, core.create_or_get_global_tcp_store()
        if self.rank == ranks[0]:
            host = dist.ParallelEnv().current_endpoint.rpartition(":")[0]
            with socket.create_server((host, 0)) as probe:
                port = probe.getsockname()[1]
            store = core.TCPStore(host, port, True, 0)  # 0: it does not wait for the others
            notices.set(f"workbench/{number}", f"{host}:{port}")
        else:
            host, _, told = notices.get(f"workbench/{number}").decode().rpartition(":")
            store = core.TCPStore(host, int(told), False, 0)
        return core.ProcessGroupGloo.create(store, ranks.index(self.rank), len(ranks), number)

    def keep_moving(self) -> None:
        """Streams and threads move by themselves."""

    def _call(self, group: Ranks, method: str, *arguments: Any) -> _Request:
        return _Request([self._channels["group", group].start(method, *arguments)])

    def send(self, peer: int, x: Tensor) -> _Request:
        return _Request([self._channels["pair", (self.rank, peer)].start("send", x, int(peer > self.rank))])

    def receive(self, peer: int, out: Tensor) -> _Request:
        return _Request([self._channels["pair", (peer, self.rank)].start("recv", out, int(peer > self.rank))])

    def all_reduce(self, group: Ranks, x: Tensor, largest: bool = False) -> _Request:
        return self._call(group, "all_reduce", x, ReduceOp.MAX if largest else ReduceOp.SUM)

    def broadcast(self, group: Ranks, x: Tensor) -> _Request:
        return self._call(group, "broadcast", x, 0)

    def all_gather(self, group: Ranks, x: Tensor, out: Tensor) -> _Request:
        return _Request([]) if 0 in x.shape else self._call(group, "all_gather_into_tensor", out, x)

    def all_to_all(self, group: Ranks, x: Tensor, out: Tensor, send: list[int], receive: list[int]) -> _Request:
        if self.native:
            return self._call(group, "all_to_all_single", out, x, receive, send)
        waits = []
        for peer, outgoing, incoming in zip(group, _parts(x, send), _parts(out, receive), strict=True):
            if peer == self.rank and outgoing is not None:
                paddle.assign(outgoing, output=incoming)
            elif peer != self.rank:
                waits += [] if incoming is None else self.receive(peer, incoming).waits
                waits += [] if outgoing is None else self.send(peer, outgoing).waits
        return _Request(waits)

    def reduce_scatter(self, group: Ranks, x: Tensor, out: Tensor) -> _Request:
        if 0 in x.shape:
            return _Request([])
        if self.native:
            return self._call(group, "reduce_scatter_tensor", out, x, ReduceOp.SUM)
        parts, even = paddle.empty_like(x), [out.shape[0]] * len(group)
        waits = self.all_to_all(group, x, parts, even, even).waits
        return _Request(
            waits, lambda: paddle.assign(parts.reshape([len(group), *out.shape]).sum(0, x.dtype), output=out)
        )


def _parts(x: Tensor, rows: list[int]) -> list[Tensor | None]:
    """Views of consecutive rows, with None for an empty one."""
    bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return [x[lo:hi] if hi > lo else None for lo, hi in bounds]
