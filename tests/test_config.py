"""Settings are refused, resolved and read from text as the reference says."""

import json
import re

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench import machine, rules
from workbench.config.text import parse_axis, parse_value
from workbench.runner import pool
from workbench.runner.plan import make_plan, variants
from workbench.topology.link import Link, Wire, parse_link
from workbench.worker import process


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rank": 2}, "rank=2: is not a setting. Did you mean 'ranks'"),
        ({"ranks": 0}, "ranks=0: input should be greater than or equal to 1"),
        ({"ranks": True}, "ranks=True"),
        ({"beta": float("nan")}, "beta=nan"),
        ({"dispatch": "all_gather"}, "Did you mean 'allgather'"),
        ({"loss_type": ["sigmoid", "ipo"], "loss_weights": [1]}, "one weight for each"),
        ({"link": "1000"}, "bandwidth\\+latency with units"),
        ({"ranks": 3, "tensor_parallel_degree": 2}, "ranks=3: is not a multiple"),
        ({"ranks": 5}, "24 experts; set it to 1"),
        ({"ranks": 3, "tensor_parallel_degree": 3}, "4 key-value heads"),
        ({"ranks": 5, "pipeline_parallel_degree": 5}, "4 layers"),
        ({"dtype": "bfloat16", "trainer": "paddlenlp"}, "no bfloat16 matrix product on a CPU"),
        ({"overlap": "paired", "dual_batch_overlap": True}, "means overlap='halves'"),
        ({"dtype": "float16"}, "dtype='float16'"),
        ({"device": "gpu"}, "paddlepaddle-gpu"),
        ({"loss_type": "exo_pair"}, "label_smoothing=0.0"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "below 0.5"),
        ({"model": "tiny"}, "is not a preset"),
        ({"model_overrides.num_expert": 4}, "Did you mean 'num_experts'"),
        ({"model_overrides.hidden_size": 2**17}, "needs at least .* GB"),
        ({"model": "tiny-dense", "dispatch": "alltoallv"}, "would be ignored, because the model has no experts"),
        ({"simpo_gamma": 1}, "the sigmoid loss does not read it"),
        ({"link": "1GbE"}, "there is one rank"),
        ({"trainer": "paddlenlp", "use_fused_rope": True}, "cannot apply"),
        ({"model": "~models/x"}, "is not a preset"),
        ({"ranks": 2, "pipeline_parallel_degree": 2, "sharding": "stage1"}, "no gradient is summed"),
        (
            {"model": "tiny-dense", "ranks": 2, "tensor_parallel_degree": 2, "sharding": "stage1"},
            "no gradient is summed",
        ),
        (
            {"model": "tiny-dense", "model_overrides": {"num_experts": 4}},
            "model_overrides.num_experts=4: would be ignored",
        ),
        ({"rounds": 3}, "at least 5"),
        ({"data": "absent.jsonl"}, "absent.jsonl"),
        ({"output_dir": "/dev/null/x"}, "cannot write there"),
    ],
)
def test_bad_settings_are_refused_before_any_process_starts(values, message, monkeypatch):
    monkeypatch.setattr(pool, "pool_for", lambda _: pytest.fail("a process was asked for"))
    with pytest.raises(wb.InputError, match=message):
        wb.run(wb.Config(**values))


def test_effective_values_are_a_config_that_resolves_to_itself():
    first = rules.resolve(wb.Config(ranks=4, fused=False, use_fused_rope=True, loss_type="orpo")).values()
    assert (first["expert_parallel_degree"], first["sft_loss_ratio"], first["beta"]) == (4, 1, None)
    assert (first["use_fused_rope"], first["use_fused_swiglu"]) == (True, False)
    assert make_plan(wb.Config(**first)).runs[0].values() == first


def test_a_plan_drops_duplicates_and_explains_the_impossible():
    plan = make_plan(
        wb.Config(), {"ranks": [2, 5], "dispatch": ["alltoallv", "alltoall_padded"], "capacity_factor": [1, 2]}
    )
    assert (len(plan.runs), plan.duplicates, len(plan.impossible)) == (3, 1, 4)
    assert plan.runs[0].unused["capacity_factor"] == "alltoallv drops nothing"
    with pytest.raises(wb.ConfigError, match="limit of 256"):
        make_plan(wb.Config(), {"seed": range(17), "ranks": range(1, 17)})
    with pytest.raises(wb.ConfigError, match=r"write dispatch=\['allgather'\]"):
        wb.ablate(dispatch="allgather")


def test_designs():
    def cells(design):
        return ["".join(row.values()) for row in variants({"a": ["a", "A"], "b": ["b", "B", "β"]}, design)]

    assert cells("grid") == ["ab", "aB", "aβ", "Ab", "AB", "Aβ"]
    assert cells("one-at-a-time") == ["ab", "Ab", "aB", "aβ"]
    assert cells("cumulative") == ["ab", "Ab", "AB", "Aβ"]


