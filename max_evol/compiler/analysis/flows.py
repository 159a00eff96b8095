"""Follows values forward through a kernel, along the flows that an analysis gives."""

from collections.abc import Iterable, Sequence

from max_evol.compiler.ir import Value


def reached(
    origins: Iterable[Value], flows: Sequence[tuple[Iterable[Value], Iterable[Value]]]
) -> set[Value]:
    """Return the origins and all that they lead to. Any input of a flow leads to its outputs."""
    found, known = set(origins), 0
    while known != len(found):
        known = len(found)
        for inputs, outputs in flows:
            if not found.isdisjoint(inputs):
                found.update(outputs)
    return found
