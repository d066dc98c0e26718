"""Advice about settings, alone, against each other and against the model."""

import itertools
import json

import pandas as pd
import pytest

import workbench as wb
from advice.doing import PAIR, accepted, case, named, planned, suggested, write
from advice.sites import follows
from support import finished
from workbench.catalog.families import PRESETS
from workbench.config.config import _KNOWN_ELSEWHERE
from workbench.config.text import parse_assignments
from workbench.runner import plan as plans
from workbench.runner.plan import make_plan

NOT_ADVICE = [("rules/refusals.py", "its parallel layers need NCCL"), ("rules/unused.py", "it needs both tensor")]


def to(field, pattern):
    """Sets a field to the value that the message names."""
    return lambda message: [{field: named(pattern, message)}]


def each(field):
    return lambda message: [{field: value} for value in suggested(message)]


def items(**overrides):
    return {f"model_overrides.{key}": value for key, value in overrides.items()}


CONFIG, KEYS = "config/config.py", "catalog/features/keys.py"
RULES, RESOLVING = "rules/refusals.py", "rules/resolving.py"
ATTENTION, EXPERTS = "catalog/features/attention.py", "catalog/features/experts.py"
LINKED = {"ranks": 2, "link": "1GbE"}
PIPELINE = {"ranks": 2, "pipeline_parallel_degree": 2, "micro_batches": 2}
STOCK = {"model": "tiny-dense", "trainer": "paddlenlp"}
V2 = {"model": "tiny-deepseek-v2"}
DEGREE = (RULES, "{problem}; with ranks={ranks}, set it to {largest}")

