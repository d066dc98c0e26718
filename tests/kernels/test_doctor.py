"""The doctor's checks of a device. The CPU stands in for a GPU, which takes the same code."""

import json
import math
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import workbench as wb
from workbench import protocol
from workbench.catalog.kernels import KERNELS
from workbench.cli import device_checks, doctor
from workbench.model import ops
from workbench.training.task import Task
from workbench.worker import checks, device
from workbench_kernels import _triton

FUSED = [name for name, kernel in KERNELS.items() if kernel.toggle or kernel.follows]


def errors_of(kernel, **settings):
    """What a rank would answer."""
    events = []
    config = wb.rules.resolve(wb.Config(**settings)).config
    checks.check_kernel(
        protocol.CheckKernel(None, kernel), Task(config, None, [], None, events.append, threading.Event())
    )
    return [event.error for event in events]


@pytest.mark.slow
def test_every_kernel_passes_in_each_type_that_it_meets():
    found = list(device_checks.kernels("cpu"))
    assert all(check.ok for check in found), found
    narrow = [f"{name} in bfloat16" for name in ("linear", "head", "embedding")]
    assert {check.name for check in found} == {*(f"{name} in float32" for name in FUSED), *narrow}


@pytest.mark.slow
def test_every_collective_passes():
    found = list(device_checks.collectives("cpu", 2))
    assert len(found) == 12 and all(check.ok for check in found), found


@pytest.mark.parametrize(
    ("kernel", "dtypes"), [("dropout_add", 2), ("head", 2), ("quantise", 2), ("dequantise", 1), ("adamw", 1)]
)
def test_a_gpus_checks_pass_on_tritons_kernels(kernel, dtypes, interpreted, narrow_products, monkeypatch):
    monkeypatch.setattr(device, "is_gpu", lambda: True)
    monkeypatch.setattr(checks, "_TOKENS", 9)
    found = {dtype: errors_of(kernel, device="gpu", dtype=dtype) for dtype in device_checks.TOLERANCES}
    assert sum(map(len, found.values())) == dtypes and interpreted
    assert all(error <= device_checks.TOLERANCES[dtype] for dtype in found for error in found[dtype]), found


@pytest.mark.parametrize("change", [{"clip": 1.0}, {"decay": 0.0}, {"step": 21}, {"betas": (0.8, 0.999)}])
def test_each_term_of_adamw_shows(change, interpreted, monkeypatch):
    kernels = _triton.kernels().adamw
    update = kernels.update
    monkeypatch.setattr(kernels, "update", lambda *tensors, **options: update(*tensors, **options | change))
    monkeypatch.setattr(checks, "_TOKENS", 1)
    assert errors_of("adamw", device="gpu")[0] > device_checks.TOLERANCES["float32"]


def test_a_wrong_gradient_and_a_nan_show(monkeypatch):
    module = ops.module_of("swiglu")
    for factor in (1.01, math.nan):

        def with_wrong_gradient(*inputs, factor=factor):
            y = module.plain(*inputs)
            y.register_hook(lambda dy: dy * factor)
            return y

        monkeypatch.setattr(module, "fused", with_wrong_gradient)
        assert errors_of("swiglu") == [pytest.approx(factor - 1, rel=1e-3, nan_ok=True)]


PLANT = """
import os, sys
if "workbench.worker" in sys.orig_argv:
    from workbench.worker import process

    def prepare(threads, prepare=process.prepare):
        prepare(threads)
        from workbench.parallel.communicator import Group
        from workbench_kernels import dequantise, quantise, swiglu

        swiglu.fused = lambda *inputs, right=swiglu.fused: right(*inputs) * 1.01
        quantise.fused = lambda x: os.abort()
        Group.broadcast = lambda group, x, label: group.all_reduce(x, label)

    process.prepare = prepare
"""
CHECK = """
import json
from workbench.cli import doctor
print(json.dumps({check.name: check.ok for check in doctor._computing("cpu", 2, [{}])}))
"""


@pytest.mark.slow
def test_planted_faults_are_found_and_hide_nothing(tmp_path):
    """A kernel that is 1% off, one that kills its rank, and a wrong collective."""
    Path("sitecustomize.py").write_text(PLANT)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    found = json.loads(subprocess.check_output([sys.executable, "-c", CHECK], env=os.environ | {"PYTHONPATH": path}))
    assert {name for name, ok in found.items() if not ok} == {
        "swiglu in float32", "quantise in float32", "quantise in bfloat16",
        "broadcast in float32", "broadcast in bfloat16", "parity, fused kernels",
    }  # fmt: skip
    assert found["dequantise in float32"] and found["all_to_all in bfloat16"]


@pytest.mark.parametrize("gpus", [1, 8])
def test_what_is_checked_on_so_many_gpus(gpus, workbench, monkeypatch):
    def noting(name):
        return lambda *arguments: [device_checks.Check(name, True, repr(arguments))]

    devices = [protocol.Device("NVIDIA H100 (sm_90)", 80 * 2**30)] * gpus
    monkeypatch.setattr(doctor, "ask", lambda *_: protocol.DevicesFound(devices, "CUDA 12.6", "Triton cannot start"))
    monkeypatch.setattr(doctor, "installed", {"paddlepaddle-gpu": "3.3.1", "triton": "3.6.0"}.get)
    monkeypatch.setattr(doctor, "has_gpu_build", lambda: True)
    monkeypatch.setattr(doctor, "_one_rank", noting("one rank"))
    for probe in ("_rates", "_mpi", "_paddlenlp"):
        monkeypatch.setattr(doctor, probe, lambda *_: "fine")
    for name in ("kernels", "collectives", "parity"):
        monkeypatch.setattr(device_checks, name, noting(name))
    out, _ = workbench("doctor", "--gpu", status=1)
    assert out.count("BAD") == 1 and "BAD triton: Triton cannot start" in out
    assert f"GPU {gpus - 1}: NVIDIA H100 (sm_90), 80 GiB" in out and "CUDA 12.6" in out and "kernels: ('gpu',)" in out
    assert "one rank: ('gpu', 'bfloat16')" in out and "'dtype': 'bfloat16'" in out
    assert ("collectives: ('gpu', 8)" in out) == ("'ranks': 2" in out) == ("not checked" not in out) == (gpus == 8)
