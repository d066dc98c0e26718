"""Record -> pair. A layout is one function and one row of LAYOUTS, and is recognised by its keys."""

import math
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, NamedTuple

from workbench.data import common, verdicts
from workbench.data.columns import ColumnItems, Record, listed, rename
from workbench.data.messages import (
    alternating,
    as_list,
    as_messages,
    as_text,
    is_empty,
    is_missing,
    same_turn,
    turn,
    unquote,
    unquote_messages,
)  # fmt: skip
from workbench.data.pairs import Message, NoPreference, Pair, message_text, shared_start
from workbench.errors import InputError, unexpected

Sides = tuple[list[Message], list[Message], list[Message]]  # prompt, chosen, rejected

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_PROMPT_KEYS = ("prompt", "conversations", "instruction", "question", "query", "messages", "conversation", "input")


class Layout(NamedTuple):
    name: str
    keys: tuple[str, ...]  # all must be present; `read` gets the record and their values
    read: Callable[..., Sides]
    optional: tuple[str, ...] = ()  # read if present, besides common.KEYS
    accepts: Callable[[Any], bool] = lambda value: not is_missing(value)  # a test of the first key's value
    takes: tuple[str, ...] = ()  # `read` takes those of them that it uses out of the record


def _turns(record: Record, value: Any, role: str) -> list[Message]:
    """Text, messages, or a whole request, whose other fields then count as the record's."""
    if isinstance(value, str) and value.lstrip()[:1] not in ("[", "{"):
        return [{"role": role, "content": value}] if value else []
    value = unquote_messages(value)
    if not (isinstance(value, dict) and "messages" in value):
        return as_messages(value, role)
    for key, field in value.items():
        if key == "messages" or is_empty(field):
            continue
        if is_empty(record.get(key)):
            record[key] = field
        elif key in common.KEYS and unquote(record[key]) != unquote(field):
            raise InputError(f"the record gives two different values of {key!r}, but both replies need one prompt")
    return as_messages(value["messages"], role)


def _conversation(record: Record, prompt: Any, chosen: Any, rejected: Any) -> Sides:
    """From text or messages. The prompt may have its own column, or open both replies, or both."""
    given = _turns(record, prompt, "user")
    if _is_transcript(chosen) and _is_transcript(rejected):
        shared, good, bad = _transcripts(chosen, rejected)
        _remark_if_unused(record, given, shared)
        return shared, good, bad
    good, bad = _turns(record, chosen, "assistant"), _turns(record, rejected, "assistant")
    if not (good and bad):
        return given, [], []
    if good[0]["role"] == bad[0]["role"] == "assistant" and given:
        # Some sets keep the whole chosen conversation in `messages`.
        if given[-1]["role"] != "user" and len(given) >= len(good) and all(map(same_turn, given[-len(good) :], good)):
            given = given[: -len(good)]
        return given, good, bad
    split = _first_reply_turn(good, bad)
    shared = good[:split]
    only_given = [message for message in given if not any(same_turn(message, other) for other in shared)]
    if not any(message["role"] == "user" for message in shared):
        return shared + only_given, good[split:], bad[split:]
    # Beside whole conversations, a prompt column is usually a copy of them or a label for them.
    first_question = next(message for message in given + shared if message["role"] == "user")
    if isinstance(prompt, str) or first_question not in only_given:
        _remark_if_unused(record, [message for message in only_given if message["role"] != "system"], good)
        given = [message for message in only_given if message["role"] == "system"]
    return given + shared, good[split:], bad[split:]


def _remark_if_unused(record: Record, given: list[Message], kept: list[Message]) -> None:
    if not all(any(message["content"].strip() in other["content"] for other in kept) for message in given):
        record.remarks.append("the prompt's column is not used, since both replies bring another prompt with them")


def _first_reply_turn(good: list[Message], bad: list[Message]) -> int:
    """The index at which two whole conversations stop being the prompt."""
    split = 0
    while split < min(len(good), len(bad)) and same_turn(good[split], bad[split]):
        split += 1
    if split in (len(good), len(bad)) and good[split - 1]["role"] == "assistant":
        return split - 1  # one side only adds to the other, so their last shared answer opens both replies
    return split