# The settings; the one to blame; and each way to follow the advice, as changes or as a function of the message.
CASES = [
    case(CONFIG, "is unknown. {suggest(value", {"dispatch": "all_gather"}, "dispatch", each("dispatch")),
    case("errors.py", "Choose from", {"dispatch": "nccl"}, "dispatch", each("dispatch")),
    case(
        CONFIG, "Config.choices(field)", {"lr_scheduler_type": "step"}, "lr_scheduler_type", each("lr_scheduler_type")
    ),
    case(CONFIG, "is empty", {"output_dir": " "}, "output_dir", [{"output_dir": "mine"}, {"output_dir": None}]),
    case(
        CONFIG,
        "one weight for each",
        {"loss_type": "ipo+sft", "loss_weights": [1]},
        "loss_weights",
        [{"loss_weights": [1, 2]}],
    ),
    case(CONFIG, "can be split so", {"tensor_parallel_degree": 2}, "ranks", to("ranks", r"use (\d+)")),
    case(CONFIG, "can be split so", {"tensor_parallel_degree": 2}, "ranks", [{"tensor_parallel_degree": None}]),
    case(
        CONFIG,
        "can be split so",
        {"ranks": 3, "pipeline_parallel_degree": 2, "ranks_per_node": 3},
        "ranks",
        to("ranks", r"use (\d+)"),
    ),
    case(
        CONFIG,
        "ranks of a stage",
        {"ranks": 2, "expert_parallel_degree": 3},
        "expert_parallel_degree",
        to("expert_parallel_degree", r"the (\d+) ranks"),
    ),
    case(
        CONFIG,
        "must divide the {self.ranks} ranks",
        {"ranks": 2, "ranks_per_node": 3},
        "ranks_per_node",
        to("ranks_per_node", r"the (\d+) ranks"),
    ),
    case(
        "topology/link.py",
        "give one of",
        {**LINKED, "link": "fast"},
        "link",
        lambda message: [
            {"link": link}
            for link in [*named("one of (.*?), or band", message).split(", "), named(r"units: (\S+)\.", message)]
        ],
    ),
    case(
        "catalog/losses.py",
        "try 0.001",
        {"loss_type": "exo_pair"},
        "label_smoothing",
        to("label_smoothing", r"try (\S+)"),
    ),
    case(
        "catalog/losses.py",
        "below 0.5",
        {"loss_type": "udpo", "label_smoothing": 0.5},
        "label_smoothing",
        [{"label_smoothing": 0.49}],
    ),
    case(
        "catalog/losses.py",
        "orpo is",
        {"loss_type": "orpo", "sft_loss_ratio": 2},
        "sft_loss_ratio",
        to("loss_type", r"use loss_type=(\S+)"),
    ),
    case(
        RULES,
        "set it to {model.layers // stages}",
        {**PIPELINE, "virtual_pp_degree": 3},
        "virtual_pp_degree",
        to("virtual_pp_degree", r"set it to (\d+)"),
    ),
    case(
        RULES,
        "set it to {c.micro_batches +",
        {**PIPELINE, "virtual_pp_degree": 2, "micro_batches": 3},
        "micro_batches",
        to("micro_batches", r"set it to (\d+)"),
    ),
    case(
        RULES,
        "more than all tokens",
        {"forced_routing": 13},
        "forced_routing",
        to("forced_routing", r"set it to (\d+)"),
    ),
    case(
        RULES,
        "its place in the step",
        {"forced_routing": 2, "precompute_reference": True},
        "precompute_reference",
        [{"forced_routing": None}, {"precompute_reference": None}],
    ),
    case(RULES, "needs loss scaling", {"dtype": "float16"}, "dtype", [{"dtype": "float32"}, {"dtype": "bfloat16"}]),
    case(
        RESOLVING,
        "means overlap=",
        {"ranks": 2, "overlap": "paired", "dual_batch_overlap": True},
        "dual_batch_overlap",
        [{"dual_batch_overlap": None}],
    ),
    case(RULES, "only MPI starts", {"ranks": 2, "hosts": "localhost", "backend": "paddle"}, "hosts", [{"hosts": None}]),
    case(RULES, "equal shares", {"ranks": 3, "hosts": "localhost localhost"}, "hosts", [{"hosts": ["localhost"] * 3}]),
    case(RULES, "under MPI only", {**LINKED, "backend": "paddle"}, "backend", [{"backend": "mpi"}, {"link": None}]),
    case(
        RULES,
        "one machine's clock",
        {**LINKED, "hosts": "localhost localhost"},
        "hosts",
        [{"hosts": None}, {"link": None}],
    ),
    case(
        RULES,
        "key-value heads",
        {"tensor_parallel_degree": 3},
        "tensor_parallel_degree",
        to("tensor_parallel_degree", r"set it to (\d+)"),
        also=[DEGREE],
    ),
    case(
        *DEGREE,
        {"ranks": 6, "tensor_parallel_degree": 3},
        "tensor_parallel_degree",
        to("tensor_parallel_degree", r"set it to (\d+)"),
    ),
    case(
        *DEGREE,
        {"ranks": 2, "pipeline_parallel_degree": 5},
        "pipeline_parallel_degree",
        to("pipeline_parallel_degree", r"set it to (\d+)"),
    ),
    case(RULES, "leaves no room", {"max_prompt_len": 5000}, "max_prompt_len", to("max_prompt_len", r"use (\d+)")),
    case(
        RULES, "byte tokenizer", items(vocab_size=9), "model_overrides", to("model_overrides.vocab_size", r"of (\d+)")
    ),
    case(
        RULES,
        "experts; set it to",
        {"ranks": 5},
        "expert_parallel_degree",
        to("expert_parallel_degree", r"set it to (\d+)"),
    ),
    case(
        RULES,
        "set lora_experts=True",
        {"model": "tiny-olmoe", "lora": True, "lora_target_modules": "up_proj"},
        "lora_target_modules",
        [{"lora_experts": True}],
    ),
    case(
        RULES,
        "in lora_target_modules",
        {"lora": True, "lora_experts": True, "lora_target_modules": "q_proj"},
        "lora_experts",
        lambda message: [{"lora_target_modules": name} for name in named("one of (.*) in", message).split(", ")],
    ),
    case(
        RULES,
        "needs the reference",
        {"loss_type": "ipo+robust", "reference_free": True},
        "reference_free",
        [{"reference_free": None}, {"loss_type": "ipo"}],
    ),
    case(
        RULES,
        "at 1 the divergence",
        {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 1},
        "f_alpha_divergence_coef",
        [{"f_divergence_type": None, "f_alpha_divergence_coef": None}],
    ),
    case(
        RULES,
        "leave one out",
        {"dispatch": "alltoall_padded", "capacity_factor": 1, "precompute_reference": True},
        "precompute_reference",
        [{"capacity_factor": None}, {"precompute_reference": None}],
    ),
    case(
        RULES,
        "the reference is fixed",
        {"lora": True, "ref_model_update_steps": 2},
        "ref_model_update_steps",
        [{"ref_model_update_steps": None}],
    ),
    case(RULES, "{gap}; use", {**STOCK, "model": "tiny-glm"}, "model", to("trainer", r"use trainer=(\S+)")),
    case(
        RULES,
        "PaddleNLP has one of",
        {**STOCK, "loss_type": "robust"},
        "loss_type",
        lambda message: [
            {"trainer": "native"},
            *({"loss_type": loss} for loss in named("one of (.*);", message).split(", ")),
        ],
    ),
    case(
        RULES, "cannot do that", {**STOCK, "eval_data": 0.1}, "eval_data", [{"eval_data": None}, {"trainer": "native"}]
    ),
    case(RESOLVING, "cannot apply", {**STOCK, "use_fused_rope": True}, "use_fused_rope", [{"use_fused_rope": None}]),
    case(RESOLVING, "would be ignored", {"link": "1GbE"}, "link", [{"link": None}]),
    case(
        "runner/plan.py", "needs paddlepaddle-gpu", {**LINKED, "device": "gpu"}, "device", to("device", r"or use (\w+)")
    ),
    case(
        "runner/experiment.py",
        "an interval needs",
        {"rounds": 3},
        "rounds",
        lambda message: [{"rounds": named(r"least (\d+)", message)}, {"rounds": 0}],
    ),
    case(
        "results/store.py", "choose another", {"output_dir": "/dev/null/x"}, "output_dir", [{"output_dir": "another"}]
    ),
    case(
        ATTENTION,
        "attention heads",
        items(num_key_value_heads=3),
        "model_overrides.num_key_value_heads",
        to("model_overrides.num_key_value_heads", r"the (\d+) attention"),
    ),
    case(ATTENTION, "an even width", items(head_dim=7), "model_overrides", [items(head_dim=8)]),
    case(
        ATTENTION,
        "must be even",
        V2 | items(qk_rope_head_dim=7),
        "model_overrides.qk_rope_head_dim",
        [items(qk_rope_head_dim=8)],
    ),
    case(
        EXPERTS,
        "choose greedy",
        V2 | items(topk_method="best"),
        "model_overrides.topk_method",
        [items(topk_method="greedy"), items(topk_method="group_limited_greedy")],
    ),
    case(
        EXPERTS,
        "into groups",
        {"model": "tiny-deepseek-v3"} | items(n_group=5),
        "model_overrides.n_group",
        [items(n_group=2)],
    ),
    case(KEYS, "should be of type", items(hidden_size="wide"), "model_overrides.hidden_size", [items(hidden_size=64)]),
    case(KEYS, "must be positive", items(hidden_size=-64), "model_overrides.hidden_size", [items(hidden_size=64)]),
    case(
        KEYS,
        "is missing",
        {"model_overrides": {"hidden_size": None}},
        "model_overrides.hidden_size",
        [items(hidden_size=64)],
    ),
    case(
        "catalog/features/rotary.py",
        "of type dict",
        items(rope_scaling="linear"),
        "model_overrides.rope_scaling",
        [items(rope_scaling={"rope_type": "linear", "factor": 2})],
    ),
    case(
        "catalog/features/rotary.py",
        "is no option",
        items(rope_scaling={"rope_type": "linear", "factor": 2, "factr": 4}),
        "model_overrides",
        lambda message: [items(rope_scaling={"rope_type": "linear", suggested(message)[0]: 4})],
    ),
    case(
        "weights/describe.py",
        "does not read this key",
        items(num_expert=4),
        "model_overrides.num_expert",
        lambda message: [items(num_expert=None, **{suggested(message)[0]: 4})],
    ),
]


