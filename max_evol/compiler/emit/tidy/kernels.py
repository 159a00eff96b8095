"""Tidies a kernel that has been written one operation at a time."""

import ast
import itertools
import re
from collections import Counter

from max_evol.compiler.emit.comments import is_comment
from max_evol.compiler.emit.names import free_name
from max_evol.compiler.emit.tidy.launches import rename
from max_evol.compiler.emit.tidy.repeats import write_once
from max_evol.compiler.emit.trees import (
    all_blocks,
    expression,
    name_repeats,
    reads,
    replace_nodes,
    variables,
)

_LAYOUTS = {
    "plgpu.Layout.WGMMA.reduce(1)": "WGMMA_ROWS",
    "plgpu.Layout.WGMMA.reduce(0)": "WGMMA_COLUMNS",
    "plgpu.Layout.WGMMA": "WGMMA",
}
_OFTEN = 3
_WIDENED = re.compile(r"jnp\.b?float16\((-?(?:[01]\.0|jnp\.inf))\)\.astype\(jnp\.float32\)")


def tidy_kernel(kernel: ast.FunctionDef) -> None:
    replace_nodes(kernel, _without_double_negation)
    replace_nodes(kernel, _without_unit_factor)
    _drop_copies(kernel)
    for block in reversed(list(all_blocks(kernel))):
        _drop_idle_assignments(block)
        _inline_branches(block)
        _return_directly(block)
    write_once(kernel)
    _name_roundings(kernel)
    _name_runs(kernel)
    _name_layouts(kernel)
    _name_program_ids(kernel)


def shorten_fills(kernel: ast.FunctionDef) -> None:
    """Write a fill that every float holds as a number, where a `where` picks it in float32."""
    for node in ast.walk(kernel):
        match node:
            case ast.Call(ast.Attribute(ast.Name("jnp"), "where"), [_, kept, fill] as args):
                found = _WIDENED.fullmatch(ast.unparse(fill))
                if found and _is_widened(kept):
                    args[2] = expression(found[1])


def _is_widened(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, "astype"), [ast.Attribute(ast.Name("jnp"), "float32")]):
            return True
    return False


def _drop_idle_assignments(block: list[ast.stmt]) -> None:
    """Drop `x = x`, which is left of a cast to the type that a value is held in."""

    def is_idle(statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Name(copied)):
                return name == copied
        return False

    kept = [statement for statement in block if not is_idle(statement)]
    if not all(map(is_comment, kept)):
        block[:] = kept


def _name_program_ids(kernel: ast.FunctionDef) -> None:
    """Give the list of a program's ids a name of its own, where the user has `program_id`."""
    for first in kernel.args.args[:1]:
        if re.fullmatch(r"program_id_\d+", first.arg):
            rename(kernel, {first.arg: ["program_ids"]})


def _without_double_negation(node: ast.AST) -> ast.AST | None:
    """`n - 1 - -1`, the passes of a loop that counts down, is `n`."""
    match node:
        case ast.BinOp(
            ast.BinOp(count, ast.Sub(), ast.Constant(int(first))),
            ast.Sub(),
            ast.UnaryOp(ast.USub(), ast.Constant(int(second))),
        ) if first == second:
            return count
    return None


def _without_unit_factor(node: ast.AST) -> ast.AST | None:
    """`x.astype(INDEX) * 1`, as a stride of 1 leaves, is `x.astype(INDEX)`."""
    match node:
        case ast.BinOp(value, ast.Mult(), ast.Constant(int(1))) if _is_index(value):
            return replace_nodes(value, _without_unit_factor)
    return None


def _is_index(node: ast.expr) -> bool:
    """Whether it is plainly an integer. A product would turn a boolean into one."""
    return re.fullmatch(r".*\.astype\(INDEX\)|\w+_int(32|64)(_\d+)?", ast.unparse(node)) is not None


