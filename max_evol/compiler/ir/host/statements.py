"""The simple statements of the host IR, and walks over a body of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from max_evol.compiler.ir.host.nodes import Change, HostExpr, HostNode
from max_evol.compiler.ir.host.operands import rewrite, subexpressions, variables


class HostStatement(HostNode):
    """A statement. It reads its operands, and may bind variables and hold blocks."""

    def uses(self) -> list[str]:
        """Return the variables that it reads, once for each use. Its blocks are not counted."""
        return variables(self.operands())

    def definitions(self) -> list[str]:
        """Return the variables that it binds. Its blocks are not counted."""
        return []

    def blocks(self) -> tuple[tuple[Any, ...], ...]:
        """Return the blocks of which it runs exactly one."""
        return ()

    def with_blocks(self, blocks: Sequence[tuple[Any, ...]]) -> Self:
        return self


@dataclass(frozen=True)
class Assign(HostStatement):
    OPERANDS = ("value",)
    target: HostExpr  # a variable, `DISCARD`, or a `TupleOf` targets
    value: HostExpr
    comment: tuple[str, ...] = field(default=(), compare=False)  # the user's lines about it

    def definitions(self) -> list[str]:
        return variables([self.target])


@dataclass(frozen=True)
class Return(HostStatement):
    OPERANDS = ("value",)
    value: HostExpr


@dataclass(frozen=True)
class Raise(HostStatement):
    OPERANDS = ("message",)
    error: str  # a built-in exception
    message: HostExpr


@dataclass(frozen=True)
class RaiseIf(HostStatement):
    """A check of sizes or scalars, which raises when `test` holds."""

    OPERANDS = ("test", "message")
    test: HostExpr
    error: str
    message: HostExpr


@dataclass(frozen=True)
class ExpectArray(HostStatement):
    """A check that an argument has the rank and the type that it was ported for."""

    OPERANDS = ("value",)
    value: HostExpr
    rank: int
    dtype: str


def walk[S: HostStatement](body: Iterable[S]) -> Iterator[S]:
    """Yield every statement, each before those in its blocks."""
    for statement in body:
        yield statement
        for block in statement.blocks():
            yield from walk(block)


def expressions(body: Iterable[HostStatement]) -> Iterator[HostExpr]:
    """Yield every expression that a body reads, at any depth."""
    for statement in walk(body):
        for operand in statement.operands():
            yield from subexpressions(operand)


def rewrite_statements[S: HostStatement](
    body: Iterable[S], change: Callable[[S], Iterable[S]]
) -> tuple[S, ...]:
    """Replace each statement with those that `change` gives for it, inner ones first."""
    rebuilt = (s.with_blocks([rewrite_statements(b, change) for b in s.blocks()]) for s in body)
    return tuple(new for statement in rebuilt for new in change(statement))


def rewrite_expressions[S: HostStatement](body: Iterable[S], change: Change) -> tuple[S, ...]:
    """Apply `change` to every part of every expression that a body reads."""
    return rewrite_statements(body, lambda s: [s.with_operands(lambda o: rewrite(o, change))])
