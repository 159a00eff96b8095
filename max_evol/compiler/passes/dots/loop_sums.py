"""Turns a loop that sums outer products into one that sums dots, each of many passes."""

import math
from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.outer_products import PURE, Induction, OuterProductSums
from max_evol.compiler.ir import Shape, Value, static
from max_evol.compiler.ir.static import Sym
from max_evol.compiler.passes.dots.operands import SMALLEST, are_long, is_zero
from max_evol.compiler.passes.state import KernelRewrite

DEPTH = "dot_depth"  # the knob that counts the passes of one dot


def most_passes(kernel: KernelRewrite, loop: ir.Loop) -> float:
    """Return a loop's length in the longest traced call, or inf if only the run tells."""
    indexing = kernel.indexing
    passes = indexing.polys[loop.high] - indexing.polys[loop.low]
    if not all(map(indexing.atoms.is_static, passes.atoms)):
        return math.inf
    return max(indexing.examples(passes), default=0)


def chosen_loops(kernel: KernelRewrite) -> list[OuterProductSums]:
    """Return the loops to rewrite: of each nest the longest, if it fills half of a dot."""
    if DEPTH in kernel.args or DEPTH in kernel.indexing.bindings.names:
        return []
    defs, chosen = ir.defining_ops(kernel.body), list[OuterProductSums]()
    passes = {loop: most_passes(kernel, loop) for loop in ir.find(kernel.body, ir.Loop)[::-1]}
    for loop in sorted(passes, key=lambda loop: -passes[loop]):
        nested = any(loop in ir.walk(each.loop) or each.loop in ir.walk(loop) for each in chosen)
        if nested or 2 * passes[loop] < SMALLEST:
            continue
        sums = OuterProductSums(loop, kernel.indexing.axes, defs)
        sides = [n for ops in sums.products.values() for op in ops for n in op.result.shape]
        if sides and are_long(kernel, sides):
            chosen.append(sums)
    return chosen


def chunk_loops(kernel: KernelRewrite, loops: list[OuterProductSums]) -> list[ir.Dot]:
    """Make each loop's counter an axis of its tiles, and return the dots.

    loop %k < n                             loop %chunk < cdiv(n, dot_depth)
      %x = load ... : [M]                     %k = %chunk * dot_depth + arange[dot_depth]
      %w = load ... : [N]             ->      %x = load ..., mask=%k < n : [M, dot_depth]
      %acc += %x[:, None] * %w[None]          %w = load ..., mask=%k < n : [dot_depth, N]
                                              %acc += dot %x, %w
    """
    if loops:
        kernel.builder.parameters[DEPTH] = Sym(f"config.{kernel.launch.prefix}{DEPTH}")
    places = {loop: block for block, loop in ir.loops(kernel.body)}
    return [dot for sums in loops for dot in _Chunker(kernel, sums).run(places[sums.loop])]


