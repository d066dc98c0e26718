"""The model of a forecast: a published shape, a lone config.json, or any model that can be run."""

import json
from pathlib import Path
from typing import Any

from workbench.catalog.architecture import Architecture
from workbench.catalog.families import PRESETS, SHAPES
from workbench.config import Config
from workbench.errors import refuse, suggest
from workbench.files import data_dir, digest, user_path, write_atomically
from workbench.weights.describe import read_shape
from workbench.weights.source import find_model, read_model_json


def describe(model: str) -> tuple[dict[str, Any], Path | None]:
    """The config.json of a shape, a file or any model that can be run; and its tokenizer's folder, if any."""
    if shape := {name.lower(): shape for name, shape in SHAPES.items()}.get(model.lower()):
        return shape, None
    path = user_path(model)
    if path.is_file():
        folder = path.parent if path.name == "config.json" else None
        return read_model_json(model, path), folder
    if model not in PRESETS and "/" not in model and not path.is_dir():
        hint = suggest(model, [*SHAPES, *PRESETS])
        raise refuse("model", model, f"is not a built-in shape, a config.json, a folder or a hub name. {hint}")
    source = find_model(model)
    return source.config, source.tokenizer_folder


def store_config_json(text: str) -> Path:
    """Saves the text of a config.json in the user's data folder, so that a Config can name it as its model."""
    try:
        shape = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise refuse("model", f"{text[:20]}…", f"is not valid JSON: {error}") from None
    path = data_dir("given") / f"config-{digest(shape)}.json"
    write_atomically(path, text.encode())
    return path


def architecture_of(c: Config) -> Architecture:
    config_json, _ = describe(c.model)
    model, _ = read_shape(config_json, c.model_overrides, c.model)
    return model


def passed_over(c: Config) -> list[str]:
    """The keys of the model's config.json that a forecast does not model, and that a run would refuse."""
    config_json, _ = describe(c.model)
    _, keys = read_shape(config_json, c.model_overrides, c.model)
    return keys
