"""Each kernel against its plain twin, beside what this machine can do."""

import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from workbench.config import KERNELS, Config
from workbench.errors import refuse, suggest
from workbench.rules import resolve
from workbench.runner.job import order
from workbench.sweeps.result import Sweep, counts, events_of, gather, listed

SHAPES = {
    "tiny": {"hidden": 128, "mlp": 256, "heads": 8, "kv_heads": 4, "vocab": 260},
    "SmolLM2-135M": {"hidden": 576, "mlp": 1536, "heads": 9, "kv_heads": 3, "vocab": 49152},
    "Qwen2-7B": {"hidden": 3584, "mlp": 18944, "heads": 28, "kv_heads": 4, "vocab": 152064},
}


def machine_rates(config: Config | None = None, stop: threading.Event | None = None) -> dict[str, Any]:
    """Measured on one rank: `bytes_per_second` of memory traffic, `flops` of float32 products, and more."""
    resolved = resolve(config or Config())
    return events_of(resolved, order("training.kernel_timing:rates", resolved, {}), stop)[0][0].values


def sweep_kernels(
    *, kernels: Any = None, tokens: Any = (128, 512), widths: Any = "SmolLM2-135M", config: Config | None = None,
    rounds: int = 5, stop: threading.Event | None = None, say: Callable[[str], None] | None = None,
) -> Sweep:  # fmt: skip
    """Forward and backward of each kernel and its twin: time, memory and largest error.

    `kernels`, `tokens` and `widths` (names of `SHAPES`) take one value or a list. `config` can set
    `threads`, or name a registered kernel in its toggle to time that in place of the built-in one.
    """
    config, toggles = config or Config(), {module: toggle for toggle, module in KERNELS.items()}
    names = [KERNELS.get(name, name) for name in listed("kernels", toggles.keys() if kernels is None else kernels)]
    for field, asked, known in (("kernels", names, toggles), ("widths", listed("widths", widths), SHAPES)):
        for name in asked:
            if name not in known:
                raise refuse(field, name, f"is unknown. {suggest(str(name), known)}")
    for field in sorted(config.model_fields_set - {"threads", *(toggles[name] for name in names)}):
        raise refuse(field, getattr(config, field), "would be ignored in timing these kernels. Leave it out")
    for toggle in (toggle for toggle in KERNELS if getattr(config, toggle) is False):
        raise refuse(toggle, False, "would time the twin against itself. Leave it out")
    resolved, sizes, rounds = resolve(config), counts("tokens", tokens), counts("rounds", rounds)[0]
    about = machine_rates(config, stop)

    def rows() -> Iterator[dict[str, Any]]:
        for width, name in itertools.product(listed("widths", widths), names):
            if say:
                say(f"{name} at {width}")
            values = {"kernel": name, "shape": SHAPES[width], "tokens": sizes, "rounds": rounds}
            for events in events_of(resolved, order("training.kernel_timing:compare", resolved, values), stop):
                row = {"kernel": name, "widths": width, **events[0].values}
                work, seconds = row.pop("work"), row["fused_seconds"]
                limit = about["bytes_per_second" if row["bound"] == "memory" else "flops"]
                yield row | {"speedup": row["plain_seconds"] / seconds, "share_of_limit": work / seconds / limit}

    return gather("kernels", rows(), about)
