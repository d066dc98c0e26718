"""The routing that a run recorded, and the placement of experts that is made from it."""

import collections
import functools
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from workbench.arrays import Array
from workbench.catalog.architecture import Architecture
from workbench.config import Config
from workbench.errors import InputError, refuse
from workbench.files import user_path
from workbench.results import store
from workbench.results.run import RunRecord, last_recording
from workbench.rules import grid_of
from workbench.topology.grid import Grid
from workbench.topology.placement import Placement, place

_ADVICE = "give contiguous, or a run of this model with record_routing=True or its folder"


class Recording:
    """`rows` are those of `Run.arrays["routing"]`. Two are equal if they hold the same."""

    def __init__(self, rows: Array, experts: int) -> None:
        self.experts = experts
        self.steps = rows[:, 0]
        self.layers = rows[:, 2]
        self.chosen = rows[:, 3:]  # [tokens, top_k]
        self._hash = hash((experts, rows.tobytes()))

    @classmethod
    def of(cls, run: RunRecord) -> "Recording":
        return cls(run.arrays["routing"], run.architecture["experts"])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recording) and other._hash == self._hash


def read_recording(source: str) -> Recording:
    """From the value of `expert_placement`: a study's folder, or the file that a Config makes of a run."""
    path = user_path(source)
    try:
        if path.is_dir():
            runs = store.load(path).runs
            # One that was itself placed comes last in choice, or a study in the same folder would change its own meaning.
            unplaced = [run for run in runs if "routing" in run.arrays and "placement" not in run.arrays]
            return Recording.of(last_recording(unplaced or runs))
        arrays = safetensors.numpy.load(path.read_bytes())
        return Recording(arrays["routing"], int(arrays["experts"][0]))
    except (InputError, OSError, KeyError, safetensors.SafetensorError) as error:
        cause = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else "holds no recorded routing"
        raise refuse("expert_placement", source, f"{cause}; {_ADVICE}") from None


@functools.lru_cache(maxsize=64)
def _placed(recording: Recording, ranks: int, ranks_per_node: int, redundant: int) -> Array:
    by_layer = (recording.chosen[recording.layers == layer] for layer in np.unique(recording.layers))
    options = {"ranks_per_node": ranks_per_node, "redundant": redundant}
    return np.stack([place(chosen, recording.experts, ranks, **options).slots for chosen in by_layer])


def placement_for(c: Config, model: Architecture, recording: Recording | None = None) -> Array | None:
    """[MoE layers, slots] for a Config after the rules, or None if experts lie in order.

    A deeper model takes the recorded layers in turn. `recording` saves reading it again.
    """
    if c.expert_placement == "contiguous":
        return None
    recording = recording or read_recording(c.expert_placement)
    if recording.experts != model.experts:
        problem = f"was recorded with {recording.experts} experts, and this model has {model.experts}"
        raise refuse("expert_placement", c.expert_placement, f"{problem}; {_ADVICE}")
    grid = grid_of(c)
    slots = _placed(recording, grid.expert, grid.local, c.redundant_experts)
    return slots[np.arange(len(model.moe_layers)) % len(slots)]


def placements_of(run: RunRecord) -> dict[int, Placement]:
    """Those that a real run had, by layer."""
    ranks = run.config.get("expert_parallel_degree") or 1
    if "placement" not in run.arrays:
        return collections.defaultdict(lambda: Placement(np.arange(run.architecture["experts"]), ranks))
    by_layer = zip(run.architecture["moe_layers"], run.arrays["placement"], strict=True)
    return {layer: Placement(slots, ranks) for layer, slots in by_layer}


class Trial(NamedTuple):
    """Each rank's load over the mean, [ranks] from the busiest down, averaged over the unseen steps and the layers."""

    contiguous: Array
    placed: Array


@functools.lru_cache(maxsize=16)
def try_placement(recording: Recording, ranks: int, ranks_per_node: int = 1, redundant: int = 0) -> Trial:
    """Places experts by the first half of a recording's steps, of which it needs two, and tries that on the others."""
    steps = np.unique(recording.steps)
    unseen_steps = steps[len(steps) // 2 :]
    in_order = Placement(np.arange(recording.experts), ranks)
    local = Grid(ranks, expert=ranks, node=ranks_per_node).local
    loads = []
    for layer in np.unique(recording.layers):
        chosen = recording.chosen[recording.layers == layer]
        step_of = recording.steps[recording.layers == layer]
        seen = chosen[step_of < unseen_steps[0]]
        placed = place(seen, recording.experts, ranks, ranks_per_node=local, redundant=redundant)
        loads += [[each.rank_loads(chosen[step_of == step]) for each in (in_order, placed)] for step in unseen_steps]
    busiest_first: Array = -np.sort(-np.array(loads), axis=2)  # [steps and layers, 2, ranks]
    return Trial(*(busiest_first / busiest_first.mean(axis=2, keepdims=True)).mean(axis=0))


def has_two_steps(run: RunRecord) -> bool:
    """Of recorded routing."""
    steps = run.arrays.get("routing", np.empty((0, 1)))[:, 0]
    return bool(len(steps) and steps[0] != steps[-1])
