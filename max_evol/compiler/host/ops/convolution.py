"""Convolutions and their gradients."""

from collections.abc import Sequence
from typing import Any

from max_evol.compiler.host import algebra, arrays, user_code
from max_evol.compiler.host.arrays import TensorView, read
from max_evol.compiler.host.ops import allocation, views
from max_evol.compiler.host.ops.matmul import precision_of
from max_evol.compiler.host.ops.registry import OPS, int_arguments, op, wide
from max_evol.compiler.ir.host import (
    HostExpr,
    apply,
    tuple_of,
    type_of,
)
from max_evol.compiler.ir.static import Expr, call, product


def _per_axis(count: int, *options: Any) -> list[list[Any]]:
    return [(int_arguments([given]) * count)[:count] for given in options]


@op("conv1d", "conv2d", "conv3d")
def convolution(
    input: TensorView,
    weight: TensorView,
    bias: TensorView | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Expr = 1,
) -> TensorView:
    if isinstance(padding, str) or input.rank != weight.rank:
        raise user_code.refuse("a convolution needs a batch dimension, and its padding as numbers")
    count = input.rank - 2
    steps, pads, gaps = _per_axis(count, stride, padding, dilation)
    shape = [input.shape[0], weight.shape[0]]
    for size, taps, step, pad, gap in zip(
        input.shape[2:], weight.shape[2:], steps, pads, gaps, strict=True
    ):
        room = call(
            "sub", call("add", size, product([2, pad])), product([gap, call("sub", taps, 1)])
        )
        shape.append(algebra.build("cdiv", algebra.tidy(room), step))
    summed = wide(input.dtype) if bias else input.dtype  # to round once, after the bias
    value = apply(
        "lax.conv_general_dilated",
        read(input),
        read(weight),
        tuple_of(steps),
        tuple_of(tuple_of([pad, pad]) for pad in pads),
        rhs_dilation=tuple_of(gaps),
        feature_group_count=groups,
        precision=precision_of(input.dtype),
        preferred_element_type=type_of(summed) if summed != input.dtype else None,
    )
    result = arrays.new(value, shape, summed)
    if not bias:
        return result
    biased = OPS["add"](result, views.reshape(bias, [-1, *[1] * count]))
    return allocation.to(biased, dtype=input.dtype)


@op("convolution")
def aten_convolution(
    input: TensorView,
    weight: TensorView,
    bias: TensorView | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Expr,
) -> TensorView:
    """The same in ATen's spelling, which the modules of `torch.compile` use."""
    if transposed:
        raise user_code.refuse("a transposed convolution is not supported")
    return convolution(input, weight, bias, stride, padding, dilation, groups)


@op("convolution_backward")
def convolution_backward(
    grad: TensorView,
    input: TensorView,
    weight: TensorView,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Expr,
    output_mask: Sequence[bool],
) -> tuple[TensorView | None, ...]:
    """Give a convolution's gradients. `torch.nn.grad.conv2d_input` and its like call it.

    They are written out, since `jax.vjp` would sum them over the devices of a `shard_map`.
    """
    if transposed:
        raise user_code.refuse("the gradient of a transposed convolution is not supported")
    steps, pads, gaps = _per_axis(input.rank - 2, stride, padding, dilation)
    spatial, precision = range(2, grad.rank), precision_of(input.dtype)
    overhangs = []  # how far the taps reach, the padding, and what the gradient's span leaves over
    for d, step, pad, gap in zip(spatial, steps, pads, gaps, strict=True):
        span = call("add", product([step, call("sub", grad.shape[d], 1)]), 1)
        rest = call("add", call("sub", input.shape[d], span), pad)
        overhangs.append((product([gap, call("sub", weight.shape[d], 1)]), pad, rest))

    def convolved(pair: Any, strides: list[Expr], padding: Any, **options: Any) -> HostExpr:
        sides = tuple_of(tuple_of(map(algebra.tidy, each)) for each in padding)
        arguments: list[HostExpr] = [*map(read, pair), tuple_of(strides), sides]
        return apply("lax.conv_general_dilated", *arguments, **options, precision=precision)

    def of_input() -> TensorView:
        by_group = views.transpose(views.unflatten(weight, 0, [groups, -1]), 1, 2)
        value = convolved(
            (grad, OPS["flip"](views.flatten(by_group, 0, 1), [*spatial])),
            [1] * len(spatial),
            [(call("sub", reach, pad), rest) for reach, pad, rest in overhangs],
            lhs_dilation=tuple_of(steps),
            rhs_dilation=tuple_of(gaps),
            feature_group_count=groups,
        )
        return arrays.new(value, input.shape, input.dtype)

    def of_weight() -> TensorView:
        value = convolved(
            [views.transpose(each, 0, 1) for each in (input, grad)],
            gaps,
            [(pad, call("sub", reach, rest)) for reach, pad, rest in overhangs],
            rhs_dilation=tuple_of(steps),
            batch_group_count=groups,
        )
        return arrays.new(apply("jnp.swapaxes", value, 0, 1), weight.shape, weight.dtype)

    makers = of_input, of_weight, lambda: OPS["sum"](grad, [0, *spatial])
    return tuple(make() if asked else None for make, asked in zip(makers, output_mask, strict=True))
