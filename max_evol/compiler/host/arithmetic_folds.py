"""Folds cheap arithmetic on a whole array into the loads or the stores of a kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.host.array_arithmetic import ArrayArithmetic, read_arithmetic
from max_evol.compiler.host.liveness import live_before
from max_evol.compiler.host.naming import unique
from max_evol.compiler.ir import Op, Value, host, static
from max_evol.compiler.ir.host import Assign, ExpectArray, HostExpr, Return, Var
from max_evol.compiler.ir.program import Launch, ScalarArg, Statement
from max_evol.compiler.ir.static import Expr, Sym
from max_evol.compiler.passes.state import KernelRewrite


def fold_arithmetic(
    body: Sequence[Statement], types: Mapping[str, str], following: Sequence[Statement] = ()
) -> tuple[Statement, ...]:
    """Let a kernel scale or shift what only it loads, and what the host only scales or shifts.

        x = x * scale; y = kernel(x); return y / n    ->    return kernel(x, scale, n)

    Each step rounds as it did. `types` has those of the arrays that are bound before `body`.
    `following` runs after it, unless it returns.
    """
    known, done, later = [dict(types)], list[Statement](), list(body)
    while later:
        statement = later.pop(0)
        if isinstance(statement, Launch) and statement.kernel.body.ops:  # or it was refused
            for buffer in dict.fromkeys(arg.buffer for arg in statement.tensors().values()):
                if buffer not in live_before([*later, *following]):
                    statement = _into_loads(statement, buffer, done, known)
                statement = _into_stores(statement, buffer, later, following)
        else:
            rest = (*later, *following)
            blocks = [fold_arithmetic(block, known[-1], rest) for block in statement.blocks()]
            statement = statement.with_blocks(blocks)
        done.append(statement)
        known.append(_types_after(statement, known[-1]))
    return tuple(
        each for each in done if not (isinstance(each, Assign) and each.target == each.value)
    )


def _types_after(statement: Statement, types: Mapping[str, str]) -> dict[str, str]:
    kept = {name: dtype for name, dtype in types.items() if name not in _bound([statement])}
    match statement:
        case ExpectArray(Var(name), _, dtype):
            return kept | {name: dtype}
        case Assign(Var(name), host.ArrayCast(_, dtype)):
            return kept | {name: dtype}
        case Assign(Var(name), Var(other) | host.ReshapeView(Var(other))) if other in types:
            return kept | {name: types[other]}
        case Launch():
            return kept | {arg.buffer: arg.dtype for arg in statement.tensors().values()}
    return kept


def _into_loads(
    launch: Launch, buffer: str, done: list[Statement], types: list[dict[str, str]]
) -> Launch:
    """Take in the assignments that lead to a buffer, last first. `types` precede each of `done`."""
    if not _only(launch, buffer, ir.Load):
        return launch
    for at, statement in reversed([*enumerate(done)]):
        if buffer not in _bound([statement]):
            if _reads_elements(statement, buffer):
                break
            continue
        if not (isinstance(statement, Assign) and statement.target == Var(buffer)):
            break
        found = read_arithmetic(statement.value, types[at], launch)
        if not (found and found.computes) or _numbers(statement.value, found) & _bound(done[at:]):
            break
        done[at], launch = (
            replace(statement, value=Var(found.array)),
            _folded(launch, buffer, found),
        )
        for each in types[at + 1 :]:
            each[buffer] = found.given
        if found.array != buffer:
            break
    return launch


def _into_stores(
    launch: Launch, buffer: str, later: list[Statement], following: Sequence[Statement]
) -> Launch:
    """Take in the arithmetic on a new array that is all that `later` reads of it."""
    at = next((n for n, each in enumerate(later) if buffer in live_before([each])), None)
    if at is None or not _only(launch, buffer, ir.Store):
        return launch
    reader, between = later[at], _bound(later[:at])
    if not isinstance(reader, Assign | Return) or reader.uses().count(buffer) > 1:
        return launch
    afterwards = (
        set() if isinstance(reader, Return) else live_before([*later[at + 1 :], *following])
    )
    if buffer in between or buffer in afterwards - {*reader.definitions()}:
        return launch
    types = {buffer: next(a.dtype for a in launch.tensors().values() if a.buffer == buffer)}
    for expr in _results(reader.value):
        found = read_arithmetic(expr, types, launch)
        if found and found.computes and not _numbers(expr, found) & between:
            later[at] = replace(reader, value=_replaced(reader.value, expr, buffer))
            return _folded(launch, buffer, found)
    return launch


def _replaced(value: HostExpr, old: HostExpr, name: str) -> HostExpr:
    return host.rewrite(value, lambda part: Var(name) if part == old else part)


def _results(value: HostExpr) -> Iterator[HostExpr]:
    """Yield the parts of a value after which the host computes nothing more."""
    if isinstance(value, host.TupleOf | host.ReshapeView):
        for operand in value.operands():
            yield from _results(operand)
    else:
        yield value


def _only(launch: Launch, buffer: str, kind: type[ir.FlatAccess]) -> bool:
    """Whether the kernel only loads a buffer, or only stores a new one, in the buffer's own type.

    A tile that a loop of products loads may go straight to the tensor cores, and is left alone.
    """
    own, body = _parameters(launch, buffer), launch.kernel.body
    arg = launch.tensors()[own[0]]
    accesses = [op for op in ir.find(body, ir.FlatAccess) if op.parameter in own]
    if arg.by_value or arg.fresh != (kind is ir.Store) or {*map(type, accesses)} != {kind}:
        return False
    loops = (loop for _, loop in ir.loops(body) if ir.find(loop, ir.Dot))
    if any(op.parameter in own for loop in loops for op in ir.find(loop, ir.Load)):
        return False
    values = (op.stored if isinstance(op, ir.Store) else op.result for op in accesses)
    return {*(each.dtype for each in values), *(launch.args[n].dtype for n in own)} == {arg.dtype}


def _folded(launch: Launch, buffer: str, arithmetic: ArrayArithmetic) -> Launch:
    """Return the launch with the arithmetic after each load of a buffer, or before each store."""
    kernel, own = KernelRewrite(launch), _parameters(launch, buffer)
    builder, tensors = kernel.builder, launch.tensors()

    def number(expr: Expr) -> Value:
        if static.is_number(expr):
            return builder.constant(float(static.evaluate(expr, {})), "float32")
        arg, statics = ScalarArg(expr, "float32", False), dict(launch.kernel.statics)
        wish = expr.name if isinstance(expr, Sym) else f"{buffer}_factor"
        name = next((n for n, each in kernel.args.items() if each == arg), None)
        name = name or unique(wish, {*kernel.args, *statics, *kernel.names.values()})
        kernel.args[name] = arg
        return builder.constant(Sym(name), "float32")

    def converted(value: Value, dtype: str) -> Value:
        return value if value.dtype == dtype else builder.cast(value, dtype)

    def computed(value: Value) -> Value:
        for step in arithmetic.steps:
            if step.function != "cast":
                wide = converted(value, "float32")
                args = [wide if each is None else number(each) for each in step.operands]
                value = builder.apply(step.function, args, "float32", value.shape)
            value = converted(value, step.dtype)
        return value

    def visit(op: Op) -> None:
        if isinstance(op, ir.Store) and op.parameter in own:
            op.args[1] = computed(op.stored)
        elif isinstance(op, ir.Load) and op.parameter in own:
            result, shape = op.result, op.result.shape
            masking = [op.mask, builder.zero(arithmetic.given)] if op.mask else []
            value = computed(builder.add(op.on([op.offset, *masking]), arithmetic.given, shape))
            if op.mask:  # masked lanes take no part in the arithmetic
                builder.select(op.mask, value, op.other, shape)
            builder.ops[-1].results = [result]
            return
        builder.ops.append(op)

    builder.rewrite(kernel.body, visit)
    dtype = arithmetic.dtype if tensors[own[0]].fresh else arithmetic.given
    kernel.args |= {name: replace(tensors[name], dtype=dtype, fill=None) for name in own}
    return kernel.finish()


def _parameters(launch: Launch, buffer: str) -> list[str]:
    return [name for name, arg in launch.tensors().items() if arg.buffer == buffer]


def _bound(body: Sequence[Statement]) -> set[str]:
    return {name for each in host.walk(body) for name in each.definitions()}


def _numbers(expr: HostExpr, arithmetic: ArrayArithmetic) -> set[str]:
    """Return the variables of its numbers, both as the host wrote them and as the launch will."""
    operands = (each for step in arithmetic.steps for each in step.operands if each is not None)
    return {*host.variables([expr, *operands])} - {arithmetic.array}


def _reads_elements(statement: Statement, name: str) -> bool:
    """Whether a statement reads more of an array than its shape."""
    uses = sum(each.uses().count(name) for each in host.walk([statement]))
    shapes = (e for e in host.expressions([statement]) if isinstance(e, host.ShapeOf | host.SizeOf))
    return uses > sum(each.array == Var(name) for each in shapes)
