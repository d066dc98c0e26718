"""Turns the ranks' clock readings for one step into time by phase, a ledger and a timeline.

While a rank is blocked in a transfer, the time before the last participant arrived is *waiting*, and
the rest is *exposed* communication. Time in which a transfer was under way and the rank computed is
*hidden*. Nothing is taken as a remainder, so the phases' sum can be checked against the clock.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from workbench.results.run import PHASES
from workbench.runner.messages import Message

Row = dict[str, Any]
Span = tuple[float, float]


@dataclasses.dataclass
class Account:
    seconds: float
    phases: list[Row]
    ledger: list[Row]
    calls: list[Row]
    timeline: list[Row]


def _overlap(span: Span, others: Iterable[Span]) -> float:
    return sum(max(0.0, min(span[1], hi) - max(span[0], lo)) for lo, hi in others)


def _union(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for lo, hi in sorted(spans):
        if merged and lo <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], hi)
        elif hi > lo:
            merged.append((lo, hi))
    return merged


def book(transfers: Mapping[int, list[Row]], step: int, during: str) -> tuple[list[Row], list[Row]]:
    """The ledger (by peer) and the calls, from each rank's transfers."""
    by_peer = collections.Counter[tuple[Any, ...]]()
    by_call: dict[tuple[Any, ...], Any] = collections.defaultdict(collections.Counter)
    for rank, own in transfers.items():
        for t in own:
            key = (rank, *t["label"], t["op"])
            by_peer.update({(*key, int(peer)): size for peer, size in t["sent"].items() if size})
            seconds = {name: t.get(name, 0.0) for name in ("exposed", "waiting", "hidden")}
            by_call[key].update(calls=1, bytes_sent=sum(t["sent"].values()), **seconds)
    names, common = ("rank", "purpose", "pass", "layer", "op", "peer"), {"step": step, "during": during}
    return (
        [common | dict(zip(names, key, strict=True)) | {"bytes_sent": size} for key, size in by_peer.items()],
        [common | dict(zip(names, key, strict=False)) | totals for key, totals in by_call.items()],
    )


def account(events: Mapping[int, Message], one_clock: bool) -> Account:
    """`one_clock`: the ranks are on one machine. Otherwise their clocks are aligned at the barrier."""
    # A step is timed in one window or two, each from a barrier until the last rank is through.
    origins = {rank: [0.0] * len(event["windows"]) for rank, event in events.items()}
    ends = [0.0]
    for i in range(len(origins[0])):
        windows = {rank: event["windows"][i] for rank, event in events.items()}
        for rank, (start, _) in windows.items():
            origins[rank][i] = (min(w[0] for w in windows.values()) if one_clock else start) - ends[-1]
        ends.append(max(end - origins[rank][i] for rank, (_, end) in windows.items()))

    def at(rank: int, time: float) -> float:
        window = max(sum(time >= start for start, _ in events[rank]["windows"]) - 1, 0)
        return time - origins[rank][window]

    transfers, arrivals = {}, collections.defaultdict[str, float](float)
    for rank, event in events.items():
        times = ("started", "issued", "awaited", "delivered", "ended")
        transfers[rank] = [t | {name: at(rank, t[name]) for name in times} for t in event["transfers"]]
        for t in transfers[rank]:
            arrivals[t["key"]] = max(arrivals[t["key"]], t["started"])

    phases, timeline = [], []
    for rank, event in events.items():
        # Ranks leave a barrier, and reach the end of the step, at different times: that is waiting too.
        edges = [((ends[i], at(rank, lo)), (at(rank, hi), ends[i + 1])) for i, (lo, hi) in enumerate(event["windows"])]
        computing = [(name, at(rank, lo), at(rank, hi)) for name, lo, hi in event["phases"]]
        totals, spans = _one_rank(computing, transfers[rank], arrivals, [span for pair in edges for span in pair])
        phases.append({"step": event["step"], "rank": rank, **totals})
        timeline += [dict(zip(("rank", "lane", "name", "start", "end"), (rank, *span), strict=True)) for span in spans]
    return Account(ends[-1], phases, *book(transfers, events[0]["step"], "step"), timeline)


def _one_rank(
    computing: list[tuple[str, float, float]], transfers: list[Row], arrivals: Mapping[str, float], idle: list[Span]
) -> tuple[dict[str, float], list[tuple[str, str, float, float]]]:
    waiting, exposed, under_way, spans = list(idle), [], [], []
    for t in transfers:
        ready = min(max(arrivals[t["key"]], t["awaited"]), t["ended"])
        waiting.append((t["awaited"], ready))
        exposed += [(t["started"], t["issued"]), (ready, t["ended"])]
        t["waiting"], t["exposed"] = ready - t["awaited"], t["issued"] - t["started"] + t["ended"] - ready
        flight = min(arrivals[t["key"]], t["delivered"]), t["delivered"]
        under_way.append(flight)
        if t["op"] != "recv":
            spans.append(("network", t["label"][0], *flight))
    blocked = _union(waiting + exposed)
    claimed = 0.0  # transfers in flight together hide the same seconds, which go to the first of them
    for t, (lo, hi) in sorted(zip(transfers, under_way, strict=True), key=lambda item: item[1]):
        lo, claimed = max(lo, claimed), max(hi, claimed)
        t["hidden"] = max(0.0, hi - lo - _overlap((lo, hi), blocked))

    totals = dict.fromkeys(PHASES, 0.0)
    for name, lo, hi in computing:
        totals[name] += hi - lo - _overlap((lo, hi), blocked)
        spans.append(("compute", name, lo, hi))
    for name, intervals in (("communication", exposed), ("waiting", waiting)):
        totals[name] = sum(hi - lo for lo, hi in intervals)
        spans += [("blocked", name, lo, hi) for lo, hi in _union(intervals)]
    return totals | {"hidden": sum(t["hidden"] for t in transfers)}, spans
