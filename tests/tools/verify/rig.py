"""Captures and ladders that the tests share, since starting a worker is what costs time."""

from dataclasses import replace
from pathlib import Path

import pytest

from max_evol.capture.records import Capture, Source
from max_evol.compiler import build
from max_evol.compiler.ir.program import Program
from max_evol.failure import FailureError
from max_evol.tools.executors.worker import Worker
from max_evol.tools.verify.ladder import Ladder
from max_evol.tools.verify.records import CandidateFile

ROOT = Path(__file__).parents[3]
VERDICTS = ROOT / "tests/kernels/verdicts"


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.source = Worker("source", folder / "source")
        self.worker = Worker("candidate", folder / "candidate")
        self.informed = Worker("candidate", folder / "informed")  # it may read the answers
        self._captures, self._ladders = {}, {}
        self._written = 0

    def capture(self, path, seed=1):
        if (path, seed) not in self._captures:
            folder = self.folder / f"capture{len(self._captures)}"
            arguments = Source(str(ROOT / path)), str(folder), seed
            self._captures[path, seed] = self.source.call(
                "max_evol.capture.run:capture", Capture, *arguments, step="capture"
            )
        return self._captures[path, seed]

    def ladder(self, path, target="gpu-triton", **options):
        key = (path, target, *options.items())
        if key not in self._ladders:
            folder = self.folder / f"ladder{len(self._ladders)}"
            options = {"worker": self.worker} | options
            self._ladders[key] = Ladder(self.capture(path), target, folder, **options)
        return self._ladders[key]

    def emit(self, path, target="gpu-triton", text=None, probed=False):
        """The compiler's port of a source, or of `text` when it is called as that source is.

        With `probed` it also takes the arguments of the probes, as a person's port would.
        """
        trace, capture = "max_evol.compiler.host.trace:trace", self.capture(path)
        if probed:
            probes = (case for case in capture.extents if "argument" in case.name)
            given = (replace(case, purpose="given") for case in probes)
            capture = replace(capture, cases=(*capture.cases, *given))
        if text:
            capture = replace(capture, source=Source(self.write(text).path))
        program = self.source.call(trace, Program, capture, step="analyse")
        return build.emit(program, build.default_schedule(program, target), target)

    def write(self, text, *edits):
        """A candidate made of `text`, with each (old, new) pair replaced."""
        for old, new in edits:
            assert old in text, old
            text = text.replace(old, new)
        self._written += 1
        path = self.folder / f"port{self._written}.py"
        path.write_text(text)
        return CandidateFile.at(path)

    def close(self):
        for closable in (self.source, self.worker, self.informed, *self._ladders.values()):
            closable.close()


def failure_of(step, candidate):
    with pytest.raises(FailureError) as raised:
        step(candidate)
    return raised.value.failure
