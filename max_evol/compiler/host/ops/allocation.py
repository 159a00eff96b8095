"""Operations that make a new tensor: factories, copies and casts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from max_evol.capture.cuda_shim import goes_to_host
from max_evol.compiler.host import algebra, arrays, user_code
from max_evol.compiler.host.addresses import AddressTable, DataPointer
from max_evol.compiler.host.arrays import TensorView, read, read_as, shape_of
from max_evol.compiler.host.ops import views
from max_evol.compiler.host.ops.registry import (
    OPS,
    default_float,
    dtype_name,
    int_arguments,
    op,
    promoted,
    static_number,
    without_gradient,
)
from max_evol.compiler.host.recorder import current
from max_evol.compiler.host.statements import is_symbolic
from max_evol.compiler.ir import dtypes
from max_evol.compiler.ir.host import (
    Allocate,
    AllocationKind,
    BroadcastView,
    HostExpr,
    ReshapeView,
    apply,
    list_of,
    operator,
    tuple_of,
    type_of,
)
from max_evol.compiler.ir.static import Expr, call, product

_CASTS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "char": "int8",
    "byte": "uint8",
    "bool": "bool",
}


def filled(kind: AllocationKind, shape: Sequence[Expr], dtype: str, *fill: Any) -> TensorView:
    """Allocate a dense tensor, and record whether it is unwritten or holds one constant."""
    values = [read(value) if isinstance(value, TensorView) else value for value in fill]
    result = arrays.new(Allocate(kind, shape_of(shape), dtype, *values), shape, dtype)
    result.storage.fresh = kind == "empty"
    constant = values[0] if values else {"zeros": 0, "ones": 1}.get(kind)
    result.storage.fill = constant if isinstance(constant, int | float) else None
    return result


def layout(view: TensorView) -> list[int]:
    """Return the view's axes from the slowest in memory to the fastest."""
    strides = [current().hint(stride) for stride in view.strides]
    if view.is_dense or 0 in strides:
        return list(range(view.rank))
    # At equal strides, sizes of 1 would order the axes by chance: count the factors too.
    depth = [max(map(len, dict(algebra.poly(stride).terms))) for stride in view.strides]
    return sorted(range(view.rank), key=lambda at: (-strides[at], -depth[at]))


def laid_out(model: TensorView, make: Callable[[list[int]], TensorView]) -> TensorView:
    """Return a new tensor in `model`'s order in memory, as PyTorch does: a kernel may rely on it.

    `make` is given that order, and returns the dense tensor.
    """
    order = layout(model)
    return views.permute(make(order), [order.index(at) for at in range(model.rank)])


def like(model: TensorView, value: HostExpr, dtype: str) -> TensorView:
    """Return `value` as a new tensor with `model`'s shape and order in memory."""

    def make(order: list[int]) -> TensorView:
        return arrays.new(views.transposed(value, order), [model.shape[at] for at in order], dtype)

    return laid_out(model, make)


def _factory(kind: AllocationKind, *sizes: Any, size: Any = None, dtype: Any = None) -> TensorView:
    shape = int_arguments(sizes if size is None else [size])
    return filled(kind, shape, dtype_name(dtype, default_float()))


def _new(
    kind: AllocationKind, input: TensorView, *sizes: Any, size: Any = None, dtype: Any = None
) -> TensorView:
    return _factory(kind, *sizes, size=size, dtype=dtype_name(dtype, input.dtype))


def _like(
    kind: AllocationKind,
    input: TensorView,
    *fill: Any,
    dtype: Any = None,
    memory_format: Any = None,
) -> TensorView:
    views.check_format(memory_format)
    name = dtype_name(dtype, input.dtype)
    if memory_format is torch.contiguous_format:
        return filled(kind, input.shape, name, *fill)
    return laid_out(input, lambda order: filled(kind, [input.shape[i] for i in order], name, *fill))


_kind: AllocationKind
for _kind in ("empty", "zeros", "ones"):
    op(_kind, factory=True)(functools.partial(_factory, _kind))
    op(f"new_{_kind}", factory=True)(functools.partial(_new, _kind))
    op(f"{_kind}_like", factory=True)(functools.partial(_like, _kind))


