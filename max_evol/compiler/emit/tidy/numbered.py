"""Gives a better name to each host variable that the tracer has numbered.

H_2 = k.shape[2]      ->  H, or H_of_k if there is another H
x_2 = x.reshape(-1, n)  ->  x_2d
"""

import ast
import re
from collections.abc import Collection, Iterator, Mapping

from max_evol.compiler.emit.tidy.launches import rename
from max_evol.compiler.emit.trees import bindings, variables

type Renamings = dict[str, dict[str, str]]  # by function, then by former name


def name_numbered(
    functions: Mapping[str, ast.FunctionDef], pullbacks: Collection[str]
) -> Renamings:
    """Rename in each function. A pullback's residuals follow the function that saves them."""
    known, done = bindings(*functions.values()), dict[str, dict[str, str]]()
    for name in sorted(functions, key=pullbacks.__contains__):
        function = functions[name]
        done[name] = _follow_savers(function, functions.values()) if name in pullbacks else {}
        done[name] |= rename(function, _wishes(function, known))
        copies = {f"{old}_in": [f"{new}_in"] for old, new in done[name].items()}
        rename(function, {old: copies[old] for old in copies.keys() & bindings(*function.body)})
    return done


def _wishes(function: ast.FunctionDef, known: Collection[str]) -> dict[str, list[str]]:
    """One with a fellow such as `x_1` is the user's own. So may one be whose stem is unknown."""
    wishes: dict[str, list[str]] = {}
    for name in sorted(bindings(*function.body) - variables(function.args)):
        stem = re.sub(r"_[2-9]$", "", name)
        if stem != name and f"{stem}_1" not in known:
            others = [f"{stem}_{ending}" for ending in _endings(function, name, stem)]
            wishes |= {name: [stem, *others]} if others or stem in known else {}
    return wishes


def _endings(function: ast.FunctionDef, name: str, stem: str) -> Iterator[str]:
    """Yield what a variable's first assignment says of it, if anything."""
    assignments = (node for node in ast.walk(function) if isinstance(node, ast.Assign))
    own = (node for node in assignments if name in bindings(*node.targets))
    match next((node.value for node in own), None):
        case ast.Attribute(ast.Name(array), "shape") | ast.Subscript(
            ast.Attribute(ast.Name(array), "shape")
        ):
            yield f"of_{array}"
        case ast.Call(ast.Attribute(ast.Name(array), "reshape"), [_, _, *_] as sizes):
            is_plain = not any(isinstance(size, ast.Starred) for size in sizes)
            yield from [f"{len(sizes)}d"] if array == stem and is_plain else []
        case ast.Call(
            ast.Attribute(ast.Name(array), "astype"), [ast.Attribute(ast.Name("jnp"), to)]
        ):
            yield from [to] if array == stem else []


def _follow_savers(
    pullback: ast.FunctionDef, functions: Collection[ast.FunctionDef]
) -> dict[str, str]:
    saved: list[ast.keyword] = []
    for node in (node for function in functions for node in ast.walk(function)):
        match node:
            case ast.Call(ast.Name("_saving"), [ast.Name(pullback.name)], keywords):
                saved += keywords
    numbered = (each for each in saved if re.search(r"_[2-9]$", str(each.arg)))
    wishes = {str(k.arg): [k.value.id] for k in numbered if isinstance(k.value, ast.Name)}
    names = rename(pullback, wishes)
    for each in saved:
        each.arg = names.get(str(each.arg), each.arg)
    return names
