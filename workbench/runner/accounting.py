"""Turns the ranks' clock readings for one step into time by phase, a ledger and a timeline.

While a rank is blocked in a transfer, the time before the last participant arrived is *waiting*, and
the rest is *exposed* communication. Time in which a transfer was under way and the rank computed is
*hidden*. Nothing is taken as a remainder, so the phases' sum can be checked against the clock.
"""

import bisect
import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from workbench.protocol import HELD_BACK, Label, Phase, Readings, Span, Transfer
from workbench.results.run import PHASES

Row = dict[str, Any]
"""Of one of a run's tables."""

During = Literal["step", "evaluation", "precompute", "checkpoint"]


@dataclasses.dataclass
class Account:
    seconds: float
    phases: list[Row]
    ledger: list[Row]
    calls: list[Row]
    timeline: list[Row]


class Seconds(NamedTuple):
    """What one transfer cost one rank."""

    exposed: float = 0.0
    waiting: float = 0.0
    hidden: float = 0.0


def _length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)


def _outside(span: Span, others: Iterable[Span]) -> float:
    """The seconds of `span` that none of the `others`, which must be disjoint, covers."""
    covered = sum(max(0.0, min(span.end, other.end) - max(span.start, other.start)) for other in others)
    return span.end - span.start - covered


def _union(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].end:
            merged[-1] = Span(merged[-1].start, max(merged[-1].end, span.end))
        elif span.end > span.start:
            merged.append(span)
    return merged


class _Line(NamedTuple):
    """What a rank's transfers are added up by."""

    rank: int
    label: Label
    op: str


def book(
    transfers: Sequence[list[Transfer]], step: int, during: During, costs: Sequence[list[Seconds]] | None = None
) -> tuple[list[Row], list[Row]]:
    """Rows of the tables "ledger" and "calls". `transfers` and their `costs` are [rank][transfer]."""
    bytes_to_peer = collections.Counter[tuple[_Line, int]]()
    totals = collections.defaultdict[_Line, collections.Counter[str]](collections.Counter)
    for rank, own in enumerate(transfers):
        own_costs = costs[rank] if costs else [Seconds()] * len(own)
        for transfer, cost in zip(own, own_costs, strict=True):
            line = _Line(rank, transfer.label, transfer.op)
            bytes_to_peer.update({(line, peer): size for peer, size in transfer.sent.items() if size})
            totals[line].update(calls=1, bytes_sent=sum(transfer.sent.values()), **cost._asdict())

    def columns(line: _Line) -> Row:
        purpose, pass_name, layer = line.label
        where = {"step": step, "during": during, "rank": line.rank}
        return where | {"purpose": purpose, "pass": pass_name, "layer": layer, "op": line.op}

    ledger = [columns(line) | {"peer": peer, "bytes_sent": size} for (line, peer), size in bytes_to_peer.items()]
    calls = [columns(line) | dict(total) for line, total in totals.items()]
    return ledger, calls


def _on_the_steps_clock(readings: Sequence[Readings], one_clock: bool) -> tuple[list[Readings], list[Span]]:
    """The readings in seconds since the step began, less any pause between windows; and the step's own windows.

    A window lasts from its barrier until the last rank is through.
    """
    offsets: list[list[float]] = [[] for _ in readings]  # [rank][window] to take from a reading
    windows: list[Span] = []
    for by_rank in zip(*(own.windows for own in readings), strict=True):
        begins = windows[-1].end if windows else 0.0
        earliest = min(window.start for window in by_rank)
        for rank, window in enumerate(by_rank):
            offsets[rank].append((earliest if one_clock else window.start) - begins)
        windows.append(Span(begins, max(window.end - offsets[rank][-1] for rank, window in enumerate(by_rank))))
    return [_shifted(own, offset) for own, offset in zip(readings, offsets, strict=True)], windows


