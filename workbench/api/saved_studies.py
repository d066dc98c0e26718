"""Studies by their folders: listing, stopping and continuing them, whichever process began them."""

import os
import time
from typing import TYPE_CHECKING

from workbench.api.results import Study, as_study
from workbench.api.training import carry_out
from workbench.results import activity, listing, store
from workbench.runner.experiment import Experiment
from workbench.runner.saved_plan import plan_of

if TYPE_CHECKING:
    import pandas as pd


def list_studies(folder: str | os.PathLike[str] | None = None) -> "pd.DataFrame":
    """One row a study, the newest first: name, axes, date, folder, status, and the progress of one that is running.

    By default, those under runs/, and those that were started from here with another `output_dir`.
    """
    import pandas as pd

    return pd.DataFrame([study.to_dict() for study in listing.studies(folder)], columns=listing.COLUMNS)


def stop(study: str | os.PathLike[str]) -> Study:
    """Presses Stop for a study, by its folder or its name. Returns what it holds once it has ended."""
    folder = listing.find(study).folder
    asked = {found.token for found in activity.running(folder)}
    activity.press_stop(folder)
    while asked & {found.token for found in activity.running(folder)}:
        time.sleep(activity.STOP_POLL_SECONDS)
    return as_study(store.read_folder(folder))


def resume(study: str | os.PathLike[str], *, detach: bool = False, progress: bool = True) -> Study:
    """Continues a study, by its folder or its name, with what it still lacks. The keywords are as for `ablate`."""
    return carry_out(continuing(listing.find(study)), detach=detach, progress=progress)


def continuing(study: listing.Listed, more_seconds: float | None = None) -> Experiment:
    ablation = study.manifest.ablation
    return Experiment(plan_of(study), ablation=ablation, fresh=False, more_seconds=more_seconds, folder=study.folder)
