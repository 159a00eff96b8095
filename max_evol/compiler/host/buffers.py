"""Removes the fill or the copy before a launch that overwrites all of an array."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.coverage import covered_when
from max_evol.compiler.analysis.dependence import loads_see_no_store
from max_evol.compiler.analysis.indexing import Indexing
from max_evol.compiler.host.liveness import Variables
from max_evol.compiler.host.naming import unique
from max_evol.compiler.host.passes import is_pause
from max_evol.compiler.ir import host, static
from max_evol.compiler.ir.host import Assign, HostConstant, HostExpr, ReshapeView, Subscript, Var
from max_evol.compiler.ir.program import Launch, Statement, TensorArg


def write_fresh_outputs(
    body: Sequence[Statement], borrowed: Collection[str], variables: Variables
) -> tuple[Statement, ...]:
    """Give a kernel an unfilled output, where it would get a filled one or a copy of an input.

        y = zeros(...); kernel(y)    ->    y = kernel()
        kernel(x)                    ->    x_in = x; x = kernel(x_in)

    `borrowed` are the arrays that the caller keeps, which XLA must copy before they are written.
    Where the proof depends on the sizes, the host tests them: `y = empty(...) if ... else y`.
    """
    kept, done = set(borrowed), list[Statement]()
    for statement in body:
        if isinstance(statement, Launch):
            done += _launch(statement, kept, variables)
        else:
            blocks = [write_fresh_outputs(block, kept, variables) for block in statement.blocks()]
            done.append(statement.with_blocks(blocks))
        shares = isinstance(statement, Assign) and _viewed(statement.value) in kept
        kept -= _rebound(statement)
        kept.update(statement.definitions() if shares or is_pause(statement) else ())
    return tuple(done)


def _rebound(statement: Statement) -> set[str]:
    """Return the variables that may hold something else after a statement."""
    passed = (b for b in statement.blocks() if not any(isinstance(s, host.Return) for s in b))
    return set(statement.definitions()).union(*(_rebound(s) for block in passed for s in block))


def _viewed(value: HostExpr) -> str | None:
    """Return the variable whose memory a value shares, if any."""
    match value:
        case Var(name):
            return name
        case ReshapeView(array) | Subscript(array, (HostConstant(),)):
            return _viewed(array)
    return None


def _launch(launch: Launch, borrowed: set[str], variables: Variables) -> list[Statement]:
    before: list[Statement] = []
    tensors = launch.tensors()
    for buffer, arg in {tensors[n].buffer: tensors[n] for n in launch.kernel.writes}.items():
        # JAX's width for a new array of 64 bits may not be the argument's.
        if arg.fresh or arg.dtype.endswith("64") or (arg.fill is None and buffer not in borrowed):
            continue
        parameters = [name for name, each in launch.tensors().items() if each.buffer == buffer]
        body = launch.kernel.body
        accesses = [op for op in ir.find(body, ir.FlatAccess) if op.parameter in parameters]
        reads = not all(isinstance(op, ir.Store) for op in accesses)
        if reads and arg.fill is not None:
            continue
        indexing = Indexing(launch, body)
        if reads and not loads_see_no_store(body, indexing, parameters):
            continue
        test = covered_when(launch, indexing, buffer)
        # A back end may not reinterpret a tuned value that the host reads.
        if test is False or any(name.startswith(host.CONFIG) for name in static.symbols(test)):
            continue
        if reads:
            source = variables.temporary(f"{buffer}_in")
            before.append(Assign(Var(source), Var(buffer)))
            launch = _loading_from(launch, parameters, source)
        own = {n: a for n, a in launch.tensors().items() if a.buffer == buffer}
        if test is True:
            fresh = {name: replace(a, fresh=True, fill=None) for name, a in own.items()}
            launch = replace(launch, args=launch.args | fresh)
        else:
            before.append(_unfilled_if(test, arg, launch))
            spared = {name: replace(a, may_be_unfilled=True) for name, a in own.items()}
            launch = replace(launch, args=launch.args | spared)
    return [*before, launch]


def _unfilled_if(test: static.Expr, arg: TensorArg, launch: Launch) -> Assign:
    condition = host.from_static(test, {expr: Var(name) for name, expr in launch.names})
    array = Var(arg.buffer)
    unfilled = host.apply("jnp.empty", host.ShapeOf(array), host.Member(array, "dtype"))
    return Assign(array, host.operator("if", condition, unfilled, array))


def _loading_from(launch: Launch, parameters: Sequence[str], source: str) -> Launch:
    """Point the loads through these parameters at the variable `source`."""
    kernel, args = launch.kernel, dict(launch.args)
    body, tensors = ir.copy(kernel.body), launch.tensors()
    taken = {*args, *(name for name, _ in kernel.statics)}
    renamed: dict[str, str] = {}
    for load in (op for op in ir.find(body, ir.Load) if op.parameter in parameters):
        name = load.parameter
        if name not in renamed:
            wanted = re.sub(r"(_ptr)?$", r"_in\1", name, count=1)
            renamed[name] = unique(wanted, taken) if name in kernel.writes else name
            taken.add(renamed[name])
            args[renamed[name]] = replace(tensors[name], buffer=source)
        load.parameter = renamed[name]
    reads = [renamed.get(name, name) for name in kernel.reads]
    return replace(launch, args=args, kernel=replace(kernel, body=body, reads=reads))
