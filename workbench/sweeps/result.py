"""What a sweep returns, its file, and the checks of its arguments."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from workbench.errors import InputError, RunError, StoppedError, first_line, refuse
from workbench.files import sealed_json, unsealed_json, user_path, write_atomically
from workbench.results import python_text
from workbench.results.environment import environment
from workbench.results.run import json_safe
from workbench.results.statistics import judged

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Row = dict[str, Any]
Kind = Literal["dispatch", "kernels"]

_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Sweep:
    kind: Kind
    table: "pd.DataFrame"
    about: dict[str, Any]  # what all rows share; and "unfinished", with the cause, if some rows are missing
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the call, as JSON, with defaults filled in
    environment: dict[str, Any] = dataclasses.field(default_factory=dict)  # versions, hardware and date, as a run's

    def figure(self) -> "Figure":
        from workbench.plots import sweeps

        draw = sweeps.dispatch if self.kind == "dispatch" else sweeps.kernels
        return draw(self.table, self.about)

    def to_dict(self) -> dict[str, Any]:
        return {**self.about, "rows": self.table.to_dict("records")}

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes one JSON file, which `wb.load_sweep` reopens, and returns its path."""
        document = {
            "format": _FORMAT,
            "kind": self.kind,
            "about": self.about,
            "arguments": self.arguments,
            "environment": self.environment,
            "floats": list(self.table.select_dtypes("float")),  # JSON has no NaN, and null does not tell its type
            "rows": self.table.to_dict("records"),
        }
        file = user_path(path).absolute()
        write_atomically(file, sealed_json(json_safe(document)))
        return file

    def _repr_png_(self) -> Any:
        return self.figure()._repr_png_()  # type: ignore[attr-defined]


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Reopens a file that `Sweep.save` wrote."""
    import pandas as pd

    file = user_path(path)
    try:
        saved = unsealed_json(file.read_bytes(), _FORMAT)
        table = pd.DataFrame(saved["rows"]).astype(dict.fromkeys(saved["floats"], float))
        return Sweep(saved["kind"], table, saved["about"], saved["arguments"], saved["environment"])
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{file} cannot be read as a saved sweep: {first_line(error)}", field="path") from None


def sweep_source(kind: Kind, arguments: dict[str, Any]) -> str:
    """A cell that measures a sweep, and leaves it in `sweep`. `arguments` are as a Sweep keeps them."""
    texts = []
    for name, value in arguments.items():
        if name == "config":
            texts.append(f"config={python_text.config_call(value)}")
        elif name == "routing" and not isinstance(value, str):
            texts.append(f"routing={python_text.load_call(value)}")
        else:
            texts += python_text.keywords({name: value})
    return f"{python_text.IMPORT}\nsweep = {python_text.call(f'wb.sweep_{kind}', texts)}\nsweep\n"


def gather(
    kind: Kind, measure: Callable[[list[Row]], None], about: dict[str, Any], resolution: float,
    arguments: dict[str, Any] | None = None,
) -> Sweep:  # fmt: skip
    """`measure` adds rows to the list that it is given. A stop, an interrupt or a failure keeps those that it has added.

    A row's "speedup" is a `Speedup`, which gets its verdict here, with Holm's correction over the whole sweep.
    `arguments` are the call's, as JSON; those that are None were not given.
    """
    import pandas as pd

    rows: list[Row] = []
    try:
        measure(rows)
    except (StoppedError, KeyboardInterrupt, RunError) as error:
        if not rows:
            raise
        about = about | {"unfinished": str(error).removesuffix(".") or "it was stopped"}
        if not isinstance(error, StoppedError):  # whoever set `stop` knows
            warnings.warn(f"The sweep is unfinished: {about['unfinished']}.", stacklevel=3)
    for row, found in zip(rows, judged([row["speedup"] for row in rows], resolution), strict=True):
        row |= {"speedup": found.ratio, "speedup_low": found.low, "speedup_high": found.high, "verdict": found.verdict}
    table = pd.DataFrame(rows).astype({"speedup_low": float, "speedup_high": float})
    given = {name: value for name, value in (arguments or {}).items() if value is not None}
    return Sweep(kind, table, about | {"resolution": resolution}, given, environment())


def listed(name: str, values: Any) -> list[Any]:
    """An argument that is one value or several, as a list."""
    found = list(values) if isinstance(values, Iterable) and not isinstance(values, str | dict) else [values]
    if not found:
        raise refuse(name, values, "needs at least one value")
    return found


def counts(name: str, values: Any, least: int = 1) -> list[int]:
    """Likewise for whole numbers, each kept once."""
    found = listed(name, values)
    if not all(hasattr(value, "__index__") and not isinstance(value, bool) and value >= least for value in found):
        raise refuse(name, values, f"takes whole numbers from {least} up")
    return list(dict.fromkeys(map(int, found)))


def count(name: str, value: Any, least: int = 1) -> int:
    """An argument that is one whole number."""
    first, *others = counts(name, value, least)
    if others:
        raise refuse(name, value, "takes one value, and is not an axis")
    return first
