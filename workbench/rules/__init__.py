"""The rules between a Config's fields and its model: what is refused, what is unused, what is implied."""

from workbench.rules.derived import (
    can_precompute_reference,
    grid_of,
    has_two_hops,
    hop_notices,
    needs_reference,
    scores_depend_on_batches,
)
from workbench.rules.resolving import Resolved, implied, make_config, refuse_unread, resolve, unavailable
from workbench.rules.unused import OF_EVALUATION

__all__ = [
    "OF_EVALUATION", "Resolved", "can_precompute_reference", "grid_of", "has_two_hops", "hop_notices", "implied",
    "make_config", "needs_reference", "refuse_unread", "resolve", "scores_depend_on_batches", "unavailable",
]  # fmt: skip
