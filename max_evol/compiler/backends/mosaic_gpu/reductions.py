"""Builds reductions in registers, and finds the layouts in which they leave their results."""

from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu.layout_assigner import LayoutAssigner
from max_evol.compiler.backends.mosaic_gpu.ops import Iota
from max_evol.compiler.backends.mosaic_gpu.register_layout import SCALAR, LayoutKind, RegisterLayout
from max_evol.compiler.backends.mosaic_gpu.vector_lengths import neutral
from max_evol.compiler.ir import Value
from max_evol.compiler.refusals import RefusedError


def reduce(assigner: LayoutAssigner, op: ir.Reduce, layout: RegisterLayout) -> Value:
    (tile,), axes = op.args, assigner.axes(op.args[0])
    gone = tuple(axis for axis in axes if assigner.axes.follow(op, 0, axis) is None)
    if len(axes) > 2:
        raise RefusedError("the Mosaic GPU target reduces tiles of two axes at most", op.line)
    back = {assigner.axes.follow(op, 0, axis): axis for axis in axes}
    if not gone:
        return assigner.get(tile, layout.through(back.get))
    if layout.kind != "row" and assigner.kernel.options.computing > 1:
        message = "two warpgroups would reduce across their warps through one scratch buffer"
        raise RefusedError(message, op.line, "illegal_tile")
    if layout == SCALAR:
        source = assigner.entire(
            tile, axes, "matrix" if len(axes) == 2 else natural_kind(assigner, tile)
        )
        steps = list(reversed(range(len(axes))))
    else:
        other = assigner.entire(tile, gone, "column" if layout.kind == "row" else "row")
        own = layout.through(back.get)
        first, second = (own, other) if layout.kind == "row" else (other, own)
        source = RegisterLayout(
            "matrix", first.axes + second.axes, first.sizes + second.sizes, first.split
        )
        steps = [int(layout.kind == "row")]
    value = assigner.full(tile, source)
    if source.split and layout.kind != "row" and source.sizes[0] != tile.shape[source.axes[0] or 0]:
        value = _without_padding(assigner, op, value, source)
    for axis in steps:
        shape = value.shape[:axis] + value.shape[axis + 1 :]
        step = replace(op.on([value]), axis=axis, keep=False)
        value = assigner.builder.add(step, value.dtype, shape)
    return value


def _without_padding(
    assigner: LayoutAssigner, op: ir.Reduce, value: Value, layout: RegisterLayout
) -> Value:
    """Keeps the rows that were added to a short tile out of a reduction."""
    builder, (tile,) = assigner.builder, op.args
    assert layout.axes[0] is not None
    row = builder.add(Iota(axis=0, layout=layout.kind), "int32", layout.sizes)
    real = builder.binary("lt", row, tile.shape[layout.axes[0]])
    padding = builder.constant(neutral(op), tile.dtype)
    return builder.select(real, value, padding, value.shape)


def natural_kind(assigner: LayoutAssigner, value: Value) -> LayoutKind:
    """Return the layout in which the reductions behind a vector leave it."""
    if not assigner.kernel.has_matrices:
        return "strided"
    pending, seen = [value], set()
    while pending:
        if (value := pending.pop()) in seen or len(assigner.axes(value)) != 1:
            continue
        seen.add(value)
        if (op := assigner.defs.get(value)) is None:
            continue
        if isinstance(op, ir.Reduce):
            first = assigner.axes(op.args[0])[0]
            return "column" if assigner.axes.follow(op, 0, first) is None else "row"
        pending += (
            op.sources(op.results.index(value)) if isinstance(op, ir.ControlFlow) else op.args
        )
    return "row"
