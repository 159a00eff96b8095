"""Specialises warpgroups: one issues the copies, and the others compute, in turns if they like."""

from typing import NamedTuple

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu import pipeline
from max_evol.compiler.backends.mosaic_gpu.ops import (
    AccumulatingLoop,
    Arrive,
    CommitSmem,
    EverySlot,
    Meet,
    SetRegisters,
    TileIn,
    Wait,
    WarpgroupId,
    WgmmaDot,
)
from max_evol.compiler.backends.mosaic_gpu.pipeline import Ring
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.ir import Block, Value
from max_evol.compiler.ir.builder import IRBuilder
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.passes.cleanup import remove_dead_code
from max_evol.compiler.refusals import RefusedError


class _PassCount(NamedTuple):
    """How many slots of a ring have been used."""

    before: Value  # a pass of one of its blocks
    after: Value  # the loop or branch that holds that block


def split_off_producer(kernel: GpuKernel) -> Block:
    """Leave the computing warpgroups' code in the kernel, and return the copying one's.

                                  producer:  wait %slot {free}; copy_in a_ptr[%k:], %slot
    %a = tile_in a_ptr[%k:]  ->   consumer:  wait %slot {ready}; %a = slot %slot
                                             ...; arrive %slot {free}
    """
    builder, rings = kernel.builder, pipeline.find_rings(kernel.body, [])
    for ring in rings:
        ring.slots = ring.depth(kernel) if ring.loops else None
    counts = _counts(kernel, pipeline.allocate(kernel, rings))
    slots: dict[Ring, list[Value]] = {}
    shared: dict[tuple[Value, Expr], Value] = {}
    for ring in rings:
        if ring.slots and (key := (counts[ring].before, ring.slots)) not in shared:
            with builder.aside() as ops:
                shared[key] = builder.named(builder.binary("rem", *key), "slot")
            ir.insert(ring.block, ring.loads[0], ops)
        slots[ring] = [shared[key]] if ring.slots else []
    producer = _producer(kernel, rings, slots)
    for ring in rings:
        pipeline.consume(ring, slots[ring])
        if ring.is_delayed:
            _release_late(kernel, ring, counts[ring])
        elif ring.free:
            ops = [CommitSmem()] if ring.in_registers else []
            ops.append(Arrive(slots[ring][:], barrier=ring.free))
            ir.insert(ring.block, ring.last, ops, after=True)
    # Every slot starts out free, so that the copier can always wait before it copies. Its last
    # waits also keep the block alive until its partner in a cluster has stopped signalling it.
    free = dict.fromkeys(ring.free for ring in rings if ring.free)
    kernel.body.ops[:0] = [EverySlot(barrier=b, action="arrive") for b in free]
    producer.ops += [EverySlot(barrier=b, action="wait") for b in free]
    return producer


def _counts(kernel: GpuKernel, groups: list[list[Ring]]) -> dict[Ring, _PassCount]:
    """Return each ring's count. Groups that are in the same blocks have one counter."""
    counters: dict[tuple[int, ...], dict[int, _PassCount]] = {}
    counts: dict[Ring, _PassCount] = {}
    for group in (group for group in groups if group[0].slots):
        if (key := tuple(id(ring.block) for ring in group)) not in counters:
            counters[key] = _count_passes(kernel, group)
        counts |= {ring: counters[key][id(ring.block)] for ring in group}
    return counts


def _count_passes(kernel: GpuKernel, group: list[Ring]) -> dict[int, _PassCount]:
    """Carry one counter through the rings' blocks, and return its values by the block's id."""
    builder, counted = kernel.builder, {id(ring.block) for ring in group}
    regions = {op for ring in group for op, _ in ring.around}
    found = {}

    def counter() -> Value:
        return builder.named(builder.new("int32"), "passes")

    def thread(block: Block, count: Value) -> Value:
        if id(block) in counted:
            with builder.inside(block.ops):
                return builder.binary("add", count, 1)
        for op in [op for op in block.ops if op in regions]:
            if isinstance(op, ir.Loop):
                op.args.append(count)
                op.body.params.append(count := counter())
            op.results.append(after := counter())
            for side in op.blocks:
                side.yields.append(thread(side, count))
                found[id(side)] = _PassCount(count, after)
            count = after
        return count

    with builder.aside() as ops:
        zero = builder.constant(0)
    kernel.body.ops[:0] = ops
    thread(kernel.body, zero)
    return found


