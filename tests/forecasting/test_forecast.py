"""The forecast against closed forms, and as a user meets it."""

import json
import math
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import workbench as wb
from support import CASES, finished
from workbench.catalog.families import SHAPES
from workbench.cli import app
from workbench.forecasting import search
from workbench.forecasting.hardware import COLLECTIVES, Curve, load_hardware
from workbench.forecasting.scenario import Scenario
from workbench.parallel.schedule import one_forward_one_backward
from workbench.results.reproduce import python_source

MOE = wb.Config(model="Qwen3-30B-A3B", dtype="bfloat16", ranks=16, pairs_per_step=64)
DENSE = wb.Config(model="Llama-3-8B", dtype="bfloat16", ranks=8, pairs_per_step=64)
LENGTHS = (513, 256, 256)  # 1,024 tokens, since the prompt's last one leads each reply


def one(base, hardware="h100", lengths=LENGTHS, routing=None, **changes):
    (run,) = wb.forecast(base.replace(**changes), hardware=hardware, lengths=lengths, routing=routing)
    return run


def seconds(run):
    return run.steps["seconds"][0]


def sent(run, *purposes, passes=("reference", "forward", "backward", "recompute", "other")):
    return run.comm.query("purpose in @purposes and `pass` in @passes")["bytes_sent"].sum()


BILLIONS = {
    "Llama-3-8B": 8.03, "Qwen2-7B": 7.62, "Mixtral-8x7B": 46.7,
    "Qwen3-30B-A3B": 30.5, "Qwen3-235B-A22B": 235, "ERNIE-4.5-21B-A3B": 21.83,
}  # fmt: skip


@pytest.mark.parametrize("name", BILLIONS)
def test_shapes_have_their_published_size(name):
    assert one(wb.Config(model=name)).forecast["parameters"] == pytest.approx(BILLIONS[name] * 1e9, rel=0.002)


@pytest.mark.parametrize("name", SHAPES)
def test_the_ranks_together_hold_the_whole_model(name):
    run = one(wb.Config(model=name))
    assert run.forecast["memory_bytes"]["weights"] == 4 * run.forecast["parameters"]


def test_dispatch_volumes_under_uniform_routing():
    ranks, top_k, elements = 16, 8, 4 * 1024 * 2048
    reached = ranks * (1 - math.comb(120, 8) / math.comb(128, 8))
    copies = {"allgather": ranks, "alltoallv": top_k, "alltoallv_dedup": reached, "alltoall_padded": 1.5 * top_k}
    for dispatch, each in copies.items():
        run = one(MOE, dispatch=dispatch, capacity_factor=1.5 if "padded" in dispatch else None)
        one_pass = 2 * each * elements * (ranks - 1) * 48 * 2
        assert sent(run, "dispatch", "combine") == pytest.approx(3 * one_pass, rel=1e-6)
        assert run.forecast["bytes_between_nodes"]["dispatch"] == pytest.approx(sent(run, "dispatch") * 8 / 15)


def test_an_emulated_link_costs_its_bytes_and_overlap_hides_them():
    base = wb.Config(ranks=2, dispatch="allgather", link="1Gbit/s")
    run = one(base)
    assert run.table("calls").query("rank == 0")[["exposed", "hidden"]].sum().sum() == pytest.approx(
        run.comm.query("rank == 0")["bytes_sent"].sum() / 125e6, rel=0.02
    )
    plain, overlapped = (one(MOE, dual_batch_overlap=on) for on in (False, True))
    assert seconds(overlapped) < seconds(plain) < seconds(one(MOE, "h100+ethernet"))
    assert sent(overlapped, "dispatch") == pytest.approx(sent(plain, "dispatch"))


def test_paired_hides_more_with_more_partners():
    def hidden(pass_name, **settings):
        config = wb.Config(ranks=2, link="10Gbit/s", overlap="paired").replace(**settings)
        calls = one(config).table("calls")
        return calls[(calls["pass"] == pass_name) & (calls["purpose"] == "dispatch")]["hidden"].sum()

    assert hidden("forward") > hidden("forward", precompute_reference=True) == hidden("forward", overlap="none") == 0
    assert hidden("forward", precompute_reference=True, micro_batches=2) > 0
    assert hidden("backward", micro_batches=2) > hidden("backward") > hidden("backward", use_fused_linear=False) == 0


