"""The weights in their buckets, and the transfers that keep those equal on all ranks. Arrays are by rank."""

import collections
import dataclasses
from collections.abc import Iterator

import numpy as np

from workbench.arrays import Array
from workbench.catalog.cost import Amount
from workbench.config import Config
from workbench.forecasting.parts import BucketKey, Part
from workbench.forecasting.ranks import Group
from workbench.forecasting.transfers import Call, Splits, all_reduce_bytes
from workbench.forecasting.walk import Walk


@dataclasses.dataclass(frozen=True)
class Bucket:
    """As `training.flat` makes them: each layer's matrices go alone, and all the rest together."""

    key: BucketKey
    parameters: Array
    part: Part | None  # the layers that each have such a bucket, or None for one outside the layers
    group: Group
    shards: int
    is_trained: bool

    @property
    def count(self) -> Array:
        return self.part.count if self.part else self._present

    @property
    def _present(self) -> Array:
        return np.where(self.parameters > 0, 1, 0)

    @property
    def own_size(self) -> Array:
        return -(-self.parameters // self.shards)  # rounded up

    @property
    def size(self) -> Array:
        return self.own_size * self.shards

    def gathering(self, c: Config, times: int = 1) -> Call:
        size = times * self.own_size * c.number_bytes
        return Call("parameters", "all_gather", self.group, size, times * self._present)

    def reductions(self, walk: Walk) -> Iterator[Call]:
        """A step's, in one layer."""
        c = walk.c
        times = c.micro_batches if self.part and self.shards > 1 and c.sharding_stage >= 2 else 1
        if self.part and self.key.reduce_over == "replicas" and self.part.copy_pairs is not None:
            experts = walk.ranks.group("expert")
            splits = Splits(self.part.copy_pairs, experts)
            expert_bytes = 4 * self.parameters * experts.size // (walk.model.experts + c.redundant_experts)
            yield Call("gradients", "all_to_all", experts, times * expert_bytes, times, splits, self.group.size > 1)
        if self.shards > 1:
            yield Call("gradients", "reduce_scatter", self.group, times * 4 * self.own_size, times * self._present)
        else:
            size = all_reduce_bytes(4 * self.parameters, self.group)
            yield Call("gradients", "all_reduce", self.group, size, self._present)


def buckets_of(walk: Walk) -> Iterator[Bucket]:
    def bucket(key: BucketKey, parameters: Amount, part: Part | None, is_trained: bool) -> Bucket:
        group = walk.ranks.group(key.reduce_over)
        shards = group.size if walk.c.sharding_stage >= (1 if is_trained else 3) else 1
        return Bucket(key, np.broadcast_to(parameters, len(walk.ranks)), part, group, shards, is_trained)

    for is_trained in (True, False):
        outside: dict[BucketKey, Amount] = collections.defaultdict(int)
        for part in walk.parts:
            for key, parameters in (part.trained if is_trained else part.frozen).items():
                if part.layers and key.matrices:
                    yield bucket(key, parameters, part, is_trained)
                else:
                    outside[key] += parameters * part.count
        yield from (bucket(key, parameters, None, is_trained) for key, parameters in outside.items())
