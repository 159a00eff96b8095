"""Rules that make, reshape, reduce and multiply tiles."""

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl

from max_evol.tools.compiler import dtypes, static
from max_evol.tools.compiler.frontend import arithmetic, pointers
from max_evol.tools.compiler.frontend.arithmetic import binary, broadcast, cast
from max_evol.tools.compiler.frontend.builder import Builder
from max_evol.tools.compiler.frontend.registry import (
    RULES,
    dtype_name,
    rule,
    shape_from,
    unpacked,
)
from max_evol.tools.compiler.frontend.values import (
    Operand,
    Pointer,
    Static,
    UnsupportedError,
    shape_of,
)
from max_evol.tools.compiler.ir import Block, Op, Shape, Value, grid_size


@rule("program_id")
def _program_id(b: Builder, axis: Any) -> Value:
    return b.op("program_id", [], "int32", (), axis=b.specialise(axis))


@rule("num_programs")
def _num_programs(b: Builder, axis: Any) -> Static:
    return Static(grid_size(b.specialise(axis)), "int32")


@rule("arange")
def arange(b: Builder, start: Any, end: Any) -> Operand:
    first = b.static(start).expr
    lanes = b.op("arange", [], "int32", (static.call("sub", b.static(end).expr, first),))
    return binary(b, "add", start, lanes)


@rule("full")
def _full(b: Builder, shape: Any, value: Operand, dtype: Any) -> Operand:
    return broadcast(b, cast(b, value, dtype_name(dtype)), shape_from(b, shape))


@rule("zeros")
def _zeros(b: Builder, shape: Any, dtype: Any) -> Operand:
    return _full(b, shape, 0, dtype)


