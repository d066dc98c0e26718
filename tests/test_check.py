"""`workbench check`, on studies whose registered code is then changed."""

import runpy
import shutil
from pathlib import Path

import pytest

import workbench as wb
from workbench.catalog import registry
from workbench.results.regression import has_fallen
from workbench.results.statistics import Speedup

BASE = wb.Config(model_overrides={"num_hidden_layers": 1}, pairs_per_step=2, max_steps=2, output_dir="saved")
OWN_CODE = """
import time
import workbench as wb
from workbench.parallel import dispatch

@wb.register("dispatcher")
def mine(x, experts, weights, exchange):
    {body}
"""
SOUND = "return dispatch.alltoallv(x, experts, weights, exchange)"


def write(body):
    Path("mine.py").write_text(OWN_CODE.format(body=body))


def save_study(body=SOUND, **settings):
    write(body)
    runpy.run_path("mine.py")
    study = wb.ablate(BASE.replace(**settings), dispatch=["alltoallv", "mine"], fresh=True)
    registry.install([])
    return study


def results(table):
    return [line.split(" | ")[-1].strip(" |*") for line in table.splitlines()[2:]]


def test_an_unchanged_study_passes_and_its_folder_is_only_read(workbench):
    wb.ablate(BASE.replace(ranks=2, rounds=0), dispatch=["allgather", "alltoallv"], lora=[False, True])
    before = sorted(Path().rglob("*"))
    table, _ = workbench("check", "saved")
    assert table.startswith("| Run | Gradients | Bytes, counted |") and results(table) == 4 * ["passed"]
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("return dispatch.alltoallv(x, experts, weights.detach(), exchange)", "| mine | **changed:** gradient 1 of"),
        ("return dispatch.allgather(x, experts, weights, exchange)", " → "),
        ("raise ValueError('a | b')", r"**does not run:** rank"),
    ],
    ids=["gradients", "bytes", "failure"],
)
def test_a_change_fails_the_check(workbench, body, said):
    save_study(ranks=2, rounds=0)
    write(body)
    table, _ = workbench("check", "saved", "--register", "mine.py", status=1)
    assert results(table) == ["passed", "failed"] and said in table
    assert {line.replace(r"\|", "").count("|") for line in table.splitlines()} == {6}


def test_a_registered_optimizer_that_has_lost_its_decay_fails_the_check(workbench):
    source = """import workbench as wb
from workbench_kernels import adamw

@wb.register("kernel", replaces="use_fused_adamw")
def mine(slots, *rest):
    return adamw.fused([slot._replace(decay=1 * slot.decay) for slot in slots], *rest)
"""
    Path("mine.py").write_text(source)
    runpy.run_path("mine.py")
    wb.run(BASE.replace(use_fused_adamw="mine", weight_decay=0.01))
    Path("lost.py").write_text(source.replace("1 * slot", "0 * slot"))
    assert "is not AdamW's" in workbench("check", "saved", "--register", "lost.py", status=1)[0]


@pytest.mark.slow
def test_a_speedup_that_has_fallen_fails_the_check(workbench):
    wb.ablate(BASE.replace(rounds=0), dispatch=["alltoallv"])  # an older baseline, which shares no round
    save_study(rounds=12)
    write(f"time.sleep(0.03); {SOUND}")
    table, _ = workbench("check", "saved", "--register", "mine.py", status=1)
    assert results(table) == ["passed", "failed"] and "**fell:**" in table and "**changed" not in table


@pytest.mark.parametrize(
    ("now", "fallen"),
    [(Speedup(1.5, 1.4, 1.6), True), (Speedup(1.5, 1.0, 2.25), False), (Speedup(1.95, 1.94, 1.96), False),
     (Speedup(3.0, 2.9, 3.1), False), (Speedup(1.0), False)],
)  # fmt: skip
def test_a_fall_is_clear_beyond_the_noise_and_the_resolution(now, fallen):
    assert has_fallen(Speedup(2.0, 1.99, 2.01), now, resolution=0.05) == fallen


def test_what_cannot_be_checked_is_bad_input(workbench):
    save_study(rounds=0)
    assert "--register" in workbench("check", "saved", status=2)[1]
    Path("broken.py").write_text("1 / 0")
    assert "ZeroDivisionError" in workbench("check", "saved", "--register", "broken.py", status=2)[1]
    next(Path("saved").glob("*.run.zip")).write_text("")
    assert "cannot be checked whole" in workbench("check", "saved", status=2)[1]
    assert "nowhere" in workbench("check", "nowhere", status=2)[1]


@pytest.mark.slow
def test_a_study_of_the_first_release_has_the_same_gradients_and_bytes_today(workbench):
    shutil.copytree(Path(__file__).parent / "released" / "format-1", "saved", ignore=shutil.ignore_patterns("rounds"))
    assert results(workbench("check", "saved")[0]) == ["passed", "passed"]
