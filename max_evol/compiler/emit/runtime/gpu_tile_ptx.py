"""The instructions by which a kernel of whole tiles reaches what TMA cannot.

An `_issue` function is the body of an `inline_mgpu`. A negative offset stands for a masked lane.
The simulator knows these functions by name, and trusts them only as they stand here.
"""

import functools
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import arith as mlir_arith
from jaxlib.mlir.dialects import gpu as mlir_gpu
from jaxlib.mlir.dialects import llvm as mlir_llvm
from jaxlib.mlir.dialects import vector as mlir_vector

from max_evol.compiler.emit.runtime.gpu_ptx import (
    _i32,
    _in_shared,
    _integer,
    _ld,
    _Shared,
    _shuffled,
    _spread,
    _st,
)


def _lanes(register: Any) -> list:
    return [mlir_vector.extract(register, [], [i]) for i in range(register.type.shape[0])]


def _at_least(a: Any, b: int) -> Any:
    return mlir_arith.cmpi(mlir_arith.CmpIPredicate.sge, a, _i32(b))


def _address(ref: Any, offset: Any) -> Any:
    word = _integer(mgpu_utils.bitwidth(ref.type.element_type))
    place = mgpu_utils.getelementptr(mgpu_utils.memref_ptr(ref), [offset], word)
    return mlir_llvm.ptrtoint(_integer(64), place)


def _shared_address(ref: Any, byte: Any) -> Any:
    return mlir_arith.addi(mlir_llvm.ptrtoint(_integer(32), mgpu_utils.memref_ptr(ref)), byte)


def _issue_loads(_: Any, ref: Any, offsets: Any, *, run: int, signed: bool | None) -> Any:
    zero, registers = mgpu_utils.c(0, ref.type.element_type), np.empty_like(offsets.registers)
    for index, register in np.ndenumerate(offsets.registers):
        at, values = _lanes(register), []
        for first in at[::run]:
            other = [zero] * min(run, len(at))
            values += _ld("global.nc", _address(ref, first), _at_least(first, 0), other)
        kind = mlir.VectorType.get((len(at),), zero.type)
        registers[index] = mlir_vector.from_elements(kind, values)
    return mgpu.FragmentedArray(_registers=registers, _layout=offsets.layout, _is_signed=signed)


def _issue_stores(_: Any, ref: Any, offsets: Any, x: Any, *, run: int) -> None:
    if x.layout != offsets.layout:
        raise ValueError("a tile and its offsets must have one layout")
    for places, values in zip(offsets.registers.flat, x.registers.flat, strict=True):
        at, lanes = _lanes(places), _lanes(values)
        for i in range(0, len(at), run):
            _st("global", _address(ref, at[i]), _at_least(at[i], 0), lanes[i : i + run])


def _issue_new_ptx(_: Any) -> None:
    """An instruction of PTX 9.1 that never runs. ptxas 13.0 and older refuse it."""
    never = (
        "{ .reg .pred on; .reg .b32 r; setp.ne.b32 on, 0, 0; @on ld.volatile.local.b32 r, [0]; }"
    )
    mgpu_utils.inline_ptx(never)


def _issue_opaque(_: Any, x: Any) -> Any:
    """Flip no bit, by a zero that ptxas cannot foresee."""
    unknown = "mov.u32 $0, %dynamic_smem_size; shr.u32 $0, $0, 31;"
    zero = mgpu_utils.inline_ptx(unknown, result_types=_integer(32))
    registers = np.empty_like(x.registers)
    for index, register in np.ndenumerate(x.registers):
        same = mlir_arith.xori(mgpu_utils.bitcast(register, zero.type), zero)
        registers[index] = mgpu_utils.bitcast(same, register.type)
    return mgpu.FragmentedArray(_registers=registers, _layout=x.layout, _is_signed=x.is_signed)


def _issue_barriers(_: Any, barriers: Any, *, arrivals: int) -> None:
    """Lay out eight mbarriers, and after them a byte for each thread with the phases it awaits."""
    thread = mgpu_utils.thread_idx()
    own = _shared_address(barriers, mlir_arith.muli(thread, _i32(8)))
    ptx = f"mbarrier.init.shared::cta.b64 [$0], {128 * arrivals};"
    mgpu_utils.inline_ptx(ptx, own, predicate=_at_least(mlir_arith.subi(_i32(7), thread), 0))
    mgpu_utils.inline_ptx("st.shared.b8 [$0+64], $1;", _shared_address(barriers, thread), _i32(0))
    mlir_gpu.barrier()


