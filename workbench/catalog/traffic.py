"""The terms in which a dispatcher declares what it sends, for the forecast to add up."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.arrays import Array
from workbench.catalog.architecture import Architecture
from workbench.errors import InputError

INTEGER_BYTES = 4
PURPOSES = ("dispatch", "combine", "routing")
"""Under which a dispatcher's transfers are booked."""
BY_DIRECTION = {"dispatch": "combine", "combine": "dispatch", "routing": "routing"}
"""The purpose of a gradient's transfer under `dispatch_dtype`, where all that goes to the experts is "dispatch"."""

Hop = Literal["expert", "across", "inside"]
"""The ranks among which a collective is made, as an axis of the grid."""
Collective = Literal["all_gather", "reduce_scatter", "all_to_all"]


class Load(NamedTuple):
    """What the router asks for in one layer, over all of a step's batches.

    `ranks` are those of one pipeline stage, and `peers` the members of a rank's expert group, itself included.
    """

    copies: Array  # [ranks, peers] copies of this rank's tokens, for that peer's experts
    distinct_tokens: Array  # [ranks, peers] tokens that have at least one copy there
    busiest: Array  # [ranks, batches] the most copies for any one expert
    node_tokens: Array | None = None  # [ranks, nodes of the group] tokens that have at least one copy there


@dataclasses.dataclass(frozen=True, eq=False)
class Declared:
    """A collective that each batch makes once. `rows` are summed over the batches."""

    collective: Collective
    purpose: str
    rows: Array  # [ranks] to every peer alike, or [ranks, peers]
    row_bytes: int
    has_gradient: bool  # backward then makes the opposite collective
    is_reply: bool = False  # each rank gets back as many rows as `rows` says that it sent
    blocks: bool = False  # nothing can run behind it
    hop: Hop = "expert"


