"""Small summaries of gradients and weights, by global name, from which parity is judged.

A summary is a count sketch: each element is added to one of 128 cells with a sign, both chosen by a
hash of its name and its place in the whole tensor. That is linear, so ranks' summaries simply add up
whatever the layout, and the distance between two summaries estimates the distance between the two
tensors to about 6%.
"""

import math
from collections.abc import Iterable

import numpy as np

from workbench.data.batches import Array
from workbench.model.stored import name_seed
from workbench.model.weights import Piece
from workbench.training.parameters import Bucket, on_host, whole_index
from workbench_kernels._jit import serial

CELLS = 128

Fingerprint = dict[str, Array]


@serial
def _sketch(values: Array, first: int, width: int, stride: int, origin: int, seed: int, cells: Array) -> None:
    """`values` start at element `first` of a block `width` wide, at `origin` in a tensor `stride` wide."""
    row, column = divmod(first, width)
    for value in values:
        h = (np.uint64(origin + row * stride + column) + seed) * np.uint64(0x9E3779B97F4A7C15)
        h = (h ^ (h >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        cells[h >> np.uint64(56)] += value  # the second half of the cells counts negative
        column += 1
        if column == width:
            row, column = row + 1, 0


def summarise(parts: Iterable[tuple[Piece, int, Array]], exact: bool) -> Fingerprint:
    """From (piece, first element, values). With `exact`, whole tensors that are zero outside the parts."""
    found: Fingerprint = {}
    for piece, first, values in parts:
        if exact:
            found[piece.name] = np.zeros(piece.shape, np.float32)
            found[piece.name].ravel()[whole_index(piece, first, len(values))] = values
        else:
            cells, stride = np.zeros(2 * CELLS), math.prod(piece.shape[1:])
            origin, seed = piece.rows.start * stride + piece.columns.start, np.uint64(name_seed(piece.name))
            _sketch(values, first, len(piece.columns), stride, origin, seed, cells)
            found[piece.name] = cells[:CELLS] - cells[CELLS:]
    return found


def of_buckets(buckets: list[Bucket], *, gradients: bool, exact: bool) -> Fingerprint:
    """This rank's part. Of the ranks that hold the same elements, only one speaks."""
    parts = (
        (piece, first, flat[span])
        for bucket in buckets
        if bucket.speaks
        for flat in [on_host(bucket.gradients if gradients else bucket.values)]
        for piece, first, span in bucket.fragments(bucket.own)
    )
    return summarise(parts, exact)
