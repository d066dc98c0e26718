"""The findings and the table of runs, as the templates take them."""

import dataclasses
import math
from typing import Any

from workbench.report.cells import DASH, EMPTY, Cell, Heading, Table, Tone
from workbench.report.quality import quality_table
from workbench.results import findings, labels, phrases, quality
from workbench.results.comparison import Comparison
from workbench.results.parity import number_types
from workbench.results.study import StudyRecord
from workbench.results.volume import bytes_per_step

_TONES: dict[str, Tone] = {"faster": "good", "slower": "bad"}


@dataclasses.dataclass(frozen=True)
class Overview:
    decisions: list[str]
    results: list[str]
    problems: list[str]
    choices: list[str]
    notices: list[str]
    headings: list[Heading]
    rows: list[list[Cell]]
    words: list[str]  # for each row, its settings in the ways that one would type them into a filter
    quality: Table | None = None  # if that leads


def shown(value: Any) -> str:
    """A setting's value, for reading."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return ", ".join(map(shown, value)) or DASH
    if isinstance(value, dict):
        return ", ".join(f"{key}={item}" for key, item in value.items()) or DASH
    return DASH if value is None else str(value)


def overview(study: StudyRecord, *, to_filter: bool = False) -> Overview:
    """A row has the run's number and label, its figures, its parity, and the settings that differ.

    Those are left out where the labels spell them out, unless the table is one `to_filter`.
    """
    sentences = findings.what_to_use(study), findings.results(study), findings.problems(study), findings.choices(study)
    of_quality = quality_table(study) if quality.leads(study) else None
    return Overview(*sentences, findings.notices(study), *_table(study, to_filter), quality=of_quality)


def close_up(study: StudyRecord) -> Overview:
    """Of runs that are looked at by themselves, and not chosen between."""
    limits = list(findings.limits(study))
    return Overview([], findings.of_each_run(study), findings.problems(study), [], limits, *_table(study))


def _table(study: StudyRecord, to_filter: bool = False) -> tuple[list[Heading], list[list[Cell]], list[str]]:
    studies = study.roster.studies
    is_spelt_out = all(study.label_of(run) == labels.describe(own) for run, own in study.roster.settings.items())
    settings = [*(["study"] if studies else []), *study.varied] if to_filter or not is_spelt_out else []
    figures = ["Step time", "Speed-up [95%]", "Tokens/s", "Sent a step", "Peak memory"]
    headings = [
        Heading("#"),
        Heading("Run"),
        *(Heading(text, is_figure=True) for text in figures),
        Heading("Parity"),
        *(Heading(_setting_title(name), is_setting=True) for name in settings),
    ]

    baselines = set(study.baselines.values())
    baseline_is_plain = len(baselines) == 1 and baselines <= set(study.runs)
    rows = []
    words = []
    for row, own in zip(study.comparisons, study.settings, strict=True):
        values = ({"study": studies[row.run] or None} if studies else {}) | own
        number = study.number_of(row.run)
        figure_cells = _figure_cells(row, None if baseline_is_plain else study.number_of(row.baseline))
        setting_cells = [_setting_cell(values[name]) for name in settings]
        rows.append([Cell(str(number), number), Cell(row.label), *figure_cells, _parity_cell(row), *setting_cells])
        words.append(_in_words(values))
    return headings, rows, words


def _setting_title(name: str) -> str:
    return name.removeprefix("model_overrides.").removeprefix("use_").replace("_", " ")


def _in_words(settings: dict[str, Any]) -> str:
    forms = (
        form
        for name, value in settings.items()
        if value is not None
        for form in (labels.phrase(name, value), f"{name}={value}", f"{name} {shown(value)}")
    )
    return "|".join(dict.fromkeys(forms))


def _setting_cell(value: Any) -> Cell:
    if value in (None, [], {}):
        return EMPTY
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return Cell(shown(value), value if is_number else None)


def _figure_cells(row: Comparison, baseline_number: int | None) -> list[Cell]:
    run = row.run
    timing = row.timing
    time_note = phrases.timing_basis([run])
    low, high = ((row.imported_figures | row.forecast_figures).get(f"step_seconds_{end}") for end in ("low", "high"))
    if low and high:
        time_note += f", {phrases.between(low, high, 'seconds')}"
    return [
        _amount_cell(timing.step_seconds if timing else None, "seconds", time_note),
        _speedup_cell(row, baseline_number),
        Cell(f"{timing.tokens_per_second:,.0f}", timing.tokens_per_second) if timing and timing.tokens else EMPTY,
        _amount_cell(bytes_per_step(run), "bytes", phrases.kind_of_figure(run, "counted")),
        _amount_cell(run.peak_memory_bytes, "bytes", phrases.kind_of_figure(run, "measured")),
    ]


def _amount_cell(value: float | None, quantity: phrases.Quantity, note: str) -> Cell:
    if value is None or math.isnan(value):
        return EMPTY
    return Cell(phrases.amount(value, quantity), value, note)


def _speedup_cell(row: Comparison, baseline_number: int | None) -> Cell:
    """`baseline_number` is None if the table has one baseline, which then needs no mention."""
    speedup = row.speedup
    if speedup is None:
        return EMPTY
    if row.is_baseline:
        return Cell("baseline", 1.0, tone="muted")
    notes: list[str] = [speedup.verdict] if speedup.has_interval else []
    if row.is_tie:
        notes.append("a tie")
    if speedup.seconds_to_decide:
        notes.append(f"about {phrases.duration(speedup.seconds_to_decide)} more")
    if baseline_number is not None:
        notes.append(f"against #{baseline_number}")
    figures = f"{speedup.ratio:.2f}×" if row.run.spread else speedup.figures
    return Cell(figures, speedup.ratio, ", ".join(notes), _TONES.get(speedup.verdict, ""))


def _parity_cell(row: Comparison) -> Cell:
    if row.run.status != "ok":
        return Cell(row.run.status, tone="bad")
    if row.is_baseline and row.run.basis != "imported":
        return EMPTY
    parity = row.parity
    match parity.verdict:
        case "same" if parity.undecidable:
            return Cell("same", note=f"up to step {parity.agrees_to}", tone="good")
        case "same":
            return Cell("same (exact)" if not any(parity.errors.values()) else str(parity), tone="good")
        case "differs":
            where = [f"from step {parity.parts_at}" if parity.parts_at else None, parity.parameter]
            return Cell(str(parity), note=", ".join(filter(None, where)), tone="bad")
        case "not comparable" if parity.is_across_types:
            return Cell(
                f"{phrases.distance(parity.error)} off",
                parity.error,
                note=f"{number_types(row.baseline, row.run)}'s gradient",
            )
        case "not comparable" | "not checked":
            return Cell(str(parity), tone="muted")
