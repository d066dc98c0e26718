"""Divides a step's time among the kernels, in forward and in backward."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from workbench.model.ops import Ops
from workbench.parallel.communicator import Communicator

OTHER = ("other", "")


class OperatorClock:
    """Time belongs to whoever left the last mark.

    Forward marks are left around each call. In backward, a hook on a kernel's output fires just
    before its backward runs, and a hook on its input once that has finished.
    """

    def __init__(self, ops: Ops, comm: Communicator) -> None:
        self.ops, self.comm, self.untimed = ops, comm, ops.functions
        self.marks: list[tuple[float, tuple[str, str]]] = []

    def __enter__(self) -> None:
        self.ops.functions = {name: self._timed(name, function) for name, function in self.untimed.items()}
        self._mark(OTHER)

    def __exit__(self, *_: Any) -> None:
        self._mark(OTHER)
        self.ops.functions = self.untimed

    def _mark(self, owner: tuple[str, str]) -> None:
        self.marks.append((self.comm.clock(), owner))

    def _watch(self, x: Any, owner: tuple[str, str]) -> None:
        if isinstance(x, Tensor) and not x.stop_gradient and not x.is_leaf:
            x.register_hook(lambda _: self._mark(owner))
            x.timed = True

    def _timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            before = self.marks[-1][1] if self.marks[-1][1][1] == "forward" else OTHER  # a permute calls the experts
            if not getattr(arguments[0], "timed", False):
                self._watch(arguments[0], OTHER)
            if name == "moe_permute":
                arguments = (*arguments[:4], self._inside_permute(arguments[4]), *arguments[5:])
            self._mark((name, "forward"))
            result = function(*arguments)
            self._mark(before)
            self._watch(result, (name, "backward"))
            return result

        return timed

    def _inside_permute(self, work: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def timed(rows: Tensor, order: Any) -> Tensor:
            self._watch(rows, ("moe_permute", "backward"))
            return work(rows, order)

        return timed

    def seconds(self) -> list[tuple[str, str, float]]:
        """(operator, direction, seconds), with time spent blocked on other ranks as "communication"."""
        blocked = [span for t in self.comm.drain() for span in ((t.started, t.issued), (t.awaited, t.ended))]
        totals: dict[tuple[str, str], float] = collections.defaultdict(float)
        for (start, owner), (end, _) in itertools.pairwise(self.marks):
            lost = sum(max(0.0, min(end, hi) - max(start, lo)) for lo, hi in blocked)
            totals[owner] += end - start - lost
            totals["communication", ""] += lost
        return [(*owner, seconds) for owner, seconds in totals.items() if seconds > 0]
