"""Proves that a program's accesses never meet its own earlier ones."""

from collections.abc import Collection, Iterator, Sequence

from max_evol.compiler import ir
from max_evol.compiler.analysis.atoms import Atom
from max_evol.compiler.analysis.indexing import Indexing
from max_evol.compiler.analysis.poly import Poly
from max_evol.compiler.ir import Block, Op

# The operations around an access, outermost first, each with the number of the block that holds it.
type _Nest = tuple[tuple[Op, int], ...]


def loads_see_no_store(body: Block, indexing: Indexing, parameters: Collection[str]) -> bool:
    """Return whether every load through these parameters may read the array as it was at launch.

    Programs that do not synchronise cannot count on each other's stores, so only a program's own
    matter. A kernel with an atomic, a volatile load or a `while` may synchronise.
    """
    if _may_synchronise(body):
        return False
    return all(is_clear for _, is_clear in _clear_of_conflicts(body, indexing, parameters, ir.Load))


def independent_accesses(
    body: Block, indexing: Indexing, parameters: Collection[str]
) -> set[ir.FlatAccess]:
    """Return the accesses through these parameters that no earlier one conflicts with.

    Two conflict if they may share an address, and one of them writes.
    """
    if _may_synchronise(body):
        return set()
    clear = _clear_of_conflicts(body, indexing, parameters, ir.FlatAccess)
    return {op for op, is_clear in clear if is_clear}


def _clear_of_conflicts(
    body: Block, indexing: Indexing, parameters: Collection[str], kind: type[ir.FlatAccess]
) -> Iterator[tuple[ir.FlatAccess, bool]]:
    """Yield each access of a kind, and whether it is proved that no earlier one conflicts."""
    nests = {op: nest for op, nest in _accesses(body, ()) if op.parameter in parameters}
    order = {op: position for position, op in enumerate(nests)}
    for op in (op for op in nests if isinstance(op, kind)):
        apart = (
            _never_meets(indexing, op, nests[op], other, nests[other], order[other] < order[op])
            for other in nests
            if op.stored or other.stored
        )
        yield op, all(apart)


def _may_synchronise(body: Block) -> bool:
    volatile = any(load.hints.volatile for load in ir.find(body, ir.Load))
    return volatile or any(isinstance(op, ir.Atomic | ir.While) for op in ir.walk(body))


def _accesses(block: Block, nest: _Nest) -> Iterator[tuple[ir.FlatAccess, _Nest]]:
    for op in block.ops:
        if isinstance(op, ir.FlatAccess):
            yield op, nest
        for side, inner in enumerate(op.blocks):
            yield from _accesses(inner, (*nest, (op, side)))


def _never_meets(
    indexing: Indexing,
    second: ir.FlatAccess,
    around_second: _Nest,
    first: ir.FlatAccess,
    around_first: _Nest,
    in_order: bool,
) -> bool:
    """Check each way in which the first access can run before the second."""
    sides = dict(around_second)
    loops = [op for op, _ in around_first if isinstance(op, ir.Loop)]
    shared = [loop for loop in loops if loop in sides]
    exclusive = any(sides.get(op, side) != side for op, side in around_first)
    earlier: list[tuple[int, ir.Loop | None]] = list(enumerate(shared))
    earlier += [(len(shared), None)] if in_order and not exclusive else []
    return all(
        _apart(indexing, second, first, shared[:same], loops[same:], before)
        for same, before in earlier
    )


def _apart(
    indexing: Indexing,
    second: ir.FlatAccess,
    first: ir.FlatAccess,
    same: Sequence[ir.Loop],
    free: Sequence[ir.Loop],
    before: ir.Loop | None,
) -> bool:
    """Prove that no address is shared, in the same iteration of some loops and any of the others.

    In the loop `before`, the first access's iteration is an earlier one than the second's.
    """
    atoms, polys = indexing.atoms, indexing.polys

    def address(op: ir.FlatAccess) -> Poly:
        return polys[op.offset] + atoms.of_expr(indexing.bindings.offsets[op.parameter])

    place, facts = address(first), list(indexing.facts(first, first.mask))
    lanes = {a for poly in (place, *facts) for a in poly.atoms if atoms[a].kind == "iota"}
    own = [*(a for loop in free for a in polys[loop.counter].atoms), *sorted(lanes)]
    copies = {atom: atoms.intern(object(), Atom("opaque"))[0] for atom in own}
    followed = {*own, *(atom for loop in same for atom in polys[loop.counter].atoms)}

    def is_followed(poly: Poly) -> bool:
        return all(a in followed or atoms.is_static(a) or atoms[a].from_grid for a in poly.atoms)

    if not is_followed(place):
        return False
    facts += [fact for atom in own for fact in atoms[atom].facts]
    given = [fact.substitute(copies) for fact in facts if is_followed(fact)]
    if before:
        counter = polys[before.counter]
        given.insert(0, counter - 1 - counter.substitute(copies))
    given += indexing.facts(second, second.mask)
    distance = address(second) - place.substitute(copies)
    return any(atoms.prover.holds(goal - 1, given) for goal in (distance, -distance))
