"""Walks the decoder as `parallel.apply` builds it, and adds up each rank's work, weights and transfers.

What an operation costs and what a dispatcher sends are declared in the catalog. This file only knows where the decoder
calls them, and on how many rows. Layers that are alike are one `Part`, so the cost of a forecast does not grow with the
model's depth.
"""

import collections
import math
from typing import Literal

import numpy as np

from workbench.arrays import Array
from workbench.catalog.architecture import Architecture, Projection
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.catalog.traffic import Traffic
from workbench.config import Config, kernel_choice
from workbench.forecasting import transfers
from workbench.forecasting.batches import Pairs
from workbench.forecasting.hardware import Hardware
from workbench.forecasting.ranks import Ranks
from workbench.forecasting.routing import Routing
from workbench.forecasting.tally import Tally
from workbench.forecasting.transfers import Call
from workbench.rules import grid_of
from workbench.topology.placement import Placement

# Rough counts of the small operators that no kernel covers. Each costs a launch, and no work to speak of.
_OPERATORS_OF_THE_LOSS = 10  # from the tokens' scores to the loss
_OPERATORS_OF_ROUTING = 3  # around a dispatch, besides one for each transfer
_HEAD_SUMMARY_BYTES = 3 * 4  # for each target: its label's logit, the log-sum-exp and the largest logit
_MEAN_SQUARE_BYTES = 2 * 4  # for each token: of its queries and of its keys


