"""The rule that multiplies tiles."""

from typing import Any

import triton.language as tl

from max_evol.compiler import ir
from max_evol.compiler.frontend.arithmetic import binary, cast
from max_evol.compiler.frontend.builder import KernelBuilder
from max_evol.compiler.frontend.registry import dtype_name, rule
from max_evol.compiler.frontend.values import Operand, UnsupportedError
from max_evol.compiler.ir import Value


@rule("dot")
def _dot(
    b: KernelBuilder,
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
    op = ir.Dot([input, other], precision="full")
    if input.dtype == "float32" and (tf32 or input_precision in ("tf32x3", "bf16x3")):
        op.precision = "tf32" if tf32 else "split"
    shape = (*input.shape[:-1], other.shape[-1])
    result: Operand = b.add(op, dtype, shape)
    if input.dtype not in ("int8", "bfloat16", "float32", "float64"):
        result = cast(b, result, dtype_name(out_dtype))
    return result if acc is None else binary(b, "add", acc, result)
