"""What the steps work with, and no checkpoint holds: processes, databases and the run's files."""

import dataclasses
import functools
import importlib.metadata
from pathlib import Path
from typing import Any

from max_evol.agents.records import Attempt, Briefing
from max_evol.agents.team import Team
from max_evol.graph.events import Event, Progress
from max_evol.graph.folder import KERNEL_DB, Request, RunFolder
from max_evol.graph.workers import Workers
from max_evol.tools import wire
from max_evol.tools.bench.session import Bench
from max_evol.tools.capture.records import Capture
from max_evol.tools.compiler.program import Program
from max_evol.tools.compiler.schedule import Target
from max_evol.tools.failure import Failure, FailureError
from max_evol.tools.report import files
from max_evol.tools.search.db import KernelDB
from max_evol.tools.search.records import Run
from max_evol.tools.verify.ladder import Ladder


@dataclasses.dataclass
class Context:
    folder: RunFolder
    request: Request
    workers: Workers
    progress: Progress | None
    team: Team
    step: str = "capture"
    interrupted: bool = False
    _ladders: dict[Target, Ladder] = dataclasses.field(default_factory=dict)
    _benches: dict[Target, Bench] = dataclasses.field(default_factory=dict)

    def close(self) -> None:
        self.workers.close()
        for ladder in self._ladders.values():
            ladder.close()
        if "db" in vars(self):
            self.db.close()

    def tell(self, event: Event) -> None:
        if self.progress:
            self.progress(event)

    @functools.cached_property
    def db(self) -> KernelDB:
        return KernelDB(self.folder.home / KERNEL_DB)

    @functools.cached_property
    def capture(self) -> Capture:
        return self._load("capture.json", Capture)

    @functools.cached_property
    def program(self) -> Program:
        return self._load("program.json", Program)

    @functools.cached_property
    def versions(self) -> dict[str, str]:
        wanted = ("max-evol", "jax", "jaxlib")
        found = (each for name in wanted for each in importlib.metadata.distributions(name=name))
        return {each.name: each.version for each in found} | self.capture.versions

    @property
    def out(self) -> Path:
        return self.request.out or self.request.directory / "ports" / self.capture.name

    @property
    def module_name(self) -> str:
        return f"{self.capture.name}_pallas"

    def keep(self, value: Capture | Program) -> None:
        name = type(value).__name__.lower()
        files.write(self.folder.path / f"{name}.json", wire.dumps(value).encode())
        setattr(self, name, value)

    def briefing(self, gap: Failure | None, attempts: tuple[Attempt, ...] = ()) -> Briefing:
        return Briefing(self.capture, gap or self.program, attempts)

    def ladder(self, target: Target) -> Ladder:
        if target not in self._ladders:
            self._ladders[target] = Ladder(
                self.capture,
                target,
                self.folder.work / "ladder",
                worker=self.workers.candidate,
                delivering=self.request.command == "port",
            )
        return self._ladders[target]

    def bench(self, target: Target) -> Bench:
        if target not in self._benches:
            cache = self.folder.home / "cache"
            ladder = self.ladder(target)
            self._benches[target] = Bench(self.capture, ladder, self.workers.source, cache)
        return self._benches[target]

    def mark(self, status: str, **changes: Any) -> None:
        """Updates the run's row in kernel_db."""
        run = self.db.run(self.folder.id) or Run(self.folder.id, self.request.named)
        self.db.save_run(dataclasses.replace(run, status=status, **changes))

    def refuse_if_source_changed(self) -> None:
        path, before = Path(self.request.source.location), self.request.source_sha256
        if before and not (path.is_file() and files.digest(path.read_bytes()) == before):
            message = "the source has changed since this run began. Start a new run"
            raise FailureError(Failure("capture", "usage", message, str(path)))

    def _load[T](self, name: str, kind: type[T]) -> T:
        path = self.folder.path / name
        try:
            return wire.loads(kind, path.read_bytes())
        except ValueError as error:
            raise self.folder.damaged(path, error) from None
