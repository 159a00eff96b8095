"""Writes once what a kernel computes several times under numbered names."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from max_evol.compiler.emit.tidy.sizes import unnumbered
from max_evol.compiler.emit.trees import expression, reads, replace_nodes, variables

_PURE = re.compile(r"lax\.(rem|div)|jnp\.(int32|asarray)|pl\.cdiv|min|max|_arange|.*\.astype")
_OFTEN = 3  # forms of one index vector, from which it becomes a function
# The printer's own names, which would say nothing as functions.
_MADE_UP = re.compile(r"\w+_int(32|64)|indices|lanes|mask|total|product|shr")
_PLACE = ("shape", "axis")


def write_once(kernel: ast.FunctionDef) -> None:
    has_room = variables(kernel).isdisjoint(_PLACE)
    for scope in [node for node in ast.walk(kernel) if isinstance(node, ast.FunctionDef)]:
        _drop_repeats(scope)
        if has_room:
            _define_index_functions(scope)


def _bound(node: ast.AST) -> Iterator[str]:
    """Yield each binding that a statement makes in its own scope."""
    match node:
        case ast.Name(name, ast.Store()) | ast.FunctionDef(name=name) | ast.arg(name):
            yield name
        case _ if not isinstance(node, ast.Lambda):
            yield from (name for child in ast.iter_child_nodes(node) for name in _bound(child))


def _own_variables(scope: ast.FunctionDef | ast.Lambda) -> Counter[str]:
    return Counter(name for child in ast.iter_child_nodes(scope) for name in _bound(child))


def _lasting(scope: ast.FunctionDef) -> dict[str, ast.Assign]:
    """Return the assignments of a pure expression that holds from there to the scope's end."""
    counts, found, later = _own_variables(scope), {}, set[str]()
    for statement in reversed(scope.body):
        later.update(_bound(statement))
        match statement:
            case ast.Assign([ast.Name(name)], value):
                if counts[name] == 1 and _is_pure(value) and later.isdisjoint(reads(value)):
                    found[name] = statement
    return dict(reversed(found.items()))


def _is_pure(value: ast.expr) -> bool:
    """Whether it reads no memory. A subscript might."""
    return not any(
        isinstance(node, ast.Subscript | ast.Lambda)
        or (isinstance(node, ast.Call) and not _PURE.fullmatch(ast.unparse(node.func)))
        for node in ast.walk(value)
    )


def _readers(node: ast.AST, name: str, hidden: set[str]) -> Iterator[tuple[ast.Name, set[str]]]:
    """Yield each read of a scope's variable, with the names that inner scopes hide there."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Name) and child.id == name and isinstance(child.ctx, ast.Load):
            yield child, hidden
        elif not isinstance(child, ast.FunctionDef | ast.Lambda):
            yield from _readers(child, name, hidden)
        elif name not in (own := _own_variables(child)):
            yield from _readers(child, name, hidden | {*own})


def _can_stand_for(scope: ast.FunctionDef, name: str, text: str) -> bool:
    """Whether `text` means the same wherever a variable is read."""
    needed = reads(expression(text))
    return all(hidden.isdisjoint(needed) for _, hidden in _readers(scope, name, set()))


def _substitute(scope: ast.FunctionDef, texts: dict[str, str]) -> None:
    new = {node: texts[name] for name in texts for node, _ in _readers(scope, name, set())}
    replace_nodes(scope, lambda node: expression(new[node]) if node in new else None)


def _drop_repeats(scope: ast.FunctionDef) -> None:
    """`slot = f(i); slot_2 = f(i); g(slot_2)` is `slot = f(i); g(slot)`."""
    firsts: dict[tuple[str, str], str] = {}
    for name, statement in _lasting(scope).items():
        first = firsts.setdefault((unnumbered(name), ast.unparse(statement.value)), name)
        if first != name and _can_stand_for(scope, name, first):
            scope.body.remove(statement)
            _substitute(scope, {name: first})


@dataclass(frozen=True)
class _IndexVector:
    """A variable that follows from an `_arange` along one axis of one shape."""

    statement: ast.Assign
    place: str  # the arguments of that `_arange`
    formula: str  # over `_arange(shape, axis)`, and variables that are no index vectors


def _define_index_functions(scope: ast.FunctionDef) -> None:
    """Each shape of a tile has its own form of an index vector. Write their formula once.

    rows = start + _arange((M, K), 0)           def rows(shape, axis):
    rows_2 = start + _arange((M, N), 0)   ->        return start + _arange(shape, axis)
    f(rows, rows_2)                             f(rows((M, K), 0), rows((M, N), 0))
    """
    vectors = _index_vectors(scope)
    families: dict[tuple[str, str], list[str]] = {}
    for name, vector in vectors.items():
        families.setdefault((unnumbered(name), vector.formula), []).append(name)
    defined: dict[str, str] = {}  # the functions so far, by formula
    for (stem, formula), own in families.items():
        calls = {name: f"{stem}({vectors[name].place})" for name in own}
        is_often = len(own) >= _OFTEN and stem in own and not _MADE_UP.fullmatch(stem)
        if not (is_often and all(_can_stand_for(scope, *call) for call in calls.items())):
            continue
        at, gone = scope.body.index(vectors[own[0]].statement), [vectors[n].statement for n in own]
        scope.body[at:] = [statement for statement in scope.body[at:] if statement not in gone]
        _substitute(scope, calls)
        body = replace_nodes(expression(formula), lambda node: _call_for(node, defined))
        text = f"def {stem}({', '.join(_PLACE)}): return {ast.unparse(body)}"
        scope.body[at:at] = ast.parse(text).body
        defined.setdefault(formula, stem)
    for name, vector in reversed(vectors.items()):  # those that only led to a function's formula
        if vector.statement in scope.body and not any(_readers(scope, name, set())):
            scope.body.remove(vector.statement)


def _call_for(node: ast.AST, defined: dict[str, str]) -> ast.AST | None:
    name = defined.get(ast.unparse(node)) if isinstance(node, ast.expr) else None
    return expression(f"{name}({', '.join(_PLACE)})") if name else None


def _index_vectors(scope: ast.FunctionDef) -> dict[str, _IndexVector]:
    found: dict[str, _IndexVector] = {}
    for name, statement in _lasting(scope).items():
        places: set[str] = set()

        def general(node: ast.AST, places: set[str] = places) -> ast.AST | None:
            match node:
                case ast.Call(ast.Name("_arange"), [shape, *axis]):
                    places.add(f"{ast.unparse(shape)}, {ast.unparse(axis[0]) if axis else 0}")
                    return expression(f"_arange({', '.join(_PLACE)})")
                case ast.Name(other) if other in found:
                    places.add(found[other].place)
                    return expression(found[other].formula)
            return None

        formula = ast.unparse(replace_nodes(expression(ast.unparse(statement.value)), general))
        if len(places) == 1:
            found[name] = _IndexVector(statement, places.pop(), formula)
    return found
