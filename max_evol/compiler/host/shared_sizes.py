"""Shows a variant's launch every size that the source's own call was traced at.

The compiler assumes what holds in each traced call, and the port checks it. A variant is run at two
sizes alone, so its kernel would assume more: it would refuse sizes that the source's own type is
ported for, and differ too much to be merged.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from max_evol.capture.variant_records import CASE_PREFIX
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.ir import host, static
from max_evol.compiler.ir.program import Function, Launch, Statement
from max_evol.compiler.ir.static import Number

_SHARED = "/like"  # ends the name of a call that a launch has from its twin


def is_variant(launch: Launch) -> bool:
    """Whether only another type or flag than the source's own call reaches a launch."""
    return all(case.startswith(CASE_PREFIX) or case.endswith(_SHARED) for case in launch.hints)


def share_sizes(functions: Sequence[Function]) -> list[Function]:
    """Add to each launch that only variants reach the traced calls of its twin."""
    statements = (each for function in functions for each in host.walk(function.body))
    originals = [each for each in statements if isinstance(each, Launch) and not is_variant(each)]

    def shared(statement: Statement) -> list[Statement]:
        if not isinstance(statement, Launch) or statement in originals:
            return [statement]
        hints = dict(statement.hints)
        for twin in originals:
            # Under its own name, the launch would count towards that call's work. With an ending
            # it does not, and a back end still suits the kernel to the benchmark's size.
            hints |= {case + _SHARED: values for case, values in _calls(statement, twin)}
        return [replace(statement, hints=hints)]

    return [replace(each, body=host.rewrite_statements(each.body, shared)) for each in functions]


def _calls(launch: Launch, twin: Launch) -> Iterator[tuple[str, dict[str, Number]]]:
    """Yield the calls of `twin` that could reach `launch`, if the two have a call in common."""
    own = next(iter(launch.hints.values()))
    same = (launch.kernel.name, launch.grid) == (twin.kernel.name, twin.grid)
    if same and any(own.items() <= values.items() for values in twin.hints.values()):
        for case, values in twin.hints.items():
            if _is_admitted(launch, values):
                yield case, {name: values[name] for name in own}


def _is_admitted(launch: Launch, values: Mapping[str, Number]) -> bool:
    bindings = Bindings(replace(launch, hints={"": dict(values)}))
    conditions = [*launch.facts, *map(bindings.resolve, launch.kernel.guards)]
    return all(static.evaluate(test, known) for test in conditions for known in bindings.examples)
