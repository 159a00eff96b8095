"""Writes the launch of a kernel that is lowered by lane."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from max_evol.compiler.backends.mosaic_gpu.lanes.defaults import elements_per_thread
from max_evol.compiler.backends.mosaic_gpu.lanes.kernel import in_order, write_lane_kernel
from max_evol.compiler.backends.mosaic_gpu.lanes.passes import run_lane_passes
from max_evol.compiler.backends.mosaic_gpu.lanes.state import LaneKernel, LaneOptions, OperandBuffer
from max_evol.compiler.backends.mosaic_gpu.launch import refilled
from max_evol.compiler.emit.launch import LaunchWriter
from max_evol.compiler.emit.module import ModuleWriter
from max_evol.compiler.ir import dtypes, static
from max_evol.compiler.ir.program import Launch, TensorArg
from max_evol.compiler.ir.static import Number
from max_evol.compiler.passes.runner import PassRunner
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.syntax import call

# Buffers may take this much shared memory, and leave the rest to what passes through it.
BUFFER_BYTES = 160 << 10


@functools.lru_cache(maxsize=256)
def lowered_by_lane(launch: Launch, options: LaneOptions) -> LaneKernel:
    try:
        return run_lane_passes(launch, options, PassRunner(launch))
    except RecursionError:
        raise RefusedError("the kernel is too long for the Mosaic GPU target") from None


def fitting(launch: Launch, values: Mapping[str, Number]) -> LaneOptions:
    """Return a schedule's options, without buffers if they would not fit in a traced call."""
    options = LaneOptions.of(values, launch.prefix)
    kernel = lowered_by_lane(launch, options)
    warps = int(values.get(f"{launch.prefix}warps") or 4)
    room = BUFFER_BYTES * min(warps, 4) // 4  # programs of fewer warps may share a block
    for case in launch.hints:
        symbols = kernel.indexing.bindings.symbols(case, values) or {}
        if buffer_bytes(kernel, symbols) > room:
            return replace(options, buffered=False)
    return options


def buffer_bytes(kernel: LaneKernel, symbols: Mapping[str, Number]) -> int:
    counts = ((kernel.on_host(static.product(b.shape)), b.dtype) for b in kernel.buffers)
    return int(sum(static.evaluate(count, symbols) * dtypes.size(dtype) for count, dtype in counts))


def write_lane_launch(module: ModuleWriter, kernel: LaneKernel) -> list[str]:
    launch, refs = kernel.launch, in_order(kernel.refs)
    host = LaunchWriter(launch, kernel.indexing, "wide" if module.needs_x64 else kernel.width)
    written = [ref for ref in refs if ref.written]
    lines = host.untouched(written)
    if not written:
        return lines
    totals = (static.product(ref.arg.buffer_shape) for ref in refs if ref.is_wide)
    if shapes := dict.fromkeys(str(host.shape([total])) for total in totals):
        lines.append(str(call("_expect_indexable", *shapes)))

    def output(arg: TensorArg) -> object:
        new = call("jax.ShapeDtypeStruct", host.shape(arg.buffer_shape), host.dtype(arg.dtype))
        return new if arg.fresh else refilled(arg, arg.buffer)

    def memory(buffer: OperandBuffer) -> object:
        shape = host.shape(map(kernel.on_host, buffer.shape))
        return call("plgpu.SMEM", shape, host.dtype(buffer.dtype))

    threads = static.call(
        "floordiv", kernel.on_host(kernel.largest_tile), elements_per_thread(launch)
    )
    warps = f"config.{launch.prefix}warps"
    matrices = kernel.has_products or None
    text = write_lane_kernel(kernel, module.needs_x64)
    inputs = [ref.arg.buffer for ref in refs if not ref.written]
    name = module.add_kernel(launch, text)
    bound = host.kernel(name, text, 1 + len(inputs), module.host_names, load="_load")
    code = call(
        "_launch",
        bound.code,
        repr(launch.kernel.name),
        grid=host.shape(launch.grid),
        block=call(
            "_block", warps, threads=host.code(threads), vector=kernel.vector, matrices=matrices
        ),
        inputs=f"[{', '.join([*inputs, *bound.operands()])}]",
        outputs=f"[{', '.join(str(output(ref.arg)) for ref in written)}]",
        shared=f"[{', '.join(map(str, map(memory, kernel.buffers)))}]" if kernel.buffers else None,
    )
    results = ", ".join(ref.arg.buffer for ref in written) + "," * (len(written) == 1)
    return [*lines, *bound.lines, f"{results} = {code}"]
