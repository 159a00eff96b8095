"""Lets Pallas's asynchronous copies reach an array of any shape, so that none has to be padded.

Mosaic describes a matrix to TMA as tiles of eight rows, and refuses one that ends within a tile.
The simulator knows these functions by name, and trusts them only as they stand here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import launch_context as mgpu_launch
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import arith as mlir_arith

from max_evol.compiler.emit.runtime.gpu_ptx import _integer
from max_evol.compiler.emit.runtime.gpu_thread_copies import _copy_by_threads, _unsigned


def _issue_clipping(context: Any) -> None:
    """Have this one kernel's copies lowered by `_copy_clipped`. It adds no instruction."""
    context.async_copy = functools.partial(_copy_clipped, context.async_copy)


def _copy_clipped(copy: Callable, **call: Any) -> None:
    """Mosaic's own copy where the array's whole tiles hold it. Otherwise a slower one."""
    if not _is_box(call):
        copy(**call)
        return
    loads = call.get("barrier") is not None
    array, smem = (call["src_ref"], call["dst_ref"])[:: 1 if loads else -1]
    shape, unit = array.type.shape, 128 // mgpu.bitwidth(array.type.element_type)
    starts, lengths, dropped = mgpu_utils.parse_indices(call["gmem_slice"], shape, check_oob=False)
    (tiling,) = [each.tiling for each in call["gmem_transform"]] or [()]
    axes = [d for d in range(len(shape)) if not dropped[d]]
    tiles = dict(zip(axes[::-1], tiling[::-1], strict=False))
    ends = {d: shape[d] // n * n for d, n in ({len(shape) - 1: unit} | tiles).items()}
    # Along an axis of one tile, Mosaic takes every start for zero.
    lone = (starts[d] for d, n in tiles.items() if shape[d] == n)
    is_regular = all(mgpu.is_known_divisible(start, 1 << 32) for start in lone)
    is_regular &= all(end == shape[d] for d, end in ends.items())
    if is_regular or (loads and lengths[-1] % unit):  # Mosaic says what is wrong with that
        copy(**call)
        return
    at = [_unsigned(mlir_arith.index_cast(_integer(32), start)) for start in starts]
    is_aligned, inside = shape[-1] % unit == 0, _unsigned(mgpu.c(0, _integer(1)))
    fits = lengths[-1] % unit == 0 and all(lengths[d] <= end for d, end in ends.items())
    if fits and (is_aligned or len(shape) == 1):
        inside = ~inside
        for d, end in ends.items():
            inside &= at[d] <= end - lengths[d]
        with mgpu.when(inside.registers.item()):
            rounded = (mgpu.TileTransform(tiling, mgpu_launch.Rounding.DOWN),) if tiling else ()
            copy(**call | {"gmem_transform": rounded})
    with mgpu.when((~inside).registers.item()):
        if is_aligned and len(axes) == len(tiling) == 2:
            _copy_strips(copy, "dst_ref" if loads else "src_ref", starts, axes, call)
        else:
            _copy_by_threads(array, smem, at, [*axes, *sorted(tiles)], call)
        if not loads and call["arrive"] is not False:
            mgpu_utils.inline_ptx("cp.async.bulk.commit_group;")


def _is_box(call: dict) -> bool:
    """Whether it is a kind of copy that the compiler makes. Others keep Mosaic's limits."""
    starts = [getattr(index, "base", index) for index in call.get("gmem_slice", [None])]
    return (
        all(isinstance(start, mlir.Value) for start in starts)
        and [*map(type, call.get("gmem_transform", [None]))] in ([], [mgpu.TileTransform])
        and call.get("reduction_op") in (None, "add")
    )


def _copy_strips(copy: Callable, shared: str, starts: list, axes: list, call: dict) -> None:
    """Copy a matrix in strips as wide as its swizzle. Untiled, TMA clips them anywhere."""
    (groups, panels, rows, width), index = call[shared].type.shape, starts[0].type
    joined = math.gcd(groups, 256 // rows) if panels == 1 else 1
    strips = mgpu.memref_reshape(call[shared], (groups // joined, panels, joined * rows, width))
    alone = call | {"collective": (), "gmem_transform": (), "arrive": False}
    alone["oob_mode"] = mgpu.OOBFillMode.ZEROS  # or a contiguous strip would go unclipped

    @mgpu.fori(mgpu.c(groups // joined, index), None)
    def _(n: Any, _: None) -> None:
        for panel in range(panels):
            at, steps = [*starts], (n, mgpu.c(panel, index))
            for d, step, length in zip(axes, steps, strips.type.shape[2:], strict=True):
                moved = mlir_arith.muli(step, mgpu.c(length, index))
                at[d] = mgpu.ds(mlir_arith.addi(at[d], moved), length)
            copy(**alone | {shared: mgpu.memref_slice(strips, steps), "gmem_slice": tuple(at)})
