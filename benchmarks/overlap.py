"""The three kinds of overlap on tiny-moe and 2 ranks, over an emulated link and over none. About 7 minutes."""

import tempfile

import workbench as wb
from workbench.results.environment import environment

COMPUTE = ("reference", "forward", "backward", "optimizer")
BASE = wb.Config(ranks=2, dispatch="alltoallv", output_dir=tempfile.mkdtemp())


def speedups(link: str | None) -> None:
    for row in wb.ablate(BASE.replace(link=link, rounds=60), overlap=["none", "halves", "paired"]).comparisons:
        phases = row.timing.phases
        print(
            f"link {link}, {row.label:15} {row.speedup}; parity {row.parity};",
            f"compute {sum(phases[name] for name in COMPUTE) * 1e3:.0f} ms,",
            f"exposed {phases['communication'] * 1e3:.0f} ms, waiting {phases['waiting'] * 1e3:.0f} ms",
            flush=True,
        )


def cost_of_halves() -> None:
    """A pass's time against its pairs, on one rank. What is left at no pairs is paid twice by two halves."""
    study = wb.ablate(wb.Config(threads=1, rounds=20, output_dir=BASE.output_dir), pairs_per_step=[4, 2])
    whole, half = (sum(row.timing.phases[name] for name in COMPUTE[:3]) * 1e3 for row in study.comparisons)
    print(f"one rank: 4 pairs {whole:.0f} ms, twice 2 pairs {2 * half:.0f} ms", flush=True)


print(environment()["processor"], flush=True)
speedups("1GbE")
speedups(None)
cost_of_halves()
