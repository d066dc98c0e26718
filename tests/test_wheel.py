"""A wheel, installed outside the checkout in an awkward place, runs an ablation and the widget.

Where the tests have the right to, the install is mounted read-only, the network is off, and the user is not root.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

ROOT, UV = Path(__file__).parents[1], Path(sys.executable).with_name("uv")
USE = """
import pathlib, subprocess, sys
import workbench as wb

assert "工作 台" in wb.__file__
# One fused kernel shows that they can be compiled and cached here; all would take a minute.
base = wb.Config(ranks=2, max_steps=2, pairs_per_step=2, rounds=0, fused=False, use_fused_rms_norm=True)
study = wb.Workbench(base, dispatch=["allgather", "alltoallv"]).run().wait()
assert list(study.table()["parity"]) == ["same", "same"], [(run.error, run.log) for run in study]
assert "alltoallv" in study.report().read_text()
assert wb.run(wb.Config(model="tiny-dense", trainer="paddlenlp", max_steps=1)).status == "ok"
subprocess.run([sys.executable, "-m", "workbench", "lab", "--copy-only"], check=True)
print(len(list(pathlib.Path("notebooks").glob("*.ipynb"))))
"""
# Reading is still allowed everywhere, since Python itself may lie under root's home.
CONFINED = """
mount --bind "$1" "$1" && mount -o remount,bind,ro "$1" && ip link set lo up && shift &&
exec setpriv --reuid=65534 --regid=65534 --clear-groups --inh-caps=+dac_read_search --ambient-caps=+dac_read_search "$@"
"""


@pytest.mark.slow
@pytest.mark.skipif(not UV.exists(), reason="needs uv, which `make setup` installs")
def test_the_wheel_works_anywhere():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        install, work = Path(folder, "工作 台", "env"), Path(folder, "我的 runs")
        python = install / "bin" / "python"
        subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
        packed = zipfile.ZipFile(next(Path(folder).glob("*.whl"))).namelist()
        assert {Path(name).suffix for name in packed if "/notebooks/" in name} == {".ipynb"}
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", install], check=True)
        subprocess.run([UV, "pip", "install", "--quiet", "--python", python, *Path(folder).glob("*.whl")], check=True)
        work.mkdir()
        work.chmod(0o777)
        command = [python, "-c", USE]
        if os.geteuid() == 0 and all(map(shutil.which, ("unshare", "setpriv", "ip"))):
            command = ["unshare", "--net", "--mount", "sh", "-c", CONFINED, "sh", install, *command]
        environment = {"PATH": os.environ["PATH"], "HOME": str(work), "LANG": "C.UTF-8"}
        done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) == len(list((ROOT / "notebooks").glob("*.ipynb")))
