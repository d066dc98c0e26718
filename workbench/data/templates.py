"""Runs chat templates. A template is a stranger's code, so it runs in Jinja's sandbox, in a process with limits."""

import functools
import json
import operator
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox
from jinja2 import nodes

from workbench.data import helpers
from workbench.data.pairs import Message, Pair
from workbench.data.tokenizer_files import OWN_TEMPLATES
from workbench.errors import InputError

VEIL = "\ufdd0"
"""Put inside a tag, it keeps a template from finding the tag. It is no character, and is taken out of the result."""

_MAX_SOUGHT = 40  # characters
_MAX_ERROR = 1000
# A template may write so many characters, and so many more for each one that it is given.
_MAX_OWN_TEXT = 1_000_000
_MAX_GROWTH = 8
_ATTRIBUTES_OF_DICT = frozenset(dir(dict))


class RefusedError(InputError):
    """The template does not take this conversation. It may take another form of it."""


class _Generation(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for other trainers. Here it only yields its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Most of a template's work is `message.role` and the like, which Jinja first tries as an attribute."""
        if type(obj) is dict and attribute in obj and attribute not in _ATTRIBUTES_OF_DICT:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _sought_texts(tree: nodes.Template) -> list[str]:
    """The constants that a template may look for in a message, such as `</think>`. The longest come first."""
    found = set()
    for node in tree.find_all((nodes.Call, nodes.Filter, nodes.Compare, nodes.Operand, nodes.Assign)):
        for child in node.iter_child_nodes():
            if isinstance(child, nodes.Const) and isinstance(child.value, str):
                found.add(child.value.strip())
    return sorted((text for text in found if 0 < len(text) <= _MAX_SOUGHT), key=lambda text: (-len(text), text))


@functools.cache
def _sandbox() -> jinja2.Environment:
    extensions: list[Any] = [_Generation, "jinja2.ext.loopcontrols"]
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    return sandbox


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    template = _sandbox().from_string(source)
    template.globals = dict(template.globals)  # its ChainMap takes longer to copy than most templates to render
    return template


def _inspect(source: str) -> tuple[set[str], list[str]]:
    """The variables that it reads, and the texts that it seeks. Compiling already computes its constants."""
    try:
        tree = _sandbox().parse(source)
        found = jinja2.meta.find_undeclared_variables(tree), _sought_texts(tree)
        _compiled(source)
    except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:
        line = getattr(error, "lineno", 1)
        raise InputError(
            f"the chat template is not valid Jinja at line {line}: {error}", field="chat_template"
        ) from None
    return found


def _render(source: str, values: dict[str, Any], now: datetime) -> str:
    try:
        text = _compiled(source).render({"raise_exception": _refuse, "strftime_now": now.strftime} | values)
    except MemoryError:
        raise
    except Exception as error:  # a template can raise whatever Python can
        raise RefusedError(f"the chat template failed: {str(error)[:_MAX_ERROR]}", field="chat_template") from None
    if len(text) > _MAX_OWN_TEXT and len(text) > _MAX_OWN_TEXT + _MAX_GROWTH * len(repr(values)):
        raise helpers.overrun(f"wrote {len(text):,} characters")
    return text.replace(VEIL, "")


class ChatTemplate:
    """The workbench's own templates run in this process."""

    def __init__(self, source: str, special_tokens: dict[str, str], now: datetime) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._now = now
        self._call: Any = operator.call if source in OWN_TEMPLATES else helpers.confined
        self.variables, self.sought = self._call(_inspect, source)

    @property
    def time_shown(self) -> str:
        """As much of the time as it can write."""
        directives = re.findall(r"%[-_^]?[a-zA-Z]", self.source) if "strftime_now" in self.variables else []
        return self._now.strftime(" ".join(directives))

    def render(self, pair: Pair, messages: list[Message], add_generation_prompt: bool) -> str:
        """The messages as text, with the pair's tools and template arguments."""
        values = self._special_tokens | {"tools": pair.tools} | (pair.template_arguments or {})
        values["messages"] = messages
        values["add_generation_prompt"] = add_generation_prompt
        return self._call(_render, self.source, values, self._now)
