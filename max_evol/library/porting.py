"""Ports each launcher that a command calls, and delivers them as one package."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator, Mapping
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Unpack

from max_evol import api, wire
from max_evol.capture import recordings
from max_evol.capture.recordings import RecordedProcess, Recording
from max_evol.compiler import stored
from max_evol.compiler.ir.program import ScalarArg, launches
from max_evol.failure import Failure, FailureError
from max_evol.graph import faults
from max_evol.graph.events import Event, Progress
from max_evol.graph.folder import RunFolder
from max_evol.library.package import Package, identifier
from max_evol.library.recording import record
from max_evol.library.result import FORMAT_VERSION, LauncherResult, LibraryResult
from max_evol.settings import Settings, load_settings
from max_evol.tools.executors.registry import capacity
from max_evol.tools.report import files, page
from max_evol.tools.report.result import Result
from max_evol.versions import installed_versions

_MOST_LOCAL_RUNS = 8
_DECISIVE = {
    "target",
    "chip",
    "effort",
    "budget",
    "translator",
    "model",
    "models",
    "executor",
    "narrow",
}


def port_library(
    folder: api.PathText, from_run: str, **options: Unpack[api.Options]
) -> LibraryResult:
    """Port every launcher in `folder` that the shell command `from_run` calls, as one package.

    A launcher that fails is part of the result. Raise RunError if there is nothing to port.
    """
    try:
        return _port_library(Path(folder).expanduser().resolve(), from_run, dict(options))
    except (FailureError, OSError) as error:
        failure = faults.from_exception(error, "capture")
        result = Result(status="error", command="port", source=os.fspath(folder), failure=failure)
        raise api.RunError(result) from None


def _port_library(folder: Path, command: str, options: dict[str, Any]) -> LibraryResult:
    if not folder.is_dir():
        raise _usage("--from-run goes with the folder that holds the library's launchers", folder)
    if any(options.get(name) for name in ("inputs", "bench_inputs", "script_args")):
        raise _usage("with --from-run, the command gives all inputs and arguments", folder)
    settings = load_settings(**{name: options.get(name) for name in Settings.model_fields})
    out = (settings.out or Path("ports", folder.name)).absolute()
    package = Package(out, f"{identifier(folder.name)}_pallas", options.get("force", False))
    if not package.force:
        files.refuse_if_edited(out, files.RECORDS)
    earlier = _earlier(out)
    progress: Progress = options.get("progress") or (lambda event: None)
    progress(Event("capture", "note", f"recording: {command}"))
    started = time.monotonic()
    seen, status = record(folder, command, options.get("skip_imports") or ())
    found = f"launchers recorded: {len(seen.launchers)}"
    progress(Event("capture", "passed", found, time.monotonic() - started))

    known = {each.name: each for each in earlier.launchers} if earlier else {}
    versions = installed_versions("max-evol", "jax", "torch", "triton")
    conditions = settings.model_dump_json(include=_DECISIVE), versions, seen.on_gpu
    job = _Job(folder, out, settings, options | {"progress": progress}, known, conditions)
    # A launcher that was not called this time stays, as long as its code has not changed.
    done = {
        name: each.model_copy(update={"reused": True, "notes": ("not called by this command",)})
        for name, each in known.items()
        if _is_intact(each) and all(recordings.file_digest(f) == h for f, h in each.files.items())
    }
    written = earlier.written if earlier else ()

    def so_far() -> LibraryResult:
        return LibraryResult(
            folder=folder,
            command=command,
            command_status=status,
            package=out / package.name,
            report=out / "report.html",
            launchers=tuple(done[name] for name in sorted(done)),
            left_out=seen.left_out,
            notes=_notes(seen, status, sorted(known.keys() - done.keys())),
            written=written,
        )

    try:
        for launcher in job.ported(seen):
            done[launcher.name] = launcher
            # Should this process be killed, the next run need not repeat what is finished.
            unfinished = so_far().model_copy(update={"finished": False})
            files.deliver(out, {"result.json": unfinished.to_json().encode()}, force=package.force)
    finally:  # after Ctrl-C too
        result = so_far()
        _deliver(package, result, written)
    return result


@dataclasses.dataclass(frozen=True)
class _Job:
    folder: Path
    out: Path
    settings: Settings
    options: Mapping[str, Any]
    known: Mapping[str, LauncherResult]  # from the run before
    conditions: object  # what decides a port and its verdict, besides the launcher and its calls

    def ported(self, seen: RecordedProcess) -> Iterator[LauncherResult]:
        """Yield each launcher's result, and for one that is unsupported those that it calls."""
        wave, taken = seen.launchers, dict(seen.launchers)
        while wave:
            keys = {self._name(each): key for key, each in wave.items()}
            below: dict[str, Recording] = {}
            for launcher in self._side_by_side([*wave.values()], self._at_once(seen)):
                yield launcher
                if launcher.result.status == "unsupported":
                    note = f"in the place of {launcher.name}"
                    found = seen.below(keys[launcher.name]).items()
                    below |= {k: dataclasses.replace(r, notes=(note, *r.notes)) for k, r in found}
            wave = {key: each for key, each in below.items() if key not in taken}
            taken |= wave

    def _side_by_side(self, wave: list[Recording], room: int) -> Iterator[LauncherResult]:
        if (width := min(len(wave), room)) == 1:
            yield from map(self._port, wave)  # here, where Ctrl-C arrives
            return
        with ThreadPool(width) as pool:
            yield from pool.imap_unordered(self._port, wave)

    def _at_once(self, seen: RecordedProcess) -> int:
        if self.settings.record:  # runs side by side would share the recording
            return 1
        if self.settings.executor != "local" or seen.on_gpu:  # a timed run needs its device alone
            return capacity(self.settings.executor)
        return max(1, min(len(os.sched_getaffinity(0)) // 2, _MOST_LOCAL_RUNS))

    def _name(self, recording: Recording) -> str:
        file = Path(recording.file).relative_to(self.folder)
        own = recording.function.removesuffix(".apply").removesuffix(".forward")
        return ".".join([*file.with_suffix("").parts, own])

    def _port(self, recording: Recording) -> LauncherResult:
        name = self._name(recording)
        outlines = sorted(call.outline for call in recording.calls)
        state = recording.digest, sorted(recording.files.values()), outlines, self.conditions
        fingerprint, before = files.digest(repr(state).encode()), self.known.get(name)
        kept = (
            before if before and before.fingerprint == fingerprint and _is_intact(before) else None
        )
        exports = ((str(Path(f).relative_to(self.folder)), n) for f, n in recording.exports)
        result = kept.result if kept else self._run(name, recording)
        return LauncherResult(
            name=name,
            function=recording.function,
            exports=tuple(exports),
            fingerprint=fingerprint,
            files=recording.files,
            result=result,
            kernels=kept.kernels if kept else _kernels(result, self.settings.home),
            notes=recording.notes,
            reused=bool(kept),
        )

    def _run(self, name: str, recording: Recording) -> Result:
        def notify(event: Event) -> None:
            self.options["progress"](dataclasses.replace(event, text=f"{name}: {event.text}"))

        out = self.out / "launchers" / name
        files.write(calls := out / "calls.json", wire.dumps(recording).encode())
        own = {"out": out, "inputs": [f"@{calls}"], "progress": notify}
        is_local = (self.settings.source_executor or "local") == self.settings.executor == "local"
        source = f"{_location(recording, is_local)}:{recording.function}"
        try:
            return api.port(source, **{**self.options, **own})
        except api.RunError as error:
            return error.result


def _location(recording: Recording, is_local: bool) -> str:
    """Return the launcher's module by name, or its file if only so another machine is sent it."""
    is_found = recording.root == Path.cwd() or recording.root.name.endswith("-packages")
    return recording.module if is_local or is_found else recording.file


def _kernels(result: Result, home: Path) -> dict[str, dict[str, bool | int | str]]:
    """Return for each kernel of a run's program the constants that all its launches pass."""
    file = RunFolder(home, result.run_id or "").path / "program.json"
    found: dict[str, dict[str, bool | int | str]] = {}
    for launch in launches(stored.loads(file.read_bytes())) if file.is_file() else ():
        args = ((n, a) for n, a in launch.args.items() if isinstance(a, ScalarArg) and a.constexpr)
        own = {name: arg.value for name, arg in args if isinstance(arg.value, int)}
        key = f"{launch.kernel.file}:{launch.kernel.name}"
        found[key] = {n: value for n, value in found.get(key, own).items() if own.get(n) == value}
    return found


def _is_intact(launcher: LauncherResult) -> bool:
    """Return whether a launcher has a passing port that is still as it was checked."""
    module, tests = launcher.result.module, launcher.result.tests
    if not (launcher.passed and module and tests and tests.with_suffix(".npz").is_file()):
        return False
    return tests.is_file() and recordings.file_digest(str(module)) == launcher.result.sha256


def _earlier(out: Path) -> LibraryResult | None:
    with contextlib.suppress(OSError, ValueError):
        result = LibraryResult.model_validate_json((out / "result.json").read_bytes())
        if result.format_version > FORMAT_VERSION:
            raise _usage("a newer max_evol wrote this: choose another --out", out / "result.json")
        return result
    return None


def _notes(seen: RecordedProcess, status: int, gone: list[str]) -> tuple[str, ...]:
    skipped = (f"{name} ({why.splitlines()[0]})" for name, why in sorted(seen.skipped.items()))
    notes = {
        f"The command ended with status {status}. The calls that it had made are ported.": status,
        f"The evaluator could not run launches of {', '.join(skipped)}, so the command went "
        "on with their shapes alone, and may have computed wrong indices from them.": seen.skipped,
        f"Not called this time, and without a current port: {', '.join(gone)}.": gone,
    }
    return tuple(note for note, applies in notes.items() if applies)


def _deliver(package: Package, result: LibraryResult, before: tuple[str, ...]) -> None:
    """Write the package and its records. Of the files `before`, unedited leftovers are deleted."""
    contents = package.contents(result.launchers)
    result.written = tuple(contents)
    if edited := sorted(filter(package.is_edited, {*contents, *before})):
        result.notes += (f"Left as you edited them: {', '.join(edited)}. --force replaces them.",)
    records = {"report.html": page.render_library(result), "result.json": result.to_json()}
    contents |= {name: text.encode() for name, text in records.items()}
    unedited = {path: data for path, data in contents.items() if path not in edited}
    files.deliver(package.out, unedited, force=package.force)
    for path in set(before) - contents.keys() - set(edited):
        if ".." not in Path(path).parts and path.startswith(f"{package.name}/"):
            (package.out / path).unlink(missing_ok=True)


def _usage(message: str, path: Path) -> FailureError:
    return FailureError(Failure("capture", "usage", message, str(path)))
