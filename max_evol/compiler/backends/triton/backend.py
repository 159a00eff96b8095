"""The `gpu-triton` target's implementation of `build.Backend`."""

import functools
from collections.abc import Iterable, Mapping

from max_evol.compiler.analysis import cost
from max_evol.compiler.analysis.autotune_space import config_seeds, source_knobs
from max_evol.compiler.backends.triton.launch import fixed_option, lowered, write_launch
from max_evol.compiler.backends.triton.passes import TritonOptions, can_form_dots, run_passes
from max_evol.compiler.backends.triton.state import TritonKernel
from max_evol.compiler.emit.module import ModuleWriter
from max_evol.compiler.ir import static
from max_evol.compiler.ir.program import Launch, Program, launches
from max_evol.compiler.ir.static import Number
from max_evol.compiler.passes.dots import forming
from max_evol.compiler.passes.fills import drop_fills
from max_evol.compiler.passes.runner import PassRunner
from max_evol.compiler.schedule import Knob, Schedule

_WARPS = (1, 2, 4, 8, 16, 32)
_STAGES = (1, 2, 3, 4, 5, 6)


def lower(program: Program, launch: Launch, schedule: Schedule, run: PassRunner) -> TritonKernel:
    return run_passes(launch, TritonOptions.of(schedule, launch), run)


def emit(program: Program, schedule: Schedule) -> str:
    module = ModuleWriter(
        program,
        "Pallas's Triton back end",
        {"plgpu": "from jax.experimental.pallas import triton as plgpu"},
        ("gpu_triton", "arithmetic", "host"),
        needs_x64=program.needs_x64 or has_wide_kernel(launches(program), schedule),
    )
    write = functools.partial(write_launch, module, schedule)
    return module.text(schedule.values, write, small_tiles=forming.shortest_dots(program))


def has_wide_kernel(among: Iterable[Launch], schedule: Schedule) -> bool:
    return any(lowered(each, TritonOptions.of(schedule, each)).width == "wide" for each in among)


def knobs(program: Program) -> list[Knob]:
    found: dict[str, Knob] = {}
    for launch in launches(program):
        # Stages matter only to loads in a loop.
        stages = _STAGES if cost.looped_loads(launch.kernel.body) else ()
        own = [
            Knob(
                f"{launch.prefix}num_warps",
                "warps",
                *_option(program, launch, "num_warps", _WARPS),
                "layout",
            ),
            Knob(
                f"{launch.prefix}num_stages",
                "stages",
                *_option(program, launch, "num_stages", stages),
                "pipelining",
                True,
            ),
        ]
        if drop_fills(launch) is not launch:
            own.append(
                Knob(f"{launch.prefix}drop_fill", "option", False, (False, True), "sparsity")
            )
        own += forming.dot_knobs(launch) if can_form_dots(launch) else ()
        for knob in (*source_knobs(launch), *own):
            found.setdefault(knob.name, knob)
    return list(found.values())


def _option(
    program: Program, launch: Launch, name: str, choices: tuple[int, ...]
) -> tuple[Number, tuple[Number, ...]]:
    configured = [config[name] for config in launch.configs if name in config]
    default = fixed_option(program, launch, name) or 0
    return default, tuple(sorted({default, *configured, *choices}))


def first_schedule(program: Program) -> dict[str, Number]:
    gaining = filter(forming.clearly_gains, launches(program))
    return {launch.prefix + forming.KNOB: True for launch in gaining if can_form_dots(launch)}


def seeds(program: Program) -> list[dict[str, Number]]:
    flags = (
        each.prefix + name for each in launches(program) for name in ("drop_fill", forming.KNOB)
    )
    cheap: dict[str, Number] = dict.fromkeys(flags, True)
    return [seed | cheap for seed in config_seeds(program) or [{}]]


def min_smem_bytes(launch: Launch, symbols: Mapping[str, Number]) -> int:
    """Count a dot's pipelined operands once a stage, less the one that older cards leave out."""
    stages = static.evaluate(static.Sym(f"config.{launch.prefix}num_stages"), symbols)
    if symbols.get(f"config.{launch.prefix}{forming.KNOB}") and can_form_dots(launch):
        launch = forming.form_dots(launch)
    return int(max(stages - 1, 1)) * cost.staged_bytes(launch, symbols)


def decisions(program: Program, schedule: Schedule) -> list[str]:
    return []
