"""What the engine's tests share."""

import functools
import json
import time
from pathlib import Path

import numpy as np

import workbench as wb

CASES = Path(__file__).parent / "cases"
SMALL = {"pairs_per_step": 5, "max_steps": 3}


def worst_error(got, want):
    """The largest relative L2 error of any parameter, and its name."""
    assert got.keys() == want.keys()
    floor = 1e-3 * np.sqrt(np.mean([np.sum(w**2) for w in want.values()]))
    assert floor > 0
    return max((np.linalg.norm(got[name] - w) / max(np.linalg.norm(w), floor), name) for name, w in want.items())


@functools.cache
def _one_rank(mathematics):
    return wb.gradients(wb.Config(**json.loads(mathematics), fused=False))


def one_rank_twin(config):
    """The same mathematics on one rank, in one batch, with plain kernels."""
    return {k: v for k, v in config.given().items() if wb.Config.settings()[k].mathematics}


def assert_one_rank_gradient(**settings):
    config = wb.Config(**{"pairs_per_step": 5, **settings})
    error, name = worst_error(wb.gradients(config), _one_rank(json.dumps(one_rank_twin(config), sort_keys=True)))
    assert error < 1e-4, name


def finished(**settings):
    run = wb.run(wb.Config(**{**SMALL, **settings}))
    assert run.status == "ok", f"{run.error}\n{run.log}"
    return run


def sent(run, **where):
    """Bytes in the ledger's rows that match."""
    ledger = run.ledger
    for column, value in where.items():
        ledger = ledger[ledger[column.rstrip("_")] == value]
    return int(ledger["bytes_sent"].sum())


def until(condition, seconds=120):
    """Returns its first true value. The limit allows for ranks that start on a busy machine."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value
