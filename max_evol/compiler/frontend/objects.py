"""Operators, attributes and subscripts, for each kind of thing that a kernel's names can hold."""

import ast
import functools
import operator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import triton.language as tl

from max_evol.compat.triton_runtime import language_function
from max_evol.compiler.frontend import arithmetic, pointers
from max_evol.compiler.frontend.builder import KernelBuilder
from max_evol.compiler.frontend.registry import TRITON_DTYPES
from max_evol.compiler.frontend.rules import memory, tiles
from max_evol.compiler.frontend.values import (
    BlockPointer,
    Pointer,
    Static,
    UnsupportedError,
    is_operand,
    shape_of,
)
from max_evol.compiler.ir import COMPARISONS, Value, static

# Each row is (the IR's operation, Python's own for things that are not numbers).
OPERATORS: dict[type[ast.AST], tuple[str, Any]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("idiv", operator.floordiv),
    ast.Mod: ("rem", operator.mod),
    ast.Pow: ("pow", operator.pow),
    ast.LShift: ("shl", operator.lshift),
    ast.RShift: ("shr", operator.rshift),
    ast.BitAnd: ("and", operator.and_),
    ast.BitOr: ("or", operator.or_),
    ast.BitXor: ("xor", operator.xor),
    ast.Lt: ("lt", operator.lt),
    ast.LtE: ("le", operator.le),
    ast.Gt: ("gt", operator.gt),
    ast.GtE: ("ge", operator.ge),
    ast.Eq: ("eq", operator.eq),
    ast.NotEq: ("ne", operator.ne),
    ast.Is: ("is", operator.is_),
    ast.IsNot: ("is", operator.is_not),
}


@dataclass(frozen=True)
class Method:
    """`x.name`, which is `tl.name` with `x` as its first argument."""

    function: Any
    owner: Any


def imported(value: Any) -> Any:
    """Return a Python object from outside the kernel, without Triton's wrappers."""
    if isinstance(value, tl.constexpr):
        return imported(value.value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(imported, value))
    if isinstance(value, tuple | list | tl.tuple):
        return tuple(map(imported, value))
    return value


def apply(b: KernelBuilder, node: ast.AST, x: Any, y: Any) -> Any:
    if type(node) not in OPERATORS:
        raise UnsupportedError(f"the operator {type(node).__name__}")
    op, plain = OPERATORS[type(node)]
    if op == "is":
        return plain(*(v if None in (x, y) else b.specialise(v) for v in (x, y)))
    if is_operand(x) and is_operand(y):
        return (arithmetic.compare if op in COMPARISONS else arithmetic.binary)(b, op, x, y)
    if isinstance(y, Pointer) and op == "add":
        x, y = y, x
    if isinstance(x, Pointer) and is_operand(y) and op in ("add", "sub"):
        return memory.advance_pointer(b, x, op, y)
    if isinstance(x, Pointer) and isinstance(y, Pointer) and _comparable(x, y):
        return arithmetic.binary(b, op, x.offset, y.offset)
    if None in (x, y) and op in ("eq", "ne"):
        return plain(x, y)
    if any(isinstance(v, Value | Pointer | BlockPointer) for v in (x, y)):
        raise UnsupportedError("arithmetic on an address: Pallas refs have none")
    return plain(*(v if isinstance(v, tuple) and op == "add" else b.specialise(v) for v in (x, y)))


def _comparable(x: Pointer, y: Pointer) -> bool:
    return x.parameter == y.parameter and not (x.held or y.held or x.others or y.others)


def attribute(b: KernelBuilder, owner: Any, name: str) -> Any:
    if name == "value" and (is_operand(owner) or isinstance(owner, tl.dtype)):
        return owner
    if not isinstance(owner, Value | Static | Pointer | BlockPointer):
        return imported(getattr(owner, name))
    descriptor = isinstance(owner, BlockPointer) and not owner.offsets
    if isinstance(owner, BlockPointer):
        sizes, element = owner.block_shape, TRITON_DTYPES[owner.base.dtype]
    else:
        sizes = shape_of(owner.offset if isinstance(owner, Pointer) else owner)
        element = TRITON_DTYPES[owner.dtype]
    dtype = element if is_operand(owner) or descriptor else tl.pointer_type(element)
    shape = tuple(map(b.constexpr, sizes))
    properties = {
        "dtype": lambda: dtype,
        "shape": lambda: owner.shape if isinstance(owner, BlockPointer) and descriptor else shape,
        "block_shape": lambda: shape,
        "numel": lambda: b.constexpr(static.product(sizes)),
        "T": lambda: tiles.transpose(b, owner),
        "type": lambda: (
            SimpleNamespace(scalar=dtype, element_ty=dtype, shape=shape)
            if sizes and not isinstance(owner, BlockPointer)
            else dtype
        ),
    }
    if name in properties:
        return properties[name]()
    if isinstance(owner, BlockPointer) and name.startswith("atomic_"):
        return functools.partial(memory.update_descriptor, name, b, owner)
    if descriptor and name in ("load", "store"):
        name += "_tensor_descriptor"
    if name in ("logical_and", "logical_or"):
        return functools.partial(logical, b, name.removeprefix("logical_"), owner)
    return Method(language_function({"to": "cast"}.get(name, name)), owner)


def logical(b: KernelBuilder, op: str, x: Any, y: Any) -> Any:
    return arithmetic.binary(b, op, arithmetic.cast(b, x, "bool"), arithmetic.cast(b, y, "bool"))


def subscript(b: KernelBuilder, owner: Any, index: Any) -> Any:
    if isinstance(owner, Pointer):
        return pointers.moved(b, owner, lambda offset: subscript(b, offset, index))
    if is_operand(owner):
        items = index if isinstance(index, tuple) else (index,)
        if any(item is not None and item != slice(None) for item in items):
            raise UnsupportedError("a tile can be indexed with `None` and `:` only")
        axes = [i for i, item in enumerate(items) if item is None]
        rank = len(shape_of(owner))  # Triton lets a `:` stand for an axis that a scalar lacks
        return arithmetic.expand(b, owner, [min(axis, rank + n) for n, axis in enumerate(axes)])
    if isinstance(index, Value):
        raise UnsupportedError("indexing a tuple with a run-time value")
    return imported(owner[b.specialise(index)])
