"""Runs a script that calls its own kernels, and keeps its launcher's calls as the examples."""

import collections
import contextlib
import functools
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch

from max_evol.capture import adapter, bare_launches, frames, recordings, state, tensors
from max_evol.capture.cuda_shim import has_gpu
from max_evol.capture.frames import FrameCall
from max_evol.capture.overlap import Overlap, overlaps
from max_evol.capture.recorded_values import NotRecordableError, described, outlined
from max_evol.capture.recordings import RecordedCall
from max_evol.capture.skipping import MAX_LAUNCH_WORK, LaunchSkipper
from max_evol.capture.ttir.evaluator import MAX_WORK
from max_evol.capture.user_errors import is_users
from max_evol.compat import torch_autograd, triton_runtime

MAX_CALLS = 8
MAX_COPIED = 1 << 24  # elements in a call, past which it is only described if there is no GPU

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@dataclass(frozen=True)
class ScriptCall:
    """One call that a script made of a function that launches kernels."""

    made: FrameCall  # without its tensors' data, and without keywords that are all the defaults
    values: tuple[Any, ...]  # its arguments and then its keywords, plain and as they were on entry
    overlaps: tuple[Overlap, ...]
    place: state.SourceLocation
    outline: str  # the same for a call that would make the same example
    launches: range  # which of the script's launches it made
    returns_tensors: bool = False
    # In the place of `values`, if it is too large to check as it is or they cannot be trusted.
    recorded: RecordedCall | None = None


