"""Pair -> token ids, cut to the length limits."""

import importlib.metadata
import json
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.data import tokenizer_files
from workbench.data.examples import Example, Ids, Reply
from workbench.data.pairs import Message, Pair
from workbench.data.tokenizer_files import Template, TokenizerFiles
from workbench.errors import InputError, refuse
from workbench.files import digest

if TYPE_CHECKING:  # these load Jinja, which ranks do not need
    from workbench.data.chat import Chat, Rendering
    from workbench.data.spans import Spans

STARTED = datetime.now()
"""The time that templates are told. A prompt that states the date must not change between runs."""
BYTES_PER_TOKEN = 4
"""Assumed where a model comes without a tokenizer."""

_MAX_CHARACTER_BYTES = 4  # in UTF-8, and so the most tokens that one character can span


class Tokenised(NamedTuple):
    example: Example
    uncut: Ids
    remarks: list[str]  # on what does not reach the uncut tokens as it was given
    cuts: list[str]  # likewise, on what the limits remove

    @property
    def is_cut_to_identical(self) -> bool:
        return bool(self.cuts) and self.example.chosen.tolist() == self.example.rejected.tolist()


class Tokenizer:
    """A `tokenizers` model (`backend`), its tokenizer_config.json (`settings`) and its `template` or None."""

    def __init__(self, files: TokenizerFiles, template: Template | None, now: datetime) -> None:
        from workbench.data.chat import Chat
        from workbench.data.templates import ChatTemplate

        self.backend = backend = files.backend
        backend.no_truncation()
        backend.no_padding()
        self.settings = settings = files.settings
        self._is_bytes = files.is_bytes
        self.template = template
        self.now = now
        self.vocab_size: int = max(backend.get_vocab().values(), default=-1) + 1
        special = _special_tokens(settings)
        self.bos_id: int | None = backend.token_to_id(special.get("bos_token", ""))
        self.eos_id: int | None = backend.token_to_id(special.get("eos_token", ""))
        self._unknown_id: int | None = backend.token_to_id(special.get("unk_token", ""))
        self.stop_ids = {*files.stop_ids, self.eos_id}
        added = backend.get_added_tokens_decoder()
        self._markers = {number: token.content for number, token in added.items() if token.special}
        adds_bos = settings.get("add_bos_token", backend.encode("a").ids[:1] == [self.bos_id])
        self._line_break = self.ids("\n")
        self.start = [self.bos_id] if adds_bos and self.bos_id is not None else []  # of a prompt with no template
        if template is None and self.eos_id is None:
            raise InputError("with no chat template, tokenizer_config.json must name an eos_token to end replies")
        self.chats = {
            name: Chat(
                ChatTemplate(source, special, now), special, list(self._markers.values()),
                is_plain=template is None, needs_tools=name == "tool_use",
            )
            for name, source in tokenizer_files.by_name(template or tokenizer_files.PLAIN_TEMPLATE).items()
            if name in ("default", "tool_use")
        }  # fmt: skip

    @cached_property
    def identity(self) -> str:
        """Equal for two tokenizers if they make the same tokens of every pair."""
        libraries = [importlib.metadata.version(name) for name in ("tokenizers", "jinja2")]
        times = [chat.template.time_shown for chat in self.chats.values()]
        return digest(
            [self.backend.to_str(), self.settings, sorted(self.stop_ids - {None}), self.template, times, libraries]
        )

    def encode(self, pair: Pair, max_seq_len: int, max_prompt_len: int) -> Example:
        return self.tokenise(pair, max_seq_len, max_prompt_len).example

    def tokenise(self, pair: Pair, max_seq_len: int, max_prompt_len: int) -> Tokenised:
        if max_seq_len < 3:
            raise refuse("max_seq_len", max_seq_len, "a prompt and two replies need at least 3 tokens")
        if max_prompt_len < 1:
            raise refuse("max_prompt_len", max_prompt_len, "a prompt needs at least 1 token")
        chat = self.chats["tool_use" if pair.tools and "tool_use" in self.chats else "default"]
        try:
            rendering = chat.render(pair)
            ids = uncut = self._ids_of(chat, pair, rendering.spans)
            cuts: list[str] = []
            if uncut.total > max_seq_len:
                ids, cuts = self._cut(chat, pair, rendering, uncut, max_seq_len, max_prompt_len)
        except InputError as error:
            raise InputError(f"{pair.origin}: {error}" if pair.origin else str(error), field=error.field) from None
        remarks = rendering.remarks
        if self._has_unknown(uncut, rendering.spans):
            remarks = [*remarks, "the tokenizer does not know some characters, and gives its unknown token for them"]
        return Tokenised(ids.example(cut=uncut.total - ids.total), uncut, remarks, cuts)

    def reply_stop_id(self) -> int | None:
        """The token that ends a reply in training. None if the template ends one with ordinary text."""
        chat = self.chats["default"]
        if chat.leaves_open:
            return self._stop_before(chat, chat.frame.before_question)
        closing = [token for token in self.ids(chat.frame.closing) if token in self._markers or token in self.stop_ids]
        return next((token for token in closing if token in self.stop_ids), closing[0] if closing else None)

    def ids(self, text: str) -> list[int]:
        if self._is_bytes:
            return tokenizer_files.byte_ids(text)
        return self.backend.encode(text, add_special_tokens=False).ids

    def continuation(self, head: str, head_ids: list[int], text: str) -> list[int]:
        """The ids of `text` after `head`, unless a token would span the two and so change the prompt.

        Then a line break stands in for `head`, as some tokenizers put a space before text that stands alone.
        """
        for before, known in (self._end_of(head, head_ids), ("\n", self._line_break)):
            if (ids := self.ids(before + text))[: len(known)] == known:
                return ids[len(known) :]
        return self.ids(text)

    def _end_of(self, text: str, ids: list[int]) -> tuple[str, list[int]]:
        """The text and its ids from the last special token on. What precedes one has no say in the tokens after it."""
        for count, token in enumerate(reversed(ids), 1):
            if token in self._markers:
                end = text[text.rfind(self._markers[token]) :]
                if self.ids(end) == ids[-count:]:
                    return end, ids[-count:]
                break
        return text, ids

    def _ids_of(self, chat: "Chat", pair: Pair, spans: "Spans") -> Ids:
        prompt = self.ids(spans.prompt)
        chosen = self._reply(chat, pair.chosen, spans.prompt, prompt, spans.chosen)
        rejected = self._reply(chat, pair.rejected, spans.prompt, prompt, spans.rejected)
        if chat.is_plain and prompt[:1] != self.start:
            prompt = self.start + prompt
        if not prompt:
            raise _as_nothing()
        return Ids(prompt, chosen, rejected)

    def _reply(self, chat: "Chat", turns: list[Message], head: str, head_ids: list[int], spans: list[str]) -> Reply:
        is_open = chat.leaves_open
        reply = Reply([], [])
        for number, text in enumerate(spans):
            ids = self.continuation(head, head_ids, text)
            is_scored = [number % 2 == 0] * len(ids)
            if is_open and number % 2 and ids[:1] and ids[0] in self._markers:
                is_scored[0] = True  # the marker of the next turn is what ends the assistant's
            reply.ids.extend(ids)
            reply.is_scored.extend(is_scored)
            if number + 1 < len(spans):
                head = text
                head_ids = self.ids(text)
        if not (reply.is_scored[:1] == [True] or chat.is_plain):
            raise _as_nothing()
        if is_open and not (reply.ids and reply.ids[-1] in self.stop_ids):
            awaits_result = "tool_calls" in turns[-1]
            stop = self._stop_before(chat, chat.frame.before_result if awaits_result else chat.frame.before_question)
            if stop is None:
                problem = "the chat template does not end a reply, so tokenizer_config.json must name an eos_token"
                raise InputError(problem, field="chat_template")
            reply.ids.append(stop)
            reply.is_scored.append(True)
        return reply.start(len(reply.ids))

    def _stop_before(self, chat: "Chat", next_turn: str) -> int | None:
        """For a template that closes no turn: the next turn's marker if the model stops at that, as GLM does, or EOS."""
        marker = next(iter(self.ids(next_turn.lstrip())), None)
        if chat.is_plain or marker is None:
            return self.eos_id
        if marker in self.stop_ids or (self.eos_id is None and marker in self._markers):
            return marker
        return self.eos_id

    def _has_unknown(self, ids: Ids, spans: "Spans") -> bool:
        unknown = self._unknown_id
        if unknown is None or not any(unknown in part for part in (ids.prompt, ids.chosen.ids, ids.rejected.ids)):
            return False
        return unknown not in (self.bos_id, self.eos_id) and self.backend.id_to_token(unknown) not in spans.text

    def _cut(
        self, chat: "Chat", pair: Pair, rendering: "Rendering", ids: Ids, max_seq_len: int, max_prompt_len: int
    ) -> tuple[Ids, list[str]]:
        """A pair over the limit loses its oldest turns, then its prompt's middle, then its replies' tails."""
        lost = []
        if shorter := self._drop_turns(chat, rendering, max_seq_len):
            rendering, ids = shorter
            lost.append("the oldest turns of the prompt are")
        length = min(max_prompt_len, max_seq_len - 2)
        if ids.total > max_seq_len and len(ids.prompt) > length:
            lead = self._lead(chat, rendering, ids.prompt)
            cue = max((text for text in chat.frame.cues if rendering.spans.prompt.endswith(text)), key=len, default="")
            if lead + len(self.ids(cue)) >= length:  # no token of the question would be left
                if pair.tools or pair.prompt[0]["role"] == "system":
                    lost.append("the system turn or the tools, which do not fit in max_prompt_len, are")
                lead = 1 if length > 1 and ids.prompt[0] == self.bos_id else 0
            ids = ids.with_prompt_cut(length, lead)
            lost.append("the middle of the prompt is")
        if ids.total > max_seq_len:
            ids = ids.with_replies_cut(max_seq_len)
            lost.append("the end of a reply is")
        return ids, [f"{what} lost to max_seq_len" for what in lost]

    def _lead(self, chat: "Chat", rendering: "Rendering", prompt: list[int]) -> int:
        """How many of the prompt's tokens come before its first question."""
        lead = self.ids(chat.lead(rendering))
        if chat.is_plain and lead[:1] != self.start:
            lead = self.start + lead
        return next((index for index, (a, b) in enumerate(zip(lead, prompt, strict=False)) if a != b), len(lead))

    def _drop_turns(self, chat: "Chat", rendering: "Rendering", max_seq_len: int) -> tuple["Rendering", Ids] | None:
        """With the system turn and the most exchanges that fit, or else with the last one alone.

        None if the prompt has only one exchange.
        """
        pair = rendering.pair
        if pair is None or len(pair.prompt) == 1:
            return None

        @lru_cache
        def with_prompt(start: int) -> tuple["Rendering", Ids]:
            shorter = replace(pair, prompt=system + pair.prompt[start:])
            spans = chat.spans(shorter, rendering.remedies)
            return rendering._replace(pair=shorter, spans=spans), self._ids_of(chat, pair, spans)

        system = list(takewhile(lambda message: message["role"] == "system", pair.prompt))
        starts = [i for i, message in enumerate(pair.prompt) if message["role"] == "user" and i > len(system)]
        if not starts:
            return None
        first_fitting = bisect_left(starts[:-1], True, key=lambda start: with_prompt(start)[1].total <= max_seq_len)
        return with_prompt(starts[first_fitting])

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """The text of each token. A character that spans several tokens goes to the last of them."""
        tokens = [int(token) for token in ids]
        pieces = []
        start = 0  # the first token whose text is still to be given out
        context = 0  # decoding begins a piece earlier, as a token's leading space depends on what precedes it
        for end in range(1, len(tokens) + 1):
            before = self.backend.decode(tokens[context:start], skip_special_tokens=False)
            text = self.backend.decode(tokens[context:end], skip_special_tokens=False)
            ends_inside_character = text.endswith("\ufffd")
            if ends_inside_character and end - start < _MAX_CHARACTER_BYTES and end < len(tokens):
                pieces.append("")
                continue
            pieces.append(text[len(before) :])
            context = end if ends_inside_character else start
            start = end
        return pieces


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}. The settings hold each as text, or as an object with that `content`."""
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def _as_nothing() -> InputError:
    return InputError("the chat template renders the prompt or a reply as nothing", field="chat_template")


def load_tokenizer(folder: Path | None, chat_template: Template = "auto", now: datetime | None = None) -> Tokenizer:
    """The tokenizer in a model's folder, or for None the presets' byte tokenizer.

    `chat_template` is "auto" (the model's own, if it has one), "none", a file, Jinja text, or a Tokenizer's `template`.
    """
    folder = folder and Path(folder).absolute()
    template = tokenizer_files.given_template(chat_template) if isinstance(chat_template, str) else chat_template
    return _load(folder, json.dumps(template), now or STARTED, tokenizer_files.stamps(folder))


@lru_cache(maxsize=8)
def _load(folder: Path | None, template_as_json: str, now: datetime, stamps: frozenset) -> Tokenizer:
    """`stamps` is only part of the cache's key, so that a changed file is read again."""
    files = tokenizer_files.read_tokenizer(folder)
    template = json.loads(template_as_json)
    if template == "auto":
        return Tokenizer(files, tokenizer_files.own_template(folder), now)
    return Tokenizer(files, None if template == "none" else template, now)
