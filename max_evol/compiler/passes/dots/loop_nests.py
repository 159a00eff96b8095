"""Makes one loop of a nest around a formed dot, so that one pipeline spans all of its passes."""

from max_evol.compiler import ir
from max_evol.compiler.analysis.outer_products import PURE
from max_evol.compiler.ir import Value, static
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.passes.state import KernelRewrite


def collapse_nests(launch: Launch) -> Launch:
    """Collapse loops of static length that only hand their carries to one inner loop.

    loop %tap < taps                    loop %step < taps * chunks
      loop %chunk < chunks       ->       %tap = idiv %step, chunks
        ...                               %chunk = rem %step, chunks
    """
    kernel = KernelRewrite(launch)
    for outer in reversed(ir.find(kernel.body, ir.Loop)):
        if inner := _sole_inner_loop(outer):
            _collapse(kernel, outer, inner)
    return kernel.finish()


def _sole_inner_loop(outer: ir.Loop) -> ir.Loop | None:
    body = outer.body
    inner = next((op for op in body.ops if isinstance(op, ir.Loop)), None)
    if inner is None:
        return None
    has_dot = any(isinstance(op, ir.Dot) and op.formed for op in inner.body.ops)
    is_cheap = all(isinstance(op, PURE) for op in body.ops if op is not inner)  # to repeat
    uses, carries = ir.use_counts(body), body.params[1:]
    hands_on = inner.inits == carries and inner.results == body.yields
    is_bare = hands_on and all(uses[value] == 1 for value in (*carries, *inner.results))
    return inner if has_dot and is_bare and is_cheap else None


def _bounds(kernel: KernelRewrite, loop: ir.Loop) -> tuple[Expr, Expr] | None:
    """Return a loop's start and its passes, if those are static and there is at least one."""
    defs, indexing = ir.defining_ops(kernel.body), kernel.indexing
    low, high = (ir.constant_of(bound, defs) for bound in (loop.low, loop.high))
    if low is None or high is None or loop.counter.dtype != "int32":
        return None
    passes = static.call("sub", high, low)
    return (low, passes) if indexing.atoms.prover.holds(indexing.static(passes) - 1) else None


def _collapse(kernel: KernelRewrite, outer: ir.Loop, inner: ir.Loop) -> None:
    slow, fast = _bounds(kernel, outer), _bounds(kernel, inner)
    if not (slow and fast):
        return
    builder, step = kernel.builder, kernel.builder.named(kernel.builder.new("int32"), "step")
    builder.line = outer.line

    def count(fn: ir.ElementwiseFn, low: Expr, counter: Value) -> None:
        part = ir.Elementwise([step, builder.constant(fast[1])], function=fn, nonnegative=True)
        done = builder.add(part, "int32")
        if low != 0:
            builder.binary("add", done, low)
        builder.ops[-1].results = [counter]

    with builder.aside() as first:
        count("idiv", slow[0], outer.counter)
        count("rem", fast[0], inner.counter)
    with builder.aside() as before:
        outer.args[:2] = builder.constant(0), builder.constant(static.call("mul", slow[1], fast[1]))
    ops = [*first, *(op for op in outer.body.ops if op is not inner), *inner.body.ops]
    outer.blocks = [ir.Block([step, *inner.body.params[1:]], ops, inner.body.yields)]
    block = next(block for block, loop in ir.loops(kernel.body) if loop is outer)
    ir.insert(block, outer, before)
