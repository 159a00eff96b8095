"""Merges the code for bfloat16, float16 and float32.

    if x.dtype == jnp.bfloat16:              dtype = _expect_type("x", x, jnp.bfloat16, jnp.float32)
        return launch(x)               ->    return launch(x, dtype=dtype)
    return launch_float32(x)

The code for a 16-bit type is the pattern. That for float32 may lack its casts to float32.
"""

import ast
import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from max_evol.compiler.emit.trees import expression, variables
from max_evol.compiler.emit.twins.functions import (
    PortFunctions,
    alike,
    blocks,
    ends_function,
    parts,
)

_SINGLE = "jnp.float32"
_HALVES = ("jnp.bfloat16", "jnp.float16")
_PER_ACCESS = {**dict.fromkeys(_HALVES, "8"), _SINGLE: "4"}  # elements in 16 bytes


def merge_float_types(functions: PortFunctions) -> None:
    merger = _TypeMerger(
        functions, functions.new_variable("dtype"), functions.new_variable("vector")
    )
    for name in functions.inner():
        merger.merge_inner(name)
    for function in functions.public():
        for block in blocks(function):
            merger.join_branches(block)


@dataclass(frozen=True)
class _TypeMerger:
    functions: PortFunctions
    dtype: str  # the new keywords: the type,
    vector: str  # and how many elements of it one access moves

    def merge_inner(self, name: str) -> None:
        trees = self.functions.trees
        if len(halves := _halves(trees[name])) > 1:
            return
        groups = []
        for pattern in self._patterns(trees[name]):
            group = {name: next(iter(halves), _HALVES[0])}
            for other in (other for other in self.functions.inner() if other != name):
                types = self._possible_types(name, other)
                fitting = (t for t in types if self._fits(parts(pattern), parts(trees[other]), t))
                group |= {other: found} if (found := next(fitting, None)) else {}
            groups.append((pattern, group))
        pattern, group = max(groups, key=lambda each: len(each[1]))
        if len(group) > 1:
            used = variables(pattern)
            values = {n: self._values(dtype) for n, dtype in group.items()}
            keywords = {n: {k: v for k, v in own.items() if k in used} for n, own in values.items()}
            merged = self.functions.merge(pattern, keywords)
            if name in self.functions.kernels:
                self.functions.kernels[merged] = self.functions.kernels[name]

    def join_branches(self, block: list[ast.stmt]) -> None:
        """Merge the sides of a host function's branches on one array's type."""
        start = next((at for at, each in enumerate(block) if _tested(each)), None)
        if start is None:
            return
        array, sides, last = _sides(block[start:])
        groups = [
            (pattern, [t for t in sides if self._fits(pattern.body, sides[t], t)])
            for half in _HALVES
            if half in sides and _halves(side := ast.Module(sides[half], [])) == {half}
            for pattern in self._patterns(side, f"16 // {self.dtype}.itemsize")
        ]
        pattern, types = max(groups, key=lambda each: len(each[1]), default=(None, []))
        if pattern is None or len(types) < 2:
            return
        listed = ", ".join(types)
        others = [s for s in block[start:] if _tested(s) not in [(array, each) for each in types]]
        if last in types:
            check = f"{self.dtype} = _expect_type({array!r}, {array}, {listed})"
            branches = others[: len(sides) - len(types)]
            block[start:] = [*branches, *ast.parse(check).body, *pattern.body]
        else:
            body = [*ast.parse(f"{self.dtype} = {array}.dtype").body, *pattern.body]
            block[start:] = [ast.If(expression(f"{array}.dtype in ({listed})"), body, []), *others]

    def _values(self, dtype: str) -> dict[str, str]:
        count = _PER_ACCESS[dtype]
        return {self.dtype: dtype, self.vector: count, f"16 // {self.dtype}.itemsize": count}

    def _patterns(self, tree: Any, vector: str | None = None) -> Iterator[Any]:
        """Yield the tree with its type as a variable, and then with its vectors' length too."""
        typed = _Substitute(dict.fromkeys(_HALVES, self.dtype)).visit(copy.deepcopy(tree))
        yield typed
        sized = copy.deepcopy(typed)
        for node in ast.walk(sized):
            if isinstance(node, ast.keyword) and node.arg in ("run", "vector", self.vector):
                node.value = _Substitute({"8": vector or self.vector}).visit(node.value)
        yield sized

    def _possible_types(self, name: str, other: str) -> list[str]:
        """Return the types for which `other` may be what `name` is for its own."""
        kernels = self.functions.kernels
        if halves := _halves(self.functions.trees[other]):
            return sorted(halves) if len(halves) == 1 else []
        if name not in kernels or other not in kernels:
            return [_SINGLE]
        # A cast is idle only if the other kernel has float32 wherever this one has 16 bits.
        ours, theirs = kernels[name], kernels[other]
        widened = tuple(re.sub("b?float16", "float32", dtype) for dtype in ours.dtypes)
        same = (ours.source, ours.flags, widened) == (theirs.source, theirs.flags, theirs.dtypes)
        return [_SINGLE] if same and widened != ours.dtypes else []

    def _fits(self, pattern: object, code: object, dtype: str) -> bool:
        """Whether a pattern is this code, once it is given a type."""
        values = self._values(dtype)

        def test(ours: ast.AST, theirs: ast.AST) -> bool | None:
            is_hole = isinstance(ours, ast.Name) or isinstance(getattr(ours, "op", 0), ast.FloorDiv)
            if is_hole and (text := ast.unparse(ours)) in values:
                return ast.unparse(theirs) == values[text]
            match ours:
                case ast.Call(ast.Attribute(value, "astype"), [to], []) if dtype == _SINGLE:
                    if ast.unparse(to) in (self.dtype, _SINGLE) and alike(value, theirs, test):
                        return True
            return None

        return alike(pattern, code, test)


@dataclass
class _Substitute(ast.NodeTransformer):
    """Replaces attributes and constants, by their text."""

    new: Mapping[str, str]

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant() | ast.Attribute(ast.Name()) if ast.unparse(node) in self.new:
                return expression(self.new[ast.unparse(node)])
        return self.generic_visit(node)


def _halves(tree: ast.AST) -> set[str]:
    names = (f"jnp.{node.attr}" for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {name for name in names if name in _HALVES}


def _tested(statement: ast.stmt) -> tuple[str, str] | None:
    """Return the array and the float type, if this is the branch that returns for that type."""
    if not ends_function(statement):
        return None
    assert isinstance(statement, ast.If)
    array, _, dtype = ast.unparse(statement.test).partition(".dtype == ")
    return (array, dtype) if dtype in _PER_ACCESS else None


def _sides(block: list[ast.stmt]) -> tuple[str, dict[str, list[ast.stmt]], str | None]:
    """Return the array that a block branches on, the code for each type, and the last type."""
    array, _ = _tested(block[0]) or ("", "")
    sides: dict[str, list[ast.stmt]] = {}
    while (found := _tested(branch := block[len(sides)])) and found[0] == array:
        assert isinstance(branch, ast.If)
        sides[found[1]] = branch.body
    rest = block[len(sides) :]
    checked = rf"_expect\(.*, {re.escape(array)}, \d+, ([\w.]+)\)"
    types = set(re.findall(checked, ast.unparse(ast.Module(rest, []))))
    last = types.pop() if len(types) == 1 and types <= _PER_ACCESS.keys() else None
    return array, sides | ({last: rest} if last else {}), last
