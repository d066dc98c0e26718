"""Runs a plan: each configuration trains once, and then all are timed in shuffled rounds."""

import dataclasses
import random
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from workbench.errors import RunError, refuse
from workbench.files import digest, user_path
from workbench.results import store
from workbench.results.run import Run
from workbench.results.study import Round, Study
from workbench.runner import interrupts
from workbench.runner import pool as pools
from workbench.runner.collector import Collector
from workbench.runner.job import Job
from workbench.runner.launch import Launch
from workbench.runner.messages import Message
from workbench.runner.plan import Plan
from workbench.runner.record import record, round_timing

DEFAULT_ROUNDS = 12
FEWEST_ROUNDS = 5
TIMED_STEPS = 3
"""In a round, after one step of warm-up."""
_IN_A_ROUND = "in timing round"


@dataclasses.dataclass
class Progress:
    stage: str = "preparing"  # then training, timing, and finished or stopped
    current: int = 0  # index into the plan's runs
    round: int = 0
    done: int = 0  # steps, of training and of rounds alike
    total: int = 0
    seconds_left: float | None = None
    steps: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # of the run in training


def execute(
    job: Job,
    message: Message,
    collector: Collector,
    stop: threading.Event | None = None,
    patient: Callable[[], bool] = lambda: False,
) -> None:
    """Runs one job on warm ranks. Raises RunError or StoppedError; the log is left in the collector."""
    c = job.resolved.config
    with pools.turn:
        pool = pools.pool_for(Launch.of(c))
        try:
            for rank, event in pool.run(message, c.stall_seconds, stop or threading.Event(), patient=patient):
                collector.feed(rank, event)
        except BaseException:
            pool.close()
            raise
        finally:
            collector.log = pool.take_log()
            if "reference" in collector.scores:
                job.keep_reference(collector.scores["reference"])


