"""The kernels on a GPU: Paddle's own fused operators, or chunked Paddle code where it has none.

This module has not been run on a GPU. The tests check its calls against the operators' signatures
and documented behaviour, and run the chunked code on the CPU.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.incubate.nn import functional as incubate
from paddle.nn import functional

from . import adamw, attention, dropout_add, head, linear, moe_permute
from ._buffers import Array, only, trainable


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return incubate.fused_rms_norm_ext(x.reshape([-1, x.shape[-1]]), weight, eps)[0].reshape(x.shape)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # In Paddle's naming, "neox" pairs neighbouring channels; the halves that we pair are the other style.
    turned = incubate.fused_rotary_position_embedding(
        x.unsqueeze(0), sin=sin[None, :, None], cos=cos[None, :, None], use_neox_rotary_style=False
    )
    return turned[0].squeeze(0)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, counts: Array | None = None) -> Tensor:
    if bias is None:  # nothing to fuse
        return linear.plain(x, weight, None, counts)
    return incubate.fused_linear(x, weight, bias, transpose_weight=True)


def _swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return functional.swiglu(gate, up)


def _dropout_add(x: Tensor, residual: Tensor, scale: float, probability: float, keys: Array) -> Tensor:
    if probability:  # Paddle's operator draws its own mask, which would depend on the layout
        return dropout_add.plain(x, residual, scale, probability, keys)
    return incubate.fused_dropout_add(x if scale == 1 else x * scale, residual, p=0.0)


def hidden_from(segments: attention.Segments) -> Array:
    """For each key, the first query that no longer sees it: FlashMask's form of the shared-prompt mask."""
    ends = np.repeat(segments.spans[:, 1], segments.spans[:, 1] - segments.spans[:, 0])
    for _, end, lo, hi in segments.spans:
        ends[lo:hi] = np.maximum(ends[lo:hi], end)
    return ends.astype(np.int32)


def _attention(q: Tensor, k: Tensor, v: Tensor, segments: attention.Segments, scale: float) -> Tensor:
    ends = hidden_from(segments)
    if q.dtype != paddle.float32:
        q = q * (scale * q.shape[2] ** 0.5)  # the operator divides by the root of the width
        rows = paddle.to_tensor(ends.reshape(1, 1, -1, 1))
        return functional.flashmask_attention(q[None], k[None], v[None], rows, causal=True)[0]
    # FlashMask has no float32. One pair at a time still skips all that packing rules out.
    cuts = [0, *np.flatnonzero(np.maximum.accumulate(ends) == np.arange(1, len(ends) + 1)) + 1]
    sizes, parts = np.diff(cuts).tolist(), []
    for (lo, hi), *qkv in zip(itertools.pairwise(cuts), *(x.split(sizes) for x in (q, k, v)), strict=True):
        spans = segments.spans[(segments.spans[:, 0] >= lo) & (segments.spans[:, 1] <= hi)]
        parts.append(attention.plain(qkv[0], qkv[1], qkv[2], attention.Segments(np.maximum(spans - lo, 0)), scale))
    return paddle.concat(parts)


class _HeadChunk(PyLayer):
    """Keeps a chunk's inputs and not its logits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Array) -> Tensor:
        ctx.labels, ctx.wanted = labels, trainable(x, weight)
        ctx.save_for_backward(x, weight)
        return head.summarise(paddle.matmul(x, weight, transpose_y=True), labels)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensor()
        logits = paddle.matmul(x, weight, transpose_y=True).astype("float32")
        is_label = paddle.to_tensor(ctx.labels[:, None]) == paddle.arange(weight.shape[0])
        slopes = functional.softmax(logits) * dy[:, 1:2] + is_label.astype("float32") * dy[:, :1]
        slopes = slopes.astype(x.dtype)
        return only(ctx.wanted, slopes @ weight, slopes.T @ x if ctx.wanted[1] else None)


def _head(hidden: Tensor, weight: Tensor, rows: Array, labels: Array, scale: float) -> Tensor:
    if len(rows) == 0:
        return head.plain(hidden[:1], weight, rows, labels, scale)
    picked = paddle.gather(hidden, paddle.to_tensor(rows)) * scale
    chunks = [slice(at, at + head.TOKENS) for at in range(0, len(rows), head.TOKENS)]
    return paddle.concat([_HeadChunk.apply(picked[chunk], weight, labels[chunk]) for chunk in chunks])


def _moe_permute(
    x: Tensor, groups: Array, weights: Tensor | None, n_groups: int, work: moe_permute.Work, capacity: int | None = None
) -> Tensor:
    """Gathers both ways, one copy at a time: no atomic adds, and no [copies, width] of weighted rows."""

    def gather(values: Tensor, index: Array) -> Tensor:
        return paddle.gather(values, paddle.to_tensor(np.where(index < 0, values.shape[0] - 1, index)))

    def with_zero_row(values: Tensor) -> Tensor:
        return paddle.concat([values, paddle.zeros([1, values.shape[1]], values.dtype)])

    order = moe_permute.sort(groups, n_groups, capacity)
    y = with_zero_row(work(gather(with_zero_row(x), order.token), order))
    copies = (
        gather(y, rows) * (1.0 if weights is None else weights[:, j : j + 1]) for j, rows in enumerate(order.row.T)
    )
    return sum(copies, paddle.zeros([len(groups), y.shape[1]], y.dtype))


KERNELS: dict[str, tuple[Callable[..., Any], str]] = {
    "rms_norm": (_rms_norm, "Paddle's fused_rms_norm_ext"),
    "rope": (_rope, "Paddle's fused_rotary_position_embedding"),
    "linear": (_linear, "Paddle's fused_linear where there is a bias, else matmul"),
    "swiglu": (_swiglu, "Paddle's swiglu"),
    "dropout_add": (_dropout_add, "Paddle's fused_dropout_add, or plain Paddle with dropout"),
    "attention": (_attention, "Paddle's flashmask_attention in bfloat16, chunked Paddle in float32"),
    "head": (_head, "chunked Paddle"),
    "moe_permute": (_moe_permute, "chunked Paddle"),
    "adamw": (adamw.plain, "Paddle's adamw_ operator, as in the twin"),
}
