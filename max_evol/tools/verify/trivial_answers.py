"""Shows that the comparison can fail: answers that take no work must not get through it."""

from collections.abc import Iterator, Sequence

import numpy as np

from max_evol.capture import data
from max_evol.failure import Failure, FailureError
from max_evol.tools.verify.tolerance import ExpectedOutput, rounding_only


def rule_out(expected: Sequence[ExpectedOutput]) -> list[str]:
    """Say which trivial answers fail. Raise if one that is wrong would pass in every case."""
    notes = []
    for label in dict.fromkeys(item.label for item in expected if item.case.purpose != "probe"):
        failed: set[str] = set()
        wrong: set[str] = set()  # by more than rounding
        tried: dict[str, None] = {}
        for item in (item for item in expected if item.label == label):
            tight = rounding_only(item.reference.want.dtype, item.case.precision)
            for name, answer in _trivial_answers(item):
                tried[name] = None
                if name in failed:
                    continue
                if item.reference.compare(answer, item.tolerance).problem:
                    failed.add(name)
                elif item.reference.compare(answer, tight).problem:
                    wrong.add(name)
            if tried and failed == set(tried):
                break
        if missed := sorted(wrong - failed):
            message = (
                f"the source's own error in {label} is so large that {missed[0]} would pass."
                " Give inputs for which the result is better conditioned"
            )
            raise FailureError(Failure("numerics", "unchecked", message))
        if failed:
            listed = ", ".join(name for name in tried if name in failed)
            notes.append(f"The check of {label} can fail: it rejected {listed}.")
        if right := [name for name in tried if name not in failed]:
            notes.append(f"The source's {label} is {right[0]} in every case, which proves little.")
    return notes


def _trivial_answers(item: ExpectedOutput) -> Iterator[tuple[str, np.ndarray]]:
    want = item.reference.want
    values = (want if item.defined is None else want[item.defined]).astype(np.float64)
    values = values[np.isfinite(values)]
    if not values.size:
        return
    yield "zeros", np.zeros_like(want)
    if values.size > 1:
        yield "a constant", np.full(want.shape, np.median(values)).astype(want.dtype)
    assert item.case.inputs_file
    for key, array in data.load(item.case.inputs_file).items():
        if array.size == want.size and array.dtype == want.dtype:
            yield f"the unchanged input {key}", array.reshape(want.shape)
