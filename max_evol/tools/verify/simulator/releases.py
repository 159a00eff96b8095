"""Where one jaxpr is lowered differently by different releases of JAX."""

import jax

_SINCE_0_12 = jax.__version_info__ >= (0, 12)

# Whether `copy_gmem_to_smem` arrives on its barrier when its predicate is false.
SKIPPED_COPY_ARRIVES = not _SINCE_0_12
# Whether the Triton back end masks a block that may overhang, or lets it read into the next row.
OVERHANG_IS_MASKED = _SINCE_0_12
