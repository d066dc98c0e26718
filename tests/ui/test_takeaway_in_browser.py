"""What is on screen is what is copied, exported and saved, in a real JupyterLab."""

import json
import re

import pytest
from playwright.sync_api import expect

from lab import download, jupyter_lab, open_notebook, press
from taken import saved_with
from workbench.catalog.families import SHAPES
from workbench.results.phrases import amount

pytestmark = pytest.mark.browser

FORECAST = """import workbench as wb
wb.ui.Forecast(wb.Config(model="Llama-3-8B", dtype="bfloat16", ranks=8, pairs_per_step=64, max_seq_len=1024))"""


def test_a_forecast_and_a_sweep_are_taken_away_as_they_are_shown(browser, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Qwen3-30B-A3B"]))
    with jupyter_lab(tmp_path) as (_, address):
        page = open_notebook(browser, tmp_path, address, FORECAST, "wb.ui.DispatchSweep()", ready=".bench-tiles")
        tiles = page.locator(".bench-tiles b").filter(visible=True)

        def step_right(name, to):
            page.locator(f".bench-field-{name} .noUi-handle").press("ArrowRight")
            expect(page.locator(f".bench-field-{name} .widget-readout")).to_have_text(to)

        page.get_by_label("Your own model").fill("config.json")
        page.keyboard.press("Enter")
        expect(tiles.last).to_have_text("8 × 1 × 1; 8")
        step_right("ranks", to="16")
        expect(tiles.last).to_have_text("16 × 1 × 1; 16")
        expect(page.locator(".bench-field-expert_parallel_degree .widget-readout")).to_have_text("16")
        step_right("prompt", to="1024")
        page.get_by_label("Hardware").select_option("a100")
        press(page, "Best layout")
        expect(page.get_by_text("layouts tried on 16 × a100").first).to_be_visible()
        press(page, "Copy as Python")
        variables = {}
        exec(page.locator(".bench-copy + .bench-code").inner_text(), variables)
        step = amount(variables["study"].table()["step_seconds"].item(), "seconds")
        assert variables["study"][0].forecast["lengths"].startswith("1024 + 256 + 256")
        expect(tiles.first).to_have_text(step)
        assert f"<b>{step}</b>" in download(page, "Export HTML", "forecast.html", tmp_path).read_text()

        cell = page.locator(".jp-Cell").nth(1)
        cell.locator(".cm-content").click()
        page.keyboard.press("Control+Enter")
        for label, text in {"Top-k": "1, 2", "Tokens a rank": "16", "Experts": "4"}.items():
            cell.get_by_label(label, exact=True).fill(text)
        cell.get_by_role("button", name="Run", exact=True).click()
        table = cell.locator(".bench-scroll").filter(visible=True)
        expect(table.locator("tbody tr")).to_have_count(2 * (1 + 3))
        assert table.evaluate("box => box.scrollWidth <= box.clientWidth"), "the last columns are off the screen"

        notebook = saved_with("top-2, 16 tokens", page, tmp_path / "bench.ipynb")
        forecast, sweep = (cell.outputs[-1].data["text/html"] for cell in notebook.cells)
        assert f"<b>{step}</b>" in forecast
        assert re.findall(r"<td>(.*?)</td>", sweep) == table.locator("td").all_inner_texts()
        page.close()
