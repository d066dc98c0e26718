"""Changes to what a study's author has written, and the file in its folder that keeps them."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.errors import InputError, first_line, suggest
from workbench.files import write_atomically
from workbench.results.roster import Authored
from workbench.results.run import RunRecord
from workbench.results.study import StudyRecord

FILE = "authored.json"

Names = Mapping[Any, str | None] | Sequence[str | None]
"""By a run's label, id or position; or one for each run. An empty name gives a run its own back."""


def amended(authored: Authored, changes: Mapping[str, Any]) -> Authored:
    """`changes` replace its fields, but for the names, which are added to those that it has."""
    names = {run_id: name for run_id, name in (authored.names | changes.get("names", {})).items() if name}
    return authored.model_copy(update={**changes, "names": names})


def checked_text(field: str, text: Any) -> str:
    if not isinstance(text, str):
        raise InputError(f"{field}: expected text, got {text!r}", field=field)
    return text.encode(errors="replace").decode()  # a lone surrogate could not be saved


def checked_line(field: str, text: Any) -> str:
    return " ".join(checked_text(field, text).split())


def checked_names(study: StudyRecord, names: Names) -> dict[str, str]:
    """By run id. None of them is what another run is called, or can be looked up by."""
    if not isinstance(names, Mapping):
        if not isinstance(names, list | tuple) or len(names) != len(study):
            message = f"names={names!r}: give a dict from label to name, or a list of {len(study)} names"
            raise InputError(message, field="names")
        names = dict(enumerate(names))
    given = {_run_meant(study, which): checked_line("names", name or "") for which, name in names.items()}

    by_id = {run.id: name for run, name in given.items()}
    all_names = amended(study.authored, {"names": by_id}).names
    runs_called = collections.defaultdict(set)
    for run, default_label in study.roster.default_labels.items():
        for text in (run.id, default_label, all_names.get(run.id)):
            runs_called[text].add(run)
    for run, name in given.items():
        if name and (others := runs_called[name] - {run}):
            number = min(map(study.number_of, others))
            raise InputError(
                f"names: {name!r} also stands for run #{number}; give each run its own name", field="names"
            )
    return by_id


def _run_meant(study: StudyRecord, which: Any) -> RunRecord:
    try:
        return study[which]
    except (KeyError, IndexError, TypeError):
        message = f"names: there is no run {which!r}. {suggest(str(which), study.labels)}"
        raise InputError(message, field="names") from None


# ---- The file


def _stored(folder: Path) -> Authored:
    """Raises OSError or ValueError if the file is there and cannot be read."""
    try:
        return Authored.model_validate_json((folder / FILE).read_bytes())
    except FileNotFoundError:
        return Authored()


def read(study: StudyRecord) -> tuple[Authored, list[str]]:
    """What its folder holds, and a notice if that is damaged."""
    if study.folder is None:
        return study.authored, []
    try:
        return _stored(study.folder), []
    except (OSError, ValueError) as error:
        return Authored(), [f"{FILE} is damaged and was left out: {first_line(error)}"]


def save(study: StudyRecord, changes: Mapping[str, Any]) -> str | None:
    """Amends the study, and its folder's file. Returns the reason if the file could not be written.

    The file is read again first, since another notebook may have written there, or named runs that this study lacks.
    """
    study.roster.authored = amended(study.authored, changes)
    if study.folder is None:
        return None
    try:
        stored = _stored(study.folder)
        given = set(changes.get("names", {}).values())
        taken_over = {run_id: "" for run_id, name in stored.names.items() if name in given}  # from a run not in `study`
        merged = amended(amended(stored, {"names": taken_over}), changes)
        write_atomically(study.folder / FILE, merged.model_dump_json(indent=1).encode())
    except (OSError, ValueError) as error:
        return f"The title, notes, names and sections were not saved in {study.folder / FILE}: {first_line(error)}"
    return None
