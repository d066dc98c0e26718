"""The libraries that can multiply matrices here, and the rule that chooses one.

The choice goes by what the processor has and never by a timing, so that results repeat bit for bit.
"""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numba.extending import get_cython_function_address

from ._buffers import Array

_LIBRARIES = Path(paddle.__file__).parent / "libs"
_ONEDNN = _LIBRARIES / "libdnnl.so.3"
_MKL = _LIBRARIES / "libmklml_intel.so"

# Values of oneDNN's dnnl_cpu_isa_t. Each has the bits of the sets that it includes.
_AVX2, _AVX512, _AVX512_BF16 = 0x7, 0x27, 0xE7


Blas = Array
"""A library's functions by address, or 0. They are arguments, since Numba cannot cache code with an address built in."""

# The entries of a `Blas`. The last two read and write OpenMP's limit for the calling thread.
FORTRAN_SGEMM, ONEDNN_SGEMM, ONEDNN_BFLOAT16_GEMM, GET_THREADS, SET_THREADS = range(5)


def _blas(functions: dict[int, Any]) -> Blas:
    return np.array([ctypes.cast(functions.get(entry, 0), ctypes.c_void_p).value or 0 for entry in range(5)])


def _thread_limit() -> dict[int, Any]:
    """Paddle loads two OpenMP runtimes. This finds the one that its libraries call, in the order of the dynamic linker."""
    scopes = ctypes.CDLL(None), ctypes.CDLL(paddle.base.libpaddle.__file__)
    openmp = next(scope for scope in scopes if hasattr(scope, "omp_set_num_threads"))
    return {GET_THREADS: openmp.omp_get_max_threads, SET_THREADS: openmp.omp_set_num_threads}


def _has(instructions: int) -> bool:
    """oneDNN is asked, so ONEDNN_MAX_CPU_ISA makes a wide processor pass for a narrower one."""
    return _ONEDNN.exists() and ctypes.CDLL(str(_ONEDNN)).dnnl_get_effective_cpu_isa() & instructions == instructions


def _onednn() -> Blas:
    library = ctypes.CDLL(str(_ONEDNN))
    narrow = library.dnnl_gemm_bf16bf16f32 if _has(_AVX512_BF16) else 0
    return _blas({ONEDNN_SGEMM: library.dnnl_sgemm, ONEDNN_BFLOAT16_GEMM: narrow, **_thread_limit()})


def _mkl() -> Blas:
    return _blas({FORTRAN_SGEMM: ctypes.CDLL(str(_MKL)).sgemm_, **_thread_limit()})


def _openblas() -> Blas:
    """SciPy's. Its limit of one thread is the whole process's."""
    import scipy.linalg.cython_blas  # noqa: F401  (loads the library)
    from threadpoolctl import ThreadpoolController

    ThreadpoolController().select(prefix="libscipy_openblas").limit(limits=1)
    return _blas({FORTRAN_SGEMM: get_cython_function_address("scipy.linalg.cython_blas", "sgemm")})


_LOADERS = {"oneDNN": _onednn, "MKL": _mkl, "OpenBLAS": _openblas}


def installed() -> list[str]:
    """Paddle ships oneDNN and MKL only for x86."""
    return [name for name, is_there in zip(_LOADERS, (_ONEDNN.exists(), _MKL.exists(), True), strict=True) if is_there]


@functools.cache
def load(library: str) -> Blas:
    return _LOADERS[library]()


@functools.cache
def chosen_library() -> str:
    """oneDNN, but for two cases. See docs/kernels.md for the rates behind the rule."""
    if not _ONEDNN.exists():
        return "OpenBLAS"
    # With AVX2 alone MKL is quicker on the small products of experts and attention. On AMD it has to be told to use it.
    mkl_knows_processor = "GenuineIntel" in Path("/proc/cpuinfo").read_text() or "MKL_DEBUG_CPU_TYPE" in os.environ
    return "MKL" if _MKL.exists() and mkl_knows_processor and not _has(_AVX512) else "oneDNN"


def chosen() -> Blas:
    """What the kernels multiply with on this machine."""
    return load(chosen_library())


def describe(dtype: str = "float32") -> str:
    """The routine that `chosen` has for inputs of this type, in a few words."""
    if dtype == "bfloat16" and chosen()[ONEDNN_BFLOAT16_GEMM]:
        return "oneDNN with bfloat16 instructions"
    instructions = " with AVX-512" if _has(_AVX512) else " with AVX2" if _has(_AVX2) else ""
    widened = ", on widened bfloat16" if dtype == "bfloat16" else ""
    return f"{chosen_library()}{instructions}{widened}"
