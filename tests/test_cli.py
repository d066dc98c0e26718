import json
from pathlib import Path

import pytest

from workbench.catalog.dispatchers import DISPATCHERS
from workbench.cli import device_checks, doctor
from workbench.errors import RunError
from workbench.machine import cores

QUICK = ["--set", "max_steps=2", "--set", "pairs_per_step=2"]


def test_run_prints_one_document(workbench):
    Path("c.yaml").write_text("ranks: 2\nmax_steps: 9\n")
    run = json.loads(workbench("run", "c.yaml", *QUICK, "--json")[0])
    assert (run["status"], run["config"]["expert_parallel_degree"]) == ("ok", 2) and run["peak_memory_bytes"] > 1e8
    assert [step["step"] for step in run["steps"]] == [1, 2]
    assert run["steps"][0].keys() >= {"loss", "grad_norm", "seconds", "tokens"}
    assert run["comm"][0].keys() == {"rank", "purpose", "pass", "op", "calls", "bytes_sent"}


def test_ablate_and_report(workbench):
    axes = ["--vary", "model_overrides.num_experts_per_tok=1,2", "--vary", "recompute=false,true"]
    out, _ = workbench("ablate", *QUICK, *axes, "--set", "rounds=0", "--set", "output_dir=my study", "--json")
    runs = json.loads(out)["runs"]
    assert [run["config"]["model_overrides"]["num_experts_per_tok"] for run in runs] == [1, 1, 2, 2]
    assert all(run["parity"]["verdict"] == "same" and run["speedup"].keys() >= {"ratio", "low", "high"} for run in runs)
    workbench("report", "my study", "-o", "again.html")
    assert "top-1" in Path("again.html").read_text()


def test_a_base_may_need_its_axes_to_be_possible(workbench):
    layout = ["--set", "tensor_parallel_degree=2", "--vary", "ranks=1,2", "--set", "rounds=0"]
    study = json.loads(workbench("ablate", *QUICK, *layout, "--json")[0])
    assert [run["config"]["ranks"] for run in study["runs"]] == [2] and "Not run" in study["notices"][0]


def test_exit_statuses(workbench):
    assert workbench("run", "--set", "rnks=2", "--json", status=2) == (
        "",
        "error: rnks=2: is not a setting. Did you mean 'ranks'?\n",
    )
    assert "folder that exists" in workbench("ablate", "--report", "no/r.html", status=2)[1]
    assert "no readable run" in workbench("report", ".", status=2)[1]
    out, _ = workbench("run", *QUICK, "--set", "learning_rate=1e30", "--json", status=1)
    assert json.loads(out)["status"] == "failed"


@pytest.mark.slow
def test_score_and_data(workbench):
    Path("p.csv").write_text("prompt,chosen,rejected\nHi,NA,007\nHo,same,same\n")
    (row,) = json.loads(workbench("score", "--set", "data=p.csv", "--json")[0])
    assert list(row) == ["prompt_tokens", "chosen_tokens", "rejected_tokens", "chosen_logp", "rejected_logp"]
    assert (row["chosen_tokens"], row["rejected_tokens"]) == (3, 4)
    out, err = workbench("data", "p.csv", "--pairs")
    assert json.loads(out) == {"prompt": [{"role": "user", "content": "Hi"}], "chosen": "NA", "rejected": "007"}
    assert "p.csv:3" in err


def test_export(workbench):
    workbench("run", *QUICK, "--set", "model=tiny-dense", "--set", "save_steps=2", "--set", "output_dir=out")
    workbench("export", "out", "weights")
    assert Path("weights/model.safetensors").exists()
    Path("c.yaml").write_text("model: weights\nbeta: 0.3\n")
    workbench("export", "c.yaml", "launch", "--launch-file")
    run = json.loads(workbench("run", "launch/dpo_argument.json", *QUICK, "--json")[0])
    assert run["config"]["beta"] == 0.3


def test_a_launch_file_for_another_trainer_keeps_bfloat16_and_prints_its_command(workbench):
    Path("p.jsonl").write_text('{"prompt": "Hi", "chosen": "Hello", "rejected": "No"}\n')
    Path("theirs.yaml").write_text("model_name_or_path: tiny-dense\ntrain_dataset_path: p.jsonl\nbf16: true\n")
    out, _ = workbench("export", "theirs.yaml", "launch", "--launch-file", "--target", "paddleformers")
    assert out.splitlines()[-1].endswith(f"paddleformers-cli train {Path('launch/run.yaml').resolve()}")
    assert "compute_type: bf16" in Path("launch/run.yaml").read_text()
    assert "--target is for" in workbench("export", "out", "weights", "--target", "paddlenlp", status=2)[1]


def test_lab_copies_the_notebooks_and_keeps_edits(workbench):
    workbench("lab", "--copy-only")
    first = min(Path("notebooks").iterdir())
    first.write_text("mine")
    workbench("lab", "--copy-only")
    assert first.name.startswith("01") and first.read_text() == "mine"


@pytest.mark.slow
def test_doctor_verifies_every_kind_of_layout(workbench):
    checks = json.loads(workbench("doctor", "--verify", "--json")[0])
    layouts = [check["name"] for check in checks if check["name"].startswith("parity")]
    assert len(layouts) == len(device_checks.ALL_LAYOUTS)
    assert {f"parity, ranks=2, dispatch={name}" for name in DISPATCHERS} <= set(layouts)


@pytest.mark.slow
def test_a_run_says_what_limits_its_figures(workbench):
    rows = ["prompt,chosen,rejected", "Un café ?,Très volontiers,Non", "Du thé ?,Oui,Oui"]
    Path("pairs.csv").write_bytes("\n".join(rows).encode("cp1252"))
    data = ["--set", "data=pairs.csv", "--set", "eval_data=pairs.csv", "--set", f"threads={cores() + 1}"]
    _, said = workbench("run", *QUICK, *data, "--set", "model=tiny-dense")
    for words in ("is not UTF-8", "of eval_data were skipped", "1 of the 1 held-out pairs were also", "oversubscribed"):
        assert words in said


def test_doctor_gives_a_fix_for_what_is_bad_and_only_for_that(workbench, monkeypatch):
    def fail(**_):
        raise RunError("rank 0 died")

    monkeypatch.setattr(doctor, "_trial", fail)
    monkeypatch.setattr(doctor, "_rates", lambda _: "fast")
    monkeypatch.setattr(device_checks, "kernels", lambda _: [])
    out, _ = workbench("doctor", status=1)
    assert "BAD one rank: rank 0 died\n    Fix: pip install" in out and "ok  matrix rate: fast\nBAD MPI" in out


def test_verifying_a_missing_gpu_is_a_failed_check():
    (check,) = device_checks.parity("gpu", [{}])
    assert not check.ok and "paddlepaddle-gpu" in check.found
