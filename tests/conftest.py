import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from workbench import cli
from workbench.catalog import registry
from workbench.runner import pool
from workbench.worker import process

# Before any test imports Paddle: the ranks' speed settings and their cache of compiled kernels.
process.prepare(threads=2)
del os.environ["OMP_NUM_THREADS"]  # ranks work out their own share
# Starting ranks is most of what the engine's tests cost, so keep as many as half the memory holds.
OWN_MEMORY = psutil.virtual_memory().total / int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
pool.WARM_RANKS = max(pool.WARM_RANKS, int(OWN_MEMORY / 2 / 0.5e9))
# A background job ignores SIGINT, and one under nohup SIGHUP. Both pass that on, but the tests of interrupts need them.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def _work_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _keep_out_of_the_users_data_folder(tmp_path_factory):
    os.environ["WORKBENCH_DATA"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def _forget_registered_code():
    yield
    registry.install([])


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the public data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def peers():
    """The Python of the environment that has torch, transformers and PEFT."""
    python = Path(os.environ.get("PEERS_PYTHON", Path(__file__).parents[1] / ".venv-peers/bin/python"))
    assert python.exists(), "run `make .venv-peers/.installed`, or name such a Python in PEERS_PYTHON"
    return python


@pytest.fixture(scope="session")
def paddleformers_python():
    """The Python of the environment that has PaddleFormers' argument parser."""
    python = Path(os.environ.get("PADDLEFORMERS_PYTHON", Path(__file__).parents[1] / ".venv-paddleformers/bin/python"))
    assert python.exists(), "run `make .venv-paddleformers/.installed`, or name such a Python in PADDLEFORMERS_PYTHON"
    return python


@pytest.fixture(scope="session")
def in_transformers(peers):
    """Runs a command of interop/in_transformers.py, and returns what it prints."""
    script = Path(__file__).parent / "interop" / "in_transformers.py"
    return lambda *arguments: subprocess.check_output([peers, script, *arguments])


@pytest.fixture(scope="session")
def expected():
    """Reads a file of other implementations' numbers by its name. See expected/README.md."""
    return lambda name: json.loads((Path(__file__).parent / "expected" / f"{name}.json").read_text())


@pytest.fixture
def workbench(monkeypatch, capfd):
    """Calls the command line, checks its exit status, and returns its output and its errors."""

    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["workbench", *arguments])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        out, err = capfd.readouterr()
        assert exit.value.code == status, err
        return out, err

    return call


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)
