"""Where the user's code is while it is being traced, and what its statement there says."""

import ast
import builtins
import dis
import functools
import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

import numpy
import torch
import triton

from max_evol.failure import Failure, FailureError, Kind

_STANDARD = f"{Path(os.__file__).parent}/"
_MACHINERY = (
    *(f"{Path(str(module.__file__)).parent}/" for module in (torch, triton, numpy)),
    f"{Path(__file__).parents[2]}/",
    "<",
)
# Functions whose text steers nothing, by the last part of their name.
_REPORTING = re.compile(
    r"_?(p?print|warn|debug|info|error|critical|exception|log|write|range_push|assert|check).*"
)


class TraceRefusal(BaseException):
    """Ends a trace. It is no Exception, so that the user's own handlers let it through."""

    def __init__(self, failure: Failure) -> None:
        self.error = FailureError(failure)


@functools.cache
def is_user_file(file: str) -> bool:
    """Return whether a file is outside Python, NumPy, PyTorch, Triton and the compiler."""
    if file.endswith("_triton_ops.py"):  # PyTorch's own launchers are sources like any other
        return True
    standard = file.startswith(_STANDARD) and "site-packages" not in file
    return not standard and not file.startswith(_MACHINERY)


def user_frames() -> Iterator[FrameType]:
    """Yield the user's frames from the innermost outwards, as far as the start of the trace."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not enter.__code__:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def enter(function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Call the user's function. Frames above this one belong to another trace, or to none."""
    assert callable(function)
    return function(*args, **kwargs)


def position() -> tuple[str | None, int | None]:
    """Return the file and the line at which the user's code is."""
    frame = next(user_frames(), None)
    return (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)


def place() -> str:
    """Return the position as `file.py:line`, for a message."""
    file, line = position()
    return f"{Path(file).name}:{line}" if file else "the source"


def refuse(message: str, kind: Kind = "unsupported") -> TraceRefusal:
    """Return the exception that refuses the source at its current line."""
    return TraceRefusal(Failure("analyse", kind, message, *position()))


def statement(file: str | None, line: int | None) -> ast.stmt | None:
    """Return the innermost statement that covers a line."""
    return _statements(file, "".join(linecache.getlines(file))).get(line or 0) if file else None


def passing_outcome() -> bool | None:
    """Return the test's outcome that lets the current statement pass, if it only validates."""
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


def tests_one_thing() -> bool:
    """Return whether the current check fails as soon as any one of its comparisons does."""
    current = statement(*position())
    assert isinstance(current, ast.Assert | ast.If)
    joint = ast.And if isinstance(current, ast.Assert) else ast.Or
    is_joint = isinstance(current.test, ast.BoolOp) and isinstance(current.test.op, joint)
    terms = current.test.values if is_joint else [current.test]  # type: ignore[attr-defined]
    inner = (term.operand if isinstance(term, ast.UnaryOp) else term for term in terms)
    return all(
        len(term.ops) == 1
        if isinstance(term, ast.Compare)
        else isinstance(term, ast.Call) and getattr(term.func, "attr", "") in ("all", "any")
        for term in inner
    ) and not any(
        isinstance(node, ast.BoolOp | ast.IfExp) for term in terms for node in ast.walk(term)
    )


def is_in_message() -> bool:
    """Return whether the text that the user's code builds is only raised, printed or logged."""
    frame, current = next(user_frames(), None), statement(*position())
    if frame and isinstance(current, ast.Assert) and current.msg:
        line, _, column, _ = list(frame.f_code.co_positions())[frame.f_lasti // 2]
        return (line or 0, column or 0) >= (current.msg.lineno, current.msg.col_offset)
    if isinstance(current, ast.Expr) and isinstance(current.value, ast.Call):
        name = ast.unparse(current.value.func).rpartition(".")[2]
        return bool(_REPORTING.fullmatch(name)) and not name.endswith("_")
    return isinstance(current, ast.Raise)


@functools.cache
def tests_identity(code: CodeType) -> bool:
    """Return whether code holds `is True`, `is False` or their negations."""
    return any(
        second.opname == "IS_OP" and first.opname == "LOAD_CONST" and type(first.argval) is bool
        for first, second in itertools.pairwise(dis.get_instructions(code))
    )


def failure_is_caught() -> bool:
    """Return whether the user's code would go on, if the current statement's check failed."""
    current = statement(*position())
    first = current.body[0] if isinstance(current, ast.If) else None
    raised = first.exc if isinstance(first, ast.Raise) else None
    error = _class_of(getattr(raised, "func", raised)) if raised else AssertionError
    for frame in user_frames():
        file = frame.f_code.co_filename
        for lines, kinds in _handlers(file, "".join(linecache.getlines(file))):
            caught = map(_class_of, kinds) if frame.f_lineno in lines else ()
            # A class of the user's own may derive from any other.
            if any(issubclass(error, kind) if error and kind else not error for kind in caught):
                return True
    return False


def _class_of(name: ast.expr) -> type | None:
    found = getattr(builtins, ast.unparse(name), None)
    return found if isinstance(found, type) else None


@functools.cache
def _handlers(file: str, text: str) -> list[tuple[range, list[ast.expr]]]:
    """Return the lines of each block whose errors are handled and not re-raised, and the types."""
    found = []
    for item in ast.walk(ast.parse(text.removeprefix("\ufeff"), file)):
        if isinstance(item, ast.Try):
            going_on = (h for h in item.handlers if not isinstance(h.body[0], ast.Raise))
            kinds = [handler.type or ast.Name("BaseException") for handler in going_on]
        elif isinstance(item, ast.With):
            calls = (i.context_expr for i in item.items if isinstance(i.context_expr, ast.Call))
            kinds = [k for c in calls if ast.unparse(c.func).endswith("suppress") for k in c.args]
        else:
            continue
        lines = range(item.body[0].lineno, (item.body[-1].end_lineno or 0) + 1)
        found.append((lines, [each for kind in kinds for each in getattr(kind, "elts", [kind])]))
    return found


@functools.cache
def _statements(file: str, text: str) -> dict[int, ast.stmt]:
    found: dict[int, ast.stmt] = {}
    for item in ast.walk(ast.parse(text.removeprefix("\ufeff"), file)):
        if isinstance(item, ast.stmt):
            found |= dict.fromkeys(range(item.lineno, (item.end_lineno or 0) + 1), item)
    return found
