"""Finds the studies that a working folder has, and says what state each is in."""

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from workbench.errors import InputError, suggest
from workbench.files import data_root, digest, user_path, write_atomically
from workbench.results import activity, manifest, store
from workbench.results.activity import Progress
from workbench.results.manifest import Manifest, Outcome

ROOT = Path("runs")
COLUMNS = ("name", "axes", "date", "folder", "status", "progress")


@dataclasses.dataclass(frozen=True)
class Listed:
    folder: Path
    manifest: Manifest
    progress: Progress | None  # while it is running

    @property
    def name(self) -> str:
        return self.manifest.name or self.folder.name

    @property
    def status(self) -> Literal["running"] | Outcome:
        if self.progress:
            return "running"
        return "stopped" if self.manifest.owed else self.manifest.outcome

    @property
    def date(self) -> str:
        """When it was last started, by this machine's clock."""
        return f"{self.manifest.date.astimezone():%Y-%m-%d %H:%M}"

    def to_dict(self) -> dict[str, Any]:
        """Under `COLUMNS`. The progress is the share of the steps that are done, while it is running."""
        share = self.progress.share_done if self.progress else None
        date = self.manifest.date.astimezone().isoformat(timespec="seconds")
        values = (self.name, self.manifest.axes, date, str(self.folder), self.status, share)
        return dict(zip(COLUMNS, values, strict=True))


def look_at(folder: Path) -> Listed | None:
    """None if it holds no study."""
    at_work = activity.running(folder)  # first: a study writes its outcome before it takes its mark away
    described = manifest.read(folder) or _from_its_runs(folder)
    if described is None:
        return None
    return Listed(folder.resolve(), described, at_work[0].progress if at_work else None)


def _from_its_runs(folder: Path) -> Manifest | None:
    runs = store.read_folder(folder).runs
    if not runs:
        return None
    began = max(run.order[0] if run.order else folder.stat().st_mtime for run in runs)
    return Manifest.of_runs(runs, datetime.datetime.fromtimestamp(began, datetime.UTC))


def places(root: str | os.PathLike[str] | None = None) -> list[Path]:
    """`root` and the folders in it. By default, wherever the working folder may have a study."""
    if root is None:
        folders = [*ROOT.glob("*/"), ROOT, *_started_from_here()]
    elif (path := user_path(root)).is_dir():
        folders = [path, *path.glob("*/")]
    else:
        raise InputError(f"{path} is not a folder, so it holds no studies", field="folder")
    return list(dict.fromkeys(folder.resolve() for folder in folders))


def newest_first(folders: Iterable[Path]) -> list[Listed]:
    return sorted(filter(None, map(look_at, folders)), key=lambda study: study.manifest.date, reverse=True)


def studies(root: str | os.PathLike[str] | None = None) -> list[Listed]:
    return newest_first(places(root))


def named(name: str | os.PathLike[str]) -> list[Listed]:
    return [study for study in studies() if os.fspath(name) in (study.name, study.folder.name)]


def find(folder_or_name: str | os.PathLike[str]) -> Listed:
    if found := look_at(user_path(folder_or_name)):
        return found
    wanted = os.fspath(folder_or_name)
    namesakes = named(wanted)
    if len(namesakes) == 1:
        return namesakes[0]
    if namesakes:
        folders = ", ".join(str(study.folder) for study in namesakes)
        raise InputError(f"{len(namesakes)} studies are named {wanted!r}. Give one's folder: {folders}", field="folder")
    known = studies()
    advice = suggest(wanted, [study.name for study in known]) if known else ""
    raise InputError(f"{wanted!r} is neither a study's folder nor its name. {advice}".strip(), field="folder")


# ---- Studies whose output_dir is not under runs/


def _index() -> Path:
    return data_root() / "studies" / digest(str(Path.cwd()))


def remember(folder: Path) -> None:
    """So that the working folder's list has it. If that cannot be noted, it is still listed by its own folder."""
    if folder.parent != ROOT.resolve():
        with contextlib.suppress(OSError):
            write_atomically(_index() / digest(str(folder)), os.fsencode(folder))


def _started_from_here() -> Iterator[Path]:
    for note in _index().glob("[!.]*"):
        yield Path(os.fsdecode(note.read_bytes()))
