"""Writes the host side of a port: its functions around a back end's launches, and its constants."""

import ast
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from max_evol.compiler.emit.comments import as_calls
from max_evol.compiler.emit.generated import GeneratedCode
from max_evol.compiler.emit.launchers import Launchers
from max_evol.compiler.emit.partial_sums import with_sums_in_launches
from max_evol.compiler.emit.traced_floats import needs_value
from max_evol.compiler.ir import host
from max_evol.compiler.ir.host_printer import format_function, signature_tree, statement_tree
from max_evol.compiler.ir.program import Branch, ConstantArray, Function, Launch, Program, Statement
from max_evol.compiler.syntax import call

_WORD = re.compile(r"[^\W\d]\w*")

type _Launches = dict[Launch, GeneratedCode]


@dataclass(frozen=True)
class FunctionText:
    """A function of the port, and what it needs from the module around it."""

    text: str
    tuned: set[str]  # the fields of `Config` that it reads


def write_function(
    function: Function, write_launch: Callable[[Launch], list[str]], launchers: Launchers
) -> FunctionText:
    """Write a function, without the assignments that neither it nor its launches need."""
    summed: dict[Launch, frozenset[str]] = {}
    body = with_sums_in_launches(_without_settled(function.body), summed)
    read = {name for statement in host.walk(body) for name in statement.uses()}
    found = [statement for statement in host.walk(body) if isinstance(statement, Launch)]
    calls = {each: launchers.reuse(each, read) for each in found if each not in summed}
    launches = {
        launch: GeneratedCode("\n".join(calls.get(launch) or write_launch(launch)))
        for launch in found
    }
    shorter, launches = _without_unused(body, launches)
    used = _used(shorter, launches)
    # A launch function's rules for sharding may read sizes that its own lines do not.
    launches |= {
        launch: GeneratedCode("\n".join(launchers.outline(launch, code, used, sums)))
        for launch, code in launches.items()
        if not calls.get(launch)
        for sums in [summed.get(launch, frozenset())]
    }
    body, launches = _without_unused(body, launches)
    passes_on = any("config" in code.names for code in launches.values())
    prologue = ["config = config or Config()"] if passes_on or _tuned(body, launches) else []
    written = functools.partial(
        format_function,
        replace(function, body=body),
        lambda x: launches[x].lines,
        format_comment=as_calls,
    )
    text = written(prologue)
    if fixed := _static_floats(function, text):
        text = written([*prologue, str(call("_expect_static", **{name: name for name in fixed}))])
    return FunctionText(text, _tuned(body, launches))


def _without_settled(body: tuple[Statement, ...]) -> tuple[Statement, ...]:
    """Drop each check whose test a branch just before it has returned on."""
    kept: list[Statement] = []
    for statement in body:
        last = kept[-1] if kept else None
        returned = isinstance(last, Branch) and any(isinstance(s, host.Return) for s in last.then)
        if not (returned and isinstance(statement, host.RaiseIf) and statement.test == last.test):  # type: ignore[union-attr]
            kept.append(statement.with_blocks([*map(_without_settled, statement.blocks())]))
    return tuple(kept)


def _static_floats(function: Function, text: str) -> list[str]:
    """Return the float parameters that a function's own code needs the value of."""
    floats = (p.name for p in function.parameters if "float" in p.types and "array" not in p.types)
    return [name for name in floats if needs_value(ast.parse(text), name)]


def write_constant(constant: ConstantArray) -> str:
    values: list[Any] = list(constant.values)
    if constant.imaginary is not None:
        values = list(map(complex, constant.values, constant.imaginary))
    data = repr(_nested(values, constant.shape)).replace("inf", "np.inf").replace("nan", "np.nan")
    return f"{constant.name} = np.array({data})"


def taken_names(program: Program, helper: str, *, literals: bool = True) -> set[str]:
    """Return the names that a new variable or kernel avoids, given the text of the host's helper.

    Attributes, keywords and the words of literals count too. A stored run must get the same names
    whenever it is emitted, so this set cannot be narrowed.
    """
    words = [helper, *map(write_constant, program.constants)]
    for function in program.functions:
        words += [function.name, function.former_name or ""]
        trees = [signature_tree(function), *map(statement_tree, host.walk(function.body))]
        for node in (node for tree in trees for node in ast.walk(tree)):
            if isinstance(node, ast.Constant):
                words += [repr(node.value)] * literals
            elif isinstance(node, ast.JoinedStr):
                words.append("f")
            else:
                words += [value for _, value in ast.iter_fields(node) if isinstance(value, str)]
    return set(_WORD.findall(" ".join(words)))


def _nested(values: list[Any], shape: Sequence[int]) -> Any:
    if not shape:
        return values[0]
    step = len(values) // max(shape[0], 1)
    return [_nested(values[at * step : (at + 1) * step], shape[1:]) for at in range(shape[0])]


def _tuned(body: Iterable[Statement], launches: _Launches) -> set[str]:
    own = {expr.name for expr in host.expressions(body) if isinstance(expr, host.TunedValue)}
    return own.union(*(code.tuned for code in launches.values()))


def _used(body: Iterable[Statement], launches: _Launches) -> set[str]:
    used = {name for s in host.walk(body) if not isinstance(s, Launch) for name in s.uses()}
    return used.union(*(code.names for code in launches.values()))


def _without_unused(
    body: tuple[Statement, ...], launches: _Launches
) -> tuple[tuple[Statement, ...], _Launches]:
    """Drop unused assignments. The host defines every size that any back end might need."""
    blocks = (block for statement in host.walk(body) for block in statement.blocks())
    alone = {block[0] for block in blocks if len(block) == 1 and isinstance(block[0], Launch)}
    used: set[str] = set()

    def if_used(statement: Statement) -> list[Statement]:
        unused = isinstance(statement, host.Assign) and used.isdisjoint(statement.definitions())
        return [] if unused else [statement]

    while True:
        used = _used(body, launches)
        shorter = (
            host.rewrite_statements(body, if_used),
            {key: code.without_unused(used, key in alone) for key, code in launches.items()},
        )
        if shorter == (body, launches):
            return shorter
        body, launches = shorter
