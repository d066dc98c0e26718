"""A pair as token ids, and how it is cut to the length limits."""

import dataclasses
import functools
import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.arrays import Array
from workbench.data.shelf import Shelf

NO_CONTEXT = np.empty((0, 2), np.int64)
MOST_HASHED = 50_000
"""Up to so many pairs, an identity is a hash of all their tokens, as in the first release. Beyond, of their checksums."""

# What ends a part, and a reply's context. No token has a negative id.
_END_OF_PART = np.array([-1])
_END_OF_CONTEXT = np.array([-2])


def array_hash(values: Array) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()


def _as_array(ids: list[int]) -> Array:
    """In half the time that `np.array` takes."""
    return np.frombuffer(struct.pack(f"{len(ids)}q", *ids), np.int64)


class Example(NamedTuple):
    """A pair's token ids, within the length limits. `chosen` and `rejected` are the tokens that are scored."""

    prompt: Array
    chosen: Array
    rejected: Array
    cut: int  # tokens removed to fit the limits
    # For each reply, the tokens of its tool and user turns: rows of (the scored token that it precedes, its id).
    context: tuple[Array, Array] = (NO_CONTEXT, NO_CONTEXT)

    @property
    def parts(self) -> tuple[Array, Array, Array]:
        return self.prompt, self.chosen, self.rejected

    @property
    def lengths(self) -> tuple[int, int, int]:
        """Of the prompt and of each reply, its context included."""
        return len(self.prompt), len(self.chosen) + len(self.context[0]), len(self.rejected) + len(self.context[1])

    def reply(self, side: int) -> tuple[Array, Array]:
        """All the ids of the chosen (0) or the rejected (1) reply, and where among them the scored ones are."""
        scored = self.parts[1 + side]
        places = np.arange(len(scored))
        if not len(self.context[side]):
            return scored, places
        before, ids = self.context[side].T
        return np.insert(scored, before, ids), places + np.searchsorted(before, places, side="right")

    def packed(self) -> bytes:
        """Equal for two examples if they train the same."""
        arrays = [values for part in self.parts for values in (part, _END_OF_PART)]
        if any(map(len, self.context)):
            arrays += [values for rows in self.context for values in (rows.ravel(), _END_OF_CONTEXT)]
        return np.concatenate(arrays).astype("<i4").tobytes()

    @classmethod
    def unpacked(cls, raw: bytes, cut: int) -> "Example":
        values = np.frombuffer(raw, "<i4").astype(np.int64)
        ends = np.flatnonzero(values < 0).tolist()
        prompt, chosen, rejected, *rows = (values[a + 1 : b] for a, b in zip([-1, *ends], ends, strict=False))
        if not rows:
            return cls(prompt, chosen, rejected, cut)
        return cls(prompt, chosen, rejected, cut, (rows[0].reshape(-1, 2), rows[1].reshape(-1, 2)))


def largest_id(examples: Sequence[Example]) -> int:
    scored = [part for example in examples for part in example.parts]
    context = [rows[:, 1] for example in examples for rows in example.context if len(rows)]
    return int(np.concatenate([[0], *scored, *context]).max())


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Each is unpacked when it is asked for."""

    shelf: Shelf
    cuts: Array

    @classmethod
    def of(cls, examples: Iterable[Example]) -> "Examples":
        given = list(examples)
        return cls(Shelf.of(example.packed() for example in given), np.array([example.cut for example in given]))

    def __len__(self) -> int:
        return len(self.shelf)

    def __getitem__(self, index: int) -> Example:
        return Example.unpacked(self.shelf.item(index), int(self.cuts[index]))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def bytes_of(self, index: int) -> bytes:
        """Checkpoints store a hash of these."""
        return np.frombuffer(self.shelf.item(index), "<i4").astype("<i8").tobytes()

    @functools.cached_property
    def hashes(self) -> list[str]:
        """They name the tokens of all examples."""
        if len(self) > MOST_HASHED:
            return [array_hash(self.shelf.checksums)]
        ids = hashlib.sha256()
        lengths: list[int] = []
        contexts: list[Array] = []
        for example in self:
            ids.update(np.concatenate(example.parts).astype(np.int32).tobytes())
            lengths += map(len, example.parts)
            contexts += example.context
        arrays = [np.array(lengths)]
        if any(map(len, contexts)):
            arrays += [np.concatenate(contexts), np.array([len(rows) for rows in contexts])]
        return [ids.hexdigest(), *map(array_hash, arrays)]


class Reply(NamedTuple):
    ids: list[int]
    is_scored: list[bool]

    def start(self, count: int) -> "Reply":
        """At most so many tokens, without context at the end. The first token is always scored."""
        count = min(count, len(self.ids))
        while not self.is_scored[count - 1]:
            count -= 1
        return self if count == len(self.ids) else Reply(self.ids[:count], self.is_scored[:count])

    def scored_and_context(self) -> tuple[Array, Array]:
        ids = _as_array(self.ids)
        if all(self.is_scored):
            return ids, NO_CONTEXT
        is_scored = np.array(self.is_scored)
        return ids[is_scored], np.column_stack([np.cumsum(is_scored), ids])[~is_scored]


class Ids(NamedTuple):
    prompt: list[int]
    chosen: Reply
    rejected: Reply

    @property
    def total(self) -> int:
        return len(self.prompt) + len(self.chosen.ids) + len(self.rejected.ids)

    def example(self, cut: int) -> Example:
        chosen, chosen_context = self.chosen.scored_and_context()
        rejected, rejected_context = self.rejected.scored_and_context()
        return Example(_as_array(self.prompt), chosen, rejected, cut, (chosen_context, rejected_context))

    def with_prompt_cut(self, length: int, lead: int) -> "Ids":
        """The prompt keeps its first `lead` tokens, and as many of its last as make `length`."""
        return self._replace(prompt=self.prompt[:lead] + self.prompt[len(self.prompt) - length + lead :])

    def with_replies_cut(self, max_seq_len: int) -> "Ids":
        """The replies lose their tails in proportion. Each keeps at least one token."""
        room = max_seq_len - len(self.prompt)
        replies = self.total - len(self.prompt)
        if room >= replies:
            return self
        chosen_room = min(max(round(room * len(self.chosen.ids) / replies), 1), room - 1)
        return Ids(self.prompt, self.chosen.start(chosen_room), self.rejected.start(room - chosen_room))
