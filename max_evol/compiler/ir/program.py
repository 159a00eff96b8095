"""A whole source as the compiler sees it: host functions in JAX, around launches of kernel IR.

It is target-neutral. A worker builds it once, and each schedule is emitted from it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from max_evol.compiler.ir import Kernel, host, static
from max_evol.compiler.ir.host import HostExpr, HostStatement
from max_evol.compiler.ir.static import Expr, Number

FORMAT_VERSION = 2  # `compiler/stored` migrates the older ones


@dataclass(frozen=True)
class CheckedRange:
    """The source has checked that each element is in `range(below)`, or else is `unless`."""

    below: Expr
    unless: Expr | None = None

    def numbers(self) -> tuple[Expr, ...]:
        return (self.below,) if self.unless is None else (self.below, self.unless)


@dataclass(frozen=True)
class TensorArg:
    """A pointer argument: a view of a dense, row-major JAX array that stands for its storage."""

    buffer: str  # the host variable. A launch that writes the buffer rebinds it
    dtype: str
    buffer_shape: tuple[Expr, ...]
    offset: Expr  # in elements
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    # Allocated by `empty` and not yet written: the variable does not exist before the launch.
    fresh: bool = False
    # The argument of `forward` whose values the buffer holds, so that index tables can be read.
    origin: str | None = None
    by_value: bool = False  # the kernel takes the one element as a scalar, as from `.item()`
    fill: Number | None = None  # the constant that every element of the buffer holds, if any
    may_be_unfilled: bool = False  # at sizes where the kernel overwrites all of it
    checked: CheckedRange | None = None

    def with_numbers(self, change: Callable[[Expr], Expr]) -> Self:
        """Apply `change` to each of its static expressions."""
        checked = self.checked
        return replace(
            self,
            buffer_shape=tuple(map(change, self.buffer_shape)),
            offset=change(self.offset),
            shape=tuple(map(change, self.shape)),
            strides=tuple(map(change, self.strides)),
            checked=checked and CheckedRange(*map(change, checked.numbers())),
        )


@dataclass(frozen=True)
class ScalarArg:
    """A number that a kernel is passed."""

    value: Expr
    dtype: str  # as Triton types the argument: "bool", "int32", "int64" or "float32"
    constexpr: bool

    def with_numbers(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, value=change(self.value))


@dataclass(frozen=True, eq=False)  # analyses are cached by its identity
class Launch(HostStatement):
    """A call of a kernel. Its numbers stay static expressions, so it has no host operands."""

    kernel: Kernel
    # By parameter name. Other constants (None, a dtype, a function) are folded into the kernel.
    args: dict[str, TensorArg | ScalarArg]
    grid: tuple[Expr, ...]
    # A tuned parameter NAME is Sym(f"config.{prefix}{NAME}"). Launches of one kernel share it.
    prefix: str
    # The source's autotune configs by parameter name, num_warps and num_stages among them.
    configs: tuple[dict[str, Number], ...]
    options: dict[str, Expr]  # num_warps and num_stages, where the launcher itself passes them
    facts: tuple[Expr, ...]  # conditions that the host code has checked on the way here
    # The host's symbols, tuned ones aside, in each traced call that reaches this launch,
    # by case name. The first is the one that the kernel was specialised on.
    hints: dict[str, dict[str, Number]]
    sizes: tuple[str, ...]  # the symbols that are array sizes, which are taken to be positive
    names: tuple[tuple[str, Expr], ...] = ()  # host variables that hold these subexpressions

    def tensors(self) -> dict[str, TensorArg]:
        return {name: arg for name, arg in self.args.items() if isinstance(arg, TensorArg)}

    def with_numbers(self, change: Callable[[Expr], Expr]) -> Self:
        """Apply `change` to its arguments, grid, options and facts."""
        return replace(
            self,
            args={name: arg.with_numbers(change) for name, arg in self.args.items()},
            grid=tuple(map(change, self.grid)),
            options={name: change(expr) for name, expr in self.options.items()},
            facts=tuple(map(change, self.facts)),
        )

    def uses(self) -> list[str]:
        """Return the buffers that it reads, and every variable that a back end may read."""
        exprs = [*self.grid, *self.options.values(), *self.facts]
        for arg in self.args.values():
            if isinstance(arg, ScalarArg):
                exprs.append(arg.value)
            else:
                exprs += [*arg.buffer_shape, arg.offset, *arg.shape, *arg.strides]
                exprs += arg.checked.numbers() if arg.checked else ()
        symbols = [name for name in host.variables(exprs) if not name.startswith(host.CONFIG)]
        buffers = [arg.buffer for arg in self.tensors().values() if not arg.fresh]
        return [*buffers, *symbols, *(name for name, _ in self.names)]

    def definitions(self) -> list[str]:
        tensors = self.tensors().items()
        return [arg.buffer for name, arg in tensors if arg.fresh or name in self.kernel.writes]


@dataclass(frozen=True)
class Branch(HostStatement):
    """An `if` on sizes, scalars or the kinds of the arguments."""

    OPERANDS = ("test",)
    test: HostExpr
    then: tuple["Statement", ...]
    otherwise: tuple["Statement", ...]

    def blocks(self) -> tuple[tuple["Statement", ...], ...]:
        return self.then, self.otherwise

    def with_blocks(self, blocks: Sequence[tuple["Statement", ...]]) -> Self:
        return replace(self, then=blocks[0], otherwise=blocks[1])


type Statement = (
    host.Assign | host.RaiseIf | host.ExpectArray | host.Return | host.Raise | Launch | Branch
)


@dataclass(frozen=True)
class TupleType:
    """The type of a tuple, item by item."""

    items: tuple["ValueType", ...]


type ValueType = (
    Literal["array", "bool", "int", "float", "str", "bytes", "dtype", "none"]
    | Literal["sequence", "list", "dict", "object"]
    | TupleType
)


@dataclass(frozen=True)
class HostParameter:
    """A parameter of a host function."""

    name: str
    kind: Literal["positional", "keyword", "var_positional", "var_keyword"]
    types: tuple[ValueType, ...] = ()  # those that it was ported for
    default: HostExpr | None = None  # None if it has none, and `host.NONE` if that is None


@dataclass(frozen=True)
class Function:
    """A host function of the port. Besides its parameters, it takes the keyword `config`."""

    name: str
    parameters: tuple[HostParameter, ...]
    returns: tuple[ValueType, ...]  # the alternatives
    docstring: str | None
    body: tuple[Statement, ...]
    backward: str | None = None  # the function that gives its gradient, through `jax.custom_vjp`
    # With these, `backward` runs the forward code and returns one of them, bound to its residuals.
    # Without, as in a program that an earlier release stored, it takes the cotangents itself.
    pullbacks: tuple[str, ...] = ()
    former_name: str | None = None  # the one that release 009786a gave it, which the port keeps
    undifferentiated: tuple[int, ...] = ()  # the positions for which the source refuses a gradient

    @property
    def decorator(self) -> str | None:
        """The runtime helper that joins it to `backward`."""
        return self.backward and ("_with_vjp" if self.pullbacks else "_with_gradient")


@dataclass(frozen=True)
class ConstantArray:
    """A tensor that the host code reaches without being passed it, as a module-level array."""

    name: str
    shape: tuple[int, ...]
    values: tuple[Number, ...]  # in row-major order
    imaginary: tuple[float, ...] | None = None  # if they are complex

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], values: Sequence[Any]) -> Self:
        """Build one from its elements, which may be complex."""
        if not any(isinstance(value, complex) for value in values):
            return cls(name, shape, tuple(values))
        return cls(name, shape, tuple(v.real for v in values), tuple(v.imag for v in values))


@dataclass(frozen=True)
class Program:
    """All that is ported from one source."""

    source_name: str  # the file's name, without its folder
    docstring: str | None
    functions: tuple[Function, ...]
    forward: str  # the function that `forward` is, which may be "forward" itself
    constants: tuple[ConstantArray, ...] = ()
    notes: tuple[str, ...] = field(default=())  # what the port is specialised on, as sentences
    needs_x64: bool = False  # the host code holds values that need 64 bits
    format_version: int = FORMAT_VERSION


def forward_only(program: Program, reason: str | None = None) -> Program:
    """Return the program without its backward passes. A reason is added to the notes."""
    backward = {name for f in program.functions for name in (f.backward, *f.pullbacks)}
    functions = (function for function in program.functions if function.name not in backward)
    kept = (replace(function, backward=None, pullbacks=()) for function in functions)
    notes = [f"Gradients are not ported: {reason}."] if reason else []
    return replace(program, functions=tuple(kept), notes=(*notes, *program.notes))


def launches(program: Program) -> list[Launch]:
    """Return every launch, in the order in which the port holds them."""
    statements = (s for function in program.functions for s in host.walk(function.body))
    return [statement for statement in statements if isinstance(statement, Launch)]


def host_reads(program: Program, tuned: str) -> bool:
    """Return whether host code or a buffer's shape depends on the `Config` field `tuned`.

    Such a value has a meaning beyond its kernel, so a back end may not reinterpret it.
    """
    exprs = (expr for function in program.functions for expr in host.expressions(function.body))
    buffers = (arg for launch in launches(program) for arg in launch.tensors().values())
    symbols = (
        name for arg in buffers for size in arg.buffer_shape for name in static.symbols(size)
    )
    return host.TunedValue(tuned) in exprs or host.CONFIG + tuned in symbols