def packed_bytes(values: int, dtype: str) -> int:
    """Of a row. float8 has a float32 scale for each 128 values."""
    return values + 4 * -(-values // 128) if dtype == "float8" else 2 * values


class Traffic:
    """Stands where the `Exchange` does, with counts of rows in place of tensors. See docs/extending.md.

    A declaration makes the calls that its dispatcher makes in one forward pass. It may also set the four
    counts at the end of `__init__`, which bear on time and memory but not on bytes.
    """

    def __init__(
        self, model: Architecture, load: Load, tokens: Array, real_tokens: Array,
        *, number_bytes: int, capacity_factor: float | None, redundant: int = 0, dispatch_dtype: str | None = None,
    ) -> None:  # fmt: skip
        self.ranks = load.copies.shape[1]  # of an expert group
        self.experts = model.experts + redundant
        self.held = self.experts // self.ranks
        self.top_k = model.top_k
        self.capacity_factor = capacity_factor
        self.token_bytes = model.hidden * number_bytes
        self.weight_bytes = number_bytes  # of one of the router's weights
        self.integer_bytes = INTEGER_BYTES

        self.tokens = tokens  # [ranks, batches], with the batch's own padding
        self.real_tokens = real_tokens  # without
        self.copies = load.copies
        self.distinct_tokens = load.distinct_tokens
        self.busiest = load.busiest
        self.declared: list[Declared] = []
        self._node_tokens = load.node_tokens
        self._dispatch_dtype = dispatch_dtype
        self._hop: Hop = "expert"
        self._stride = 1  # from one of its ranks to the next

        # Each is [ranks]. The defaults are those of sorting copies by expert, on both sides of an exchange.
        self.expert_rows = self.received(self.copies)  # that go through this rank's experts
        self.permuted_rows = self.copies.sum(axis=1)  # that it gathers and scatters around them
        if self.ranks > 1:
            self.permuted_rows = self.permuted_rows + self.expert_rows
        self.kept_rows = 2 * self.permuted_rows  # that it holds for backward, besides the experts' own
        self.padding_rows = np.zeros(len(tokens))  # that it sends, and that hold no token

    def received(self, rows: Array) -> Array:
        """[ranks]: how many rows each rank gets when all send `rows` [ranks, peers]."""
        return rows.reshape(-1, self.ranks, self._stride, self.ranks).sum(axis=1).swapaxes(1, 2).ravel()

    def hops(self) -> list["Traffic"]:
        """As `Exchange.hops`. Each has its own `ranks` and `distinct_tokens`, and declares for this one."""
        if self._node_tokens is None or (nodes := self._node_tokens.shape[1]) in (1, self.ranks):
            return [self]
        local = self.ranks // nodes
        # A rank passes on the tokens of all those that have its place in their nodes.
        by_place = self.distinct_tokens.reshape(-1, nodes, local, nodes, local).sum(axis=1)
        passed_on = by_place.swapaxes(1, 2).reshape(-1, local)
        return [self._for_hop("across", self._node_tokens, local), self._for_hop("inside", passed_on, 1)]

    def _for_hop(self, hop: Hop, distinct_tokens: Array, stride: int) -> "Traffic":
        own = copy.copy(self)
        own.ranks = distinct_tokens.shape[1]
        own.distinct_tokens = distinct_tokens
        own._hop = hop
        own._stride = stride
        return own

    def carried(self, call: Declared, *, in_backward: bool) -> tuple[str, int]:
        """The purpose under which a call or its gradient is booked, and the bytes of a row as it travels."""
        if not self._dispatch_dtype:
            return call.purpose, call.row_bytes
        purpose = BY_DIRECTION[call.purpose] if in_backward else call.purpose
        is_summed = call.collective == ("all_gather" if in_backward else "reduce_scatter")
        if purpose != "dispatch" or is_summed or not call.has_gradient:
            return purpose, call.row_bytes
        return purpose, packed_bytes(call.row_bytes // self.weight_bytes, self._dispatch_dtype)

    def counts(self, numbers: int) -> None:
        """Each rank tells each peer so many integers, and waits for theirs."""
        rows = np.full(len(self.tokens), self.tokens.shape[1])
        self._declare(Declared("all_to_all", "routing", rows, numbers * INTEGER_BYTES, False, blocks=True))

    def largest(self, values: Array) -> Array:
        """The largest of a group's `values` [ranks, batches] in each batch, as every rank learns it."""
        self.counts(1)
        by_group = values.reshape(-1, self.ranks, values.shape[1])
        return by_group.max(axis=1).repeat(self.ranks, axis=0)

    def all_gather(self, rows: Any, row_bytes: int, purpose: str, *, gradient: bool = True) -> None:
        """Each rank sends its `rows` [ranks] to every peer."""
        self._declare(Declared("all_gather", purpose, np.asarray(rows), row_bytes, gradient))

    def reduce_scatter(self, rows: Any, row_bytes: int, purpose: str, *, gradient: bool = True) -> None:
        """Each rank ends with `rows` [ranks] that are summed over its peers."""
        self._declare(Declared("reduce_scatter", purpose, np.asarray(rows), row_bytes, gradient))

    def all_to_all(
        self, rows: Any, row_bytes: int, purpose: str, *, gradient: bool = True, reply: bool = False
    ) -> None:
        """Each rank sends `rows` [ranks, peers], or [ranks] to every peer alike. A `reply` goes the other way."""
        self._declare(Declared("all_to_all", purpose, np.asarray(rows), row_bytes, gradient, reply))

    def round_trip(self, rows: Any) -> None:
        """So many tokens go out by all-to-all, and as many results come back."""
        self.all_to_all(rows, self.token_bytes, "dispatch")
        self.all_to_all(rows, self.token_bytes, "combine", reply=True)

    def _declare(self, call: Declared) -> None:
        if call.purpose not in PURPOSES:
            raise InputError(f"the purpose {call.purpose!r} is not one of {', '.join(PURPOSES)}")
        by_rank = call.rows.shape == self.copies.shape[:1]
        by_peer = call.rows.shape == self.distinct_tokens.shape and call.collective == "all_to_all"
        if not (by_rank or by_peer):
            raise InputError(
                f"{call.collective} got rows of shape {call.rows.shape}. Give one count for each rank, as "
                "tokens.sum(axis=1) has; all_to_all also takes one for each rank and peer, as copies has"
            )
        self.declared.append(dataclasses.replace(call, hop=self._hop))


def check_declaration(name: str, declare: Callable[[Traffic], None]) -> None:
    """Tries a user's declaration out, so that a faulty one is refused now and cannot break a later search."""
    traffic = _example()
    members = set(vars(traffic))
    try:
        declare(traffic)
        faults = list(_faults(traffic, members))
    except Exception as error:
        faults = [str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"]
    if faults:
        ranks, batches = traffic.tokens.shape
        raise InputError(
            f"the traffic of {name!r} fails for {ranks} ranks in groups of {traffic.ranks}, with {batches} batches: "
            f'{faults[0]}. See "Declaring traffic" in docs/extending.md'
        )


def _example() -> Traffic:
    """Its ranks, peers and batches differ in number, so that an array with the wrong axes shows. All are read-only."""
    ranks, peers, batches = 16, 8, 3
    model = Architecture("example", 256, 64, layers=1, heads=2, kv_heads=2, head_width=32, mlp_width=64)
    load = Load(
        copies=np.broadcast_to(48, (ranks, peers)),
        distinct_tokens=np.broadcast_to(45, (ranks, peers)),
        busiest=np.broadcast_to(4, (ranks, batches)),
        node_tokens=np.broadcast_to(96, (ranks, 2)),
    )
    tokens = np.broadcast_to(64, (ranks, batches))
    with_experts = dataclasses.replace(model, experts=32, top_k=2)
    return Traffic(with_experts, load, tokens, tokens, number_bytes=4, capacity_factor=None)


def _faults(traffic: Traffic, members: set[str]) -> Iterator[str]:
    if not traffic.declared:
        yield "it declares nothing. Call the methods of its argument, such as round_trip; what it returns is not read"
    for name in vars(traffic).keys() - members:
        yield f"it sets {name}, which is not a member"
    for name in ("expert_rows", "permuted_rows", "kept_rows", "padding_rows"):
        if np.shape(getattr(traffic, name)) != (len(traffic.tokens),):
            yield f"{name} needs one count for each rank, as tokens.sum(axis=1) has"
    for call in traffic.declared:
        if not (np.isscalar(call.row_bytes) and np.all(call.rows * call.row_bytes >= 0)):
            yield f"{call.collective} needs rows from 0 up, and one number for the bytes of a row"
