"""Rebuilds a kernel so that each value has one explicit layout in registers."""

from typing import Any

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu import gathers, reductions, wgmma
from max_evol.compiler.backends.mosaic_gpu.layout_assigner import LayoutAssigner
from max_evol.compiler.backends.mosaic_gpu.ops import (
    Fetch,
    TileGather,
    TileIn,
    TileOut,
    TileScatter,
    TileStore,
)
from max_evol.compiler.backends.mosaic_gpu.register_layout import SCALAR, RegisterLayout
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.ir import Op, Value, static


def assign_layouts(kernel: GpuKernel) -> None:
    """Work back from the stores, and compute each value once in each layout that is asked of it.

        %x = tile_in x_ptr[%0:]                 %1 = tile_in x_ptr[%0:]
        %y = add %x, (expand %sums)      ->     %x = fetch (window %1) {layout=matrix}
                                                %y = add %x, (spread %sums {axis=0})

    That also splits a tile among warpgroups: a store asks for one share of the rows, and whatever
    mixes rows asks for all of them, so the split needs no other condition to be right.
    """
    assigner = LayoutAssigner(
        kernel,
        {
            ir.Reduce: reductions.reduce,
            ir.Dot: wgmma.dot,
            TileIn: _fetch,
            TileGather: gathers.gather,
        },
    )
    assigner.rebuild(_store)


def _fetch(assigner: LayoutAssigner, op: TileIn, layout: RegisterLayout) -> Value:
    fetch = Fetch([wgmma.window(assigner, op, layout)], layout=layout.kind)
    return assigner.builder.add(fetch, op.result.dtype, layout.sizes)


def _store(assigner: LayoutAssigner, op: Op) -> None:
    builder = assigner.builder
    new, layout = (
        gathers.scatter(assigner, op) if isinstance(op, TileScatter) else _whole(assigner, op)
    )
    if layout.split or assigner.kernel.options.computing == 1:
        builder.append(new)
    else:
        with builder.when(builder.binary("eq", assigner.warpgroup, 0)):
            builder.append(new)


def _whole(assigner: LayoutAssigner, op: Op) -> tuple[Op, RegisterLayout]:
    """Return the store of one element or of a whole tile, and the layout of its value."""
    (*starts, value), layout = op.args, SCALAR
    if axes := assigner.axes(value):
        kind = "matrix" if len(axes) == 2 else reductions.natural_kind(assigner, value)
        layout = assigner.whole(value, axes, kind, kind in ("matrix", "row"))
    new = op.on([*map(assigner.get, starts), assigner.full(value, layout)])
    return _with_buffer(assigner, new, value, layout) if isinstance(new, TileStore) else new, layout


def _with_buffer(
    assigner: LayoutAssigner, op: TileStore, value: Value, layout: RegisterLayout
) -> TileOut:
    """Give a store its buffer, its extents, and this warpgroup's place in the tile."""
    kernel, extents = assigner.kernel, [value.shape[axis] for axis in assigner.axes(value)]
    if start := assigner.first_row(layout):
        row = op.index.index("slice")
        op.args[row], extents[0] = (
            kernel.builder.binary("add", op.args[row], start),
            layout.sizes[0],
        )
    shape = list(layout.sizes)
    if layout.kind == "strided" and kernel.indexing.static(extents[0]) in kernel.fitted:
        extents = shape[:]
    buffer = kernel.buffer(op.parameter, value.dtype, shape)
    own = assigner.own_copy(buffer)
    if layout.kind == "matrix":  # it goes out a few columns at a time, through two slots
        columns = static.call("min", shape[1], kernel.tuned("store_columns"))
        shape[1] = kernel.named_static("CHUNK", columns)
        buffer.copies.append(
            static.call("min", 2, static.call("floordiv", layout.sizes[1], shape[1]))
        )
    attributes: dict[str, Any] = op.attributes
    return TileOut([*op.args, *own], buffer=buffer, extents=extents, **attributes)
