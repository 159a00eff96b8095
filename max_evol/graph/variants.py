"""Makes a finished port serve more calls: other float types, flags, and traced integers.

It comes after the search, so no variant can cost the port that was asked for, or slow it. The wider
module is delivered only if it passes the ladder on the variants' cases, and on each of the others
for which it lowers to another program than the first module does.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from max_evol.agents.records import PortModule
from max_evol.capture.records import Array, Capture, Case
from max_evol.capture.variant_records import COMBINED, CallChange, CallVariant
from max_evol.compiler import build
from max_evol.compiler.ir.program import Program, launches
from max_evol.compiler.schedule import Schedule, TargetName
from max_evol.compiler.targets import targets
from max_evol.failure import Failure, FailureError
from max_evol.graph import faults, modules, proofs
from max_evol.graph.context import RunContext
from max_evol.graph.tracing import trace_source
from max_evol.tools.report.result import PropertyCheck
from max_evol.tools.verify.ladder import Ladder
from max_evol.tools.verify.outputs import claimed_by
from max_evol.tools.verify.records import Numerics

_VARIANTS = "max_evol.capture.variants"
_NOTE = "Also checked for: "  # in the port's docstring, from which `verify` reads them back
_EVERY = "and their combinations"
# Each variant may add a copy of every launch, which the port's reader and its checks pay for.
_MOST_LAUNCHES, _FEWEST_VARIANTS, _MOST_VARIANTS = 36, 2, 11
_ROUNDS = 3
_TOO_MANY = "not tried, to keep the port short: add such a call to get_check_inputs()"


@dataclass(frozen=True)
class WiderPort:
    """A module that also serves some variants, with all that it was made from and checked on."""

    module: PortModule
    proof: Numerics
    capture: Capture
    program: Program


@dataclass
class Widening:
    """The attempt to widen one of the compiler's ports."""

    context: RunContext
    module: PortModule
    proof: Numerics
    _findings: dict[str, PropertyCheck] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._capture, self._program = self.context.capture, self.context.program
        self._schedule = self.module.schedule or Schedule()
        self._gradients = _claims_gradients(self._capture, modules.read(self.module, "deliver"))

    @property
    def findings(self) -> list[PropertyCheck]:
        return list(self._findings.values())

    def run(self) -> WiderPort | None:
        """Return the port with each variant that passes, or None if there is none."""
        kept = self._portable()
        for _ in range(_ROUNDS):
            if not kept:
                return None
            self.context.note(f"checking it for {_listed(kept)}")
            try:
                wider = self._checked(kept)
            except FailureError as error:
                kept = self._without_culprit(kept, error.failure)
                continue
            self._findings |= {v.name: _finding(v, True, v.problem) for v in kept}
            return wider
        self._findings |= {v.name: _finding(v, None, "too many others failed") for v in kept}
        return None

    def _portable(self) -> list[CallVariant]:
        """Return the variants that the source runs and the compiler ports: single changes first."""
        room = _MOST_LAUNCHES // max(len(launches(self._program)), 1)
        room = min(max(room, _FEWEST_VARIANTS), _MOST_VARIANTS)
        singles = [CallVariant((change,)) for change in _changes(self.context, self._capture)]
        self._findings |= {each.name: _finding(each, None, _TOO_MANY) for each in singles}
        kept = self._tried(singles[:room])
        combined = _combinations([each.changes[0] for each in kept])
        return kept + self._tried(list(itertools.islice(combined, room - len(kept))))

    def _tried(self, wanted: list[CallVariant]) -> list[CallVariant]:
        kept = []
        for variant in _captured(self.context, self._capture, wanted, self._gradients):
            if not variant.cases:
                self._findings[variant.name] = _finding(variant, False, variant.problem)
            elif _is_given(variant, self._capture):
                self._findings[variant.name] = _finding(variant, True)
            elif len(variant.changes) > 1 or self._compiles(variant):
                kept.append(variant)
        return kept

    def _compiles(self, variant: CallVariant) -> bool:
        """Whether a variant can be ported. By itself, that is quickly known."""
        alone = replace(self._capture, cases=variant.cases, bench=variant.cases[0])
        # Only beside the source's own call may a back end give it another lowering.
        for capture in (alone, _with_cases(self._capture, [variant])):
            try:
                self._written(trace_source(self.context.workers.source, capture), variant.cases)
                return True
            except FailureError as error:
                failure = error.failure
            if failure.kind != "illegal_tile":
                break
        self._note_failure([variant], failure)
        return False

    def _written(self, program: Program, cases: Sequence[Case]) -> str:
        lost = build.lost_gradients(program, self._schedule, self.module.target)
        if not any(function.backward for function in program.functions):
            lost = program.notes[0] if program.notes else "the backward pass is not ported"
        if lost and any(case.gradient for case in cases):
            raise FailureError(Failure("translate", "unsupported", lost))
        return build.emit(program, self._schedule, self.module.target)

    def _checked(self, variants: list[CallVariant]) -> WiderPort:
        context, first = self.context, self.module
        capture = _with_cases(self._capture, variants)
        program = trace_source(context.workers.source, capture)
        if self._program.forward != program.forward:  # it only hands its arguments on
            own = tuple(each for each in program.functions if each.name != program.forward)
            program = replace(program, functions=own, forward=self._program.forward)
        noted = replace(program, notes=(f"{_NOTE}{_listed(variants)}.", *program.notes))
        module = modules.write(
            context,
            self._written(noted, [case for each in variants for case in each.cases]).encode(),
            target=first.target,
            schedule=first.schedule,
            mutation="more types and flags",
            parent=modules.row(context, first).key,
        )
        ladder = context.workers.executor.place(
            Ladder,
            capture,
            first.target,
            context.folder.work / "ladder",
            worker=context.workers.candidate,
            chip=context.request.chip,
            most_workers=context.request.lanes,
        )
        known = [case.name for case in (*self._capture.cases, *self._capture.extents)]
        with ladder:
            if not ladder.settle(modules.pinned(first), modules.pinned(module), known):
                message = "it would change the code for the source's own call"
                raise FailureError(Failure("compile", "structure", message))
            proof = ladder.verify(modules.pinned(module))
        earlier = proofs.carried_over(self.proof, first, module)
        return WiderPort(module, proofs.extended(earlier, proof), capture, program)

    def _without_culprit(self, kept: list[CallVariant], failure: Failure) -> list[CallVariant]:
        """Drop the variant whose case failed, and those that build on it.

        A failure that names none is put down to the combinations, and then to all but the types.
        """
        case = failure.evidence.get("case")
        named = [v for v in kept if any(each.name == case for each in v.cases)]
        blamed = [v for v in kept if named and set(named[0].changes) <= set(v.changes)]
        blamed = blamed or [v for v in kept if len(v.changes) > 1]
        blamed = blamed or [v for v in kept if v.changes[0].kind != "dtype"] or kept
        self._note_failure(blamed, failure)
        return [variant for variant in kept if variant not in blamed]

    def _note_failure(self, variants: Iterable[CallVariant], failure: Failure) -> None:
        faults.raise_if_machine_fault(failure, self.context.folder)
        why = failure.message.partition("\n")[0]
        self._findings |= {variant.name: _finding(variant, False, why) for variant in variants}


