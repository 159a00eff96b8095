"""Starts small loads from global memory before the products that would keep them waiting."""

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu.ops import TileGather, WgmmaDot
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.ir import Op
from max_evol.compiler.passes.redundant_loads import scalar_slice


def hoist_small_loads(kernel: GpuKernel) -> None:
    """Move each load of a scalar, or of a row's few registers, above its block's first product.

    %s = wgmma_dot %q, %k            %scale = read scale_ptr[%j]
    %scale = read scale_ptr[%j]  ->  %s = wgmma_dot %q, %k
    """
    for block in list(ir.blocks(kernel.body)):
        if first := next((op for op in block.ops if ir.find(op, WgmmaDot)), None):
            for load in filter(_is_small, block.ops[block.ops.index(first) :]):
                needed = scalar_slice(block, load.results, vectors=True) or []
                late = [op for op in block.ops[block.ops.index(first) :] if op in needed]
                block.ops = [op for op in block.ops if op not in late]
                ir.insert(block, first, late)


def _is_small(op: Op) -> bool:
    return op.layout == "row" if isinstance(op, TileGather) else isinstance(op, ir.Read)
