"""Lowers loads: a tile to a copy into shared memory, and one element to a direct read.

A copy takes no mask. It fills with zeros, or stops, at the array's edge, which serves for a mask
that says the same. Any other mask is applied in registers.
"""

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu import edges
from max_evol.compiler.backends.mosaic_gpu.ops import TileIn
from max_evol.compiler.backends.mosaic_gpu.smem import COPY_BYTES
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.ir import Block, Op, Value, dtypes, static
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.memory.refs import Access
from max_evol.compiler.passes.mask_skipping import GuardedSelect, worst_cases
from max_evol.compiler.refusals import RefusedError


def load_tile(kernel: GpuKernel, access: Access) -> None:
    builder, indexing, op, ref = kernel.builder, kernel.indexing, access.op, access.ref
    holds, facts, last = indexing.atoms.prover.holds, indexing.facts(op), access.dims[-1]
    starts, (axes, shape) = edges.starts(kernel, access), edges.tile_shape(access)
    held = shape if len(axes) == 2 else [kernel.lengths.get(last.length, shape[0])]
    buffer = kernel.buffer(op.parameter, ref.arg.dtype, list(held))
    copy = TileIn(
        starts,
        buffer=buffer,
        dims=access.dims,
        in_turn=kernel.orderings[ref].loads,
        **edges.place(access),
    )
    tile = builder.add(copy, ref.arg.dtype, tuple(shape))
    if len(axes) == 1:
        copy.copied = _copied_length(kernel, access, shape[0])
    masked = False
    # Only a matrix is filled with zeros.
    if op.mask and ir.constant_of(op.args[2], kernel.defs) == 0 and len(axes) == 2:
        masked = bool(edges.beyond(kernel, access))
    elif op.mask:
        masked = not all(p is not None and holds(p, facts) for p in indexing.conditions[op.mask])
    finish_load(kernel, op, builder.move_axes(tile, range(-len(axes), 0), axes), masked)


def _copied_length(kernel: GpuKernel, access: Access, length: Expr) -> Expr | None:
    """Return how much of a row's buffer to fill, if not all of it."""
    fitted = kernel.fitted.get(access.dims[-1].length)
    if fitted is None:
        # Lanes that the source lacks may belong to another program.
        return length if access.ref.written else None
    step = COPY_BYTES // dtypes.size(access.ref.arg.dtype)
    return kernel.named_static(
        "COPIED", static.call("mul", static.call("cdiv", fitted, step), step)
    )


def load_element(kernel: GpuKernel, access: Access) -> None:
    builder, axes, op = kernel.builder, kernel.indexing.axes, access.op
    read, dtype = ir.Read(edges.starts(kernel, access), **edges.place(access)), op.result.dtype
    if op.mask is None:
        finish_load(kernel, op, builder.add(read, dtype), False)
        return
    if axes(op.mask) or axes(op.args[2]):
        raise RefusedError("one element is loaded under a mask that varies", op.line)
    then, value = Block(), builder.new(dtype, (), op.result)
    with builder.inside(then.ops):
        then.yields = [builder.add(read, dtype)]
    builder.append(ir.If([op.mask], [value], blocks=[then, Block(yields=op.args[2:])]))
    finish_load(kernel, op, value, False)


def finish_load(kernel: GpuKernel, op: ir.FlatAccess, value: Value, masked: bool) -> None:
    if value.shape != op.result.shape:
        value = kernel.builder.broadcast(value, op.result.shape)
    if masked:
        select(kernel, op, [op.args[1], value, op.args[2]])
    else:
        kernel.builder.append(ir.Broadcast([value], op.results))


def select(kernel: GpuKernel, op: Op, args: list[Value]) -> None:
    """Define `op`'s result as a choice, with a scalar test for an all-true mask if that can pay."""
    indexing, atoms = kernel.indexing, kernel.indexing.atoms
    lengths = {n: atoms.of_expr(kernel.on_host(kernel.lengths[n])) for n in kernel.fitted}
    worst = worst_cases(indexing, args[0], lengths) if args[0].shape else None
    new: Op = ir.Elementwise(args, op.results, function="select")
    if worst is not None and kernel.options.skip_masks:
        known = indexing.facts(op)
        unproved = [fact for fact in dict.fromkeys(worst) if not atoms.prover.holds(fact, known)]
        of_sizes = [fact for fact in unproved if all(map(atoms.is_static, fact.atoms))]
        # A tile on a causal diagonal would be tested at run time, and never pass.
        in_vain = any(max(indexing.examples(fact), default=0) < 0 for fact in of_sizes)
        if of_sizes == unproved or (kernel.has_matrices and not in_vain):
            new = GuardedSelect([*args, kernel.builder.test(unproved)], op.results)
    kernel.builder.append(new)
