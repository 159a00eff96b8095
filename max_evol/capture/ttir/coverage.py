"""Records which sides of its guards a run reaches."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from max_evol.capture.ttir import formats, guards
from max_evol.capture.ttir.guards import Guard, Side
from max_evol.capture.ttir.parse import TtirOp
from max_evol.capture.ttir.state import Frame, Values

_MAX_LIMITS = 4  # for each side
_UNSIGNED_PREDICATES = range(6, 10)


@dataclass
class CoverageRecorder:
    """The sides that the launches of one call have reached."""

    reached: set[Side] = field(default_factory=set)
    # The constants and scalars that a side's guard held loaded values against.
    limits: dict[Side, list[float]] = field(default_factory=dict)
    constants: set[float] = field(default_factory=set)  # every float that the call's code uses
    host_guards: dict[Side, Guard] = field(default_factory=dict)  # each by one of its sides
    false_assumptions: set[object] = field(default_factory=set)  # the places of `tl.assume`
    _updated: dict[Side, np.ndarray] = field(default_factory=dict)  # addresses, in this launch

    def start_launch(self) -> None:
        self._updated.clear()

    def operation(self, guard: Guard, op: TtirOp, operands: Values, frame: Frame) -> None:
        """Record the sides that a branch or an elementwise operation takes on these operands."""
        if self.reached.issuperset(guard.sides.values()):
            return
        self._mark(guard, _taken(guard, op, operands), frame)
        for limit in (operands[at].item() for at in guard.limits if operands[at].size == 1):
            self._note_limit(guard, limit)

    def on_host(self, guard: Guard, lanes: dict[str, np.ndarray], limit: float) -> None:
        """Record a comparison in the launcher, given the elements on each side of it."""
        self.host_guards[guard.sides["equal"]] = guard
        self._mark(guard, lanes.items(), Frame(0))
        self._note_limit(guard, limit)

    def loop(self, guard: Guard, passes: np.ndarray) -> None:
        """Record how many passes some programs make through a loop."""
        tests = passes == 0, passes == 1, passes > 1
        self._mark(guard, zip(guards.PASSES, tests, strict=True), Frame(0))

    def access(self, guard: Guard, addresses: np.ndarray, mask: np.ndarray, frame: Frame) -> None:
        """Record an access's mask, and whether an atomic meets an address for a second time."""
        self._mark(guard, zip(guards.TRUTH, (mask, ~mask), strict=True), frame)
        side = guard.sides.get(guards.COLLISION)
        if side and side not in self.reached:
            updated = np.concatenate([self._updated.get(side, np.zeros(0, int)), addresses[mask]])
            self._updated[side] = np.unique(updated)
            if len(self._updated[side]) < len(updated):
                self.reached.add(side)

    def _note_limit(self, guard: Guard, limit: float) -> None:
        for side in guard.sides.values():
            known = self.limits.setdefault(side, [])
            if limit not in known and len(known) < _MAX_LIMITS:
                known.append(limit)

    def _mark(self, guard: Guard, tests: Iterable[tuple[str, np.ndarray]], frame: Frame) -> None:
        for name, lanes in tests:
            side = guard.sides.get(name)
            if side and side not in self.reached and lanes.any():
                masks = () if side.guard == "loop" else guard.lane_masks
                for value, axes in masks:
                    added = (axis + 1 for axis in axes)
                    lanes = lanes & functools.reduce(np.expand_dims, added, frame[value])
                if lanes.any():
                    self.reached.add(side)


def _taken(guard: Guard, op: TtirOp, operands: Values) -> Iterable[tuple[str, np.ndarray]]:
    """Return the lanes that take each side, by its name."""
    if op.name in ("scf.if", "cf.cond_br", "arith.select"):
        return zip(guards.TRUTH, (operands[0], ~operands[0]), strict=True)
    if op.name in guards.SIGNED:
        return zip(guards.NEGATIVE, (operand < 0 for operand in operands), strict=False)
    if op.name == "tt.clampf":
        x, low, high = operands
        return zip(guards.RANGE, (x < low, (low <= x) & (x <= high), x > high), strict=True)
    unsigned = op.name.endswith("ui") or (
        op.name == "arith.cmpi" and op.integer("predicate") in _UNSIGNED_PREDICATES
    )
    a, b = map(formats.unsigned, operands) if unsigned else operands
    if guard.narrow and op.name == "arith.cmpf":  # a port may round the limit, and so tie with it
        a, b = formats.rounded(a, guard.narrow), formats.rounded(b, guard.narrow)
    if guards.UNEQUAL in guard.sides:
        return ("equal", a == b), (guards.UNEQUAL, a != b)
    if op.name.startswith("arith.cmp"):
        return zip(guards.ORDER, (a < b, a == b, a > b), strict=True)
    wins = (a < b, b < a) if op.name.startswith("arith.min") else (a > b, b > a)
    return zip(guards.OPERANDS, wins, strict=True)
