"""Moves the sum of a kernel's partial results into its launch, where a mesh can add to it.

dW = launch(...)                           dW = launch(...)  # returns jnp.sum(dW, axis=0)
return jnp.sum(dW, axis=0)           ->    return dW
"""

from collections.abc import Sequence

from max_evol.compiler.analysis.free_axes import free_axes
from max_evol.compiler.ir import host
from max_evol.compiler.ir.program import Launch, Statement


def with_sums_in_launches(
    body: Sequence[Statement], summed: dict[Launch, frozenset[str]]
) -> tuple[Statement, ...]:
    """Return a block without those sums that let a launch split, and note them in `summed`."""
    done, rest = list[Statement](), tuple(body)
    while rest:
        statement, rest = rest[0], rest[1:]
        if isinstance(statement, Launch) and rest and isinstance(rest[-1], host.Return):
            floats = {a.buffer for a in statement.tensors().values() if a.dtype == "float32"}
            written = floats.intersection(statement.definitions())
            buffers = frozenset(name for name in written if _is_only_summed(name, rest))
            if buffers and free_axes(statement, buffers) != free_axes(statement):
                summed[statement] = buffers
                rest = _without_sums(rest, buffers)
        blocks = [with_sums_in_launches(block, summed) for block in statement.blocks()]
        done.append(statement.with_blocks(blocks))
    return tuple(done)


def _without_sums(body: Sequence[Statement], buffers: frozenset[str]) -> tuple[Statement, ...]:
    sums = {_sum(name): host.Var(name) for name in buffers}
    return host.rewrite_expressions(body, lambda expr: sums.get(expr, expr))


def _sum(buffer: str) -> host.HostExpr:
    return host.apply("jnp.sum", host.Var(buffer), axis=0)


def _is_only_summed(buffer: str, rest: Sequence[Statement]) -> bool:
    """Whether each read of a variable, up to where it is bound again, sums its first axis."""
    reads = sums = 0
    for at, statement in enumerate(rest):
        inner = list(host.walk([statement]))
        reads += sum(each.uses().count(buffer) for each in inner)
        sums += sum(expr == _sum(buffer) for expr in host.expressions([statement]))
        if any(buffer in each.definitions() for each in inner):
            later = _sum(buffer) in host.expressions(rest[at + 1 :])
            return reads == sums > 0 and not (later or statement.blocks())
    return reads == sums > 0
