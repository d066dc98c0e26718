"""Being one rank of a run that someone else's mpiexec, srun or paddle.distributed.launch started.

Each rank works in its own process and keeps its events. At the end they go to rank 0, which makes and
saves the same record as a notebook would.
"""

import json
import os
import socket
import sys
import threading
import time
import traceback
from typing import NamedTuple

from workbench.config import Config
from workbench.errors import RunError, refuse
from workbench.files import user_path
from workbench.machine import host_cores
from workbench.results import store
from workbench.results.run import Run
from workbench.runner import process
from workbench.runner.collector import Collector
from workbench.runner.job import Job
from workbench.runner.messages import Message
from workbench.runner.plan import make_plan
from workbench.runner.record import record


class Launcher(NamedTuple):
    name: str
    backend: str
    size: int
    local_size: int


# (name, backend, the variable with the number of ranks, the one with the number on this host)
_LAUNCHERS = [
    ("paddle.distributed.launch", "paddle", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_SIZE"),
    ("mpiexec", "mpi", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("mpiexec", "mpi", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("srun", "mpi", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS_PER_NODE"),
]


def detect() -> Launcher | None:
    for name, backend, size, local in _LAUNCHERS:
        if (ranks := int(os.environ.get(size, 1))) > 1:
            here = os.environ.get(local, "")
            return Launcher(name, backend, ranks, int(here) if here.isdecimal() else ranks)
    return None


def _job(config: Config, launcher: Launcher) -> Job:
    for field, value in {
        "ranks": launcher.size,
        "backend": launcher.backend,
        "hosts": None,
        "rounds": 0,
        "stall_seconds": Config().stall_seconds,  # nobody watches; a saved config holds the default
    }.items():
        if config.given().get(field, value) != value:
            fix = "Leave it out" + f", or --set {field}={value}" * (value is not None)
            raise refuse(field, getattr(config, field), f"under {launcher.name} it is not yours to set. {fix}")
    if launcher.local_size < launcher.size and (config.link or config.intra_node_link):
        raise refuse("link", config.link or config.intra_node_link, "links are emulated on one machine only")
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = config.threads or (int(asked) if asked.isdecimal() else max(1, host_cores() // launcher.local_size))
    settled = config.replace(ranks=launcher.size, backend=launcher.backend, threads=threads)
    if launcher.local_size < launcher.size and not launcher.size % launcher.local_size:
        settled = settled.replace(ranks_per_node=config.ranks_per_node or launcher.local_size)
    return Job(make_plan(settled, local=False).runs[0])


def run(config: Config, launcher: Launcher) -> Run | None:
    """Returns the run on rank 0, and None on the others."""
    job = _job(config, launcher)
    c = job.resolved.config
    store.check_writable(user_path(c.output_dir or "runs"))
    process.prepare(c.threads or 1)
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)  # Paddle and Gloo print to standard output, which is for the result

    from workbench.training.tasks import Worker

    events = [Message("host", {"name": socket.gethostname()})]
    worker = Worker(c.backend, c.device, events.append, threading.Event())
    if not worker.engine or worker.engine.size != launcher.size:
        raise refuse("ranks", launcher.size, f"this MPI library did not join the ranks that {launcher.name} started")
    # Rank 0 names the run, since a key depends on the host.
    began, key = json.loads(worker.collect(json.dumps([time.time(), job.key()]).encode())[0])
    run_id = store.name_run(key, f"{int(began * 1000) % 16**6:06x}")
    folder = user_path(c.output_dir or f"runs/run-{key[:8]}").resolve()
    try:
        events.append(worker.run(job.message("train", checkpoints=str(folder / "checkpoints" / run_id))))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # a tidy exit would wait for the other ranks, and they for this one

    collector, error = Collector(job), None
    for event in events:  # every rank has as many
        everyone = [Message.decode(raw) for raw in worker.collect(event.encode())]
        if event.kind == "host":
            hosts = len({own["name"] for own in everyone})
            collector.one_clock = hosts == 1
        elif worker.engine.rank == 0 and not error:
            try:
                for rank, own in enumerate(everyone):
                    collector.feed(rank, own)
            except RunError as failure:
                error = str(failure)
    os.dup2(results, 1)
    if worker.engine.rank:
        return None
    effective = {"output_dir": str(folder), "rounds": 0}
    result = record(run_id, job, collector, "failed" if error else "ok", error, [began, 0], effective)
    result.environment["hosts"] = hosts
    store.write_run(folder, result)
    return result
