"""Stand-ins for Python numbers. Whatever cannot stay symbolic pins the value, with a guard."""

import dis
import functools
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from max_evol.compiler.host import algebra, user_code
from max_evol.compiler.host.recorder import TracedValue, TraceRecorder, check_owner, current
from max_evol.compiler.host.statements import is_symbolic
from max_evol.compiler.ir.static import Call, Expr, Sym, call, product

QUOTE = "\ue000"  # surrounds the index of a value in an error's message

_ARITHMETIC = {
    **{name: name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "xor")},
    "lshift": "shl",
    "rshift": "shr",
    "and": "bitand",
    "or": "bitor",
}
_UFUNCS = {
    **{name: name for name in ("add", "sqrt", "exp", "log", "log2")},
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
}
_UNARY = ("neg", "invert", "abs", "floor", "ceil")


class SymbolicNumber(TracedValue):
    """Stands in for a bool, an int or a float that depends on the arguments.

    It derives from no number type, or C code would read its value without leaving a guard.
    """

    def __init__(self, expr: Expr) -> None:
        self._expr = expr
        self._owner = current()
        self._type = type(self._owner.hint(expr))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._type  # for the user's isinstance(n, int)

    def take_name(self, name: str, recorder: TraceRecorder, weak: bool) -> None:
        if self._owner is recorder:
            recorder.label(self._expr, name, weak)

    def __bool__(self) -> bool:
        expr = unwrap(self)
        current().read_names()
        test = expr if self._type is bool else algebra.build("ne", expr, 0)
        # PyTorch's definitions have shortcuts for empty tensors, which a port has no use for.
        is_zero = isinstance(test, Call) and test.op in ("eq", "ne") and test.args[1] == 0
        is_size = is_zero and _is_product_of_sizes(test.args[0])  # type: ignore[union-attr]
        is_shortcut = is_size and current().trace_state.definitions
        return current().decide(test, "assumption" if is_shortcut else "branch")

    def __index__(self) -> int:
        return operator.index(pinned(self))

    def __int__(self) -> int:
        return int(pinned(self))

    def __float__(self) -> float:
        return float(pinned(self))

    def __array__(self, dtype: Any = None, copy: object = None) -> np.ndarray:
        return np.array(pinned(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and ufunc.__name__ in _UFUNCS and all(map(is_numeric, args)):
            return compute(_UFUNCS[ufunc.__name__], *args)
        return getattr(ufunc, method)(*(pinned(a) if is_scalar(a) else a for a in args), **kwargs)

    def __hash__(self) -> int:
        members = _literal_members()
        if members is None:
            return hash(pinned(self))
        # The set goes on to compare with the member that has this hash.
        return hash(members[0] if self._is_among(members) else None)

    def __eq__(self, other: Any) -> Any:
        members = _literal_members()
        return _equal(self, other) if members is None else self._is_among(members)

    def _is_among(self, members: list[int]) -> bool:
        """Decide a whole `in` at once. A test for each member would fork the trace for each."""
        tests = (algebra.build("eq", unwrap(self), member) for member in members)
        return bool(wrap(functools.reduce(functools.partial(call, "or"), tests)))

    def __format__(self, spec: str) -> str:
        # Text that is raised, printed or logged steers nothing. Other text may be a key.
        if not user_code.is_in_message():
            return format(pinned(self), spec)
        current().quoted.append(unwrap(self))
        return f"{QUOTE}{len(current().quoted) - 1}{QUOTE}"

    def __repr__(self) -> str:
        return format(self)

    def __pos__(self) -> "SymbolicNumber":
        return self

    def __trunc__(self) -> Any:
        return self if self._type is int else compute("int", self)

    def __round__(self, digits: int | None = None) -> Any:
        return compute("round", self, *([] if digits is None else [digits]))

    def __divmod__(self, other: Any) -> Any:
        return compute("floordiv", self, other), compute("mod", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return compute("floordiv", other, self), compute("mod", other, self)

    def __deepcopy__(self, memo: object) -> "SymbolicNumber":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._type, name):
            raise AttributeError(f"{self._type.__name__!r} object has no attribute {name!r}")
        return getattr(pinned(self), name)

    def bit_length(self) -> Any:
        return compute("bit_length", self)


class SymbolicShape(tuple[Any, ...]):
    """Stands in for torch.Size."""

    def numel(self) -> Any:
        return wrap(product(map(unwrap, self)))

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return SymbolicShape(found) if isinstance(index, slice) else found

    def __add__(self, other: Any) -> Any:
        return SymbolicShape((*self, *other))


def _is_product_of_sizes(expr: Expr) -> bool:
    if isinstance(expr, Call):
        return expr.op in ("mul", "max") and all(map(_is_product_of_sizes, expr.args))
    return isinstance(expr, Sym) and expr.name.startswith(algebra.SIZE)


def is_scalar(value: object) -> bool:
    return type(value) is SymbolicNumber


def expr_of(value: Any) -> Expr:
    """Return the expression of a number, whichever run it belongs to."""
    return value._expr if is_scalar(value) else value


def type_of(value: Any) -> type:
    """Return a value's type. That of a symbolic number is the type that it stands for."""
    return value._type if is_scalar(value) else type(value)


def wrap(expr: Expr) -> Any:
    """Return an expression as the user's code sees it: a plain number, or a stand-in."""
    return SymbolicNumber(expr) if is_symbolic(expr) else expr


def unwrap(value: Any) -> Any:
    """Return the expression of a number. Any other value is returned as it is."""
    if is_scalar(value):
        check_owner(value._owner)
        return value._expr
    if type(value).__name__ == "constexpr":
        return unwrap(value.value)
    return value.item() if isinstance(value, np.number | np.bool_) else value


def is_numeric(value: object) -> bool:
    return isinstance(unwrap(value), bool | int | float) or is_scalar(value)


def pinned(value: Any) -> Any:
    """Return a number's value in this run, and specialise the port on it."""
    current().read_names()
    return current().pin(unwrap(value))


def compute(op: str, *values: Any) -> Any:
    """Apply an operation of `static` to the user's numbers."""
    args = [unwrap(value) for value in values]
    if op in ("bitand", "bitor") and all(isinstance(value, bool) for value in values):
        return wrap(call(op.removeprefix("bit"), *args))
    result = wrap(algebra.build(op, *args))
    # No stand-in `is True`, so code that asks gets the bool itself.
    if _is_flag(result) and any(
        user_code.tests_identity(f.f_code) for f in user_code.user_frames()
    ):
        return bool(result)
    return result


def decide_flags(frame: FrameType) -> None:
    """Give a function that is about to run a real bool for each stand-in for one."""
    variables = frame.f_locals
    held = (v if type(v) is dict else _attributes(v) for v in list(variables.values()))
    for scope in (variables, *held):
        for name, value in list(scope.items()):
            if _is_flag(value) and value._owner is current():
                scope[name] = current().decide(value._expr)


def _attributes(value: object) -> dict[str, Any]:
    found = getattr(value, "__dict__", None)
    return found if type(found) is dict else {}


def _is_flag(value: Any) -> bool:
    return is_scalar(value) and value._type is bool


def _literal_members() -> list[int] | None:
    """Return the numbers of `{16, 32, 64}` or `(16, 32)`, if the code tests for one of them."""
    frame = sys._getframe(2)
    if dis.opname[frame.f_code.co_code[frame.f_lasti]] != "CONTAINS_OP":
        return None
    *_, last, test = (i for i in dis.get_instructions(frame.f_code) if i.offset <= frame.f_lasti)
    is_literal = last.opname == "LOAD_CONST" and not test.is_jump_target
    if not is_literal or not isinstance(last.argval, frozenset | tuple):
        return None
    return sorted(last.argval) if {*map(type, last.argval)} == {int} else None


def _binary(name: str, op: str, reflected: bool) -> Callable[[SymbolicNumber, Any], Any]:
    def method(self: SymbolicNumber, other: Any) -> Any:
        if is_numeric(other):
            return compute(op, other, self) if reflected else compute(op, self, other)
        if isinstance(other, TracedValue | str | None):
            return NotImplemented
        pair = (other, pinned(self)) if reflected else (pinned(self), other)
        return getattr(operator, f"__{name}__")(*pair)

    return method


for _name, _op in _ARITHMETIC.items():
    setattr(SymbolicNumber, f"__{_name}__", _binary(_name, _op, reflected=False))
    setattr(SymbolicNumber, f"__r{_name}__", _binary(_name, _op, reflected=True))
_equal = _binary("eq", "eq", reflected=False)
for _name in ("lt", "le", "gt", "ge", "ne"):
    setattr(SymbolicNumber, f"__{_name}__", _binary(_name, _name, reflected=False))
for _name in _UNARY:
    setattr(SymbolicNumber, f"__{_name}__", lambda self, op=_name: compute(op, self))
