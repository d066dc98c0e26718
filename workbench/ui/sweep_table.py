"""A sweep's rows as a table that fits a notebook's width: what rows share is a heading over them, and cells have units."""

import math
from collections.abc import Callable
from html import escape
from typing import Any

from workbench.results.phrases import amount, digits
from workbench.sweeps.result import Kind, Row, Sweep

Columns = dict[str, Callable[[Row], str]]
"""Title -> the text of a row's cell."""


def _bytes(name: str) -> Callable[[Row], str]:
    return lambda row: "" if math.isnan(row[name]) else amount(row[name], "bytes")


def _seconds(name: str) -> Callable[[Row], str]:
    return lambda row: amount(row[name], "seconds")


def _has_nodes(row: Row) -> bool:
    return (row.get("ranks_per_node") or 1) > 1


def _sent(row: Row) -> str:
    sent = amount(row["bytes_sent"], "bytes")
    return f"{sent}, {amount(row['bytes_between_nodes'], 'bytes')} between nodes" if _has_nodes(row) else sent


def _speedup(row: Row) -> str:
    has_interval = row["speedup_low"] < row["speedup_high"]  # the baseline has none, and nor have too few rounds
    interval = f" [{row['speedup_low']:.2f}, {row['speedup_high']:.2f}]" if has_interval else ""
    return f"{row['speedup']:.2f}×{interval}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _verdict(row: Row) -> str:
    is_baseline = row["speedup_low"] == row["speedup_high"] == 1
    return "baseline" if is_baseline else _text(row["verdict"])


_JUDGEMENT: Columns = {"Speed-up [95%]": _speedup, "Verdict": _verdict}
_COLUMNS: dict[Kind, Columns] = {
    "dispatch": {
        "Dispatcher": lambda row: row["dispatch"],
        "Sent, counted": _sent,
        "By the formula": _bytes("formula_bytes"),
        "Routing, counted": _bytes("routing_bytes"),
        "Dropped / padding": lambda row: f"{digits(row['dropped'])} / {digits(row['padding'])}",
        "Time": _seconds("seconds"),
        "In the exchange": _seconds("exchange_seconds"),
        **_JUDGEMENT,
    },
    "kernels": {
        "Kernel": lambda row: row["kernel"],
        "Twin's time": _seconds("plain_seconds"),
        "Fused time": _seconds("fused_seconds"),
        "Twin's memory": _bytes("plain_bytes"),
        "Fused memory": _bytes("fused_bytes"),
        "Largest error": lambda row: f"{row['error']:.1g}",
        "Of the limit": lambda row: f"{row['share_of_limit']:.0%}, {row['bound']}",
        **_JUDGEMENT,
    },
}


def _heading(kind: Kind, row: Row) -> str:
    if kind == "kernels":
        return f"{row['widths']}, {row['tokens']:,} tokens; measured"
    link = f"link {row['link']}" if _text(row["link"]) else "no link"
    basis = f"{row['basis']}, oversubscribed" if row["oversubscribed"] else row["basis"]
    shape = f"top-{row['top_k']}, {row['tokens']:,} tokens, hidden {row['hidden']}"
    if row.get("dtype", "float32") != "float32":
        shape += f", {row['dtype']}"
    if _text(row.get("dispatch_dtype")):
        shape += f", {row['dispatch_dtype']} dispatch"
    ranks = f"{row['ranks']} ranks"
    if _has_nodes(row):
        ranks += f" in nodes of {row['ranks_per_node']}"
    if row.get("expert_placement") == "balanced":
        ranks += ", balanced"
    return f"{shape}, {ranks}, {link}; times {basis}"


def sweep_table_html(sweep: Sweep) -> str:
    columns = _COLUMNS[sweep.kind]
    groups: dict[str, list[Row]] = {}
    for row in sweep.to_dict()["rows"]:
        groups.setdefault(_heading(sweep.kind, row), []).append(row)
    body = ""
    for heading, rows in groups.items():
        body += f'<tr><th colspan="{len(columns)}">{escape(heading)}</th></tr>'
        for row in rows:
            body += f"<tr>{''.join(f'<td>{escape(cell(row))}</td>' for cell in columns.values())}</tr>"
    titles = "".join(f"<th>{escape(title)}</th>" for title in columns)
    table = f'<table class="bench-table bench-grouped"><thead><tr>{titles}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="bench-scroll">{table}</div>'
