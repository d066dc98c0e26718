"""Which folder a plan belongs to. A study that has grown, or is timed differently, keeps the one that it has."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from workbench.config import identity
from workbench.files import digest, user_path
from workbench.results import labels, manifest, store
from workbench.results.listing import ROOT
from workbench.results.manifest import Manifest
from workbench.runner.plan import Plan

_MOST_AXES_IN_A_NAME = 3
_LONGEST_NAME = 60  # characters; of four bytes each, they still make a file's name


def identities(plan: Plan) -> list[str]:
    """Of its configurations, whatever study they are in."""
    return [digest(identity.settings(run.values() | dict.fromkeys(identity.WHOLE_STUDY))) for run in plan.runs]


def axes_of(plan: Plan) -> list[str]:
    return list(manifest.axes_of([run.given.given() for run in plan.runs]))


def existing(plan: Plan, *, ablation: bool) -> Path | None:
    """Its output_dir; or the study under runs/ that has its name, or that it continues. None if it begins a new one."""
    config = plan.runs[0].config
    if config.output_dir:
        return user_path(config.output_dir).resolve()
    studies = {folder.resolve(): manifest.read(folder) for folder in sorted(ROOT.glob("*/"))}
    for folder, found in studies.items():
        if config.study_name == ((found and found.name) or folder.name):
            return folder

    own = set(identities(plan))
    axes = set(axes_of(plan))

    def is_continued(found: Manifest) -> bool:
        """It shares a configuration, and has no axis that the plan lacks."""
        was_placed_by_hand = any("output_dir" in given for given in found.configs)
        has_another_name = config.study_name and found.name
        if was_placed_by_hand or has_another_name or found.ablation != ablation:
            return False
        return not own.isdisjoint(found.identities) and axes >= found.axes.keys()

    shared = {
        folder: len(own & {*found.identities}) for folder, found in studies.items() if found and is_continued(found)
    }
    return max(shared, key=shared.__getitem__, default=None) or _of_the_first_release(plan, ablation)


def _of_the_first_release(plan: Plan, ablation: bool) -> Path | None:
    how_long = dict.fromkeys(("resolution", "timing_seconds"))
    settings = digest([identity.settings(run.values() | how_long) for run in plan.runs])
    folder = ROOT / f"{'study' if ablation else 'run'}-{settings[:8]}"
    return folder.resolve() if folder.is_dir() else None


def free(plan: Plan, *, ablation: bool) -> Path:
    """Where a new study would go: under runs/, by its name, or else by its model and axes."""
    names = _numbered(as_file_name(plan.runs[0].config.study_name or _described(plan, ablation)))
    return next(ROOT.resolve() / name for name in names if not os.path.lexists(ROOT / name))


def make(plan: Plan, *, ablation: bool) -> Path:
    store.check_writable(ROOT.resolve())
    while True:
        with contextlib.suppress(FileExistsError):  # another study has just taken the name
            folder = free(plan, ablation=ablation)
            folder.mkdir()
            return folder


def _described(plan: Plan, ablation: bool) -> str:
    axes = axes_of(plan)
    words = [labels.short_name(axis) for axis in axes] if ablation else ["run"]
    if len(words) > _MOST_AXES_IN_A_NAME:
        words = [words[0], f"and {len(words) - 1} more"]
    model = [] if "model" in axes else [Path(plan.runs[0].config.model).name]
    return " ".join([*model, *words])


def as_file_name(text: str) -> str:
    return re.sub(r"[^\w.=]+", "-", text)[:_LONGEST_NAME].strip("-.") or "study"


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
