"""Imports a source and finds what to call."""

import ast
import contextlib
import functools
import hashlib
import inspect
import keyword
import linecache
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from max_evol import wire
from max_evol.capture import (
    adapter,
    arguments,
    importing,
    missing_imports,
    operators,
    state,
)
from max_evol.capture.cuda_shim import has_gpu, on_device
from max_evol.capture.host import CustomOperators
from max_evol.capture.launch import Launches, intercepted
from max_evol.capture.overlap import Overlap
from max_evol.capture.recorded_values import Drawing
from max_evol.capture.recordings import RecordedCall, Recording, as_passed
from max_evol.capture.records import Source
from max_evol.capture.script import CallRecorder, ScriptCall
from max_evol.capture.script_running import run_script
from max_evol.capture.spec import read_source, refusal, suggestion
from max_evol.capture.user_errors import blamed
from max_evol.compat import torch_autograd, torch_inductor, triton_compiler, triton_runtime
from max_evol.compat.triton_runtime import KernelInterface
from max_evol.failure import FailureError

_INSTEAD = "FILE.py:FUNCTION with one --input for each argument, such as --input 'bf16[8,4096]'"


@dataclass(frozen=True)
class Loaded:
    """An imported source, and the function or model of it that is to be ported."""

    module: ModuleType
    call: Callable[..., Any]  # the Model instance, or the function
    parameters: dict[str, torch.Tensor]  # and buffers, with "." in a name as "_"
    name: str
    file: str
    digest: str
    calls: tuple[tuple[Any, ...], ...] = ()  # a script's own arguments to `call`
    left_out: dict[str, str] = field(default_factory=dict)  # parts of a script, and why
    others: dict[str, "Loaded"] = field(default_factory=dict)  # a script's further launchers
    overlaps: tuple[tuple[Overlap, ...], ...] = ()  # for each of `calls`
    specs: arguments.Specs = ()  # a function's arguments to `call`, from `--input`
    bench_specs: tuple[arguments.Specs, ...] = ()  # for each benchmark size
    recorded: tuple[RecordedCall, ...] = ()  # calls in a run of the user's, without their data
    recorded_as: str = ""  # the module's name in that run


def load(source: Source) -> Loaded:
    """Import the source once per process, and again only if its file changes."""
    is_file = os.path.isabs(source.location)
    text = read_source(Path(source.location)) if is_file else None
    recording = wire.loads(Recording, source.recording) if source.recording else None
    if recording:
        importing.search_as(recording, by_name=source.location == recording.module)
    bare = replace(source, inputs=(), bench_inputs=(), recording=None, bench_size=0)
    loaded, as_built = _once(bare, text)
    as_built.restore()  # timing runs the model without undoing what it keeps
    if recording:
        return _with_recording(loaded, as_passed(recording))
    if not source.inputs:
        return loaded
    given = source.inputs, source.bench_inputs
    call, specs, bench_specs = arguments.arranged(loaded.call, loaded.name, *given)
    if call is not loaded.call:
        _refuse_a_model(loaded.call, loaded.name, (loaded.file, None))
    return replace(loaded, call=call, specs=specs, bench_specs=bench_specs)


def _with_recording(loaded: Loaded, recording: Recording) -> Loaded:
    drawing = Drawing({recording.module: loaded.module}, with_data=False)
    with _running("making the recorded arguments", loaded.file):
        calls = [list(map(drawing.argument, call.values)) for call in recording.calls]
    call = adapter.adapted(loaded.call, recording.names, recording.positional, calls)
    return replace(
        loaded, call=call, recorded=recording.calls, recorded_as=recording.module, left_out={}
    )