@op("full", factory=True)
def full(size: Any, fill_value: Any, *, dtype: Any = None) -> TensorView:
    return filled(
        "full", int_arguments([size]), dtype_name(dtype or promoted(fill_value)), fill_value
    )


@op("new_full", factory=True)
def new_full(input: TensorView, size: Any, fill_value: Any, *, dtype: Any = None) -> TensorView:
    return full(size, fill_value, dtype=dtype or input.dtype)


@op("full_like", factory=True)
def full_like(
    input: TensorView, fill_value: Any, *, dtype: Any = None, memory_format: Any = None
) -> TensorView:
    return _like("full", input, fill_value, dtype=dtype, memory_format=memory_format)


@op("fill")
def fill(input: TensorView, value: Any) -> TensorView:
    return filled("full", input.shape, input.dtype, value)


@op("zero")
def zero(input: TensorView) -> TensorView:
    return filled("zeros", input.shape, input.dtype)


@op("empty_strided", factory=True)
def empty_strided(size: Any, stride: Any, *, dtype: Any = None) -> TensorView:
    name = dtype_name(dtype, default_float())
    if algebra.all_same(stride, algebra.dense_strides(size)):
        return filled("empty", size, name)
    reach: Expr = 1
    for count, step in zip(size, stride, strict=True):
        reach = call("add", reach, product([call("sub", count, 1), step]))
    return views.as_strided(filled("empty", [algebra.tidy(reach)], name), size, stride)


@op("arange", factory=True)
def arange(
    *bounds: Any, start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None
) -> TensorView:
    given = list(bounds) if end is not None or len(bounds) > 1 else [start, *bounds]
    start, end, step = map(static_number, [*given, *(start, end, step)[len(given) :]])
    natural = promoted(start, end, step)
    span = call("sub", end, start)
    if dtypes.is_float(natural):
        count = call("ceil", call("truediv", span, step))
        value: HostExpr | None = operator(
            "+", start, operator("*", step, apply("np.arange", count))
        )
    else:
        rising = current().decide(algebra.build("gt", step, 0))
        pair = (span, step) if rising else (call("neg", span), call("neg", step))
        count = algebra.build("max", algebra.build("cdiv", *pair), 0)
        value = None
    name = dtype_name(dtype, natural)
    if value:
        return arrays.new(apply("jnp.asarray", value, type_of(name)), [count], name)
    shown = [start, end, step] if step != 1 else [start, end] if start != 0 else [end]
    counted = natural if dtypes.is_float(name) else name
    # `interpolate` splits a position into an index and a fraction. XLA may compute it apart for
    # each, with other rounding, and be off by a whole element. NumPy computes it once.
    library = "np" if current().trace_state.definitions else "jnp"
    value = apply(f"{library}.arange", *shown, dtype=type_of(counted))
    return arrays.new(arrays.cast(value, counted, name), [count], name)


@op("linspace", factory=True)
def linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None) -> TensorView:
    start, end, steps = map(static_number, (start, end, steps))
    name = dtype_name(dtype, default_float())
    if not dtypes.is_float(name):
        raise user_code.refuse("linspace of integers is not supported: use `arange`")
    value = apply("jnp.asarray", apply("np.linspace", start, end, steps), type_of(name))
    return arrays.new(value, [steps], name)


@op("eye", factory=True)
def eye(n: Expr, m: Expr | None = None, *, dtype: Any = None) -> TensorView:
    name, shape = dtype_name(dtype, default_float()), int_arguments([n, n if m is None else m])
    return arrays.new(apply("jnp.eye", *shape, dtype=type_of(name)), shape, name)


@op("as_tensor", "asarray", factory=True)
def as_tensor(data: Any, dtype: Any = None) -> TensorView:
    return (
        to(data, dtype) if isinstance(data, TensorView) and not data.item else tensor(data, dtype)
    )


@op("scalar_tensor", factory=True)
def scalar_tensor(data: Any, *, dtype: Any = None) -> TensorView:
    return tensor(data, dtype or default_float())


