"""The Python API. The command line is a thin layer over it."""

import contextlib
import dataclasses
import functools
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

from max_evol.capture.spec import MAX_SOURCE_BYTES, parse_source
from max_evol.failure import Failure, FailureError
from max_evol.graph import edit_history, faults
from max_evol.graph.edit_records import EditResult
from max_evol.graph.events import Event, Progress
from max_evol.graph.experiment import Experiment
from max_evol.graph.folder import RunFolder
from max_evol.graph.request import RunRequest
from max_evol.graph.workers import Workers
from max_evol.settings import Agent, Settings, load_settings
from max_evol.tools.executors.executor import Site
from max_evol.tools.report import files
from max_evol.tools.report.result import Command, Result, Status

if TYPE_CHECKING:
    from max_evol.graph.user import ReferenceApprover, User

__all__ = [
    "Event", "Result", "RunError", "edit", "explain", "optimize", "port", "resume", "undo",
    "verify",
]  # fmt: skip

type PathText = str | os.PathLike[str]

_AT_WORK: dict[str, tuple[Agent, ...]] = {
    "port": ("planner", "translator", "debugger", "optimizer"),
    "optimize": ("optimizer",),
    "verify": (),
    "edit": ("editor",),
}


class Options(TypedDict, total=False):
    """The keyword arguments of `port`, `verify` and `optimize`: the command line's flags.

    One that is left out comes from the environment or the settings file.
    """

    inputs: Sequence[str]
    bench_inputs: Sequence[str]
    script_args: Sequence[str]
    skip_imports: Sequence[str]
    target: str | None
    effort: str | None
    budget: str | float | None
    out: PathText | None
    seed: int | None
    force: bool
    narrow: bool | None
    chip: str | None
    model: str | Sequence[str] | None
    models: Mapping[str, str] | None
    translator: str | None
    token_budget: int | str | None
    cost_budget: float | str | None
    record: PathText | None
    executor: str | None
    source_executor: str | None
    progress: Progress | None
    user: "User | ReferenceApprover | None"
    experiment: Experiment


class RunError(Exception):
    """The run gave no verdict: bad usage, a source that does not run, or something unavailable."""

    def __init__(self, result: Result) -> None:
        super().__init__(str(result.failure))
        self.result = result


def port(source: PathText, **options: Unpack[Options]) -> Result:
    """Ports a Triton source to Pallas. A port that does not pass is a result, not an error."""
    return _at_each_size("port", source, None, options)


def verify(source: PathText, candidate: PathText, **options: Unpack[Options]) -> Result:
    """Checks a Pallas module against its Triton source."""
    return _at_each_size("verify", source, candidate, options)


def optimize(source: PathText, candidate: PathText, **options: Unpack[Options]) -> Result:
    """Checks a Pallas module, then searches for a faster one."""
    return _start("optimize", source, candidate, options)


def edit(
    source: PathText,
    port: PathText,
    instruction: str,
    *,
    reference: PathText | None = None,
    **options: Unpack[Options],
) -> EditResult:
    """Has a model change a port. The file is replaced only if the change passes the checks.

    An edit that changes the function is checked against `reference`, a case file. Without one,
    the model proposes it, and `user.approve` is asked.
    """
    result = _start("verify", source, port, options, (instruction, reference))
    assert isinstance(result, EditResult)
    return result


def undo(port: PathText) -> str:
    """Takes back the last edit of a port, and returns that edit's instruction."""
    with _errors("verify", os.fspath(port)):
        history = edit_history.EditHistory(load_settings().home, Path(port).expanduser())
        return history.undo().request.instruction


def explain(
    source: PathText,
    *,
    inputs: Sequence[str] = (),
    bench_inputs: Sequence[str] = (),
    script_args: Sequence[str] = (),
    skip_imports: Sequence[str] = (),
    target: str | None = None,
    passes: bool = False,
    seed: int | None = None,
    source_executor: str | None = None,
    progress: Progress | None = None,
) -> str:
    """Return each launch's IR, and each access's pattern and strategy. No run is stored.

    With `passes`, the text also has the IR after every pass. A target's refusal is part of the
    text. A source that does not run, or that the tracer cannot follow, raises RunError.
    """
    from max_evol.graph.explanation import explain_source

    named = os.fspath(source)
    try:
        settings = load_settings(target=target, seed=seed, source_executor=source_executor)
        parsed = parse_source(
            named, *map(_texts, (inputs, bench_inputs, script_args, skip_imports))
        )
        with tempfile.TemporaryDirectory(prefix="max-evol-") as name:
            scratch = Path(name).resolve()
            site = Site(settings.home, scratch, scratch, ("source",), parsed.location)
            executor = settings.source_executor or settings.executor
            with contextlib.closing(Workers(site, executor)) as workers:
                return explain_source(
                    workers.source,
                    parsed,
                    scratch,
                    seed=_seed(settings),
                    target=settings.target,
                    passes=passes,
                    progress=progress or (lambda event: None),
                )
    except Exception as error:
        failure = faults.from_exception(error, "translate")
        status: Status = "unsupported" if faults.is_unsupported(failure) else "error"
        result = Result(status=status, command="explain", source=named, failure=failure)
        raise RunError(result) from error


