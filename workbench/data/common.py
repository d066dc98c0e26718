"""The columns that a record may have beside those of its layout."""

from typing import Any

from workbench.data.columns import Record, normal_key, refuse_media
from workbench.data.messages import (
    alternating,
    as_list,
    as_messages,
    as_objects,
    is_empty,
    turn,
    unquote,
    unquote_messages,
)
from workbench.data.pairs import Message, Pair
from workbench.errors import InputError, unexpected

KEYS = ("system", "tools", "chat_template_kwargs", "history", "input")


def added_to(pair: Pair, record: Record) -> Pair:
    """Takes all that it reads out of the record."""
    refuse_media(record)
    prompt = _with_system(record, _with_history(record, _with_input(record, pair.prompt)))
    tools = as_objects(record.take("tools"), "tools") if "tools" in record else []
    return Pair(prompt, pair.chosen, pair.rejected, tools or None, pair.origin, _template_arguments(record))


def is_messages(value: Any) -> bool:
    """As opposed to text, or to parts of text."""
    items = as_list(unquote_messages(value))
    return bool(items) and all(
        isinstance(item, dict) and {"role", "from"} & set(map(normal_key, item)) for item in items
    )


def _with_input(record: Record, prompt: list[Message]) -> list[Message]:
    """`input` follows the question on a new line, unless the question holds it already."""
    given = record.get("input")
    if given is None or is_empty(given) or type(unquote_messages(given)) not in (str, int, float):
        return prompt
    text = str(given)
    asked = [message for message in prompt if message["role"] != "system"]
    if len(asked) != 1 or prompt[-1]["role"] != "user" or _holds(prompt[-1]["content"], text):
        return prompt
    del record["input"]
    return [*prompt[:-1], prompt[-1] | {"content": f"{prompt[-1]['content']}\n{text}"}]


def _holds(question: str, text: str) -> bool:
    """Whether the question ends in the text, or has it on lines of its own."""
    return f"\n{text.strip()}\n" in f"\n{question.strip()}\n" or question.rstrip().endswith(f" {text.strip()}")


def history(value: Any) -> list[Message]:
    """From [question, answer] pairs or from messages. Empty if the value is neither."""
    items = as_list(unquote(value))
    if all(isinstance(item, list) and len(item) == 2 for item in items):
        return alternating([text for exchange in items for text in exchange])
    if all(isinstance(item, dict) and not item.keys().isdisjoint(("role", "from", "assistant")) for item in items):
        return as_messages(items, "user")
    return []


def _with_history(record: Record, prompt: list[Message]) -> list[Message]:
    """`history` comes before the question, unless the prompt has earlier turns of its own."""
    if "history" not in record or any(message["role"] == "assistant" for message in prompt):
        return prompt
    if not (earlier := history(record["history"])):
        return prompt
    del record["history"]
    system = [message for message in prompt if message["role"] == "system" and message not in earlier]
    asked = [message for message in prompt if message["role"] != "system"]
    return system + earlier + ([] if earlier[-1:] == asked else asked)


def _with_system(record: Record, prompt: list[Message]) -> list[Message]:
    given = record.take("system")
    if given is None:
        return prompt
    system = as_messages(given, "system") if is_messages(given) else [turn("system", given)]
    system = [message for message in system if message["content"].strip()]
    if not (system and prompt and prompt[0]["role"] == "system"):
        return system + prompt
    if [message["content"].strip() for message in system] != [prompt[0]["content"].strip()]:
        raise InputError("the system column differs from the conversation's own system turn. Keep one.")
    return prompt


def _template_arguments(record: Record) -> dict[str, Any] | None:
    given = unquote(record.take("chat_template_kwargs"))
    if given is None:
        return None
    if not isinstance(given, dict):
        raise unexpected(given, "chat_template_kwargs as a JSON object")
    return {name: value for name, value in given.items() if value is not None} or None
