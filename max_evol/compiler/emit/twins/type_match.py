"""Decides whether some code is what a pattern, the code for a 16-bit float, is at another type.

    x = _load(x_ref, at, run=8)
    x_float32 = x.astype(jnp.float32)      is, at float32,      x_2 = _load(x_ref, at, run=4)
    return (x_float32 * 2).astype(jnp.bfloat16)                 return x_2 * 2

Variables are compared by the values that they hold, so names, copies and comments do not count.
"""

import ast
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from max_evol.compiler.emit.comments import is_comment
from max_evol.compiler.emit.trees import all_blocks, bindings, expression, replace_nodes
from max_evol.compiler.emit.twins.functions import alike

SINGLE = "jnp.float32"
HALVES = ("jnp.bfloat16", "jnp.float16")
VECTOR = 8  # 16-bit elements in one access

type _Values = dict[str, object]  # a token for each variable's value. One that is absent is free


def halves_in(*trees: ast.AST) -> set[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {f"jnp.{node.attr}" for node in nodes if isinstance(node, ast.Attribute)} & {*HALVES}


@dataclass
class _Scope:
    """The variables of the pattern and of the code, at one point of both."""

    ours: _Values = field(default_factory=dict)
    theirs: _Values = field(default_factory=dict)

    def copy(self) -> "_Scope":
        return _Scope(dict(self.ours), dict(self.theirs))

    def bind(self, ours: str, theirs: str) -> None:
        self.ours[ours] = self.theirs[theirs] = object()

    def same(self, ours: str, theirs: str) -> bool:
        return self.ours.get(ours, ours) == self.theirs.get(theirs, theirs)


@dataclass
class TypeMatch:
    """One comparison of a pattern with the code for `dtype`."""

    dtype: str
    is_typed: bool = (
        True  # whether the pattern is known to be for 16 bits. If not, only `vector` is
    )
    # The pattern's counts of elements, of which float32 has half as many.
    halved: list[tuple[ast.AST, int]] = field(default_factory=list)
    _comments: dict[ast.stmt, list[ast.stmt]] = field(default_factory=dict)  # the code's alone

    def holds(
        self, pattern: Sequence[ast.stmt], code: Sequence[ast.stmt], *, continues: bool = False
    ) -> bool:
        """If other code `continues` from there, both must also leave the same variables."""
        scope = _Scope()
        return self._block(pattern, code, scope) and (not continues or scope.ours == scope.theirs)

    def _block(self, ours: Sequence[ast.stmt], theirs: Sequence[ast.stmt], scope: _Scope) -> bool:
        pending, comments, is_commented = deque(theirs), list[ast.stmt](), False

        def skip_theirs() -> None:
            while pending and (is_comment(pending[0]) or _copied(pending[0], scope.theirs)):
                comments.extend(filter(is_comment, [pending.popleft()]))

        for statement in ours:
            is_commented |= is_comment(statement)
            if is_comment(statement) or _copied(statement, scope.ours):
                continue
            skip_theirs()
            if pending and self._statement(statement, pending[0], scope):
                pending.popleft()
                self._comments[statement] = [] if is_commented else comments[:]
                comments[:], is_commented = [], False
            elif not _copied(statement, scope.ours, self._uncast):
                return False
        skip_theirs()
        return not pending

    def _statement(self, ours: ast.stmt, theirs: ast.stmt, scope: _Scope) -> bool:
        match ours, theirs:
            case ast.Assign([target], value), ast.Assign([other], other_value):
                return self._alike(value, other_value, scope) and self._bind(target, other, scope)
            case (ast.Expr(), ast.Expr()) | (ast.Return(), ast.Return()):
                return self._alike(ours, theirs, scope)
            case ast.If(), ast.If():
                same_test = self._alike(ours.test, theirs.test, scope)
                return same_test and self._branches(ours, theirs, scope)
            case ast.FunctionDef(), ast.FunctionDef():
                return self._closure(ours, theirs, scope)
        if not self._alike(ours, theirs, scope, by_name=True):
            return False
        for name in bindings(ours):
            scope.bind(name, name)
        return True

    def _bind(self, ours: ast.expr, theirs: ast.expr, scope: _Scope) -> bool:
        match ours, theirs:
            case ast.Name(name), ast.Name(other):
                scope.bind(name, other)
                return True
            case ast.Tuple(items), ast.Tuple(others) if len(items) == len(others):
                return all(self._bind(*pair, scope) for pair in zip(items, others, strict=True))
        return isinstance(ours, ast.Subscript) and self._alike(ours, theirs, scope)

    def _branches(self, ours: ast.If, theirs: ast.If, scope: _Scope) -> bool:
        then, otherwise = scope.copy(), scope.copy()
        if not self._block(ours.body, theirs.body, then):
            return False
        if not self._block(ours.orelse, theirs.orelse, otherwise):
            return False
        for side in ("ours", "theirs"):
            first, second = getattr(then, side), getattr(otherwise, side)
            for name in {*first, *second}:
                a, b = first.get(name, name), second.get(name, name)
                getattr(scope, side)[name] = a if a == b else (ours, a, b)
        return True

    def _closure(self, ours: ast.FunctionDef, theirs: ast.FunctionDef, scope: _Scope) -> bool:
        """A port rebinds no variable between a closure that reads it and that closure's call."""
        inner = scope.copy()

        def parameter(first: ast.AST, second: ast.AST) -> bool | None:
            if isinstance(first, ast.arg) and isinstance(second, ast.arg):
                inner.bind(first.arg, second.arg)
                return first in ours.args.args or first.arg == second.arg
            return False if isinstance(first, ast.expr) else None  # a default

        same = alike(ours.args, theirs.args, parameter)
        same = same and self._alike(ours.decorator_list, theirs.decorator_list, scope)
        scope.bind(ours.name, theirs.name)
        return same and self._block(ours.body, theirs.body, inner)

    def _alike(self, ours: object, theirs: object, scope: _Scope, by_name: bool = False) -> bool:
        """Compare expressions. Inside what binds variables, those must also be alike `by_name`."""

        def test(first: ast.AST, second: ast.AST) -> bool | None:
            if (uncast := self._uncast(first)) and self._alike(uncast, second, scope, by_name):
                return True
            match first, second:
                case ast.Name(name), ast.Name(other):
                    return scope.same(name, other) and (name == other or not by_name)
                case ast.Attribute(ast.Name("jnp"), kind), _ if f"jnp.{kind}" in HALVES:
                    return ast.unparse(second) == self.dtype
                case ast.keyword(str(key), count), ast.keyword(other, half) if key == other:
                    return (key.startswith("vector") and self._halves(count, half)) or None
                case ast.Constant(), ast.Constant() if self.is_typed:
                    return self._halves(first, second) or None
                case ast.Lambda() | ast.ListComp() | ast.GeneratorExp() | ast.DictComp(), _:
                    return None if by_name else self._alike(first, second, scope, by_name=True)
            return None

        known = len(self.halved)
        if not (same := alike(ours, theirs, test)):
            del self.halved[known:]
        return same

    def _halves(self, ours: ast.AST, theirs: ast.AST) -> bool:
        """Whether float32 has half of a count of whole vectors, which is then noted."""
        match ours, theirs:
            case ast.Constant(int(count)), ast.Constant(int(half)) if self.dtype == SINGLE:
                if count == 2 * half and count > 0 and count % VECTOR == 0:
                    self.halved.append((ours, count))
                    return True
        return False

    def _uncast(self, node: ast.AST) -> ast.expr | None:
        """Return the operand of a cast that is idle, since the code's type is float32."""
        match node:
            case ast.Call(ast.Attribute(value, "astype"), [to], []) if self.dtype == SINGLE:
                return value if self.is_typed and ast.unparse(to) in (*HALVES, SINGLE) else None
        return None

    def adopt_comments(self, pattern: ast.AST) -> None:
        """Give the pattern the comments that only the code has."""
        for block in list(all_blocks(pattern)):
            for at, statement in reversed(list(enumerate(block))):
                if not (at and is_comment(block[at - 1])):
                    block[at:at] = self._comments.get(statement, [])


def generalise(
    pattern: ast.AST, matches: Sequence[TypeMatch], dtype: str, count: Callable[[int], str]
) -> None:
    """Put the variable `dtype` in a pattern, and for each halved count what `count` writes."""
    halved = {node: count(n) for each in matches for node, n in each.halved}

    def general(node: ast.AST) -> ast.AST | None:
        if isinstance(node, ast.Attribute) and ast.unparse(node) in HALVES:
            return expression(dtype)
        # `jnp.bfloat16(1.0)` is an array, but an array's `dtype` cannot be called.
        if isinstance(node, ast.Call) and ast.unparse(node.func) in HALVES:
            value = replace_nodes(node.args[0], general)
            return ast.Call(expression("jnp.asarray"), [value, expression(dtype)], [])
        return expression(halved[node]) if node in halved else None

    replace_nodes(pattern, general)
    for each in matches:
        each.adopt_comments(pattern)


def _copied(
    statement: ast.stmt,
    values: _Values,
    operand: Callable[[ast.expr], ast.expr | None] = lambda value: value,
) -> bool:
    """Whether a statement only gives a variable's value another name, which is then noted."""
    match statement:
        case ast.Assign([ast.Name(name)], value) if isinstance(source := operand(value), ast.Name):
            values[name] = values.get(source.id, source.id)
            return True
    return False
