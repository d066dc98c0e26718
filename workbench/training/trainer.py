"""One rank's policy, reference and optimizer, and the DPO step that they take together."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import paddle
from paddle import Tensor

from workbench.arrays import Array
from workbench.catalog.architecture import Architecture
from workbench.config import Config
from workbench.data.batches import Batch
from workbench.data.schedule import micro_batches
from workbench.data.tokens import Example
from workbench.model import ops
from workbench.model.decoder import Decoder
from workbench.model.layers import weights_of
from workbench.model.lora import Adapters, adapters_off
from workbench.parallel import tape as tapes
from workbench.parallel.apply import build_decoder
from workbench.parallel.communicator import Communicator, Label
from workbench.parallel.pipeline import Pipe, one_forward_one_backward
from workbench.parallel.tape import Pass, Tape
from workbench.rules import needs_reference
from workbench.training.objective import Objective, Responses
from workbench.training.optimizer import Optimizer
from workbench.training.parameters import Reader, load_frozen, make_buckets
from workbench.training.routing import RouterWatch


@dataclasses.dataclass
class Step:
    """A step's pairs as this rank sees them. The per-token arrays are filled where it scores."""

    examples: Sequence[Example]
    batches: list[list[Batch]]  # [micro-batch][half]
    responses: Responses
    policy: Array
    reference: Array
    loss: float = 0.0  # this rank's share

    @property
    def pairs(self) -> list[int]:
        """Those in this rank's batches."""
        return [pair for halves in self.batches for batch in halves for pair in batch.pairs]


