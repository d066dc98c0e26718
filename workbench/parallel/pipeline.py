"""Pipeline parallelism: passing activations between stages, and the order of forwards and backwards."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import paddle
from paddle import Tensor

from workbench.config import Config
from workbench.data.batches import Batch
from workbench.parallel import tape as tapes
from workbench.parallel.communicator import Communicator, Label, Pending
from workbench.parallel.narrow import narrows
from workbench.topology.grid import extra_forwards
from workbench_kernels._bfloat16 import narrowed, widened


class Trip(NamedTuple):
    """One micro-batch's way through one of a stage's chunks."""

    micro_batch: int
    chunk: int


def trips(stages: int, virtual: int, micro_batches: int) -> list[Trip]:
    """In the order of their forwards: as many micro-batches as there are stages go through a chunk, then through the next.

    The backwards have the same order, with the chunks reversed.
    """
    waves = [range(first, min(first + stages, micro_batches)) for first in range(0, micro_batches, stages)]
    return [Trip(micro_batch, chunk) for wave in waves for chunk in range(virtual) for micro_batch in wave]


class Turn(NamedTuple):
    """The forward and the backward that a stage runs at one time, by their places among the `trips`."""

    forward: int | None = None
    backward: int | None = None


def one_forward_one_backward(
    stage: int, stages: int, micro_batches: int, *, paired: bool, virtual: int = 1
) -> Iterator[Turn]:
    """A stage begins with some extra forwards, then alternates, and ends with the backwards left.

    If they are `paired`, each backward runs together with the next forward; but only without other stages, which would
    then wait for each other unless they held twice the activations.
    """
    if paired and stages == 1:
        yield from (Turn(ahead, behind) for behind, ahead in itertools.pairwise([None, *range(micro_batches), None]))
        return
    count = micro_batches * virtual
    lead = extra_forwards(stage, stages, virtual)
    for tick in range(count + lead):
        if tick < count:
            yield Turn(forward=tick)
        if tick >= lead:
            yield Turn(backward=tick - lead)


class _Border(NamedTuple):
    """That from the last stage round to the first has a lane of its own, since two stages then meet at two borders."""

    peer: int
    lane: int


class Pipe:
    """Moves activations to the next stage, and their gradients back to the previous one.

    Every rank lays out the same batches, so shapes need not be sent.
    """

    def __init__(self, comm: Communicator, c: Config, hidden: int) -> None:
        stages = comm["pipeline"]
        self.comm = comm
        self.hidden = hidden
        self.dtype = c.dtype
        self.narrows = narrows(c)
        self.previous = _Border(stages.ranks[stages.index - 1], lane=int(stages.index == 0))
        self.next = _Border(stages.ranks[(stages.index + 1) % stages.size], lane=int(stages.index == stages.size - 1))
        self.tensor = comm["tensor"]
        self.sequence_parallel = c.sequence_parallel
        # Each tensor rank sends one slice of the activations, and the receivers gather the slices.
        self.partial = c.partial_send_recv and self.tensor.size > 1
        self._sends: list[Pending] = []

    def take(self, batch: Batch) -> Tensor:
        """Waits for the previous stage's activations, [tokens, hidden]. Backward sends their gradient to it."""
        tokens = len(batch.tokens)
        if self.sequence_parallel:
            tokens //= self.tensor.size
        nothing_to_send = paddle.empty([0])
        wait = tapes.current().start(
            nothing_to_send,
            "pipeline",
            forward=lambda _, label: self._receive(self.previous, tokens, label),
            backward=lambda gradient, label: self._send(self.previous, gradient, label),
        )
        return wait()

    def pass_on(self, x: Tensor) -> None:
        """Sends activations [tokens, hidden] to the next stage. Backward waits for their gradient from it."""
        tokens = x.shape[0]
        wait = tapes.current().start(
            x,
            "pipeline",
            forward=lambda x, label: self._send(self.next, x, label),
            backward=lambda _, label: self._receive(self.next, tokens, label),
        )
        wait()

    def flush(self) -> None:
        """Waits for all the sends that have been started."""
        while self._sends:
            self._sends.pop(0).wait()

    def _send(self, border: _Border, x: Tensor, label: Label) -> Pending:
        """Starts a send, and returns an empty result that is ready at once.

        Only `flush` waits for it, because in the steady state both neighbours send before they receive.
        """
        if self.partial:
            x = x.reshape([self.tensor.size, -1])[self.tensor.index]
        x = narrowed(x) if self.narrows else x
        self._sends.append(self.comm.send(border.peer, x, label._replace(layer=-1), border.lane))
        self.comm.keep_moving()
        return Pending(paddle.empty([0]))

    def _receive(self, border: _Border, tokens: int, label: Label) -> Pending:
        """Blocks until [tokens, hidden] has arrived."""
        label = label._replace(layer=-1)
        elements = tokens * self.hidden
        if self.partial:
            elements //= self.tensor.size
        x = self.comm.receive(border.peer, [elements], self.dtype, label, border.lane).wait()
        if self.partial:
            x = self.tensor.all_gather(x, label._replace(purpose="tensor")).wait()
        x = x.reshape([tokens, self.hidden])
        return Pending(widened(x) if self.narrows else x)