@pytest.mark.parametrize(("settings", "blamed", "ways"), CASES)
def test_a_setting(told, settings, blamed, ways):
    message = told(accepted, settings)
    assert told.error.field == blamed
    for changes in ways(message) if callable(ways) else ways:
        accepted(settings | changes)


@pytest.mark.parametrize(
    ("settings", "ways"),
    [
        case(RULES, "cannot read GPU memory", {"ranks": 2, "backend": "mpi"}, [{"backend": "paddle"}]),
        case(RULES, "between CPU ranks only", LINKED, [{"device": "cpu"}, {"link": None}]),
        case(RULES, "needs loss scaling", {"dtype": "float16"}, [{"dtype": "bfloat16"}]),
    ],
)
def test_a_setting_for_a_gpu(told, settings, ways):
    """As far as the rules go: there may be no GPU here."""
    told(planned, {"device": "gpu", **settings}, local=False)
    for changes in ways:
        assert planned({"device": "gpu", **settings, **changes}, local=False).runs


def test_float16_is_not_offered(told):
    assert suggested(told(wb.Config, dtype="half")) == ["bfloat16", "float32"]


@pytest.mark.parametrize("model", ["tiny-dense", "tiny-moe"])
def test_one_piece_of_advice_mends_any_one_degree(told, model):
    degrees = ("tensor_parallel_degree", "pipeline_parallel_degree")
    for ranks, degree, value in itertools.product([1, 2, 3, 4, 6, 8], degrees, range(2, 10)):
        settings = {"model": model, "ranks": ranks, degree: value}
        try:
            planned(settings, local=False)
        except wb.ConfigError as error:
            assert planned(settings | {error.field: named(r"(?:use|set it to) (\d+)", str(error))}, local=False).runs


