"""The ledger and the emulated link against a real network. Needs root, `ip` and `tc`.

It moves into a network namespace of its own, where MPI talks TCP over a loopback that nothing else uses.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd

import workbench as wb
from workbench import wire

if sys.argv[1:2] != ["--inside"]:
    tcp = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
    os.execvpe("unshare", ["unshare", "--net", sys.executable, __file__, "--inside", *sys.argv[1:]], os.environ | tcp)
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
os.chdir(tempfile.mkdtemp())
DISPATCHERS = ["allgather", "alltoallv", "alltoallv_dedup", "alltoall_padded"]
EXCHANGES = "step > 1 and purpose in ('dispatch', 'combine', 'routing')"
# Experts as heavy as attention and the shared expert together, so that each exchange has compute to hide behind.
SHAPE = {"hidden_size": 256, "num_experts": 8, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 128}
HEAVY = wb.Config(ranks=2, model_overrides=SHAPE, pairs_per_step=24, max_steps=5)


def loopback_bytes() -> int:
    return next(int(line.split()[9]) for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)


def throttle(megabits: int | None) -> None:
    """Both directions share this one queue, so it stands for a duplex link of half the rate."""
    shape = ["replace", "dev", "lo", "root", "tbf", "rate", f"{megabits}mbit", "burst", "70k", "latency", "2s"]
    subprocess.run(["tc", "qdisc", *(shape if megabits else ["del", "dev", "lo", "root"])], check=True)


def counters() -> None:
    """The kernel's count also holds TCP's headers and the ranks' reports to this process."""
    for name in DISPATCHERS:
        config = wb.Config(ranks=2, dispatch=name, pairs_per_step=16, max_steps=8)
        wb.run(config.replace(max_steps=1))
        before = loopback_bytes()
        with mock.patch.object(wire, "decode", wraps=wire.decode) as decode:
            run = wb.run(config)
        kernel = loopback_bytes() - before
        reports = sum(len(call.args[0]) for call in decode.call_args_list)
        ledger = run.ledger["bytes_sent"].sum()
        print(
            f"{name:16} ledger {ledger / 1e6:7.1f} MB, kernel {kernel / 1e6:7.1f} MB: {kernel / ledger - 1:+.2%};",
            f"less {reports / 1e6:.1f} MB of reports: {(kernel - reports) / ledger - 1:+.2%}",
            flush=True,
        )


def exchange_time() -> None:
    layer = {"top_k": 2, "tokens": 1024, "rounds": 5}
    emulated = wb.sweep_dispatch(**layer, link="500Mbit/s+20us").table
    throttle(1000)
    real = wb.sweep_dispatch(**layer).table
    throttle(None)
    for name, a, b in zip(DISPATCHERS, emulated["exchange_seconds"], real["exchange_seconds"], strict=True):
        print(f"{name:16} emulated {a * 1e3:6.1f} ms, throttled {b * 1e3:6.1f} ms: {a / b - 1:+.1%}", flush=True)


def exposed(run: wb.Run) -> pd.Series:
    """Seconds of the exchanges after warm-up, over all ranks, by pass."""
    calls = run.table("calls").query(EXCHANGES)
    return calls.groupby("pass")["exposed"].sum()


def overlap() -> None:
    for kind, link in (("emulated", "800Mbit/s+20us"), ("throttled", None)):
        if not link:
            throttle(1600)
        for micro_batches in (1, 2):
            config = HEAVY.replace(link=link, micro_batches=micro_batches, rounds=5)
            plain, *others = wb.ablate(config, overlap=["none", "halves", "paired"], fresh=True).comparisons
            share = exposed(plain.run).sum() / plain.run.steps["seconds"][1:].sum() / 2  # ranks
            print(f"{kind}, {micro_batches} micro-batch(es): exchanges are {share:.0%} of the step")
            for row in others:
                hidden = 1 - exposed(row.run).sum() / exposed(plain.run).sum()
                by_pass = (1 - exposed(row.run) / exposed(plain.run)).round(2).to_dict()
                print(f"  {row.label} hides {hidden:.0%}, {by_pass}; {row.speedup}; parity {row.parity}", flush=True)
    throttle(None)


def left_exposed() -> None:
    """What paired does not hide, in ms a step and rank. With no throttle, that is the cores' own copying."""
    for megabits in (1600, None):
        throttle(megabits)
        for settings in ({}, {"overlap": "paired"}, {"overlap": "paired", "micro_batches": 2}):
            calls = wb.run(HEAVY.replace(**settings)).table("calls").query(EXCHANGES)
            exposed = calls.groupby(["pass", "purpose"])["exposed"].sum() * 1e3 / (4 * 2)  # steps and ranks
            print(megabits, settings, f"{exposed.sum():.0f} ms:", exposed.round().to_dict(), flush=True)


PARTS = {part.__name__: part for part in (counters, exchange_time, overlap, left_exposed)}
for name in sys.argv[2:] or PARTS:
    PARTS[name]()
