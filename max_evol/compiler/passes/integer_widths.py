"""Decides how wide the source's int64 arithmetic must be. JAX has 64 bits only on request."""

from dataclasses import replace
from typing import Literal

from max_evol.compiler import ir
from max_evol.compiler.analysis.dataflow import reach
from max_evol.compiler.ir import Block, Op, Value
from max_evol.compiler.passes.cleanup import share_subexpressions
from max_evol.compiler.passes.state import KernelLowering
from max_evol.compiler.refusals import RefusedError

type Width = Literal[
    "narrow",  # 32 bits are enough
    "either",  # the arrays are int64 or int32, as JAX is set up, and the kernel follows them
    "wide",  # it needs x64
]

_WIDE = ("int64", "uint64")
_GROWING = ("mul", "shl", "shr", "bitcast", "popc", "clz")
_FOLDING = ("rem", "idiv", "and", "xor", "shr")


def needed_width(body: Block) -> Width:
    if wide_operation(body):
        return "wide"
    touched = (op.results[0] if op.results else op.stored for op in ir.find(body, ir.MemoryOp))
    return "either" if any(value and value.dtype in _WIDE for value in touched) else "narrow"


def wide_operation(body: Block) -> Op | None:
    """Return an operation that needs 64 bits, if there is one.

    An index fits its array, so a product that only addresses memory needs none. One that is stored
    or folded back into a smaller range may be there to pass 32 bits, and so may a product of data
    that is compared, or a sum of data that is stored. Dividing an index folds nothing.
    """
    share_subexpressions(body := ir.copy(body))  # an index may be written out again elsewhere
    ops = list(ir.walk(body))
    for op in ops:
        if any(value.dtype in ("float64", "uint64") for value in _computed(op)):
            return op
        if isinstance(op, ir.Constant) and _is_source(op):
            return op
    sources, products = _sources(ops), _products(ops)
    accesses = ir.find(body, ir.MemoryOp)
    loads = [op for op in accesses if op.results]
    loaded, data = reach(ops, loads), reach(ops, (op for op in loads if op.result.shape))
    # Dividing a loop's range by its step folds nothing: the loop counts all the way back up.
    trips: list[Op] = [op for op in ir.find(body, ir.Elementwise) if op.counts_trips]
    folds = [op for op in ops if op.fn in _FOLDING and op not in trips]
    compared = [op for op in ops if op.fn in ir.COMPARISONS]
    stored = [op.stored for op in accesses if op.stored]
    swaps = (
        op for op in accesses if isinstance(op, ir.Atomic | ir.Update) and op.combiner == "cas"
    )
    stored += [op.args[-1] for op in swaps]  # what they compare with memory
    offsets = [op.offset for op in ir.find(body, ir.FlatAccess)]
    offsets += [index for op in ir.find(body, ir.RefAccess) for index in op.indices]
    indices = _summands(ops, offsets) - data.keys()
    used_as = (
        ([*sources, *_long_sums(ops, data)], stored),
        (products, _arguments([op for op in folds if op.fn != "idiv"])),
        ([op for op in products if op.result not in indices], _arguments(folds)),
        ([op for op in products if loaded.keys() & op.args], _arguments(trips)),
        ([op for op in products if data.keys() & op.args], _arguments(compared)),
    )
    for origins, values in used_as:
        large = reach(ops, origins)
        if found := next((large[value] for value in values if value in large), None):
            return found
    return None


def measures_offsets(body: Block) -> bool:
    """Whether a flat offset is compared, divided or a loop's bound, and so must fit as a whole."""
    ops = list(ir.walk(body))
    measures = [op for op in ops if op.fn in (*ir.COMPARISONS, "min", "max", "idiv")]
    bounds = [bound for op in ops if isinstance(op, ir.Loop) for bound in op.args[:2]]
    return not reach(ops, _products(ops)).keys().isdisjoint([*_arguments(measures), *bounds])


def _summands(ops: list[Op], offsets: list[Value]) -> set[Value]:
    """Return the values that these offsets are sums and multiples of, and so are no larger."""
    found = set(offsets)
    for op in reversed(ops):
        grows = op.fn in ("add", "mul", "cast") or isinstance(op, ir.Rearranging)
        if grows and op.result in found:
            found.update(op.args)
    return found


