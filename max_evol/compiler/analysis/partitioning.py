"""Proves along which sizes a launch may be cut into equal parts that each run on their own.

Take a size `n`, and write a program's number as `(outer * n + item) * inner + rest`. The launch
splits along `n` if each access to an array with `n` in its shape stays inside that array's slice
for `item`, and nothing else in the kernel can tell what `item` or `n` is. Then a launch with a
smaller `n`, on a range of the slices, computes just what the whole launch does there.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from max_evol.compiler import ir
from max_evol.compiler.analysis import poly as polys
from max_evol.compiler.analysis.atoms import Atom
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.analysis.indexing import Condition, Indexing, Inequalities
from max_evol.compiler.analysis.poly import ZERO, Poly
from max_evol.compiler.ir import Op, Value, static
from max_evol.compiler.ir.program import Launch, TensorArg
from max_evol.compiler.ir.static import Call, Expr, Sym

_MOST_FACTORS = 4  # of a grid's axis, beyond which the ways to order them are too many to try


@dataclass(frozen=True)
class Partition:
    """One way to cut a launch."""

    sizes: tuple[str, ...]  # the host's symbols that each part gets its share of
    # By buffer. One that is absent is whole in each part, and summed over them if it is written.
    axes: dict[str, int]
    conditions: tuple[Expr, ...]  # on the host's symbols, for the whole and for each part
    multiple_of: tuple[str, Expr] | None  # the condition among them that parts are whole tiles


class _NotProvedError(Exception):
    pass


@functools.lru_cache(maxsize=256)
def splits(launch: Launch) -> tuple[Partition, ...]:
    """Return the splits that are proved, those along an array's earlier axes first."""
    if not all(name.isidentifier() for name in (*launch.sizes, *launch.uses())):
        return ()
    same = _equal_sizes(launch)
    unified = _substituted(launch, {name: Sym(first) for name, first in same.items()})
    equalities = [static.call("eq", Sym(name), Sym(first)) for name, first in same.items()]
    found: dict[str, Partition] = {}
    for size, axis, inner, tiling in _candidates(unified):
        if size in found:
            continue
        tiles = {tiling[0]: static.call("mul", Sym(tiling[0]), tiling[1])} if tiling else {}
        try:
            proof = _Proof(_substituted(unified, tiles), size, axis, inner)
        except _NotProvedError:
            continue
        sizes = (size, *(name for name, first in same.items() if first == size))
        facts = [fact for fact in launch.facts if set(static.symbols(fact)) & set(sizes)]
        conditions = proof.conditions
        if tiling:
            name, tile = tiling
            count = {name: static.call("floordiv", Sym(name), tile)}
            whole = static.call("eq", static.call("mod", Sym(name), tile), 0)
            conditions = [whole, *(static.substitute(each, count) for each in conditions)]
        unique = dict.fromkeys([*equalities, *facts, *conditions])
        found[size] = Partition(sizes, proof.axes, tuple(unique), tiling)
    return tuple(sorted(found.values(), key=lambda split: min(split.axes.values())))


def _equal_sizes(launch: Launch) -> dict[str, str]:
    """Map each size of an array to the first that equals it in every traced call."""
    shapes = (size for arg in launch.tensors().values() for size in arg.buffer_shape)
    used = dict.fromkeys(name for e in (*launch.grid, *shapes) for name in static.symbols(e))
    firsts: dict[tuple[object, ...], str] = {}
    same = {}
    for name in (name for name in used if name in launch.sizes):
        values = tuple(hints.get(name, name) for hints in launch.hints.values())
        if (first := firsts.setdefault(values, name)) != name:
            same[name] = first
    return same


def _substituted(launch: Launch, values: Mapping[str, Expr]) -> Launch:
    return launch.with_numbers(lambda expr: static.substitute(expr, values))


def _factors(expr: Expr) -> list[Expr]:
    if isinstance(expr, Call) and expr.op == "mul":
        return [factor for arg in expr.args for factor in _factors(arg)]
    return [expr]


def _candidates(launch: Launch) -> Iterator[tuple[str, int, Expr, tuple[str, Expr] | None]]:
    """Yield a size, its axis of the grid, the programs for each item, and a size cut in tiles."""
    for axis, extent in enumerate(launch.grid):
        tile: Expr | None = None
        if isinstance(extent, Call) and extent.op == "cdiv":
            extent, tile = extent.args
        factors = _factors(extent)
        sizes = [f.name for f in factors if isinstance(f, Sym) and f.name in launch.sizes]
        if len(factors) > _MOST_FACTORS or (tile and set(static.symbols(tile)) & set(sizes)):
            continue
        for size in sizes:
            others = [factor for factor in factors if factor != Sym(size)]
            for count in range(len(others), -1, -1):
                for inner in itertools.combinations(others, count):
                    yield size, axis, static.product(inner), (sizes[-1], tile) if tile else None


