"""Triton's kernels compile for real GPUs, need nothing but Triton, and stay out of a CPU's way."""

import contextlib
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import paddle
import psutil
import pytest

import workbench as wb
from support import finished
from workbench.model import ops
from workbench_kernels import _triton

pytest.importorskip("triton")

LAUNCHED = {
    "adamw._square", "adamw._update", "dropout_add._apply", "float8._quantise", "float8._dequantise",
    "head._summarise", "head._differentiate", "rows._sum", "rows._dot",
}  # fmt: skip


def python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, tmp_path):
    script = Path(__file__).with_name("compile_triton.py")
    found = json.loads(python(script, str(capability), TRITON_CACHE_DIR=str(tmp_path)))
    assert {binary["kernel"] for binary in found["kernels"]} == LAUNCHED
    assert found["for_other_rows"] == 0
    for binary in found["kernels"]:
        assert binary["bytes"] > 0 and f".target sm_{capability}" in binary["ptx"]
        assert not re.search(r"\b(atom|red)\.", binary["ptx"]), "an atomic add is not repeatable"
        if binary["kernel"] == "float8._quantise":  # or its bytes would not be the CPU's
            assert "div.rn" in binary["ptx"] and not re.search(r"\b(fma|div\.full|div\.approx)\.", binary["ptx"])


def test_the_kernels_import_only_triton():
    loaded = python("-c", "import sys, workbench_kernels.triton_kernels; print(*sys.modules)").split()
    assert "triton" in loaded and not {"paddle", "numba", "workbench"} & set(loaded)


@pytest.mark.parametrize("trainer", ["native", pytest.param("paddlenlp", marks=pytest.mark.slow)])
def test_a_rank_on_a_cpu_does_not_load_triton(trainer):
    finished(model="tiny-dense", max_steps=1, trainer=trainer)
    mapped = []
    for rank in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it has ended
            mapped += [region.path for region in rank.memory_maps()]
    assert any("libpaddle" in path for path in mapped) and not any("libtriton" in path for path in mapped)


def no_compiler():
    raise RuntimeError("Failed to find\nC compiler.")


@pytest.mark.parametrize(
    ("is_installed", "has_cuda", "start", "record"),
    [
        (False, True, None, "chunked Paddle: Triton is not installed"),
        (True, False, None, "chunked Paddle: Triton has no GPU"),
        (True, True, no_compiler, "chunked Paddle: Triton cannot start (Failed to find C compiler.)"),
        (True, True, lambda: None, "Triton, on chunks of logits"),
    ],
)
def test_the_record_says_what_a_toggle_got(is_installed, has_cuda, start, record, monkeypatch):
    config = wb.Config(device="gpu", use_fused_head_and_loss_fn=True)
    ops.select(config)  # which imports the kernels
    monkeypatch.setattr(_triton, "obstacle", _triton.obstacle.__wrapped__)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: is_installed)
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: has_cuda)
    monkeypatch.setattr(_triton, "_start_driver", start)
    assert ops.select(config).implementations["use_fused_head_and_loss_fn"] == record


@pytest.mark.peers
def test_the_benchmark_agrees_with_torch(peers, tmp_path):
    """The peers' Python has torch and no Paddle. It is lent Triton, with the record by which that finds its back ends."""
    installed = Path(importlib.util.find_spec("triton").origin).parents[1]
    for path in installed.glob("triton*"):
        (tmp_path / path.name).symlink_to(path)
    script = Path(__file__).parents[2] / "benchmarks" / "gpu_kernels.py"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TRITON_INTERPRET": "1"}
    done = subprocess.run([peers, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (
        "Wrong: none" in done.stdout and done.stdout.count("| float32 |") == done.stdout.count("| bfloat16 |") + 1 == 11
    )
