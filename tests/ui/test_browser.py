"""From the controls to an offline report, in a real JupyterLab."""

import csv
import time

import pytest
from playwright.sync_api import expect

import workbench as wb
from lab import choose, download, is_alive, jupyter_lab, open_notebook, press, ranks_of, tab

pytestmark = pytest.mark.browser

CELL = """import workbench as wb
wb.Workbench(wb.Config(ranks=2, pairs_per_step=2, max_steps=2, rounds=5, output_dir="study",
                       model_overrides={"num_hidden_layers": 1}))"""


def test_from_controls_to_an_offline_report(browser, tmp_path):
    with jupyter_lab(tmp_path) as (server, address):
        page = open_notebook(browser, tmp_path, address, CELL)
        status, plan = (page.locator(f".bench-{name}") for name in ("status", "plan"))
        body = page.locator(".bench-of-controls .bench-page")  # the Studies page has one too

        tab(page, "Dispatch")
        choose(page, "allgather", "dispatch")
        choose(page, "alltoallv", "dispatch")
        tab(page, "Kernels")
        press(page, "off", "use_fused_rms_norm")
        press(page, "on", "use_fused_rms_norm")
        expect(plan).to_contain_text("4 configurations will run")
        press(page, "Run")
        expect(status).to_contain_text("4 of 4 runs are complete")
        expect(body).to_contain_text("alltoallv")
        for title, panel in (("Time", "timeline"), ("Communication", "volume_by_collective")):
            page.locator(".bench-of-controls .lm-TabBar-tab", has_text=title).first.click()
            expect(body.get_by_alt_text(wb.plots.PANELS[panel].title, exact=True)).to_be_visible()

        # A second study: the four runs again, which are reused, and then a long one to stop.
        tab(page, "Trainer")
        steps = page.locator(".bench-field-max_steps input")
        steps.fill("2, 2000")
        steps.press("Enter")
        expect(plan).to_contain_text("8 configurations will run")
        press(page, "Run")
        expect(status).to_contain_text("Training 5 of 8")
        expect(status.locator("svg")).to_be_visible()
        ranks = ranks_of(server)
        assert len(ranks) >= 2
        press(page, "Stop")
        deadline = time.monotonic() + 2
        while any(map(is_alive, ranks)):
            assert time.monotonic() < deadline, "ranks outlived Stop"
            time.sleep(0.05)
        expect(status).to_contain_text("4 of 8 runs are complete")
        assert [run.status for run in wb.load(tmp_path / "study")].count("ok") == 4

        with download(page, "Export CSV", "table.csv", tmp_path).open(encoding="utf-8-sig") as file:
            assert [row["status"] for row in csv.DictReader(file)] == ["ok"] * 4 + ["stopped"]
        report = download(page, "Export HTML", "report.html", tmp_path)
        expect(page.locator(".bench-error")).to_have_count(0)
        page.close()

    page, complaints = browser.new_context(offline=True).new_page(), []
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("requestfailed", lambda request: complaints.append(request.url))
    page.goto(report.as_uri())
    orders = []
    for _ in range(2):
        page.locator("table#runs th").first.click()
        orders.append(page.locator("table#runs tbody tr").all_inner_texts())
    assert len(orders[0]) == 5
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1])
    assert complaints == []
