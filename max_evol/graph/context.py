"""What the steps work with, and no checkpoint holds: processes, databases and the run's files."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from max_evol import wire
from max_evol.agents.llm.router import ModelRouter
from max_evol.agents.records import Briefing, PortModule
from max_evol.capture.records import Capture, Source
from max_evol.compiler import stored
from max_evol.compiler.ir.program import Program
from max_evol.compiler.schedule import TargetName
from max_evol.compiler.targets import targets
from max_evol.failure import Failure, FailureError
from max_evol.graph.contracts import RepairHistory
from max_evol.graph.events import Event, Progress
from max_evol.graph.folder import KERNEL_DB, RunFolder
from max_evol.graph.request import RunRequest
from max_evol.graph.user import ReferenceApprover, User
from max_evol.graph.workers import Workers
from max_evol.knowledge.ablated import EmptyLibrary, LibraryWithoutFixes
from max_evol.knowledge.library import Library
from max_evol.settings import Settings
from max_evol.tools.bench.session import Bench
from max_evol.tools.report import files
from max_evol.tools.search.db import KernelDB
from max_evol.tools.search.records import RunRecord
from max_evol.tools.verify.ladder import Ladder
from max_evol.tools.verify.properties import PropertyFinding
from max_evol.tools.verify.records import Numerics
from max_evol.versions import installed_versions

_LISTING = "max_evol.capture.listing:listing"


@dataclasses.dataclass
class RunContext:
    """The resources of one run. Each is opened or read when it is first used."""

    folder: RunFolder
    request: RunRequest
    workers: Workers
    progress: Progress | None
    settings: Settings
    user: User | ReferenceApprover | None = None
    step: str = "capture"
    interrupted: bool = False
    # The drafts that an agent has already taken up the whole ladder, by target and code.
    passed: dict[tuple[TargetName, str], tuple[PortModule, Numerics]] = dataclasses.field(
        default_factory=dict
    )
    # What came of JAX's transformations, by a module's hash.
    transformed: dict[str, list[PropertyFinding]] = dataclasses.field(default_factory=dict)
    _ladders: dict[TargetName, Ladder] = dataclasses.field(default_factory=dict)
    _benches: dict[TargetName, Bench] = dataclasses.field(default_factory=dict)

    def close(self) -> None:
        self.router.close()
        self.workers.close()
        for ladder in self._ladders.values():
            ladder.close()
        if "db" in vars(self):
            self.db.close()

    def emit(self, event: Event) -> None:
        """Pass an event to the caller's progress callback."""
        if self.progress:
            self.progress(dataclasses.replace(event, run_id=self.folder.id))

    def note(self, text: str) -> None:
        self.emit(Event(self.step, "note", text))

    @functools.cached_property
    def router(self) -> ModelRouter:
        return ModelRouter(self.request.apply_to(self.settings), self.folder.path, self.note)

    @functools.cached_property
    def library(self) -> Library:
        without = self.request.experiment.without
        kind = (
            EmptyLibrary
            if "docs" in without
            else LibraryWithoutFixes
            if "memory" in without
            else Library
        )
        return kind(self.folder.home, self.note)

    @functools.cached_property
    def source_text(self) -> str:
        """The text of the launchers and kernels that the source's entry point reaches."""
        return self.workers.source.call(_LISTING, str, self.request.source, step="analyse")

    @functools.cached_property
    def db(self) -> KernelDB:
        return KernelDB(self.folder.home / KERNEL_DB)

    @functools.cached_property
    def capture(self) -> Capture:
        return self._load("capture.json", functools.partial(wire.loads, Capture))

    @functools.cached_property
    def program(self) -> Program:
        return self._load("program.json", stored.loads)

    @property
    def has_program(self) -> bool:
        return (self.folder.path / "program.json").exists()

    @functools.cached_property
    def versions(self) -> dict[str, str]:
        ours = installed_versions("max-evol")
        return ours | self.workers.executor.versions() | self.capture.versions

    @property
    def out(self) -> Path:
        """The folder that the port is delivered to."""
        return self.request.out or self.request.directory / "ports" / self.capture.name

    @property
    def module_name(self) -> str:
        return f"{self.capture.name}_pallas"

    def store(self, value: Capture | Program) -> None:
        """Store the capture or the program in the run's folder."""
        name = "capture" if isinstance(value, Capture) else "program"
        files.write(self.folder.path / f"{name}.json", wire.dumps(value).encode())
        setattr(self, name, value)

    def proof_of(self, module: PortModule) -> Numerics | None:
        """Return the proof of a module that an agent has already taken up the whole ladder."""
        same = (module.target, module.sha256)
        return next((p for m, p in self.passed.values() if (m.target, m.sha256) == same), None)

    def change_source(self, source: Source) -> None:
        """Make another file the run's source, and forget all that was known of the last."""
        digest = files.digest(Path(source.location).read_bytes())
        self.request = self.request.model_copy(update={"source": source, "source_sha256": digest})
        self.folder.save_request(self.request)
        for ladder in self._ladders.values():
            ladder.close()
        self._ladders, self._benches, self.passed = {}, {}, {}
        (self.folder.path / "program.json").unlink(missing_ok=True)
        for name in ("source_text", "program"):
            vars(self).pop(name, None)

    def briefing(self, given: RepairHistory, target: TargetName | None) -> Briefing:
        """Gather what an agent is shown, with the attempts on `target`, or on all targets."""
        return Briefing(
            self.capture,
            given.gap or self.program,
            given.attempts_on(target) if target else given.attempts,
            target,
            given.plan,
            given.advice,
            warning=given.doom_loops[-1].detail if given.next in ("remind", "advised") else "",
            lead=sum(loop.action == "change_model" for loop in given.doom_loops),
        )

    def ladder(self, target: TargetName) -> Ladder:
        """Return the target's validation ladder, placed where the hardware is."""
        if target not in self._ladders:
            self._ladders[target] = self.workers.executor.place(
                Ladder,
                self.capture,
                target,
                self.folder.work / "ladder",
                worker=self.workers.candidate,
                delivering=self.request.command == "port",
                chip=self.request.chip,
                most_workers=self.request.lanes,
            )
        return self._ladders[target]

    def bench(self, target: TargetName) -> Bench:
        """Return the target's benchmark, placed where the hardware is."""
        if target not in self._benches:
            cache = self.folder.home / "cache"
            ladder = self.ladder(target)
            self._benches[target] = self.workers.executor.place(
                Bench, self.capture, ladder, self.workers.baseline, cache
            )
        return self._benches[target]

    def prepare_timing(self, target: TargetName) -> None:
        """Have Triton compile the source's configs meanwhile, if a port will be timed beside it."""
        on_a_gpu = self.capture.device != "cpu" and targets()[target].platform == "cuda"
        if on_a_gpu and self.ladder(target).on_hardware:
            self.bench(target).warm_up()

    def update_run(self, status: str, **changes: Any) -> None:
        """Updates the run's row in kernel_db."""
        run = self.db.run(self.folder.id) or RunRecord(self.folder.id, self.request.named)
        self.db.save_run(dataclasses.replace(run, status=status, **changes))

    def refuse_if_source_changed(self) -> None:
        path, before = Path(self.request.source.location), self.request.source_sha256
        if before and not (path.is_file() and files.digest(path.read_bytes()) == before):
            message = "the source has changed since this run began. Start a new run"
            raise FailureError(Failure("capture", "usage", message, str(path)))

    def _load[T](self, name: str, decode: Callable[[bytes], T]) -> T:
        path = self.folder.path / name
        try:
            return decode(path.read_bytes())
        except ValueError as error:
            raise self.folder.damaged(path, error) from None
