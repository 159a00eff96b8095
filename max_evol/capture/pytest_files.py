"""Runs the tests of a source under pytest, with their parameters and fixtures."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from max_evol.capture.script import CallRecorder
from max_evol.capture.spec import refusal

MAX_TESTS = 64

# The project's own options and plugins may start other processes, where no call would be seen.
_OPTIONS = ("-qs", "--tb=no", "--assert=plain", "-oaddopts=", "-pno:cacheprovider")


def has_tests(module: ModuleType) -> bool:
    """Return whether a module defines anything that pytest would collect."""
    own = (v for v in vars(module).values() if getattr(v, "__module__", None) == module.__name__)
    kinds = (kind for value in own for kind in getattr(value, "__mro__", [value]))
    return any(getattr(kind, "__name__", "").startswith(("test", "Test")) for kind in kinds)


def run_tests(
    module: ModuleType, args: Sequence[str], recorder: CallRecorder
) -> tuple[list[Exception], list[str]]:
    """Run the tests of an imported module, and return their errors and the reasons for skips."""
    import pytest

    errors: list[BaseException] = []
    skips: list[BaseException] = []

    class Plugin:
        def pytest_pycollect_makemodule(self, module_path: Path, parent: Any) -> object:
            collector = pytest.Module.from_parent(parent, path=module_path)
            collector.obj = module
            return collector

        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            # The first of each test, then the second of each, so that no launcher is crowded out.
            names = [getattr(item, "originalname", item.name) for item in items]
            counts = {name: itertools.count() for name in names}
            turns = sorted(range(len(items)), key=lambda at: next(counts[names[at]]))
            items[:] = [items[at] for at in sorted(turns[:MAX_TESTS])]

        def pytest_runtest_logstart(self) -> None:
            recorder.begin_test()

        def pytest_runtest_makereport(self, call: Any) -> None:
            # A helper may be named like a test. And a test fails if a launch was left out.
            is_helper = call.excinfo and call.excinfo.errisinstance(pytest.FixtureLookupError)
            if call.excinfo and not is_helper and (recorder.has_values or not recorder.calls):
                skipped = call.excinfo.errisinstance(pytest.skip.Exception)
                (skips if skipped else errors).append(call.excinfo.value)

        def pytest_exception_interact(self, call: Any) -> None:
            errors.extend([call.excinfo.value] if call.when == "collect" else [])

    with mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS=""):
        status = pytest.main([str(module.__file__), *_OPTIONS, *args], [Plugin()])
    recorder.begin_test()
    if status == pytest.ExitCode.USAGE_ERROR:
        message = "pytest rejects its arguments or its conftest.py: run it on this file to see why"
        raise refusal("source", message, module.__file__)
    failures = [e if isinstance(e, Exception) else AssertionError(str(e)) for e in errors]
    return failures, [str(skip) for skip in skips]
