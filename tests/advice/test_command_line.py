"""Advice about the command line's own options."""

from advice.sites import follows


@follows("cli/inspect.py", "choose one")
def test_pairs_or_json(told, workbench):
    told.text(workbench("data", "builtin", "--pairs", "--json", status=2)[1])
    for option in ("--pairs", "--json"):
        assert workbench("data", "builtin", option)[0].startswith("{")
