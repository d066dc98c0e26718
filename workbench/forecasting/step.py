"""Puts the parts together as `training.trainer` does, into one step's transfers, time and memory.

A step is the slowest stage's passes, plus the time that fills the pipeline, plus the optimizer. Arrays are by rank.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from workbench.arrays import Array
from workbench.catalog.cost import Amount, Work
from workbench.catalog.losses import LOSSES
from workbench.config import kernel_choice
from workbench.forecasting.memory import Footprint
from workbench.forecasting.parts import Part
from workbench.forecasting.ranks import Sides
from workbench.forecasting.transfers import Call, Timed, all_reduce_bytes, with_durations
from workbench.forecasting.walk import Walk
from workbench.results.run import PURPOSES

_OTHER_PASS = "other"
"""The ledger's label for all outside the named passes: a coupled loss's scoring, gathering parameters, and metrics."""

_PHASE_OF_PASS = {
    "reference": "reference",
    _OTHER_PASS: "forward",  # the policy's scores, which a coupled loss needs before the real forward
    "forward": "forward",
    "recompute": "backward",
    "backward": "backward",
}
# Under bfloat16, bytes moved for each trained parameter.
_WIDENING_BYTES = 6 + 12  # after each batch, unless it is made in float32: cast its gradient, and add that to the total
_NARROWING_BYTES = 6 + 4  # after the update: cast the master weight, and copy it to the model's


@dataclasses.dataclass(frozen=True)
class Booked:
    """A call in one pass, in each of a part's layers. Seconds are for one layer."""

    call: Call
    pass_name: str
    layers: list[int]  # empty outside the layers
    count: Array  # how often each rank makes it
    exposed: Array
    hidden: Array


class _Done(NamedTuple):
    """Work that each rank does `count` times in a phase."""

    phase: str
    count: Amount
    work: Mapping[Work, Amount]


def _share_of(part: Amount, whole: Amount) -> Amount:
    return part / np.maximum(whole, 1e-30)


