"""The passes that take a launch to Pallas's Triton back end, in order."""

from dataclasses import dataclass
from typing import Self

from max_evol.compiler import ir
from max_evol.compiler.backends.triton.state import TritonKernel
from max_evol.compiler.backends.triton.strategies import STRATEGIES
from max_evol.compiler.backends.triton.windows import choose_windows
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.memory.refs import Addressing
from max_evol.compiler.passes.accesses import choose_strategies, lower_accesses, name_tile_starts
from max_evol.compiler.passes.annotations import drop_implicit_checks, mark_nonnegative_divisions
from max_evol.compiler.passes.cleanup import hoist_program_ids, remove_dead_code
from max_evol.compiler.passes.dots import forming
from max_evol.compiler.passes.fills import drop_fills
from max_evol.compiler.passes.integer_widths import measures_offsets, narrow_integers, needed_width
from max_evol.compiler.passes.locks import expand_locks, refuse_swaps
from max_evol.compiler.passes.runner import PassRunner
from max_evol.compiler.schedule import Schedule


@dataclass(frozen=True)
class TritonOptions:
    """The parts of a schedule that change a kernel's text."""

    addressing: Addressing
    drop_fill: bool
    wide_integers: bool
    form_dots: bool

    @classmethod
    def of(cls, schedule: Schedule, launch: Launch) -> Self:
        addressing: Addressing = "flat" if schedule.addressing == "flat" else "proved"
        drop_fill = bool(schedule.values.get(f"{launch.prefix}drop_fill"))
        dots = bool(schedule.values.get(launch.prefix + forming.KNOB)) and can_form_dots(launch)
        return cls(addressing, drop_fill, schedule.wide_integers, dots)


def can_form_dots(launch: Launch) -> bool:
    """Whether there are dots to form, and Triton takes their tiles at every size."""
    formed = forming.form_dots(launch)
    return formed is not launch and forming.has_whole_tiles(formed)


def run_passes(launch: Launch, options: TritonOptions, run: PassRunner) -> TritonKernel:
    launch = run(expand_locks, launch)
    if options.form_dots:
        launch = run(forming.form_dots, launch)
    if options.drop_fill:
        launch = run(drop_fills, launch)
    kernel = run(TritonKernel, launch, options.addressing)
    run(refuse_swaps, kernel)
    run(name_tile_starts, kernel)
    run(mark_nonnegative_divisions, kernel)
    run(drop_implicit_checks, kernel)
    run(choose_windows, kernel)
    run(choose_strategies, kernel, STRATEGIES)
    run(lower_accesses, kernel)
    run(hoist_program_ids, kernel.body, kernel.names)
    run(remove_dead_code, kernel.body)
    run(choose_integer_width, kernel, options.wide_integers)
    return kernel


def choose_integer_width(kernel: TritonKernel, keep_wide: bool) -> None:
    """Decide how wide the source's int64 arithmetic is, and narrow it where 32 bits are enough."""
    body = kernel.body
    kernel.width = needed_width(body)
    if keep_wide and any(value.dtype == "int64" for value in ir.values(body)):
        kernel.width = "wide"
    kernel.measures_offsets = measures_offsets(body)
    flat = any(ref.is_wide and len(ref.shape) == 1 for ref in kernel.refs)
    if kernel.width == "narrow" and (flat or kernel.measures_offsets):
        kernel.width = "either"  # with x64 on, an offset may then pass 2**31
    if kernel.width == "narrow":
        narrow_integers(body, kernel.names)
