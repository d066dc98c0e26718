"""A study outlasts a reload, a busy cell and its kernel."""

import contextlib

import psutil
import pytest
from playwright.sync_api import expect

import workbench as wb
from lab import jupyter_lab, open_notebook, press
from support import until
from workbench.results import listing

pytestmark = pytest.mark.browser

CELL = """import workbench as wb
base = wb.Config(study_name="<b>Long</b> one", pairs_per_step=2, rounds=0,
                 model_overrides={"num_hidden_layers": 1})
bench = wb.Workbench(base, max_steps=[2, 10**5])
bench"""


@pytest.fixture(autouse=True)
def _leave_nothing_running():
    yield
    for study in listing.studies():
        wb.stop(study.folder)


def run_cell(page, number):
    page.locator(".jp-Cell .cm-content").nth(number).click()
    page.keyboard.press("Control+Enter")


def kernels_of(server):
    found = []
    for process in server.children():
        with contextlib.suppress(psutil.Error):
            if "ipykernel_launcher" in process.cmdline():
                found.append(process)
    return found


def step():
    (study,) = listing.studies()
    return study.progress.step if study.progress and study.progress.current else 0


def test_a_new_kernels_widget_finds_stops_and_continues_a_detached_study(browser, tmp_path):
    with jupyter_lab(tmp_path, theme="Dark") as (server, address):
        page = open_notebook(browser, tmp_path, address, CELL)
        press(page, "Detach")
        press(page, "Run")
        expect(page.locator(".bench-status")).to_contain_text("Training 2 of 2")
        (kernel,) = kernels_of(server)
        kernel.kill()
        page.get_by_role("dialog").get_by_role("button").last.click()  # which says that it was started again
        expect(page.locator("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle")
        at_the_kill = step()
        until(lambda: step() > at_the_kill)

        run_cell(page, 0)
        row = page.locator(".bench-study")
        expect(row).to_contain_text("<b>Long</b> one")
        expect(row).to_contain_text("Training 2 of 2")
        row.get_by_text("Stop", exact=True).dblclick()  # which must not give up the checkpoint
        expect(row).to_contain_text("Stopped")
        (study,) = listing.studies()
        before = wb.load(study.folder)
        assert [run.status for run in before] == ["ok", "stopped"]

        row.get_by_text("Continue").click()
        expect(row).to_contain_text("Training 2 of 2")
        until(step)
        press(page, "Studies")
        row.get_by_text("Open").click()
        row.get_by_text("Stop", exact=True).click()
        expect(page.locator(".bench-studies .bench-page")).to_contain_text("was stopped after")
        after = wb.load(study.folder)
        steps = after[1].steps
        assert after.runs == before.runs and after[0].steps.equals(before[0].steps)
        assert len(steps) > len(before[1].steps) and steps["step"].tolist() == list(range(1, len(steps) + 1))
        assert steps[: len(before[1].steps)].equals(before[1].steps)  # with their seconds, so none was taken again

        row.get_by_text("Edit").click()
        expect(page.locator(".bench-plan")).to_contain_text("2 configurations will run")
        expect(page.locator(".bench-error:visible")).to_have_count(0)


def test_a_study_in_the_kernel_is_stopped_after_a_reload_and_while_a_cell_waits(browser, tmp_path):
    with jupyter_lab(tmp_path) as (_, address):
        page = open_notebook(browser, tmp_path, address, CELL, "bench.run().wait()")
        press(page, "Run")
        expect(page.locator(".bench-status")).to_contain_text("Training 2 of 2")
        page.on("dialog", lambda dialog: dialog.accept())
        page.reload()  # the notebook was not saved, so the widget is gone
        expect(page.locator("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle")
        run_cell(page, 0)
        row = page.locator(".bench-study")
        expect(row).to_contain_text("Training 2 of 2")
        row.get_by_text("Stop", exact=True).click()
        expect(row).to_contain_text("Stopped")

        run_cell(page, 1)
        status = page.locator(".bench-status")
        expect(status).to_contain_text("Training 2 of 2")
        page.locator(".bench-card").get_by_text("Stop", exact=True).filter(visible=True).click()
        expect(status).to_contain_text("Stopped after", timeout=30000)
        expect(page.locator("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle")
