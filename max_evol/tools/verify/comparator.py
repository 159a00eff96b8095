"""Gives the verdict on recorded outputs. It runs in a process that no candidate has touched."""

import contextlib
import functools
import io
import math
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from max_evol import wire
from max_evol.capture import data
from max_evol.capture.records import Array, Capture
from max_evol.failure import Failure, FailureError
from max_evol.tools.verify import outputs, testfile, trivial_answers
from max_evol.tools.verify.records import OutputComparison, RecordedOutputs
from max_evol.tools.verify.tolerance import ExpectedOutput, expectations


@dataclass(frozen=True)
class _WrittenTest:
    expected: list[ExpectedOutput]
    test: Path
    notes: list[str]


def prepare(capture: Capture) -> list[str]:
    """Work out the tolerances, and say which trivial answers they reject."""
    return _prepare(wire.dumps(capture)).notes


def under_pytest(capture: Capture, runs: list[RecordedOutputs]) -> list[OutputComparison]:
    """Run the delivered test file, with these outputs in the place of a call of the port."""
    test = _prepare(wire.dumps(capture)).test
    replay = _Replay({(run.case, run.jit): run for run in runs})
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-q", "--tb=line", "--assert=plain", "--noconftest", "--capture=no"]
    options += ["-p", "no:unraisableexception"]  # it ends each run with five collections of garbage
    options += ["-p", "no:cacheprovider", "-c", os.devnull, f"--rootdir={test.parent}"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        pytest.main([*options, f"--confcutdir={test.parent}", str(test)], plugins=[replay])
    if replay.passed != len(runs) and not any(found.problem for found in replay.findings):
        cause = (
            replay.errors[0] if replay.errors else f"{replay.passed} of {len(runs)} cases passed"
        )
        message = f"the generated test did not run to its end: {cause}"
        evidence = {"output": printed.getvalue()[-4000:]}
        raise FailureError(Failure("numerics", "unchecked", message, evidence=evidence))
    return replay.findings


def at_bench_size(capture: Capture, run: RecordedOutputs) -> list[OutputComparison]:
    """Compare the benchmark's outputs directly, without copying gigabytes into a test's data."""
    findings = []
    for item in (item for item in _bench(wire.dumps(capture)) if item.case.name == run.case):
        got = _read(run.folder, run.arrays[item.key])
        result = item.reference.compare(got, item.tolerance)
        findings.append(OutputComparison(run.case, True, item.label, **vars(result)))
    return findings


@functools.lru_cache(maxsize=1)
def _prepare(encoded: str) -> _WrittenTest:
    capture = wire.loads(Capture, encoded)
    expected = expectations(outputs.checked_cases(capture))
    if not expected:
        message = "the source returns no array and writes to no argument: nothing can be compared"
        raise FailureError(Failure("numerics", "unchecked", message))
    notes = trivial_answers.rule_out(expected)
    # pytest imports a file once, so another capture needs another name.
    name = f"port_{abs(hash(encoded))}"
    test, _ = testfile.write(capture, expected, Path.cwd(), name, budget=math.inf)
    return _WrittenTest(expected, test, notes)


@functools.lru_cache(maxsize=1)
def _bench(encoded: str) -> list[ExpectedOutput]:
    cases = outputs.bench_cases(wire.loads(Capture, encoded))
    return expectations(cases, _prepare(encoded).expected)


@dataclass
class _Replay:
    """A pytest plugin that gives the test recorded outputs, and collects its comparisons."""

    runs: dict[tuple[str, bool], RecordedOutputs]
    findings: list[OutputComparison] = field(default_factory=list)
    passed: int = 0
    errors: list[str] = field(default_factory=list)

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if _call_of(item) in self.runs]
        for item in items:
            item.module.run_port = self._outputs

    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        if call.excinfo:
            self.errors.append(call.excinfo.exconly()[:300])
        if call.when == "call":
            self.passed += call.excinfo is None
            for label, result in item.user_properties:
                self.findings.append(OutputComparison(*_call_of(item), label, **vars(result)))

    def _outputs(self, case: dict[str, Any], jit: bool) -> dict[str, np.ndarray]:
        run = self.runs[case["name"], jit]
        return {key: _read(run.folder, array) for key, array in run.arrays.items()}


def _call_of(item: Any) -> tuple[str, bool]:
    return item.callspec.params["case"]["name"], item.originalname == "test_matches_the_source"


def _read(folder: str, array: Array) -> np.ndarray:
    """Read a saved output from a plain file in the candidate's folder.

    A link is refused, since it could lead to the answer.
    """
    dtype = data.dtype_named(array.dtype)
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(Path(folder, Path(array.key).name), flags), "rb") as file:
        status = os.fstat(file.fileno())
        size = math.prod(array.shape) * dtype.itemsize
        if not stat.S_ISREG(status.st_mode) or status.st_size != size or status.st_nlink != 1:
            raise FailureError(Failure("numerics", "unchecked", "an output was not saved whole"))
        return np.fromfile(file, np.uint8).view(dtype).reshape(array.shape)