def test_transfers_queue_on_each_level_of_the_link():
    assert parse_link(wb.Config(link={"bandwidth": "8 Gbit/s", "latency": "2 ms"}).link) == Link(1e9, 2e-3)
    wire = Wire(Link(100, 1), Link(1000, 0), ranks_per_node=2, rank=0)
    assert wire.delivery(0, {1: 500}, {1: 500}, hops=1) == 0.5
    assert wire.delivery(0, {1: 500, 2: 100, 3: 100}, {2: 300}, hops=1) == 4
    assert wire.delivery(1, {2: 100}, {}, hops=2) == 6


def test_speed_settings_suit_the_processor():
    assert "MKL_DEBUG_CPU_TYPE" in process.speed_settings("AuthenticAMD sse avx2")
    assert not any(
        "MKL_DEBUG_CPU_TYPE" in process.speed_settings(cpu) for cpu in ("GenuineIntel avx2", "AuthenticAMD sse", "")
    )


WANTED = wb.Config(
    learning_rate=1e-6, lora=True, seed=10, loss_type="or", output_dir="007", model_overrides={"rms_norm_eps": 1e-5}
)
YAML = "# mine\nLearning-Rate: 1e-6\nLoRA: yes\nseed: 010\nloss_type: OR\n"
YAML += "output_dir: 007\nmodel_overrides: {rms_norm_eps: 1e-5}\n"
JSON = '// mine\n{\n\t"learning_rate": "1e-6", /* low */\n\t"lora": true, "seed": 10, "loss_type": "or",\n'
JSON += '"output_dir": "007", "model_overrides.rms_norm_eps": 1e-5,\n}'
PASTED = (
    "```yaml\n"
    + YAML.replace("seed: ", "seed:\xa0").replace("{rms_norm_eps: 1e-5}", "\n\trms_norm_eps: '1e-5'")
    + "```\n"
)


@pytest.mark.parametrize("text", [YAML, JSON, PASTED, json.dumps(WANTED.given())])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files_as_people_save_them(text, encoding, tmp_path):
    (tmp_path / "c").write_text(text, encoding, newline="\r\n")
    assert wb.load_config("c") == WANTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ranks: 1\nRanks: 2", "line 2: ranks is given twice"),
        ("- 1", "key: value"),
        ("# nothing yet\n", "holds no settings"),
        ('{"ranks": [1,\n', "line 2"),
        ('{"ranks": 1,\n"ranks": 2}', "line 2: ranks is given twice"),
        ('// mine\n{"ranks": 1,\n"Ranks": 2}', "line 3: ranks is given twice"),
        ('// mine\n{"columns": {"prompt": "a",\n"prompt": "b"}}', "line 3: prompt is given twice"),
        ('{ // mine\n"ranks": 1\n"seed": 2}', "line 3: not JSON"),
        ('{"output_dir": "runs\\mine"} // on Windows', "a backslash"),
        ('/* deep */ {"ranks": ' + "[" * 20 + "]" * 20 + "}", "too deeply nested"),
        pytest.param("/* deeper */" + "[" * 5000, "too deeply nested", id="deeper"),
        ("ranks: &a [*a, *a]", "too deeply nested"),
        ("model: !!python/object/apply:os.getcwd []", "model=\\[\\]"),
    ],
)
def test_bad_config_files(text, message, tmp_path):
    (tmp_path / "c").write_text(text)
    with pytest.raises(wb.InputError, match=message):
        wb.load_config("c")


@pytest.mark.parametrize(
    "text",
    [
        '{"output_dir": "a//b/*c*/#d", "seed": 7,}',
        '# mine\n{"output_dir": "a//b/*c*/#d",\t# see https://example.org\n"seed":\t7}',
        '/* "seed": 1, */ {output_dir: "a//b/*c*/#d", // not C:\\mine\n"seed": 7}',
        "output_dir: a//b/*c*/#d\nseed: 7",
    ],
)
def test_a_comments_marks_are_kept_inside_a_value(text, tmp_path):
    (tmp_path / "c").write_text(text)
    assert wb.load_config("c") == wb.Config(output_dir="a//b/*c*/#d", seed=7)


@pytest.mark.parametrize(
    "text",
    [
        '# mine\n{"max_steps": 10, // short\n "lora": true}',
        '{"lora": True, /* it\'s small */ "link": None, max-steps: 010 // "quoted"\n}',
        '{"lora": true,"max_steps": 10# no space\n}',
    ],
)
def test_json_mixed_with_yaml_and_python(text, tmp_path):
    (tmp_path / "c").write_text(text)
    assert wb.load_config("c") == wb.Config(max_steps=10, lora=True)


def test_a_config_in_windows_1252(tmp_path):
    (tmp_path / "c").write_text("output_dir: Größe\n", "cp1252")
    with pytest.warns(UserWarning, match="c is not UTF-8 and was read as cp1252"):
        assert wb.load_config("c").output_dir == "Größe"


def test_a_templates_own_spaces_are_kept(tmp_path):
    (tmp_path / "c").write_text("chat_template: |\n  {{ a }}\n  \tb:\xa0\n")
    assert wb.load_config("c").chat_template == "{{ a }}\n\tb:\xa0\n"


