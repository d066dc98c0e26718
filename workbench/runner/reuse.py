"""What a study's folder already holds of a plan: runs that are finished, runs that can go on, and timing rounds."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.results import store
from workbench.results.rounds import Round
from workbench.results.run import RunRecord
from workbench.runner.continuation import Continuation, continuation_of
from workbench.runner.prepared import PreparedRun

_HOW_LONG = ("resolution", "timing_seconds", "rounds")


@dataclasses.dataclass
class Found:
    """By index into the plan's runs."""

    finished: dict[int, RunRecord] = dataclasses.field(default_factory=dict)
    unfinished: dict[int, RunRecord] = dataclasses.field(default_factory=dict)
    continuations: dict[int, Continuation] = dataclasses.field(default_factory=dict)
    rounds: list[Round] = dataclasses.field(default_factory=list)
    notices: list[str] = dataclasses.field(default_factory=list)

    def account(self, folder: Path) -> Iterator[str]:
        """Of what is not trained again, and of what has to be."""
        if self.finished:
            yield f"{len(self.finished)} finished run(s) were taken from {folder.name}, not run again."
        for continuation in self.continuations.values():
            yield f"An interrupted run went on from its checkpoint of step {continuation.step}."
        for index, run in self.unfinished.items():
            if run.status == "stopped" and index not in self.continuations:
                yield (
                    f"A run that was stopped at step {run.columns('steps')['step'][-1]} had no checkpoint, and began "
                    "again."
                )


def find(folder: Path, runs: list[PreparedRun], of_study: dict[str, Any], *, since: float) -> Found:
    """Runs that began before `since` do not count. `of_study` is as a Recording takes it."""
    keys = [run.key() for run in runs]
    saved = store.read_folder(folder, keys)
    found = Found(notices=saved.notices)
    for record in saved.runs:  # the oldest first
        if record.key not in keys or (record.order and record.order[0] < since):
            continue
        index = keys.index(record.key)
        if record.failed_in == "timing":  # its training need not be repeated
            record = record.model_copy(update={"status": "ok", "error": None, "failed_in": None})
            store.write_run(folder, record)
        if record.status == "ok":
            found.finished[index] = record
        else:
            found.unfinished[index] = record
    for index, record in found.finished.items():
        found.unfinished.pop(index, None)
        found.finished[index] = _as_the_study_is_now(folder, record, runs[index], of_study)
    for index, record in found.unfinished.items():
        if continuation := continuation_of(record, folder):
            found.continuations[index] = continuation
    ids = {record.id for record in found.finished.values()}
    found.rounds = [entry for entry in saved.rounds if ids & entry.timings.keys()]
    return found


def _as_the_study_is_now(folder: Path, record: RunRecord, run: PreparedRun, of_study: dict[str, Any]) -> RunRecord:
    """A stored run, with its study's present name and, if that is timed, limits."""
    limits = [*(_HOW_LONG if of_study["rounds"] != 0 else ())]
    if run.config.eval_data is not None:
        limits.append("quality_resolution")
    asked = {name: value for name, value in run.resolved.given.given().items() if name in limits}
    given = {name: value for name, value in record.given.items() if name not in limits} | asked
    if given == record.given and record.config.get("study_name") == of_study["study_name"]:
        return record
    config = (
        record.config | {name: getattr(run.config, name) for name in limits} | {"study_name": of_study["study_name"]}
    )
    record = record.model_copy(update={"config": config, "given": given})
    store.write_run(folder, record)
    return record
