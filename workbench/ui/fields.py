"""One control for each kind of setting, made from the setting's declaration. Each is a view of a Form."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from html import escape
from typing import Any, get_args

import ipywidgets as widgets

from workbench.config import Config
from workbench.config.config import LISTS, MAPPINGS
from workbench.config.settings import Setting
from workbench.config.text import split_values
from workbench.errors import InputError
from workbench.studies import TOP_K
from workbench.ui.form import Form, Values, key_of, setting_of
from workbench.ui.shell import row, set_class, styled

MOST_CHIPS = 6
"""A longer list of choices is searched in a box."""

_LINKS = ("link", "intra_node_link")
_BEFORE_AN_ITEM = re.compile(r"[;,](?=\s*[\w.]+\s*=)|;")

SETTINGS = Config.settings() | {
    TOP_K: Setting("dispatch", "Top-k", "Experts for each token. Default: the model's own.", common=True)
}


def label_of(name: str) -> str:
    """A setting's label; for an item of a mapping, its key."""
    return SETTINGS[name].label if name in SETTINGS else key_of(name)


def text_of(name: str, value: Any) -> str:
    """A value as its control shows it."""
    if value is None:
        return "none" if name in _LINKS else "default"
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        separator = "+" if name == "loss_type" else " "
        return separator.join(map(str, value))
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)


class Field(widgets.Box):
    """A label, an input, and a line of help that gives way to an error, or to the reason that it has no effect."""

    def __init__(self, form: Form, name: str, *inputs: Any) -> None:
        self.form = form
        self.name = name
        self.setting = SETTINGS[name]
        python_name = key_of(name) or name
        label = widgets.HTML(f"{escape(self.setting.label)}<br><code>{python_name}</code>")
        self._inputs = row(*inputs)
        self._help = styled(widgets.HTML(escape(self.setting.help)), "help")
        super().__init__([label, self._inputs, self._help])
        styled(self, "field", f"field-{python_name}")
        form.listeners.append(self.refresh)
        self.refresh()

    @property
    def values(self) -> list[Any]:
        return self.form.values.get(self.name, [])

    def refresh(self) -> None:
        """Shows what the form holds."""
        raise NotImplementedError

    def mark(self, *, idle_because: str | None, is_wrong: bool, error: str = "") -> None:
        """`is_wrong` if it is the setting to change. An `error` is shown here, whichever setting it blames."""
        is_idle = bool(idle_because)
        self._help.value = escape(error or (f"Does not apply: {idle_because}." if is_idle else self.setting.help))
        self._enable(not is_idle)
        set_class(self._help, "refusal", bool(error))
        set_class(self, "idle", is_idle)
        set_class(self, "wrong", is_wrong)
        # Of the losses' many options, only those that the chosen ones read are worth the room.
        set_class(self, "hidden", is_idle and self.setting.group == "objective")

    def _enable(self, is_enabled: bool) -> None:
        for child in self._inputs.children:
            child.disabled = not is_enabled


class Chips(Field):
    """One chip a value, kept in the order in which they were chosen. The default's chip is dashed.

    What is typed into the box is added like a chip if the choices are a closed list. Otherwise it is a path or a name
    that takes the place of what was held, as in any text box.
    """

    def __init__(self, form: Form, name: str) -> None:
        self._default = Config.model_fields[name].default
        self._chips: dict[str, Any] = {}  # by the value's repr, since it may be a list
        self._other = styled(widgets.Combobox(continuous_update=False), "other")
        self._other.placeholder = "add: a, b; or a sum: a+b" if name == "loss_type" else "another…"
        self._refused: dict[str, str] = {}  # why, by the value's repr
        self._mistakes: set[str] = set()  # whose chips go with their values
        self._other.observe(self._typed, "value")
        super().__init__(form, name)

    def refresh(self) -> None:
        choices = Config.choices(self.name) or []
        is_searched = len(choices) > MOST_CHIPS
        if is_searched:
            offered = [self._default]
        elif (self.setting.open or self.setting.mathematics) and self._default is None:
            offered = [None, *choices]  # so that no link, or exact dispatch, can be a value of an axis
        else:
            offered = choices
        self.offered = [value for value in offered if value in choices]
        self._chips = {key: chip for key, chip in self._chips.items() if key not in self._mistakes}
        self._mistakes = {repr(value) for value in self.values if not self._is_known(value)}
        for value in [*offered, *self.values]:
            if repr(value) not in self._chips:
                self._chips[repr(value)] = self._chip(value)
        held = [repr(value) for value in self.values]
        for key, chip in self._chips.items():
            chip.value = key in held

        self._other.options = [str(choice) for choice in choices] if is_searched else []
        inputs = list(self._chips.values())
        if is_searched or self.setting.open:
            inputs.append(self._other)
        self._inputs.children = inputs

    def refuse(self, reasons: Mapping[Any, str]) -> None:
        """These choices are disabled from the next `mark` on, unless they are held."""
        self._refused = {repr(value): why for value, why in reasons.items()}

    def _enable(self, is_enabled: bool) -> None:
        super()._enable(is_enabled)
        for key, chip in list(self._chips.items()):
            why = "" if chip.value else self._refused.get(key, "")
            chip.disabled = not is_enabled or bool(why)
            chip.tooltip = why or chip.description + (" (the default)" if key == repr(self._default) else "")

    def _is_known(self, value: Any) -> bool:
        names = value if isinstance(value, list) else [value]
        return self.setting.open or all(name in (None, *(Config.choices(self.name) or ())) for name in names)

    def _chip(self, value: Any) -> Any:
        def toggled(change: Any) -> None:
            others = [held for held in self.values if repr(held) != repr(value)]
            is_held = len(others) < len(self.values)
            if change.new != is_held:  # a click, and not `refresh`
                self.form.update({self.name: [*others, value] if change.new else others})

        text = text_of(self.name, value)
        chip = styled(widgets.ToggleButton(description=text, tooltip=text), "chip")
        if value == self._default:
            styled(chip, "default")
        chip.observe(toggled, "value")
        return chip

    def _typed(self, change: Any) -> None:
        if not (typed := [self._value(text) for text in split_values(self.name, change.new)]):
            return
        self._other.value = ""
        kept = [] if self.setting.open else [value for value in self.values if self._is_known(value)]
        self.form.update({self.name: list({repr(value): value for value in [*kept, *typed]}.values())})

    def _value(self, text: str) -> Any:
        if text == text_of(self.name, None):
            return None
        with contextlib.suppress(InputError):  # the card will name it
            return Config(**{self.name: text}).given()[self.name]
        return text


