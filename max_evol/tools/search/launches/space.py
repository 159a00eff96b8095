"""One kernel's part of a port: its knobs, its seeds, and which of their values can be built."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from max_evol.compiler import build
from max_evol.compiler.ir import host
from max_evol.compiler.ir.program import Function, Launch, Program, launches
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.schedule import Schedule, TargetName
from max_evol.failure import Failure, FailureError
from max_evol.tools.bench.records import kernel_in
from max_evol.tools.search import genomes, pruning
from max_evol.tools.search.genomes import Genome
from max_evol.tools.search.records import sha256


class KernelSpace:
    """The schedules of the launches that share a prefix."""

    def __init__(
        self,
        program: Program,
        target: TargetName,
        start: Schedule,
        prefix: str,
        cases: Collection[str],
        shared_memory: int,
    ) -> None:
        """`start` has a value for every knob. A schedule must fit on chip in each of `cases`."""
        every = launches(program)
        own = [launch for launch in every if launch.prefix == prefix]
        prefixes = {launch.prefix for launch in every}
        self.prefix, self.name = prefix, own[0].kernel.name
        self.knobs = [
            knob
            for knob in build.backend(target).knobs(program)
            if prefix_of(knob.name, prefixes) == prefix
        ]
        self.start = genomes.from_values(self.knobs, start.values)
        self._parts = [_alone(program, launch) for launch in own]
        self._target, self._schedule = target, start
        self._cases, self._shared_memory = cases, shared_memory

    def digest(self, genome: Genome) -> str:
        """Return a hash of the kernel's code, or raise FailureError if it cannot be built or fit.

        It writes this kernel's launches alone, which takes a fraction of a whole port's time.
        """
        schedule = self._with(genome)
        with _as_failure():
            volumes = self._tile_volume(schedule), self._tile_volume(self._schedule)
            why = pruning.why_too_large(self.smem_bytes(genome), *volumes, self._shared_memory)
        if why and genome != self.start:
            raise FailureError(Failure("evolve", "on_chip_memory", why))
        return sha256("".join(written(part, schedule, self._target) for part in self._parts))

    def smem_bytes(self, genome: Genome) -> int:
        """Return a lower bound on the shared memory that the kernel needs."""
        schedule, pairs = self._with(genome), itertools.product(self._parts, self._cases)
        return max(build.min_smem_bytes(part, schedule, self._target, case) for part, case in pairs)

    def _tile_volume(self, schedule: Schedule) -> int:
        pairs = itertools.product(self._parts, self._cases)
        return max(build.tile_volume(part, schedule, case) for part, case in pairs)

    def _with(self, genome: Genome) -> Schedule:
        values = self._schedule.values | genomes.to_values(self.knobs, genome)
        return replace(self._schedule, values=values)


def prefix_of(knob: str, prefixes: Iterable[str]) -> str | None:
    """Return the prefix of the kernel that a knob is for. One prefix may start another."""
    return max(filter(knob.startswith, prefixes), key=len, default=None)


def written(program: Program, schedule: Schedule, target: TargetName) -> str:
    """Return a port's text, or raise FailureError, also where it would lose its gradients."""
    with _as_failure():
        return build.backend(target).emit(program, schedule)


def named_in(text: str, spaces: Iterable[KernelSpace]) -> set[KernelSpace]:
    """Return the kernels that a text names."""
    by_name = {space.name: space for space in spaces}
    found = (kernel_in(word, by_name) for word in set(re.findall(r"\w+", text)))
    return {by_name[name] for name in found if name}


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except FailureError:
        raise
    except RefusedError as error:
        raise FailureError(Failure("translate", error.kind, str(error))) from None
    except Exception as error:  # a fault of ours at one schedule must not cost the user the rest
        message = f"the compiler raised {type(error).__name__}: {error}"
        raise FailureError(Failure("translate", "exception", message)) from error


def _alone(program: Program, launch: Launch) -> Program:
    """Return a program of one launch. Its text is only to be hashed: it defines no sizes."""
    results = host.TupleOf(tuple(map(host.Var, launch.definitions())))
    function = Function("forward", (), ("object",), None, (launch, host.Return(results)))
    return replace(program, functions=(function,), forward=function.name, constants=())
