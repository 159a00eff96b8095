"""Tidies a launch function, which is written over the variables of its first caller."""

import ast
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from max_evol.compiler.emit.names import free_name
from max_evol.compiler.emit.trees import (
    bindings,
    expression,
    name_repeats,
    reads,
    replace_nodes,
    variables,
)

_UNWRITTEN = re.compile(r"jnp\.(empty|full)\(.*|\w+")
_OFTEN = 3  # reads of a tuned value or of a size, from which it gets a short name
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


def drop_repeated_shapes(function: ast.FunctionDef) -> None:
    """Check once each shape that is written alike for several arrays."""
    for node in ast.walk(function):
        match node:
            case ast.Call(ast.Name("_expect_indexable"), shapes):
                node.args = [*{ast.dump(shape): shape for shape in shapes}.values()]


def name_repeated_sizes(function: ast.FunctionDef) -> None:
    """Name each size of a known kind that is written several times, the innermost first."""
    while True:
        nodes = [node for each in function.body for node in ast.walk(each)]
        counts = Counter(ast.unparse(n) for n in nodes if isinstance(n, ast.BinOp | ast.Call))
        often = (pair for pair in map(_size_and_name, nodes) if pair)
        wishes = {text: name for text, name in often if counts[text] >= _OFTEN}
        text = min((t for t in wishes if _can_precede(t, function.body)), key=len, default=None)
        if text is None:
            return
        name_repeats(function, {text: free_name(wishes[text], variables(function))})


def _size_and_name(node: ast.AST) -> tuple[str, str] | None:
    """Know a size that is rounded up, the rows that an array has room for, and a count of slots."""
    match node:
        case ast.BinOp(ast.Call(function, [size, step]), ast.Mult(), again):
            if ast.unparse(function) == "pl.cdiv" and ast.dump(step) == ast.dump(again):
                stem = re.sub(r"\W.*", "", ast.unparse(size)).removeprefix(_ROUNDED)
                return ast.unparse(node), _ROUNDED + (stem or "size")
        case ast.BinOp(ast.Attribute(ast.Name(array), "size"), ast.FloorDiv()):
            return ast.unparse(node), f"{array}_rows"
        case ast.keyword("num_barriers", ast.Call() as count):
            return ast.unparse(count), "slots"
    return None


def _can_precede(text: str, body: list[ast.stmt]) -> bool:
    """Whether the first statement with an expression always computes it, and it stays the same."""
    at = next(at for at, each in enumerate(body) if text in ast.unparse(each))
    lazy = ast.If | ast.IfExp | ast.BoolOp | ast.Lambda | ast.FunctionDef
    optional = (node for node in ast.walk(body[at]) if isinstance(node, lazy))
    is_always = not any(text in ast.unparse(node) for node in optional)
    return is_always and bindings(*body[at:]).isdisjoint(reads(expression(text)))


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
            case ast.Constant(str(text)) if node in listed or re.search(
                " needs | ported for ", text
            ):
                node.value = renamed(text)
            case ast.Call(ast.Name("_expect_nonempty"), _, keywords):
                for each in keywords:
                    stem, ending, _ = str(each.arg).partition("_elements")
                    each.arg = renamed(stem) + ending
    return names
