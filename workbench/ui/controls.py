"""Every setting, in tabs, beside a card that says what would run."""

import functools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import ipywidgets as widgets

from workbench.api.config_files import Ablation
from workbench.config import Config
from workbench.config.settings import GROUPS
from workbench.errors import InputError, suggest
from workbench.plots import rank_grid
from workbench.results.reproduce import python_for
from workbench.runner.plan import DESIGNS, Design, join_axes
from workbench.topology.grid import Grid
from workbench.ui import background, card, markup, shell
from workbench.ui.assessment import OF_LOSSES, Assessment
from workbench.ui.config_file import ConfigFile
from workbench.ui.data import summary_html
from workbench.ui.fields import SETTINGS, Chips, Field, field_for, label_of
from workbench.ui.form import Draft, Form, Values, setting_of
from workbench.ui.takeaway import CopyAsPython

_HINT = "To compare values, choose several chips, or type them with commas."
_DECIDED = "the other settings decide it"
_MOST_GRIDS = 3
_CHECKING_SECONDS = 0.3  # at a time, for which a study that is starting may have to wait

# There is a page for each group of settings, and one more.
_PREVIEW = "preview"
_PAGE_TITLES: dict[str, str] = dict([*GROUPS.items(), (_PREVIEW, "Preview")])


class _Fold:
    """A page's rare settings, behind a button. Their controls are built when it is first opened."""

    def __init__(self, names: list[str], build: Callable[[list[str]], list[Field]]) -> None:
        self.names = names
        self.is_open = False
        self.box = shell.styled(shell.stack(), "hidden")
        self.button = shell.button("More settings", ", ".join(map(label_of, names)), self.toggle, "link")
        self._build = build

    def toggle(self) -> None:
        self.is_open = not self.is_open
        if not self.box.children:
            self.box.children = self._build(self.names)
        self.button.description = "Fewer settings" if self.is_open else "More settings"
        shell.set_class(self.box, "hidden", not self.is_open)


