"""Works the controls as a person would, without a browser."""

import ipywidgets as widgets

from workbench.config.settings import GROUPS
from workbench.ui import Controls


def inside(widget, kind):
    found = [widget] if isinstance(widget, kind) else []
    return found + [item for child in getattr(widget, "children", ()) for item in inside(child, kind)]


def unfolded(*arguments, **options):
    """Controls with every page visited and every fold opened."""
    controls = Controls(*arguments, **options)
    for index, page in enumerate(controls._tabs.children[: len(GROUPS)]):
        controls._tabs.selected_index = index
        for button in inside(page, widgets.Button):
            button.click()
    controls._tabs.selected_index = 0
    return controls


def field(controls, name):
    card(controls)
    return next(field for field in controls._fields if field.name == name)


def card(controls):
    assert controls._planning.wait(30) and controls.drawing.wait(30)
    return controls._card.value


def click(field, *texts):
    """On each value's chip; or on the value in the box, where the catalog has too many for chips."""
    for text in texts:
        chips = {chip.description: chip for chip in inside(field, widgets.ToggleButton)}
        if text in chips:
            assert not chips[text].disabled
            chips[text].value = not chips[text].value
        else:
            (box,) = inside(field, widgets.Combobox)
            assert text in box.options
            box.value = text


def enter(field, text):
    inside(field, widgets.Text)[0].value = text
