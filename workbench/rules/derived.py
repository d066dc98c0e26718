"""What follows from a Config alone."""

from workbench.catalog.dispatchers import DISPATCHERS
from workbench.catalog.losses import LOSSES
from workbench.config import Config
from workbench.topology.grid import Grid


def grid_of(c: Config) -> Grid:
    degrees = c.tensor_parallel_degree, c.pipeline_parallel_degree, c.expert_parallel_degree or 1, c.virtual_pp_degree
    return Grid(c.ranks, *degrees, node=c.ranks_per_node or 1)


def has_two_hops(c: Config) -> bool:
    """Whether an expert group spans several nodes, with several of its ranks on each."""
    grid = grid_of(c)
    return 1 < grid.local < grid.expert


def hop_notices(c: Config) -> list[str]:
    """Apart from `resolve`, since a forecast settles its nodes after that."""
    if DISPATCHERS[c.dispatch].needs_nodes and grid_of(c).expert > 1 and not has_two_hops(c):
        return [f"{c.dispatch} makes one hop, since the experts do not span several nodes of several ranks each."]
    return []


def needs_reference(c: Config) -> bool:
    return any(LOSSES[name].reference for name in c.losses) and not c.reference_free


def scores_depend_on_batches(c: Config) -> bool:
    return bool(c.capacity_factor or c.forced_routing)


def can_precompute_reference(c: Config) -> bool:
    is_fixed = not (c.ref_model_update_steps or scores_depend_on_batches(c))
    return needs_reference(c) and is_fixed and c.trainer == "native"