class _ItemIndexing(Indexing):
    """The index analysis, with one axis's program number written in terms of its item."""

    def __init__(self, launch: Launch, size: str, axis: int, inner: Expr) -> None:
        self._cut, self._defs = (size, axis, inner), ir.defining_ops(launch.kernel.body)
        self._lengths: dict[Poly, Poly] = {}  # a number that each of these is below
        super().__init__(launch, launch.kernel.body)

    @functools.cached_property
    def item(self) -> Poly:
        return self._counter("item", self.atoms.of_expr(Sym(self._cut[0])))

    def program(self, axis: int) -> Poly:
        if axis != self._cut[1]:
            self._lengths[super().program(axis)] = self.static(ir.grid_size(axis))
            return super().program(axis)
        size, inner = self.atoms.of_expr(Sym(self._cut[0])), self.atoms.of_expr(self._cut[2])
        outer = self.static(ir.grid_size(axis)).exact(size * inner)
        if outer is None:
            raise _NotProvedError
        self.factors = outer, inner
        start = self._counter("outer", outer) * size + self.item
        return start * inner + self._counter("rest", inner)

    def derived(self, op: str, *operands: Poly) -> Poly:
        """Take the multiples of the divisor out of a quotient or a remainder."""
        if op == "idiv" and (period := self._period(*operands)):
            first, then = period
            return self.derived(op, self.derived(op, operands[0], first), then)
        if op in ("idiv", "rem"):
            (whole, rest), divisor = operands[0].divmod(operands[1]), operands[1]
            if all(map(self.atoms.prover.holds, (whole, rest, divisor - 1))):
                if self.atoms.prover.holds(divisor - 1 - rest):
                    return whole if op == "idiv" else rest
                if op == "idiv":
                    return self._quotient(rest, divisor) + whole
                return super().derived(op, rest, divisor)
        return super().derived(op, *operands)

    def sides(self, op: ir.If, facts: Inequalities) -> tuple[Condition, Condition]:
        """Where `tile != last`, and `tile <= last` anyway, there is a next tile."""
        sides, test = [*super().sides(op, facts)], self._defs.get(op.test)
        if test and test.fn in ("eq", "ne") and test.args[0] in self.polys:
            gap = self.polys[test.args[0]] - self.polys[test.args[1]]
            ordered = (each for each in (gap, -gap) if self.atoms.prover.holds(each, facts))
            sides[test.fn == "eq"] += tuple(each - 1 for each in ordered)
        return sides[0], sides[1]

    def _period(self, x: Poly, divisor: Poly) -> tuple[Poly, Poly] | None:
        """Factor a divisor so that `x // (a * b)` is `x // a // b`, and `x // a` has no item."""
        period = self.atoms.of_expr(Sym(self._cut[0])) * self.atoms.of_expr(self._cut[2])
        rest = divisor.exact(period)
        if rest is None or rest.constant == 1:
            return None
        return (
            (period, rest) if all(map(self.atoms.prover.holds, (x, period - 1, rest - 1))) else None
        )

    def _quotient(self, x: Poly, divisor: Poly) -> Poly:
        """What is below `n * divisor` has a quotient below `n`. The prover would round less."""
        quotient = super().derived("idiv", x, divisor)
        if quotient not in self._lengths and (n := self._lengths.get(x, ZERO).exact(divisor)):
            self._lengths[quotient] = n
            self.atoms[max(quotient.atoms)].facts.insert(0, n - 1 - quotient)
        return quotient

    def _counter(self, name: str, length: Poly) -> Poly:
        if length.constant == 1:
            return ZERO
        x, new = self.atoms.intern(("cut", name), Atom("program", from_grid=True))
        if new:
            new.facts, self._lengths[x] = [x, length - 1 - x], length
        return x