def _layout_rule(*names: str) -> Callable[[Callable[..., Operand]], Callable[..., Any]]:
    """Registers a rule that also applies to a tile of pointers, through its offsets."""

    def register(function: Callable[..., Operand]) -> Callable[..., Any]:
        def build(b: Builder, input: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(input, Pointer):
                return pointers.moved(b, input, lambda x: function(b, x, *args, **kwargs))
            return function(b, input, *args, **kwargs)

        return rule(*names)(build)

    return register


@_layout_rule("broadcast_to")
def _broadcast_to(b: Builder, x: Operand, *sizes: Any, shape: Any = None) -> Operand:
    return broadcast(b, x, shape_from(b, shape or unpacked(sizes)))


@rule("broadcast")
def _broadcast(b: Builder, input: Operand, other: Operand) -> tuple[Operand, Operand]:
    shape = b.broadcast_shapes(shape_of(input), shape_of(other))
    return broadcast(b, input, shape), broadcast(b, other, shape)


@_layout_rule("expand_dims")
def expand_dims(b: Builder, x: Operand, axis: Any) -> Operand:
    axes = b.specialise(unpacked((axis,)))
    return arithmetic.expand(b, x, [a % (len(shape_of(x)) + len(axes)) for a in axes])


@_layout_rule("reshape", "view", "item")
def _reshape(
    b: Builder, x: Operand, *sizes: Any, shape: Any = None, can_reorder: bool = False
) -> Operand:
    return b.op("reshape", [x], b.dtype(x), shape_from(b, shape or unpacked(sizes)))


@_layout_rule("trans", "permute")
def transpose(b: Builder, x: Operand, *axes: Any, dims: Any = None) -> Operand:
    rank = len(shape_of(x))
    order = b.specialise(dims or unpacked(axes)) or (*range(rank - 2), rank - 1, rank - 2)
    shape = tuple(shape_of(x)[axis] for axis in order)
    return b.op("transpose", [x], b.dtype(x), shape, order=list(order))


@rule("join")
def _join(builder: Builder, a: Operand, b: Operand) -> Value:
    a, b = _broadcast(builder, a, b)
    if not shape_of(a):
        first = binary(builder, "eq", arange(builder, 0, 2), 0)
        return builder.value(arithmetic.select(builder, first, a, b))
    return builder.op("join", [a, b], builder.dtype(a), (*shape_of(a), 2))


@rule("split")
def _split(b: Builder, a: Value) -> tuple[Value, ...]:
    results = [b.new(a.dtype, a.shape[:-1]) for _ in range(2)]
    b.append(Op("split", [a], results))
    return tuple(results)


@rule("cat")
def _cat(b: Builder, input: Value, other: Value, can_reorder: bool = False) -> Value:
    pairs = transpose(b, _join(b, input, other))
    return b.op("reshape", [pairs], input.dtype, (static.call("mul", 2, input.shape[0]),))


@rule("flip")
def _flip(b: Builder, x: Value, dim: Any = None) -> Value:
    return b.op("flip", [x], x.dtype, x.shape, axis=_axis(b, x, -1 if dim is None else dim))


@rule("gather")
def _gather(b: Builder, src: Value, index: Value, axis: Any) -> Value:
    return b.op("gather", [src, index], src.dtype, index.shape, axis=_axis(b, src, axis))


def _axis(b: Builder, x: Operand, axis: Any) -> int | None:
    return None if axis is None else b.specialise(axis) % len(shape_of(x))


def _reduced(shape: Shape, axis: int | None, keep: bool) -> Shape:
    sizes = [(size, axis in (None, i)) for i, size in enumerate(shape)]
    return tuple(1 if gone else size for size, gone in sizes if keep or not gone)


def _reduce(
    b: Builder, op: str, x: Operand, axis: Any, keep: bool, dtype: str | None = None
) -> Operand:
    if not shape_of(x):
        return x
    axis = _axis(b, x, axis)
    shape = _reduced(shape_of(x), axis, keep)
    return b.op("reduce", [x], dtype or b.dtype(x), shape, op=op, axis=axis, keep=keep)


def _summed(b: Builder, x: Operand, dtype: Any) -> Operand:
    own = b.dtype(x)
    if dtype is not None:
        return cast(b, x, dtype_name(dtype))
    if dtypes.is_float(own) or dtypes.BITS[own] >= 32:
        return x
    return cast(b, x, "int32" if dtypes.is_signed(own) else "uint32")


def _not_bfloat16(b: Builder, x: Operand) -> Operand:
    return cast(b, x, "float32") if b.dtype(x) == "bfloat16" else x


@rule("sum")
def _sum(
    b: Builder, input: Operand, axis: Any = None, keep_dims: bool = False, dtype: Any = None
) -> Operand:
    return _reduce(b, "sum", _summed(b, input, dtype), axis, keep_dims)


def _extreme(
    op: str,
    b: Builder,
    input: Operand,
    axis: Any = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Operand | tuple[Operand, Operand]:
    x = _not_bfloat16(b, input)
    if return_indices:
        flat = x if axis is not None else _reshape(b, x, b.constexpr(static.product(shape_of(x))))
        index = _reduce(b, f"arg{op}", flat, axis or 0, keep_dims, "int32")
        return _reduce(b, op, x, axis, keep_dims), index
    if dtypes.BITS[b.dtype(x)] < 32:
        x = cast(b, x, "float32" if dtypes.is_float(b.dtype(x)) else "int32")
    return _reduce(b, op, x, axis, keep_dims)


RULES.update(max=functools.partial(_extreme, "max"), min=functools.partial(_extreme, "min"))


@rule("histogram")
def _histogram(b: Builder, input: Operand, num_bins: Any, mask: Operand | None = None) -> Operand:
    """Compares each value with each bin, so that a value outside them all counts nowhere."""
    bins = arithmetic.expand(b, arange(b, 0, num_bins), [0])
    hits = binary(b, "eq", arithmetic.expand(b, cast(b, input, "int32"), [1]), bins)
    if mask is not None:
        hits = binary(
            b, "and", hits, arithmetic.expand(b, broadcast(b, mask, shape_of(input)), [1])
        )
    return _sum(b, cast(b, hits, "int32"), 0)


@rule("cumsum")
def _cumsum(
    b: Builder, input: Operand, axis: Any = 0, reverse: bool = False, dtype: Any = None
) -> Value:
    x = _summed(b, _not_bfloat16(b, input), dtype)
    return b.op("cumsum", [x], b.dtype(x), shape_of(x), axis=_axis(b, x, axis), reverse=reverse)


def _combine(b: Builder, kind: str, input: Any, shape: Shape, function: Any, **attrs: Any) -> Any:
    """A reduction or scan with the user's own combining function, as a block over scalars."""
    tiles: tuple[Value, ...] = unpacked((input,))
    block = Block([b.new(tile.dtype, ()) for tile in tiles * 2])
    with b.inside(block):
        block.yields = [b.value(y) for y in unpacked((function(*block.params),))]
    results = [b.new(tile.dtype, shape) for tile in tiles]
    b.append(Op(kind, list(tiles), results, attrs=attrs, blocks=[block]))
    return tuple(results) if isinstance(input, tuple) else results[0]


@rule("reduce")
def _fold(b: Builder, input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False) -> Any:
    shape = unpacked((input,))[0].shape
    if axis is None:
        count = b.constexpr(static.product(shape))
        flat = tuple(_reshape(b, tile, count) for tile in unpacked((input,)))
        results, axes = _fold(b, flat, 0, combine_fn), list(range(len(shape)))
    else:
        axes = [b.specialise(axis) % len(shape)]
        reduced = _reduced(shape, axes[0], False)
        results = _combine(b, "fold", unpacked((input,)), reduced, combine_fn, axis=axes[0])
    results = tuple(arithmetic.expand(b, result, axes * keep_dims) for result in results)
    return results if isinstance(input, tuple) else results[0]


@rule("associative_scan")
def _scan(b: Builder, input: Any, axis: Any, combine_fn: Any, reverse: bool = False) -> Any:
    first = unpacked((input,))[0]
    return _combine(
        b, "scan", input, first.shape, combine_fn, axis=_axis(b, first, axis), reverse=reverse
    )


@rule("dot")
def _dot(
    b: Builder,
    input: Value,
    other: Value,
    acc: Operand | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: Any = None,
    out_dtype: Any = tl.float32,
) -> Operand:
    if len(input.shape) != len(other.shape):
        raise UnsupportedError("`tl.dot` of tiles with different ranks")
    b.broadcast_shapes(input.shape[-1:], other.shape[-2:-1])
    dtype = {"int8": "int32", "float64": "float64"}.get(input.dtype, "float32")
    tf32 = input_precision == "tf32" or (input_precision is None and allow_tf32 is not False)
    precision = "tf32" if tf32 and input.dtype == "float32" else "full"
    shape = (*input.shape[:-1], other.shape[-1])
    result: Operand = b.op("dot", [input, other], dtype, shape, precision=precision)
    if input.dtype not in ("int8", "bfloat16", "float32", "float64"):
        result = cast(b, result, dtype_name(out_dtype))
    return result if acc is None else binary(b, "add", acc, result)
