"""A `plgpu.kernel` as a Hopper GPU runs it."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from max_evol.tools.verify import walk
from max_evol.tools.verify.simulator.block import ThreadBlock
from max_evol.tools.verify.simulator.evaluate import HazardError, SimulatedCall
from max_evol.tools.verify.simulator.host import HostRef
from max_evol.tools.verify.simulator.lanes.block import LaneBlock, inline_code
from max_evol.tools.verify.simulator.lanes.trust import is_tile_helper
from max_evol.tools.verify.simulator.memory import GlobalBuffer, Grid, poison
from max_evol.tools.verify.simulator.tile_helpers import run_inline
from max_evol.tools.verify.simulator.warpgroup import BlockProgram, SimulatedRef, Warpgroup


def launch(eqn: Any, operands: Sequence[Any], run: SimulatedCall) -> list[np.ndarray]:
    """Run each block of a Mosaic GPU kernel in turn, and return the outputs."""
    (mesh,), (kernel,) = eqn.params["meshes"], eqn.params["jaxprs"]
    by_tile = all(is_tile_helper(each.params["mgpu_fn"]) for each in inline_code(kernel))
    by_lane = None if by_tile else LaneBlock(mesh, kernel, run)
    grid = Grid((*mesh.grid, *mesh.cluster, *(by_lane.programs if by_lane else ())))
    aliases = {out: source for source, out in eqn.params["input_output_aliases"].items()}
    names = walk.ref_names(kernel, len(operands), len(eqn.outvars))
    buffers = [
        GlobalBuffer(names[i], operand.array, grid, writable=True)
        if isinstance(operand, HostRef)
        else GlobalBuffer(names[i], operand, grid, writable=i in aliases.values())
        for i, operand in enumerate(operands)
    ]
    for i, out in enumerate(eqn.outvars):
        fresh = poison(out.aval.shape, out.aval.dtype, run.turn)
        own = GlobalBuffer(names[len(buffers)], fresh, grid, writable=True)
        buffers.append(buffers[aliases[i]] if i in aliases else own)
    if len(buffers) != len(kernel.invars):
        raise HazardError(
            "unchecked", "the simulator takes scratch memory from `plgpu.kernel` only"
        )
    execute = _executor(mesh, kernel, buffers, run, by_lane)
    for now, ids in enumerate(itertools.product(*map(range, grid.shape))):
        grid.start(now)
        execute(ids)
    for operand, buffer in zip(operands, buffers, strict=False):
        if isinstance(operand, HostRef):
            operand.array = buffer.data.reshape(buffer.shape)
    return [buffer.data.reshape(buffer.shape) for buffer in buffers[len(operands) :]]


def _executor(
    mesh: Any,
    kernel: Any,
    buffers: list[GlobalBuffer],
    run: SimulatedCall,
    by_lane: LaneBlock | None,
) -> Callable[[tuple[int, ...]], None]:
    """Return what runs the block that has these ids."""
    if by_lane:
        return lambda ids: by_lane.execute(ids, buffers)
    refs = [SimulatedRef.to(buffer) for buffer in buffers]
    warpgroups = [Warpgroup(number, run, run_inline) for number in range(mesh.num_threads or 1)]
    return lambda ids: _run_block(
        BlockProgram(mesh, ids, ThreadBlock(len(warpgroups))), warpgroups, kernel, refs
    )


def _run_block(
    program: BlockProgram, warpgroups: list[Warpgroup], kernel: Any, refs: list[SimulatedRef]
) -> None:
    program.block.run(lambda number: warpgroups[number].execute(program, kernel, refs))
    known: Counter[Any] = Counter()
    for warpgroup in warpgroups:
        known |= warpgroup.clock
    for access in (access for shared in program.shared for access in shared.history):
        if access.asynchronous and known[access.agent] < access.epoch:
            message = f"the kernel ends while {access.what} may still be using its shared memory"
            raise HazardError("race", f"{message}: a wait is missing")
