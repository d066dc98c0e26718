"""The jobs that a rank can be given, and the setting that each one runs in."""

import dataclasses
import gc
import importlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from workbench import registry
from workbench.config import Config
from workbench.data.batches import Array
from workbench.errors import refuse
from workbench.model.architecture import Architecture
from workbench.model.stored import WeightFiles, draw
from workbench.model.weights import Piece
from workbench.parallel.communicator import Communicator, Label, Pulse
from workbench.parallel.engine import Engine
from workbench.parallel.grid import Grid
from workbench.parallel.link import Wire, parse_link
from workbench.rules import grid_of
from workbench.runner import process
from workbench.runner.messages import Message


@dataclasses.dataclass
class Task:
    """One rank's part in one job."""

    job: Message
    config: Config
    model: Architecture
    comm: Communicator
    send: Callable[[Message], None]
    stop: threading.Event

    def emit(self, kind: str, arrays: dict[str, Array] | None = None, **values: Any) -> None:
        self.send(Message(kind, values, arrays or {}))

    def ledger(self) -> list[dict[str, Any]]:
        return [vars(transfer) for transfer in self.comm.drain()]

    def reader(self) -> Callable[[Piece], Array]:
        """Gives a piece's starting values. The files stay mapped only as long as the reader lives."""
        paths = [Path(path) for path in self.job["weight_files"]]
        files = WeightFiles(paths, self.model) if paths else None

        def read(piece: Piece) -> Array:
            self.comm.pulse.beats += 1
            return (
                files.read(piece) if files and "lora_" not in piece.name else draw(piece, self.model, self.config.seed)
            )

        return read


def _engine(backend: str | None, device: str) -> Engine | None:
    if backend == "mpi":
        from workbench.parallel.mpi import MpiEngine

        return MpiEngine()
    if backend == "paddle":
        from workbench.parallel.distributed import PaddleEngine

        return PaddleEngine(device)
    return None


def _synchronised_clock() -> float:
    """Waits for the compute stream only: waiting for the device would wait for transfers too."""
    paddle.device.current_stream().synchronize()
    return time.monotonic()


class Worker:
    """What a rank keeps between jobs."""

    def __init__(
        self, backend: str | None, device: str, send: Callable[[Message], None], stop: threading.Event
    ) -> None:
        if device == "gpu" and not paddle.is_compiled_with_cuda():
            raise refuse("device", device, "this Paddle has no CUDA; replace paddlepaddle with paddlepaddle-gpu")
        paddle.set_device(device)  # takes the GPU named in FLAGS_selected_gpus
        self.engine, self.send, self.stop, self.pulse = _engine(backend, device), send, stop, Pulse()
        self.on_gpu = device == "gpu"

    def run(self, job: Message) -> Message:
        """The job's kind names its function, as "module:function"."""
        module, name = job.kind.split(":")
        function = getattr(importlib.import_module(f"workbench.{module}"), name)
        registry.install(job["registered"])
        if self.on_gpu:
            paddle.device.cuda.reset_max_memory_allocated()
        function(self._task(job))
        peak = paddle.device.cuda.max_memory_allocated() if self.on_gpu else process.peak_memory()
        process.release_memory()
        gc.freeze()  # what outlives a job is libraries and compiled kernels, which no later step need walk
        if self.on_gpu:
            paddle.device.cuda.empty_cache()
        return Message("done", {"peak_memory": peak})

    def collect(self, raw: bytes) -> list[bytes]:
        """Every rank's bytes, on every rank. For records, when no notebook is listening; it is not booked."""
        comm = Communicator(self.engine, Grid(self.engine.size if self.engine else 1))
        words = np.zeros(comm.agree(len(raw)) // 4 + 2, np.int32)
        words[0], words[1:].view(np.uint8)[: len(raw)] = len(raw), np.frombuffer(raw, np.uint8)
        rows = comm["world"].all_gather(paddle.to_tensor(words[None]), Label("metrics")).wait().numpy()
        return [row[1:].tobytes()[: row[0]] for row in rows]

    def _task(self, job: Message) -> Task:
        c = Config(**job["config"])
        links = [parse_link(text) if text else None for text in (c.link, c.intra_node_link)]
        rank = self.engine.rank if self.engine else 0
        wire = Wire(links[0], links[1], c.ranks_per_node or 1, rank) if any(links) else None
        clock = _synchronised_clock if self.on_gpu else time.monotonic
        comm = Communicator(self.engine, grid_of(c), wire, self.pulse, clock)
        return Task(job, c, Architecture(**job["architecture"]), comm, self.send, self.stop)