def _shifted(readings: Readings, offsets: list[float]) -> Readings:
    later_starts = [window.start for window in readings.windows[1:]]

    def at(time: float) -> float:
        window = bisect.bisect_right(later_starts, time)
        return time - offsets[window]

    return Readings(
        [Span(at(start), at(end)) for start, end in readings.windows],
        [Phase(name, at(start), at(end)) for name, start, end in readings.phases],
        [
            Transfer(t.label, t.op, t.key, t.sent, *map(at, (t.started, t.issued, t.awaited, t.delivered, t.ended)))
            for t in readings.transfers
        ],
    )


class _RankAccount:
    """Where one rank's time went. `arrivals` says, by key, when the last participant started each transfer."""

    def __init__(self, readings: Readings, windows: list[Span], arrivals: Mapping[str, float]) -> None:
        self.readings = readings
        self.waiting: list[Span] = []
        self.exposed: list[Span] = []
        self.in_flight: list[Span] = []  # by transfer
        self.costs: list[Seconds] = []  # likewise

        # Ranks leave a barrier, and reach the end of the step, at different times: that is waiting too.
        for whole, own in zip(windows, readings.windows, strict=True):
            self.waiting += [Span(whole.start, own.start), Span(own.end, whole.end)]
        for transfer in readings.transfers:
            arrival = arrivals[transfer.key]
            all_there = min(max(arrival, transfer.awaited), transfer.ended)
            waiting = [Span(transfer.awaited, all_there)]
            exposed = [Span(transfer.started, transfer.issued), Span(all_there, transfer.ended)]
            self.waiting += waiting
            self.exposed += exposed
            # Data moves once all have started. A small send can be delivered before that, and then has no flight.
            self.in_flight.append(Span(min(arrival, transfer.delivered), transfer.delivered))
            self.costs.append(Seconds(_length(exposed), _length(waiting)))
        self.blocked = _union(self.waiting + self.exposed)

        counted_until = 0.0  # transfers in flight together hide the same seconds, which go to the first of them
        for index in sorted(range(len(self.costs)), key=self.in_flight.__getitem__):
            start, end = self.in_flight[index]
            hidden = _outside(Span(max(start, counted_until), end), self.blocked)
            self.costs[index] = self.costs[index]._replace(hidden=max(0.0, hidden))
            counted_until = max(end, counted_until)

    def phases(self) -> dict[str, float]:
        seconds = dict.fromkeys(PHASES, 0.0)
        for name, start, end in self.readings.phases:
            seconds["backward" if name == HELD_BACK else name] += _outside(Span(start, end), self.blocked)
        seconds["communication"] = _length(self.exposed)
        seconds["waiting"] = _length(self.waiting)
        return seconds | {"hidden": sum(cost.hidden for cost in self.costs)}

    def timeline(self) -> list[Row]:
        flights = zip(self.readings.transfers, self.in_flight, strict=True)
        lanes = {  # a point-to-point transfer is drawn once, on the rank that sends
            "network": [Phase(transfer.label.purpose, *span) for transfer, span in flights if transfer.op != "recv"],
            "compute": self.readings.phases,
            "blocked": [Phase("communication", *span) for span in _union(self.exposed)]
            + [Phase("waiting", *span) for span in _union(self.waiting)],
        }
        return [{"lane": lane, **span._asdict()} for lane, spans in lanes.items() for span in spans]


def account(step: int, readings: Sequence[Readings], *, one_clock: bool) -> Account:
    """`readings` are by rank. Without `one_clock`, the ranks' clocks are taken to agree at each barrier."""
    readings, windows = _on_the_steps_clock(readings, one_clock)
    arrivals: dict[str, float] = collections.defaultdict(float)
    for own in readings:
        for transfer in own.transfers:
            arrivals[transfer.key] = max(arrivals[transfer.key], transfer.started)
    ranks = [_RankAccount(own, windows, arrivals) for own in readings]
    ledger, calls = book([own.transfers for own in readings], step, "step", [own.costs for own in ranks])
    return Account(
        seconds=windows[-1].end,
        phases=[{"step": step, "rank": rank, **own.phases()} for rank, own in enumerate(ranks)],
        ledger=ledger,
        calls=calls,
        timeline=[{"step": step, "rank": rank, **row} for rank, own in enumerate(ranks) for row in own.timeline()],
    )
