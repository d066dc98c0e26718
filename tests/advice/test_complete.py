"""No message gives advice without a test that follows it."""

import importlib
from pathlib import Path

from advice.sites import FOLLOWED, all_sites, find, sites_in


def _accounted_for():
    """Beside its tests, a module may list (file, words) in NOT_ADVICE, and in CANNOT_FOLLOW with the reason."""
    modules = [importlib.import_module(f"advice.{path.stem}") for path in Path(__file__).parent.glob("test_*.py")]
    excused = [
        key for module in modules for name in ("NOT_ADVICE", "CANNOT_FOLLOW") for key in getattr(module, name, ())
    ]
    return {site for key in [*FOLLOWED, *excused] for site in find(*key)}


def test_every_piece_of_advice_is_followed():
    covered = _accounted_for()
    missing = [str(site) for site in all_sites() if site not in covered]
    assert not missing, "Mark a test in tests/advice with `follows` for each of:\n" + "\n".join(missing)


def test_advice_is_told_from_other_text():
    source = """
def f(x):
    "Give the docstring no thought."
    button("Open a study")
    problem = f"{x} is taken; name another"
    raise InputError("is damaged", f"is unknown. {suggest(x, known)}", "must be even")
"""
    in_errors = ["{x} is taken; name another", "is unknown. {suggest(x, known)}", "must be even"]
    assert [site.text for site in sites_in("ui/new.py", source)] == in_errors
    assert [site.text for site in sites_in("new.py", source)] == ["Open a study", *in_errors]
