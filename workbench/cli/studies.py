"""list, stop, resume and report."""

import os
from pathlib import Path
from typing import Annotated

import typer

import workbench as wb
from workbench.cli.options import AsJson, ReportFile, note, print_json, print_table
from workbench.cli.train import Detach, check_outputs, conclude
from workbench.errors import InputError, suggest
from workbench.results import listing
from workbench.results.phrases import percent
from workbench.text import decode

StudyArgument = Annotated[str, typer.Argument(metavar="FOLDER", help="A study's folder, or its name.")]


def list_studies(
    folder: Annotated[Path | None, typer.Argument(help="Where to look. Default: runs/.", show_default=False)] = None,
    as_json: AsJson = False,
) -> None:
    """List the studies, the newest first, and say which are running."""
    import pandas as pd

    found = listing.studies(folder)
    if as_json:
        print_json([study.to_dict() for study in found])
    elif found:
        print_table(pd.DataFrame(map(_row, found)))
    else:
        note(f"There is no study in {folder or listing.ROOT}.")


def _row(study: listing.Listed) -> dict[str, str]:
    return {
        "name": study.name,
        "axes": ", ".join(study.manifest.axes),
        "date": study.date,
        "folder": os.path.relpath(study.folder),
        "status": f"running, {percent(round(study.progress.share_done, 2))}" if study.progress else study.status,
    }


def stop(study: StudyArgument) -> None:
    """Stop a running study, and wait until it has saved what it has."""
    before = listing.find(study)
    wb.stop(before.folder)
    if before.progress:
        note(f"Stopped {before.name}. It is saved in {before.folder}")
    else:
        note(f"{before.name} was not running. Its status is {before.status}.")


def resume(study: StudyArgument, detach: Detach = False, report: ReportFile = None, as_json: AsJson = False) -> None:
    """Continue a study with what it still lacks."""
    check_outputs(report, detach)
    conclude(wb.resume(study, detach=detach), detach, report, as_json)


def report(
    folder: Annotated[Path, typer.Argument(help="A study's folder, or its name.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")] = Path("report.html"),
    title: Annotated[str | None, typer.Option(help="The report's title.")] = None,
    notes: Annotated[
        Path | None, typer.Option(metavar="FILE", exists=True, dir_okay=False, help="In Markdown.")
    ] = None,
    names: Annotated[list[str] | None, typer.Option("--name", metavar="RUN=NAME", help="What to call a run.")] = None,
    sections: Annotated[list[str] | None, typer.Option("--section", help="A section to keep, in their order.")] = None,
    baseline: Annotated[str | None, typer.Option(metavar="RUN", help="The run to compare with.")] = None,
) -> None:
    """Build the HTML report of a saved study. Its title, notes, names and sections are saved with the study."""
    study = wb.load(folder)
    for notice in study.notices:
        note(notice)
    if baseline is not None:
        study = study.select(baseline=_run_called(baseline, study))
    text = decode(notes.read_bytes(), str(notes)) if notes else None
    given = dict(_run_and_name(item, study) for item in names or [])
    note(f"Wrote {study.report(output, title=title, notes=text, names=given or None, sections=sections or None)}")


def _run_called(label: str, study: wb.Study) -> wb.Run:
    """By its label, or else by its number in the table."""
    try:
        return study[int(label) if label.isdecimal() and label not in study.labels else label]
    except LookupError:
        raise InputError(f"the study has no run {label!r}. {suggest(label, study.labels)}") from None


def _run_and_name(item: str, study: wb.Study) -> tuple[wb.Run, str]:
    """Both may have an equals sign of their own, so the longest label that begins the item is taken."""
    label = max((label for label in study.labels if item.startswith(f"{label}=")), key=len, default="")
    label = label or item.rpartition("=")[0] or item
    if item in (label, *study.labels):
        raise InputError(f"--name {item}: write it as RUN=NAME")
    return _run_called(label, study), item.removeprefix(f"{label}=")