@follows(RESOLVING, "No token travels")
@pytest.mark.parametrize("settings", [{}, {"ranks": 2, "expert_parallel_degree": 1}, {"expert_parallel_degree": 1}])
def test_tokens_travel(told, settings):
    settings = {"dispatch": "allgather", **settings}
    (notice,) = accepted(settings).notices
    raised = named(r"raise (.*)\.", told.text(notice)).split(" and ")
    assert accepted(settings | dict.fromkeys(raised, 2)).notices == []


@follows(CONFIG, "suggest(key, _SETTINGS")
@follows(CONFIG, "Did you mean")
@follows("errors.py", "Did you mean")
def test_an_unknown_setting(told):
    assert accepted({suggested(told(wb.Config, max_step=3))[0]: 3}).config.max_steps == 3
    for key in _KNOWN_ELSEWHERE:
        assert suggested(told(wb.Config, **{key: 1}))[0] in wb.Config.settings()


@follows("config/records.py", "Rename one")
def test_a_frame_with_one_name_twice(told):
    frame = pd.DataFrame([[*PAIR.values(), "x"]], columns=[*PAIR, "prompt"])
    told(wb.Config, data=frame)
    accepted({"data": frame.set_axis([*PAIR, "other"], axis=1)})


@follows(KEYS, "is missing")
def test_a_key_that_config_json_lacks(told):
    whole = PRESETS["tiny-dense"]
    write("model/config.json", whole | {"hidden_size": None})
    told(planned, {"model": "model"})
    write("model/config.json", whole)
    assert planned({"model": "model"}).runs


