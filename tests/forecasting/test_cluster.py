"""A profile from what a team's cluster measured, and a real run beside its forecast."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import workbench as wb
from clusters import SIZES, megatron_log, nccl_output
from importing import samples
from support import finished
from workbench.forecasting.hardware import load_hardware
from workbench.forecasting.nccl_tests import read_tests

OPS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
}
DENSE = wb.Config(model="Llama-3-8B", dtype="bfloat16", ranks=16, pairs_per_step=64, sharding="stage1", micro_batches=4)


def slow(sent):
    return 2e-5 + sent / 5e10


def saved(name, text):
    Path(name).write_text(text)
    return name


def seconds(config, hardware):
    return wb.forecast(config, hardware=hardware)[0].steps["seconds"][0]


@pytest.mark.parametrize("style", ["old", "new", "named"])
def test_each_table_is_told_by_its_shape_among_other_lines(style):
    text = "".join(nccl_output(op, slow, style=style) for op in ["broadcast", *OPS])
    noisy = "".join(
        f"[1,0]<stdout>:{line}\r\nn0:70:70 [0] NCCL INFO Ring 00 : 3 -> 0\r\n" for line in text.splitlines()
    )
    for own in (text, noisy):
        tests = read_tests(own, "out.txt")
        assert [test.op for test in tests] == [None, *OPS.values()]
        for test in tests[1:]:
            assert (test.ranks, test.hosts, len(test.sent)) == (8, 1, len(SIZES))
            assert test.seconds == pytest.approx([slow(sent) for sent in test.sent], abs=1e-8)


def test_a_command_line_names_an_unchecked_table():
    text = "".join(f"$ mpirun {op}_perf -b 8\n" + nccl_output(op, slow, checked=False) for op in OPS)
    assert [test.op for test in read_tests(text, "out.txt")] == list(OPS.values())


def test_one_host_gives_those_curves_and_the_gpu_the_rest(capsys):
    text = nccl_output("all_reduce", slow, device="A100-SXM4-40GB") + nccl_output(
        "broadcast", slow, device="A100-SXM4-40GB"
    )
    cut = text.index("float", text.index("float") + 1) + len("float  sum")
    profile = wb.calibrate(saved("ours.log", text[:cut] + "\n" + text[cut:].partition("\n")[2]))
    a100 = load_hardware("a100")
    curve = profile.collectives["all_reduce"][8]
    assert (curve.latency, curve.bandwidth) == pytest.approx((2e-5, 5e10), rel=1e-3)
    assert profile.collectives["all_gather"] == a100.collectives["all_gather"] and profile.rates == a100.rates
    assert profile.memory_bytes == pytest.approx(40 * 2**30, rel=0.02) and load_hardware("ours") == profile
    said = capsys.readouterr().out
    assert "1 table of a collective" in said and "1 row cut off" in said


def test_several_hosts_give_the_network():
    """A ring leaves a node once, and its 8 GPUs share that load: 40 GB/s on the ring is 5 GB/s for each."""
    ring = saved("ring.log", nccl_output("all_gather", lambda sent: 1e-4 + sent / 4e10, ranks=16, hosts=2))
    assert wb.calibrate(ring).network.bandwidth == pytest.approx(5e9, rel=0.05)
    # An all-reduce between two nodes sends the array across once: 8/15 of what the ledger counts.
    summed = saved("sum.log", nccl_output("all_reduce", lambda sent: 1e-4 + sent * 8 / 15 / 4e10, ranks=16, hosts=2))
    assert wb.calibrate(summed).network.bandwidth == pytest.approx(5e9, rel=0.05)
    direct = saved("direct.log", nccl_output("alltoall", lambda sent: 5e-5 + sent * 8 / 15 / 5e9, ranks=16, hosts=2))
    profile = wb.calibrate([ring, direct])
    assert profile.name == "cluster" and profile.network.bandwidth == pytest.approx(5e9, rel=0.05)
    assert seconds(DENSE, "cluster") > 1.3 * seconds(DENSE, "h100")


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([nccl_output("broadcast", slow)], "time no all-reduce"),
        ([nccl_output("all_reduce", slow, sizes=[])], "no timing"),
        ([nccl_output("all_reduce", slow, ranks=1)], "fewer than two"),
        (
            [nccl_output("all_reduce", slow, device=name) for name in ("A100-SXM4-80GB", "NVIDIA H200")],
            "different GPUs",
        ),
        (["Dear all,\nthe cluster is down.\n"], "0.log: expected a CSV"),
    ],
)
def test_bad_output(texts, message):
    with pytest.raises(wb.InputError, match=message):
        wb.calibrate([saved(f"{n}.log", text) for n, text in enumerate(texts)])


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 2000), st.integers(0, 300), st.text("0123456789.e- #\nN/A", max_size=20))
def test_damaged_output_gives_a_profile_or_an_input_error(start, length, filling):
    text = nccl_output("all_gather", slow, ranks=4)
    with contextlib.suppress(wb.InputError):
        profile = wb.calibrate(saved("damaged.log", text[:start] + filling + text[start + length :]), say=len)
        assert load_hardware("damaged") == profile


def test_a_run_anchors_the_forecasts_of_other_layouts(workbench):
    theirs = load_hardware("h100").slowed(1.5)
    run = wb.import_run(megatron_log("first.log", seconds(DENSE, theirs)), DENSE, output_dir="real")
    profile = wb.calibrate(runs=run, name="ours")
    other = DENSE.replace(tensor_parallel_degree=2, sharding="stage3", recompute=True)
    assert seconds(other, "ours") == pytest.approx(seconds(other, theirs), rel=1e-4)
    assert profile.collectives == theirs.collectives and profile.spread == theirs.spread
    workbench("calibrate", "--runs", "real", "--name", "again")
    assert load_hardware("again").rates == profile.rates


def test_runs_that_disagree_widen_the_range():
    forecast = seconds(DENSE, "h100")
    runs = [wb.import_run(megatron_log(f"{factor}.log", factor * forecast), DENSE) for factor in (1, 4)]
    profile = wb.calibrate(runs=runs)
    assert profile.spread.dense == 2 and seconds(DENSE, profile) == pytest.approx(2 * forecast, rel=1e-4)


def test_runs_that_cannot_anchor():
    cases = {
        "does not say what was run": wb.import_run(megatron_log("bare.log", 1)),
        "is a forecast": wb.forecast(DENSE),
        "ran on a cpu": wb.import_run(megatron_log("cpu.log", 1), DENSE.replace(device="cpu")),
        "no step after warm-up": wb.import_run(megatron_log("short.log", 1, steps=1), DENSE),
        "expected a Run": "bare.log",
    }
    for message, runs in cases.items():
        with pytest.raises(wb.InputError, match=message):
            wb.calibrate(runs=runs)


@pytest.mark.slow
def test_the_panel_sets_a_log_against_its_own_forecast():
    run = wb.import_run(megatron_log("first.log", 1.5 * seconds(DENSE, "h100")), DENSE)
    others = wb.forecast(DENSE.replace(recompute=True))
    assert not wb.plots.forecast_gap.applies(others + run)
    study = wb.forecast(run) + others + run
    data = wb.plots.forecast_gap.data(study).set_index("figure")
    assert data.loc["step time", "ratio"] == pytest.approx(1.5, rel=1e-4)
    assert data.drop("step time")["real"].isna().all() and (data["modelled"] > 0).all()
    assert "not recorded" in " ".join(text.get_text() for text in wb.plots.forecast_gap(study).axes[0].texts)
    assert "first (imported) took 1.50× its forecast on h100, outside the range." in study.findings()
    assert 'alt="Real against forecast.' in study.report().read_text()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", ["paddlenlp", "paddleformers"])
def test_a_run_of_a_launch_file_is_set_against_the_forecast_that_chose_it(target):
    base = wb.Config(model="qwen2-7b", pairs_per_step=32, max_seq_len=2048, dtype="bfloat16")
    layout = wb.best_layout(base, 8, target=target)
    launch = wb.write_launch_file(layout.config, "launch", target)
    run = wb.import_run(samples.written("train.log", samples.paddle_log([1.0] * 12)), launch.path)
    assert run.config["use_fused_head_and_loss_fn"] == (target == "paddleformers")
    assert wb.plots.forecast_gap.applies(wb.forecast(layout.config) + run)
    assert not wb.plots.forecast_gap.applies(wb.forecast(layout.config.replace(max_seq_len=1024)) + run)
    with pytest.raises(wb.InputError, match=r"a layout's \.config"):
        wb.write_launch_file(layout, "launch", target)


def test_the_panel_takes_a_run_of_our_own():
    run = finished(ranks=2, max_steps=4, record_routing=True, dispatch="allgather")
    data = wb.plots.forecast_gap.data(wb.forecast(run) + run).set_index("figure")
    assert data["real"].notna().all() and data.loc["sent a step", "ratio"] == pytest.approx(1, abs=0.1)
