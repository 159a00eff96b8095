"""What each `_issue` function of the runtime does to whole tiles, and needs of its caller."""

from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu

from max_evol.tools.verify.simulator.block import Barrier, SharedAccess, SharedBuffer
from max_evol.tools.verify.simulator.evaluate import HazardError
from max_evol.tools.verify.simulator.lanes.accesses import check_runs
from max_evol.tools.verify.simulator.lanes.trust import UNKNOWN_CODE, is_tile_helper
from max_evol.tools.verify.simulator.memory import GlobalBuffer
from max_evol.tools.verify.simulator.warpgroup import SimulatedRef, Warpgroup

_SLOTS, _BYTES = 8, 64  # the barriers in one allocation, and what they take before the phases


def run_inline(warpgroup: Warpgroup, eqn: Any, *operands: Any) -> Any:
    body, count = eqn.params["mgpu_fn"], eqn.params["pytree_args"].num_leaves
    if not is_tile_helper(body):
        raise HazardError("unchecked", UNKNOWN_CODE, eqn)
    if body.func.__name__ in ("_issue_loads", "_issue_stores") and body.keywords["run"] != 1:
        layout = eqn.params["flat_arg_types"][1].to_mgpu()
        if body.keywords["run"] != 2 or layout not in (mgpu.WGMMA_LAYOUT, mgpu.WGMMA_COL_LAYOUT):
            raise HazardError("unchecked", "a run is a pair of columns in wgmma's layout", eqn)
    transforms = eqn.params["pytree_ref_transforms"].unflatten(operands[count:])
    args = (x if t is None else x.through(t) for x, t in zip(operands, transforms, strict=False))
    return _RULES[body.func.__name__](warpgroup, *args, **body.keywords)


def _flat(ref: SimulatedRef) -> GlobalBuffer:
    if not isinstance(ref.memory, GlobalBuffer) or ref.view.shape != (ref.memory.data.size,):
        raise HazardError("unchecked", "the helpers take whole, flat arrays in global memory")
    return ref.memory


def _live(memory: GlobalBuffer, offsets: np.ndarray, run: int, verb: str) -> np.ndarray:
    if run > 1:
        check_runs(memory, offsets.reshape(-1, run), offsets.reshape(-1, run) >= 0, verb)
    if (stray := offsets.max()) >= memory.data.size:
        raise HazardError("out_of_bounds", f"{verb} element {stray}, which is outside {memory}")
    return offsets >= 0


def _read(memory: GlobalBuffer, offsets: np.ndarray, run: int) -> np.ndarray:
    if memory.writable:
        raise HazardError("race", f"reads {memory} as constant, but the kernel may write it")
    live, tile = _live(memory, offsets, run, "reads"), np.zeros(offsets.shape, memory.dtype)
    tile[live] = memory.load(offsets[live])
    return tile


def _loads(_: Warpgroup, ref: SimulatedRef, offsets: Any, run: int, signed: Any) -> tuple:
    memory = _flat(ref)
    if signed != {"i": True, "u": False}.get(memory.dtype.kind):
        raise HazardError("unchecked", f"{memory} is loaded with another signedness")
    return (_read(memory, offsets, run),)


def _stores(warpgroup: Warpgroup, ref: SimulatedRef, offsets: Any, x: Any, run: int) -> tuple:
    memory = _flat(ref)
    if (x.dtype, x.shape) != (memory.dtype, offsets.shape):
        raise HazardError("out_of_bounds", f"stores a tile of another type or shape to {memory}")
    live = _live(memory, offsets, run, "writes")
    warpgroup.scatter(memory, offsets[live], x[live])
    return ()


def _clipping(warpgroup: Warpgroup) -> tuple:
    warpgroup.program.takes_any_shape = True
    return ()


def _barriers(warpgroup: Warpgroup, ref: SimulatedRef, arrivals: int) -> tuple:
    program = warpgroup.program
    threads = 128 * (count := program.mesh.num_threads or 1)
    is_whole = isinstance(ref.memory, SharedBuffer) and ref.view.shape == ref.memory.shape
    if not is_whole or ref.memory.data.nbytes < _BYTES + threads:
        raise HazardError("out_of_bounds", f"the barriers need {_BYTES + threads} shared bytes")
    made = [*(Barrier(arrivals) for _ in range(_SLOTS)), Barrier(count)]
    *slots, everyone = program.row_barriers.setdefault(ref.memory, made)
    if everyone.phases or slots[0].arrivals != arrivals:
        raise HazardError("race", "the barriers of `_copy_rows` are made twice")
    warpgroup.arrive(everyone)
    warpgroup.wait(everyone)
    return ()


def _slot(warpgroup: Warpgroup, ref: SimulatedRef, slot: Any) -> Barrier:
    *slots, everyone = warpgroup.program.row_barriers.get(ref.memory, [None])
    if not (everyone and everyone.phases) or ref.view.shape != ref.memory.shape:
        raise HazardError("race", "uses barriers that `_init_barriers` has not made")
    if not 0 <= slot < _SLOTS:
        raise HazardError("out_of_bounds", f"uses barrier {slot} of {_SLOTS}")
    return slots[int(slot)]


def _wait(warpgroup: Warpgroup, ref: SimulatedRef, slot: Any) -> tuple:
    warpgroup.wait(_slot(warpgroup, ref, slot))
    return ()


def _rows(warpgroup: Warpgroup, ref: SimulatedRef, *args: Any, run: int) -> tuple:
    starts, limit, smem, barriers, slot = args
    memory, barrier, (rows, columns) = _flat(ref), _slot(warpgroup, barriers, slot), smem.view.shape
    if smem.memory.dtype != memory.dtype or len(starts) < rows or rows < 16:
        raise HazardError("out_of_bounds", f"the rows of {memory} do not fit {smem.memory}")
    if (starts[starts >= 0] % min(run, 16 // memory.dtype.itemsize)).any():
        raise HazardError("out_of_bounds", f"rows of {memory} start off a multiple of {run}")
    first, lanes = starts[:rows, None].astype(np.int64), np.arange(columns)
    tile = _read(memory, np.where((first >= 0) & (lanes < limit), first + lanes, -1), 1)
    access = SharedAccess(barrier, len(barrier.phases) + 1, "a copy of rows", True, True)
    warpgroup.write(smem, tile, access)
    warpgroup.arrive(barrier)
    return ()


_RULES: dict[str, Any] = {
    "_issue_clipping": _clipping,
    "_issue_loads": _loads,
    "_issue_stores": _stores,
    "_issue_new_ptx": lambda _: (),
    "_issue_opaque": lambda _, x: (x,),
    "_issue_barriers": _barriers,
    "_issue_wait": _wait,
    "_issue_rows": _rows,
}
