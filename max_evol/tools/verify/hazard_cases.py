"""Chooses the cases to simulate beside a GPU, where the simulator only looks for hazards."""

import math
from collections.abc import Sequence

from max_evol.capture import data
from max_evol.capture.records import Case, GuardSide
from max_evol.tools.verify import outputs


def chosen(cases: Sequence[Case], sides: Sequence[GuardSide]) -> list[Case]:
    """Return few cases that reach what all do, the most telling first, then one of each other size.

    Time may run out on the later ones. The first is an ordinary forward call, on which the
    structure is checked too.
    """
    reach = {case.name: _reached([case], sides) for case in cases}
    missing = set[GuardSide]().union(*reach.values())

    def worth(case: Case) -> tuple[float, int]:
        return len(reach[case.name] & missing) / cost(case), -cost(case)

    ordinary = (case for case in cases if case.purpose in ("example", "size"))
    picked = [max(ordinary, key=worth)]
    while missing := missing - reach[picked[-1].name]:
        picked.append(max(cases, key=worth))
    for case in sorted(cases, key=cost):
        if call_of(case) not in map(call_of, picked):
            picked.append(case)
    return picked


def note(done: Sequence[Case], cases: Sequence[Case], sides: Sequence[GuardSide], gap: str) -> str:
    """Say how far the search for hazards went. `gap` is why it ended early, if it did."""
    text = f"Hazards were looked for in {len(done)} of {len(cases)} cases"
    if reached := _reached(cases, sides):
        text += f", with {len(_reached(done, sides))} of the {len(reached)} sides that all reach"
    return f"{text}: {gap}." if gap else f"{text}."


def _reached(cases: Sequence[Case], sides: Sequence[GuardSide]) -> set[GuardSide]:
    return {side for side in sides if any(case.name in side.cases for case in cases)}


def cost(case: Case) -> int:
    """Return a measure of how long a case takes to simulate."""
    return 1 + sum(math.prod(a.shape) for a in (*data.inputs(case), *data.leaves(case.outputs)))


def call_of(case: Case) -> tuple[object, ...]:
    """Return what the cases of one entry, size and pass have in common."""
    return case.entry, outputs.sizes(case), bool(case.gradient)
