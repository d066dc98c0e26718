"""One timing round: the runs are built afresh, warmed up, and timed on their first batches."""

import random
import statistics
import threading
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from workbench import protocol
from workbench.errors import RunError
from workbench.machine import free_memory_bytes
from workbench.results.rounds import Round
from workbench.results.run import PHASES, RunRecord
from workbench.results.timing import Timing
from workbench.runner import pool as pools
from workbench.runner.collector import Collector
from workbench.runner.launch import Launch
from workbench.runner.plan import IDLE_RANK_BYTES
from workbench.runner.prepared import PreparedRun

BATCHES = 3
"""A round times the first so many steps of the schedule."""
MEMORY_SHARE = 0.8
"""Of the free memory, what resident runs may take."""


class Entrant(NamedTuple):
    prepared: PreparedRun
    record: RunRecord  # of its training


class EntrantError(Exception):
    """A run failed, and its round with it."""

    def __init__(self, entrant: Entrant, cause: RunError, log: str) -> None:
        self.entrant = entrant
        self.cause = cause
        self.log = log


def steps_of(run: PreparedRun, passes: int) -> list[int]:
    """The steps that a round times. Warm-up takes one more."""
    return passes * list(range(1, min(BATCHES, run.schedule.steps) + 1))


def fit_together(entrants: Collection[Entrant]) -> bool:
    """Whether memory holds them all at once, going by their peaks in training. Other hosts are taken to be like this.

    Only the ranks know a GPU's memory, so there a round has to try.
    """
    on_cpu = [entrant for entrant in entrants if entrant.prepared.config.device == "cpu"]
    launches = {Launch.of(entrant.prepared.config) for entrant in on_cpu}
    needed = sum(launch.ranks * IDLE_RANK_BYTES / (len(launch.hosts) or 1) for launch in launches)
    for prepared, record in on_cpu:
        own = sum(max(peak - IDLE_RANK_BYTES, 0) for peak in record.peak_memory)
        needed += own / len(prepared.config.hosts or [None])
    return needed <= MEMORY_SHARE * free_memory_bytes()


def time_round(
    entrants: Sequence[Entrant], stop: threading.Event, before_step: Callable[[Entrant], None],
    *, resident: bool, passes: int, sequential: bool,
) -> Round:  # fmt: skip
    """`resident` runs are all built first, and then take each step in turn. Others are timed one after another.

    Each takes its batches `passes` times. Every order is shuffled. `before_step` may raise, to give the round up.
    """
    began = time.monotonic()
    shuffled = random.sample(entrants, len(entrants))
    timings: dict[str, Timing] = {}
    for group in [shuffled] if resident else [[entrant] for entrant in shuffled]:
        try:
            timings |= _time_together(group, passes, stop, before_step)
        finally:
            pools.release_residents()
    return Round(
        id=f"{time.time_ns()}-{uuid.uuid4().hex[:6]}",
        timings=timings,
        resident=resident,
        sequential=sequential,
        seconds=time.monotonic() - began,
    )


def _time_together(
    group: Sequence[Entrant], passes: int, stop: threading.Event, before_step: Callable[[Entrant], None]
) -> dict[str, Timing]:
    collectors = [Collector(entrant.prepared) for entrant in group]
    steps = [steps_of(entrant.prepared, passes) for entrant in group]

    def send(slot: int, job: protocol.Build | protocol.TimeStep) -> None:
        before_step(group[slot])
        try:
            collectors[slot].follow(job, stop)
        except RunError as error:
            raise EntrantError(group[slot], error, collectors[slot].log) from error

    for slot, entrant in enumerate(group):
        send(slot, entrant.prepared.resident(slot))
    for turn in range(max(map(len, steps))):
        for slot in random.sample(range(len(group)), len(group)):
            if turn < len(steps[slot]):
                send(slot, protocol.TimeStep(slot, steps[slot][turn]))
    return {entrant.record.id: _timing(collector) for entrant, collector in zip(group, collectors, strict=True)}


def _timing(collector: Collector) -> Timing:
    """Without the first step, which is warm-up."""
    steps = collector.tables["steps"][1:]
    phases = collector.tables["phases"][collector.run.config.ranks :]  # a step has a row for each rank
    return Timing(
        seconds=[step["seconds"] for step in steps],
        tokens=[step["tokens"] for step in steps],
        phases={name: statistics.fmean(row[name] for row in phases) for name in (*PHASES, "hidden")},
    )
