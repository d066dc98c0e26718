"""The errors that the workbench raises on purpose."""

import difflib
import math
import re
import reprlib
from collections.abc import Iterable
from typing import Any

_MOST_LISTED = 24  # choices
_ACRONYM = 3  # letters, at most
_LONG_NAME = 10  # characters, from which a name may hold two slips


class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the cause and a fix.

    `field` is the setting or argument to change, where there is one.
    """

    def __init__(self, *args: object, field: str | None = None) -> None:
        super().__init__(*args)
        self.field = field


class ConfigError(InputError):
    """A setting, or a combination of settings, is refused."""


class ImpossibleError(ConfigError):
    """Each value is fine, but they cannot go together. An ablation lists such a case and goes on."""


class RunError(RuntimeError):
    """A run that was asked for a result failed, and has none to give."""


class OutOfMemoryError(RunError):
    """A rank could not allocate what it needed."""


class StoppedError(Exception):
    """The user stopped the work."""


def refuse(field: str, value: Any, problem: str) -> ConfigError:
    return ConfigError(f"{field}={value!r}: {problem}", field=field)


def impossible(field: str, value: Any, problem: str) -> ImpossibleError:
    return ImpossibleError(f"{field}={value!r}: {problem}", field=field)


def unexpected(value: Any, wanted: str) -> InputError:
    return InputError(f"expected {wanted}, found {reprlib.repr(value)}")


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A fix for an unknown name: what was probably meant, or else the choices. If none or too many, `otherwise`."""
    known = sorted(choices)
    if meant := mistyped(word, known) or _abbreviated(word, known):
        return f"Did you mean {meant!r}?"
    can_list = 0 < len(known) <= _MOST_LISTED
    return otherwise if otherwise and not can_list else f"Choose from {', '.join(known)}."


def mistyped(word: str, choices: Iterable[str]) -> str | None:
    """The choice that a slip of the hand would turn into `word`.

    Names that merely look alike, such as data_parallel_degree and tensor_parallel_degree, are not slips.
    """
    slips = {choice: _slips(word, choice) for choice in sorted(choices)}
    allowed = 1 if len(word) < _LONG_NAME else 2
    closest = min(slips, key=slips.__getitem__, default=None)
    return closest if closest is not None and slips[closest] <= allowed else None


def _abbreviated(word: str, choices: Iterable[str]) -> str | None:
    """The one choice for which `word` is short."""
    longer = [choice for choice in choices if _abbreviates(word, choice)]
    return longer[0] if len(longer) == 1 else None


def _slips(word: str, choice: str) -> float:
    """How many letters are missing, added, wrong or swapped. Infinite if the two are different names."""
    typed = "".join(_words(word))
    meant = "".join(_words(choice))
    if not re.sub(r"\D", "", meant).startswith(re.sub(r"\D", "", typed)) and re.search(r"\d", meant):
        return math.inf  # h200 is not a slip for h100
    if sorted(typed) == sorted(meant) and sum(a != b for a, b in zip(typed, meant, strict=True)) == 2:
        return 1
    edits = [edit for edit in difflib.SequenceMatcher(None, typed, meant).get_opcodes() if edit[0] != "equal"]
    sizes = [max(end - start, other_end - other_start) for _, start, end, other_start, other_end in edits]
    is_short = len(typed) == len(meant) <= _ACRONYM + 1
    is_other_acronym = is_short and typed[:_ACRONYM] != meant[:_ACRONYM]  # cpo and ipo, grpo and orpo
    is_other_word = max(sizes, default=0) > 1  # min and max
    return math.inf if is_other_acronym or is_other_word else len(edits)


def _abbreviates(word: str, choice: str) -> bool:
    """As `epochs` does num_train_epochs, and `lora_r` lora_rank: whole words of it, of which the last may be cut."""
    words = _words(word)
    pattern = "_" + "_".join(words)
    if len(words) == 1 and len(words[0]) <= _ACRONYM:
        pattern += "_"
    return len(word) >= _ACRONYM and bool(words) and pattern in f"_{'_'.join(_words(choice))}_"


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
