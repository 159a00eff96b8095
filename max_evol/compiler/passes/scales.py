"""Moves constant factors and divisions from whole tiles to their rows.

`exp(x * c - max(x * c))` becomes `exp2(x * k - m)`: one fused multiply-add for each element.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from max_evol.compiler import ir
from max_evol.compiler.ir import Op, Value, static
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.passes.state import KernelRewrite


@functools.lru_cache(maxsize=64)
def fold_scales(launch: Launch) -> Launch:
    """Fold the factors, or return `launch` itself if there is nothing to fold.

    %s = mul %qk, scale                 %0 = reduce %qk {combiner=max}
    %m = reduce %s {combiner=max}  ->   %m = mul %0, scale
    %p = exp (sub %s, %m)               %p = exp2 (sub (mul %qk, scale * log2e), (mul %m, log2e))
    """
    folder = _Folder(KernelRewrite(launch))
    folder.kernel.builder.rewrite(folder.kernel.body, folder.visit)
    return folder.kernel.finish() if folder.changed else launch


class _Folder:
    def __init__(self, kernel: KernelRewrite) -> None:
        self.kernel = kernel
        self.changed = False
        self._builder = kernel.builder
        self._defs = ir.defining_ops(kernel.body)
        self._scaled: dict[Value, tuple[Value, Expr]] = {}  # a tile, as another times a factor
        self._before_max = self._maximised()
        self._rules: dict[str, Callable[[Any], Value | None]] = {
            "mul": self._mul,
            "select": self._select,
            "reduce": self._reduce,
            "exp": self._exp,
            "div": self._div,
        }

    def _maximised(self) -> set[Value]:
        pending = [
            op.args[0] for op in ir.find(self.kernel.body, ir.Reduce) if op.combiner == "max"
        ]
        found = set()
        while pending:
            found.add(value := pending.pop())
            if value in self._defs and self._defs[value].fn in ("select", "mul"):
                pending += self._defs[value].args
        return found

    def visit(self, op: Op) -> None:
        rule = self._rules.get(op.name)
        new = rule(op) if rule and op.result.dtype == "float32" else None
        if new is None:
            self._builder.ops.append(op)
        else:
            self._builder.ops[-1].results = op.results
            self.changed = True

    def _static(self, value: Value) -> Expr | None:
        return ir.constant_of(value, self._defs)

    def _is_positive(self, factor: Expr) -> bool:
        """Whether a factor is positive in every traced call, and so commutes with a maximum."""
        bindings = self.kernel.indexing.bindings
        test = static.call("gt", factor, 0)
        return all(static.evaluate(bindings.resolve(test), known) for known in bindings.examples)

    def _mul(self, op: Op) -> Value | None:
        for tile, other in (op.args, op.args[::-1]):
            factor = self._static(other)
            if tile.shape and factor is not None and self._is_positive(factor):
                base, known = self._scaled.get(tile, (tile, 1))
                self._scaled[op.result] = base, (both := static.call("mul", known, factor))
                if base != tile and self._is_product(tile):
                    return self._builder.binary("mul", base, both)
        return None

    def _parts(self, value: Value) -> tuple[Value, Expr]:
        base, factor = self._scaled[value]
        guard = static.call("gt", factor, 0)
        if guard is not True and guard not in self.kernel.guards:
            self.kernel.guards.append(guard)
        return base, factor

    def _select(self, op: Op) -> Value | None:
        test, *sides = op.args
        kept = [side for side in sides if self._static(side) != -math.inf]
        if len(kept) != 1 or kept[0] not in self._scaled or op.result not in self._before_max:
            return None
        base, factor = self._parts(kept[0])
        args = [test, *(base if side == kept[0] else side for side in sides)]
        masked = self._builder.named(
            self._builder.apply("select", args, "float32", op.result.shape), "unscaled"
        )
        self._scaled[op.result] = masked, factor
        return self._builder.binary("mul", masked, factor)

    def _reduce(self, op: ir.Reduce) -> Value | None:
        if op.combiner != "max" or op.args[0] not in self._scaled:
            return None
        base, factor = self._parts(op.args[0])
        top = self._builder.add(op.on([base]), "float32", op.result.shape)
        return self._builder.binary("mul", top, factor)

    def _is_smaller(self, value: Value, tile: Value) -> bool:
        axes = self.kernel.indexing.axes
        return len(axes(value)) < len(axes(tile)) and self._static(value) is None

    def _is_product(self, value: Value) -> bool:
        """Whether a tile is a matrix product, at most scaled or masked by -inf.

        Anything else may hold a mask's fill, such as -3e38, which a factor would overflow.
        """
        op = self._defs.get(value)
        if op and op.fn == "mul":
            return all(self._static(x) is not None or self._is_product(x) for x in op.args)
        if op and op.fn == "select":
            return all(self._static(x) == -math.inf or self._is_product(x) for x in op.args[1:])
        return isinstance(op, ir.Dot) and len(op.args) == 2

    def _exp(self, op: Op) -> Value | None:
        difference = self._defs.get(op.args[0])
        if not difference or difference.fn != "sub" or len(op.result.shape) < 2:
            return None
        tile, shift = difference.args
        if not (self._is_smaller(shift, tile) and self._is_product(tile)):
            return None
        base, factor = self._scaled.get(tile, (tile, 1))
        builder, log2e = self._builder, math.log2(math.e)
        scaled = builder.binary("mul", base, static.call("mul", factor, log2e))
        power = builder.binary("sub", scaled, builder.binary("mul", shift, log2e))
        return builder.apply("exp2", [power], "float32", op.result.shape)

    def _div(self, op: Op) -> Value | None:
        tile, divisor = op.args
        if not self._is_smaller(divisor, tile):
            return None
        return self._builder.binary("mul", tile, self._builder.binary("div", 1.0, divisor))
