"""Describes each launch's IR, and each access's pattern and strategy, with the reasons."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePath

from max_evol.compiler import build
from max_evol.compiler.ir import static
from max_evol.compiler.ir.host_printer import format_function
from max_evol.compiler.ir.program import Launch, Program, TensorArg, launches
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.passes.runner import PassRunner, Unit, format_unit
from max_evol.compiler.passes.state import KernelLowering
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.schedule import Schedule, TargetName
from max_evol.compiler.targets import targets


def explain(program: Program, target: TargetName, *, passes: bool = False) -> str:
    """Describe how the first schedule compiles. With `passes`, show the IR after every pass."""
    schedule = build.completed(program, build.first_schedule(program, target), target)
    values = ", ".join(f"{name}={value}" for name, value in schedule.values.items())
    title = f"== {program.source_name} on {target}: {targets()[target].title} =="
    host = (format_function(replace(f, docstring=None), _call) for f in program.functions)
    sections = [
        f"{title}\nSchedule: {values or 'no knobs'}",
        _titled("Host code", "\n\n".join(host)),
    ]
    # A host loop launches one kernel many times, and most of those read the same.
    described = Counter(
        _launch(program, each, schedule, target, passes) for each in launches(program)
    )
    for text, count in described.items():
        sections.append(text if count == 1 else f"{text}\n\nIt is launched {count} times.")
    return "\n\n".join(sections) + "\n"


def _call(launch: Launch) -> list[str]:
    buffers = ", ".join(arg.buffer for arg in launch.tensors().values())
    written = ", ".join(dict.fromkeys(launch.definitions()))
    return [f"{written or '_'} = launch {launch.kernel.name}({buffers})"]


def _launch(
    program: Program, launch: Launch, schedule: Schedule, target: TargetName, passes: bool
) -> str:
    steps: list[tuple[str, str]] = []

    def observe(name: str, unit: Unit) -> None:
        steps.append((name, format_unit(unit)))

    run, refusals = PassRunner(launch, observe if passes else None), []
    try:
        build.backend(target).lower(program, launch, schedule, run)
    except RefusedError as error:
        refusals = [
            f"line {each.line}: {each}" if each.line else str(each)
            for each in (error, *error.others)
        ]
    parts = [_heading(launch), _titled("IR", format_unit(launch, lines=True))]
    for (_, before), (name, after) in itertools.pairwise(steps):
        parts.append(
            f"After {name}: no change" if after == before else _titled(f"After {name}", after)
        )
    if isinstance(run.unit, KernelLowering):
        parts.append(_titled("Accesses", "\n".join([*_accesses(run.unit), *run.unit.remarks])))
    if refusals:
        parts.append(_titled("Refused", "\n".join(refusals)))
    return "\n\n".join(parts)


def _heading(launch: Launch) -> str:
    kernel, names = launch.kernel, {expr: name for name, expr in launch.names}

    def listed(exprs: Iterable[Expr]) -> str:
        return ", ".join(str(static.code(expr, names)) for expr in exprs)

    lines = [
        f"{name} = {arg.buffer}: {arg.dtype}[{listed(arg.shape)}]"
        if isinstance(arg, TensorArg)
        else f"{name} = {listed([arg.value])}"
        for name, arg in launch.args.items()
    ]
    lines += [f"{name} = {static.code(expr)}" for name, expr in kernel.statics]
    lines += [f"requires {static.code(guard)}" for guard in kernel.guards]
    return _titled(
        f"{kernel.name}[{listed(launch.grid)}] in {PurePath(kernel.file).name}", "\n".join(lines)
    )


def _accesses(kernel: KernelLowering) -> list[str]:
    described = []
    for op, choice in sorted(kernel.choices.items(), key=lambda item: item[0].line):
        way = choice.strategy.name if choice.strategy else "no strategy"
        head = f"line {op.line}: {op.name} {op.parameter}: {choice.access.pattern.value} -> {way}"
        reasons = (f"  not {name}: {obstacle}" for name, obstacle in choice.rejected.items())
        described.append("\n".join([head, *reasons]))
    return list(dict.fromkeys(described))  # an unrolled loop repeats them


def _titled(title: str, text: str) -> str:
    return f"{title}:\n{textwrap.indent(text, '  ')}"
