"""Turns a sum over the product of two broadcast matrices into a dot."""

from collections.abc import Sequence

from max_evol.compiler import ir
from max_evol.compiler.ir import Op, Value
from max_evol.compiler.passes.dots.operands import are_long, is_zero
from max_evol.compiler.passes.state import KernelRewrite


def contract_broadcasts(kernel: KernelRewrite) -> list[ir.Dot]:
    """Rewrite each such sum, whatever the order of its axes, and return the dots.

    %0 = mul (expand %a), (expand %b) : float32[M, K, N]
    %c = reduce %0 {combiner=sum, axis=1}                   ->    %c = dot %a, %b
    """
    contractor, dots = _Contractor(kernel), []
    for block in list(ir.blocks(kernel.body)):
        for op in [op for op in block.ops if isinstance(op, ir.Reduce) and op.combiner == "sum"]:
            with kernel.builder.aside() as ops:
                kernel.builder.line = op.line
                total = contractor.contracted(op)
            if total:
                ops[-1].results = op.results
                ir.replace_op(block, op, *ops)
                dots += [each for each in ops if isinstance(each, ir.Dot)]
    return dots


class _Contractor:
    def __init__(self, kernel: KernelRewrite) -> None:
        self._kernel, self._builder, self._axes = kernel, kernel.builder, kernel.indexing.axes
        self._defs = ir.defining_ops(kernel.body)

    def contracted(self, reduce: ir.Reduce) -> Value | None:
        """Build the sum as a dot, whose last operation gives it. Return None if it is none."""
        (terms,), axes = reduce.args, self._axes(reduce.args[0])
        if reduce.axis is None or terms.dtype != "float32" or len(axes) != 3:
            return None
        inner = reduce.axis - len(terms.shape)
        product, test = self._unmasked(terms, inner)
        if product is None or product.fn != "mul" or inner not in axes:
            return None
        rows, columns = (axis for axis in axes if axis != inner)
        factors = map(self._unrepeated, product.args)
        left, right = sorted(factors, key=lambda factor: columns in self._axes(factor))
        sides = (left, (rows, inner)), (right, (inner, columns))
        if not all(self._spans(*side, terms) for side in sides):
            return None
        if not are_long(self._kernel, (terms.shape[axis] for axis in axes)):
            return None
        builder, operands = self._builder, [self._squeezed(*side) for side in sides]
        if test:  # both get zeros, since zero times infinity is not zero
            live, zero = self._squeezed(test, (inner,)), builder.zero("float32")
            masks = (builder.expand(live, [side]) for side in (0, 1))
            pairs = zip(masks, operands, strict=True)
            operands = [builder.select(mask, x, zero, x.shape) for mask, x in pairs]
        shape = terms.shape[rows], terms.shape[columns]
        total = builder.add(ir.Dot(operands, precision="full", formed=True), "float32", shape)
        kept = self._axes(reduce.result)
        rank = len(reduce.result.shape)
        return builder.expand(total, [at for at in range(rank) if at - rank not in kept])

    def _unmasked(self, terms: Value, inner: int) -> tuple[Op | None, Value | None]:
        """Look through a `where` that zeroes whole positions of the summed axis, to its test."""
        op = self._defs.get(terms)
        if op and op.fn == "select" and is_zero(op.args[2], self._defs):
            test = self._unrepeated(op.args[0])
            if self._spans(test, (inner,), terms):
                return self._defs.get(op.args[1]), test
        return op, None

    def _unrepeated(self, value: Value) -> Value:
        op = self._defs.get(value)
        return self._unrepeated(op.args[0]) if isinstance(op, ir.Broadcast) else value

    def _spans(self, value: Value, axes: Sequence[int], terms: Value) -> bool:
        """Whether it has just these axes of the terms, at their whole length."""
        length = self._kernel.indexing.static
        return set(self._axes(value)) == set(axes) and all(
            length(value.shape[axis]) == length(terms.shape[axis]) for axis in axes
        )

    def _squeezed(self, value: Value, axes: Sequence[int]) -> Value:
        """Return it with only these axes, in this order, from before it was expanded."""
        op = self._defs.get(value)
        if op and not isinstance(op, ir.Broadcast) and (moves := self._axes.moves(op)):
            before = {new: old for old, new in moves.items()}
            return self._squeezed(op.args[0], [before[axis] for axis in axes])
        if op and op.fn == "cast" and len(value.shape) > len(axes):
            return self._builder.cast(self._squeezed(op.args[0], axes), value.dtype)
        old = sorted(axes)
        return self._builder.move_axes(value, old, [axes.index(a) - len(axes) for a in old])
