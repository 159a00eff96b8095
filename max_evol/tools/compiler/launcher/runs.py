"""Runs a host function on stand-ins, and keeps the path that each run takes."""

import ast
import builtins
import inspect
import json
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from max_evol.tools.compiler.launcher import algebra, arguments, frames, tensors
from max_evol.tools.compiler.launcher.arguments import Path, Spec
from max_evol.tools.compiler.launcher.arrays import View
from max_evol.tools.compiler.launcher.recorder import RUNNING, Inline, Recorder, Session
from max_evol.tools.compiler.launcher.scalars import QUOTE
from max_evol.tools.compiler.launcher.steps import Body, Guard, Node, Raise, Return

MAX_EXPLORED = 200  # runs for one function, beyond those of the cases
MAX_REPEATS = 24  # of one test along a path: a `while` over a size could go on for ever


@dataclass
class Run:
    case: str | None
    given: dict[str, Any]
    positional: int
    steps: Body = ()
    labels: dict[object, tuple[bool, str]] = field(default_factory=dict)
    # These are left empty by a run that raises.
    result: Any = None  # what the source returned
    returned: Any = None  # what the port returns: that, and the arguments written in place
    parameters: dict[Path, View] = field(default_factory=dict)
    hints: dict[str, Any] = field(default_factory=dict)
    form: object = None


@dataclass
class Host:
    """A function of the port."""

    name: str
    signature: inspect.Signature
    call: Callable[..., Any]
    code: object
    docstring: str | None
    variants: dict[tuple[Spec, ...], list[Run]] = field(default_factory=dict)

    def run(self, session: Session, run: Run, script: tuple[bool, ...] = ()) -> Run:
        recorder = Recorder(session, self.code, run.case, script)
        RUNNING.append(recorder)
        try:
            values = {n: arguments.stand_in((n,), v, run.parameters) for n, v in run.given.items()}
            args, kwargs = arguments.split(self.signature, values, run.positional)
            run.result = frames.enter(self.call, args, kwargs)
            run.returned = _with_written(run.result, list(run.parameters.values()))
            recorder.add(Return(arguments.operand(run.returned)))
        except Exception as error:
            raised = _raised(error, recorder) if script else None
            if raised is None:
                raise
            recorder.add(raised)
        finally:
            RUNNING.pop()
        run.steps, run.labels, run.hints = tuple(recorder.steps), recorder.labels, recorder.hints
        return run

    def keep(self, run: Run) -> None:
        runs = self.variants.setdefault(arguments.specs(run.given), [])
        if runs and runs[0].form != run.form:
            raise Inline(self.code)  # its callers could not tell what it returns
        runs.append(run)

    def explore(self, session: Session, runs: list[Run]) -> None:
        """Adds the paths that no case takes, by running again with one decision reversed."""
        tried = {_decisions(run)[:end] for run in runs for end in range(len(_decisions(run)) + 1)}
        budget = MAX_EXPLORED
        for run in runs:  # it grows
            taken = _decisions(run)
            places = [s.place for s in run.steps if isinstance(s, Guard) and s.kind == "branch"]
            for at, place in enumerate(places):
                script = (*taken[:at], not taken[at])
                if script in tried or not budget or places[:at].count(place) >= MAX_REPEATS:
                    continue
                budget -= 1
                tried.add(script)
                try:
                    found = self.run(session, Run(None, run.given, run.positional), script)
                except (Exception, frames.Refusal, Inline):
                    continue  # the port will refuse the sizes that lead here
                runs.append(found)
                tried |= {_decisions(found)[:end] for end in range(len(_decisions(found)) + 1)}


def _decisions(run: Run) -> tuple[bool, ...]:
    return tuple(s.outcome for s in run.steps if isinstance(s, Guard) and s.kind == "branch")


def covers(returned: View, argument: View) -> bool:
    """Whether the argument was returned, perhaps in another shape."""
    same = returned.storage is argument.storage and returned.dtype == argument.dtype
    while (
        same
        and returned.parent
        and (returned.reshaped or algebra.same(returned.size, returned.parent.size))
    ):
        returned = returned.parent
    return same and returned.parent is None


def _with_written(result: Any, parameters: list[View]) -> Any:
    tree = tuple(result) if isinstance(result, tuple) else result
    returned = [
        tensors.view_of(v) for _, v in arguments.flatten(tree) if isinstance(v, torch.Tensor)
    ]
    written = [
        tensors.outward(view)
        for view in parameters
        if view.storage.version and not any(covers(r, view) for r in returned)
    ]
    if not written:
        return result
    first = [] if result is None else list(result) if isinstance(result, tuple) else [result]
    return (*first, *written) if len(first) + len(written) > 1 else written[0]


def _raised(error: Exception, recorder: Recorder) -> Raise | None:
    """The error as a step, if it is one that the user's code raises on purpose."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    statement = frames.statement(last.filename, last.lineno)
    if not frames.is_user_file(last.filename) or not isinstance(statement, ast.Assert | ast.Raise):
        return None
    text = str(error)
    if not text and isinstance(statement, ast.Assert):
        text = f"expected {ast.unparse(statement.test)}"
    kind = next(c.__name__ for c in type(error).__mro__ if getattr(builtins, c.__name__, None) is c)
    parts = text.split(QUOTE)
    quoted = tuple(recorder.quoted[int(index)] for index in parts[1::2])
    braces = 4 if quoted else 2  # doubled for the template, and again for an f-string
    escaped = [
        json.dumps(part, ensure_ascii=False)[1:-1]
        .replace("{", "{" * braces)
        .replace("}", "}" * braces)
        for part in parts[::2]
    ]
    message = Node(f'{"f" if quoted else ""}"{"{{{}}}".join(escaped)}"', quoted)
    return Raise("ValueError" if kind in ("AssertionError", "Exception") else kind, message)
