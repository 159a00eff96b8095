"""Leaves a sum of products in the tensor cores' accumulator, so that no pass waits for it."""

from collections.abc import Sequence

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu.ops import (
    AccumulatingLoop,
    AccumulatorScope,
    ReadAccumulator,
    TileIn,
    Wgmma,
    WgmmaDot,
    WgmmaWait,
    Window,
)
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.backends.mosaic_gpu.wgmma import is_zero
from max_evol.compiler.ir import Block, Op, Value
from max_evol.compiler.ir.builder import IRBuilder


def is_carried_sum(dot: Op, body: Block) -> bool:
    """Whether a product adds to a carry that nothing else in the loop's body uses."""
    if len(dot.args) < 3 or dot.args[2] not in body.params:
        return False
    uses = ir.use_counts(body)
    carried = body.yields[body.params.index(dot.args[2]) - 1] == dot.result
    return carried and uses[dot.args[2]] == uses[dot.result] == 1


def detach_carry(builder: IRBuilder, loop: ir.Loop, carry: Value) -> tuple[Value, Value, Value]:
    """Take a carry out of a loop. Return an accumulator for it, and its first and last values."""
    i = loop.body.params.index(carry) - 1
    init, total = loop.args.pop(i + 2), loop.results.pop(i)
    del loop.body.params[i + 1], loop.body.yields[i]
    name = f"{builder.names.get(total.id, 'acc')}_ref"
    return builder.named(builder.new(total.dtype, total.shape), name), init, total


def mark_accumulating_loops(kernel: GpuKernel) -> None:
    """Mark the loops whose every product only adds copied tiles to a carry."""
    defs = ir.defining_ops(kernel.body)

    def accumulates(dot: WgmmaDot, body: Block) -> bool:
        if not (dot.shared and is_carried_sum(dot, body)):
            return False
        return all(isinstance(defs[defs[view].args[0]], TileIn) for view in dot.args[:2])

    for block, loop in ir.loops(kernel.body):
        body, dots = loop.body, ir.find(loop, WgmmaDot)
        if dots and all(accumulates(dot, body) for dot in dots):
            ir.replace_op(
                block, loop, AccumulatingLoop(loop.args, loop.results, loop.line, blocks=[body])
            )
            body.ops.append(WgmmaWait(pending=len(dots)))
            for load in (op for op in body.ops if isinstance(op, TileIn)):
                views = {
                    op.result
                    for op in body.ops
                    if isinstance(op, Window) and load.result in op.args
                }
                load.in_flight = any(views.intersection(dot.args) for dot in dots)


def scope_accumulators(kernel: GpuKernel) -> None:
    """Wrap each marked loop in the scope of its accumulators, which replace their carries.

    %acc.1 = loop 0, steps, %zeros              %acc.1 = scope do(%acc_ref):
      do(%k, %acc):                      ->       loop 0, steps do(%k): wgmma %acc_ref, %a, %b
        yield (wgmma_dot %a, %b, %acc)            yield (total %acc_ref)
    """
    defs = ir.defining_ops(kernel.body)
    for block, loop in ir.loops(kernel.body):
        if isinstance(loop, AccumulatingLoop):
            ir.replace_op(block, loop, *_scoped(kernel.builder, loop, defs))


def _scoped(builder: IRBuilder, loop: ir.Loop, defs: dict[Value, Op]) -> list[Op]:
    body, sums, totals = loop.body, [], {}
    for dot in [op for op in body.ops if isinstance(op, WgmmaDot)]:
        acc, init, total = detach_carry(builder, loop, dot.args[2])
        ir.replace_op(body, dot, Wgmma([acc, *dot.args[:2]], line=dot.line))
        totals[acc] = total if is_zero(init, defs) else builder.new(total.dtype, total.shape)
        if totals[acc] != total:
            sums.append(ir.Elementwise([init, totals[acc]], [total], loop.line, function="add"))
    return [scope_around(builder, loop, totals), *sums]


def scope_around(
    builder: IRBuilder, loop: ir.Loop, totals: dict[Value, Value], before: Sequence[Op] = ()
) -> Op:
    """Return a scope that runs a loop, and gives each accumulator's total, then its results."""
    scope, results = Block([*totals], [*before, loop]), [*totals.values(), *loop.results]
    with builder.inside(scope.ops):
        for acc, total in totals.items():
            scope.yields.append(builder.add(ReadAccumulator([acc]), total.dtype, total.shape))
    loop.results = [builder.new(value.dtype, value.shape, value) for value in loop.results]
    scope.yields += loop.results
    return AccumulatorScope([], results, loop.line, blocks=[scope])
