"""Waits for a loop's product only where its result is needed, so that other work runs meanwhile.

Every product has finished when its pass ends. `overlap.py` carries one into the next pass instead.
"""

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu.accumulators import (
    detach_carry,
    is_carried_sum,
    scope_around,
)
from max_evol.compiler.backends.mosaic_gpu.ops import (
    AccumulatingLoop,
    AccumulatorScope,
    Fence,
    Fetch,
    FinishDot,
    ReadAccumulator,
    SchedulingBarrier,
    StartDot,
    TileIn,
    Wait,
    Wgmma,
    WgmmaDot,
    WgmmaWait,
    Window,
    WriteAccumulator,
)
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.backends.mosaic_gpu.wgmma import is_zero
from max_evol.compiler.ir import Block, Op, Value
from max_evol.compiler.ir.builder import IRBuilder


def split_products(kernel: GpuKernel) -> None:
    """Part each innermost loop's products into a start and a finish, and start some sooner.

    %s = wgmma_dot %q, %k              %0 = start_dot %q, %k;  %1 = start_dot %do, %v
    %p = exp2 %s                 ->    %s = finish_dot %0 {pending=1};  %p = exp2 %s
    %dp = wgmma_dot %do, %v            %dp = finish_dot %1 {pending=0}
    """
    defs = ir.defining_ops(kernel.body)
    for _, loop in ir.loops(kernel.body):
        if isinstance(loop, AccumulatingLoop) or ir.find(loop.body, ir.Loop):
            continue
        body = loop.body
        _pair_fresh_products(body)
        _sink_fetches(body)
        dots = [op for op in body.ops if isinstance(op, WgmmaDot)]
        sums = [dot for dot in dots if is_carried_sum(dot, body)]
        fresh = [dot for dot in dots if len(dot.args) == 2 and _has_slack(dot, body)]
        if len(dots) > 1 and (fresh or any(_has_slack(dot, body) for dot in sums)):
            _split(kernel.builder, body, [*fresh, *sums], defs)
            _fence_work(kernel.builder, body)
            kernel.is_interpretable = False  # the interpreter's wgmma takes nothing from registers


def _is_bookkeeping(op: Op) -> bool:
    """Whether it only works out or waits for an operand's place, and computes no tile."""
    if isinstance(op, TileIn):
        return not (op.in_turn or op.mutable)
    tiles = any(value.shape for value in (*op.args, *op.results))
    reads = isinstance(op, ir.RefAccess) and op.mutable
    return op.IS_VIEW or not (tiles or reads or op.blocks or ir.has_effect(op))


def _pair_fresh_products(body: Block) -> None:
    """Move a product of copied tiles up to the one before. Only in pairs: each takes registers."""
    earlier = None
    for dot in [op for op in body.ops if isinstance(op, WgmmaDot) and len(op.args) == 2]:
        earlier = None if earlier and _hoist(body, dot, earlier) else dot


def _hoist(body: Block, dot: Op, anchor: Op) -> bool:
    wanted, needed = set(dot.args), list[Op]()
    for op in reversed(body.ops[body.ops.index(anchor) : body.ops.index(dot)]):
        if wanted.intersection(op.results):
            needed.insert(0, op)
            wanted.update(ir.inputs(op))
    if not all(map(_is_bookkeeping, needed)):
        return False
    body.ops = [op for op in body.ops if op is not dot and op not in needed]
    ir.insert(body, anchor, [*needed, dot], after=True)
    return True


def _sink_fetches(body: Block) -> None:
    """Read each copied tile into registers only where it is used, to leave room for products."""
    copied = {op.result for op in body.ops if isinstance(op, TileIn) and _is_bookkeeping(op)}
    views = {op.result for op in body.ops if isinstance(op, Window) and op.args[0] in copied}
    others = {*body.params, *(value for op in body.ops for value in op.results if value.shape)}
    sunk: list[Op] = []
    for op in body.ops:
        used = {value for value in ir.inputs(op) if value.shape}
        derived = any(used.intersection(each.results) for each in sunk) and not used & others
        is_pure = not any(each.STATEFUL or isinstance(each, ir.RefAccess) for each in ir.walk(op))
        if (isinstance(op, Fetch) and used <= views) or (
            derived and is_pure and not ir.has_effect(op)
        ):
            sunk.append(op)
            others.difference_update(op.results)
    for op in reversed(sunk):
        if user := next((o for o in body.ops if set(op.results).intersection(ir.inputs(o))), None):
            body.ops.remove(op)
            ir.insert(body, user, [op])


