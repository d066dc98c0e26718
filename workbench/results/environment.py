"""The versions and hardware that a run is recorded with."""

import contextlib
import datetime
import functools
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

from workbench import machine

_PACKAGES = {"workbench": "paddle-workbench"} | {
    name: name for name in ("paddlepaddle", "paddlepaddle-gpu", "paddlenlp", "numba", "numpy", "mpi4py", "mpich")
}
_VARIABLES = re.compile(r"(OMP|MKL|KMP|MALLOC|OPENBLAS|MPIR_CVAR|FI|NCCL)_(?!.*(KEY|TOKEN|SECRET))")


@functools.cache
def _fixed() -> dict[str, Any]:
    found: dict[str, Any] = {"python": platform.python_version()}
    for name, distribution in _PACKAGES.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(distribution)
    processor = platform.machine()
    with contextlib.suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]  # type: ignore[index]
    size = {"cores": machine.cores(), "memory_bytes": machine.memory_bytes()}
    return found | {"system": platform.platform(), "processor": processor, **size}


def environment() -> dict[str, Any]:
    variables = {name: value for name, value in sorted(os.environ.items()) if _VARIABLES.match(name)}
    return _fixed() | {
        "variables": variables,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }
