"""Random layouts, through each trainer's own argument parser and back."""

import functools
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import workbench as wb
from workbench.api.config_files import read_config
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.catalog.families import SHAPES
from workbench.config.text import read_values
from workbench.forecasting.scenario import Scenario
from workbench.handoff.targets import TARGETS, shared
from workbench.rules import grid_of

LAYOUTS = 50
MODELS = {
    "paddlenlp": ["Llama-3-8B", "Qwen2-7B", "Qwen3-30B-A3B", "DeepSeek-V2", "tiny-moe"],
    "paddleformers": ["Llama-3-8B", "Qwen2-7B", "Qwen3-30B-A3B", "DeepSeek-V3", "ERNIE-4.5-21B-A3B", "tiny-moe"],
}
OF_THE_LAYOUT = [
    "model", "ranks", "ranks_per_node", "tensor_parallel_degree", "pipeline_parallel_degree", "virtual_pp_degree",
    "expert_parallel_degree", "dispatch", "overlap", "sharding", "sequence_parallel", "partial_send_recv",
    "tensor_parallel_output", "micro_batches", "recompute", "recompute_granularity", "dtype", "lora",
]  # fmt: skip
FUSIONS = {
    "paddlenlp": ["use_fused_rms_norm", "use_fused_rope"],
    "paddleformers": ["use_fused_rope", "use_fused_swiglu", "use_fused_head_and_loss_fn", "use_fused_moe_permute"],
}
ITS_DISPATCHERS = {"paddlenlp": {"alltoall_padded"}, "paddleformers": {"alltoallv", "alltoallv_dedup", "two_hop"}}
DATA_DEGREE = {"paddlenlp": "data_parallel_degree", "paddleformers": "data_parallel_size"}
H100 = Scenario("h100")


class Case(NamedTuple):
    config: wb.Config
    file: Path
    parsed: dict


def draw(rng, target, wish):
    """A Config that the workbench accepts, or None."""
    tensor = rng.choice([1, 2, 4])
    pipeline = rng.choice([1, 2, 4])
    data = rng.choice([1, 2, 4, 8])
    micro_batches = rng.choice([1, 4, 8])
    values = {
        "model": rng.choice(MODELS[target]),
        "ranks": tensor * pipeline * data,
        "ranks_per_node": rng.choice([None, 2, 8]),
        "tensor_parallel_degree": tensor,
        "pipeline_parallel_degree": pipeline,
        "virtual_pp_degree": rng.choice([1, 2]),
        "expert_parallel_degree": rng.choice([1, 2, 4, 8]),
        "dispatch": rng.choice(sorted(DISPATCHERS)),
        "overlap": rng.choice(["none", "none", "paired"]),
        "sharding": rng.choice(["none", "stage1", "stage2", "stage3"]),
        "micro_batches": micro_batches,
        "pairs_per_step": data * micro_batches * rng.choice([1, 2]),
        "recompute_granularity": rng.choice(["full", "full_attn", "core_attn"]),
        "dtype": rng.choice(["bfloat16", "bfloat16", "float32"]),
        "eval_data": rng.choice([None, 0.1]),
    }
    switches = ["sequence_parallel", "partial_send_recv", "tensor_parallel_output", "recompute", "lora"]
    values |= {name: rng.random() < 0.5 for name in [*switches, "use_flash_attention", *FUSIONS[target]]}
    try:
        config = wb.Config(**values | wish)
        return config.replace(**dict.fromkeys(H100.resolve(config).unused))
    except wb.ConfigError:
        return None


def layouts(target, count, wanted, wishes=({},)):
    """Configs whose effective values and model are `wanted`. They take turns at the `wishes`."""
    rng = random.Random(19)
    found = []
    while len(found) < count:
        if config := draw(rng, target, wishes[len(found) % len(wishes)]):
            resolved = H100.resolve(config)
            if wanted(resolved.config, resolved.architecture):
                found.append(config)
    return found


@functools.cache
def honoured(target):
    """Few random layouts with stage 3, virtual stages or spread experts have no objection, so these are wished for."""
    moe = {"model": "Qwen3-30B-A3B", "expert_parallel_degree": 4, "overlap": "none"}
    wishes = [
        {},
        {},
        {"sharding": "stage3"},
        moe,
        {"model": "tiny-moe", "expert_parallel_degree": 2, "overlap": "none"},
    ]
    interleaved = {"model": "Qwen3-30B-A3B", "ranks": 32, "pipeline_parallel_degree": 4, "virtual_pp_degree": 2}
    wishes.append(interleaved | {"micro_batches": 8, "pairs_per_step": 64})
    if target == "paddleformers":
        wishes += [wishes[-1] | {"overlap": "paired"}, moe | {"model": "DeepSeek-V3", "recompute": True}]
    return layouts(target, LAYOUTS, lambda c, model: not any(TARGETS[target].objections(c, model)), wishes)


