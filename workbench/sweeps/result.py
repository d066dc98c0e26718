"""What a sweep returns, and how its jobs are run."""

import dataclasses
import threading
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from workbench.errors import RunError, refuse
from workbench.rules import Resolved
from workbench.runner import pool as pools
from workbench.runner.launch import Launch
from workbench.runner.messages import Message

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Sweep:
    kind: Literal["dispatch", "kernels"]
    table: "pd.DataFrame"
    about: dict[str, Any]  # what all rows share; and "unfinished", with the cause, if some rows are missing

    def figure(self) -> "Figure":
        from workbench.plots import sweeps

        return getattr(sweeps, self.kind)(self.table, self.about)

    def to_dict(self) -> dict[str, Any]:
        return {**self.about, "rows": self.table.to_dict("records")}

    def _repr_png_(self) -> Any:
        return self.figure()._repr_png_()  # type: ignore[attr-defined]


def gather(kind: Literal["dispatch", "kernels"], rows: Iterable[dict[str, Any]], about: dict[str, Any]) -> Sweep:
    """A stop, an interrupt or a failure keeps the rows that were measured before it."""
    import pandas as pd

    kept = []
    try:
        for row in rows:
            kept.append(row)
    except (pools.StoppedError, KeyboardInterrupt, RunError) as error:
        if not kept:
            raise
        about = about | {"unfinished": str(error).removesuffix(".") or "it was stopped"}
        if not isinstance(error, pools.StoppedError):  # whoever set `stop` knows
            warnings.warn(f"The sweep is unfinished: {about['unfinished']}.", stacklevel=3)
    return Sweep(kind, pd.DataFrame(kept), about)


def listed(name: str, values: Any) -> list[Any]:
    """One value, or several."""
    found = list(values) if isinstance(values, Iterable) and not isinstance(values, str | dict) else [values]
    if not found:
        raise refuse(name, values, "needs at least one value")
    return found


def counts(name: str, values: Any, least: int = 1) -> list[int]:
    found = listed(name, values)
    if not all(hasattr(value, "__index__") and not isinstance(value, bool) and value >= least for value in found):
        raise refuse(name, values, f"takes whole numbers from {least} up")
    return list(dict.fromkeys(map(int, found)))


def events_of(resolved: Resolved, job: Message, stop: threading.Event | None) -> list[dict[int, Message]]:
    """Runs a job. Each item holds one event of every rank, by rank."""
    by_rank: dict[int, list[Message]] = {rank: [] for rank in range(resolved.config.ranks)}
    with pools.turn:
        pool = pools.pool_for(Launch.of(resolved.config))
        for rank, event in pool.run(job, resolved.config.stall_seconds, stop or threading.Event()):
            by_rank[rank].append(event)
    return [dict(enumerate(events)) for events in zip(*by_rank.values(), strict=True)][:-1]  # less "done"
