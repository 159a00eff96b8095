"""The `gpu-mixed` target's implementation of `build.Backend`: each launch by one of two others."""

import functools
import re
from collections.abc import Mapping

from max_evol.compiler.backends.mixed import ON_TRITON
from max_evol.compiler.backends.mosaic_gpu import backend as mosaic
from max_evol.compiler.backends.mosaic_gpu.choice import needs_x64
from max_evol.compiler.backends.triton import backend as triton
from max_evol.compiler.backends.triton.launch import write_launch
from max_evol.compiler.emit.definitions import runtime_definitions
from max_evol.compiler.emit.module import ModuleWriter
from max_evol.compiler.ir.program import Launch, Program, launches
from max_evol.compiler.ir.static import Number
from max_evol.compiler.passes.runner import PassRunner
from max_evol.compiler.passes.state import KernelLowering
from max_evol.compiler.schedule import Knob, Schedule

_IMPORTS = mosaic.IMPORTS | {"pltriton": "from jax.experimental.pallas import triton as pltriton"}


def lower(program: Program, launch: Launch, schedule: Schedule, run: PassRunner) -> KernelLowering:
    chosen = triton if _is_on_triton(launch, schedule) else mosaic
    lowered: KernelLowering = chosen.lower(program, launch, schedule, run)
    return lowered


def emit(program: Program, schedule: Schedule) -> str:
    return _written(program, schedule)[0]


def decisions(program: Program, schedule: Schedule) -> list[str]:
    return list(dict.fromkeys(_written(program, schedule)[1].notes))


def knobs(program: Program) -> list[Knob]:
    """Return the knobs of both. Where they share a name, Triton takes any of Mosaic's values."""
    prefixes = (launch.prefix for launch in launches(program))
    own = (
        Knob(each + ON_TRITON, "option", False, (False, True), "layout", True) for each in prefixes
    )
    found: dict[str, Knob] = {}
    for knob in (*mosaic.knobs(program), *triton.knobs(program), *own):
        found.setdefault(knob.name, knob)
    return list(found.values())


def first_schedule(program: Program) -> dict[str, Number]:
    return mosaic.first_schedule(program)


def seeds(program: Program) -> list[dict[str, Number]]:
    moved: dict[str, Number] = {launch.prefix + ON_TRITON: True for launch in launches(program)}
    first, *others = mosaic.seeds(program) or [{}]
    return [first, *(seed | moved for seed in triton.seeds(program)), *others]


def min_smem_bytes(launch: Launch, symbols: Mapping[str, Number]) -> int:
    if symbols.get(f"config.{launch.prefix}{ON_TRITON}"):
        return triton.min_smem_bytes(launch, symbols)
    return mosaic.min_smem_bytes(launch, symbols)


def _is_on_triton(launch: Launch, schedule: Schedule) -> bool:
    return bool(schedule.values.get(launch.prefix + ON_TRITON))


def _written(program: Program, schedule: Schedule) -> tuple[str, ModuleWriter]:
    moved = [launch for launch in launches(program) if _is_on_triton(launch, schedule)]
    helpers = runtime_definitions("gpu_triton")
    module = ModuleWriter(
        program,
        "Pallas's Mosaic GPU back end, for Hopper",
        _IMPORTS,
        mosaic.RUNTIME,
        needs_x64=needs_x64(program, schedule) or triton.has_wide_kernel(moved, schedule),
        more_helpers={_respelled(name): _respelled(code) for name, code in helpers.items()},
    )
    if names := ", ".join(dict.fromkeys(f"`{launch.kernel.name}`" for launch in moved)):
        module.notes.append(f"On Pallas's Triton back end, which JAX has deprecated: {names}.")

    def write(launch: Launch) -> list[str]:
        if _is_on_triton(launch, schedule):
            return write_launch(module, schedule, launch, _respelled)
        return mosaic.write_launch(module, schedule, launch)

    return mosaic.write_port(module, schedule, write), module


def _respelled(code: str) -> str:
    """Rename what the Triton back end's code calls by a name that Mosaic GPU's has too."""
    names = _shared_names()
    return re.sub(r"(?<![\w.])\w+", lambda word: names.get(word[0], word[0]), code)


@functools.cache
def _shared_names() -> dict[str, str]:
    taken = {name for module in mosaic.RUNTIME for name in runtime_definitions(module)}
    shared = taken & runtime_definitions("gpu_triton").keys()
    return {"plgpu": "pltriton"} | {name: f"_triton{name}" for name in shared}
