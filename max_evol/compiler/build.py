"""The compiler as the agents and the search see it. It imports neither JAX nor Triton."""

import dataclasses
import importlib
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Protocol

import numpy as np

from max_evol.compiler.analysis import cost
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.analysis.cost import WorkCount
from max_evol.compiler.ir.program import Launch, Program, forward_only, launches
from max_evol.compiler.ir.static import Number
from max_evol.compiler.memory.access_patterns import Pattern
from max_evol.compiler.passes.runner import PassRunner
from max_evol.compiler.passes.state import KernelLowering
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.schedule import Knob, Schedule, TargetName
from max_evol.compiler.targets import back_ends, targets
from max_evol.failure import Failure, FailureError


class Backend(Protocol):
    """What the module `backend` of a target's package defines."""

    def lower(
        self, program: Program, launch: Launch, schedule: Schedule, run: PassRunner
    ) -> KernelLowering:
        """Run the target's passes on one launch."""

    def emit(self, program: Program, schedule: Schedule) -> str:
        """Return the text of the port. The schedule has a value for every knob."""

    def decisions(self, program: Program, schedule: Schedule) -> list[str]:
        """Return what the port does differently from its source, and what in it is slow."""

    def knobs(self, program: Program) -> list[Knob]: ...

    def first_schedule(self, program: Program) -> dict[str, Number]:
        """Return the knobs that a first port sets otherwise than the plain one, their defaults."""

    def seeds(self, program: Program) -> list[dict[str, Number]]: ...

    def min_smem_bytes(self, launch: Launch, symbols: Mapping[str, Number]) -> int: ...


TARGETS = tuple(target.name for target in back_ends())
SLOW = "Slow:"  # starts a decision that says that the port is likely to be slower than its source
_UNCHECKED_BACKWARD = "the port of a backward pass did not pass its checks"


def backend(target: TargetName) -> Backend:
    return typing.cast(Backend, importlib.import_module(f"{targets()[target].package}.backend"))


@dataclasses.dataclass(frozen=True)
class AccessSummary:
    kernel: str
    parameter: str
    line: int
    pattern: Pattern
    from_table: bool  # a value from memory decides where it starts


def emit(program: Program, schedule: Schedule, target: TargetName) -> str:
    """Return the text of the port. Raise FailureError for what the target or schedule rules out."""
    return _with_gradients_if_possible(backend(target).emit, program, schedule, target)


def decisions(program: Program, schedule: Schedule, target: TargetName) -> list[str]:
    """Return what that port does differently from its source, and what in it is slow."""
    return _with_gradients_if_possible(backend(target).decisions, program, schedule, target)


def lost_gradients(program: Program, schedule: Schedule, target: TargetName) -> str | None:
    """Return why that port lacks gradients which the program has, or None if it lacks none."""
    if not any(function.backward for function in program.functions):
        return None
    if not schedule.gradients:
        return _UNCHECKED_BACKWARD
    try:
        _written(backend(target).emit, program, schedule, target)
    except FailureError as error:
        return _in_a_line(error.failure)
    return None


def completed(program: Program, schedule: Schedule, target: TargetName) -> Schedule:
    """Return the schedule with a value for every knob, those of backward kernels too."""
    every = (*backend(target).knobs(program), *knobs(program, target))
    values = {knob.name: schedule.values.get(knob.name, knob.default) for knob in every}
    return dataclasses.replace(schedule, values=values)


def _with_gradients_if_possible[T](
    write: Callable[[Program, Schedule], T],
    program: Program,
    schedule: Schedule,
    target: TargetName,
) -> T:
    if not any(function.backward for function in program.functions):
        return _written(write, program, schedule, target)
    reason = _UNCHECKED_BACKWARD
    if schedule.gradients:
        try:
            return _written(write, program, schedule, target)
        except FailureError as error:
            reason = _in_a_line(error.failure)
    return _written(write, forward_only(program, reason), schedule, target)