def is_refused(target, c):
    """Whether the target declares that its parser will not take it."""
    grid = grid_of(c)
    is_sharded = shared.is_sharded(c)
    has_its_pipeline_sharded = is_sharded and c.sharding_stage > 1 and grid.pipeline > 1
    return has_its_pipeline_sharded or bool(TARGETS[target].expert_refusal(grid, is_sharded))


@pytest.fixture(scope="module", params=["paddlenlp", pytest.param("paddleformers", marks=pytest.mark.peers)])
def target(request):
    return request.param


@pytest.fixture(scope="module")
def parsed(target, request, tmp_path_factory):
    """Cases by kind, all from one process of the trainer's."""
    folder = tmp_path_factory.mktemp(target)
    kinds = {
        "honoured": honoured(target),
        # With one data rank, PaddleNLP's refusal comes from the groups that the stand-in cluster does not make.
        "any": layouts(target, 30, lambda c, model: model.experts and grid_of(c).data > 1),
        "unknown key": [wb.Config(model="tiny-dense")],
    }
    configs = [config for of_a_kind in kinds.values() for config in of_a_kind]
    files = [wb.write_launch_file(config, folder / str(n), target).path for n, config in enumerate(configs)]
    files[-1].write_text(files[-1].read_text().replace("logging_steps", "stride_of_logs"))
    cases = [(str(file), config.ranks) for file, config in zip(files, configs, strict=True)]
    (folder / "cases.json").write_text(json.dumps(cases))
    python = request.getfixturevalue("paddleformers_python") if target == "paddleformers" else sys.executable
    command = [python, Path(__file__).with_name("in_trainers.py"), target, "cases.json", "answers.json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    answers = map(Case, configs, files, json.loads((folder / "answers.json").read_text()))
    return {kind: [next(answers) for _ in of_a_kind] for kind, of_a_kind in kinds.items()}


@pytest.mark.slow
def test_the_trainer_ends_up_with_the_layout(target, parsed):
    keys = TARGETS[target].degrees
    for config, _, theirs in parsed["honoured"]:
        assert "error" not in theirs, (config, theirs)
        resolved = H100.resolve(config)
        c = resolved.config
        degrees = {name: max(theirs[key], 1) for name, key in keys._asdict().items()}
        unsharded = theirs[DATA_DEGREE[target]]
        if target == "paddlenlp" and theirs["use_expert_parallel"]:
            degrees["expert"] = unsharded
        grid = resolved.grid
        assert degrees == {
            "tensor": grid.tensor, "pipeline": grid.pipeline, "virtual": grid.virtual, "expert": grid.expert,
            "sharding": grid.data if c.sharding_stage else 1,
        }, config  # fmt: skip
        assert theirs["sharding"] == ([c.sharding] if c.sharding_stage else []), config
        assert degrees["sharding"] * unsharded == grid.data
        assert (theirs["bf16"], theirs["gradient_accumulation_steps"]) == (c.dtype == "bfloat16", c.micro_batches)
        if target == "paddleformers":
            assert theirs["global_batch_size"] == c.pairs_per_step


def test_the_parser_refuses_just_what_the_target_says(target, parsed):
    foreseen = [is_refused(target, H100.resolve(case.config).config) for case in parsed["any"]]
    assert ["error" in case.parsed for case in parsed["any"]] == foreseen
    assert 5 <= sum(foreseen) <= len(foreseen) - 5


def test_the_parser_refuses_an_unknown_key(parsed):
    assert "stride_of_logs" in parsed["unknown key"][0].parsed["error"]


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_the_layout_reads_back(name):
    seen = []
    for config in honoured(name):
        launch = wb.write_launch_file(config, "out", name)
        ours = H100.resolve(config).values()
        back = H100.resolve(read_config(launch.path, {}).config).values()
        same = [*OF_THE_LAYOUT, *FUSIONS[name]]
        if not any(warning.startswith("use_flash_attention") for warning in launch):
            same.append("use_flash_attention")
        if not TARGETS[name].packs_rows(config):
            same.append("pairs_per_step")
        assert {key: back[key] for key in same} == {key: ours[key] for key in same}, config
        seen.append(ours)

    def values(setting):
        return {layout[setting] for layout in seen}

    assert values("sharding") >= {"none", "stage1", "stage2", "stage3"}
    assert values("expert_parallel_degree") >= {None, 1, 2, 4}
    assert values("virtual_pp_degree") >= {1, 2}
    assert values("dtype") == {"float32", "bfloat16"}
    assert values("dispatch") >= ITS_DISPATCHERS[name]
    assert values("recompute_granularity") >= {None, "full", "core_attn"}


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_has_a_layout_without_objection(name, shape):
    experts = {"expert_parallel_degree": 1} if H100.resolve(wb.Config(model=shape)).architecture.experts else {}
    config = wb.Config(model=shape, ranks=64, sharding="stage3", **experts)
    resolved = H100.resolve(config)
    assert list(TARGETS[name].objections(resolved.config, resolved.architecture)) == []
    assert "/" in read_values(wb.write_launch_file(config, "out", name).path)["model_name_or_path"]
