"""Recovers a shaped ref for each buffer, and an index per dimension for each access.

Any split of an offset over dimensions adds up to the same address. A split is kept only where each
inner index provably stays inside its dimension. Otherwise that dimension joins the one before it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from max_evol.compiler import ir
from max_evol.compiler.analysis import poly as polys
from max_evol.compiler.analysis.atoms import Atoms
from max_evol.compiler.analysis.indexing import Indexing, Inequalities
from max_evol.compiler.analysis.poly import ONE, ZERO, Poly
from max_evol.compiler.ir import Block, static
from max_evol.compiler.ir.program import Launch, TensorArg
from max_evol.compiler.ir.static import Expr, Sym
from max_evol.compiler.memory.access_patterns import Dim, Pattern, classify, is_box

type Addressing = Literal[
    "flat",  # one dimension
    "proved",  # nothing is taken on trust
    "carrying",  # the same, and a tile that a table picks past its dimension moves to the next row
    "trusting",  # the same, but a load keeps its blocks, and lists in `trusted` what that needs
]


@dataclass(eq=False)
class Access:
    """A load, a store or an atomic, with its offset split over the dimensions of its ref."""

    op: ir.FlatAccess
    ref: "Ref" = field(repr=False)
    offset: Poly
    facts: Inequalities  # what holds in its live lanes
    dims: list[Dim] = field(default_factory=list)
    pattern: Pattern = Pattern.ELEMENTS
    trusted: list[Poly] = field(default_factory=list)  # each is taken to be at least zero

    @property
    def is_box(self) -> bool:
        return is_box(self.dims)

    @property
    def is_load(self) -> bool:
        return isinstance(self.op, ir.Load)


@dataclass(eq=False)
class Ref:
    """An array as the port's kernel sees it: shaped, where the source had a pointer."""

    number: int
    parameters: list[str]  # those that point into the buffer
    arg: TensorArg
    written: bool
    accesses: list[Access] = field(default_factory=list)
    shape: list[Poly | None] = field(default_factory=list)  # None is -1, in front
    guards: list[Expr] = field(default_factory=list)  # over the host's symbols

    @property
    def name(self) -> str:
        return self.parameters[0]

    @property
    def is_wide(self) -> bool:
        """Whether the source took care to address it in 64 bits."""
        return any(access.op.offset.dtype == "int64" for access in self.accesses)

    def keeps_shape(self, atoms: Atoms) -> bool:
        """Whether it has the shape of the host's array."""
        return self.shape == [atoms.of_expr(size) for size in self.arg.buffer_shape]

    def sizes(self, atoms: Atoms, *, from_array: bool) -> list[Expr]:
        """Return its shape over the host's symbols.

        A first size that they do not give is what is left of the array's. With `from_array`, that
        is read from the host's variable.
        """
        if self.keeps_shape(atoms):
            return list(self.arg.buffer_shape)
        inner = [atoms.to_expr(size) for size in self.shape[1:] if size is not None]
        if self.shape[0] is not None:
            return [atoms.to_expr(self.shape[0]), *inner]
        total = static.product(self.arg.buffer_shape)
        total = Sym(f"{self.arg.buffer}.size") if from_array else total
        return [static.call("floordiv", total, static.product(inner)), *inner]


def recover_refs(
    launch: Launch, body: Block, indexing: Indexing, addressing: Addressing
) -> list[Ref]:
    """Return the kernel's refs, each with its accesses and their patterns.

    Parameters that share a written buffer share a ref, so that each sees the other's writes.
    """
    tensors = {name: arg for name, arg in launch.args.items() if isinstance(arg, TensorArg)}
    written = {tensors[name].buffer for name in launch.kernel.writes}
    ops = ir.find(body, ir.FlatAccess)
    refs: dict[tuple[str, str], Ref] = {}
    for name, arg in tensors.items():
        base = indexing.atoms.of_expr(arg.offset)
        if own := [op for op in ops if op.parameter == name]:
            shared = arg.buffer in written
            key = arg.buffer, "" if shared else name
            ref = refs.setdefault(key, Ref(len(refs), [], arg, shared))
            ref.parameters.append(name)
            ref.accesses += [
                Access(op, ref, indexing.polys[op.offset] + base, indexing.facts(op, op.mask))
                for op in own
            ]
    for ref in refs.values():
        shape_ref(ref, indexing, addressing)
    return list(refs.values())


