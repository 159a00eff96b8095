"""Right: examples/matmul.py on Mosaic GPU, padded outside the kernel."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

TILE = 64
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))


def matmul_kernel(a_ref, b_ref, bias_ref, c_ref, c_smem):
    row, col = jax.lax.axis_index("m"), jax.lax.axis_index("n")

    def accumulate(acc_ref):
        def step(_, a_smem, b_smem):
            plgpu.wgmma(acc_ref, a_smem, b_smem)
            plgpu.wgmma_wait(0)

        plgpu.emit_pipeline(
            step,
            grid=(a_ref.shape[1] // TILE,),
            in_specs=[
                plgpu.BlockSpec((TILE, TILE), lambda k: (row, k), transforms=SWIZZLED),
                plgpu.BlockSpec((TILE, TILE), lambda k: (k, col), transforms=SWIZZLED),
            ],
            max_concurrent_steps=2,
        )(a_ref, b_ref)
        return acc_ref[...]

    acc = pl.run_scoped(accumulate, plgpu.ACC((TILE, TILE), jnp.float32))
    columns = pl.ds(col * TILE, TILE)
    bias = plgpu.load(bias_ref.at[columns], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    acc += jax.lax.broadcast_in_dim(bias.astype(jnp.float32), acc.shape, [1])
    c_smem[...] = jnp.where(acc > 0, acc, 0).astype(c_smem.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(c_smem, c_ref.at[pl.ds(row * TILE, TILE), columns])
    plgpu.wait_smem_to_gmem(0)


def pad(x):
    return jnp.pad(x, [(0, -size % TILE) for size in x.shape])


def forward(a, b, bias):
    m, n = a.shape[0], b.shape[1]
    a, b, bias = pad(a), pad(b), pad(bias)
    on_cpu = jax.default_backend() == "cpu"
    return plgpu.kernel(
        matmul_kernel,
        out_type=jax.ShapeDtypeStruct((a.shape[0], b.shape[1]), a.dtype),
        scratch_types=[plgpu.SMEM((TILE, TILE), a.dtype, transforms=SWIZZLED)],
        grid=(a.shape[0] // TILE, b.shape[1] // TILE),
        grid_names=("m", "n"),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if on_cpu else None,
    )(a, b, bias)[:m, :n]
