"""Runs the user's command, and gathers the calls that its processes recorded."""

import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from max_evol import wire
from max_evol.capture import recordings
from max_evol.capture.recordings import RecordedProcess, Recording
from max_evol.failure import Failure, FailureError

_HERE = Path(__file__).resolve()
_STANDARD_ERROR = 2


def record(
    folder: Path, command: str, skip_imports: Sequence[str] = ()
) -> tuple[RecordedProcess, int]:
    """Return the calls that a shell command makes into a folder, and its exit status.

    What the command prints goes to standard error. Raise FailureError if it calls no launcher.
    """
    with tempfile.TemporaryDirectory(prefix="max-evol-") as scratch:
        shutil.copy(_HERE.with_name("sitecustomize.py"), scratch)
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, [scratch, os.environ.get("PYTHONPATH")])),
            "RECORD_MAX_EVOL_PACKAGE": str(_HERE.parents[2]),
            "RECORD_MAX_EVOL_SKIP": " ".join(skip_imports),
            recordings.FOLDER_VARIABLE: str(folder),
            recordings.OUTPUT_VARIABLE: scratch,
        }
        environment = os.environ | variables
        done = subprocess.run(command, shell=True, env=environment, stdout=_STANDARD_ERROR)
        written = sorted(Path(scratch).glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        parts = [wire.loads(RecordedProcess, path.read_bytes()) for path in written]
    seen = functools.reduce(_merged, parts, RecordedProcess())
    for name in [name for name in seen.left_out if name not in seen.launchers]:
        seen.launchers |= seen.below(name) | seen.launchers
    if not seen.launchers:
        raise FailureError(Failure("capture", "source", _why(seen, done.returncode), str(folder)))
    return seen, done.returncode


def _merged(one: RecordedProcess, other: RecordedProcess) -> RecordedProcess:
    callers = {*one.callees, *other.callees}
    return RecordedProcess(
        other.on_gpu,
        _with_calls(one.launchers, other.launchers),
        one.left_out | other.left_out,
        one.skipped | other.skipped,
        _with_calls(one.inner, other.inner),
        {n: sorted({*one.callees.get(n, ()), *other.callees.get(n, ())}) for n in callers},
    )


def _with_calls(one: dict[str, Recording], other: dict[str, Recording]) -> dict[str, Recording]:
    launchers = dict(one)
    for name, new in other.items():
        known = launchers.setdefault(name, new)
        if known.names == new.names:
            calls = functools.reduce(recordings.kept, new.calls, known.calls)
            files, omitted = known.files | new.files, min(known.omitted, new.omitted)
            launchers[name] = replace(known, calls=calls, files=files, omitted=omitted)
    return launchers


def _why(seen: RecordedProcess, status: int) -> str:
    for name, why in seen.left_out.items():
        return f"no call could be recorded. {name}: {why}"
    if status:
        return (
            f"the command ended with status {status} before it called a launcher: see its output. "
            "If it lacks a module that the kernels do not need, pass --skip-import MODULE, or "
            "--skip-import PACKAGE.__init__ to leave out that file"
        )
    return (
        "the command called no launcher in this folder: check that it imports this copy of the "
        "library, and that Python is not given -E, -I or -S"
    )
