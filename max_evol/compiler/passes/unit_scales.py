"""Skips a program that would only multiply memory by 1, as a loss's backward kernel mostly does."""

import functools

from max_evol.compiler import ir
from max_evol.compiler.ir import Op, Value
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.passes.state import KernelRewrite

# Each with the type that it is widened to. A cast back to 8 bits would saturate.
_FLOATS = {"float16": "float32", "bfloat16": "float32", "float32": "float32", "float64": "float64"}


@functools.lru_cache(maxsize=64)
def skip_unit_scales(launch: Launch) -> Launch:
    """Put a kernel that only scales elements in place, by one scalar, under a test of that scalar.

    %x = load x_ptr[%0]                      if (ne %scale, 1):
    store x_ptr[%0], (mul %x, %scale)   ->     %x = load x_ptr[%0]; store x_ptr[%0], ...
    """
    if not set(launch.kernel.writes) <= set(launch.kernel.reads):
        return launch
    kernel = KernelRewrite(launch)
    body, builder, defs = kernel.body, kernel.builder, ir.defining_ops(kernel.body)
    effects = (op for op in ir.walk(body) if not op.blocks and ir.has_effect(op))
    scales = {_scale(kernel, op, defs) for op in effects}
    if len(scales) != 1 or (scale := scales.pop()) is None or defs.get(scale) not in body.ops:
        return launch
    at = body.ops.index(defs[scale]) + 1
    body.ops, rest = body.ops[:at], body.ops[at:]
    with builder.inside(body.ops), builder.when(builder.binary("ne", scale, 1.0)):
        builder.ops += rest
    return kernel.finish()


def _scale(kernel: KernelRewrite, store: Op, defs: dict[Value, Op]) -> Value | None:
    """Return the loaded scalar by which a store multiplies what its place holds, if it does."""
    if not isinstance(store, ir.Store) or (held := store.stored.dtype) not in _FLOATS:
        return None

    def origin(value: Value, *, spreads: bool = False) -> Op | None:
        """Look through what keeps each value of the array's type as it is."""
        while op := defs.get(value):
            lossless = op.fn == "cast" and op.result.dtype in (held, _FLOATS[held], "float64")
            if not (lossless or (spreads and isinstance(op, ir.Broadcast))):
                break
            value = op.args[0]
        return op

    product = origin(store.stored)
    if product is None or product.fn != "mul":
        return None
    for tile, factor in (product.args, product.args[::-1]):
        load, scalar = origin(tile), origin(factor, spreads=True)
        is_scale = isinstance(scalar, ir.Load) and not scalar.result.shape
        is_own = isinstance(load, ir.Load) and _reads_what_it_writes(kernel, load, store)
        if scalar and is_scale and is_own and scalar.result.dtype in _FLOATS:
            return scalar.result
    return None


def _reads_what_it_writes(kernel: KernelRewrite, load: ir.Load, store: ir.Store) -> bool:
    polys, conditions = kernel.indexing.polys, kernel.indexing.conditions
    if load.parameter != store.parameter or load.offset.shape != store.offset.shape:
        return False
    if polys[load.offset] != polys[store.offset]:
        return False
    if load.mask is None or load.mask == store.mask:
        return True
    parts = conditions[load.mask]
    return store.mask is not None and None not in parts and {*parts} <= {*conditions[store.mask]}
