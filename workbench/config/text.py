"""Settings as people write them: in a JSON or YAML file, or after `--set` and `--vary`."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from typing import Any, get_args

import yaml

from workbench.config.config import LISTS, Config
from workbench.config.syntax import line_of_key, parse_tree, too_large
from workbench.errors import ConfigError
from workbench.files import user_path
from workbench.text import decode
from workbench.topology.link import parse_link

LARGEST_FILE = 2**20  # bytes
DEEPEST = 16
MOST_VALUES = 100_000  # YAML's aliases can make a small file unfold without end

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
# What pasting from a web page or a chat leaves behind.
_FENCE = re.compile(r"\A\s*?```\w*|^```\s*\Z", re.MULTILINE)
_ODD_SPACES = re.compile(r"^[ \t\xa0]+|(?<=\w:)\xa0+", re.MULTILINE)
_TEXT_FIELDS = (
    "model",
    "data",
    "chat_template",
    "output_dir",
    "resume_from_checkpoint",
    "expert_placement",
    "hosts",
    "columns",
    "study_name",
)
# Other trainers' keys for names and paths. A revision such as 1234e56 is no number.
_NAME_ENDINGS = ("_path", "_dir", "_revision", "dataset", "dataset_name", "dataset_config")


def key_name(key: str) -> str:
    """`Max-Steps` is `max_steps`. What follows a dot belongs to the user, and stays as it is."""
    field, dot, inner = key.strip().partition(".")
    return re.sub(r"[\s-]+", "_", field.lower()) + dot + inner


def scalar(key: str, text: str) -> Any:
    """An unquoted value. YAML's own rules would read `1e-6` as text and `010` as eight."""
    word = text.strip().lower()
    field = key.partition(".")[0]
    if word in ("", "~", "null") or (word == "none" and field not in ("sharding", "chat_template")):
        return None
    if field in _TEXT_FIELDS:
        return text.strip()
    if _NUMBER.fullmatch(word) and len(word) < 100 and not field.endswith(_NAME_ENDINGS):
        return int(word) if word.lstrip("+-").isdecimal() else float(word)
    return _WORDS.get(word, text.strip())


def parse_value(key: str, text: str) -> Any:
    """A command-line value: JSON if it looks like a list, an object or a quoted string."""
    is_jinja = key == "chat_template" and text.lstrip().startswith("{")
    is_python_text = re.fullmatch(r"'[^']*'", text.strip())  # as advice writes a value
    if is_python_text or (text.lstrip().startswith(("[", "{", '"')) and not is_jinja):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return _parse(text, f"the value of {key}", key)
    return scalar(key, text)


def split_assignment(text: str) -> tuple[str, str]:
    """The setting's name in `key=value`, and the value's text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise ConfigError(f"{text.strip()}: write it as key=value")
    return key_name(key), value


def parse_assignments(texts: Iterable[str]) -> dict[str, Any]:
    return {key: parse_value(key, value) for key, value in map(split_assignment, texts)}


def parse_axis(key: str, text: str) -> list[Any]:
    """`a,b,c`, or one JSON list."""
    if text.lstrip().startswith("["):
        return parse_value(key, text)
    if not all(part.strip() for part in text.split(",")):
        raise ConfigError(f"{key}={text!r}: an axis has an empty value; write null for the default", field=key)
    return [parse_value(key, part) for part in text.split(",")]


def split_values(key: str, text: str) -> list[str]:
    """The values in a text that someone typed for a setting: commas or semicolons part them, unless they are its own."""
    if _is_one_value(key, text.strip()):
        parts = [text]
    elif key in LISTS:
        parts = text.split(";")
    elif key == "loss_type":
        parts = re.split(r"[,;\s]", re.sub(r"\s*\+\s*", "+", text))
    else:
        parts = re.split("[,;]", text)
    return [part.strip() for part in parts if part.strip()]


def _is_one_value(key: str, text: str) -> bool:
    """A path that exists, a template, a link with its latency, or text for a setting that has no axis."""
    if key in ("link", "intra_node_link"):
        with contextlib.suppress(ValueError):
            return bool(parse_link(text.replace(" ", "")))
    if key == "chat_template" and ("{{" in text or "{%" in text):
        return True
    if setting := Config.settings().get(key):
        is_text = str in (annotation := Config.model_fields[key].annotation, *get_args(annotation))
        return is_text and (setting.whole_study or os.path.exists(user_path(text)))
    return False


def _parse(text: str, origin: str, key: str = "") -> Any:
    """The values in a JSON or YAML text, or None if it has none. `key` names the setting, if the text is its value."""
    visited = 0

    def convert(node: yaml.Node, key: str, depth: int) -> Any:
        nonlocal visited
        visited += 1
        if depth > DEEPEST or visited > MOST_VALUES:
            raise too_large(origin)
        if isinstance(node, yaml.ScalarNode):
            return _scalar_value(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, key, depth + 1) for item in node.value]
        found: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name_node, value in node.value:
            if name_node.value == "<<":  # YAML's merge: the keys of other mappings, unless this one has them
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(other, yaml.MappingNode):
                        raise ConfigError(f"{origin}, line {line_of_key(name_node, text)}: << takes a mapping")
                    merged = convert(other, key, depth + 1) | merged
                continue
            # Only the outermost names and those of axes are settings. Others belong to the user or the model.
            name = key_name(str(name_node.value)) if key in ("", "vary") else str(name_node.value)
            converted = convert(value, name if key in ("", "vary") else key, depth + 1)
            if found.setdefault(name, converted) != converted:
                raise ConfigError(f"{origin}, line {line_of_key(name_node, text)}: {name} is given twice; keep one")
        return merged | found

    tree = parse_tree(text, origin)
    return None if tree is None else convert(tree, key, depth=0)


def _scalar_value(node: yaml.ScalarNode, key: str) -> Any:
    # JSON writes an emoji as two escapes, which the parsers leave apart.
    text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    is_quoted = bool(node.style)
    # Config reads numbers from text for its own fields, but it cannot know the types of a model's.
    return text if is_quoted and not key.startswith("model_overrides") else scalar(key, text)


def read_values(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a JSON or YAML file, by name. Config has yet to check them."""
    if (values := _read(path, "")) is None:
        raise ConfigError(f"{path} holds no settings; leave the file out to run with the defaults")
    return values


def read_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A JSON or YAML file that a config refers to. Its keys are not settings, and stay as they are written."""
    return _read(path, "document") or {}


def _read(path: str | os.PathLike[str], key: str) -> dict[str, Any] | None:
    """None if the file holds no value."""
    try:
        with user_path(path).open("rb") as file:
            raw = file.read(LARGEST_FILE + 1)
    except (OSError, ValueError) as error:  # the second for a NUL in the path
        raise ConfigError(f"cannot read the config file {path}: {getattr(error, 'strerror', error)}") from None
    if len(raw) > LARGEST_FILE:
        raise ConfigError(f"{path} is over 1 MiB, too large for a config; is it the data file?")
    text = _FENCE.sub("", decode(raw, str(path)))
    # In YAML, | and > may open a block of the user's own text, whose spaces must stay as they are.
    if "|" not in text and ">" not in text:
        text = _ODD_SPACES.sub(lambda match: " " * len(match[0]), text)
    values = _parse(text, str(path), key)
    if not isinstance(values, dict | None):
        raise ConfigError(f"{path} must hold settings as `key: value` pairs, or one JSON object")
    return values
