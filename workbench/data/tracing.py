"""Finds the parts of a pair that do not reach the text, whatever the chat template does with them.

Searching the text for a part proves nothing: a tool's result `open` is also in `Is the gate open?`. So the pair is
rendered once more, with each part written in a letter of its own, and those letters are counted. A key that is not
text may only steer the template, so it counts as read if the text changes without it.
"""

import dataclasses
import enum
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from workbench.data.pairs import REASONING_KEYS, Message, Pair
from workbench.data.spans import Spans
from workbench.data.templates import RefusedError

Render = Callable[[Pair], Spans]

THINK_END = "</think>"
_FIRST_LETTER = 0x20000  # of some 40,000 rare ideographs, which have no case and which no quoting escapes
_LETTERS = 40_000
_SENTENCE = 16  # characters; fewer may be part of a role, a marker or a date
_TRACED_KEYS = {"role", "content", "tool_calls", *REASONING_KEYS}
_LINKING_KEYS = {"id", "tool_call_id"}  # they tie a result to its call, as the order of the turns also does
_CALL_KEYS = {"type", "function"}


class Kind(enum.Enum):
    SYSTEM = "the system turn"
    USER = "a user's turn"
    ASSISTANT = "the assistant's text"
    TOOL = "a tool's result"
    REASONING = "the reasoning"
    CALL = "a tool call"
    DEFINITION = "a tool's definition"


class Loss(NamedTuple):
    kind: Kind
    in_reply: bool
    letters: int  # that are missing
    is_total: bool  # nothing of this kind shows in that place

    @property
    def remark(self) -> str:
        place = "a reply" if self.in_reply else "the prompt"
        return f"the chat template drops {'' if self.is_total else 'all or part of '}{self.kind.value} from {place}"


class _Part(NamedTuple):
    kind: Kind
    in_reply: bool
    letter: str
    letters: int


class _Ink:
    """Writes parts in their letters. White space, and what the template looks for, stay, so that it acts the same."""

    def __init__(self, sought: list[str]) -> None:
        self.sought = sought
        self.parts: list[_Part] = []

    def text(self, text: str, kind: Kind, in_reply: bool) -> str:
        letter = chr(_FIRST_LETTER + len(self.parts) % _LETTERS)
        kept = [re.escape(word) for word in (*self.sought, "<think>", THINK_END) if word in text]
        pieces = re.split(f"({'|'.join(kept)})", text) if kept else [text]
        pieces[::2] = [re.sub(r"\S", letter, piece) for piece in pieces[::2]]
        inked = "".join(pieces)
        self.parts.append(_Part(kind, in_reply, letter, inked.count(letter)))
        return inked

    def message(self, message: Message, in_reply: bool) -> Message:
        kind = Kind[message["role"].upper()]
        thought, end, answer = message["content"].rpartition(THINK_END)
        if end and kind is Kind.ASSISTANT:
            content = self.text(thought, Kind.REASONING, in_reply) + end + self.text(answer, kind, in_reply)
        else:
            content = self.text(message["content"], kind, in_reply)
        inked = message | {"content": content}
        for key in REASONING_KEYS:
            if isinstance(message.get(key), str):
                inked[key] = self.text(message[key], Kind.REASONING, in_reply)
        if "tool_calls" in message:
            inked["tool_calls"] = [self._call(call, in_reply) for call in message["tool_calls"]]
        return inked

    def _call(self, call: dict[str, Any], in_reply: bool) -> dict[str, Any]:
        function = call["function"] | {"name": self.text(call["function"]["name"], Kind.CALL, in_reply)}
        if isinstance(arguments := function.get("arguments"), dict):
            function["arguments"] = {name: self.text("?", Kind.CALL, in_reply) for name in arguments}
        elif arguments:
            function["arguments"] = self.text("?", Kind.CALL, in_reply)
        return call | {"function": function}

    def definition(self, value: Any, key: str = "") -> Any:
        """Only names and descriptions: templates spell a schema's other words in their own ways."""
        if isinstance(value, dict):
            return {name: self.definition(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.definition(item) for item in value]
        if isinstance(value, str) and key in ("name", "description"):
            return self.text(value, Kind.DEFINITION, in_reply=False)
        return value


def is_plainly_whole(pair: Pair, spans: Spans, source: str) -> bool:
    """Whether it needs no trace: each turn is a sentence at least, and stands whole in its place, after the one before."""
    if pair.tools:
        return False
    texts = [spans.prompt, "".join(spans.chosen), "".join(spans.rejected)]
    for turns, text in zip((pair.prompt, pair.chosen, pair.rejected), texts, strict=True):
        end = 0
        for message in turns:
            content = message["content"].strip()
            start = text.find(content, end)
            if start < 0 or len(message) > 2 or len(content) < _SENTENCE or content in source:
                return False
            end = start + len(content)
    return True


class Trace:
    """A pair, and its twin in which each part has a letter of its own."""

    def __init__(self, pair: Pair, sought: list[str]) -> None:
        ink = _Ink(sought)
        self._twin = Pair(
            [ink.message(message, in_reply=False) for message in pair.prompt],
            [ink.message(message, in_reply=True) for message in pair.chosen],
            [ink.message(message, in_reply=True) for message in pair.rejected],
            ink.definition(pair.tools),
            template_arguments=pair.template_arguments,
        )
        self._parts = [part for part in ink.parts if part.letters]

    def losses(self, render: Render) -> list[Loss]:
        text = render(self._twin).text
        missing: dict[tuple[Kind, bool], int] = defaultdict(int)
        shown = set()
        for kind, in_reply, letter, count in self._parts:
            found = text.count(letter) or text.count(json.dumps(letter).strip('"'))
            if found:
                shown.add((kind, in_reply))
            if found < count:
                missing[kind, in_reply] += count - found
        return [Loss(*place, letters, is_total=place not in shown) for place, letters in missing.items()]


def unread_keys(pair: Pair, render: Render, spans: Spans) -> Iterator[str]:
    """A remark for each key of a message or of a tool call without which the pair's `spans` are the same."""
    if all(len(message) == 2 for message in pair.turns):  # only a role and a content, as in most sets
        return
    for place, sides in (("the prompt", ["prompt"]), ("a reply", ["chosen", "rejected"])):
        turns = [message for side in sides for message in getattr(pair, side)]
        keys = {key for message in turns for key in message} - _TRACED_KEYS
        keys |= {key for message in turns for call in message.get("tool_calls", ()) for key in call} - _CALL_KEYS
        for key in sorted(keys - _LINKING_KEYS):
            changes: dict[str, Any] = {
                side: [_without(key, message) for message in getattr(pair, side)] for side in sides
            }
            try:
                is_read = render(dataclasses.replace(pair, **changes)) != spans
            except RefusedError:
                is_read = True
            if not is_read:
                yield f"the key {key!r} of a message in {place} does not reach the tokens"


def _without(key: str, message: Message) -> Message:
    kept = {name: value for name, value in message.items() if name != key}
    if "tool_calls" in kept and key not in _CALL_KEYS:
        kept["tool_calls"] = [_without(key, call) for call in kept["tool_calls"]]
    return kept
