"""Activations travel as bfloat16 in a run of that type, also from a CPU, which holds them as float32."""

import paddle
from paddle import Tensor

from workbench.config import Config
from workbench.parallel.communicator import Group, Label, Pending
from workbench_kernels._bfloat16 import narrowed, widened


def narrows(c: Config) -> bool:
    """Whether activations change their type to travel. A GPU holds them as they travel."""
    return c.dtype == "bfloat16" and c.device == "cpu"


def for_activations(group: Group, c: Config) -> Group:
    return _NarrowGroup(group.comm, group.ranks) if narrows(c) and group.size > 1 else group


class _NarrowGroup(Group):
    """Rounds a float32 tensor before it leaves, and widens the result. The rank's own part is rounded like the others'."""

    def all_gather(self, x: Tensor, label: Label, out: Tensor | None = None) -> Pending:
        return _widening(super().all_gather(_narrow(x), label, out))

    def reduce_scatter(self, x: Tensor, label: Label, out: Tensor | None = None) -> Pending:
        return _widening(super().reduce_scatter(_narrow(x), label, out))

    def all_reduce(self, x: Tensor, label: Label, largest: bool = False) -> Pending:
        return _widening(super().all_reduce(_narrow(x), label, largest))

    def all_to_all(self, x: Tensor, send: list[int], receive: list[int], label: Label) -> Pending:
        return _widening(super().all_to_all(_narrow(x), send, receive, label))


def _narrow(x: Tensor) -> Tensor:
    return narrowed(x) if x.dtype == paddle.float32 else x  # counts and expert numbers pass as they are


def _widening(pending: Pending) -> Pending:
    return pending.then(widened) if pending.result.dtype == paddle.bfloat16 else pending
