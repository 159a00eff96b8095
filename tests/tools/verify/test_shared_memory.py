"""The shared memory of a Mosaic GPU kernel is read from its lowered module."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from max_evol.compat import jax_mlir
from max_evol.compat.jax_lowered_text import placeless_text


def test_it_is_read_after_jax_has_renewed_its_context():
    def copy(x_ref, y_ref, smem, ready):
        plgpu.copy_gmem_to_smem(x_ref, smem, ready)
        plgpu.barrier_wait(ready)
        y_ref[...] = smem[...]

    x = jax.ShapeDtypeStruct((128,), jnp.float32)
    scratch = [plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()]
    kernel = plgpu.kernel(copy, out_type=x, scratch_types=scratch)
    lowered = jax.jit(kernel).trace(x).lower(lowering_platforms=("cuda",))
    (size,) = {size for _ in range(24) for _, size in jax_mlir.shared_memory(lowered)}
    assert size > 512
    assert len({placeless_text(lambda: lowered) for _ in range(24)}) == 1
