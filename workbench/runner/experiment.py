"""Runs a plan: each configuration trains once, and then they are timed in rounds."""

import contextlib
import functools
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from workbench.data import watch
from workbench.data.inputs import Inputs
from workbench.errors import RunError, StoppedError, first_line, refuse
from workbench.results import listing, manifest, store
from workbench.results.activity import STOP_POLL_SECONDS, Mark, Progress, Stage
from workbench.results.labels import describe, flatten
from workbench.results.manifest import Manifest
from workbench.results.rounds import Round
from workbench.results.run import RunRecord
from workbench.results.statistics import FEWEST_ROUNDS
from workbench.results.stopping import Rule, open_pairs
from workbench.results.study import StudyRecord
from workbench.runner import folders, interrupts, reuse
from workbench.runner import pool as pools
from workbench.runner.continuation import Continuation
from workbench.runner.jobs import taking_turn
from workbench.runner.plan import Plan
from workbench.runner.prepared import PreparedRun
from workbench.runner.quality import Replies, sharing_references
from workbench.runner.record import Recording
from workbench.runner.rounds import EntrantError, steps_of
from workbench.runner.saved_plan import manifest_for
from workbench.runner.timing import Timer

WORTH_SAVING_SECONDS = 10.0
"""Without `save_steps`, Stop still waits for a checkpoint of an ablation's run that has trained for so long."""


