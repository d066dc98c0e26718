"""The text that a chat template puts around turns, and data that has such text already."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from workbench.data.messages import turn
from workbench.data.pairs import Message, Pair, shared_start
from workbench.data.spans import TAG, Spans
from workbench.data.templates import ChatTemplate, RefusedError

_ASKED, _ANSWERED, _ASKED_AGAIN = "\ufdd2", "\ufdd3", "\ufdd4"  # no characters, so no template has them
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}},
}
_MARKER = re.compile(
    r"<[|｜][^<>\s]+[|｜]>|\[/?INST\]|<</?SYS>>|<(start|end)_of_turn>|<(bos|eos)>|\[gMASK\]|\A\s*<s>|</s>\s*\Z"
)
_CUE_IN_WORDS = re.compile(r"(?im)(^(#+ ?)?(assistant|bot|gpt)|^#+ ?response| assistant) ?:\s*\Z")
_CUE_LENGTH = 40  # characters at a prompt's end in which to look for it


@dataclass(frozen=True)
class Frame:
    """Each is empty if the template does not render the small conversation that would show it."""

    opening: str  # before the first question
    cues: list[str]  # between a question and its answer: as the generation prompt has it, and as a finished turn does
    closing: str  # after the last answer
    before_question: str  # between an answer and the next question
    before_result: str  # between a call and its result
    is_open: bool  # the last answer is rendered, and only white space follows it
    bos: str
    eos: str

    @cached_property
    def question_marker(self) -> str:
        """What stands before every question, the first and the later ones."""
        return shared_start(self.opening[::-1], self.before_question[::-1])[::-1]

    @cached_property
    def beginnings(self) -> tuple[str, ...]:
        """A prompt that the template has rendered begins with one of these."""
        first_word = re.match(rf"\s*({TAG.pattern}|\S+)", self.opening.removeprefix(self.bos))
        return tuple(text for text in (self.bos, self.question_marker.strip(), first_word and first_word[1]) if text)

    @cached_property
    def endings(self) -> tuple[str, ...]:
        """The tokens that may close a reply, from the outermost in."""
        return tuple(filter(None, (self.eos, *reversed(TAG.findall(self.closing)))))

    @cached_property
    def tagged_cues(self) -> tuple[str, ...]:
        return tuple(cue.strip() for cue in self.cues if TAG.search(cue))


def frame_of(template: ChatTemplate, bos: str, eos: str, *, needs_tools: bool) -> Frame:
    question, answer = turn("user", _ASKED), turn("assistant", _ANSWERED)
    empty = Pair([], [], [], [_TOOL] if needs_tools else None)

    def between(start: str, end: str, messages: list[Message], generation_prompt: bool = False) -> str:
        try:
            text = template.render(empty, messages, generation_prompt)
        except RefusedError:
            return ""
        found = re.search(f"(?s){start}(.*?){end}", text)
        return found[1] if found else ""

    prompted = between(_ASKED, r"\Z", [question], generation_prompt=True)
    finished = between(_ASKED, _ANSWERED, [question, answer])
    result = turn("tool", _ASKED_AGAIN) | {"tool_call_id": _CALL["id"]}
    return Frame(
        opening=between(r"\A", _ASKED, [question], generation_prompt=True),
        cues=[cue for cue in (finished, prompted, shared_start(prompted, finished)) if cue.strip()],
        closing=between(_ANSWERED, r"\Z", [question, answer]),
        before_question=between(_ANSWERED, _ASKED_AGAIN, [question, answer, turn("user", _ASKED_AGAIN)]),
        before_result=between(_ANSWERED, _ASKED_AGAIN, [question, answer, result]),
        is_open=between(r"\A", r"\Z", [question, answer]).rstrip().endswith(_ANSWERED),
        bos=bos,
        eos=eos,
    )


def _without_closing(text: str, frame: Frame) -> str:
    for end in frame.endings:
        if text.rstrip().endswith(end):
            text = text.rstrip().removesuffix(end)
    return text


def already_templated(pair: Pair, frame: Frame) -> Spans | None:
    """The pair's own texts, if they are three that this template has rendered. A missing BOS or closing is added."""
    prompt = pair.prompt[0]["content"]
    if not (prompt.lstrip().startswith(frame.beginnings) and frame.question_marker.strip() in prompt):
        return None
    if pair.tools or [message.keys() for message in pair.turns] != [{"role", "content"}] * 3:
        return None
    _, chosen, rejected = (message["content"] for message in pair.turns)
    if chosen.startswith(prompt) and rejected.startswith(prompt):
        chosen, rejected = chosen.removeprefix(prompt), rejected.removeprefix(prompt)
    # Some sets leave the generation prompt, or only its last white space, to the replies.
    shared = prompt + shared_start(chosen, rejected)
    ends = [shared.rfind(cue) + len(cue) for cue in frame.cues if cue in shared]
    ends = ends or [len(prompt) for cue in frame.cues if prompt.rstrip().endswith(cue.strip())]
    if not ends or TAG.search(prompt[max(ends) :].replace("<think>", "")):
        return None
    head = shared[: max(*ends, len(prompt))]
    good, bad = (_without_closing((prompt + text)[len(head) :], frame) for text in (chosen, rejected))
    if frame.opening.startswith(frame.bos):
        head = frame.bos + head.removeprefix(frame.bos)
    return Spans(head, [good + frame.closing], [bad + frame.closing])


def without_own_markers(pair: Pair, frame: Frame) -> Pair:
    """Without a leading BOS or closing tokens, which the template would write a second time."""
    first = pair.prompt[0]
    bos = frame.bos
    if bos and first["content"].startswith(bos) and frame.opening.startswith(bos):
        pair = replace(pair, prompt=[first | {"content": first["content"].removeprefix(bos)}, *pair.prompt[1:]])
    sides = [pair.chosen, pair.rejected]
    texts = [_without_closing(side[-1]["content"], frame) for side in sides]
    if texts == [side[-1]["content"] for side in sides]:
        return pair
    chosen, rejected = ([*side[:-1], side[-1] | {"content": text}] for side, text in zip(sides, texts, strict=True))
    return replace(pair, chosen=chosen, rejected=rejected)


def looks_templated(pair: Pair, frame: Frame, special_tokens: list[str]) -> bool:
    """Whether the text holds the markers of this template or of a well-known one, or special tokens."""
    asked = pair.prompt[-1]["content"][-_CUE_LENGTH:].rstrip()
    if asked.endswith(":") and _CUE_IN_WORDS.search(asked):
        return True
    if asked.endswith(frame.tagged_cues):
        return True
    texts = [message["content"] for message in pair.turns]
    marked = [text for text in texts if "<" in text or "[" in text]
    return any(_MARKER.search(text) or not set(TAG.findall(text)).isdisjoint(special_tokens) for text in marked)
