"""What a formed dot asks of its operands: enough length, and a type that holds them exactly."""

from collections.abc import Iterable, Mapping

from max_evol.compiler import ir
from max_evol.compiler.ir import Op, Value, dtypes
from max_evol.compiler.ir.builder import IRBuilder
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.passes.state import KernelState

SMALLEST = 16  # side of a dot that the tensor cores take
_HALVES = frozenset({"float16", "bfloat16"})


def are_long(kernel: KernelState, lengths: Iterable[Expr]) -> bool:
    """Whether each is worth a side of a dot, in some traced call."""
    traced = (kernel.indexing.bindings.values_of(kernel.on_host(length)) for length in lengths)
    return all(max(values, default=0) >= SMALLEST for values in traced)


def is_zero(value: Value, defs: Mapping[Value, Op]) -> bool:
    op = defs.get(value)
    if isinstance(op, ir.Rearranging):
        return is_zero(op.args[0], defs)
    return ir.constant_of(value, defs) == 0


def narrow_operands(kernel: KernelState, dots: list[ir.Dot]) -> None:
    """Give each dot 16-bit operands, where one such type holds every value of both.

    %0 = cast %a : float32[M, K]
    %1 = cast %b : float32[K, N]     ->    %c = dot %a, %b : float32[M, N]
    %c = dot %0, %1
    """
    builder, defs = kernel.builder, ir.defining_ops(kernel.body)
    for block in ir.blocks(kernel.body):
        for dot in [op for op in block.ops if op in dots]:
            if exact := _exact_types(dot.args[0], defs) & _exact_types(dot.args[1], defs):
                with builder.aside() as ops:
                    builder.line = dot.line
                    dot.args = [_narrowed(builder, arg, max(exact), defs) for arg in dot.args]
                ir.insert(block, dot, ops)


def _exact_types(value: Value, defs: Mapping[Value, Op]) -> frozenset[str]:
    """Return the 16-bit floats that hold whatever the value may be."""
    if value.dtype in _HALVES:
        return frozenset({value.dtype})
    if dtypes.BITS[value.dtype] <= 8 or is_zero(value, defs):
        return _HALVES
    op = defs.get(value)
    if op is None or value.dtype != "float32":
        return frozenset()
    if isinstance(op, ir.Rearranging) or op.fn in ("cast", "neg", "abs"):
        return _exact_types(op.args[0], defs)
    if op.fn in ("select", "min", "max"):
        return _exact_types(op.args[-2], defs) & _exact_types(op.args[-1], defs)
    return frozenset()


def _narrowed(builder: IRBuilder, value: Value, dtype: str, defs: Mapping[Value, Op]) -> Value:
    op = defs.get(value)
    if op and op.fn == "cast" and op.args[0].dtype == dtype:
        return op.args[0]
    if isinstance(op, ir.Constant) and op.expr == 0:
        return builder.zero(dtype)
    if op and (isinstance(op, ir.Rearranging) or op.fn == "select"):
        args = [a if a.dtype == "bool" else _narrowed(builder, a, dtype, defs) for a in op.args]
        return builder.add(op.on(args), dtype, value.shape)
    return builder.cast(value, dtype)
