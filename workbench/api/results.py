"""Runs and studies as a notebook holds them: the stored records, and the ways to show them.

Tables, findings and HTML are imported when they are first asked for, since they load pandas and matplotlib.
"""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from workbench.files import user_path
from workbench.results import authoring, listing, quality_tables, store
from workbench.results.phrases import Sentences
from workbench.results.roster import Authored
from workbench.results.rounds import Round
from workbench.results.run import RunRecord, json_safe
from workbench.results.study import RunInStudy, StudyRecord

if TYPE_CHECKING:
    import pandas as pd


class Run(RunInStudy):
    """One configuration's result. Tables are DataFrames: `run.table(name)`, or `run.steps`, `.comm` and `.ledger`."""

    @classmethod
    def _of(cls, record: RunRecord) -> "Run":
        """A copy that shares its tables, since one run may be in many studies."""
        if isinstance(record, cls):
            return copy.copy(record)
        return cls.model_construct(**dict(record)).with_contents(record.stored_tables, record.arrays)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """As `Study.save`."""
        return Study([self]).save(folder)

    def _repr_html_(self) -> str:
        from workbench.report.static import run_html

        return run_html(self)


class Study(StudyRecord):
    """A sequence of runs. A run's baseline is the first finished run with the same mathematics."""

    def __init__(
        self, runs: Iterable[RunRecord] = (), rounds: Iterable[Round] = (), *, folder: Path | None = None,
        notices: Iterable[str] = (), baseline: RunRecord | None = None, authored: Authored | None = None,
    ) -> None:  # fmt: skip
        own = [Run._of(run) for run in runs]
        super().__init__(own, rounds, folder=folder, notices=notices, baseline=baseline, authored=authored)
        for run in own:
            run._study = self

    def __iter__(self) -> Iterator[Run]:
        return cast(Iterator[Run], iter(self.runs))

    def __getitem__(self, which: int | str | RunRecord) -> Run:
        """By position, id or label."""
        return cast(Run, super().__getitem__(which))

    def table(self) -> "pd.DataFrame":
        """One row a run: the settings that differ, then times, speed-up, bytes, memory and parity."""
        from workbench.results.tables import summary

        return summary(self)

    def quality(self) -> "pd.DataFrame":
        """One row a configuration, over its seeds: held-out measures, intervals and verdict. See docs/quality.md."""
        from workbench.results.tables import quality_table

        return quality_table(self)

    def to_dict(self) -> dict[str, Any]:
        """The document that `workbench ablate --json` prints."""
        rows = [{"configuration": label, **row} for label, row in quality_tables.rows(self).items()]
        return super().to_dict() | ({"quality": json_safe(rows)} if rows else {})

    def effects(self) -> "pd.DataFrame":
        """Of a grid: each axis's main effect on the step time, and the clear interactions, with intervals."""
        from workbench.results.tables import effects_table

        return effects_table(self)

    def findings(self) -> Sentences:
        """A few sentences, computed from the results. They open with what to use."""
        from workbench.results.findings import findings

        return Sentences(findings(self))

    def annotate(
        self, *, title: str | None = None, notes: str | None = None, names: authoring.Names | None = None,
        sections: Sequence[str] | None = None,
    ) -> None:  # fmt: skip
        """Gives it a title, notes in Markdown, names for runs, or the sections of its report in their order.

        They are saved in its folder, if it has one. What is not given stays as it was, and empty text clears.
        """
        if problem := self._annotate(title, notes, names, sections):
            warnings.warn(problem, stacklevel=2)

    def _annotate(
        self, title: str | None = None, notes: str | None = None, names: authoring.Names | None = None,
        sections: Sequence[str] | None = None,
    ) -> str | None:  # fmt: skip
        """Changes nothing unless all are valid. Returns the reason if they could not be saved."""
        from workbench.report.sections import checked

        changes: dict[str, Any] = {}
        if title is not None:
            changes["title"] = authoring.checked_line("title", title)
        if notes is not None:
            changes["notes"] = authoring.checked_text("notes", notes)
        if names is not None:
            changes["names"] = authoring.checked_names(self, names)
        if sections is not None:
            changes["sections"] = checked(sections)
        return authoring.save(self, changes) if changes else None

    def report(
        self, path: str | os.PathLike[str] = "report.html", title: str | None = None, notes: str | None = None,
        names: authoring.Names | None = None, sections: Sequence[str] | None = None,
    ) -> Path:  # fmt: skip
        """Writes one HTML file that needs no network, and returns its path. The other arguments go to `annotate`."""
        from workbench.report.page import checked_target, write_report

        target = checked_target(self, path)
        if problem := self._annotate(title, notes, names, sections):
            warnings.warn(problem, stacklevel=2)
        return write_report(self, target)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes a copy that `wb.load` opens, and returns its folder. Checkpoints stay where they are."""
        path = user_path(folder).resolve()
        copied = StudyRecord(self.runs, self.rounds, folder=path)
        store.write_study(path, copied)
        authored = self.authored.model_dump(exclude_defaults=True)
        if authored and (problem := authoring.save(copied, authored)):
            raise OSError(problem)
        return path

    def _repr_html_(self) -> str:
        from workbench.report.static import study_html

        return study_html(self)


def as_study(record: StudyRecord) -> Study:
    """With what its author has saved in its folder."""
    authored, damage = authoring.read(record)
    notices = [*record.notices, *damage]
    study = Study(
        record.runs, record.rounds, folder=record.folder, notices=notices, baseline=record.baseline, authored=authored
    )
    study.unsaved = record.unsaved
    return study


def load(folder: str | os.PathLike[str]) -> Study:
    """Reopens the runs and timing rounds saved in a folder, or in that of the study with this name."""
    if not user_path(folder).exists() and listing.named(folder):
        folder = listing.find(folder).folder
    return as_study(store.load(folder))
