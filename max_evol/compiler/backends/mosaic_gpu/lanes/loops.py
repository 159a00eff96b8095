"""What is known of a loop's values before a pass runs, and how to compute them for another pass."""

from collections.abc import Iterable, Mapping

from max_evol.compiler import ir
from max_evol.compiler.analysis.inductions import induction_steps
from max_evol.compiler.backends.mosaic_gpu.lanes.ops import LaneRead, Relayout, ToScalar
from max_evol.compiler.ir import Block, Op, Value
from max_evol.compiler.passes.state import KernelState

_PURE = ir.Constant | ir.ProgramId | ir.Arange | ir.Elementwise | ir.Rearranging


def is_repeatable(op: Op) -> bool:
    """Whether it gives the same results wherever it is computed."""
    if isinstance(op, LaneRead):
        return not (op.mutable or op.hints.volatile)
    return isinstance(op, _PURE | Relayout | ToScalar)


def follow_from(loop: Op, given: Iterable[Value]) -> set[Value]:
    """Return the values of a loop that can be computed from these and from what lies outside it."""
    inside, known = {value for block in loop.blocks for value in ir.values(block)}, set(given)
    for op in (op for block in loop.blocks for op in block.ops):
        if is_repeatable(op) and all(arg in known or arg not in inside for arg in op.args):
            known.update(op.results)
    return known


def computed_again(
    kernel: KernelState,
    loop: ir.Loop,
    values: list[Value],
    given: Mapping[Value, Value],
    live: Value | None = None,
) -> list[Value]:
    """Build a loop's values once more, from other values. A load runs only where `live` holds."""
    builder, needed, ops = kernel.builder, set(values), []
    for op in reversed(loop.body.ops):
        if needed.intersection(op.results):
            ops.append(op)
            needed.update(op.args)
    copy = builder.clone(Block(ops=ops[::-1], yields=values), dict(given))
    for op in copy.ops:
        if live and isinstance(op, LaneRead) and op.rest:
            op.args[1] = builder.binary("and", op.args[1], live)
        elif live and isinstance(op, LaneRead):
            op.args += [live, builder.zero(op.result.dtype)]
        builder.ops.append(op)
    return copy.yields


def close_inductions(kernel: KernelState) -> None:
    """Compute each integer carry that moves by a fixed step from the loop's counter.

    loop %i from %low, %at = %start         loop %i from %low
      ... %at ...                     ->      %at = add %start, (mul (sub %i, %low), %step)
      yield (add %at, %step)                  ... %at ...
    """
    builder = kernel.builder
    for _, loop in reversed(ir.loops(kernel.body)):
        body, fixed = loop.body, follow_from(loop, ())
        varying, defs = set(ir.values(body)) - fixed, {op.result: op for op in body.ops if op.fn}
        closed: dict[Value, Value] = {}
        with builder.aside() as ops:
            for carry, value, at in zip(body.params[1:], body.yields, loop.inits, strict=True):
                steps = induction_steps(value, carry, defs, varying)
                if steps is None or "int" not in carry.dtype:
                    continue
                trips = builder.binary("sub", loop.counter, loop.low)
                trips = trips if trips.dtype == carry.dtype else builder.cast(trips, carry.dtype)
                for fn, step in steps:
                    (again,) = computed_again(kernel, loop, [step], {})
                    moved = builder.apply("mul", [trips, again], carry.dtype, again.shape)
                    at = builder.apply(fn, [at, moved], carry.dtype, carry.shape)
                if name := kernel.names.get(carry.id):
                    builder.named(at, name)
                closed[carry] = at
        ir.replace_uses(body, closed)
        body.ops[:0] = ops