class Controls(shell.Frame):
    """The controls alone. `wb.ablate(controls.config, controls.axes, design=controls.design)` runs them.

    `groups` names some of model, objective, trainer, dispatch, kernels, parallel and output. A widget that has
    its own Copy as Python passes `standalone=False`.
    """

    def __init__(
        self, base: Config | None = None, vary: Mapping[str, Iterable[Any]] | None = None, *,
        design: Design = "grid", groups: Sequence[str] | None = None, standalone: bool = True,
        **axes: Iterable[Any],
    ) -> None:  # fmt: skip
        self._pages = _pages_for(groups)
        self._is_standalone = standalone
        self.form = Form(base, join_axes(vary, axes), design)
        self.drawing = background.Later(self._draw, idle=True)  # the check of the plan, rank grids and the preview
        self._planning = background.Later(self._plan, delay=0.05)

        self._assessment: Assessment | None = None
        self._showing = threading.RLock()  # planning, checking and the user's clicks each have their thread

        # What has been built so far.
        self._fields: list[Field] = []
        self._folds: list[_Fold] = []
        self._previewed: Draft | None = None

        self._tabs = widgets.Tab([shell.stack() for _ in self._pages])
        self._grids = widgets.HTML()
        self._preview = widgets.HTML()
        self._card = widgets.HTML()
        designs = [(text.capitalize(), name) for name, text in DESIGNS.items()]
        self._design = widgets.Dropdown(options=designs, value=design)
        hint = shell.styled(widgets.HTML(_HINT), "help")
        self._go_to = shell.button("", "Turns to the setting to change", self._reveal_culprit, "link")
        self._again = shell.button("Check again", "After a file has been mended", self._planning.request, "link")
        self._remedies = shell.styled(shell.row(self._go_to, self._again), "hidden")
        aside = shell.styled(widgets.VBox([self._card, self._remedies, self._design, hint]), "aside", "card")
        self._code = CopyAsPython(lambda: _python_of(self.form.draft()))
        own_buttons = [self._code.button] if standalone else []
        self._file = ConfigFile(lambda ablation: self.load(*ablation), self._ablation, *own_buttons)
        split = shell.styled(widgets.HBox([shell.styled(self._tabs, "grow"), aside]), "split")
        super().__init__(split, self._file, self._code)

        self._design.observe(self._design_picked, "value")
        self._tabs.observe(lambda _: self._open_page(), "selected_index")
        self.form.listeners.append(self._form_changed)
        self._reveal_values()
        self._form_changed()

    @property
    def config(self) -> Config:
        """The settings that hold one value. Raises an InputError if nothing could run."""
        return self.form.draft().base

    @property
    def axes(self) -> Values:
        """The settings that hold several."""
        return self.form.draft().axes

    @property
    def design(self) -> Design:
        return self.form.design

    def load(self, base: Config, axes: Mapping[str, Iterable[Any]], design: Design) -> None:
        """Replaces all that the controls hold."""
        self.form.load(base, axes, design)
        self._file.outcome.value = ""
        self._reveal_values()

    def _ablation(self) -> Ablation:
        draft = self.form.draft()
        return Ablation(draft.base, draft.axes, draft.design)

    # ---- The pages

    @property
    def _page_in_view(self) -> str:
        return self._pages[self._tabs.selected_index]

    def _groups_of_axes(self) -> list[str]:
        """The group of each setting that holds several values."""
        return [_group_of(name) for name, held in self.form.values.items() if len(held) > 1]

    def _reveal_values(self) -> None:
        """Turns to the page of the last axis, and unfolds whatever has been given a value."""
        self._unfold(self.form.values)
        if pages_with_axes := [group for group in self._groups_of_axes() if group in self._pages]:
            self._tabs.selected_index = self._pages.index(pages_with_axes[-1])
        self._open_page()

    def _reveal_culprit(self) -> None:
        if culprit := self._culprit:
            self._tabs.selected_index = self._pages.index(_group_of(culprit))
            self._unfold([culprit])

    def _unfold(self, names: Collection[str]) -> None:
        for fold in self._folds:
            if not fold.is_open and any(name in names for name in fold.names):
                fold.toggle()

    def _open_page(self) -> None:
        """A page is built when it is first seen: all of them would be a thousand widgets."""
        box = self._tabs.children[self._tabs.selected_index]
        if not box.children:
            box.children = self._build_page(self._page_in_view)
        self.drawing.request()

    def _build_page(self, page: str) -> list[Any]:
        if page == _PREVIEW:
            return [self._preview]
        names = [name for name, setting in SETTINGS.items() if setting.group == page]
        given = {setting_of(name) for name in self.form.values}
        # A loss's own options are not folded: they hide themselves when no chosen loss reads them.
        unfolded = [name for name in names if SETTINGS[name].common or name in given or name in OF_LOSSES]
        rare = [name for name in names if name not in unfolded]

        children: list[Any] = [*self._build_fields(unfolded)]
        if page == "parallel":
            children.append(self._grids)
        if rare:
            fold = _Fold(rare, self._build_fields)
            self._folds.append(fold)
            children += [fold.box, fold.button]
        return children

    def _build_fields(self, names: list[str]) -> list[Field]:
        fields = [field_for(self.form, name) for name in names]
        self._fields += fields
        self._mark(fields)
        return fields

    def _mark(self, fields: list[Field]) -> None:
        with self._showing:
            if not (found := self._assessment):
                return
            culprit = self._culprit
            where_the_user_looks = _control_of(found.last_edited) if found.last_edited else culprit
            for field in fields:
                idle_because = found.idle.get(field.name)
                if isinstance(field, Chips) and not idle_because:
                    weighed = found.weigh(field.name, field.offered)
                    field.refuse(weighed.refused)
                    idle_because = _DECIDED if weighed.is_decided else None
                error = str(found.error) if found.error and field.name == where_the_user_looks else ""
                field.mark(idle_because=idle_because, is_wrong=field.name == culprit, error=error)

    # ---- Following the form

    def _design_picked(self, change: Any) -> None:
        if change.new != self.form.design:
            self.form.design = change.new
            self.form.announce()

    @property
    def _culprit(self) -> str | None:
        """The setting to change, if one of these pages has it."""
        name = self._assessment.blamed if self._assessment else None
        if name and setting_of(name) in SETTINGS and _group_of(name) in self._pages:
            return _control_of(name)
        return None

    def _form_changed(self) -> None:
        self._code.clear()
        self._file.download.value = ""
        self._name_tabs()
        self._design.value = self.form.design
        shell.set_class(
            self._design, "hidden", len(self._groups_of_axes()) < 2
        )  # with one axis, all designs are the same
        self._planning.request()

    def _name_tabs(self) -> None:
        signs = dict.fromkeys(self._groups_of_axes(), " •")
        if culprit := self._culprit:
            signs[_group_of(culprit)] = " ⚠"
        self._tabs.titles = [_PAGE_TITLES[page] + signs.get(page, "") for page in self._pages]

    def _plan(self) -> None:
        last = self._assessment
        if last and last.still_holds(self.form):
            self._mark(list(self._fields))  # which may have new chips
            return
        found = Assessment(self.form, last.idle if last else {})
        with self._showing:
            self._assessment = found
            self._show(found)
        self.drawing.request()

    def _check(self, found: Assessment) -> None:
        found.check(_CHECKING_SECONDS)
        with self._showing:
            if not found.is_final:
                self.drawing.request()
            elif found is self._assessment:  # the form may have changed meanwhile
                self._show(found)

    def _show(self, found: Assessment) -> None:
        self._card.value = card.html_of(found)
        culprit = self._culprit
        self._go_to.description = f"Go to {label_of(culprit)}" if culprit else ""
        shell.set_class(self._go_to, "hidden", not culprit)
        shell.set_class(self._remedies, "hidden", not found.error)
        self._code.button.disabled = self._file.export_button.disabled = found.draft is None
        self._name_tabs()
        self._mark(list(self._fields))
        if self._is_standalone:
            code = markup.code_html(_python_of(found.draft)) if found.draft else ""
            self._leave_in_notebook(self._card.value + code)

    def _draw(self) -> None:
        if not (found := self._assessment):
            return
        if not found.is_final:
            self._check(found)
        draft = found.draft
        page = self._page_in_view
        self._grids.value = _grids_html(draft) if draft and page == "parallel" else ""
        if page == _PREVIEW and draft and draft is self._previewed:
            return
        self._previewed = draft if page == _PREVIEW else None
        if page == _PREVIEW and draft:
            self._preview.value = markup.soft("Reading…")
            self._preview.value = markup.attempt(summary_html, draft.plan.runs[0].config)
        elif page == _PREVIEW:
            self._preview.value = markup.soft("Nothing to show until a run is possible.")


