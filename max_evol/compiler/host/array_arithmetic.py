"""Reads host arithmetic between one array and numbers as steps that a kernel can take itself."""

from collections.abc import Mapping
from dataclasses import dataclass

from max_evol.compiler.host.ops.elementwise import is_exact
from max_evol.compiler.ir import static
from max_evol.compiler.ir.functions import ElementwiseFn
from max_evol.compiler.ir.host import ArrayCast, HostExpr, LibraryCall, Operator, Var
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Expr, Sym

FLOATS = ("bfloat16", "float16", "float32")
_CHEAP: dict[str, ElementwiseFn] = {"*": "mul", "+": "add", "-": "sub", "/": "div"}
_ON_NUMBERS = {
    **{(text, 2): op for op, (text, _) in static.OPERATIONS.items() if op != "neg"},
    **{(text, 1): op for op, (text, _) in static.FUNCTIONS.items()},
    ("-", 1): "neg",
}


@dataclass(frozen=True)
class ArithmeticStep:
    """One operation, computed in float32 and rounded to `dtype`. None stands for the array."""

    function: ElementwiseFn
    operands: tuple[Expr | None, ...]
    dtype: str


@dataclass(frozen=True)
class ArrayArithmetic:
    """What an expression does to each element of one variable."""

    array: str
    given: str  # the array's type
    steps: tuple[ArithmeticStep, ...] = ()

    @property
    def dtype(self) -> str:
        return self.steps[-1].dtype if self.steps else self.given

    @property
    def computes(self) -> bool:
        return any(step.function != "cast" for step in self.steps)

    def then(
        self, function: ElementwiseFn, operands: tuple[Expr | None, ...], dtype: str | None = None
    ) -> "ArrayArithmetic":
        step = ArithmeticStep(function, operands, dtype or self.dtype)
        return ArrayArithmetic(self.array, self.given, (*self.steps, step))


def read_arithmetic(
    expr: HostExpr, types: Mapping[str, str], launch: Launch
) -> ArrayArithmetic | None:
    """Return the steps, if the array is among `types` and the launch knows the numbers."""
    match expr:
        case Var(name) if types.get(name) in FLOATS:
            return ArrayArithmetic(name, types[name])
        case ArrayCast(array, dtype) if dtype in FLOATS:
            inner = read_arithmetic(array, types, launch)
            return inner and inner.then("cast", (None,), dtype)
        case Operator("-", (array,)):
            inner = read_arithmetic(array, types, launch)
            return inner and inner.then("neg", (None,))
        case Operator(symbol, (left, right)) if symbol in _CHEAP:
            for array, other in ((left, right), (right, left)):
                inner, number = read_arithmetic(array, types, launch), _number(other, launch)
                # JAX first rounds a number to a narrow array's type.
                if inner and number is not None and is_exact(number, inner.dtype):
                    operands = (None, number) if array is left else (number, None)
                    return inner.then(_CHEAP[symbol], operands)
    return None


def _number(expr: HostExpr, launch: Launch) -> Expr | None:
    match expr:
        case int() | float():
            return expr
        case Var(name) if all(name in hints for hints in launch.hints.values()):
            return Sym(name)
        case Var(name):
            return dict(launch.names).get(name)
        case Operator(text, args) | LibraryCall(text, args) if (text, len(args)) in _ON_NUMBERS:
            numbers = [number for arg in args if (number := _number(arg, launch)) is not None]
            if len(numbers) == len(args):
                return static.call(_ON_NUMBERS[text, len(args)], *numbers)
    return None
