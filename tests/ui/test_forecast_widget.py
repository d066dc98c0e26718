"""The Forecast widget: its screen, its code and its files say the same, and each control does what it shows."""

import json
import random
import re
from pathlib import Path

import pytest

import workbench as wb
from support import finished
from taken import copied, executed, exported_page, exported_table
from workbench.catalog.families import SHAPES
from workbench.forecasting.hardware import load_hardware
from workbench.forecasting.scaling import scaling_rows
from workbench.forecasting.scenario import Scenario
from workbench.results.phrases import amount
from workbench.ui import Forecast

MOE = wb.Config(model="Qwen3-30B-A3B", dtype="bfloat16", ranks=16, pairs_per_step=64)
DENSE = MOE.replace(model="Llama-3-8B")


def tiles(widget):
    assert widget._drawing.wait(30) and "bench-error" not in widget._summary.value, widget._summary.value
    return re.findall(r"<b>(.*?)</b>", widget._summary.value)


def assert_on_screen(widget, study):
    step, rate, _, _, memory, _ = tiles(widget)
    row = study.table().iloc[0]
    assert (step, rate) == (amount(row.step_seconds, "seconds"), amount(row.tokens_per_second, "count"))
    assert memory.startswith(amount(row.peak_memory_bytes, "bytes"))


def test_any_move_on_offer_is_forecast_and_copied_with_the_same_numbers():
    choose = random.Random(0).choice
    widget = Forecast(MOE.replace(max_seq_len=512))
    movable = [name for name in widget._controls if name not in ("model", "hardware")]
    for _ in range(25):
        control = choose([widget._controls[name] for name in movable if not widget._controls[name].disabled])
        control.value = choose(getattr(control, "options", [False, True]))
        tiles(widget)
        assert_on_screen(widget, copied(widget)["study"])


@pytest.mark.slow
def test_the_best_layout_keeps_its_lengths_and_hardware_in_every_form():
    widget = Forecast(MOE.replace(output_dir="job"))
    widget.set(prompt=2048, chosen=1024, rejected=1024, hardware="a100+ethernet")
    widget._buttons["search"].click()
    page = exported_page(widget)
    assert tiles(widget)[0] in page and "layouts tried on 16 × a100+ethernet" in page
    assert "layouts tried" in widget._snapshot.html and widget._summary.value in widget._snapshot.html
    for study in (widget.study, copied(widget)["study"], executed(widget._answer.value)["study"]):
        assert_on_screen(widget, study)
    assert_on_screen(widget, wb.forecast(widget.config.replace(output_dir=None), hardware="a100+ethernet"))
    assert exported_table(widget)["step_seconds"].item() == pytest.approx(widget.study.table()["step_seconds"].item())
    assert widget.config.output_dir == "job" and not Path("job").exists()

    widget.set(ranks=32)
    assert (widget._answer.value, widget._takeaways.link.value, widget._takeaways.code.value) == ("", "", "")
    assert "layouts tried" not in widget._snapshot.html


def test_steps_of_unequal_lengths_and_a_profile_in_memory_are_copied():
    pairs = [{"prompt": f"Q{n}", "chosen": "a" * 40 * n, "rejected": "b"} for n in range(1, 49)]
    mine = load_hardware("h100").model_copy(update={"memory_bytes": 5e9, "jitter": 0.5})
    widget = Forecast(DENSE.replace(data=pairs, shuffle=False, pairs_per_step=16), hardware=mine)
    study = copied(widget)["study"]
    assert study[0].steps["seconds"].nunique() == 3 and study[0].forecast["memory_limit_bytes"] == 5e9
    assert_on_screen(widget, study)


@pytest.mark.slow
def test_a_recorded_routing_is_copied_even_if_its_folder_has_gone():
    run = finished(ranks=2, record_routing=True, max_steps=1, output_dir="recorded")
    widget = Forecast(wb.Config(ranks=2), recorded=run)
    assert widget._controls["routing"].disabled
    assert copied(widget)["study"][0].id == widget.study[0].id
    Path("recorded").rename("elsewhere")
    (again,) = copied(widget)["study"]
    assert (again.id, again.forecast["routing"]) == (widget.study[0].id, "recorded")

    widget.set(model="Mixtral-8x7B")
    assert tiles(widget) and "The recorded routing is not used" in widget._summary.value
    assert widget._controls["recorded"].disabled and not widget._controls["routing"].disabled


