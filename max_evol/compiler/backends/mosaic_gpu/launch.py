"""Writes a launch as a call of `plgpu.kernel`."""

import functools
import math
from collections.abc import Mapping

from max_evol.compiler.backends.mosaic_gpu.block_mapping import RESIDENT, ROUNDS
from max_evol.compiler.backends.mosaic_gpu.kernel import (
    CLUSTER_NAME,
    GRID_NAMES,
    THREAD_NAME,
    write_kernel,
)
from max_evol.compiler.backends.mosaic_gpu.passes import run_passes
from max_evol.compiler.backends.mosaic_gpu.smem import SmemBuffer
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel, GpuOptions
from max_evol.compiler.emit.launch import LaunchWriter
from max_evol.compiler.emit.module import ModuleWriter
from max_evol.compiler.emit.names import free_name
from max_evol.compiler.ir import dtypes, static
from max_evol.compiler.ir.program import Launch, TensorArg
from max_evol.compiler.ir.static import Expr, Number, Sym
from max_evol.compiler.memory.refs import Ref
from max_evol.compiler.passes.runner import PassRunner
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.schedule import Schedule
from max_evol.compiler.syntax import Code, call, conditional, indented, tuple_of

PLAIN_KERNEL = "plain_kernel"  # a field of the Config, after a kernel's prefix

_CPU_NOTE = "The interpreter cannot run the tuned kernel, so on a CPU the plain one runs."
_PTXAS_NOTE = 'It needs a ptxas newer than 13.0. With an older one: "Pass pipeline failed".'


@functools.lru_cache(maxsize=256)
def lowered_by_tile(launch: Launch, options: GpuOptions) -> GpuKernel:
    try:
        return run_passes(launch, options, PassRunner(launch))
    except RecursionError:
        raise RefusedError("the kernel is too long for the Mosaic GPU target") from None


def plain_twin(launch: Launch, options: GpuOptions) -> GpuKernel | None:
    """Return the kernel that a CPU runs in place of the tuned one, if that needs one."""
    # With several warpgroups, the interpreter's threads can wait for each other without end.
    if lowered_by_tile(launch, options).is_interpretable and options.warpgroups == 1:
        return None
    return lowered_by_tile(launch, GpuOptions(drop_fill=options.drop_fill))


def write_tile_launch(
    module: ModuleWriter, schedule: Schedule, launch: Launch, *, may_be_plain: bool
) -> list[str]:
    """Write a launch. With `may_be_plain`, its Config can ask for the plain twin on a GPU too."""
    options = GpuOptions.of(schedule.values, launch.prefix)
    tuned, plain = lowered_by_tile(launch, options), plain_twin(launch, options)
    if not plain:
        return _launch(module, schedule, tuned)
    module.notes.append(_CPU_NOTE)
    on_gpu, on_cpu = (indented(_launch(module, schedule, each)) for each in (tuned, plain))
    asked = f" and not config.{launch.prefix}{PLAIN_KERNEL}" * may_be_plain
    return [f"if not _on_cpu(){asked}:", *on_gpu, "else:", *on_cpu]


def _launch(module: ModuleWriter, schedule: Schedule, kernel: GpuKernel) -> list[str]:
    launch = kernel.launch
    check_requirements(kernel, schedule.values)
    host = LaunchWriter(kernel.launch, kernel.indexing, "narrow")
    written = [ref for ref in kernel.refs if ref.written]
    lines = host.untouched(written)
    if not written:
        return lines
    needs = [kernel.on_host(need.condition) for need in kernel.requirements if need.checked_by_port]
    lines += host.checks([*(guard for ref in kernel.refs for guard in ref.guards), *needs])
    narrow = {"follows_x64": False, "flat_too": kernel.measures_offsets}
    lines += host.index_check(kernel.refs, always=kernel.flat, **narrow)
    cluster = _cluster_size(module, kernel, host, lines)
    grid = [host.code(size) for size in reversed(_grid(kernel))]
    if kernel.mapping.is_linear:
        grid = [_block_count(module, kernel, host, lines)]
    if kernel.keeps_operand:
        module.notes.append(_PTXAS_NOTE)

    def operand(ref: Ref) -> object:
        given, d = kernel.turned.get(ref, (ref, None))
        array = host.operand(given, through=None if ref.written else "_aligned")
        return array if d is None else call("jnp.moveaxis", array, d, -1)

    fresh = [ref for ref in written if ref.arg.fresh]
    updated = [ref for ref in written if not ref.arg.fresh]
    operands = [operand(ref) for ref in kernel.refs if not ref.written]
    held = {ref: free_name(f"{ref.arg.buffer}_ref", module.host_names) for ref in updated}
    lines += [f"{held[ref]} = _in_place({refilled(ref.arg, operand(ref))})" for ref in updated]
    types = [host.out_shape(ref) for ref in fresh]
    several, text = kernel.options.warpgroups > 1, write_kernel(kernel)
    name = module.add_kernel(launch, text)
    bound = host.kernel(name, text, len(operands), module.host_names)
    lines += bound.lines
    code = call(
        "plgpu.kernel",
        call("_tile_kernel", bound.code),
        out_type=types[0] if len(types) == 1 else tuple_of(types) if types else None,
        scratch_types=f"[{', '.join(_scratch(kernel, host))}]",
        grid=tuple_of(grid),
        grid_names=GRID_NAMES[: len(grid)][::-1],
        cluster=cluster and tuple_of([cluster]),
        cluster_names=cluster and (CLUSTER_NAME,),
        num_threads=kernel.options.warpgroups if several else None,
        thread_name=repr(THREAD_NAME) if several else None,
        compiler_params="plgpu.CompilerParams(approx_math=True)"
        if kernel.options.approx_math
        else None,
        kernel_name=repr(launch.kernel.name),
        interpret="plgpu.InterpretGPUParams() if _on_cpu() else None",
    ).then(f"({', '.join(map(str, [*operands, *bound.operands(), *held.values()]))})")
    lines.append(f"{', '.join(ref.arg.buffer for ref in fresh)} = {code}" if fresh else str(code))
    for ref in written:
        result = Code(ref.arg.buffer) if ref.arg.fresh else call("_updated", held[ref])
        given, d = kernel.turned.get(ref, (ref, None))
        lines += host.restore(given, result if d is None else call("jnp.moveaxis", result, -1, d))
    return lines + [f"{ref.arg.buffer} = _aligned({ref.arg.buffer})" for ref in fresh]


