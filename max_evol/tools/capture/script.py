"""Runs a script that calls its own kernels, and keeps its launcher's calls as the examples."""

import contextlib
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
import triton.testing

from max_evol.tools.capture import tensors
from max_evol.tools.capture.blame import is_users
from max_evol.tools.capture.launch import Launches

MAX_CALLS = 8

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_EVENTS = sys.monitoring.events


@dataclass(frozen=True)
class Called:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]  # as they were on entry
    launches: range  # which of the script's launches it made
    returns_tensors: bool


@contextlib.contextmanager
def without_benchmarks() -> Iterator[None]:
    """Triton's timing helpers run nothing. Their sizes are far too large for an example."""

    def timed(*args: object, quantiles: Any = None, **kwargs: object) -> object:
        return [1.0] * len(quantiles) if quantiles and len(quantiles) > 1 else 1.0

    with (
        mock.patch.multiple(triton.testing, do_bench=timed, do_bench_cudagraph=timed),
        mock.patch.object(triton.testing.Mark, "run", lambda *args, **kwargs: None),
    ):
        yield


class Recorder:
    def __init__(self, launches: Launches) -> None:
        self.calls: list[Called] = []
        self._launches = launches
        self._open: dict[FrameType, tuple[str, Callable[..., Any], tuple[Any, ...], int]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        tool = next(i for i in (4, 3, 2) if sys.monitoring.get_tool(i) is None)
        callbacks: dict[int, Any] = {_EVENTS.PY_START: self._enter, _EVENTS.PY_RETURN: self._leave}
        sys.monitoring.use_tool_id(tool, "max_evol")
        for event, callback in callbacks.items():
            sys.monitoring.register_callback(tool, event, callback)
        sys.monitoring.set_events(tool, sum(callbacks))
        try:
            yield
        finally:
            sys.monitoring.set_events(tool, 0)
            sys.monitoring.free_tool_id(tool)
            self._open.clear()

    def launchers(self) -> dict[str, list[Called]]:
        """The distinct calls of each launcher, in the script's order."""
        chosen: dict[str, dict[str, Called]] = {}
        for launch in range(len(self._launches.kernels)):
            nested = [call for call in self.calls if launch in call.launches]  # innermost first
            plain = [call for call in nested if not isinstance(call.function, torch.nn.Module)]
            # A function that takes tensors and returns none is more often a test than a launcher.
            returning = [call for call in plain if call.returns_tensors]
            if call := next(iter([*reversed(returning), *plain, *nested]), None):
                outline = repr(tensors.mapped(lambda t: (t.shape, t.stride(), t.dtype), call.args))
                chosen.setdefault(call.name, {}).setdefault(outline, call)
        return {name: list(calls.values())[:MAX_CALLS] for name, calls in chosen.items()}

    def _enter(self, code: CodeType, offset: int) -> object:
        if not _is_scripts(code):
            return sys.monitoring.DISABLE
        frame = sys._getframe(1)
        given = inspect.getargvalues(frame)
        args = [given.locals[name] for name in given.args[: code.co_argcount]]
        args += given.locals[given.varargs] if given.varargs else ()
        found = _callable(code, frame.f_globals, args)
        if found and tensors.within(found[2]):
            with tensors.unobserved():
                copies = tensors.mapped(_copy, tuple(found[2]))
            self._open[frame] = (*found[:2], copies, len(self._launches.kernels))
        return None

    def _leave(self, code: CodeType, offset: int, returned: object) -> object:
        if not _is_scripts(code):
            return sys.monitoring.DISABLE
        if opened := self._open.pop(sys._getframe(1), None):
            name, function, args, first = opened
            if launches := range(first, len(self._launches.kernels)):
                results = bool(tensors.within(returned))
                self.calls.append(Called(name, function, args, launches, results))
        return None


def _is_scripts(code: CodeType) -> bool:
    return is_users(code.co_filename) and not code.co_filename.startswith(_INSTALLED)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.layout == torch.strided
    return tensors.laid_out(tensor, tensors.strides_of(tensor)) if dense else tensor


def _callable(
    code: CodeType, namespace: dict[str, Any], args: list[Any]
) -> tuple[str, Callable[..., Any], list[Any]] | None:
    """The name, the object to call and its arguments, if this call can be made again."""
    name, _, method = code.co_qualname.partition(".")
    found: Any = namespace.get(name)
    if not method:
        return (name, found, args) if callable(found) else None
    if method != "forward" or not isinstance(found, type) or not args:
        return None
    if isinstance(args[0], torch.nn.Module):
        return name, args[0], args[1:]
    if hasattr(found, "apply"):
        has_context = isinstance(args[0], torch.autograd.function.FunctionCtx)
        return name, found.apply, args[has_context:]
    return None
