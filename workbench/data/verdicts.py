"""Which of a record's replies is chosen and which rejected: by a winner's name, by scores or by ranks."""

import math
import re
from typing import Any

from workbench.data.columns import Record, normal_key
from workbench.data.messages import as_list, is_empty, unquote
from workbench.data.pairs import NoPreference
from workbench.errors import InputError, unexpected

_TIE = re.compile(r"(tie|tied|draw|equal|same|both|neither|none)(_.*)?")
_SCORE_KEYS = ("overall_score", "score", "rating", "reward", "fine_grained_score", "pm_score")
_TEXT_KEYS = ("response", "completion", "answer", "output", "text", "content", "messages")
_NO_SCORE = ("n/a", "na", "nan", "none", "null")


def _number(value: Any, what: str) -> float | None:
    """None for a reply that was not rated. A spreadsheet may have written a decimal comma."""
    text = str(value).strip().lower()
    if is_empty(value) or text in _NO_SCORE:
        return None
    try:
        number = float(re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", text))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise unexpected(value, f"a number as {what}")
    return number


def best_and_worst(record: Record, replies: list[Any], scores: list[float | None]) -> tuple[Any, Any]:
    """The replies with the highest and the lowest score. Among equals, the first is taken."""
    rated = [(score, reply) for score, reply in zip(scores, replies, strict=True) if score is not None]
    if len(rated) < 2:
        raise NoPreference("fewer than two replies are rated")
    best = max(rated, key=lambda entry: entry[0])
    worst = min(rated, key=lambda entry: entry[0])
    if best[0] == worst[0]:
        raise NoPreference("the replies are ranked equal")
    if len(replies) > 2:
        record.remarks.append("of more than two replies, only the best and the worst are used")
    return best[1], worst[1]


def _by_numbers(
    record: Record, replies: list[Any], values: list[Any], name: str, *, are_ranks: bool
) -> tuple[Any, Any]:
    if len(values) != len(replies):
        raise unexpected(values, f"one number in {name!r} for each of the {len(replies)} replies")
    numbers = [_number(value, repr(name)) for value in values]
    if are_ranks:
        record.remarks.append(f"the reply with the lowest {name!r} is chosen, and the one with the highest rejected")
        numbers = [None if rank is None else -rank for rank in numbers]
    else:
        record.remarks.append(f"the reply with the highest {name!r} is chosen, and the one with the lowest rejected")
    return best_and_worst(record, replies, numbers)


# ---- Two columns of replies


def of_two(record: Record, first: Any, second: Any) -> tuple[Any, Any]:
    """The chosen and the rejected of `response_a` and `response_b`."""
    columns = [normal_key(record.name(key)) for key in ("response_a", "response_b")]
    labels = [_label(column) for column in columns]
    if "winner" in record:
        record.remarks.append(f"the column {record.name('winner')!r} names the chosen reply")
        return (first, second) if _first_wins(record, columns, [first, second]) else (second, first)
    for pattern in ("winner_model_{label}", "winner_{label}", *_score_patterns()):
        keys = [pattern.format(label=label, column=column) for label, column in zip(labels, columns, strict=True)]
        if all(key in record for key in keys):
            record.pop("winner_tie", None)
            values = [_flag_as_number(record.pop(key)) for key in keys]
            name = " / ".join(map(record.name, keys))
            return _by_numbers(record, [first, second], values, name, are_ranks="rank" in pattern)
    raise InputError(
        f"nothing says whether {record.name('response_a')!r} or {record.name('response_b')!r} is better. Name the column "
        f"that does, as in {record.columns_with(winner='my_column')}. If the first always is, give "
        f"{record.columns_with(chosen=record.name('response_a'), rejected=record.name('response_b'))}.",
        field="columns",
    )


def _score_patterns() -> list[str]:
    forms = ("{word}_{{label}}", "{word}{{label}}", "{{column}}_{word}", "{word}_{{column}}")
    return [form.format(word=word) for word in (*_SCORE_KEYS, "rank") for form in forms]


def _flag_as_number(value: Any) -> Any:
    return {"true": 1, "false": 0}.get(str(value).lower(), value)


def _label(key: str) -> str:
    """`a` for `model_a`, and `1` for `response1`."""
    return re.sub(r"^.*_|^[a-z]+(?=\d$)", "", key)


def _first_wins(record: Record, columns: list[str], replies: list[Any]) -> bool:
    """A number must be in a column's name: elsewhere 1 means the first to some people, and the second to others."""
    winner = record.pop("winner")
    if is_empty(winner):
        raise NoPreference("no winner is given")
    said = normal_key(re.sub(r"^(\d)[.,]0+$", r"\1", str(winner).strip()))
    labels = [_label(column) for column in columns]
    is_signed = str(winner).strip().startswith("-")
    word = re.sub(r"^(model|response|answer|output|option|completion|reply|assistant)_?", "", said)
    by_name = [
        word in (label, column, *places) and not is_signed
        for label, column, places in zip(labels, columns, (("first", "left"), ("second", "right")), strict=True)
    ]
    by_letter = [word == letter and not set(labels) & {"a", "b"} for letter in "ab"]
    by_model = [winner == record.get(f"model_{label}") for label in labels]
    by_text = [winner == reply for reply in replies]
    for first, second in (by_name, by_letter, by_model, by_text):
        if first != second:
            return first
    if _TIE.fullmatch(said) or all(by_text):
        raise NoPreference("the replies are ranked equal")
    names = " or ".join(repr(record.name(key)) for key in ("response_a", "response_b"))
    raise InputError(
        f"{record.name('winner')!r} is {str(winner)[:40]!r}, which does not name {names}. "
        "Write the better column's name in it, or 'tie'."
    )


# ---- A list of replies


def of_list(record: Record, key: str, value: Any) -> tuple[Any, Any]:
    """The chosen and the rejected of the replies in the column `key`."""
    replies = as_list(unquote(value))
    if len(replies) < 2:
        if not isinstance(unquote(value), list) and not is_empty(value):
            raise InputError(
                f"{record.name(key)!r} holds one reply, but a preference needs two. If another column holds the worse "
                f"one, name both, as in {record.columns_with(chosen=record.name(key), rejected='my_column')}.",
                field="columns",
            )
        raise NoPreference("fewer than two replies are rated")
    if all(isinstance(reply, dict) for reply in replies):
        items = [{normal_key(name): field for name, field in reply.items()} for reply in replies]
        if score_key := next((name for name in (*_SCORE_KEYS, "rank") if any(name in item for item in items)), None):
            values = [item.pop(score_key, None) for item in items]
            texts = [_reply_in(record, key, item) for item in items]
            return _by_numbers(record, texts, values, score_key, are_ranks=score_key == "rank")
        replies = [_reply_in(record, key, item) for item in items]
    for numbers in ("scores", "score", "ranks", "rank"):
        if numbers in record:
            values = as_list(unquote(record.pop(numbers)))
            return _by_numbers(record, replies, values, record.name(numbers), are_ranks=numbers.startswith("rank"))
    # Only older LLaMA-Factory files are known to put the best first. Other lists may be in any order.
    if key == "output" and "winner" not in record and "ranking" not in record:
        record.remarks.append(f"the first reply in {record.name(key)!r} is chosen, and the last rejected")
        return best_and_worst(record, replies, [-place for place in range(len(replies))])
    raise InputError(
        f"nothing says which reply in {record.name(key)!r} is best. Name a column with a number for each, as in "
        f"{record.columns_with(scores='my_column')} if the highest is best, or "
        f"{record.columns_with(ranks='my_column')} if the lowest is. "
        f"If the first is always best, give {record.columns_with(output=record.name(key))}.",
        field="columns",
    )


def _reply_in(record: Record, key: str, item: dict[str, Any]) -> Any:
    """The reply in one object of a list. Its other keys are remarked on."""
    if "role" in item or "from" in item:
        return item
    text_key = next((name for name in _TEXT_KEYS if name in item), None)
    if text_key is None:
        raise unexpected(item, f"each object in {record.name(key)!r} to hold a 'response' or a 'text'")
    for name, value in item.items():
        if name != text_key and not is_empty(value):
            record[f"{record.name(key)}.{name}"] = value
    return item[text_key]