class Step(Footprint):
    """One modelled step: its `seconds`, the pipeline's `bubble_seconds` among them, and its `booked` transfers."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk)
        hardware = walk.hardware
        c = walk.c
        self.booked: list[Booked] = []
        self._is_coupled = any(LOSSES[name].coupled for name in c.losses)
        self._done: list[_Done] = []
        self._nothing = np.zeros(len(walk.ranks))
        self._elapsed: dict[str, Amount] = collections.defaultdict(float)  # by phase, with transfers and waiting
        self._free_backward: Amount = 0.0  # seconds of the layers' backward that hide no transfer yet

        for part in walk.parts:
            self._add_passes(part)
        self._add_update()
        self._add_reductions()
        self._add_gatherings()
        self._add_metrics()

        # With 1F1B, the slowest stage is busy throughout, and each other stage adds one micro-batch's time in one chunk.
        training = self._elapsed["forward"] + self._elapsed["backward"]
        stage_seconds = self._slowest_of_each_stage(self._elapsed["reference"] + training)
        if c.overlap == "paired" and not self._is_coupled:  # the reference goes through the pipeline with each forward
            training = training + self._elapsed["reference"]
        micro_batch_seconds = self._slowest_of_each_stage(training / self._effective_micro_batches / walk.grid.virtual)
        self.bubble_seconds = float(micro_batch_seconds.sum() - micro_batch_seconds[stage_seconds.argmax()])
        busy = stage_seconds.max() + self.bubble_seconds + self._elapsed["optimizer"].max()
        self.seconds = float(busy * (1 + hardware.jitter) if c.ranks > 1 else busy)

    def _slowest_of_each_stage(self, seconds: Array) -> Array:
        return seconds.reshape(self.walk.grid.pipeline, -1).max(axis=1)

    def _compute_seconds(self, *works: Mapping[Work, Amount]) -> Array:
        return sum((self.walk.rates.seconds(work) for work in works), self._nothing)

    def _in_lockstep(self, seconds: Array) -> Array:
        """The ranks of an expert group meet before and after their experts, so the slowest sets the pace."""
        ranks = self.walk.grid.expert
        return seconds.reshape(-1, ranks).max(axis=1).repeat(ranks)

    def _timed(self, calls: Iterable[Call]) -> Timed:
        return with_durations([call for call in calls if call.group.size > 1], self.c, self.hardware)

    def _book(self, timed: Timed, pass_name: str, part: Part | None = None, hidden_share: Amount = 0.0) -> Amount:
        """`hidden_share` of what could be hidden is hidden. Returns the exposed seconds, over all the part's layers."""
        layers = part.layers if part else []
        count = part.count if part else np.ones(len(self.walk.ranks), np.int64)
        exposed: Amount = 0.0
        for call, duration in timed:
            hidden = duration.hideable * hidden_share
            self.booked.append(Booked(call, pass_name, layers, count, duration.seconds - hidden, hidden))
            exposed = exposed + self.booked[-1].exposed
        return count * exposed

    # ---- Forward and backward

    def _add_passes(self, part: Part) -> None:
        forward = self._timed(part.forward)
        balance = self._timed(self._balance_calls(part))
        policy = [part.dense.forward, part.adapters.forward]
        if self._is_coupled:
            self._add_pass(_OTHER_PASS, part, policy, part.experts.forward, forward)
        self._add_pass("forward", part, policy, part.experts.forward, forward + balance)
        if self.c.recompute and part.layers:
            again = part.recomputed
            calls = self._timed(again.calls) + (balance if self.c.recompute_granularity == "full" else [])
            self._add_pass("recompute", part, [again.dense], again.experts, calls)
        backward = self._timed(part.backward)
        self._add_pass("backward", part, [part.dense.backward, part.adapters.backward], part.experts.backward, backward)
        if self._runs_reference:
            self._add_pass("reference", part, [part.dense.forward], part.experts.forward, forward)

    def _balance_calls(self, part: Part) -> list[Call]:
        """The balance loss sums each pair's load on each expert over the tensor group, and waits for that at once."""
        walk = self.walk
        if not (self.c.router_aux_loss_coef and part.layers and part.layers[0] in walk.model.moe_layers):
            return []
        rows = walk.batches.pairs + 1  # `training.routing` adds a spare row, so that the tensor is never empty
        load_bytes = 4 * rows * walk.model.experts  # float32
        group = walk.ranks.group("tensor")
        size = walk.over_batches(all_reduce_bytes(load_bytes, group))
        return [Call("routing", "all_reduce", group, size, walk.batch_count, blocks=True)]

    def _add_pass(
        self, name: str, part: Part, dense: Sequence[Mapping[Work, Amount]], experts: Mapping[Work, Amount],
        timed: Timed,
    ) -> None:  # fmt: skip
        phase = _PHASE_OF_PASS[name]
        self._done += [_Done(phase, part.count, work) for work in (*dense, experts)]
        dense_seconds = self._in_lockstep(self._compute_seconds(*dense))
        expert_seconds = self._in_lockstep(self._compute_seconds(experts))
        hideable = sum(duration.hideable for _, duration in timed)
        hidden = self._hidden(name, part, hideable, dense_seconds, expert_seconds)
        exposed = self._book(timed, name, part, _share_of(hidden, hideable))
        compute = part.count * (dense_seconds + expert_seconds)
        if self.c.sharding_stage == 3 and name != "recompute":  # which uses what is gathered for backward
            gathering_exposed, gathering_hidden = self._gather(name, part, dense_seconds + expert_seconds - hidden)
            exposed = exposed + gathering_exposed
            hidden = hidden + gathering_hidden
        self._elapsed[phase] += compute + exposed
        if phase == "backward" and part.layers:
            self._free_backward += compute - part.count * hidden

    def _gather(self, name: str, part: Part, free_seconds: Array) -> tuple[Amount, Amount]:
        """Each layer's weights but a chunk's first travel behind the layer before. Returns as `_book`, and as `_hidden`."""
        buckets = (bucket for bucket in self._buckets if bucket.part is part)
        timed = self._timed(bucket.gathering(self.c, self.walk.batch_count) for bucket in buckets)
        hideable = sum(duration.hideable for _, duration in timed)
        chunks = self.walk.grid.pipeline * self.walk.grid.virtual
        hidden = np.minimum(hideable, np.maximum(free_seconds, 0)) * (1 - chunks / self.walk.model.layers)
        return self._book(timed, name, part, _share_of(hidden, hideable)), hidden

    def _hidden(self, name: str, part: Part, hideable: Amount, dense_seconds: Array, expert_seconds: Array) -> Amount:
        """The seconds of a pass's transfers that overlap hides, in one layer."""

        def behind(dense: Amount, experts: Amount) -> Amount:
            """Dispatch and combine are about equal. One meets work of the dense part, and one work of the experts."""
            return np.minimum(hideable / 2, dense) + np.minimum(hideable / 2, experts)

        if self.c.overlap == "halves":
            return behind(dense_seconds, expert_seconds)
        if self.c.overlap == "none":
            return 0.0

        def seconds(*works: Mapping[Work, Amount]) -> Array:
            return self._in_lockstep(self._compute_seconds(*works))

        forward = np.array([seconds(part.dense.forward), seconds(part.experts.forward)])
        first_forward = _OTHER_PASS if self._is_coupled else "forward"  # which is the reference's partner
        always = np.zeros_like(forward)  # [dense and experts, ranks] that runs beside every micro-batch's pass
        if name in ("reference", first_forward) and self._runs_reference:
            always = forward
        elif _PHASE_OF_PASS[name] == "backward":
            held_back = part.dense.deferrable_flops + part.adapters.deferrable_flops, part.experts.deferrable_flops
            passes = 2 if part.recomputed.experts else 1  # which share that work
            always = np.array([seconds({"matrix_flops": flops / passes}) for flops in held_back])
        # Without a pipeline, every backward but the last also meets the next forward.
        meets_another = self.walk.grid.pipeline == 1 and not (self._is_coupled and name in ("reference", _OTHER_PASS))
        share = 1 - 1 / self.c.micro_batches if meets_another else 0.0
        return share * behind(*(always + forward)) + (1 - share) * behind(*always)

    # ---- The optimizer

    def _add_update(self) -> None:
        cost = self.walk.new_cost()
        buckets = [bucket for bucket in self._buckets if bucket.is_trained]
        trained = sum(bucket.count * bucket.parameters for bucket in buckets)
        updated = sum(bucket.count * bucket.own_size for bucket in buckets)
        cost.add("operators", sum(bucket.count for bucket in buckets), backward_times=0)
        self.walk.run("adamw", cost, parameters=updated)
        if self.c.dtype != "float32":
            cost.add("weight_bytes", updated * _NARROWING_BYTES, backward_times=0)
            if self.c.device == "gpu" or not kernel_choice(self.c, "linear"):
                self._add_compute("backward", {"weight_bytes": trained * _WIDENING_BYTES * self.walk.batch_count})
        self._add_compute("optimizer", cost.forward)
        if self.c.sharding_stage >= 2:  # each micro-batch clears whole gradients, and adds up its share of their sum
            whole = sum(bucket.count * bucket.size for bucket in buckets if bucket.shards > 1)
            self._add_compute("backward", {"weight_bytes": 2 * 4 * whole * self.c.micro_batches})

    def _add_compute(self, phase: str, work: Mapping[Work, Amount]) -> None:
        self._done.append(_Done(phase, 1, work))
        self._elapsed[phase] += self._compute_seconds(work)

    def _add_reductions(self) -> None:
        """A layer's gradients leave after its last backward, and travel behind that of the layers before it.

        The ledger has them under backward. What is not hidden is waited for just before the update, so that time goes
        to the optimizer, and a pipeline pays it once and not for each micro-batch.
        """
        timed = [
            (bucket.part, call, duration)
            for bucket in self._buckets
            if bucket.is_trained
            for call, duration in self._timed(bucket.reductions(self.walk))
        ]
        hideable = sum(part.count * duration.hideable for part, _, duration in timed if part)
        layers = sum(part.count for part in self.walk.parts if part.layers)
        behind = (
            self._free_backward if self.c.sharding_stage >= 2 else self._free_backward / self._effective_micro_batches
        )
        hidden = np.minimum(hideable, behind) * (layers - 1) / layers  # nothing comes after the first layer's
        for part, call, duration in timed:
            hidden_share = _share_of(hidden, hideable) if part else 0.0
            self._elapsed["optimizer"] += self._book([(call, duration)], "backward", part, hidden_share)

    def _add_gatherings(self) -> None:
        """Those made once a step: of all weights after the update, or in stage 3 of those outside the layers."""
        is_stage_3 = self.c.sharding_stage == 3
        times = 2 if is_stage_3 and self._has_own_reference else 1
        for bucket in self._buckets:
            if bucket.shards > 1 and not (is_stage_3 and bucket.part):
                timed = self._timed([bucket.gathering(self.c, times)])
                self._elapsed["optimizer"] += self._book(timed, _OTHER_PASS, bucket.part)

    def _add_metrics(self) -> None:
        """The gradient's norm, and the scores that a coupled loss gathers."""
        sizes = [8]  # one float64
        if self._is_coupled:
            score_bytes = 4 * int(self.walk.pairs.responses.sum())
            sizes.append(score_bytes)  # the policy's
            if not self.c.precompute_reference:
                sizes.append(score_bytes)  # the reference's
        world = self.walk.ranks.group("world")
        calls = [Call("metrics", "all_reduce", world, all_reduce_bytes(size, world), 1) for size in sizes]
        self._elapsed["optimizer"] += self._book(self._timed(calls), _OTHER_PASS)

    # ---- Results

    @functools.cached_property
    def work(self) -> dict[str, dict[Work, Array]]:
        """By phase and kind."""
        found: dict[str, dict[Work, Array]] = collections.defaultdict(dict)
        for phase, count, work in self._done:
            for kind, amount in work.items():
                found[phase][kind] = found[phase].get(kind, self._nothing) + count * amount
        return dict(found)

    @functools.cached_property
    def phases(self) -> dict[str, Array]:
        """Seconds. Waiting is for slower ranks and for the pipeline: whatever is left of the step."""
        nothing = self._nothing
        found = {"reference": nothing} | {phase: self._compute_seconds(work) for phase, work in self.work.items()}
        found["communication"] = sum((row.count * row.exposed for row in self.booked), nothing)
        found["waiting"] = np.maximum(self.seconds - sum(found.values()), 0)
        return found | {"hidden": sum((row.count * row.hidden for row in self.booked), nothing)}

    @functools.cached_property
    def sent(self) -> dict[str, Sides]:
        """Bytes by purpose, over all ranks."""
        totals: dict[str, Amount] = collections.defaultdict(float)
        for row in self.booked:
            totals[row.call.purpose] += np.array([(side * row.count).sum() for side in row.call.sent])
        return {purpose: Sides(*totals[purpose]) for purpose in PURPOSES if purpose in totals}


def fullest(steps: Iterable[Step]) -> Step:
    """The step with the highest peak of memory, which decides whether a configuration fits."""
    return max(steps, key=lambda step: step.peak_memory.max())
