"""The structure of the tile IR: operations, in blocks, in a kernel."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import ClassVar, Self

from max_evol.compiler.ir.functions import ElementwiseFn
from max_evol.compiler.ir.static import Expr, Sym
from max_evol.compiler.ir.types import TypeChecker, Value


@dataclass(eq=False)
class Op:
    """An operation. A subclass is an opcode, and the subclass's own fields are its attributes.

    Operations are compared and hashed by identity.
    """

    NAME: ClassVar[str]
    # It reads state that other operations change, so it is neither merged nor moved past them.
    STATEFUL: ClassVar[bool] = False
    # It only names a part of memory, so it is written out wherever it is used.
    IS_VIEW: ClassVar[bool] = False
    # This many of its last operands only say where elements are, as an access's offsets do.
    INDICES: ClassVar[int] = 0

    args: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    line: int = 0  # in the kernel's source file
    _: KW_ONLY
    blocks: list["Block"] = field(default_factory=list)
    name_hint: str | None = None  # for its result in the port, if the user gave that no name

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def name(self) -> str:
        return self.NAME

    @property
    def fn(self) -> ElementwiseFn | None:
        """The function that it applies to each element, if it is `Elementwise`."""
        return None

    @property
    def opcode(self) -> "Opcode":
        """What a table of rules knows it by."""
        return self.fn or type(self)

    @property
    def noun(self) -> str:
        """What to call its result when nothing else names it."""
        return self.name

    @property
    def attributes(self) -> dict[str, object]:
        own = fields(self)[len(fields(Op)) :]
        return {each.name: getattr(self, each.name) for each in own}

    def check(self, types: TypeChecker) -> None:
        """Raise InvalidIRError unless its operands, attributes and results agree."""
        raise NotImplementedError

    def on(self, args: Iterable[Value], results: Iterable[Value] = ()) -> Self:
        """Return the same operation on other values."""
        return replace(self, args=[*args], results=[*results])


type Opcode = type[Op] | ElementwiseFn


@dataclass
class Block:
    """A list of operations that takes `params` and gives `yields`."""

    params: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)


@dataclass(frozen=True)
class SourceComment:
    """A comment of the user's, and the lines of the source that it is about."""

    first: int
    last: int
    lines: tuple[str, ...]


@dataclass
class Kernel:
    """A Triton kernel in the IR, specialised for one launch."""

    name: str
    file: str
    docstring: str | None
    body: Block
    names: list[tuple[int, str]]  # the user's name for a value, by its id
    # Named static values, in order, over the scalar parameters and each other.
    statics: list[tuple[str, Expr]]
    # Conditions on the scalar parameters that the kernel was specialised on.
    guards: list[Expr]
    reads: list[str]
    writes: list[str]
    comments: tuple[SourceComment, ...] = ()


def grid_size(axis: int) -> Sym:
    """Return the static name under which a kernel reads the size of its grid."""
    return Sym(f"num_programs_{axis}")
