"""The state behind the controls, with no widget in it.

Each setting holds a list of values. An empty list is "not given", one value belongs to the base Config,
and several make an axis. Items of a mapping are settings of their own, as in `model_overrides.hidden_size`.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from workbench import rules
from workbench.catalog import registry
from workbench.config import Config
from workbench.config.config import MAPPINGS
from workbench.errors import ImpossibleError, InputError
from workbench.runner.plan import Design, Plan, base_for, check_device, make_plan, variants
from workbench.studies import TOP_K

Values = dict[str, list[Any]]


def setting_of(name: str) -> str:
    """Of `model_overrides.hidden_size`, "model_overrides". Of a setting, itself."""
    setting, _, _ = name.partition(".")
    return setting


def key_of(name: str) -> str:
    """Of `model_overrides.hidden_size`, "hidden_size". Of a setting, nothing."""
    _, _, key = name.partition(".")
    return key


@dataclasses.dataclass(frozen=True)
class Draft:
    """What a form's values come to: the arguments of `ablate`, and their plan."""

    base: Config
    axes: Values
    design: Design
    plan: Plan
    idle: dict[str, str]  # setting -> why no run would read it. Whatever was given for it is left out

    def refused_choices(self, name: str, choices: Iterable[Any]) -> dict[Any, str]:
        """Those for which every run would blame this very setting, each with the reason."""
        refused = {}
        for choice in choices:
            errors = (_refusal(run, name, choice) for run in self.plan.runs)
            if (first := next(errors)) and all(errors):
                refused[choice] = str(first)
        return refused

    def is_decided(self, name: str, choices: Collection[Any]) -> bool:
        """Whether each run would stay as it is, whichever of these the setting had."""
        return all(_stays(run, name, choice) for run in self.plan.runs for choice in choices)


def _with(run: rules.Resolved, name: str, value: Any) -> rules.Resolved:
    config = run.given.replace(**{name: value})
    check_device(config)
    return rules.resolve(config, None if name == "model" else run.architecture)


def _refusal(run: rules.Resolved, name: str, value: Any) -> InputError | None:
    try:
        _with(run, name, value)
    except InputError as error:
        return error if error.field == name else None
    return None


def _stays(run: rules.Resolved, name: str, value: Any) -> bool:
    spent = {"fused": None}  # once the toggles have their values, it decides nothing more
    with contextlib.suppress(InputError):
        return _with(run, name, value).values() | spent == run.values() | spent
    return False


class Form:
    """`values` and `design`, and `listeners` that are called after each change to them."""

    def __init__(
        self, base: Config | None = None, axes: Mapping[str, Any] | None = None, design: Design = "grid"
    ) -> None:
        self.listeners: list[Callable[[], None]] = []
        self.load(Config() if base is None else base, axes or {}, design)
        _forms.add(self)

    def load(self, base: Config, axes: Mapping[str, Any], design: Design) -> None:
        """Replaces all values by those of an ablation."""
        if not isinstance(base, Config):
            raise InputError(f"expected a Config, got {base!r}", field="base")
        axes = {name: list(axis) if isinstance(axis, Iterator) else axis for name, axis in axes.items()}  # read twice
        next(variants(axes, design))  # refuses what is not an axis
        fixed: Values = {}
        for name, value in base.given().items():
            if name in MAPPINGS and name not in axes:
                fixed |= {f"{name}.{key}": [item] for key, item in value.items()}
            else:
                fixed[name] = [value]
        varied = {name: [_as_json(name, value) for value in axis] for name, axis in axes.items()}
        self.values = {name: held for name, held in fixed.items() if name not in varied} | varied  # in the axes' order
        self.design = design
        self.last_edited: str | None = None
        self.announce()

    def update(self, changes: Mapping[str, list[Any]]) -> None:
        # A new dict each time, so that another thread can go on reading the old one.
        self.values = {name: held for name, held in {**self.values, **changes}.items() if held}
        self.last_edited = next(reversed(list(changes)), self.last_edited)
        self.announce()

    def announce(self) -> None:
        for listener in list(self.listeners):
            listener()

    def draft(self, *, local: bool = True) -> Draft:
        """Raises an InputError if nothing can run (here, if `local`). It may read the model's shape from the hub."""
        # Each is read once, since another thread may replace it.
        values = self.values
        design = self.design
        idle = _idle_settings(values, design)
        base, axes = _base_and_axes({name: held for name, held in values.items() if name not in idle}, design)
        return Draft(base, axes, design, make_plan(base, axes, design, local=local), idle)


def _as_json(name: str, value: Any) -> Any:
    """An axis's value as a Config would keep it: a DataFrame becomes a file, a NumPy scalar a number."""
    key = key_of(name)
    if key:  # Config converts no scalar inside a mapping
        value = _python_scalar(value)
    try:
        kept = Config(**{name: value}).given().get(setting_of(name))
    except ImpossibleError:  # alone, that is; the other settings may make it possible
        return _python_scalar(value)
    return (kept or {}).get(key) if key else kept


def _python_scalar(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _base_and_axes(values: Values, design: Design) -> tuple[Config, Values]:
    axes: Values = {}
    fixed: dict[str, Any] = {}
    for name, held in values.items():
        if len(held) > 1:
            axes[name] = held
        elif key := key_of(name):  # nested here, since a dotted key cannot set an override to null
            mapping = setting_of(name)
            fixed[mapping] = {**fixed.get(mapping, {}), key: held[0]}
        else:
            fixed[name] = held[0]

    return base_for(fixed, axes, design), axes


def _idle_settings(values: Values, design: Design) -> dict[str, str]:
    """The settings that every possible run leaves unread, or cannot turn on; each with the first run's reason."""
    base, axes = _base_and_axes(values, design)
    of_each_run = []
    for changes in variants(axes, design):
        with contextlib.suppress(ImpossibleError):
            of_each_run.append(_idle_in(base.replace(**changes)))
    if not of_each_run:
        return {}
    first, *others = of_each_run
    return {name: why for name, why in first.items() if all(name in idle for idle in others)}


def _idle_in(config: Config) -> dict[str, str]:
    unavailable = rules.unavailable(config)
    resolved = rules.resolve(config.replace(**dict.fromkeys(unavailable)))
    idle = unavailable | resolved.unused
    if not resolved.architecture.experts:
        idle[TOP_K] = "the model has no experts"
    return idle


_forms: weakref.WeakSet[Form] = weakref.WeakSet()
"""All that are in use. Their controls look at the catalog again after a registration."""


def _offer_new_choices() -> None:
    for form in list(_forms):
        form.announce()


registry.listeners.append(_offer_new_choices)
