"""Pallas's Triton back end."""

from max_evol.tools.verify.simulator import triton_launch
from max_evol.tools.verify.targets import Backend, compute_capability

BACKEND = Backend(
    title="Pallas's Triton back end",
    custom_call="__gpu$xla.gpu.triton",
    runs_on=lambda device: compute_capability(device) >= 8,
    launchers={"pallas_call": triton_launch.launch},
    errors=(
        (r"shared memory|register (allocation|spill)|too many resources", "on_chip_memory"),
        (r"power.of.(2|two)|dot requires|must be >= 16|number of elements", "illegal_tile"),
    ),
)