def _pages_for(groups: Sequence[str] | None) -> list[str]:
    if groups is None:
        groups = list(GROUPS)
    pages = [groups] if isinstance(groups, str) else list(groups)
    for group in pages or [""]:  # none at all is refused like an unknown one
        if group not in GROUPS:
            raise InputError(f"there is no group {group!r}. {suggest(group, GROUPS)}", field="groups")
    if "model" in pages:
        pages.append(_PREVIEW)
    return pages


def _control_of(name: str) -> str:
    """Top-k has a control of its own; any other item of a mapping is in that mapping's."""
    return name if name in SETTINGS else setting_of(name)


def _group_of(name: str) -> str:
    return SETTINGS[_control_of(name)].group


def _python_of(draft: Draft) -> str:
    return python_for(draft.base.given(), draft.axes, draft.design)


def _grids_html(draft: Draft) -> str:
    grids = list(dict.fromkeys(run.grid for run in draft.plan.runs))
    html = "".join(markup.attempt(_grid_html, grid) for grid in grids[:_MOST_GRIDS])
    if len(grids) > _MOST_GRIDS:
        html += markup.soft(f"And {len(grids) - _MOST_GRIDS} more layouts.")
    return html


@functools.lru_cache(maxsize=32)
def _grid_html(grid: Grid) -> str:
    return markup.figure_html(rank_grid(grid), f"The grid of {grid.ranks} ranks")
