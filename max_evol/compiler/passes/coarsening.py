"""Makes one pass of a loop do the work of several, on a longer tile.

It gives a loop's tile other lengths where the source has no `@autotune` that would.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.axis_classes import AxisClasses
from max_evol.compiler.analysis.loop_reductions import LoopReduction
from max_evol.compiler.analysis.poly import Poly, common_factor
from max_evol.compiler.ir import Value, static
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Call, Expr
from max_evol.compiler.passes.state import KernelRewrite


@functools.lru_cache(maxsize=128)
def coarsen_loops(launch: Launch, factor: int) -> Launch:
    """Lengthen the tile of each loop that is a reduction, or return `launch` if none is.

    loop 0, cdiv(T, 64):                   loop 0, cdiv(T, 128):
      %keys = %i * 64 + arange[64]    ->     %keys = %i * 2 * 64 + arange[128]
    """
    if not any(ir.find(loop.body, ir.Dot) for loop in ir.find(launch.kernel.body, ir.Loop)):
        return launch
    coarsener = _Coarsener(KernelRewrite(launch), factor)
    return coarsener.rewritten() if coarsener.chosen else launch


def coarsened_steps(launch: Launch) -> list[Expr]:
    """Return the source's tile of each loop that can be coarsened."""
    coarsener = _Coarsener(KernelRewrite(launch), 2)
    return [each.step for each in coarsener.chosen]


