"""Runs chat templates. A template is a stranger's code, so it is sandboxed."""

import json
import time
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from workbench.data.pairs import Message, message_text
from workbench.errors import InputError

_MAX_SECONDS = 5.0
_MAX_REPEAT = 1 << 20


class _Generation(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for other trainers. Here it only yields its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also stops runaway loops, powers and repeats."""

    intercepted_binops = frozenset(["*", "**"])

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if time.thread_time() > context["_deadline"]:
            _refuse(f"it ran for over {_MAX_SECONDS:g} s")
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if hasattr(side, "__len__") else abs(side) for side in (left, right)]
        if sizes[0] * sizes[1] > _MAX_REPEAT or (operator == "**" and sizes[1] > 64):
            _refuse(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], now: datetime) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(special_tokens, raise_exception=_refuse, strftime_now=now.strftime)
        self.source = source
        try:
            self._template = sandbox.from_string(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            line = getattr(error, "lineno", 1)
            raise InputError(f"the chat template is not valid Jinja at line {line}: {error}") from None

    def render(self, messages: list[Message], tools: list[Any] | None, add_generation_prompt: bool) -> str:
        """Tools and calls that the template would drop are written into the text as JSON."""
        if "tool_calls" not in self.source:
            messages = [message | {"content": message_text(message)} for message in messages]
        if tools and "tools" not in self.source:
            system = [message["content"] for message in messages[:1] if message["role"] == "system"]
            listing = "\n".join([*system, *map(_to_json, tools)])
            messages = [{"role": "system", "content": listing}, *messages[len(system) :]]
        try:
            return self._template.render(
                messages=messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                _deadline=time.thread_time() + _MAX_SECONDS,
            )
        except Exception as error:  # a template can raise whatever Python can
            raise InputError(f"the chat template failed: {error}") from None
