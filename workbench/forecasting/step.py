"""Puts the parts together as `training.trainer` does, into one step's transfers, time and memory."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from workbench import registry
from workbench.data.batches import Array
from workbench.forecasting.hardware import Hardware
from workbench.forecasting.parts import OPERATORS, UPDATES, WEIGHTS, Part, Walk
from workbench.forecasting.traffic import Call, reductions
from workbench.results.run import PURPOSES
from workbench.rules import needs_reference

_PHASE = {"other": "forward", "recompute": "backward"}
"""Of the passes that are not a phase themselves."""


@dataclasses.dataclass(frozen=True)
class Booked:
    """A call in one pass, in each of a part's layers. Seconds are for one layer."""

    call: Call
    pass_name: str
    layers: list[int]
    count: Array
    exposed: Array
    hidden: Array


class Step:
    """`phases` and `memory` hold arrays over the ranks."""

    def __init__(self, walk: Walk, hardware: Hardware) -> None:
        self.walk, self.hardware, self.c = walk, hardware, walk.c
        c, self._everyone = walk.c, np.ones(walk.c.ranks, np.int64)
        self._prices = hardware.rates_for(c.dtype, c.threads or 1).prices()
        self._coupled = any(registry.LOSSES[name].coupled for name in c.losses)
        self._reference = needs_reference(c) and not c.precompute_reference
        # Uneven or empty micro-batches count as fewer of the largest.
        micro = walk.batches.tokens.reshape(-1, c.micro_batches, 1 + c.dual_batch_overlap).sum(axis=2)
        self._micro_batches = np.tile(micro.sum(axis=1) / micro.max(axis=1), walk.grid.pipeline)

        self.booked: list[Booked] = []
        self.work: dict[str, Any] = collections.defaultdict(float)  # phase -> [kind of work, ranks]
        self._elapsed: dict[str, Any] = collections.defaultdict(float)  # phase -> compute, transfers and waiting
        self._idle_link: Any = 0.0  # compute in backward that has no transfer behind it yet
        for part in walk.parts:
            self._run(part)
        self._update()

        training = self._elapsed["forward"] + self._elapsed["backward"]
        passes = self._slowest(self._elapsed["reference"] + training)
        fill = self._slowest(training / self._micro_batches)
        self.bubble = float(fill.sum() - fill[passes.argmax()])
        busy = passes.max() + self.bubble + self._elapsed["optimizer"].max()
        self.seconds = float(busy * (1 + hardware.jitter * (c.ranks > 1)))

    def _slowest(self, seconds: Array) -> Array:
        """Of each stage."""
        return seconds.reshape(self.walk.grid.pipeline, -1).max(axis=1)

    def _in_step(self, seconds: Array) -> Array:
        """The ranks of an expert group meet before and after their experts, so the slowest sets the pace."""
        ranks = self.walk.grid.expert
        return seconds.reshape(2, -1, ranks).max(axis=2).repeat(ranks, axis=1)

    def _timed(self, calls: list[Call]) -> list[tuple[Call, Array, Array]]:
        return [(call, *call.seconds(self.c, self.hardware)) for call in calls if call.group.size > 1]

    def _book(self, timed: list[tuple[Call, Array, Array]], name: str, part: Part | None, hidden: Any = 0.0) -> Any:
        """`hidden` is the share of what could be hidden that is. Returns the exposed seconds."""
        layers, count = (part.layers, part.count) if part else ([-1], self._everyone)
        rows = [Booked(call, name, layers, count, whole - can * hidden, can * hidden) for call, whole, can in timed]
        self.booked += rows
        return count * sum(row.exposed for row in rows)

    def _run(self, part: Part) -> None:
        c, walk, inside = self.c, self.walk, part.layers != [-1]
        forward = ["other"] * self._coupled + ["forward"] + ["recompute"] * (c.recompute and inside)
        both, balance = [self._timed(calls) for calls in part.calls], []
        if c.router_aux_loss_coef and part.layers[0] in walk.model.moe_layers:
            size = walk.total(8 * (walk.batches.pairs + 1) * walk.model.experts // walk.grid.tensor)
            balance = self._timed([Call("routing", "all_reduce", walk.group("tensor"), size, walk.calls)])
        for direction, names in enumerate([forward, ["backward"], ["reference"] * self._reference]):
            compute, timed = self._in_step(self._prices @ part.work[direction]), both[direction % 2]
            work, hidden, share = part.count * part.work[direction].sum(axis=0), 0.0, 0.0
            if c.dual_batch_overlap and timed:  # half the transfers meet the other half's attention, half its experts
                hideable = sum(can for _, _, can in timed)
                hidden = np.minimum(hideable / 2, compute).sum(axis=0)
                share = hidden / np.maximum(hideable, 1e-30)
            seconds = part.count * compute.sum(axis=0)
            for name in names:
                phase = _PHASE.get(name, name)
                extra = balance if name in ("forward", "recompute") else []
                self.work[phase] += work
                self._elapsed[phase] += seconds + self._book(timed + extra, name, part, share)
                if phase == "backward" and inside:
                    self._idle_link += seconds - part.count * hidden

    def _buckets(self) -> Iterator[tuple[Part | None, Any, Array]]:
        """Each layer's matrices go alone, and all the rest together at the end."""
        rest: dict[Any, Any] = collections.defaultdict(int)
        for part in self.walk.parts:
            for key, elements in part.trained.items():
                if part.layers != [-1] and key[2]:
                    yield part, self.walk.group(key[0]), elements * self._everyone
                else:
                    rest[key] += elements * part.count
        for key, elements in rest.items():
            yield None, self.walk.group(key[0]), elements

    def _update(self) -> None:
        c, walk, sharded = self.c, self.walk, self.c.sharding == "stage1"
        work, timed = np.zeros((OPERATORS + 1, c.ranks)), []
        self._trained: Any = 0
        for part, group, elements in self._buckets():
            count = part.count if part else elements > 0
            self._trained += count * elements
            work[UPDATES] += count * elements / (group.size if sharded else 1)
            work[OPERATORS] += count
            timed += [(part, row) for row in self._timed(list(reductions(group, elements, sharded)))]
        self._moments = 8 * work[UPDATES]
        work[UPDATES] *= 1 if c.use_fused_adamw else 3  # the plain one takes several passes
        if walk.item < 4:  # narrow gradients are widened after each micro-batch, and weights narrowed at the end
            work[WEIGHTS] += self._trained * 10
            self.work["backward"][WEIGHTS] += (widening := self._trained * 20.0 * c.micro_batches)
            self._elapsed["backward"] += widening * self._prices[WEIGHTS]
        self.work["optimizer"], elapsed = work, self._prices @ work

        # A layer's gradients leave after its last backward, and travel behind that of the layers before it.
        layers = sum(part.count for part in walk.parts if part.layers != [-1])
        early = sum(part.count * can for part, (call, _, can) in timed if part and call.purpose == "gradients")
        behind = np.minimum(early, self._idle_link / self._micro_batches) * (layers - 1) / layers
        for part, row in timed:
            gradients = row[0].purpose == "gradients"
            share = behind / np.maximum(early, 1e-30) if part and gradients else 0.0
            elapsed = elapsed + self._book([row], "backward" if gradients else "other", part, share)
        scores = 4 * int(walk.pairs.lengths[:, 1:].sum())
        sizes = [8] + [scores] * self._coupled * (2 - c.precompute_reference)  # the norm; a coupled loss's scores
        metrics = [Call("metrics", "all_reduce", walk.group("world"), 2 * size // c.ranks, 1) for size in sizes]
        self._elapsed["optimizer"] = elapsed + self._book(self._timed(metrics), "other", None)

    @functools.cached_property
    def phases(self) -> dict[str, Array]:
        """Waiting is for slower ranks and for the pipeline: whatever is left of the step."""
        none = np.zeros(self.c.ranks)
        found = {"reference": none} | {name: self._prices @ work for name, work in self.work.items()}
        found["communication"] = sum((row.count * row.exposed for row in self.booked), none)
        found["waiting"] = np.maximum(self.seconds - sum(found.values()), 0)
        return found | {"hidden": sum((row.count * row.hidden for row in self.booked), none)}

    @functools.cached_property
    def sent(self) -> dict[str, Array]:
        """Bytes by purpose, over all ranks: inside nodes, and between them."""
        totals: dict[str, Any] = collections.defaultdict(float)
        for row in self.booked:
            totals[row.call.purpose] += (row.call.sent * row.count).sum(axis=1)
        return {purpose: totals[purpose] for purpose in PURPOSES if purpose in totals}

    @functools.cached_property
    def memory(self) -> dict[str, Array]:
        c, walk, trained = self.c, self.walk, self._trained
        narrow = walk.item % 4  # a second copy, beside the float32 masters
        frozen = sum(part.count * part.frozen for part in walk.parts)
        in_flight = np.minimum((walk.grid.pipeline - walk.stage) / self._micro_batches, 1)
        kept = [part.count * part.kept for part in walk.parts if not c.recompute or part.layers == [-1]]
        activations = sum(kept) * in_flight
        if c.recompute:  # each layer's input, and one layer in full
            layers = [part for part in walk.parts if part.layers != [-1]]
            inputs = sum(part.count for part in layers) * walk.between * (walk.model.hidden * walk.item)
            largest = np.max([(part.count > 0) * part.kept for part in layers], axis=0)
            activations = activations + inputs * in_flight + largest / self._micro_batches
        return {
            "weights": trained * (4 + narrow) + frozen * walk.item,
            "gradients": trained * (4 + narrow),
            "optimizer": self._moments,
            "reference": trained * walk.item * (self._reference and not c.lora),
            "activations": activations * self.hardware.activation_factor,
            "runtime": self._everyone * self.hardware.idle_bytes,
        }

    @property
    def peak_memory(self) -> Array:
        return np.sum(list(self.memory.values()), axis=0)

    @property
    def memory_limit(self) -> float:
        """Of a rank. On CPUs, those of a host share its memory."""
        sharing = per_node if (per_node := self.c.ranks_per_node or 1) > 1 else self.c.ranks_per_host
        return self.hardware.memory_bytes / (sharing if self.hardware.device == "cpu" else 1)

    @property
    def fits(self) -> bool:
        return bool(self.peak_memory.max() <= self.memory_limit)


def fullest(steps: Iterable[Step]) -> Step:
    """The one that decides whether a configuration fits."""
    return max(steps, key=lambda step: step.peak_memory.max())
