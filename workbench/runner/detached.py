"""Runs a study in a process of its own, which outlives the kernel or the shell that started it."""

import dataclasses
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import pydantic

from workbench.catalog import registry
from workbench.catalog.user_code import UserCode
from workbench.errors import RunError
from workbench.results import activity
from workbench.runner.experiment import Experiment
from workbench.runner.saved_plan import impossible_as_json, plan_from

LOG = "detached.log"


@dataclasses.dataclass(frozen=True)
class _Order:
    """It goes through a pipe, so the user's code comes from their own process and never from the folder."""

    configs: list[dict[str, Any]]
    impossible: list[tuple[dict[str, Any], str]]
    user_code: list[UserCode]
    folder: Path
    ablation: bool
    fresh: bool
    more_seconds: float | None


_ORDER = pydantic.TypeAdapter(_Order)


def start(experiment: Experiment) -> int:
    """Returns the process's id once the study can be seen and stopped in its folder. Bad input is raised here."""
    folder = experiment.prepare()
    plan = experiment.plan
    order = _Order(
        [run.given.given() for run in plan.runs],
        impossible_as_json(plan),
        list(dict.fromkeys(code for run in plan.runs for code in run.user_code)),
        folder,
        experiment.ablation,
        experiment.fresh,
        experiment.more_seconds,
    )
    command = [sys.executable, "-c", f"from {__name__} import main; main()"]
    with (folder / LOG).open("ab") as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
    reaper = threading.Thread(target=process.communicate, args=[_ORDER.dump_json(order)], daemon=True)
    reaper.start()
    while reaper.is_alive() and process.pid not in [found.pid for found in activity.running(folder)]:
        reaper.join(activity.STOP_POLL_SECONDS)
    if process.returncode:
        raise RunError(f"the study's process ended with status {process.returncode}; its output is in {folder / LOG}")
    return process.pid


def main() -> None:
    order = _ORDER.validate_json(sys.stdin.buffer.read())
    registry.install(order.user_code)
    plan = plan_from(order.configs, order.impossible)
    experiment = Experiment(
        plan, ablation=order.ablation, fresh=order.fresh, more_seconds=order.more_seconds, folder=order.folder
    )
    experiment.worth_saving_seconds = 0.0  # no kernel is kept waiting for the ranks
    experiment.run()
