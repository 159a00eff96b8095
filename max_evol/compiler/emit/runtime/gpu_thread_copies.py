"""Copies a tile between global and shared memory where its rows start off 16 bytes, as TMA cannot.

The simulator knows these functions by name, and trusts them only as they stand here.
"""

import math
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jaxlib.mlir.dialects import arith as mlir_arith
from jaxlib.mlir.dialects import llvm as mlir_llvm

from max_evol.compiler.emit.runtime.gpu_ptx import _i32, _integer


def _unsigned(value: Any) -> Any:
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)


def _pointer(ref: Any, bits: int) -> Any:
    return _unsigned(mlir_llvm.ptrtoint(_integer(bits), mgpu_utils.memref_ptr(ref)))


def _copy_by_threads(array: Any, smem: Any, starts: list, axes: list, call: dict) -> None:
    """Make the copy that `call` asks of Mosaic, and wait for it. `axes` has one for each of smem's.

    The tile is cut into slabs of whole rows, so that a thread's runs share one computed address.
    """
    kind, barrier, shape = array.type.element_type, call.get("barrier"), array.type.shape
    size, (groups, *others) = mgpu.bytewidth(kind), smem.type.shape
    run, strides = 16 // size if barrier else 1, smem.type.get_strides_and_offset()[0]
    runs, is_tiled = groups * math.prod(others) // run, axes[:2] == axes[2:] and others[1] == 8
    slabs = math.gcd(groups, max(runs // 128, 1), 8) if is_tiled else 1
    slab, pitch = [groups // slabs, *others], math.prod(shape[axes[0] + 1 :]) * size
    cuts = [(n * 8, n * 8 * pitch, n * strides[0] * size) for n in range(0, groups, slab[0])]
    if barrier:
        ptx = _loading_ptx(cuts, math.gcd(16, shape[-1] * size))
    else:
        ptx = _storing_ptx(cuts, kind, adds=call["reduction_op"] == "add")
    # Only one thread has the copy's predicate. A branch on it would make ptxas serialise wgmmas.
    vote = "bar.red.or.pred $0, $1, 128, $2;", mgpu_utils.warpgroup_barrier_idx(sync=False)
    options: dict = {"result_types": _integer(1), "has_side_effects": True, "convergent": True}
    wanted = _unsigned(mgpu_utils.inline_ptx(*vote, call["predicate"], **options))

    @mgpu.fori(_i32(-(-runs // slabs // 128)), None)
    def _(n: Any, _: None) -> None:
        rest = (_unsigned(n) * 128 + _unsigned(mgpu.thread_idx()) % 128) * run
        at, scales, place, offset = [*starts], [1] * len(shape), _pointer(smem, 32), 0
        for d, length, stride in zip(axes[::-1], slab[::-1], strides[::-1], strict=True):
            at[d], place = at[d] + rest % length * scales[d], place + rest % length * stride * size
            rest, scales[d] = rest // length, scales[d] * length
        place ^= place // 128 % (int(call["swizzle"] or 16) // 16) * 16
        exists = live = wanted & (rest == 0)
        for d, extent in enumerate(shape):
            live = live if d == axes[0] else live & (at[d] < extent)
            index = mlir_arith.extsi(_integer(64), at[d].registers.item())
            offset = offset * extent + _unsigned(index)
        rows = live.select(_unsigned(_i32(shape[axes[0]])), 0)
        count, address = (shape[-1] - at[-1]).min(run) * size, _pointer(array, 64) + offset * size
        operands = place, address, count, at[axes[0]], rows, exists
        mgpu_utils.inline_ptx(ptx, *(x.registers.item() for x in operands))

    if barrier:
        mgpu_utils.inline_ptx("cp.async.wait_all;")
    elif len(shape) == 1 or shape[-1] * size % 16 == 0:  # TMA may serve its other tiles
        mgpu_utils.inline_ptx("fence.proxy.async;")
    mgpu.commit_shared()
    if barrier:
        mgpu_utils.inline_ptx("fence.acq_rel.cta;")
        barrier.complete_tx(runs * 16, predicate=call["predicate"])


def _loading_ptx(cuts: list, alignment: int) -> str:
    """If $5, fill 16 bytes at $0 with $2 bytes at $1 and then zeros. That is row $3 of $4.

    Bytes off a word's boundary arrive with the words around them, and are then shifted in place.
    """
    unit, shifts = max(alignment, 4), ""
    ptx = """.reg .pred p, live; .reg .b32 row, skew, end, keep<4>, w<4>, last<8>;
        .reg .b64 at, from; cvt.u32.u64 skew, $1; and.b32 skew, skew, 3; add.s32 end, skew, $2;
        and.b64 at, $1, -4; shl.b32 skew, skew, 3;"""
    for i in range(4):
        shifts += f"""mad.lo.s32 keep{i}, $2, -8, {32 * i + 32}; max.s32 keep{i}, keep{i}, 0;
            shr.u32 keep{i}, -1, keep{i};"""
    for n, (row, source, target) in enumerate(cuts):
        ptx += f"add.s32 row, $3, {row}; setp.lt.u32 live, row, $4; add.s64 from, at, {source};"
        for i in range(0, 16, unit):
            ptx += f"""setp.le.or.s32 p, end, {i}, !live;
                @$5 cp.async.ca.shared.global [$0+{target + i}], [from+{i}], {unit}, p;"""
        if alignment < 4:
            ptx += f"""mov.b32 last{n}, 0; setp.gt.and.s32 p, end, 16, live;
                @p ld.global.b32 last{n}, [from+16];"""
        shifts += f"@$5 ld.shared.v4.b32 {{w0, w1, w2, w3}}, [$0+{target}];"
        for i, higher in enumerate(["w1", "w2", "w3", f"last{n}"]):
            shifts += f"shf.r.wrap.b32 w{i}, w{i}, {higher}, skew; and.b32 w{i}, w{i}, keep{i};"
        shifts += f"@$5 st.shared.v4.b32 [$0+{target}], {{w0, w1, w2, w3}};"
    return f"{{ {ptx} cp.async.wait_all; {shifts} }}" if alignment < 4 else f"{{ {ptx} }}"


def _storing_ptx(cuts: list, kind: Any, *, adds: bool) -> str:
    """If $5, move one element from $0 to $1. That is row $3 of $4."""
    bits = mgpu.bitwidth(kind)
    suffix = {"f16": "noftz.f16", "bf16": "noftz.bf16"}.get(str(kind), str(kind).replace("i", "u"))
    store = f"red.global.add.{suffix}" if adds else f"st.global.b{bits}"
    loads, stores = f".reg .pred p; .reg .b{max(bits, 16)} x<8>; .reg .b32 row; .reg .b64 to;", ""
    for n, (row, target, source) in enumerate(cuts):
        loads += f"mov.b{max(bits, 16)} x{n}, 0; @$5 ld.shared.b{bits} x{n}, [$0+{source}];"
        stores += f"""add.s32 row, $3, {row}; setp.lt.u32 p, row, $4; add.s64 to, $1, {target};
            @p {store} [to], x{n};"""
    return f"{{ {loads} {stores} }}"
