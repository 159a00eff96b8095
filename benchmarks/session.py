"""A finished run taken up again, so that other things can be timed on the same inputs."""

import contextlib
from dataclasses import replace
from pathlib import Path

from max_evol import wire
from max_evol.capture.records import Capture, Source
from max_evol.compiler import build, stored
from max_evol.compiler.targets import pallas_default
from max_evol.failure import Failure, FailureError
from max_evol.graph.folder import RunFolder
from max_evol.tools.bench.records import Measurement, Timing
from max_evol.tools.bench.session import Bench, Entry
from max_evol.tools.executors.worker import Worker
from max_evol.tools.report.result import Result
from max_evol.tools.search.space import source_work
from max_evol.tools.verify.ladder import Ladder
from max_evol.tools.verify.records import CandidateFile

_BASELINES = Path(__file__).resolve().parent / "baselines"
_PALLAS_DEFAULTS = {"warps": 4, "stages": 3}  # by the kind of knob


class Session:
    """A run's capture, program and port, with a bench to time them on."""

    def __init__(self, home: Path, result: Result, stack: contextlib.ExitStack) -> None:
        assert result.run_id and result.target and result.module and result.sha256
        run = RunFolder(home, result.run_id).path
        self.capture = wire.loads(Capture, (run / "capture.json").read_bytes())
        self.program = stored.loads((run / "program.json").read_bytes())
        self.target = result.target
        self.folder = home.parent / "sessions" / result.run_id
        self.folder.mkdir(parents=True)
        self.work = source_work(self.program, self.capture)
        self._stack = stack
        self._cache = home / "cache"
        self._ladder = stack.enter_context(
            Ladder(self.capture, self.target, self.folder / "ladder")
        )
        self._ladder.start()
        self.bench = self._bench(self.capture.source)
        self._entries = {"port": Entry(result.module, result.sha256, self.work)}
        self._flex: Bench | None = None

    def add_baselines(self) -> None:
        """The default Pallas port for any kernel, and those in baselines/ for the examples."""
        if (xla := _BASELINES / f"{self.capture.name}.py").exists():
            self._entries["xla"] = Entry(xla, CandidateFile.at(xla).sha256, None)
        if (flex := _BASELINES / f"{self.capture.name}_flex.py").exists():
            self._flex = self._bench(Source(str(flex), "forward"))
        target = pallas_default("cuda").name
        schedule = build.default_schedule(self.program, target)
        defaults = {
            knob.name: _PALLAS_DEFAULTS[knob.kind]
            for knob in build.knobs(self.program, target)
            if knob.kind in _PALLAS_DEFAULTS
        }
        schedule = replace(schedule, values=schedule.values | defaults)
        code = build.emit(self.program, schedule, target)
        self._entries["defaults"] = self.entry("defaults", code)

    def entry(self, name: str, code: str) -> Entry:
        path = self.folder / f"{name}.py"
        path.write_bytes(code.encode())
        return Entry(path, CandidateFile.at(path).sha256, self.work)

    def time(self, rounds: int) -> tuple[Measurement | Failure, dict[str, Timing | Failure]]:
        """The delivered port beside Triton, and the baselines by name."""
        port, *others = self.bench.compare(list(self._entries.values()), rounds)
        rivals = {
            name: other if isinstance(other, Failure) else other.port
            for name, other in zip(list(self._entries)[1:], others, strict=True)
        }
        if self._flex:
            try:
                (paired,) = self._flex.compare([self._entries["port"]], rounds)
            except FailureError as error:
                paired = error.failure
            rivals["flex"] = paired if isinstance(paired, Failure) else paired.source
        return port, rivals

    def _bench(self, source: Source) -> Bench:
        scratch = self.folder / Path(source.location).stem
        worker = self._stack.enter_context(Worker("source", scratch)).start()
        return Bench(replace(self.capture, source=source), self._ladder, worker, self._cache)
