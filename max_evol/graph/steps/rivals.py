"""The end of step 11: holds the best port so far against what its search could not reach.

That is the other back end under `auto`, for all kernels or for some, the configs that Triton's
autotuner chose, and each kernel tuned by itself, backward ones too. A rival is delivered only after
it has passed every check.
"""

import functools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from max_evol.agents.records import PortModule
from max_evol.compiler import build
from max_evol.compiler.ir.program import forward_only, launches
from max_evol.compiler.schedule import Schedule, TargetName
from max_evol.compiler.targets import targets, targets_to_try
from max_evol.failure import FailureError
from max_evol.graph import modules, search_devices
from max_evol.graph.context import RunContext
from max_evol.graph.contracts import Evolved, ToEvolve
from max_evol.graph.events import Event
from max_evol.graph.steps import capture
from max_evol.tools.report import wording
from max_evol.tools.search.launches import mixing, tuning
from max_evol.tools.search.launches.tuning import LaunchOptions, TunedLaunches
from max_evol.tools.search.source_configs import KnobValues, source_choices

# How much faster a rival must be, as the geometric mean over the forward pass and a training step.
_ON_THE_SAME_TARGET, _ON_A_MIX, _ON_ANOTHER = 1.01, 1.02, 1.05
_TRAINING_CASE = "bench/backward"
_OWN_WEIGHT = 2  # the first target gets this many times the tuning time of another


@dataclass(frozen=True)
class _Rival:
    module: PortModule
    reason: str  # a sentence for the user
    parts: tuple[Schedule, ...] = ()  # with only some of its changes, in case it fails a check


def can_tune_apart(module: PortModule, context: RunContext) -> bool:
    """Whether the compiler wrote this port, and it has several kernels to tune."""
    ours = module.schedule and not module.author and not context.request.experiment.values
    return bool(ours) and tuning.has_several_kernels(context.program)


def has_inference_kernels(context: RunContext) -> bool:
    """Whether a port that can train has a kernel which no training step runs."""
    trained = tuning.prefixes_run_in(context.program, _TRAINING_CASE)
    forward = tuning.prefixes_run_in(context.program, context.capture.bench.name)
    return bool(trained) and not set(forward) <= set(trained)


def challenge(best: Evolved, given: ToEvolve, context: RunContext, seconds: float) -> Evolved:
    """Return `best`, or a rival that beats it. Each kernel is tuned alone within `seconds`."""
    experiment, first = context.request.experiment, best.module
    compiled = given.module.schedule and first.schedule and not first.author
    if not compiled or experiment.values or not launches(context.program):
        return best
    card = context.capture.device
    others = [
        name
        for name in targets_to_try(given.asked or context.request.target)
        if name != first.target
        and not (given.attempts_on(name) or targets()[name].unmet_need(card))
    ]
    contest = _Contest(best, context)
    try:
        rivals = contest.with_gradients(others) or contest.faster(others, seconds)
        for rival in contest.with_parts(rivals):
            try:
                best = _adopted(rival, best, given, context)
                break
            except FailureError as error:
                note = f"A port for {rival.module.target} promised more, but failed: {error}"
                contest.notes.append(note)
    except KeyboardInterrupt:
        context.interrupted = True
    return best.model_copy(update={"notes": (*contest.notes, *best.notes)})


