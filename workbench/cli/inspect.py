"""data and settings: looking before running."""

import json
from typing import Annotated

import typer

from workbench.api.data import SUMMARY_READS, summarise_data
from workbench.cli.options import AsJson, Sets, config_from, note, print_json
from workbench.config import Config
from workbench.config.settings import GROUPS, Setting
from workbench.data.pairs import Dataset, pair_record
from workbench.data.read import read_pairs
from workbench.errors import InputError, refuse


def data(
    file: Annotated[str, typer.Argument(help="A file, a folder or a hub name.")],
    pairs: Annotated[bool, typer.Option("--pairs", help="Print the pairs as JSON Lines.")] = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Summarise preference data. --set takes columns, and the model, template and limits to count tokens by."""
    config = config_from(None, sets)
    read = {"columns"} if pairs else set(SUMMARY_READS) - {"data"}  # which is the argument
    if unread := config.model_fields_set - read:
        field = min(unread)
        raise refuse(field, getattr(config, field), "would be ignored by this command. Leave it out")
    if pairs and as_json:
        raise InputError("--pairs prints JSON Lines, and --json one document; choose one")
    if pairs:
        _print_pairs(read_pairs(file, config.columns))
        return
    summary = summarise_data(config.replace(data=file))
    if as_json:
        print_json(summary.to_dict())
    else:
        print(summary.text())


def _print_pairs(dataset: Dataset) -> None:
    for pair in dataset.pairs:
        extras = {"tools": pair.tools, "chat_template_kwargs": pair.template_arguments}
        record = pair_record(pair) | {key: value for key, value in extras.items() if value}
        print(json.dumps(record, ensure_ascii=False, default=str))
    for remark in dataset.notes:
        note(remark)
    for origin, reason in dataset.skipped:
        note(f"Skipped {origin}: {reason}")


def reference() -> str:
    """The tables of docs/config.md, in Markdown."""
    lines = []
    for group, title in GROUPS.items():
        rows = [_reference_row(name, setting) for name, setting in Config.settings().items() if setting.group == group]
        lines += [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""]
    return "\n".join(lines)


def _reference_row(name: str, setting: Setting) -> str:
    key = f"`{name}` †" if setting.mathematics else f"`{name}`"
    default = Config.model_fields[name].default
    default_text = "" if default is None else f"`{json.dumps(default)}`"
    meaning = setting.help
    choices = ", ".join(f"`{choice}`" for choice in Config.choices(name) or [] if isinstance(choice, str))
    if choices and not setting.kernel:  # a toggle's only names are those of the user's own kernels
        meaning += f" Such as {choices}." if setting.open else f" One of {choices}."
    return f"| {key} | {default_text} | {meaning} |"


def settings() -> None:
    """List every setting. † marks those that change the mathematics."""
    from rich.console import Console
    from rich.markdown import Markdown

    console = Console()
    if console.is_terminal:
        console.print(Markdown(reference()))
    else:
        print(reference(), end="")
