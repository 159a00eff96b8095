"""Copies of a kernel under `_tile_kernel`, to and from arrays of any shape, against NumPy.

On a CPU they are interpreted, and lowered for a GPU. Beside a Hopper card they run.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from max_evol.compiler.emit.runtime import gpu
from max_evol.compiler.emit.runtime.gpu_tile_helpers import _tile_kernel
from max_evol.compiler.emit.runtime.platforms import _FOR_CPU
from max_evol.tools.verify.simulator import host, mosaic_launch
from max_evol.tools.verify.simulator.evaluate import HazardError, SimulatedCall
from tests.compiler.host.harness import imported

ON_CARD = jax.default_backend() != "cpu"


def drawn(shape, dtype):
    """No element is zero, and a sum of two is exact."""
    return np.random.default_rng(shape[-1]).integers(1, 60, shape).astype(jnp.dtype(dtype))


def launched(kernel, inputs, out, grid, scratch):
    def call(*arrays):
        held = jax.new_ref(arrays[-1])
        plgpu.kernel(
            _tile_kernel(kernel),
            scratch_types=scratch,
            grid=grid,
            grid_names=("z", "y", "x")[-len(grid) :],
            interpret=plgpu.InterpretGPUParams() if gpu._on_cpu() else None,
        )(*arrays[:-1], held)
        return jax.freeze(held)

    token = _FOR_CPU.set(False)
    try:
        jax.jit(lambda *arrays: call(*arrays)).trace(*inputs, out).lower(
            lowering_platforms=("cuda",)
        )
    finally:
        _FOR_CPU.reset(token)
    return np.asarray(jax.jit(call)(*inputs, out), float)


def counts(shape, tile):
    """One tile more than covers the array, so that some lie wholly outside."""
    return tuple(pl.cdiv(size, n) + 1 for size, n in zip(shape, tile, strict=True))


def corner(tile):
    names = ("y", "x")[-len(tile) :]
    return [pl.ds(lax.axis_index(name) * n, n) for name, n in zip(names, tile, strict=True)]


# The type, the array's rows and columns, the tile's, and the width of its swizzle.
MATRICES = [
    ("bfloat16", (131, 256), (64, 128), 64),
    ("bfloat16", (67, 77), (64, 64), 64),
    ("bfloat16", (128, 64), (64, 64), 64),
    ("bfloat16", (1, 64), (64, 64), 64),
    ("bfloat16", (8, 128), (8, 64), 64),
    ("bfloat16", (513, 64), (512, 64), 64),
    ("bfloat16", (128, 80), (64, 128), 64),
    ("bfloat16", (77, 264), (64, 256), 64),
    ("bfloat16", (70, 40), (64, 32), 32),
    ("bfloat16", (64, 1), (16, 16), 16),
    ("bfloat16", (203, 100), (128, 128), 64),
    ("bfloat16", (75, 322), (64, 256), 64),
    ("float16", (19, 50), (16, 64), 16),
    ("float16", (130, 257), (128, 128), 64),
    ("float32", (65, 36), (64, 32), 32),
    ("float32", (33, 131), (32, 64), 32),
    ("int32", (33, 7), (32, 16), 16),
    ("int8", (100, 144), (64, 128), 128),
    ("int8", (9, 203), (64, 128), 64),
    ("float8_e4m3fn", (9, 66), (16, 32), 32),
]
ROWS = [
    ("bfloat16", (3, 301), 256),
    ("bfloat16", (1001,), 256),
    ("bfloat16", (3,), 128),
    ("float32", (2, 514), 512),
    ("float32", (1027,), 512),
    ("int8", (2, 131), 128),
]


def sample(rows):
    return [pytest.param(*row, marks=[pytest.mark.slow] * (n > 1)) for n, row in enumerate(rows)]


@pytest.mark.parametrize("above", [0, 8] if ON_CARD else [0])  # the interpreter would wrap around
@pytest.mark.parametrize(("dtype", "shape", "tile", "width"), sample(MATRICES))
def test_a_loaded_matrix_is_zero_past_the_edges(dtype, shape, tile, width, above):
    x, grid = drawn((shape[0], 2, shape[1]), dtype), counts(shape, tile)
    want = np.zeros((2, *np.multiply(grid, tile)))
    want[:, above : above + shape[0], : shape[1]] = x.swapaxes(0, 1)

    def kernel(x_ref, out_ref, smem, barrier):
        (rows, columns), head = corner(tile), lax.axis_index("z")
        window = x_ref.at[pl.ds(rows.start - above, rows.size), head, columns]
        plgpu.copy_gmem_to_smem(window, smem.at[1], barrier)
        plgpu.barrier_wait(barrier)
        plgpu.copy_smem_to_gmem(smem.at[1], out_ref.at[head, rows, columns])
        plgpu.wait_smem_to_gmem(0)

    scratch = [gpu._swizzled((2, *tile), x.dtype, width), plgpu.Barrier()]
    got = launched(kernel, [x], np.ones(want.shape, x.dtype), (2, *grid), scratch)
    np.testing.assert_array_equal(got, want)


STORES = [
    (*case, adds)
    for case, adds in itertools.product(MATRICES, (False, True))
    if not adds or jnp.dtype(case[0]).itemsize > 1
]


@pytest.mark.parametrize(
    ("dtype", "shape", "tile", "width", "adds"), sample(STORES[1:] + STORES[:1])
)
def test_a_stored_matrix_stops_at_the_edges(dtype, shape, tile, width, adds):
    grid, before = counts(shape, tile), drawn((3, *shape), dtype)
    x, want = drawn(np.multiply(grid, tile), dtype), before.astype(float)
    want[1] = want[1] * adds + x[: shape[0], : shape[1]].astype(float)

    def kernel(x_ref, out_ref, smem, barrier):
        plgpu.copy_gmem_to_smem(x_ref.at[*corner(tile)], smem, barrier)
        plgpu.barrier_wait(barrier)
        (gpu._add_to_gmem if adds else plgpu.copy_smem_to_gmem)(smem, out_ref.at[1, *corner(tile)])
        plgpu.wait_smem_to_gmem(0)

    scratch = [gpu._swizzled(tile, x.dtype, width), plgpu.Barrier()]
    np.testing.assert_array_equal(launched(kernel, [x], before, grid, scratch), want)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(("dtype", "shape", "length"), sample(ROWS))
def test_rows_of_any_length_are_copied(dtype, shape, length, adds):
    adds &= dtype != "int8"
    x, before = drawn(shape, dtype), drawn(shape, dtype)[::-1].copy()

    def kernel(x_ref, out_ref, smem, staged, barrier):
        index = *(lax.axis_index("y") for _ in shape[1:]), *corner((length,))
        plgpu.copy_gmem_to_smem(
            x_ref.at[index], smem, barrier, oob_mode=plgpu.OOBFillMode.UNDEFINED
        )
        plgpu.barrier_wait(barrier)
        copy = gpu._add_to_gmem if adds else plgpu.copy_smem_to_gmem
        gpu._store_row(smem[...], staged, out_ref, index, copy=copy)
        plgpu.wait_smem_to_gmem(0)

    scratch = [*[plgpu.SMEM((length,), x.dtype)] * 2, plgpu.Barrier()]
    got = launched(kernel, [x], before, (*shape[:-1], pl.cdiv(shape[-1], length)), scratch)
    np.testing.assert_array_equal(got, x.astype(float) + adds * before.astype(float))


def test_a_reduction_other_than_a_sum_keeps_mosaics_limits():
    def kernel(x_ref, out_ref, smem):
        plgpu.copy_smem_to_gmem(smem, out_ref.at[*corner((16, 32))], reduction_op="max")
        plgpu.wait_smem_to_gmem(0)

    x = drawn((9, 31), "int32")
    with pytest.raises(ValueError, match="not supported by the TMA"):
        launched(kernel, [x], x, (1, 1), [gpu._swizzled((16, 32), x.dtype, 32)])


@pytest.mark.parametrize(
    ("width", "row", "column", "is_right"),
    [(31, 8, 0, True), (32, 8, 32, True), (31, 4, 0, False), (67, 0, 2, False)],
)
def test_the_simulator_allows_any_shape_but_not_any_start(workbench, width, row, column, is_right):
    def kernel(x_ref, out_ref, smem, barrier):
        zero = lax.axis_index("x")
        window = x_ref.at[1, pl.ds(zero + row, 8), pl.ds(zero + column, 32)]
        plgpu.copy_gmem_to_smem(window, smem, barrier)
        plgpu.barrier_wait(barrier)
        out_ref[...] = smem[...]

    def simulated(kernel):
        scratch = [gpu._swizzled(out.shape, out.dtype, 32), plgpu.Barrier()]
        call = plgpu.kernel(
            kernel, out_type=out, scratch_types=scratch, grid=(1,), grid_names=("x",)
        )
        jaxpr, launchers = jax.jit(call).trace(x).jaxpr, {"mpmd_map": mosaic_launch.launch}
        return host.simulate(jaxpr, [x], launchers, SimulatedCall(0, math.inf))[0]

    x, out = drawn((2, 13, width), "float32"), jax.ShapeDtypeStruct((8, 32), np.float32)
    port = imported(workbench.text("examples/matmul.py", "gpu"))
    port._FOR_CPU.set(False)
    with pytest.raises(HazardError, match="a copy of"):
        simulated(kernel)
    if is_right:
        want = np.pad(x[1], (0, 64))[row : row + 8, column : column + 32]
        np.testing.assert_array_equal(simulated(port._tile_kernel(kernel)), want)
    else:
        with pytest.raises(HazardError, match="does not start on a tile"):
            simulated(port._tile_kernel(kernel))
