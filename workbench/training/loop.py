"""The training loop, its timed replay, and scoring. Each tells the notebook what happens as it goes."""

import itertools
import math

import numpy as np
import paddle

from workbench.data.batches import Array
from workbench.data.schedule import Schedule
from workbench.rules import needs_reference
from workbench.training import checkpoint, fingerprint
from workbench.training.objective import Responses
from workbench.training.operators import OperatorClock
from workbench.training.optimizer import learning_rate
from workbench.training.tasks import Task
from workbench.training.trainer import Trainer


def parity_steps(task: Task, first: int, steps: int) -> list[int]:
    """The first two steps that change the weights."""
    updating = (step for step in range(first, steps + 1) if learning_rate(task.config, step, steps))
    return list(itertools.islice(updating, 2))


class _Loop:
    def __init__(self, task: Task, trains: bool = True) -> None:
        self.task, self.config, self.comm = task, task.config, task.comm
        self.schedule = Schedule.from_arrays(task.job.arrays, task.config.pairs_per_step)
        self.responses = Responses(self.schedule.examples)
        self.trainer = Trainer(task.config, task.model, task.comm, task.reader(), trains)
        self.cached: Array | None = task.job.arrays.get("reference")  # for every example's response tokens
        task.emit("started", implementations=self.trainer.ops.implementations)
        if trains and self.config.precompute_reference and self.comm.agree(self.cached is None):
            self.cached = self.score(np.arange(len(self.schedule.examples)), reference=True)[0]
            self.report("precompute", 0, reference=self.cached)

    def score(self, indices: Array, *, reference: bool) -> Array:
        """[2, tokens], on every rank."""
        steps = (
            self.trainer.lay_out([self.schedule.examples[i] for i in chunk]) for chunk in self.schedule.chunks(indices)
        )
        return np.concatenate(
            [self.trainer.gather(self.trainer.score(s, "other", reference=reference)) for s in steps], axis=1
        )

    def report(self, during: str, step: int, loss: float | None = None, **arrays: Array) -> None:
        """What happened between steps. The arrays are the same on every rank, so one sends them."""
        sent = arrays if self.comm.rank == 0 else {}
        self.task.emit("between", sent, during=during, step=step, loss=loss, transfers=self.task.ledger())

    def cached_for(self, indices: Array) -> Array | None:
        return None if self.cached is None else self.cached[self.responses.tokens(indices)]

    def fingerprint(self, name: str, *, gradients: bool) -> None:
        if (how := self.task.job["fingerprints"].get(name)) is not None:
            found = fingerprint.of_buckets(self.trainer.optimizer.buckets, gradients=gradients, exact=how == "whole")
            self.task.emit("fingerprint", found, name=name)

    def step(self, number: int, parity: int | None = None) -> float:
        """One timed step; returns its gradient norm. With `parity` (1 or 2), the clock stops for fingerprints."""
        trainer, comm, indices = self.trainer, self.comm, self.schedule.step(number)
        step = trainer.lay_out([self.schedule.examples[i] for i in indices])
        cached, rate = self.cached_for(indices), learning_rate(self.config, number, self.schedule.steps)
        trainer.routers.begin(len(indices), note_ties=parity is not None)
        trainer.phases, windows = [], []

        comm.agree()
        start = comm.clock()
        # Before this step and not after the last, or an evaluation in between would find margins of 0.
        if (every := self.config.ref_model_update_steps) and (number - 1) % every == 0:
            with trainer.phase("reference"):
                trainer.update_reference()
        trainer.backpropagate(step, number, cached)
        if parity:
            windows.append((start, comm.clock()))
            self.fingerprint(f"gradient {parity}", gradients=True)
            self.fingerprint(f"weights {parity}", gradients=False)
            comm.agree()
            start = comm.clock()
        with trainer.phase("optimizer"):
            norm = trainer.optimizer.update(number, rate)
        windows.append((start, comm.clock()))

        scores = {"policy": step.policy, "reference": step.reference} if trainer.reports else {}
        self.task.emit(
            "step", scores | trainer.routers.arrays(),
            step=number, windows=windows, phases=trainer.phases, transfers=self.task.ledger(),
            loss=step.loss * trainer.reports, balance_loss=trainer.routers.balance_loss, grad_norm=norm,
            learning_rate=rate, counts=trainer.routers.counts, parity=parity,
            pairs=[pair for halves in step.batches for batch in halves for pair in batch.pairs] * trainer.reports,
        )  # fmt: skip
        return norm

    def evaluate(self, number: int) -> None:
        held_out = self.schedule.held_out
        policy, correct = self.score(held_out, reference=False)
        reference = self.cached_for(held_out)
        if reference is None:
            wanted = needs_reference(self.config)
            reference = self.score(held_out, reference=True)[0] if wanted else np.zeros_like(policy)
        whole = Responses([self.schedule.examples[i] for i in held_out])
        loss = self.trainer.objective.loss(whole, range(len(held_out)), paddle.to_tensor(policy), reference)
        self.report("evaluation", number, float(loss), policy=policy, reference=reference, correct=correct)

    def time_operators(self) -> None:
        """One more step, after everything has been saved, with a clock around each kernel."""
        clock, indices = OperatorClock(self.trainer.ops, self.comm), self.schedule.step(1)
        step = self.trainer.lay_out([self.schedule.examples[i] for i in indices])
        self.comm.agree()
        with clock:
            self.trainer.backpropagate(step, 1, self.cached_for(indices))
            self.trainer.optimizer.update(self.schedule.steps + 1, 0.0)
        self.task.emit("operators", seconds=clock.seconds())


def train(task: Task) -> None:
    loop, c = _Loop(task), task.config
    done, last = 0, loop.schedule.steps
    if task.job["resume"]:
        done = checkpoint.restore(task, loop.trainer)
        loop.report("checkpoint", done)
    compared = parity_steps(task, done + 1, last)
    for number in range(done + 1, last + 1):
        if not math.isfinite(loop.step(number, compared.index(number) + 1 if number in compared else None)):
            return  # the norm is the same on all ranks, and the notebook names the step
        if compared == [number]:  # a run of one update
            loop.fingerprint("weights 2", gradients=False)
        stopping = bool(c.save_steps and task.comm.agree(task.stop.is_set()))
        if c.save_steps and (stopping or number == last or number % c.save_steps == 0):
            checkpoint.save(task, loop.trainer, number)
            loop.report("checkpoint", number)
        if stopping and number < last:
            return
        if len(loop.schedule.held_out) and (number == last or (c.eval_steps and number % c.eval_steps == 0)):
            loop.evaluate(number)
    if c.profile_operators:
        loop.time_operators()


def replay(task: Task) -> None:
    """A timing round: the job's steps from fresh weights, and nothing else."""
    loop = _Loop(task)
    for number in task.job["steps"]:
        loop.step(number)


def score(task: Task) -> None:
    loop = _Loop(task, trains=False)
    loop.report("score", 0, policy=loop.score(loop.schedule.order, reference=False)[0])
