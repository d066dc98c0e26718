"""Where the length limits cut a pair, with the text on both sides of each cut."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.data.tokens import Tokenised, Tokenizer

_QUOTED_TOKENS = 24  # on each side of a cut


class Cut(NamedTuple):
    """One stretch of tokens that a part of a pair loses."""

    origin: str
    part: str  # prompt, chosen or rejected
    tokens: int  # of the part, uncut
    start: int  # how many of them come before the stretch
    lost: int
    text_before: str
    text_lost: str  # of a long stretch, its two ends
    text_after: str


def cuts_in(origin: str, found: Tokenised, tokenizer: Tokenizer) -> Iterator[Cut]:
    """A prompt loses one stretch, of old turns or of its middle, and a reply loses its end."""

    def text(ids: list[int]) -> str:
        return tokenizer.backend.decode(ids, skip_special_tokens=False)

    uncut = found.uncut
    parts = {"prompt": uncut.prompt, "chosen": uncut.chosen.ids, "rejected": uncut.rejected.ids}
    for (part, ids), kept in zip(parts.items(), found.example.lengths, strict=True):
        if kept >= len(ids):
            continue
        start = _first_difference(found.example.prompt.tolist(), ids) if part == "prompt" else kept
        end = start + len(ids) - kept
        if end - start > 2 * _QUOTED_TOKENS:
            lost = f"{text(ids[start : start + _QUOTED_TOKENS])} … {text(ids[end - _QUOTED_TOKENS : end])}"
        else:
            lost = text(ids[start:end])
        before = text(ids[max(start - _QUOTED_TOKENS, 0) : start])
        after = text(ids[end : end + _QUOTED_TOKENS])
        yield Cut(origin, part, len(ids), start, end - start, before, lost, after)


def _first_difference(kept: list[int], whole: list[int]) -> int:
    return next((index for index, token in enumerate(kept) if token != whole[index]), len(kept))
