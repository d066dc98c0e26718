"""Being one rank of a run that someone else's mpiexec, srun or paddle.distributed.launch started.

There is no notebook, so this is the one place where both sides meet. Each event goes to rank 0, which keeps the same
record as a notebook would.
"""

import contextlib
import os
import re
import signal
import socket
import sys
import threading
import time
import traceback
import uuid
import warnings
from pathlib import Path
from typing import NamedTuple

from workbench import machine, protocol, wire
from workbench.config import Config
from workbench.errors import RunError, StoppedError, refuse
from workbench.files import user_path
from workbench.results import listing, store
from workbench.results.activity import Mark, Progress
from workbench.results.study import StudyRecord
from workbench.runner import folders, interrupts
from workbench.runner.plan import Plan, make_plan
from workbench.runner.prepared import PreparedRun
from workbench.runner.record import Recording
from workbench.runner.saved_plan import manifest_for
from workbench.worker import process


class Launcher(NamedTuple):
    name: str
    backend: str
    size: int
    local_size: int  # ranks on this host; under srun, on the fullest
    in_blocks: bool = True  # each host has that many consecutive ranks


# (name, backend, the variable with the number of ranks, the one with the number on this host)
_LAUNCHERS = [
    ("paddle.distributed.launch", "paddle", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_SIZE"),
    ("mpiexec", "mpi", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("mpiexec", "mpi", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
]


def detect() -> Launcher | None:
    """An mpiexec inside a Slurm job has Slurm's variables too, which then describe its helpers and not its ranks."""
    slurm = _slurm_step()
    for name, backend, size, local in _LAUNCHERS:
        if (ranks := int(os.environ.get(size, 1))) > 1:
            here = os.environ.get(local, "")
            if size == "PMI_SIZE" and not here and slurm and slurm.size == ranks:  # which `srun --mpi=pmi2` sets too
                return slurm
            return Launcher(name, backend, ranks, int(here) if here.isdecimal() else ranks)
    return slurm


def _slurm_step() -> Launcher | None:
    """The same on every host, since all ranks must settle on one Config."""
    if (ranks := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) < 2:
        return None
    by_host = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_NTASKS_PER_NODE", "")
    counts = {int(count) for count in re.findall(r"(?:^|,)(\d+)", by_host)} or {ranks}  # as in "4(x3),2"
    is_dealt = os.environ.get("SLURM_DISTRIBUTION", "").startswith(("cyclic", "plane", "arbitrary"))
    return Launcher("srun", "mpi", ranks, max(counts), in_blocks=len(counts) == 1 and not is_dealt)


def settle(config: Config, launcher: Launcher) -> Config:
    """With the values that the launcher has decided. Others for those settings are refused."""
    decided = {
        "ranks": launcher.size,
        "backend": launcher.backend,
        "hosts": None,
        "rounds": 0,
        "reply_tokens": Config().reply_tokens,
        "eval_replies": None,  # which take a rank of their own
        "stall_seconds": Config().stall_seconds,  # nobody watches; a saved config holds the default
    }
    for field, value in decided.items():
        if config.given().get(field, value) != value:
            fix = "Leave it out" if value is None else f"Leave it out, or --set {field}={value}"
            raise refuse(field, getattr(config, field), f"under {launcher.name} it is not yours to set. {fix}")
    on_several_hosts = launcher.local_size < launcher.size
    if on_several_hosts and (config.link or config.intra_node_link):
        raise refuse("link", config.link or config.intra_node_link, "links are emulated on one machine only")
    threads = config.threads or machine.threads_for_each(launcher.local_size, machine.host_cores())
    settled = config.replace(ranks=launcher.size, backend=launcher.backend, threads=threads)
    if on_several_hosts and launcher.in_blocks and launcher.size % launcher.local_size == 0:
        return settled.replace(ranks_per_node=config.ranks_per_node or launcher.local_size)
    return settled


def run(config: Config, launcher: Launcher) -> StudyRecord | None:
    """Returns a study of the one run on rank 0, and None on the others."""
    plan = make_plan(settle(config, launcher), local=False)
    prepared = PreparedRun(plan.runs[0])
    c = prepared.config
    store.check_writable(user_path(c.output_dir or listing.ROOT))
    process.prepare(c.threads or 1)
    sys.stdout.flush()
    standard_output = os.dup(1)
    os.dup2(2, 1)  # Paddle and Gloo print to standard output, which is for the result

    from workbench.worker.rank import Rank  # which loads Paddle, and so must come after the settings

    scribe: _Scribe | None = None
    stop = threading.Event()

    def emit(event: protocol.Event) -> None:
        """Every rank has the same events, and none falls where the clock is running."""
        from_each_rank = rank.all_gather_bytes(wire.encode(event))
        if scribe:
            scribe.add([wire.decode_event(raw) for raw in from_each_rank])

    rank = Rank(c.backend, c.device, emit, stop)
    if not rank.engine or rank.engine.size != launcher.size:
        raise refuse("ranks", launcher.size, f"this MPI library did not join the ranks that {launcher.name} started")
    hosts = len(set(rank.all_gather_bytes(socket.gethostname().encode())))
    with contextlib.ExitStack() as stack:
        try:
            if c.save_steps:  # without it there is nothing to wait for: the steps are in the journal
                stack.enter_context(interrupts.ending_gently(stop.set))
            if rank.engine.rank == 0:
                scribe = _Scribe(plan, prepared, hosts)
                stack.enter_context(scribe.mark.kept(on_stop=stop.set if c.save_steps else _terminate))
            checkpoints = rank.all_gather_bytes(os.fsencode(scribe.recording.checkpoints) if scribe else b"")[0]
            job = prepared.training(Path(os.fsdecode(checkpoints)))
            if scribe:
                scribe.recording.collector.start = job.start
            emit(rank.run(job))
            result = scribe.end() if scribe else None
            rank.all_gather_bytes(b"")  # a rank that ended sooner would make the launcher end rank 0
        except Exception:
            traceback.print_exc()
            os._exit(1)  # a tidy exit would wait for the other ranks, and they for this one
    os.dup2(standard_output, 1)
    return result


def _terminate() -> None:
    """The launcher then ends the other ranks."""
    os.kill(os.getpid(), signal.SIGTERM)


class _Scribe:
    """Rank 0's second job: it keeps the study's folder, as a notebook would."""

    def __init__(self, plan: Plan, run: PreparedRun, hosts: int) -> None:
        self._run = run
        self._folder = folders.existing(plan, ablation=False) or folders.make(plan, ablation=False)
        self._failure: RunError | None = None
        self._hosts = hosts
        run_id = store.name_run(run.key(), uuid.uuid4().hex[:6])
        self._progress = Progress("training", runs=1, run_id=run_id, total=run.schedule.steps)
        self._manifest = manifest_for(plan, [run], self._folder, ablation=False, fresh=True)
        store.write_manifest(self._folder, self._manifest)
        listing.remember(self._folder)
        self.mark = Mark(self._folder, self._manifest.identities, self._progress)
        self.mark.write()  # so that nobody takes its journal for that of a dead process
        of_study = {"output_dir": str(self._folder), "rounds": 0}
        self.recording = Recording(
            run, run_id, self._folder, order=[time.time(), 0], of_study=of_study, on_step=self._count_step
        )
        self.recording.collector.one_clock = hosts == 1

    def _count_step(self, step: int, loss: float) -> None:
        self._progress.add_loss(step, loss)
        self._progress.done = step

    def add(self, events: list[protocol.Event]) -> None:
        if not self._failure:  # after which the ranks still end together
            try:
                self.recording.collector.add(events)
            except RunError as error:
                self._failure = error

    def end(self) -> StudyRecord:
        self.recording.close()
        was_stopped = self._progress.step < self._run.schedule.steps
        result = self.recording.end(self._failure or (StoppedError() if was_stopped else None))
        result.environment["hosts"] = self._hosts
        study = StudyRecord([result], folder=self._folder)
        try:
            self.recording.save(result)
            store.write_manifest(self._folder, self._manifest.ended_with([result]))
        except OSError as error:
            study.unsaved = folders.rescue(study, error)
            warnings.warn(study.unsaved, stacklevel=1)
        return study
