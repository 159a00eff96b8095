"""Follows a kernel's integer arithmetic: a polynomial for each index, and facts for each mask."""

import itertools
from collections.abc import Iterator, Sequence

from max_evol.compiler import ir
from max_evol.compiler.analysis.atoms import RING, Atom, Atoms, comparison_facts
from max_evol.compiler.analysis.axes import Axes
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.analysis.dataflow import reach
from max_evol.compiler.analysis.poly import ZERO, Poly
from max_evol.compiler.ir import Block, Op, Value, static
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Expr, Sym

INDEX_TYPES = ("int32", "int64")
_MAX_TERMS = 64  # hashes multiply out without end, and are no use to follow

# A mask is a conjunction. A part is a polynomial that is at least zero, or None if unknown.
type Condition = tuple[Poly | None, ...]
type Inequalities = tuple[Poly, ...]


class Indexing:
    """The index analysis of one kernel body.

    `polys` holds a polynomial for each integer value, and `conditions` the inequalities that each
    mask stands for.
    """

    def __init__(self, launch: Launch, body: Block, assumed: Sequence[Expr] = ()) -> None:
        self.bindings = Bindings(launch)
        self.axes = Axes(self.bindings.resolve)
        lengths = self._tile_lengths(body, ir.defining_ops(body))
        self.atoms = Atoms([*launch.sizes, *lengths], launch.facts)
        self.polys: dict[Value, Poly] = {}
        self.conditions: dict[Value, Condition] = {}
        self.closed: set[Value] = set()  # loop carries that were put in closed form
        self._context: dict[Op, Inequalities] = {}
        self._keys = itertools.count()
        self._loaded = reach(list(ir.walk(body)), ir.find(body, ir.MemoryOp))
        for fact in (*launch.facts, *map(self.bindings.resolve, launch.kernel.guards), *assumed):
            self.atoms.assume(self.atoms.facts_of(fact))
        self._block(body, ())

    def _tile_lengths(self, block: Block, defs: dict[Value, Op]) -> Iterator[str]:
        """Yield the arguments that are tile lengths, so positive, outside static branches."""
        for op in block.ops:
            if isinstance(op, ir.Arange):
                length = self.bindings.resolve(op.result.shape[0])
                yield from [length.name] if isinstance(length, Sym) else []
            is_static = isinstance(op, ir.If) and ir.constant_of(op.test, defs) is not None
            for inner in () if is_static else op.blocks:
                yield from self._tile_lengths(inner, defs)

    def static(self, expr: Expr) -> Poly:
        """Return the polynomial of an expression over the kernel's names."""
        return self.atoms.of_expr(self.bindings.resolve(expr))

    def examples(self, poly: Poly) -> tuple[int, ...]:
        """Return a static polynomial's value in each traced call and config, where it has one."""
        return self.bindings.values_of(self.atoms.to_expr(poly))

    def facts(self, op: Op, mask: Value | None = None) -> Inequalities:
        """Return what holds where `op` runs, and in the lanes that `mask` keeps."""
        parts = self.conditions[mask] if mask else ()
        return (*self._context[op], *(part for part in parts if part is not None))

    def program(self, axis: int) -> Poly:
        x, new = self.atoms.intern(("program", axis), Atom("program", expr=axis, from_grid=True))
        if new:
            new.facts = [x, self.static(ir.grid_size(axis)) - 1 - x]
        return x

    def derived(self, op: str, *operands: Poly) -> Poly:
        inputs = [self.atoms[atom] for operand in operands for atom in operand.atoms]
        atom = Atom(
            "derived",
            op=op,
            operands=operands,
            axes=tuple(sorted({axis for known in inputs for axis in known.axes})),
            loaded=any(known.loaded for known in inputs),
            from_grid=all(known.from_grid or known.kind == "static" for known in inputs),
        )
        x, new = self.atoms.intern((op, operands, "run time"), atom)
        if new:
            self.atoms.describe(x, new)
        return x

    def modulo(self, index: Poly, size: Poly) -> Poly:
        """Return Python's remainder by a positive size, built from two of Triton's."""
        inside = self.derived("rem", self.derived("rem", index, size) + size, size)
        self.atoms.assume([inside, size - 1 - inside])
        return inside

    def _block(self, block: Block, facts: Inequalities) -> None:
        for op in block.ops:
            self._context[op] = facts
            if isinstance(op, ir.Loop):
                self._loop(op, facts)
            elif isinstance(op, ir.If):
                self._branch(op, facts)
            else:
                for inner in op.blocks:
                    for param in inner.params:
                        self._unknown(param)
                    self._block(inner, facts)
                for result in op.results:
                    self._result(op, result)

    def _result(self, op: Op, result: Value) -> None:
        if result.dtype == "bool":
            self.conditions[result] = self._condition(op)
        elif result.dtype in INDEX_TYPES:
            poly = self._integer(op)
            if poly is None or len(poly.terms) > _MAX_TERMS:
                self._unknown(result)
            else:
                self.polys[result] = poly

    def _unknown(self, value: Value, cases: tuple[Poly, ...] = ()) -> None:
        if value.dtype == "bool":
            self.conditions[value] = (None,)
        elif value.dtype in INDEX_TYPES:
            atom = Atom("opaque", cases=cases, axes=self.axes(value), loaded=value in self._loaded)
            self.polys[value], _ = self.atoms.intern(next(self._keys), atom)

    def _integer(self, op: Op) -> Poly | None:
        if isinstance(op, ir.Constant):
            return self.static(op.expr)
        if isinstance(op, ir.ProgramId):
            return self.program(op.axis)
        if isinstance(op, ir.Arange):
            length = self.static(op.result.shape[0])
            return ZERO if length.constant == 1 else self.atoms.iota(-1, length)
        if op.fn == "select":
            self._unknown(op.result, tuple(self.polys[arg] for arg in op.args[1:]))
            return self.polys[op.result]
        if not all(arg in self.polys for arg in op.args):
            return None
        args = [self.polys[arg] for arg in op.args]
        if (moves := self.axes.moves(op)) is not None:
            return self.atoms.move_axes(args[0], moves)
        if op.fn and op.fn in _RING:
            return _RING[op.fn](*args)
        if op.fn == "shl" and args[1].constant in range(31):
            return args[0] * (1 << (args[1].constant or 0))
        if op.fn == "idiv" and (exact := args[0].exact(args[1])) is not None:
            return exact
        return (
            self.derived(op.name, *args) if op.fn in ("idiv", "rem", "min", "max", "and") else None
        )

    def _condition(self, op: Op) -> Condition:
        if isinstance(op, ir.Constant):
            known = self.bindings.resolve(op.expr)
            if static.is_number(known):
                return () if known else (Poly.number(-1),)
            return (*self.atoms.facts_of(known), None)
        if op.fn == "and":
            return self.conditions[op.args[0]] + self.conditions[op.args[1]]
        if (moves := self.axes.moves(op)) is not None:
            parts = self.conditions[op.args[0]]
            return tuple(None if p is None else self.atoms.move_axes(p, moves) for p in parts)
        if op.fn == "not":
            return _negated(self.conditions[op.args[0]])
        if op.fn in ("lt", "le", "gt", "ge", "eq") and op.args[0] in self.polys:
            return tuple(comparison_facts(op.name, *(self.polys[arg] for arg in op.args)))
        return (None,)

    def sides(self, op: ir.If, facts: Inequalities) -> tuple[Condition, Condition]:
        """Return what else holds in each side of a branch, around which `facts` hold."""
        test = self.conditions[op.test]
        return test, _negated(test)

    def _branch(self, op: ir.If, facts: Inequalities) -> None:
        for block, parts in zip(op.blocks, self.sides(op, facts), strict=True):
            self._block(block, (*facts, *(part for part in parts if part is not None)))
        for i, result in enumerate(op.results):
            known = result.dtype in INDEX_TYPES
            self._unknown(result, tuple(self.polys[v] for v in op.sources(i) if known))

    def _loop(self, op: ir.Loop, facts: Inequalities) -> None:
        """Analyse a loop. A carry that grows by a fixed amount becomes `init + count * amount`."""
        (body,) = op.blocks
        low, high = (self.polys[arg] for arg in op.args[:2])
        steps: dict[Value, Poly] = {}
        carries = list(zip(body.params[1:], op.args[2:], body.yields, op.results, strict=True))
        while True:
            age = len(self.atoms)
            index, atom = self.atoms.intern(next(self._keys), Atom("loop"))
            assert atom
            atom.facts = [index - low, high - 1 - index]
            atom.loaded = any(self.atoms[a].loaded for a in low.atoms | high.atoms)
            self.polys[body.params[0]] = index
            for param, init, _, _ in carries:
                if param in steps:
                    self.polys[param] = self.polys[init] + (index - low) * steps[param]
                else:
                    self._unknown(param)
            self._block(body, facts)
            found = {
                param: self.polys[last] - self.polys[param]
                for param, _, last, _ in carries
                if param in self.polys and param not in steps
            }
            found = {p: step for p, step in found.items() if self._is_invariant(step, age)}
            if not found:
                break
            steps |= found
        self.closed |= steps.keys()
        for param, init, _, result in carries:
            if param in steps:
                trips = high - low
                trips = (
                    trips if self.atoms.prover.holds(trips) else self.derived("max", trips, ZERO)
                )
                self.polys[result] = self.polys[init] + trips * steps[param]
            else:
                self._unknown(result)

    def is_invariant(self, poly: Poly, loop: ir.Loop) -> bool:
        (index,) = self.polys[loop.counter].atoms
        return self._is_invariant(poly, self.atoms.age(index))

    def _is_invariant(self, poly: Poly, age: int) -> bool:
        def invariant(number: int) -> bool:
            atom = self.atoms[number]
            if atom.kind == "derived":
                return all(self._is_invariant(operand, age) for operand in atom.operands)
            fixed = atom.kind in ("static", "program", "iota")
            return fixed or self.atoms.age(atom.origin or number) < age

        return all(map(invariant, poly.atoms))


def _negated(condition: Condition) -> Condition:
    if len(condition) == 1 and condition[0] is not None:
        return (-condition[0] - 1,)
    return (None,)


_RING = {**RING, "cast": lambda a: a}
