"""Small operations on the syntax trees of a port's functions."""

import ast
import copy
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from max_evol.compiler.emit.comments import is_comment


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def variables(tree: ast.AST) -> set[str]:
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return names | {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}


def reads(*trees: ast.AST) -> Counter[str]:
    """Count how often each variable is read."""
    names = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name))
    return Counter(node.id for node in names if isinstance(node.ctx, ast.Load))


def bindings(*trees: ast.AST) -> set[str]:
    """Return the variables that are assigned to, or are the parameters of something inside."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def factors(node: ast.expr) -> list[str]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return [*factors(node.left), *factors(node.right)]
    return [ast.unparse(node)]


def all_blocks(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    """Yield every list of statements, which the caller may change in place."""
    for field in ("body", "orelse"):
        if isinstance(block := getattr(tree, field, None), list):
            yield block
            for statement in block:
                yield from all_blocks(statement)


def replace_nodes(tree: Any, change: Callable[[ast.AST], ast.AST | None]) -> Any:
    """Replace each outermost node for which `change` gives another."""
    return _Replacer(change).visit(tree)


@dataclass
class _Replacer(ast.NodeTransformer):
    change: Callable[[ast.AST], ast.AST | None]

    def visit(self, node: ast.AST) -> Any:
        return self.change(node) or self.generic_visit(node)


def name_repeats(function: ast.FunctionDef, names: dict[str, str]) -> None:
    """Assign each expression to its name before its first use. `names` is by its text."""

    def named(node: ast.AST) -> ast.AST | None:
        name = isinstance(node, ast.Call | ast.Attribute | ast.BinOp) and names.get(
            ast.unparse(node)
        )
        return expression(name) if name else None

    body = function.body = [replace_nodes(statement, named) for statement in function.body]
    for text, name in names.items():
        at = next(at for at, statement in enumerate(body) if name in reads(statement))
        while at and is_comment(body[at - 1]):
            at -= 1
        body[at:at] = ast.parse(f"{name} = {text}").body


def written(tree: ast.FunctionDef) -> str:
    """Return a function's text, without the brackets that `unparse` adds for no reason."""
    nodes = list(ast.walk(tree := ast.fix_missing_locations(copy.deepcopy(tree))))
    for node in reversed(nodes):
        match node:
            case ast.Return(ast.Tuple([_, _, *_] as items)):
                node.value = ast.Name(", ".join(map(ast.unparse, items)))
            case ast.BoolOp(_, values):
                loose = ast.BoolOp | ast.IfExp | ast.Lambda
                values[:] = [
                    v if isinstance(v, loose) else ast.Name(ast.unparse(v)) for v in values
                ]
    return without_leading_blanks(ast.unparse(tree))


def without_leading_blanks(text: str) -> str:
    """Drop the blank line between a function's heading and a function that it starts with."""
    return re.sub(r"(?m)^( *def .*:\n)\n(?= *(def |@))", r"\1", text)
