"""Tidies the source's own functions, which were traced for any back end and any case."""

import ast
import re
from collections.abc import Collection, Mapping
from itertools import takewhile

from max_evol.compiler.emit.definitions import is_made_up
from max_evol.compiler.emit.tidy.calls import tidy_calls
from max_evol.compiler.emit.tidy.conditions import tidy_conditions
from max_evol.compiler.emit.tidy.numbered import Renamings, name_numbered
from max_evol.compiler.emit.trees import (
    all_blocks,
    bindings,
    expression,
    factors,
    reads,
    replace_nodes,
)

_FIXED = re.compile(r"raise ValueError\(['\"](\w+) was ported as (None|True|False|'\w*') only.\)")
_MOST_NONES, _MOST_BLANKS = 3, 2
_ON_NUMBERS = re.compile(r"(pl|math)\.\w+|min|max|abs|int|float")


def tidy_hosts(functions: Mapping[str, ast.FunctionDef], pullbacks: Collection[str]) -> Renamings:
    """Tidy them, and return the variables' new names."""
    for name in (name for name in functions if name in pullbacks):
        _drop_unused_residuals(functions[name], functions.values())
        _shorten_nones(functions[name])
    for function in functions.values():
        while _drop_unused_numbers(function):
            pass
        for block in all_blocks(function):
            _group_fixed_arguments(block)
            _read_sizes_in_place(block)
            _drop_copies(block)
            _drop_stray_comments(block)
        tidy_conditions(function)
        _shorten_targets(function)
    tidy_calls(functions)
    return name_numbered(functions, pullbacks)


def _shorten_nones(pullback: ast.FunctionDef) -> None:
    """Write once the `None` of each of the many arguments that have no gradient."""
    for node in ast.walk(pullback):
        match node:
            case ast.Return(ast.Tuple(items)):
                count = len([*takewhile(lambda item: ast.unparse(item) == "None", items[::-1])])
                if count > _MOST_NONES:
                    items[-count:] = [ast.Starred(expression(f"[None] * {count}"))]
                    pullback.returns = expression("tuple[jax.Array | None, ...]")


def _shorten_targets(function: ast.FunctionDef) -> None:
    """`y, _, _, _ = f()` is `y, *_ = f()`."""
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Tuple(items)], ast.Call()):
                count = len([*takewhile(lambda item: ast.unparse(item) == "_", items[::-1])])
                if count > _MOST_BLANKS:
                    items[-count:] = [ast.Starred(ast.Name("_", ast.Store()))]


def _drop_copies(block: list[ast.stmt]) -> None:
    """`x_in = x; x = f(x_in)` is `x = f(x)`. Only a copy that is named after its original goes."""
    if not (block and isinstance(block[-1], ast.Return | ast.Raise)):
        return  # only a block that ends the function holds every use of its variables
    origins: dict[str, str] = {}  # of the copies that have gone
    for statement in list(block):
        match statement:
            case ast.Assign([ast.Name(name)], ast.Name(original)):
                stems = [original, *(copy for copy in origins if origins[copy] == original)]
                at = block.index(statement)
                is_derived = re.sub(r"_(in|base)(_\d+)?$", "", name) in stems and name not in stems
                if is_derived and _read_instead(block[at + 1 :], name, original):
                    del block[at]
                    origins[name] = original


def _read_instead(rest: list[ast.stmt], copy: str, original: str) -> bool:
    """Read the original in place of its copy, if it lasts for as long as that is read."""
    readers, is_rebound = list[ast.stmt](), False
    for statement in rest:
        is_simple = isinstance(statement, ast.Assign)
        inside = bindings(statement.value if isinstance(statement, ast.Assign) else statement)
        if copy in inside or (copy in reads(statement) and (is_rebound or original in inside)):
            return False
        readers.append(statement)
        is_rebound |= original in bindings(statement)
        if is_simple and copy in bindings(statement):
            break
    for node in (node for statement in readers for node in ast.walk(statement)):
        if isinstance(node, ast.Name) and node.id == copy and isinstance(node.ctx, ast.Load):
            node.id = original
    return True


def _drop_stray_comments(block: list[ast.stmt]) -> None:
    """Drop each comment whose assignment has gone. It names that one's variables."""
    following: set[str] = set()
    for at, statement in reversed(list(enumerate(block))):
        match statement:
            case ast.Expr(ast.Call(ast.Name("_comment"), [_, about] as args)):
                del args[1]
                if following.isdisjoint(ast.literal_eval(about)):
                    del block[at]
            case _:
                following = bindings(statement) if isinstance(statement, ast.Assign) else set()


