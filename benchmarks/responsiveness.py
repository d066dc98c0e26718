"""With warm caches: the time to the widget, to the first step and to the default study, and the cost of recording."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from workbench.results.findings import findings
from workbench.runner.experiment import Experiment
from workbench.runner.plan import make_plan
from workbench.studies import STUDIES

os.chdir(tempfile.mkdtemp())
SHOW = (
    "import time; t = time.time(); import workbench as wb; wb.Workbench()._repr_mimebundle_(); print(time.time() - t)"
)
shown = [float(subprocess.check_output([sys.executable, "-c", SHOW])) for _ in range(3)]
print(f"import and widget: {statistics.median(shown):.2f} s")

default = next(iter(STUDIES.values()))
first_step = []
start = time.monotonic()


def listen(experiment: Experiment, _changed: bool) -> None:
    if experiment.progress.done and not first_step:
        first_step.append(time.monotonic() - start)


study = Experiment(make_plan(default.base, default.axes, default.design), listener=listen).run()
print(f"first step, from no workers: {first_step[0]:.1f} s; the default study: {time.monotonic() - start:.1f} s")
print(*findings(study), sep="\n")
for row in study.comparisons:
    phases = sum(seconds for name, seconds in row.timing.phases.items() if name != "hidden")
    print(
        f"{row.label}: {row.timing.step_seconds * 1e3:.0f} ms, phases add up to {phases / row.timing.step_seconds:.1%}"
    )

# Recording is a ledger line for each transfer and two clock readings for each phase. Its cost is that of
# making the default step's transfers through the communicator on an engine that does nothing.
from workbench.worker import process  # noqa: E402

process.prepare(1)
import paddle  # noqa: E402

from workbench.parallel.communicator import Communicator, Label  # noqa: E402
from workbench.topology.grid import Grid  # noqa: E402
from workbench.worker.kernel_timing import seconds  # noqa: E402


class Idle:
    rank = 0
    size = 2

    def nothing(self, *_: object) -> "Idle":
        return self

    prepare = all_to_all = wait = nothing


comm = Communicator(Idle(), Grid(2))
x = paddle.ones([2, 4])
TRANSFERS = 50  # about a step's


def record_a_step() -> None:
    for _ in range(TRANSFERS):
        comm["world"].all_to_all(x, [1, 1], [1, 1], Label("dispatch")).wait()
    comm.drain()


each = seconds(record_a_step, 1) / TRANSFERS
for row in study.comparisons:
    calls = row.run.table("calls").query("rank == 0 and step == 3")["calls"].sum() + 5  # and the phases
    compute = sum(row.timing.phases[name] for name in ("reference", "forward", "backward", "optimizer"))
    print(f"{row.label}: {calls} records of {each * 1e6:.0f} µs are {calls * each / compute:.1%} of the step's compute")