def refilled(arg: TensorArg, array: object) -> object:
    """Write an array that a kernel updates. Narrow zeros are filled in a faster way."""
    is_narrow = arg.dtype in ("float16", "bfloat16", "int16", "int8", "uint8")
    is_zeros = repr(arg.fill) in ("0", "0.0") and not arg.may_be_unfilled
    return call("_as_words", array) if is_narrow and is_zeros else array


def check_requirements(kernel: GpuKernel, values: Mapping[str, Number]) -> None:
    """Refuse a schedule that fails a requirement in a traced call. The port checks other sizes."""
    for requirement in kernel.requirements:
        condition = kernel.on_host(requirement.condition)
        for case in kernel.launch.hints:
            if not static.evaluate(condition, kernel.indexing.bindings.symbols(case, values) or {}):
                tuned = any(name.startswith("config.") for name in static.symbols(condition))
                structural = kernel.options.computing > 1
                shown = static.code(
                    condition if isinstance(condition, static.Call) else requirement.condition
                )
                message = f"on Mosaic GPU {requirement.reason}, which needs {shown}"
                raise RefusedError(
                    message,
                    requirement.line,
                    "illegal_tile" if tuned or structural else "unsupported",
                )


def _cluster_size(
    module: ModuleWriter, kernel: GpuKernel, host: LaunchWriter, lines: list[str]
) -> Code | None:
    if not kernel.cluster:
        return None
    if isinstance(size := kernel.on_host(kernel.cluster.size), static.Call):
        name = free_name("cluster_size", module.host_names)
        lines.append(f"{name} = {host.code(size)}")
        host.names[size] = name
    return host.code(size)


def _grid(kernel: GpuKernel) -> list[Expr]:
    """Return the grid over the host's symbols. With clusters, it counts those."""
    size = {kernel.cluster.size.name: kernel.on_host(kernel.cluster.size)} if kernel.cluster else {}
    return [static.substitute(n, size) for n in kernel.in_clusters(kernel.launch.grid)]


def _block_count(
    module: ModuleWriter, kernel: GpuKernel, host: LaunchWriter, lines: list[str]
) -> Code:
    total = static.product(_grid(kernel))
    if kernel.mapping.run:
        return host.code(static.call("cdiv", total, kernel.on_host(kernel.mapping.run)))
    if not kernel.mapping.resident:
        return host.code(total)
    blocks, rounds = (free_name(name, module.host_names) for name in (RESIDENT, ROUNDS))
    host.names |= {Sym(RESIDENT): blocks, Sym(ROUNDS): rounds}
    programs, config = host.code(total), f"config.{kernel.launch.prefix}"
    room: object = f"{config}blocks_per_core * _core_count()"
    if kernel.cluster:
        room = call("pl.cdiv", room, host.code(kernel.on_host(kernel.cluster.size)))
    lines += [
        f"{blocks} = min({programs}, {room})",
        f"{rounds} = max({programs} // {blocks} - {config}free_rounds, 1)",
    ]
    return Code(f"{programs} - ({rounds} - 1) * {blocks}")


def _scratch(kernel: GpuKernel, host: LaunchWriter) -> list[str]:
    def on_host(expr: Expr) -> Code:
        return host.code(kernel.on_host(expr))

    def memory(buffer: SmemBuffer) -> Code:
        shape, dtype = (
            tuple_of(map(on_host, (*buffer.copies, *buffer.shape))),
            host.dtype(buffer.dtype),
        )
        code = call("plgpu.SMEM", shape, dtype)
        if len(buffer.shape) == 2:
            code = call("_swizzled", shape, dtype, on_host(buffer.width()))
        used = kernel.on_host(buffer.condition)
        return code if used is True else conditional(host.code(used), code, Code("None"))

    barriers = (
        call(
            "plgpu.ClusterBarrier" if name in kernel.cluster_barriers else "plgpu.Barrier",
            collective_axes=(CLUSTER_NAME,) if name in kernel.cluster_barriers else None,
            num_arrivals=None if arrivals == 1 else arrivals,
            num_barriers=None if count == 1 else on_host(count),
        )
        for name, (arrivals, count) in kernel.barriers.items()
    )
    return [*(str(memory(buffer)) for buffer in kernel.buffers), *map(str, barriers)]


def smem_bytes(kernel: GpuKernel, symbols: Mapping[str, Number]) -> int:
    def size(buffer: SmemBuffer) -> float:
        factors = (buffer.condition, *buffer.copies, *buffer.shape, dtypes.size(buffer.dtype))
        return math.prod(static.evaluate(kernel.on_host(factor), symbols) for factor in factors)

    return int(sum(map(size, kernel.buffers)))