class _Chunker:
    """Computes a pass's values for a chunk of passes.

    A scalar becomes a vector. A vector becomes a matrix that lies as the dot's operand on one
    `side` does: 0 has the passes along its columns, and 1 along its rows.
    """

    def __init__(self, kernel: KernelRewrite, sums: OuterProductSums) -> None:
        self._builder, self._axes, self._sums = kernel.builder, kernel.indexing.axes, sums
        self._loop, self._defs = sums.loop, ir.defining_ops(kernel.body)
        self._inside = set(ir.values(sums.loop.body))
        self._built: dict[tuple[Value, int | None], Value] = {}

    def run(self, block: ir.Block) -> list[ir.Dot]:
        builder, loop, depth = self._builder, self._loop, Sym(DEPTH)
        with builder.aside() as before:
            builder.line = loop.line
            self._split_off_other_carries()
            passes, chunks = self._lengths()
            bounds = [builder.zero(loop.low.dtype), chunks]
        chunk = builder.named(builder.new(loop.counter.dtype), "chunk")
        with builder.aside() as first:
            start = builder.binary("mul", chunk, depth)
            self._done = builder.binary("add", start, builder.arange(depth))  # passes before each
            self._live = builder.named(builder.binary("lt", self._done, passes), "live")
        dots = [dot for inner in list(ir.blocks(loop.body)) for dot in self._rewrite(inner)]
        loop.args[:2], loop.body.params[0], loop.body.ops[:0] = bounds, chunk, first
        ir.insert(block, loop, before)
        return dots

    def _split_off_other_carries(self) -> None:
        """Leave them to a copy of the loop. It is dead code unless their results are used."""
        builder, loop = self._builder, self._loop
        copy = replace(loop.on(loop.args, loop.results), blocks=[builder.clone(loop.body, {})])
        for at, result in enumerate(copy.results):
            without = copy if at in self._sums.products | self._sums.additions else loop
            without.results[at] = builder.new(result.dtype, result.shape)
        builder.append(copy)

    def _lengths(self) -> tuple[Value, Value]:
        """Build the number of passes, and of chunks."""
        builder, loop, depth = self._builder, self._loop, Sym(DEPTH)
        low, high = (ir.constant_of(bound, self._defs) for bound in (loop.low, loop.high))
        if low is not None and high is not None:
            span = static.call("sub", high, low)
            counts = span, static.call("cdiv", span, depth)
            passes, chunks = (builder.constant(count, loop.high.dtype) for count in counts)
            return passes, chunks
        passes = loop.high if low == 0 else builder.binary("sub", loop.high, loop.low)
        rounded = builder.binary("add", passes, static.call("sub", depth, 1))
        return passes, builder.binary("idiv", rounded, depth)

    def _rewrite(self, block: ir.Block) -> list[ir.Dot]:
        products = {op for ops in self._sums.products.values() for op in ops}
        additions = {op for ops in self._sums.additions.values() for op in ops}
        old, block.ops, self._built = block.ops, [], {}
        dots = []
        with self._builder.inside(block.ops):
            for op in old:
                if op in products:
                    factors = enumerate(self._sums.factors(op))
                    args = [self._operand(factor, side) for side, factor in factors]
                    dots.append(ir.Dot(args, op.results, op.line, precision="full", formed=True))
                elif op in additions:
                    at = int(self._sums.is_vectorisable(op.args[1]))
                    op.args[at] = self._total(op.args[at], op.line)
                block.ops.append(dots[-1] if op in products else op)
        return dots

    def _total(self, term: Value, line: int) -> Value:
        """Return the sum of a scalar or a vector over the chunk."""
        builder, axes = self._builder, self._axes(term)
        tile = self._operand(term, 1 if axes else None)
        builder.line = line
        total = builder.add(ir.Reduce([tile], combiner="sum", axis=0), tile.dtype, tile.shape[1:])
        return builder.move_axes(total, (-1,), axes) if axes else total

    def _operand(self, factor: Value, side: int | None) -> Value:
        """Past the loop's end both operands are zero, since zero times infinity is not."""
        builder, shape = self._builder, self._shape(factor, side)
        tile = self._filled(self._placed(factor, side), shape)
        if self._is_zero_past_the_end(factor):
            return tile
        live = self._along(self._live, side)
        return builder.select(live, tile, builder.zero(tile.dtype), shape)

    def _is_zero_past_the_end(self, value: Value) -> bool:
        op = self._defs.get(value)
        if op is None or value not in self._sums.varying:
            return False
        if isinstance(op, ir.Load):
            return op.mask is None or is_zero(op.other, self._defs)
        keeps_zero = isinstance(op, ir.Rearranging) or op.fn == "cast"
        return keeps_zero and self._is_zero_past_the_end(op.args[0])

    def _shape(self, value: Value, side: int | None) -> Shape:
        lengths = (*(value.shape[axis] for axis in self._axes(value)), Sym(DEPTH))
        return lengths[::-1] if side else lengths

    def _filled(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self._builder.broadcast(value, shape)

    def _placed(self, value: Value, side: int | None) -> Value:
        """Return a value for the chunk, such that it broadcasts to a matrix of this side."""
        builder, axes = self._builder, self._axes(value)
        if value not in self._sums.varying:
            if not axes:
                return builder.reshape(value, ()) if value.shape else value
            if len(value.shape) == 2 and axes == (-1 if side else -2,):
                return value
            while isinstance(op := self._defs.get(value), ir.Expand):
                value = op.args[0]
            row = builder.move_axes(value, self._axes(value), (-1,))
            return builder.expand(row, [0 if side else 1])
        key = value, side if axes else None
        if key not in self._built:
            self._built[key] = self._chunked(*key)
            if name := builder.names.get(value.id):
                builder.named(self._built[key], name)
        return self._built[key] if axes else self._along(self._built[key], side)

    def _along(self, passes: Value, side: int | None) -> Value:
        return passes if side is None else self._builder.expand(passes, [side])

    def _chunked(self, value: Value, side: int | None) -> Value:
        builder, shape, low = self._builder, self._shape(value, side), self._loop.low
        if value == self._loop.counter:
            is_first = ir.constant_of(low, self._defs) == 0
            return self._done if is_first else builder.binary("add", low, self._done)
        if found := self._sums.inductions.get(value):
            return self._filled(self._advanced(found, side), shape)
        op = self._defs[value]
        args = [self._placed(arg, side) for arg in op.args]
        builder.line = op.line
        if isinstance(op, ir.Rearranging):
            return self._filled(args[0], shape)
        new = op.on(args, [builder.new(value.dtype, shape)])
        if isinstance(new, ir.Load):
            new.args[0] = self._filled(args[0], shape)
            builder.add_mask(new, self._along(self._live, side))
        builder.append(new)
        return new.result

    def _advanced(self, carry: Induction, side: int | None) -> Value:
        builder, loop = self._builder, carry.loop
        if loop is self._loop:
            done = self._along(self._done, side)
        else:
            done = builder.binary("sub", loop.counter, loop.low)
        at = self._placed(carry.start, side)
        done = done if done.dtype == at.dtype else builder.cast(done, at.dtype)
        for fn, step in carry.steps:
            moved = done
            if ir.constant_of(step, self._defs) != 1:
                moved = builder.binary("mul", done, self._placed(self._again(step), side))
            at = builder.binary(fn, at, moved)
        return at

    def _again(self, step: Value) -> Value:
        """Compute a step here, since the loop may do so only further down."""
        op = self._defs.get(step)
        if not (isinstance(op, PURE) and step in self._inside):
            return step
        return self._builder.add(op.on(map(self._again, op.args)), step.dtype, step.shape)
