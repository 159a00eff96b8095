"""Places a tile in its array, and finds where it meets the edges, at which a copy stops itself."""

import typing

from max_evol.compiler import ir
from max_evol.compiler.analysis.poly import Poly
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.ir import Value
from max_evol.compiler.ir.static import Expr, call
from max_evol.compiler.memory.refs import Access, Ref


def starts(kernel: GpuKernel, access: Access) -> list[Value]:
    return [kernel.builder.value(dim.start) for dim in access.dims]


class _Place(typing.TypedDict):
    parameter: str
    ref: int
    index: tuple[ir.IndexKind, ...]
    mutable: bool


def place(access: Access) -> _Place:
    """Return the attributes of the `RefAccess` that stands for an access."""
    return _Place(
        parameter=access.op.parameter,
        ref=access.ref.number,
        index=tuple("slice" if dim.lanes else "point" for dim in access.dims),
        mutable=access.ref.written,
    )


def flat_place(access: Access) -> _Place:
    """Return the attributes of one that takes a tile of offsets into a flat array."""
    return {**place(access), "index": ("array",)}


def sizes(kernel: GpuKernel, ref: Ref) -> list[Poly]:
    atoms = kernel.indexing.atoms
    return [atoms.of_expr(size) for size in ref.sizes(atoms, from_array=False)]


def beyond(kernel: GpuKernel, access: Access) -> list[Poly | None]:
    """Return the parts of the mask that say more than that a lane is inside the array."""
    mask, rest = access.op.mask, []
    dims = zip(access.dims, sizes(kernel, access.ref), strict=True)
    limits = [(size - 1 - dim.start - dim.lanes, size) for dim, size in dims if dim.lanes]
    for part in kernel.indexing.conditions[mask] if mask else ():
        if part is None or not (
            kernel.indexing.atoms.prover.holds(part, kernel.indexing.facts(access.op))
            or any(_is_edge(kernel, part - edge, size) for edge, size in limits)
        ):
            rest.append(part)
    return rest


def _is_edge(kernel: GpuKernel, excess: Poly, size: Poly) -> bool:
    """Whether a bound is the array's edge. Sizes equal in every traced call are required to be."""
    if not all(map(kernel.indexing.atoms.is_static, excess.atoms)):
        return False
    if excess and set(kernel.indexing.examples(excess)) == {0}:
        same = call("eq", kernel.builder.expr(size + excess), kernel.builder.expr(size))
        kernel.require(same, "a mask ends where its array does")
        return True
    return not excess


def tile_shape(access: Access) -> tuple[list[int], list[Expr]]:
    """Return the tile's axis in each sliced dimension, and its lengths along those."""
    axes = [dim.axis for dim in access.dims if dim.axis is not None]
    return axes, [access.op.args[0].shape[axis] for axis in axes]
