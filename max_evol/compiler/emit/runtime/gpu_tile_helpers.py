"""The helpers of a kernel of whole tiles that hold inline code, mostly for flat arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from max_evol.compiler.emit.runtime.gpu import _swizzle
from max_evol.compiler.emit.runtime.gpu_tile_edges import _issue_clipping
from max_evol.compiler.emit.runtime.gpu_tile_ptx import (
    _issue_barriers,
    _issue_loads,
    _issue_new_ptx,
    _issue_opaque,
    _issue_rows,
    _issue_stores,
    _issue_wait,
)
from max_evol.compiler.emit.runtime.platforms import _on_cpu


def _tile_kernel(kernel: Callable) -> Callable:
    """The kernel, with copies that take arrays of any shape, and 32 bits for Python's numbers.

    A copy is fastest if its matrix has a multiple of 8 rows, of a multiple of 128 bytes.
    """

    @functools.wraps(kernel)
    def prepared(*refs: Any) -> None:
        with jax.enable_x64(False):
            if not _on_cpu():
                plgpu.inline_mgpu()(functools.partial(_issue_clipping))()
            kernel(*refs)

    return prepared


def _load_lanes(ref: Any, offsets: jax.Array, layout: Any, run: int = 1) -> jax.Array:
    """The elements at these offsets, and zero for a negative one.

    Each `run` of neighbours must be adjacent, aligned, and masked alike.
    """
    if _on_cpu():
        x = jnp.where(offsets >= 0, ref[...][offsets], 0)
    else:
        body = functools.partial(_issue_loads, run=run, signed=mgpu_utils.is_signed(ref.dtype))
        result = plgpu.ShapeDtypeStruct(offsets.shape, ref.dtype, layout)
        x = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout), return_type=result)(body)(
            ref, offsets
        )
    return x.astype(jnp.int32) if ref.dtype == jnp.int64 else x


def _store_lanes(ref: Any, offsets: jax.Array, x: jax.Array, layout: Any, run: int = 1) -> None:
    """Store each element whose offset is not negative."""
    if _on_cpu():
        ref[...] = ref[...].at[jnp.where(offsets >= 0, offsets, ref.shape[0])].set(x, mode="drop")
    else:
        body = functools.partial(_issue_stores, run=run)
        plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))(body)(ref, offsets, x)


def _refuse_old_ptxas() -> None:
    """Fail to compile under ptxas 13.0, which overwrites a left operand that stays in registers."""
    if not _on_cpu():
        plgpu.inline_mgpu()(functools.partial(_issue_new_ptx))()


def _opaque(x: jax.Array) -> jax.Array:
    """The same 16-bit left operand. ptxas 13.5 can corrupt a store if it sees constants in one."""
    if _on_cpu():
        return x
    layout = plgpu.Layout.WGMMA
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout)
    body = functools.partial(_issue_opaque)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(body)(x)


def _init_barriers(barriers: Any, arrivals: int) -> None:
    """Make the barriers of `_copy_rows`, since inline code cannot take Pallas's own.

    Every warpgroup must call it.
    """
    if not _on_cpu():
        body = functools.partial(_issue_barriers, arrivals=arrivals)
        plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))(body)(barriers)


def _copy_rows(
    ref: Any,
    starts: Any,
    limit: Any,
    smem: Any,
    barriers: Any,
    slot: Any = 0,
    *,
    width: int,
    run: int = 1,
) -> None:
    """Start a `cp.async` of the rows at these offsets. It arrives at one slot's barrier.

    Rows with a negative start, and columns from `limit` on, are zeros. `run` divides each start.
    """
    if _on_cpu():
        columns, first = (
            lax.broadcasted_iota(jnp.int32, smem.shape, 1),
            starts[: smem.shape[0], None],
        )
        x = ref[...][first + columns]
        smem[...] = jnp.where((first >= 0) & (columns < limit), x, jnp.zeros_like(x))
        return
    plain, scalar = plgpu.RefType(), plgpu.Layout.WG_SPLAT(())
    tiled = plgpu.RefType(_swizzle(smem.dtype, width))
    types = plain, plgpu.Layout.WGMMA.reduce(1), scalar, tiled, plain, scalar
    plgpu.inline_mgpu(arg_types=types)(functools.partial(_issue_rows, run=run))(
        ref, starts, jnp.int32(limit), smem, barriers, jnp.int32(slot)
    )


def _await_rows(barriers: Any, slot: Any = 0) -> None:
    if not _on_cpu():
        types = plgpu.RefType(), plgpu.Layout.WG_SPLAT(())
        plgpu.inline_mgpu(arg_types=types)(functools.partial(_issue_wait))(
            barriers, jnp.int32(slot)
        )
