"""Figures of the sweeps: the dispatchers' crossover, and kernels against their twins."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from workbench.plots import _canvas as canvas
from workbench.plots import _palette as palette
from workbench.results import phrases

_AXES = {
    "top_k": "experts for each token (top-k)",
    "tokens": "tokens on each rank",
    "ranks": "ranks",
    "hidden": "hidden width",
    "link": "link",
}
MOST_ROWS = 6


def _described(values: dict[str, Any]) -> str:
    return ", ".join(f"{name.replace('_', '-')} {value}" for name, value in values.items())


def _unfinished(about: dict[str, Any]) -> str:
    return f"UNFINISHED: {about['unfinished']}." if "unfinished" in about else ""


def dispatch(table: pd.DataFrame, about: dict[str, Any]) -> canvas.Figure:
    """Along the first axis that varies, with a row of plots for each combination of the others."""
    table = table.assign(link=table["link"].fillna("none"))
    along, *others = [name for name in _AXES if table[name].nunique() > 1] or ["top_k"]
    groups = list(table.groupby(others, sort=False)) if others else [((), table)]
    colours = dict(zip(table["dispatch"].unique(), itertools.cycle(palette.DISPATCHERS), strict=False))
    with canvas.LOCK:
        sheet = canvas.Sheet(2.9 * min(len(groups), MOST_ROWS), columns=2, rows=min(len(groups), MOST_ROWS))
        for (key, group), left, right in zip(groups, sheet.axes[::2], sheet.axes[1::2], strict=False):
            ticks = list(group[along].unique()) if along == "link" else sorted(group[along].unique())
            for name, colour in colours.items():
                rows = group[group["dispatch"] == name].set_index(along).loc[ticks]
                x = np.arange(len(ticks)) if along == "link" else ticks
                left.plot(x, rows["formula_bytes"] / 1e6, color=colour, linewidth=1, alpha=0.7)
                left.plot(x, rows["bytes_sent"] / 1e6, "o", color=colour, markersize=5)
                right.plot(x, rows["seconds"] * 1e3, "o-", color=colour, markersize=5, linewidth=1)
            basis = " and ".join(group["basis"].unique()) + ", oversubscribed" * bool(group["oversubscribed"].any())
            for axes, label in ((left, "MB sent by a rank, counted"), (right, f"ms, {basis}")):
                axes.set(
                    xlabel=_AXES[along],
                    ylabel=label,
                    ylim=(0, None),
                    title=_described(dict(zip(others, key, strict=True))),
                )
                axes.set_xticks(x, [str(tick) for tick in ticks])
                axes.grid(True, axis="y")
        sheet.key(colours)
        fixed = {name: table[name].iloc[0] for name in _AXES if name not in (along, *others)}
        return sheet.titled(
            f"Which dispatcher wins, by {_AXES[along]}?",
            _unfinished(about),
            f"One MoE layer of {about['experts']} experts, forward{' and backward' if about['backward'] else ' only'};",
            f"routing {about['routing']}; {_described(fixed)}.",
            "Bytes are hidden states. The line under the points is the formula for perfectly even routing.",
            f"Only the first {MOST_ROWS} combinations are drawn." * (len(groups) > MOST_ROWS),
        ).finish()


def kernels(table: pd.DataFrame, about: dict[str, Any]) -> canvas.Figure:
    several = table["widths"].nunique() > 1
    labels = [f"{row.kernel}, {f'{row.widths}, ' * several}{row.tokens} tokens" for row in table.itertuples()]
    y, colours = np.arange(len(table)), np.where(table["bound"] == "memory", palette.BLUE, palette.ORANGE)
    with canvas.LOCK:
        sheet = canvas.Sheet(0.7 + 0.22 * len(table), columns=3, sharey=True)
        panels = [
            (table["speedup"], "times as fast as the twin", "{:.1f}×"),
            (table["share_of_limit"] * 100, "% of the machine's limit", "{:.0f}%"),
            ((table["plain_bytes"] - table["fused_bytes"]) / 1e6, "MB less than the twin at the peak", "{:.0f}"),
        ]
        for axes, (values, label, form) in zip(sheet.axes, panels, strict=True):
            axes.barh(y, values, 0.68, color=colours)
            for place, value in enumerate(values):
                canvas.note(axes, form.format(value), max(value, 0), place)
            axes.set(xlabel=label, xlim=(min(0, values.min()), 1.25 * max(values.max(), 1)))
            axes.tick_params(axis="y", length=0)
        sheet.axes[0].axvline(1, color=palette.MUTED, linewidth=0.8)
        sheet.axes[0].set_yticks(y, labels)
        sheet.axes[0].set_ylim(len(table) - 0.4, -0.6)
        memory, compute = f"{about['bytes_per_second'] / 1e9:.0f} GB/s", f"{about['flops'] / 1e9:.0f} GFLOP/s"
        sheet.key({f"limited by memory ({memory})": palette.BLUE, f"limited by products ({compute})": palette.ORANGE})
        return sheet.titled(
            f"Fused kernels run {table['speedup'].min():.1f} to {table['speedup'].max():.1f} times as fast as their twins",
            _unfinished(about),
            f"Forward and backward, measured on {about['threads']} thread(s). Largest error {table['error'].max():.0e}.",
            "Data that fits in cache can pass 100%.",
            phrases.CPU_ONLY,
        ).finish()
