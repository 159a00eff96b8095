"""The helpers by which a kernel of tiles reaches flat arrays, against NumPy.

On a CPU these check the plain twins. Beside a Hopper card they check the inline code itself.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from max_evol.compiler.emit.runtime import gpu, gpu_tile_helpers

ON_CARD = jax.default_backend() != "cpu"
MATRIX = plgpu.Layout.WGMMA
ROW, COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)


def sample(rows):
    return rows if ON_CARD else rows[:: len(rows) - 1]


def launched(kernel, want, inputs, scratch=()):
    interpret = None if ON_CARD else plgpu.InterpretGPUParams()
    out = jax.ShapeDtypeStruct(want.shape, want.dtype)
    options = {"grid": (1,), "grid_names": ("x",), "interpret": interpret}
    got = jax.jit(plgpu.kernel(kernel, out_type=out, scratch_types=scratch, **options))(*inputs)
    return np.asarray(got, float)


def drawn(size, dtype):
    return np.random.default_rng(size).integers(-100, 100, size).astype(jnp.dtype(dtype))


LANES = [
    (dtype, shape, layout, run)
    for dtype in ("bfloat16", "int8", "float32")
    for shape, layout, run in [
        ((128, 32), MATRIX, 2),
        ((64, 8), MATRIX, 1),
        ((32,), COLUMN, 2),
        ((128,), ROW, 1),
    ]
]


@pytest.mark.parametrize(("dtype", "shape", "layout", "run"), sample(LANES))
def test_lanes_are_loaded_and_stored_at_their_offsets(dtype, shape, layout, run):
    size, rng = math.prod(shape), np.random.default_rng(0)
    source, target = (
        (rng.permutation(size // run)[:, None] * run + np.arange(run)).astype(np.int32)
        for _ in range(2)
    )
    source[::3] = -1
    x, want = drawn(size, dtype), np.zeros(size, jnp.dtype(dtype))
    want[target] = np.where(source >= 0, x[source], 0)

    def kernel(x_ref, source_ref, target_ref, out_ref):
        at, to = (plgpu.load(r, layout=layout, optimized=False) for r in (source_ref, target_ref))
        tile = gpu_tile_helpers._load_lanes(x_ref, at, layout, run)
        gpu_tile_helpers._store_lanes(out_ref, to, tile, layout, run)

    got = launched(kernel, want, [x, source.reshape(shape), target.reshape(shape)])
    np.testing.assert_array_equal(got, want.astype(float))


ROWS = [
    ("bfloat16", 128, 128, 64, 8, 128),
    ("bfloat16", 64, 128, 32, 8, 77),
    ("bfloat16", 256, 32, 32, 4, 32),
    ("bfloat16", 16, 64, 64, 2, 63),
    ("bfloat16", 32, 16, 16, 1, 9),
    ("float16", 64, 64, 16, 1, 64),
    ("int8", 64, 128, 128, 16, 100),
    ("int8", 128, 64, 64, 2, 64),
    ("float32", 64, 64, 32, 4, 64),
    ("float32", 32, 32, 32, 1, 30),
]


@pytest.mark.parametrize(("dtype", "rows", "columns", "width", "run", "limit"), sample(ROWS))
def test_rows_are_copied_into_slots_that_take_turns(dtype, rows, columns, width, run, limit):
    held, x = max(rows, 64), drawn(4096, dtype)
    starts = np.random.default_rng(0).integers(0, 3000 // run, (5, held)).astype(np.int32) * run
    starts[:, ::5] = -1
    at = starts[:, :rows, None] + np.arange(columns)
    want = np.where((starts[:, :rows, None] >= 0) & (np.arange(columns) < limit), x[at], 0)

    def kernel(x_ref, starts_ref, out_ref, smem, barriers):
        gpu_tile_helpers._init_barriers(barriers, 1)

        @pl.loop(0, 5)
        def _(n):
            own, slot = plgpu.load(starts_ref.at[n], layout=ROW, optimized=False), n % 2
            place = smem.at[slot], barriers, slot
            gpu_tile_helpers._copy_rows(x_ref, own, limit, *place, width=width, run=run)
            gpu_tile_helpers._await_rows(barriers, slot)
            plgpu.copy_smem_to_gmem(smem.at[slot], out_ref.at[n])
            plgpu.wait_smem_to_gmem(0)

    scratch = [gpu._swizzled((2, rows, columns), x.dtype, width), plgpu.SMEM((128,), jnp.int32)]
    got = launched(kernel, want.astype(x.dtype), [x, starts], scratch)
    np.testing.assert_array_equal(got, want.astype(float))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_opaque_left_operand_gives_the_same_product(dtype):
    a, b = (
        np.sign(drawn(64 * 128 + n, "int8")[n:]).reshape(64, 128).astype(jnp.dtype(dtype))
        for n in (0, 1)
    )

    def kernel(a_ref, b_ref, out_ref, b_smem, barrier):
        plgpu.copy_gmem_to_smem(b_ref, b_smem, barrier)
        plgpu.barrier_wait(barrier)
        left = gpu_tile_helpers._opaque(plgpu.load(a_ref, layout=MATRIX, optimized=False))
        out_ref[...] = gpu._dot(left, b_smem.transpose((1, 0))).astype(jnp.float32)

    want = a.astype(np.float32) @ b.astype(np.float32).T
    scratch = [gpu._swizzled(b.shape, b.dtype, 64), plgpu.Barrier()]
    np.testing.assert_array_equal(launched(kernel, want, [a, b], scratch), want)
