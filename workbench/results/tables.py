"""A study's figures as DataFrames."""

import pandas as pd

from workbench.results.run import Run
from workbench.results.study import Study


def bytes_per_step(run: Run) -> float:
    """Sent by all ranks together, in a mean training step."""
    calls, steps = run.table("calls"), len(run.steps)
    return float(calls.loc[calls["during"] == "step", "bytes_sent"].sum()) / steps if steps else float("nan")


def summary(study: Study) -> pd.DataFrame:
    label_of = dict(zip(study.runs, study.labels, strict=True))
    rows = [
        settings
        | {
            "status": row.run.status,
            "basis": row.run.basis,
            "step_seconds": row.timing and row.timing.step_seconds,
            "speedup": row.speedup and row.speedup.ratio,
            "speedup_low": row.speedup and row.speedup.low,
            "speedup_high": row.speedup and row.speedup.high,
            "tokens_per_second": row.timing and row.timing.tokens_per_second,
            "bytes_per_step": bytes_per_step(row.run),
            "peak_memory_bytes": row.run.peak_memory_bytes,
            "parity": row.parity.verdict,
            "parity_error": row.parity.error,
            "baseline": label_of[row.baseline],
            "oversubscribed": row.run.oversubscribed,
        }
        for row, settings in zip(study.comparisons, study.settings, strict=True)
    ]
    return pd.DataFrame(rows, index=pd.Index(study.labels, name="run"))
