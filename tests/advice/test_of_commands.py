"""Advice about the command line, launchers and the installation."""

import shlex
from pathlib import Path

import pytest

import workbench as wb
from advice.doing import SMALL_MODEL, accepted, case, named
from advice.sites import follows
from workbench import external
from workbench.cli import doctor
from workbench.runner import launch

DOCTOR = "cli/doctor.py"

NOT_ADVICE = [("cli/inspect.py", "Such as"), ("cli/sweeps.py", "Links to emulate"), ("cli/sweeps.py", "Default: all")]
CANNOT_FOLLOW = {
    (DOCTOR, "in a clean environment"): "it reinstalls the package; tests/test_wheel.py installs it afresh",
    (DOCTOR, "mpich mpi4py"): "it reinstalls MPI; the other way is that of test_no_mpiexec",
}

SMALL = f"--set model={SMALL_MODEL} --set max_steps=1 --set pairs_per_step=1"
ABLATE = f"ablate {SMALL} --set rounds=0"

COMMANDS = [
    case(
        "cli/inspect.py", "choose one", "data builtin --pairs --json", ["data builtin --pairs", "data builtin --json"]
    ),
    case("cli/inspect.py", "would be ignored", "data builtin --set seed=1", ["data builtin"]),
    case("cli/options.py", "is given twice", "forecast --vary seed=1 --vary seed=2", ["forecast --vary seed=1,2"]),
    case(
        "cli/options.py",
        "a folder that exists",
        "forecast --report absent/report.html",
        ["forecast --report report.html"],
    ),
    case("cli/forecast.py", "--lengths", "forecast --lengths long", ["forecast --lengths 512,256,256"]),
    case("config/text.py", "key=value", "forecast --set lora", ["forecast --set lora=true"]),
    case("config/text.py", "write null", "forecast --vary max_steps=2,", ["forecast --vary max_steps=2,null"]),
    case("runner/plan.py", "cannot be varied", f"ablate {SMALL} --vary rounds=0,5", [ABLATE]),
    case(DOCTOR, "does nothing else", "doctor --compile --json", ["doctor --compile"]),
]


@pytest.mark.parametrize(("bad", "ways"), COMMANDS)
def test_a_command(told, workbench, bad, ways):
    told.text(workbench(*shlex.split(bad), status=2)[1])
    for command in ways:
        workbench(*shlex.split(command))


@pytest.mark.slow
@follows("cli/sweeps.py", "name a .png")
def test_the_format_of_a_plot(told, workbench):
    command = ["kernels", "--kernels", "rms_norm", "--tokens", "2", "--plot"]
    told.text(workbench(*command, "plot.txt", status=2)[1])
    for name in ("plot.png", "plot.svg", "plot.pdf"):
        workbench(*command, name)
        assert Path(name).stat().st_size


@pytest.mark.slow
@follows("cli/train.py", "starts its own ranks")
def test_an_ablation_under_a_launcher(told, workbench, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    told.text(workbench("ablate", status=2)[1])
    monkeypatch.delenv("PMI_SIZE")
    workbench(*shlex.split(ABLATE), "--set", "ranks=2", "--set", "hosts=localhost")


@pytest.mark.parametrize(
    ("field", "value"),
    [case("external.py", "Leave it out", "hosts", "localhost"), case("external.py", "or --set", "ranks", 4)],
)
def test_what_a_launcher_decides(told, field, value):
    launcher = external.Launcher("mpiexec", "mpi", size=2, local_size=2)
    message = told(external.settle, wb.Config(**{field: value}), launcher)
    for mended in [None, *([named(r"--set \w+=(\S+)", message)] if "--set" in message else [])]:
        accepted(external.settle(wb.Config(**{field: mended}), launcher))


@follows("runner/launch.py", "mpiexec was not found")
def test_no_mpiexec(told, monkeypatch):
    monkeypatch.setattr(launch.shutil, "which", lambda *_, **__: None)
    resolved = accepted({"ranks": 2, "backend": named(r"set backend=(\S+)", told(accepted, {"ranks": 2}))})
    assert len(launch.Launch.of(resolved.config).commands()) == 2


@follows("files.py", "to a writable folder")
@pytest.mark.parametrize(
    ("variable", "check"),
    [
        case(DOCTOR, "WORKBENCH_CACHE", "WORKBENCH_CACHE", "cache"),
        case(DOCTOR, "WORKBENCH_DATA", "WORKBENCH_DATA", "data"),
    ],
)
def test_a_folder_of_our_own_that_cannot_be_written(told, monkeypatch, tmp_path, variable, check):
    def checked():
        return next(found for found in doctor._installation("cpu") if found.name == check)

    monkeypatch.setenv(variable, "/dev/null/x")
    monkeypatch.setenv(named(r"Fix: set (\w+)", told.text(checked().text())), str(tmp_path))
    assert checked().ok
