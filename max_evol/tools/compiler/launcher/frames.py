"""Where the user's code is while it is being traced, and what its statement there says."""

import ast
import functools
import linecache
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import numpy
import torch
import triton

from max_evol.tools.failure import Failure, FailureError, Kind

_STANDARD = f"{Path(os.__file__).parent}/"
_MACHINERY = (
    *(f"{Path(str(module.__file__)).parent}/" for module in (torch, triton, numpy)),
    f"{Path(__file__).parents[3]}/",
    "<",
)


class Refusal(BaseException):
    """Ends a trace. It is no Exception, so that the user's own handlers let it through."""

    def __init__(self, failure: Failure) -> None:
        self.error = FailureError(failure)


@functools.cache
def is_user_file(file: str) -> bool:
    if file.endswith("_triton_ops.py"):  # PyTorch's own launchers are sources like any other
        return True
    standard = file.startswith(_STANDARD) and "site-packages" not in file
    return not standard and not file.startswith(_MACHINERY)


def user_frames() -> Iterator[FrameType]:
    """From the innermost outwards, as far as the start of the trace."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not enter.__code__:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def enter(function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Calls the user's function. Frames above this one belong to another trace, or to none."""
    assert callable(function)
    return function(*args, **kwargs)


def position() -> tuple[str | None, int | None]:
    frame = next(user_frames(), None)
    return (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)


def place() -> str:
    file, line = position()
    return f"{Path(file).name}:{line}" if file else "the source"


def refuse(message: str, kind: Kind = "unsupported") -> Refusal:
    return Refusal(Failure("analyse", kind, message, *position()))


def statement(file: str | None, line: int | None) -> ast.stmt | None:
    """The innermost statement that covers a line."""
    return _statements(file, "".join(linecache.getlines(file))).get(line or 0) if file else None


def passing_outcome() -> bool | None:
    """If the current statement only validates, the outcome of its test that lets it pass."""
    current = statement(*position())
    if isinstance(current, ast.Assert):
        passing = True
    elif isinstance(current, ast.If) and isinstance(current.body[0], ast.Raise):
        passing = False
    else:
        return None
    test = current.test
    terms = test.values if isinstance(test, ast.BoolOp) else [test]
    negated = {isinstance(term, ast.UnaryOp) and isinstance(term.op, ast.Not) for term in terms}
    return passing != negated.pop() if len(negated) == 1 else None


@functools.cache
def _statements(file: str, text: str) -> dict[int, ast.stmt]:
    found: dict[int, ast.stmt] = {}
    for item in ast.walk(ast.parse(text.removeprefix("\ufeff"), file)):
        if isinstance(item, ast.stmt):
            found |= dict.fromkeys(range(item.lineno, (item.end_lineno or 0) + 1), item)
    return found
