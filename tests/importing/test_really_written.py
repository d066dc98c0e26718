"""What PaddleNLP's trainer and Paddle's profiler write here, against a clock of the test's own."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import workbench as wb


@pytest.mark.slow
def test_a_real_log_and_a_real_trace_import_with_their_own_step_times():
    with open("train.log", "wb") as log:
        subprocess.run(
            [sys.executable, Path(__file__).with_name("really_written.py")], stdout=log, stderr=log, check=True
        )
    ends = np.array(json.loads(Path("clock.json").read_text()))
    logged = [float(text) for text in re.findall(r"interval_runtime: ([\d.]+)", Path("train.log").read_text())]

    run = wb.import_run("train.log")
    steps = run.steps
    assert steps["step"].tolist() == list(range(2, 17, 2)) and (2 * steps["seconds"]).tolist() == logged
    assert steps.loc[steps["warm_up"], "step"].tolist() == [2, 12]  # the first, and that with the evaluation in it
    assert steps["seconds"][1:].mean() == pytest.approx((ends[-1] - ends[1]) / 14, rel=0.1)
    assert run.table("evaluation")["step"].tolist() == [10] and run.config["ranks"] == 1

    traced = wb.import_run("profile")
    assert traced.steps["seconds"][1:16].sum() == pytest.approx(ends[-1] - ends[0], rel=0.1)
    assert "compute" in set(traced.table("timeline")["name"]) and traced.comm.empty

    with pytest.raises(wb.InputError, match="keeps no step times"):
        wb.import_run("out/trainer_state.json")