def _issue_wait(_: Any, barriers: Any, slot: Any) -> None:
    number = slot.registers.item()
    ptx = """{ .reg .pred done; .reg .b32 phases, bit; ld.shared.b8 phases, [$1+64];
        bfe.u32 bit, phases, $2, 1;
        again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], bit; @!done bra again;
        shl.b32 bit, 1, $2; xor.b32 phases, phases, bit; st.shared.b8 [$1+64], phases;
        fence.proxy.async.shared::cta; }"""
    own = _shared_address(barriers, mlir_arith.muli(number, _i32(8)))
    mgpu_utils.inline_ptx(ptx, own, _shared_address(barriers, mgpu_utils.thread_idx()), number)
    mgpu_utils.inline_ptx("bar.warp.sync 0xffffffff;", convergent=True)


def _issue_rows(
    _: Any, ref: Any, starts: Any, limit: Any, smem: Any, barriers: Any, slot: Any, *, run: int
) -> None:
    """Copy rows in pieces of 16 bytes. Eight threads share a row, or four if it is narrow."""
    groups, panels, _, width = smem.type.shape
    size, thread = mgpu_utils.bytewidth(smem.type.element_type), mgpu_utils.thread_idx()
    pitch, pieces = width * size, panels * width * size // 16
    if starts.layout != mgpu.WGMMA_ROW_LAYOUT or groups.bit_count() * pieces.bit_count() != 1:
        raise ValueError("the rows' starts need wgmma's layout, and the sizes are powers of two")

    def place(row: int, piece: int) -> int:
        at = ((row // 8 * panels + piece * 16 // pitch) * 8 + row % 8) * pitch + piece * 16 % pitch
        return at ^ (at >> 7) % (pitch // 16) << 4

    team, rows = 8 if pieces >= 8 else 4, {}
    for n, register in enumerate(starts.registers.flat):
        (start,), row = _lanes(register), n // 2 * 64 + n % 2 * 8
        rows[row] = start
        if team == 8:
            is_odd, other = _at_least(mlir_arith.andi(thread, _i32(4)), 1), _shuffled(start, 4)
            rows[row] = mlir_arith.select(is_odd, other, start)
            rows[row + 1] = mlir_arith.select(is_odd, start, other)
    bits = [
        (0, 1),
        (0, 2 % pieces),
        (0, 4) if team == 8 else (1, 0),
        (2, 0),
        (4, 0),
        (16, 0),
        (32, 0),
    ]
    first = _spread([piece * 16 // size for _, piece in bits])
    has_rows = _at_least(mlir_arith.subi(_i32(groups * 8 - 1), _spread([r for r, _ in bits])), 0)
    wanted = [(r, n) for r in rows if r < groups * 8 for n in range(0, pieces, team)]
    base, threads = _Shared(_shared_address(smem, _i32(0)), 1), [place(*bit) for bit in bits]
    copy = functools.partial(
        _copy_piece, ref, limit.registers.item(), has_rows, min(run, 16 // size)
    )
    mgpu_utils.warpgroup_barrier()  # every warp has finished with the slot
    for (row, piece), target in zip(
        wanted, _in_shared(base, threads, [place(*each) for each in wanted]), strict=True
    ):
        copy(rows[row], mlir_arith.addi(first, _i32(piece * 16 // size)), target)
    ptx = "cp.async.mbarrier.arrive.shared::cta.b64 [$0]; mbarrier.arrive.shared::cta.b64 _, [$0];"
    own = _shared_address(barriers, mlir_arith.muli(slot.registers.item(), _i32(8)))
    mgpu_utils.inline_ptx(ptx, own)


def _copy_piece(
    ref: Any, limit: Any, wanted: Any, run: int, start: Any, column: Any, target: Any
) -> None:
    """Copy 16 bytes, a run at a time. Under 4 bytes, registers must carry a run."""
    size, zero = mgpu_utils.bytewidth(ref.type.element_type), _i32(0)
    run = run if run * size >= 4 else 1
    for step in range(0, 16 // size, run):
        at, length = mlir_arith.addi(column, _i32(step)), run * size
        count = mlir_arith.minsi(mlir_arith.maxsi(mlir_arith.subi(limit, at), zero), _i32(run))
        count = mlir_arith.select(_at_least(start, 0), mlir_arith.muli(count, _i32(size)), zero)
        source = _address(ref, mlir_arith.addi(start, at))
        place = mlir_arith.addi(target, _i32(step * size))
        if length < 4:
            nothing = mgpu_utils.c(0, _integer(8 * size))
            _st("shared", place, wanted, _ld("global.nc", source, _at_least(count, 1), [nothing]))
        else:
            ptx = (
                f"cp.async.{'cg' if length == 16 else 'ca'}.shared.global [$0], [$1], {length}, $2;"
            )
            mgpu_utils.inline_ptx(ptx, place, source, count, predicate=wanted)
