"""The MLIR bindings in jaxlib, for reading what a port was lowered to."""

import functools
from typing import Any

from jax._src.interpreters import mlir
from jax._src.lib import mosaic_gpu_dialect
from jaxlib.mlir import ir
from jaxlib.triton import dialect

# The custom call that holds a kernel of Pallas's Triton back end.
TRITON_CALL = "__gpu$xla.gpu.triton"
# The same for Mosaic GPU.
MOSAIC_GPU_CALL = "mosaic_gpu_v2"


def verify_triton_ir(lowered: Any) -> None:
    """Parse the Triton IR of each kernel in a lowered module, or raise ValueError.

    Pallas hands it over unverified, and otherwise only a GPU's compiler would parse it.
    """
    for kernel in _kernels(lowered, TRITON_CALL, "ir"):
        try:
            ir.Module.parse(kernel, _context())
        except ir.MLIRError as error:
            reasons = "; ".join(each.message for each in error.error_diagnostics)
            raise ValueError(f"Triton rejects a kernel: {reasons}") from None


def shared_memory(lowered: Any) -> list[tuple[str, int]]:
    """Return each Mosaic GPU kernel's name, with the bytes of shared memory that it asks for."""

    def visit(op: ir.Operation) -> ir.WalkResult:
        if not op.name.endswith("gpu.launch"):
            return ir.WalkResult.ADVANCE
        size = op.operands[len(op.operands) - 1].owner.attributes["value"].value
        found.append((module.operation.attributes["sym_name"].value, size))
        return ir.WalkResult.INTERRUPT

    found: list[tuple[str, int]] = []
    for module in mosaic_gpu_modules(lowered):
        module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def mosaic_gpu_modules(lowered: Any) -> list[ir.Module]:
    """Parse each Mosaic GPU kernel of a lowered module."""
    context = mlir.make_ir_context()
    context.allow_unregistered_dialects = True
    # JAX renews its context after ten uses, and a new one does not know Mosaic's barriers.
    mosaic_gpu_dialect.register_dialect(context)
    return [ir.Module.parse(x, context) for x in _kernels(lowered, MOSAIC_GPU_CALL, "module")]


def _kernels(lowered: Any, call: str, field: str) -> list[bytes]:
    """Return the serialized kernel that each custom call of one kind holds."""

    def visit(op: ir.Operation) -> ir.WalkResult:
        if "call_target_name" in op.attributes and op.opview.call_target_name.value == call:
            kernels.append(op.attributes["mhlo.backend_config"][field].value_bytes)
        return ir.WalkResult.ADVANCE

    kernels: list[bytes] = []
    lowered.compiler_ir().operation.walk(visit)
    return kernels


@functools.cache
def _context() -> ir.Context:
    context = ir.Context()
    context.append_dialect_registry(mlir.upstream_dialects)
    dialect.register_dialect(context)
    context.load_all_available_dialects()
    return context
