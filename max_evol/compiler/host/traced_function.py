"""Runs a host function on stand-ins, and keeps the path that each run takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from max_evol.compiler.host import arguments, merge, results, user_code, user_raises
from max_evol.compiler.host.arguments import ArgumentPath, ArgumentSpec
from max_evol.compiler.host.arrays import TensorView
from max_evol.compiler.host.recorder import RUNNING, InlineRequest, TraceRecorder, TraceState
from max_evol.compiler.host.statements import PathGuard, TraceBody
from max_evol.compiler.ir.host import Raise, Return

MAX_EXPLORED = 200  # runs for one function, beyond those of the cases
MAX_REPEATS = 16  # of one test along a path: a `while` over a size could go on for ever


@dataclass
class FunctionRun:
    """One call of a traced function: its arguments, and once it has run, its path and result."""

    case: str | None
    given: dict[str, Any]
    positional: int
    steps: TraceBody = ()
    labels: dict[object, tuple[bool, str]] = field(default_factory=dict)
    # These are left empty by a run that raises.
    result: Any = None  # what the source returned
    returned: Any = None  # what the port returns: that, and the arguments written in place
    parameters: dict[ArgumentPath, TensorView] = field(default_factory=dict)
    hints: dict[str, Any] = field(default_factory=dict)
    form: object = None
    codes: tuple[CodeType, ...] = ()  # of the user's functions whose bodies it holds
    edits: bool = False  # whether it changed a list or a dict that it was passed


@dataclass
class TracedFunction:
    """A function of the port, with its runs for each combination of argument types."""

    name: str
    signature: inspect.Signature
    call: Callable[..., Any]
    code: object
    docstring: str | None
    variants: dict[tuple[ArgumentSpec, ...], list[FunctionRun]] = field(default_factory=dict)
    backward: str | None = None  # the function that gives its gradient
    returns_writes: bool = True
    last: FunctionRun | None = None
    keywords: tuple[str, ...] = ()  # the parameters for host values, which the source lacks
    former_name: str | None = None
    undifferentiated: set[int] = field(default_factory=set)  # its backward pass refuses these

    def run(
        self, trace_state: TraceState, run: FunctionRun, forced: tuple[bool, ...] = ()
    ) -> FunctionRun:
        """Trace one call and fill `run` in. `forced` gives the outcomes of its first branches."""
        recorder = TraceRecorder(trace_state, self.code, run.case, forced)
        RUNNING.append(recorder)
        try:
            values = {n: arguments.stand_in((n,), v, run.parameters) for n, v in run.given.items()}
            before = [(path, id(value)) for path, value in arguments.flatten(values)]
            recorder.keywords = {name: values[name] for name in self.keywords}
            args, kwargs = arguments.split(self.signature, values, run.positional)
            args = args[sum(name not in kwargs for name in self.keywords) :]  # these come first
            kwargs = {name: value for name, value in kwargs.items() if name not in self.keywords}
            run.result = user_code.enter(self.call, args, kwargs)
            run.edits = before != [(path, id(value)) for path, value in arguments.flatten(values)]
            writable = list(run.parameters.values()) if self.returns_writes else []
            run.returned = results.with_written(run.result, writable)
            run.form = results.form(run.returned, run.parameters)
            recorder.add(Return(arguments.operand(run.returned)))
        except Exception as error:
            raised = user_raises.raised(error, recorder.quoted) if forced else None
            if raised is None:
                raise
            recorder.add(raised)
        finally:
            RUNNING.pop()
            if not RUNNING:
                trace_state.forget()
        run.steps, run.labels, run.hints = tuple(recorder.steps), recorder.labels, recorder.hints
        run.codes = tuple(recorder.codes)
        return run

    def keep(self, run: FunctionRun) -> list[FunctionRun]:
        """Keep a run, and return all those with the same argument types."""
        runs = self.variants.setdefault(arguments.specs(run.given), [])
        runs.append(run)
        self.last = run
        return runs

    def explore(self, trace_state: TraceState, runs: list[FunctionRun]) -> None:
        """Add the paths that no case takes, by running again with one decision reversed."""
        tried = {prefix for run in runs for prefix in _prefixes(run)}
        budget, cases = MAX_EXPLORED, list(runs)
        for run in runs:  # it grows
            taken = _decisions(run)
            places = [s.place for s in run.steps if isinstance(s, PathGuard) and s.kind == "branch"]
            for at, place in enumerate(places):
                forced = (*taken[:at], not taken[at])
                if forced in tried or not budget or places[:at].count(place) >= MAX_REPEATS:
                    continue
                budget -= 1
                tried.add(forced)
                try:
                    found = self.run(
                        trace_state, FunctionRun(None, run.given, run.positional), forced
                    )
                except (Exception, user_code.TraceRefusal, InlineRequest):
                    continue  # the port will refuse the sizes that lead here
                if isinstance(found.steps[-1], Raise) or any(_alike(found, c) for c in cases):
                    runs.append(found)
                    tried |= _prefixes(found)


def _alike(explored: FunctionRun, case: FunctionRun) -> bool:
    """Return whether an explored path differs from a case's in numbers only. No case checks it."""
    return explored.form == case.form and merge.alike(explored.steps, case.steps)


def _prefixes(run: FunctionRun) -> set[tuple[bool, ...]]:
    taken = _decisions(run)
    return {taken[:end] for end in range(len(taken) + 1)}


def _decisions(run: FunctionRun) -> tuple[bool, ...]:
    return tuple(s.outcome for s in run.steps if isinstance(s, PathGuard) and s.kind == "branch")
