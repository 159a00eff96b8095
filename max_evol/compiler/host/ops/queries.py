"""Questions about a tensor, and calls that mean nothing to a port."""

from typing import Any

import torch

from max_evol.compiler.host import arrays, constant_folding, keywords, user_code
from max_evol.compiler.host.addresses import DataPointer
from max_evol.compiler.host.arrays import TensorView
from max_evol.compiler.host.ops import allocation, indexing, views
from max_evol.compiler.host.ops.registry import (
    OPS,
    PROPERTIES,
    axis,
    is_differentiated,
    op,
    promoted,
    without_gradient,
)
from max_evol.compiler.host.recorder import current
from max_evol.compiler.host.scalars import SymbolicShape, unwrap
from max_evol.compiler.ir import dtypes
from max_evol.compiler.ir.host import Assign, apply
from max_evol.compiler.ir.static import Expr, product

_CUDA = torch.device("cuda", 0)
_DENIED = "is_cpu is_xpu is_mps is_meta is_sparse is_sparse_csr is_nested is_quantized"

PROPERTIES.update(
    shape=lambda x: SymbolicShape(x.shape),
    ndim=lambda x: x.rank,
    dtype=lambda x: getattr(torch, x.dtype),
    itemsize=lambda x: dtypes.size(x.dtype),
    nbytes=lambda x: product([x.size, dtypes.size(x.dtype)]),
    device=lambda x: _CUDA,
    layout=lambda x: torch.strided,
    is_cuda=lambda x: True,
    is_leaf=lambda x: True,
    requires_grad=lambda x: x.requires_grad,
    grad=lambda x: None,
    grad_fn=lambda x: None,
    **dict.fromkeys(_DENIED.split(), lambda x: False),
)
OPS.update(
    dim=PROPERTIES["ndim"],
    ndimension=PROPERTIES["ndim"],
    numel=lambda input: input.size,
    nelement=lambda x: x.size,
    element_size=PROPERTIES["itemsize"],
    storage_offset=lambda x: x.offset,
    get_device=lambda x: 0,
    is_floating_point=lambda input: dtypes.is_float(input.dtype),
    is_complex=lambda input: input.dtype == "complex64",
    is_conj=lambda input: False,
)


@op("detach")
def detach(input: TensorView) -> TensorView:
    if not is_differentiated(input.dtype):
        return input
    return arrays.derive(
        input,
        input.shape,
        input.strides,
        get=lambda parent: apply("lax.stop_gradient", parent),
        put=lambda parent, value: value,
    )


PROPERTIES["data"] = detach


@op("cpu")
def cpu(input: TensorView, memory_format: Any = None) -> TensorView:
    return allocation.to(input, "cpu", memory_format=memory_format)


@op("cuda")
def cuda(
    input: TensorView, device: object = None, non_blocking: bool = False, memory_format: Any = None
) -> TensorView:
    return allocation.to(input, "cuda", memory_format=memory_format)


@op("requires_grad_")
def set_requires_grad(input: TensorView, mode: bool = True) -> TensorView:
    if not mode and is_differentiated(input.dtype):
        raise user_code.refuse("`requires_grad_(False)` is not supported: use `detach`")
    return input


@op("record_stream", "resolve_conj", "retain_grad")
def unchanged(input: TensorView, *args: object, **kwargs: object) -> TensorView:
    return input


@op("equal")
def equal(input: TensorView, other: TensorView) -> TensorView:
    same = apply("jnp.array_equal", arrays.read(input), arrays.read(other))
    result = arrays.new(same, [], "bool")
    result.item = True
    return result


@op("size")
def size(input: TensorView, dim: Expr | None = None) -> Any:
    return SymbolicShape(input.shape) if dim is None else input.shape[axis(dim, input.rank)]


@op("stride")
def stride(input: TensorView, dim: Expr | None = None) -> Any:
    return input.strides if dim is None else input.strides[axis(dim, input.rank)]


OPS.update(
    data_ptr=DataPointer, result_type=lambda input, other: getattr(torch, promoted(input, other))
)


@op("item")
def item(input: TensorView) -> Any:
    """Return the number as an array of rank 0: under jax.jit its value is not known to Python."""
    if (expr := constant_folding.total(input)) is not None:
        return expr
    place = None if input.item else keywords.here()
    if (number := keywords.static_value(place)) is not None:
        return unwrap(number)
    value = without_gradient(arrays.read(views.reshape(input, [])), input.dtype)
    result = arrays.new(value, [], input.dtype)
    result.item, result.storage.counts = True, input.storage.counts
    result.read_at = frozenset([place]) if place else input.read_at
    return result


@op("tolist")
def tolist(input: TensorView) -> Any:
    if constant_folding.is_known(input):
        return constant_folding.values(input)
    if input.rank == 1 and (numbers := keywords.static_value(keywords.here())) is not None:
        return list(map(unwrap, numbers))
    return [tolist(part) for part in indexing.unbind(input)] if input.rank else item(input)


@op("__bool__")
def truth(input: TensorView) -> bool:
    if input.unless_one is not None:
        note = (
            f"The shortcut at {user_code.place()} for a cotangent of 1 is left out: jax.jit cannot"
            " take it."
        )
        current().trace_state.notes[note] = None
        return input.unless_one
    outcome = None if user_code.failure_is_caught() else user_code.passing_outcome()
    if outcome is None and constant_folding.is_known(input):
        return bool(constant_folding.number(input))
    if outcome is None:
        keywords.make_static(input.read_at)
        raise user_code.refuse(
            "this branch depends on a tensor's values, which jax.jit cannot see. "
            "Use torch.where, or pass the choice as an argument"
        )
    _leave_out_check()
    last = current().steps[-1] if current().steps else None
    is_last = (
        isinstance(last, Assign) and not input.parent and last.target == input.storage.variable
    )
    if is_last and isinstance(last, Assign) and user_code.tests_one_thing():
        current().passed.append((last, outcome))
    return outcome


def _leave_out_check() -> None:
    place = user_code.place()
    note = f"The check of a tensor's values at {place} is left out: jax.jit cannot make it."
    current().trace_state.notes[note] = None


@op("_check")
def check(cond: Any, message: object = None) -> None:
    if isinstance(cond, TensorView):
        _leave_out_check()
    else:
        current().require(cond, RuntimeError, f"the check at {user_code.place()} fails")
