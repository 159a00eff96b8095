"""Writes a kernel for Mosaic GPU."""

import functools
import math
from collections.abc import Collection
from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu import ops
from max_evol.compiler.backends.mosaic_gpu.adjacency import Adjacency
from max_evol.compiler.backends.mosaic_gpu.constant_operands import Opaque
from max_evol.compiler.backends.mosaic_gpu.gathers import PAIR
from max_evol.compiler.backends.mosaic_gpu.smem import COPY_BYTES
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.backends.mosaic_gpu.support import FUNCTIONS
from max_evol.compiler.emit.kernel import KernelText, finish, spell
from max_evol.compiler.emit.names import Names
from max_evol.compiler.emit.operations import LOWERING_RULES, reduction
from max_evol.compiler.emit.printer import LoweringRule, PallasPrinter
from max_evol.compiler.ir import Op, Opcode, Value, dtypes
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.syntax import Code, binary, call, tuple_of

GRID_NAMES = ("x", "y", "z")
THREAD_NAME, CLUSTER_NAME = "warpgroup", "cluster"
_LAYOUTS = {
    "matrix": "plgpu.Layout.WGMMA",
    "row": "plgpu.Layout.WGMMA.reduce(1)",
    "column": "plgpu.Layout.WGMMA.reduce(0)",
}


class _Printer(PallasPrinter):
    refs: list[str]
    row_barriers: Collection[str]
    wide_refs: Collection[int]

    def region(self, op: Op) -> list[str]:
        if not isinstance(op, ops.AccumulatorScope):
            return super().region(op)
        (block,), name = op.blocks, self.names.reserve("accumulate")
        lines = self.function(name, op, block, len(block.params))
        self.names.release(name)
        types = (call("plgpu.ACC", self.shape(acc), self.dtype(acc.dtype)) for acc in block.params)
        return [*lines, self.assignment(op, call("pl.run_scoped", name, *types))]


def _at(p: _Printer, name: str, indices: list[Value]) -> Code:
    return Code(f"{name}.at[{', '.join(str(p.text(i)) for i in indices)}]" if indices else name)


def _start(p: _Printer, start: Value) -> Code:
    return call("_traced", p.text(start)) if p.is_python(start) else p.text(start)


def _index(p: _Printer, op: ir.RefAccess, extents: list[Expr]) -> list[str]:
    sizes = iter(extents)
    return [
        f"pl.ds({_start(p, start)}, {p.static(next(sizes))})"
        if kind == "slice"
        else str(p.text(start))
        for kind, start in zip(op.index, op.indices, strict=True)
    ]


def _element(p: _Printer, op: ir.RefAccess) -> str:
    return f"{p.refs[op.ref]}[{', '.join(_index(p, op, []))}]"


def _read(p: _Printer, op: ir.Read) -> Code:
    """Write the load of one element. With x64 on, an array of the source's int64 has 64 bits."""
    return Code(_element(p, op) + ".astype(jnp.int32)" * (op.ref in p.wide_refs))


def run_length(p: PallasPrinter, runs: Adjacency | None, longest: int) -> object:
    """Write how many neighbours one instruction moves, or return None for one."""
    if runs is None:
        return None
    symbolic = [p.static(n) for n in runs.multiples if not isinstance(n, int)]
    longest = math.gcd(longest, *(n for n in runs.multiples if isinstance(n, int)))
    return None if longest == 1 else call("math.gcd", longest, *symbolic) if symbolic else longest


def _by_lane(helper: str) -> LoweringRule:
    def rule(p: _Printer, op: ops.TileGather | ops.TileScatter) -> Code:
        args = p.refs[op.ref], *map(p.text, op.args), _LAYOUTS[op.layout]
        return call(helper, *args, run=run_length(p, op.runs, PAIR))

    return rule