class Experiment:
    """`run` blocks, and may be called from a thread; `stop` may be called from another.

    `listener(experiment, changed)` is called after every step, with `changed` true when `study` is new.
    """

    def __init__(
        self, plan: Plan, *, ablation: bool = True, fresh: bool = False,
        listener: Callable[["Experiment", bool], None] | None = None,
    ) -> None:  # fmt: skip
        self.plan, self.listener, self.fresh = plan, listener, fresh or not ablation
        first = plan.runs[0].config
        self.rounds = first.rounds if first.rounds is not None else DEFAULT_ROUNDS * ablation
        if 0 < self.rounds < FEWEST_ROUNDS:
            raise refuse("rounds", self.rounds, f"an interval needs at least {FEWEST_ROUNDS}; 0 skips them")
        name = f"{'study' if ablation else 'run'}-{digest([run.values() for run in plan.runs])[:8]}"
        self.folder = user_path(first.output_dir or f"runs/{name}").resolve()
        self.progress, self._insisted = Progress(), False
        self._runs: dict[int, Run] = {}
        self._rounds: list[Round] = []
        self._notices = [f"Not run, {changes}: {reason}" for changes, reason in plan.impossible]
        self._stop, self._began, self._reused = threading.Event(), time.time(), 0

    @property
    def study(self) -> Study:
        """What is finished so far."""
        runs = [run for _, run in sorted(self._runs.items())]
        return Study(runs, list(self._rounds), folder=self.folder, notices=list(self._notices))

    def stop(self) -> None:
        """With `save_steps`, the current step ends and is saved first, unless this is called again."""
        self._insisted = self._stop.is_set()
        self._stop.set()

    def run(self) -> Study:
        jobs = [Job(resolved) for resolved in self.plan.runs]  # all bad input is found before anything runs
        store.check_writable(self.folder)
        self.progress.total = sum(job.schedule.steps + self.rounds * len(_replayed(job)) for job in jobs)
        while not pools.turn.acquire(timeout=0.1):
            if self._stop.is_set():
                self._tell("stopped", changed=False)
                return self.study
        try:
            with interrupts.stopping(self.stop, f"what was finished is saved in {self.folder}"):
                self._carry_out(jobs)
        except KeyboardInterrupt:
            pools.shutdown()
            raise
        finally:
            pools.turn.release()
        return self.study

    def _carry_out(self, jobs: list[Job]) -> None:
        try:
            self._reuse(jobs)
            self._began = time.time()
            for index, job in enumerate(jobs):
                if index not in self._runs:
                    self._train(index, job)
            self._time(jobs)
            self.progress.done = self.progress.total
            self._tell("finished")
        except pools.StoppedError:
            pools.shutdown()
            self._tell("stopped")

    def _tell(self, stage: str, changed: bool = True) -> None:
        progress, fresh_steps = self.progress, self.progress.done - self._reused
        progress.stage = stage
        if fresh_steps > 1:
            progress.seconds_left = (time.time() - self._began) / fresh_steps * (progress.total - progress.done)
        if self.listener:
            self.listener(self, changed)

    def _reuse(self, jobs: list[Job]) -> None:
        """Continues an interrupted ablation: what its folder already holds is not run again."""
        if self.fresh:
            return
        keys = [job.key() for job in jobs]
        saved, finished = store.read_folder(self.folder, keys), {}
        for run in saved.runs:
            if (run.error or "").startswith(_IN_A_ROUND) and run.key in keys:  # its training need not be repeated
                store.write_run(self.folder, run := run.model_copy(update={"status": "ok", "error": None}))
            if run.status == "ok":
                finished[run.key] = run
        self._runs = {index: finished[key] for index, key in enumerate(keys) if key in finished}
        ids = {run.id for run in self._runs.values()}
        self._rounds = [entry for entry in saved.rounds if ids & entry.timings.keys()]
        self._notices += saved.notices
        if self._runs:
            self._notices.append(
                f"{len(self._runs)} finished run(s) were taken from {self.folder.name}, not run again."
            )
        self.progress.done = self._reused = sum(jobs[index].schedule.steps for index in self._runs)

    def _execute(self, index: int, job: Job, stage: str, message: Message) -> tuple[Collector, Exception | None]:
        def on_step(_: dict[str, Any]) -> None:
            self.progress.done += 1
            self._tell(stage, changed=False)

        if self._stop.is_set():
            raise pools.StoppedError
        collector = Collector(job, not job.resolved.config.hosts, on_step)
        self.progress.current = index
        if stage == "training":
            self.progress.steps = collector.tables["steps"]
        self._tell(stage, changed=False)
        try:
            saves = stage == "training" and bool(job.resolved.config.save_steps)
            execute(
                job,
                message,
                collector,
                self._stop,
                lambda: saves and bool(collector.tables["steps"]) and not self._insisted,
            )
        except (RunError, pools.StoppedError) as error:
            return collector, error
        return collector, None

    def _train(self, index: int, job: Job) -> None:
        run_id = store.name_run(job.key(), uuid.uuid4().hex[:6])
        message = job.message("train", checkpoints=str(self.folder / "checkpoints" / run_id))
        collector, error = self._execute(index, job, "training", message)
        steps = collector.tables["steps"]
        stopped = isinstance(error, pools.StoppedError) or (not error and steps[-1]["step"] < job.schedule.steps)
        if steps or not stopped:
            status = "stopped" if stopped else "failed" if error else "ok"
            effective = {"output_dir": str(self.folder), "rounds": self.rounds}
            run = record(run_id, job, collector, status, str(error or "") or None, [self._began, index], effective)
            self._runs[index] = run  # in hand even if the disk is full
            store.write_run(self.folder, run)
            self._tell("training")
        if stopped:
            raise pools.StoppedError

    def _time(self, jobs: list[Job]) -> None:
        """A round counts only if every run is in it, so that drift has hit them all alike."""
        timed = {index: run.id for index, run in self._runs.items() if run.status == "ok"}
        while timed and (complete := sum(set(timed.values()) <= r.timings.keys() for r in self._rounds)) < self.rounds:
            self.progress.round, timings = complete + 1, {}
            for index in random.sample(list(timed), len(timed)):
                message = jobs[index].message("replay", steps=_replayed(jobs[index]))
                collector, error = self._execute(index, jobs[index], "timing", message)
                if isinstance(error, pools.StoppedError):
                    raise error
                if error:
                    del timed[index]
                    self._fail(index, f"{_IN_A_ROUND} {complete + 1}, {error}", collector.log)
                else:
                    timings[timed[index]] = round_timing(collector)
            self._rounds.append(Round(id=f"{time.time_ns()}-{uuid.uuid4().hex[:6]}", timings=timings))
            store.write_round(self.folder, self._rounds[-1])
            self._tell("timing")

    def _fail(self, index: int, error: str, log: str) -> None:
        """A run that had trained keeps what it recorded, but is no one's baseline, and is timed again next time."""
        run = self._runs[index]
        self._runs[index] = run.model_copy(update={"status": "failed", "error": error, "log": run.log + log})
        store.write_run(self.folder, self._runs[index])


def _replayed(job: Job) -> list[int]:
    return [1, *range(1, min(TIMED_STEPS, job.schedule.steps) + 1)]
