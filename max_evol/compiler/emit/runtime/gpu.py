"""The building blocks of a Mosaic GPU port."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from max_evol.compiler.emit.runtime.platforms import _on_cpu


def _core_count() -> int:
    """The card's multiprocessors. An export from a host with no card takes an H100's."""
    return 1 if _on_cpu() else getattr(jax.devices()[0], "core_count", 132)


def _aligned(array: jax.Array) -> jax.Array:
    """The array, kept out of XLA's fusion of slices if a slice of its rows may be misaligned.

    XLA would hand a kernel `x[1:]` where it lies, and Mosaic takes only multiples of 256 bytes.
    """
    row = math.prod([size for size in array.shape if size > 1][1:]) * array.dtype.itemsize
    return lax.optimization_barrier(array) if row % 256 and not _on_cpu() else array


def _in_place(array: jax.Array) -> Any:
    """A ref for a kernel to update. The barriers here and in `_updated` cost nothing.

    Without them XLA fuses a slice before or after into the launch, and the kernel loses its input.
    """
    return jax.new_ref(lax.optimization_barrier(array))


def _as_words(zeros: jax.Array) -> jax.Array:
    """The same zeros, filled in 32 bits at a time. XLA's fill of narrower ones is slower."""
    count = 4 // zeros.dtype.itemsize
    if _on_cpu() or count < 2 or zeros.size % count:
        return zeros
    words = lax.optimization_barrier(jnp.zeros_like(zeros, jnp.uint32, zeros.size // count))
    return lax.bitcast_convert_type(words, zeros.dtype).reshape(zeros.shape)


def _updated(ref: Any) -> jax.Array:
    return lax.optimization_barrier(jax.freeze(ref))


def _swizzled(shape: tuple, dtype: Any, width: int) -> Any:
    """Shared memory in the layout that the tensor cores read, in tiles `width` elements wide."""
    return plgpu.SMEM(shape, dtype, transforms=_swizzle(dtype, width))


def _swizzle(dtype: Any, width: int) -> tuple:
    size = jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(width * size)


def _traced(start: int) -> jax.Array:
    """Pallas lets a slice overhang its array only if it starts at a run-time value."""
    return start + 0 * lax.axis_index("x")


def _set_registers(count: int, action: str) -> None:
    if not _on_cpu():
        plgpu.set_max_registers(count, action=action)


def _every_slot(action: Callable, barrier: Any) -> None:
    for slot in range(barrier.shape[0]):
        action(barrier.at[slot])


def _meet(barrier: Any) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def _staged(value: jax.Array, smem: Any) -> Any:
    smem[...] = value
    plgpu.commit_smem()
    return smem


def _dot(a: Any, b: Any, acc: Any = None, then: Callable = lambda: None) -> jax.Array:
    """`acc + a @ b` on the tensor cores. `then` runs while they work."""
    dtype = jnp.int32 if b.dtype == jnp.int8 else jnp.float32

    def multiply(acc_ref: Any) -> Any:
        plgpu.wgmma(acc_ref, a, b)
        then()
        return acc_ref[...] if acc is None else None

    if _on_cpu():  # the interpreter's wgmma takes nothing from registers
        then()
        product = jnp.dot(a[...], b[...], preferred_element_type=dtype)
        return product if acc is None else acc + product
    if acc is None:
        return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), dtype))
    return pl.run_state(multiply)(plgpu.ACC.init(acc))


def _dot_before(a: Any, b: Any, acc_ref: Any, c: Any, d: Any) -> jax.Array:
    """Returns `a @ b`, and leaves the tensor cores adding `c @ d` to `acc_ref`."""

    def multiply(own_ref: Any) -> jax.Array:
        plgpu.wgmma(own_ref, a, b)
        plgpu.wgmma(acc_ref, c, d)
        return plgpu.wgmma_accumulator_load(own_ref, wait_n=1)

    dtype = jnp.int32 if b.dtype == jnp.int8 else jnp.float32
    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), dtype))


def _keep_wait_below() -> None:
    """ptxas moves a wait for the tensor cores up, but not past a branch. This one is not taken."""
    pl.when(lax.optimization_barrier(lax.axis_index("x")) < 0)(plgpu.commit_smem)


def _max(x: jax.Array, axis: int) -> jax.Array:
    """Skips NaN, as Triton does."""
    numbers = jnp.max(jnp.where(x == x, 1.0, 0.0), axis)
    return jnp.where(numbers > 0, jnp.max(jnp.where(x == x, x, -jnp.inf), axis), jnp.nan)


def _min(x: jax.Array, axis: int) -> jax.Array:
    return -_max(-x, axis)


def _add_to_gmem(smem: Any, place: Any) -> None:
    """An atomic sum. The interpreter has none, but it runs one block at a time."""

    def update(total: Any, barrier: Any) -> None:
        plgpu.copy_gmem_to_smem(place, total, barrier)
        plgpu.barrier_wait(barrier)
        plgpu.copy_smem_to_gmem(_staged(total[...] + smem[...], total), place)
        plgpu.wait_smem_to_gmem(0)

    if _on_cpu():
        pl.run_scoped(update, plgpu.SMEM(smem.shape, smem.dtype), plgpu.Barrier())
    elif len(smem.shape) == 2:
        plgpu.copy_smem_to_gmem(smem, place, reduction_op="add")
    else:
        for start in range(0, smem.shape[0], 256):  # the longest copy that can add
            part = pl.ds(start, min(256, smem.shape[0] - start))
            plgpu.copy_smem_to_gmem(smem.at[part], place.at[part], reduction_op="add")


def _store_row(
    value: jax.Array,
    smem: Any,
    ref: Any,
    index: tuple,
    limit: Any = None,
    phase: int = 0,
    copy: Callable = plgpu.copy_smem_to_gmem,
) -> None:
    """Stores as much as fits before `limit`. A copy that overhung would spill into the next row.

    The row starts `phase` elements after a multiple of its length.
    """
    *outer, lanes = index
    limit = ref.shape[-1] if limit is None else min(limit, ref.shape[-1])
    tail = (limit - phase) % lanes.size

    def store(count: int) -> None:
        copy(smem.at[:count], ref.at[*outer, pl.ds(lanes.start, count)])

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    _staged(value, smem)
    if lanes.size <= limit:
        pl.when(lanes.start + lanes.size <= limit)(lambda: store(lanes.size))
    if tail:
        pl.when(lanes.start + tail == limit)(lambda: store(tail))


def _store_matrix(
    value: jax.Array, smem: Any, ref: Any, index: tuple, copy: Callable = plgpu.copy_smem_to_gmem
) -> None:
    """Stores the part that is inside the array, a few columns at a time, through `smem`'s slots."""
    *outer, columns = index
    rows = next(part.size for part in outer if isinstance(part, pl.Slice))
    slots, _, width = smem.shape
    for n in range(columns.size // width):

        @pl.when(columns.start + n * width < ref.shape[-1])
        def _(n: int = n) -> None:
            plgpu.wait_smem_to_gmem(min(n, slots - 1), wait_read_only=True)
            chunk = _staged(value[:, n * width : (n + 1) * width], smem.at[n % slots])
            place = ref.at[*outer, pl.ds(columns.start + n * width, width)]
            copy(chunk.at[:rows], place)
