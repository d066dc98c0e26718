"""A rank that goes wrong fails its own run, by name, and no process is left behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing import connection
from pathlib import Path

import psutil
import pytest

import workbench as wb
from support import finished, until
from workbench import protocol, rules, wire
from workbench.errors import RunError
from workbench.parallel import dispatch
from workbench.runner import pool
from workbench.runner.experiment import Experiment
from workbench.runner.launch import Launch
from workbench.runner.plan import make_plan

pytestmark = pytest.mark.slow  # ranks must start afresh after each fault

FAULT = ""


def faulty(x, experts, weights, exchange):
    if exchange.rank == 1:
        exec(FAULT)
    return dispatch.alltoallv(x, experts, weights, exchange)


def plant(code, monkeypatch):
    monkeypatch.setitem(globals(), "FAULT", code)
    wb.register("dispatcher", faulty)


def gone(processes, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes):
                return True
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.02)
    return False


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise KeyError('no such thing')", "rank 1 raised KeyError: 'no such thing'"),
        ("import os; os.kill(os.getpid(), 9)", "rank 1 was killed"),
        ("import paddle; paddle.zeros([2**46])", "rank 1 ran out of memory"),
        ("import time; time.sleep(600)", "rank 1 stalled"),
    ],
)
def test_a_fault_fails_that_run_alone(code, cause, monkeypatch):
    plant(code, monkeypatch)
    finished(ranks=2, max_steps=1)  # start-up must not count as a stall
    base = wb.Config(ranks=2, max_steps=1, rounds=0)
    study = wb.ablate([base.replace(dispatch="faulty", stall_seconds=4), base])
    assert [run.status for run in study] == ["failed", "ok"]
    assert cause in study[0].error
    assert [run.status for run in wb.load(study.folder)] == ["failed", "ok"]


def test_a_rank_that_dies_in_a_timing_round_fails_its_run_and_the_others_keep_their_intervals():
    base = wb.Config(model="tiny-dense", max_steps=1, pairs_per_step=1, rounds=5, output_dir="study")
    plan, killed = make_plan(base, {"stall_seconds": [600, 601, 602]}), []

    def kill_the_baseline(experiment, changed):
        progress = experiment.progress
        if (progress.round, progress.current, changed) == (2, 0, False) and len(killed) < 2:
            killed.append(progress.done)
            if len(killed) == 2:  # after its first step
                os.kill(pool._pools[Launch.of(plan.runs[0].config)].hellos[0].pid, signal.SIGKILL)

    for study in (Experiment(plan, listener=kill_the_baseline).run(), wb.load("study")):
        assert [run.status for run in study] == ["failed", "ok", "ok"]
        assert "in timing round 2, rank 0 was killed" in study[0].error and len(study[0].steps) == 1
        assert (study.comparisons[2].baseline, study.comparisons[2].speedup.rounds) == (study[1], 5)
    again = Experiment(plan).run()
    assert again.runs == study.runs and [run.status for run in wb.load("study")] == ["ok"] * 3
    assert again.comparisons[2].baseline == again[0] and again.comparisons[2].speedup.rounds == 5


def test_a_non_finite_loss_names_its_step():
    run = wb.run(wb.Config(model="tiny-dense", learning_rate=1e30, max_grad_norm=0, max_steps=5))
    assert run.status == "failed"
    assert f"at step {len(run.steps)}" in run.error and len(run.steps) == 2
    assert run.to_dict()["steps"][0]["loss"] == pytest.approx(0.693, abs=1e-3)


def test_a_delay_on_rank_1_is_rank_0s_waiting(monkeypatch):
    plant("import time; time.sleep(0.15)", monkeypatch)  # in 4 layers, for reference and policy
    run = finished(ranks=2, dispatch="faulty", max_steps=1, pairs_per_step=2)
    phases = run.table("phases").set_index("rank")
    assert phases.loc[0, "waiting"] - phases.loc[1, "waiting"] > 0.6
    assert phases.loc[1, "reference"] > 0.6 > phases.loc[0, "communication"]
    totals = phases.drop(columns=["step", "hidden"]).sum(axis=1)
    assert totals.tolist() == pytest.approx([run.steps["seconds"][0]] * 2, rel=0.03)


def test_an_emulated_link_never_delivers_early():
    run = finished(ranks=2, link="200Mbit/s+1ms", max_steps=1, dispatch="allgather")
    assert run.basis == "emulated"
    assert run.steps["seconds"][0] > run.ledger.query("rank == 0")["bytes_sent"].sum() / 25e6


def test_stop_ends_the_ranks_and_an_ablation_continues_with_what_is_missing():
    base = wb.Config(ranks=2, max_steps=3, pairs_per_step=2, rounds=0, output_dir="study")
    plan, ranks = make_plan(base, {"dispatch": ["allgather", "alltoallv"]}), []

    def stop_in_the_second_run(experiment, _):
        if experiment.progress.done == 4 and not ranks:
            ranks.extend(psutil.Process().children(recursive=True))
            experiment.stop()

    stopped = Experiment(plan, listener=stop_in_the_second_run).run()
    assert [run.status for run in stopped] == ["ok", "stopped"]
    assert len(ranks) >= 2 and gone(ranks, 2)
    resumed = wb.ablate(base, dispatch=["allgather", "alltoallv"])
    assert resumed[0].id == stopped[0].id and resumed[1].status == "ok"
    assert wb.load("study").runs == resumed.runs


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_no_rank_outlives_its_notebook(how):
    script = (
        "import workbench as wb; from workbench.runner.experiment import *; from workbench.runner.plan import *\n"
        "plan = make_plan(wb.Config(ranks=2, max_steps=9999))\n"
        "Experiment(plan, listener=lambda e, _: e.progress.done == 1 and print(flush=True)).run()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as notebook:
        notebook.stdout.readline()
        ranks = psutil.Process(notebook.pid).children(recursive=True)
        notebook.send_signal(how)
    assert len(ranks) >= 2 and gone(ranks, 5)


def test_idle_workers_sleep_and_are_replaced_if_they_die():
    wb.shutdown()
    finished(ranks=2, max_steps=1)
    (warm,) = pool._pools.values()
    ranks = [psutil.Process(hello.pid) for hello in warm.hellos.values()]
    before = sum(sum(rank.cpu_times()[:2]) for rank in ranks)
    threading.Event().wait(1)
    assert sum(sum(rank.cpu_times()[:2]) for rank in ranks) - before < 0.1
    os.kill(ranks[0].pid, signal.SIGKILL)
    assert connection.wait(list(warm._connections), 5)  # its line closes a moment after it is seen to be dead
    assert finished(ranks=2, max_steps=1).status == "ok"


def test_ranks_that_are_ended_leave_no_files():
    """Each would hold a few MB of /dev/shm until a reboot, and a container has 64."""

    def file_of_a_new_launcher():
        """None if another test has started one meanwhile."""
        wb.shutdown()
        before = set(Path("/tmp").glob("hydra_*"))
        finished(ranks=2, max_steps=1)
        new, *others = set(Path("/tmp").glob("hydra_*")) - before
        return None if others else new

    launcher = until(file_of_a_new_launcher)
    (warm,) = pool._pools.values()
    shared = [m.path for m in psutil.Process(warm.hellos[0].pid).memory_maps() if "mpich_shm" in m.path]
    assert shared
    wb.shutdown()
    assert [path for path in [*shared, launcher] if Path(path).exists()] == []


def test_the_notebook_never_loads_paddle():
    script = "import sys, workbench as wb; wb.run(wb.Config(max_steps=1)); sys.exit('paddle' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_stall_is_noticed_among_ranks_whose_pulses_leave_no_pause(monkeypatch):
    """Hundreds of ranks pulse between any two ticks. Here one does, against a very long tick."""
    monkeypatch.setattr(pool, "TICK_SECONDS", 60)
    ours, theirs = connection.Pipe()
    ranks = pool.Pool(Launch.of(rules.resolve(wb.Config()).config))
    ranks._connections = {ours: 0}
    ended = threading.Event()

    def pulse_for_a_while():
        for _ in range(2000):
            theirs.send_bytes(wire.encode(protocol.Pulse()))
            if ended.wait(0.01):
                break
        theirs.close()

    rank = threading.Thread(target=pulse_for_a_while)
    rank.start()
    try:
        with pytest.raises(RunError, match="rank 0 stalled"):
            list(ranks.run(protocol.Stop(), 0.1, threading.Event(), lambda: False))
    finally:
        ended.set()
        rank.join()
