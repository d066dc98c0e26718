"""Parameters, described before they are allocated.

A `Weight` is one tensor as this rank computes with it. Its `Piece`s say which parts of which named
tensors it is made of. Joining projections, stacking experts and splitting over ranks only rearrange
pieces, so loading, saving and comparing always go by the same global names.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.topology.grid import Axis, share
from workbench.topology.placement import Placement
from workbench.weights.pieces import Piece


@dataclasses.dataclass(eq=False)
class Weight:
    pieces: list[Piece]  # joined along the rows
    stack: int = 0  # how many experts lie along a leading axis; 0 for no such axis
    trainable: bool = True
    reduce_over: Axis = "data"  # the group whose gradients add up to the whole
    distinct: bool = False  # whether the ranks of a tensor group compute different gradients for it
    dtype: str | None = None  # of a weight that is never trained, if it is not the model's
    value: Any = None  # the Paddle tensor, once allocated
    placement: Placement | None = None  # of a stack that is spread over ranks
    redundant: frozenset[int] = frozenset()  # the places among `pieces` of those that an earlier slot holds too

    @property
    def shape(self) -> list[int]:
        """[rows] for a vector or [rows, columns] for a matrix, with [experts] in front for a stack."""
        rows = sum(len(piece.rows) for piece in self.pieces)
        leading = [self.stack, rows // self.stack] if self.stack else [rows]
        first = self.pieces[0]
        is_matrix = len(first.shape) == 2
        return [*leading, len(first.columns)] if is_matrix else leading

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def offsets(self, start: int = 0) -> Iterator[tuple[Piece, int]]:
        """Each piece, and where it begins in the flattened weight."""
        for piece in self.pieces:
            yield piece, start
            start += piece.size

    def split(self, axis: int, part: int, parts: int) -> None:
        """Keeps one part of every piece's rows (axis 0) or columns (1)."""
        kept = (share(piece.shape[axis], part, parts) for piece in self.pieces)
        self.pieces = [
            dataclasses.replace(piece, columns=own) if axis else dataclasses.replace(piece, rows=own)
            for piece, own in zip(self.pieces, kept, strict=True)
        ]
        self.distinct = True

    def keep_experts(self, placement: Placement, rank: int) -> None:
        """Keeps those of a stack's experts that are in the slots of this `rank` of the expert group."""
        each = len(self.pieces) // self.stack
        own = slice(rank * placement.held, (rank + 1) * placement.held)
        self.pieces = [self.pieces[expert * each + i] for expert in placement.slots[own] for i in range(each)]
        self.redundant = frozenset(np.flatnonzero(placement.is_redundant[own].repeat(each)).tolist())
        self.stack = placement.held
        self.placement = placement
        self.reduce_over = "replicas"
        self.distinct = True

    def sum_over_tensor_group(self) -> None:
        """For a weight that every tensor rank holds whole, and applies to its own part of the work."""
        self.reduce_over = "stage"
        self.distinct = True
