"""Walks the decoder as `parallel.apply` builds it, and counts each rank's work, weights and transfers.

Every count is an array over the ranks, summed over a step's batches. Layers that are alike are one
`Part`, so the cost of a forecast does not grow with the model's depth.
"""

import collections
import dataclasses
from typing import Any

import numpy as np

from workbench.config import Config
from workbench.data.batches import Array
from workbench.forecasting import traffic
from workbench.forecasting.batches import Pairs
from workbench.forecasting.hardware import Rates
from workbench.forecasting.routing import Recorded, Skewed
from workbench.forecasting.traffic import Call, Group
from workbench.model.architecture import Architecture
from workbench.parallel.grid import Axis
from workbench.rules import grid_of

MATRIX, ATTENTION, ACTIVATIONS, UNFUSED, SCORES, WEIGHTS, UPDATES, OPERATORS = range(len(Rates.model_fields))

Bucket = tuple[Axis, bool, bool]
"""As in `training.parameters`: the group that reduces it, whether tensor ranks differ, matrices or not."""


@dataclasses.dataclass
class Part:
    """One of `layers`; or, with layer -1, something outside them."""

    layers: list[int]
    count: Array  # how many of them each rank holds
    work: Array  # [forward, backward or reference; dense or experts; kind of work; ranks]
    calls: tuple[list[Call], list[Call]]  # forward, backward
    trained: dict[Bucket, Any]  # elements
    frozen: Any = 0
    kept: Any = 0.0  # bytes of activations held for backward
    padding: Any = 0


