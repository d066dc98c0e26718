"""Self-attention with its projections, from [tokens, hidden] to the same.

No layer here knows how many heads it holds, since a tensor rank has only some: sizes come from the results.
"""

from collections.abc import Mapping

import paddle
from paddle import Tensor, nn

from workbench.catalog.architecture import Architecture, Projection
from workbench.model.layers import Linear, RmsNorm
from workbench.model.ops import Ops
from workbench.model.positions import Geometry, yarn_gain

_LATENT_EPS = 1e-6
"""Of the latents' norms, whatever rms_norm_eps says, as in transformers."""


def _linear(ops: Ops, owner: str, projections: Mapping[str, Projection]) -> Linear:
    """One product for projections of one input."""
    _, inputs, bias = next(iter(projections.values()))
    return Linear(ops, {f"{owner}.{name}": shape.outputs for name, shape in projections.items()}, inputs, bias)


def _by_head(x: Tensor, width: int) -> Tensor:
    return x.reshape([x.shape[0], -1, width])  # [tokens, heads, width]


class Projections(nn.Layer):
    """From [tokens, hidden] to a list with each projection's result, from one product or from one each."""

    def __init__(self, ops: Ops, owner: str, projections: Mapping[str, Projection]) -> None:
        super().__init__()
        together = [projections] if ops.join_qkv else [{name: shape} for name, shape in projections.items()]
        products = [_linear(ops, owner, members) for members in together]
        self.products = nn.LayerList(products)
        self.weights = [product.weight for product in products]  # still to be had when adapters wrap the products

    def forward(self, x: Tensor) -> list[Tensor]:
        results = [product(x) for product in self.products]
        if len(results) > 1:
            return results
        return paddle.split(results[0], [len(piece.rows) for piece in self.weights[0].pieces], axis=1)


class QueryKeyNorm(nn.Layer):
    """Normalises queries and keys, both [tokens, heads × width]: each head by itself, or all heads at once."""

    def __init__(self, ops: Ops, owner: str, model: Architecture) -> None:
        super().__init__()
        self.across_heads = model.qk_norm_across_heads
        self.width = model.head_width
        self.q_norm, self.k_norm = (
            RmsNorm(ops, f"{owner}.{name}", width, model.eps) for name, width in model.attention_norms.items()
        )

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.across_heads:
            return self.q_norm(q), self.k_norm(k)
        return self.q_norm(_by_head(q, self.width)), self.k_norm(_by_head(k, self.width))


class Core(nn.Layer):
    """Scores, softmax and the weighted sum of values. All tensors are [tokens, heads, width]."""

    def __init__(self, ops: Ops, window: int | None, scale: float) -> None:
        super().__init__()
        self.ops = ops
        self.window = window
        self.scale = scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor, geometry: Geometry) -> Tensor:
        return self.ops.attention(q, k, v, geometry.segments[self.window], self.scale)


class Attention(nn.Layer):
    """Grouped-query attention. Where only part of a head turns, that part comes first."""

    def __init__(self, ops: Ops, name: str, model: Architecture, window: int | None) -> None:
        super().__init__()
        self.ops = ops
        self.model = model
        self.core: nn.Layer = Core(ops, window, model.attention_scale or model.head_width**-0.5)
        self.qkv = Projections(ops, name, model.attention_inputs)
        self.qk_norm = QueryKeyNorm(ops, name, model) if model.qk_norm else None
        self.output = _linear(ops, name, {"o_proj": model.attention_projections["o_proj"]})

    def forward(self, x: Tensor, geometry: Geometry) -> Tensor:
        q, k, v = self.qkv(x)
        if self.qk_norm is not None:
            q, k = self.qk_norm(q, k)
        if limit := self.model.qkv_limit:
            q, k, v = (part.clip(-limit, limit) for part in (q, k, v))
        q, k, v = (_by_head(part, self.model.head_width) for part in (q, k, v))
        attended = self.core(self._turn(q, geometry), self._turn(k, geometry), v, geometry)
        return self.output(attended.flatten(1))

    def _turn(self, x: Tensor, geometry: Geometry) -> Tensor:
        if not self.model.unturned_width:
            return geometry.turn(self.ops, x)
        turning, unturned = paddle.split(x, [self.model.rope_width, self.model.unturned_width], axis=2)
        return paddle.concat([geometry.turn(self.ops, turning), unturned], axis=2)


class LatentAttention(nn.Layer):
    """Multi-head latent attention (DeepSeek-AI 2024, DeepSeek-V2, arXiv:2405.04434).

    A token is projected to a narrow latent and to one turning key, which all heads share. The latent is normalised and
    expanded to each head's value and the rest of its key. Queries may pass through a latent of their own.
    """

    def __init__(self, ops: Ops, name: str, model: Architecture, window: int | None) -> None:
        super().__init__()
        self.ops = ops
        self.model = model
        scale = model.head_width**-0.5
        if model.rope_scaling and "mscale_all_dim" in model.rope_scaling:
            scale *= yarn_gain(model.rope_scaling, model.rope_scaling["mscale_all_dim"]) ** 2
        self.core: nn.Layer = Core(ops, window, scale)

        def linear(projection: str) -> Linear:
            return _linear(ops, name, {projection: model.attention_projections[projection]})

        def expansion(norm: str, projection: str) -> nn.Layer:
            latent_norm = RmsNorm(ops, f"{name}.{norm}", model.attention_norms[norm], _LATENT_EPS)
            return nn.Sequential(latent_norm, linear(projection))

        self.inputs = Projections(ops, name, model.attention_inputs)
        self.expand_queries = expansion("q_a_layernorm", "q_b_proj") if model.latent_query_rank else nn.Identity()
        self.expand_latent = expansion("kv_a_layernorm", "kv_b_proj")
        self.output = linear("o_proj")

    def forward(self, x: Tensor, geometry: Geometry) -> Tensor:
        model = self.model
        queries, latent_and_key = self.inputs(x)
        latent, shared_key = paddle.split(latent_and_key, [model.latent_rank, model.rope_width], axis=1)

        queries = _by_head(self.expand_queries(queries), model.head_width)
        q_unturned, q_turning = paddle.split(queries, [model.unturned_width, model.rope_width], axis=2)
        q = paddle.concat([q_unturned, geometry.turn(self.ops, q_turning)], axis=2)

        keys_and_values = _by_head(self.expand_latent(latent), model.unturned_width + model.value_width)
        k_unturned, v = paddle.split(keys_and_values, [model.unturned_width, model.value_width], axis=2)
        k_turned = geometry.turn(self.ops, shared_key.unsqueeze(1)).tile([1, q.shape[1], 1])
        k = paddle.concat([k_unturned, k_turned], axis=2)

        return self.output(self.core(q, k, v, geometry).flatten(1))
