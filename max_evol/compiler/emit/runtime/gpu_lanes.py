"""The launch, the loops and the accesses of a Mosaic GPU kernel that is lowered by lane.

A tile has one more axis in front than in the source. It counts the copies that make a small tile
fill the registers of a warpgroup, as Mosaic wants. On a CPU each helper is plain `jax.numpy`.
"""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from max_evol.compiler.emit.runtime.gpu import _aligned, _in_place, _updated
from max_evol.compiler.emit.runtime.gpu_layouts import (
    _Block,
    _lay_out,
    _sharing,
)
from max_evol.compiler.emit.runtime.gpu_ptx import (
    _emit_arange,
    _emit_atomic,
    _emit_barrier,
    _emit_first,
    _emit_load,
    _emit_store,
    _emit_turn,
    _per_thread,
)
from max_evol.compiler.emit.runtime.platforms import _on_cpu

_BLOCK: Any = contextvars.ContextVar(
    "the block of the kernel that is being traced, or None on a CPU"
)


def _launch(
    kernel: Callable,
    name: str,
    grid: tuple,
    block: _Block,
    inputs: list,
    outputs: list,
    shared: Sequence = (),
) -> list:
    """Run `kernel(ids, *inputs, *outputs, *shared)` on flat refs. An output array is updated."""
    if not math.prod(grid):
        return [x if isinstance(x, jax.Array) else jnp.zeros(x.shape, x.dtype) for x in outputs]
    types = [jax.ShapeDtypeStruct((max(x.size, 1),), x.dtype) for x in outputs]  # no ref is empty
    updated = [x for x in outputs if isinstance(x, jax.Array)]
    given = *map(_aligned, inputs), *updated
    args = [x.reshape(-1) if x.size else jnp.zeros(1, x.dtype) for x in given]

    def program(block: _Block | None, ids: list, *refs: Any) -> None:
        _BLOCK.set(block)
        kernel(ids, *refs)

    def place(n: jax.Array) -> list:
        counts = (lax.div(n, jnp.int32(math.prod(grid[:i]))) for i in range(len(grid)))
        return [lax.rem(count, jnp.int32(size)) for count, size in zip(counts, grid, strict=True)]

    if _on_cpu():

        def programs(*refs: Any) -> None:
            @pl.loop(jnp.int32(0), jnp.int32(math.prod(grid)))
            def _(n: jax.Array) -> None:
                program(None, place(n), *refs[: len(inputs)], *refs[len(args) :])

        aliases = {len(inputs) + i: i for i in range(len(updated))}
        types += [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shared]
        run = pl.pallas_call(programs, types, input_output_aliases=aliases, interpret=True)
        results = run(*args)[: len(outputs)]
    else:
        sharing, held = _sharing(block.warps), [*map(_in_place, args[len(inputs) :])]
        blocks = grid if sharing == 1 else (pl.cdiv(math.prod(grid), sharing),)
        axes = ("x", "y", "z")[: len(blocks)]

        def body(*refs: Any) -> None:
            ids = [lax.axis_index(axis) for axis in axes]
            if sharing == 1:
                return program(block, ids, *refs)
            _BLOCK.set(block)
            n = ids[0] * sharing + _inline(_emit_turn, (), jnp.int32)
            return pl.when(n < math.prod(grid))(lambda: program(block, place(n), *refs))

        several = {"num_threads": block.warps // 4, "thread_name": "warpgroup"}
        made = plgpu.kernel(
            body,
            out_type=types[len(updated) :],
            scratch_types=[_for_each(sharing, buffer) for buffer in shared],
            grid=blocks[::-1],
            grid_names=axes[::-1],
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            kernel_name=name,
            **(several if block.warps > 4 else {}),
        )(*args[: len(inputs)], *held)
        results = [*map(_updated, held), *made]
    pairs = zip(results, outputs, strict=True)
    return [_aligned(x[: like.size].reshape(like.shape)) for x, like in pairs]


def _block(warps: int, threads: int, vector: int, matrices: bool = False) -> _Block:
    """Take about as many threads as the largest tile wants, unless given four warps or more.

    One or two warps are the least that a program gets. With fewer than four, several share a block.
    """
    wanted = max(min(threads // 32, 8 if matrices else 32), warps or 4)
    return _Block(warps if warps >= 4 else wanted, vector, matrices)


def _for_each(programs: int, buffer: Any) -> Any:
    """A buffer in shared memory with room for each program of a block, in units of 128 bytes."""
    (count, *rest), size = buffer.shape, jnp.dtype(buffer.dtype).itemsize
    unit = max(128 // (math.prod(rest) * size), 1) if programs > 1 else 1
    return plgpu.SMEM((pl.cdiv(count, unit) * unit * programs, *rest), buffer.dtype)


def _prefetching(
    low: Any, high: Any, depth: int, load: Callable, step: Callable, *init: Any
) -> Any:
    """A loop of `step(i, *load(i), carry)`. Each `depth` passes are loaded during those before.

    With no more passes than that it is unrolled. What several such loops load is then loaded once.
    """
    depth = max(depth, 1) if _BLOCK.get() else 1

    def run(i: jax.Array, loaded: Any, carry: tuple) -> tuple:
        return (step(i, *jax.tree.leaves(loaded), *carry),)[: len(carry)]

    if isinstance(high - low, int) and high - low <= depth:
        counters = [*map(jnp.int32, range(low, high))]
        for i, loaded in zip(counters, [*map(load, counters)], strict=True):
            init = run(i, loaded, init)
        return init[0] if init else None
    low, high = (jnp.int32(n) if isinstance(n, int) else n for n in (low, high))

    def batch(n: jax.Array, state: tuple) -> tuple:
        (ready, carry), first = state, low + n * depth
        later = [load(first + depth + k) for k in range(depth)]
        for k, loaded in enumerate(ready):
            this = functools.partial(run, first + k, loaded)
            carry = lax.cond(first + k < high, this, lambda same: same, carry) if k else this(carry)
        return later, carry

    batches = lax.div(high - low + (depth - 1), jnp.asarray(depth, high.dtype))
    state = [load(low + k) for k in range(depth)], init
    _, carry = lax.fori_loop(jnp.zeros_like(batches), batches, batch, state)
    return carry[0] if init else None


def _held(shape: tuple) -> tuple:
    registers = max(len(_lay_out(shape, block).slots), 4) if (block := _BLOCK.get()) else 0
    return (max(128 * registers // math.prod(shape), 1), *shape)


def _strided(held: tuple) -> Any:
    return plgpu.Layout.WG_STRIDED(held, vec_size=4) if held else plgpu.Layout.WG_SPLAT(())


def _full(shape: tuple, value: Any, dtype: Any = None) -> jax.Array:
    """A tile of this shape, from a scalar or from such a tile."""
    tile = jnp.broadcast_to(jnp.asarray(value, dtype), _held(shape))
    return plgpu.layout_cast(tile, _strided(tile.shape)) if _BLOCK.get() else tile


def _inline(
    emit: Callable, shape: tuple, dtype: Any, /, *args: Any, scratch: Sequence = (), **options: Any
) -> Any:
    """Run an `_emit` function for a result of this shape, or with no `dtype` for its effect.

    It gets a buffer in shared memory for each type in `scratch`, in place of each None.
    """
    block, held = _BLOCK.get(), _held(shape) if shape else ()
    result = (
        None if dtype is None else plgpu.ShapeDtypeStruct(held, jnp.dtype(dtype), _strided(held))
    )
    body = functools.partial(_per_thread, emit, block, shape, result, options)

    def run(*buffers: Any) -> Any:
        spare = iter(buffers)
        given = [next(spare) if x is None else x for x in args]
        is_ref = [isinstance(jax.typeof(x), jax.ref.AbstractRef) for x in given]
        types = [
            plgpu.RefType() if r else _strided(x.shape) for x, r in zip(given, is_ref, strict=True)
        ]
        return plgpu.inline_mgpu(arg_types=types, return_type=result)(body)(*given)

    axes = ("warpgroup",) if block.warps > 4 else ()
    buffers = [_for_each(_sharing(block.warps), buffer) for buffer in scratch]
    return pl.run_scoped(run, *buffers, collective_axes=axes) if scratch else run()


def _through(count: int, dtype: Any) -> dict:
    return {"scratch": [plgpu.SMEM((count,), dtype)]}


def _arange(shape: tuple, axis: int = 0) -> jax.Array:
    """Each element's index along one axis."""
    if _BLOCK.get():
        return _inline(_emit_arange, shape, jnp.int32, axis=axis)
    return lax.broadcasted_iota(jnp.int32, _held(shape), axis + 1)


def _scalar(x: jax.Array) -> jax.Array:
    """The value of a tile whose elements are all the same."""
    return _inline(_emit_first, (), x.dtype, x) if _BLOCK.get() else x.reshape(-1)[0]


def _sync() -> None:
    """Order the program's earlier accesses before its later ones, whichever threads make them."""
    if _BLOCK.get():
        _inline(_emit_barrier, (), None)


def _access(ref: Any, offsets: Any, mask: Any, value: Any) -> tuple:
    """The operands of an access as arrays. A boolean is stored as a byte."""
    value = jnp.asarray(value, ref.dtype)
    if ref.dtype == jnp.bool_ and _BLOCK.get():
        value = value.astype(jnp.int32).astype(jnp.uint8)
    return offsets if hasattr(offsets, "dtype") else jnp.int32(offsets), jnp.asarray(mask), value


def _load(
    ref: Any, offsets: Any, mask: Any = True, other: Any = 0, run: int = 1, space: str = "global.nc"
) -> jax.Array:
    """`tl.load`. Each `run` of neighbours must be adjacent, aligned, and masked alike.

    The default `space` is for an array that the kernel does not write.
    """
    at, live, fill = _access(ref, offsets, mask, other)
    if not _BLOCK.get():
        return jnp.where(live, ref[...][at], fill)
    x = _inline(_emit_load, at.shape[1:], fill.dtype, ref, at, live, fill, run=run, space=space)
    return x.astype(jnp.int32) != 0 if ref.dtype == jnp.bool_ else x


def _store(ref: Any, offsets: Any, value: Any, mask: Any = True, run: int = 1) -> None:
    at, live, x = _access(ref, offsets, mask, value)
    if _BLOCK.get():
        _inline(_emit_store, at.shape[1:], None, ref, at, live, x, run=run)
    else:
        ref[...] = ref[...].at[jnp.where(live, at, ref.shape[0])].set(x, mode="drop")


def _atomic(
    op: str, ref: Any, offsets: Any, value: Any, mask: Any = True, old: bool = False
) -> Any:
    """`tl.atomic_add` and the others. With `old`, it returns what the memory held."""
    at, live, x = _access(ref, offsets, mask, value)
    if _BLOCK.get():
        shape, options = at.shape[1:], {"op": op, "dtype": x.dtype.name}
        scratch = _through(math.prod(shape), x.dtype) if old else {}
        body = functools.partial(_inline, _emit_atomic, shape, x.dtype, ref, at, live, x)
        return body(*[None] * old, **scratch, **options)
    if op == "add" and not old:
        ref[...] = ref[...].at[jnp.where(live, at, ref.shape[0])].add(x, mode="drop")
        return None
    name = {"add": "add", "max": "maximum", "min": "fmin"}.get(op, f"bitwise_{op}")

    def update(data: jax.Array, lane: tuple) -> tuple:
        before = data[lane[0]]
        after = lane[2] if op == "xchg" else getattr(jnp, name)(before, lane[2])
        return data.at[lane[0]].set(jnp.where(lane[1], after, before)), before

    lanes = tuple(each.reshape(-1) for each in jnp.broadcast_arrays(at, live, x))
    ref[...], seen = lax.scan(update, ref[...], lanes)
    return seen.reshape(at.shape)