class _Proof:
    """Raises _NotProvedError unless a launch splits along a size.

    A value is fixed if it is the same in the whole launch and in a part. Only index arithmetic,
    which the polynomials follow exactly, may take one that is not. So by induction whatever the
    analysis does not follow is fixed.
    """

    def __init__(self, launch: Launch, size: str, axis: int, inner: Expr) -> None:
        self._launch, self._size, self._bindings = launch, size, Bindings(launch)
        others = [extent for at, extent in enumerate(launch.grid) if at != axis]
        lengths = (length for value in ir.values(launch.kernel.body) for length in value.shape)
        self._require(not any(map(self._has_size, others)))
        self._require(not any(self._has_size(self._bindings.resolve(n)) for n in set(lengths)))
        self._indexing = indexing = _ItemIndexing(launch, size, axis, inner)
        self._atoms, self._count = indexing.atoms, indexing.atoms.of_expr(Sym(size))
        # An alias would stand for the size under another name.
        self._require(self._atoms.to_expr(self._count) == Sym(size))
        indexing.program(axis)
        self._require(all(map(self._is_fixed, indexing.factors)))
        self.conditions: list[Expr] = []
        self.axes: dict[str, int] = {}
        self._steps: dict[str, Poly] = {}
        for arg in launch.tensors().values():
            self._place(arg)
        self._require(bool(self.axes))
        self._uses = ir.use_counts(launch.kernel.body)
        for op in ir.walk(launch.kernel.body):
            self._check(op)

    def _require(self, proved: bool) -> None:
        if not proved:
            raise _NotProvedError

    def _has_size(self, expr: Expr) -> bool:
        return self._size in static.symbols(expr)

    def _is_fixed(self, poly: Poly) -> bool:
        def is_fixed(number: int) -> bool:
            atom = self._atoms[number]
            if atom.kind == "static":
                return not self._has_size(atom.expr)
            return Poly.atom(number) != self._indexing.item and all(
                map(self._is_fixed, atom.operands)
            )

        return all(map(is_fixed, poly.atoms))

    def _place(self, arg: TensorArg) -> None:
        """Find an array's axis, and how many elements an item has from there on."""
        axes = [axis for axis, size in enumerate(arg.buffer_shape) if self._has_size(size)]
        if not axes:
            self._require(arg.buffer not in self.axes and not arg.fresh)
            return
        trailing = polys.product(map(self._atoms.of_expr, arg.buffer_shape[axes[0] :]))
        step = trailing.exact(self._count)
        if step is None or len(axes) > 1 or not self._is_fixed(step):
            raise _NotProvedError
        self.axes[arg.buffer], self._steps[arg.buffer] = axes[0], step

    def _check(self, op: Op) -> None:
        known = self._indexing.polys
        taken = [*op.args, *(value for block in op.blocks for value in block.yields)]
        if isinstance(op, ir.FlatAccess):
            self._check_access(op)
            taken.remove(op.offset)
        elif isinstance(op, ir.Loop):
            (body,) = op.blocks
            carries = zip(body.params[1:], op.args[2:], body.yields, strict=True)
            opened = (pair for param, *pair in carries if not self._is_followed(param))
            taken = [*op.args[:2], *itertools.chain(*opened)]
        elif not op.blocks and len(op.results) == 1 and self._is_followed(op.result):
            return
        elif isinstance(op, ir.Constant):
            self._require(not self._has_size(self._bindings.resolve(op.expr)))
        elif op.fn in ("lt", "le", "gt", "ge", "eq", "ne") and op.args[0] in known:
            self._require(self._is_fixed(known[op.args[0]] - known[op.args[1]]) or self._known(op))
            return
        self._require(not isinstance(op, ir.ProgramId | ir.InlineAsm))
        self._require(all(self._is_fixed(known[value]) for value in taken if value in known))

    def _is_followed(self, value: Value) -> bool:
        """Whether a value's polynomial says how it is computed, and is not just a name for it."""
        poly = self._indexing.polys.get(value)
        return poly is not None and not any(
            poly == Poly.atom(atom) and self._atoms[atom].kind == "opaque" for atom in poly.atoms
        )

    def _known(self, op: Op) -> bool:
        """Whether a comparison is always true or always false, as a bounds check on `item` is."""
        holds, facts = self._atoms.prover.holds, self._indexing.facts(op)
        parts = self._indexing.conditions[op.result]
        true = all(part is not None and holds(part, facts) for part in parts)
        return true or any(part is not None and holds(-part - 1, facts) for part in parts)

    def _check_access(self, op: ir.FlatAccess) -> None:
        arg = self._launch.tensors()[op.parameter]
        offset = self._indexing.polys[op.offset] + self._atoms.of_expr(arg.offset)
        if (step := self._steps.get(arg.buffer)) is None:
            tensors = self._launch.tensors()
            written = any(tensors[name].buffer == arg.buffer for name in self._launch.kernel.writes)
            adds = isinstance(op, ir.Atomic) and op.combiner == "add" and arg.fill == 0
            sums = adds and not any(self._uses[result] for result in op.results)
            self._require(self._is_fixed(offset) and (sums or not written))
            return
        outer, rest = (offset - self._indexing.item * step).divmod(self._count * step)
        self._require(self._is_fixed(outer) and self._is_fixed(rest))
        for goal in (rest, step - 1 - rest):
            self._prove(goal, self._indexing.facts(op, op.mask))

    def _prove(self, goal: Poly, facts: Inequalities) -> None:
        """Prove `goal >= 0`, if need be from a condition that each traced call meets."""
        prover = self._atoms.prover
        if prover.holds(goal, facts):
            return
        for condition in itertools.islice(prover.conditions(goal, facts, self._atoms.is_static), 8):
            values = self._indexing.examples(condition)
            if values and min(values) >= 0:
                self.conditions.append(static.call("ge", self._atoms.to_expr(condition), 0))
                return
        raise _NotProvedError