def _arguments(ops: list[Op]) -> list[Value]:
    return [arg for op in ops for arg in op.args]


def _sources(ops: list[Op]) -> list[Op]:
    starts = _tile_starts(ops)
    return [op for op in ops if _is_source(op) and op.results[0] not in starts]


def _products(ops: list[Op]) -> list[Op]:
    return [op for op in _sources(ops) if op.fn in ("mul", "shl")]


def _long_sums(ops: list[Op], data: dict[Value, Op]) -> list[Op]:
    """Return the sums of 32-bit data that the source widened, to keep them from wrapping."""
    casts = (op for op in ops if op.fn == "cast" and op.args[0] in data)
    types = "int32", "int64"
    widened = reach(ops, (op for op in casts if (op.args[0].dtype, op.result.dtype) == types))
    return [
        op
        for op in ops
        if op.fn in ("add", "sub")
        or isinstance(op, ir.Cumsum)
        or (isinstance(op, ir.Reduce) and op.combiner == "sum")
        if op.result.dtype == "int64" and all(arg in widened for arg in op.args)
    ]


def _tile_starts(ops: list[Op]) -> set[Value]:
    """Return the products of a program's id or a loop's count and a tile's length."""
    lengths = {op.result.shape[0] for op in ops if isinstance(op, ir.Arange)}
    counts = {op.blocks[0].params[0] for op in ops if isinstance(op, ir.Loop)}
    tiles: set[Value] = set()
    starts: set[Value] = set()
    constants = {op.result: op.expr for op in ops if isinstance(op, ir.Constant)}

    def counts_on(op: Op) -> bool:
        """Whether it shifts a count by a size, or turns it round, as a loop that runs backward."""
        others = [constants.get(arg) for arg in op.args if arg not in counts]
        if op.fn in ("add", "sub"):
            return len(others) == 1 and others[0] is not None
        return (op.fn, others) in (("mul", [-1]), ("neg", []))

    for op in ops:
        if isinstance(op, ir.Constant) and op.expr in lengths:
            tiles.add(op.result)
        elif (
            isinstance(op, ir.ProgramId)
            or (op.fn in ("cast", "idiv", "rem") and op.args[0] in counts)
            or counts_on(op)
        ):
            counts.add(op.result)
        elif op.fn == "mul" and counts.intersection(op.args) and tiles.intersection(op.args):
            starts.add(op.result)
    return starts


def _computed(op: Op) -> list[Value]:
    return (
        []
        if isinstance(op, ir.Constant)
        else [*op.results, *op.args[: 0 if op.fn == "cast" else None]]
    )


def _is_source(op: Op) -> bool:
    if not op.results or op.results[0].dtype not in _WIDE:
        return False
    if isinstance(op, ir.Constant):
        return isinstance(op.expr, int) and not -(2**31) <= op.expr < 2**31
    if op.fn == "cast":
        return op.args[0].dtype == "uint32" or "float" in op.args[0].dtype
    return op.fn in _GROWING or isinstance(op, ir.Dot | ir.Combining | ir.InlineAsm)


def narrow_integers(body: Block, names: dict[int, str]) -> None:
    """Retype int64 as int32, and drop the casts that this leaves idle.

    %0 = cast %pid : int64
    %1 = mul %0, n : int64    ->    %1 = mul %pid, n : int32
    """
    ir.retype(body, lambda v: replace(v, dtype="int32") if v.dtype == "int64" else v)
    same: dict[Value, Value] = {}
    for op in ir.walk(body):
        if op.fn == "cast" and op.args[0].dtype == op.result.dtype:
            same[op.result] = source = same.get(op.args[0], op.args[0])
            if op.result.id in names:
                names.setdefault(source.id, names[op.result.id])
    for block in list(ir.blocks(body)):
        block.ops = [op for op in block.ops if not same.keys() & op.results]
    ir.replace_uses(body, same)


def require_32_bits(kernel: KernelLowering, refusal: str) -> None:
    """Narrow the integers for a target that has no 64 bits, or refuse a kernel that needs them."""
    if wide := wide_operation(kernel.body):
        raise RefusedError(refusal, wide.line)
    kernel.measures_offsets = measures_offsets(kernel.body)
    narrow_integers(kernel.body, kernel.names)
