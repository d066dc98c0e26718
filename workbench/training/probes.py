"""Timings that `calibrate` asks of the ranks."""

import statistics

import paddle

from workbench.parallel.communicator import Label
from workbench.training.tasks import Task

REPEATS = 9


def collectives(task: Task) -> None:
    """Times each operation at each size through the communicator, as a step would call it."""
    comm, world, rows = task.comm, task.comm["world"], []
    for op in task.job["ops"]:
        for size in task.job["sizes"]:
            each, seconds = -(-size // world.size), []
            splits = [[each] * world.size] * 2 if op == "all_to_all" else []
            for _ in range(REPEATS):
                x = paddle.ones([each if op == "all_gather" else each * world.size])
                comm.agree()
                start = comm.clock()
                getattr(world, op)(x, *splits, Label("metrics")).wait()
                seconds.append(comm.clock() - start)
            rows.append((op, sum(comm.drain()[-1].sent.values()), statistics.median(seconds)))
    task.emit("timings", rows=rows)
