"""Closing a widget ends its work, and Stop cancels work that is still waiting for the ranks."""

import contextlib
import subprocess
import sys
import threading

import psutil
import pytest

import workbench as wb
from support import until
from workbench.runner import pool
from workbench.ui import DispatchSweep, KernelSweep
from workbench.ui.background import RunBar

pytestmark = pytest.mark.filterwarnings(
    "error::pytest.PytestUnhandledThreadExceptionWarning", "error::pytest.PytestUnraisableExceptionWarning"
)

ENDLESS = wb.Config(model_overrides={"num_hidden_layers": 1}, pairs_per_step=2, max_steps=10**5, rounds=0)
PATIENCE = 120  # seconds, for ranks to start on a busy machine


def steps_of(bench):
    return bench._bar.experiment.progress.done if bench._bar.experiment else 0


def ranks_at_work():
    """The processes of the pool that was used last, once all have started."""
    until(lambda: any(len(last.hellos) == last.launch.ranks for last in list(pool._pools.values())[-1:]))
    last = list(pool._pools.values())[-1]
    return [psutil.Process(hello.pid) for hello in last.hellos.values()]


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def no_traceback(capfd):
    """From the test, or from any thread that it leaves behind."""
    before = set(threading.enumerate())
    yield
    until(lambda: set(threading.enumerate()) <= before)
    assert "Traceback" not in capfd.readouterr().err


@pytest.fixture
def training(no_traceback):
    """Makes a workbench whose study has taken a step, and would go on for hours."""
    made = []

    def bench(**changes):
        made.append(wb.Workbench(ENDLESS.replace(**changes)).run())
        until(lambda: steps_of(made[-1]) or not made[-1].running)
        assert made[-1].running, made[-1]._bar.error.value
        return made[-1]

    yield bench
    for each in made:
        each.close()


def test_closing_the_workbench_stops_its_study(training):
    bench = training(ranks=2)
    ranks = ranks_at_work()
    bench.close()
    (run,) = bench.wait(PATIENCE)
    assert run.status == "stopped" and wb.load(bench.study.folder).runs == [run]
    until(lambda: not any(map(is_alive, ranks)))
    assert len(ranks) == 2 and "bench-error" not in bench.results._body.value


@pytest.mark.slow
def test_closing_the_workbench_saves_the_checkpoint_that_stop_would(training):
    bench = training(save_steps=10**4)
    bench.close()
    bench.close()
    (run,) = bench.wait(PATIENCE)
    assert run.status == "stopped"
    assert [path.name for path in bench.study.folder.glob("checkpoints/*/step-*")] == [f"step-{len(run.steps)}"]


def test_closing_after_stop_is_not_a_second_press():
    presses = []
    checkpoint_written = threading.Event()
    bar = RunBar(lambda _: checkpoint_written.wait(PATIENCE) and "saved", on_stop=lambda: presses.append("stop"))
    bar.run()
    bar.stop()
    bar.close()
    checkpoint_written.set()
    bar.wait(PATIENCE)
    assert presses == ["stop"]


def slow_dispatch_sweep():
    tool = DispatchSweep()
    tool.axes["link"].value = "1Mbit/s+50us"
    return tool


def slow_kernel_sweep():
    tool = KernelSweep()
    tool.tokens.value = ", ".join(map(str, range(512, 1024)))
    return tool


@pytest.mark.slow
@pytest.mark.parametrize("make", [slow_dispatch_sweep, slow_kernel_sweep])
def test_closing_a_sweep_stops_it(make, no_traceback):
    wb.shutdown()
    tool = make().run()
    until(lambda: "Starting" not in tool._bar.status.value)
    ranks = ranks_at_work()
    with pytest.raises(TimeoutError):
        tool.wait(0.5)  # by then it is in the middle of a job
    tool.close()
    tool.wait(PATIENCE)
    assert "Stopped" in tool._bar.status.value and "bench-error" not in tool._output.value
    until(lambda: not any(map(is_alive, ranks)))


@pytest.mark.slow
def test_stop_and_close_cancel_what_is_queued_and_leave_the_running_study_alone(training):
    bench = training()
    ranks = ranks_at_work()
    for make in (DispatchSweep, KernelSweep, lambda: wb.Workbench(ENDLESS.replace(seed=1))):
        for cancel in (lambda widget: widget._bar.stop_button.click(), lambda widget: widget.close()):
            queued = make().run()
            with pytest.raises(TimeoutError):
                queued.wait(0.5)
            cancel(queued)
            assert not queued.wait(10)  # no result, and long before the study would have made way
            assert "Stopped" in queued._bar.status.value and not queued._bar.run_button.disabled
    steps = steps_of(bench)
    until(lambda: steps_of(bench) > steps)
    assert bench.running and all(map(is_alive, ranks))


def test_widgets_that_are_refused_or_left_open_go_without_a_word():
    script = """import contextlib, gc, workbench as wb
left_open = [wb.Workbench(), wb.ui.DispatchSweep(), wb.ui.KernelSweep(), wb.ui.Forecast()]
for kind in map(type, left_open):
    with contextlib.suppress(TypeError):
        kind(1, 2, 3)
gc.collect()"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
