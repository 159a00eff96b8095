"""A run's candidates: each one a file that is never rewritten, and a row in kernel_db."""

import dataclasses

from max_evol.agents.records import Draft, Module
from max_evol.graph import faults
from max_evol.graph.context import Context
from max_evol.tools.bench.records import Measurement
from max_evol.tools.compiler import build
from max_evol.tools.compiler.schedule import Schedule, Target
from max_evol.tools.failure import Failure, FailureError, Step
from max_evol.tools.report import files
from max_evol.tools.search.records import Candidate, Verdict
from max_evol.tools.verify.records import Candidate as PinnedFile


def add(context: Context, draft: Draft, target: Target, parent: Module | None = None) -> Module:
    module = write(
        context,
        draft.code.encode(),
        target=target,
        schedule=draft.schedule,
        mutation=draft.mutation,
        author=draft.author,
        parent=row(context, parent).key if parent else None,
    )
    enter(context, module)
    return module


def write(
    context: Context,
    code: bytes,
    *,
    target: Target,
    schedule: Schedule | None,
    mutation: str,
    author: str | None = None,
    parent: str | None = None,
) -> Module:
    sha256 = files.digest(code)
    path = context.folder.path / "modules" / sha256[:16] / f"{context.module_name}.py"
    files.write(path, code)
    return Module(
        path=path,
        sha256=sha256,
        target=target,
        schedule=schedule,
        mutation=mutation,
        author=author,
        parent=parent,
    )


def pinned(module: Module) -> PinnedFile:
    return PinnedFile(str(module.path), module.sha256)


def read(module: Module, step: Step) -> bytes:
    code = module.path.read_bytes()
    if files.digest(code) != module.sha256:
        message = "the file changed while the run was going on, so its verdict is void"
        raise FailureError(Failure(step, "unchecked", message, str(module.path)))
    return code


def row(context: Context, module: Module) -> Candidate:
    run = context.folder.id
    return Candidate(run, module.sha256, module.schedule, module.mutation, module.parent)


def enter(context: Context, module: Module) -> None:
    """Adds its row, with its code and no verdict yet."""
    try:
        code = read(module, "translate").decode()
    except UnicodeDecodeError:
        code = None  # kernel_db holds UTF-8 text, and a user's file may declare another encoding
    context.db.record(row(context, module), code)


def record(
    context: Context,
    module: Module,
    *,
    verdict: Verdict,
    failure: Failure | None = None,
    measurement: Measurement | None = None,
    device: str = "",
    versions: dict[str, str] | None = None,
) -> None:
    volume = None
    if module.schedule:
        volume = build.tile_volume(context.program, module.schedule, context.capture.bench.name)
    judged = dataclasses.replace(
        row(context, module),
        verdict=verdict,
        failure=failure,
        measurement=measurement,
        tile_volume=volume,
        device=device,
        versions=versions or {},
    )
    context.db.record(judged)


def record_failure(context: Context, module: Module, failure: Failure) -> None:
    """For a check within a step. A fault of the machine is raised, and not held against it."""
    faults.stop_unless_a_verdict(failure, context.folder)
    record(context, module, verdict="failed", failure=failure)
