"""NumPy views of Paddle's CPU tensors, and what a `PyLayer` needs around them."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

Array = NDArray[Any]

_TYPES = {paddle.float32: np.float32, paddle.float64: np.float64, paddle.int32: np.int32, paddle.int64: np.int64}
_TYPES[paddle.uint8] = np.uint8
_TYPES[paddle.bfloat16] = np.uint16  # its bits, since Numba has no such type

_CPU = paddle.CPUPlace()
_LARGE = 2**16  # elements
_CACHE_LINE = 64  # bytes


class _Memory(ctypes.c_char * 2**46):  # type: ignore[misc]
    """All that lies behind an address. As an array's base, it keeps the `tensor` alive as long as the array."""

    __slots__ = ("tensor",)


def view(tensor: Tensor) -> Array:
    """A writable array on the tensor's memory; on a copy, if the tensor is not contiguous."""
    if not tensor.place.is_cpu_place():
        raise ValueError(f"expected a tensor on the CPU, got one on {tensor.place}")
    if 0 in tensor.shape:
        return np.empty(tensor.shape, _TYPES[tensor.dtype])
    if not tensor.is_contiguous():
        tensor = tensor.detach().contiguous()
    memory = _Memory.from_address(tensor.data_ptr())
    memory.tensor = tensor
    return np.ndarray(tensor.shape, _TYPES[tensor.dtype], memory)


def floats(tensor: Tensor) -> Array:
    """`view` for kernel inputs: BLAS and the bit tricks would misread any other type."""
    if tensor.dtype != paddle.float32:
        raise TypeError(f"the fused kernels take float32, got {tensor.dtype}")
    return view(tensor)


def weights(tensor: Tensor) -> Array:
    """`floats` for a matrix of weights, which may also be bfloat16."""
    return view(tensor) if tensor.dtype == paddle.bfloat16 else floats(tensor)


def empty(shape: Sequence[int]) -> tuple[Tensor, Array]:
    """A new float32 tensor, and the array through which compiled code fills it."""
    size = math.prod(shape)
    if size < _LARGE:
        tensor = paddle._C_ops.empty(list(shape), paddle.float32, _CPU)  # paddle.empty takes five times as long
        return tensor, view(tensor)
    # Paddle asks for whole pages, and glibc cannot fit such a request into the hole that an equal one has left.
    # A library's sums can depend on the alignment, so that is fixed.
    spacious = np.empty(size + _CACHE_LINE // 4, np.float32)
    start = -spacious.ctypes.data % _CACHE_LINE // 4
    array = spacious[start : start + size].reshape(shape)
    return paddle.base.core.eager.Tensor(value=array, place=_CPU, zero_copy=True), array


def trainable(*inputs: Tensor | None) -> list[bool]:
    """For each input that is a tensor, whether it takes a gradient."""
    return [not tensor.stop_gradient for tensor in inputs if tensor is not None]


def only(wanted: list[bool], *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """What a `PyLayer`'s backward returns: a gradient for each input that is a tensor, but None for a frozen one.

    `wanted` is from `trainable`. Gradients beyond its length are those of optional inputs that were None.
    """
    return tuple(g if keep else None for g, keep in zip(gradients, wanted, strict=False))


def require(condition: bool, message: str) -> None:
    """Compiled loops do not check bounds, so shapes are checked before they run."""
    if not condition:
        raise ValueError(message)
