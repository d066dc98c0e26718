"""Tokenises the pairs that a run needs: a few in this process, and many on all cores, into the cache."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench import machine
from workbench.arrays import Array
from workbench.data import helpers, shelf, watch
from workbench.data.examples import Examples, array_hash, largest_id
from workbench.data.pairs import Pair
from workbench.data.review import Review
from workbench.data.tokens import Tokenizer

MANY_PAIRS = 2000
"""More than these are worth starting helpers for, and keeping."""
_CHUNK = 100  # pairs
_MOST_HELPERS = 16


class Wanted(NamedTuple):
    """Pairs by their number in the data: the first so many `usable` ones of `queue`, and all that are `held_out`."""

    queue: Array
    usable: int
    held_out: Array

    @property
    def total(self) -> int:
        return min(self.usable, len(self.queue)) + len(self.held_out)

    def identity(self) -> list[Any]:
        """If the whole queue is wanted its order does not count, so all seeds share the tokens."""
        queue = self.queue if self.usable < len(self.queue) else np.sort(self.queue)
        return [self.total, array_hash(queue), array_hash(self.held_out)]


class Tokens(NamedTuple):
    examples: Examples  # in the order of the data
    numbers: Array  # of the pair behind each
    review: Review
    largest_id: int
    has_context: bool


@dataclasses.dataclass
class _Found:
    """Of some pairs, all but their tokens."""

    numbers: list[int] = dataclasses.field(default_factory=list)  # of the usable ones
    cuts: list[int] = dataclasses.field(default_factory=list)
    review: Review = dataclasses.field(default_factory=Review)
    largest_id: int = 0
    has_context: bool = False

    def absorb(self, other: "_Found") -> None:
        self.numbers += other.numbers
        self.cuts += other.cuts
        self.review.absorb(other.review)
        self.largest_id = max(self.largest_id, other.largest_id)
        self.has_context |= other.has_context

    def tokens(self, items: shelf.Shelf) -> Tokens:
        order = np.argsort(self.numbers)
        numbers, cuts = (np.array(values, np.int64)[order] for values in (self.numbers, self.cuts))
        return Tokens(Examples(items.in_order(order), cuts), numbers, self.review, self.largest_id, self.has_context)


def _tokenise_chunk(
    tokenizer: Tokenizer, limits: tuple[int, int], pairs: dict[int, Pair]
) -> tuple[list[bytes], _Found]:
    examples = []
    found = _Found()
    for number, pair in pairs.items():
        watch.report()
        tokenised = tokenizer.tokenise(pair, *limits)
        if found.review.add(number, tokenised):
            examples.append(tokenised.example)
            found.numbers.append(number)
    found.cuts = [example.cut for example in examples]
    found.largest_id = largest_id(examples)
    found.has_context = any(len(rows) for example in examples for rows in example.context)
    return [example.packed() for example in examples], found


def _items(
    pairs: Sequence[Pair], tokenizer: Tokenizer, limits: tuple[int, int], wanted: Wanted, found: _Found
) -> Generator[bytes, None, None]:
    """The packed examples, in the order in which they are added to `found`."""
    tokenise_chunk = functools.partial(_tokenise_chunk, tokenizer, limits)

    def take(numbers: Array) -> Iterator[bytes]:
        runs = (numbers[at : at + _CHUNK].tolist() for at in range(0, len(numbers), _CHUNK))
        chunks = (({number: pairs[number] for number in run},) for run in runs)
        if len(numbers) > MANY_PAIRS:
            results = helpers.each(tokenise_chunk, chunks, min(machine.cores(), _MOST_HELPERS))
        else:
            results = (tokenise_chunk(*chunk) for chunk in chunks)
        with contextlib.closing(results):
            for items, more in results:
                found.absorb(more)
                watch.report(watch.Work("tokenising", len(found.numbers), wanted.total))
                yield from items

    drawn = 0
    while len(numbers := wanted.queue[drawn : drawn + wanted.usable - len(found.numbers)]):
        yield from take(numbers)
        drawn += len(numbers)
    yield from take(wanted.held_out)


def tokenise(
    pairs: Sequence[Pair], tokenizer: Tokenizer, limits: tuple[int, int], wanted: Wanted, decided_by: Any
) -> Tokens:
    """`limits` are max_seq_len and max_prompt_len. `decided_by` names all the arguments but the tokenizer, as JSON."""
    found = _Found()
    items = _items(pairs, tokenizer, limits, wanted, found)
    if wanted.total <= MANY_PAIRS:
        return found.tokens(shelf.Shelf.of(items))

    def make(path: Path) -> None:
        with contextlib.closing(items):
            shelf.save(path, items, lambda: vars(found) | {"review": vars(found.review)})

    kept, facts = shelf.cached("tokens", [decided_by, tokenizer.identity], make)
    review = Review(**facts.pop("review"))
    return _Found(review=review, **facts).tokens(kept)
