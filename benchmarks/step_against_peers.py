"""A DPO step on SmolLM2-135M: this trainer, the matrix libraries, TRL and PaddleNLP, in one run. About 25 minutes.

make benchmark DATA=hh_bench_32.jsonl
python benchmarks/step_against_peers.py hh_bench_32.jsonl rate bfloat16   # some of the parts
"""

import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import peers
import workbench as wb
from workbench.results.environment import environment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = sys.argv[1]
FLOP = 5.6e12  # of the weights' products in steps 2 to 8 of that file
BASE = wb.Config(model=MODEL, data=DATA, shuffle=False, pairs_per_step=4, max_steps=8)


def figures(run: wb.Run) -> dict:
    if run.status != "ok":
        sys.exit(run.error)
    return run.steps[["loss", "grad_norm", "seconds"]].to_dict("list") | {"peak": run.peak_memory_bytes}


def ours(**settings: object) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        run = wb.run(BASE.replace(output_dir=folder, **settings))
    wb.shutdown()
    if len(operators := run.table("operators")):
        shares = operators.groupby("operator")["seconds"].sum() / operators["seconds"].sum()
        print(run.implementations["use_fused_linear"], shares.sort_values(ascending=False).round(3).to_dict())
    return figures(run)


def trl(dtype: str) -> dict:
    return json.loads(peers.run("peer_trl.py", MODEL, DATA, dtype).splitlines()[-1])


def seconds(found: dict) -> float:
    return sum(found["seconds"][1:])


def show(name: str, found: dict, other_name: str, other: dict) -> None:
    losses = np.abs(np.subtract(found["loss"], other["loss"]))
    print(
        f"{name:20} steps 2-8 {seconds(found):6.1f} s, peak {found['peak'] / 1e9:.2f} GB. Against {other_name}:",
        f"{seconds(found) / seconds(other):.2f}x the time, loss off by {losses.mean():.1e} (at most {losses.max():.1e}),",
        f"norm by at most {np.abs(np.divide(found['grad_norm'], other['grad_norm']) - 1).max():.1e}.",
        found.get("note", ""),
        flush=True,
    )


def library_rates() -> dict[str, list[float]]:
    """Of each try. The two variables would hold OpenBLAS to AVX2."""
    unheld = {
        name: value for name, value in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    script = [sys.executable, str(peers.HERE / "library_rates.py")]
    return json.loads(subprocess.run(script, env=unheld, capture_output=True, text=True, check=True).stdout)


def rate() -> None:
    """Three runs, with the libraries timed before, between and after them."""
    tries = collections.defaultdict(list, library_rates())
    runs = []
    for _ in range(3):
        runs.append(ours(profile_operators=True))
        for name, own in library_rates().items():
            tries[name] += own
    print({name: f"{np.median(own) / 1e9:.0f} (best {max(own) / 1e9:.0f}) GFLOP/s" for name, own in tries.items()})
    usual = max(np.median(own) for own in tries.values())
    best = max(max(own) for own in tries.values())
    for found in runs:
        own = FLOP / seconds(found)
        print(
            f"steps 2-8 {seconds(found):.1f} s, peak {found['peak'] / 1e9:.2f} GB, {own / 1e9:.0f} GFLOP/s:",
            f"{own / usual:.0%} of the best library's median, {own / best:.0%} of its best try",
            flush=True,
        )


def bfloat16() -> None:
    """Both types step by step in turn."""
    with tempfile.TemporaryDirectory() as folder:
        study = wb.ablate(BASE.replace(output_dir=folder, rounds=5), dtype=["float32", "bfloat16"])
    wb.shutdown()
    wide, narrow = study.comparisons
    show("bfloat16", figures(narrow.run), "float32", figures(wide.run))
    print(f"In turn: {narrow.speedup}; {narrow.run.implementations['use_fused_linear']}; {narrow.parity.reason}")


def against_peers() -> None:
    first = ours()
    show("workbench", first, "itself", first)
    show("PaddleNLP, packed", ours(trainer="paddlenlp"), "the workbench", first)
    wide = trl("float32")
    show("TRL", wide, "the workbench", first)
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        print("This processor has no bfloat16 instructions, so that type is not compared.")
        return
    narrow = trl("bfloat16")
    show("TRL, bfloat16", narrow, "TRL", wide)
    own_narrow = ours(dtype="bfloat16")
    show("workbench, bfloat16", own_narrow, "the workbench", first)
    show("TRL, bfloat16", narrow, "the workbench's bfloat16", own_narrow)


PARTS = {"rate": rate, "bfloat16": bfloat16, "peers": against_peers}
print(environment()["processor"], flush=True)
for part in sys.argv[2:] or PARTS:
    PARTS[part]()
