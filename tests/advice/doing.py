"""Reading a piece of advice, and doing what it says."""

import ast
import json
import re
from pathlib import Path

import pytest

import workbench as wb
from advice.sites import follows
from workbench.rules import make_config
from workbench.runner.plan import make_plan
from workbench.runner.preflight import Preflight

PAIR = {"prompt": "Why is that?", "chosen": "Because it is.", "rejected": "No idea."}
SMALL_MODEL = Path(__file__).parents[1] / "released/read-differently/model"


def case(file, words, *values, also=()):
    """A row of a table, which follows the advice with these `words`, and `also` that of (file, words) pairs."""
    return pytest.param(*values, id=words, marks=[follows(*key) for key in [(file, words), *also]])


def named(pattern, message):
    """The value that a message names, as the pattern's one group."""
    found = re.search(pattern, message)
    assert found, f"{pattern} is not in: {message}"
    try:
        return ast.literal_eval(found[1])
    except (ValueError, SyntaxError):
        return found[1]


def suggested(message):
    """All that `errors.suggest` offers."""
    if "Did you mean" in message:
        return [named(r"Did you mean ('.*?')\?", message)]
    return re.search(r"Choose from (.*)\.", message)[1].split(", ")


def planned(settings, **options):
    return make_plan(make_config(settings), **options)


def accepted(config):
    """Everything that Run checks before it starts ranks. Takes a Config, or settings."""
    plan = make_plan(config if isinstance(config, wb.Config) else make_config(config))
    preflight = Preflight(plan)
    preflight.advance(600)
    assert preflight.has_passed
    return plan.runs[0]


def write(name, content):
    """Bytes, text, a list as JSON Lines, or a dict as JSON. Returns the name."""
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    elif isinstance(content, dict):
        content = json.dumps(content)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def edit(name, **changes):
    """Of a JSON file."""
    write(name, json.loads(Path(name).read_text()) | changes)
