"""What each rank holds at a step's peak, by kind. Arrays are by rank."""

import functools

import numpy as np

from workbench.arrays import Array
from workbench.catalog.cost import Amount
from workbench.forecasting.state import Bucket, buckets_of
from workbench.forecasting.walk import Walk
from workbench.results.run import MEMORY_KINDS
from workbench.rules import needs_reference
from workbench.topology.grid import extra_forwards


class Footprint:
    """A step's memory alone, which takes a fraction as long to model as its time."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.hardware = walk.hardware
        self.c = c = walk.c
        self._buckets = list(buckets_of(walk))
        self._runs_reference = needs_reference(c) and not c.precompute_reference
        self._has_own_reference = self._runs_reference and not c.lora

        # How many times the largest micro-batch goes into the step: `c.micro_batches` if all are equal, else fewer.
        # Dividing a step's time or memory by it gives the largest one's.
        tokens = walk.batches.tokens.reshape(len(walk.batches.tokens), c.micro_batches, -1).sum(axis=2)
        self._effective_micro_batches = walk.ranks.on_every_stage(tokens.sum(axis=1) / tokens.max(axis=1))

    @functools.cached_property
    def memory(self) -> dict[str, Array]:
        """Bytes by kind, at the peak."""
        activations = _activation_bytes(self.walk, self._effective_micro_batches)
        found = _state_bytes(self.walk, self._buckets, has_own_reference=self._has_own_reference)
        found |= {"activations": activations * self.hardware.activation_factor, "runtime": self.hardware.idle_bytes}
        return {kind: np.broadcast_to(found[kind], len(self.walk.ranks)) for kind in (*MEMORY_KINDS, "runtime")}

    @property
    def peak_memory(self) -> Array:
        return np.sum(list(self.memory.values()), axis=0)

    @property
    def memory_limit(self) -> float:
        """Bytes, of one rank. On CPUs, the ranks of a machine share its memory.

        A machine is a node if `ranks_per_node` describes a cluster. Otherwise the ranks are spread over `hosts`, or
        all are on this one.
        """
        if self.hardware.device != "cpu":
            return self.hardware.memory_bytes
        per_node = self.c.ranks_per_node or 1
        return self.hardware.memory_bytes / (per_node if per_node > 1 else self.c.ranks_per_host)

    @property
    def fits(self) -> bool:
        return bool(self.peak_memory.max() <= self.memory_limit)

    @property
    def state_fits(self) -> bool:
        """Whether all but the activations does."""
        return bool((self.peak_memory - self.memory["activations"]).max() <= self.memory_limit)


def _state_bytes(walk: Walk, buckets: list[Bucket], *, has_own_reference: bool) -> dict[str, Amount]:
    """Of all but the activations, as `training.parameters` allocates it."""
    c = walk.c

    def held(sharded_from_stage: int, *, trained: bool = True) -> Amount:
        is_sharded = c.sharding_stage >= sharded_from_stage
        own = [bucket for bucket in buckets if bucket.is_trained == trained]
        return sum(bucket.count * (bucket.own_size if is_sharded else bucket.size) for bucket in own)

    masters = 0 if c.dtype == "float32" else 4 * held(1)
    return {
        "weights": (held(3) + held(3, trained=False)) * c.number_bytes + masters,
        "reference": held(3) * c.number_bytes if has_own_reference else 0,
        "gradients": 4 * held(2),  # always float32
        "optimizer": 2 * 4 * held(1),  # two float32 moments
        "buffers": _buffer_bytes(walk, buckets, has_own_reference),
    }


def _buffer_bytes(walk: Walk, buckets: list[Bucket], has_own_reference: bool) -> Amount:
    """What lies outside the layers is whole throughout a step, and beside it two layers are."""
    c = walk.c

    def whole(bucket: Bucket, models: int) -> Amount:
        gradient = 4 if bucket.is_trained and c.sharding_stage >= 2 else 0
        weights = models * c.number_bytes if c.sharding_stage == 3 else 0
        return (gradient + weights) * bucket.size * np.minimum(bucket.count, 1) if bucket.shards > 1 else 0

    models = 2 if has_own_reference and c.overlap == "paired" else 1  # or the reference is done before backward
    outside = sum(whole(bucket, models) for bucket in buckets if not bucket.part)
    largest_layer: Amount = 0
    for part in walk.parts:
        largest_layer = np.maximum(largest_layer, sum(whole(bucket, 1) for bucket in buckets if bucket.part is part))
    return outside + 2 * largest_layer


def _activation_bytes(walk: Walk, micro_batches: Array) -> Array:
    """`micro_batches` is how many times the largest one goes into the step."""
    grid = walk.grid
    ahead = np.array([extra_forwards(stage, grid.pipeline, grid.virtual) for stage in range(grid.pipeline)])
    in_flight = np.minimum((ahead[walk.ranks.stage] + 1) / grid.virtual / micro_batches, 1)  # as a share of the step
    kept = sum(part.count * (part.kept_bytes - part.recomputed.freed_bytes) for part in walk.parts)
    made_again = np.max([np.where(part.count > 0, part.recomputed.made_bytes, 0) for part in walk.parts], axis=0)
    return kept * in_flight + made_again / micro_batches
