"""What the communicator needs of a transport. Every operation starts now and returns a request."""

from collections.abc import Sequence
from typing import Protocol

from paddle import Tensor

Ranks = tuple[int, ...]


class Request(Protocol):
    def wait(self) -> float:
        """Blocks until the transfer is over, and returns the `time.monotonic()` at which that was first seen."""


class Engine(Protocol):
    """Tensors are contiguous, and must be left alone until the request is over."""

    rank: int
    size: int

    def prepare(self, groups: Sequence[Ranks], *lanes: Sequence[tuple[int, int]]) -> None:
        """Sets up groups, and each lane's (sender, receiver) pairs. All ranks call it with the same lists."""

    def keep_moving(self) -> None:
        """Says that the caller will compute before it waits for what it has started."""

    def all_gather(self, group: Ranks, x: Tensor, out: Tensor) -> Request: ...

    def reduce_scatter(self, group: Ranks, x: Tensor, out: Tensor) -> Request: ...

    def all_reduce(self, group: Ranks, x: Tensor, largest: bool = False) -> Request:
        """The sum, or the maximum, in place."""

    def all_to_all(self, group: Ranks, x: Tensor, out: Tensor, send: list[int], receive: list[int]) -> Request:
        """Member i gets the next send[i] rows of `x`, and fills the next receive[i] rows of `out`."""

    def broadcast(self, group: Ranks, x: Tensor) -> Request:
        """From the group's first rank, in place."""

    def send(self, peer: int, x: Tensor, lane: int = 0) -> Request: ...

    def receive(self, peer: int, out: Tensor, lane: int = 0) -> Request: ...
