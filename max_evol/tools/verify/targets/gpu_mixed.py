"""Both GPU back ends in one port. Each kernel has the checks of the one that launches it."""

from typing import Any

from max_evol.tools.verify.targets import TargetChecks, gpu, gpu_triton

_MOSAIC, _TRITON = gpu.BACKEND, gpu_triton.BACKEND


def _checks_of(kernel: Any) -> TargetChecks:
    return _TRITON if kernel.primitive.name in _TRITON.launchers else _MOSAIC


BACKEND = TargetChecks(
    custom_calls=_MOSAIC.custom_calls + _TRITON.custom_calls,
    runs_on=_MOSAIC.runs_on,
    launchers={**_MOSAIC.launchers, **_TRITON.launchers},
    errors=_MOSAIC.errors + _TRITON.errors,
    illegal=lambda kernel: _checks_of(kernel).illegal(kernel),
    inexact=lambda kernel: _checks_of(kernel).inexact(kernel),
    validate=_TRITON.validate,
)