# ---- Axes

PLAN = "runner/plan.py"


@pytest.mark.parametrize("call", [wb.ablate, wb.Workbench, wb.ui.Controls, wb.forecast])
@follows(CONFIG, "Give the axes to")
def test_axes_under_that_name(told, call):
    axes = named("vary=({.*})", told(call, axes={"ranks": [1, 2]}))
    assert wb.Workbench(vary=axes).axes == axes and len(make_plan(wb.Config(), axes).runs) == 2


@follows(PLAN, "axes are a mapping")
def test_axes_as_a_list(told):
    assert len(make_plan(wb.Config(), named("such as (.*)", told(wb.ablate, None, ["ranks"]))).runs) == 2


@follows(PLAN, "an axis is a list")
@pytest.mark.parametrize(
    ("name", "value", "runs"),
    [
        ("dispatch", "allgather", 1),
        ("loss_type", "sigmoid, ipo", 2),
        ("seed", 1, 1),
        ("model_overrides", {"hidden_size": 64}, 1),
    ],
)
def test_one_value_as_an_axis(told, name, value, runs):
    axis = named(rf"write {name}=(.*)", told(wb.ablate, **{name: value}))
    assert len(make_plan(wb.Config(), {name: axis}).runs) == runs


@follows(PLAN, "cannot be varied")
@follows(PLAN, "give all its Configs")
@pytest.mark.parametrize("axis", [5, [5, 6]])
def test_a_setting_of_the_whole_study(told, axis):
    told(wb.ablate, rounds=axis)
    accepted({"rounds": 5})
    told(wb.ablate, [wb.Config(rounds=5), wb.Config(rounds=6, seed=1)])
    assert len(make_plan([wb.Config(rounds=5), wb.Config(rounds=5, seed=1)]).runs) == 2


@follows(PLAN, "at least one value")
@follows(PLAN, "suggest(design")
def test_an_empty_axis_and_an_unknown_design(told):
    told(wb.ablate, seed=[])
    for design in suggested(told(wb.ablate, seed=[1], design="all")):
        assert len(make_plan(wb.Config(), {"seed": [1]}, design).runs) == 1


@follows(PLAN, "vary less")
@follows(PLAN, "vary less, or")
def test_too_many_configurations(told):
    axes = {"seed": range(17), "max_steps": range(1, 17)}
    design = named(r"the design (\S+)", told(wb.ablate, vary=axes))
    assert len(make_plan(wb.Config(), axes, design).runs) == 32
    assert "design" not in told(wb.ablate, seed=range(257))
    assert len(make_plan(wb.Config(), {"seed": range(256)}).runs) == 256


@follows(PLAN, "needs at least {needed")
@follows(PLAN, "for a larger machine")
@pytest.mark.parametrize(
    ("settings", "way"),
    [
        case(PLAN, "set it to {ranks}", {"ranks": 24}, to("ranks", r"set it to (\d+)")),
        case(PLAN, "set lora=True", items(hidden_size=2048, moe_intermediate_size=512), to("lora", r"set lora=(\w+)")),
        (items(hidden_size=2**17), lambda message: []),
    ],
)
def test_too_little_memory(told, monkeypatch, workbench, settings, way):
    monkeypatch.setattr(plans, "memory_bytes", lambda: 2e9)
    message = told(planned, settings)
    assert ("; set " in message) == bool(way(message))
    for changes in way(message):
        assert planned(settings | changes).runs
    workbench("forecast", write("config.json", settings), "--lengths", "8,4,4", "--json")


# ---- Settings as text