@functools.cache
def _once(source: Source, text: str | None) -> tuple[Loaded, state.Snapshot]:
    triton_runtime.disable_interpreter()
    os.environ["MPLBACKEND"] = "agg"  # a plot's window would wait to be closed
    triton_compiler.allow_any_path()
    torch_autograd.function_apply()
    operators.watch()
    missing_imports.skip(source.skip_imports)
    is_generated = torch_inductor.is_used_by(text or "")
    with (
        torch_inductor.plain_runtime(text or "") if is_generated else contextlib.nullcontext(),
        mock.patch.object(sys, "argv", [source.location, *source.script_args]),
    ):
        torch.manual_seed(0)  # every process must build the same weights
        loaded = _load(source.location, source.function, text)
    return loaded, state.Snapshot(loaded.call)


def _load(location: str, function: str | None, text: str | None) -> Loaded:
    if function is None and text is not None and not _may_be_case_file(text):
        return _script(Path(location), text)
    with _running("importing the source", location):
        module = (
            importing.import_module(location)
            if text is None
            else importing.import_file(Path(location), text)
        )
    file = getattr(module, "__file__", None) or location
    if text is None:
        text = "".join(linecache.getlines(file))
    if function is None:
        call, name = _model(module, file), Path(file).stem
    else:
        call, name = _function(module, function, file), function.removesuffix(".apply")
    return Loaded(module, call, _parameters(call), _identifier(name), file, _digest(text, function))


def _may_be_case_file(text: str) -> bool:
    nodes = ast.walk(ast.parse(text)) if "get_inputs" in text else ()
    names = {getattr(node, key, None) for node in nodes for key in ("name", "asname", "id")}
    return bool(names & {"Model", "*"})


@contextlib.contextmanager
def _running(doing: str, file: str) -> Iterator[None]:
    with (
        blamed(doing, file),
        on_device(),
        intercepted(Launches(compiled=has_gpu())),
        triton_runtime.without_benchmarks(),
    ):
        yield


def _digest(text: str, function: str | None = None) -> str:
    return hashlib.sha256(f"{text}\0{function or ''}".encode()).hexdigest()


def _script(path: Path, text: str) -> Loaded:
    file, recorder, left_out = str(path), CallRecorder(), {}
    try:
        on_cpu = contextlib.nullcontext() if has_gpu() else CustomOperators()
        with _running("running the script", file), on_cpu, recorder.recording():
            run_script(path, text, recorder)
    except FailureError as error:
        # What follows the first calls is mostly timing and plotting, which may well fail here.
        if not recorder.launchers() or error.failure.kind == "out_of_bounds":
            raise
        cause = f": {error}" if recorder.has_values else ", without the results of some launch"
        left_out["script"] = f"it did not run to its end{cause}"
    for kernel, why in recorder.skipper.reasons.items():
        cause = "is too large for the CPU" if why.kind == "limit" else f"fails ({why})"
        left_out[f"launch_of_{kernel}"] = f"a launch in the script {cause}, and was left out"
    module = sys.modules[importing.module_name(path)[1]]

    def loaded_as(call: Callable[..., Any], calls: Sequence[ScriptCall] = ()) -> Loaded:
        named = _parameters(call), _identifier(path.stem), file, _digest(text)
        whole = [each for each in calls if not each.recorded]
        return replace(
            Loaded(module, call, *named),
            calls=tuple(each.values for each in whole),
            overlaps=tuple(each.overlaps for each in whole),
            recorded=tuple(each.recorded for each in calls if each.recorded),
        )

    if not recorder.calls and hasattr(module, "Model") and hasattr(module, "get_inputs"):
        return loaded_as(_model(module, file))  # they came by a star import
    launchers = recorder.launchers()
    if not launchers:
        if recorder.launched:
            message = "the script has no launcher: put its launch in a function that takes tensors"
            raise refusal("source", message, file)
        raise _not_a_case_file(module, ["Model", "get_inputs"][hasattr(module, "Model") :], file)
    loaded: dict[str, Loaded] = {}
    for name, found in launchers.items():
        if loaded and any(map(_needs_adapter, found)):
            left_out[name] = (
                "another launcher, called with keywords or objects: give it a script of its own"
            )
            continue
        call, kept = _adapted(found)
        if len(kept) < len(found):
            left_out[f"calls_of_{name}"] = "some pass other keywords, and are not checked"
        loaded[name] = loaded_as(call, kept)
    first = loaded.pop(next(iter(loaded)))
    others = {name: other for name, other in loaded.items() if inspect.isfunction(other.call)}
    others = {name: other for name, other in others.items() if name.isidentifier()}
    for name in loaded.keys() - others.keys():
        left_out[name] = f"another launcher: port it as {path.name}:{name}"
    return replace(first, left_out=left_out, others=others)


