"""Chooses which block of the hardware runs each of the source's programs, and in what order."""

from dataclasses import dataclass

from max_evol.tools.compiler import ir, static
from max_evol.tools.compiler.ir import Block, Op, Value
from max_evol.tools.compiler.static import Expr, Sym
from max_evol.tools.compiler.transforms.cleanup import replace_uses
from max_evol.tools.compiler.transforms.maker import Maker

AS_WRITTEN, REVERSED, TRANSPOSED, BANDED = range(4)
_BAND = 8


@dataclass(frozen=True)
class Sharing:
    order: int = AS_WRITTEN
    run: Sym | None = None  # a block takes this many programs in a row
    # This many blocks stay resident and take programs in turn, for this many rounds. Each program
    # that is left gets a block of its own, which the hardware gives to whichever core is free.
    resident: tuple[Sym, Sym] | None = None

    @property
    def is_linear(self) -> bool:
        return bool(self.run or self.resident) or self.order in (TRANSPOSED, BANDED)


def share_out(body: Block, make: Maker, rank: int, sharing: Sharing) -> Block | None:
    """Replaces `program_id` with `block_id`. Returns the body of the new loop, if there is one.

    Programs may run in any order, so every order is legal unless they wait for each other.
    """
    sizes: list[Expr] = [ir.grid_size(axis) for axis in range(rank)]
    old, body.ops = body.ops, []
    with make.inside(body.ops):
        if not sharing.is_linear:
            ids = [make.op("block_id", [], "int32", axis=axis) for axis in range(rank)]
            _bind(make, old, ids, sizes, sharing)
            return None
        block = make.named(make.op("block_id", [], "int32", axis=0), "block")
        total = static.product(sizes)
        if sharing.resident:
            blocks, rounds = sharing.resident
            stays = make.named(make.binary("lt", block, blocks), "is_resident")
            taken = static.call("mul", static.call("sub", rounds, 1), blocks)
            first = make.op("select", [stays, block, make.binary("add", block, taken)], "int32")
            count = make.op("select", [stays, make.constant(rounds), make.constant(1)], "int32")
            make.named(first, "first_program")
            with make.loop(make.constant(0), count, "round_number") as turn:
                program = make.named(
                    make.binary("add", first, make.binary("mul", turn, blocks)), "program"
                )
                _bind(make, old, _split(make, program, sizes, sharing), sizes, sharing)
        elif run := sharing.run:
            first = make.named(make.binary("mul", block, run), "first_program")
            end = make.binary("min", make.binary("add", first, run), total)
            with make.loop(first, end, "program") as program:
                _bind(make, old, _split(make, program, sizes, sharing), sizes, sharing)
        else:
            _bind(make, old, _split(make, block, sizes, sharing), sizes, sharing)
            return None
    return body.ops[-1].blocks[0]


def _divide(make: Maker, x: Value, by: Value | Expr) -> Value:
    return make.binary("idiv", x, by)


def _split(make: Maker, number: Value, sizes: list[Expr], sharing: Sharing) -> list[Value]:
    """The ids of the program that comes at this place in the order."""
    if len(sizes) == 1:
        return [number]
    across, down, *_ = sizes
    rest = []
    if len(sizes) == 3:
        plane = static.call("mul", across, down)
        rest, number = [_divide(make, number, plane)], make.binary("rem", number, plane)
    if sharing.order == TRANSPOSED:
        return [_divide(make, number, down), make.binary("rem", number, down), *rest]
    if sharing.order != BANDED:
        return [make.binary("rem", number, across), _divide(make, number, across), *rest]
    band = static.call("mul", _BAND, down)
    first = make.named(make.binary("mul", _divide(make, number, band), _BAND), "band_start")
    width = make.named(make.binary("min", make.binary("sub", across, first), _BAND), "band_width")
    place = make.named(make.binary("rem", number, band), "band_place")
    column = make.binary("add", first, make.binary("rem", place, width))
    return [column, _divide(make, place, width), *rest]


def _bind(
    make: Maker, ops: list[Op], ids: list[Value], sizes: list[Expr], sharing: Sharing
) -> None:
    if sharing.order == REVERSED:
        ids[0] = make.binary("sub", static.call("sub", sizes[0], 1), ids[0])
    new = {}
    for op in (op for op in ops if op.kind == "program_id"):
        axis = op.attrs["axis"]
        new[op.result] = ids[axis] if axis < len(ids) else make.constant(0)
        if op.result.id in make.names:
            make.named(new[op.result], make.names[op.result.id])
    rest = Block(ops=[op for op in ops if op.kind != "program_id"])
    replace_uses(rest, new)
    make.ops += rest.ops