def _implicit(record: Record, chosen: Any, rejected: Any) -> Sides:
    """No prompt column. Plain texts are split at their last shared line break, or else their last shared space."""
    prompt, good, bad = _conversation(record, None, chosen, rejected)
    both_have_text = all(side and message_text(side[0]).strip() for side in (good, bad))
    if prompt or good == bad or not both_have_text:
        return prompt, good, bad
    # Another column of sentences is more likely the prompt than the replies' first words are.
    others = [key for key, value in record.items() if key not in KEYS and isinstance(value, str) and " " in value]
    if isinstance(chosen, str) and isinstance(rejected, str) and not others:
        shared = shared_start(chosen.rstrip(), rejected.rstrip())
        for separator in ("\n", " "):
            if (split := shared.rfind(separator)) > 0:
                return _conversation(record, shared[:split], chosen[split:], rejected[split:])
    raise InputError(
        f"found no prompt among {listed([record.name(key) for key in record])}. Name its column, as in "
        f"{record.columns_with(prompt=record.name(others[0]) if others else 'my_column')}, or start both replies with it"
        f"{' and drop the other text columns' if others else ''}.",
        field="columns",
    )


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def _transcripts(chosen: str, rejected: str) -> Sides:
    """The replies start at the last tag that both share: a reply may hold further tags of its own."""
    head, tag, _ = shared_start(chosen, rejected).rpartition("\n\nAssistant:")
    if not tag:
        raise InputError("the two transcripts differ before the first reply, so they share no prompt")
    _, *tagged = _SPEAKER.split(head)  # speaker, text, speaker, text...
    roles = ["user" if speaker == "Human" else "assistant" for speaker in tagged[::2]]
    prompt = [turn(role, text.strip()) for role, text in zip(roles, tagged[1::2], strict=True)]
    good, bad = (turn("assistant", text[len(head + tag) :].strip()) for text in (chosen, rejected))
    return prompt, [good], [bad]


def _ranked(record: Record, src: Any, response: Any, sort: Any) -> Sides:
    """User turns in `src`, the answers between them in `tgt`; the higher `sort` wins."""
    asked = as_list(unquote(src))
    answered = as_list(unquote(record.get("tgt")))
    response = as_list(unquote(response))
    sort = as_list(unquote(sort))
    system = []
    if str(record.get("is_system")).lower() in ("1", "1.0", "true") and asked:
        if len(answered) == len(asked) - 1:  # the system turn has an answer too, which is only a filler
            if not is_empty(answered[:1]):
                record.remarks.append("the first of 'tgt' is not used, since it answers the system turn")
            answered = answered[1:]
        system = [turn("system", asked[0])]
        asked = asked[1:]
    if len(asked) != len(answered) + 1:
        raise InputError(f"src needs one turn more than tgt, but they have {len(asked)} and {len(answered)}")
    if len(response) != max(len(sort), 2):
        raise unexpected(response, "two replies in response, or more with a number in sort for each")
    try:
        scores: list[Any] = [float(value) for value in sort]
    except (TypeError, ValueError, OverflowError):
        scores = []
    if len(scores) < 2 or not all(map(math.isfinite, scores)):
        raise unexpected(sort, "two numbers in sort")
    history = [text for exchange in zip(asked, answered, strict=False) for text in exchange]
    replies = [alternating(as_list(reply), ("assistant", "user")) for reply in response]
    return system + alternating([*history, asked[-1]]), *verdicts.best_and_worst(record, replies, scores)


def _alpaca(record: Record, instruction: Any, chosen: Any, rejected: Any) -> Sides:
    if not common.is_messages(instruction):
        instruction = "\n".join(filter(None, [as_text(instruction), as_text(record.pop("input", None))]))
    if not is_empty(record.get("history")) and not common.history(record["history"]):
        raise unexpected(record["history"], "history as [question, answer] pairs")
    return _conversation(record, instruction, chosen, rejected)


def _openai(record: Record, request: Any, chosen: Any, rejected: Any) -> Sides:
    if not isinstance(request := unquote(request), dict) or "messages" not in request:
        raise unexpected(request, "input as an object with messages")
    return _conversation(record, request, chosen, rejected)


def _whole(record: Record, chosen: Any, rejected: Any) -> Sides:
    """Two whole conversations, which need no prompt column."""
    return _conversation(record, record.pop("prompt", None), chosen, rejected)


