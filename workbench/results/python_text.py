"""Calls, Configs and runs as Python source, for the code that users copy."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from workbench.files import data_dir
from workbench.results import store
from workbench.results.run import RunRecord

IMPORT = "import workbench as wb\n"
_LINE_WIDTH = 88


def keywords(values: Mapping[str, Any]) -> list[str]:
    """As keyword arguments. Names that Python does not allow there go last, in one `**{...}`."""
    arguments = [f"{name}={value!r}" for name, value in values.items() if name.isidentifier()]
    if dotted := {name: value for name, value in values.items() if not name.isidentifier()}:
        arguments.append(f"**{dotted!r}")
    return arguments


def call(function: str, arguments: Sequence[str]) -> str:
    """On one line if it fits, else with a line for each argument."""
    line = f"{function}({', '.join(arguments)})"
    if len(line) <= _LINE_WIDTH and "\n" not in line:
        return line
    return f"{function}(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"


def config_call(given: Mapping[str, Any]) -> str:
    return call("wb.Config", keywords(given))


class Address(TypedDict):
    """Where another process finds a run."""

    folder: str
    id: str


def address_of(run: RunRecord) -> Address:
    """In the run's own folder. A run that is no longer there is written to the user's data folder."""
    own = run.config.get("output_dir")
    if own and any(saved.id == run.id for saved in store.read_folder(Path(own), [run.key])):
        return Address(folder=own, id=run.id)
    folder = data_dir("recordings") / run.id
    store.write_run(folder, run)
    return Address(folder=str(folder), id=run.id)


def load_call(address: Address) -> str:
    return f"wb.load({address['folder']!r})[{address['id']!r}]"
