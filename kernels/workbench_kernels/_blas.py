"""Single-threaded matrix products, callable from compiled code.

The kernels divide products among Numba's threads themselves, so one pool does all the work and no library's pool spins
against it. Both inputs are float32, or both are bfloat16. Sums and results are always float32.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ._bfloat16 import as_float32
from ._buffers import Array
from ._jit import f32, serial, share
from ._routines import FORTRAN_SGEMM, GET_THREADS, ONEDNN_BFLOAT16_GEMM, ONEDNN_SGEMM, SET_THREADS, Blas

NN, NT, TN = 0, 1, 2
"""The forms of a product: a @ b, a @ b.T and a.T @ b."""

_TRANSPOSED, _AS_IS = ord("T"), ord("N")


def _call(builder: Any, address: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@intrinsic
def _call_c(_context: Any, _address: Any, values: Any) -> Any:
    """Calls the function at an address with a tuple's values. Returns its int, which is garbage if it has none."""

    def build(_target: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _call(builder, args[0], cgutils.unpack_tuple(builder, args[1]))

    return numba.int32(numba.int64, values), build


@intrinsic
def _call_fortran(_context: Any, _address: Any, values: Any) -> Any:
    """Calls the function at an address with every value by reference. A uint64 is taken as an address already."""

    def build(_target: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointer = cgutils.voidptr_t
        references = [
            builder.inttoptr(value, pointer)
            if kind == numba.uint64
            else builder.bitcast(cgutils.alloca_once_value(builder, value), pointer)
            for kind, value in zip(values, cgutils.unpack_tuple(builder, args[1]), strict=True)
        ]
        _call(builder, args[0], references)

    return numba.void(numba.int64, values), build


@serial
def _gemm(blas: Blas, onednn_gemm: int, form: int, sizes: Any, a: Any, b: Any, beta: float, c: Any) -> None:
    """c = (a times b) + beta * c, by that function of oneDNN's, or with 0 by Fortran's.

    Each matrix is (address, row stride).
    """
    rows, columns, depth = sizes
    form_a = np.int32(_TRANSPOSED if form == TN else _AS_IS)
    form_b = np.int32(_TRANSPOSED if form == NT else _AS_IS)
    threads_before = _call_c(blas[GET_THREADS], ()) if blas[GET_THREADS] else 1
    if threads_before > 1:
        _call_c(blas[SET_THREADS], (np.int32(1),))
    status = 0
    if onednn_gemm:
        status = _call_c(onednn_gemm, (form_a, form_b, rows, columns, depth, f32(1.0), *a, *b, f32(beta), *c))
    else:  # which is column-major, and so is asked for c.T = b.T @ a.T
        _call_fortran(
            blas[FORTRAN_SGEMM],
            (
                np.uint8(form_b), np.uint8(form_a), np.int32(columns), np.int32(rows), np.int32(depth), f32(1.0),
                b[0], np.int32(b[1]), a[0], np.int32(a[1]), f32(beta), c[0], np.int32(c[1]),
            ),
        )  # fmt: skip
    if threads_before > 1:
        _call_c(blas[SET_THREADS], (np.int32(threads_before),))
    if status:
        raise MemoryError("oneDNN could not multiply two matrices")


@serial
def _matrix(array: Array) -> tuple[Any, int]:
    """A matrix's address, and its row stride in elements, which BLAS wants at least a row long."""
    return np.uint64(array.ctypes.data), max(array.strides[0] // array.itemsize, array.shape[1], 1)


@serial
def multiply(blas: Blas, a: Array, b: Array, c: Array, form: int, beta: float) -> None:
    """c = (a times b, in that `form`) + beta * c, on this thread. Rows may be strided, columns may not."""
    if not c.size:
        return
    sizes = c.shape[0], c.shape[1], a.shape[0 if form == TN else 1]
    if a.itemsize == 2 and blas[ONEDNN_BFLOAT16_GEMM]:
        _gemm(blas, blas[ONEDNN_BFLOAT16_GEMM], form, sizes, _matrix(a), _matrix(b), beta, _matrix(c))
    else:  # the product of two bfloat16 is exact in float32, so widening them changes nothing
        _multiply_float32(blas, as_float32(a), as_float32(b), c, form, sizes, beta)


@serial
def _multiply_float32(blas: Blas, a: Array, b: Array, c: Array, form: int, sizes: Any, beta: float) -> None:
    """A function of its own, because Numba frees a local array once its address has been taken, but not an argument."""
    _gemm(blas, blas[ONEDNN_SGEMM], form, sizes, _matrix(a), _matrix(b), beta, _matrix(c))


@serial
def multiply_part(blas: Blas, a: Array, b: Array, c: Array, form: int, beta: float, part: int, parts: int) -> None:
    """`multiply` for band number `part` of c, which is cut into `parts` bands across its longer side."""
    if c.shape[0] >= c.shape[1]:
        lo, hi = share(c.shape[0], part, parts)
        band = a[:, lo:hi] if form == TN else a[lo:hi, :]
        multiply(blas, band, b, c[lo:hi], form, beta)
    else:
        lo, hi = share(c.shape[1], part, parts)
        band = b[lo:hi, :] if form == NT else b[:, lo:hi]
        multiply(blas, a, band, c[:, lo:hi], form, beta)
