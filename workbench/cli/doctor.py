"""doctor: is this installation sound, and if not, what would fix it?"""

import tempfile
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import typer

import workbench as wb
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.cli.options import AsJson, note, print_json
from workbench.errors import InputError, RunError
from workbench.files import cache_dir, data_dir
from workbench.results.environment import environment
from workbench.results.phrases import listed
from workbench.runner.launch import mpiexec
from workbench.sweeps.kernels import machine_rates

_REINSTALL = "pip install --force-reinstall . in a clean environment"
_LAYOUTS: list[dict[str, Any]] = [
    {},
    {"recompute": True, "micro_batches": 2, "packing": False, "share_prompt": False},
    *({"ranks": 2, "dispatch": name} for name in DISPATCHERS),
    {"ranks": 2, "overlap": "halves", "sharding": "stage1"},
    {"ranks": 2, "overlap": "paired", "micro_batches": 2},
    {"ranks": 2, "sharding": "stage3", "micro_batches": 2},
    {"ranks": 2, "tensor_parallel_degree": 2},
    {"ranks": 2, "tensor_parallel_degree": 2, "sequence_parallel": True},
    {"ranks": 2, "pipeline_parallel_degree": 2, "micro_batches": 2},
    {"ranks": 2, "pipeline_parallel_degree": 2, "micro_batches": 2, "virtual_pp_degree": 2},
]


class Check(NamedTuple):
    name: str
    ok: bool
    found: str
    fix: str = ""

    def text(self) -> str:
        if self.ok:
            return f"ok  {self.name}: {self.found}"
        return f"BAD {self.name}: {self.found}\n    Fix: {self.fix}"


def _trial(**settings: Any) -> wb.Run:
    """One small step, in a folder that is thrown away. Raises RunError if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        run = wb.run(wb.Config(max_steps=1, pairs_per_step=2, output_dir=folder, **settings), progress=False)
    if run.status != "ok":
        raise RunError(run.error)
    return run


def _attempt(name: str, probe: Callable[[], str], fix: str) -> Check:
    """`probe` returns what it found, or raises."""
    try:
        return Check(name, True, probe())
    except (InputError, RunError) as error:
        return Check(name, False, str(error), fix)


def _installation(device: str) -> Iterator[Check]:
    here = environment()
    for name in ("python", "workbench", "paddlepaddle", "paddlenlp", "numba", "numpy", "mpi4py"):
        version = here.get(name) or here.get(f"{name}-gpu")
        yield Check(name, True, version) if version else Check(name, False, "not installed", _REINSTALL)
    memory = f"{here['memory_bytes'] / 2**30:.0f} GiB"
    yield Check("machine", True, f"{here['processor']}, {here['cores']} core(s), {memory}")
    yield _attempt("cache", lambda: str(cache_dir("kernels").parent), fix="set WORKBENCH_CACHE to a writable folder")
    yield _attempt("data", lambda: str(data_dir("hardware").parent), fix="set WORKBENCH_DATA to a writable folder")
    yield from _one_rank(device)
    yield _attempt("matrix rate", _rates, fix=_REINSTALL)
    yield _attempt("MPI", _mpi, fix="pip install --force-reinstall mpich mpi4py, or set backend=paddle")
    yield _attempt("PaddleNLP", _paddlenlp, fix=_REINSTALL)
    if build := here.get("paddlepaddle-gpu"):
        yield Check("GPU", True, f"paddlepaddle-gpu {build}; try --verify --device gpu")
    else:
        yield Check("GPU", True, "no CUDA build of Paddle; runs use the CPU")


def _one_rank(device: str) -> Iterator[Check]:
    """Whether it trains, and then which version of each kernel it took."""
    try:
        run = _trial(device=device)
    except (InputError, RunError) as error:
        fix = _REINSTALL if device == "cpu" else "replace paddlepaddle with the paddlepaddle-gpu build for your CUDA"
        yield Check("one rank", False, str(error), fix)
        return
    yield Check("one rank", True, "trains")
    for toggle, implementation in run.implementations.items():
        yield Check(toggle, True, implementation)


def _rates() -> str:
    rates = machine_rates()
    speeds = f"{rates.flops / 1e9:.0f} GFLOP/s and {rates.bytes_per_second / 1e9:.1f} GB/s"
    best = max(rates.flops_by_library, key=rates.flops_by_library.__getitem__)
    return (
        f"{speeds} on {rates.threads} thread(s), measured, by {rates.routines['float32']}. "
        f"The best of {listed(rates.flops_by_library)} is {best}, at {rates.flops_by_library[best] / 1e9:.0f}. "
        f"In bfloat16, {rates.bfloat16_flops / 1e9:.0f} by {rates.routines['bfloat16']}"
    )


def _mpi() -> str:
    run = _trial(ranks=2)
    return f"{run.config['ranks']} ranks train under {mpiexec()}"


def _paddlenlp() -> str:
    run = _trial(trainer="paddlenlp")
    return f"its trainer runs {run.config['model']}"


def _parity(device: str) -> Iterator[Check]:
    """Each layout with fused kernels, against one rank with plain ones."""
    with tempfile.TemporaryDirectory() as folder:
        base = wb.Config(device=device, max_steps=2, rounds=0, output_dir=folder)
        try:
            study = wb.ablate([base.replace(fused=False), *(base.replace(**layout) for layout in _LAYOUTS)])
        except InputError as error:
            yield Check("parity", False, str(error), "mend what is reported above first")
            return
    _plain, *rows = study.comparisons
    for row, layout in zip(rows, _LAYOUTS, strict=True):
        settings = ", ".join(f"{key}={value}" for key, value in layout.items())
        name = f"parity, {settings or 'fused kernels'}"
        if row.parity.verdict == "same":
            yield Check(name, True, str(row.parity))
        else:
            fix = "avoid these settings here; two ranks need two GPUs"
            yield Check(name, False, row.run.error or row.parity.reason, fix)


def _checks(device: str, verify: bool) -> Iterator[Check]:
    yield from _installation(device)
    if verify:
        yield from _parity(device)


def doctor(
    verify: Annotated[bool, typer.Option("--verify", help="Also check every kind of layout against one rank.")] = False,
    device: Annotated[str, typer.Option(help="cpu or gpu.")] = "cpu",
    compile_only: Annotated[
        bool, typer.Option("--compile", help="Only compile the kernels, ahead of the first run.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check the installation, and suggest a fix for each problem."""
    device = wb.Config(device=device).device
    if compile_only:
        if verify or as_json:
            raise InputError("--compile does nothing else; leave out --verify and --json")
        note("Compiling the kernels. The first time, this takes about half a minute.")
        _trial(device=device)
        return
    checks = []
    for check in _checks(device, verify):
        checks.append(check)
        if not as_json:
            print(check.text(), flush=True)  # as they come, since some take long
    if as_json:
        print_json([check._asdict() for check in checks])
    if not all(check.ok for check in checks):
        raise typer.Exit(1)