def shape_ref(ref: Ref, indexing: Indexing, addressing: Addressing) -> None:
    """Choose a ref's shape, and with it the pattern of each access."""
    _Shaper(ref, indexing, addressing).choose()
    for access in ref.accesses:
        access.pattern = classify(access.offset, access.dims, indexing.atoms)


class _Shaper:
    """Chooses the shape of one ref, and splits each of its offsets over that shape."""

    def __init__(self, ref: Ref, indexing: Indexing, addressing: Addressing) -> None:
        self._ref = ref
        self._indexing, self._atoms = indexing, indexing.atoms
        self._addressing = addressing
        self._values = indexing.examples
        self._sizes = [self._atoms.of_expr(size) for size in ref.arg.buffer_shape]
        self._total = polys.product(self._sizes)
        self._own = [polys.product(self._sizes[i:]) for i in range(1, len(self._sizes))]

    def choose(self) -> None:
        for access in self._ref.accesses if self._addressing != "flat" else ():
            joined = self._simplified(access.offset)
            if any(map(self._atoms.is_tile, access.offset.atoms - joined.atoms)):
                access.offset = joined  # lanes that were cut into rows and columns in vain
        options: list[list[Poly]] = [[]]
        if self._addressing != "flat":
            usual = [*self._own, *self._look_alikes()]
            options = [usual, [*self._lane_strides(), *usual]]
        best: tuple[int, list[Poly], list[Expr]] | None = None
        for candidates in options:
            strides, guards = self._merge_unproved(self._chain(candidates))
            regular = sum(access.is_box for access in self._ref.accesses)
            if best is None or regular > best[0]:
                best = regular, strides, guards
            if regular == len(self._ref.accesses):
                break
        assert best
        _, strides, self._ref.guards = best
        (self._merge_unproved if self._addressing == "trusting" else self._split)(strides)
        self._ref.shape = [self._total.exact(strides[0]), *self._inner_sizes(strides)]

    def _inner_sizes(self, strides: Sequence[Poly]) -> list[Poly]:
        return [outer.exact(inner) or ONE for outer, inner in itertools.pairwise(strides)]

    def _coefficients(self) -> Iterator[tuple[tuple[int, ...], int, bool]]:
        """Yield each run-time term's static atoms and number, and whether it varies in the tile."""
        for access in self._ref.accesses:
            for monomial, number in access.offset.terms:
                fixed = tuple(filter(self._atoms.is_static, monomial))
                if fixed != monomial:
                    yield fixed, abs(number), any(map(self._atoms.is_tile, monomial))

    def _lane_strides(self) -> list[Poly]:
        return [Poly(((m, number),)) for m, number, in_tile in self._coefficients() if in_tile]

    def _look_alikes(self) -> Iterator[Poly]:
        """Yield strides that the kernel takes from another tensor, and match the buffer's own."""
        wanted = {self._values(stride) for stride in self._own}
        for monomial, number in dict.fromkeys(term[:2] for term in self._coefficients()):
            for count in range(len(monomial), -1, -1):
                for part, scale in itertools.product(
                    itertools.combinations(monomial, count), dict.fromkeys((1, number))
                ):
                    stride = Poly(((part, scale),))
                    if (values := self._values(stride)) in wanted:
                        wanted.remove(values)
                        yield stride

    def _chain(self, candidates: Sequence[Poly]) -> list[Poly]:
        """Return strides that each divide the one before, ending in 1."""
        chain = [ONE]
        for stride in candidates:
            if stride in chain or not self._is_used(stride) or not self._fits(stride):
                continue
            if all(stride.exact(other) or other.exact(stride) for other in chain):
                chain.insert(sum(bool(other.exact(stride)) for other in chain), stride)
        return chain

    def _is_used(self, stride: Poly) -> bool:
        return any(access.offset.divmod(stride)[0] for access in self._ref.accesses)

    def _fits(self, stride: Poly) -> bool:
        """Whether a stride divides the array in every traced call, and is not a tuned value."""
        if any(name.startswith("config.") for name in static.symbols(self._atoms.to_expr(stride))):
            return False
        totals, strides = self._values(self._total), self._values(stride)
        if not totals or not strides:
            return False
        return all(s > 0 and total % s == 0 for total, s in zip(totals, strides, strict=True))

    def _split(self, strides: Sequence[Poly]) -> list[Expr]:
        """Split each offset, and return what the host must check for that."""
        guards: list[Expr] = []
        for access in (ref := self._ref).accesses:
            rest, access.dims, access.trusted = access.offset, [], []
            for stride in strides:
                index, rest = rest.divmod(stride)
                access.dims.append(self._dim(self._simplified(index)))
            if self._addressing == "proved" and self._is_lone_element(access):
                self._carry(access, strides)
            elif self._addressing == "carrying" or (self._addressing == "trusting" and ref.written):
                guards += self._carry_tiles(access, strides)
        return guards

    def _carry_tiles(self, access: Access, strides: Sequence[Poly]) -> list[Expr]:
        """Move a tile that a table picks into the row that holds it, where tiles divide a row."""
        guards, atoms = [], self._atoms
        for d, size in reversed(list(enumerate(self._inner_sizes(strides), start=1))):
            outer, dim = access.dims[d - 1 : d + 1]
            number, index = dim.tile_number, dim.start + dim.lanes
            if outer.lanes or dim.axis is None or number is None:
                continue
            inside = (atoms.prover.holds(goal, access.facts) for goal in (index, size - 1 - index))
            if not any(map(self._is_from_memory, number.atoms)) or all(inside):
                continue
            pair = atoms.to_expr(size), atoms.to_expr(dim.length)
            if self._divides(dim.length, size):
                guards.append(static.call("eq", static.call("mod", *pair), 0))
                tiles = atoms.of_expr(static.call("floordiv", *pair))
                atoms.assume([tiles - 1])
                own = self._indexing.modulo(number, tiles)
                rows = self._indexing.derived("idiv", number - own, tiles)
                access.dims[d] = replace(dim, start=own * dim.length)
                access.dims[d - 1] = Dim(outer.start + rows, ZERO)
        return [guard for guard in guards if guard is not True]

    def _divides(self, length: Poly, size: Poly) -> bool:
        """Whether whole tiles fill a dimension in every traced call."""
        rest = static.call("mod", self._atoms.to_expr(size), self._atoms.to_expr(length))
        return set(self._values(self._atoms.of_expr(rest))) == {0}

    def _is_lone_element(self, access: Access) -> bool:
        """Whether it is one element, at an unbounded index, of an array that is else in tiles."""
        atoms = [self._atoms[atom] for atom in access.offset.atoms]
        tiled = (a for other in self._ref.accesses for a in other.offset.atoms)
        return (
            any(atom.loaded or atom.kind == "opaque" for atom in atoms)
            and not any(atom.axes for atom in atoms)
            and any(map(self._atoms.is_tile, tiled))
        )

    def _carry(self, access: Access, strides: Sequence[Poly]) -> None:
        """Moves what does not fit a dimension into the one before it, at run time."""
        dims, derived = access.dims, self._indexing.derived
        for d, size in reversed(list(enumerate(self._inner_sizes(strides), start=1))):
            index = dims[d].start
            goals = (index, size - 1 - index)
            if not all(self._atoms.prover.holds(goal, access.facts) for goal in goals):
                inside = self._indexing.modulo(index, size)
                dims[d] = Dim(inside, ZERO)
                dims[d - 1] = Dim(dims[d - 1].start + derived("idiv", index - inside, size), ZERO)

    def _simplified(self, index: Poly) -> Poly:
        """Rewrite `a // b * b + a % b` as `a`."""
        for number in index.atoms:
            atom = self._atoms[number]
            for other in index.atoms if atom.kind == "derived" and atom.op == "rem" else ():
                if self._atoms[other].op == "idiv" and self._atoms[other].operands == atom.operands:
                    whole, divisor = atom.operands
                    joined = index.substitute({number: whole - divisor * Poly.atom(other)})
                    if other not in joined.atoms:
                        return self._simplified(joined)
        return index

    def _dim(self, index: Poly) -> Dim:
        lanes, start = index.split(self._atoms.is_tile)
        for number in lanes.atoms:
            atom = self._atoms[number]
            if atom.kind == "iota" and lanes == Poly.atom(number):
                return Dim(start, lanes, atom.axes[0], atom.operands[0])
        return Dim(start, lanes)

    def _merge_unproved(self, strides: list[Poly]) -> tuple[list[Poly], list[Expr]]:
        guards = self._split(strides)
        for d, size in reversed(list(enumerate(self._inner_sizes(strides), start=1))):
            found = [
                self._prove(goal, access, d, size)
                for access in self._ref.accesses
                for index in [access.dims[d].start + access.dims[d].lanes]
                for goal in (index, size - 1 - index)
            ]
            if None in found:
                return self._merge_unproved([*strides[: d - 1], *strides[d:]])
            guards += [guard for guard in found if guard is not None and guard is not True]
        return strides, list(dict.fromkeys(guards))

    def _prove(self, goal: Poly, access: Access, d: int, size: Poly) -> Expr | None:
        """Return True, or a check on the host that every traced call passes, or None."""
        prover, facts = self._atoms.prover, access.facts
        index = access.dims[d].start + access.dims[d].lanes
        if prover.holds(goal, facts):
            return True
        loaded = [atom for atom in index.atoms if self._is_from_memory(atom)]
        if loaded:
            # A term that is scaled by a size may be a whole row's offset.
            plain = all(self._is_plain(term) for term in index.split(loaded.__contains__)[0].each())
            trusted = self._addressing == "trusting" and plain and self._loses_blocks(access, d)
            dim = access.dims[d]
            if trusted and dim.axis is not None and self._divides(dim.length, size):
                # A tile is then inside or outside as a whole.
                worst = ZERO if goal == index else dim.length - 1
                goal = goal.substitute({max(dim.lanes.atoms): worst})
            access.trusted += [goal] if trusted else []
            return True if trusted else None
        for condition in itertools.islice(prover.conditions(goal, facts, self._atoms.is_static), 8):
            values = self._values(condition)
            if values and min(values) >= 0:
                needed = Poly(tuple(term for term in condition.terms if term[1] < 0))
                left, right = map(self._atoms.to_expr, (condition - needed, ZERO - needed))
                return static.call("ge", left, right)
        return None

    def _loses_blocks(self, access: Access, d: int) -> bool:
        """Whether it reads whole blocks, or from them, only while dimension `d` is not merged."""
        dims, axes = access.dims, self._indexing.axes(access.op.offset)
        aligned = access.is_box and all(dim.tile_number is not None for dim in dims)
        by_row = len(dims) == 2 and axes == (dims[0].axis,)
        merges_tiles = bool(dims[d].lanes or dims[d - 1].lanes)
        return not self._ref.written and merges_tiles and (aligned or by_row)

    def _is_from_memory(self, number: int) -> bool:
        """Whether an atom is a table's entry. A choice between computed offsets is not."""
        atom = self._atoms[number]
        if atom.kind == "opaque" and atom.cases:
            return any(self._is_from_memory(inner) for case in atom.cases for inner in case.atoms)
        return atom.loaded

    def _is_plain(self, term: Poly) -> bool:
        fixed = [self._atoms[atom].expr for atom in term.atoms if self._atoms.is_static(atom)]
        return all(name.startswith("config.") for expr in fixed for name in static.symbols(expr))
