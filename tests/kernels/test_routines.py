"""Each library's products against NumPy's, and the rule that chooses among them."""

import ctypes
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from workbench_kernels import _routines
from workbench_kernels._blas import NN, NT, TN, multiply


def assert_multiplies(blas, dtype, form):
    """On bands of wider matrices, onto what is there."""
    rng = np.random.default_rng(form)
    a, b, c = (rng.standard_normal((80, 80), np.float32) for _ in range(3))
    a = a.astype(dtype)[:21, :33] if form == TN else a.astype(dtype)[:33, :21]
    b = b.astype(dtype)[:67, :21] if form == NT else b.astype(dtype)[:21, :67]
    want = c.astype(np.float64)
    want[:33, :67] += (a.T if form == TN else a).astype(np.float64) @ (b.T if form == NT else b).astype(np.float64)
    bits = np.float32 if dtype is np.float32 else np.uint16
    multiply(blas, a.view(bits), b.view(bits), c[:33, :67], form, 1.0)
    np.testing.assert_allclose(c, want, atol=1e-5)


@pytest.mark.parametrize("library", _routines.installed())
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("form", [NN, NT, TN])
def test_a_library_sums_in_float32(library, dtype, form):
    assert_multiplies(_routines.load(library), dtype, form)


SIZE, ADDRESS = ctypes.c_int64, ctypes.c_void_p
GEMM = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char, ctypes.c_char, SIZE, SIZE, SIZE, ctypes.c_float,
    ADDRESS, SIZE, ADDRESS, SIZE, ctypes.c_float, ADDRESS, SIZE,
)  # fmt: skip


def with_bfloat16_gemm(function):
    blas = _routines.chosen().copy()
    blas[_routines.ONEDNN_BFLOAT16_GEMM] = ctypes.cast(function, ctypes.c_void_p).value
    return blas


@pytest.mark.parametrize("form", [NN, NT, TN])
def test_the_call_for_bfloat16_instructions_on_any_processor(form):
    """A stand-in takes the arguments of oneDNN's row-major gemm."""
    calls = []

    def matrix(address, dtype, rows, columns, stride, transposed=b"N"):
        shape = (columns, rows) if transposed == b"T" else (rows, columns)
        size = np.dtype(dtype).itemsize
        memory = (ctypes.c_char * (shape[0] * stride * size)).from_address(address)
        found = np.ndarray(shape, dtype, memory, strides=(stride * size, size))
        return found.T if transposed == b"T" else found

    @GEMM
    def gemm(form_a, form_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        left = matrix(a, ml_dtypes.bfloat16, m, k, lda, form_a).astype(np.float32)
        right = matrix(b, ml_dtypes.bfloat16, k, n, ldb, form_b).astype(np.float32)
        out = matrix(c, np.float32, m, n, ldc)
        out[:] = alpha * left @ right + beta * out
        calls.append((m, n, k))
        return 0

    assert_multiplies(with_bfloat16_gemm(gemm), ml_dtypes.bfloat16, form)
    assert calls == [(33, 67, 21)]


def test_a_product_that_fails_is_an_error():
    failing = GEMM(lambda *_: 1)
    with pytest.raises(MemoryError):
        assert_multiplies(with_bfloat16_gemm(failing), ml_dtypes.bfloat16, NN)


@pytest.mark.parametrize(
    ("instructions", "cpuinfo", "told", "library"),
    [
        (_routines._AVX2, "AuthenticAMD", True, "MKL"),
        (_routines._AVX2, "AuthenticAMD", False, "oneDNN"),
        (_routines._AVX2, "GenuineIntel", False, "MKL"),
        (_routines._AVX512, "GenuineIntel", False, "oneDNN"),
        (_routines._AVX512_BF16, "AuthenticAMD", True, "oneDNN"),
    ],
)
def test_the_rule(monkeypatch, instructions, cpuinfo, told, library):
    monkeypatch.setattr(_routines, "_has", lambda wanted: instructions & wanted == wanted)
    monkeypatch.setattr(_routines.Path, "read_text", lambda _: cpuinfo)
    monkeypatch.setattr(os, "environ", {"MKL_DEBUG_CPU_TYPE": "5"} if told else {})
    assert _routines.chosen_library.__wrapped__() == library


def test_no_library_starts_threads_of_its_own():
    script = """
from workbench.worker import process
process.prepare(2)
import numpy as np, psutil
from workbench_kernels import _blas, _routines
x = np.ones((512, 512), np.float32)
for blas in [_routines.load(name) for name in _routines.installed()]:
    before = psutil.Process().num_threads()
    _blas.multiply(blas, x, x, x.copy(), _blas.NT, 0.0)
    print(psutil.Process().num_threads() - before)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["0"] * len(_routines.installed())