def _in_a_line(failure: Failure) -> str:
    return f"{PurePath(str(failure.file)).name}:{failure.line}: {failure.message.splitlines()[0]}"


def _written[T](
    write: Callable[[Program, Schedule], T],
    program: Program,
    schedule: Schedule,
    target: TargetName,
) -> T:
    try:
        return write(program, completed(program, schedule, target))
    except RefusedError as error:
        file = error.file or launches(program)[0].kernel.file
        more = "".join(f"\n{other.file or file}:{other.line}: {other}" for other in error.others)
        raise FailureError(
            Failure("translate", error.kind, f"{error}{more}", file, error.line or None)
        ) from None


def knobs(program: Program, target: TargetName) -> list[Knob]:
    """Return what a search may vary. It times `forward`, so backward kernels are left out."""
    return backend(target).knobs(forward_only(program))


def default_schedule(program: Program, target: TargetName) -> Schedule:
    return Schedule({knob.name: knob.default for knob in knobs(program, target)})


def first_schedule(program: Program, target: TargetName) -> Schedule:
    """Return the default schedule, with what the target expects to be faster, backward too."""
    faster = backend(target).first_schedule(program)
    return Schedule(default_schedule(program, target).values | faster)


def seed_schedules(program: Program, target: TargetName) -> list[Schedule]:
    """Return where a search starts: the source's autotune configs, and what suits the target."""
    default = default_schedule(program, target).values
    seeds = (
        {name: seed.get(name, value) for name, value in default.items()}
        for seed in backend(target).seeds(forward_only(program)) or [{}]
    )
    return [Schedule(values) for values in {repr(seed): seed for seed in seeds}.values()]


def _reached(
    program: Program, schedule: Schedule, case_name: str
) -> Iterator[tuple[Launch, dict[str, Number]]]:
    for launch in launches(program):
        first = {launch.prefix + n: v for config in launch.configs[:1] for n, v in config.items()}
        tuned = {f"{launch.prefix}num_stages": 1, **first, **schedule.values}
        if (symbols := Bindings(launch).symbols(case_name, tuned)) is not None:
            yield launch, symbols


def tile_volume(program: Program, schedule: Schedule, case_name: str) -> int:
    """Return the bytes that one program holds on chip, in the launch where that is most."""
    volumes = (
        cost.tile_volume(launch, symbols, int(symbols[f"config.{launch.prefix}num_stages"]))
        for launch, symbols in _reached(program, schedule, case_name)
    )
    return max(volumes, default=0)


def min_smem_bytes(program: Program, schedule: Schedule, target: TargetName, case_name: str) -> int:
    """Return a lower bound on shared memory, safe for pruning."""
    complete = Schedule(default_schedule(program, target).values | schedule.values)
    reached = _reached(program, complete, case_name)
    return max((backend(target).min_smem_bytes(*pair) for pair in reached), default=0)


def work(
    program: Program, schedule: Schedule, case_name: str, tables: Mapping[str, np.ndarray]
) -> WorkCount | None:
    """Count the FLOPs and bytes of one traced call, or return None if it reaches no launch.

    `tables` holds the integer arguments of `forward`.
    """
    reached = list(_reached(program, schedule, case_name))
    tally = cost.WorkCounter(tables)
    for launch, symbols in reached:
        tally.add(launch, symbols)
    return tally.work() if reached else None


def summary(program: Program) -> list[AccessSummary]:
    """Return the pattern of each access in the forward pass."""
    found = []
    for launch in launches(forward_only(program)):
        kernel = KernelLowering(launch, "trusting")
        for access in kernel.accesses:
            starts = (atom for dim in access.dims for atom in dim.start.atoms)
            from_table = any(kernel.indexing.atoms[atom].loaded for atom in starts)
            op = access.op
            found.append(
                AccessSummary(launch.kernel.name, op.parameter, op.line, access.pattern, from_table)
            )
    return list(dict.fromkeys(found))
