"""Refuses a kernel whose accesses to one array would change meaning once they are asynchronous."""

import itertools

from max_evol.tools.compiler import ir
from max_evol.tools.compiler.analysis.layout import Access, Ref
from max_evol.tools.compiler.emit.refusals import RefusedError
from max_evol.tools.compiler.targets.gpu.plan import Plan


def check_order(plan: Plan, ref: Ref) -> bool:
    """Returns whether the ref's stores may overlap, so that each must finish before the next."""
    ops = list(ir.walk(plan.body))
    position = {id(op): i for i, op in enumerate(ops)}
    loops = {
        id(a.op): [op for op in ops if op.kind == "loop" and _holds(op, a)] for a in ref.accesses
    }
    stores = [access for access in ref.accesses if access.op.kind != "load"]
    loads = [access for access in ref.accesses if access.op.kind == "load"]

    def moves_with(access: Access, loop: ir.Op) -> bool:
        """Each pass of the loop takes the next tile along some dimension."""
        index = plan.indexing.polys[loop.blocks[0].params[0]]
        steps = ((dim.start.divmod(index)[0], dim.length) for dim in access.dims)
        return any(step.exact(length) for step, length in steps)

    tiles = {bool(plan.indexing.axes(access.op.args[0])) for access in ref.accesses}
    for load, store in itertools.product(loads, stores):
        shared = [loop for loop in loops[id(load.op)] if _holds(loop, store)]
        apart = load.offset == store.offset and all(moves_with(load, loop) for loop in shared)
        if position[id(store.op)] < position[id(load.op)] or (shared and not apart):
            message = (
                f"`{ref.parameters[0]}` is read after it is written, and copies are asynchronous"
            )
            raise RefusedError(message, load.op.line)
    if stores and len(tiles) > 1:
        message = f"`{ref.parameters[0]}` is written, and accessed both by element and by tile"
        raise RefusedError(message, stores[0].op.line)
    repeated = any(not moves_with(s, loop) for s in stores for loop in loops[id(s.op)])
    return repeated or len(stores) > 1


def _holds(loop: ir.Op, access: Access) -> bool:
    return any(op is access.op for op in ir.walk(loop.blocks[0]))
