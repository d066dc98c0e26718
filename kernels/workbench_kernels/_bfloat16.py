"""bfloat16 on a CPU, where Paddle can store it but neither add nor multiply it.

So activations are float32 tensors there. They are rounded, to nearest and ties to even, where they enter a product with
a bfloat16 weight or leave for another rank. Compiled code holds a bfloat16 as a uint16: the upper half of its float32.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import paddle
from numba.extending import overload
from paddle import Tensor
from paddle.autograd import PyLayer

from ._buffers import Array, floats, view
from ._jit import f32, inlined, prange, serial, share, threaded, threads

u32 = np.uint32


@inlined
def _narrow_row(row: Array, out: Array) -> None:
    for i in range(len(row)):
        bits = f32(row[i]).view(u32)
        is_nan = u32(bits & u32(0x7FFFFFFF)) > u32(0x7F800000)  # rounding could turn it into a number
        nearest = u32(bits + u32(0x7FFF) + u32(u32(bits >> u32(16)) & u32(1))) >> u32(16)
        out[i] = np.uint16(0x7FC0) if is_nan else np.uint16(nearest)


@inlined
def _widen_row(row: Array, out: Array) -> None:
    for i in range(len(row)):
        out[i] = u32(u32(row[i]) << u32(16)).view(f32)


@threaded
def _narrow(flat: Array, out: Array, parts: int) -> None:
    for part in prange(parts):
        lo, hi = share(len(flat), part, parts)
        _narrow_row(flat[lo:hi], out[lo:hi])


@threaded
def _widen(flat: Array, out: Array, parts: int) -> None:
    for part in prange(parts):
        lo, hi = share(len(flat), part, parts)
        _widen_row(flat[lo:hi], out[lo:hi])


@serial
def sum_rows(rows: Array, out: Array) -> None:
    """Adds up bfloat16 `rows` [n, width] in float32 and in order, and rounds the sum once, into `out` [width]."""
    total = np.zeros(len(out), f32)
    for row in rows:
        for i in range(len(out)):
            total[i] += u32(u32(row[i]) << u32(16)).view(f32)
    _narrow_row(total, out)


# ---- For compiled code, which gets one version for each type of matrix


@serial
def _widened_matrix(matrix: Array) -> Array:
    out = np.empty(matrix.shape, f32)
    for row in range(len(matrix)):
        _widen_row(np.ascontiguousarray(matrix[row]), out[row])  # no copy, but now the loop can vectorise
    return out


@serial
def _narrowed_matrix(matrix: Array) -> Array:
    out = np.empty(matrix.shape, np.uint16)
    _narrow_row(matrix.ravel(), out.ravel())
    return out


def as_float32(matrix: Array) -> Array:
    """The matrix itself, or a widened copy if it is bfloat16."""
    return _widened_matrix(matrix) if matrix.dtype == np.uint16 else matrix


@overload(as_float32)
def _compiled_as_float32(matrix: Any) -> Callable[..., Array]:
    def widen(matrix: Any) -> Array:
        return _widened_matrix(matrix)

    def keep(matrix: Any) -> Array:
        return matrix

    return widen if matrix.dtype == numba.uint16 else keep


def in_type_of(weight: Array, matrix: Array) -> Array:
    """A float32 matrix as the input of a product with `weight`: itself, or a narrowed copy."""
    if weight.dtype != np.uint16:
        return matrix
    out = np.empty(matrix.shape, np.uint16)
    _narrow(matrix.ravel(), out.ravel(), threads())
    return out


@overload(in_type_of)
def _compiled_in_type_of(weight: Any, matrix: Any) -> Callable[..., Array]:
    def narrow(weight: Any, matrix: Any) -> Array:
        return _narrowed_matrix(matrix)

    def keep(weight: Any, matrix: Any) -> Array:
        return matrix

    return narrow if weight.dtype == numba.uint16 else keep


# ---- For tensors. None of these takes a gradient


def narrow_into(x: Tensor, out: Tensor) -> None:
    """Copies float32 into a contiguous tensor of a narrower type, on any device."""
    if x.place.is_cpu_place() and out.dtype == paddle.bfloat16:
        _narrow(floats(x).ravel(), view(out).ravel(), threads())
    else:
        paddle.assign(x.astype(out.dtype), output=out)


def narrowed(x: Tensor) -> Tensor:
    out = paddle.empty(x.shape, paddle.bfloat16)
    narrow_into(x, out)
    return out


def widened(x: Tensor) -> Tensor:
    out = paddle.empty(x.shape, paddle.float32)
    _widen(view(x).ravel(), view(out).ravel(), threads())
    return out


# ---- For the plain twins


def computable(x: Tensor) -> Tensor:
    """The tensor in a type that Paddle's operators take on its device. Gradients pass through."""
    return x.astype("float32") if x.dtype == paddle.bfloat16 and x.place.is_cpu_place() else x


def with_rounded_inputs(product: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
    """`product(x, weight)`. If only the weight is bfloat16, x is rounded to it, and so is the result's gradient."""
    if x.dtype == weight.dtype:
        return product(x, weight)
    y = product(_Rounded.apply(x), computable(weight))
    if not y.stop_gradient:
        y.register_hook(_round)
    return y


def _round(x: Tensor) -> Tensor:
    return x.astype("bfloat16").astype("float32")


class _Rounded(PyLayer):
    """Rounds the value, and leaves its gradient as it is."""

    @staticmethod
    def forward(_ctx: Any, x: Tensor) -> Tensor:
        return _round(x)

    @staticmethod
    def backward(_ctx: Any, dy: Tensor) -> Tensor:
        return dy
