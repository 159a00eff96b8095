"""The passes that take a launch to Mosaic GPU, in order."""

import functools
from dataclasses import dataclass

from max_evol.tools.compiler import dtypes, ir
from max_evol.tools.compiler.analysis import nans
from max_evol.tools.compiler.emit.refusals import RefusedError
from max_evol.tools.compiler.ir import Block, Op, Value
from max_evol.tools.compiler.program import Launch
from max_evol.tools.compiler.static import Expr, Sym
from max_evol.tools.compiler.targets.gpu import accumulators, operands, pipeline, roles, rows
from max_evol.tools.compiler.targets.gpu.alignment import align
from max_evol.tools.compiler.targets.gpu.copies import make_copies
from max_evol.tools.compiler.targets.gpu.overlap import overlap_products
from max_evol.tools.compiler.targets.gpu.plan import Plan, Structure
from max_evol.tools.compiler.targets.gpu.registers import Registers
from max_evol.tools.compiler.transforms import cleanup, grid, redundancy, widths
from max_evol.tools.compiler.transforms.argmax import without_argmax
from max_evol.tools.compiler.transforms.fills import drop_fills
from max_evol.tools.compiler.transforms.scales import fold_scales
from max_evol.tools.compiler.transforms.wraps import unwrap

RESIDENT, ROUNDS = "resident_blocks", "rounds"  # the host's variables, for a persistent grid


@dataclass(frozen=True)
class Lowered:
    plan: Plan
    sharing: grid.Sharing
    multiples: list[list[Expr]]  # that the host pads each ref's dimensions to
    measures_offsets: bool


@functools.lru_cache(maxsize=256)
def lower(launch: Launch, structure: Structure) -> Lowered:
    plan = Plan(_simplified(launch, structure.drop_fill, structure.fold_scales), structure)
    try:
        return _lower(plan)
    except RecursionError:
        raise RefusedError("the kernel is too long for the Mosaic GPU target") from None


@functools.lru_cache(maxsize=64)
def _simplified(launch: Launch, drop_fill: bool, fold: bool) -> Launch:
    launch = redundancy.share_loads(unwrap(without_argmax(launch)))
    launch = drop_fills(launch) if drop_fill else launch
    return fold_scales(launch) if fold else launch


def _lower(plan: Plan) -> Lowered:
    body, make, structure = plan.body, plan.make, plan.structure
    for op in ir.walk(body):
        if (
            op.kind == "reduce"
            and op.attrs["op"] in ("max", "min")
            and dtypes.is_float(op.result.dtype)
        ):
            op.attrs["skips_nan"] = not nans.may_spread_nan(body, plan.indexing.axes, op)
    if not plan.has_matrices:
        rows.choose_lengths(plan)
    make_copies(plan)
    operands.fuse_accumulators(body)
    if wide := widths.wide_operation(body):
        raise RefusedError("the Mosaic GPU target has no 64-bit arithmetic", wide.line)
    measures_offsets = widths.measures_offsets(body)
    widths.narrow(body, make.names)
    registers = Registers(plan)
    registers.rebuild()
    multiples = align(plan)
    cleanup.hoist_program_ids(body, make.names)
    sharing = _share_out(plan, registers.warpgroup)
    cleanup.share_repeats(body)
    cleanup.remove_dead_code(body)
    pipeline.note_conditions(plan, body, True)
    accumulators.mark_loops(plan)
    if structure.warpgroups == 1:
        pipeline.prefetch(plan)
        _finish(plan)
    else:
        _specialise(plan)
    cleanup.simplify(body)
    cleanup.remove_dead_code(body)
    used = {op.attrs["buffer"] for op in ir.walk(body) if "buffer" in op.attrs}
    plan.buffers = [buffer for buffer in plan.buffers if buffer in used]
    return Lowered(plan, sharing, multiples, measures_offsets)


def _share_out(plan: Plan, warpgroup: Value) -> grid.Sharing:
    structure, body = plan.structure, plan.body
    sharing = grid.Sharing(
        structure.grid_order,
        plan.tuned("programs_per_block") if structure.programs_per_block else None,
        (plan.parameter(RESIDENT, Sym(RESIDENT)), plan.parameter(ROUNDS, Sym(ROUNDS)))
        if structure.blocks_per_core
        else None,
    )
    first = body.ops.pop(next(i for i, op in enumerate(body.ops) if warpgroup in op.results))
    if loop := grid.share_out(body, plan.make, len(plan.launch.grid), sharing):
        loads = [op for op in loop.ops if op.kind == "tile_in" and not op.attrs["changes"]]
        body.ops[-1:-1] = redundancy.hoist(loop, loads)
    body.ops.insert(0, first)
    return sharing


def _finish(plan: Plan) -> None:
    accumulators.scope_loops(plan)
    if any(op.kind == "tile_out" for op in ir.walk(plan.body)):
        plan.body.ops.append(Op("drain", [], []))


def _specialise(plan: Plan) -> None:
    body, make, structure = plan.body, plan.make, plan.structure
    producer = roles.specialise(plan)
    if structure.overlap_products and overlap_products(plan):
        plan.is_interpretable = False  # the interpreter cannot write to an accumulator
    elif structure.take_turns and structure.computing == 2:
        with make.aside() as ops:
            own = make.named(make.op("warpgroup", [], "int32"), "warpgroup")
        body.ops[:0] = ops
        roles.take_turns(plan, own)
    _finish(plan)
    consumer = Block(ops=body.ops)
    if structure.computing > 1:
        producer.ops.insert(0, Op("registers", [], [], attrs={"count": 40, "action": "decrease"}))
        consumer.ops.insert(0, Op("registers", [], [], attrs={"count": 232, "action": "increase"}))
    with make.aside() as ops:
        role = make.named(make.op("warpgroup", [], "int32"), "warpgroup")
        copies = make.binary("eq", role, structure.computing)
    body.ops = [
        *ops,
        Op("if", [copies], [], attrs={"names": ("copy", "compute")}, blocks=[producer, consumer]),
    ]
    cleanup.replace_uses(
        consumer, {op.result: role for op in consumer.ops if op.kind == "warpgroup"}
    )
