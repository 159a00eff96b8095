"""Proves that some carries of a loop are an online softmax, so that its passes can be regrouped.

    %new = max %top, (reduce %x {max})
    %sum.1 = add (mul %sum, (exp (sub %top, %new))), (what is linear in (exp (sub %x, %new)))

Each such sum is then `exp(-top)` times a plain sum over the passes, whatever `top` was meanwhile.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from max_evol.compiler import ir
from max_evol.compiler.analysis.axes import Axes
from max_evol.compiler.ir import ElementwiseFn, Op, Value

_FLOATS = ("float16", "bfloat16", "float32")

type _Role = Literal[
    "old",  # the maximum so far
    "new",  # the maximum with this pass
    "is_empty",  # new == -inf
    "guarded",  # new, or 0 in place of -inf
    "gap",  # old - new
    "ratio",  # exp(gap)
    "logits",  # x - new
    "weighted",  # exp(logits), or what is linear in that
    "sum",
    "rescaled",  # sum * ratio
    "next",  # rescaled + weighted
]


@dataclass(frozen=True)
class OnlineSoftmax:
    """A running maximum and the sums that it rescales, by their positions among the carries."""

    maximum: int
    row_axes: dict[int, int | None]  # where each has the maximum's one axis, if that is no scalar
    function: ElementwiseFn  # "exp" or "exp2"
    is_guarded: bool  # the source shifts by 0 while the maximum is -inf


@dataclass(frozen=True)
class _Tag:
    """What a value that depends on the carries is."""

    role: _Role
    row: int | None = None
    carry: int | None = None


def online_softmax(
    loop: ir.Loop, positions: Collection[int], axes: Axes, defs: dict[Value, Op]
) -> OnlineSoftmax | None:
    """Return the softmax that the carries at these positions make up, if nothing else uses them."""
    maxima = [n for n in positions if (op := defs.get(loop.body.yields[n])) and op.fn == "max"]
    if len(maxima) != 1 or any(loop.results[n].dtype != "float32" for n in positions):
        return None
    return _Matcher(loop, positions, maxima[0], axes, defs).match()


class _Matcher:
    def __init__(
        self,
        loop: ir.Loop,
        positions: Collection[int],
        maximum: int,
        axes: Axes,
        defs: dict[Value, Op],
    ) -> None:
        self._body, self._maximum, self._axes, self._defs = loop.body, maximum, axes, defs
        self._tags = {loop.body.params[n + 1]: _Tag("sum", carry=n) for n in positions}
        self._row: int | None = None  # the maximum's axis
        self._sums = [n for n in positions if n != maximum]
        self._reduce: ir.Reduce | None = None  # of the tile whose maximum is kept
        self._functions: set[ElementwiseFn] = set()
        self._shifts: set[_Role] = set()

    def match(self) -> OnlineSoftmax | None:
        body, tags, top = self._body, self._tags, self._body.params[self._maximum + 1]
        row, *more = self._axes(top) or (None,)
        tags[top], self._row = _Tag("old", row), row
        for op in (op for op in body.ops if not tags.keys().isdisjoint(ir.inputs(op))):
            if more or op.blocks or len(op.results) != 1 or not (tag := self._tag(op)):
                return None
            tags[op.result] = tag
        ends = {n: tags[value] for n, value in enumerate(body.yields) if value in tags}
        wanted = {n: ("next", n) for n in self._sums} | {self._maximum: ("new", None)}
        if {n: (tag.role, tag.carry) for n, tag in ends.items()} != wanted:
            return None
        if len(self._functions) != 1 or len(self._shifts) != 1:
            return None
        rows = {n: tag.row for n, tag in ends.items()}
        return OnlineSoftmax(self._maximum, rows, min(self._functions), "guarded" in self._shifts)

    def _tag(self, op: Op) -> _Tag | None:
        """Return what an operation's result is, or None if it is no part of a softmax."""
        tags = [self._tags.get(arg) for arg in op.args]
        known = [tag for tag in tags if tag]
        roles, first = tuple(tag and tag.role for tag in tags), known[0]
        if len({tag.row for tag in known if tag.role != "sum"}) > 1:
            return None
        if not op.fn:
            return self._followed(op, tags.index(first)) if len(known) == 1 else None
        either = roles if op.fn not in ("add", "mul", "max") else tuple(sorted(roles, key=str))
        match op.fn, either:
            case "max", (None, "old") if op.result == self._body.yields[self._maximum]:
                return replace(first, role="new") if self._is_a_tiles_maximum(op) else None
            case "eq", ("new", None) if self._constant(op.args[1]) == -math.inf:
                return replace(first, role="is_empty")
            case "select", ("is_empty", None, "new") if self._constant(op.args[1]) == 0:
                return replace(first, role="guarded")
            case "sub", ("old", "new" | "guarded" as shift):
                self._shifts.add(shift)
                return replace(first, role="gap")
            case "sub", (None, "new" | "guarded" as shift) if self._is_maximised(op.args[0], first):
                self._shifts.add(shift)
                return replace(first, role="logits")
            case "exp" | "exp2", ("gap" | "logits",):
                self._functions.add(op.fn)
                return replace(first, role="ratio" if first.role == "gap" else "weighted")
            case ("mul", (None, "weighted")) | ("add", ("weighted", "weighted")):
                return first
            case "cast", ("weighted",) if op.result.dtype in _FLOATS:
                return first
            case "select", (None, "weighted", None) if self._constant(op.args[2]) == 0:
                return first
            case "mul", ("ratio", "sum"):
                ratio, carried = sorted(known, key=lambda tag: tag.role)
                return _Tag("rescaled", ratio.row, carried.carry)
            case "add", ("rescaled", "weighted"):
                return replace(min(known, key=lambda tag: tag.role), role="next")
        return None

    def _followed(self, op: Op, position: int) -> _Tag | None:
        """Follow the rows through a move, or through a sum or a product that does not mix them."""
        tag = self._tags[op.args[position]]
        sums = isinstance(op, ir.Reduce) and op.combiner == "sum"
        is_linear = sums or (isinstance(op, ir.Dot) and len(op.args) == 2)
        moves = isinstance(op, ir.Rearranging) and tag.carry is None
        if not (moves or (is_linear and tag.role == "weighted")):
            return None
        if tag.row is None:
            return tag
        row = self._axes.follow(op, position, tag.row)
        return None if row is None else replace(tag, row=row)

    def _is_a_tiles_maximum(self, op: Op) -> bool:
        reduce = self._defs.get(next(arg for arg in op.args if arg not in self._tags))
        if isinstance(reduce, ir.Reduce) and reduce.combiner == "max":
            self._reduce = reduce
        return self._reduce is not None

    def _is_maximised(self, tile: Value, shift: _Tag) -> bool:
        """Whether each element is at most its shift, so that no other grouping overflows."""
        reduce = self._reduce
        if not reduce or reduce.args[0] != tile:
            return False
        return shift.row is None or self._axes.follow(reduce, 0, shift.row) == self._row

    def _constant(self, value: Value) -> object:
        return ir.constant_of(value, self._defs)