def _has_slack(dot: Op, body: Block) -> bool:
    """Whether there is work to do between a product and the first use of its result."""
    following = (op for op in body.ops[body.ops.index(dot) + 1 :] if not _is_bookkeeping(op))
    work = next(following, None)
    return work is not None and dot.result not in ir.inputs(work)


def _split(builder: IRBuilder, body: Block, dots: list[WgmmaDot], defs: dict[Value, Op]) -> None:
    old, body.ops = body.ops, []
    started: list[Op] = []
    running: dict[Value, Op] = {}  # by the product's result

    def finish(results: list[Value]) -> None:
        for result in results:
            start = running.pop(result)
            # Naming the views keeps their slots from being refilled until here.
            views = [arg for arg in start.args[:2] if isinstance(defs.get(arg), Window)]
            pending = len(started) - 1 - started.index(start)
            body.ops.append(
                FinishDot([start.result, *views], [result], start.line, pending=pending)
            )

    for op in old:
        used = set(ir.inputs(op))
        finish([result for result in running if result in used])
        if op in dots:
            start = StartDot(op.args, [builder.new(op.result.dtype, op.result.shape)], op.line)
            started.append(start)
            running[op.result] = start
        body.ops.append(started[-1] if op in dots else op)
    finish([*running])


def _fence_work(builder: IRBuilder, body: Block) -> None:
    """Keep the compilers from moving the work since the last product past a wait."""
    done: list[Value] = []
    for op in body.ops[:]:
        if isinstance(op, FinishDot):
            later = Block([], body.ops[body.ops.index(op) :], body.yields)
            uses = ir.use_counts(later)
            new = {v: builder.new(v.dtype, v.shape, v) for v in done if uses[v]}
            if new:
                ir.replace_uses(later, new)
                body.yields = later.yields
                ir.insert(body, op, [Fence([*new], [*new.values()]), SchedulingBarrier()])
        if isinstance(op, StartDot | FinishDot | WgmmaDot):
            done = []
        elif op.fn:
            done += [v for v in op.results if v.shape and v.dtype == "float32"]


def scope_split_products(kernel: GpuKernel) -> None:
    """Give each started product an accumulator: a sum's lasts for the loop, another's for a pass.

    %0 = start_dot %q, %k                    scope do(%s_ref):
    %s = finish_dot %0 {pending=1}    ->       wgmma %s_ref, %q, %k;  %s = total %s_ref {pending=1}
    """
    defs = ir.defining_ops(kernel.body)
    for block, loop in ir.loops(kernel.body):
        finishes = {defs[op.args[0]]: op for op in loop.body.ops if isinstance(op, FinishDot)}
        sums = {start: finish for start, finish in finishes.items() if len(start.args) == 3}
        if sums:
            ir.replace_op(block, loop, _scope_sums(kernel.builder, loop, sums, defs))
        _scope_fresh(kernel.builder, loop.body, finishes)


def _scope_sums(
    builder: IRBuilder, loop: ir.Loop, sums: dict[Op, FinishDot], defs: dict[Value, Op]
) -> Op:
    starts, totals = [], {}
    for start, finish in sums.items():
        acc, init, total = detach_carry(builder, loop, start.args[2])
        totals[acc] = total
        if not is_zero(init, defs):
            starts.append(WriteAccumulator([acc, init]))
        ir.replace_op(loop.body, start, Wgmma([acc, *start.args[:2]], line=start.line))
        ir.replace_op(loop.body, finish, WgmmaWait(pending=finish.pending))
    return scope_around(builder, loop, totals, starts[::-1])


def _scope_fresh(builder: IRBuilder, body: Block, finishes: dict[Op, FinishDot]) -> None:
    """Open a scope for each run of starts: zeroing an accumulator between them would stall."""
    first = next((op for op in body.ops if isinstance(op, StartDot)), None)
    if first is None:
        return
    at = body.ops.index(first)
    scope = Block([], body.ops[at:], body.yields)
    for op in scope.ops[:]:
        if isinstance(op, StartDot):
            finish = finishes[op]
            name = f"{builder.names.get(finish.result.id, 'product')}_ref"
            scope.params.append(builder.named(op.result, name))
            ir.replace_op(scope, op, Wgmma([op.result, *op.args], line=op.line))
            total = ReadAccumulator([op.result], finish.results, op.line, pending=finish.pending)
            ir.replace_op(scope, finish, total)
        elif not (isinstance(op, Wait) or _is_bookkeeping(op)):
            break
    body.yields = [builder.new(value.dtype, value.shape, value) for value in scope.yields]
    body.ops[at:] = [AccumulatorScope([], body.yields[:], first.line, blocks=[scope])]
    _scope_fresh(builder, scope, finishes)
