"""The configs that Triton's autotuner chose, as values of a port's knobs."""

from collections.abc import Mapping

from max_evol.compiler import build
from max_evol.compiler.ir.program import Program, launches
from max_evol.compiler.ir.static import Number
from max_evol.compiler.schedule import TargetName

type KnobValues = dict[str, Number]


def source_choices(
    program: Program, target: TargetName, described: Mapping[str, str]
) -> dict[str, KnobValues]:
    """Return the config that Triton's autotuner chose, by each kernel's prefix.

    `described` has the choices as `Measurement.source_configs` does. One is left out unless the
    target can follow all of it, since a tile suits only the warps that it was chosen with.
    """
    knobs = {knob.name: knob for knob in build.backend(target).knobs(program)}
    chosen: dict[str, KnobValues] = {}
    for launch in launches(program):
        settings = set(described.get(launch.kernel.name, "").partition(" | ")[0].split(", "))
        for config in launch.configs:
            values = {launch.prefix + name: value for name, value in config.items()}
            offered = all(n in knobs and v in knobs[n].choices for n, v in values.items())
            if offered and settings.issuperset(f"{name}={v}" for name, v in config.items()):
                chosen[launch.prefix] = values
    return chosen
