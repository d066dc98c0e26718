"""What a widget leaves in a saved notebook, and whose keys are typed in it, in a real JupyterLab."""

import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from lab import jupyter_lab, open_notebook, press
from taken import saved_with

pytestmark = pytest.mark.browser

CELL = """import itertools, threading
import ipywidgets
from workbench.ui import shell
answers = itertools.count(41)
def answer():
    shown.value = f"<p>It costs $5 or ${next(answers)}</p>"
    inner._leave_in_notebook("<p>Of the inner frame</p>")
    frame._leave_in_notebook(shown.value)
shown = ipywidgets.HTML()
inner = shell.Frame(shell.button("Ask", "", lambda: threading.Timer(0.2, answer).start()), ipywidgets.IntSlider(3))
frame = shell.Frame(inner, shown)
frame"""


def test_a_late_result_outlives_the_kernel_and_keys_stay_in_the_widget(browser, tmp_path):
    with jupyter_lab(tmp_path) as (_, address):
        page = open_notebook(browser, tmp_path, address, CELL, "'another cell'", ready=".bench button")
        results = page.locator(".jp-OutputArea p").filter(visible=True)

        page.locator(".noUi-handle").focus()
        page.keyboard.press("ArrowUp")
        expect(page.locator(".widget-readout")).to_have_text("4")
        press(page, "Ask")
        expect(results).to_have_text(["It costs $5 or $41"])
        for key in ("a", "b", "m", "x", "d", "d", "ArrowDown", "Space"):  # all but the last are commands of JupyterLab
            page.keyboard.press(key)
        expect(results).to_have_text(["It costs $5 or $42"])
        expect(page.get_by_role("button", name="Ask")).to_be_focused()  # so the widget was not built anew
        notebook = saved_with("or $42", page, tmp_path / "bench.ipynb")
        assert [cell.source for cell in notebook.cells] == [CELL, "'another cell'"]

        page.locator(".lm-MenuBar-item", has_text="Kernel").click()
        page.locator(".lm-Menu-item", has_text="Shut Down Kernel").click()
        expect(page.locator("#jp-main-statusbar")).to_contain_text("No Kernel")
        page.close()
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.goto(address)
        expect(page.locator("#jp-main-statusbar")).to_contain_text("| Idle")  # a new kernel, which knows no widget
        outputs = page.locator(".jp-OutputArea-child").filter(visible=True)
        expect(outputs).to_have_count(1)
        expect(outputs.locator("p")).to_have_text(["It costs $5 or $42"])
        page.close()

    exported, _ = HTMLExporter(exclude_input=True).from_notebook_node(notebook)
    assert exported.count("It costs") == 1 and "Of the inner frame" not in exported
