"""Requires what the copy engine needs of each tile's start and length."""

from max_evol.compiler import ir
from max_evol.compiler.analysis.poly import Poly
from max_evol.compiler.backends.mosaic_gpu.ops import TileIn, TileOut
from max_evol.compiler.backends.mosaic_gpu.smem import COPY_BYTES, TILE_ROWS
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.ir import dtypes
from max_evol.compiler.ir.static import Expr, call
from max_evol.compiler.memory.access_patterns import Dim
from max_evol.compiler.memory.refs import Access
from max_evol.compiler.refusals import RefusedError

_LEAST_SWIZZLE_BYTES = 32
_WARP_ROWS = 16


def align_copies(kernel: GpuKernel) -> None:
    """Note each copy's requirements."""
    for op in ir.walk(kernel.body):
        if isinstance(op, TileIn | TileOut) and len(op.buffer.shape) == 2:
            least = _LEAST_SWIZZLE_BYTES // dtypes.size(op.buffer.dtype)
            wide = call("ge", op.buffer.shape[1], least)
            kernel.require(wide, "a tile's row has 32 bytes or more", op.line)
        if isinstance(op, TileIn) and op.rows:
            kernel.require_multiple(
                op.buffer.shape[0], _WARP_ROWS, "a warp copies 16 rows", op.line
            )
        elif isinstance(op, TileIn | TileOut):
            _align(kernel, op)


def starts_anywhere(kernel: GpuKernel, access: Access) -> bool:
    """Whether, in some traced call, a tile may start where no copy by TMA can."""
    dims = [dim for dim in access.dims if dim.lanes]
    steps = TILE_ROWS, COPY_BYTES // dtypes.size(access.ref.arg.dtype)
    return any(
        value % step
        for dim, step in zip(dims[::-1], steps[::-1], strict=False)
        for term in dim.start.each()
        if (factor := _static_factor(kernel, term, dim.length)) is not None
        for value in kernel.indexing.examples(factor)
    )


def _align(kernel: GpuKernel, op: TileIn | TileOut) -> None:
    buffer = op.buffer
    places = [d for d, dim in enumerate(op.dims) if dim.lanes]
    size = dtypes.size(buffer.dtype)
    steps: list[Expr] = [COPY_BYTES // size]
    if len(places) == 2:
        steps = [TILE_ROWS, buffer.width()]
    elif isinstance(op, TileOut):
        _check_row_end(kernel, op, op.dims[-1])
    for d, step, length in zip(places, steps, op.extents, strict=True):
        is_columns = len(places) == 2 and d == places[-1]
        if not is_columns:
            kernel.require_multiple(length, step, "copies move whole rows of a tile", op.line)
        _check_start(kernel, op, op.dims[d], step)


def _check_start(kernel: GpuKernel, op: ir.RefAccess, dim: Dim, step: Expr) -> None:
    for term in dim.start.each():
        if (factor := _static_factor(kernel, term, dim.length)) is not None:
            name = kernel.refs[op.ref].name
            reason = f"a tile of `{name}` has an aligned start"
            kernel.require_multiple(
                kernel.builder.expr(factor), step, reason, op.line, checked_by_port=True
            )


def _static_factor(kernel: GpuKernel, term: Poly, length: Poly) -> Poly | None:
    """Return a term's static factor, or None if it is a multiple of the tile's own length."""
    if term.exact(length) is not None:
        return None
    atoms = kernel.indexing.atoms
    ((monomial, number),) = term.terms
    for cases in (atoms[atom].cases for atom in monomial):
        if cases and all(case.exact(length) is not None for case in cases):
            return None
    return Poly(((tuple(filter(atoms.is_static, monomial)), abs(number)),))


def _check_row_end(kernel: GpuKernel, op: TileOut, dim: Dim) -> None:
    """Refuse a row whose starts do not keep in step: its last copy needs a static length."""
    moving, fixed = dim.start.split(lambda atom: not kernel.indexing.atoms.is_static(atom))
    op.phase = kernel.builder.expr(fixed)
    if moving and moving.exact(dim.length) is None and op.masked:
        message = "a masked row is stored from a start that is no multiple of its length"
        raise RefusedError(message, op.line)
