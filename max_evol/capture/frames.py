"""Watches Python's function calls, and reads from a frame the call that started it."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

_EVENTS = sys.monitoring.events


@dataclass(frozen=True)
class FrameCall:
    """A call that can be made again."""

    name: str  # in its module
    function: Callable[..., Any]  # or a module, or a Function's `apply`
    args: dict[str, Any]  # those that can be passed by position
    keywords: dict[str, Any]  # keyword-only arguments, and those of `**kwargs`
    # How many of the last `args` a Function's `apply` was not given. Its `backward` need not
    # return anything for these, so they must not be passed.
    omitted: int = 0


@contextlib.contextmanager
def watching(
    is_watched: Callable[[str], bool],
    enter: Callable[[FrameType], None],
    leave: Callable[[FrameType, object], None],
) -> Iterator[None]:
    """Report each call of a function in a watched file, and then what it returns or raises."""

    def started(code: Any, offset: int) -> object:
        if not is_watched(code.co_filename):
            return sys.monitoring.DISABLE
        enter(sys._getframe(1))
        return None

    def returned(code: Any, offset: int, result: object) -> object:
        if not is_watched(code.co_filename):
            return sys.monitoring.DISABLE
        leave(sys._getframe(1), result)
        return None

    def raised(code: Any, offset: int, error: BaseException) -> None:
        leave(sys._getframe(1), error)

    callbacks: dict[int, Any] = {
        _EVENTS.PY_START: started,
        _EVENTS.PY_RETURN: returned,
        _EVENTS.PY_UNWIND: raised,
    }
    tool = next(i for i in (4, 3, 2) if sys.monitoring.get_tool(i) is None)
    sys.monitoring.use_tool_id(tool, "max_evol")
    for event, callback in callbacks.items():
        sys.monitoring.register_callback(tool, event, callback)
    sys.monitoring.restart_events()  # an earlier watcher's files were others
    sys.monitoring.set_events(tool, sum(callbacks))
    try:
        yield
    finally:
        sys.monitoring.set_events(tool, 0)
        sys.monitoring.free_tool_id(tool)


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, then those above it."""
    while frame:
        yield frame
        frame = frame.f_back


def call_of(frame: FrameType) -> FrameCall | None:
    """Return the call of a frame that has just started, if it is a function's or a `forward`'s."""
    code = frame.f_code
    name, _, method = code.co_qualname.partition(".")
    found: Any = frame.f_globals.get(name)
    if not callable(found) or method != "forward" * isinstance(found, type):
        return None
    args, keywords = _arguments(frame)
    if not method:
        return FrameCall(name, found, args, keywords)
    first, rest = next(iter(args.values()), None), dict([*args.items()][1:])
    if isinstance(first, torch.nn.Module):
        return FrameCall(name, first, rest, keywords)
    if not hasattr(found, "apply"):
        return None
    if getattr(found, "setup_context", None) is not torch.autograd.Function.setup_context:
        return FrameCall(name, found.apply, args, keywords)
    known = inspect.signature(found.forward).parameters
    extra = [*rest.items()][len(getattr(first, "needs_input_grad", rest)) :]
    are_defaults = not keywords and all(k in known and v is known[k].default for k, v in extra)
    return FrameCall(name, found.apply, rest, keywords, len(extra) * are_defaults)


def method_call_of(frame: FrameType) -> FrameCall | None:
    """Return the call of any other method, as one of `Class.method` with its object first."""
    name, _, method = frame.f_code.co_qualname.partition(".")
    owner = frame.f_globals.get(name)
    if not isinstance(owner, type) or issubclass(owner, torch.autograd.Function):
        return None
    found = vars(owner).get(method)
    is_method = inspect.isfunction(found) or isinstance(found, staticmethod | classmethod)
    if not is_method or method.startswith("__"):
        return None
    args, keywords = _arguments(frame)
    if isinstance(found, classmethod) and args.pop(next(iter(args), ""), None) is not owner:
        return None
    return FrameCall(name, getattr(owner, method), args, keywords)


def _arguments(frame: FrameType) -> tuple[dict[str, Any], dict[str, Any]]:
    code, given = frame.f_code, inspect.getargvalues(frame)
    args = {key: given.locals[key] for key in given.args[: code.co_argcount]}
    more = given.locals[given.varargs] if given.varargs else ()
    args |= {f"{given.varargs}_{at}": value for at, value in enumerate(more)}
    keywords = {key: given.locals[key] for key in given.args[code.co_argcount :]}
    return args, keywords | (given.locals[given.keywords] if given.keywords else {})
