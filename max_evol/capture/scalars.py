"""Other values for a call's plain arguments, so that a port cannot ignore or hard-code one."""

import ast
import functools
import linecache
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from max_evol.capture import input_validity, plain_arguments, tensors
from max_evol.capture.call import CallInputs
from max_evol.capture.input_validity import RejectedError
from max_evol.capture.plain_arguments import PlainArgument
from max_evol.capture.reference import ReferenceRun

_FACTOR = 0.75


def scaled(inputs: CallInputs) -> list[CallInputs]:
    """Return the inputs with each float argument scaled, unless that changes none."""
    args = tuple(_FACTOR * arg if type(arg) is float else arg for arg in inputs.args)
    changed = any(type(arg) is float and arg != _FACTOR * arg for arg in inputs.args)
    return [replace(inputs, args=args)] if changed else []


def nonzero(base: ReferenceRun) -> list[CallInputs]:
    """Return inputs whose floats of 0, passed or by default, are not: all, then each alone.

    Such a zero mostly turns a feature off. The compiler sees these, so none is passed by name.
    """
    floats = (each for each in plain_arguments.of(base) if type(each.value) is float)
    zeros = [each for each in floats if each.value == 0 and _is_positional(each)]
    # They differ, so that a port cannot mistake one for another, and each is a probability.
    new = {each: _FACTOR / (2 + number) for number, each in enumerate(zeros)}
    alone = [{each: value} for each, value in new.items()]
    return [plain_arguments.changed(base, c) for c in ([new, *alone] if alone[1:] else alone)]


def deciding(
    base: ReferenceRun, unusual: Sequence[ReferenceRun], scaled_already: bool
) -> Iterator[tuple[str, ReferenceRun]]:
    """Yield, for each number, flag and option, a run in which another value changes the result.

    An epsilon or a limit shows only on `unusual` data. With `scaled_already`, a float is left out
    if the inputs from `scaled` show it.
    """
    for argument in (each for each in plain_arguments.of(base) if each.value is not None):
        if not (pair := _first_deciding(argument, [base, *unusual])):
            continue
        passed = _is_positional(argument) and argument.path[0] in range(len(base.inputs.args))
        is_scaled = passed and type(argument.value) is float and argument.value != 0
        if not (scaled_already and is_scaled and pair[0] is base):
            yield argument.label, pair[1]


def _first_deciding(
    argument: PlainArgument, runs: Sequence[ReferenceRun]
) -> tuple[ReferenceRun, ReferenceRun] | None:
    """Return the first of `runs` that another value changes, and the run with that value."""
    backward = bool(runs[0].inputs.result_keys)
    checks = input_validity.OTHER_GRADIENT_ARGUMENT if backward else input_validity.OTHER_ARGUMENT
    tries = input_validity.affordable_tries(runs[0])
    for run in runs:
        for other in _others(argument.value, run):
            if (tries := tries - 1) < 0:
                return None
            inputs = plain_arguments.changed(run, {argument: other})
            try:
                return run, input_validity.admitted(run, inputs, checks)
            except RejectedError:
                continue
    return None


def _is_positional(argument: PlainArgument) -> bool:
    return len(argument.path) == 1 and isinstance(argument.path[0], int)


def _others(value: Any, run: ReferenceRun) -> list[object]:
    """Return values to try in place of an argument, the likeliest to be valid first."""
    if type(value) is str:
        return [option for option in _options(run.loaded.file, value) if option != value]
    if type(value) is float and not 0 < abs(value) < math.inf:  # such a one turns a feature off
        return [_FACTOR / 2] if value == 0 else [math.copysign(_FACTOR / 2, value)]
    if type(value) is not int:
        other = not value if type(value) is bool else _FACTOR * value
        return [other]
    others = [value + 1, value - 1, 2 * value]
    if any(value in limits for limits in run.coverage.limits.values()):  # such as `ignore_index`
        tables = (t for t in tensors.within(run.inputs.args) if t.numel() > 1)
        others[:0] = (int(t.max()) for t in tables if not (t.is_floating_point() or t.is_complex()))
    return [other for other in dict.fromkeys(others) if other != value]


@functools.cache
def _options_by_name(text: str) -> dict[str, list[str]]:
    compared: dict[str, list[str]] = {}
    for node in ast.walk(ast.parse(text.removeprefix("\ufeff"))):
        if isinstance(node, ast.Compare):
            found = (n.value for n in ast.walk(node) if isinstance(n, ast.Constant))
            name = ast.unparse(node.left).rpartition(".")[2].lower()
            compared.setdefault(name, []).extend(s for s in found if isinstance(s, str))
    return compared


def _compared_in(file: str) -> dict[str, list[str]]:
    return _options_by_name("".join(linecache.getlines(file)) if file.endswith(".py") else "")


def compared_with(file: str, name: str) -> list[str]:
    """Return the strings that a file compares this name with, in upper or lower case."""
    return list(dict.fromkeys(_compared_in(file).get(name.lower(), ())))


def _options(file: str, value: str) -> list[str]:
    """Return the strings that a file compares a name with, such as "sum" and "mean".

    Those that share a name with `value` come first.
    """
    ordered = sorted(_compared_in(file).values(), key=lambda group: value not in group)
    return list(dict.fromkeys(option for group in ordered for option in group))