@pytest.mark.parametrize("is_pasted", [False, True])
def test_ones_own_config_json_has_one_expert_degree_on_the_slider_the_tile_and_the_curve(is_pasted):
    text = json.dumps(SHAPES["Qwen3-30B-A3B"] | {"num_experts": 64})
    Path("config.json").write_text(text)
    widget = Forecast(wb.Config(dtype="bfloat16"))
    widget._own_model.value = text if is_pasted else "config.json"
    slider = widget._controls["expert_parallel_degree"]
    assert (slider.value, slider.disabled) == (1, True)
    assert max(row["expert_parallel_degree"] for row in scaling_rows(widget.config, Scenario("h100"), [1, 64])) == 64

    for ranks, wish, degree in ((256, None, 64), (24, None, 8), (256, 16, 16), (4, None, 4), (64, None, 16)):
        widget.set(ranks=ranks, pairs_per_step=ranks, **{"expert_parallel_degree": wish} if wish else {})
        assert widget._controls["expert_parallel_degree"].value == degree
        assert tiles(widget)[-1].endswith(f"; {degree}")
    curve = wb.plots.scaling_curve.data(widget.study).query("ranks == 64 and dispatch == 'alltoallv'")
    assert curve["expert_parallel_degree"].item() == 16
    assert amount(curve["seconds"].item(), "seconds") == tiles(widget)[0]


@pytest.mark.parametrize("text", ["confg.json", '{"model_type": ', '{"model_type": "<b>"}'])
def test_a_model_that_cannot_be_read_is_refused_under_its_box_and_changes_nothing(text):
    widget = Forecast(MOE)
    before = tiles(widget)
    widget._own_model.value = text
    error = widget._own_model_error.value
    assert 'role="alert"' in error and "Traceback" not in error and "<b>" not in error
    assert (widget._own_model.value, widget.config.model, tiles(widget)) == (text, MOE.model, before)


def test_a_length_slider_raises_the_configs_limit_and_says_so():
    widget = Forecast(DENSE.replace(max_seq_len=1024))
    widget.set(chosen=4096)
    assert tiles(widget) and widget.config.max_seq_len == 512 + 4096 + 256
    assert "it is 4864, not 1024" in widget._summary.value


def test_controls_with_no_effect_are_disabled_and_refused_values_are_not_offered():
    widget = Forecast(DENSE.replace(ranks=1))
    unread_throughout = {"virtual_pp_degree", "recompute_granularity"}

    def disabled():
        found = {name for name, control in widget._controls.items() if control.disabled}
        assert found >= unread_throughout
        return found - unread_throughout

    of_experts = {"dispatch", "dispatch_dtype", "overlap", "expert_parallel_degree", "routing"}
    of_ranks = {"sharding", "tensor_parallel_degree", "pipeline_parallel_degree"}
    assert disabled() == of_experts | of_ranks | {"sequence_parallel"} and widget._buttons["crossover"].disabled
    assert "no experts" in widget._controls["dispatch"].tooltip
    widget.set(model="Qwen3-30B-A3B", ranks=16, tensor_parallel_degree=2)
    assert disabled() == set() and not widget._buttons["crossover"].disabled
    assert widget._controls["tensor_parallel_degree"].options == (1, 2, 4)  # it has 4 key-value heads
    assert widget._controls["ranks"].options[0] == 2

    widget.set(expert_parallel_degree=1)
    assert disabled() == {"routing"}
    widget.set(dispatch="alltoall_padded")
    even = tiles(widget)
    widget.set(routing=4)
    assert disabled() == set() and tiles(widget) != even

    widget.set(ranks=1)
    assert "bench-error" in widget._summary.value and widget._snapshot.html == ""
    assert widget._takeaways.code.button.disabled and widget._takeaways.export_html.disabled


def test_the_code_draws_the_figure_that_is_on_screen():
    widget = Forecast(DENSE)
    widget._buttons["scaling"].click()
    widget._takeaways.code.toggle()
    assert "wb.plots.scaling(config, hardware=" in widget._takeaways.code.value and "<img" in widget._snapshot.html
    assert_on_screen(widget, copied(widget)["study"])


def test_the_controls_of_clusters_reach_the_config():
    widget = Forecast()
    chosen = {"dispatch": "two_hop", "dispatch_dtype": "float8", "sharding": "stage3", "recompute": True}
    chosen |= {"recompute_granularity": "full_attn", "pipeline_parallel_degree": 2, "virtual_pp_degree": 2}
    widget.set(**chosen)
    assert widget.config.given().items() >= chosen.items()
    assert "buffers" in widget._summary.value


def test_the_layout_on_screen_is_written_for_the_chosen_trainer():
    widget = Forecast(MOE.replace(sharding="stage1", expert_parallel_degree=8))
    widget._launch.target.value = "paddleformers"
    widget._launch.button.click()
    assert "NNODES=2 " in widget._launch.outcome.value and "Download run.yaml" in widget._launch.outcome.value
    with pytest.warns(UserWarning, match="PaddleFormers"):
        assert wb.load_config("launch/run.yaml").given().items() >= widget.config.given().items()

    widget.set(ranks=8)
    assert widget._launch.outcome.value == ""
    widget._launch.target.value = "paddlenlp"
    widget._launch.button.click()
    assert json.loads(Path("launch-2/dpo_argument.json").read_text())["sharding_parallel_degree"] == 8
