"""Other values for a call's plain arguments, so that a port cannot ignore or hard-code one."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from max_evol.capture import compared_constants, input_validity, plain_arguments, tensors
from max_evol.capture.call import CallInputs
from max_evol.capture.compared_constants import Compared
from max_evol.capture.input_validity import RejectedError, ValidityCheck
from max_evol.capture.plain_arguments import PlainArgument
from max_evol.capture.reference import ReferenceRun
from max_evol.capture.ttir.guards import Side

_FACTOR = 0.75
_EPSILON = 1e-3  # a float up to this only keeps a divisor from 0
_MAX_SPECIAL = 6  # values of one argument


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
    base: ReferenceRun, unusual: Sequence[ReferenceRun], reached: set[Side], scaled_already: bool
) -> Iterator[tuple[str, ReferenceRun]]:
    """Yield, for each number, flag and option, runs in which another value changes the result.

    An epsilon or a limit shows only on `unusual` data. With `scaled_already`, a float is left out
    if the inputs from `scaled` show it. `reached` has the sides that other cases take.
    """
    arguments = [each for each in plain_arguments.of(base) if each.value is not None]
    compared, reached = compared_constants.by_name(base) if arguments else {}, set(reached)
    for argument in arguments:
        value = argument.value
        near = ((run, new) for run in (base, *unusual) for new in _near(value, run, compared))
        tries = [*itertools.islice(near, input_validity.affordable_tries(base))]
        found, seen = [], [value]
        for run, new in (*tries, *((base, new) for new in _far(value))):
            if other := _tried(run, argument, new):
                passed = _is_positional(argument) and argument.path[0] in range(
                    len(run.inputs.args)
                )
                shown = scaled_already and passed and run is base and type(value) is float
                found, seen = [] if shown and new == _FACTOR * value else [other], [value, new]
                break
        special = [new for new in _special(argument, compared) if new not in seen][:_MAX_SPECIAL]
        found += filter(None, (_tried(base, argument, new) for new in special))
        for each in found:
            reached |= each.coverage.reached
        # The kernel may know the argument by another name.
        for new in (new for new in _usual_switches(value) if new not in (*seen, *special)):
            beyond = input_validity.reaching_beyond(reached)
            if _has_open_sides(base, reached) and (other := _tried(base, argument, new, beyond)):
                found.append(other)
                reached |= other.coverage.reached
        for number, each in enumerate(found, 1):
            yield argument.label + (f"_value{number}" if number > 1 else ""), each


def negated(base: ReferenceRun) -> Iterator[tuple[str, ReferenceRun]]:
    """Yield a run for each float whose sign changes the result, as a scale's does in a maximum.

    One that the source compares with a constant is left out: `deciding` tries those limits.
    """
    floats = [each for each in plain_arguments.of(base) if type(each.value) is float]
    compared = compared_constants.by_name(base) if floats else {}
    for argument in floats:
        is_free = (
            _EPSILON < abs(argument.value) < math.inf and argument.name.lower() not in compared
        )
        if is_free and (run := _tried(base, argument, -argument.value)):
            yield f"{argument.label}_negated", run


def _tried(
    run: ReferenceRun, argument: PlainArgument, value: object, *wanted: ValidityCheck
) -> ReferenceRun | None:
    """Return the run with another value of an argument, if it is valid and has another result."""
    backward = bool(run.inputs.result_keys)
    checks = input_validity.OTHER_GRADIENT_ARGUMENT if backward else input_validity.OTHER_ARGUMENT
    with contextlib.suppress(RejectedError):
        inputs = plain_arguments.changed(run, {argument: value})
        return input_validity.admitted(run, inputs, (*wanted, *checks))
    return None


def _is_positional(argument: PlainArgument) -> bool:
    return len(argument.path) == 1 and isinstance(argument.path[0], int)


def _has_open_sides(run: ReferenceRun, reached: set[Side]) -> bool:
    """Say whether a branch or a choice that no loaded value decides has gone only one way."""
    sides = (side for guard in run.guards if not guard.loads for side in guard.sides.values())
    return any(side not in reached and side.guard not in ("loop", "mask") for side in sides)


def _near(value: Any, run: ReferenceRun, compared: Compared) -> list[object]:
    """Return values to try in place of an argument, the likeliest to be valid first."""
    if type(value) is str:  # those that share a name with it come first
        groups = sorted(compared.values(), key=lambda group: value not in group)
        options = (option for group in groups for option in group if type(option) is str)
        return [option for option in dict.fromkeys(options) if option != value]
    if type(value) is bool:
        return [not value]
    if type(value) is float:
        return [_FACTOR * value] if 0 < abs(value) < math.inf else []
    others = [value + 1, value - 1, 2 * value]
    if any(value in limits for limits in run.coverage.limits.values()):  # such as `ignore_index`
        tables = (t for t in tensors.within(run.inputs.args) if t.numel() > 1)
        others[:0] = (int(t.max()) for t in tables if not (t.is_floating_point() or t.is_complex()))
    return [other for other in dict.fromkeys(others) if other != value]


def _far(value: Any) -> list[object]:
    """Return values for an argument that is too far out to matter, as a window past every row."""
    if type(value) is float:
        return [-_FACTOR / 2 if value < 0 else _FACTOR / 2]
    return [3] if type(value) is int and not 1 < value < 5 else []


def _special(argument: PlainArgument, compared: Compared) -> list[Any]:
    """Return the constants that the source compares an argument with, and numbers past them."""
    value, own = argument.value, compared.get(argument.name.lower(), [])
    if type(value) is str:
        alike = (option for group in compared.values() if value in group for option in group)
        listed = re.findall(r"['\"](\w+)['\"]", argument.annotation)  # in a `Literal`
        return [option for option in dict.fromkeys([*own, *listed, *alike]) if type(option) is str]
    if type(value) is bool:
        return []
    limits = [type(value)(c) for c in own if type(c) in (int, type(value))]
    if type(value) is int:
        past = [limit + (1 if limit > value else -1) for limit in limits]
    else:  # a negative probability is mostly an oversight that the source lets through
        past = [
            limit * (1 / _FACTOR if limit > value else _FACTOR) for limit in limits if limit > 0
        ]
    return list(dict.fromkeys([*limits, *past]))


def _usual_switches(value: Any) -> tuple[object, ...]:
    return {int: (0, -1, 1), float: (0.0, 1.0)}.get(type(value), ())