def _chosen_last(record: Record, rejected: Any, messages: Any) -> Sides:
    """As in ms-swift, the conversation ends in the chosen reply: what follows the last turn of a user or a tool."""
    turns = _turns(record, messages, "user")
    bad = _turns(record, rejected, "assistant")
    if bad and bad[0]["role"] != "assistant":
        return _conversation(record, None, turns, bad)
    split = len(turns)
    while split and turns[split - 1]["role"] == "assistant":
        split -= 1
    if split == len(turns):
        raise InputError(
            "the conversation does not end in an assistant's turn, which would be the chosen reply. If another column "
            f"holds that, name it, as in {record.columns_with(chosen='my_column')}.",
            field="columns",
        )
    return turns[:split], turns[split:], bad


def _any_prompt(record: Record, chosen: Any, rejected: Any) -> Sides:
    """With the prompt in whichever of the usual columns holds one, or else inside both replies."""
    for key in _PROMPT_KEYS:
        if key in record and not is_empty(record[key]):
            read = _alpaca if key == "instruction" else _conversation
            return read(record, record.pop(key), chosen, rejected)
    sides = _conversation(record, None, chosen, rejected)
    if not sides[0] and record.keys().isdisjoint(_PROMPT_KEYS):
        advice = f"Name its column, as in {record.columns_with(prompt='my_column')}."
        raise InputError(f"found no prompt among {listed(record.names.values())}. {advice}", field="columns")
    return sides


def _two_replies(record: Record, first: Any, second: Any) -> Sides:
    chosen, rejected = verdicts.of_two(record, first, second)
    # Chatbot Arena's tables hold the questions as a list, and each side as a list with an answer to each.
    asked, good, bad = (unquote(value) for value in (record.get("prompt"), chosen, rejected))
    if all(_is_texts(texts) and len(texts) == len(asked) for texts in (asked, good, bad)):
        del record["prompt"]
        both = ([text for exchange in zip(asked, side, strict=True) for text in exchange] for side in (good, bad))
        return _conversation(record, None, *map(alternating, both))
    return _any_prompt(record, chosen, rejected)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str | None) for item in value)


def _listed_in(key: str) -> Callable[[Record, Any], Sides]:
    return lambda record, replies: _any_prompt(record, *verdicts.of_list(record, key, replies))


_JUDGED = (*_PROMPT_KEYS, "winner")
_RATED = (*_PROMPT_KEYS, "scores", "ranks")
_WITHOUT_CHOSEN = [
    Layout("ms-swift", ("rejected", "messages"), _chosen_last),
    Layout("ms-swift", ("rejected", "conversations"), _chosen_last),
    Layout("ms-swift", ("rejected", "conversation"), _chosen_last),
    Layout("ms-swift", ("rejected_messages", "messages"), _chosen_last),
    Layout("ms-swift", ("response", "rejected"), _any_prompt, takes=_PROMPT_KEYS),
    Layout("ms-swift", ("output", "rejected"), _any_prompt, takes=_PROMPT_KEYS),
    Layout("two replies and a winner", ("response_a", "response_b"), _two_replies, takes=_JUDGED),
    *(Layout("list of replies", (key,), _listed_in(key), takes=_RATED) for key in ("responses", "output", "response")),
]

# Of the layouts whose keys a record has, the first that accepts it is taken, or else the first.
LAYOUTS = [
    Layout("prompt/chosen/rejected", ("prompt", "chosen", "rejected"), _conversation),
    Layout("src/tgt/response/sort", ("src", "response", "sort"), _ranked, ("tgt", "is_system")),
    Layout("ShareGPT", ("conversations", "chosen", "rejected"), _conversation),
    Layout("Alpaca", ("instruction", "chosen", "rejected"), _alpaca),
    Layout("Orca", ("question", "chosen", "rejected"), _conversation),
    Layout("OpenAI", ("input", "preferred_output", "non_preferred_output"), _openai),
    Layout("input/chosen/rejected", ("input", "chosen", "rejected"), _conversation),
    Layout("messages/chosen/rejected", ("messages", "chosen", "rejected"), _conversation),
    Layout("chosen_messages", ("chosen_messages", "rejected_messages"), _whole, takes=("prompt",)),
    Layout("query/chosen/rejected", ("query", "chosen", "rejected"), _conversation),
    Layout("ShareGPT", ("conversation", "chosen", "rejected"), _conversation),
    Layout("implicit prompt", ("chosen", "rejected"), _implicit, accepts=lambda value: isinstance(value, list)),
    Layout("HH transcripts", ("chosen", "rejected"), _whole, accepts=_is_transcript),
    *_WITHOUT_CHOSEN,
]
KEYS = frozenset({key for layout in LAYOUTS for key in layout.keys + layout.optional + layout.takes} | {*common.KEYS})


