"""Writes a config file, or opens one, ours or another trainer's, and shows what was not carried over from it."""

import warnings
from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.api.config_files import Ablation, holds_ablation, read_ablation, read_config
from workbench.config.text import parse_assignments, read_values
from workbench.errors import InputError
from workbench.handoff.launch_import import Reading
from workbench.ui import markup, shell
from workbench.ui.takeaway import Saved, free_path


class ConfigFile(widgets.VBox):
    """`load` gets what each opened file holds, and `current` gives what to export. `extras` stand beside the buttons."""

    def __init__(self, load: Callable[[Ablation], None], current: Callable[[], Ablation], *extras: Any) -> None:
        self._load = load
        self._current = current
        self.path = widgets.Text(placeholder="A JSON or YAML file: ours, or another trainer's")
        self.changes = widgets.Text(placeholder="Settings beside the file, such as ranks=4; data=pairs.jsonl")
        self.outcome = widgets.HTML()
        opener = shell.button("Open", "Replace all settings by the file's", self.read)
        self._row = shell.row(shell.styled(self.path, "grow"), shell.styled(self.changes, "grow"), opener)
        self._link = shell.button("Open a config file…", "Also of PaddleNLP, LLaMA-Factory, TRL…", self._unfold, "link")
        self.export_button = shell.button("Export config", "Writes these settings and axes to a file", self.export)
        self.download = widgets.HTML()
        self._buttons = shell.row(self._link, shell.spacer(), self.export_button, *extras)
        super().__init__([self._buttons, self.outcome, self.download])
        shell.styled(self, "stack", "config-file")

    def _unfold(self) -> None:
        self._link.disabled = True
        self.children = [self._buttons, self._row, self.outcome, self.download]

    def export(self) -> None:
        self.download.value = markup.attempt(self._write)

    def _write(self) -> str:
        path = free_path("workbench-config.json")
        path.write_text(self._current().file_text(), "utf-8")
        return Saved(path, "application/json").html()

    def read(self) -> None:
        self.outcome.value = markup.soft("Reading…")
        self.outcome.value = markup.attempt(self._outcome_html)

    def _outcome_html(self) -> str:
        path = self.path.value.strip()
        if not path:
            raise InputError("Type the path of a config file.")
        changes = parse_assignments(item for item in self.changes.value.split(";") if item.strip())
        with warnings.catch_warnings(record=True) as caught:  # such as a guessed encoding, which would go unseen
            warnings.simplefilter("always", UserWarning)
            if holds_ablation(values := read_values(path)):
                ablation = read_ablation(values, changes, {})
                reading = Reading(ablation.base, "the workbench", [])
            else:
                reading = read_config(path, changes)
                ablation = Ablation(reading.config, {}, "grid")
        self._load(ablation)

        summary = f"Opened {path} as a file of {reading.trainer}."
        if reading.notes:
            summary += " This was not carried over:"
        html = markup.notes(str(warning.message) for warning in caught) + markup.soft(summary)
        for heading, lines in reading.sections().items():
            html += f"<h4>{escape(heading)}</h4>{markup.notes(lines)}"
        return html
