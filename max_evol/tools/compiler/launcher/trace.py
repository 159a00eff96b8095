"""Traces a source's host code at every case's sizes, and builds the `Program`."""

import functools
import gc
import inspect
import types
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from max_evol.tools.capture.blame import blamed
from max_evol.tools.capture.cuda_shim import on_device
from max_evol.tools.capture.load import Loaded, load
from max_evol.tools.capture.records import Capture, Case
from max_evol.tools.compiler.launcher import (
    arguments,
    calls,
    checks,
    entry,
    frames,
    render,
    tensors,
)
from max_evol.tools.compiler.launcher.lowering import Lowering
from max_evol.tools.compiler.launcher.naming import parameter_name, unique
from max_evol.tools.compiler.launcher.patches import tracing
from max_evol.tools.compiler.launcher.recorder import Inline, Session
from max_evol.tools.compiler.launcher.runs import Host
from max_evol.tools.compiler.launcher.steps import Guard, mentions
from max_evol.tools.compiler.program import Function, Program
from max_evol.tools.failure import Failure, FailureError


@dataclass(frozen=True)
class _Method:
    blend: bool = True
    concrete: bool = False
    note: str | None = None


# Each is tried if the one before fails, and gives a narrower port.
_METHODS = (
    _Method(),
    _Method(blend=False),
    _Method(
        blend=False, concrete=True, note="The port accepts only the sizes that it was traced at"
    ),
)


def trace(capture: Capture) -> Program:
    loaded = load(capture.source)
    cases = [*capture.cases, replace(capture.bench, name="bench")]
    failures: list[Failure] = []
    for method in _METHODS:
        try:
            program = _program(loaded, cases, method)
        except FailureError as error:
            failures.append(error.failure)
            continue
        notes = (
            [f"{method.note}, because symbolic sizes failed: {failures[0]}"] if method.note else []
        )
        return replace(program, notes=(*notes, *program.notes))
    raise FailureError(failures[0])


def _program(loaded: Loaded, cases: list[Case], method: _Method) -> Program:
    session = Session(concrete=method.concrete)
    _trace(loaded, cases, session, [], set(), explore=False)  # to see which functions launch
    functions = _functions(session)
    inlined: set[object] = set()
    lowering = Lowering(session)
    while True:
        try:
            hosts = _trace(loaded, cases, session, functions, inlined, explore=True)
        except Inline as request:
            if request.code in inlined or request.code not in [f.__code__ for f in functions]:
                message = "a tensor is kept outside the function that made it"
                raise FailureError(
                    Failure("analyse", "unsupported", message, loaded.file)
                ) from None
            inlined.add(request.code)
            continue
        notes, lowering.stale = dict(session.notes), False
        taken = [*(host.name for host in hosts), *(t.name for t in session.tunings.values())]
        written = [render.function(host, lowering, taken, method.blend) for host in hosts]
        if not lowering.stale:
            break
        session.notes = notes
    forward = _delegate(hosts, written, method.blend)
    apart = [host.name for host in hosts[:-1] if host.code in inlined]
    return Program(
        source_name=Path(loaded.file).name,
        docstring=inspect.cleandoc(loaded.module.__doc__) if loaded.module.__doc__ else None,
        functions=tuple(written if forward == "forward" else written[:-1]),
        forward=forward,
        helpers=(*(f"{name} = {text}" for text, name in session.constants.items()), checks.EXPECT),
        notes=(*session.notes, *map(_inlined_note, apart)),
        needs_x64=session.needs_x64 or _returns_int64(hosts[-1]),
    )


