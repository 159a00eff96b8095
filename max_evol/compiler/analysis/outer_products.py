"""Finds the carries of a loop that only sum outer products, whose factors no pass hands on."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from max_evol.compiler import ir
from max_evol.compiler.analysis.axes import Axes
from max_evol.compiler.analysis.flows import reached
from max_evol.compiler.analysis.indexing import INDEX_TYPES
from max_evol.compiler.analysis.inductions import Steps, induction_steps
from max_evol.compiler.ir import Op, Value

PURE = ir.Constant | ir.ProgramId | ir.Arange | ir.Elementwise | ir.Rearranging


@dataclass(frozen=True)
class Induction:
    """An integer carry that its loop moves by the same steps in each pass."""

    loop: ir.Loop
    start: Value
    steps: Steps


class OuterProductSums:
    """The sums of one loop that are matrix products over its counter.

    `products` holds the multiplications of each such carry, by its position. They may lie in inner
    loops and branches that go the same way in every pass. `additions` holds those of the sums of
    scalars and vectors beside them.
    """

    def __init__(self, loop: ir.Loop, axes: Axes, defs: Mapping[Value, Op]) -> None:
        self.loop, self._axes, self._defs = loop, axes, defs
        self.varying = _dependents(loop, loop.body.params)
        self.inductions = {
            carry: found for each in ir.find(loop, ir.Loop) for carry, found in self._moved(each)
        }
        self._vectorisable = {loop.counter: True}
        self.products: dict[int, list[Op]] = {}
        self.additions: dict[int, list[Op]] = {}
        if ir.has_effect(loop) or any(op.hints.volatile for op in ir.find(loop, ir.Load)):
            return
        carries = zip(loop.body.params[1:], loop.body.yields, strict=True)
        for position, (carry, last) in enumerate(carries):
            if carry.dtype == "float32" and (added := self._added(last, carry)):
                others = (v for at, v in enumerate(loop.body.yields) if at != position)
                if _dependents(loop, [carry]).isdisjoint(others):
                    (self.products if len(axes(carry)) > 1 else self.additions)[position] = added

    def factors(self, product: Op) -> tuple[Value, ...]:
        """Return the column, and then the row."""
        return tuple(sorted(product.args, key=self._axes))

    def _moved(self, loop: ir.Loop) -> Iterator[tuple[Value, Induction]]:
        changing = self.varying | set(ir.values(loop.body))
        for op in loop.body.ops:
            if isinstance(op, PURE) and changing.isdisjoint(op.args):
                changing.discard(op.result)
        defs = {op.result: op for op in loop.body.ops if op.fn}
        carries = zip(loop.body.params[1:], loop.inits, loop.body.yields, strict=True)
        for carry, start, last in carries:
            steps = induction_steps(last, carry, defs, changing)
            if steps is not None and carry.dtype in INDEX_TYPES:
                yield carry, Induction(loop, start, steps)

    def _added(self, value: Value, carry: Value) -> list[Op] | None:
        """Return how `value` adds terms to the carry or takes them from it, if that is all.

        For a matrix that is the terms' products, and otherwise the additions themselves.
        """
        if value == carry:
            return []
        op = self._defs.get(value)
        if op is None or value not in self.varying:
            return None
        if isinstance(op, ir.Loop) and self.varying.isdisjoint([op.low, op.high]):
            at = op.results.index(value)
            inside = self._added(op.body.yields[at], op.body.params[at + 1])
            return _joined(self._added(op.inits[at], carry), inside)
        if isinstance(op, ir.If) and op.test not in self.varying:
            return _joined(*(self._added(v, carry) for v in op.sources(op.results.index(value))))
        if op.fn not in ("add", "sub"):
            return None
        for total, term in [op.args, op.args[::-1]] if op.fn == "add" else [op.args]:
            if len(self._axes(carry)) > 1 and (terms := self._terms(term)):
                return _joined(self._added(total, carry), terms)
            if len(self._axes(carry)) < 2 and self.is_vectorisable(term):
                return _joined(self._added(total, carry), [op])
        return None

    def _terms(self, value: Value) -> list[Op] | None:
        """Return the outer products that a value is the sum of, with either sign."""
        op = self._defs.get(value)
        if op is None or value not in self.varying:
            return None
        if op.fn in ("add", "sub", "neg"):
            return _joined(*map(self._terms, op.args))
        # A product of 16 bits is rounded before it is added, which no matrix product does.
        if op.fn != "mul" or value.dtype != "float32" or len(value.shape) != 2:
            return None
        is_outer = [*map(self._axes, self.factors(op))] == [(-2,), (-1,)]
        return [op] if is_outer and all(map(self.is_vectorisable, op.args)) else None

    def is_vectorisable(self, value: Value) -> bool:
        """Whether a scalar or a vector can be computed for many passes at once."""
        if value not in self._vectorisable:
            self._vectorisable[value] = len(self._axes(value)) < 2 and self._follows(value)
        return self._vectorisable[value]

    def _follows(self, value: Value) -> bool:
        if value not in self.varying:
            return True
        if found := self.inductions.get(value):
            return found.loop.low not in self.varying and self.is_vectorisable(found.start)
        op = self._defs.get(value)
        if not isinstance(op, ir.Elementwise | ir.Rearranging | ir.Load):
            return False
        if op.fn in ("idiv", "rem") and op.args[1] in self.varying:
            return False  # it might be zero past the loop's end
        return all(map(self.is_vectorisable, op.args))


def _joined(*parts: list[Op] | None) -> list[Op] | None:
    return None if None in parts else [op for part in parts for op in part or ()]


def _dependents(loop: ir.Loop, origins: Iterable[Value]) -> set[Value]:
    """Return these values, and those that one pass computes from them or under their control."""
    return reached(origins, [flow for op in ir.walk(loop.body) for flow in _flows(op)])


def _flows(op: Op) -> Iterator[tuple[list[Value], list[Value]]]:
    made = [*op.results, *(param for block in op.blocks for param in block.params)]
    if not isinstance(op, ir.Loop | ir.If):
        yield [*ir.inputs(op)], made
        return
    yield [op.low, op.high] if isinstance(op, ir.Loop) else [op.test], made
    for at, result in enumerate(op.results):
        yield op.sources(at), [result, *op.carriers(at)]
