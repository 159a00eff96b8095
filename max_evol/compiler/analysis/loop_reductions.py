"""Proves that a loop reduces over positions, whatever the length of the tile that walks them.

Pass `i` has the positions `i * step + arange(step)`. The loop may read them and compute on each
alone. Each of its carries is a sum, a maximum, a minimum, or a sum that online softmax rescales.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from max_evol.compiler import ir
from max_evol.compiler.analysis.axis_classes import AxisClass, AxisClasses
from max_evol.compiler.analysis.indexing import Indexing
from max_evol.compiler.analysis.poly import Poly
from max_evol.compiler.ir import Op, Value
from max_evol.compiler.ir.static import Expr, Number

_IDENTITY = {"sum": 0, "max": -math.inf, "min": math.inf}
_BY_POSITION = (ir.Constant, ir.ProgramId, ir.Arange, ir.Elementwise, ir.Rearranging, ir.Load)


@dataclass(frozen=True)
class _Total:
    """A reduction or a product over a pass's positions, and the operands' axes that have them."""

    combiner: str
    operands: tuple[tuple[Value, int], ...]


class LoopReduction:
    """What is known of one loop. Unless `holds`, nothing else here has a meaning."""

    def __init__(
        self, loop: ir.Loop, indexing: Indexing, classes: AxisClasses, defs: dict[Value, Op]
    ) -> None:
        self.loop = loop
        self.positive: list[Expr] = []  # factors that were taken to commute with a maximum
        self._indexing, self._classes, self._defs = indexing, classes, defs
        self._inner = set(ir.values(loop.body))
        self._totals: list[_Total] = []
        self._free: list[Value] = []  # what has to depend on the position alone
        self._next = dict(zip(loop.body.params[1:], loop.body.yields, strict=True))
        self._known: dict[Value, bool] = {}
        self.holds = self._is_simple() and self._has_known_carries() and self._has_one_length()
        self.holds = self.holds and all(map(self._by_position, self._free))

    @functools.cached_property
    def lanes(self) -> set[AxisClass]:
        """The axes along which the positions lie."""
        return {self._classes.of(*each) for total in self._totals for each in total.operands}

    @property
    def step(self) -> Expr:
        value, axis = self._totals[0].operands[0]
        return value.shape[axis]

    def axes_of(self, value: Value) -> list[int]:
        return [a for a in self._indexing.axes(value) if self._classes.of(value, a) in self.lanes]

    def keeps_positions(self, op: Op) -> bool:
        """Whether each position of a result comes from the same position of the operands."""
        axes = self._indexing.axes
        return isinstance(op, (*_BY_POSITION, ir.Dot, ir.Reduce)) and all(
            len(self.axes_of(value)) <= 1 for value in op.results
        ) and all(
            axes.follow(op, at, axis) is not None
            for at, arg in enumerate(op.args)
            for axis in self.axes_of(arg)
        )  # fmt: skip

    def ignores_from(self, end: Poly) -> bool:
        """Whether positions from `end` on are never read, and change no carry."""
        loads = [op for op in ir.find(self.loop.body, ir.Load) if self.axes_of(op.result)]
        return all(op.mask and self._is_false_from(op.mask, end) for op in loads) and all(
            self._fill(value, end) == _IDENTITY[total.combiner]
            for total in self._totals
            for value, _ in total.operands
        )

    def _is_simple(self) -> bool:
        ops = self.loop.body.ops
        starts_at_0 = self._indexing.polys[self.loop.low].constant == 0
        return starts_at_0 and not any(op.blocks or ir.has_effect(op) for op in ops)

    def _has_one_length(self) -> bool:
        operands = [each for total in self._totals for each in total.operands]
        lengths = {self._indexing.static(value.shape[axis]) for value, axis in operands}
        return len(lengths) == 1 and all(self.axes_of(v) == [axis] for v, axis in operands)

    # The carries.

    def _has_known_carries(self) -> bool:
        carries = [param for param in self._next if param not in self._indexing.closed]
        return all(self._is_extreme(carry) or self._is_sum(carry) for carry in carries)

    def _sides(self, value: Value, function: str) -> Iterator[tuple[Value, Value]]:
        """Yield the two operands in both orders, if this function made the value."""
        if (op := self._defs.get(value)) and op.fn == function:
            yield from ((op.args[0], op.args[1]), (op.args[1], op.args[0]))

    def _total(self, value: Value, combiner: str) -> _Total | None:
        op = self._defs.get(value)
        if isinstance(op, ir.Dot) and combiner == "sum" and len(op.args) == 2:
            return _Total(combiner, ((op.args[0], -1), (op.args[1], -2)))
        if not (isinstance(op, ir.Reduce) and op.combiner == combiner):
            return None
        rank = len(op.args[0].shape)
        axes = range(-rank, 0) if op.axis is None else [op.axis - rank]
        return _Total(combiner, ((op.args[0], axes[0]),)) if len(axes) == 1 else None

    def _unscaled(self, value: Value) -> tuple[Value, list[Expr]]:
        for tile, other in self._sides(value, "mul"):
            if (factor := ir.constant_of(other, self._defs)) is not None:
                base, factors = self._unscaled(tile)
                return base, [*factors, factor]
        return value, []

    def _extreme(self, carry: Value) -> tuple[_Total, list[Expr]] | None:
        """Match `max(carry, max(x) * factors)`, or the same with `min`."""
        for combiner in ("max", "min"):
            for old, part in self._sides(self._next[carry], combiner):
                base, factors = self._unscaled(part)
                if old == carry and (total := self._total(base, combiner)):
                    return total, factors
        return None

    def _is_extreme(self, carry: Value) -> bool:
        if found := self._extreme(carry):
            self.positive += found[1]
            self._add(found[0], [value for value, _ in found[0].operands])
        return bool(found)

    def _is_sum(self, carry: Value) -> bool:
        for old, part in self._sides(self._next[carry], "add"):
            if not (total := self._total(part, "sum")):
                continue
            operands = [value for value, _ in total.operands]
            if old == carry:
                self._add(total, operands)
                return True
            for scaled, ratio in self._sides(old, "mul"):
                if scaled == carry and (free := self._rescaled(operands, ratio, total)) is not None:
                    self._add(total, free)
                    return True
        return False

    def _add(self, total: _Total, free: list[Value]) -> None:
        self._totals.append(total)
        self._free += free

    def _rescaled(self, operands: list[Value], ratio: Value, total: _Total) -> list[Value] | None:
        """Match `sum * exp(old - shift) + total(exp(x - shift) * y)`, and return each x and y."""
        power = self._difference(self._unexpanded(ratio))
        if not power or not self._is_shift(power[1], power[2]):
            return None
        function, old, shift = power
        # A row's ratio and its shift have to meet it along one axis, and not across the positions.
        rows = self._axis_classes(shift)
        crossed = any(self._axis_classes(v).count(row) > 1 for v in self._inner for row in rows)
        if crossed or any(self._classes.of(*each) in rows for each in total.operands):
            return None
        found, extreme = self._linear(operands, function, shift), self._extreme(old)
        if not (found and extreme):
            return None
        x, maximised = (self._unscaled(tile)[0] for tile in (found[0], extreme[0].operands[0][0]))
        return found if x == maximised else None

    def _axis_classes(self, value: Value) -> list[AxisClass]:
        return [self._classes.of(value, axis) for axis in self._indexing.axes(value)]

    def _unexpanded(self, value: Value) -> Value:
        op = self._defs.get(value)
        return self._unexpanded(op.args[0]) if isinstance(op, ir.Expand) else value

    def _difference(self, value: Value) -> tuple[str, Value, Value] | None:
        """Return the function, `x` and `y` of `exp(x - y)`, or of `exp2`."""
        power = self._defs.get(value)
        if not power or power.fn not in ("exp", "exp2"):
            return None
        inner = self._defs.get(power.args[0])
        if not inner or inner.fn != "sub":
            return None
        return power.name, inner.args[0], self._unexpanded(inner.args[1])

    def _is_shift(self, old: Value, shift: Value) -> bool:
        """Whether `shift` is the running maximum after `old`, or 0 in place of -inf."""
        new = self._next.get(old)
        if new is None or not any(first == old for first, _ in self._sides(new, "max")):
            return False
        op = self._defs.get(shift)
        if shift == new or not op or op.fn != "select":
            return shift == new
        test, instead, kept = op.args
        compared = [(a, ir.constant_of(b, self._defs)) for a, b in self._sides(test, "eq")]
        is_zero = ir.constant_of(instead, self._defs) == 0
        return kept == new and is_zero and (new, -math.inf) in compared

    def _linear(self, factors: list[Value], function: str, shift: Value) -> list[Value] | None:
        """If one of the factors is proportional to `exp(x - shift)`, return `x` and all else."""
        for at, value in enumerate(factors):
            others, op = [*factors[:at], *factors[at + 1 :]], self._defs.get(value)
            found: list[Value] | None = None
            if (power := self._difference(value)) and (power[0], power[2]) == (function, shift):
                found = [power[1]]
            elif op and (op.fn == "mul" or isinstance(op, ir.Transpose) or _is_rounding(op)):
                found = self._linear(op.args, function, shift)
            elif op and op.fn == "select" and ir.constant_of(op.args[2], self._defs) == 0:
                others.append(op.args[0])
                found = self._linear([op.args[1]], function, shift)
            if found is not None:
                return [*found, *others]
        return None

    # The work on each position.

    def _by_position(self, value: Value) -> bool:
        if value not in self._known:
            self._known[value] = self._from_operands(value) or self._by_its_index(value)
        return self._known[value]

    def _from_operands(self, value: Value) -> bool:
        has_lanes, op = bool(self.axes_of(value)), self._defs.get(value)
        if value not in self._inner and not has_lanes:
            return True
        if op is None or not self.keeps_positions(op) or (has_lanes and isinstance(op, ir.Arange)):
            return False
        return all(map(self._by_position, op.args))

    def _by_its_index(self, value: Value) -> bool:
        """Whether an index, or a comparison, is the same a pass later and a tile further back."""
        polys, op, axes = self._indexing.polys, self._defs.get(value), self.axes_of(value)
        index = polys.get(value)
        if op and op.fn in ir.COMPARISONS and all(arg in polys for arg in op.args):
            index = polys[op.args[0]] - polys[op.args[1]]
        if index is None or len(axes) > 1:
            return False
        counter, step = polys[self.loop.counter], self._indexing.static(self.step)
        moved = [(counter, counter + 1), *((x, x - step) for x in map(self._lane, axes))]
        shifted = {atom: new for old, new in moved for atom in old.atoms}
        return index.substitute(shifted) == index and all(
            self._indexing.is_invariant(Poly.atom(atom), self.loop)
            and not set(axes) & set(self._indexing.atoms[atom].axes)
            for atom in index.atoms - shifted.keys()
        )

    def _lane(self, axis: int) -> Poly:
        return self._indexing.atoms.iota(axis, self._indexing.static(self.step))

    # The positions past an end.

    def _is_false_from(self, mask: Value, end: Poly) -> bool:
        """Whether a part of the mask says so itself. What bounds the counter must not be used."""
        start = self._indexing.polys[self.loop.counter] * self._indexing.static(self.step)
        slacks = (
            (end - 1 - start - self._lane(axis) - part).constant
            for axis in self.axes_of(mask)
            for part in self._indexing.conditions[mask]
            if part is not None
        )
        return any(slack is not None and slack >= 0 for slack in slacks)

    def _fill(self, value: Value, end: Poly) -> Number | None:
        """Return the constant that a tile holds from a position on, if it is known."""
        op = self._defs.get(value)
        if isinstance(op, ir.Constant):
            return op.expr if isinstance(op.expr, int | float) else None
        if isinstance(op, ir.Load):
            masked = op.mask and self._is_false_from(op.mask, end)
            return self._fill(op.other, end) if masked else None
        if op is None or not (op.fn or isinstance(op, ir.Rearranging)):
            return None
        if op.fn == "select":
            return self._fill(op.args[2], end) if self._is_false_from(op.args[0], end) else None
        fills = [self._fill(arg, end) for arg in op.args]
        if isinstance(op, ir.Rearranging) or _is_rounding(op):
            return fills[0]
        if op.fn in ("exp", "exp2"):
            return 0 if fills == [-math.inf] else None
        if op.fn == "sub":  # by the running maximum. If that is -inf, the source has NaN as well
            is_shift = any(self._is_shift(old, self._unexpanded(op.args[1])) for old in self._next)
            return -math.inf if fills[0] == -math.inf and is_shift else None
        if op.fn != "mul":
            return None
        base, factors = self._unscaled(value)
        if factors and (fill := self._fill(base, end)) in (0, -math.inf):
            self.positive += factors
            return fill
        return 0 if fills == [0, 0] else None


def _is_rounding(op: Op) -> bool:
    """Whether it is a cast between floats that have infinities."""
    types = {value.dtype for value in (*op.args, *op.results)}
    return op.fn == "cast" and types <= {"float16", "bfloat16", "float32", "float64"}
