"""Loads each tile once, where the kernel does not write to its array."""

import functools
from collections.abc import Hashable, Sequence

from max_evol.compiler import ir
from max_evol.compiler.ir import Block, Op, Value
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.passes.state import KernelRewrite


@functools.lru_cache(maxsize=64)
def share_loads(launch: Launch) -> Launch:
    """Reuse an earlier load of the same elements under the same mask, in the same block.

    %a = load x_ptr[%0]
    %b = load x_ptr[%0]    ->    %a = load x_ptr[%0]
    %y = mul %a, %b              %y = mul %a, %a
    """
    kernel = KernelRewrite(launch)
    indexing, defs = kernel.indexing, ir.defining_ops(kernel.body)
    written = {kernel.tensor(op).buffer for op in ir.find(kernel.body, ir.FlatAccess) if op.stored}

    def key(op: ir.Load) -> Hashable:
        arg = kernel.tensor(op)
        place = arg.buffer, arg.offset, indexing.polys[op.offset], op.result.shape
        if op.mask is None:
            return place
        parts, fill = indexing.conditions[op.mask], ir.constant_of(op.other, defs)
        return place, op.mask if None in parts else parts, op.other if fill is None else repr(fill)

    for block in ir.blocks(kernel.body):
        seen: dict[Hashable, Value] = {}
        for op in block.ops:
            if isinstance(op, ir.Load) and kernel.tensor(op).buffer not in written:
                kernel.replaced[op.result] = seen.setdefault(key(op), op.result)
    return kernel.finish()


def hoist_invariant(block: Block, wanted: Sequence[Op]) -> list[Op]:
    """Take out of a loop's body those of `wanted` that it repeats, with the scalars they need."""
    taken: list[Op] = []
    for op in wanted:
        needed = scalar_slice(block, op.args)
        used = (value for each in (op, *(needed or ())) for value in ir.inputs(each))
        if needed is not None and set(block.params).isdisjoint(used):
            taken += [*needed, op]
            block.ops = [each for each in block.ops if each not in taken]
    return taken


def scalar_slice(block: Block, values: list[Value], *, vectors: bool = False) -> list[Op] | None:
    """Return the block's own operations behind `values`, in order, if all are safe to run again.

    Those are scalar, and read nothing that the kernel writes. With `vectors`, they may also have
    one axis, if they come from no buffer.
    """
    wanted, found = set(values), []
    for op in reversed(block.ops):
        if wanted.intersection(op.results):
            inner = list(ir.walk(op))
            ranks = (len(value.shape) for each in inner for value in (*each.args, *each.results))
            tiles = max(ranks) > vectors or any(each.IS_VIEW for each in inner)
            if (
                tiles
                or ir.has_effect(op)
                or any(each.mutable for each in ir.find(op, ir.RefAccess))
            ):
                return None
            found.append(op)
            wanted.update(ir.inputs(op))
    return found[::-1]
