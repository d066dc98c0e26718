"""Times a study's finished runs, round after round, for as long as its rule asks."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from workbench.errors import OutOfMemoryError
from workbench.machine import kills_for_memory
from workbench.results.rounds import Round
from workbench.results.run import RunRecord
from workbench.results.statistics import FEWEST_ROUNDS
from workbench.results.stopping import Rule
from workbench.results.study import StudyRecord
from workbench.runner.prepared import PreparedRun
from workbench.runner.rounds import Entrant, EntrantError, fit_together, steps_of, time_round

SHORT_STEP_SECONDS = 1.0
"""Resident runs whose steps are shorter take their batches twice in a round, which halves the share of rebuilding."""


class _OutOfTimeError(Exception):
    pass


@dataclasses.dataclass
class Timer:
    rule: Rule
    prepared: Mapping[str, PreparedRun]  # by a run's key
    study: Callable[[], StudyRecord]  # as it stands
    stop: threading.Event
    on_round: Callable[[int], None]  # before a round, with the number of its steps
    on_step: Callable[[RunRecord], None]  # before a step
    _may_be_resident: bool = True

    def rounds(self) -> Iterator[Round | EntrantError]:
        """Each round, or the failure that ended it. The caller enters it in the study before it asks for the next.

        If time runs out before the verdicts are in, the last round comes once more, marked as `at_limit`.
        """
        last = None
        try:
            for outcome in self._rounds():
                if isinstance(outcome, Round):
                    last = outcome
                yield outcome
        except _OutOfTimeError:
            if last and last.sequential:
                yield last.model_copy(update={"at_limit": True})

    def _rounds(self) -> Iterator[Round | EntrantError]:
        while runs := self.rule.runs_to_time(study := self.study()):
            if not self.rule.has_time_for(study, runs):
                raise _OutOfTimeError
            entrants = [Entrant(self.prepared[run.key], run) for run in runs]
            resident = self._may_be_resident and fit_together(entrants)
            kills = kills_for_memory()
            try:
                yield self._round(study, entrants, resident)
            except EntrantError as failure:
                if resident and (isinstance(failure.cause, OutOfMemoryError) or kills_for_memory() > kills):
                    self._may_be_resident = False
                else:
                    yield failure

    def _round(self, study: StudyRecord, entrants: list[Entrant], resident: bool) -> Round:
        left = self.rule.seconds_left(study)
        began = time.monotonic()

        def before_step(entrant: Entrant) -> None:
            if left is not None and time.monotonic() - began > left:
                raise _OutOfTimeError
            self.on_step(entrant.record)

        sequential = self.rule.rounds is None
        passes = self._passes(study, entrants) if resident and sequential else 1
        self.on_round(sum(1 + len(steps_of(entrant.prepared, passes)) for entrant in entrants))
        return time_round(entrants, self.stop, before_step, resident=resident, passes=passes, sequential=sequential)

    def _passes(self, study: StudyRecord, entrants: list[Entrant]) -> int:
        """Two if the steps are short, and the limit leaves room for twice the fewest rounds; else one."""
        fastest = [min(entrant.record.columns("steps")["seconds"]) for entrant in entrants]
        round_seconds = sum(
            seconds * (2 + len(steps_of(entrant.prepared, 2)))  # building and warming up count as a step each
            for seconds, entrant in zip(fastest, entrants, strict=True)
        )
        is_tight = self.rule.limit(study) < 2 * FEWEST_ROUNDS * round_seconds
        return 1 if is_tight or max(fastest) > SHORT_STEP_SECONDS else 2