class _Contest:
    """Writes the rivals of one port, and times them without the source."""

    def __init__(self, best: Evolved, context: RunContext) -> None:
        self._first, self._timing, self._context = best.module, best.timing, context
        self._program = context.program
        self._trains = self._has_gradients(self._first.target, self._first.schedule or Schedule())
        self._calls = [False, True][: 1 + self._trains]  # whether each is a training step
        # The milliseconds of each kernel, by a port's hash and whether in training.
        self._known_ms: dict[tuple[str, bool], Mapping[str, float]] = {}
        self.notes: list[str] = []

    def with_gradients(self, others: list[TargetName]) -> list[_Rival]:
        """Return the ports on other targets that have the gradients which this one lacks."""
        reason = f"Fell back from {self._first.target} to {{}}, which keeps the gradients."
        return [
            _Rival(module, reason.format(target))
            for target in ([] if self._trains else others)
            if self._has_gradients(target, schedule := self._start(target, training=False))
            and (module := self._written(target, schedule))
        ]

    def faster(self, others: list[TargetName], seconds: float) -> list[_Rival]:
        """Return the rivals that are clearly faster, the fastest first."""
        if not self._timing:
            return []
        rivals, share = [], seconds / (_OWN_WEIGHT + len(others))
        for target in (self._first.target, *others):
            if not self._context.interrupted:
                weight = _OWN_WEIGHT if target == self._first.target else 1
                rivals.append(self._tuned(target, share * weight))
        ports = {self._first.target: self._first} | {r.module.target: r.module for r in rivals if r}
        faster = self._clearly_faster([*rivals, *self._mixes(ports)])
        if not self._context.interrupted and all(
            r.module.target == self._first.target for r in faster
        ):
            self.notes += [self._why_not(target, ports.get(target)) for target in others]
        return faster

    def _why_not(self, target: TargetName, port: PortModule | None) -> str:
        ms = self._ms(port, training=False) if port else math.inf
        how = "did not build or run" if ms == math.inf else f"took {ms:.4g} ms forward"
        return f"Kept {self._first.target} for every kernel. The port for {target} {how}."

    def with_parts(self, rivals: list[_Rival]) -> Iterator[_Rival]:
        """Yield each rival and then, since it has failed, those of its parts that still gain."""
        for rival in rivals:
            yield rival
            parts = [self._rival(rival.module.target, each) for each in rival.parts]
            yield from self._clearly_faster(parts) if parts else ()

    def _mixes(self, ports: Mapping[TargetName, PortModule]) -> Iterator[_Rival | None]:
        """Yield the ports that take each kernel from the one of these that is faster in it."""
        for name, target in targets().items():
            if target.mix and ports.keys() >= set(target.parts) and not self._context.interrupted:
                main, other = (self._timed(ports[part]) for part in target.parts)
                if schedule := mixing.mixed_schedule(self._program, target.mix, main, other):
                    yield self._rival(name, schedule)

    def _timed(self, module: PortModule) -> mixing.TimedPort:
        schedule = build.completed(self._program, module.schedule or Schedule(), module.target)
        calls = [self._kernel_ms(module, training=each) for each in self._calls]
        return mixing.TimedPort(schedule, calls)

    def _clearly_faster(self, entrants: list[_Rival | None]) -> list[_Rival]:
        rivals = [each for each in entrants if each and each.module.sha256 != self._first.sha256]
        own = self._times(self._first) if rivals else []
        failing = "The port's training step fails at the benchmark's size."
        if own[1:] == [math.inf] and failing not in self.notes:
            self.notes.append(failing)
        gains = [self._gain(own, self._times(each.module), each.module.target) for each in rivals]
        ranked = sorted(
            zip(gains, rivals, strict=True),
            key=lambda pair: -pair[0] / self._needed(pair[1].module.target),
        )
        return [
            replace(each, reason=self._reason(each.module, gain)) for gain, each in ranked if gain
        ]

    def _gain(self, own: list[float], theirs: list[float], target: TargetName) -> float:
        """Return how many times as fast a rival is, or 0 unless it is clearly faster."""
        if own[1:] == theirs[1:] == [math.inf]:
            own, theirs = own[:1], theirs[:1]
        if math.inf in theirs or own[0] == math.inf:
            return 0.0
        gain = float((math.prod(own) / math.prod(theirs)) ** (1 / len(own)))
        return gain if gain > self._needed(target) else 0.0

    def _needed(self, target: TargetName) -> float:
        if target == self._first.target:
            return _ON_THE_SAME_TARGET
        return _ON_A_MIX if targets()[target].mix else _ON_ANOTHER

    def _reason(self, rival: PortModule, gain: float) -> str:
        over = " over the forward pass and a training step" if self._trains else ""
        how = f"was {gain:.2f} times as fast{over}"
        how = "can train at the benchmark's size" if gain == math.inf else how
        if rival.target == self._first.target:
            return f"With a config for each kernel by itself, the port {how}."
        return f"Chose {rival.target} over {self._first.target}: its port {how}."

    def _start(self, target: TargetName, *, training: bool) -> Schedule:
        """Return the first port's schedule, or the target's default, with Triton's choices."""
        own = self._first.schedule if target == self._first.target else None
        schedule = own or build.default_schedule(self._program, target)
        default = build.completed(self._program, Schedule(), target).values
        values = default | schedule.values
        for config in self._choices(target, training).values():
            if all(values[name] == default[name] for name in config):  # or a search has done better
                values |= config
        return replace(schedule, values=values)

    def _choices(self, target: TargetName, training: bool) -> dict[str, KnobValues]:
        described = self._timing.source_configs if self._timing else {}
        if training and any(name.endswith("num_warps") for name in self._knob_names(target)):
            described = self._training_configs | described
        return source_choices(self._program, target, described)

    def _knob_names(self, target: TargetName) -> list[str]:
        return [knob.name for knob in build.backend(target).knobs(self._program)]

    @functools.cached_property
    def _training_configs(self) -> dict[str, str]:
        try:
            return self._context.bench(self._first.target).training_configs()
        except FailureError:
            return {}

    def _tuned(self, target: TargetName, seconds: float) -> _Rival | None:
        began, schedule = (
            time.monotonic(),
            self._start(target, training=self._trains and seconds > 0),
        )
        first = self._rival(target, schedule)
        if not (first and seconds > 0):
            return first
        # If the training step cannot be timed, the forward kernels can still be tuned.
        for training in dict.fromkeys((self._trains, False)):
            left = max(seconds - (time.monotonic() - began), seconds / 2)
            found = self._search(target, schedule, left, training=training)
            if found and found.timed:
                rival = self._best_of(found, target, training=training) or first
                parts = (each for each in (*found.parts, schedule) if each != rival.module.schedule)
                return replace(rival, parts=tuple(parts))
            if not found or self._context.interrupted or found.stopped == "budget":
                break
        return first

    def _search(
        self, target: TargetName, start: Schedule, seconds: float, *, training: bool
    ) -> TunedLaunches | None:
        context, began = self._context, time.monotonic()
        try:
            options = LaunchOptions(
                seconds,
                training,
                (context.capture.bench.name, *[_TRAINING_CASE] * training),
                context.bench(target).shared_memory(),
                autotuned=self._choices(target, self._trains),
                recalled=self._recalled(target),
                seed=context.request.seed,
            )
            program = self._program if training else forward_only(self._program)
            with search_devices.kernel_timer(context, target) as timer:
                found = tuning.tune_launches(program, target, start, timer, options, self._progress)
        except FailureError as error:
            self.notes.append(f"The kernels for {target} could not be tuned: {error.failure}")
            return None
        context.interrupted |= found.stopped == "interrupted"
        summary = wording.launch_search(found.tried, time.monotonic() - began, found.stopped)
        self.notes.append(f"Tuned each kernel for {target} by itself: {summary}.")
        self.notes += [f"While tuning for {target}: {each}" for each in found.problems]
        return found

    def _best_of(
        self, found: TunedLaunches, target: TargetName, *, training: bool
    ) -> _Rival | None:
        """Return each kernel's best together, unless a round was faster as a whole."""
        self._context.emit(Event("evolve", "started", "timing the tuned kernels together"))
        for ran in sorted(found.timed, key=lambda ran: -ran.ms):  # a port's least time stays
            self._known_ms[ran.sha256, training] = ran.kernel_ms
        rival = self._rival(target, found.combined)
        ms = self._ms(rival.module, training=training) if rival else math.inf
        fastest = min(found.timed, key=lambda ran: ran.ms)
        is_faster = fastest.ms * _ON_THE_SAME_TARGET < ms
        return self._rival(target, fastest.schedule) if is_faster else rival

    def _recalled(self, target: TargetName) -> list[KnobValues]:
        context = self._context
        if not self._timing or "memory" in context.request.experiment.without:
            return []
        known = context.db.known(context.capture.digest, target, self._timing.device)
        earlier = (row.schedule for row in known if row.run_id != context.folder.id)
        return [schedule.values for schedule in earlier if schedule]

    def _progress(self, text: str) -> None:
        self._context.emit(Event("evolve", "started", f"{text} (Ctrl-C delivers the best so far)"))

    def _rival(self, target: TargetName, schedule: Schedule) -> _Rival | None:
        module = self._written(target, schedule)
        return _Rival(module, "") if module and self._is_legal(target, schedule) else None

    def _is_legal(self, target: TargetName, schedule: Schedule) -> bool:
        program, context = self._program, self._context
        complete = build.completed(program, schedule, target)
        cases = (context.capture.bench.name, *[_TRAINING_CASE] * self._trains)
        needed = max(build.min_smem_bytes(program, complete, target, case) for case in cases)
        keeps = not self._trains or self._has_gradients(target, schedule)
        return keeps and needed <= context.bench(target).shared_memory()

    def _has_gradients(self, target: TargetName, schedule: Schedule) -> bool:
        has_any = any(function.backward for function in self._program.functions)
        return has_any and not build.lost_gradients(self._program, schedule, target)

    def _written(self, target: TargetName, schedule: Schedule) -> PortModule | None:
        try:
            code = build.emit(self._program, schedule, target).encode()
        except FailureError:
            return None
        mutation = "each kernel by itself" if target == self._first.target else "translation"
        parent = modules.row(self._context, self._first).key
        return modules.write(
            self._context, code, target=target, schedule=schedule, mutation=mutation, parent=parent
        )

    def _ms(self, module: PortModule, *, training: bool) -> float:
        """Return the milliseconds of a training step or of `forward`: infinite if it fails."""
        return sum(self._kernel_ms(module, training=training).values()) or math.inf

    def _kernel_ms(self, module: PortModule, *, training: bool) -> Mapping[str, float]:
        key, bench = (module.sha256, training), self._context.bench(module.target)
        if key not in self._known_ms:
            try:
                times = bench.kernel_times(module.path, sha256=module.sha256, training=training)
            except FailureError:
                times = {}
            self._known_ms[key] = times
        return self._known_ms[key]

    def _times(self, module: PortModule) -> list[float]:
        """Return the milliseconds of the forward pass, and of a training step if there is one."""
        return [self._ms(module, training=each) for each in self._calls]


def _adopted(rival: _Rival, best: Evolved, given: ToEvolve, context: RunContext) -> Evolved:
    """Check and time a rival as a first port is. Raise FailureError if it fails."""
    module, timing = rival.module, None
    ladder, pinned = context.ladder(module.target), modules.pinned(module)
    context.note(f"checking a port for {module.target}")
    proof = ladder.verify(pinned)
    if best.timing:
        proof = proof.joined(ladder.recheck(pinned))
        work = capture.work(given, context)
        timing = context.bench(module.target).measure(module.path, work, sha256=module.sha256)
    modules.add_row(context, module)
    modules.record_passed(context, module, proof, timing)
    context.update_run("running", target=module.target)
    checked: dict[str, object] = {"module": module, "proof": proof, "timing": timing}
    checked |= {} if best.search else {"summary": rival.reason}
    return Evolved.model_validate(dict(best) | checked | {"notes": (*best.notes, rival.reason)})
