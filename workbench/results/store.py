"""A study's folder: one file for each run and each timing round, each written whole.

Since none of them is shared, any number of notebooks can write to one folder. See docs/results.md.
"""

import io
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pydantic
import safetensors.numpy

from workbench import machine
from workbench.errors import InputError, first_line
from workbench.files import sealed_json, unsealed_json, user_path, write_atomically
from workbench.results import activity, journal, manifest
from workbench.results.manifest import Manifest, Owed
from workbench.results.rounds import Round
from workbench.results.run import RunRecord
from workbench.results.study import StudyRecord

FORMAT = 1
LARGEST_UNPACKED = 4 * 2**30  # bytes
FORECASTS = "forecasts"
"""The subfolder of `output_dir` in which forecasts are saved, apart from the study of the job itself."""
_MOST_SUGGESTED = 8


def name_run(key: str, suffix: str = "") -> str:
    """A run's id; without a `suffix`, what all ids of that key begin with.

    A run that could be reused is thus found by its file's name, without reading the others.
    """
    return f"{key[:8]}-{suffix}"


def has_run(folder: Path, key: str) -> bool:
    """Whether one of that key was begun there."""
    return any(folder.glob(f"{name_run(key)}*"))


def check_writable(folder: Path) -> None:
    """Makes the folder, or raises an InputError about `output_dir`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"output_dir={str(folder)!r}: cannot write there ({error.strerror}); choose another"
        raise InputError(message, field="output_dir") from error


def _document(model: pydantic.BaseModel, **extras: Any) -> bytes:
    return sealed_json({"format": FORMAT, **model.model_dump(mode="json"), **extras})


def write_run(folder: Path, run: RunRecord) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("run.json", _document(run, tables=list(run.stored_tables)))
        # safetensors writes memory as it lies, so an array in column order would come back scrambled.
        arrays = {name: array.copy(order="C") for name, array in run.arrays.items()}
        archive.writestr("arrays.safetensors", safetensors.numpy.save(arrays))
        for name, table in run.stored_tables.items():
            archive.writestr(f"tables/{name}.json", table)
    write_atomically(folder / f"{run.id}.run.zip", buffer.getvalue())


def write_round(folder: Path, entry: Round) -> None:
    write_atomically(folder / "rounds" / f"{entry.id}.json", _document(entry))


def write_study(folder: Path, study: StudyRecord) -> None:
    """Its runs and rounds, beside whatever the folder holds."""
    check_writable(folder)
    for run in study.runs:
        write_run(folder, run)
    for entry in study.rounds:
        write_round(folder, entry)


def write_manifest(folder: Path, plan: Manifest) -> None:
    """What the folder's last plan left undone stays to be done. A lone run leaves a study's plan as it is."""
    earlier = manifest.read(folder)
    if earlier and earlier.ablation:
        if not plan.ablation:
            return
        asked = zip(earlier.configs, earlier.identities, earlier.keys, strict=True)
        candidates = [*earlier.owed, *(Owed(config=config, identity=one, key=key) for config, one, key in asked)]
        others = [owed for owed in candidates if owed.identity not in plan.identities]
        ended = {run.key for run in read_folder(folder, [owed.key for owed in others]) if run.status != "stopped"}
        plan = plan.model_copy(update={"owed": [owed for owed in others if owed.key not in ended]})
    plan.write(folder)


def read_run(path: Path) -> RunRecord:
    with zipfile.ZipFile(path) as archive:  # which checks each member against its CRC
        if sum(member.file_size for member in archive.infolist()) > LARGEST_UNPACKED:
            raise ValueError("it unpacks to more than 4 GiB")
        members = {name: archive.read(name) for name in archive.namelist()}
    values = unsealed_json(members["run.json"], FORMAT)
    tables = {name: members[f"tables/{name}.json"] for name in values.pop("tables")}
    if values["status"] == "failed" and "failed_in" not in values:
        # The first release did not store it. Ranks report their peak memory only once their training is over.
        values["failed_in"] = "timing" if values["peak_memory"] else "training"
    return RunRecord(**values).with_contents(tables, safetensors.numpy.load(members["arrays.safetensors"]))


def read_round(path: Path) -> Round:
    return Round(**unsealed_json(path.read_bytes(), FORMAT))


def read_folder(folder: Path, keys: Iterable[str] | None = None) -> StudyRecord:
    """The study in a folder, which may be empty. A damaged file is named in its notices, and the rest still load.

    With `keys`, only the runs that may have one of them are read.
    """
    notices = []

    def read_all(patterns: Iterable[str], read: Callable[[Path], Any]) -> list[Any]:
        paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
        with ThreadPoolExecutor(machine.cores()) as threads:  # most of it is zlib's, which lets go of the GIL
            readings = [threads.submit(read, path) for path in paths]
        found = []
        for path, reading in zip(paths, readings, strict=True):
            try:
                found.append(reading.result())
            except FileNotFoundError:  # a journal, whose run has just ended
                continue
            except Exception as error:  # zip, zlib, JSON, pydantic and safetensors each have their own
                notices.append(f"{path.relative_to(folder)} is damaged and was left out: {first_line(error)}")
        return found

    in_training = set()

    def read_journal(path: Path) -> RunRecord | None:
        if path.stem in [found.progress.run_id for found in activity.running(folder)]:
            in_training.add(path.stem)
            return None
        return journal.read(path)

    prefixes = [""] if keys is None else sorted({name_run(key) for key in keys})
    # The journals come first, since a run's zip file is written before its journal is removed.
    interrupted = read_all((f"{prefix}*{journal.SUFFIX}" for prefix in prefixes), read_journal)
    by_id = {run.id: run for run in read_all((f"{prefix}*.run.zip" for prefix in prefixes), read_run)}
    for run in filter(None, interrupted):
        if "steps" in run.stored_tables and (run.id not in by_id or by_id[run.id].status != "ok"):
            by_id[run.id] = run
    ended = [run for run in by_id.values() if run.status == "ok" or run.id not in in_training]  # and not continued
    runs = _in_order(_without_superseded(ended), manifest.read(folder))
    rounds = read_all(["rounds/*.json"], read_round) if runs else []
    return StudyRecord(runs, rounds, folder=folder, notices=notices)


def read_plan(folder: Path) -> StudyRecord:
    """What the process that last ran the folder has in hand: a run for each of its configurations, and its notices."""
    plan = manifest.read(folder)
    if plan is None:
        return read_folder(folder)
    saved = read_folder(folder, plan.keys)
    latest = {run.key: run for run in saved.runs if run.order[0] >= plan.fresh_since}
    runs = [latest[key] for key in plan.keys if key in latest]
    return StudyRecord(runs, saved.rounds, folder=folder, notices=[*plan.notices, *saved.notices])


def _without_superseded(runs: Iterable[RunRecord]) -> list[RunRecord]:
    """Oldest first, and without the unfinished attempts after which another succeeded."""
    oldest_first = sorted(runs, key=lambda run: run.order)
    last_success = {run.key: place for place, run in enumerate(oldest_first) if run.status == "ok"}
    return [
        run for place, run in enumerate(oldest_first) if run.status == "ok" or place > last_success.get(run.key, -1)
    ]


def _in_order(runs: list[RunRecord], plan: Manifest | None) -> list[RunRecord]:
    """That of the plan, which a study that has grown was not trained in. With any other runs, as they were trained."""
    keys = {run.key for run in runs}
    if plan and len(keys) == len(runs) and keys <= set(plan.keys):
        return sorted(runs, key=lambda run: plan.keys.index(run.key))
    return runs


def load(folder: str | os.PathLike[str]) -> StudyRecord:
    """Reopens the runs and timing rounds saved in a folder."""
    path = user_path(folder)
    study = read_folder(path)
    if study.runs or activity.running(path):
        return study
    if (path / FORECASTS).is_dir():
        study = read_folder(path / FORECASTS)
    if not study.runs:
        below = sorted({str(found.parent) for found in path.glob("*/*.run.zip")})
        hint = f" Studies below it: {', '.join(below[:_MOST_SUGGESTED])}." if below else ""
        raise InputError(f"{path} holds no readable run. {' '.join(study.notices)}{hint}".strip())
    return study
