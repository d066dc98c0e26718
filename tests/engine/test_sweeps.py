import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import workbench as wb
from support import finished
from workbench.catalog import registry
from workbench.catalog.kernels import KERNEL_OF_TOGGLE
from workbench.errors import StoppedError
from workbench.results.statistics import Speedup
from workbench.runner import pool
from workbench.sweeps.result import gather
from workbench.sweeps.routing import drawn_routing
from workbench.ui import DispatchSweep

SMALL = {"hidden": 32, "expert_width": 16, "rounds": 5}


def test_counted_bytes_follow_the_formula_and_cross_at_top_k_equal_to_ranks():
    sweep = wb.sweep_dispatch(**SMALL, top_k=[1, 4], tokens=600)
    counted, formula = (
        sweep.table.pivot(index="top_k", columns="dispatch", values=v) for v in ("bytes_sent", "formula_bytes")
    )
    exact = ["allgather", "alltoallv", "alltoallv_dedup"]
    np.testing.assert_allclose(counted[exact], formula[exact], rtol=0.03)
    np.testing.assert_allclose(counted["alltoallv"] / counted["allgather"], [0.5, 2], rtol=0.03)
    assert (counted["alltoall_padded"] > formula["alltoall_padded"]).all()
    assert len(sweep.figure().axes) == 2


@pytest.mark.slow
def test_sweeps_have_intervals_and_verdicts():
    slow = {"top_k": 4, "tokens": 64, "link": "10Mbit/s", "backward": False}
    _, twice_the_bytes = wb.sweep_dispatch(**SMALL, **slow, dispatch=["allgather", "alltoallv"]).table.itertuples()
    (kernel,) = wb.sweep_kernels(kernels="rms_norm", widths="tiny", tokens=2048, rounds=8).table.itertuples()
    assert (twice_the_bytes.verdict, kernel.verdict) == ("slower", "faster")
    assert all(row.speedup_low < row.speedup < row.speedup_high for row in (twice_the_bytes, kernel))


def test_forward_only_sends_half_and_skew_costs_padding():
    padded = {**SMALL, "top_k": 2, "dispatch": "alltoall_padded"}
    both, forward, skewed = (
        wb.sweep_dispatch(**padded, **change).table.iloc[0]
        for change in ({}, {"backward": False}, {"routing": "skewed"})
    )
    assert both["bytes_sent"] == 2 * forward["bytes_sent"]
    assert skewed["padding"] > 3 * both["padding"]
    assert (np.diff(np.sort(drawn_routing((50,), 8, 4, 2.0)), axis=1) > 0).all()


@pytest.mark.parametrize(
    "start",
    [
        lambda stop: wb.sweep_dispatch(**SMALL, stop=stop),
        lambda stop: wb.sweep_kernels(widths="tiny", stop=stop),
        lambda stop: wb.calibrate(stop=stop),
    ],
    ids=["dispatch", "kernels", "calibrate"],
)
def test_stop_cancels_work_that_is_queued_behind_other_work(start, monkeypatch):
    monkeypatch.setattr(pool, "pool_for", lambda _: pytest.fail("ranks were asked for"))
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread, pool.lock:  # as a running study holds it
        queued = thread.submit(start, stop)
        assert not wait([queued], 0.3).done
        stop.set()
        assert isinstance(queued.exception(30), StoppedError)


@pytest.mark.slow
def test_a_stopped_sweep_keeps_what_it_measured():
    stop = threading.Event()
    sweep = wb.sweep_dispatch(
        **SMALL,
        top_k=[1, 2],
        tokens=8,
        dispatch="alltoallv",
        stop=stop,
        say=lambda text: "2 of 2" in text and stop.set(),
    )
    assert sweep.table["top_k"].tolist() == [1] and sweep.about["unfinished"] == "it was stopped"
    assert any("UNFINISHED" in text.get_text() for text in sweep.figure().texts)


@pytest.mark.parametrize(
    ("error", "cause"), [(wb.RunError("rank 1 stalled"), "rank 1 stalled"), (KeyboardInterrupt(), "it was stopped")]
)
def test_a_sweep_that_breaks_off_warns_and_keeps_its_rows(error, cause):
    def rows(count):
        def measure(found):
            found += [{"speedup": Speedup(1.0)} for _ in range(count)]
            raise error

        return measure

    with pytest.warns(UserWarning, match=f"unfinished: {cause}"):
        assert len(gather("kernels", rows(2), {}, 0.05).table) == 2
    with pytest.raises(type(error)):
        gather("kernels", rows(0), {}, 0.05)


def test_replay_counts_the_last_recordings_tokens():
    finished(ranks=2, record_routing=True, max_steps=1, pairs_per_step=1, seed=1, output_dir="recorded")
    run = finished(ranks=2, record_routing=True, max_steps=1, output_dir="recorded")
    row = wb.sweep_dispatch(
        routing=run.config["output_dir"], dispatch="alltoallv", tokens=100, backward=False
    ).table.iloc[0]
    routing = run.arrays["routing"]
    away = [(routing[routing[:, 2] == n][:200, 3:] // 12 != np.arange(200)[:, None] // 100).sum() for n in range(4)]
    assert row["bytes_sent"] == pytest.approx(np.mean(away) / 2 * 2 * 128 * 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skew": 2}, "skew=2"), ({"ranks": 5}, "must divide"), ({"tokens": 0}, "tokens=0"),
        ({"routing": "even"}, "routing='even'"),
        ({"dispatch": "allgather", "capacity_factor": 1}, "none of these"), ({"dispatch": []}, "at least one"),
        ({"hidden": 65536, "experts": 256, "expert_width": 65536}, "the experts need at least"),
    ],
)  # fmt: skip
def test_bad_sweeps_are_refused(options, message):
    with pytest.raises(wb.InputError, match=message):
        wb.sweep_dispatch(**options)


def test_the_dispatch_widget_runs_what_its_controls_say():
    tool = DispatchSweep()
    tool.axes["top_k"].value, tool.axes["tokens"].value, tool.routing.label, tool.skew.value = (
        "1",
        "16, 32",
        "skewed",
        1.5,
    )
    sweep = tool.run().wait()
    assert sweep.about["routing"] == "skewed (1.5)"
    ticked = [tick.description for tick in tool.dispatchers.children if tick.value]
    assert {"allgather", "alltoallv"} <= set(ticked)
    assert sweep.table[["tokens", "dispatch"]].values.tolist() == [[n, name] for n in (16, 32) for name in ticked]


def test_a_closed_dispatch_widget_stops_listening_for_new_dispatchers():
    before = list(registry.listeners)
    tool = DispatchSweep()
    assert registry.listeners != before
    tool.close()
    tool.close()
    assert registry.listeners == before


@pytest.mark.slow
def test_every_kernel_is_compared_with_its_twin():
    sweep = wb.sweep_kernels(widths="tiny", tokens=40, rounds=1)
    assert sweep.table["kernel"].tolist() == list(KERNEL_OF_TOGGLE.values())
    assert (sweep.table["error"] < 1e-4).all() and (sweep.table["error"] > 0).any()
    assert len(sweep.figure().axes) == 3
