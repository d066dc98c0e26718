"""A run's timeline in Chrome's trace format, which Perfetto opens."""

import dataclasses
import json
from typing import Any

from workbench.errors import InputError
from workbench.results import phrases
from workbench.results.run import RunRecord
from workbench.results.study import alone

# The format's kinds of event, which it calls phases.
_METADATA = "M"
_COMPLETE = "X"  # a slice, with its start and duration


@dataclasses.dataclass
class _Track:
    """A row of the viewer, which the format calls a thread. Its slices must not cross."""

    process_id: int
    id: int
    free_from: int = 0  # microseconds

    @property
    def ids(self) -> dict[str, int]:
        return {"pid": self.process_id, "tid": self.id}


def _process_id(rank: int) -> int:
    return rank + 1  # to a trace viewer, process 0 is the system's idle task


def chrome_trace(run: RunRecord) -> str:
    """The last step as JSON: a process for each rank, and a track for each lane.

    Transfers that are in flight together get a track each.
    """
    study = alone(run)
    label = study.label_of(run)
    timeline = run.columns("timeline")
    if not timeline["rank"]:
        raise InputError(f"the run {label!r} has no timeline; choose a real run that finished a step")
    basis = phrases.timing_basis([run])
    processes = {_process_id(rank): f"{label}: rank {rank} ({basis})" for rank in sorted(set(timeline["rank"]))}
    events: list[dict[str, Any]] = [
        {"ph": _METADATA, "name": "process_name", "pid": process_id, "args": {"name": name}}
        for process_id, name in processes.items()
    ]

    tracks: dict[tuple[int, str], list[_Track]] = {}  # by rank and lane
    spans = zip(timeline["start"], timeline["end"], timeline["rank"], timeline["lane"], timeline["name"], strict=True)
    for start_seconds, end_seconds, rank, lane, name in sorted(spans):
        start, end = round(start_seconds * 1e6), round(end_seconds * 1e6)
        of_this_lane = tracks.setdefault((rank, lane), [])
        track = next((track for track in of_this_lane if track.free_from <= start), None)
        if track is None:
            track = _Track(_process_id(rank), id=len(events) + 1)
            of_this_lane.append(track)
            events.append({"ph": _METADATA, "name": "thread_name", **track.ids, "args": {"name": lane}})
        track.free_from = end
        events.append({"ph": _COMPLETE, "name": name, "cat": lane, **track.ids, "ts": start, "dur": end - start})

    about = {"run": run.id, "label": label, "settings": study.settings[0], "step": timeline["step"][0], "basis": basis}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about})
