"""Pair -> text under one chat template, with a remark on all that did not get there as it was given."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from workbench.data import frames, spans
from workbench.data.pairs import Message, Pair, shared_start
from workbench.data.remedies import REMEDIES, Remedy, arguments_as_text, calls_as_text, tools_as_text
from workbench.data.spans import Spans
from workbench.data.templates import ChatTemplate, RefusedError
from workbench.data.tracing import Loss, Trace, is_plainly_whole, unread_keys

_TEMPLATED = "the text is already templated, as this chat template would do it, so it is taken as it is"
_MARKERS = "the text is already templated with a BOS or a closing token, which is not written twice"
_TEMPLATED_OTHERWISE = (
    "the text holds special tokens or looks already templated, and is templated again. If it is, give plain text or "
    "messages, or set chat_template='none' to take it as it is"
)
_RESERVED = ("messages", "add_generation_prompt")  # arguments that a record cannot set


class Rendering(NamedTuple):
    spans: Spans
    remarks: list[str]
    pair: Pair | None = None  # before `remedies`; None if its text was already templated
    remedies: Sequence[Remedy] = ()


def written_out(pair: Pair, template: ChatTemplate) -> Pair:
    """Tools and calls become JSON text for a template that never mentions them."""
    if "tool_calls" not in template.source and any("tool_calls" in message for message in pair.turns):
        pair = calls_as_text(pair, template)
    return pair if "tools" in template.source else tools_as_text(pair, template)


class Chat:
    """`is_plain` is for the template that only joins texts, where a model has none."""

    def __init__(
        self, template: ChatTemplate, special_tokens: dict[str, str], markers: list[str], *,
        is_plain: bool = False, needs_tools: bool = False,
    ) -> None:  # fmt: skip
        self.template = template
        self.is_plain = is_plain
        self._needs_tools = needs_tools
        self._markers = markers  # all the tokenizer's special tokens
        self._bos = special_tokens.get("bos_token", "")
        self._eos = special_tokens.get("eos_token", "")

    @functools.cached_property
    def frame(self) -> frames.Frame:
        return frames.frame_of(self.template, self._bos, self._eos, needs_tools=self._needs_tools)

    @property
    def leaves_open(self) -> bool:
        """Whether nothing closes the assistant's last turn."""
        return self.is_plain or self.frame.is_open

    def spans(self, pair: Pair, remedies: Sequence[Remedy] = ()) -> Spans:
        split = spans.joined if self.is_plain else spans.templated
        return split(self.template, self._changed(pair, remedies))

    def render(self, pair: Pair) -> Rendering:
        remarks = list(self._unread_arguments(pair))
        chosen, rejected = _up_to_last_answer(pair.chosen), _up_to_last_answer(pair.rejected)
        if len(chosen) + len(rejected) < len(pair.chosen) + len(pair.rejected):
            remarks.append("turns after the assistant's last in a reply are left out, since nothing scored follows")
            pair = replace(pair, chosen=chosen, rejected=rejected)
        if not self.is_plain:
            if as_given := frames.already_templated(pair, self.frame):
                return Rendering(as_given, [*remarks, _TEMPLATED])
            if (bare := frames.without_own_markers(pair, self.frame)) is not pair:
                remarks.append(_MARKERS)
                pair = bare
            if frames.looks_templated(pair, self.frame, self._markers):
                remarks.append(_TEMPLATED_OTHERWISE)

        remedies, found = self._without_error(pair)
        if _has_python_arguments(pair, found):
            remedies.insert(0, Remedy(arguments_as_text, lambda loss: False))
            found = self.spans(pair, remedies)
        try:
            remedies, found, losses = self._with_least_loss(pair, remedies, found)
            remarks += [loss.remark for loss in losses]
        except RefusedError:
            remarks.append("the chat template takes only certain values, so what it drops could not be checked")
        remarks += [remedy.remark for remedy in remedies if remedy.remark]
        remarks += unread_keys(pair, functools.partial(self.spans, remedies=remedies), found)
        return Rendering(found, list(dict.fromkeys(remarks)), pair, remedies)

    def lead(self, rendering: Rendering) -> str:
        """The prompt's text up to its first question: BOS, the system turn and the user's marker."""
        prompt = rendering.spans.prompt
        if rendering.pair is None:
            marker = self.frame.question_marker
            return prompt[: prompt.find(marker) + len(marker)] if marker in prompt else ""
        turns = rendering.pair.prompt.copy()
        first = next((index for index, message in enumerate(turns) if message["role"] != "system"), 0)
        turns[first] = turns[first] | {"content": "\ufdd1"}
        other = self._changed(replace(rendering.pair, prompt=turns), rendering.remedies)
        return shared_start(prompt, self.template.render(other, other.prompt, True))

    def _changed(self, pair: Pair, remedies: Sequence[Remedy]) -> Pair:
        pair = written_out(pair, self.template)
        for remedy in remedies:
            pair = remedy.change(pair, self.template)
        return pair

    def _unread_arguments(self, pair: Pair) -> Iterator[str]:
        for name in pair.template_arguments or ():
            if name in _RESERVED or name not in self.template.variables:
                yield f"the chat template does not read {name!r} of chat_template_kwargs"

    def _without_error(self, pair: Pair) -> tuple[list[Remedy], Spans]:
        """The fewest remedies with which the template takes the pair. Raises its first error if there are none."""
        try:
            return [], self.spans(pair)
        except RefusedError:
            unchanged = self._changed(pair, [])
            useful = [each for each in REMEDIES if each.for_errors and self._changed(pair, [each]) != unchanged]
            for count in range(1, len(useful) + 1):
                for remedies in itertools.combinations(useful, count):
                    with contextlib.suppress(RefusedError):
                        return list(remedies), self.spans(pair, remedies)
            raise

    def _with_least_loss(
        self, pair: Pair, remedies: list[Remedy], found: Spans
    ) -> tuple[list[Remedy], Spans, list[Loss]]:
        """Adds each remedy that brings more of the pair into the text."""
        if is_plainly_whole(pair, found, self.template.source):
            return remedies, found, []
        trace = Trace(pair, self.template.sought)
        losses = trace.losses(functools.partial(self.spans, remedies=remedies))
        for remedy in REMEDIES if losses else ():
            tried = [*remedies, remedy]
            if not any(map(remedy.suits, losses)) or self._changed(pair, tried) == self._changed(pair, remedies):
                continue
            with contextlib.suppress(RefusedError):
                left = trace.losses(functools.partial(self.spans, remedies=tried))
                if sum(loss.letters for loss in left) < sum(loss.letters for loss in losses):
                    found = self.spans(pair, tried)
                    remedies = tried
                    losses = left
        return remedies, found, losses


def _up_to_last_answer(reply: list[Message]) -> list[Message]:
    while len(reply) > 1 and reply[-1]["role"] != "assistant":
        reply = reply[:-1]
    return reply


def _has_python_arguments(pair: Pair, found: Spans) -> bool:
    """A template that expects a call's arguments as text may print an object in Python's spelling."""
    calls = [call["function"] for message in pair.turns for call in message.get("tool_calls", ())]
    spelt = [str(call["arguments"]) for call in calls if isinstance(call.get("arguments"), dict) and call["arguments"]]
    return any(text in found.text and all(text not in turn["content"] for turn in pair.turns) for text in spelt)
