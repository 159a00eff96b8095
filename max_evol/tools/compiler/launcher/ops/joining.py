"""Operations that combine or rearrange whole tensors: products, joins, padding and repeats."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from max_evol.tools.compiler.launcher import algebra, arrays, frames
from max_evol.tools.compiler.launcher.arrays import View, read, read_as, type_of
from max_evol.tools.compiler.launcher.ops import allocation, views
from max_evol.tools.compiler.launcher.ops.elementwise import broadcast
from max_evol.tools.compiler.launcher.ops.registry import (
    OPS,
    axes,
    axis,
    dtype_name,
    op,
    promoted,
    spread,
    static_number,
    wide,
)
from max_evol.tools.compiler.launcher.recorder import current
from max_evol.tools.compiler.launcher.steps import Node, apply, node, sequence, verbatim
from max_evol.tools.compiler.static import Expr, call, product


def _precision(dtype: str) -> Node | None:
    # On a GPU, JAX multiplies float32 as tf32 unless told otherwise, and PyTorch only when told.
    exact = dtype == "float32" and torch.get_float32_matmul_precision() == "highest"
    return node("'highest'") if exact else None


@op("matmul", "mm", "bmm", "mv", "dot")
def matmul(input: View, other: View, out_dtype: Any = None) -> View:
    batch = broadcast([input.shape[:-2], other.shape[:-2]])
    shape = [*batch, *input.shape[-2:-1], *(other.shape[-1:] if other.rank > 1 else ())]
    dtype = dtype_name(out_dtype, input.dtype)
    widened = type_of(dtype) if dtype != input.dtype else None
    options = {"precision": _precision(input.dtype), "preferred_element_type": widened}
    if not any(options.values()):
        return arrays.new(node("{} @ {}", read(input), read(other)), shape, dtype)
    return arrays.new(apply("jnp.matmul", read(input), read(other), **options), shape, dtype)


@op("addmm", "baddbmm")
def addmm(input: View, mat1: View, mat2: View, *, beta: Any = 1, alpha: Any = 1) -> View:
    total = matmul(mat1, mat2, wide(mat1.dtype))
    if alpha != 1:
        total = OPS["mul"](total, alpha)
    if current().decide(algebra.build("ne", beta, 0)):
        total = OPS["add"](total, input, alpha=beta)
    return allocation.to(total, dtype=mat1.dtype)


@op("linear")
def linear(input: View, weight: View, bias: View | None = None) -> View:
    columns = views.reverse(weight)
    return addmm(bias, input, columns) if bias else matmul(input, columns)


def _per_axis(count: int, *options: Any) -> list[list[Any]]:
    return [(spread([given]) * count)[:count] for given in options]


@op("conv1d", "conv2d", "conv3d")
def convolution(
    input: View,
    weight: View,
    bias: View | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Expr = 1,
) -> View:
    if isinstance(padding, str) or input.rank != weight.rank:
        raise frames.refuse("a convolution needs a batch dimension, and its padding as numbers")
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
    value = apply(
        "lax.conv_general_dilated",
        read(input),
        read(weight),
        sequence(steps),
        sequence(sequence([pad, pad]) for pad in pads),
        rhs_dilation=sequence(gaps),
        feature_group_count=groups,
        precision=_precision(input.dtype),
    )
    result = arrays.new(value, shape, input.dtype)
    return OPS["add"](result, views.reshape(bias, [-1, *[1] * count])) if bias else result


@op("convolution_backward")
def convolution_backward(
    grad: View,
    input: View,
    weight: View,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Expr,
    output_mask: Sequence[bool],
) -> tuple[View | None, ...]:
    """What `torch.nn.grad.conv2d_input` and its like call."""
    if transposed:
        raise frames.refuse("the gradient of a transposed convolution is not supported")
    steps, pads, gaps = _per_axis(input.rank - 2, stride, padding, dilation)
    function = apply(
        "functools.partial",
        node("lax.conv_general_dilated"),
        window_strides=sequence(steps),
        padding=sequence(sequence([pad, pad]) for pad in pads),
        rhs_dilation=sequence(gaps),
        feature_group_count=groups,
        precision=_precision(input.dtype),
    )
    pulled = node("jax.vjp({}, {}, {})[1]({})", function, read(input), read(weight), read(grad))
    both = current().assign(pulled)
    found = (
        arrays.new(node(f"{{}}[{at}]", both), like.shape, like.dtype) if output_mask[at] else None
        for at, like in enumerate((input, weight))
    )
    return *found, OPS["sum"](grad, [0, *range(2, grad.rank)]) if output_mask[2] else None


@op("outer")
def outer(input: View, vec2: View) -> View:
    return OPS["mul"](views.unsqueeze(input, 1), vec2)


@op("einsum")
def einsum(equation: str, *operands: Any) -> View:
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        single = sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)
        result = "..." * ("..." in terms) + "".join(single)
    spans: dict[str, list[Sequence[Expr]]] = {}
    for term, tensor in zip(terms.replace("...", ".").split(","), tensors, strict=True):
        rest = list(tensor.shape)
        for letter in term:
            count = tensor.rank - len(term) + 1 if letter == "." else 1
            spans.setdefault(letter, []).append(rest[:count])
            del rest[:count]
    shape = [size for letter in result.replace("...", ".") for size in broadcast(spans[letter])]
    dtype = tensors[0].dtype
    value = apply(
        "jnp.einsum", verbatim(repr(equation)), *map(read, tensors), precision=_precision(dtype)
    )
    return arrays.new(value, shape, dtype)


@op("cat", "concat", "concatenate")
def cat(tensors: Sequence[View], dim: Expr = 0, **numpy: Expr) -> View:
    at, dtype = axis(numpy.get("axis", dim), tensors[0].rank), promoted(*tensors)
    total = functools.reduce(lambda a, b: call("add", a, b), (t.shape[at] for t in tensors))
    parts = sequence((read_as(tensor, dtype) for tensor in tensors), "[]")
    value = apply("jnp.concatenate", parts, axis=at or None)
    return arrays.new(value, _with(tensors[0].shape, at, algebra.tidy(total)), dtype)


@op("stack")
def stack(tensors: Sequence[View], dim: Expr = 0) -> View:
    first, dtype = tensors[0], promoted(*tensors)
    at = axis(dim, first.rank + 1)
    parts = sequence((read_as(tensor, dtype) for tensor in tensors), "[]")
    shape = [*first.shape[:at], len(tensors), *first.shape[at:]]
    return arrays.new(apply("jnp.stack", parts, axis=at or None), shape, dtype)


@op("pad")
def pad(input: View, pad: Sequence[Expr], mode: str = "constant", value: Any = None) -> View:
    amounts = spread([pad])
    pairs = [*zip(amounts[::2], amounts[1::2], strict=True), *[(0, 0)] * input.rank]
    pairs = pairs[: input.rank][::-1]
    shape = [
        algebra.tidy(call("add", call("add", size, before), after))
        for size, (before, after) in zip(input.shape, pairs, strict=True)
    ]
    if mode == "constant":  # lax.pad also crops, as PyTorch does for a negative amount
        fill = apply("jnp.array", value or 0, type_of(input.dtype))
        widths = sequence((sequence([*pair, 0]) for pair in pairs), "[]")
        return arrays.new(apply("lax.pad", read(input), fill, widths), shape, input.dtype)
    name = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]
    padded = apply("jnp.pad", read(input), sequence(map(sequence, pairs)), mode=node(repr(name)))
    return arrays.new(padded, shape, input.dtype)


@op("repeat", "tile")
def repeat(input: View, *repeats: Any) -> View:
    counts = spread(repeats)
    rank = max(len(counts), input.rank)
    padded = [[*[1] * (rank - len(sizes)), *sizes] for sizes in (input.shape, counts)]
    shape = [product(pair) for pair in zip(*padded, strict=True)]
    return arrays.new(apply("jnp.tile", read(input), sequence(counts)), shape, input.dtype)


@op("repeat_interleave")
def repeat_interleave(
    input: View, repeats: Any, dim: Any = None, *, output_size: Any = None
) -> View:
    if dim is None:
        input, dim = views.flatten(input), 0
    at = axis(dim, input.rank)
    if isinstance(repeats, View) and output_size is not None:
        size = static_number(output_size)
        value = apply("jnp.repeat", read(input), read(repeats), axis=at, total_repeat_length=size)
    else:
        repeats = static_number(repeats)
        size = product([input.shape[at], repeats])
        value = apply("jnp.repeat", read(input), repeats, axis=at)
    return arrays.new(value, _with(input.shape, at, size), input.dtype)


@op("flip")
def flip(input: View, *order: Any, dims: Any = None) -> View:
    chosen = axes(spread(order if dims is None else [dims]), input.rank)
    return allocation.like(input, apply("jnp.flip", read(input), sequence(chosen)), input.dtype)


@op("roll")
def roll(input: View, shifts: Any, dims: Any = None) -> View:
    over = None if dims is None else sequence(spread([dims]))
    value = apply("jnp.roll", read(input), sequence(spread([shifts])), axis=over)
    return arrays.new(value, input.shape, input.dtype)


def _triangle(function: str, input: View, diagonal: Expr = 0) -> View:
    return arrays.new(apply(function, read(input), k=diagonal or None), input.shape, input.dtype)


op("tril")(functools.partial(_triangle, "jnp.tril"))
op("triu")(functools.partial(_triangle, "jnp.triu"))


@op("diff")
def diff(input: View, *, dim: Expr = -1, prepend: Any = None, append: Any = None) -> View:
    if prepend or append:
        input = cat([part for part in (prepend, input, append) if part], dim)
    at = axis(dim, input.rank)
    shape = _with(input.shape, at, algebra.tidy(call("sub", input.shape[at], 1)))
    return arrays.new(apply("jnp.diff", read(input), axis=at), shape, input.dtype)


@op("one_hot")
def one_hot(input: View, num_classes: Expr = -1) -> View:
    if current().hint(static_number(num_classes)) < 0:
        raise frames.refuse("one_hot needs a static size: give `num_classes`")
    value = apply("jax.nn.one_hot", read(input), num_classes, dtype=type_of("int64"))
    return arrays.new(value, [*input.shape, num_classes], "int64")


def _with(shape: Sequence[Expr], at: int, size: Expr) -> list[Expr]:
    return [*shape[:at], size, *shape[at + 1 :]]
