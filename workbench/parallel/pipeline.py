"""Pipeline parallelism: passing activations between stages, and the order of forwards and backwards."""

from collections.abc import Iterator

import paddle
from paddle import Tensor

from workbench.config import Config
from workbench.data.batches import Batch
from workbench.parallel import tape as tapes
from workbench.parallel.communicator import Communicator, Label, Pending


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> Iterator[tuple[str, int]]:
    """A stage runs ahead by one forward for each later stage, then alternates, then drains."""
    ahead = stages - stage - 1
    for tick in range(micro_batches + ahead):
        if tick < micro_batches:
            yield "forward", tick
        if tick >= ahead:
            yield "backward", tick - ahead


class Pipe:
    """A stage's two neighbours. Every rank lays out the same batches, so shapes need not be sent."""

    def __init__(self, comm: Communicator, c: Config, hidden: int) -> None:
        stages = comm["pipeline"]
        self.comm, self.hidden, self.dtype = comm, hidden, c.dtype
        self.previous = stages.ranks[stages.index - 1]
        self.next = stages.ranks[(stages.index + 1) % stages.size]
        self.tensor, self.sequence_parallel = comm["tensor"], c.sequence_parallel
        self.partial = c.partial_send_recv and self.tensor.size > 1
        self._sends: list[Pending] = []

    def take(self, batch: Batch) -> Tensor:
        tokens = len(batch.tokens) // (self.tensor.size if self.sequence_parallel else 1)
        return tapes.current().start(
            paddle.empty([0]),
            "pipeline",
            lambda _, label: self._receive(self.previous, tokens, label),
            lambda gradient, label: self._send(self.previous, gradient, label),
        )()

    def pass_on(self, x: Tensor) -> None:
        tokens = x.shape[0]
        tapes.current().start(
            x,
            "pipeline",
            lambda x, label: self._send(self.next, x, label),
            lambda _, label: self._receive(self.next, tokens, label),
        )()

    def flush(self) -> None:
        while self._sends:
            self._sends.pop(0).wait()

    def _send(self, peer: int, x: Tensor, label: Label) -> Pending:
        """Not waited for until `flush`: in the steady state both neighbours send before they receive."""
        if self.partial:
            x = x.reshape([self.tensor.size, -1])[self.tensor.index]
        self._sends.append(self.comm.send(peer, x, label._replace(layer=-1)))
        self.comm.keep_moving()
        return Pending(paddle.empty([0]))

    def _receive(self, peer: int, tokens: int, label: Label) -> Pending:
        size, label = (tokens * self.hidden // (self.tensor.size if self.partial else 1), label._replace(layer=-1))
        x = self.comm.receive(peer, [size], self.dtype, label).wait()
        if self.partial:
            x = self.tensor.all_gather(x, label._replace(purpose="tensor")).wait()
        return Pending(x.reshape([tokens, self.hidden]))
