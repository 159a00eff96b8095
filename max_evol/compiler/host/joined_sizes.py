"""Gives one size to the axes that a launch only ever sees flattened into one.

x = x.reshape(-1, dim)                     x = x.reshape(-1, dim)
n_rows = x_dim0 * x_dim1           ->      n_rows = x_dim0 * x_dim1
kernel[x_dim0 * x_dim1](x)                 kernel[n_rows](x)
"""

from collections.abc import Sequence
from dataclasses import replace

from max_evol.compiler.emit.definitions import is_made_up
from max_evol.compiler.host.liveness import Variables
from max_evol.compiler.ir import host, static
from max_evol.compiler.ir.program import Launch, Statement
from max_evol.compiler.ir.static import Call, Expr, Sym


def join_sizes(body: Sequence[Statement], variables: Variables) -> tuple[Statement, ...]:
    """Replace each such product of sizes in a launch with a variable, the user's if any."""

    def joined(statement: Statement) -> list[Statement]:
        if not isinstance(statement, Launch):
            return [statement]
        launch, before = statement, list[Statement]()
        for parameter, given in statement.tensors().items():
            for axis in range(len(given.buffer_shape)):
                arg = launch.tensors()[parameter]
                if not _is_joinable(launch, size := arg.buffer_shape[axis]):
                    continue
                named = (name for name, expr in launch.names if _key(expr) == _key(size))
                if (name := next(named, None)) is None:
                    if arg.fresh or not all(is_made_up(n, [arg.buffer]) for n in _own_names(size)):
                        continue
                    name = variables.temporary(f"{arg.buffer.rstrip('_')}_size{axis}")
                    measured = host.SizeOf(host.Var(arg.buffer), axis)
                    before.append(host.Assign(host.Var(name), measured))
                launch = _with_size(launch, size, name)
        return [*before, launch]

    return host.rewrite_statements(body, joined)


def _is_joinable(launch: Launch, size: Expr) -> bool:
    """Whether it is a product of sizes, or that over a divisor, and they occur nowhere else."""
    factors = _own_factors(size)
    names = _own_names(size)
    if not len(names) == len(factors) > 1 or not names <= set(launch.sizes):
        return False
    symbols, traced = set(static.symbols(size)), launch.hints.values()
    if not all(symbols <= hints.keys() and static.evaluate(size, hints) > 0 for hints in traced):
        return False
    rest = replace(launch.with_numbers(lambda expr: _replaced(expr, size, Sym("size"))), names=())
    return names.isdisjoint(rest.uses())


def _own_factors(size: Expr) -> list[Expr]:
    return _factors(size.args[0] if isinstance(size, Call) and size.op == "floordiv" else size)


def _own_names(size: Expr) -> set[str]:
    return {factor.name for factor in _own_factors(size) if isinstance(factor, Sym)}


def _with_size(launch: Launch, size: Expr, name: str) -> Launch:
    gone = _own_names(size)
    names = (
        (held, _replaced(expr, size, Sym(name))) for held, expr in launch.names if held != name
    )
    return replace(
        launch.with_numbers(lambda expr: _replaced(expr, size, Sym(name))),
        hints={
            case: {n: x for n, x in hints.items() if n not in gone}
            | {name: static.evaluate(size, hints)}
            for case, hints in launch.hints.items()
        },
        sizes=(*(each for each in launch.sizes if each not in gone), name),
        names=tuple(pair for pair in names if gone.isdisjoint(static.symbols(pair[1]))),
    )


def _replaced(expr: Expr, size: Expr, new: Sym) -> Expr:
    if not isinstance(expr, Call):
        return expr
    if _key(expr) == _key(size):
        return new
    own, wanted = _factors(expr), _factors(size)
    if len(wanted) > 1 and all(own.count(factor) == 1 for factor in wanted):
        return static.product([new, *(_replaced(f, size, new) for f in own if f not in wanted)])
    return Call(expr.op, tuple(_replaced(arg, size, new) for arg in expr.args))


def _factors(expr: Expr) -> list[Expr]:
    if isinstance(expr, Call) and expr.op == "mul":
        return [factor for arg in expr.args for factor in _factors(arg)]
    return [expr]


def _key(expr: Expr) -> str:
    """Return a text that is equal for expressions that differ in the order of their factors."""
    if not isinstance(expr, Call):
        return repr(expr)
    args = sorted(map(_key, _factors(expr))) if expr.op == "mul" else map(_key, expr.args)
    return f"{expr.op}({', '.join(args)})"
