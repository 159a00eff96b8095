"""Finds the runs of an access's lanes that one instruction can move."""

from dataclasses import dataclass

from max_evol.compiler import ir
from max_evol.compiler.analysis.poly import ONE, ZERO, Poly
from max_evol.compiler.ir import Value, static
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.memory.refs import Access
from max_evol.compiler.passes.state import KernelLowering


@dataclass(frozen=True)
class Adjacency:
    """The tile axis along which an access's lanes are neighbours in memory."""

    axis: int  # from the right
    # Neighbours are aligned, and masked alike, in runs of any length that divides all of these.
    multiples: tuple[Expr, ...]

    def __str__(self) -> str:
        return f"axis {self.axis}" + "".join(f" by {static.code(n)}" for n in self.multiples)


def adjacent_lanes(kernel: KernelLowering, access: Access) -> tuple[Poly, int] | None:
    """Return the lane number in which the offset counts in ones, and its axis."""
    atoms, offset = kernel.indexing.atoms, access.offset
    for number in sorted(offset.atoms):
        lane = Poly.atom(number)
        if atoms[number].kind == "iota" and offset.divmod(lane)[0] == ONE:
            (axis,) = atoms[number].axes
            if not any(axis in atoms[atom].axes for atom in (offset - lane).atoms):
                return lane, axis
    return None


def adjacency(
    kernel: KernelLowering, access: Access, longest: int, mask: Value | None
) -> Adjacency | None:
    """Find what the runs of an access depend on, if a thread holds so many neighbours."""
    if not (found := adjacent_lanes(kernel, access)):
        return None
    atoms, (lane, axis) = kernel.indexing.atoms, found
    starts = [access.offset - lane, *_mask_edges(kernel, mask, lane, axis)]
    terms = (term for start in starts for term in start.terms)
    factors = dict.fromkeys(Poly(((tuple(filter(atoms.is_static, m)), abs(n)),)) for m, n in terms)
    # The helper cuts a run to the tile's length, and to a thread's neighbours.
    known = (*atoms[max(lane.atoms)].operands, Poly.number(longest), *factors)
    needed = (f for f in factors if not any(o != f and f.exact(o) for o in known))
    multiples = (f for f in needed if f not in known[:2])
    return Adjacency(axis, tuple(map(kernel.builder.expr, multiples)))


def flat_offsets(kernel: KernelLowering, op: ir.FlatAccess) -> Value:
    """Return the source's own offsets, from the start of the whole array."""
    indexing, builder = kernel.indexing, kernel.builder
    base = indexing.atoms.of_expr(indexing.bindings.offsets[op.parameter])
    return builder.binary("add", op.offset, builder.value(base)) if base else op.offset


def _mask_edges(kernel: KernelLowering, mask: Value | None, lane: Poly, axis: int) -> list[Poly]:
    """Return the lanes at which a mask may change along an axis. ONE stands for anywhere."""
    atoms = kernel.indexing.atoms
    if mask is None or axis not in kernel.indexing.axes(mask):
        return []
    op = kernel.defs.get(mask)
    if op and (op.fn in ("and", "or", "not") or isinstance(op, ir.Broadcast)):
        return [edge for arg in op.args for edge in _mask_edges(kernel, arg, lane, axis)]
    edges = []
    for part in kernel.indexing.conditions[mask]:
        slope, rest = part.divmod(lane) if part is not None else (ZERO, None)
        if rest is None or any(axis in atoms[atom].axes for atom in rest.atoms):
            return [ONE]
        if slope:
            edges.append({1: rest, -1: rest + 1}.get(slope.constant or 0, ONE))
    return edges
