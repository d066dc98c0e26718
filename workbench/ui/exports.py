"""The files that the results widget writes."""

from pathlib import Path

from workbench.api.results import Study
from workbench.files import write_atomically
from workbench.results.trace import chrome_trace
from workbench.ui.takeaway import Saved, free_path


def report(study: Study) -> Saved:
    return Saved(study.report(_path_for(study, "report.html")), "text/html")


def table(study: Study) -> Saved:
    from workbench.results.tables import to_csv  # which loads pandas

    path = _path_for(study, "table.csv")
    write_atomically(path, to_csv(study).encode())
    return Saved(path, "text/csv")


def trace(study: Study, run_id: str) -> Saved:
    path = _path_for(study, f"{run_id}.trace.json")
    write_atomically(path, chrome_trace(study[run_id]).encode())
    return Saved(path, "application/json")


def _path_for(study: Study, name: str) -> Path:
    return study.folder / name if study.folder else free_path(name)
