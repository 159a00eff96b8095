"""Keeps ptxas from seeing constants in a left operand that wgmma takes from registers.

ptxas 13.5 can give such an operand and an earlier store of the same constants one set of
registers, and set those only after the store.
"""

from dataclasses import dataclass

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu.ops import TileGather
from max_evol.compiler.ir import Op, TypeChecker, Value, dtypes
from max_evol.compiler.passes.mask_skipping import GuardedSelect


@dataclass(eq=False, kw_only=True)
class Opaque(Op):
    """The same matrix, in registers whose values no compiler can foresee."""

    NAME = "opaque"

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.args, self.results)


def may_hold_constants(value: Value, defs: dict[Value, Op]) -> bool:
    """Whether ptxas might know some of a tile's registers, once it has unrolled every loop."""
    known: dict[Value, bool] = {}

    def may(value: Value) -> bool:
        if value not in known:
            known[value] = follows(defs.get(value))
        return known[value]

    def follows(op: Op | None) -> bool:
        if op is None or op.blocks:  # a counter or a carry
            return True
        if isinstance(op, TileGather):  # a masked lane is a zero
            return may(op.args[0])
        if isinstance(op, ir.RefAccess | ir.Dot | ir.Reduce):
            return False
        if op.fn == "select" or isinstance(op, GuardedSelect):
            test, one, other = map(may, op.args[:3])
            return (one or other) if test else (one and other)
        absorbs = op.fn in ("and", "or", "mul") and not dtypes.is_float(op.result.dtype)
        return (any if absorbs else all)(map(may, op.args))

    return may(value)