@op("tensor", factory=True)
def tensor(data: Any, dtype: Any = None) -> Any:
    is_table = isinstance(data, list | tuple) and {*map(type, data)} == {DataPointer}
    if is_table and (name := dtype_name(dtype, "int64")) in ("int64", "uint64"):
        return AddressTable(data, name)
    if isinstance(data, TensorView) and not data.item:
        return clone(OPS["detach"](to(data, dtype)))
    if hasattr(data, "tolist"):
        data, dtype = data.tolist(), dtype or data.dtype.name
    shape, numbers = [], [data]
    while numbers and isinstance(numbers[0], list | tuple | range):
        shape.append(len(numbers[0]))
        numbers = [item for row in numbers for item in row]
    numbers = [int(n) if isinstance(n, DataPointer) else n for n in numbers]  # which refuses
    kinds = {type(n) if isinstance(n, int | float) else id(n): n for n in numbers}
    name = dtype_name(dtype or (promoted(*kinds.values()) if numbers else default_float()))
    return arrays.new(apply("jnp.array", _nested(data), type_of(name)), shape, name)


@op("new_tensor")
def new_tensor(input: TensorView, data: Any, dtype: Any = None) -> TensorView:
    return tensor(data, dtype or input.dtype)


@op("clone")
def clone(input: TensorView, memory_format: Any = None) -> TensorView:
    views.check_format(memory_format)
    if memory_format is torch.contiguous_format:
        return arrays.new(read(input), input.shape, input.dtype)
    return _converted(input, input.dtype)


@op("to")
def to(
    input: TensorView,
    *targets: Any,
    dtype: Any = None,
    copy: bool = False,
    memory_format: Any = None,
) -> TensorView:
    views.check_format(memory_format)
    for target in targets:
        if isinstance(target, TensorView):
            dtype = target.dtype
        elif isinstance(target, torch.dtype | type) or target in dtypes.BITS:
            dtype = target
    copy = copy or [flag for flag in targets if isinstance(flag, bool)][1:] == [True]
    name = dtype_name(dtype, input.dtype)
    to_host = goes_to_host(targets)
    on_host = input.storage.on_host if to_host is None else to_host
    copy = copy or on_host != input.storage.on_host
    result = input if name == input.dtype and not copy else _converted(input, name)
    result.storage.on_host = on_host
    return views.contiguous(result) if memory_format is torch.contiguous_format else result


@op("type")
def to_type(input: TensorView, dtype: Any = None, non_blocking: bool = False) -> TensorView:
    if not isinstance(dtype, torch.dtype):
        raise user_code.refuse("Tensor.type is supported only with a dtype, such as torch.float32")
    return to(input, dtype)


op("type_as")(lambda input, other: to(input, other))

for _method, _dtype in _CASTS.items():
    OPS[_method] = functools.partial(to, dtype=_dtype)


@op("copy")
def copy(input: TensorView, src: Any, non_blocking: bool = False) -> TensorView:
    if not isinstance(src, TensorView):
        return fill(input, src)
    return arrays.new(broadcast_value(src, input.shape, input.dtype), input.shape, input.dtype)


def store(target: TensorView, source: TensorView) -> None:
    """Write `source` into `target`, cast and broadcast as `copy_` does."""
    arrays.write(target, broadcast_value(source, target.shape, target.dtype))
    if target.base is target and target.dtype == target.root.dtype == source.dtype:
        target.storage.fill = source.storage.fill


def broadcast_value(source: TensorView, shape: Sequence[Expr], dtype: str) -> HostExpr:
    """Return a tensor's value, cast to `dtype` and broadcast to `shape`."""
    value = read_as(source, dtype)
    if algebra.all_same(source.shape, shape):
        return value
    if source.rank > len(shape):
        value = ReshapeView(value, (tuple_of(source.shape[source.rank - len(shape) :]),))
    return BroadcastView(value, shape_of(shape))


def _converted(input: TensorView, dtype: str) -> TensorView:
    result = like(input, read_as(input, dtype), dtype)
    result.requires_grad = input.requires_grad and dtypes.is_float(dtype)
    if input.base is input and dtype in (input.dtype, "int32", "int64"):
        result.storage.origin = input.storage.origin
    return result


def _nested(data: Any) -> HostExpr:
    if isinstance(data, list | tuple | range):
        return list_of(map(_nested, data))
    if isinstance(data, TensorView):
        return without_gradient(read(data), data.dtype)
    return data if isinstance(data, bool | int | float) or is_symbolic(data) else int(data)
