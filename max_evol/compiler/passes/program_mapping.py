"""Chooses which block of the hardware runs each of the source's programs, and in what order."""

from dataclasses import dataclass

from max_evol.compiler import ir
from max_evol.compiler.ir import Block, Op, Value, static
from max_evol.compiler.ir.builder import IRBuilder
from max_evol.compiler.ir.static import Expr, Sym

AS_WRITTEN, REVERSED, TRANSPOSED, BANDED = range(4)
_BAND = 8


@dataclass(frozen=True)
class ProgramMapping:
    """How the source's programs are dealt out to the hardware's blocks."""

    order: int = AS_WRITTEN
    run: Sym | None = None  # a block takes this many programs in a row
    # This many blocks stay resident and take programs in turn, for this many rounds. Each program
    # that is left gets a block of its own, which the hardware gives to whichever core is free.
    resident: tuple[Sym, Sym] | None = None

    @property
    def is_linear(self) -> bool:
        return bool(self.run or self.resident) or self.order in (TRANSPOSED, BANDED)


def map_programs(
    body: Block, builder: IRBuilder, sizes: list[Expr], mapping: ProgramMapping
) -> Block | None:
    """Compute each `program_id` from a `block_id`, and return the new loop's body, if there is one.

        %row = program_id {axis=0}    ->    loop %first_program, %end
                                              do(%row): ...

    Programs may run in any order, so every order is legal unless they wait for each other.
    """
    old, body.ops = body.ops, []
    with builder.inside(body.ops):
        if not mapping.is_linear:
            ids = [builder.add(ir.BlockId(axis=axis), "int32") for axis in range(len(sizes))]
            _bind(builder, old, ids, sizes, mapping)
            return None
        block = builder.named(builder.add(ir.BlockId(axis=0), "int32"), "block")
        total = static.product(sizes)
        if mapping.resident:
            blocks, rounds = mapping.resident
            stays = builder.named(builder.binary("lt", block, blocks), "is_resident")
            taken = static.call("mul", static.call("sub", rounds, 1), blocks)
            first = builder.apply(
                "select", [stays, block, builder.binary("add", block, taken)], "int32"
            )
            count = builder.apply(
                "select", [stays, builder.constant(rounds), builder.constant(1)], "int32"
            )
            builder.named(first, "first_program")
            with builder.loop(builder.constant(0), count, "round_number") as turn:
                program = builder.named(
                    builder.binary("add", first, builder.binary("mul", turn, blocks)), "program"
                )
                _bind(builder, old, _split(builder, program, sizes, mapping), sizes, mapping)
        elif run := mapping.run:
            first = builder.named(builder.binary("mul", block, run), "first_program")
            end = builder.binary("min", builder.binary("add", first, run), total)
            with builder.loop(first, end, "program") as program:
                _bind(builder, old, _split(builder, program, sizes, mapping), sizes, mapping)
        else:
            _bind(builder, old, _split(builder, block, sizes, mapping), sizes, mapping)
            return None
    return body.ops[-1].blocks[0]


def _divide(builder: IRBuilder, x: Value, by: Value | Expr) -> Value:
    return builder.binary("idiv", x, by)


def _split(
    builder: IRBuilder, number: Value, sizes: list[Expr], mapping: ProgramMapping
) -> list[Value]:
    """Return the ids of the program that comes at this place in the order."""
    if len(sizes) == 1:
        return [number]
    across, down, *_ = sizes
    rest = []
    if len(sizes) == 3:
        plane = static.call("mul", across, down)
        rest, number = [_divide(builder, number, plane)], builder.binary("rem", number, plane)
    if mapping.order == TRANSPOSED:
        return [_divide(builder, number, down), builder.binary("rem", number, down), *rest]
    if mapping.order != BANDED:
        return [builder.binary("rem", number, across), _divide(builder, number, across), *rest]
    band = static.call("mul", _BAND, down)
    first = builder.named(
        builder.binary("mul", _divide(builder, number, band), _BAND), "band_start"
    )
    width = builder.named(
        builder.binary("min", builder.binary("sub", across, first), _BAND), "band_width"
    )
    place = builder.named(builder.binary("rem", number, band), "band_place")
    column = builder.binary("add", first, builder.binary("rem", place, width))
    return [column, _divide(builder, place, width), *rest]


def _bind(
    builder: IRBuilder, ops: list[Op], ids: list[Value], sizes: list[Expr], mapping: ProgramMapping
) -> None:
    if mapping.order == REVERSED:
        ids[0] = builder.binary("sub", static.call("sub", sizes[0], 1), ids[0])
    new = {}
    for op in (op for op in ops if isinstance(op, ir.ProgramId)):
        new[op.result] = ids[op.axis] if op.axis < len(ids) else builder.constant(0)
        if op.result.id in builder.names:
            builder.named(new[op.result], builder.names[op.result.id])
    rest = Block(ops=[op for op in ops if not isinstance(op, ir.ProgramId)])
    ir.replace_uses(rest, new)
    builder.ops += rest.ops
