"""Turns a function from a notebook cell or a file into source that runs by itself in a worker.

Source, and not a pickle, so that a run's identity and its record hold code that a person can read.
The function's globals come along: imports as imports, the user's own functions and classes as
source, and plain constants as literals.
"""

import ast
import builtins
import inspect
import linecache
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from workbench.errors import InputError

_INSTALLED = [Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")]


def _is_users(module: str | None) -> bool:
    """A cell, or a file of the user's own. Ranks cannot import those, and would not notice an edit."""
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if module == "__main__" or not file or str(module).startswith("workbench"):
        return module == "__main__"
    return "site-packages" not in file and not any(map(Path(file).is_relative_to, _INSTALLED))


def _functions(thing: Any) -> list[FunctionType]:
    members = vars(thing).values() if inspect.isclass(thing) else [thing]
    unwrapped = (inspect.unwrap(member) for member in members)
    return [member for member in unwrapped if isinstance(member, FunctionType)]


def _definition(thing: Any) -> ast.FunctionDef | ast.ClassDef:
    """Found through a function's code, because `inspect` cannot locate a class written in a cell."""
    for function in _functions(thing):
        code = function.__code__
        linecache.checkcache(code.co_filename)  # the file may have been edited and reloaded
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        for node in ast.walk(ast.parse(textwrap.dedent(text))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == thing.__name__:
                first = min(part.lineno for part in [node, *node.decorator_list])
                if first <= code.co_firstlineno <= (node.end_lineno or first):
                    node.decorator_list = [d for d in node.decorator_list if "register" not in ast.unparse(d)]
                    return node
    raise InputError(f"cannot find the source of {thing!r}: write it with `def`, in a cell or a file")


def _scope(thing: Any) -> dict[str, Any]:
    scope: dict[str, Any] = {}
    for function in _functions(thing):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope |= function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    return scope


def _outside_names(node: ast.AST) -> list[str]:
    """The names that a definition reads and does not bind itself."""
    tables, names = [symtable.symtable(ast.unparse(node), "", "exec")], set[str]()
    while tables:
        table = tables.pop()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
        tables += table.get_children()
    return sorted(names)


def _drop_annotations(node: ast.AST) -> None:
    """They may name what was imported only for a type checker."""
    for part in ast.walk(node):
        if isinstance(part, ast.arg):
            part.annotation = None
        elif isinstance(part, ast.FunctionDef):
            part.returns = None


def _name_defaults(thing: Any, node: ast.FunctionDef | ast.ClassDef) -> dict[str, Any]:
    """Default arguments were evaluated in a scope that may be gone, so their values are sent, under new names."""
    values: dict[str, Any] = {}

    def named(value: Any) -> ast.expr:
        name = f"_{node.name}_default_{len(values)}"
        values[name] = value
        return ast.Name(name, ast.Load())

    functions = {function.__name__: function for function in _functions(thing)}
    for part in node.body if isinstance(node, ast.ClassDef) else [node]:
        if isinstance(part, ast.FunctionDef) and (function := functions.get(part.name)):
            keywords = function.__kwdefaults__ or {}
            part.args.defaults = [named(value) for value in function.__defaults__ or ()]
            part.args.kw_defaults = [
                named(keywords[a.arg]) if a.arg in keywords else None for a in part.args.kwonlyargs
            ]
    return values


def source_of(function: Callable[..., Any]) -> str:
    parts: list[str] = []
    seen: dict[str, Any] = {function.__name__: function}

    def define(thing: Any) -> None:
        _drop_annotations(node := _definition(thing))
        scope = _scope(thing) | _name_defaults(thing, node)
        for name in _outside_names(node):
            if name in scope and name not in seen:
                seen[name] = scope[name]
                bring(name, scope[name])
            elif name in scope and scope[name] is not seen[name] and name != function.__name__:
                raise InputError(f"{function.__name__} uses two different things named {name}; rename one")
            elif name not in scope and name not in seen and not hasattr(builtins, name):
                raise InputError(f"{function.__name__} uses {name}, which is not defined yet; define it further up")
        parts.append(ast.unparse(node))

    def bring(name: str, value: Any) -> None:
        home, own_name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if isinstance(value, ModuleType):
            if _is_users(own_name):
                raise InputError(
                    f"ranks cannot import {own_name}; write `from {own_name} import ...` for its functions"
                )
            parts.append(f"import {own_name} as {name}")
        elif own_name and (home == function.__module__ or _is_users(home)):
            define(value)
            if own_name != name:
                parts.append(f"{name} = {own_name}")
        elif own_name and getattr(sys.modules.get(home or ""), own_name, None) is value:
            parts.append(f"from {home} import {own_name} as {name}")
        else:
            try:
                ast.literal_eval(repr(value))
            except (ValueError, SyntaxError):
                raise InputError(
                    f"{function.__name__} uses {name}, a {type(value).__name__} that cannot be sent to the "
                    "ranks; build it inside the function"
                ) from None
            parts.append(f"{name} = {value!r}")

    define(function)
    return "\n\n".join(parts) + "\n"