class Experiment:
    """`run` blocks, and may be called from a thread; `stop` may be called from another.

    `listener(experiment, changed)` is called after every step, with `changed` true when `study` is new. An `ablation`
    is timed in rounds by default. It goes on from what its folder holds unless it is `fresh`, as a lone run is by
    default. With `more_seconds`, nothing is trained, and what is undecided is timed for up to so much longer, whatever
    the plan's limits. `folder` is of the study to continue, wherever the plan's own would be.
    """

    def __init__(
        self, plan: Plan, *, ablation: bool = True, fresh: bool | None = None, more_seconds: float | None = None,
        folder: Path | None = None, listener: Callable[["Experiment", bool], None] | None = None,
    ) -> None:  # fmt: skip
        self.plan = plan
        self.ablation = ablation
        self.fresh = not ablation if fresh is None else fresh
        self.more_seconds = more_seconds
        self.listener = listener
        self.worth_saving_seconds = WORTH_SAVING_SECONDS if ablation else math.inf
        first = plan.runs[0].config
        self.rounds = first.rounds if ablation else first.rounds or 0  # None: until there are verdicts
        if self.rounds and self.rounds < FEWEST_ROUNDS:
            raise refuse("rounds", self.rounds, f"an interval needs at least {FEWEST_ROUNDS}; 0 skips them")
        self.progress = Progress(runs=len(plan.runs), rounds=self.rounds)

        existing = folder or folders.existing(plan, ablation=ablation)
        self.folder = existing or folders.free(plan, ablation=ablation)
        self._needs_a_folder = not existing
        self._earlier = manifest.read(self.folder)
        self._records: dict[int, RunRecord] = {}  # by index into the plan's runs
        self._rounds: list[Round] = []
        self._notices = [f"Not run, {changes}: {reason}" for changes, reason in plan.impossible]
        self._failed_write: OSError | None = None  # the first
        self._unsaved: str | None = None
        self._stop = threading.Event()
        self._stopped_twice = False
        self._began = time.time()
        self._expected_end = 0.0  # of the timing of undecided comparisons
        self._steps_taken = 0
        self._first_step_at = 0.0

    @functools.cached_property
    def _runs(self) -> list[PreparedRun]:
        template_time = self._earlier.template_time if self._earlier and not self.fresh else None
        inputs = Inputs()
        runs = [PreparedRun(resolved, template_time=template_time, inputs=inputs) for resolved in self.plan.runs]
        if self.rounds == 0:
            return sharing_references(runs, lambda run: not self.fresh and store.has_run(self.folder, run.key()))
        return runs

    @functools.cached_property
    def _replies(self) -> Replies:
        return Replies(self._runs)

    def prepare(self) -> Path:
        """Raises for all bad input, so that nothing is started in vain. Only then does it make the study's folder.

        After `stop`, it raises StoppedError.
        """
        with watch.watching(self._stop, self._show_preparing):
            runs = self._runs
            for run in runs:
                run.key()  # which hashes its tokens the first time
        self.progress.on_data = None
        self.progress.total = sum(map(self._certain_steps, runs))
        if self._needs_a_folder:
            self.folder = folders.make(self.plan, ablation=self.ablation)
            self._needs_a_folder = False
        store.check_writable(self.folder)
        return self.folder

    def _show_preparing(self, work: watch.Work) -> None:
        self.progress.on_data = work
        self._report("preparing", changed=False)

    def _certain_steps(self, run: PreparedRun) -> int:
        return run.schedule.steps + Rule(self.rounds).whole_rounds * (1 + len(steps_of(run, 1)))

    @property
    def study(self) -> StudyRecord:
        """What is finished so far."""
        runs = [run for _, run in sorted(self._records.items())]
        study = StudyRecord(runs, list(self._rounds), folder=self.folder, notices=list(self._notices))
        study.unsaved = self._unsaved
        return study

    def stop(self) -> None:
        """If the run is worth saving, its step ends and is saved first, unless this is called again."""
        self.progress.is_stopping = True
        self._stopped_twice = self._stop.is_set()
        self._stop.set()

    def run(self) -> StudyRecord:
        try:
            folder = self.prepare()
        except StoppedError:
            self._report("stopped", changed=False)
            return self.study
        listing.remember(folder)
        self._manifest = manifest_for(self.plan, self._runs, folder, ablation=self.ablation, fresh=self.fresh)
        if self.more_seconds is not None and self._earlier:  # which may be stopped without undoing anything
            self._manifest = self._manifest.model_copy(update=self._earlier.model_dump(include={"outcome", "error"}))
        store.write_manifest(folder, self._with_notices(self._manifest))
        self._mark = Mark(folder, self._manifest.identities, self.progress)
        with (
            interrupts.ending_gently(self.stop),
            interrupts.stopping(self.stop, f"what was finished is saved in {folder}"),
            self._mark.kept(on_stop=self.stop),
        ):
            try:
                self._wait_and_carry_out()
            except Exception as error:
                self._note(self._manifest.failed(first_line(error)))
                raise
            finally:
                if self._failed_write:
                    self._unsaved = folders.rescue(self.study, self._failed_write)
                    self._note(self._manifest.failed(self._unsaved))
        return self.study

    def _wait_and_carry_out(self) -> None:
        self._report("waiting", changed=False)
        try:
            while self.ablation and self._mark.has_forerunner():  # whose runs it may take, and must not disturb
                if self._stop.wait(STOP_POLL_SECONDS):
                    raise StoppedError
            with taking_turn(self._stop):
                self.progress.stage = "preparing"
                self._carry_out()
        except StoppedError:  # while it was waiting
            self._report("stopped", changed=False)

    def _carry_out(self) -> None:
        found = reuse.Found() if self.fresh else self._reuse()
        try:
            self._began = time.time()
            for index in range(len(self._runs)):
                if index not in self._records and self.more_seconds is None:
                    self._train(index, found.continuations.get(index))
            self._time()
        except StoppedError:
            pools.shutdown()
            self._records = found.unfinished | self._records
            self._note(self._manifest)
            self._report("stopped")
        except KeyboardInterrupt:
            pools.shutdown()
            raise
        else:
            self._note(self._manifest.ended_with(self.study.runs))
            self.progress.done = self.progress.total
            self._report("finished")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Once the study has begun, a folder that cannot be written costs no result."""
        try:
            yield
        except OSError as error:
            self._failed_write = self._failed_write or error

    def _with_notices(self, state: Manifest) -> Manifest:
        return state.model_copy(update={"notices": self._notices})

    def _note(self, state: Manifest) -> None:
        with self._writing():
            store.write_manifest(self.folder, self._with_notices(state))

    def _report(self, stage: Stage, *, changed: bool = True) -> None:
        progress = self.progress
        progress.stage = stage
        if changed:
            progress.revision += 1
        if self.listener:
            self.listener(self, changed)

    @functools.cached_property
    def _axes(self) -> list[str]:
        """Those that make a difference after the rules."""
        effective = manifest.axes_of([resolved.values() for resolved in self.plan.runs])
        return [name for name in self._manifest.axes if name in effective]

    def _of_the_study(self) -> dict[str, object]:
        """The settings that each run is stored with, whatever its own Config says."""
        return {"output_dir": str(self.folder), "study_name": self._manifest.name, "rounds": self.rounds}

    def _reuse(self) -> reuse.Found:
        found = reuse.find(self.folder, self._runs, self._of_the_study(), since=self._manifest.fresh_since)
        self._rounds = found.rounds
        self._notices += found.notices
        self._records = dict(found.finished)
        if self.more_seconds is not None:
            self._records |= found.unfinished
        else:
            self._notices += found.account(self.folder)
        self.progress.done = sum(self._runs[index].schedule.steps for index in self._records)
        if self._records:
            self._report("preparing")
        return found

    def _count_step(self, stage: Stage) -> None:
        progress = self.progress
        progress.done += 1
        if self._steps_taken:
            pace = (time.time() - self._first_step_at) / self._steps_taken
            progress.seconds_left = max(pace * (progress.total - progress.done), self._expected_end - time.time())
        else:  # its time is mostly that of starting the ranks
            self._first_step_at = time.time()
        self._steps_taken += 1
        self._report(stage, changed=False)

    def _train(self, index: int, earlier: Continuation | None) -> None:
        if self._stop.is_set():
            raise StoppedError
        run = self._runs[index]
        progress = self.progress
        run_id = earlier.run.id if earlier else store.name_run(run.key(), uuid.uuid4().hex[:6])
        values = flatten(run.resolved.values())
        progress.begin_run(index, describe({name: values.get(name) for name in self._axes}), run_id)
        progress.scores_first = run.config.precompute_reference
        with contextlib.suppress(OSError):
            self._mark.write()  # so that nobody takes its journal for that of a dead process
        if earlier:
            progress.done += earlier.step

        first_step_at = math.inf

        def on_step(step: int, loss: float) -> None:
            nonlocal first_step_at
            first_step_at = min(first_step_at, time.monotonic())
            progress.add_loss(step, loss)
            self._count_step("training")

        def may_save_first() -> bool:
            if self._stopped_twice or not progress.step:
                return False
            is_worth_it = time.monotonic() - first_step_at >= self.worth_saving_seconds
            return bool(run.config.save_steps) or (run.may_save_unasked and is_worth_it)

        recording = Recording(
            run, run_id, self.folder, order=earlier.run.order if earlier else [self._began, index],
            of_study=self._of_the_study(), axes=self._axes, label=progress.label, earlier=earlier, on_step=on_step,
        )  # fmt: skip
        ending: RunError | StoppedError | None = None
        try:
            self._report("training", changed=False)
            recording.train(self._stop, may_save_first, self._replies)
            if 0 < progress.step < run.schedule.steps:  # the ranks saved a checkpoint, and ended by themselves
                ending = StoppedError()
        except (RunError, StoppedError) as error:
            ending = error
        finally:
            recording.close()

        stopped = isinstance(ending, StoppedError)
        if stopped and not progress.step:
            recording.discard()
        else:
            self._records[index] = recording.end(ending)
            with self._writing():
                recording.save(self._records[index])
            self._report("training")
        if stopped:
            raise StoppedError

    def _time(self) -> None:
        runs = self._runs
        rule = Rule(self.rounds, self.plan.runs[0].config.timing_seconds)
        if self.more_seconds is not None:
            rule = Rule(None, self.study.timing_seconds + self.more_seconds)
        keys = self._manifest.keys

        def on_round(steps: int) -> None:
            study = self.study
            progress = self.progress
            rounds_to_come = rule.whole_rounds - len(study.whole_rounds)
            progress.total = progress.done + steps * max(rounds_to_come, 1)
            if rounds_to_come > 0:
                progress.round = len(study.whole_rounds) + 1
            else:
                pairs = open_pairs(study)
                progress.round = max(len(study.shared_rounds(*pair)) for pair in pairs) + 1
                progress.undecided = len(pairs)
                self._expected_end = time.time() + min(
                    study.seconds_to_decide or math.inf, rule.seconds_left(study) or 0
                )

        def on_step(run: RunRecord) -> None:
            self.progress.current = keys.index(run.key)
            self._count_step("timing")

        timer = Timer(rule, dict(zip(keys, runs, strict=True)), lambda: self.study, self._stop, on_round, on_step)
        for outcome in timer.rounds():
            if isinstance(outcome, EntrantError):
                self._fail_in_timing(keys.index(outcome.entrant.record.key), outcome)
            else:
                self._rounds.append(outcome)
                with self._writing():
                    store.write_round(self.folder, outcome)
            self._report("timing")
        if self.study.finished and (done := len(self.study.whole_rounds)) < rule.whole_rounds:
            self._notices.append(
                f"Timing reached its limit, timing_seconds, after {done} of {rule.whole_rounds} rounds."
            )

    def _fail_in_timing(self, index: int, failure: EntrantError) -> None:
        """The run keeps what it recorded, is no one's baseline, and is timed again next time."""
        trained = self._records[index]
        changes = {
            "status": "failed",
            "failed_in": "timing",
            "error": f"in timing round {self.progress.round}, {failure.cause}",
            "log": trained.log + failure.log,
        }
        self._records[index] = trained.model_copy(update=changes)
        with self._writing():
            store.write_run(self.folder, self._records[index])
