"""Reads a Config from a file: the workbench's own, or another trainer's."""

import json
import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.config import Config
from workbench.config.config import overlaid
from workbench.config.text import read_values
from workbench.errors import ConfigError, InputError
from workbench.handoff.launch_import import Reading, is_launch_file, translate
from workbench.rules import make_config
from workbench.runner.plan import Design, base_for, join_axes

_OF_AN_ABLATION = ("vary", "design")


class Ablation(NamedTuple):
    """The arguments of `ablate`."""

    base: Config
    axes: dict[str, Any]
    design: Design

    def file_text(self) -> str:
        """As a JSON config file, which `read_ablation` reads back."""
        values = self.base.given()
        if self.axes:
            values |= {"vary": self.axes, "design": self.design}
        return json.dumps(values, indent=2, ensure_ascii=False) + "\n"


def load_config(path: str | os.PathLike[str] | None, /, **changes: Any) -> Config:
    """A JSON or YAML file of settings, with any changes on top.

    It may be a DPO config of PaddleNLP, ERNIEKit, PaddleFormers, LLaMA-Factory or TRL. A warning then lists what was
    not carried over; see docs/trainers.md.
    """
    if not path:
        return make_config(changes)
    reading = read_config(path, changes)
    if reading.notes:
        warnings.warn(_warning(path, reading), stacklevel=2)
    return reading.config


def read_config(path: str | os.PathLike[str], changes: Mapping[str, Any]) -> Reading:
    """As `load_config`, with what it would warn of."""
    values = read_values(path)
    if holds_ablation(values):
        raise ConfigError(
            f"{path} holds an ablation, and not one Config. Give it to `workbench ablate`, open it in the controls, "
            "or remove its vary and design."
        )
    if not is_launch_file(values):
        return Reading(make_config(overlaid(values, changes)), "the workbench", [])
    try:
        return translate(values, changes, os.fspath(path))
    except InputError as error:
        raise type(error)(f"{path}: {error}", field=error.field) from None


def holds_ablation(values: Mapping[str, Any]) -> bool:
    """Whether a file's values are the workbench's own, with axes or a design among them."""
    return not is_launch_file(values) and any(key in values for key in _OF_AN_ABLATION)


def read_ablation(
    values: Mapping[str, Any], changes: Mapping[str, Any], more_axes: Mapping[str, Any], design: Design | None = None
) -> Ablation:
    """From a file's values. A change fixes a setting that the file varies; `more_axes` and `design` win too."""
    in_file = join_axes(values.get("vary"), {})
    axes = {name: axis for name, axis in in_file.items() if name not in changes} | dict(more_axes)
    design = design or values.get("design") or "grid"
    fixed = {name: value for name, value in values.items() if name not in _OF_AN_ABLATION}
    return Ablation(base_for(overlaid(fixed, changes), axes, design), axes, design)


def _warning(path: object, reading: Reading) -> str:
    text = f"Not carried over from {path}, which was read as a file of {reading.trainer}:"
    for heading, lines in reading.sections().items():
        text += f"\n  {heading}:" + "".join(f"\n    {line}" for line in lines)
    return text
