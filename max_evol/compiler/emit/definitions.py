"""Reads the helpers in `runtime`, which ports carry as text."""

import ast
import functools
import re
from collections.abc import Iterable
from importlib import resources

_RUNTIME = resources.files(f"{__package__}.runtime")


@functools.cache
def runtime_definitions(module: str) -> dict[str, str]:
    """Return the text of each definition in a module of `runtime`, by its name."""
    lines = (source := _RUNTIME.joinpath(f"{module}.py").read_text()).split("\n")
    found = {}
    for node in ast.parse(source).body:
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                found[name] = "\n".join(lines[node.lineno - 1 : node.end_lineno])
    return found


def is_helper(name: str) -> bool:
    """Whether a port may define this name for itself, so that none of the user's can keep it."""
    return name.startswith("_") and name in _helper_names()


def is_made_up(name: str, arrays: Iterable[str]) -> bool:
    """Whether a size has the name that the tracer gives to one which the user left unnamed."""
    found = re.fullmatch(r"(\w+)_(?:(dim\d+|size\d+)|size|rows|cols)(?:_\d+)?", name)
    stems = {re.sub(r"(_\d+|_)$", "", array) for array in arrays}
    return bool(found and (found[2] or found[1] in stems))


@functools.cache
def _helper_names() -> frozenset[str]:
    modules = (file.name[:-3] for file in _RUNTIME.iterdir() if file.name.endswith(".py"))
    return frozenset(name for module in modules for name in runtime_definitions(module))
