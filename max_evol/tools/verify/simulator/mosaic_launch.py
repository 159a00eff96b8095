"""A `plgpu.kernel` as a Hopper GPU runs it."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from max_evol.tools.verify import walk
from max_evol.tools.verify.simulator.block import Scheduler
from max_evol.tools.verify.simulator.cluster import Cluster
from max_evol.tools.verify.simulator.evaluate import HazardError, SimulatedCall
from max_evol.tools.verify.simulator.host import HostRef
from max_evol.tools.verify.simulator.lanes.block import LaneBlock, inline_code
from max_evol.tools.verify.simulator.lanes.trust import is_tile_helper
from max_evol.tools.verify.simulator.memory import GlobalBuffer, Grid, poison
from max_evol.tools.verify.simulator.tile_helpers import run_inline
from max_evol.tools.verify.simulator.warpgroup import BlockProgram, SimulatedRef, Warpgroup


def launch(eqn: Any, operands: Sequence[Any], run: SimulatedCall) -> list[np.ndarray]:
    """Run each cluster of a Mosaic GPU kernel in turn, and return the outputs."""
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
    if by_lane:
        _run_by_lane(by_lane, grid, buffers)
    else:
        _run_by_tile(mesh, kernel, grid, buffers, run)
    for operand, buffer in zip(operands, buffers, strict=False):
        if isinstance(operand, HostRef):
            operand.array = buffer.data.reshape(buffer.shape)
    return [buffer.data.reshape(buffer.shape) for buffer in buffers[len(operands) :]]


def _run_by_lane(block: LaneBlock, grid: Grid, buffers: list[GlobalBuffer]) -> None:
    for now, ids in enumerate(itertools.product(*map(range, grid.shape))):
        grid.start(now)
        block.execute(ids, buffers)


def _run_by_tile(
    mesh: Any, kernel: Any, grid: Grid, buffers: list[GlobalBuffer], run: SimulatedCall
) -> None:
    refs = [SimulatedRef.to(buffer) for buffer in buffers]
    size, per_block = math.prod(mesh.cluster), mesh.num_threads or 1
    warpgroups = [Warpgroup(n, per_block, run, run_inline) for n in range(size * per_block)]

    def run_cluster(number: int, ids: tuple[int, ...]) -> None:
        scheduler = Scheduler(
            [warpgroup.name for warpgroup in warpgroups],
            on_switch=lambda n: grid.start(number * size + warpgroups[n].rank),
        )
        cluster, blocks = Cluster(mesh.cluster_names, mesh.cluster), list[BlockProgram]()
        blocks += [
            BlockProgram(mesh, (*ids, *own), scheduler, cluster, blocks) for own in cluster.ids
        ]
        scheduler.run(lambda n: warpgroups[n].execute(blocks[warpgroups[n].rank], kernel, refs))
        for rank, block in enumerate(blocks):
            _check_exit(block, rank, [each for each in warpgroups if each.rank == rank])
        blocks.clear()  # they refer to the list, and would hold their memory until a collection

    for number, ids in enumerate(itertools.product(*map(range, mesh.grid))):
        run_cluster(number, ids)


def _check_exit(block: BlockProgram, rank: int, warpgroups: list[Warpgroup]) -> None:
    known: Counter[Any] = Counter()
    for warpgroup in warpgroups:
        known |= warpgroup.clock
    for access in (access for shared in block.shared for access in shared.history):
        if access.asynchronous and known[access.agent] < access.epoch:
            message = f"the kernel ends while {access.what} may still be using its shared memory"
            raise HazardError("race", f"{message}: a wait is missing")
    block.cluster.check_exit(rank, known)
