"""Turns an exception in the user's code into a short failure at the user's line."""

import argparse
import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
import triton

from max_evol.capture.spec import refusal
from max_evol.compat.triton_compiler import CompilationError
from max_evol.failure import FailureError

_MACHINERY = (
    f"{Path(torch.__file__).parent}/",
    f"{Path(triton.__file__).parent}/",
    f"{Path(__file__).parents[1]}/",
    "<",
)
_STANDARD = f"{Path(contextlib.__file__).parent}/"
_MAX_MESSAGE = 400


def is_users(file: str) -> bool:
    """Return whether a file is outside PyTorch, Triton, max_evol and the standard library."""
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return not file.startswith(_MACHINERY) and (installed or not file.startswith(_STANDARD))


@contextlib.contextmanager
def blamed(doing: str, file: str | None = None) -> Iterator[None]:
    """Turn what a block raises into a failure at the innermost line of the user's code."""
    try:
        yield
    except FailureError:
        raise
    except SyntaxError as error:
        raise refusal(
            "source", f"syntax error: {error.msg}", error.filename, error.lineno
        ) from None
    except (MemoryError, torch.OutOfMemoryError):
        raise refusal("memory", f"{doing} ran out of memory: use smaller sizes", file) from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if is_users(frame.filename)]
        place = (own[-1].filename, own[-1].lineno) if own else (file, None)
        message = f"{doing} failed: {_with_next_step(error, own[-1].line if own else None)}"
        raise refusal("source", message + _past_a_package(error, file), *place) from error


def _past_a_package(error: BaseException, file: str | None) -> str:
    """Offer to leave out the `__init__` of the user's that an error came through, if any."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        path = Path(frame.f_code.co_filename)
        is_own = "-packages/" not in str(path) or Path(file or "").is_relative_to(path.parent)
        is_import = path.name == "__init__.py" and frame.f_code.co_name == "<module>"
        if is_import and is_own and is_users(str(path)) and str(path) != file:
            name = f"{frame.f_globals['__name__']}.__init__"
            return (
                f". To go without all that the package's __init__ does, pass --skip-import {name}"
            )
    return ""


def _with_next_step(error: BaseException, statement: str | None) -> str:
    """Describe an error, and say what to do where that is known."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return (
            f"there is no module {error.name}. Install it, or pass --skip-import {error.name} "
            "if the kernel does not need it"
        )
    if isinstance(error, ImportError) and "torch._inductor" in str(error):
        return "another release of PyTorch wrote this module: compile it again with this one"
    if complaint := _about_arguments(error, statement):
        return f"{_shorten(complaint)}. Give the script's arguments after --: SOURCE -- ARGS"
    if isinstance(error, SystemExit):
        how = f"saying {error.code!r}" if isinstance(error.code, str) else f"at `{statement}`"
        return (
            f"it exits, {_shorten(how)}. Get it past that, or name the launcher: FILE.py:FUNCTION"
        )
    # These say which index or key, but not of what.
    where = f", in `{_shorten(statement)}`" if isinstance(error, LookupError) and statement else ""
    return describe(error, statement) + where


def _about_arguments(error: BaseException, statement: str | None) -> str | None:
    """Return what a script has against its command line, if that is why it stopped."""
    if isinstance(error, IndexError | ValueError) and "argv" in (statement or ""):
        return f"`{statement}` does not find its arguments"
    if not isinstance(error, SystemExit):
        return None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is argparse.ArgumentParser.error.__code__:
            return frame.f_locals["message"]
    usage = getattr(error.__context__, "format_message", None)  # Click's
    return usage().rstrip(".") if usage else None


def describe(error: BaseException, statement: str | None = None) -> str:
    """Return an error as one short line. `statement` stands in for an empty message."""
    if isinstance(error, CompilationError):
        if error.__cause__ is not None and not error.error_message:
            return describe(error.__cause__)
        return _shorten(error.error_message or "a static assertion failed")
    return _shorten(f"{type(error).__name__}: {str(error).strip() or statement or ''}")


def _shorten(text: str) -> str:
    text = " ".join(text.split()).removesuffix(":")
    return text if len(text) <= _MAX_MESSAGE else text[:_MAX_MESSAGE] + "..."
