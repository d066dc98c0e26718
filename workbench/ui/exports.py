"""The files that the results widget writes."""

import os
import re
from pathlib import Path

from workbench.api.results import Study
from workbench.files import digest, write_atomically
from workbench.results import store
from workbench.results.trace import chrome_trace
from workbench.ui.takeaway import Saved, free_path

TRACE = "application/json"  # its media type
_LONGEST_LABEL = 40  # letters, in a file's name


def report(study: Study) -> Saved:
    return Saved(study.report(_path_for(study, f"report{_choice(study)}.html")), "text/html")


def table(study: Study) -> Saved:
    from workbench.results.tables import to_csv  # which loads pandas

    path = _path_for(study, f"table{_choice(study)}.csv")
    write_atomically(path, to_csv(study).encode())
    return Saved(path, "text/csv")


def trace(study: Study, run_id: str) -> Saved:
    run = study[run_id]
    path = _path_for(study, f"{_in_a_file_name(study.label_of(run))}-{run.id}.trace.json")
    write_atomically(path, chrome_trace(run).encode())
    return Saved(path, TRACE)


def _choice(study: Study) -> str:
    """What sets the file of a choice of runs and baseline apart from the whole study's, and from any other choice's."""
    words = []
    # The folder may hold more than the study: runs from before it was run afresh, or of values that were taken out.
    in_all = {*study.whole, *(store.read_folder(study.folder) if study.folder else ())}
    if len(study) < len(in_all):
        words.append(f"{len(study)}-of-{len(in_all)}-runs-{digest([run.id for run in study])[:6]}")
    if study.baseline:
        words.append(f"against-{study.number_of(study.baseline)}")
    return "".join(f"-{word}" for word in words)


def _in_a_file_name(label: str) -> str:
    return re.sub(r"\W+", "-", label)[:_LONGEST_LABEL].strip("-") or "run"


def _path_for(study: Study, name: str) -> Path:
    return study.folder / name if study.folder and os.access(study.folder, os.W_OK) else free_path(name)
