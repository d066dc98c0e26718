"""`dispatch_dtype`: what travels to the experts does so in fewer bits: tokens, and their results' gradients.

Both are also rounded once where they enter the block, those that stay on their rank included. The mathematics is then
that of any dispatcher and any layout, and the transfers lose next to nothing more.
"""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from workbench.catalog.traffic import BY_DIRECTION
from workbench.model.ops import Ops
from workbench.parallel.communicator import Group, Label, Pending
from workbench.parallel.tape import Move
from workbench_kernels._bfloat16 import narrowed


class Payload:
    """Turns tensors [rows, hidden] into `dtype` and back."""

    def __init__(self, dtype: str, ops: Ops) -> None:
        self.dtype = dtype
        self.ops = ops

    def pack(self, x: Tensor) -> Tensor:
        return self.ops.quantise(x) if self.dtype == "float8" else narrowed(x)

    def unpack(self, packed: Tensor, hidden: int, dtype: paddle.dtype) -> Tensor:
        return (self.ops.dequantise(packed, hidden) if self.dtype == "float8" else packed).astype(dtype)

    def _round(self, x: Tensor) -> Tensor:
        return self.unpack(self.pack(x), x.shape[1], x.dtype)

    def rounded(self, x: Tensor) -> Tensor:
        """The values as the experts get them. The gradient passes straight through."""
        return _Changed.apply(x, self._round, _same)

    def with_rounded_gradient(self, y: Tensor) -> Tensor:
        return _Changed.apply(y, _same, self._round)


def _same(x: Tensor) -> Tensor:
    return x.view(x.shape)


class _Changed(PyLayer):
    """A hook would not do for the gradient: on the result of a fused kernel, Paddle ignores what it returns."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Callable[[Tensor], Tensor], gradient: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.gradient = gradient
        return value(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return ctx.gradient(dy)


class PackingGroup(Group):
    """`inner`, with all that goes to the experts packed, and booked as "dispatch"."""

    def __init__(self, inner: Group, payload: Payload) -> None:
        super().__init__(inner.comm, inner.ranks)
        self._inner = inner
        self._payload = payload

    def all_gather(self, x: Tensor, label: Label, out: Tensor | None = None) -> Pending:
        return self._carry(x, label, self._inner.all_gather)

    def all_to_all(self, x: Tensor, send: list[int], receive: list[int], label: Label) -> Pending:
        return self._carry(x, label, lambda rows, label: self._inner.all_to_all(rows, send, receive, label))

    def reduce_scatter(self, x: Tensor, label: Label, out: Tensor | None = None) -> Pending:
        return self._inner.reduce_scatter(x, _by_direction(label))

    def _carry(self, x: Tensor, label: Label, move: Move) -> Pending:
        label = _by_direction(label)
        if label.purpose != "dispatch" or x.ndim != 2 or not x.is_floating_point():
            return move(x, label)
        hidden = x.shape[1]
        dtype = x.dtype
        return move(self._payload.pack(x), label).then(lambda packed: self._payload.unpack(packed, hidden, dtype))


def _by_direction(label: Label) -> Label:
    return label._replace(purpose=BY_DIRECTION[label.purpose]) if label.pass_name == "backward" else label
