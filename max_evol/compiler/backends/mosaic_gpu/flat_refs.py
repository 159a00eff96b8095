"""Chooses the arrays of a kernel with products that TMA cannot serve, and leaves them flat."""

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.backends.mosaic_gpu.strategies import tma_obstacle
from max_evol.compiler.ir import dtypes
from max_evol.compiler.memory.access_patterns import Pattern
from max_evol.compiler.memory.refs import Ref, shape_ref


def choose_flat_refs(kernel: GpuKernel) -> None:
    """Take an array off TMA if one of its tiles is out of TMA's reach.

    The tables of indices follow, since the warpgroup that copies the rows must read them itself.
    """
    if not ir.find(kernel.body, ir.Dot):
        return
    for ref in kernel.refs:
        tiles = (access for access in ref.accesses if access.pattern is not Pattern.SCALAR)
        if obstacle := next(filter(None, (tma_obstacle(kernel, each) for each in tiles)), None):
            kernel.flat[ref] = obstacle
    if any(not ref.written and 2 in _ranks(kernel, ref) for ref in kernel.flat):
        for ref in (ref for ref in kernel.refs if _is_table(kernel, ref)):
            kernel.flat.setdefault(ref, f"`{ref.name}` may pick the rows of a copy")


def flatten_refs(kernel: GpuKernel) -> None:
    """Give those arrays one dimension.

    load k[%page * 16 + %slot, %h, 0:+D]    ->    load k[%offsets]
    """
    for ref in kernel.flat:
        kernel.turned.pop(ref, None)
        guards = ref.guards if ref.written else []  # its stores were proved apart under these
        shape_ref(ref, kernel.indexing, "flat")
        ref.guards = guards


def _ranks(kernel: GpuKernel, ref: Ref) -> set[int]:
    return {len(kernel.indexing.axes(access.op.offset)) for access in ref.accesses}


def _is_table(kernel: GpuKernel, ref: Ref) -> bool:
    integers = not dtypes.is_float(ref.arg.dtype)
    return integers and not ref.written and max(_ranks(kernel, ref)) == 1
