"""How far an experiment has come, as a line of HTML cheap enough to send while ranks are being timed."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from workbench.results.labels import flatten, phrase
from workbench.runner.experiment import Experiment
from workbench.ui.markup import duration, soft

_WIDTH, _HEIGHT, _MOST_POINTS = 220, 44, 100


def progress_html(experiment: Experiment, axes: Mapping[str, Any]) -> str:
    progress, runs = experiment.progress, experiment.plan.runs
    given = flatten(runs[progress.current].given.given())
    label = ", ".join(phrase(name, given[name]) for name in axes if name in given)
    if progress.round:
        doing = f"Timing round {progress.round} of {experiment.rounds}"
    else:
        doing = f"Training {progress.current + 1} of {len(runs)}"
    left = "" if progress.seconds_left is None else f"about {duration(progress.seconds_left)} left"
    return (
        f'<div class="bench-progress"><div class="bench-grow"><b>{doing}</b> {escape(label)}'
        f'<div class="bench-bar"><div style="width:{progress.done / max(progress.total, 1):.1%}"></div></div>'
        f"{soft(left or 'Starting the ranks…')}</div>{'' if progress.round else _loss(progress.steps)}</div>"
    )


def _loss(steps: Sequence[Mapping[str, Any]]) -> str:
    thinned = steps[:: -(len(steps) // _MOST_POINTS + 1)][::-1]  # from the end, to keep the latest
    if not (losses := [step["loss"] for step in thinned if math.isfinite(step["loss"])]):
        return ""
    latest = soft(f"step {steps[-1]['step']}")
    top, span = max(losses), max(losses) - min(losses) or 1
    points = " ".join(
        f"{2 + (_WIDTH - 4) * at / max(len(losses) - 1, 1):.0f},{2 + (_HEIGHT - 4) * (top - loss) / span:.1f}"
        for at, loss in enumerate(losses)
    )
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img" aria-label="The loss so far">'
        f'<polyline points="{points}" fill="none" stroke="currentColor" stroke-width="2"/></svg>'
        f'<div style="width:120px">loss <b>{steps[-1]["loss"]:.4g}</b>{latest}</div>'
    )