def _needs_adapter(call: ScriptCall) -> bool:
    return bool(call.made.keywords) or adapter.holds_objects(call.made.args.values())


def _adapted(found: list[ScriptCall]) -> tuple[Callable[..., Any], list[ScriptCall]]:
    """Return the launcher as a function of plain values by position, and the calls that fit it."""
    first = next(filter(_needs_adapter, found), None)
    if first is None:
        return found[0].made.function, found
    made, names = first.made, [*first.made.args, *first.made.keywords]
    _refuse_a_model(made.function, made.name, first.place)
    if odd := [name for name in names if not name.isidentifier()]:
        raise refusal("unsupported", f"the keyword {odd[0]!r} is no name: rename it", *first.place)
    kept = [each for each in found if [*each.made.args, *each.made.keywords] == names]
    given = [(*each.made.args.values(), *each.made.keywords.values()) for each in kept]
    return adapter.adapted(made.function, names, len(made.args), given), kept


def _refuse_a_model(call: object, name: str, place: state.SourceLocation) -> None:
    if isinstance(call, torch.nn.Module):
        message = (
            f"{name} is called with keywords or objects, which the port of a module cannot take: "
            "call it from a function that takes the module and these arguments"
        )
        raise refusal("unsupported", message, *place)


def _model(module: ModuleType, file: str) -> Callable[..., Any]:
    missing = [name for name in ("Model", "get_inputs") if not hasattr(module, name)]
    if missing:
        raise _not_a_case_file(module, missing, file)
    with _running("building the Model", file):
        model = module.Model(*getattr(module, "get_init_inputs", list)())
        if has_gpu() and isinstance(model, torch.nn.Module):
            model.cuda()
    return model


def _not_a_case_file(module: ModuleType, missing: list[str], file: str) -> FailureError:
    values = vars(module).values()
    kernels = {name for name, value in vars(module).items() if isinstance(value, KernelInterface)}
    launchers = [
        value.__name__
        for value in values
        if inspect.isfunction(value) and kernels & set(value.__code__.co_names)
    ]
    instead = _INSTEAD.replace("FILE.py", Path(file).name)
    if launchers:
        instead = instead.replace("FUNCTION", launchers[0])
    lacks = " or ".join(missing) if kernels else f"Triton kernel, and no {' or '.join(missing)}"
    message = (
        f"the file defines no {lacks}. Pass a case file, or name a launcher: {instead}. For a "
        "library, pass its folder with --from-run 'COMMAND', such as your tests"
    )
    return refusal("source", message, file)


def _function(module: ModuleType, name: str, file: str) -> Callable[..., Any]:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise refusal("source", f"no function named {name}{suggestion(part, dir(found))}", file)
        found = getattr(found, part)
    if isinstance(found, KernelInterface):
        message = f"{name} is a kernel: name the Python function that launches it"
        raise refusal("usage", message, file)
    if torch.autograd.Function in getattr(found, "__mro__", ()):
        return found.apply
    if inspect.isclass(found) or not callable(found):
        raise refusal("usage", f"{name} is not a function. Pass a case file, or {_INSTEAD}", file)
    return found


def _parameters(call: object) -> dict[str, torch.Tensor]:
    if not isinstance(call, torch.nn.Module):
        return {}
    named = [*call.named_parameters(), *call.named_buffers()]
    found = {name.replace(".", "_"): tensor for name, tensor in named}
    if len(found) < len(named):
        raise refusal("unsupported", "two parameters' names differ only in '.' and '_': rename one")
    return found


def _identifier(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"\W+", "_", plain).strip("_") or "kernel"
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"kernel_{name}"
