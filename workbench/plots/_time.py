"""How long the runs' steps take, and which differences between them are real."""

import dataclasses

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from workbench.plots import _captions as captions
from workbench.plots import _charts as charts
from workbench.plots import palette
from workbench.plots._canvas import Sheet
from workbench.plots._needs import stepwise_pairs
from workbench.results import labels, phrases
from workbench.results.comparison import Comparison
from workbench.results.design import design_of
from workbench.results.phrases import amount
from workbench.results.run import PHASES, RunRecord
from workbench.results.statistics import judged
from workbench.results.study import StudyRecord


def step_time(study: StudyRecord) -> pd.DataFrame:
    """Seconds in each phase, as a mean over steps and ranks, and under "clock" those of the whole step.

    An imported run has NaN for the phases that its files do not tell.
    """
    rows = {
        label: {name: timing.phases[name] for name in PHASES} | {"clock": timing.step_seconds}
        for label, run in study.by_label.items()
        if (timing := study.timing(run))
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("run")


def draw_step_time(data: pd.DataFrame, study: StudyRecord) -> Sheet:
    totals = {label: amount(seconds, "seconds") for label, seconds in data["clock"].items()}
    parts = data[list(PHASES)]
    notes = ["Mean over ranks, without warm-up."]
    if (is_partial := parts.isna().any(axis=1)).any():
        rest = (data["clock"] - parts.sum(axis=1)).clip(lower=0)
        parts = parts.assign(**{"not broken down": rest.where(is_partial)})
        notes.append("A log tells no phases, and a trace only the exposed communication, with its waiting.")
    sheet = charts.bars(parts, captions.names(study, timed=True), "seconds", "{} a step", end_texts=totals)
    blocked_share = (data["communication"] + data["waiting"].fillna(0)) / data["clock"]
    title = "Where does a step's time go?"
    if blocked_share.max() >= 0.01:
        extent = captions.extent(blocked_share, "{:.0%}".format)
        title = f"Exposed communication and waiting take {extent} of a step"
        if blocked_share.isna().any():
            title += ", where recorded"
    return sheet.titled(title, *notes, captions.time_note(study))


# ---- Speed-ups


def speedups(study: StudyRecord) -> pd.DataFrame:
    """Each timed run's `Speedup`, and its baseline's label."""
    rows = {
        row.label: dataclasses.asdict(row.speedup) | {"baseline": study.label_of(row.baseline)}
        for row in study.comparisons
        if row.speedup
    }
    return pd.DataFrame.from_dict(rows, orient="index").astype({"low": float, "high": float}).rename_axis("run")


def draw_speedups(data: pd.DataFrame, study: StudyRecord) -> Sheet:
    sheet = charts.rows(list(captions.names(study, timed=True).values()))
    (axes,) = sheet.axes
    is_named = len(study) <= charts.MOST_NAMED
    table = data.reindex(study.labels)  # a run that was not timed keeps its row
    y = np.arange(len(table))
    colours = [style["color"] for style in captions.styles(study).values()]
    fills = np.where(table["verdict"] == "undecided", "white", colours)
    is_baseline = (table["baseline"] == table.index).to_numpy()

    if data["p_value"].notna().any():
        axes.axvspan(1 / (1 + study.resolution), 1 + study.resolution, color=palette.GREY, alpha=0.25, linewidth=0)
    axes.axvline(1, color=palette.MUTED, linewidth=0.8)
    axes.hlines(y, table["low"], table["high"], colours, linewidth=2 if is_named else 0.8)
    axes.scatter(table["ratio"].mask(is_baseline), y, s=42 if is_named else 8, c=fills, edgecolors=colours, zorder=3)
    axes.scatter(np.ones(is_baseline.sum()), y[is_baseline], s=70, c=palette.INK, marker="|", zorder=3)
    ends = data[["ratio", "low"]].min(axis=None), data[["ratio", "high"]].max(axis=None)
    charts.set_ratio_axis(axes, *ends, "speed-up over the run's baseline (right is faster)")
    if is_named:
        _, right_edge = axes.get_xlim()
        for place, row in enumerate(study.comparisons):
            charts.note(axes, _speedup_text(row), right_edge, place)
    for name, fill in (("decided", palette.MUTED), ("undecided", "white")):
        sheet.legend[name] = Line2D([], [], color=palette.MUTED, marker="o", markerfacecolor=fill)

    tested = data[(data["baseline"] != data.index) & data["low"].notna()]
    notes = []
    if tested.empty:
        title = "How do the step times compare? These ratios have no interval"
        if any(run.was_run_here for run in study):
            notes.append("An interval needs five shared timing rounds.")
    else:
        verdicts = phrases.listed(f"{count} {verdict}" for verdict, count in tested["verdict"].value_counts().items())
        title = f"Against their baselines: {verdicts}"
        resolution = phrases.percent(study.resolution)
        over = " over timing rounds" if study.rounds else ""
        notes.append(f"Lines are 95% intervals{over}. The band is the resolution, {resolution}.")
        if any(study[label].basis == "imported" for label in tested.index):
            notes.append(phrases.NOT_INTERLEAVED)
    return sheet.titled(title, *notes, captions.time_note(study))


def _speedup_text(row: Comparison) -> str:
    if row.speedup is None:
        return "not timed"
    if row.is_tie:
        return f"{row.speedup.ratio:.2f}×, a tie"
    return "baseline" if row.is_baseline else str(row.speedup)


# ---- The waterfall

_WATERFALL_COLOURS = {
    "step time": palette.MUTED,
    "faster": palette.BLUE,
    "slower": palette.RED,
    "equivalent": palette.GREY,
    "undecided": palette.ORANGE,
}


def _is_cumulative(study: StudyRecord) -> bool:
    found = design_of(study.whole.settings)
    return found is not None and found.design == "cumulative"


def _change(study: StudyRecord, before: RunRecord, after: RunRecord) -> str:
    settings = study.roster.settings
    return labels.describe(phrases.changes(settings[before], settings[after])) or study.label_of(after)


def waterfall(study: StudyRecord) -> pd.DataFrame:
    """For each run but the first: its change, the step's seconds before and after, and that change's `Speedup`."""
    prefix = "+ " if _is_cumulative(study) else ""
    pairs = stepwise_pairs(study)
    unjudged = [speedup for pair in pairs if (speedup := study.speedup(*pair))]
    rows = {}
    for (before, after), speedup in zip(pairs, judged(unjudged, study.resolution), strict=True):
        old = study.timing(before)
        new = study.timing(after)
        assert old and new, "the panel applies only if every run is timed"
        if study.baselines[after] == before:  # the table has this comparison, and so its verdict
            speedup = study.speedups.get(after, speedup)
        seconds = {"before": old.step_seconds, "after": new.step_seconds}
        change = prefix + _change(study, before, after)
        rows[study.label_of(after)] = {"change": change, **seconds, **dataclasses.asdict(speedup)}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("run")


def draw_waterfall(data: pd.DataFrame, study: StudyRecord) -> Sheet:
    (first, _), *_ = stepwise_pairs(study)
    names = list(captions.names(study.whole.select([first, *data.index]), timed=True).values())
    whole_bars = {0: data["before"].iloc[0]}  # seconds, by row
    if _is_cumulative(study):
        whole_bars[len(names)] = data["after"].iloc[-1]
        names.append("all changes")
    sheet = charts.rows(names)
    (axes,) = sheet.axes
    longest = data[["before", "after"]].max(axis=None)
    unit = phrases.unit(longest, "seconds")

    whole_lengths = [seconds / unit.size for seconds in whole_bars.values()]
    charts.boxes(axes, 0, whole_lengths, list(whole_bars), charts.BAR_HEIGHT, palette.MUTED)
    for row, seconds in whole_bars.items():
        charts.note(axes, amount(seconds, "seconds"), seconds / unit.size, row)

    # A change's bar goes from the time before it to the time after it, and hangs on a line from the row above.
    y = np.arange(len(data)) + 1
    starts, ends = data["before"] / unit.size, data["after"] / unit.size
    outcomes = data["verdict"]
    charts.boxes(axes, starts, ends, y, charts.BAR_HEIGHT, [_WATERFALL_COLOURS[outcome] for outcome in outcomes])
    half_bar = charts.BAR_HEIGHT / 2
    axes.vlines(starts, y - 1 + half_bar, y + half_bar, palette.INK, linewidth=0.6)
    for row, change in enumerate(data.head(charts.MOST_NAMED).itertuples(), start=1):
        sign = "−" if change.after < change.before else "+"
        text = sign + amount(abs(change.after - change.before), "seconds")
        charts.note(axes, text, max(change.before, change.after) / unit.size, row)
    axes.set(xlim=(0, 1.14 * longest / unit.size), xlabel=f"{unit.name} a step")
    drawn = {"step time", *outcomes}
    sheet.add_to_legend({name: colour for name, colour in _WATERFALL_COLOURS.items() if name in drawn})

    notes = ["Faster and slower stand after Holm's correction.", captions.time_note(study)]
    if any(run.ran_on_cpu for run in study):
        notes.append(phrases.CPU_ONLY)
    return sheet.titled(_waterfall_title(data, study), *notes)


def _waterfall_title(data: pd.DataFrame, study: StudyRecord) -> str:
    faster = data[data["verdict"] == "faster"]
    if faster.empty:
        return "What does each change save?"
    savings = faster["before"] - faster["after"]
    best = next(pair for pair in stepwise_pairs(study) if study.label_of(pair[1]) == savings.idxmax())
    return f"The largest clear saving is {amount(savings.max(), 'seconds')} a step, from {_change(study, *best)}"
