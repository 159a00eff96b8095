"""What a search may vary, and how a choice of values becomes a module."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from max_evol.capture.records import Array, Capture
from max_evol.compiler import build
from max_evol.compiler.analysis.cost import WorkCount
from max_evol.compiler.ir.program import Program
from max_evol.compiler.ir.static import Number
from max_evol.compiler.schedule import Knob, Schedule, TargetName
from max_evol.tools.search.source_configs import source_choices


class Space(Protocol):
    """The candidates of a search: its knobs, and the module for each choice of their values."""

    @property
    def knobs(self) -> Sequence[Knob]: ...

    def seeds(self) -> Sequence[Mapping[str, Number]]:
        """Return the values worth trying before any mutation."""

    def write(self, schedule: Schedule) -> str:
        """Return the module's text. Raise FailureError if the values do not go together."""

    def tile_volume(self, schedule: Schedule) -> int | None:
        """Return the bytes that one program holds on chip, where that can be known."""

    def min_smem_bytes(self, schedule: Schedule) -> int:
        """Return a lower bound on the shared memory that the schedule needs."""


class ScheduleSpace:
    """The schedules of a program that the compiler has ported."""

    def __init__(
        self,
        program: Program,
        target: TargetName,
        case_name: str,
        source_configs: Mapping[str, str] | None = None,
    ) -> None:
        """The seeds begin with `source_configs`, which are what Triton's autotuner chose."""
        chosen = source_choices(program, target, source_configs) if source_configs else {}
        self._chosen = {name: value for each in chosen.values() for name, value in each.items()}
        self._program = program
        self._target: TargetName = target
        self._case_name = case_name
        self.knobs = build.knobs(program, target)

    def seeds(self) -> list[dict[str, Number]]:
        seeds = [seed.values for seed in build.seed_schedules(self._program, self._target)]
        return [seeds[0] | self._chosen, *seeds] if self._chosen else seeds

    def write(self, schedule: Schedule) -> str:
        return build.emit(self._program, schedule, self._target)

    def tile_volume(self, schedule: Schedule) -> int:
        return build.tile_volume(self._program, schedule, self._case_name)

    def min_smem_bytes(self, schedule: Schedule) -> int:
        return build.min_smem_bytes(self._program, schedule, self._target, self._case_name)


def source_work(program: Program, capture: Capture) -> WorkCount | None:
    """Count the FLOPs and bytes of one call at benchmark size, with index tables followed.

    It is counted at the source's first config, for every candidate: a schedule that wastes work
    has not done more.
    """
    case = capture.bench
    (forward,) = (function for function in program.functions if function.name == program.forward)
    names = [parameter.name for parameter in forward.parameters if parameter.kind == "positional"]
    keys = {
        name: tree.key
        for name, tree in (dict(zip(names, case.args, strict=False)) | case.kwargs).items()
        if isinstance(tree, Array) and tree.dtype.startswith(("int", "uint", "bool"))
    }
    tables = {}
    if keys and (path := case.inputs_file or case.tables_file):
        with np.load(path, allow_pickle=False) as file:  # reads only these arrays
            tables = {name: file[key] for name, key in keys.items() if key in file}
    return build.work(program, Schedule(), case.name, tables)
