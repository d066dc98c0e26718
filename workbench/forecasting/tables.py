"""Modelled steps as the tables of a run. They are built by column: a large grid has too many rows for a dict each."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pydantic_core

from workbench.arrays import Array
from workbench.forecasting.step import Booked, Step
from workbench.results.run import COLUMNS

MOST_DETAIL = 2048
"""Up to this many ranks² × layers, transfers are listed by layer and by peer."""

Blocks = Iterator[dict[str, Any]]
"""Runs of rows. A value is an array as long as the block's "rank", or one value for all its rows."""


class _Key(NamedTuple):
    """What the ledger sums transfers by, besides the rank and the peer."""

    step: int
    purpose: str
    pass_name: str
    layer: int
    op: str

    def columns(self) -> dict[str, Any]:
        return self._asdict() | {"pass": self.pass_name, "during": "step"}


def stored_tables(steps: list[Step]) -> dict[str, bytes]:
    detailed = steps[0].c.ranks ** 2 * steps[0].walk.model.layers <= MOST_DETAIL
    tables = {"steps": _steps(steps), "phases": _phases(steps), "calls": _calls(steps, by_layer=detailed)}
    if detailed:
        tables["ledger"] = _ledger(steps)
    return {name: _as_json(name, blocks) for name, blocks in tables.items()}


def _as_json(table: str, blocks: Blocks) -> bytes:
    columns: dict[str, list[Any]] = {name: [] for name in COLUMNS[table]}
    for block in blocks:
        rows = len(block["rank"]) if "rank" in block else 1
        for name, values in columns.items():
            value = np.asarray(block.get(name))
            values += value.tolist() if value.ndim else [value.item()] * rows
    return pydantic_core.to_json(columns)


def _steps(steps: list[Step]) -> Blocks:
    for number, step in enumerate(steps, 1):
        walk = step.walk
        yield {
            "step": number,
            "seconds": step.seconds,
            "tokens": walk.pairs.lengths.sum(),
            "warm_up": False,
            "copies": walk.batches.real.sum() * walk.model.top_k * len(walk.model.moe_layers),
            "dropped": None if walk.c.capacity_factor else 0,  # what a capacity drops is not modelled
            "padding": round(sum((part.count * part.padding_rows).sum() for part in walk.parts)),
        }


def _phases(steps: list[Step]) -> Blocks:
    for number, step in enumerate(steps, 1):
        yield {"step": number, "rank": np.arange(step.c.ranks)} | step.phases


def _transfers(steps: list[Step], *, by_layer: bool) -> Iterator[tuple[_Key, Booked, Array]]:
    """Each booked call, with how often each rank makes it under that key."""
    for number, step in enumerate(steps, 1):
        walk = step.walk
        for row in step.booked:
            key = _Key(number, row.call.purpose, row.pass_name, -1, row.call.op)
            if not (by_layer and row.layers):
                yield key, row, row.count
                continue
            for layer in row.layers:
                stage = walk.stage_of(layer)
                yield key._replace(layer=layer), row, np.where(walk.ranks.stage == stage, 1, 0)


def _calls(steps: list[Step], *, by_layer: bool) -> Blocks:
    totals: dict[_Key, Any] = {}
    for key, row, count in _transfers(steps, by_layer=by_layer):
        amounts = np.broadcast_arrays(row.call.calls, sum(row.call.sent), row.exposed, row.hidden)
        totals[key] = totals.get(key, 0) + count * np.array(amounts)
    for key, (calls, sent, exposed, hidden) in totals.items():
        ranks = np.flatnonzero(calls)
        yield key.columns() | {
            "rank": ranks,
            "calls": calls[ranks].round().astype(np.int64),
            "bytes_sent": sent[ranks].round().astype(np.int64),
            "exposed": exposed[ranks],
            "waiting": 0.0,
            "hidden": hidden[ranks],
        }


def _ledger(steps: list[Step]) -> Blocks:
    ranks = steps[0].c.ranks
    senders = np.arange(ranks)[:, None]
    totals: dict[_Key, Array] = {}  # [sender, receiver] bytes
    for key, row, count in _transfers(steps, by_layer=True):
        call = row.call
        members = call.group.members()
        sizes = (count * call.size)[:, None] * (call.splits.rows() if call.splits else 1)
        total = totals.setdefault(key, np.zeros((ranks, ranks)))
        np.add.at(total, (senders, members), np.where(members == senders, 0, sizes))
    for key, total in totals.items():
        whole_bytes = total.round().astype(np.int64)
        rank, peer = np.nonzero(whole_bytes)
        yield key.columns() | {"rank": rank, "peer": peer, "bytes_sent": whole_bytes[rank, peer]}
