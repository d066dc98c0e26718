"""The terms in which `walk` describes the decoder: operations, weights and crossings of the tensor group.

Every count is an array over the ranks, summed over a step's batches.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

import numpy as np

from workbench.arrays import Array
from workbench.catalog.architecture import Architecture, Projection
from workbench.catalog.cost import Amount, Cost, Work
from workbench.catalog.kernels import KERNELS
from workbench.config import Config, kernel_choice
from workbench.forecasting.batches import Batches
from workbench.forecasting.hardware import Hardware
from workbench.forecasting.parts import BucketKey, Part, Recomputed
from workbench.forecasting.ranks import Ranks
from workbench.forecasting.transfers import Call
from workbench.topology.grid import Axis

Split = Literal["outputs", "inputs"] | None
"""Which side of a projection the tensor group splits."""

Holding = Literal["split", "summed", "same"]
"""How the ranks of a tensor group hold a weight: a part each; whole, with gradients to be summed; or all alike."""


class Tally:
    """Adds up `parts`, one after another."""

    def __init__(self, c: Config, model: Architecture, hardware: Hardware, ranks: Ranks, batches: Batches) -> None:
        self.c = c
        self.model = model
        self.hardware = hardware
        self.rates = hardware.rates_for(c.dtype, c.threads or 1)
        self.ranks = ranks
        self.grid = ranks.grid
        self.number_bytes = c.number_bytes
        self.batches = batches
        self.batch_count = batches.tokens.shape[1]
        self.parts: list[Part] = []
        self._is_split = self.grid.tensor > 1

        # Rows of the activations, by rank.
        self.tokens = self.over_batches(batches.tokens)  # in attention and dense MLPs
        self.own_tokens = self.tokens // self.grid.tensor  # this tensor rank's slice of those
        self.residual_tokens = self.own_tokens if c.sequence_parallel else self.tokens  # between the blocks
        self.targets = self.over_batches(batches.targets)  # that predict a response

    def over_batches(self, values: Array) -> Array:
        """[ranks]: sums `values` [ranks of a stage, batches] over the batches, and repeats that for every stage."""
        return self.ranks.on_every_stage(values.sum(axis=1))

    def new_cost(self) -> Cost:
        return Cost(self.number_bytes, self.batch_count, self.c.device, self.rates.shapes)

    def run(self, kernel: str, cost: Cost, **sizes: Any) -> None:
        """Adds an operation of the catalog to `cost`, fused or not as the Config has it."""
        KERNELS[kernel].cost(cost, bool(kernel_choice(self.c, kernel)), **sizes)

    # ---- Adding to the current part

    @property
    def _part(self) -> Part:
        return self.parts[-1]

    def _begin(self, count: Array, layers: list[int] | None = None) -> None:
        costs = self.new_cost(), self.new_cost(), self.new_cost()
        self.parts.append(Part(layers or [], count.astype(np.int64), *costs))

    def _run(self, kernel: str, **sizes: Any) -> None:
        self.run(kernel, self._part.dense, **sizes)

    def _share(self, size: int) -> Amount:
        """Each rank's part of something that the tensor group splits, as `topology.grid.share` cuts it."""
        if not self._is_split:
            return size
        parts = self.grid.tensor
        if size % parts == 0:
            return size // parts
        index = self.ranks.numbers % parts
        return size * (index + 1) // parts - size * index // parts

    def _hold(
        self, parameters: Amount, holding: Holding, *, matrix: bool = True, adapter: bool = False,
        reduce_over: Axis = "data",
    ) -> None:  # fmt: skip
        held = self._part.frozen if self.c.lora and not adapter else self._part.trained
        if self._is_split and holding == "summed":
            reduce_over = "stage"
        held[BucketKey(reduce_over, self._is_split and holding != "same", matrix)] += parameters

    @contextlib.contextmanager
    def _recomputable(self, granularity: str, input_elements: Amount) -> Iterator[None]:
        """What is added inside it is run again in backward, if that is the Config's `recompute_granularity`."""
        if not (self.c.recompute and self.c.recompute_granularity == granularity):
            yield
            return
        part = self._part

        def dense_work() -> dict[Work, Amount]:
            return {kind: part.dense.forward[kind] + part.adapters.forward[kind] for kind in get_args(Work)}

        work_before = dense_work()
        calls_before = len(part.forward)
        kept_before = part.kept_bytes
        yield
        made = part.kept_bytes - kept_before
        part.recomputed = Recomputed(
            dense={kind: amount - work_before[kind] for kind, amount in dense_work().items()},
            experts=part.experts.forward if granularity == "full" else {},
            calls=part.forward[calls_before:],
            made_bytes=made,
            freed_bytes=made - input_elements * part.dense.element_bytes,
        )

    def _cross(self, forward: str | None, backward: str | None, size: Amount = None) -> None:
        """A collective over the tensor group in each direction. `size` is by default one slice of the activations."""
        if not self._is_split:
            return
        if size is None:
            size = self.own_tokens * (self.model.hidden * self.number_bytes)
        for calls, op in ((self._part.forward, forward), (self._part.backward, backward)):
            if op:
                sent = 2 * size if op == "all_reduce" else size  # which is a reduce-scatter and an all-gather
                calls.append(Call("tensor", op, self.ranks.group("tensor"), sent, self.batch_count))
        # Staging a transfer copies its tensor. Whatever the `size`, that is costed as one copy of the activations.
        elements = self.residual_tokens * self.model.hidden
        self._part.dense.stream(2 * elements, fused=True, kept=elements)

    def _enter_split_block(self) -> None:
        if self.c.sequence_parallel:
            self._cross("all_gather", "reduce_scatter")
        else:
            self._cross(None, "all_reduce")

    def _leave_split_block(self) -> None:
        if self.c.sequence_parallel:
            self._cross("reduce_scatter", "all_gather")
        else:
            self._cross("all_reduce", None)

    def _norm(self, rows: Array) -> None:
        self._run("rms_norm", elements=rows * self.model.hidden)
        self._hold(self.model.hidden, "summed" if self.c.sequence_parallel else "same", matrix=False)

    def _project(
        self, rows: Array, projections: Mapping[str, Projection], split: Split, *, joined: bool = True
    ) -> None:
        """Projections of one input, by name. If they are `joined`, they are one product."""
        _, inputs, bias = next(iter(projections.values()))
        own_inputs = self._share(inputs) if split == "inputs" else inputs
        own_outputs = {
            name: self._share(outputs) if split == "outputs" else outputs for name, (outputs, *_) in projections.items()
        }
        for width in [sum(own_outputs.values())] if joined else own_outputs.values():
            self._run("linear", rows=rows, inputs=own_inputs, outputs=width, trained=not self.c.lora)
            self._hold(own_inputs * width, "split" if split else "summed")
            if bias:
                self._hold(width, "split" if split == "outputs" else "summed", matrix=False)
        for name, width in own_outputs.items():
            if self.c.lora and name in self.c.lora_target_modules:
                self._hold(own_inputs * self.c.lora_rank, "split" if split == "inputs" else "summed", adapter=True)
                self._hold(width * self.c.lora_rank, "split" if split == "outputs" else "summed", adapter=True)
                self._adapter(rows, own_inputs, width)

    def _adapter(self, rows: Array, inputs: Amount, outputs: Amount, matrices: int = 1) -> None:
        rank = self.c.lora_rank
        cost = self._part.adapters
        self.run("linear", cost, rows=rows, inputs=inputs, outputs=rank, trained=True, matrices=matrices)
        self.run("linear", cost, rows=rows, inputs=rank, outputs=outputs, trained=True, matrices=matrices)
        # Adding its result to the projection's. A sum's gradient passes straight on.
        cost.add("activation_bytes", 3 * rows * outputs * cost.element_bytes, backward_times=0)
        cost.add("operators", self.batch_count, backward_times=0)

    def _rearrange(self, elements: Amount) -> None:
        """A plain operator that copies so many elements."""
        self._part.dense.stream(2 * elements, fused=True)
