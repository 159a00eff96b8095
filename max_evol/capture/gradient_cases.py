"""Chooses the calls whose backward pass is checked too."""

import contextlib
from dataclasses import replace

from max_evol.capture import input_validity, scalars, values
from max_evol.capture.cases import CaseSet, KeptCall, with_backward
from max_evol.capture.guard_search import GuardSearch
from max_evol.capture.input_validity import RejectedError, ValidityCheck
from max_evol.capture.records import Case
from max_evol.capture.reference import ReferenceRun, compile_together, required

_TRACED_SIZES = 2  # beside the example. The backward pass at the others checks a port only
# For a guard on the incoming gradient, such as a clip.
_COTANGENT_SCALES = {"steep": 2.0**6, "steeper": 2.0**16, "flat": 2.0**-24}


def collect(
    kept: CaseSet,
    sized: list[KeptCall],
    base: KeptCall,
    others: list[KeptCall],
    mixed: ReferenceRun,
) -> None:
    """Add the backward pass at each size, of `others`, and at values derived from `base`.

    Arguments are varied on the data of `mixed`.
    """
    example = sized[0]
    if not (first := at_example(kept, example)):
        return
    usual: ReferenceRun | None = first
    if base is not example:
        usual = _differentiate(kept, base, "gradient", first, input_validity.OTHER_GRADIENT)
    _at_sizes(kept, [each for each in sized if each is not base or each is example], first)
    for each in others:
        turned_on = each.case.purpose == "seed"
        checks = input_validity.TURNED_ON_GRADIENT if turned_on else input_validity.SPECIAL_GRADIENT
        purpose = "gradient" if turned_on else each.case.purpose
        if purpose == "probe":  # it may have another size
            checks = input_validity.PROBE_GRADIENT
        elif purpose == "stray":
            checks = input_validity.STRAY_GRADIENT
        _differentiate(kept, each, purpose, usual or first, checks)
    if usual:
        unusual = _at_values(kept, KeptCall(base.case, usual))
        inputs, checks = with_backward(mixed.inputs, base.case), input_validity.SPECIAL_GRADIENT
        special = None if mixed is base.run else input_validity.accepted(usual, inputs, checks)
        _at_arguments(kept, base.case, [*filter(None, [special]), usual, *unusual])


def at_example(kept: CaseSet, example: KeptCall) -> ReferenceRun | None:
    """Add the example's backward pass and return its run, unless the source has none."""
    with kept.dropping("gradient_example"):
        inputs = with_backward(example.run.inputs, example.case)
        first = required(example.run.loaded, inputs)
        kept.keep("gradient_example", "gradient", first, example.case.seed, example.case)
        if {"eq", "ne", "equal"} & first.first.host_operations:  # it may look for a 1
            ones = required(example.run.loaded, replace(inputs, unit_cotangents=True))
            kept.keep("gradient_ones", "gradient", ones, example.case.seed, example.case)
        return first
    return None


def _at_sizes(kept: CaseSet, sized: list[KeptCall], first: ReferenceRun) -> None:
    """Add each size. The compiler sees a few, and any that runs other kernels or other sides."""
    paths = [_path(sized[0])]
    runs = [_backward(each, first) for each in sized[1:]]
    compile_together(runs)
    for each, run in zip(sized[1:], runs, strict=True):
        extent = each.case.purpose == "extent"
        checks = input_validity.EXTENT_GRADIENT if extent else input_validity.OTHER_GRADIENT
        needed = each.case.purpose == "given" or _path(each) not in paths
        if not extent and (needed or len(paths) <= _TRACED_SIZES):
            if _differentiate(kept, each, "gradient", first, checks, run):
                paths.append(_path(each))
            continue
        with contextlib.suppress(RejectedError):
            input_validity.judged(first, run, input_validity.EXTENT_GRADIENT)
            new = not (extent or run.coverage.reached <= kept.reached())
            shapes_the_port = new and not any(check(first, run) for check in checks)
            purpose = "gradient" if shapes_the_port else "extent"
            kept.keep(f"gradient_{each.case.name}", purpose, run, each.case.seed, each.case)


def _at_values(kept: CaseSet, base: KeptCall) -> list[ReferenceRun]:
    """Add special values and those that the backward pass's guards ask for. Return their runs."""
    found = [
        kept.keep_first(
            f"gradient_{variation.name}",
            variation.purpose,
            base.run,
            variation.candidates(base.run.inputs),
            variation.checks,
            base.case,
        )
        for variation in values.gradient_variations(base.run)
    ]
    searched = [
        kept.keep(f"gradient_backward{number}", "special", run, forward=base.case)
        for number, run in enumerate(GuardSearch(base.run, kept.reached()).found(), 1)
    ]
    for name, scale in _COTANGENT_SCALES.items():
        if any(
            guard.loads and {*guard.sides.values()} - kept.reached() for guard in base.run.guards
        ):
            checks = (
                input_validity.reaching_beyond(kept.reached()),
                *input_validity.SPECIAL_GRADIENT,
            )
            inputs = [replace(base.run.inputs, cotangent_scale=scale)]
            kept.keep_first(f"gradient_{name}", "probe", base.run, inputs, checks, base.case)
    return [each.run for each in (*searched, *found) if each]


def _at_arguments(kept: CaseSet, forward: Case, runs: list[ReferenceRun]) -> None:
    """Add other values of the plain arguments, each on the first data at which it matters."""
    for name, run in scalars.deciding(runs[0], runs[1:], kept.reached(), scaled_already=False):
        if all(case.name != f"gradient_{name}" for case in kept.cases):
            kept.keep(f"gradient_{name}", "probe", run, forward=forward)


def _differentiate(
    kept: CaseSet,
    forward: KeptCall,
    purpose: str,
    usual: ReferenceRun,
    checks: tuple[ValidityCheck, ...],
    run: ReferenceRun | None = None,
) -> ReferenceRun | None:
    """Keep the backward pass of a case, if it passes `checks` beside the `usual` one."""
    name = f"gradient_{forward.case.name}"
    with kept.dropping(name):
        run = input_validity.judged(usual, run or _backward(forward, usual), checks)
        return kept.keep(name, purpose, run, forward.case.seed, forward.case).run
    return None


def _backward(forward: KeptCall, usual: ReferenceRun) -> ReferenceRun:
    return input_validity.variation_of(usual, with_backward(forward.run.inputs, forward.case))


def _path(call: KeptCall) -> list[str]:
    return [kernel.name for kernel in call.run.first.launches.kernels]