class Walk(Tally):
    """The `parts` of one step. `step` is its number, for a routing that was recorded step by step."""

    def __init__(
        self, c: Config, model: Architecture, hardware: Hardware, pairs: Pairs, routing: Routing, step: int = 1,
        placement: Array | None = None, *, sampled: bool = False,
    ) -> None:  # fmt: skip
        everyone = Ranks.all(grid_of(c))
        ranks = everyone.sample() if sampled else everyone
        super().__init__(c, model, hardware, ranks, pairs.batches(c, ranks))
        self.pairs = pairs
        self._routing = routing
        self._step = step
        self._placement = placement  # [MoE layers, slots]
        # As in `model.decoder`: after the last attention, only the targets go on.
        last_layer = model.layers - 1
        self._targets_only = (
            bool(kernel_choice(c, "head")) and not self._is_split and last_layer not in model.moe_layers
        )

        self._embedding()
        for layers in self._like_layers():
            self._layer(layers)
        self._head()
        if self.grid.pipeline > 1:
            self._pipe(towards=1)
            self._pipe(towards=-1)

    def stage_of(self, layer: int) -> int:
        return self.grid.stage_of(layer, self.model.layers)

    def _like_layers(self) -> list[list[int]]:
        moe_layers = set(self.model.moe_layers)
        alike: dict[tuple[str | int, int | None], list[int]] = collections.defaultdict(list)
        for layer in range(self.model.layers):
            if layer in moe_layers:
                mlp: str | int = layer if self._routing.differs_by_layer or self._placement is not None else "moe"
            else:
                mlp = "shortened" if self._is_shortened(layer) else "dense"
            alike[mlp, self.model.window_of(layer)].append(layer)
        return list(alike.values())

    def _is_shortened(self, layer: int) -> bool:
        return self._targets_only and layer == self.model.layers - 1

    def _embedding(self) -> None:
        model = self.model
        self._begin(self.ranks.stage == 0)
        table = self._share(model.vocab) * model.hidden
        self._hold(table, "split", reduce_over="ends" if model.tied else "data")
        self._run("embedding", elements=self.tokens * model.hidden, table_elements=table, trained=not self.c.lora)
        self._leave_split_block()

    def _layer(self, layers: list[int]) -> None:
        stages = [self.stage_of(layer) for layer in layers]
        self._begin(np.bincount(stages, minlength=self.grid.pipeline)[self.ranks.stage], layers)
        with self._recomputable("full", self.residual_tokens * self.model.hidden):
            self._blocks(layers[0])

    def _blocks(self, layer: int) -> None:
        model = self.model
        self._norm(self.residual_tokens)
        with self._recomputable("full_attn", self.residual_tokens * model.hidden):
            self._enter_split_block()
            self._attention(model.window_of(layer))
            self._leave_split_block()
        self._run("dropout_add", elements=self.residual_tokens * model.hidden)

        shortened = self._is_shortened(layer)
        residual_tokens = self.targets if shortened else self.residual_tokens
        self._norm(residual_tokens)
        if layer in model.moe_layers:
            self._moe(layer)
        else:
            self._enter_split_block()
            self._mlp(self.targets if shortened else self.tokens, model.mlp_width, is_split=True)
            self._leave_split_block()
        self._run("dropout_add", elements=residual_tokens * model.hidden)

    def _attention(self, window: int | None) -> None:
        model = self.model
        rows = self.tokens
        heads = model.heads // self.grid.tensor
        kv_heads = model.kv_heads // self.grid.tensor
        if model.latent_rank:
            self._latent_projections()
        else:
            self._project(rows, model.attention_inputs, "outputs", joined=bool(self.c.fuse_attention_qkv))
        turning_keys = 1 if model.latent_rank else kv_heads
        for own_heads, turning_heads in ((heads, heads), (kv_heads, turning_keys)):  # queries, then keys
            elements = rows * own_heads * model.head_width
            self._run("rope", elements=rows * turning_heads * model.rope_width)
            if model.rope_neighbours:
                self._rearrange(rows * turning_heads * model.rope_width)
            if model.unturned_width:
                self._rearrange(2 * elements)  # splitting off what turns, and joining it again
            if model.qk_norm:
                self._run("rms_norm", elements=elements)
        if model.qk_norm_across_heads:
            self._hold((heads + kv_heads) * model.head_width, "split", matrix=False)
            self._cross("all_reduce", "all_reduce", self.own_tokens * _MEAN_SQUARE_BYTES)
        elif model.qk_norm:
            self._hold(2 * model.head_width, "summed", matrix=False)
        qkv_elements = rows * ((heads + kv_heads) * model.head_width + kv_heads * model.value_width)
        if model.qkv_limit:
            self._rearrange(qkv_elements)
        with self._recomputable("core_attn", qkv_elements):
            self._run(
                "attention",
                qkv_elements=qkv_elements,
                queries=rows * heads,
                head_width=(model.head_width + model.value_width) / 2,
                visible_scores=self.over_batches(self.pairs.batches(self.c, self.ranks, window).visible_scores) * heads,
                all_scores=self.over_batches(self.batches.all_scores) * heads,
            )
        self._project(rows, {"o_proj": model.attention_projections["o_proj"]}, "inputs")

    def _latent_projections(self) -> None:
        """The tensor group splits what leads to the heads. Each of its ranks computes the latents for itself."""
        model = self.model
        rows = self.tokens
        projections = model.attention_projections
        if self.c.fuse_attention_qkv:  # the rules leave it on only where no part is split
            self._project(rows, model.attention_inputs, None)
        else:
            for name, projection in model.attention_inputs.items():
                self._project(rows, {name: projection}, "outputs" if name == "q_proj" else None)
        for rank in model.attention_norms.values():
            self._run("rms_norm", elements=rows * rank)
            self._hold(rank, "summed", matrix=False)
        for name in ("q_b_proj", "kv_b_proj"):
            if name in projections:
                self._project(rows, {name: projections[name]}, "outputs")

    def _mlp(self, rows: Array, width: int, *, is_split: bool) -> None:
        widening = self.model.mlp_projections(width)
        down = {"down_proj": widening.pop("down_proj")}
        self._project(rows, widening, "outputs" if is_split else None, joined=bool(self.c.fuse_attention_ffn))
        self._run("swiglu", elements=rows * (self._share(width) if is_split else width))
        self._project(rows, down, "inputs" if is_split else None)

    def _moe(self, layer: int) -> None:
        """The tensor group does not split this block: each rank routes its own slice of the tokens."""
        model = self.model
        rows = self.own_tokens
        if not self.c.sequence_parallel:
            self._cross(None, "all_gather")  # taking the slice
            self._cross("all_gather", None)  # joining the results
        self._project(rows, {"router": Projection(model.experts, model.hidden)}, None)
        self._run("router_sigmoid" if model.router_sigmoid else "router_softmax", elements=rows * model.experts)
        if model.expert_groups > 1:
            self._run("top_groups", elements=rows * model.experts)
        self._run("top_k", elements=rows * model.experts)
        if model.shared_width:
            self._mlp(rows, model.shared_width, is_split=False)
        if model.has_shared_gate:
            self._project(rows, {"shared_expert_gate": Projection(1, model.hidden)}, None)
            self._run("sigmoid_gate", elements=rows * model.hidden)
        self._experts(self._dispatch(layer))

    def _dispatch(self, layer: int) -> Traffic:
        c = self.c
        load = self._routing.load(c, self._step, layer, self.batches.real, self._place(layer))
        traffic = Traffic(
            self.model, load, self.batches.tokens // self.grid.tensor, self.batches.real,
            number_bytes=self.number_bytes, capacity_factor=c.capacity_factor, redundant=c.redundant_experts,
            dispatch_dtype=c.dispatch_dtype,
        )  # fmt: skip
        declare = DISPATCHERS[c.dispatch].traffic
        assert declare, "a Scenario refuses the dispatchers that declare no traffic"
        declare(traffic)
        self._part.dense.call(_OPERATORS_OF_ROUTING)
        self._part.dense.stall()
        if self.grid.expert > 1:
            as_deepep = transfers.runs_as_deepep(c, self.hardware)
            if as_deepep:  # whose kernels pack and add up what travels, and keep none of it
                traffic.permuted_rows = traffic.kept_rows = traffic.expert_rows
            forward, backward = transfers.dispatch_calls(traffic, self.ranks, as_deepep=as_deepep)
            self._part.forward += forward
            self._part.backward += backward
            self._part.dense.call(len(forward))
        if c.dispatch_dtype:  # once where tokens enter the block, and once for each row that is sent
            rows = self.own_tokens + self.ranks.on_every_stage(traffic.copies.sum(axis=1))
            for kernel in ("quantise", "dequantise"):
                self._run(kernel, elements=rows * self.model.hidden)
        return traffic

    def _place(self, layer: int) -> Placement | None:
        if self._placement is None:
            return None
        placement = Placement(self._placement[self.model.moe_layers.index(layer)], self.grid.expert)
        if self.c.redundant_experts:
            self._part.copy_pairs = np.zeros((placement.ranks, placement.ranks), np.int64)
            np.add.at(self._part.copy_pairs, tuple(placement.alike().T // placement.held), 1)
        return placement

    def _experts(self, traffic: Traffic) -> None:
        hidden = self.model.hidden
        width = self.model.expert_width
        cost = self._part.experts
        rows = self.ranks.on_every_stage(traffic.expert_rows)
        permuted_rows = self.ranks.on_every_stage(traffic.permuted_rows)
        kept_rows = self.ranks.on_every_stage(traffic.kept_rows)
        self._part.padding_rows = self.ranks.on_every_stage(traffic.padding_rows)
        self._hold(3 * traffic.held * hidden * width, "split", reduce_over="replicas")
        stack = {"rows": rows, "trained": not self.c.lora, "matrices": traffic.held}
        self.run("linear", cost, inputs=hidden, outputs=2 * width, **stack)
        self.run("swiglu", cost, elements=rows * width)
        self.run("linear", cost, inputs=width, outputs=hidden, **stack)
        self.run("moe_permute", cost, elements=permuted_rows * hidden)
        cost.keep(kept_rows * hidden)
        for name, (outputs, inputs, _) in self.model.mlp_projections(width, routed=True).items():
            if self.c.lora_experts and name in self.c.lora_target_modules:
                parameters = traffic.held * (inputs + outputs) * self.c.lora_rank
                self._hold(parameters, "split", adapter=True, reduce_over="replicas")
                self._adapter(rows, inputs, outputs, traffic.held)

    def _head(self) -> None:
        model = self.model
        words = self._share(model.vocab)
        self._begin(self.ranks.stage == self.grid.pipeline - 1)
        self._norm(self.targets if self._targets_only else self.residual_tokens)
        self._enter_split_block()
        if model.tied:  # the first stage has it already, as the embedding
            self._hold(np.where(self.ranks.stage == 0, 0, words * model.hidden), "split", reduce_over="ends")
        else:
            self._hold(words * model.hidden, "split")

        gathers_logits = self._is_split and not self.c.tensor_parallel_output
        self._run(
            "head",
            # To gather logits, `parallel.tensor` projects only the targets, even when the head is not fused.
            tokens=self.targets if gathers_logits else self.tokens,
            targets=self.targets,
            hidden=model.hidden,
            words=words,
            logits=self.targets * (model.vocab if gathers_logits else words),
            trained=not self.c.lora,
        )
        self._part.dense.call(_OPERATORS_OF_THE_LOSS)
        widest_shard = math.ceil(model.vocab / self.grid.tensor)
        target_bytes = widest_shard * self.number_bytes if gathers_logits else _HEAD_SUMMARY_BYTES
        self._cross("all_gather", None, self.targets * target_bytes)

    def _pipe(self, towards: Literal[1, -1]) -> None:
        """The border with the next stage, or the previous: activations cross it one way, and gradients the other."""
        neighbour_stage = self.ranks.stage + towards
        goes_round = (neighbour_stage < 0) | (neighbour_stage == self.grid.pipeline)
        self._begin(np.where(goes_round, self.grid.virtual - 1, self.grid.virtual))
        part = self._part
        sending, receiving = (part.forward, part.backward) if towards == 1 else (part.backward, part.forward)
        partial = self._is_split and self.c.partial_send_recv
        size = (self.own_tokens if partial else self.residual_tokens) * (self.model.hidden * self.number_bytes)
        neighbour = self.ranks.neighbours(towards)
        sending.append(Call("pipeline", "send", neighbour, size, self.batch_count))
        receiving.append(Call("pipeline", "recv", neighbour, 0, self.batch_count))
        if partial:
            receiving.append(Call("tensor", "all_gather", self.ranks.group("tensor"), size, self.batch_count))
