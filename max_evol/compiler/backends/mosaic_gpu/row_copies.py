"""Lowers the load of a matrix whose rows lie anywhere to `cp.async`, into a buffer as TMA's."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.poly import Poly
from max_evol.compiler.backends.mosaic_gpu import edges
from max_evol.compiler.backends.mosaic_gpu.adjacency import adjacency, adjacent_lanes
from max_evol.compiler.backends.mosaic_gpu.ops import TileIn
from max_evol.compiler.backends.mosaic_gpu.smem import COPY_BYTES
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.backends.mosaic_gpu.tma_loads import finish_load
from max_evol.compiler.ir import Value, dtypes
from max_evol.compiler.memory.refs import Access


def rows_obstacle(kernel: GpuKernel, access: Access) -> str | None:
    op, ref, axes = access.op, access.ref, kernel.indexing.axes
    if ref not in kernel.flat or ref.written:
        return "it copies from a flat array that the kernel only reads"
    found = adjacent_lanes(kernel, access)
    if not (found and len(axes(op.offset)) == len(axes(op.result)) == 2):
        return "it is no matrix with rows of adjacent elements"
    if not any(map(kernel.indexing.atoms.is_tile, (access.offset - found[0]).atoms)):
        return "all of its rows are the same"
    if ref.arg.dtype == "bool" or dtypes.BITS[ref.arg.dtype] == 64:
        return f"shared memory holds no tiles of {ref.arg.dtype}"
    if None in _column_limits(kernel, op, *found):
        return "its mask does more than drop rows and cut them short"
    return None


def load_rows(kernel: GpuKernel, access: Access) -> None:
    builder, op, ref = kernel.builder, access.op, access.ref
    found, size = adjacent_lanes(kernel, access), dtypes.size(ref.arg.dtype)
    runs = adjacency(kernel, access, COPY_BYTES // size, mask=None)
    assert found and runs
    lane, along = found
    (down,) = (axis for axis in kernel.indexing.axes(op.offset) if axis != along)
    shape = op.offset.shape[down], op.offset.shape[along]
    starts = builder.value(access.offset - lane)
    side = tuple(
        n if axis == down else 1 for axis, n in enumerate(op.offset.shape, -len(op.offset.shape))
    )
    for test in _tests(kernel, op.mask):
        if along not in kernel.indexing.axes(test):
            starts = builder.select(test, starts, builder.constant(-1, starts.dtype), side)
    limits = [builder.value(n) for n in _column_limits(kernel, op, *found) if n is not None]
    limit = functools.reduce(
        functools.partial(builder.binary, "min"), limits, builder.constant(shape[1])
    )
    copy = TileIn(
        [starts, limit],
        buffer=kernel.buffer(op.parameter, ref.arg.dtype, list(shape)),
        dims=[],
        rows=replace(runs, multiples=(*runs.multiples, shape[1])),
        **edges.flat_place(access),
    )
    tile = builder.move_axes(builder.add(copy, ref.arg.dtype, shape), (-2, -1), (down, along))
    finish_load(kernel, op, tile, bool(op.mask) and ir.constant_of(op.args[2], kernel.defs) != 0)


def _tests(kernel: GpuKernel, mask: Value | None) -> Iterator[Value]:
    """Yield the tests that must all hold for a lane to be live."""
    if mask is None:
        return
    op = kernel.defs.get(mask)
    if op and (op.fn == "and" or isinstance(op, ir.Broadcast)):
        for arg in op.args:
            yield from _tests(kernel, arg)
    else:
        yield mask


def _column_limits(
    kernel: GpuKernel, op: ir.FlatAccess, lane: Poly, along: int
) -> Iterator[Poly | None]:
    """Yield where each test on the columns ends a row, or None if it is no such test."""
    indexing = kernel.indexing
    for test in (test for test in _tests(kernel, op.mask) if along in indexing.axes(test)):
        for part in indexing.conditions[test]:
            if part is not None and indexing.atoms.prover.holds(part, indexing.facts(op)):
                continue
            limit = None if part is None else part + lane + 1
            is_scalar = limit is not None and not any(map(indexing.atoms.is_tile, limit.atoms))
            yield limit if is_scalar else None