def resume(
    run_id: str | None = None,
    *,
    force: bool = False,
    model: str | Sequence[str] | None = None,
    progress: Progress | None = None,
    user: "User | None" = None,
) -> Result:
    """Finishes a run, by default the latest unfinished one. A finished run gives its result."""
    with _errors("port", ""):
        home = load_settings().home
        folder = RunFolder.named(home, run_id) if run_id else RunFolder.latest_unfinished(home)
        request = folder.request()
    request = request.model_copy(update={"force": force or request.force})
    with _errors(request.command, request.named), folder.held():
        if folder.finished:
            return _verdict(folder.result())
        # The source may import, or open, files by their relative names.
        with contextlib.chdir(request.directory if request.directory.is_dir() else "."):
            settings = load_settings(model=model)
            if model is not None:
                task = "edit" if folder.is_edit else request.command
                changes = {"models": _models(settings, task, request.translator)}
                request = request.model_copy(update=changes)
            _require_models(request, settings, folder)
            folder.save_request(request.model_copy(update={"force": folder.request().force}))
            return _run(folder, request, _workers(folder, request), settings, progress, user)


def _at_each_size(
    command: Command, source: PathText, candidate: PathText | None, options: Options
) -> Result:
    """Run a command, and go on to the source's other benchmark sizes if it passes."""
    first = _start(command, source, candidate, options)
    if first.exit_code or not first.benchmarks or "," in str(first.target):
        return first
    from max_evol.graph import shape_classes

    alike: Options = {**options, "target": first.target, "seed": first.seed}

    def run(command: Command, at: int, module: Path | None, out: Path | None = None) -> Result:
        if progress := options.get("progress"):
            progress(Event("capture", "note", f"{command} at the size {first.benchmarks[at].name}"))
        return _start(command, source, module, {**alike, "out": out}, bench_size=at)

    def port_into(at: int, out: Path) -> Result:
        try:
            return run("port", at, None, out)
        except RunError as error:  # the first port is delivered, and stays
            return error.result

    check = functools.partial(run, "verify")
    with _errors(command, os.fspath(source)):
        if candidate:
            return shape_classes.verify_other_sizes(first, Path(candidate), check)
        return shape_classes.port_other_sizes(first, load_settings().home, port_into, check)


def _start(
    command: Command,
    source: PathText,
    candidate: PathText | None,
    options: Options,
    editing: tuple[str, PathText | None] | None = None,  # an instruction, and its reference
    bench_size: int = 0,
) -> Result:
    """Create a run's folder and request, start its workers, and take it to its result."""
    if unknown := set(options) - set(Options.__annotations__):
        raise TypeError(f"{command}() got an unexpected keyword argument {min(unknown)!r}")
    named = os.fspath(source)
    with _errors(command, named):
        settings = load_settings(**{name: options.get(name) for name in Settings.model_fields})
        if "," in settings.target:
            return _for_both("edit" if editing else command, source, candidate, options, settings)
        lists = ("inputs", "bench_inputs", "script_args", "skip_imports")
        parsed = parse_source(named, *(_texts(options.get(name)) for name in lists))
        theirs = None if candidate is None else Path(candidate).expanduser().absolute()
        code = None if theirs is None else _read_candidate(theirs)
        edit_request = None
        if editing and theirs:
            reference = Path(editing[1]).expanduser().resolve() if editing[1] else None
            edit_request = edit_history.request_for(
                settings.home, parsed, theirs, editing[0], reference
            )
            parsed = parse_source(str(edit_request.reference)) if edit_request.reference else parsed
        file = Path(parsed.location)
        request = RunRequest(
            command=command,
            named=named,
            source=dataclasses.replace(parsed, bench_size=bench_size),
            source_sha256=files.digest(file.read_bytes()) if file.is_absolute() else None,
            candidate=theirs,
            directory=Path.cwd(),
            seed=_seed(settings),
            force=options.get("force", False),
            experiment=options.get("experiment", Experiment()),
            models=_models(settings, "edit" if editing else command, settings.translator),
            **settings.model_dump(include=set(RunRequest.model_fields) - {"seed", "models"}),
        )
        folder = RunFolder.new(settings.home)
        _require_models(request, settings, folder)
        workers, progress = _workers(folder, request), options.get("progress")
        folder.path.mkdir(parents=True)
        with folder.held():
            if code is not None:
                files.write(folder.given, code)
            if edit_request:
                folder.save_edit_request(edit_request)
            folder.save_request(request)
            remote = sorted({request.executor, request.source_executor or "local"} - {"local"})
            if progress and remote:  # renting a machine takes minutes
                progress(Event("capture", "started", f"connecting to {' and '.join(remote)}"))
            return _run(folder, request, workers.start(), settings, progress, options.get("user"))