def test_an_override_may_be_a_whole_number_with_a_point():
    assert rules.resolve(wb.Config(model_overrides={"num_experts": 8.0})).architecture.experts == 8


def test_an_emoji_survives_json(tmp_path):
    (tmp_path / "c").write_text(json.dumps({"output_dir": "runs 🙂"}))
    assert wb.load_config("c").output_dir == "runs 🙂"


def test_yaml_merges_and_harmless_repeats(tmp_path):
    (tmp_path / "c").write_text("<<: {beta: 0.3, seed: 1}\nseed: 2\nlora: true\nlora: yes\n")
    assert wb.load_config("c") == wb.Config(beta=0.3, seed=2, lora=True)


@pytest.mark.parametrize(("given", "losses"), [("dpo", ("sigmoid",)), ("DPO+sft", ("sigmoid", "sft"))])
def test_dpo_means_sigmoid(given, losses):
    assert wb.Config(loss_type=given).losses == losses


@pytest.mark.parametrize(
    ("values", "meant"),
    [
        ({"learning_rte": 1}, "learning_rate"),
        ({"bete": 1}, "beta"),
        ({"epochs": 1}, "num_train_epochs"),
        ({"lr": 1}, "learning_rate"),
        ({"batch_size": 1}, "pairs_per_step"),
        ({"loss_type": "sigmod"}, "sigmoid"),
        ({"data_parallel_degree": 2}, None),
        ({"lora_dropout": 0.1}, None),
        ({"logging_steps": 1}, None),
        ({"min_steps": 1}, None),
        ({"loss_type": "cpo"}, None),
        ({"loss_type": "grpo"}, None),
    ],
)
def test_only_plausible_names_are_suggested(values, meant):
    with pytest.raises(wb.InputError) as refusal:
        wb.Config(**values)
    assert re.findall(r"Did you mean '(\w+)'", str(refusal.value)) == ([meant] if meant else [])


def test_command_line_values():
    assert parse_axis("link", "none,1GbE") == [None, "1GbE"]
    assert parse_axis("sharding", "none,stage1") == ["none", "stage1"]
    assert parse_axis("loss_type", '["ipo", ["sigmoid", "sft"]]') == ["ipo", ["sigmoid", "sft"]]
    assert parse_value("chat_template", "{{ messages }}") == "{{ messages }}"
    assert wb.Config(loss_type=parse_value("loss_type", "sigmoid,sft")).losses == ("sigmoid", "sft")


fuzz = settings(
    max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
words = st.sampled_from(
    ["tiny-dense", "1GbE", "or", "true", "1e999", "", "\0", "²", "num_experts", "hidden_size", "rope_scaling"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.floats() | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
)


@fuzz
@given(st.dictionaries(st.sampled_from(list(wb.Config.settings())), values, max_size=3))
def test_any_values_give_a_plan_or_a_clear_error(settings):
    try:
        plan = make_plan(wb.Config(**settings))
    except wb.InputError as error:
        assert str(error)
    else:
        assert wb.Config(**plan.runs[0].values())


@fuzz
@given(
    st.sampled_from([YAML, JSON]),
    st.integers(0, 130),
    st.integers(0, 9),
    st.binary(max_size=3) | st.sampled_from([b"[", b'"', b"? ", b"*", b":"]),
)
def test_any_damage_to_a_file_gives_a_config_or_a_clear_error(tmp_path, text, at, cut, junk):
    (tmp_path / "c").write_bytes(text.encode()[:at] + junk + text.encode()[at + cut :])
    try:
        assert isinstance(wb.load_config(tmp_path / "c"), wb.Config)
    except wb.InputError as error:
        assert str(error)


def test_overrides_that_suit_only_some_runs_leave_the_others_to_run():
    top_k = "model_overrides.num_experts_per_tok"
    plan = make_plan(wb.Config(), {"model_overrides.num_experts": [4, 24], top_k: [2, 8]})
    assert len(plan.runs) == 3 and "is more than the 4 experts" in plan.impossible[0][1]
    *moe, dense = make_plan(wb.Config(), {"model": ["tiny-moe", "tiny-dense"], top_k: [1, 4]}).runs
    assert [run.architecture.top_k for run in moe] == [1, 4]
    assert dense.unused[top_k] == "the model has no experts" and dense.values()["model_overrides"] == {}


@pytest.mark.parametrize(("ranks", "said"), [(1, True), (2, False)])
def test_a_dispatcher_with_nothing_to_send_says_so(ranks, said):
    notices = rules.resolve(wb.Config(dispatch="allgather", ranks=ranks)).notices
    assert any("No token travels" in notice for notice in notices) == said


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        ({"cpu.max": "150000 100000\n", "memory.max": "1000000\n"}, (2, 10**6)),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": "7"}, (3, 7)),
        ({"cpu.max": "max 100000", "memory.max": "max"}, (32, psutil.virtual_memory().total)),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, (32, psutil.virtual_memory().total)),
    ],
)  # fmt: skip
def test_a_containers_limits_count(files, limits, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.cores(), machine.memory_bytes()) == limits
