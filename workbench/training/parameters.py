"""Allocates a decoder's weights. The trainable ones lie in flat buckets, which are reduced and updated whole."""

import paddle
from paddle import Tensor

from workbench.config import Config
from workbench.model.weights import Weight
from workbench.parallel.communicator import Communicator, Label, Pending, size_in_bytes
from workbench.training.copies import Copies
from workbench.training.flat import Flat, Reader, fill, flats_of
from workbench.training.memory import Buffers
from workbench.training.shards import GradientShard, WeightShard
from workbench_kernels._bfloat16 import narrow_into
from workbench_kernels._gradients import add_up_in


class Bucket:
    """Trained weights. `master`, `gradient` and the `moments` are float32, and cover what this rank updates."""

    def __init__(self, flat: Flat, comm: Communicator, c: Config, buffers: Buffers) -> None:
        first = flat.weights[0]
        self.flat = flat
        self.decays = len(first.shape) > 1
        stage = c.sharding_stage if flat.sharded else 0

        # The ranks that update the same elements: all of the group unless it shards them, and all of the tensor group
        # unless their gradients differ. One of them counts in fingerprints and writes checkpoints.
        tensor = comm["tensor"]
        self.replicas = (1 if flat.sharded else flat.group.size) * (1 if first.distinct else tensor.size)
        self.is_first_replica = (flat.sharded or flat.group.index == 0) and (first.distinct or tensor.index == 0)

        # What the model computes with: all of it, or in stage 3 this rank's share.
        self.weight_shard = WeightShard(flat, c.dtype, buffers) if stage == 3 else None
        if self.weight_shard:
            self.values = self._own_values = self.weight_shard.own
        else:
            self.values = paddle.zeros([flat.size], c.dtype)
            self._own_values = self.values[flat.own]
            for weight, value in zip(flat.weights, flat.views(self.values), strict=True):
                weight.value = value
        for weight in flat.weights:
            weight.value.stop_gradient = False
        self.has_own_master = c.dtype != "float32"
        self.master = paddle.zeros([flat.own_size], "float32") if self.has_own_master else self._own_values
        self.moments = [paddle.zeros([flat.own_size], "float32") for _ in range(2)]

        # Likewise the gradients, from stage 2.
        self.gradient_shard = GradientShard(flat, buffers) if stage >= 2 else None
        if self.gradient_shard:
            self.gradients = self.gradient = self.gradient_shard.own
        else:
            self.gradients = paddle.zeros([flat.size], "float32")
            self.gradient = self.gradients[flat.own]
            for weight, total in zip(flat.weights, flat.views(self.gradients), strict=True):
                add_up_in(weight.value, total)

        self._copies = None
        if first.placement and first.placement.is_redundant.any():
            self._copies = Copies(flat.weights, first.placement, comm["expert"])

    def load(self, read: Reader) -> None:
        if self.has_own_master:
            self.flat.load(self.master, read)
        self.flat.load(self.values, read)

    def start_reduction(self) -> Pending:
        group = self.flat.group
        label = Label("gradients", "backward", self.flat.layer)
        if self._copies:
            summing = self._copies.start_summing(label)
            if group.size == 1:
                return summing
            summing.wait()
        if self.gradient_shard:
            return self.gradient_shard.start_reduction(label)
        if self.flat.sharded:
            return group.reduce_scatter(self.gradients, label, out=self.gradient)
        return group.all_reduce(self.gradients, label)

    def redundant_square(self) -> float:
        """The part of the gradient's sum of squares that other copies of the same experts have too."""
        spans = [fragment.span for fragment in self.flat.fragments() if fragment.is_redundant] if self._copies else []
        return sum(float(paddle._C_ops.squared_l2_norm(self.gradient[span])) for span in spans)

    def start_publishing(self) -> Pending:
        """After a change to `master`: passes it on to the model, on every rank that keeps these weights whole."""
        if self.has_own_master:
            narrow_into(self.master, self._own_values)
        if self.weight_shard or not self.flat.sharded:
            return Pending(self.values)
        if not self.gradient_shard:
            self.gradients.zero_()  # the optimizer has cleared only this rank's share
        label = Label("parameters", layer=self.flat.layer)
        return self.flat.group.all_gather(self._own_values.clone(), label, out=self.values)


class Parameters:
    """The memory of one decoder's `weights`. Unless it `trains`, all are frozen."""

    def __init__(self, weights: list[Weight], comm: Communicator, c: Config, buffers: Buffers, *, trains: bool) -> None:
        self._dtype = c.dtype
        self.buckets: list[Bucket] = []
        self.shards: list[WeightShard] = []  # in stage 3, in one order whether it trains or not
        self._frozen_shards: list[WeightShard] = []
        for trainable in (True, False):
            alike = [weight for weight in weights if weight.trainable == trainable and not weight.dtype]
            for flat in flats_of(alike, comm, sharded=c.sharding_stage > 0):
                if trainable and trains:
                    self.buckets.append(Bucket(flat, comm, c, buffers))
                    self.shards += filter(None, [self.buckets[-1].weight_shard])
                elif c.sharding_stage == 3 and flat.sharded:
                    self._frozen_shards.append(WeightShard(flat, c.dtype, buffers))
                    self.shards.append(self._frozen_shards[-1])
        self._weights = weights
        self._whole_and_frozen = [weight for weight in weights if weight.value is None]

    def load(self, read: Reader) -> None:
        for bucket in self.buckets:
            bucket.load(read)
        self.load_frozen(read, only_trainable=False)

    def load_frozen(self, read: Reader, *, only_trainable: bool) -> None:
        for shard in self._frozen_shards:
            if shard.flat.weights[0].trainable or not only_trainable:
                shard.flat.load(shard.own, read)
        for weight in self._whole_and_frozen:
            if weight.trainable or not only_trainable:
                flat = paddle.empty([weight.size], weight.dtype or self._dtype)
                for piece, at in weight.offsets():
                    fill(flat[at : at + piece.size], read(piece))
                weight.value = flat.reshape(weight.shape)

    def copy_from(self, other: "Parameters") -> None:
        """For frozen ones, from those of a decoder that is built alike."""
        for shard, source in zip(self.shards, other.shards, strict=True):
            paddle.assign(source.own, output=shard.own)
        sources = dict(zip(self._weights, other._weights, strict=True))
        for weight in self._whole_and_frozen:
            weight.value = sources[weight].value.detach().clone()

    def part_like(self, bucket: Bucket, other: "Parameters") -> Tensor:
        """The values here of what this rank updates in a bucket of the `other`'s, in float32."""
        if bucket.weight_shard:
            return self.shards[other.shards.index(bucket.weight_shard)].own.astype("float32")
        own = dict(zip(other._weights, self._weights, strict=True))
        whole = paddle.concat([own[weight].value.flatten().astype("float32") for weight in bucket.flat.weights])
        return whole[bucket.flat.own]

    def bytes_by_kind(self) -> dict[str, int]:
        """That stay allocated from step to step."""
        weights = [shard.own for shard in self._frozen_shards] + [weight.value for weight in self._whole_and_frozen]
        weights += [bucket.values for bucket in self.buckets]
        weights += [bucket.master for bucket in self.buckets if bucket.has_own_master]
        kinds = {
            "weights": weights,
            "gradients": [bucket.gradients for bucket in self.buckets],
            "optimizer": [moment for bucket in self.buckets for moment in bucket.moments],
        }
        return {kind: sum(map(size_in_bytes, tensors)) for kind, tensors in kinds.items()}