def _trace(
    loaded: Loaded,
    cases: list[Case],
    session: Session,
    functions: list[types.FunctionType],
    inlined: set[object],
    explore: bool,
) -> list[Host]:
    """The port's functions, `forward` last."""
    root = entry.forward(loaded)
    hosts: list[Host] = []
    taken = [tuned.name for tuned in session.tunings.values()]
    try:
        with (
            blamed("tracing the host code", loaded.file),
            on_device(),
            torch.no_grad(),
            tracing() as patches,
        ):
            for function in functions:
                taken.append(unique(function.__name__, taken))
                docstring = inspect.cleandoc(function.__doc__) if function.__doc__ else None
                signature = inspect.signature(function, follow_wrapped=False)
                host = Host(taken[-1], signature, function, function.__code__, docstring)
                handler = calls.call_inline if host.code in inlined else calls.call
                host.call = patches.divert(function, functools.partial(handler, host))
                hosts.append(host)
            hosts.append(root)
            _run_cases(root, hosts, cases, session)
            for host in hosts if explore else ():
                for runs in host.variants.values():
                    host.explore(session, runs)
    except frames.Refusal as refusal:
        raise refusal.error from None
    except FailureError as error:
        # The source ran for real, so an error here is a limit of tracing and no fault of its own.
        kind = "unsupported" if error.failure.kind == "source" else error.failure.kind
        raise FailureError(replace(error.failure, step="analyse", kind=kind)) from error
    return [host for host in hosts if host.variants]


def _run_cases(root: Host, hosts: list[Host], cases: list[Case], session: Session) -> None:
    session.config_index = 0
    while True:
        for case in cases:
            try:
                root.keep(root.run(session, entry.run_of(root, case)))
            except arguments.NotPortable:
                raise frames.refuse("the source returns an object that JAX cannot return") from None
        session.config_index += 1
        configs = max((len(tuned.kept) for tuned in session.tunings.values()), default=0)
        if session.config_index >= configs or not any(map(_branches_on_config, hosts)):
            session.config_index = 0
            return


def _branches_on_config(host: Host) -> bool:
    steps = (step for runs in host.variants.values() for run in runs for step in run.steps)
    tests = [s.test for s in steps if isinstance(s, Guard) and s.kind != "assumption"]
    return any("config:" in name for name in mentions(tests))


def _functions(session: Session) -> list[types.FunctionType]:
    """The plain, module-level functions that lead to a launch, inner ones first."""
    codes = [
        code
        for code in session.callers
        if code.co_qualname.isidentifier() and not code.co_flags & inspect.CO_GENERATOR
    ]
    # A decorator may hide a function from its module, but not from the collector.
    found = [f for f in gc.get_referrers(*codes) if isinstance(f, types.FunctionType)]
    return [next(f for f in found if f.__code__ is code) for code in codes[::-1]]


def _delegate(hosts: list[Host], written: list[Function], blend: bool) -> str:
    """The function that `forward` merely hands its arguments to, or else "forward"."""
    own = list(hosts[-1].signature.parameters.values())
    names = [parameter_name(parameter.name) for parameter in own]
    for host in hosts[:-1]:
        theirs = list(host.signature.parameters.values())[: len(own)]
        alike = [(p.name, p.kind) for p in own] == [(p.name, p.kind) for p in theirs]
        if not alike or any(
            a.default not in (a.empty, b.default) for a, b in zip(own, theirs, strict=True)
        ):
            continue
        for count in range(len(names) + 1):
            passed = [
                *names[:count],
                *(f"{name}={name}" for name in names[count:]),
                "config=config",
            ]
            rest = [
                s
                for s in written[-1].body
                if s not in checks.dispatch([*hosts[-1].variants][:1], lambda _: [])
            ]
            if rest == [f"return {host.name}({', '.join(passed)})"]:
                return host.name
    return "forward"


def _returns_int64(root: Host) -> bool:
    values = (v for runs in root.variants.values() for _, v in arguments.flatten(runs[0].returned))
    return any(tensors.is_traced(v) and "64" in tensors.state_of(v).dtype for v in values)


def _inlined_note(name: str) -> str:
    return (
        f"{name} shares memory or a layout with its caller, which therefore holds a copy of its "
        f"body. The checks run that copy, and not {name} itself."
    )
