"""Finds what may differ between two programs whose ids differ along one axis alone."""

from collections.abc import Iterator

from max_evol.compiler import ir
from max_evol.compiler.analysis.flows import reached
from max_evol.compiler.ir import Block, Op, Value


def uniform_ops(body: Block, axis: int) -> set[Op]:
    """Return the operations that both programs run equally often, and with equal operands."""
    divergent = _divergent_values(body, axis)

    def visit(block: Block) -> Iterator[Op]:
        for op in block.ops:
            if divergent.isdisjoint(op.args):
                yield op
            if divergent.isdisjoint(_steering(op)):
                for inner in op.blocks:
                    yield from visit(inner)

    return set(visit(body))


def _divergent_values(body: Block, axis: int) -> set[Value]:
    ops = list(ir.walk(body))
    origins = {value for op in ops if _is_origin(op, axis) for value in op.results}
    return reached(origins, [flow for op in ops for flow in _flows(op)])


def _is_origin(op: Op, axis: int) -> bool:
    """Whether it is the id itself, or a read of an array that may change between the two reads."""
    if isinstance(op, ir.ProgramId):
        return op.axis == axis
    return isinstance(op, ir.RefAccess) and op.mutable


def _steering(op: Op) -> list[Value]:
    """Return the values that decide how often its blocks run."""
    if isinstance(op, ir.Loop):
        return [op.low, op.high]
    return [op.test] if isinstance(op, ir.If) else [*ir.inputs(op)]


def _flows(op: Op) -> Iterator[tuple[list[Value], list[Value]]]:
    """Yield which values feed which. A loop's carries are each followed apart."""
    params = [param for block in op.blocks for param in block.params]
    yield _steering(op), [*op.results, *params]
    if isinstance(op, ir.ControlFlow):
        for i, result in enumerate(op.results):
            yield op.sources(i), [result, *op.carriers(i)]