TEXT = "config/text.py"


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        case(
            "config/syntax.py", "a backslash", '{"output_dir": "a\\mine" // x\n}', '{"output_dir": "a\\\\mine" // x\n}'
        ),
        case(TEXT, "given twice", "seed: 1\nseed: 2", "seed: 2"),
        case(TEXT, "must hold settings", "seed 1", "seed: 1"),
        case(TEXT, "must hold settings", "[1]", '{"seed": 1}'),
        case(TEXT, "holds no settings", "# nothing", None),
        case("api/config_files.py", "holds an ablation", '{"seed": 1, "vary": {"beta": [1, 2]}}', '{"seed": 1}'),
    ],
)
def test_a_config_file(told, bad, good):
    told(wb.load_config, write("config.yaml", bad))
    accepted(wb.load_config(good and write("config.yaml", good)))


@follows("api/config_files.py", "holds an ablation")
def test_a_file_with_axes(told, workbench):
    small = {"max_steps": 1, "pairs_per_step": 1, "rounds": 0, "model": "tiny-dense"}
    write("axes.json", small | {"vary": {"beta": [0.1, 0.2], "seed": [1, 2]}, "design": "one-at-a-time"})
    told.text(workbench("run", "axes.json", status=2)[1])
    assert len(json.loads(workbench("ablate", "axes.json", "--json")[0])["runs"]) == 3
    controls = wb.ui.Controls()
    controls._file.path.value = "axes.json"
    controls._file.read()
    assert len(controls.form.draft().plan.runs) == 3


def test_advice_written_as_python_can_be_set_beside_a_file():
    assert parse_assignments(["trainer='native'", "lora=True", "model_overrides={'vocab_size': 300}"]) == {
        "trainer": "native", "lora": True, "model_overrides": {"vocab_size": 300}
    }  # fmt: skip


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return finished(record_routing=True, max_steps=1, output_dir=tmp_path_factory.mktemp("recorded"))


@pytest.mark.parametrize(
    ("settings", "ways"),
    [
        case(
            RULES,
            "set it to {c.redundant_experts +",
            {"redundant_experts": 1},
            to("redundant_experts", r"set it to (\d+)"),
        ),
        case(
            RULES,
            "copies would change",
            {"redundant_experts": 2, "dispatch": "alltoall_padded", "capacity_factor": 1},
            [{"redundant_experts": None}],
        ),
    ],
)
def test_redundant_experts(told, recorded, settings, ways):
    settings = {"ranks": 2, "expert_placement": recorded, **settings}
    message = told(accepted, settings)
    for changes in ways(message) if callable(ways) else ways:
        accepted(settings | changes)


@pytest.mark.parametrize(
    "wrong",
    [
        *(
            case("results/recordings.py", "give contiguous", wrong)
            for wrong in ("missing", "empty", "text", "other model")
        ),
        case("config/records.py", "holds no recorded routing", "unrecorded"),
    ],
)
def test_a_placement(told, recorded, wrong):
    write("empty/notes.txt", "")
    runs = {
        "unrecorded": lambda: finished(max_steps=1),
        "other model": lambda: finished(record_routing=True, max_steps=1, model_overrides={"num_experts": 8}),
    }
    value = runs[wrong]() if wrong in runs else {"text": "empty/notes.txt"}.get(wrong, wrong)
    told(accepted, {"ranks": 2, "expert_placement": value})
    assert told.error.field == "expert_placement"
    for right in ("contiguous", recorded, wb.Study([recorded]), recorded.config["output_dir"]):
        accepted({"ranks": 2, "expert_placement": right})


@follows("forecasting/scenario.py", "because forced_routing is")
def test_a_forecast_has_one_routing(told):
    config = wb.Config(ranks=2, forced_routing=3)
    told(wb.forecast, config, routing=2)
    assert "3× the mean" in wb.forecast(config)[0].forecast["routing"]


@pytest.mark.slow
@follows("sweeps/dispatch.py", "no placement is balanced")
def test_copies_in_a_sweep(told):
    layer = {"top_k": 1, "tokens": 8, "hidden": 8, "dispatch": "alltoallv", "rounds": 5}
    told(wb.sweep_dispatch, **layer, redundant_experts=2)
    assert len(wb.sweep_dispatch(**layer).table) == 1
