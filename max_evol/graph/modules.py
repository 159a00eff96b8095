"""A run's candidates: each one a file that is never rewritten, and a row in kernel_db."""

import dataclasses
from typing import Any

from max_evol.agents.records import Draft, Module
from max_evol.graph.context import Context
from max_evol.tools.compiler import build
from max_evol.tools.compiler.schedule import Target
from max_evol.tools.failure import Failure, FailureError, Step
from max_evol.tools.report import files
from max_evol.tools.search.records import Candidate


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
    record(context, module)
    return module


def write(context: Context, code: bytes, **origin: Any) -> Module:
    sha256 = files.digest(code)
    path = context.folder.path / "modules" / sha256[:16] / f"{context.module_name}.py"
    files.write(path, code)
    return Module(path=path, sha256=sha256, **origin)


def read(module: Module, step: Step) -> bytes:
    code = module.path.read_bytes()
    if files.digest(code) != module.sha256:
        message = "the file changed while the run was going on, so its verdict is void"
        raise FailureError(Failure(step, "unchecked", message, str(module.path)))
    return code


def row(context: Context, module: Module) -> Candidate:
    run = context.folder.id
    return Candidate(run, module.sha256, module.schedule, module.mutation, module.parent)


def record(context: Context, module: Module, **result: Any) -> None:
    candidate = dataclasses.replace(row(context, module), **result)
    if result and module.schedule:
        volume = build.tile_volume(context.program, module.schedule, context.capture.bench.name)
        candidate = dataclasses.replace(candidate, tile_volume=volume)
    try:
        code = None if result else read(module, "translate").decode()
    except UnicodeDecodeError:
        code = None  # kernel_db holds UTF-8 text, and a user's file may declare another encoding
    context.db.record(candidate, code)
