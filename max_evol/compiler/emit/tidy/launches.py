"""Tidies a launch function, which is written over the variables of its first caller."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from max_evol.compiler.emit.names import free_name
from max_evol.compiler.emit.trees import (
    bindings,
    expression,
    factors,
    name_repeats,
    reads,
    replace_nodes,
    variables,
)

_UNWRITTEN = re.compile(r"jnp\.(empty|full)\(.*|\w+")
_OFTEN = 3  # reads of a tuned value or of a rounded size, from which it gets a short name
_ROUNDED = "rounded_"


def return_early(body: list[ast.stmt]) -> None:
    """Turn the branch around a launch that has work to do into a return for one that has none."""
    match body:
        case [*_, ast.If(test, launch, otherwise), ast.Return(ast.expr() as results) as last]:
            empty = {
                ast.unparse(each.targets[0]): each.value
                for each in otherwise
                if isinstance(each, ast.Assign) and _UNWRITTEN.fullmatch(ast.unparse(each.value))
            }
            if len(empty) == len(otherwise):
                nothing = replace_nodes(
                    expression(ast.unparse(results)),
                    lambda node: empty.get(getattr(node, "id", "")),
                )
                opposite = ast.UnaryOp(ast.Not(), test)
                body[-2:] = [ast.If(opposite, [ast.Return(nothing)], []), *launch, last]


@dataclass(frozen=True)
class ArraySizes:
    """Reads from a launch's arrays the sizes that the user has no name for.

    g_dim0 * g_dim1  ->  g.size        (g_dim0, g_dim1)  ->  g.shape        g_dim0  ->  g.shape[0]
    """

    shapes: Mapping[str, Sequence[str]]  # the text of each size, by array
    unnamed: Collection[str]  # each is among them

    def in_body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Return the statements. A size that is read after its array is rebound comes first."""
        rebound: set[str] = set()
        late: dict[str, None] = {}
        for statement in body:
            inner = statement.value if isinstance(statement, ast.Assign) else statement
            rebound |= bindings(inner)
            intact = {name: shape for name, shape in self.shapes.items() if name not in rebound}
            replace_nodes(statement, ArraySizes(intact, self.unnamed)._measured)
            late |= dict.fromkeys(name for name in reads(statement) if name in self.unnamed)
            rebound |= bindings(statement)
        first = "\n".join(f"{name} = {self._size(name)}" for name in late)
        return [*ast.parse(first).body, *body]

    def in_condition(self, tests: Sequence[str], known: Collection[str]) -> ast.expr:
        """Return the conjunction of some tests, with those on one array's sizes as one.

        Besides the arrays, it may read the `known` variables.
        """
        tests, shapes = list(tests), []
        for array, shape in self.shapes.items():
            sides = {test: test.split(" == ") for test in tests}
            found = {
                size: (test, other)
                for test, pair in sides.items()
                if len(pair) == 2 and all(map(str.isidentifier, pair))
                for size, other in (pair, pair[::-1])
                if size in shape and size in self.unnamed
            }
            if len(found) > 1 and all(size in found or size in known for size in shape):
                wanted = (found[size][1] if size in found else size for size in shape)
                shapes.append(f"{array}.shape == ({', '.join(wanted)})")
                tests = [test for test in tests if test not in dict(found.values())]
        return replace_nodes(expression(" and ".join([*shapes, *tests])), self._measured)

    def _measured(self, node: ast.AST) -> ast.AST | None:
        match node:
            case ast.Name(name, ast.Load()) if name in self.unnamed:
                return expression(self._size(name))
            case ast.Constant(str(message)) if " needs " in message:
                return ast.Constant(re.sub(r"\w+", lambda word: self._size(word[0]), message))
            case ast.Tuple(items) if any(name in self.unnamed for name in reads(node)):
                sizes = [*map(ast.unparse, items)]
                fitting = (f"{n}.shape" for n, shape in self.shapes.items() if [*shape] == sizes)
            case ast.BinOp(op=ast.Mult()) if any(name in self.unnamed for name in reads(node)):
                sizes = sorted(factors(node))
                fitting = (f"{n}.size" for n, s in self.shapes.items() if sorted(s) == sizes)
            case _:
                return None
        return next(map(expression, fitting), None)

    def _size(self, name: str) -> str:
        found = (f"{n}.shape[{s.index(name)}]" for n, s in self.shapes.items() if name in s)
        return next(found, name) if name in self.unnamed else name