def _for_both(
    command: str, source: PathText, candidate: PathText | None, options: Options, settings: Settings
) -> Result:
    """Run a command for a GPU target and for a TPU target, on the same inputs."""
    from max_evol.graph import joined

    names, seed = settings.target.split(","), _seed(settings)

    def port_into(target: str, out: Path) -> Result:
        return _start("port", source, None, {**options, "target": target, "seed": seed, "out": out})

    def check(target: str, module: Path) -> Result:
        return _start("verify", source, module, {**options, "target": target, "seed": seed})

    if command == "port":
        force = options.get("force", False)
        return joined.port_joined(names, settings, port_into, check, force=force)
    if command == "verify" and candidate:
        return joined.verify_joined(names, Path(candidate), check)
    message = f"{command} works on one target at a time: give --target {' or '.join(names)}"
    raise FailureError(Failure("capture", "usage", message))


def _workers(folder: RunFolder, request: RunRequest) -> Workers:
    site = Site(folder.home, folder.path, folder.work, source=request.source.location)
    return Workers(site, request.executor, request.source_executor)


def _models(settings: Settings, command: str, translator: str) -> dict[Agent, tuple[str, ...]]:
    """Return the models of each agent that takes part in this command."""
    if translator == "model" and command == "port" and not settings.models_for("translator"):
        message = "the translator is 'model', so give --model PROVIDER:NAME too"
        raise FailureError(Failure("capture", "usage", message))
    if command == "edit" and not settings.models_for("editor"):
        raise FailureError(Failure("capture", "usage", "an edit needs --model PROVIDER:NAME"))
    return {name: found for name in _AT_WORK[command] if (found := settings.models_for(name))}


def _require_models(request: RunRequest, settings: Settings, folder: RunFolder) -> None:
    if request.models:
        from max_evol.agents.llm.router import ModelRouter

        ModelRouter(request.apply_to(settings), folder.path).require_usable(*request.models)


def _run(
    folder: RunFolder,
    request: RunRequest,
    workers: Workers,
    settings: Settings,
    progress: Progress | None,
    user: "User | ReferenceApprover | None",
) -> Result:
    """Run the graph. A fault that leaves no verdict becomes a RunError."""
    again = f"`max-evol resume {folder.id}` carries on from here."
    with contextlib.closing(workers):
        # LangGraph takes a second to import, which the workers spend on their own libraries.
        from max_evol.graph import runner
        from max_evol.graph.context import RunContext

        with contextlib.closing(
            RunContext(folder, request, workers, progress, settings, user)
        ) as context:
            try:
                result = runner.finish(context)
            except KeyboardInterrupt as interrupt:
                interrupt.add_note(again)
                raise
            except Exception as error:
                failure = faults.from_exception(error, context.step)
                if failure.kind == "unavailable" or failure.step == "deliver":
                    message = f"{failure.message.rstrip('.')}.\n{again}"
                    failure = dataclasses.replace(failure, message=message)
                raise _error(request.command, request.named, failure, folder.id) from error
    return _verdict(result)


@contextlib.contextmanager
def _errors(command: Command, source: str) -> Iterator[None]:
    try:
        yield
    except (FailureError, OSError) as error:
        raise _error(command, source, faults.from_exception(error, "capture")) from None


def _error(command: Command, source: str, failure: Failure, run_id: str | None = None) -> RunError:
    result = Result(status="error", command=command, source=source, run_id=run_id, failure=failure)
    return RunError(result)


def _verdict(result: Result) -> Result:
    if result.status == "error":
        raise RunError(result)
    return result


def _seed(settings: Settings) -> int:
    return secrets.randbelow(2**31) if settings.seed is None else settings.seed


def _texts(given: object) -> list[str]:
    """Return one value, or a list of them, as a list of strings."""
    given = given or ()
    return [str(item) for item in (given if isinstance(given, list | tuple) else [given])]


def _read_candidate(path: Path) -> bytes:
    if not path.is_file():
        problem = "this is a folder: name a Python file in it" if path.is_dir() else "no such file"
    elif path.stat().st_size > MAX_SOURCE_BYTES:
        problem = f"a candidate may have at most {MAX_SOURCE_BYTES:,} bytes"
    elif not os.access(path, os.R_OK):
        problem = "no permission to read the file"
    else:
        return path.read_bytes()
    raise FailureError(Failure("capture", "usage", problem, str(path)))
