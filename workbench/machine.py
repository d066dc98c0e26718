"""The cores and memory that this process may use, which in a container are less than the host's."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def _numbers(*files: str) -> list[int]:
    """Empty where there is no limit: the files are missing, or say "max" or -1."""
    try:
        words = [word for name in files for word in (CGROUP / name).read_text().split()]
    except OSError:
        return []
    return list(map(int, words)) if all(word.isdecimal() for word in words) else []


def _within_quota(count: int) -> int:
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")  # cgroup v2, or v1
    return min(count, math.ceil(quota[0] / quota[1])) if quota else count


def host_cores() -> int:
    """Whichever of them this process is pinned to."""
    return _within_quota(os.cpu_count() or 1)


def cores() -> int:
    return _within_quota(len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else host_cores()


def memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *_numbers("memory.max"), *_numbers("memory/memory.limit_in_bytes")])