class Trainer:
    def __init__(
        self, c: Config, model: Architecture, comm: Communicator, read: Reader, *, trains: bool = True
    ) -> None:
        """Unless it `trains`, it holds the policy's weights and nothing else."""
        self.config = c
        self.comm = comm
        self.ops = ops.select(c)
        self.objective = Objective(c)
        self.routers = RouterWatch(c, model, comm)
        self.pipe = Pipe(comm, c, model.hidden)
        self.pairs_passes = c.overlap == "paired"
        scale = (c.lora_alpha or 0) / c.lora_rank
        adapters = Adapters(c.lora_rank, scale, c.lora_target_modules, c.lora_experts) if c.lora else None

        def after_backward(layer: int) -> None:
            self.optimizer.after_backward(layer)  # which is made below, from the decoder's weights

        def build() -> Decoder:
            return build_decoder(self.ops, model, c, comm, adapters, self.routers, after_backward)

        self.policy = build()
        own_reference = trains and needs_reference(c) and not (c.lora or c.precompute_reference)
        self.reference = build() if own_reference else self.policy
        trained = [weight for weight in weights_of(self.policy) if weight.trainable and trains]
        buckets = make_buckets(trained, comm, sharded=c.sharding == "stage1", dtype=c.dtype)
        self.optimizer: Optimizer = Optimizer(buckets, self.ops, c, comm)
        for bucket in self.optimizer.buckets:
            bucket.load(read)
        for weight in weights_of(self.policy):
            if weight.value is None:
                load_frozen(weight, read, c.dtype)
        if own_reference:
            self.update_reference()
        # The last stage holds the scores, and its tensor ranks all hold the same ones.
        self.is_reporting_rank = self.policy.last and comm["tensor"].index == 0

    def update_reference(self) -> None:
        for copy, weight in zip(weights_of(self.reference), weights_of(self.policy), strict=True):
            copy.value = weight.value.detach().clone()

    def lay_out(self, examples: Sequence[Example]) -> Step:
        responses = Responses(examples)
        batches = micro_batches(examples, self.config, self.comm["data"].index)
        return Step(examples, batches, responses, *np.zeros((2, responses.size), np.float32))

    def _forward(self, model: Decoder, batch: Batch, finish: Callable[[Batch, Tensor], None]) -> None:
        """One batch through this stage. On the last stage, `finish` gets the head's result."""
        y = model(batch, None if model.first else self.pipe.take(batch))
        tapes.let_earlier_passes_end()  # a loss needs the reference's scores, and the next stage takes them in order
        if not model.last:
            self.pipe.pass_on(y)
        elif batch.pairs:
            finish(batch, y)

    def _scoring(self, step: Step, micro: int, pass_name: str, scores: Array, *, reference: bool) -> list[Pass]:
        """The passes that fill a micro-batch's part of `scores`, as `score` returns them."""

        def keep(batch: Batch, head: Tensor) -> None:
            label, lse, peak = head.numpy().T
            scores[:, step.responses.tokens(batch.pairs)] = label - lse, label >= peak

        def run(batch: Batch) -> None:
            with paddle.no_grad(), adapters_off() if reference else contextlib.nullcontext():
                self._forward(self.reference if reference else self.policy, batch, keep)

        phase = "reference" if reference else "forward"
        batches = step.batches[micro]
        return [Pass(phase, Tape(self.comm, pass_name), functools.partial(run, batch)) for batch in batches]

    def score(self, step: Step, pass_name: str, *, reference: bool) -> Array:
        """[2, tokens] for this rank's pairs: log-probabilities, and whether the label was the top choice."""
        scores = np.zeros((2, step.responses.size), np.float32)
        for micro in range(len(step.batches)):
            tapes.interleave(self._scoring(step, micro, pass_name, scores, reference=reference))
        return scores

    def gather(self, own: Array) -> Array:
        """Per-token values of all the step's pairs, on every rank."""
        self.pipe.flush()
        counted = own if self.is_reporting_rank else np.zeros_like(own)
        return self.comm["world"].all_reduce(paddle.to_tensor(counted), Label("metrics")).wait().numpy()

    def backpropagate(self, step: Step, number: int, cached_reference: Array | None) -> None:
        """Leaves the whole step's gradient in the buckets."""
        c = self.config
        stages = self.comm["pipeline"]
        reference_scores, policy_scores = np.zeros((2, 2, step.responses.size), np.float32)
        step.reference = reference_scores[0] if cached_reference is None else cached_reference

        # The reference's passes, by micro-batch. They come first, unless they are to run beside the policy's.
        partners = collections.defaultdict[int, list[Pass]](list)
        for micro in range(c.micro_batches) if cached_reference is None and needs_reference(c) else ():
            partners[micro] = self._scoring(step, micro, "reference", reference_scores, reference=True)
            if not self.pairs_passes:
                tapes.interleave(partners.pop(micro))

        dropout_seed = c.seed << 32 | number  # a different one for every seed and step
        with_dropout = functools.partial(dataclasses.replace, dropout=c.hidden_dropout, dropout_seed=dropout_seed)
        step.batches = [[with_dropout(batch) for batch in halves] for halves in step.batches]
        if self.objective.coupled:  # every batch's loss needs all the pairs' scores, so they come first
            for micro in range(c.micro_batches):
                scoring = self._scoring(step, micro, "other", policy_scores, reference=False)
                tapes.interleave(partners.pop(micro, []) + scoring)
            with self.comm.phase("forward"):
                step.policy = self.gather(policy_scores[0])
                step.reference = self.gather(step.reference) if cached_reference is None else step.reference

        recorded = [[Tape(self.comm, "forward") for _ in halves] for halves in step.batches]
        for turn in one_forward_one_backward(stages.index, stages.size, c.micro_batches, paired=self.pairs_passes):
            passes = []
            if turn.forward is not None:
                passes += partners.pop(turn.forward, [])
                passes += self._training(step, step.batches[turn.forward], recorded[turn.forward])
            if turn.backward is not None:
                passes += self._backward(recorded[turn.backward])
            tapes.interleave(passes)
        with self.comm.phase("backward"):
            self.pipe.flush()
            self.optimizer.finish_reduction()

    def _training(self, step: Step, halves: list[Batch], recorded: list[Tape]) -> list[Pass]:
        add_loss = functools.partial(self._add_loss, step)
        return [
            Pass("forward", tape, functools.partial(self._forward, self.policy, batch, add_loss))
            for batch, tape in zip(halves, recorded, strict=True)
        ]

    def _backward(self, recorded: list[Tape]) -> list[Pass]:
        return [
            Pass("backward", tape, functools.partial(tape.backward, hold_back=self.pairs_passes)) for tape in recorded
        ]

    def _add_loss(self, step: Step, batch: Batch, head: Tensor) -> None:
        label, lse, _ = head.unbind(1)
        policy = label - lse
        own = step.responses.tokens(batch.pairs)
        if self.objective.coupled:
            # The whole step's loss, from the scores that came first. Adding a zero lets it reach this batch's graph.
            everyone = range(len(step.examples))
            whole = paddle.index_add(paddle.to_tensor(step.policy), paddle.to_tensor(own), 0, policy - policy.detach())
            loss = self.objective.loss(step.responses, everyone, whole, step.reference)
            step.loss += float(loss) * len(batch.pairs) / len(everyone)
        else:
            loss = self.objective.loss(step.responses, batch.pairs, policy, step.reference[own])
            step.policy[own] = policy.numpy()
            step.loss += float(loss)
        tapes.current().add_loss(loss)
