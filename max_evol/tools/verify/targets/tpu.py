"""Mosaic TPU."""

from collections.abc import Iterator
from typing import Any

from jax import lax

from max_evol.tools.verify import walk
from max_evol.tools.verify.targets import TargetChecks
from max_evol.tools.verify.tpu import compiler, interpreter


def _coarse_dots(kernel: Any) -> Iterator[tuple[str, Any]]:
    """Yield each float32 dot that a TPU rounds to bfloat16. No interpreter shows that rounding."""
    equations = list(walk.live_within(kernel))
    widened = {
        eqn.outvars[0]
        for eqn in equations
        if eqn.primitive.name == "convert_element_type" and eqn.invars[0].aval.dtype == "bfloat16"
    }
    for eqn in (eqn for eqn in equations if eqn.primitive.name == "dot_general"):
        exact = eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2
        if not exact and any(v.aval.dtype == "float32" and v not in widened for v in eqn.invars):
            yield 'a TPU rounds the operands of this dot to bfloat16: pass precision="highest"', eqn


BACKEND = TargetChecks(
    custom_calls=("tpu_custom_call",),
    runs_on=lambda device: device.platform == "tpu",
    launchers={"pallas_call": interpreter.launch},
    errors=(
        (
            r"E1001|memory space [vs]mem|\b[vs]mem\b.{0,60}(exceed|limit)|exceed.{0,80}[vs]mem",
            "on_chip_memory",
        ),
        (r"E2003|divisible by 8|block shape|aligned|multiple of", "illegal_tile"),
    ),
    inexact=_coarse_dots,
    lower_for_chip=compiler.lower,
)