class CallRecorder:
    """Watches a script's function calls, and keeps those that launch a kernel."""

    def __init__(self) -> None:
        self.calls: list[ScriptCall] = []
        self.launched = 0
        self.skipper = LaunchSkipper()
        self._open: dict[FrameType, tuple[ScriptCall, state.Snapshot]] = {}
        self._changes: list[state.StateChange] = []
        self._bare: dict[tuple[str, int], tuple[str, Any]] = {}  # launchers, by the launch's place
        self._bare_calls: list[ScriptCall] = []
        self._known: dict[tuple[object, str], ScriptCall] = {}  # by function and outline
        self._repeated_work = 0
        self._skipped_before: int | None = None  # how many were left out as the current test began

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the calls of a block, and afterwards undo what they left in any model."""
        try:
            with (
                contextlib.nullcontext() if has_gpu() else self.skipper.intercepting(),
                triton_runtime.around_launches(self._launch),
                frames.watching(_is_scripts, self._enter, self._leave),
            ):
                yield
        finally:
            # What a model cached in the script's calls would hide its weights from the cases.
            for change in reversed(self._changes):
                change.undo()

    @property
    def has_values(self) -> bool:
        """Whether the script, or its current test, has had the results of all its launches."""
        return self.skipper.count == (self._skipped_before or 0)

    def begin_test(self) -> None:
        """Start a part that depends on no other, and so loses nothing if its launches are heavy."""
        self._skipped_before = self.skipper.count

    def run(self, made: FrameCall) -> None:
        """Make a call, and record it alone."""
        call = self._copied(made, None)
        made.function(*made.args.values())
        self.calls = [self._finished(call)]

    def launchers(self) -> dict[str, list[ScriptCall]]:
        """Return the distinct calls of each launcher, in the script's order.

        Launches outside any launcher count only in a script that has none.
        """
        around = collections.defaultdict(list)
        for each in self.calls or self._bare_calls:
            for launch in each.launches:
                around[launch].append(each)
        chosen: dict[str, dict[str, ScriptCall]] = {}
        for _, nested in sorted(around.items()):
            plain = [call for call in nested if not isinstance(call.made.function, torch.nn.Module)]
            # A function that takes tensors and returns none is more often a test than a launcher.
            returning = [call for call in plain if call.returns_tensors]  # innermost first
            call = next(iter([*reversed(returning), *plain, *nested]))
            calls = chosen.setdefault(call.made.name, {})
            first = next(iter(calls.values()), call)
            if _is_redefined(first.made, call.made):
                calls.clear()
            elif _built_differently(first.made.function, call.made.function):
                continue
            calls.setdefault(call.outline, call)
        return {name: _as_passed(_few([*calls.values()])) for name, calls in chosen.items()}

    def _launch(self, kernel: Any, launch: Callable[[], object]) -> object:
        bare = None if self._open or self.calls else self._bare_call(kernel.__name__)
        innermost = bare or next((call for call, _ in reversed(self._open.values())), None)
        result = launch() if has_gpu() else self._evaluate(kernel, launch, innermost)
        self.launched += 1
        if bare:
            self._bare_calls.append(self._finished(bare))
        return result

    def _evaluate(self, kernel: Any, launch: Callable[[], object], call: ScriptCall | None) -> Any:
        before = self.skipper.work
        budget = MAX_WORK - before if self._skipped_before is None else MAX_LAUNCH_WORK
        is_repeat = call is not None and (call.made.function, call.outline) in self._known
        if is_repeat and self._repeated_work > MAX_LAUNCH_WORK:  # as in a loop that times it
            budget = 0
        # `sum().backward()` gives a cotangent of one element, where the gradients' cases give all.
        is_excused = torch_autograd.in_backward() or not self.has_values
        kinds = "limit", *["out_of_bounds"] * is_excused
        result = self.skipper.run(kernel, launch, budget, kinds)
        self._repeated_work += (self.skipper.work - before) * is_repeat
        return result

    def _bare_call(self, kernel: str) -> ScriptCall | None:
        frame = _scripts_frame(sys._getframe())
        if not frame or len(self._bare_calls) >= MAX_CALLS**2:
            return None
        place = frame.f_code.co_filename, frame.f_lineno
        if place not in self._bare:
            name = f"launch_{kernel}"
            name += f"_{frame.f_lineno}" * any(name == known for known, _ in self._bare.values())
            self._bare[place] = name, bare_launches.launcher_at(frame, name)
        name, launcher = self._bare[place]
        if not launcher:
            return None
        scope = frame.f_globals | dict(frame.f_locals)
        args = {key: scope[key] for key in inspect.signature(launcher).parameters}
        return self._copied(FrameCall(name, launcher, args, {}), frame)

    def _enter(self, frame: FrameType) -> None:
        made = frames.call_of(frame)
        given = [*made.args.values(), *made.keywords.values()] if made else []
        data = adapter.plain(value for value in given if not isinstance(value, torch.nn.Module))
        if made and tensors.within(data):
            is_model = isinstance(made.function, torch.nn.Module)
            before = state.Snapshot(*(made.function, frame.f_globals) if is_model else ())
            self._open[frame] = self._copied(made, _scripts_frame(frame.f_back)), before

    def _copied(self, made: FrameCall, caller: FrameType | None) -> ScriptCall:
        made = _without_defaults(made)
        place = (caller.f_code.co_filename, caller.f_lineno) if caller else (None, None)
        values = adapter.plain([*made.args.values(), *made.keywords.values()])
        with tensors.unobserved():
            shared = overlaps(values, *place)
            outline = _outline((values, [*made.keywords], [(o.first, o.second) for o in shared]))
            launches = range(self.launched, 0)
            if known := self._known.get((made.function, outline)):
                return replace(known, launches=launches, made=_without_data(made))
            call = ScriptCall(_without_data(made), values, shared, place, outline, launches)
            is_large = not has_gpu() and sum(t.numel() for t in tensors.within(values)) > MAX_COPIED
            call = _described(call) if is_large or not self.has_values else call
            return replace(call, values=tensors.mapped(_copy, call.values))

    def _finished(self, call: ScriptCall) -> ScriptCall:
        key = call.made.function, call.outline
        if key not in self._known:
            with tensors.unobserved():
                call = self._known[key] = call if self.has_values else _described(call)
        return replace(call, launches=range(call.launches.start, self.launched))

    def _leave(self, frame: FrameType, result: object) -> None:
        if opened := self._open.pop(frame, None):
            called, before = opened
            self._changes += before.changes()
            if called.launches.start < self.launched and not isinstance(result, BaseException):
                returns = bool(tensors.within(result))
                self.calls.append(replace(self._finished(called), returns_tensors=returns))


def _outline(value: object) -> str:
    return repr(tensors.mapped(lambda t: (t.shape, t.stride(), t.dtype), value))


def _without_data(made: FrameCall) -> FrameCall:
    args = {name: None if torch.is_tensor(value) else value for name, value in made.args.items()}
    return replace(made, args=args)


def _described(call: ScriptCall) -> ScriptCall:
    if call.recorded:
        return call
    try:
        values = tuple(described(value, with_data=True) for value in call.values)
    except NotRecordableError:
        return call
    return replace(call, values=(), recorded=replace(outlined(call.values), values=values))


def _few(calls: list[ScriptCall]) -> list[ScriptCall]:
    """Return the first calls that have their values, and a few of the others."""
    recorded = (call.recorded for call in calls if call.recorded)
    kept = functools.reduce(recordings.kept, recorded, tuple[RecordedCall, ...]())
    whole = [call for call in calls if not call.recorded][:MAX_CALLS]
    return [*whole, *(call for call in calls if call.recorded in kept)]


def _as_passed(calls: list[ScriptCall]) -> list[ScriptCall]:
    """Return a launcher's calls without the defaults that none of them passed."""
    if not (omitted := min(call.made.omitted for call in calls)):
        return calls

    def cut(call: ScriptCall) -> ScriptCall:
        made = replace(call.made, args=dict([*call.made.args.items()][:-omitted]), omitted=0)
        recorded = call.recorded and replace(call.recorded, values=call.recorded.values[:-omitted])
        return replace(call, made=made, values=call.values[:-omitted], recorded=recorded)

    return [*map(cut, calls)]


def _is_scripts(file: str) -> bool:
    return is_users(file) and not file.startswith(_INSTALLED)


def _scripts_frame(start: FrameType | None) -> FrameType | None:
    return next((f for f in frames.callers(start) if _is_scripts(f.f_code.co_filename)), None)


def _is_redefined(earlier: FrameCall, later: FrameCall) -> bool:
    """Return whether a function has been defined again, as in a later cell of a notebook."""
    one, other = (getattr(each.function, "__globals__", None) for each in (earlier, later))
    return (
        inspect.isfunction(earlier.function)
        and one is other
        and earlier.function is not later.function
    )


def _built_differently(one: object, other: object) -> bool:
    """Return whether these are two models of which one may not take the other's inputs."""
    if one is other or not isinstance(one, torch.nn.Module):
        return False
    return _outline(adapter.plain([one])) != _outline(adapter.plain([other]))


def _without_defaults(made: FrameCall) -> FrameCall:
    """Leave out the keywords, if each is its parameter's default."""
    if not made.keywords:
        return made
    called: Any = made.function
    body = called.forward if isinstance(called, torch.nn.Module) else called
    known = adapter.signature_of(body).parameters
    usual = all(key in known and known[key].default is v for key, v in made.keywords.items())
    return replace(made, keywords={}) if usual else made


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.layout == torch.strided
    return tensors.laid_out(tensor, tensors.strides_of(tensor)) if dense else tensor