def _drop_copies(kernel: ast.FunctionDef) -> None:
    """`x_2 = ...; x = x_2`, as a static `if` ends, is `x = ...`."""
    pairs = []
    for block in all_blocks(kernel):
        for first, second in itertools.pairwise(block):
            match first, second:
                case ast.Assign([ast.Name(name)]), ast.Assign([ast.Name()], ast.Name(copied)):
                    pairs += [(name, block, first, second)] if name == copied else []
    counts, everywhere = Counter(name for name, *_ in pairs), reads(kernel)
    for name, block, first, second in pairs:
        if counts[name] == everywhere[name] and first in block:
            first.targets = second.targets
            block.remove(second)


def _inline_branches(block: list[ast.stmt]) -> None:
    """Make a lambda of each side of a `lax.cond` that is one short expression."""
    for at, statement in reversed(list(enumerate(block))):
        if not isinstance(statement, ast.FunctionDef) or statement.decorator_list:
            continue
        match statement.body:
            case [ast.Assign([ast.Name(name)], value), ast.Return(ast.Name(returned))]:
                statement.body = [ast.Return(value)] if name == returned else statement.body
        user = next((each for each in block[at + 1 :] if statement.name in reads(each)), None)
        match statement.body, getattr(user, "value", None):
            case [ast.Return(ast.expr() as value)], ast.Call(function, args):
                names = [*map(ast.unparse, args)]
                is_side = ast.unparse(function) == "lax.cond" and statement.name in names
                if is_side and len(ast.unparse(value)) < 60:
                    args[names.index(statement.name)] = ast.Lambda(statement.args, value)
                    del block[at]


def _return_directly(block: list[ast.stmt]) -> None:
    """`a, b = pl.run_scoped(f); return a, b` is `return pl.run_scoped(f)`."""
    match block[-2:]:
        case [ast.Assign([target], ast.Call(function) as value), ast.Return(ast.expr() as result)]:
            is_same = ast.unparse(target) == ast.unparse(result)
            if is_same and ast.unparse(function) in ("pl.run_scoped", "lax.fori_loop"):
                block[-2:] = [ast.Return(value)]


def _name_layouts(kernel: ast.FunctionDef) -> None:
    """Give a short name to each layout of wgmma that is often written."""
    text, names = ast.unparse(kernel), dict[str, str]()
    for layout, wish in _LAYOUTS.items():
        text, count = re.subn(rf"{re.escape(layout)}(?![\w.])", "", text)
        names |= {layout: free_name(wish, variables(kernel))} if count >= _OFTEN else {}
    name_repeats(kernel, names)


def _name_roundings(kernel: ast.FunctionDef) -> None:
    """`x.astype(jnp.bfloat16).astype(jnp.float32)`, if it is often written, is one call."""
    found = []
    for node in ast.walk(kernel):
        match node:
            case ast.Call(ast.Attribute(ast.Call(ast.Attribute(ast.BinOp(), "astype"), [_]))):
                found += [node] if _is_widened(node) else []
    for node in found if len(found) >= _OFTEN else ():
        match node.func:
            case ast.Attribute(ast.Call(ast.Attribute(value), [dtype])):
                node.func, node.args = expression("_rounded"), [value, dtype]


def _name_runs(kernel: ast.FunctionDef) -> None:
    """Compute once how many neighbours the accesses move at a time."""
    keywords = (node for node in ast.walk(kernel) if isinstance(node, ast.keyword))
    runs = [k.value for k in keywords if k.arg == "run" and isinstance(k.value, ast.Call)]
    counts, names = Counter(map(ast.unparse, runs)), dict[str, str]()
    for text, run in {ast.unparse(run): run for run in runs}.items():
        sizes = [size.id for size in run.args[1:] if isinstance(size, ast.Name)]
        wish = "_".join(["run", *sizes]) if len(counts) > 1 else "run"
        if counts[text] > 1:
            names[text] = free_name(wish, (*variables(kernel), *names.values()))
    name_repeats(kernel, names)
