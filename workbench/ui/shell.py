"""The frame of every widget here, and ipywidgets with the classes of the sheets in styles/."""

import functools
from collections.abc import Callable, Iterator
from importlib import resources
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench.catalog import registry
from workbench.ui.snapshot import Snapshot


def styled(widget: Any, *classes: str) -> Any:
    """Adds classes of the style sheets, which are named without their prefix here. Returns the widget."""
    for name in classes:
        widget.add_class(f"bench-{name}")
    return widget


def set_class(widget: Any, name: str, on: bool) -> None:
    if on:
        widget.add_class(f"bench-{name}")
    else:
        widget.remove_class(f"bench-{name}")


def set_idle(control: Any, because: str | None) -> None:
    """Disables a control that would have no effect, with the reason as its tooltip. None enables it again."""
    own_tooltip = vars(control).setdefault("_own_tooltip", control.tooltip)
    control.disabled = bool(because)
    control.tooltip = f"Does not apply: {because}." if because else own_tooltip


def row(*children: Any) -> Any:
    return styled(widgets.HBox(children), "row")


def stack(*children: Any) -> Any:
    return styled(widgets.VBox(children), "stack")


def spacer() -> Any:
    """Pushes what follows it in a row to the right."""
    return styled(widgets.Box(), "grow")


def button(text: str, tooltip: str, action: Callable[[], object], *classes: str) -> Any:
    made = styled(widgets.Button(description=text, tooltip=tooltip), *classes)
    made.on_click(lambda _: action())
    return made


@functools.cache
def style() -> str:
    """All the sheets, as CSS."""
    sheets = sorted(resources.files("workbench.ui").joinpath("styles").iterdir(), key=lambda sheet: sheet.name)
    return "".join(sheet.read_text("utf-8") for sheet in sheets)


# JupyterLab takes a key on a focused button, menu or slider as a command: D, D deletes the cell. Lumino's
# data-lm-suppress-shortcuts would have to be on each such control, since the commands' selectors match the focused
# element itself, and it would take Save away too. So keys end at the frame, but for Save and Escape.
_KEEP_KEYS = (
    "this.closest('.bench').onkeydown = event => "
    "event.key == 'Escape' || (event.ctrlKey || event.metaKey) && event.key == 's' || event.stopPropagation()"
)


class Frame(widgets.VBox):
    """The outside of a widget that can stand alone in a cell. It brings the style sheet, and keeps keys to itself."""

    def __init__(self, *children: Any) -> None:
        self._snapshot = Snapshot(style())
        # A widget's HTML runs no <script>, but it does run a handler.
        sheet = f'<style onload="{_KEEP_KEYS}">{style()}{self._snapshot.hiding_rule}</style>'
        super().__init__([styled(widgets.HTML(sheet), "hidden"), *children])
        self.add_class("bench")
        self._registry_listener: Callable[[], None] | None = None

    def _leave_in_notebook(self, html: str) -> None:
        """Sets what stands for the widget where there is no kernel. It may be called from any thread.

        It reaches the cells that displayed this Frame itself, and not those that show it inside another widget.
        """
        self._snapshot.replace(html)

    def _ipython_display_(self) -> None:
        display(super()._repr_mimebundle_(), raw=True)
        self._snapshot.display()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """For hosts that take one output, and so get the result as it is now."""
        return super()._repr_mimebundle_(**options) | self._snapshot.bundle()

    def _after_each_registration(self, listener: Callable[[], None]) -> None:
        """Until the widget is closed."""
        self._registry_listener = listener
        registry.listeners.append(listener)

    def close(self) -> None:
        """Stops any work that it has running, and removes the widget.

        All its parts are closed too: ipywidgets keeps every open widget alive, and so the results that it shows.
        """
        if self.comm is None:  # it is closed; or its arguments were refused, and it is being collected
            return
        super().close()
        if self._registry_listener:
            registry.listeners.remove(self._registry_listener)
        for part in _parts_of(self):
            part.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: a widget; run this cell in JupyterLab to see it>"


def _parts_of(whole: widgets.Widget) -> Iterator[widgets.Widget]:
    """Each widget that `whole` holds at any depth, on screen or not. A Frame's own parts are left to that Frame."""
    seen = {whole}
    pending = _held_by(whole)
    while pending:
        part = pending.pop()
        if part not in seen:
            seen.add(part)
            if not isinstance(part, Frame):
                pending += _held_by(part)
            yield part


def _held_by(widget: widgets.Widget) -> list[widgets.Widget]:
    traits = [getattr(widget, "layout", None), getattr(widget, "style", None), *getattr(widget, "children", ())]
    return [held for held in [*traits, *vars(widget).values()] if isinstance(held, widgets.Widget)]
