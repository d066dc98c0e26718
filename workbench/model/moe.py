"""The mixture-of-experts block as one rank would run it. `parallel.experts` spreads it over several."""

import numpy as np
import paddle
from paddle import Tensor, nn

from workbench.data.batches import Array, Batch
from workbench.model.architecture import Architecture
from workbench.model.layers import Linear, Mlp
from workbench.model.ops import Ops


class SharedExpert(nn.Layer):
    """Sees every token, behind a gate of its own."""

    def __init__(self, ops: Ops, name: str, model: Architecture) -> None:
        super().__init__()
        self.mlp = Mlp(ops, name, model.hidden, model.shared_width)
        self.gate = Linear(ops, {f"{name}_gate": 1}, model.hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(x) * paddle.nn.functional.sigmoid(self.gate(x))


class Moe(nn.Layer):
    def __init__(self, ops: Ops, name: str, model: Architecture) -> None:
        super().__init__()
        self.ops, self.count, self.top_k, self.normalise = (ops, model.experts, model.top_k, model.normalise_top_k)
        self.router = Linear(ops, {f"{name}.gate": model.experts}, model.hidden)
        self.experts = Mlp(ops, f"{name}.experts", model.hidden, model.expert_width, model.experts)
        self.shared = SharedExpert(ops, f"{name}.shared_expert", model) if model.shared_width else None

    def probabilities(self, x: Tensor) -> Tensor:
        return paddle.nn.functional.softmax(self.router(x).astype("float32"))  # [tokens, experts]

    def choose(self, probabilities: Tensor, batch: Batch) -> tuple[Array, Tensor]:
        """Each token's experts and their weights, both [tokens, top_k]. Padding gets expert -1."""
        weights, experts = paddle.topk(probabilities, self.top_k)
        if self.normalise:
            # A lone weight is exactly 1. Dividing would leave the router a gradient of pure rounding noise.
            weights = weights / weights.sum(axis=1, keepdim=True) if self.top_k > 1 else paddle.ones_like(weights)
        return np.where(batch.tokens.pair[:, None] >= 0, experts.numpy(), -1), weights

    def run_experts(self, x: Tensor, experts: Array, weights: Tensor | None) -> Tensor:
        """The weighted sum of each row's experts, numbered among those held here; -1 is none."""
        held = self.experts.down.weight.stack
        return self.ops.moe_permute(
            x, experts, weights, held, lambda rows, order: self.experts(rows, counts=order.counts)
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        experts, weights = self.choose(self.probabilities(x), batch)
        routed = self.run_experts(x, experts, weights.astype(x.dtype))
        return routed if self.shared is None else routed + self.shared(x)
