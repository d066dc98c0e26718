"""A real JupyterLab in Chromium, used as a person would use it."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time

import nbformat
import psutil
from playwright.sync_api import expect

import workbench as wb
from workbench.ui.fields import MOST_CHIPS

PATIENCE = 180_000  # milliseconds; the first run may have kernels to compile


@contextlib.contextmanager
def jupyter_lab(folder, theme="Light"):
    """Yields the server's process and the address of `bench.ipynb`. It reads and writes `folder` alone."""
    token, runtime = secrets.token_hex(16), folder / ".runtime"
    private = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
        "IPYTHONDIR",
    )
    environment = {name: str(folder / f".{name.lower()}") for name in private}
    environment |= {"JUPYTER_RUNTIME_DIR": str(runtime), "JUPYTER_TOKEN": token}
    (settings := folder / ".jupyter_config_dir" / "labconfig").mkdir(parents=True)
    no_news = {"disabledExtensions": {"@jupyterlab/apputils-extension:announcements": True}}
    (settings / "page_config.json").write_text(json.dumps(no_news))
    themes = folder / ".jupyterlab_settings_dir" / "@jupyterlab" / "apputils-extension"
    themes.mkdir(parents=True)
    (themes / "themes.jupyterlab-settings").write_text(json.dumps({"theme": f"JupyterLab {theme}"}))
    command = [
        sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0",
        "--LabApp.extension_manager=readonly",  # the default one asks a registry for its list
    ]  # fmt: skip
    with (folder / ".log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not (found := [p for p in runtime.glob("jpserver-*.json") if p.stat().st_size]):
            assert server.poll() is None and time.monotonic() < deadline, (folder / ".log").read_text()
            time.sleep(0.1)
        port = json.loads(found[0].read_text())["port"]
        yield psutil.Process(server.pid), f"http://127.0.0.1:{port}/lab/tree/bench.ipynb?token={token}"
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:  # it can hang on a kernel that is still starting
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            server.wait()


def open_notebook(browser, folder, address, source, *more_cells, ready=".bench-plan"):
    """Runs the first cell, and waits for what `ready` selects."""
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, [source, *more_cells])), metadata=metadata
    )
    nbformat.write(notebook, folder / "bench.ipynb")
    page = browser.new_page(viewport={"width": 1280, "height": 1400})
    page.set_default_timeout(PATIENCE / 4)
    expect.set_options(timeout=PATIENCE)
    page.goto(address)
    expect(page.locator("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle")
    page.locator(".jp-Cell .cm-content").first.click()
    page.keyboard.press("Control+Enter")
    expect(page.locator(ready).first).to_be_visible()
    return page


def tab(page, title):
    page.locator(".bench .lm-TabBar-tab", has_text=title).first.click()


def press(page, text, setting=None):
    part = page.locator(f".bench-field-{setting}" if setting else ".bench")
    part.get_by_text(text, exact=True).locator("visible=true").first.click()


def choose(page, text, setting):
    """By its chip; or in the box, where the catalog has too many values for chips."""
    if len(wb.Config.choices(setting)) <= MOST_CHIPS:
        press(page, text, setting)
    else:
        box = page.locator(f".bench-field-{setting} input")
        box.fill(text)
        box.press("Enter")
        expect(box).to_have_value("")


def ranks_of(server):
    found = []
    for process in server.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "WORKBENCH_WORKER" in process.environ():
                found.append(process)
    return found


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def download(page, button, name, folder):
    press(page, button)
    with page.expect_download() as started:
        page.get_by_text(f"Download {name}").click()
    started.value.save_as(folder / name)
    return folder / name
