"""Static expressions: scalars that depend on sizes, scalar arguments and tuned values.

They are plain Python numbers by the time JAX traces a port, and so have Python's semantics.
"""

import ctypes
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from max_evol.compiler.syntax import Code, binary, conditional, literal, unary

type Number = bool | int | float


@dataclass(frozen=True)
class Sym:
    name: str  # valid Python where the expression is printed: "width", "config.BLOCK"


@dataclass(frozen=True)
class Call:
    op: str
    args: tuple["Expr", ...]


type Expr = bool | int | float | Sym | Call


def _next_power_of_2(n: int) -> int:
    return 1 if n <= 1 else 1 << (n - 1).bit_length()


# Each row is (how it is written, what it computes).
_INFIX: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("+", operator.add),
    "sub": ("-", operator.sub),
    "mul": ("*", operator.mul),
    "truediv": ("/", operator.truediv),
    "floordiv": ("//", operator.floordiv),
    "mod": ("%", operator.mod),
    "pow": ("**", operator.pow),
    "shl": ("<<", operator.lshift),
    "shr": (">>", operator.rshift),
    "bitand": ("&", operator.and_),
    "bitor": ("|", operator.or_),
    "xor": ("^", operator.xor),
    "lt": ("<", operator.lt),
    "le": ("<=", operator.le),
    "gt": (">", operator.gt),
    "ge": (">=", operator.ge),
    "eq": ("==", operator.eq),
    "ne": ("!=", operator.ne),
    "and": ("and", lambda a, b: a and b),
    "or": ("or", lambda a, b: a or b),
}
_PREFIX: dict[str, tuple[str, Callable[..., Any]]] = {
    "neg": ("-", operator.neg),
    "invert": ("~", operator.invert),
    "not": ("not", operator.not_),
}
FUNCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "cdiv": ("pl.cdiv", lambda a, b: (a + b - 1) // b),
    "next_power_of_2": ("pl.next_power_of_2", _next_power_of_2),
    "float32": ("np.float32", lambda x: ctypes.c_float(x).value),
    "bit_length": ("int.bit_length", int.bit_length),
    **{f.__name__: (f.__name__, f) for f in (min, max, abs, round, int, float, bool)},
    **{
        name: (f"math.{name}", getattr(math, name))
        for name in (
            "sqrt",
            "exp",
            "log",
            "log2",
            "log10",
            "floor",
            "ceil",
            "fmod",
            "gcd",
            "lcm",
            "isqrt",
            "log1p",
            "tanh",
        )
    },
}
OPERATIONS = _INFIX | _PREFIX | FUNCTIONS
_OPPOSITE = {"lt": "ge", "ge": "lt", "le": "gt", "gt": "le", "eq": "ne", "ne": "eq"}


def is_number(expr: object) -> bool:
    return isinstance(expr, bool | int | float)


def call(op: str, *args: Expr) -> Expr:
    """Builds an expression, folding constants and identities. "if" takes (test, then, else)."""
    if op == "if":
        if is_number(args[0]):
            return args[1] if args[0] else args[2]
        return args[1] if args[1] == args[2] else Call(op, args)
    if all(map(is_number, args)):
        return OPERATIONS[op][1](*args)
    first, last = args[0], args[-1]
    if type(last) is int and (op, last) in _RIGHT_IDENTITIES:
        return first
    if type(first) is int and (op, first) in (("add", 0), ("mul", 1)):
        return last
    if op == "floordiv" and first == last:
        return 1
    if op in ("min", "max") and len(args) == 2 and first == last:
        return first
    if op in ("and", "or") and is_number(first):
        return last if bool(first) == (op == "and") else first
    if op == "not" and isinstance(first, Call) and first.op in _OPPOSITE:
        return Call(_OPPOSITE[first.op], first.args)
    return Call(op, args)


_RIGHT_IDENTITIES = (("add", 0), ("sub", 0), ("mul", 1), ("cdiv", 1))


def product(factors: Iterable[Expr]) -> Expr:
    result: Expr = 1
    for factor in factors:
        result = call("mul", result, factor)
    return result


def substitute(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    if isinstance(expr, Sym):
        return values.get(expr.name, expr)
    if not isinstance(expr, Call):
        return expr
    first = substitute(expr.args[0], values)
    if is_number(first):  # the branch not taken may be undefined, as in `n and m // n`
        if expr.op == "if":
            return substitute(expr.args[1 if first else 2], values)
        if expr.op in ("and", "or") and bool(first) == (expr.op == "or"):
            return first
    return call(expr.op, first, *(substitute(arg, values) for arg in expr.args[1:]))


def evaluate(expr: Expr, values: Mapping[str, Expr]) -> Number:
    result = substitute(expr, values)
    if isinstance(result, Sym | Call):
        raise KeyError(next(symbols(result)))
    return result


def symbols(expr: Expr) -> Iterator[str]:
    if isinstance(expr, Sym):
        yield expr.name
    elif isinstance(expr, Call):
        for arg in expr.args:
            yield from symbols(arg)


def code(expr: Expr, names: Mapping[Expr, str] | None = None) -> Code:
    """Python for `expr`. A subexpression listed in `names` is written as that name."""
    if not isinstance(expr, Sym | Call):
        return literal(expr)
    if names and expr in names:
        return Code(names[expr])
    if isinstance(expr, Sym):
        return Code(expr.name)
    args = [code(arg, names) for arg in flattened(expr, names or {})]
    if expr.op == "if":
        return conditional(*args)
    if expr.op in _INFIX:
        return binary(_INFIX[expr.op][0], *args)
    if expr.op in _PREFIX:
        return unary(_PREFIX[expr.op][0], args[0])
    return Code(f"{FUNCTIONS[expr.op][0]}({', '.join(map(str, args))})")


def flattened(expr: Call, names: Mapping[Expr, str]) -> list[Expr]:
    """`min(min(a, b), a)` takes the arguments `a, b`."""
    if expr.op not in ("min", "max"):
        return list(expr.args)
    found: list[Expr] = []
    for arg in expr.args:
        nested = isinstance(arg, Call) and arg.op == expr.op and arg not in names
        found += flattened(arg, names) if nested and isinstance(arg, Call) else [arg]
    unique = list(dict.fromkeys(found))
    return unique if len(unique) > 1 else found