def played_out(forward, backward, micro_batches):
    """When the engine's own pipeline schedule ends, given each stage's seconds for one micro-batch."""
    stages = len(forward)
    queues = [list(one_forward_one_backward(stage, stages, micro_batches, paired=False)) for stage in range(stages)]
    free, finished = [0.0] * stages, {}
    while any(queues):
        for stage, queue in enumerate(queues):
            if queue:
                source, seconds = (stage - 1, forward) if queue[0].backward is None else (stage + 1, backward)
                arrives = finished.get((source, queue[0])) if 0 <= source < stages else 0.0
                if arrives is not None:
                    free[stage] = max(free[stage], arrives) + seconds[stage]
                    finished[stage, queue.pop(0)] = free[stage]
    return max(free)


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 2), (4, 8), (8, 4), (8, 32)])
def test_a_pipelines_step_is_as_long_as_the_engines_schedule_takes(stages, micro_batches):
    free_transfers = {op: {2: Curve(latency=0, ramp=0, bandwidth=None)} for op in COLLECTIVES}
    hardware = load_hardware("h100").model_copy(update={"collectives": free_transfers, "jitter": 0})
    layout = {"ranks": stages, "pipeline_parallel_degree": stages, "micro_batches": micro_batches}
    run = one(DENSE, hardware, loss_type="simpo", **layout)
    phases = run.table("phases")
    passes = played_out(phases["forward"] / micro_batches, phases["backward"] / micro_batches, micro_batches)
    assert seconds(run) == pytest.approx(passes + phases["optimizer"].max(), rel=1e-6)
    assert run.forecast["bubble_seconds"] == pytest.approx(passes - (phases["forward"] + phases["backward"]).max())


def test_it_knows_dpo():
    plain = one(DENSE)
    cached, lora = one(DENSE, precompute_reference=True), one(DENSE, lora=True)
    assert plain.forecast["phase_seconds"]["reference"] > cached.forecast["phase_seconds"]["reference"] == 0
    assert plain.forecast["memory_bytes"]["reference"] == 2 * plain.forecast["parameters"]
    assert cached.forecast["memory_bytes"]["reference"] == lora.forecast["memory_bytes"]["reference"] == 0
    assert sent(lora, "gradients") < sent(plain, "gradients") / 100
    assert 1.3 < seconds(one(DENSE, share_prompt=False)) / seconds(plain) < 1.5
    assert one(DENSE, use_fused_head_and_loss_fn=False).peak_memory_bytes > plain.peak_memory_bytes + 4e9
    assert not plain.forecast["fits"] and "does not fit" in plain.notices[-1]
    assert one(DENSE, lora=True, recompute=True).forecast["fits"]


def test_skew_slows_the_step_and_pads():
    even, skewed = (one(MOE, routing=routing, dispatch="alltoall_padded") for routing in ("uniform", 3))
    assert 2 < sent(skewed, "dispatch") / sent(even, "dispatch") < 3
    assert seconds(one(MOE, routing="skewed")) > seconds(one(MOE))


def test_recorded_routing_carries_over_to_other_layouts():
    one_rank, two = (finished(ranks=n, record_routing=True, max_steps=1, dispatch="alltoallv_dedup") for n in (1, 2))
    (carried,) = wb.forecast(one_rank, ranks=[2])
    assert sent(carried, "dispatch") == pytest.approx(sent(two, "dispatch"), rel=0.1)
    with pytest.raises(wb.ConfigError, match=r"top-2 of 24 .* give routing=\d"):
        one(MOE, routing=two)
    assert (wb.Study([two]) + carried).labels[1].endswith("(modelled)")


@pytest.mark.slow
def test_forecasts_are_shown_and_saved_like_runs(tmp_path):
    base = MOE.replace(output_dir=tmp_path / "saved")
    study = wb.forecast(base, hardware=["a100", "h100"], dispatch=["allgather", "alltoallv"])
    assert study.labels == ["allgather, a100", "alltoallv, a100", "allgather, h100", "alltoallv, h100"]
    assert set(study.table()["basis"]) == {"modelled"}
    assert wb.load(tmp_path / "saved").table().equals(study.table())
    assert "none of which was DPO" in study.report("report.html").read_text()


