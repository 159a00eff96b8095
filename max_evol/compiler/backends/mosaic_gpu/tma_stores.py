"""Lowers stores and atomic sums: a tile to a copy out of shared memory, which takes no mask."""

import contextlib
from contextlib import AbstractContextManager

from max_evol.compiler import ir
from max_evol.compiler.analysis.poly import Poly
from max_evol.compiler.backends.mosaic_gpu import edges
from max_evol.compiler.backends.mosaic_gpu.ops import DrainStores, TileOut, TileStore
from max_evol.compiler.backends.mosaic_gpu.smem import COPY_BYTES
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.ir import Value, dtypes
from max_evol.compiler.ir.builder import IRBuilder
from max_evol.compiler.memory.refs import Access
from max_evol.compiler.refusals import RefusedError


def store_element(kernel: GpuKernel, access: Access) -> None:
    starts, value = edges.starts(kernel, access), _stored(kernel, access)
    with _guarded(kernel, access.op.mask):
        kernel.builder.append(ir.Write([*starts, value], **edges.place(access)))


def store_tile(kernel: GpuKernel, access: Access) -> None:
    op, adds = access.op, isinstance(access.op, ir.Atomic)
    store = TileStore(
        [*edges.starts(kernel, access), _stored(kernel, access)],
        dims=access.dims,
        masked=bool(op.mask),
        adds=adds,
        waits=kernel.orderings[access.ref].stores,
        **edges.place(access),
    )
    test = None if adds else op.mask
    if test and kernel.indexing.axes(test):
        scalar, end = split_mask(kernel, access) or ([], None)
        test = kernel.builder.test(scalar) if scalar else None
        if end:
            store.limit = kernel.builder.expr(end)
            step = COPY_BYTES // dtypes.size(access.ref.arg.dtype)
            kernel.require_multiple(
                store.limit, step, "a copy ends on 16 bytes", checked_by_port=True
            )
    with _guarded(kernel, test):
        kernel.builder.append(store)


def drain_stores(kernel: GpuKernel) -> None:
    """End the kernel with a wait, so that no buffer is freed while a copy still reads it."""
    if ir.find(kernel.body, TileOut):
        kernel.body.ops.append(DrainStores())


def _guarded(kernel: GpuKernel, test: Value | None) -> AbstractContextManager[None]:
    return kernel.builder.when(test) if test else contextlib.nullcontext()


def _stored(kernel: GpuKernel, access: Access) -> Value:
    """Return the value to write, with its axes in the array's order."""
    builder, op, (axes, _) = kernel.builder, access.op, edges.tile_shape(access)
    if set(axes) != set(kernel.indexing.axes(op.offset)):
        raise RefusedError("several lanes store to one element", op.line)
    value = _addend(builder, op) if isinstance(op, ir.Atomic) else op.args[1]
    if len(axes) != len(value.shape):
        value = builder.reshape(value, tuple(value.shape[axis] for axis in sorted(axes)))
    return value if axes == sorted(axes) else builder.transpose(value, (1, 0))


def _addend(builder: IRBuilder, op: ir.Atomic) -> Value:
    """Return what the copy engine is to add. A masked lane adds -0.0, which changes no number."""
    if op.mask is None:
        return builder.broadcast(op.stored, op.offset.shape)
    nothing = builder.constant(-0.0 if dtypes.is_float(op.result.dtype) else 0, op.result.dtype)
    return builder.select(op.mask, op.stored, nothing, op.offset.shape)


def split_mask(kernel: GpuKernel, access: Access) -> tuple[list[Poly], Poly | None] | None:
    """Return a mask's parts that hold for a whole tile or none of it, and where it ends a row.

    It is None if the mask says more than that.
    """
    last, scalar, atoms, end = access.dims[-1], [], kernel.indexing.atoms, None
    is_row = sum(bool(dim.lanes) for dim in access.dims) == 1
    for part in edges.beyond(kernel, access):
        limit = None if part is None else part + last.start + last.lanes + 1
        if part is not None and not any(map(atoms.is_tile, part.atoms)):
            scalar.append(part)
        elif limit and is_row and not end and all(map(atoms.is_static, limit.atoms)):
            end = limit
        else:
            return None
    return scalar, end