class Entry(Field):
    """Free text, with commas between the values of an axis. Between lists, which have commas of their own, semicolons."""

    def __init__(self, form: Form, name: str) -> None:
        self._is_numeric = _takes_numbers(name)
        self._shown = ""  # what `refresh` last wrote, to tell it from what is typed
        self._text = widgets.Text(continuous_update=False)
        if placeholder := self._placeholder(name):
            self._text.placeholder = placeholder
        set_class(self._text, "wide", not self._is_numeric or name == "eval_data")
        self._text.observe(self._typed, "value")
        super().__init__(form, name, self._text)

    def refresh(self) -> None:
        self._shown = self._write()
        self._text.value = self._shown

    def _typed(self, change: Any) -> None:
        if change.new != self._shown:
            self.form.update(self._read(change.new))

    def _placeholder(self, name: str) -> str | None:
        """The grey text of the empty box: the default, if it has one."""
        default = None if name == TOP_K else Config.model_fields[name].default
        if default is None:
            return None
        return "0" if default == 0 else text_of(name, default)

    def _write(self) -> str:
        separator = "; " if self.name in LISTS else ", "
        return separator.join(text_of(self.name, value) for value in self.values)

    def _read(self, text: str) -> Values:
        """The changes to the form that this text stands for."""
        return {self.name: [self._value(part) for part in split_values(self.name, text)]}

    def _value(self, text: str) -> Any:
        if text == "default":
            return None
        return _number(text) if self._is_numeric else text


class Items(Entry):
    """A mapping as `key=value; key=value, value`, or whole, as JSON or Python writes it."""

    def _placeholder(self, name: str) -> str:
        return "prompt=question; chosen=better" if name == "columns" else "hidden_size=64, 128; …"

    def _own_values(self) -> Values:
        """Those of the mapping as a whole, and of its items."""
        return {name: held for name, held in self.form.values.items() if setting_of(name) == self.name}

    def _write(self) -> str:
        items = []
        for name, held in self._own_values().items():
            texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in held]
            listed = ", ".join(texts)
            items.append(listed if name == self.name else f"{key_of(name)}={listed}")
        return "; ".join(items)

    def _read(self, text: str) -> Values:
        changes: Values = {name: [] for name in self._own_values()}  # what the text no longer has is taken back
        text = text.strip().removeprefix(f"{self.name}=")  # as an error's advice writes it
        for item in _BEFORE_AN_ITEM.split(text):
            key, _, listed = item.partition("=")
            if listed.strip() and not _is_json_object(item):
                changes[f"{self.name}.{key.strip()}"] = self._several(listed)
            elif item.strip():  # JSON, or else a mistake, which Config will name
                changes[self.name] = self._several(item)
        return changes

    def _several(self, text: str) -> list[Any]:
        """Values with commas between them: as JSON or Python if they are that, else as text."""
        are_column_names = self.name == "columns" and not _is_json_object(text)  # a column may be named 0
        if not are_column_names:
            with contextlib.suppress(ValueError):
                return list(json.loads(f"[{text}]"))
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                return list(ast.literal_eval(f"[{text}]"))
        return [part.strip() for part in text.split(",")]


def _is_json_object(text: str) -> bool:
    return text.lstrip().startswith("{")


def _takes_numbers(name: str) -> bool:
    if name == TOP_K:
        return True
    annotation = Config.model_fields[name].annotation
    return any(kind in (int, float) for kind in (annotation, *get_args(annotation)))


def _number(text: str) -> Any:
    """Text that is no number is passed on, for Config to refuse with its reason."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def field_for(form: Form, name: str) -> Field:
    if name in MAPPINGS:
        return Items(form, name)
    if name != TOP_K and Config.choices(name):
        return Chips(form, name)
    return Entry(form, name)