class Walk:
    def __init__(self, c: Config, model: Architecture, pairs: Pairs, routing: Skewed | Recorded, step: int = 1) -> None:
        self.c, self.model, self.grid, self.pairs = c, model, grid_of(c), pairs
        self.batches, self.item = pairs.batches(c), 4 if c.dtype == "float32" else 2
        self.calls, self.split = self.batches.tokens.shape[1], self.grid.tensor > 1
        self.stage = np.arange(c.ranks) // (c.ranks // self.grid.pipeline)
        self.tokens, self.targets = self.total(self.batches.tokens), self.total(self.batches.targets)
        self.own = self.tokens // self.grid.tensor
        self.between = self.own if c.sequence_parallel else self.tokens  # tokens between the blocks
        self._routing, self._step = routing, step
        self.parts: list[Part] = []

        first, last = self.stage == 0, self.stage == self.grid.pipeline - 1
        # After the last attention, only the tokens that predict something go on.
        short = c.use_fused_head_and_loss_fn and not self.split and model.layers - 1 not in model.moe_layers
        alike, sparse = collections.defaultdict(list), set(model.moe_layers)
        for layer in range(model.layers):
            apart = layer if layer in sparse and routing.by_layer else None
            alike[layer in sparse, bool(short) and layer == model.layers - 1, apart].append(layer)
        self._embedding(first)
        for (moe, shortened, _), layers in alike.items():
            self._layer(layers, moe, self.targets if shortened else None)
        self._head(last, first, self.targets if short else self.between)
        if self.grid.pipeline > 1:
            self._pipe(~last, 0)
            self._pipe(~first, 1)

    def total(self, values: Array) -> Array:
        """From [ranks of a stage, batches]."""
        return np.tile(values.sum(axis=1), self.grid.pipeline)

    def group(self, axis: Axis | int) -> Group:
        return traffic.group_of(self.grid, self.c.ranks_per_node or 1, axis)

    def _begin(self, count: Array, layers: list[int] | None = None) -> None:
        work = np.zeros((3, 2, OPERATORS + 1, self.c.ranks))
        self.part = Part(layers or [-1], count * 1, work, ([], []), collections.defaultdict(int))
        self.parts.append(self.part)

    def _do(self, kind: int, amount: Any, backward: float, experts: bool = False) -> None:
        """Backward does `backward` times as much."""
        self.part.work[::2, int(experts), kind] += amount
        self.part.work[1, int(experts), kind] += amount * backward

    def _share(self, size: int) -> Any:
        index, ranks = np.arange(self.c.ranks) % self.grid.tensor, self.grid.tensor
        return size * (index + 1) // ranks - size * index // ranks if self.split else size

    def _weight(
        self, size: Any, *, split: bool = False, summed: bool = False, matrix: bool = True,
        adapter: bool = False, over: Axis = "data",
    ) -> None:  # fmt: skip
        """`split` over the tensor group, or whole and `summed` over it, or the same on all its ranks."""
        if self.c.lora and not adapter:
            self.part.frozen += size
        else:
            over = "stage" if summed and self.split else over
            self.part.trained[over, self.split and (split or summed), matrix] += size

    def _stream(self, elements: Any, fused: Any, kept: Any = 0, experts: bool = False) -> None:
        """A kernel that reads and writes so many elements, and keeps some."""
        self._do(ACTIVATIONS if fused else UNFUSED, elements * self.item, 1.5, experts)
        self._do(OPERATORS, self.calls * (1 if fused else 2), 1, experts)
        self.part.kept += kept * self.item * (1 if fused else 2)

    def _product(self, rows: Any, inputs: Any, outputs: Any, trained: bool, stack: int = 0) -> None:
        experts, size = bool(stack), inputs * outputs
        self._do(MATRIX, rows * (2.0 * size), 1 + trained, experts)
        self._do(WEIGHTS, size * self.item * self.calls * max(stack, 1), 1 + 2 * trained, experts)
        self._do(ACTIVATIONS, rows * ((inputs + outputs) * self.item), 1 + trained, experts)
        self._do(OPERATORS, self.calls * (1 if self.c.use_fused_linear else max(stack / 4, 1)), 1, experts)
        self.part.kept += rows * (inputs * self.item * trained)

    def _linear(self, rows: Any, inputs: int, outputs: dict[str, int], axis: int | None, joined: Any = True) -> None:
        """Projections of one input. The tensor group splits their outputs (axis 0), inputs (1) or neither."""
        c, split = self.c, axis is not None
        inner = self._share(inputs) if axis == 1 else inputs
        widths = {name: self._share(size) if axis == 0 else size for name, size in outputs.items()}
        for width in [sum(widths.values())] if joined else widths.values():
            self._product(rows, inner, width, not c.lora)
            self._weight(inner * width, split=split, summed=not split)
        for name, width in widths.items():
            if c.lora and name in c.lora_target_modules:
                for size, own in ((inner, axis == 1), (width, axis == 0)):
                    self._weight(size * c.lora_rank, split=own, summed=not own, adapter=True)
                reference = self.part.work[2].copy()  # which runs with the adapters off
                self._product(rows, inner, c.lora_rank, True)
                self._product(rows, c.lora_rank, width, True)
                self._do(ACTIVATIONS, 3 * rows * width * self.item, 0)  # a sum's gradient passes straight on
                self._do(OPERATORS, self.calls, 0)
                self.part.work[2] = reference

    def _cross(self, forward: str | None, backward: str | None, rows: Any = None) -> None:
        """Over the tensor group."""
        size = self.own * (self.model.hidden * self.item) if rows is None else rows
        for calls, op in zip(self.part.calls, (forward, backward), strict=True):
            if op and self.split:
                calls.append(Call("tensor", op, self.group("tensor"), size * (1 + (op == "all_reduce")), self.calls))
        if self.split:
            self._stream(2 * self.between * self.model.hidden, True, self.between * self.model.hidden)

    def _enter(self) -> None:
        self._cross(*(("all_gather", "reduce_scatter") if self.c.sequence_parallel else (None, "all_reduce")))

    def _leave(self) -> None:
        self._cross(*(("reduce_scatter", "all_gather") if self.c.sequence_parallel else ("all_reduce", None)))

    def _norm(self, rows: Array) -> None:
        self._stream(2 * rows * self.model.hidden, self.c.use_fused_rms_norm, rows * self.model.hidden)
        self._weight(self.model.hidden, summed=self.c.sequence_parallel, matrix=False)

    def _embedding(self, first: Array) -> None:
        self._begin(first)
        size = self._share(self.model.vocab) * self.model.hidden
        self._weight(size, split=True, over="ends" if self.model.tied else "data")
        self._stream(2 * self.tokens * self.model.hidden, False)
        self.part.work[1, 0, WEIGHTS] += 4 * size * self.item * self.calls * (not self.c.lora)  # a dense gradient
        self._leave()

    def _layer(self, layers: list[int], moe: bool, targets: Array | None) -> None:
        c, model = self.c, self.model
        stages = np.arange(1, self.grid.pipeline + 1) * model.layers // self.grid.pipeline
        self._begin(np.diff(np.searchsorted(layers, stages), prepend=0)[self.stage], layers)
        self._norm(self.between)
        self._enter()
        self._attention()
        self._leave()
        self._stream(3 * self.between * model.hidden, c.use_fused_dropout_add)
        between = self.between if targets is None else targets
        self._norm(between)
        if moe:
            self._moe(layers[0])
        else:
            self._enter()
            self._mlp(self.tokens if targets is None else targets, model.mlp_width, split=True)
            self._leave()
        self._stream(3 * between * model.hidden, c.use_fused_dropout_add)

    def _attention(self) -> None:
        c, model, rows = self.c, self.model, self.tokens
        q, kv = model.heads * model.head_width, model.kv_heads * model.head_width
        self._linear(rows, model.hidden, {"q_proj": q, "k_proj": kv, "v_proj": kv}, 0, c.fuse_attention_qkv)
        for width in (q // self.grid.tensor, kv // self.grid.tensor):
            self._stream(2 * rows * width, c.use_fused_rope)
            if model.qk_norm:
                self._stream(2 * rows * width, c.use_fused_rms_norm, rows * width)
                self._weight(model.head_width, summed=True, matrix=False)
        if bias := model.qkv_bias * (q + 2 * kv) + model.output_bias * model.hidden:
            self._weight(bias // self.grid.tensor, split=True, matrix=False)
        scores = self.total(self.batches.attended if c.use_flash_attention else self.batches.scores)
        scores = scores * (model.heads / self.grid.tensor)
        qkv = rows * ((q + 2 * kv) // self.grid.tensor)
        self._stream(2 * qkv, True, qkv)
        if c.use_flash_attention:
            self._do(ATTENTION, 4 * model.head_width * scores, 2.5)
        else:
            self._do(MATRIX, 4 * model.head_width * scores, 2)
            self._do(SCORES, scores, 0.5)  # backward has no mask and no exponential
            self._stream(2 * qkv, False, scores)
        self._linear(rows, q, {"o_proj": model.hidden}, 1)

    def _mlp(self, rows: Array, width: int, split: bool) -> None:
        c, hidden, own = self.c, self.model.hidden, self._share(width) if split else width
        self._linear(rows, hidden, {"gate_proj": width, "up_proj": width}, 0 if split else None, c.fuse_attention_ffn)
        self._stream(3 * rows * own, c.use_fused_swiglu, 2 * rows * own)
        self._linear(rows, width, {"down_proj": hidden}, 1 if split else None)

    def _moe(self, layer: int) -> None:
        c, model, batches, group = self.c, self.model, self.batches, self.group("expert")
        if not c.sequence_parallel:
            self._cross(None, "all_gather")
            self._cross("all_gather", None)
        self._linear(self.own, model.hidden, {"router": model.experts}, None)
        for _ in ("softmax", "top-k"):
            self._stream(2 * self.own * model.experts, False, self.own * model.experts / 2)
        if model.shared_width:
            self._mlp(self.own, model.shared_width, split=False)
            self._linear(self.own, model.hidden, {"shared_expert_gate": 1}, None)
            self._stream(2 * self.own * model.hidden, False, self.own * model.hidden / 2)

        load = self._routing.load(c, self._step, layer, batches.real)
        exchange = traffic.dispatch(c, model, group, batches.tokens // self.grid.tensor, batches.real, load)
        rows, held, width = exchange.computed, model.experts // group.size, model.expert_width
        self._weight(3 * held * model.hidden * width, split=True, over="replicas")
        self._product(rows, model.hidden, 2 * width, not c.lora, held)
        self._stream(3 * rows * width, c.use_fused_swiglu, 2 * rows * width, experts=True)
        self._product(rows, width, model.hidden, not c.lora, held)
        self._stream(4 * exchange.moved * model.hidden, c.use_fused_moe_permute, experts=True)
        self.part.kept += exchange.kept * (model.hidden * self.item)
        self.part.padding = exchange.padding
        self._do(OPERATORS, self.calls * (3 + len(exchange.forward) * (group.size > 1)), 1)
        if group.size > 1:
            self.part.calls[0].extend(exchange.forward)
            self.part.calls[1].extend(exchange.backward)

    def _head(self, last: Array, first: Array, normed: Array) -> None:
        c, model, words = self.c, self.model, self._share(self.model.vocab)
        self._begin(last)
        self._norm(normed)
        self._enter()
        self._weight(
            words * model.hidden * (~first if model.tied else 1), split=True, over="ends" if model.tied else "data"
        )
        gathered = self.split and not c.tensor_parallel_output
        rows = self.targets if c.use_fused_head_and_loss_fn or gathered else self.tokens
        self._product(rows, model.hidden, words, not c.lora)
        logits = self.targets * (model.vocab if gathered else words) * (4 // self.item)  # in float32
        if c.use_fused_head_and_loss_fn:  # backward computes the logits again
            self.part.work[1, 0, MATRIX] += 2.0 * rows * model.hidden * words
            self._stream(logits, True)
        else:
            self._stream(2 * logits, False, logits + rows * words / 2)
        self._do(OPERATORS, 10 * self.calls, 1)  # the loss
        each = -(-model.vocab // self.grid.tensor) * self.item if gathered else 3 * 4
        self._cross("all_gather", None, self.targets * each)

    def _pipe(self, ranks: Array, direction: int) -> None:
        """These ranks send in one direction (0 is forward), and receive in the other."""
        self._begin(ranks)
        c, stage = self.c, self.c.ranks // self.grid.pipeline
        partial = self.split and c.partial_send_recv
        size = (self.own if partial else self.between) * (self.model.hidden * self.item)
        neighbour = self.group(-stage if direction else stage)
        self.part.calls[direction].append(Call("pipeline", "send", neighbour, size, self.calls))
        self.part.calls[1 - direction].append(Call("pipeline", "recv", neighbour, 0, self.calls))
        if partial:
            self.part.calls[1 - direction].append(Call("tensor", "all_gather", self.group("tensor"), size, self.calls))
