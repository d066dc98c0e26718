"""Makes the records that are stored from what a collector has gathered."""

import dataclasses
from typing import Any

import numpy as np

from workbench.results.environment import environment
from workbench.results.run import PHASES, Run
from workbench.results.study import Timing
from workbench.runner.collector import Collector
from workbench.runner.job import Job


def record(
    run_id: str,
    job: Job,
    collector: Collector,
    status: Any,
    error: str | None,
    order: list[float],
    effective: dict[str, Any],
) -> Run:
    resolved, c, data = job.resolved, job.resolved.config, job.data_summary()
    notices = [*resolved.notices, *job.notices()]
    if data["cut_pairs"]:
        notices.append(f"{data['cut_pairs']} of {data['used']} pairs lost {data['cut_tokens']} tokens to max_seq_len.")
    if dropped := sum(step["dropped"] for step in collector.tables["steps"]):
        copies = sum(step["copies"] for step in collector.tables["steps"])
        notices.append(
            f"{dropped} of {copies} token copies ({dropped / copies:.1%}) were dropped on their way to experts."
        )
    tables = collector.tables | {"pairs": collector.preferences.rows, "extremes": collector.preferences.extremes()}
    return Run(
        id=run_id,
        key=job.key(),
        status=status,
        error=error,
        basis="emulated" if c.link or c.intra_node_link else "measured",
        order=order,
        config=resolved.values() | effective,
        given=resolved.given.given(),
        unused=resolved.unused,
        notices=notices,
        mathematics=job.mathematics(),
        implementations=collector.implementations,
        registered=resolved.code,
        architecture=dataclasses.asdict(resolved.architecture),
        data=data,
        environment=environment(),
        peak_memory=collector.peak_memory,
        parameters=sorted(collector.fingerprints.get("gradient 1", ())),
        log=collector.log,
    ).with_contents(tables, collector.arrays())


def round_timing(collector: Collector) -> Timing:
    """The first step is warm-up."""
    steps = collector.tables["steps"][1:]
    phases = collector.tables["phases"][len(collector.peak_memory) :]
    return Timing(
        seconds=[step["seconds"] for step in steps],
        tokens=[step["tokens"] for step in steps],
        phases={name: float(np.mean([row[name] for row in phases])) for name in (*PHASES, "hidden")},
    )
