"""The tables of losses and dispatchers, and the user's additions to them and to the kernels.

A row names its code and does not import it, so the notebook can list and check choices without
loading Paddle. (A kernel's row is its field in `Config`.)
"""

import dataclasses
import importlib
import linecache
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

from workbench.errors import InputError, suggest
from workbench.files import digest
from workbench.portable import source_of

Kind = Literal["loss", "dispatcher", "kernel"]


@dataclasses.dataclass(frozen=True)
class Entry:
    target: str  # "module:function", or the function's name in `source`
    reads: tuple[str, ...] = ()  # the Config fields that only some rows read
    reference: bool = True  # a loss that needs the reference model
    coupled: bool = False  # a loss in which a pair's term depends on the other pairs
    replaces: str | None = None  # a kernel: the toggle that can select it
    source: str | None = None  # the user's code

    def load(self) -> Callable[..., Any]:
        if self.source is None:
            module, name = self.target.split(":")
            return getattr(importlib.import_module(module), name)
        file = f"<registered {self.target} {digest(self.source)}>"
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(True), file)  # for tracebacks
        namespace: dict[str, Any] = {"__name__": "registered"}
        exec(compile(self.source, file, "exec"), namespace)
        return namespace[self.target]


def _loss(function: str, *reads: str, **flags: Any) -> Entry:
    return Entry(f"workbench.training.losses:{function}", reads, **flags)


def _dispatcher(function: str, *reads: str) -> Entry:
    return Entry(f"workbench.parallel.dispatch:{function}", reads)


_RATIO = ("beta", "ld_alpha")
_MARGIN = (*_RATIO, "f_divergence_type")

LOSSES: dict[str, Entry] = {
    "sigmoid": _loss("sigmoid", *_MARGIN, "label_smoothing", "reference_free"),
    "sigmoid_norm": _loss("sigmoid_norm", *_MARGIN),
    "hinge": _loss("hinge", *_MARGIN, "reference_free"),
    "ipo": _loss("ipo", *_MARGIN, "reference_free"),
    "robust": _loss("robust", *_MARGIN, "label_smoothing"),
    "exo_pair": _loss("exo_pair", *_MARGIN, "label_smoothing"),
    "udpo": _loss("udpo", *_MARGIN, "label_smoothing"),
    "nca_pair": _loss("nca_pair", *_RATIO),
    "bco_pair": _loss("bco_pair", *_RATIO),
    "sppo_hard": _loss("sppo_hard", *_RATIO),
    "apo_zero": _loss("apo_zero", *_RATIO),
    "apo_down": _loss("apo_down", *_RATIO),
    "discopop": _loss("discopop", *_MARGIN, "discopop_tau"),
    "dpop": _loss("dpop", *_RATIO, "dpop_lambda"),
    "simpo": _loss("simpo", *_RATIO, "label_smoothing", "simpo_gamma", reference=False),
    "or": _loss("odds_ratio", "ld_alpha", reference=False),
    "orpo": _loss("odds_ratio", "ld_alpha", reference=False),  # with sft_loss_ratio 1
    "sft": _loss("sft", reference=False),
    "aot": _loss("aot", *_RATIO, "label_smoothing", coupled=True),
    "aot_unpaired": _loss("aot_unpaired", *_RATIO, "label_smoothing", coupled=True),
    "kto_pair": _loss("kto_pair", *_RATIO, coupled=True),
}

DISPATCHERS: dict[str, Entry] = {
    "allgather": _dispatcher("allgather"),
    "alltoallv": _dispatcher("alltoallv"),
    "alltoallv_dedup": _dispatcher("alltoallv_dedup"),
    "alltoall_padded": _dispatcher("alltoall_padded", "capacity_factor"),
}

USER_KERNELS: dict[str, Entry] = {}

TABLES: dict[Kind, dict[str, Entry]] = {"loss": LOSSES, "dispatcher": DISPATCHERS, "kernel": USER_KERNELS}

listeners: list[Callable[[], None]] = []
"""Called after each registration, so that widgets already on screen can offer the new row."""


# Helpers that read a setting on a user's behalf.
_IMPLIES = {"margin": "f_divergence_type", "margin_per_token": "f_divergence_type", "smoothed": "label_smoothing"}


def add(kind: Kind, function: Callable[..., Any], name: str, reads: Iterable[str] | None, **flags: Any) -> None:
    if kind not in TABLES:
        raise InputError(f"cannot register a {kind!r}. {suggest(str(kind), TABLES)}")
    for taken, entry in TABLES[kind].items():  # settings are read in any case
        if taken.lower() == name.lower() and (entry.source is None or taken != name):
            built_in = "built-in " * (entry.source is None)
            raise InputError(f"{taken!r} is a {built_in}{kind} already; register yours with another name=")
    source = source_of(function)
    if reads is None:
        words = set(re.findall(r"\w+", source))
        words |= {field for word, field in _IMPLIES.items() if word in words}
        called = [entry for entry in TABLES[kind].values() if entry.target.split(":")[-1] in words]
        words |= {field for entry in called for field in entry.reads if "workbench" in words}
        reads = {field for entry in TABLES[kind].values() for field in entry.reads if field in words}
        reads |= {"ld_alpha"} if kind == "loss" else set()  # applied before any loss sees the scores
    TABLES[kind][name] = Entry(function.__name__, tuple(sorted(reads)), source=source, **flags)
    for listener in list(listeners):
        listener()


def install(rows: Iterable[dict[str, Any]]) -> None:
    """In a worker: replaces the user's rows by those that came with a job."""
    for table in TABLES.values():
        for name in [name for name, entry in table.items() if entry.source]:
            del table[name]
    for row in rows:
        TABLES[row["kind"]][row["name"]] = Entry(**{**row["entry"], "reads": tuple(row["entry"]["reads"])})
