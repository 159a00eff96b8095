"""Lowers the other accesses of a flat array to predicated loads and stores, in wgmma's layouts."""

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu import edges
from max_evol.compiler.backends.mosaic_gpu.adjacency import adjacency, flat_offsets
from max_evol.compiler.backends.mosaic_gpu.layout_assigner import LayoutAssigner
from max_evol.compiler.backends.mosaic_gpu.ops import TileGather, TileScatter
from max_evol.compiler.backends.mosaic_gpu.reductions import natural_kind
from max_evol.compiler.backends.mosaic_gpu.register_layout import RegisterLayout
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.backends.mosaic_gpu.tma_loads import finish_load
from max_evol.compiler.ir import Value, dtypes
from max_evol.compiler.memory.refs import Access

PAIR = 2  # the neighbours that a thread holds in wgmma's layout


def lanes_obstacle(kernel: GpuKernel, access: Access) -> str | None:
    op, ref, axes = access.op, access.ref, kernel.indexing.axes
    dtype, spanned = ref.arg.dtype, {axis for arg in op.args for axis in axes(arg)}
    is_index = dtype == "int64" and access.is_load
    if dtype == "bool" or "float8" in dtype or (dtypes.BITS[dtype] == 64 and not is_index):
        return f"wgmma's layouts hold no lanes of {dtype}"
    if isinstance(op, ir.Atomic) or (access.is_load and ref.written):
        return f"`{ref.name}` is both read and written, and not in whole tiles"
    if len(spanned) > 2:
        return f"a tile of `{ref.name}` has more than two axes"
    if not access.is_load and spanned != set(axes(op.offset)):
        return "several lanes store to one element"
    return None


def lower_lanes(kernel: GpuKernel, access: Access) -> None:
    builder, op = kernel.builder, access.op
    shape = op.offset.shape if op.stored else op.result.shape
    offsets = builder.broadcast(flat_offsets(kernel, op), shape)
    if op.mask:
        offsets = builder.select(
            op.mask, offsets, builder.constant(-1, offsets.dtype), offsets.shape
        )
    runs = adjacency(kernel, access, PAIR, op.mask)
    if op.stored:
        builder.append(TileScatter([offsets, op.stored], runs=runs, **edges.flat_place(access)))
        return
    gather = TileGather([offsets], runs=runs, **edges.flat_place(access))
    masked = bool(op.mask) and ir.constant_of(op.args[2], kernel.defs) != 0
    finish_load(kernel, op, builder.add(gather, op.result.dtype, offsets.shape), masked)


def gather(assigner: LayoutAssigner, op: TileGather, layout: RegisterLayout) -> Value:
    new = op.on([assigner.offsets(op.args[0], layout)])
    new.hold_as(layout)
    return assigner.builder.add(new, op.result.dtype, layout.sizes)


def scatter(assigner: LayoutAssigner, op: TileScatter) -> tuple[TileScatter, RegisterLayout]:
    """Return the store in the layout that its value has, with neighbours side by side."""
    offsets, value = op.args
    axes = sorted(assigner.axes(offsets), key=lambda axis: bool(op.runs and axis == op.runs.axis))
    kind = "matrix" if len(axes) == 2 else natural_kind(assigner, value)
    layout = assigner.whole(offsets, tuple(axes), kind, kind != "column")
    stored = assigner.full(value, assigner.broadcasting(value, layout))
    new = op.on([assigner.offsets(offsets, layout), stored])
    new.hold_as(layout)
    return new, layout
