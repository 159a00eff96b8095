"""How to check the ports of each of Pallas's back ends. These run in a candidate's worker.

A target's record names its `TargetChecks`, so targets that share a back end share a file here.
"""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from max_evol.compiler.targets import targets
from max_evol.failure import Kind


@dataclass(frozen=True)
class TargetChecks:
    """What the ladder must know of a back end to lower, simulate and diagnose its kernels."""

    custom_calls: tuple[str, ...]  # the lowered module has one of them for each kernel
    runs_on: Callable[[Any], bool]  # a JAX device, where `--chip` names no card
    launchers: Mapping[str, Any]  # the simulator of each kernel primitive
    errors: tuple[tuple[str, Kind], ...]  # patterns in the compiler's messages; the first wins
    # What the device's compiler would refuse in a kernel that lowers, each with its equation.
    illegal: Callable[[Any], Iterable[tuple[str, Any]]] = lambda _: ()
    # What the device would round more coarsely than any interpreter shows, or may get wrong.
    inexact: Callable[[Any], Iterable[tuple[str, Any]]] = lambda _: ()
    # Raises for a lowered module that the device's compiler would not even read.
    validate: Callable[[Any], None] = lambda _: None
    # Where the device's compiler runs without the device: lowers a port's jaxpr for a chip.
    lower_for_chip: Callable[[Any, str], Any] | None = None


def backend(target: str) -> TargetChecks:
    """Import and return the checks that a target's record names."""
    return pkgutil.resolve_name(targets()[target].checks)


def compute_capability(device: Any) -> float:
    """Return a JAX device's compute capability, or 0 for anything but an NVIDIA GPU."""
    nvidia = device.platform == "gpu" and device.device_kind.startswith(("NVIDIA", "Tesla"))
    return float(device.compute_capability) if nvidia else 0.0
