"""PaddleNLP 3.0.0b4's two MoE blocks predate Paddle 3.3. Importing this restores what they relied on."""

import functools
from typing import Any
from unittest import mock

import paddle
from paddle import Tensor
from paddlenlp.transformers.mixtral.modeling import MixtralSparseMoeBlock
from paddlenlp.transformers.moe_gate import PretrainedMoEGate


def _qwen2_moe_gating(gate: Any, scores: Tensor, original: Any = PretrainedMoEGate.topkgating) -> Any:
    # It raises because the cumsum of int32 is now int64.
    with mock.patch("paddle.cumsum", functools.partial(paddle.cumsum, dtype="int32")):
        capacity, weights, mask, *rest = original(gate, scores)
    # Gradient flows back through the cast to this boolean mask, and spoils that of all earlier layers.
    return capacity, weights, mask.detach(), *rest


def _mixtral_block(block: Any, x: Tensor, original: Any = MixtralSparseMoeBlock.forward) -> Any:
    # It raises because `where` now gives vectors, where it expects columns.
    with mock.patch("paddle.where", lambda mask: paddle.nonzero(mask).T.unsqueeze(2).unbind()):
        return original(block, x)


PretrainedMoEGate.topkgating = _qwen2_moe_gating
MixtralSparseMoeBlock.forward = _mixtral_block
