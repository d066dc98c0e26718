"""How long does a study of 200 runs take to open? See docs/panels.md.

Four real runs and their timing rounds are saved 50 times over under new names. A fresh process then makes an empty
results widget, and is timed from `wb.load` until the widget has its findings and table, and until its first page has both
panels too. The first time, that includes the import of SciPy, pandas and matplotlib, so it is then done once more.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

COPIES = 50
REPEATS = 3


def build(folder: Path) -> None:
    import workbench as wb
    from workbench.results import store

    base = wb.Config(ranks=2, link="1GbE", record_routing=True, output_dir=folder / "real")
    axes = {"model_overrides.num_experts_per_tok": [1, 4], "dispatch": ["allgather", "alltoallv"]}
    real = wb.ablate(base.replace(rounds=5), axes)
    wb.shutdown()
    for copy in range(COPIES):
        for place, run in enumerate(real):
            names = {"id": f"{run.id}-{copy}", "order": [0, copy * len(real) + place]}
            values = {side: getattr(run, side) | {"stall_seconds": 600 + copy} for side in ("given", "config")}
            store.write_run(folder, run.model_copy(update=names | values))
    for entry in real.rounds:
        timings = {f"{name}-{copy}": timing for name, timing in entry.timings.items() for copy in range(COPIES)}
        store.write_round(folder, entry.model_copy(update={"timings": timings}))


def show(folder: Path) -> None:
    began = time.perf_counter()
    import workbench as wb

    results = wb.ui.Results()
    start = time.perf_counter()
    start_of_cpu = time.process_time()
    seconds = {}

    def page_changed(change: dict) -> None:
        if "<table" in change["new"]:
            seconds.setdefault("findings and table", time.perf_counter() - start)

    study = wb.load(folder)
    seconds["loaded"] = time.perf_counter() - start
    results._body.observe(page_changed, "value")
    results.show(study)
    results.wait()
    seconds["both panels"] = time.perf_counter() - start
    assert results._body.value.count("<img") == 2, results._body.value
    stages = ", ".join(f"{stage} {since:.1f} s" for stage, since in seconds.items())
    cpu = time.process_time() - start_of_cpu
    print(f"{len(study)} runs: import and widget {start - began:.1f} s; from wb.load: {stages} ({cpu:.1f} s of CPU)")


if __name__ == "__main__":
    if sys.argv[1:]:
        for _ in range(2):
            show(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as name:
            build(Path(name))
            for _ in range(REPEATS):
                subprocess.run([sys.executable, __file__, name], check=True)
