"""Matrix products."""

from collections.abc import Sequence
from typing import Any

import torch

from max_evol.compiler.host import algebra, arrays, user_code
from max_evol.compiler.host.arrays import TensorView, read
from max_evol.compiler.host.ops import allocation, views
from max_evol.compiler.host.ops.elementwise import broadcast
from max_evol.compiler.host.ops.registry import OPS, dtype_name, op, wide
from max_evol.compiler.host.recorder import current
from max_evol.compiler.ir.host import (
    HostConstant,
    HostExpr,
    apply,
    operator,
    type_of,
)
from max_evol.compiler.ir.static import Expr


def precision_of(dtype: str) -> HostExpr | None:
    """On a GPU, JAX multiplies float32 as tf32 unless told otherwise, and PyTorch only if told."""
    exact = dtype == "float32" and torch.get_float32_matmul_precision() == "highest"
    return HostConstant("highest") if exact else None


@op("matmul", "mm", "bmm", "mv", "dot")
def matmul(input: TensorView, other: TensorView, out_dtype: Any = None) -> TensorView:
    batch = broadcast([input.shape[:-2], other.shape[:-2]])
    shape = [*batch, *input.shape[-2:-1], *(other.shape[-1:] if other.rank > 1 else ())]
    dtype = dtype_name(out_dtype, input.dtype)
    if input.rank > 1 and input.strides[-1] != 1 and wide(dtype) != dtype:
        # `x.T @ g` sums over rows. If a mesh shards those, each device's share must not be rounded.
        return allocation.to(matmul(input, other, wide(dtype)), dtype=dtype)
    widened = type_of(dtype) if dtype != input.dtype else None
    options = {"precision": precision_of(input.dtype), "preferred_element_type": widened}
    if not any(options.values()):
        return arrays.new(operator("@", read(input), read(other)), shape, dtype)
    return arrays.new(apply("jnp.matmul", read(input), read(other), **options), shape, dtype)


@op("addmm", "baddbmm")
def addmm(
    input: TensorView,
    mat1: TensorView,
    mat2: TensorView,
    out_dtype: Any = None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
) -> TensorView:
    total = matmul(mat1, mat2, wide(mat1.dtype))
    if alpha != 1:
        total = OPS["mul"](total, alpha)
    if current().decide(algebra.build("ne", beta, 0)):
        total = OPS["add"](total, input, alpha=beta)
    return allocation.to(total, dtype=dtype_name(out_dtype, mat1.dtype))


@op("linear")
def linear(input: TensorView, weight: TensorView, bias: TensorView | None = None) -> TensorView:
    columns = views.reverse(weight)
    return addmm(bias, input, columns) if bias else matmul(input, columns)


@op("outer")
def outer(input: TensorView, vec2: TensorView) -> TensorView:
    return OPS["mul"](views.unsqueeze(input, 1), vec2)


@op("einsum")
def einsum(equation: str, *operands: Any) -> TensorView:
    if not isinstance(equation, str):
        raise user_code.refuse("einsum needs its subscripts as a string")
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
    shape = [
        size for letter in result.replace("...", ".") for size in broadcast(spans.get(letter, [[]]))
    ]
    dtype = tensors[0].dtype
    value = apply(
        "jnp.einsum", HostConstant(equation), *map(read, tensors), precision=precision_of(dtype)
    )
    return arrays.new(value, shape, dtype)
