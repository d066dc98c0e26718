"""Redundant experts: the copies of one expert add up their gradients, and so all take the same update."""

import numpy as np
import paddle
from paddle import Tensor

from workbench.model.weights import Weight
from workbench.parallel.communicator import Group, Label, Pending
from workbench.topology.placement import Placement


class Copies:
    """Of some stacks of experts, which all have this `placement` in the expert `group`."""

    def __init__(self, stacks: list[Weight], placement: Placement, group: Group) -> None:
        self._stacks = stacks
        self._group = group
        pairs = placement.alike()  # by the slot that sends
        (sender, receiver), (from_slot, to_slot) = np.divmod(pairs.T, placement.held)
        outgoing = np.flatnonzero(sender == group.index)
        outgoing = outgoing[np.argsort(receiver[outgoing], kind="stable")]
        incoming = np.flatnonzero(receiver == group.index)
        self._sources = from_slot[outgoing].tolist()
        self._targets = to_slot[incoming].tolist()
        self._send = np.bincount(receiver[outgoing], minlength=group.size).tolist()
        self._receive = np.bincount(sender[incoming], minlength=group.size).tolist()

    def start_summing(self, label: Label) -> Pending:
        """Every copy adds the terms in the order of their slots, so the sums are equal bit for bit."""
        totals = [stack.value.main_grad.view([stack.stack, stack.size // stack.stack]) for stack in self._stacks]
        widths = [total.shape[1] for total in totals]
        rows = [paddle.concat([total[slot] for total in totals]) for slot in self._sources]
        outgoing = paddle.stack(rows) if rows else paddle.empty([0, sum(widths)], "float32")

        def add_up(incoming: Tensor) -> Tensor:
            for slot in set(self._targets):
                for total in totals:
                    total[slot].zero_()
            for row, slot in enumerate(self._targets):
                for total, term in zip(totals, incoming[row].split(widths), strict=True):
                    total[slot].add_(term)
            return incoming

        return self._group.all_to_all(outgoing, self._send, self._receive, label).then(add_up)
