"""Names runs by the settings in which they differ."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.config.identity import WHOLE_STUDY
from workbench.results.phrases import changes
from workbench.results.run import RunRecord

_NAMED_BY_THEIR_VALUE = ("dispatch", "model", "loss_type", "trainer", "link", "hardware")
_SCENARIO = ("lengths", "routing")  # a forecast's arguments beside its Config and its hardware
_SIZE = ("model", "ranks", "hardware")  # which is all that a label says of how a forecast differs from real runs

LONG_LABEL = 46
"""Letters that fit on one line of a panel's axis. A longer label is shortened, where it stays distinct."""


def flatten(values: dict[str, Any]) -> dict[str, Any]:
    """The same settings, with each model override under a key of its own, `model_overrides.key`, as on an axis."""
    overrides = {f"model_overrides.{key}": value for key, value in (values.get("model_overrides") or {}).items()}
    return {key: value for key, value in values.items() if key != "model_overrides"} | overrides


def differing(runs: Sequence[RunRecord]) -> list[dict[str, Any]]:
    """For each run, its effective values of the settings that the user varied.

    A setting that differs only because it follows another, as a toggle follows `fused`, is left out.
    """
    scenarios = _differing_scenarios(runs)
    given = [flatten(run.given) | scenario for run, scenario in zip(runs, scenarios, strict=True)]
    effective = [flatten(run.config) | scenario for run, scenario in zip(runs, scenarios, strict=True)]
    all_names = dict.fromkeys(name for values in effective for name in values)
    names = [
        name for name in all_names if name not in WHOLE_STUDY and _varies(name, given) and _varies(name, effective)
    ]
    return [{name: values.get(name) for name in names} for values in effective]


def _differing_scenarios(runs: Sequence[RunRecord]) -> list[dict[str, Any]]:
    """For each run, those of `_SCENARIO` in which the forecasts differ from each other."""
    arguments = [run.forecast.get("arguments", {}) for run in runs]
    names = [name for name in _SCENARIO if _varies(name, [given for given in arguments if given])]
    return [{name: given.get(name) for name in names} for given in arguments]


def _varies(name: str, rows: Sequence[Mapping[str, Any]]) -> bool:
    return len({repr(row.get(name)) for row in rows}) > 1  # by repr, since a value may be a list


def short_name(name: str) -> str:
    return name.removeprefix("model_overrides.").removeprefix("use_").removesuffix("_parallel_degree")


def phrase(name: str, value: Any) -> str:
    """One setting in few words, such as "alltoallv", "top-2", "packing off" or "beta=0.1"."""
    if name in _NAMED_BY_THEIR_VALUE:
        return "+".join(value) if isinstance(value, list) else str(value)
    if name == "model_overrides.num_experts_per_tok":
        return f"top-{value}"
    if name == "lengths":
        return f"{'+'.join(map(str, value))} tokens"
    if name == "ranks":
        return "1 rank" if value == 1 else f"{value} ranks"
    short = short_name(name)
    if isinstance(value, bool):
        return f"{short} on" if value else f"{short} off"
    return f"{short}={value}"


def describe(settings: Mapping[str, Any]) -> str:
    """The phrases of those settings that have a value, such as "top-2, alltoallv"."""
    return ", ".join(phrase(name, value) for name, value in settings.items() if value is not None)


def name_runs(settings: Mapping[RunRecord, dict[str, Any]]) -> dict[RunRecord, str]:
    """A name for each run, from the settings in which all differ. Runs with the same settings get the same name.

    Beside forecasts, real runs are named as they would be without them.
    """
    real = [run for run in settings if run.basis != "modelled"]
    forecasts = [run for run in settings if run.basis == "modelled"]
    if not (real and forecasts):
        return _name_alike(settings)
    of_real = differing(real)
    telling = {*of_real[0], *differing(forecasts)[0], *_SIZE}
    of_forecasts = {run: {name: value for name, value in settings[run].items() if name in telling} for run in forecasts}
    names = _name_alike(dict(zip(real, of_real, strict=True)))
    names |= {run: f"{name} (modelled)" for run, name in _name_alike(of_forecasts).items()}
    return {run: names[run] for run in settings}


def _name_alike(settings: Mapping[RunRecord, dict[str, Any]]) -> dict[RunRecord, str]:
    """By their settings, or by their model if they have none."""
    rows = list(settings.values())
    names = [describe(row) for row in rows]
    if are_long(names):
        rows = _without_shared_folders(rows)
        names = [describe(row) for row in rows]
    if are_long(names):
        names = _by_what_changes(rows) or names
    return {run: name or str(run.config["model"]) for run, name in zip(settings, names, strict=True)}


def are_long(names: Sequence[str]) -> bool:
    return any(len(name) > LONG_LABEL for name in names)


def _without_shared_folders(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A setting whose values are paths loses the folders that they all begin with."""
    shortened = [dict(row) for row in rows]
    for name in rows[0]:
        with_paths = [row for row in shortened if isinstance(row[name], str)]
        levels = zip(*(row[name].split("/")[:-1] for row in with_paths), strict=False)
        shared = "/".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
        if shared:
            for row in with_paths:
                row[name] = f"…{row[name].removeprefix(shared)}"
    return shortened


def _by_what_changes(rows: list[dict[str, Any]]) -> list[str] | None:
    """For a cumulative or one-at-a-time study of many settings, the one change that each run makes. Else None."""
    first, *others = distinct = list({repr(row): row for row in rows}.values())  # a study may have been run twice
    if len(first) <= 2 or not others:
        return None
    from_previous = [changes(before, after) for before, after in itertools.pairwise(distinct)]
    from_first = [changes(first, row) for row in others]
    is_cumulative = any(len(changed) > 1 for changed in from_first)
    steps = from_previous if is_cumulative else from_first
    texts = [describe(changed) for changed in steps]
    if any(len(changed) > 1 for changed in steps) or not all(texts) or len(set(texts)) < len(texts):
        return None
    names = ["first run", *(f"up to {text}" if is_cumulative else text for text in texts)]
    name_of = dict(zip(map(repr, distinct), names, strict=True))
    return [name_of[repr(row)] for row in rows]


def number_repeats(names: Sequence[str]) -> list[str]:
    """The names, with "#1", "#2" and so on after those that occur more than once."""
    totals = collections.Counter(names)
    free_numbers = collections.defaultdict[str, Any](lambda: itertools.count(1))

    def numbered(name: str) -> str:
        return next(text for number in free_numbers[name] if (text := f"{name} #{number}") not in totals)

    return [numbered(name) if totals[name] > 1 else name for name in names]
