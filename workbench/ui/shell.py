"""The frame of every widget here, and ipywidgets with the classes of style.css."""

import functools
from collections.abc import Callable
from importlib import resources
from typing import Any

import ipywidgets as widgets


def styled(widget: Any, *classes: str) -> Any:
    """Adds classes of style.css, which are named without their prefix here."""
    for name in classes:
        widget.add_class(f"bench-{name}")
    return widget


def switch(widget: Any, name: str, on: bool) -> None:
    (widget.add_class if on else widget.remove_class)(f"bench-{name}")


def row(*children: Any) -> Any:
    return styled(widgets.HBox(children), "row")


def stack(*children: Any) -> Any:
    return styled(widgets.VBox(children), "stack")


def button(text: str, tooltip: str, action: Callable[[], object], *classes: str) -> Any:
    made = styled(widgets.Button(description=text, tooltip=tooltip), *classes)
    made.on_click(lambda _: action())
    return made


@functools.cache
def _style() -> str:
    return f"<style>{resources.files('workbench.ui').joinpath('style.css').read_text('utf-8')}</style>"


class Frame(widgets.VBox):
    """The outside of a widget that can stand alone in a cell. It brings the style sheet."""

    def __init__(self, *children: Any) -> None:
        super().__init__([styled(widgets.HTML(_style()), "hidden"), *children])
        self.add_class("bench")

    def close(self) -> None:
        """With all its parts. ipywidgets keeps every open widget alive, and through it the results that it shows."""
        parts, seen = [self], set()
        while parts:
            if isinstance(part := parts.pop(), widgets.Widget) and part not in seen:
                seen.add(part)
                parts += [*vars(part).values(), *part._trait_values.values(), *getattr(part, "children", ())]
        for part in seen:
            widgets.Widget.close(part)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: a widget; run this cell in JupyterLab to see it>"