def hold_to_claims(context: RunContext, code: bytes, target: TargetName) -> None:
    """Add to the run's cases those of each variant that a module's docstring lists."""
    if not (names := listed_variants(code, target)):
        return
    capture = context.capture
    known = {change.label: change for change in _changes(context, capture)}
    listed = (name.split(COMBINED) for name in names)
    wanted = [
        CallVariant(tuple(known[label] for label in labels))
        for labels in listed
        if known.keys() >= set(labels)
    ]
    if _EVERY in names:
        wanted += _combinations([variant.changes[0] for variant in wanted])
    variants = _captured(context, capture, wanted, _claims_gradients(capture, code))
    context.store(_with_cases(capture, variants))


def listed_variants(code: bytes, target: TargetName) -> list[str]:
    """Return the variants that a module's docstring lists, for both platforms or for this one."""
    own = "On a TPU: " if targets()[target].platform == "tpu" else "On a GPU: "
    text = code.decode(errors="replace")
    found = re.search(rf"(?ms)^- (?:{own})?{_NOTE}(.*?)\.\s*$", text)
    return " ".join(found[1].split()).split("; ") if found else []


def _listed(variants: list[CallVariant]) -> str:
    singles = [variant for variant in variants if len(variant.changes) == 1]
    every = list(_combinations([variant.changes[0] for variant in singles]))
    if every and len(variants) == len(singles) + len(every):
        return "; ".join([*(variant.name for variant in singles), _EVERY])
    return "; ".join(variant.name for variant in variants)


def _changes(context: RunContext, capture: Capture) -> list[CallChange]:
    function = f"{_VARIANTS}:possible_changes"
    return context.workers.source.call(function, list[CallChange], capture, step="capture")


def _captured(
    context: RunContext, capture: Capture, wanted: list[CallVariant], gradients: bool
) -> list[CallVariant]:
    if not wanted:
        return []
    function, arguments = f"{_VARIANTS}:capture_variants", (capture, wanted, gradients)
    return context.workers.source.call(function, list[CallVariant], *arguments, step="capture")


def _claims_gradients(capture: Capture, code: bytes) -> bool:
    return any(case.gradient for case in claimed_by(capture, code).cases)


def _combinations(changes: list[CallChange]) -> Iterable[CallVariant]:
    """Yield the variants of several changes, the fewest first. None has two types."""
    for count in range(2, len(changes) + 1):
        for chosen in itertools.combinations(changes, count):
            if sum(change.kind == "dtype" for change in chosen) < 2:
                yield CallVariant(chosen)


def _is_given(variant: CallVariant, capture: Capture) -> bool:
    """Whether one of the source's own cases is such a call already."""

    def form(case: Case) -> list[object]:
        trees = (*case.args, *case.kwargs.values())
        return [(t.dtype, len(t.shape)) if isinstance(t, Array) else t for t in trees]

    return any(form(case) == form(variant.cases[0]) for case in capture.cases if not case.entry)


def _with_cases(capture: Capture, variants: Iterable[CallVariant]) -> Capture:
    cases = {case.name: case for case in capture.cases}
    cases |= {case.name: case for variant in variants for case in variant.cases}
    return replace(capture, cases=tuple(cases.values()))


def _finding(variant: CallVariant, holds: bool | None, detail: str = "") -> PropertyCheck:
    return PropertyCheck(name=variant.name, holds=holds, detail=detail)
