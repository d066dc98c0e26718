"""Realistic inputs for each kernel, and the least work that its forward and backward must do."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import paddle
from paddle import Tensor

from workbench_kernels.adamw import Slot
from workbench_kernels.attention import Segments

Kernel = Callable[..., Any]


@dataclasses.dataclass
class Case:
    inputs: list[Tensor]  # those that take a gradient
    call: Callable[[Kernel], Tensor]
    bound: Literal["memory", "compute"]
    work: float  # bytes read and written once each, or floating-point operations


def _normal(*shape: int, scale: float = 1.0, seed: int = 0) -> Tensor:
    """Repeats a block of odd length: drawing a billion numbers would take longer than the benchmark."""
    block = np.random.default_rng([seed, *shape]).standard_normal(min(math.prod(shape), 1_000_003), np.float32)
    return paddle.to_tensor(np.resize(block * np.float32(scale), shape), stop_gradient=False)


def rms_norm(tokens: int, hidden: int, **_: int) -> Case:
    x, weight = _normal(tokens, hidden), _normal(hidden)
    return Case([x, weight], lambda f: f(x, weight, 1e-6), "memory", 5 * 4 * tokens * hidden)


def rope(tokens: int, hidden: int, heads: int, **_: int) -> Case:
    x, angles = (_normal(tokens, heads, hidden // heads), _normal(tokens, hidden // heads // 2).detach().tile([1, 2]))
    cos, sin = angles.cos(), angles.sin()
    return Case([x], lambda f: f(x, cos, sin), "memory", 4 * 4 * tokens * hidden)


def swiglu(tokens: int, mlp: int, **_: int) -> Case:
    both = _normal(tokens, 2 * mlp)
    return Case([both], lambda f: f(both), "memory", 8 * 4 * tokens * mlp)


def dropout_add(tokens: int, hidden: int, **_: int) -> Case:
    x, residual, keys = (_normal(tokens, hidden), _normal(tokens, hidden, seed=1), np.arange(tokens, dtype=np.uint32))
    return Case([x, residual], lambda f: f(x, residual, 1.0, 0.1, keys), "memory", 5 * 4 * tokens * hidden)


def moe_permute(tokens: int, hidden: int, **_: int) -> Case:
    """Top-4 of 32, with nothing in the experts' place."""
    x, weights = _normal(tokens, hidden), _normal(tokens, 4)
    groups = np.argsort(np.random.default_rng(0).random((tokens, 32)))[:, :4]
    return Case(
        [x, weights],
        lambda f: f(x, groups, weights, 32, lambda rows, _: rows),
        "memory",
        (4 + 5 * 4) * 4 * tokens * hidden,
    )


def adamw(tokens: int, hidden: int, **_: int) -> Case:
    """On 8 x tokens x hidden parameters. Each step clears the gradient, so the timed ones see zeros."""
    size = 8 * tokens * hidden
    slot = Slot(_normal(size).detach(), _normal(size, seed=1).detach(), paddle.zeros([size]), paddle.zeros([size]), 0.1)

    def call(f: Kernel) -> Tensor:
        f([slot], 1, 1e-3, 1.0, lambda squares: math.sqrt(sum(squares)))
        return slot.weight

    return Case([], call, "memory", 9 * 4 * size)


def linear(tokens: int, hidden: int, mlp: int, **_: int) -> Case:
    x, weight, bias = _normal(tokens, hidden), _normal(mlp, hidden, scale=0.02), _normal(mlp)
    return Case([x, weight, bias], lambda f: f(x, weight, bias), "compute", 6 * tokens * hidden * mlp)


def attention(tokens: int, hidden: int, heads: int, kv_heads: int, **_: int) -> Case:
    """Packed pairs of up to 256 tokens: half prompt, a quarter each response."""
    spans = []
    for start in range(0, tokens, 256):
        fork, middle, end = (start + min(256, tokens - start) * quarters // 4 for quarters in (2, 3, 4))
        spans += [(start, fork, 0, 0), (fork, middle, start, fork), (middle, end, start, fork)]
    width, segments = hidden // heads, Segments(np.array(spans))
    q, k, v = (_normal(tokens, count, width, seed=seed) for seed, count in enumerate((heads, kv_heads, kv_heads)))
    seen = sum((end - start) * ((end - start + 1) / 2 + hi - lo) for start, end, lo, hi in spans)
    return Case([q, k, v], lambda f: f(q, k, v, segments, width**-0.5), "compute", 12 * seen * hidden)


def head(tokens: int, hidden: int, vocab: int, **_: int) -> Case:
    """Half of the tokens are responses."""
    x, weight, rows = _normal(tokens, hidden), _normal(vocab, hidden, scale=0.02), np.arange(0, tokens, 2)
    labels = np.random.default_rng(0).integers(vocab, size=len(rows))
    return Case(
        [x, weight], lambda f: f(x, weight, rows, labels, 1.0)[:, :2], "compute", 6 * len(rows) * hidden * vocab
    )
