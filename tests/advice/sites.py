"""Finds the messages in the source that give advice, and keeps the account of those that a test follows.

A message gives advice if one of its clauses is an order ("...; name another folder"), if it states a requirement
("must", "should", "needs"), if it gives an example ("such as"), or if it suggests a name.
"""

import ast
import functools
import re
from pathlib import Path
from typing import NamedTuple

import pytest

import workbench

SOURCE = Path(workbench.__file__).parent

_VERBS = (
    "add|ask|avoid|build|call|change|check|choose|close|continue|convert|copy|correct|define|delete|drop|export|fetch|fix|"
    "give|increase|install|keep|leave|list|load|log in|lower|make|mend|move|name|open|pass|pick|pip install|press|put|raise|"
    "reduce|register|remove|rename|replace|restart|run|save|say|select|set|split|start|stop|take|tick|train|try|turn|"
    "type|unpack|upgrade|use|vary|wait|write"
)
_ADVICE = re.compile(
    rf"(?:^|[;.:?] |, (?:or |and |then )?)`?(?:{_VERBS}) (?!of |is |are )|\b(?:must|should|needs?)\b|\bsuggest\("
    r"|did you mean|such as",
    re.IGNORECASE,
)
_SUGGESTION = r"(?:Did you mean|Choose from|[A-Z])"
# Their text is mostly labels and captions, so only what goes into an error counts.
_SCREENS = ("ui", "plots", "report")
_ERROR_PARTS = {"message", "problem", "advice", "fix", "hint"}
# These hold help, sample text, and the conclusions of a study.
_NO_MESSAGES = (
    "config/fields.py", "catalog/kernels.py", "studies.py", "data/builtin.py",
    "results/decision.py", "results/findings.py", "results/parity.py", "results/reproduce.py",
)  # fmt: skip


class Site(NamedTuple):
    file: str  # under workbench/
    line: int
    text: str  # as written, with its {fields}
    pattern: str  # what it looks like once they are filled in

    def __str__(self):
        return f"{self.file}:{self.line}: {self.text}"


def _pieces(node):
    """Of a text, each piece as it is written and as a pattern."""
    for part in node.values if isinstance(node, ast.JoinedStr) else [node]:
        if isinstance(part, ast.Constant):
            yield part.value, re.escape(part.value)
        else:
            source = ast.unparse(getattr(part, "value", part))
            yield f"{{{source}}}", f"{_SUGGESTION}.*" if source.startswith("suggest(") else ".*"


def _is_text(node):
    is_suggestion = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "suggest"
    return is_suggestion or isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "value", None), str)


def _is_for_an_error(node):
    if isinstance(node, ast.Assign):
        return getattr(node.targets[0], "id", "") in _ERROR_PARTS
    return isinstance(node, ast.Raise)


def _texts(node, counts):
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or (isinstance(node, ast.keyword) and node.arg == "help"):
        return
    if _is_text(node):
        if counts:
            yield node
        return
    for child in ast.iter_child_nodes(node):
        yield from _texts(child, counts or _is_for_an_error(node))


def sites_in(file, source):
    found = []
    for node in _texts(ast.parse(source), counts=file.split("/")[0] not in _SCREENS):
        written, patterns = zip(*_pieces(node), strict=True) if getattr(node, "values", True) else ((), ())
        if _ADVICE.search(text := "".join(written)):
            found.append(Site(file, node.lineno, text, "".join(patterns)))
    return found


@functools.cache
def sites_of(file):
    return [] if file in _NO_MESSAGES else sites_in(file, (SOURCE / file).read_text())


def all_sites():
    return [site for path in sorted(SOURCE.rglob("*.py")) for site in sites_of(str(path.relative_to(SOURCE)))]


def find(file, words):
    """The advice in `file` that is written with these words. Several sites only if they are written alike."""
    found = [site for site in sites_of(file) if words in site.text]
    found = [site for site in found if site.text == words] or found
    texts = {site.text for site in found}
    assert len(texts) == 1, f"{file} has {len(texts)} pieces of advice with the words {words!r}: {sorted(texts)}"
    return found


FOLLOWED = set()
"""The (file, words) of every `follows` in the modules imported so far."""


def follows(file, words):
    """Marks a test, or a row of its table, as following this advice. The test must get it through `told`."""
    FOLLOWED.add((file, words))
    return pytest.mark.advice(file, words)
