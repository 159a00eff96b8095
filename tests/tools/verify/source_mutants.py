"""Deletes one guard at a time from a source, whose port is then a plausible wrong one."""

import ast

from tests.tools.verify.mutants import Mutant, numbers_in, replaced

LIMITS = ("clamp", "clamp_min", "clamp_max", "clip")
SMALL = 1e-4  # a constant below this is an epsilon


def without_a_guard(text):
    """Yields a `Mutant` for each guard of the kernels, backward ones too, and of the launcher."""
    tree = ast.parse(text)
    skipped = ("expected", "probes", "_inputs")
    functions = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and not node.name.endswith(skipped)
    ]
    for node in dict.fromkeys(node for function in functions for node in ast.walk(function)):
        for new in _unguarded(node):
            before, after = (ast.unparse(each).partition("\n")[0][:60] for each in (node, new))
            change = f"the source's line {node.lineno}:{node.col_offset}: {before} -> {after}"
            yield Mutant("source's guard", change, replaced(tree, node, new), numbers_in(tree))


def _unguarded(node):
    match node:
        case ast.If(_, body, orelse):
            for always in (True, False):
                yield ast.If(ast.Constant(always), body, orelse)
        case ast.BinOp(left, ast.BitAnd(), right) if ast.Compare in (type(left), type(right)):
            yield from (left, right)
        case ast.BinOp(left, ast.Add(), ast.Constant(float(value))) if 0 < value < SMALL:
            yield left
        case ast.BinOp(left, ast.Add(), ast.Name(name)) if name.lower().startswith("eps"):
            yield left
        case ast.Call(ast.Attribute(_, "where"), [_, first, second]):
            yield from (first, second)
        case ast.Call(ast.Attribute(_, "maximum" | "minimum"), [first, second]):
            yield from (first, second)
        case ast.Call(ast.Attribute(owner, name), arguments) if name in LIMITS:
            yield arguments[0] if ast.unparse(owner) in ("tl", "torch") else owner