def _copy_rows(p: _Printer, op: ops.CopyIn) -> Code:
    starts, limit, *slot = op.args
    source = p.refs[op.ref], p.text(starts), p.text(limit)
    target = _at(p, op.buffer.name, slot), op.barrier, *map(p.text, slot)
    run = run_length(p, op.rows, COPY_BYTES // dtypes.size(op.buffer.dtype))
    return call("_copy_rows", *source, *target, width=p.static(op.buffer.width()), run=run)


def _wait(p: _Printer, op: ops.Wait) -> Code:
    if op.barrier in p.row_barriers:
        return call("_await_rows", op.barrier, *map(p.text, op.args))
    return call("plgpu.barrier_wait", _at(p, op.barrier, op.args))


def _copy_in(p: _Printer, op: ops.CopyIn) -> Code:
    if op.rows:
        return _copy_rows(p, op)
    source = f"{p.refs[op.ref]}.at[{', '.join(_index(p, op, op.extents))}]"
    # Without zero fill a row is one plain copy, of any length. It stops at the array's end.
    mode = "plgpu.OOBFillMode.UNDEFINED" if len(op.buffer.shape) == 1 else None
    part = "" if op.extents == op.buffer.shape else f".at[:{p.static(op.extents[0])}]"
    places = _at(p, op.buffer.name, op.rest).then(part), _at(p, op.barrier, op.rest)
    axes = repr(CLUSTER_NAME) if op.multicast else None
    return call("plgpu.copy_gmem_to_smem", source, *places, oob_mode=mode, collective_axes=axes)


def _tile_out(p: _Printer, op: ops.TileOut) -> Code:
    code = call(
        "_store_matrix" if len(op.extents) == 2 else "_store_row",
        p.text(op.stored),
        _at(p, op.buffer.name, op.rest[1:]),
        p.refs[op.ref],
        tuple_of(_index(p, op, op.extents)),
        limit=op.limit and p.static(op.limit),
        phase=p.static(op.phase) if op.phase else None,
        copy="_add_to_gmem" if op.adds else None,
    )
    return Code(f"{code}\nplgpu.wait_smem_to_gmem(0)") if op.waits else code


def _window(p: _Printer, op: ops.Window) -> Code:
    (tile, *start), order = op.args, -1 if op.turned else 1
    parts = [
        f"pl.ds({p.text(start[0]) if start and not d else 0}, {p.static(size)})"
        if (start and not d) or size != whole
        else ":"
        for d, (size, whole) in enumerate(
            zip(op.result.shape, op.buffer.shape[::order], strict=True)
        )
    ]
    code = p.text(tile)
    if set(parts) != {":"}:
        code = code.then(f".at[{', '.join(parts[::order])}]")
    return code.then(".transpose((1, 0))") if op.turned else code


def _fetch(p: _Printer, op: ops.Fetch) -> Code:
    view = p.text(op.args[0])
    if op.layout == "strided":
        return view.then("[...]")
    optimized = None if op.layout == "matrix" else False
    return call("plgpu.load", view, layout=_LAYOUTS[op.layout], optimized=optimized)


def _splat(p: _Printer, op: ops.Splat) -> Code:
    code, layout = LOWERING_RULES[ir.Broadcast](p, op), _LAYOUTS.get(op.layout)
    return call("plgpu.layout_cast", code, layout) if layout else code


def _iota(p: _Printer, op: ops.Iota) -> Code:
    if layout := _LAYOUTS.get(op.layout):
        return call(
            "plgpu.broadcasted_iota", "jnp.int32", p.shape(op.result), op.axis, layout=layout
        )
    return LOWERING_RULES[ir.Arange](p, op)


def _reduce(p: _Printer, op: ir.Reduce) -> Code:
    if not op.is_float_extreme:
        return reduction(p, op)
    return call(f"{'_' if op.skips_nan else 'jnp.'}{op.combiner}", p.text(op.args[0]), axis=op.axis)


def invert(p: PallasPrinter, op: Op) -> Code:
    """Write `~`. Mosaic lowers it through integers, and cannot narrow a matrix of those."""
    if op.result.dtype == "bool" and op.result.shape:
        return binary("^", p.text(op.args[0]), Code("True"))
    return LOWERING_RULES["not"](p, op)


def _dot(p: _Printer, op: ops.WgmmaDot) -> Code:
    return call(
        "_dot", *map(p.text, op.args), then=op.then_meet and f"lambda: _meet({op.then_meet})"
    )


def _total(p: _Printer, op: ops.ReadAccumulator) -> Code:
    if op.pending:
        return call("plgpu.wgmma_accumulator_load", p.text(op.args[0]), wait_n=op.pending)
    return p.text(op.args[0]).then("[...]")


_RULES: dict[Opcode, LoweringRule] = {
    **{fn: LOWERING_RULES[fn] for fn in FUNCTIONS},
    "not": invert,
    ir.Constant: LOWERING_RULES[ir.Constant],
    ir.BlockId: lambda p, op: call("lax.axis_index", repr(GRID_NAMES[op.axis])),
    ir.Read: _read,
    ir.Write: lambda p, op: Code(f"{_element(p, op)} = {p.strong(op.stored)}"),
    ir.Reduce: _reduce,
    ops.WarpgroupId: lambda p, op: call("lax.axis_index", repr(THREAD_NAME)),
    ops.ClusterRank: lambda p, op: call("lax.axis_index", repr(CLUSTER_NAME)),
    ops.CopyIn: _copy_in,
    ops.TileOut: _tile_out,
    ops.Slot: lambda p, op: _at(p, op.buffer.name, op.args),
    ops.Window: _window,
    ops.Fetch: _fetch,
    ops.Stage: lambda p, op: call(
        "_staged", p.text(op.args[0]), _at(p, op.buffer.name, op.args[1:])
    ),
    ops.Iota: _iota,
    ops.Splat: _splat,
    ops.Spread: lambda p, op: call(
        "lax.broadcast_in_dim", p.text(op.args[0]), p.shape(op.result), [op.axis]
    ),
    ops.WgmmaDot: _dot,
    ops.Wgmma: lambda p, op: call("plgpu.wgmma", *map(p.text, op.args)),
    ops.WgmmaWait: lambda p, op: call("plgpu.wgmma_wait", op.pending),
    ops.ReadAccumulator: _total,
    ops.WriteAccumulator: lambda p, op: Code(f"{p.text(op.args[0])}[...] = {p.text(op.args[1])}"),
    ops.DotBefore: lambda p, op: call("_dot_before", *map(p.text, op.args)),
    ops.Fence: lambda p, op: call("lax.optimization_barrier", p.packed(op.args)),
    ops.SchedulingBarrier: lambda p, op: call("_keep_wait_below"),
    ops.TileGather: _by_lane("_load_lanes"),
    ops.TileScatter: _by_lane("_store_lanes"),
    ops.InitBarriers: lambda p, op: call("_init_barriers", op.buffer.name, op.arrivals),
    ops.RefuseOldPtxas: lambda p, op: call("_refuse_old_ptxas"),
    Opaque: lambda p, op: call("_opaque", p.text(op.args[0])),
    ops.Wait: _wait,
    ops.Arrive: lambda p, op: call("plgpu.barrier_arrive", _at(p, op.barrier, op.args)),
    ops.Meet: lambda p, op: call("_meet", op.barrier),
    ops.EverySlot: lambda p, op: call("_every_slot", f"plgpu.barrier_{op.action}", op.barrier),
    ops.CommitSmem: lambda p, op: call("plgpu.commit_smem"),
    ops.DrainStores: lambda p, op: call("plgpu.wait_smem_to_gmem", 0, wait_read_only=True),
    ops.SetRegisters: lambda p, op: call("_set_registers", op.count, repr(op.action)),
}


@functools.lru_cache(maxsize=256)
def write_kernel(kernel: GpuKernel) -> KernelText:
    """Write the kernel. It takes the inputs, the in-place arrays, the outputs, then its scratch."""
    source, parameters = replace(kernel.launch.kernel, statics=kernel.statics), kernel.parameters
    spelling = spell(source, parameters)
    ordered = sorted(kernel.refs, key=lambda ref: (ref.written, ref.written and ref.arg.fresh))
    refs = [
        *(kernel.ref_names[ref.number] for ref in ordered),
        *map(str, kernel.buffers),
        *kernel.barriers,
    ]
    names = Names(kernel.body, kernel.names, (*refs, *spelling.values()))
    printer = _Printer(_RULES, names, spelling)
    printer.refs, printer.row_barriers = kernel.ref_names, kernel.row_barriers
    printer.wide_refs = {ref.number for ref in kernel.refs if ref.arg.dtype == "int64"}
    return finish(source, printer, refs, printer.block(kernel.body), parameters, spelling)