def shorten_tuned(function: ast.FunctionDef, prefix: str) -> None:
    """Give a tuned value that is often read the source's name for it, without the kernel's."""
    fields = (node for each in function.body for node in ast.walk(each))
    counts = Counter(ast.unparse(node) for node in fields if isinstance(node, ast.Attribute))
    start, taken = f"config.{prefix}", variables(function)
    often = [
        text for text, n in counts.items() if prefix and n >= _OFTEN and text.startswith(start)
    ]
    names = {text: text.removeprefix(start) for text in often}
    name_repeats(function, {text: n for text, n in names.items() if free_name(n, taken) == n})


def name_rounded_sizes(function: ast.FunctionDef) -> None:
    """Name each `pl.cdiv(n, m) * m` that is written several times, the innermost first."""
    while True:
        found = [n for each in function.body for n in ast.walk(each) if _rounded_up(n)]
        counts, rebound = Counter(map(ast.unparse, found)), bindings(*function.body)
        named = {
            t.id for each in function.body for t in getattr(each, "targets", ()) if _is_ours(t)
        }
        for node in sorted(found, key=lambda each: len(ast.unparse(each))):
            text = ast.unparse(node)
            first = next(each for each in function.body if text in ast.unparse(each))
            # Only a statement that always computes it may have it computed beforehand.
            lazy = ast.If | ast.IfExp | ast.BoolOp | ast.Lambda | ast.FunctionDef
            optional = (n for n in ast.walk(first) if isinstance(n, lazy))
            is_safe = not any(text in ast.unparse(n) for n in optional)
            if counts[text] >= _OFTEN and is_safe and (rebound - named).isdisjoint(reads(node)):
                size = re.sub(r"\W.*", "", _rounded_up(node) or "").removeprefix(_ROUNDED) or "size"
                name_repeats(function, {text: free_name(_ROUNDED + size, variables(function))})
                break
        else:
            return


def _rounded_up(node: ast.AST) -> str | None:
    """Return the text of `n`, if this is `pl.cdiv(n, m) * m`."""
    match node:
        case ast.BinOp(ast.Call(function, [size, step]), ast.Mult(), again):
            is_same = ast.unparse(function) == "pl.cdiv" and ast.dump(step) == ast.dump(again)
            return ast.unparse(size) if is_same else None
    return None


def _is_ours(target: ast.expr) -> TypeGuard[ast.Name]:
    return isinstance(target, ast.Name) and target.id.startswith(_ROUNDED)


def rename(function: ast.FunctionDef, wishes: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Give each variable the first of its wishes that is free, and return the new names."""
    taken, names = variables(function) - wishes.keys(), dict[str, str]()
    for name, wanted in wishes.items():
        free = (wish for wish in wanted if wish.isidentifier() and free_name(wish, taken) == wish)
        names[name] = next(free, None) or free_name(name, taken)
        taken.add(names[name])

    def renamed(text: str) -> str:
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)

    listed = [node for each in function.decorator_list for node in ast.walk(each)]
    for node in ast.walk(function):
        match node:
            case ast.Name():
                node.id = renamed(node.id)
            case ast.arg():
                node.arg = renamed(node.arg)
            case ast.Constant(str(text)) if node in listed or " needs " in text:
                node.value = renamed(text)
            case ast.Call(ast.Name("_expect_nonempty"), _, keywords):
                for each in keywords:
                    stem, ending, _ = str(each.arg).partition("_elements")
                    each.arg = renamed(stem) + ending
    return names