def _producer(kernel: GpuKernel, rings: list[Ring], slots: dict[Ring, list[Value]]) -> Block:
    new: dict[Value, Value] = {}
    body = kernel.builder.clone(kernel.body, new)
    homes = {new[load.result]: (ring, load) for ring in rings for load in ring.loads}
    for block in ir.blocks(body):
        old, block.ops = block.ops, []
        for op in old:
            if isinstance(op, TileIn):
                ring, load = homes[op.result]
                slot = [new[value] for value in slots[ring]]
                if ring.free and load is ring.loads[0]:
                    block.ops.append(Wait(slot[:], barrier=ring.free))
                block.ops.append(pipeline.copy_of(load, ring, op.args, slot))
            if op.blocks or not ir.has_effect(op):
                block.ops.append(op)
    remove_dead_code(body)
    for op in ir.walk(body):
        # All warpgroups would reduce through one scratch buffer.
        tiles = op.IS_VIEW or isinstance(op, ir.Reduce) or any(v.shape[1:] for v in op.results)
        if tiles or (isinstance(op, ir.Read) and op.mutable):
            message = "a copy's place depends on computed tiles, so no other warpgroup can issue it"
            raise RefusedError(message, op.line, "illegal_tile")
    return body


def _release_late(kernel: GpuKernel, ring: Ring, count: _PassCount) -> None:
    """Make each pass free the slot of the one before, whose wgmma has finished by then."""
    builder, loop = kernel.builder, ring.loop
    assert loop and ring.slots

    def release(test: Value, passes: Value) -> None:
        with builder.when(test):
            slot = builder.binary("rem", builder.binary("sub", passes, 1), ring.slots or 1)
            if ring.in_registers:
                builder.append(CommitSmem())
            builder.append(Arrive([slot], barrier=ring.free))

    with builder.inside(ring.block.ops):
        release(builder.binary("gt", ring.block.params[0], loop.args[0]), count.before)
    with builder.aside() as ops:
        release(builder.binary("gt", loop.args[1], loop.args[0]), count.after)
    ir.insert(ring.around[-2][1] if len(ring.around) > 1 else kernel.body, loop, ops, after=True)


def take_turns(kernel: GpuKernel) -> None:
    """Keep two warpgroups half a pass apart: one multiplies while the other does the rest.

    They meet after the first product is issued and before the last. Both run every loop equally
    often, because they differ only in their rows.
    """
    builder, barrier = kernel.builder, ""
    with builder.aside() as ops:
        warpgroup = _warpgroup(builder)
    kernel.body.ops[:0] = ops
    for block, loop in ir.loops(kernel.body):
        dots = [op for op in loop.body.ops if isinstance(op, WgmmaDot)]
        if len(dots) < 2 or isinstance(loop, AccumulatingLoop):
            continue
        barrier = barrier or kernel.name("turn")
        kernel.barriers[barrier] = 2, 1
        dots[0].then_meet = barrier
        ir.insert(loop.body, dots[-1], [Meet(barrier=barrier)])
        for late, after in ((1, False), (0, True)):
            with builder.aside() as ops, builder.when(builder.binary("eq", warpgroup, late)):
                builder.append(Meet(barrier=barrier))
            ir.insert(block, loop, ops, after=after)


def branch_on_role(kernel: GpuKernel, producer: Block) -> None:
    """Join the two bodies under a branch on the warpgroup, and move registers to the consumers."""
    body, builder, consumer = kernel.body, kernel.builder, Block(ops=kernel.body.ops)
    if kernel.options.computing > 1:
        # Products that run at once need the most that a consumer can have.
        few, many = (24, 240) if kernel.options.async_products else (40, 232)
        if kernel.row_barriers:  # the producer holds each row's offset
            few, many = few + 16, many - 8
        producer.ops.insert(0, SetRegisters(count=few, action="decrease"))
        consumer.ops.insert(0, SetRegisters(count=many, action="increase"))
    with builder.aside() as ops:
        role = _warpgroup(builder)
        copies = builder.binary("eq", role, kernel.options.computing)
    body.ops = [*ops, ir.If([copies], blocks=[producer, consumer], labels=("copy", "compute"))]
    ir.replace_uses(
        consumer, {op.result: role for op in consumer.ops if isinstance(op, WarpgroupId)}
    )


def _warpgroup(builder: IRBuilder) -> Value:
    return builder.named(builder.add(WarpgroupId(), "int32"), "warpgroup")