class _Coarsener:
    def __init__(self, kernel: KernelRewrite, factor: int) -> None:
        self.kernel, self._factor = kernel, factor
        self._indexing, self._defs = kernel.indexing, ir.defining_ops(kernel.body)
        self._uses = ir.use_counts(kernel.body)
        classes = AxisClasses(kernel.body, kernel.indexing.axes)
        loops = ir.find(kernel.body, ir.Loop)
        found = (LoopReduction(loop, kernel.indexing, classes, self._defs) for loop in loops)
        needs = {each: self._needs(each) for each in found if each.holds}
        self._guards = {each: guards for each, guards in needs.items() if guards is not None}
        self.chosen = list(self._guards)
        while (kept := [each for each in self.chosen if self._owns_lanes(each)]) != self.chosen:
            self.chosen = kept

    def _needs(self, found: LoopReduction) -> list[Expr] | None:
        """Return what the port must check, or None if the longer passes could count too much."""
        step, loop = self.kernel.on_host(found.step), found.loop
        closed = (r for r, p in _carries(loop) if p in self._indexing.closed)
        if _is_tuned(step) or any(self._uses[result] for result in closed):
            return None
        guards = []
        for end in self._ends(found):
            if (guard := self._ends_on_a_pass(end, found)) is not None:
                guards.append(guard)
            elif not found.ignores_from(end):
                return None
        guards += [static.call("gt", factor, 0) for factor in found.positive]
        return guards if all(map(self._always_holds, guards)) else None

    def _ends(self, found: LoopReduction) -> Iterator[Poly]:
        """Yield the positions of which the least ends the loop."""
        atoms, step = self._indexing.atoms, self._indexing.static(found.step)
        span = self._span(found)
        pending = [self._indexing.polys[found.loop.high] * step if span is None else span]
        while pending:
            end = pending.pop()
            least = (a for a in end.atoms if atoms[a].op == "min")
            if (
                atom := next((a for a in least if a not in (end - Poly.atom(a)).atoms), None)
            ) is None:
                yield end
            else:
                pending += [end.substitute({atom: side}) for side in atoms[atom].operands]

    def _span(self, found: LoopReduction) -> Poly | None:
        """Return `n`, if the number of passes is written as `cdiv(n, step)`."""
        indexing, op = self._indexing, self._defs.get(found.loop.high)
        step = indexing.static(found.step)
        if isinstance(op, ir.Elementwise) and op.counts_trips:
            rounded, divisor = (indexing.polys[arg] for arg in op.args)
            return rounded - (step - 1) if divisor == step else None
        if isinstance(op, ir.Constant) and isinstance(op.expr, Call) and op.expr.op == "cdiv":
            span, divisor = map(indexing.static, op.expr.args)
            return span if divisor == step else None
        return None

    def _ends_on_a_pass(self, end: Poly, found: LoopReduction) -> Expr | None:
        """Return the test that makes `end` a multiple of the longer tile, if one holds so far."""
        ((_, multiple),) = common_factor(end).terms if end else (((), 0),)
        longer = static.call("mul", found.step, self._factor)
        guard = static.call("eq", static.call("mod", multiple, longer), 0)
        return guard if self._always_holds(guard) else None

    def _always_holds(self, test: Expr) -> bool:
        on_host, examples = self.kernel.on_host(test), self._indexing.bindings.examples
        return all(static.evaluate(on_host, known) for known in examples)

    def _owns_lanes(self, found: LoopReduction) -> bool:
        """Whether outside the chosen loops, its tile's axis has only arithmetic on each lane."""
        within = {op for each in self.chosen for op in ir.walk(each.loop)}
        others = (op for op in ir.walk(self.kernel.body) if op not in within)
        return all(
            found.keeps_positions(op) and not isinstance(op, ir.Load | ir.Dot | ir.Reduce)
            for op in others
            if any(map(found.axes_of, (*op.args, *op.results)))
        ) and all(
            each.lanes >= found.lanes
            for each in self.chosen
            if any(found.axes_of(value) for value in ir.values(each.loop.body))
        )

    def rewritten(self) -> Launch:
        kernel, factor = self.kernel, self._factor
        longer = {
            value: {axis for each in self.chosen for axis in each.axes_of(value)}
            for value in ir.values(kernel.body)
        }
        places = {loop: block for block, loop in ir.loops(kernel.body)}
        for each in self.chosen:
            guards = (guard for guard in self._guards[each] if guard is not True)
            kernel.guards += [
                guard for guard in dict.fromkeys(guards) if guard not in kernel.guards
            ]
            with kernel.builder.aside() as before:
                kernel.builder.line = each.loop.line
                each.loop.args[1] = self._trips(each)
            ir.insert(places[each.loop], each.loop, before)
            self._stride(each.loop, longer)

        def resized(value: Value) -> Value:
            axes, sizes = longer.get(value, ()), enumerate(value.shape, start=-len(value.shape))
            shape = (static.call("mul", size, factor) if at in axes else size for at, size in sizes)
            return replace(value, shape=tuple(shape))

        ir.retype(kernel.body, resized)
        return kernel.finish()

    def _trips(self, found: LoopReduction) -> Value:
        builder, high, factor = self.kernel.builder, found.loop.high, self._factor
        op, longer = self._defs.get(high), static.call("mul", found.step, factor)
        if self._span(found) is None:
            return builder.binary("idiv", builder.binary("add", high, factor - 1), factor)
        if isinstance(op, ir.Constant):
            assert isinstance(op.expr, Call)
            return builder.constant(static.call("cdiv", op.expr.args[0], longer), high.dtype)
        assert op is not None
        rounded = builder.binary("add", op.args[0], static.call("mul", found.step, factor - 1))
        operands = [rounded, builder.constant(longer, high.dtype)]
        return builder.add(ir.Elementwise(operands, function="idiv", counts_trips=True), high.dtype)

    def _stride(self, loop: ir.Loop, longer: dict[Value, set[int]]) -> None:
        """Make the counter, and each offset that the loop carries, go as far as several passes."""
        builder, body = self.kernel.builder, loop.body
        with builder.aside() as first:
            counter = builder.binary("mul", loop.counter, self._factor)
        ir.replace_uses(body, {loop.counter: counter})
        body.ops[:0] = first
        for at, param in enumerate(body.params[1:]):
            if param in self._indexing.closed:
                with builder.aside() as last:
                    amount = builder.binary("sub", body.yields[at], param)
                    further = builder.binary("mul", amount, self._factor)
                    body.yields[at] = builder.binary("add", param, further)
                body.ops += last
                longer |= {op.result: longer[param] for op in last if op.result.shape}


def _carries(loop: ir.Loop) -> Iterator[tuple[Value, Value]]:
    return zip(loop.results, loop.body.params[1:], strict=True)


def _is_tuned(expr: Expr) -> bool:
    return any(name.startswith("config.") for name in static.symbols(expr))
