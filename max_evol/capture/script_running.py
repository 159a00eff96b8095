"""Runs a file that is no case file: as a script, a module of `torch.compile`, or tests."""

import contextlib
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from max_evol.capture import importing, pytest_files
from max_evol.capture.frames import FrameCall
from max_evol.capture.script import CallRecorder
from max_evol.capture.spec import refusal
from max_evol.compat import pytest_main, torch_inductor, triton_runtime
from max_evol.failure import FailureError


def run_script(path: Path, text: str, recorder: CallRecorder) -> None:
    """Run a file as Python would, and then its tests or benchmarks if it has called no launcher."""
    with triton_runtime.without_benchmarks() as postponed:
        _run_file(path, text, recorder)
        errors = []
        while postponed and not recorder.launched:
            try:
                postponed.pop(0)()
            except Exception as error:  # as from a rival that is not installed
                errors.append(error)
        if errors and not recorder.launched:
            raise errors[0]


def _run_file(path: Path, text: str, recorder: CallRecorder) -> None:
    is_tested = False
    try:
        module = importing.import_file(path, text)
        if (args := torch_inductor.example_arguments(module)) is not None:
            recorder.run(_generated_call(module, text, args))
            return
        is_tested = path.suffix == ".py" and pytest_files.has_tests(module)
        with pytest_main.without_runners() if is_tested else contextlib.nullcontext():
            importing.run_main(module, text)
    except SystemExit as ended:
        if ended.code or not (recorder.launched or is_tested):
            raise
    if recorder.calls or not is_tested:
        return
    errors, skips = pytest_files.run_tests(module, sys.argv[1:], recorder)
    if errors:
        raise next(filter(_is_out_of_bounds, errors), errors[0])
    if skips and not recorder.launched:
        raise refusal("source", f"its tests launch no kernel, and skip: {skips[0]}", str(path))


def _is_out_of_bounds(error: Exception) -> bool:
    return isinstance(error, FailureError) and error.failure.kind == "out_of_bounds"


def _generated_call(module: ModuleType, text: str, args: list[Any]) -> FrameCall:
    """Return the call of a generated module, whose `call` takes one list and empties it."""
    unpacked = re.search(r"^ +([\w, ]+) = args$", text[text.find("def call(") :], re.MULTILINE)
    names = re.findall(r"\w+", unpacked[1]) if unpacked else [f"arg{i}" for i in range(len(args))]

    def forward(*given: Any) -> Any:
        return module.call(list(given))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(forward)["__signature__"] = inspect.Signature([inspect.Parameter(n, kind) for n in names])
    return FrameCall("call", forward, dict(zip(names, args, strict=True)), {})
