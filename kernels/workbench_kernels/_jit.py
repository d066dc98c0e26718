"""Compiler settings and the scalar functions that the kernels share."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

# Enough freedom to vectorise sums. "nnan" and "ninf" stay off: NaN in must give NaN out.
_OPTIONS = {
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
    "nogil": True,  # a thread drives MPI while a kernel runs
    "cache": True,
}
# Only explicit `prange` loops are threaded; array expressions inside them stay plain loops.
_PRANGE_ONLY = dict.fromkeys(
    ["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"], False
)

prange: Any = numba.prange
f32 = np.float32

NO_SCORE = f32(-3e38)
"""Below any real score. It is finite, since a running softmax subtracts it from itself, and -inf would give NaN."""


def threads() -> int:
    """Among how many a kernel shares its work. Asking Numba's pool would take two locks for each call."""
    return numba.config.NUMBA_NUM_THREADS


def serial(function: Callable[..., Any]) -> Any:
    """Compiles a function that runs on the thread that calls it."""
    return numba.njit(**_OPTIONS)(function)


def strict(function: Callable[..., Any]) -> Any:
    """Like `serial`, with every operation rounded as it is written."""
    return numba.njit(**_OPTIONS | {"fastmath": False})(function)


def threaded(function: Callable[..., Any]) -> Any:
    """Compiles a function whose `prange` loops are shared among the threads.

    Put a loop body that needs scratch arrays in a `serial` function of its own. Numba's parallel pass mistakes writes
    through a view of a local array for dead code, and drops them.
    """
    return numba.njit(parallel=dict(_PRANGE_ONLY), **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compiles a small function into its callers, so that their loops still vectorise."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


@inlined
def share(size: int, part: int, parts: int) -> tuple[int, int]:
    """(start, end) of run number `part`, when `size` items are cut into `parts` nearly equal runs."""
    index: Any = np.int64(part)  # a prange index is unsigned, which would turn the bounds into floats
    return size * index // parts, size * (index + 1) // parts


@intrinsic
def _power_of_two(_context: Any, _exponent: Any) -> Any:
    """2**n as a float32, for a float32 n that is a whole number.

    Adding 1.5 * 2**23 + 127 leaves the integer n + 127 in the sum's low bits. Shifted up by 23, it is the exponent
    field of 2**n.
    """

    def build(_target: Any, builder: Any, _signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        real = ir.FloatType()
        bits = builder.bitcast(builder.fadd(args[0], real(12582912.0 + 127.0)), word)
        return builder.bitcast(builder.shl(bits, word(23)), real)

    return numba.float32(numba.float32), build


@inlined
def exp(x: np.float32) -> np.float32:
    """e**x to about 3e-7, without a library call, so that the calling loop vectorises.

    With x = n ln 2 + r, it is 2**n times the Taylor series of e**r. It is 0 below -80, and stops growing at 88.
    """
    bounded = f32(88.0) if x > f32(88.0) else x
    bounded = f32(-80.0) if bounded < f32(-80.0) else bounded
    n = np.floor(bounded * f32(1.4426950408889634) + f32(0.5))  # x / ln 2, rounded
    r = bounded - n * f32(0.6931471805599453)
    series = f32(1 / 120) + r * f32(1 / 720)
    series = f32(1 / 6) + r * (f32(1 / 24) + r * series)
    series = f32(1.0) + r * (f32(1.0) + r * (f32(0.5) + r * series))
    return f32(0.0) if x < f32(-80.0) else series * _power_of_two(n)


@intrinsic
def _ordered(_context: Any, value: Any) -> Any:
    """A float32 as an int32 that sorts in the same order; or such an int32 as its float32 again.

    Both directions flip all the bits but the sign of a negative number.
    """
    to_int = value == numba.float32

    def build(_target: Any, builder: Any, _signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        bits = builder.bitcast(args[0], word)
        bits = builder.xor(bits, builder.lshr(builder.ashr(bits, word(31)), word(1)))
        return bits if to_int else builder.bitcast(bits, ir.FloatType())

    return (numba.int32 if to_int else numba.float32)(value), build


@inlined
def largest(row: Any) -> np.float32:
    """A row's maximum. Compared as integers, because a float maximum does not vectorise."""
    best = _ordered(f32(-np.inf))
    for i in range(len(row)):
        best = max(best, _ordered(row[i]))
    return _ordered(best)


@inlined
def exp_in_place(row: Any, shift: np.float32) -> np.float32:
    """Replaces each x by exp(x - shift), and returns their sum."""
    total = f32(0.0)
    for i in range(len(row)):
        row[i] = exp(row[i] - shift)
        total += row[i]
    return total
