"""Merges the code for bfloat16, float16 and float32.

    if x.dtype == jnp.bfloat16:              dtype = _expect_type("x", x, jnp.bfloat16, jnp.float32)
        return launch(x)               ->    return launch(x, dtype=dtype)
    return launch_float32(x)

The code for a 16-bit type is the pattern. Sides that differ in more share what they start with.
"""

import ast
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from max_evol.compiler.emit.comments import is_comment
from max_evol.compiler.emit.trees import expression, name_repeats, reads, replace_nodes, variables
from max_evol.compiler.emit.twins.functions import PortFunctions, alike, blocks, ends_function
from max_evol.compiler.emit.twins.type_match import (
    HALVES,
    SINGLE,
    VECTOR,
    TypeMatch,
    generalise,
    halves_in,
)

_TYPES = (*HALVES, SINGLE)

type _Sides = dict[str, list[ast.stmt]]  # a host function's code for each type


def merge_float_types(functions: PortFunctions) -> dict[str, set[str]]:
    """Merge what can be, and return the types that each inner function is then known to serve."""
    merger = _TypeMerger(
        functions, functions.new_variable("dtype"), functions.new_variable("vector")
    )
    for name in functions.inner():
        merger.merge_inner(name)
    for function in functions.public():
        for block in blocks(function):
            merger.join_branches(block)
    merger.derive_vectors()
    return merger.served


