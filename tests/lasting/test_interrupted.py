"""However a run ends, its steps are kept; and it goes on from its checkpoint as if nothing had happened."""

import contextlib
import gc
import json
import shutil
import signal
import struct
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from support import until
from workbench.results import activity, journal
from workbench.runner import experiment as experiments
from workbench.runner.experiment import Experiment
from workbench.runner.launch import mpiexec
from workbench.runner.plan import make_plan
from workbench.weights.checkpoints import Checkpoint

BASE = wb.Config(
    model_overrides={"num_hidden_layers": 1}, pairs_per_step=2, max_steps=9, warmup_steps=2, save_steps=3, rounds=0,
    eval_data=0.01, eval_steps=3, record_routing=True, output_dir="study",
)  # fmt: skip


class Killed(BaseException):
    """Nothing handles it, so the folder is left as a kill leaves it."""


def interrupted(config, step, how):
    """Returns the numbers of the steps that were taken."""
    taken = []

    def listen(experiment, _):
        if experiment.progress.step and experiment.progress.step not in taken:
            taken.append(experiment.progress.step)
            if taken[-1] == step and how == "kill":
                raise Killed
            if taken[-1] == step:
                experiment.stop()

    with contextlib.suppress(Killed):
        Experiment(make_plan(config), listener=listen).run()
    return taken


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return wb.run(BASE.replace(ranks=2, output_dir=tmp_path_factory.mktemp("whole")))


def assert_same_record(run, whole):
    """Bit for bit, but for the clock, and for the bytes that saving, restoring and filling a cache took."""
    assert (run.status, run.parameters, run.arrays.keys()) == ("ok", whole.parameters, whole.arrays.keys())
    for name, array in whole.arrays.items():
        np.testing.assert_array_equal(run.arrays[name], array, name)
    for name in ("steps", "evaluation", "held_out", "pairs", "extremes", "ledger"):
        ours, theirs = (one.table(name).drop(columns=["seconds", "warm_up"], errors="ignore") for one in (run, whole))
        if name == "ledger":
            ours, theirs = (
                table.query("during in ['step', 'evaluation']").reset_index(drop=True) for table in (ours, theirs)
            )
        assert len(theirs) and ours.equals(theirs), name


@pytest.mark.slow
def test_a_run_that_is_killed_and_stopped_again_and_again_is_the_uninterrupted_run(whole):
    config = BASE.replace(ranks=2)
    assert interrupted(config, 5, "kill") == [1, 2, 3, 4, 5]
    (killed,) = wb.load("study")
    assert (killed.status, killed.steps["loss"].tolist()) == ("stopped", whole.steps["loss"][:5].tolist())
    assert wb.list_studies()["status"].tolist() == ["stopped"]

    taken = interrupted(config, 4, "stop")  # the ranks may be a step further by then
    assert taken == list(range(4, taken[-1] + 1)) and taken[-1] < 9
    assert interrupted(config, None, None) == list(range(taken[-1] + 1, 10))
    (run,) = wb.load("study")
    assert run.id == killed.id and not list(Path("study").glob("*.journal"))
    assert_same_record(run, whole)
    assert run.steps.query("warm_up")["step"].tolist() == [1, 4, taken[-1] + 1]


@pytest.mark.slow
def test_a_checkpoint_that_is_damaged_or_ahead_of_the_record_is_passed_over(whole):
    config = BASE.replace(ranks=2)
    interrupted(config, 7, "kill")
    (saved,) = Path("study/checkpoints").iterdir()
    (saved / "step-6" / "rank-0.safetensors").write_text("damaged")
    shutil.copytree(
        Path(whole.config["output_dir"]) / "checkpoints" / whole.id / "step-9", saved / "step-9", dirs_exist_ok=True
    )
    assert interrupted(config, None, None) == [4, 5, 6, 7, 8, 9]
    assert_same_record(wb.load("study")[0], whole)
    assert Checkpoint.find(saved / "step-6").manifest.step == 6


def test_a_run_that_is_killed_in_its_last_evaluation_takes_no_step_again(monkeypatch):
    config = BASE.replace(max_steps=3)
    append = journal.Journal.append

    def die_at_the_evaluation(written, entry, **options):
        if "evaluation" in entry.tables:
            raise Killed
        return append(written, entry, **options)

    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "append", die_at_the_evaluation)
        assert interrupted(config, None, None) == [1, 2, 3]
    assert interrupted(config, None, None) == []
    (run,) = wb.load("study")
    assert (run.status, run.table("evaluation")["step"].tolist(), len(run.table("timeline")) > 0) == ("ok", [3], True)


@pytest.mark.slow
@pytest.mark.parametrize(("save_steps", "seconds", "goes_on"), [(None, 0, True), (None, 1e9, False), (0, 0, False)])
def test_stop_saves_a_long_run_unasked_until_it_has_finished(save_steps, seconds, goes_on, monkeypatch):
    monkeypatch.setattr(experiments, "WORTH_SAVING_SECONDS", seconds)
    config = BASE.replace(save_steps=save_steps, max_steps=30)
    stopped_at = interrupted(config, 2, "stop")[-1]
    assert interrupted(config, None, None)[0] == (stopped_at + 1 if goes_on else 1)
    assert wb.load("study")[0].steps["step"].tolist() == list(range(1, 31))
    assert not list(Path("study").glob("checkpoints/*"))


