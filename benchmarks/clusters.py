"""Two hops, narrow payloads, placement and sharding. About 15 minutes.

python benchmarks/clusters.py hh_bench_32.jsonl
python benchmarks/clusters.py hh_bench_32.jsonl two_hop sharding   # some of the parts
"""

import sys
import tempfile

import numpy as np

import workbench as wb
from workbench.forecasting.routing import reach
from workbench.results.environment import environment
from workbench.results.recordings import Recording, try_placement
from workbench.topology.placement import Placement, place

BASE = wb.Config(output_dir=tempfile.mkdtemp())
REAL = BASE.replace(data=sys.argv[1], shuffle=False, pairs_per_step=4)


def two_hop() -> None:
    shape = {"num_experts": 32, "num_experts_per_tok": 8}
    base = BASE.replace(model_overrides=shape, forced_routing="uniform", pairs_per_step=16, max_steps=2)
    study = wb.ablate(base.replace(ranks=8, ranks_per_node=4, rounds=0), dispatch=["alltoallv", "two_hop"])
    crossing = []
    for run in study:
        ledger = run.ledger.query("purpose in ('dispatch', 'combine')")
        crossing.append(ledger[ledger["rank"] // 4 != ledger["peer"] // 4]["bytes_sent"].sum())
    tokens = study[1].steps["copies"].sum() / 8  # over the layers
    formula = 3 * 2 * tokens * 128 * 4 * reach(32, 8, 16)  # three passes, there and back
    print(f"between nodes: {crossing[1] / formula:.4f} of the formula, {crossing[1] / crossing[0]:.3f} of alltoallv's")
    slow = base.replace(ranks=4, ranks_per_node=2, link="100MbE", pairs_per_step=8, rounds=5)
    for row in wb.ablate(slow, dispatch=["alltoallv", "alltoallv_dedup", "two_hop"]).comparisons:
        print(f"{row.label:16} {row.speedup}; parity {row.parity}", flush=True)


def payloads() -> None:
    base = BASE.replace(ranks=2, link="500Mbit/s+50us", max_steps=2, rounds=5)
    for forced in (None, "uniform"):
        for row in wb.ablate(
            base.replace(forced_routing=forced), dispatch_dtype=[None, "bfloat16", "float8"]
        ).comparisons:
            run = row.run
            sent = run.ledger.query("purpose == 'dispatch'")["bytes_sent"].sum()
            print(
                f"forced {forced}, {row.label}: {sent / 1e6:.3f} MB; {row.speedup}; off by {row.parity.error}",
                flush=True,
            )


def placement() -> None:
    granite = REAL.replace(model="ibm-granite/granite-3.1-1b-a400m-instruct", lora=True, record_routing=True)
    recording = Recording.of(wb.run(granite.replace(max_steps=8, loss_type="simpo")))
    for ranks_per_node, redundant in ((1, 0), (4, 0), (4, 8)):
        before, after = (loads[0] - 1 for loads in try_placement(recording, 8, ranks_per_node, redundant))
        print(
            f"{ranks_per_node} a node, {redundant} copies: excess {before:.1%} to {after:.1%}, {1 - after / before:.0%} less"
        )
    nodes = []
    for layer in np.unique(recording.layers):
        chosen, steps = (rows[recording.layers == layer] for rows in (recording.chosen, recording.steps))
        placements = Placement(np.arange(32), 8), place(chosen[steps <= 4], 32, 8, ranks_per_node=2)
        reached = [np.sort(placed.slots_of(chosen[steps > 4]) // 8) for placed in placements]
        nodes.append([1 + np.count_nonzero(np.diff(own)) / len(own) for own in reached])
    print(
        "Of 4 nodes, a token reaches {:.2f} in order, and {:.2f} when placed".format(*np.mean(nodes, axis=0)),
        flush=True,
    )


def sharding() -> None:
    base = REAL.replace(model="HuggingFaceTB/SmolLM2-135M-Instruct", ranks=4, max_steps=2, rounds=0)
    study = wb.ablate(base, sharding=["none", "stage1", "stage2", "stage3"])
    kinds = wb.plots.memory_by_kind.data(study)
    state = kinds[["weights", "gradients", "optimizer"]].sum(axis=1)
    table = (
        (kinds / 1e6)
        .round()
        .assign(share=state / state.iloc[0], peak=[run.peak_memory_bytes // 10**6 for run in study])
    )
    print(table.assign(parity=[str(row.parity) for row in study.comparisons]).to_string(), flush=True)


PARTS = {"two_hop": two_hop, "payloads": payloads, "placement": placement, "sharding": sharding}
print(environment()["processor"], flush=True)
for part in sys.argv[2:] or PARTS:
    PARTS[part]()
    wb.shutdown()
