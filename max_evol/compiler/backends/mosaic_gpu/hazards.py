"""Finds the accesses to one array that must keep their order, although copies are asynchronous."""

import itertools

from max_evol.compiler import ir
from max_evol.compiler.analysis.dependence import independent_accesses
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel, Ordering
from max_evol.compiler.ir import Op
from max_evol.compiler.memory.access_patterns import Pattern
from max_evol.compiler.memory.refs import Access, Ref
from max_evol.compiler.refusals import RefusedError


def order_accesses(kernel: GpuKernel) -> None:
    """Work out each ref's `Ordering`, and note the hazards that no wait can order."""
    flow = _Flow(kernel)
    for ref in kernel.refs:
        with kernel.refusals.noting():
            kernel.orderings[ref] = _needed_order(kernel, ref, flow)


def _needed_order(kernel: GpuKernel, ref: Ref, flow: "_Flow") -> Ordering:
    name = ref.name
    writes = [access for access in ref.accesses if not access.is_load]
    only_stores = all(isinstance(access.op, ir.Store) for access in ref.accesses)
    may_be_apart = only_stores and (writes[1:] or ref in kernel.flat)
    parameters = {access.op.parameter for access in ref.accesses if may_be_apart}
    apart = independent_accesses(kernel.body, kernel.indexing, parameters)
    meetings = [
        (write, later)
        for write, later in itertools.product(writes, ref.accesses)
        if {type(write.op), type(later.op)} != {ir.Atomic} and later.op not in apart
        if flow.may_meet(write, later)
    ]
    if ref in kernel.flat and writes and (meetings or not only_stores):
        # Nothing orders the accesses of different threads.
        message = f"`{name}` is stored by lane, and may be accessed twice at one place"
        raise RefusedError(message, writes[0].op.line)
    for write, later in meetings:
        # A copy lands when it is waited for. Nothing orders a thread's own store before a copy,
        # or empties the cache through which a thread would read what a copy wrote.
        copy_after_element = _is_tile(later) and not _is_tile(write)
        if copy_after_element or (later.is_load and not _is_tile(later)):
            message = f"`{name}` is accessed after it is written, and one of the two is by element"
            raise RefusedError(message, later.op.line)
    rereads = any(later.is_load for _, later in meetings)
    mixed = writes and len(set(map(_is_tile, ref.accesses))) > 1
    if (rereads or mixed) and kernel.options.warpgroups > 1:
        message = f"the accesses to `{name}` must stay in order, which takes a single warpgroup"
        raise RefusedError(message, writes[0].op.line, "illegal_tile")
    return Ordering(stores=bool(meetings), loads=rereads)


def _is_tile(access: Access) -> bool:
    return access.pattern is not Pattern.SCALAR


class _Flow:
    def __init__(self, kernel: GpuKernel) -> None:
        self._indexing = kernel.indexing
        self._position: dict[Op, int] = {}
        self._around: dict[Op, list[tuple[ir.Op, ir.Block]]] = {}
        self._visit(kernel.body, [])

    def _visit(self, block: ir.Block, around: list[tuple[ir.Op, ir.Block]]) -> None:
        for op in block.ops:
            self._position[op], self._around[op] = len(self._position), around
            for inner in op.blocks:
                self._visit(inner, [*around, (op, inner)])

    def may_meet(self, first: Access, second: Access) -> bool:
        """Whether one program may run `second` after `first`, on the same element."""
        pairs = zip(self._around[first.op], self._around[second.op], strict=False)
        shared = [(op, mine is theirs) for (op, mine), (other, theirs) in pairs if op is other]
        earlier = self._position[first.op] < self._position[second.op]
        if earlier and all(same_side for _, same_side in shared):
            return True
        loops = [op for op, _ in shared if isinstance(op, ir.Loop)]
        return not all(
            first.offset == second.offset and self._moves_with(first, loop) for loop in loops
        )

    def _moves_with(self, access: Access, loop: ir.Loop) -> bool:
        """Whether each pass of the loop takes another tile along some dimension."""
        indexing = self._indexing
        index, holds = indexing.polys[loop.counter], indexing.atoms.prover.holds
        for dim in access.dims:
            step, rest = dim.start.divmod(index)
            tiles = step.exact(dim.length) if dim.is_regular else None
            steady = indexing.is_invariant(step, loop) and indexing.is_invariant(rest, loop)
            if tiles and steady and (holds(tiles - 1) or holds(-tiles - 1)):
                return True
        return False
