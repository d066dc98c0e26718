"""AdamW over buckets: gradient reduction behind backward, one global norm, and the rate's schedule."""

import collections
import math

import paddle

from workbench.config import Config
from workbench.data.schedule import halves
from workbench.model.ops import Ops
from workbench.parallel.communicator import Communicator, Label, Pending
from workbench.training.flat import OUTSIDE
from workbench.training.parameters import Bucket
from workbench_kernels.adamw import Slot


def learning_rate(c: Config, step: int, steps: int) -> float:
    """The rate of a step counted from 1. As in PaddleNLP and transformers, warm-up starts at 0."""
    assert c.learning_rate is not None
    done = step - 1
    if done < c.warmup_steps:
        return c.learning_rate * done / c.warmup_steps
    progress = (done - c.warmup_steps) / max(1, steps - c.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return c.learning_rate * factors[c.lr_scheduler_type]


def _wait_for(transfers: list[Pending]) -> None:
    while transfers:
        transfers.pop(0).wait()


class Optimizer:
    def __init__(self, buckets: list[Bucket], ops: Ops, c: Config, comm: Communicator) -> None:
        self.buckets = buckets
        self.ops = ops
        self.config = c
        self.comm = comm
        self._buckets_of = collections.defaultdict[int, list[Bucket]](list)  # by layer
        for bucket in buckets:
            self._buckets_of[bucket.flat.layer].append(bucket)
        self._batches_through = collections.Counter[int]()  # backward, by layer
        self._reductions: list[Pending] = []
        self._scatterings: list[Pending] = []  # of gradients that are whole only until then

    def before_backward(self, layer: int) -> None:
        for bucket in self._buckets_of[layer]:
            if bucket.gradient_shard:
                bucket.gradient_shard.open()

    def after_backward(self, layer: int) -> None:
        """Once the step's last batch has left a layer, its gradients travel while backward goes on.

        Those that are sharded do so after each micro-batch.
        """
        self._batches_through[layer] += 1
        micro_batches, in_the_middle = divmod(self._batches_through[layer], halves(self.config))
        if not in_the_middle:
            self._reduce(layer, is_last=micro_batches == self.config.micro_batches)

    def finish_reduction(self) -> None:
        self._reduce(OUTSIDE, is_last=True)
        self._batches_through.clear()
        _wait_for(self._scatterings)
        _wait_for(self._reductions)

    def _reduce(self, layer: int, *, is_last: bool) -> None:
        _wait_for(self._scatterings)  # the previous layer's, so that no more than two are whole at a time
        for bucket in self._buckets_of[layer]:
            if bucket.gradient_shard:
                self._scatterings.append(bucket.start_reduction())
            elif is_last:
                self._reductions.append(bucket.start_reduction())
        if any(pending.in_flight for pending in self._reductions + self._scatterings):
            self.comm.keep_moving()

    def slots(self) -> list[Slot]:
        """Views of what this rank updates, one for each bucket."""

        def slot(bucket: Bucket) -> Slot:
            decay = self.config.weight_decay if bucket.decays else 0.0
            first_moment, second_moment = bucket.moments
            return Slot(bucket.master, bucket.gradient, first_moment, second_moment, decay)

        return [slot(bucket) for bucket in self.buckets]

    def update(self, step: int, rate: float) -> float:
        """Returns the gradient norm before clipping."""

        def global_norm(squares: list[float]) -> float:
            by_bucket = zip(squares, self.buckets, strict=True)
            own = sum((square - bucket.redundant_square()) / bucket.replicas for square, bucket in by_bucket)
            total = self.comm["world"].all_reduce(paddle.full([1], own, "float64"), Label("metrics")).wait()
            return math.sqrt(float(total))

        norm = self.ops.adamw(self.slots(), step, rate, self.config.max_grad_norm, global_norm)
        _wait_for([bucket.start_publishing() for bucket in self.buckets])
        return norm
