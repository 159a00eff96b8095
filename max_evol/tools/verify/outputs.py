"""A case's outputs as the ladder sees them: all arrays, each with a readable label."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from max_evol.capture import data
from max_evol.capture.records import Array, Capture, Case, Group, Scalar, Tree
from max_evol.failure import FailureError

NOT_CHECKED = "Not checked:"
# The compiler's helper whose only rule for a derivative is to raise.
_REFUSES_GRADIENTS = re.compile(r"(?ms)^def _transformable\(.*?(?=^def |^@|\Z)")
NO_GRADIENTS = f"{NOT_CHECKED} gradients. The source has them, and the port no custom_vjp."
_STRAY = (
    ". There an index leaves its dimension but not its array, which the source accepts. If none"
    " can, say so in the source, with `tl.assume` or an `assert`"
)
_SCALAR_DTYPES = {bool: "bool", int: "int64", float: "float32"}


def checked_cases(capture: Capture) -> list[Case]:
    """Return the cases that have reference outputs."""
    cases = (*capture.cases, *capture.extents)
    return [case for case in cases if case.outputs and case.reference_file]


def bench_cases(capture: Capture) -> list[Case]:
    """Return the benchmark's call, and its backward pass if there is one."""
    return [case for case in (capture.bench, capture.bench_gradient) if case]


def claimed_by(capture: Capture, code: bytes) -> Capture:
    """Return the capture with only the cases that a port is held to.

    It is held to the gradients, and to a script's further launchers, if it has them. It is passed
    the host values that it names.
    """
    words = set(re.findall(r"\w+", _REFUSES_GRADIENTS.sub("", code.decode(errors="replace"))))
    differentiable = not words.isdisjoint(("custom_vjp", "custom_jvp", "custom_gradient"))

    capture = capture.passing(words)

    def is_claimed(case: Case) -> bool:
        defined = not case.entry or re.search(f"(?m)^(def )?{case.entry} ?[(=]".encode(), code)
        return bool(defined) and (differentiable or not case.gradient)

    return replace(
        capture,
        cases=tuple(filter(is_claimed, capture.cases)),
        extents=tuple(filter(is_claimed, capture.extents)),
        bench_gradient=capture.bench_gradient if differentiable else None,
        sides=(),  # they would only lengthen every message to the comparator
    )


def unclaimed(capture: Capture, claimed: Capture) -> list[str]:
    """Return what was not checked, as sentences."""
    held = {case.name for case in claimed.cases}
    left = [case for case in capture.cases if case.name not in held]
    entries = dict.fromkeys(case.entry for case in left if not case.gradient)
    notes = [
        f"{NOT_CHECKED} the script's launcher {name}, which the port lacks." for name in entries
    ]
    if any(case.gradient and case.entry not in entries for case in left):
        notes.append(NO_GRADIENTS)
    return notes


def short_of(bench: Case, compared: Iterable[Case]) -> list[str]:
    """Return a sentence on the axes along which the benchmark is longer than every case, if any."""
    others = [leaf for case in compared if not case.entry for leaf in data.leaves(case.args)]
    gaps: dict[tuple[int, int], str] = {}
    for leaf in data.leaves(bench.args):
        for axis, extent in enumerate(leaf.shape):
            alike = (a for a in others if a.key == leaf.key and len(a.shape) > axis)
            if (longest := max((a.shape[axis] for a in alike), default=extent)) < extent:
                text = f"axis {axis} of {leaf.key} past {longest:,} (the benchmark has {extent:,})"
                gaps.setdefault((longest, extent), text)
    return [f"{NOT_CHECKED} {'; '.join(gaps.values())}."] if gaps else []


def invented(capture: Capture) -> list[Case]:
    """Return the cases at sizes that the user did not give, which a port may decline.

    A size at which values are varied is not among them, since too much would go with it.
    """

    def call(case: Case) -> tuple[object, ...]:
        return case.entry, case.args, case.kwargs.keys()

    kept = [call(case) for case in capture.cases if not (case.purpose == "size" or case.gradient)]
    kept.append(call(capture.bench))
    return [case for case in checked_cases(capture) if call(case) not in kept]


def eager_cases(capture: Capture) -> list[Case]:
    """Return the cases to run without jit.

    They have the same sizes, so that a result kept from the first would be found out.
    """
    example, *others = checked_cases(capture)
    return [
        example,
        *[case for case in others if case.args == example.args and not case.gradient][:1],
    ]


def for_candidate(case: Case) -> Case:
    """Return the case without its answers.

    A returned number counts as an array, as it does under jit.
    """
    outputs = case.outputs and _as_arrays(case.outputs, "scalar", {})
    gradient = case.gradient
    if gradient:
        gradient = replace(gradient, result=_as_arrays(gradient.result, "scalar", {}))
    return replace(case, outputs=outputs, reference_file=None, gradient=gradient)


def without_answers(cases: Iterable[Case]) -> list[Case]:
    """Return the cases as a candidate's worker may see them."""
    return [for_candidate(case) for case in cases]


def references(case: Case) -> dict[str, np.ndarray]:
    """Load a case's reference outputs, with each returned number as an array."""
    assert case.outputs and case.reference_file
    arrays = data.load(case.reference_file)
    _as_arrays(case.outputs, "scalar", arrays)
    return arrays


def labelled(case: Case) -> dict[str, Array]:
    """Return a case's output arrays by label, such as "output[0]"."""
    return dict(
        _walk(for_candidate(case).outputs, f"{case.entry}'s output" if case.entry else "output")
    )


def sizes(case: Case) -> str:
    """Describe a case's arguments, such as "float32[8,64], 1e-05"."""
    named = (
        f"{name}={_text(tree)}" if case.purpose == "probe" else _text(tree)
        for name, tree in case.kwargs.items()
    )
    return ", ".join([*map(_text, case.args), *named])


@contextlib.contextmanager
def naming(case: Case) -> Iterator[None]:
    """Add to any failure the call in which it happened."""
    try:
        yield
    except FailureError as error:
        failure = error.failure
        evidence = {"case": case.name, "seed": str(case.seed), "sizes": sizes(case)}
        message = f"{failure.message} (case {case.name}: {sizes(case)})"
        message += _STRAY * (case.purpose == "stray")
        named = replace(failure, message=message, evidence=failure.evidence | evidence)
        raise FailureError(named) from None


def _as_arrays(tree: Tree, key: str, found: dict[str, np.ndarray]) -> Tree:
    if isinstance(tree, Group):
        items = (_as_arrays(item, f"{key}_{i}", found) for i, item in enumerate(tree.items))
        return replace(tree, items=tuple(items))
    if isinstance(tree, Scalar) and (dtype := _SCALAR_DTYPES.get(type(tree.value))):
        found[key] = np.asarray(tree.value, dtype)
        return Array(key, (), dtype)
    return tree


def _walk(tree: Tree | None, label: str) -> Iterator[tuple[str, Array]]:
    if isinstance(tree, Array):
        yield label, tree
    elif isinstance(tree, Group):
        for name, item in zip(tree.keys or range(len(tree.items)), tree.items, strict=True):
            yield from _walk(item, f"{label}[{name!r}]")


def _text(tree: Tree) -> str:
    if isinstance(tree, Array):
        return f"{tree.dtype}[{','.join(map(str, tree.shape))}]"
    if isinstance(tree, Scalar):
        return repr(tree.value)
    return f"({', '.join(map(_text, tree.items))})"
