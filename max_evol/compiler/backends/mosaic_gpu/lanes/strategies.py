"""How a thread reaches its lanes: several neighbours in one instruction, or one at a time."""

from typing import Any

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu.adjacency import Adjacency, adjacency, flat_offsets
from max_evol.compiler.backends.mosaic_gpu.lanes.ops import LaneRead, LaneWrite
from max_evol.compiler.backends.mosaic_gpu.lanes.state import LaneKernel
from max_evol.compiler.ir import dtypes
from max_evol.compiler.memory.refs import Access
from max_evol.compiler.memory.strategies import Strategy


def _adjacency(kernel: LaneKernel, access: Access) -> Adjacency | None:
    return adjacency(kernel, access, kernel.vector, access.op.mask)


def _vector_obstacle(kernel: LaneKernel, access: Access) -> str | None:
    if isinstance(access.op, ir.Atomic):
        return "atomics take one element"
    found = _adjacency(kernel, access)
    if found is None:
        return "no axis of the tile runs along adjacent elements"
    return "its start or its mask may fall on any element" if 1 in found.multiples else None


def _element_obstacle(kernel: LaneKernel, access: Access) -> str | None:
    op, dtype = access.op, access.ref.arg.dtype
    adds_floats = isinstance(op, ir.Atomic) and op.combiner == "add" and dtypes.is_float(dtype)
    if isinstance(op, ir.Atomic) and dtypes.BITS[dtype] < (16 if adds_floats else 32):
        return f"the card has no `tl.atomic_{op.combiner}` on {dtype}: use 32 bits"
    return None


def _lower(kernel: LaneKernel, access: Access) -> None:
    builder, op = kernel.builder, access.op
    new = ir.on_ref(op, [flat_offsets(kernel, op)], access.ref.number, ("array",))
    new.mutable = access.ref.written
    if not isinstance(new, ir.Update):
        kind = LaneRead if access.is_load else LaneWrite
        attributes: dict[str, Any] = new.attributes
        new = kind(
            new.args, new.results, op.line, adjacent=_adjacency(kernel, access), **attributes
        )
    if op in kernel.independent:
        kernel.independent.add(new)
    builder.ops.append(new)


STRATEGIES = (
    Strategy("straight to registers, up to 16 bytes at once", _vector_obstacle, _lower),
    Strategy("straight to registers, lane by lane", _element_obstacle, _lower),
)