def test_a_config_file_and_data_need_no_weights(tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps(SHAPES["Qwen2-7B"]))
    pair = {"prompt": "p" * 4000, "chosen": "c" * 400, "rejected": "r" * 400}
    for model in (file, tmp_path):
        run = one(wb.Config(model=model, data=[pair], max_seq_len=4096, pairs_per_step=1), lengths=None)
        assert run.steps["tokens"][0] == pytest.approx(1200, abs=3)
        assert "assumed 4 bytes" in run.forecast["lengths"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hardware": "h10"}, "Did you mean 'h100'"),
        ({"hardware": "local"}, "workbench calibrate"),
        ({"hardware": "h100+wifi"}, "no such network"),
        ({"lengths": (1, 2)}, "lengths"),
        ({"lengths": (4, 0, 4)}, "lengths"),
        ({"routing": 0.5}, "1 or more"),
        ({"routing": "skewed", "model": "Llama-3-8B"}, "no experts"),
        ({"model": "Llama3-8B"}, "Did you mean 'Llama-3-8B'"),
        ({"device": "cpu"}, "is of a gpu"),
        ({"data": "builtin"}, "one of the two"),
        ({"max_seq_len": 100}, "more than max_seq_len"),
        ({"ranks": 8, "ranks_per_node": 8, "link": "1GbE"}, "would be ignored"),
        ({"ranks": 1024}, "set it to 128"),
        ({"ranks": 2**20}, "at most"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(wb.InputError, match=message):
        one(MOE, **arguments)


def test_the_search_finds_the_best_of_an_exhaustive_grid():
    base = wb.Config(model="Qwen3-30B-A3B", dtype="bfloat16", pairs_per_step=128, sharding="stage1", recompute=False)
    layout = wb.best_layout(base, 32)
    assert layout.config.recompute is False and "fastest" in layout.reason
    assert one(layout.config, lengths=None).id == layout.study[0].id and layout.study[0].forecast["fits"]
    axes = {"expert_parallel_degree": [8, 16], "pipeline_parallel_degree": [1, 2], "micro_batches": [2, 4, 8]}
    grid = wb.forecast(base.replace(ranks=32), axes, dispatch=["allgather", "alltoallv_dedup"]).table()
    assert seconds(layout.study[0]) <= grid.query("fits")["step_seconds"].min()
    with pytest.raises(wb.ConfigError, match="no layout fits"):
        wb.best_layout(base, 2)


def test_figures():
    for draw in (wb.plots.crossover, wb.plots.scaling):
        figure = draw(MOE, ranks=[4, 64])
        assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == ["4", "64"]
    with pytest.raises(wb.InputError, match="none of these rank counts"):
        wb.plots.crossover(MOE, ranks=[3])


def test_the_widget_follows_its_controls():
    widget = wb.ui.Forecast()

    def text():
        return " ".join(getattr(child, "value", "") for child in widget.children)

    assert "none of which was DPO" in text() and "dispatch" in text()
    widget.set(model="Llama-3-8B", ranks=8, routing=2)
    assert "does not fit" in text() and widget.study[0].config["ranks"] == 8
    widget.set(ranks=32)
    for name in ("search", "scaling"):
        widget._buttons[name].click()
        assert 'role="alert"' not in text()
    assert widget.study[0].forecast["fits"]
    widget.set(tensor_parallel_degree=8, ranks=4)
    assert "is not a multiple" in text()


def test_the_command():
    arguments = ["forecast", "--set", "model=Mixtral-8x7B", "--set", "ranks=8", "--hardware", "a100"]
    result = CliRunner().invoke(app, [*arguments, "--vary", "dispatch=allgather,alltoallv", "--json"])
    first, second = json.loads(result.stdout)["runs"]
    assert first["basis"] == "modelled" and first["forecast"]["fits"] is False and second["speedup"]["ratio"] > 1
    result = CliRunner().invoke(app, [*arguments, "--set", "lora=true", "--best", "8", "--lengths", "64,32,32"])
    assert "layouts tried on 8 × a100" in result.stdout


def test_a_forecast_stays_out_of_the_jobs_study(workbench, tmp_path):
    job = wb.Config(max_steps=1, output_dir="job")
    forecast = wb.forecast(job)
    run = finished(**job.given())
    assert list(wb.load("job")) == [run] and list(wb.load(forecast.folder)) == list(forecast)

    (tmp_path / "cluster.yaml").write_text(
        f"model_name_or_path: tiny-dense\ntrain_dataset_path: {CASES / 'pairs.jsonl'}\noutput_dir: checkpoints"
    )
    assert "is not saved in checkpoints" in workbench("forecast", "cluster.yaml")[1]
    assert not (tmp_path / "checkpoints").exists()
    workbench("forecast", "cluster.yaml", "--set", "output_dir=kept")
    (tmp_path / "ours.yaml").write_text("output_dir: ours")
    workbench("forecast", "ours.yaml")
    assert wb.load("kept")[0].basis == wb.load("ours")[0].basis == "modelled"


def test_a_layout_prints_the_call_that_gives_its_time():
    layout = wb.best_layout(DENSE.replace(lora=True), 8, hardware="a100", lengths=(2048, 1024, 1024))
    printed = {}
    exec(repr(layout).removeprefix(layout.reason), printed)
    assert seconds(printed["study"][0]) == seconds(layout.study[0]) != seconds(wb.forecast(layout.config)[0])
    assert seconds(wb.forecast(layout.config, **layout.scenario)[0]) == seconds(layout.study[0])


def test_paddle_stays_out():
    code = "import sys, workbench as wb; wb.forecast(); wb.calibrate; assert 'paddle' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_saved_forecasts_report_has_its_crossover_and_scaling():
    base = wb.Config(model="Mixtral-8x7B", dtype="bfloat16", ranks=8, pairs_per_step=16, output_dir="saved")
    wb.forecast(base, hardware="a100+ethernet", lengths=(64, 32, 32), routing=2.0)
    study = wb.load("saved")
    own = "ranks == 8 and dispatch == 'alltoallv'"
    for panel, row in ((wb.plots.scaling_curve, own), (wb.plots.crossover_map, f"{own} and top_k == 2")):
        assert panel.data(study).query(row)["seconds"].item() == pytest.approx(study[0].steps["seconds"][0])
    html = study.report().read_text()
    assert 'alt="Crossover map. Which' in html and 'alt="Scaling curve. Does' in html


@pytest.mark.slow
def test_the_search_and_the_widget_judge_memory_by_the_fullest_step():
    lengths = [8] * 16 + [24_000] * 8
    pairs = [{"prompt": f"Q{n}", "chosen": "a" * size, "rejected": "b" * size} for n, size in enumerate(lengths)]
    base = DENSE.replace(data=pairs, shuffle=False, pairs_per_step=8, max_seq_len=16384, chat_template="none")
    short = wb.best_layout(base.replace(max_steps=1), 8).config.replace(max_steps=None)
    assert not wb.forecast(short)[0].forecast["fits"] and "does not fit" in wb.ui.Forecast(short)._summary.value
    assert wb.best_layout(base, 8).study[0].forecast["fits"]


def test_a_switch_that_is_set_off_leaves_the_search_every_grid(tmp_path):
    base = DENSE.replace(lora=True)
    free = wb.best_layout(base, 8).config
    layout = wb.best_layout(base.replace(sequence_parallel=False, output_dir=tmp_path / "best"), 8)
    assert free.tensor_parallel_degree == 1 and layout.config.replace(output_dir=None) == free
    assert wb.load(tmp_path / "best")[0] == layout.study[0]
    assert wb.best_layout(base.replace(sequence_parallel=True), 8).config.tensor_parallel_degree > 1
    with pytest.raises(wb.ConfigError, match="no experts"):
        wb.best_layout(base.replace(dispatch="alltoallv"), 8)


@pytest.mark.parametrize("limit", [512, 8192])
def test_the_widget_opens_on_the_configs_lengths(limit):
    base = DENSE.replace(max_seq_len=limit)
    assert seconds(wb.ui.Forecast(base).study[0]) == seconds(wb.forecast(base)[0])


def test_the_widget_searches_whatever_else_is_set():
    fixed = {"ranks_per_node": 4, "dispatch": "alltoall_padded", "capacity_factor": 1.25}
    widget = wb.ui.Forecast(MOE.replace(lora=True, lora_rank=16, **fixed))
    widget.set(lora=False, tensor_parallel_degree=8)  # which its 4 key-value heads forbid
    assert "The fastest that does" in widget._search()
    assert fixed.items() <= widget.config.given().items() and widget.study[0].forecast["fits"]


def test_a_forecast_keeps_its_own_profile_and_is_made_again_with_it(tmp_path):
    file = load_hardware("h100").model_copy(update={"memory_bytes": 1e9}).save(tmp_path / "mine.json")
    run = one(MOE, hardware=file, routing=3)
    assert f"hardware={str(file)!r}" in python_source(wb.Study([run]))
    file.unlink()
    assert wb.plots.scaling_curve.data(run)["fits"].unique().tolist() == [False]
    (again,) = wb.forecast(run)
    assert (seconds(again), again.forecast["memory_limit_bytes"]) == (seconds(run), 1e9)


def test_a_hosts_ranks_share_its_memory():
    h100 = load_hardware("h100")
    host = h100.model_copy(update={"device": "cpu", "rates": {"1": h100.rates["float32"]}, "memory_bytes": 24e9})
    study = wb.forecast(wb.Config(threads=1), hardware=host, ranks=[1, 4])
    assert [run.forecast["memory_limit_bytes"] for run in study] == [24e9, 6e9]
    (cluster,) = wb.forecast(wb.Config(threads=1, ranks=8, ranks_per_node=2), hardware=host)
    assert cluster.forecast["memory_limit_bytes"] == 12e9


@pytest.mark.parametrize("ranks", [["--best", "16"], ["--vary", "ranks=8,16"]])
def test_the_command_takes_a_degree_before_it_knows_the_ranks(ranks):
    sets = ["--set", "model=Llama-3-8B", "--set", "tensor_parallel_degree=8"]
    done = CliRunner().invoke(app, ["forecast", *sets, *ranks, "--json"])
    assert {run["config"]["tensor_parallel_degree"] for run in json.loads(done.stdout)["runs"]} == {8}


@pytest.mark.parametrize("ranks_per_node", [1, 2, 4])
def test_only_the_end_stages_exchange_the_gradient_of_tied_embeddings(ranks_per_node):
    model = "ERNIE-4.5-21B-A3B"
    (run,) = wb.forecast(wb.Config(model=model, ranks=4, pipeline_parallel_degree=4, ranks_per_node=ranks_per_node))
    table_bytes = 4 * run.architecture["vocab"] * run.architecture["hidden"]
    sides = [run.forecast[side]["gradients"] for side in ("bytes_inside_nodes", "bytes_between_nodes")]
    assert sides == ([2 * table_bytes, 0] if ranks_per_node == 4 else [0, 2 * table_bytes])


def test_the_search_times_a_layout_as_its_forecast_does():
    base = DENSE.replace(tensor_parallel_degree=2, pipeline_parallel_degree=2, lora=True, micro_batches=8)
    state = search._Search(base, Scenario("h100"))
    (grid,) = state.grids()
    for on in (False, True):
        (run,) = wb.forecast(base.replace(sequence_parallel=on), hardware="h100")
        assert state.trial(grid | {"sequence_parallel": on}).seconds == pytest.approx(run.steps["seconds"].mean())


def test_a_search_finds_micro_batches_for_virtual_stages():
    found = wb.best_layout(wb.Config(virtual_pp_degree=2, pairs_per_step=8), 4, lengths=(32, 16, 16)).config
    assert found.pipeline_parallel_degree == 2 and found.micro_batches % 2 == 0


def test_a_search_shards_weights_where_nothing_else_fits():
    base = wb.Config(model="Llama-3-8B", pairs_per_step=8, tensor_parallel_degree=1, pipeline_parallel_degree=1)
    assert not wb.forecast(base.replace(ranks=8, sharding="stage1", recompute=True))[0].fits
    assert wb.best_layout(base, 8).config.sharding in ("stage2", "stage3")