@dataclass(frozen=True)
class _TypeMerger:
    functions: PortFunctions
    dtype: str  # the new keywords: the type,
    vector: str  # and how many elements of it one access moves
    served: dict[str, set[str]] = field(default_factory=dict)

    def merge_inner(self, name: str) -> None:
        trees = self.functions.trees
        pattern = trees[name]
        if len(halves := halves_in(pattern)) > 1 or {self.dtype, self.vector} & variables(pattern):
            return
        matches, is_typed = dict[str, TypeMatch](), bool(halves) or name in self.functions.kernels
        for other in (other for other in self.functions.inner() if other != name):
            if not alike(_heading(pattern), _heading(trees[other]), lambda *_: None):
                continue
            tried = (TypeMatch(dtype, is_typed) for dtype in self._possible_types(name, other))
            found = next((m for m in tried if m.holds(pattern.body, trees[other].body)), None)
            singles = (each for each in matches.values() if each.dtype == SINGLE)
            if found and (found.dtype != SINGLE or all(m.halved == found.halved for m in singles)):
                matches[other] = found
        if not matches:
            return
        generalise(pattern, [*matches.values()], self.dtype, self._inner_count)
        named = (half for half in HALVES if half.replace("jnp.", "_") in name)
        types = {name: [*halves, *named, HALVES[0]][0]} | {n: m.dtype for n, m in matches.items()}
        keywords = {n: self._keywords(dtype, variables(pattern)) for n, dtype in types.items()}
        merged = self.functions.merge(pattern, keywords)
        self._note_served([merged], types.values())
        if name in self.functions.kernels:
            self.functions.kernels[merged] = self.functions.kernels[name]

    def join_branches(self, block: list[ast.stmt]) -> None:
        """Merge the sides of a host function's branches on one array's type."""
        start = next((at for at, each in enumerate(block) if _tested(each)), None)
        if start is None:
            return
        array, sides, last = _sides(block[start:])
        if last:
            block[start:] = self._dispatch(array, sides, last) or block[start:]
        elif matches := _largest_group(sides):
            body = [*ast.parse(f"{self.dtype} = {array}.dtype").body, *self._merged(sides, matches)]
            others = [s for s in block[start:] if _tested(s) not in [(array, t) for t in matches]]
            block[start:] = [ast.If(_is_among(f"{array}.dtype", matches), body, []), *others]

    def derive_vectors(self) -> None:
        """Pass no `vector` to a launch or a backward pass that is given the type."""
        functions, count = self.functions, f"{2 * VECTOR} // jnp.dtype({self.dtype}).itemsize"
        trees = [functions.trees[n] for n in functions.inner() if n not in functions.kernels]
        trees = [t for t in trees if {self.dtype, self.vector} <= variables(t.args)]
        for tree in trees:
            functions.drop_keyword(tree.name, self.vector)
        for tree in trees:
            is_repeated = reads(tree)[self.vector] > 1
            replace_nodes(tree, lambda n: expression(count) if _is_name(n, self.vector) else None)
            name_repeats(tree, {count: self.vector} if is_repeated else {})

    def _dispatch(self, array: str, sides: _Sides, last: str) -> list[ast.stmt]:
        """Return one check of the type and the code for all types, or nothing if none is shared."""
        matches = _largest_group(sides)
        shared = [] if len(matches) == len(sides) else self._take_common_start(sides)
        matches = _largest_group(sides) if shared else matches
        if not (shared or matches):
            return []
        groups: dict[tuple[str, ...], list[ast.stmt]]
        groups = {(dtype,): body for dtype, body in sides.items() if dtype not in matches}
        groups |= {tuple(matches): self._merged(sides, matches)} if matches else {}
        *others, final = sorted(groups, key=lambda types: last in types)
        check = f"{self.dtype} = _expect_type({array!r}, {array}, {', '.join(sides)})"
        branches = [ast.If(_is_among(self.dtype, types), groups[types], []) for types in others]
        return [*ast.parse(check).body, *shared, *branches, *groups[final]]

    def _take_common_start(self, sides: _Sides) -> list[ast.stmt]:
        """Take out the statements that all sides start with, and return them for any type."""
        shared: list[ast.stmt] = []
        while True:
            firsts = {t: s[: len([*takewhile(is_comment, s)]) + 1] for t, s in sides.items()}
            matches = _largest_group(firsts, continues=True)
            if len(matches) < len(sides) or any(firsts[t] == sides[t] for t in sides):
                return shared
            for dtype, first in firsts.items():
                sides[dtype] = sides[dtype][len(first) :]
            shared += self._merged(firsts, matches)

    def _merged(self, sides: _Sides, matches: Mapping[str, TypeMatch]) -> list[ast.stmt]:
        pattern = ast.Module(sides[next(iter(matches))][:], [])
        per_element = f"// {self.dtype}.itemsize"
        generalise(pattern, [*matches.values()], self.dtype, lambda n: f"{2 * n} {per_element}")
        self._note_served(reads(pattern), matches)
        return pattern.body

    def _note_served(self, names: Iterable[str], types: Collection[str]) -> None:
        """Note that the inner functions among these serve some types, as do those they call."""
        for name in {*names}.intersection(self.functions.inner()):
            self.served.setdefault(name, set()).update(types)
            self._note_served(reads(self.functions.trees[name]).keys() - {name}, types)

    def _inner_count(self, count: int) -> str:
        other = f"{2 * count} // jnp.dtype({self.dtype}).itemsize"
        return self.vector if count == VECTOR else other

    def _keywords(self, dtype: str, used: set[str]) -> dict[str, str]:
        values = {self.dtype: dtype, self.vector: str(VECTOR // 2 if dtype == SINGLE else VECTOR)}
        return {keyword: value for keyword, value in values.items() if keyword in used}

    def _possible_types(self, name: str, other: str) -> list[str]:
        """Return the types for which `other` may be what `name` is for its own."""
        kernels = self.functions.kernels
        if halves := halves_in(self.functions.trees[other]):
            return sorted(halves) if len(halves) == 1 else []
        if name not in kernels or other not in kernels:
            return [HALVES[0], SINGLE]
        # A cast is idle only if the other kernel has float32 wherever this one has 16 bits.
        ours, theirs = kernels[name], kernels[other]
        widened = tuple(re.sub("b?float16", "float32", dtype) for dtype in ours.dtypes)
        same = (ours.source, ours.flags, widened) == (theirs.source, theirs.flags, theirs.dtypes)
        return [SINGLE] if same and widened != ours.dtypes else []


def _heading(function: ast.FunctionDef) -> list[object]:
    return [function.decorator_list, function.args]


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _is_among(value: str, types: Iterable[str]) -> ast.expr:
    first, *others = types
    return expression(f"{value} in ({', '.join(types)})" if others else f"{value} == {first}")


def _largest_group(sides: _Sides, continues: bool = False) -> dict[str, TypeMatch]:
    """Return the most types whose code is that of the first of them. It is none, or several."""
    groups: list[dict[str, TypeMatch]] = [{}]
    for half in (half for half in HALVES if half in sides and halves_in(*sides[half]) <= {half}):
        tried = {dtype: TypeMatch(dtype) for dtype in (half, *sides)}
        group = {
            t: m for t, m in tried.items() if m.holds(sides[half], sides[t], continues=continues)
        }
        groups += [group] if len(group) > 1 and half in group else []
    return max(groups, key=len)


def _tested(statement: ast.stmt) -> tuple[str, str] | None:
    """Return the array and the float type, if this is the branch that returns for that type."""
    if not ends_function(statement):
        return None
    assert isinstance(statement, ast.If)
    array, _, dtype = ast.unparse(statement.test).partition(".dtype == ")
    return (array, dtype) if dtype in _TYPES else None


def _sides(block: list[ast.stmt]) -> tuple[str, _Sides, str | None]:
    """Return the array that a block branches on, the code for each type, and the last type."""
    array, _ = _tested(block[0]) or ("", "")
    sides: _Sides = {}
    while (found := _tested(branch := block[len(sides)])) and found[0] == array:
        assert isinstance(branch, ast.If)
        sides[found[1]] = branch.body
    rest = block[len(sides) :]
    checked = rf"_expect\(.*, {re.escape(array)}, \d+, ([\w.]+)\)"
    types = set(re.findall(checked, ast.unparse(ast.Module(rest, []))))
    last = types.pop() if len(types) == 1 and types <= {*_TYPES} else None
    return array, sides | ({last: rest} if last else {}), last
