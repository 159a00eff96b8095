"""Writes once a launch that has one kernel for the GPU and a plainer one for the interpreter.

if not _on_cpu():                              if not _on_cpu():
    y = run(tuned, threads=3, grid=g)(x)           kernel, options = tuned, dict(threads=3)
else:                                     ->   else:
    y = run(plain, grid=g)(x)                      kernel, options = plain, dict()
                                               y = run(kernel, grid=g, **options)(x)
"""

import ast
import re
from collections.abc import Iterator

from max_evol.compiler.emit.names import free_name
from max_evol.compiler.emit.trees import all_blocks, bindings, expression, reads, variables

_RUN = "plgpu.kernel"


def platform_branches(function: ast.AST) -> Iterator[tuple[list[ast.stmt], ast.If]]:
    """Yield each such branch, with the block that holds it. The GPU's side is the first."""
    for block in list(all_blocks(function)):
        for each in block:
            if isinstance(each, ast.If) and ast.unparse(each.test).startswith("not _on_cpu()"):
                yield block, each


def merge_platforms(function: ast.FunctionDef) -> None:
    for block, branch in list(platform_branches(function)):
        before, after = _common_start(branch.body, branch.orelse), list[ast.stmt]()
        while branch.body and branch.orelse and _same(branch.body[-1], branch.orelse[-1]):
            after.insert(0, branch.body.pop())
            branch.orelse.pop()
        if branch.body and branch.orelse:
            after[:0] = _one_call(branch, variables(function))
        branch.body = branch.body or [ast.Pass()]
        at = block.index(branch)
        block[at : at + 1] = [*before, branch, *after]


def _same(first: ast.AST, second: ast.AST) -> bool:
    return ast.dump(first) == ast.dump(second)


def _common_start(ours: list[ast.stmt], theirs: list[ast.stmt]) -> list[ast.stmt]:
    """Take out the statements that both sides have, and that need nothing of either's own."""
    common = []
    for statement in ours[:-1]:
        twin = next((each for each in theirs[:-1] if _same(statement, each)), None)
        earlier = [*ours[: ours.index(statement)], *theirs[: theirs.index(twin) if twin else 0]]
        if twin is None or _launches(statement) or any(map(_launches, earlier)):
            continue
        names = {*reads(statement)} | bindings(statement)
        if not (bindings(*earlier) & names or bindings(statement) & {*reads(*earlier)}):
            common.append(statement)
            ours.remove(statement)
            theirs.remove(twin)
    return common


def _launches(statement: ast.stmt) -> bool:
    return any(isinstance(n, ast.Call) and ast.unparse(n.func) == _RUN for n in ast.walk(statement))


def _one_call(branch: ast.If, taken: set[str]) -> list[ast.stmt]:
    """Take out the call that ends both sides, and leave in each what its own call had alone."""
    sides = branch.body, branch.orelse
    last = [side[-1] for side in sides]
    targets = [[*map(ast.dump, getattr(each, "targets", ()))] for each in last]
    match [getattr(each, "value", None) for each in last]:
        case [ast.Call(ast.Call() as run) as call, ast.Call(ast.Call() as other) as other_call]:
            if targets[0] != targets[1] or {ast.unparse(f.func) for f in (run, other)} != {_RUN}:
                return []
        case _:
            return []
    own: list[dict[str, ast.expr]] = [{}, {}]

    def apart(wish: str, *values: ast.expr) -> ast.expr:
        name = free_name(wish, (*taken, *own[0]))
        for side, value in zip(own, values, strict=True):
            side[name] = value
        return expression(name)

    run.args = [apart("kernel", run.args[0], other.args[0])]
    shared = [k for k in run.keywords if any(_same(k, each) for each in other.keywords)]
    names = [k.arg for k in shared]
    options = (
        ast.Call(expression("dict"), [], [k for k in each.keywords if k.arg not in names])
        for each in (run, other)
    )
    run.keywords = [*shared, ast.keyword(None, apart("options", *options))]
    ours, theirs = call.args, other_call.args
    size = min(len(ours), len(theirs))
    for at in range(size):
        if any(isinstance(each[at], ast.Starred) for each in (ours, theirs)):
            size = size if _same(ours[at], theirs[at]) else min(size, at)
    call.args = [
        a if _same(a, b) else apart(_operand_name(a), a, b)
        for a, b in zip(ours[:size], theirs[:size], strict=True)
    ]
    if ours[size:] or theirs[size:]:
        call.args.append(
            ast.Starred(apart("others", ast.List(ours[size:]), ast.List(theirs[size:])))
        )
    for side, values in zip(sides, own, strict=True):
        side[-1:] = [ast.Assign([ast.Name(n, ast.Store())], x) for n, x in values.items()]
    return [last[0]]


def _operand_name(operand: ast.expr) -> str:
    """Name it after its array, as in `jnp.moveaxis(q, 1, -1)`."""
    array = re.match(r"(?:(?:_|jnp\.)\w+\()*(\w*)", ast.unparse(operand))
    return f"{array[1] if array else ''}_operand"
