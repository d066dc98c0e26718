"""The checkpoint format: finding a checkpoint, checking it, and reading tensors by global name.

A checkpoint is a folder of `rank-N.safetensors` files and a `checkpoint.json`. Each file holds flat
fragments of tensors, and lists in its header where each belongs in the whole. The folder is written
under another name and renamed when whole, so it is complete or absent. See docs/checkpoints.md.
"""

import collections
import dataclasses
import hashlib
import json
import math
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic
from safetensors import safe_open

from workbench.config import Config
from workbench.data.batches import Array
from workbench.data.schedule import Schedule
from workbench.errors import InputError, first_line, refuse
from workbench.files import unsealed_json, user_path
from workbench.model.weights import Piece

FORMAT = 1
MANIFEST = "checkpoint.json"
KINDS = ("weight", "first_moment", "second_moment")
_KEPT_ON_RESUMING = (
    "lora",
    "lora_rank",
    "lora_target_modules",
    "lora_alpha",
    "pairs_per_step",
    "ref_model_update_steps",
)


class Manifest(pydantic.BaseModel):
    format: int
    id: str
    step: int = pydantic.Field(ge=1)  # with the seed, this is also the schedule's and the dropout's state
    pairs_seen: int
    data: str  # a hash of those pairs' tokens, in order
    origin: dict[str, str]  # the starting weights
    config: dict[str, Any]
    model_config_json: dict[str, Any]
    template_time: datetime | None = None  # what the chat template was told, and is told again on resuming
    template: str | None = None  # its text, since a file may change before the weights are exported
    written: float
    files: dict[str, str]  # name -> SHA-256


class Location(NamedTuple):
    """Elements [first, first + count) of a block of rows and columns of the whole."""

    shape: list[int]
    rows: list[int]
    columns: list[int]
    first: int


def location(piece: Piece, first: int) -> Location:
    return Location(
        list(piece.shape), [piece.rows.start, piece.rows.stop], [piece.columns.start, piece.columns.stop], first
    )


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def data_hash(schedule: Schedule, steps: int) -> str:
    """Of the tokens of the first so many steps."""
    state = hashlib.sha256()
    for index in schedule.seen(steps):
        for part in schedule.examples[index][:3]:
            state.update(np.append(part, -1).astype("<i8").tobytes())
    return state.hexdigest()[:16]


def _manifest(folder: Path) -> Manifest:
    try:
        return Manifest(**unsealed_json((folder / MANIFEST).read_bytes(), FORMAT))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged: {first_line(error)}") from error


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, _manifest(folder)
        self._fragments: dict[str, list[tuple[Any, Location]]] = collections.defaultdict(list)

    @classmethod
    def find(cls, path: str | Path) -> "Checkpoint":
        """The checkpoint at `path`, or the newest one below it, with its files checked."""
        root = user_path(path).resolve()
        steps = [p for depth in range(3) for p in root.glob("*/" * depth + "step-*") if p.name[5:].isdecimal()]
        last_of_each_run = {p.parent: p for p in sorted(steps, key=lambda p: int(p.name[5:]))}
        below = list(last_of_each_run.values())
        folders = [root] if (root / MANIFEST).exists() or any(root.glob("rank-*.safetensors")) else below
        if not folders:
            raise InputError(f"{path} holds no checkpoint; train with save_steps to write one")
        found = max(map(cls, folders), key=lambda checkpoint: checkpoint.manifest.written)
        for name, expected in found.manifest.files.items():
            file = found.folder / name
            if not re.fullmatch(r"rank-\d+\.safetensors", name) or not file.is_file() or file_hash(file) != expected:
                raise InputError(f"{file} is damaged or missing; name an earlier checkpoint")
        return found

    def differences(self, config: dict[str, Any]) -> list[str]:
        """The settings in which these effective values are another training, however long or split."""
        deciding = {name for name, setting in Config.settings().items() if setting.mathematics}
        deciding -= {"max_steps", "num_train_epochs", "resume_from_checkpoint"}
        return sorted(name for name in deciding if self.manifest.config.get(name) != config.get(name))

    def fragments(self) -> dict[str, list[tuple[Any, Location]]]:
        """By "kind/name": the open file and the location of each fragment."""
        if not self._fragments:
            for name in self.manifest.files:
                file = safe_open(self.folder / name, "np")
                for key, where in json.loads(file.metadata()["locations"]).items():
                    self._fragments[key].append((file, Location(*where)))
        return self._fragments

    def whole(self, kind: str, name: str) -> Array:
        shape = self.fragments()[f"{kind}/{name}"][0][1].shape
        piece = Piece.whole(name, *shape)
        return self.read(kind, piece, 0, piece.size).reshape(shape)

    def read(self, kind: str, piece: Piece, first: int, count: int) -> Array:
        """Elements of a flattened piece, however the run that saved them was split."""
        key, wanted = f"{kind}/{piece.name}", location(piece, first)
        stored = self.fragments().get(key, [])
        for file, where in stored:
            lo = first - where.first
            if where[:3] == wanted[:3] and 0 <= lo <= file.get_slice(key).get_shape()[0] - count:
                return file.get_slice(key)[lo : lo + count]
        whole = np.full((piece.shape[0], math.prod(piece.shape[1:])), np.nan, np.float32)
        for file, where in stored:
            values, block = file.get_tensor(key), whole[slice(*where.rows), slice(*where.columns)]
            block.flat[where.first : where.first + len(values)] = values
        values = whole.reshape(piece.shape)[piece.region].ravel()[first : first + count]
        if np.isnan(values).any():
            raise InputError(f"{self.folder} lacks the {kind} of {piece.name}")
        return values


def to_resume(found: Checkpoint, c: Config, origin: dict[str, str], schedule: Schedule) -> Schedule:
    """The steps that follow on from a checkpoint, if this run can continue it."""
    saved, now = found.manifest, c.model_dump(mode="json")

    def refused(problem: str) -> InputError:
        return refuse("resume_from_checkpoint", c.resume_from_checkpoint, f"{found.folder} {problem}")

    if saved.origin != origin:
        what = "shape" if saved.origin["shape"] != origin["shape"] else "starting weights"
        raise refused(f"is from another model: {saved.config['model']!r} with other {what}")
    for name in _KEPT_ON_RESUMING:
        if saved.config[name] != now[name]:
            raise refused(f"was trained with {name}={saved.config[name]!r}; set that again")
    if saved.pairs_seen >= len(schedule.order):
        raise refused(f"is at step {saved.step} already; raise max_steps or num_train_epochs")
    schedule = schedule.after(saved.step, saved.pairs_seen)
    if c.max_steps:
        schedule = dataclasses.replace(schedule, order=schedule.order[: c.max_steps * c.pairs_per_step])
    if saved.step >= schedule.steps:
        raise refused(f"is at step {saved.step} already; raise max_steps")
    if saved.data != data_hash(schedule, saved.step):
        raise refused("has seen other pairs than this run would have by then; keep data, seed, shuffle and limits")
    return schedule
