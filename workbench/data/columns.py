"""A row's columns under the names that layouts use, with an account of those that were not read."""

import re
import reprlib
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

from workbench.data.messages import is_empty, is_media, is_missing
from workbench.errors import InputError

ColumnItems = tuple[tuple[str, str], ...]
"""`columns` in a form that can be a cache's key."""

_REPLY = "response|answer|completion|output|reply|text"
ALIASES = {
    **{f"{side}_{word}": side for word in _REPLY.split("|") for side in ("chosen", "rejected")},
    **{f"{word}_{side}": side for word in _REPLY.split("|") for side in ("chosen", "rejected")},
    "system_prompt": "system",
    **dict.fromkeys(["completions", "answers", "outputs", "replies", "candidates", "generations"], "responses"),
    **dict.fromkeys(["ratings", "rewards"], "scores"),
    **dict.fromkeys(["better_response_id", "better_response", "better", "preferred", "preference", "choice"], "winner"),
    "label": "winner",
}
"""Another name -> the key that it stands for, where a row has nothing under that key. The first with a value wins."""

_NUMBERED_REPLY = re.compile(rf"(?P<word>{_REPLY}|conversation|summary|option)_?(?P<label>[012ab])")
_LABELS = (("a", "b"), ("0", "1"), ("1", "2"))


class Record(dict[str, Any]):
    """A row by key. Layouts take out what they read, so whatever stays behind did not reach the pair."""

    __slots__ = ("columns", "names", "remarks")
    columns: ColumnItems  # as the user gave them
    names: dict[str, str]  # key -> the column's name in the file
    remarks: list[str]  # what a layout decided or left out

    def name(self, key: str) -> str:
        return self.names.get(key, key)

    def columns_with(self, **more: str) -> str:
        """The whole setting to advise. It replaces the one that was given, so it keeps what still holds of that."""
        kept = {key: column for key, column in self.columns if column not in more.values()}
        return f"columns={kept | more!r}"

    def take(self, key: str) -> Any:
        """Takes a column out. None if it holds nothing."""
        value = self.pop(key, None)
        return None if value is None or is_empty(value) else value

    def unread(self) -> list[str]:
        """The names of the columns that still hold something."""
        return [self.names.get(key, key) for key, value in self.items() if not is_empty(value)]


class _Header(NamedTuple):
    """What follows from a row's column names alone."""

    names: dict[str, Any]  # key -> the column that holds it
    aliases: list[tuple[str, str]]  # a key, and the key that it stands for
    remarks: list[str]


@lru_cache(maxsize=1024)
def normal_key(key: Any) -> str:
    """`Chosen Response`, `chosenResponse` and `chosen-response` are all `chosen_response`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(key)).casefold()
    return "_".join(re.findall(r"[^\W_]+", words)) or words


def listed(keys: Collection[Any]) -> str:
    return ", ".join(map(reprlib.repr, list(keys)[:20])) or "no columns"


def rename(row: dict[Any, Any], columns: ColumnItems, known: frozenset[str]) -> Record:
    """The row under the `known` keys. `columns` maps such a key to one of the row's names."""
    header = _header(tuple(row), columns, known)
    record = Record(zip(header.names, map(row.__getitem__, header.names.values()), strict=True))
    record.columns = columns
    record.names = header.names
    record.remarks = header.remarks.copy()
    for alias, key in header.aliases:
        if is_missing(record.get(key)):
            record[key] = record.pop(alias)
            record.names = record.names | {key: header.names[alias]}
    return record


def refuse_media(record: Record) -> None:
    for key in record:
        if is_media(key) and not is_empty(record[key]):
            raise InputError(
                f"the column {record.name(key)!r} holds {reprlib.repr(record[key])}, but only text can be trained on. "
                "Remove the records that need it, or the column if the text stands alone."
            )


@lru_cache(maxsize=256)
def _header(given: tuple[Any, ...], columns: ColumnItems, known: frozenset[str]) -> _Header:
    names: dict[str, Any] = {}
    for name in given:
        key = normal_key(name)
        if key in names and (key in known or key in ALIASES):
            raise InputError(f"two columns are both named {key!r}. Rename one.")
        names[f"{key} {len(names)}" if key in names else key] = name
    if absent := [column for _, column in columns if normal_key(column) not in names]:
        raise InputError(f"columns names {absent[0]!r}, but the columns here are {listed(given)}", field="columns")
    mapped = {key: normal_key(column) for key, column in columns}
    numbered = {} if "response_a" in mapped else _two_replies(names)
    remarks = []
    winner = next((name for key, name in names.items() if _names_a_winner(key)), None)
    if winner and {mapped.get("chosen"), mapped.get("rejected")} == set(numbered.values()):
        del mapped["chosen"], mapped["rejected"]
        remarks.append(f"the column {winner!r} says which reply is chosen, and overrides the order in columns")
    if not set(numbered.values()) & set(mapped.values()):
        mapped |= numbered
    others = {key: name for key, name in names.items() if key not in mapped.values()}
    displaced = {f"{key} unmapped": name for key, name in others.items() if key in mapped}
    names = others | displaced | {key: names[source] for key, source in mapped.items()}
    aliases = [(alias, key) for alias, key in ALIASES.items() if alias in names and key not in mapped]
    return _Header(names, aliases, remarks)


def _names_a_winner(key: str) -> bool:
    return key.startswith("winner") or ALIASES.get(key) == "winner"


def _two_replies(keys: Collection[str]) -> dict[str, str]:
    """Such as {"response_a": "answer_0", "response_b": "answer_1"}; empty if no two keys are numbered replies."""
    found = {match.group("word", "label"): key for key in keys if (match := _NUMBERED_REPLY.fullmatch(key))}
    for word, _ in found:
        for first, second in _LABELS:
            if (word, first) in found and (word, second) in found:
                return {"response_a": found[word, first], "response_b": found[word, second]}
    return {}
