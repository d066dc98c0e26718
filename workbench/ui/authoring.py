"""The form for a study's title, notes, names for runs, and the sections of its report."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from workbench.api.results import Study
from workbench.errors import InputError
from workbench.report import sections
from workbench.results.run import RunRecord
from workbench.ui import markup, shell

_MOST_NAME_BOXES = 32


class ReportForm(widgets.VBox):
    """Hidden until its `button` is pressed. A field is saved with the study when it is left, and `on_change` is called."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._study = Study()
        self._is_open = False
        self._filled: dict[Any, Any] = {}  # what the study last said for each box, which is then no edit of the user's

        self.button = shell.button("Edit report", "A title, notes, names for runs, and sections", self.toggle)
        self._title = self._box(widgets.Text, "Title", lambda text: {"title": text})
        self._notes = self._box(widgets.Textarea, "Notes", lambda text: {"notes": text}, rows=5)
        self._notes.placeholder = "In Markdown: **bold**, lists, tables and links"
        self._names = shell.styled(widgets.Box(), "names")  # a box for each run, made when it is first needed
        self._about_names = widgets.HTML()
        self._section_chips = {title: self._section_chip(title) for title in sections.SECTIONS}
        self._sections = shell.row(*self._section_chips.values())
        self._status = widgets.HTML()
        about_sections = "After the decision, its two panels and the notes. One with nothing to show is left out."
        super().__init__(
            [
                self._title, self._notes,
                widgets.HTML("<h4>Names for runs</h4>"), self._names, self._about_names,
                widgets.HTML(f"<h4>Sections</h4>{markup.soft(about_sections)}"), self._sections, self._status,
            ]
        )  # fmt: skip
        shell.styled(self, "stack", "card", "authoring", "hidden")

    def toggle(self) -> None:
        self._is_open = not self._is_open
        shell.set_class(self, "hidden", not self._is_open)
        self.show(self._study)

    def show(self, study: Study) -> None:
        """Offers names for the runs that it shows."""
        self._study = study
        if not (self._is_open and study):
            return
        self._fill(self._title, study.authored.title)
        self._fill(self._notes, study.authored.notes)
        self._fill_names()
        self._fill_sections()
        self._status.value = markup.soft(self._where_it_is_saved())

    def _where_it_is_saved(self) -> str:
        if self._study.folder:
            return "Each change is saved with the study."
        return "These runs have no folder in common, so this goes into the report and is not saved."

    def _box(self, kind: Any, description: str, change: Callable[[str], dict[str, Any]], **options: Any) -> Any:
        box = kind(description=description, continuous_update=False, **options)

        def edited(_: Any) -> None:
            if box.value != self._filled.get(box):
                self._filled[box] = box.value
                self._annotate(**change(box.value))

        box.observe(edited, "value")
        return box

    def _fill(self, box: Any, text: str) -> None:
        self._filled[box] = text
        box.value = text

    def _annotate(self, **change: Any) -> None:
        try:
            problem = self._study._annotate(**change)
        except InputError as error:
            self._status.value = markup.error_html(error)
            return
        self._on_change()
        if problem:
            self._status.value = markup.notes([problem])

    # ---- Names

    def _fill_names(self) -> None:
        study = self._study
        runs = study.runs[:_MOST_NAME_BOXES]
        places = range(len(self._names.children), len(runs))
        self._names.children += tuple(
            self._box(widgets.Text, "", functools.partial(_naming, place)) for place in places
        )
        for box, run in itertools.zip_longest(self._names.children, runs):
            shell.set_class(box, "hidden", run is None)
            if run is not None:
                self._fill_name(box, run)
        others = len(study) - len(runs)
        self._about_names.value = (
            markup.soft(f"To name one of the other {others}, hide some of these.") if others else ""
        )

    def _fill_name(self, box: Any, run: RunRecord) -> None:
        box.description = f"#{self._study.number_of(run)}"
        box.placeholder = box.tooltip = self._study.roster.default_labels[run]
        self._fill(box, self._study.authored.names.get(run.id, ""))

    # ---- Sections

    def _section_chip(self, title: str) -> Any:
        earlier = shell.button("‹", f"Move {title} earlier", lambda: self._move_earlier(title), "earlier")
        chip = shell.button(title, f"Put {title} in, or leave it out", lambda: self._put_in_or_leave_out(title), "chip")
        return shell.styled(widgets.HBox([earlier, chip]), "section")

    def _fill_sections(self) -> None:
        chosen = sections.chosen(self._study)
        for title, box in self._section_chips.items():
            earlier, chip = box.children
            earlier.disabled = title not in chosen[1:]
            (chip.add_class if title in chosen else chip.remove_class)("mod-active")
        self._sections.children = [self._section_chips[title] for title in dict.fromkeys([*chosen, *sections.SECTIONS])]

    def _put_in_or_leave_out(self, title: str) -> None:
        chosen = sections.chosen(self._study)
        self._annotate(sections=[other for other in chosen if other != title] if title in chosen else [*chosen, title])

    def _move_earlier(self, title: str) -> None:
        chosen = sections.chosen(self._study)
        place = chosen.index(title)
        chosen.insert(max(place - 1, 0), chosen.pop(place))
        self._annotate(sections=chosen)


def _naming(place: int, name: str) -> dict[str, Any]:
    return {"names": {place: name}}
