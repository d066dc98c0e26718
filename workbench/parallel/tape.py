"""Backward, staged by hand, so that all ranks run their exchanges in the same order.

Autograd's own order depends on routing and differs between ranks. So the graph is cut at every
exchange, and a tape records the segments, starts and waits; backward replays it in reverse, and sends
zeros for a gradient that never came. One rule keeps it right: a tensor that is used on both sides of
an exchange must be `cut` first, so that no part of the graph belongs to two segments.

For dual-batch overlap, each half of a batch runs as a greenlet with a tape of its own. A half that
is about to wait hands over to the other, in forward and in backward, and the model never knows.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import greenlet
import paddle
from paddle import Tensor

from workbench.parallel.communicator import Communicator, Label, Pending

Move = Callable[[Tensor, Label], Pending]

_current: contextvars.ContextVar["Tape"] = contextvars.ContextVar("tape")


def current() -> "Tape":
    return _current.get()


def _leaf(x: Tensor) -> Tensor:
    leaf = x.detach()
    leaf.stop_gradient = False
    return leaf


def _gradient(leaf: Tensor) -> Tensor:
    return paddle.zeros(leaf.shape, leaf.dtype) if leaf.grad is None else leaf.grad


def _propagate(x: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and not x.stop_gradient and 0 not in x.shape:
        paddle.autograd.backward([x], [gradient])


class Tape:
    def __init__(self, comm: Communicator, pass_name: str) -> None:
        self.comm, self.pass_name, self.layer = comm, pass_name, -1
        self.paired = False  # another half is running beside this one
        self._steps: list[Callable[[], Any]] = []
        self._fresh = False  # something was started since this half last handed over

    def label(self, purpose: str) -> Label:
        return Label(purpose, self.pass_name, self.layer)

    def later(self, step: Callable[[], Any]) -> None:
        """Runs `step` when backward gets back to this point."""
        if paddle.is_grad_enabled():
            self._steps.append(step)

    def cut(self, x: Tensor) -> Tensor:
        if x.stop_gradient or x.is_leaf:
            return x
        leaf = _leaf(x)
        self.later(lambda: _propagate(x, leaf.grad))
        return leaf

    def add_loss(self, loss: Tensor) -> None:
        self.later(lambda: _propagate(loss, paddle.ones_like(loss)))

    def start(self, x: Tensor, purpose: str, there: Move, back: Move | None) -> Callable[[], Tensor]:
        """Starts an exchange, and returns the function that waits for it. `back` moves its gradient."""
        pending, reverse = self._begin(there, x.detach(), self.label(purpose)), list[Pending]()
        label = Label(purpose, "backward", self.layer)
        if back:
            self.later(lambda: _propagate(x, self._finish(reverse.pop())))

        def wait() -> Tensor:
            y = self._finish(pending)
            if not (back and paddle.is_grad_enabled()):
                return y
            leaf = _leaf(y)
            self.later(lambda: reverse.append(self._begin(back, _gradient(leaf), label)))
            return leaf

        return wait

    def recompute(self, function: Callable[[], Tensor]) -> Tensor:
        """Runs `function` without a graph, and again with one when backward needs it."""
        if not paddle.is_grad_enabled():
            return function()
        with paddle.no_grad():
            leaf = _leaf(function())
        layer = self.layer

        def again() -> None:
            self.pass_name, self.layer = "recompute", layer
            result = function()
            self.later(lambda: _propagate(result, leaf.grad))

        self.later(again)
        return leaf

    def backward(self) -> None:
        while self._steps:
            self._steps.pop()()

    def _begin(self, move: Move, x: Tensor, label: Label) -> Pending:
        pending = move(x, label)
        self._fresh |= pending.in_flight
        return pending

    def _finish(self, pending: Pending) -> Tensor:
        if self.paired and self._fresh:
            self._fresh, recording = False, paddle.is_grad_enabled()
            self.comm.keep_moving()
            greenlet.getcurrent().parent.switch()
            paddle.set_grad_enabled(recording)  # the flag is the thread's, and the other half may have changed it
        return pending.wait()


def interleave(tapes: Sequence[Tape], work: Callable[[int], Any]) -> None:
    """Runs work(i) under tapes[i], taking turns at the exchanges."""
    recording = paddle.is_grad_enabled()

    def lane(index: int) -> None:
        _current.set(tapes[index])
        tapes[index].paired = len(tapes) > 1
        paddle.set_grad_enabled(recording)
        work(index)

    if len(tapes) == 1:
        contextvars.copy_context().run(lane, 0)
        return
    lanes = [greenlet.greenlet(lane) for _ in tapes]
    while not all(half.dead for half in lanes):
        for index, half in enumerate(lanes):
            if not half.dead:
                half.switch(index)
    paddle.set_grad_enabled(recording)