def test_a_journal_that_is_cut_anywhere_gives_the_steps_before_the_cut():
    interrupted(BASE.replace(save_steps=None), 4, "kill")
    (path,) = Path("study").glob("*.journal")
    written = path.read_bytes()
    losses = wb.load("study")[0].steps["loss"].tolist()
    lengths = set()
    for cut in range(written.index(b"\n") + 1, len(written), len(written) // 40):
        for tail in (b"", b"\0" * 100 + b"\n"):
            path.write_bytes(written[:cut] + tail)
            kept = journal.read(path).steps["loss"].tolist()
            assert kept == losses[: len(kept)]
            lengths.add(len(kept))
    assert len(losses) == 4 and len(lengths) > 2


@pytest.mark.slow
def test_a_run_of_the_same_settings_that_finished_earlier_does_not_hide_a_stopped_one():
    config = BASE.replace(max_steps=6, eval_data=None, eval_steps=None)
    (first,) = wb.ablate(config)

    def stop(experiment, _):
        if experiment.progress.step == 1:
            raise Killed

    with pytest.raises(Killed):
        Experiment(make_plan(config), fresh=True, listener=stop).run()
    assert [run.status for run in wb.load("study")] == ["ok", "stopped"]
    (again,) = wb.resume("study")  # which goes on with the study that was run afresh
    assert again.status == "ok" and again != first


@pytest.mark.slow
def test_the_notebook_keeps_nothing_of_a_step():
    """Counted allocations, not a clock. The tables of these 40 steps are over 1 MB as rows."""
    held = {}

    def weigh(experiment, _):
        if experiment.progress.step in (20, 60):
            gc.collect()
            held.setdefault(experiment.progress.step, tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        config = BASE.replace(ranks=2, max_steps=61, save_steps=None, eval_data=None, eval_steps=None)
        Experiment(make_plan(config), listener=weigh).run()
    finally:
        tracemalloc.stop()
    assert held[60] - held[20] < 100_000


def steps_so_far():
    return max((found.progress.step for found in activity.running(Path("study"))), default=0)


def command(*launcher, **settings):
    Path("config.json").write_text(json.dumps(BASE.replace(max_steps=10**4, **settings).given()))
    return [*launcher, sys.executable, "-m", "workbench", "run", "config.json"]


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGHUP, signal.SIGHUP], [signal.SIGKILL]])
def test_a_signal_keeps_the_steps_and_a_gentle_one_saves_a_checkpoint(signals):
    with subprocess.Popen(command(save_steps=10**3)) as process:
        seen = until(steps_so_far)
        for number in signals:
            process.send_signal(number)
            time.sleep(0.005)
    assert process.returncode == -signals[0]
    (run,) = wb.load("study")
    assert run.status == "stopped" and len(run.steps) >= seen
    saved = [path.name for path in Path("study").glob("checkpoints/*/step-*")]
    assert saved == ([] if signals == [signal.SIGKILL] else [f"step-{len(run.steps)}"])


@pytest.mark.slow
@pytest.mark.parametrize("save_steps", [None, 10**3])
def test_a_run_under_another_launcher_is_written_as_it_goes_and_can_be_stopped(save_steps):
    with subprocess.Popen(command(mpiexec(), "-n", "2", save_steps=save_steps)):
        seen = until(steps_so_far)
        (run,) = wb.stop("study")
    assert run.status == "stopped" and len(run.steps) >= seen
    assert len(list(Path("study").glob("checkpoints/*/step-*"))) == bool(save_steps)


def logged_by_tensorboard(folder, tag):
    from tensorboardX.proto.event_pb2 import Event

    (path,) = folder.iterdir()
    with path.open("rb") as file:
        while header := file.read(12):  # a record's length and its checksum
            event = Event.FromString(file.read(struct.unpack("<QI", header)[0]))
            file.read(4)
            yield from ((event.step, value.simple_value) for value in event.summary.value if value.tag == tag)


def logged_by_visualdl(folder, tag):
    from visualdl import LogReader

    (path,) = folder.iterdir()
    return [(point.id, point.value) for point in LogReader(file_path=str(path)).get_data("scalar", tag)]


@pytest.mark.slow
@pytest.mark.parametrize(("viewer", "read"), [("tensorboard", logged_by_tensorboard), ("visualdl", logged_by_visualdl)])
def test_a_viewer_gets_each_step_of_a_continued_run_once(viewer, read):
    config = BASE.replace(max_steps=6, report_to=viewer)
    interrupted(config, 5, "kill")
    (run,) = wb.ablate(config)
    (folder,) = Path("study/logs").iterdir()
    for tag, table in (("train/loss", run.steps), ("eval/loss", run.table("evaluation"))):
        steps, values = zip(*read(folder, tag), strict=True)
        assert list(steps) == table["step"].tolist() and values == pytest.approx(table["loss"].tolist())
