"""Pallas's Triton back end."""

import math
from collections.abc import Iterator
from typing import Any

from max_evol.compat import jax_mlir
from max_evol.tools.verify import walk
from max_evol.tools.verify.simulator import triton_launch
from max_evol.tools.verify.targets import TargetChecks, compute_capability

_LARGEST_TILE = 1 << 20  # elements


def _illegal(kernel: Any) -> Iterator[tuple[str, Any]]:
    warps = getattr(kernel.params.get("compiler_params"), "num_warps", None)
    if warps not in (None, 1, 2, 4, 8, 16, 32):
        yield f"num_warps is {warps}, but must be a power of 2 up to 32", kernel
    for eqn in walk.live_within(kernel):
        for shape in (out.aval.shape for out in eqn.outvars):
            if math.prod(shape).bit_count() != 1 or math.prod(shape) > _LARGEST_TILE:
                yield f"a tile of {list(shape)}: its size must be a power of 2, up to 2**20", eqn


BACKEND = TargetChecks(
    custom_calls=(jax_mlir.TRITON_CALL,),
    runs_on=lambda device: compute_capability(device) >= 8,
    launchers={"pallas_call": triton_launch.launch},
    errors=(
        (r"shared memory|register (allocation|spill)|too many resources", "on_chip_memory"),
        (r"power.of.(2|two)|dot requires|must be >= 16|number of elements", "illegal_tile"),
    ),
    illegal=_illegal,
    validate=jax_mlir.verify_triton_ir,
)
