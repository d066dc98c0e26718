"""What does a long run cost the process that follows it? See docs/studies.md."""

import os
import tempfile

import psutil

import workbench as wb
from workbench.runner.experiment import Experiment
from workbench.runner.plan import make_plan

FIRST, LAST = 200, 1200

os.chdir(tempfile.mkdtemp())
process = psutil.Process()
resident = {}
journal_bytes = []


def weigh(experiment: Experiment, _changed: bool) -> None:
    step = experiment.progress.step
    if step in (FIRST, LAST) and step not in resident:
        resident[step] = process.memory_info().rss
        journal_bytes.extend(path.stat().st_size for path in experiment.folder.glob("*.journal"))


study = Experiment(make_plan(wb.Config(ranks=2, pairs_per_step=2, max_steps=LAST, rounds=0)), listener=weigh).run()
tables = sum(map(len, study[0].stored_tables.values()))
print(f"while it trains: {(resident[LAST] - resident[FIRST]) / (LAST - FIRST) / 1e3:.1f} kB a step in memory")
print(f"its journal: {journal_bytes[-1] / LAST / 1e3:.1f} kB a step")
print(f"the finished Run's tables: {tables / LAST / 1e3:.1f} kB a step")