def recognise(row: dict[Any, Any], columns: ColumnItems) -> tuple[Record, Layout]:
    """A row as a record, and its layout, which must read every key in `columns`.

    The values decide among the layouts that fit, since a table has every key in every row.
    """
    record = rename(row, columns, KEYS)
    fitting = _layouts_with(tuple(record), columns)
    if not fitting:
        raise _no_layout(record)
    for layout in fitting:
        if layout.accepts(record[layout.keys[0]]):
            return record, layout
    return record, fitting[0]


@lru_cache(maxsize=64)
def _layouts_with(keys: tuple[str, ...], columns: ColumnItems) -> list[Layout]:
    """The layouts that need only these `keys`, and read all that `columns` maps."""
    complete = [layout for layout in LAYOUTS if set(layout.keys) <= set(keys)]
    if "chosen" in keys:  # then no other column stands in for it, even where it is empty
        complete = [layout for layout in complete if layout not in _WITHOUT_CHOSEN]
    mapped = [key for key, _ in columns if key in keys]
    fitting = [layout for layout in complete if not _unread(layout, mapped)]
    if complete and not fitting:
        unread = min(_unread(complete[0], mapped))
        raise InputError(f"the {complete[0].name} layout does not read {unread!r}, which columns maps", field="columns")
    return fitting


def _unread(layout: Layout, columns: Collection[str]) -> set[str]:
    return set(columns) - {*layout.keys, *layout.optional, *layout.takes, *common.KEYS}


def _no_layout(record: Record) -> InputError:
    nearest = max(LAYOUTS, key=lambda layout: len(record.keys() & layout.keys))
    missing = [key for key in nearest.keys if key not in record]
    # With no more columns than two, the prompt can only be inside the replies.
    prompt = {"prompt": "my_prompt"} if len(record) > 2 and record.keys().isdisjoint(_PROMPT_KEYS) else {}
    if "chosen" in missing and "rejected" in missing:
        in_order = record.columns_with(**prompt, chosen="my_better", rejected="my_worse")
        judged = record.columns_with(**prompt, response_a="my_first", response_b="my_second", winner="my_column")
        advice = (
            f"If one column always holds the better reply, give {in_order}. If a third says which is, give {judged}."
        )
    else:
        renamed = record.columns_with(**{key: f"my_{key}" for key in missing if key != "prompt" or prompt})
        advice = f"If it has another name, give it, as in {renamed}."
    found = listed([record.name(key) for key in record])
    return InputError(f"found {found}, but no {' or '.join(map(repr, missing))}. {advice}", field="columns")


def to_pair(record: Record, layout: Layout, origin: str) -> Pair:
    """Takes all that it reads out of the record."""
    prompt, chosen, rejected = layout.read(record, *[record[key] for key in layout.keys])
    for key in layout.keys + layout.optional:
        record.pop(key, None)
    pair = Pair(prompt, chosen, rejected, None, origin)
    return checked(common.added_to(pair, record) if record else pair)


def checked(pair: Pair) -> Pair:
    """The pair, if there is something to learn from it. Raises NoPreference or InputError otherwise."""
    if not (_has_text(pair.chosen) and _has_text(pair.rejected)):
        raise NoPreference("a reply is empty")
    if pair.chosen == pair.rejected:
        raise NoPreference("the replies are identical")
    if pair.chosen[0]["role"] != "assistant" or pair.rejected[0]["role"] != "assistant":
        raise InputError("the two conversations differ before the assistant replies, so they share no prompt")
    for message in pair.prompt:
        if message["role"] != "system" and message["content"].strip():
            return pair
    raise NoPreference("the prompt is empty")


def _has_text(reply: list[Message]) -> bool:
    return any("tool_calls" in message or message["content"].strip() for message in reply)
