"""The statements that only a trace holds, beside the host IR's `Assign`, `Return` and `Raise`.

A trace's variables have ids in place of names, and its numbers are static expressions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from max_evol.compiler.ir.host import Assign, Change, HostExpr, HostStatement, Raise, Return
from max_evol.compiler.ir.program import ScalarArg, TensorArg
from max_evol.compiler.ir.static import Call, Expr, Number, Sym

# A "branch" was the user's. A "pin" fixed a value that Python needed as a plain number.
# An "assumption" is ours, and is left out of the port unless a case contradicts it.
type GuardKind = Literal["branch", "pin", "assumption"]


@dataclass(frozen=True)
class PathGuard(HostStatement):
    """A test that the path so far took to be true. Merging the paths removes every guard."""

    OPERANDS = ("test",)
    test: Expr
    kind: GuardKind = "branch"
    outcome: bool = field(default=True, compare=False)  # of the test as the user wrote it
    place: str = field(default="", compare=False)


@dataclass(frozen=True)
class Precondition(HostStatement):
    """A test that must hold, and the error that the port raises otherwise."""

    OPERANDS = ("message", "test")
    test: Expr
    error: str
    message: HostExpr
    # Set where the source itself would have gone on: the place at which the port is narrower.
    unported: str | None = None


@dataclass(frozen=True)
class LaunchSample:
    """The values with which one path reached a launch."""

    case: str | None  # None on a path that no case takes
    hints: dict[str, Number]
    origins: dict[str, str | None]
    site: object  # the key under which `TraceState` remembers what this launch writes


@dataclass(frozen=True)
class KernelLaunch(HostStatement):
    """A launch. Its kernel is lowered once all the paths are merged."""

    identity: object
    args: dict[str, Any]
    grid: tuple[Expr, ...]
    options: dict[str, Expr]
    writes: frozenset[str]
    function: Any = field(compare=False)
    samples: tuple[LaunchSample, ...] = field(compare=False)

    def with_operands(self, change: Change) -> Self:
        """Apply `change` to each of its numbers. Its buffers are no operands."""
        return replace(
            self,
            args={name: _changed(arg, change) for name, arg in self.args.items()},
            grid=tuple(map(change, self.grid)),
            options={name: change(value) for name, value in self.options.items()},
        )

    def uses(self) -> list[str]:
        tensors = (arg for arg in self.args.values() if isinstance(arg, TensorArg))
        return [*super().uses(), *(arg.buffer for arg in tensors if not arg.fresh)]

    def definitions(self) -> list[str]:
        return [self.args[name].buffer for name in sorted(self.writes)]


@dataclass(frozen=True)
class HostBranch(HostStatement):
    """A branch whose arms both run to the end of the function, so that it ends its block."""

    OPERANDS = ("test",)
    test: Expr
    then: "TraceBody"
    otherwise: "TraceBody"

    def blocks(self) -> tuple["TraceBody", ...]:
        return self.then, self.otherwise

    def with_blocks(self, blocks: Sequence["TraceBody"]) -> Self:
        return replace(self, then=blocks[0], otherwise=blocks[1])


type TraceStatement = Assign | PathGuard | Precondition | Raise | KernelLaunch | Return | HostBranch
type TraceBody = tuple[TraceStatement, ...]


def is_symbolic(value: object) -> bool:
    return isinstance(value, Sym | Call)


def _changed(arg: Any, change: Change) -> Any:
    return arg.with_numbers(change) if isinstance(arg, TensorArg | ScalarArg) else arg
