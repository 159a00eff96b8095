"""Decides how wide the source's int64 arithmetic must be. JAX has 64 bits only on request."""

from collections.abc import Iterator
from typing import Literal

from max_evol.tools.compiler import ir
from max_evol.tools.compiler.ir import Block, Op, Value
from max_evol.tools.compiler.transforms.cleanup import replace_uses

type Width = Literal[
    "narrow",  # 32 bits are enough
    "either",  # the arrays are int64 or int32, as JAX is set up, and the kernel follows them
    "wide",  # it needs x64
]

_WIDE = ("int64", "uint64")
_GROWING = ("mul", "shl", "shr", "bitcast", "dot", "popc", "clz", "fold", "scan", "inline_asm")
_FOLDING = ("rem", "idiv", "and", "xor", "shr")
_LOADS, _STORES = ("read", "tile_in"), ("write", "update", "tile_out")


def needed_width(body: Block) -> Width:
    if wide_operation(body):
        return "wide"
    touched = (
        op.args[ir.index_count(op)] if op.kind == "write" else op.result
        for op in _memory(list(ir.walk(body)))
    )
    return "either" if any(value.dtype in _WIDE for value in touched) else "narrow"


def wide_operation(body: Block) -> Op | None:
    """One that needs 64 bits.

    An index fits its array, so a product that only addresses memory needs none. One that is stored
    or folded back into a smaller range may be there to pass 32 bits, and so may a product of data
    that is compared.
    """
    ops = list(ir.walk(body))
    for op in ops:
        if any(value.dtype in ("float64", "uint64") for value in _computed(op)):
            return op
        if op.kind == "static" and _is_source(op):
            return op
    starts = _tile_starts(ops)
    sources = [op for op in ops if _is_source(op) and op.results[0] not in starts]
    products = [op for op in sources if op.kind in ("mul", "shl")]
    data = _reach(ops, [op for op in ops if op.kind in _LOADS and op.result.shape])
    used_by = (
        (sources, _STORES),
        (products, _FOLDING),
        ([op for op in products if data.keys() & op.args], ir.COMPARISONS),
    )
    for origins, kinds in used_by:
        large = _reach(ops, origins)
        # Dividing a loop's range by its step folds nothing: the loop counts all the way back up.
        for op in (op for op in ops if op.kind in kinds and not op.attrs.get("counts_trips")):
            values = [op.args[ir.index_count(op)]] if op.kind in _STORES else op.args
            if found := next((large[value] for value in values if value in large), None):
                return found
    return None


def _reach(ops: list[Op], origins: list[Op]) -> dict[Value, Op]:
    """The numbers that are computed from these operations' results, each with its origin."""
    found = {value: op for op in origins for value in op.results}
    known = 0
    while known != len(found):
        known = len(found)
        for op in (op for op in ops if op.kind not in (*ir.MEMORY, *_LOADS)):
            for inputs, outputs in _flows(op):
                if origin := next((found[value] for value in inputs if value in found), None):
                    found |= {v: found.get(v, origin) for v in outputs if v.dtype != "bool"}
    return found


def _flows(op: Op) -> Iterator[tuple[list[Value], list[Value]]]:
    """Which values are computed from which. A loop's carries are each followed apart."""
    if op.kind not in ir.CONTROL:
        inner = [value for block in op.blocks for value in (*block.params, *block.yields)]
        yield [*op.args, *inner], [*op.results, *inner]
        return
    for i, result in enumerate(op.results):
        params = [block.params[i - len(op.results)] for block in op.blocks if op.kind != "if"]
        yield ir.sources(op, i), [result, *params]


def _tile_starts(ops: list[Op]) -> set[Value]:
    """A program's id or a loop's count, times the length of a tile: an index along one axis."""
    lengths = {op.result.shape[0] for op in ops if op.kind == "arange"}
    counts = {op.blocks[0].params[0] for op in ops if op.kind == "loop"}
    tiles: set[Value] = set()
    starts: set[Value] = set()
    for op in ops:
        if op.kind == "static" and op.exprs[0] in lengths:
            tiles.add(op.result)
        elif op.kind == "program_id" or (
            op.kind in ("cast", "idiv", "rem") and op.args[0] in counts
        ):
            counts.add(op.result)
        elif op.kind == "mul" and counts.intersection(op.args) and tiles.intersection(op.args):
            starts.add(op.result)
    return starts


def _memory(ops: list[Op]) -> list[Op]:
    return [op for op in ops if op.kind in ir.MEMORY]


def _computed(op: Op) -> list[Value]:
    return (
        [] if op.kind == "static" else [*op.results, *op.args[: 0 if op.kind == "cast" else None]]
    )


def _is_source(op: Op) -> bool:
    if not op.results or op.results[0].dtype not in _WIDE:
        return False
    if op.kind == "static":
        return isinstance(op.exprs[0], int) and not -(2**31) <= op.exprs[0] < 2**31
    if op.kind == "cast":
        return op.args[0].dtype == "uint32" or "float" in op.args[0].dtype
    return op.kind in _GROWING


def narrow(body: Block, names: dict[int, str]) -> None:
    """Retypes int64 as int32, and drops the casts that this leaves idle."""

    def retyped(values: list[Value]) -> list[Value]:
        return [Value(v.id, "int32", v.shape) if v.dtype == "int64" else v for v in values]

    same: dict[Value, Value] = {}

    def visit(block: Block) -> None:
        block.params, block.yields = retyped(block.params), retyped(block.yields)
        for op in block.ops:
            op.args, op.results = retyped(op.args), retyped(op.results)
            for inner in op.blocks:
                visit(inner)
            if op.kind == "cast" and op.args[0].dtype == op.result.dtype:
                same[op.result] = source = same.get(op.args[0], op.args[0])
                if op.result.id in names:
                    names.setdefault(source.id, names[op.result.id])
        block.ops = [op for op in block.ops if not same.keys() & op.results]

    visit(body)
    replace_uses(body, same)
