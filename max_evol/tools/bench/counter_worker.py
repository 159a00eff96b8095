"""Runs a candidate under Nsight Compute, which can only profile a process that it has started."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

from max_evol import wire
from max_evol.failure import Failure, FailureError
from max_evol.tools.bench import driver, port_worker
from max_evol.tools.bench.records import PortJob

_READY = "compiled\n"
_JOB, _REPORT = Path("ncu-job.json"), Path("ncu-report.csv")  # in the worker's scratch folder
# Without `--clock-control none`, ncu would set the clocks of a card that others may be using.
_OPTIONS = "--csv --print-units base --clock-control none --profile-from-start off"

_waiting: list[subprocess.Popen[str]] = []


def prepare(job: PortJob, metrics: list[str]) -> None:
    """Start the profiler, and wait until the candidate has compiled. It needs no lock."""
    if not shutil.which("ncu"):
        raise _unavailable("Nsight Compute's `ncu` is not on PATH")
    _JOB.write_text(wire.dumps(job))
    _REPORT.write_text("")
    options = [*_OPTIONS.split(), "--metrics", ",".join(metrics), "--log-file", str(_REPORT)]
    process = subprocess.Popen(
        ["ncu", *options, sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"LC_ALL": "C.UTF-8"},  # for the form of its numbers
    )
    assert process.stdout
    if _READY not in iter(process.stdout.readline, ""):
        process.communicate()
        raise _failed(process)
    _waiting.append(process)


def report() -> str:
    """Let the prepared call run, and return the profiler's table."""
    process = _waiting.pop()
    process.communicate("\n")
    if process.returncode:
        raise _failed(process)
    return _REPORT.read_text()


def _failed(process: subprocess.Popen[str]) -> FailureError:
    errors = (line for line in _REPORT.read_text().splitlines() if line.startswith("==ERROR=="))
    cause = next(errors, f"it exited with {process.returncode}").removeprefix("==ERROR== ")
    return _unavailable(f"ncu failed: {cause}")


def _unavailable(message: str) -> FailureError:
    return FailureError(Failure("benchmark", "unavailable", message))


def _profile_one_call() -> None:
    job = wire.loads(PortJob, _JOB.read_bytes())
    port_worker.prepare(job)
    print(_READY, end="", flush=True)
    sys.stdin.readline()
    cuda = ctypes.CDLL("libcuda.so.1")
    driver.synchronize()  # which also gives this thread the card's context
    cuda.cuProfilerStart()
    port_worker.call_once(job)
    cuda.cuProfilerStop()


if __name__ == "__main__":
    _profile_one_call()
