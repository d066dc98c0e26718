"""Runs side by side: their baselines, speed-ups and parity."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import pydantic

from workbench.config import Config
from workbench.results.baselines import Baselines
from workbench.results.comparison import Comparison
from workbench.results.distances import Yardstick
from workbench.results.parity import NOT_CHECKED, Parity, compare
from workbench.results.roster import Authored, Roster
from workbench.results.rounds import Round, ratio_over, shared_by
from workbench.results.run import RunRecord, json_safe
from workbench.results.series import series_speedup
from workbench.results.statistics import FEWEST_ROUNDS, Speedup, judged, log_ratios, rounds_to_decide
from workbench.results.timing import Timing, pooled, timing_of_training

_MOST_LABELS_IN_REPR = 8
_NO_SPEEDUP = dict.fromkeys(("ratio", "low", "high", "verdict"))


class RunInStudy(RunRecord):
    """A run that knows the study that it was taken from, so that it is shown alone as it is there."""

    _study: StudyRecord | None = pydantic.PrivateAttr(default=None)

    def __getstate__(self) -> dict[Any, Any]:
        """It is pickled without its study."""
        state = super().__getstate__()
        return state | {"__pydantic_private__": state["__pydantic_private__"] | {"_study": None}}


class StudyRecord:
    """A sequence of runs, which `wb.Study` shows.

    A selection only hides runs: the name, the baseline and the figures of each are those that it has in the `whole`.
    """

    def __init__(
        self, runs: Iterable[RunRecord] = (), rounds: Iterable[Round] = (), *, folder: Path | None = None,
        notices: Iterable[str] = (), baseline: RunRecord | None = None, authored: Authored | None = None,
    ) -> None:  # fmt: skip
        # Each run, round and notice is kept once, so that studies which overlap can be added.
        self.runs = list(dict.fromkeys(runs))
        self.rounds = list({entry.id: entry for entry in rounds}.values())
        self.notices = list(dict.fromkeys(notices))
        self.folder = folder
        self.unsaved: str | None = None  # if its folder could not take all of it: why, and where a copy is
        self.baseline = next((run for run in self.runs if run == baseline), None)  # the user's choice, if any
        self.roster = Roster(self.runs, authored or Authored())
        self._selected_from: Self | None = None

    @property
    def whole(self) -> Self:
        """This study with its hidden runs."""
        return self if self._selected_from is None else self._selected_from

    @property
    def hidden(self) -> list[RunRecord]:
        shown = set(self.runs)
        return [run for run in self.whole.runs if run not in shown]

    def __len__(self) -> int:
        return len(self.runs)

    def __iter__(self) -> Iterator[RunRecord]:
        return iter(self.runs)

    def __getitem__(self, which: int | str | RunRecord) -> RunRecord:
        """By position, id or label."""
        if not isinstance(which, RunRecord | str):
            return self.runs[which]
        run = self.roster.find(which) if isinstance(which, str) else which
        if run is None or run.id not in self._runs_by_id:
            raise KeyError(f"no run {which!r}; there are {self.labels}")
        return self._runs_by_id[run.id]

    @functools.cached_property
    def _runs_by_id(self) -> dict[str, RunRecord]:
        return {run.id: run for run in self.runs}

    def __add__(self, other: StudyRecord | RunRecord) -> Self:
        """A new study of the runs that both show. They keep the names that their authors gave them."""
        if not isinstance(other, StudyRecord | RunRecord):
            return NotImplemented
        more = StudyRecord([other], authored=alone(other).authored) if isinstance(other, RunRecord) else other
        shares_a_folder = self.folder == more.folder
        writing = self.authored if shares_a_folder else Authored()
        return type(self)(
            self.runs + more.runs,
            self.rounds + more.rounds,
            folder=self.folder if shares_a_folder else None,
            notices=self.notices + more.notices,
            baseline=self.baseline,
            authored=writing.model_copy(update={"names": more.authored.names | self.authored.names}),
        )

    def select(
        self, runs: Sequence[int | str | RunRecord] | None = None, *, baseline: int | str | RunRecord | None = None
    ) -> Self:
        """Some of the runs, or all of them against another baseline. A baseline that is hidden remains the baseline."""
        kept = self.runs if runs is None else [self[which] for which in runs]
        whole = self.whole
        if baseline is not None:
            whole = self._study_of(whole.runs, self[baseline])
            whole.roster = self.roster
        selection = self._study_of([], None)
        selection.runs = [whole[run] for run in dict.fromkeys(kept)]
        selection.baseline = whole.baseline
        selection.roster = self.roster
        selection._selected_from = whole
        return selection

    def standalone(self) -> Self:
        """The runs that are shown, as a study of their own: named, timed and compared among themselves."""
        return self._study_of(self.runs, self.baseline)

    def _study_of(self, runs: list[RunRecord], baseline: RunRecord | None) -> Self:
        kept: dict[str, Any] = {"folder": self.folder, "notices": self.notices, "authored": self.authored}
        return type(self)(runs, self.rounds, baseline=baseline, **kept)

    # ---- Who is who

    @property
    def authored(self) -> Authored:
        """The title, notes, names and sections that were given to it."""
        return self.roster.authored

    @functools.cached_property
    def settings(self) -> list[dict[str, Any]]:
        """For each run, the settings in which the runs of the whole study differ."""
        return [self.roster.settings[run] for run in self.runs]

    @property
    def varied(self) -> list[str]:
        """The names of those settings."""
        return list(self.settings[0]) if self.runs else []

    @property
    def labels(self) -> list[str]:
        """Distinct names: those that were given, or else short ones that mention only those settings."""
        labels = self.roster.labels
        return [labels[run] for run in self.runs]

    @property
    def by_label(self) -> dict[str, RunRecord]:
        return dict(zip(self.labels, self.runs, strict=True))

    def label_of(self, run: RunRecord) -> str:
        """Also of a hidden run."""
        return self.roster.labels[run]

    def number_of(self, run: RunRecord) -> int:
        """Its position in the whole study."""
        return self.roster.numbers[run]

    @functools.cached_property
    def finished(self) -> list[RunRecord]:
        return [run for run in self.runs if run.status == "ok"]

    @property
    def resolution(self) -> float:
        """The smallest difference in step time worth knowing. If the runs were given several, the finest."""
        latest = {run.key: run for run in self.whole.finished}  # continuing a study leaves its other runs as they were
        given = [run.config["resolution"] for run in latest.values() if run.config.get("resolution")]
        return min(given, default=Config.model_fields["resolution"].default)

    # ---- Times

    def timing(self, run: RunRecord) -> Timing | None:
        """From the timing rounds if there are any, else from the run's own steps after warm-up."""
        timings = self.whole._timings
        if run not in timings:
            timings[run] = self.whole._timing(run)
        return timings[run]

    @functools.cached_property
    def _timings(self) -> dict[RunRecord, Timing | None]:
        """Those that have been asked for."""
        return {}

    def _timing(self, run: RunRecord) -> Timing | None:
        rounds = self.shared_rounds(run)
        if not rounds:
            return timing_of_training(run)
        # Only the fullest rounds count, whose drift the most runs shared.
        fullest = max(self._finished_runs_in[entry.id] for entry in rounds)
        return pooled([entry.timings[run.id] for entry in rounds if self._finished_runs_in[entry.id] == fullest])

    @functools.cached_property
    def _finished_runs_in(self) -> dict[str, int]:
        """By a round's id, how many of the finished runs it timed."""
        finished = {run.id for run in self.finished}
        return {entry.id: len(finished & entry.timings.keys()) for entry in self.rounds}

    def shared_rounds(self, *runs: RunRecord) -> list[Round]:
        """Those that timed all of these runs."""
        return shared_by(runs, self.rounds)

    @functools.cached_property
    def whole_rounds(self) -> list[Round]:
        """Those that timed every finished run."""
        return self.shared_rounds(*self.finished)

    @property
    def timing_seconds(self) -> float:
        """That the rounds took, from the first whole one on. Earlier ones were of a study with fewer runs."""
        if not self.whole_rounds:
            return 0.0
        since = self.rounds[self.rounds.index(self.whole_rounds[0]) :]
        return sum(entry.seconds or 0.0 for entry in since)

    def round_seconds(self, runs: Iterable[RunRecord]) -> float:
        """What a round of these runs would take, going by the rounds so far. A run that was in none counts as 0."""
        shares = ([by_run[run.id] for by_run in self._shares_of_rounds if run.id in by_run] for run in runs)
        return sum(statistics.fmean(own) for own in shares if own)

    @functools.cached_property
    def _shares_of_rounds(self) -> list[dict[str, float]]:
        return [entry.seconds_by_run() for entry in self.rounds]

    # ---- Comparing

    @property
    def comparisons(self) -> list[Comparison]:
        """Each run against its baseline, in the study's order."""
        return [
            Comparison(run, label, self.baselines[run], self.timing(run), self.speedups.get(run), self.parity(run))
            for label, run in zip(self.labels, self.runs, strict=True)
        ]

    @functools.cached_property
    def baselines(self) -> dict[RunRecord, RunRecord]:
        """Of each run that is shown. The baseline itself may be hidden."""
        if self.whole is not self:
            return {run: self.whole.baselines[run] for run in self.runs}
        return {run: self._choice.of(run) for run in self.runs}

    @functools.cached_property
    def _choice(self) -> Baselines:
        return Baselines(self.finished, self.baseline, self.rounds, self.timing)

    def parity(self, run: RunRecord) -> Parity:
        """Whether it trains the same model as its baseline."""
        parities = self.whole._parities
        if run not in parities:
            parities[run] = self.whole._parity(run)
        return parities[run]

    @functools.cached_property
    def _parities(self) -> dict[RunRecord, Parity]:
        """Those that have been asked for."""
        return {}

    def _parity(self, run: RunRecord) -> Parity:
        if run.status != "ok":
            reason = "the run failed" if run.status == "failed" else "the run was stopped"
            return Parity("not comparable", reason=reason)
        if run.basis == "imported":
            return NOT_CHECKED
        baseline = self.baselines[run]
        if baseline == run and not self._choice.first_of_its_kind(run):
            return Parity("not comparable", reason="no other run has the same mathematics")
        return compare(baseline, run, self._yardsticks[baseline])

    @functools.cached_property
    def _yardsticks(self) -> dict[RunRecord, Yardstick]:
        return {baseline: Yardstick(baseline) for baseline in self.baselines.values()}

    def speedup(self, baseline: RunRecord, run: RunRecord) -> Speedup | None:
        """Of any run over any other, yet to be `judged`. None if either has no timed step."""
        shared = self.shared_rounds(baseline, run)
        if baseline != run and len(shared) >= FEWEST_ROUNDS:
            return ratio_over(shared, self._samples(baseline, run))
        theirs = self.timing(baseline)
        ours = self.timing(run)
        if not (theirs and ours):
            return None
        if baseline != run and baseline.basis == run.basis == "imported":
            return series_speedup(theirs.seconds, ours.seconds)
        return Speedup(1.0, low=1.0, high=1.0) if baseline == run else Speedup(theirs.step_seconds / ours.step_seconds)

    def _samples(self, baseline: RunRecord, run: RunRecord) -> list[float]:
        shared = self.shared_rounds(baseline, run)
        return log_ratios(*([entry.timings[one.id].step_seconds for entry in shared] for one in (baseline, run)))

    @functools.cached_property
    def speedups(self) -> dict[RunRecord, Speedup]:
        """Of each finished run that has a timed step, over its baseline, with its verdict."""
        if self.whole is not self:
            return {run: self.whole.speedups[run] for run in self.runs if run in self.whole.speedups}
        unjudged = {run: found for run in self.finished if (found := self.speedup(self.baselines[run], run))}
        verdicts = dict(zip(unjudged, judged(list(unjudged.values()), self.resolution), strict=True))
        rivals = sum(found.p_value is not None and not found.winner for found in verdicts.values())
        for run, found in verdicts.items():
            if found.verdict == "undecided" and found.has_interval and run.was_run_here:
                baseline = self.baselines[run]
                rounds = rounds_to_decide(self._samples(baseline, run), self.resolution, rivals)
                seconds = rounds * self.round_seconds([baseline, run])
                verdicts[run] = dataclasses.replace(found, seconds_to_decide=seconds)
        return verdicts

    @property
    def undecided(self) -> list[RunRecord]:
        """The real runs whose comparison with their baseline more timing would decide."""
        real = [run for run in self.finished if run.was_run_here and self.baselines[run] != run]
        return [run for run in real if run not in self.speedups or self.speedups[run].verdict == "undecided"]

    @property
    def seconds_to_decide(self) -> float | None:
        """An estimate of the timing that would decide every comparison; None if none that has an interval is open."""
        return sum(found.seconds_to_decide or 0.0 for found in self.speedups.values()) or None

    def to_dict(self) -> dict[str, Any]:
        """The document that `workbench ablate --json` prints."""
        runs = [
            {
                **row.run.to_dict(),
                "label": row.label,
                "baseline": row.baseline.id,
                "parity": dataclasses.asdict(row.parity),
                "speedup": dataclasses.asdict(row.speedup) if row.speedup else _NO_SPEEDUP,
                "step_seconds": row.timing and row.timing.step_seconds,
                **row.forecast_figures,
                **row.imported_figures,
            }
            for row in self.comparisons
        ]
        return json_safe({"runs": runs, "notices": self.notices, "folder": self.folder and str(self.folder)})

    def __repr__(self) -> str:
        shown = self.labels[:_MOST_LABELS_IN_REPR]
        if len(shown) < len(self):
            shown.append("…")
        return f"<Study of {len(self)} runs: {'; '.join(shown)}>"


def alone(run: RunRecord) -> StudyRecord:
    """The run by itself: as a selection from the study that it was taken from, if it knows that."""
    study = run._study if isinstance(run, RunInStudy) else None
    if study is None or not any(member is run for member in study.runs):  # an altered copy is no member
        return StudyRecord([run])
    return study.select([run])
