"""Shows a variant's launch every size that the source's own call was traced at.

The compiler assumes what holds in each traced call, and the port checks it. A variant is run at two
sizes alone, so its kernel would assume more: it would refuse sizes that the source's own type is
ported for, and differ too much to be merged.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.ir import host, static
from max_evol.compiler.ir.program import Launch, Program, Statement, launches
from max_evol.compiler.ir.static import Number


def share_sizes(program: Program, is_variant: Callable[[str], bool]) -> Program:
    """Add to each launch that only variants reach the traced calls of its twin."""
    originals = [each for each in launches(program) if not all(map(is_variant, each.hints))]

    def shared(statement: Statement) -> list[Statement]:
        if not isinstance(statement, Launch) or statement in originals:
            return [statement]
        hints = dict(statement.hints)
        for twin in originals:
            # Under its own name, the launch would count towards that call's work. With an ending
            # it does not, and a back end still suits the kernel to the benchmark's size.
            hints |= {f"{case}/like": values for case, values in _calls(statement, twin)}
        return [replace(statement, hints=hints)]

    functions = (
        replace(function, body=host.rewrite_statements(function.body, shared))
        for function in program.functions
    )
    return replace(program, functions=tuple(functions))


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