def _drop_unused_residuals(pullback: ast.FunctionDef, callers: Collection[ast.FunctionDef]) -> None:
    """Save nothing that only another back end's launches would read."""
    used, parameters = {*reads(*pullback.body), "config"}, pullback.args
    kept = [at for at, each in enumerate(parameters.kwonlyargs) if each.arg in used]
    parameters.kwonlyargs = [parameters.kwonlyargs[at] for at in kept]
    parameters.kw_defaults = [parameters.kw_defaults[at] for at in kept]
    for node in (node for caller in callers for node in ast.walk(caller)):
        match node:
            case ast.Call(ast.Name("_saving"), [ast.Name(pullback.name)], keywords):
                keywords[:] = [each for each in keywords if each.arg in used]


def _drop_unused_numbers(function: ast.FunctionDef) -> bool:
    """Drop the assignments of sizes that nothing reads, and return whether there were any."""
    used, changed = reads(function), False

    def is_unused(statement: ast.stmt) -> bool:
        calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
        plain = all(_ON_NUMBERS.fullmatch(ast.unparse(each)) for each in calls)
        return isinstance(statement, ast.Assign) and plain and not bindings(statement) & {*used}

    for block in all_blocks(function):
        if (kept := [statement for statement in block if not is_unused(statement)]) not in (
            [],
            block,
        ):
            block[:], changed = kept, True
    return changed


def _group_fixed_arguments(block: list[ast.stmt]) -> None:
    """Check in one call the neighbouring arguments that were ported for one value."""
    kept: list[ast.stmt] = []
    calls: dict[str, list[ast.keyword]] = {}
    for statement in block:
        is_check = isinstance(statement, ast.If) and not statement.orelse
        found = is_check and _FIXED.fullmatch(ast.unparse(statement.body[0]))  # type: ignore[attr-defined]
        if not found:
            kept.append(statement)
            calls = calls if is_check or isinstance(statement, ast.Expr) else {}
            calls = {} if any(isinstance(n, ast.Return) for n in ast.walk(statement)) else calls
            continue
        name, value = found.groups()
        if value not in calls:
            calls[value] = []
            check = ast.Call(expression("_expect_value"), [expression(value)], calls[value])
            kept.append(ast.Expr(check))
        calls[value].append(ast.keyword(name, expression(name)))
    block[:] = kept


def _read_sizes_in_place(block: list[ast.stmt]) -> None:
    """`x_dim0, n = x.shape; f(x_dim0, n)` is `n = x.shape[1]; f(x.shape[0], n)`."""
    for at, statement in reversed(list(enumerate(block))):
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Attribute(ast.Name(array), "shape")):
                axes = dict(enumerate(map(ast.unparse, targets)))
            case ast.Assign(
                [ast.Name(size)],
                ast.Subscript(ast.Attribute(ast.Name(array), "shape"), ast.Constant(int(axis))),
            ):
                axes = {axis: size}
            case _:
                continue
        # Only a block that ends the function holds every use of its variables.
        if not isinstance(block[-1], ast.Return | ast.Raise):
            continue
        rest, whole = block[at + 1 :], isinstance(statement.targets[0], ast.Tuple)
        gone = {
            axis: size
            for axis, size in axes.items()
            if size not in reads(*rest) or (is_made_up(size, [array]) and _holds(rest, array, size))
        }
        if not gone:
            continue
        for each in rest:
            _measure(each, array, gone, [*axes.values()] if whole else [])
        left = {axis: size for axis, size in axes.items() if axis not in gone}
        texts = [f"{size} = {array}.shape[{axis}]" for axis, size in left.items()]
        if len(left) > 1:
            texts = [f"{', '.join(left.get(axis, '_') for axis in axes)} = {array}.shape"]
        block[at : at + 1] = ast.parse("\n".join(texts)).body


def _holds(rest: list[ast.stmt], array: str, size: str) -> bool:
    """Whether the array and the size stay as they are for as long as the size is read."""
    last = max(at for at, statement in enumerate(rest) if size in reads(statement))
    final = rest[last].value if isinstance(rest[last], ast.Assign) else rest[last]  # type: ignore[attr-defined]
    return array not in bindings(*rest[:last], final) and size not in bindings(*rest)


def _measure(statement: ast.stmt, array: str, sizes: Mapping[int, str], shape: list[str]) -> None:
    texts = {size: f"{array}.shape[{axis}]" for axis, size in sizes.items()}

    def measured(node: ast.AST) -> ast.AST | None:
        match node:
            case ast.Constant(str(message)) if " needs " in message or " ported for " in message:
                return ast.Constant(re.sub(r"\w+", lambda m: texts.get(m[0], m[0]), message))
            case ast.Tuple(items, ast.Load()) if shape and [*map(ast.unparse, items)] == shape:
                return expression(f"{array}.shape")
            case ast.BinOp(op=ast.Mult()) if shape and sorted(factors(node)) == sorted(shape):
                return expression(f"{array}.size") if texts.keys() & {*shape} else None
            case ast.Name(name, ast.Load()) if name in texts:
                return expression(texts[name])
        return None

    replace_nodes(statement, measured)
