"""Runs a script that calls its own kernels, and keeps its launcher's calls as the examples."""

import contextlib
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch

from max_evol.capture import adapter, bare_launches, frames, state, tensors
from max_evol.capture.frames import FrameCall
from max_evol.capture.overlap import Overlap, overlaps
from max_evol.capture.user_errors import is_users
from max_evol.compat import triton_runtime

MAX_CALLS = 8

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@dataclass(frozen=True)
class ScriptCall:
    """One call that a script made of a function that launches kernels."""

    made: FrameCall  # without the keywords, if all of them are the defaults
    values: tuple[Any, ...]  # its arguments and then its keywords, plain and as they were on entry
    overlaps: tuple[Overlap, ...]
    place: state.SourceLocation
    launches: range  # which of the script's launches it made
    returns_tensors: bool = False


class CallRecorder:
    """Watches a script's function calls, and keeps those that launch a kernel."""

    def __init__(self) -> None:
        self.calls: list[ScriptCall] = []
        self.launched = 0
        self._open: dict[FrameType, tuple[ScriptCall, state.Snapshot]] = {}
        self._changes: list[state.StateChange] = []
        self._bare: dict[tuple[str, int], tuple[str, Any]] = {}  # launchers, by the launch's place
        self._bare_calls: list[ScriptCall] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the calls of a block, and afterwards undo what they left in any model."""
        try:
            with (
                triton_runtime.around_launches(self._launch),
                frames.watching(_is_scripts, self._enter, self._leave),
            ):
                yield
        finally:
            # What a model cached in the script's calls would hide its weights from the cases.
            for change in reversed(self._changes):
                change.undo()

    def run(self, made: FrameCall) -> None:
        """Make a call, and record it alone."""
        call = self._copied(made, None)
        made.function(*made.args.values())
        self.calls = [replace(call, launches=range(self.launched))]

    def launchers(self) -> dict[str, list[ScriptCall]]:
        """Return the distinct calls of each launcher, in the script's order.

        Launches outside any launcher count only in a script that has none.
        """
        chosen: dict[str, dict[str, ScriptCall]] = {}
        for launch in range(self.launched):
            nested = [call for call in self.calls or self._bare_calls if launch in call.launches]
            plain = [call for call in nested if not isinstance(call.made.function, torch.nn.Module)]
            # A function that takes tensors and returns none is more often a test than a launcher.
            returning = [call for call in plain if call.returns_tensors]  # innermost first
            if call := next(iter([*reversed(returning), *plain, *nested]), None):
                given = (
                    call.values,
                    [*call.made.keywords],
                    [(o.first, o.second) for o in call.overlaps],
                )
                outline = repr(tensors.mapped(lambda t: (t.shape, t.stride(), t.dtype), given))
                calls = chosen.setdefault(call.made.name, {})
                if any(_is_redefined(each.made, call.made) for each in calls.values()):
                    calls.clear()
                calls.setdefault(outline, call)
        return {name: _as_passed([*calls.values()][:MAX_CALLS]) for name, calls in chosen.items()}

    def _launch(self, kernel: Any, launch: Callable[[], object]) -> object:
        bare = None if self._open or self.calls else self._bare_call(kernel.__name__)
        result = launch()
        self.launched += 1
        if bare:
            self._bare_calls.append(replace(bare, launches=range(self.launched)[-1:]))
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
            copies, shared = tensors.mapped(_copy, values), overlaps(values, *place)
        return ScriptCall(made, copies, shared, place, range(self.launched, 0))

    def _leave(self, frame: FrameType, result: object) -> None:
        if opened := self._open.pop(frame, None):
            called, before = opened
            self._changes += before.changes()
            launches = range(called.launches.start, self.launched)
            if launches and not isinstance(result, BaseException):
                returns = bool(tensors.within(result))
                self.calls.append(replace(called, launches=launches, returns_tensors=returns))


def _as_passed(calls: list[ScriptCall]) -> list[ScriptCall]:
    """Return a launcher's calls without the defaults that none of them passed."""
    if not (omitted := min(call.made.omitted for call in calls)):
        return calls

    def cut(call: ScriptCall) -> ScriptCall:
        made = replace(call.made, args=dict([*call.made.args.items()][:-omitted]), omitted=0)
        return replace(call, made=made, values=call.values[:-omitted])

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
