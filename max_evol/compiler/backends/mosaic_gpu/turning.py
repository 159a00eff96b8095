"""Lets TMA reach a small array whose tiles run along a dimension other than its last."""

from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.ir import static
from max_evol.compiler.memory.access_patterns import classify
from max_evol.compiler.memory.refs import Ref

_SMALL = 16  # times smaller than the largest array, so that the host's transpose costs little


def turn_small_arrays(kernel: GpuKernel) -> None:
    """Have the host move that dimension last, as for a row's statistics beside its heads.

        load lse[%b, %t:+BT, %h]    ->    load lse[%b, %h, %t:+BT]

    Beside products that pays only for what a loop loads, since copies run ahead of their pass.
    """
    example, has_products = kernel.indexing.bindings.examples[-1], ir.find(kernel.body, ir.Dot)
    looped = {op for _, loop in ir.loops(kernel.body) for op in ir.find(loop, ir.Load)}

    def size(ref: Ref) -> float:
        return static.evaluate(static.product(ref.arg.buffer_shape), example)

    for ref in kernel.refs:
        along = {tuple(d for d, dim in enumerate(a.dims) if dim.lanes) for a in ref.accesses}
        d, *others = [d for dims in along for d in dims] or [-1]
        if others or d in (-1, len(ref.shape) - 1) or ref.shape[d] is None:
            continue
        is_small = size(ref) * _SMALL <= max(map(size, kernel.refs))
        pays = not has_products or any(access.op in looped for access in ref.accesses)
        if is_small and pays and all(access.is_box for access in ref.accesses):
            kernel.turned[ref] = replace(ref, shape=[*ref.shape]), d
            ref.shape.append(ref.shape.pop(d))
            for access in ref.accesses:
                access.dims.append(access.dims.pop(d))
                access.pattern = classify(access.offset, access.dims, kernel.indexing.atoms)
