"""Finds the axes along which a launch splits, from the launch itself or from one that is the same.

Each rewrite here gives a launch that is easier to prove things of, and the conditions under which
it computes what the source's does. The port tests those for the whole and for a part.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.analysis.partitioning import Partition, splits
from max_evol.compiler.analysis.row_loops import one_row_each
from max_evol.compiler.ir import Block, Op, Value, static
from max_evol.compiler.ir.builder import IRBuilder
from max_evol.compiler.ir.program import CheckedRange, Launch, ScalarArg, TensorArg
from max_evol.compiler.ir.static import Call, Expr, Number, Sym

type _Form = tuple[Launch, list[Expr]]


@functools.lru_cache(maxsize=256)
def free_axes(launch: Launch, summed: frozenset[str] = frozenset()) -> tuple[Partition, ...]:
    """Return the splits that are proved, those along an array's earlier axes first.

    The host reads the buffers in `summed` only to sum them over their first axis.
    """
    found: list[Partition] = []
    for form, conditions in _forms(_within_checked_ranges(launch), summed):
        known = [split.axes for split in found]
        new = (split for split in splits(form) if split.axes not in known)
        found += [replace(split, conditions=(*conditions, *split.conditions)) for split in new]
        if any(_leading_axis(launch, split) == 0 for split in found):
            break
    return tuple(sorted(found, key=functools.partial(_leading_axis, launch)))


def _leading_axis(launch: Launch, split: Partition) -> int:
    """Return the axis that it cuts in the largest array that it cuts. A batch's is 0."""
    ranks = {arg.buffer: len(arg.buffer_shape) for arg in launch.tensors().values()}
    return split.axes[max(split.axes, key=ranks.__getitem__)]


def _forms(launch: Launch, summed: frozenset[str]) -> Iterator[_Form]:
    yield launch, []
    if by_rows := one_row_each(launch, summed):
        yield by_rows
    decided, tests = _with_choices_made(launch, _usual_call(launch))
    values = _as_traced(decided)
    if tests or values:
        equalities = [static.call("eq", Sym(name), value) for name, value in values.items()]
        yield _with_values(decided, values), [*tests, *equalities]


def _usual_call(launch: Launch) -> dict[str, Number]:
    """Return the symbols of the benchmark's call, or else of the first."""
    case = next(
        (name for name in launch.hints if name.startswith("bench")), next(iter(launch.hints))
    )
    return launch.hints[case]


def _with_choices_made(launch: Launch, call: dict[str, Number]) -> _Form:
    """Choose between indices as one traced call does, as in `0 if batches == 1 else b`."""
    body, bindings = ir.copy(launch.kernel.body), Bindings(launch)
    defs, tests = ir.defining_ops(body), dict[Expr, None]()
    for op in [op for op in ir.walk(body) if op.fn == "select" and "int" in op.result.dtype]:
        test = ir.constant_of(op.args[0], defs)
        if test is None or not {*static.symbols(test := bindings.resolve(test))} <= call.keys():
            continue
        outcome = bool(static.evaluate(test, call))
        if (chosen := op.args[2 - outcome]).shape == op.result.shape:
            ir.replace_uses(body, {op.result: chosen})
            for block in ir.blocks(body):
                block.ops = [each for each in block.ops if each is not op]
            tests[test if outcome else static.call("not", test)] = None
    hints = {
        case: values
        for case, values in launch.hints.items()
        if all(static.evaluate(test, call | values) for test in tests)
    }
    return replace(launch, kernel=replace(launch.kernel, body=body), hints=hints), [*tests]


def _as_traced(launch: Launch) -> dict[str, Expr]:
    """Return what every traced call has for an integer, such as a chunk's length or their count."""
    calls, bindings = list(launch.hints.values()), Bindings(launch)
    in_grid = {name for extent in launch.grid for name in static.symbols(extent)}
    values: dict[str, Expr] = {
        name: value
        for name, value in calls[0].items()
        if name in in_grid and name not in launch.sizes and type(value) is int
        if all(call.get(name) == value for call in calls)
    }
    exprs = (*launch.grid, *bindings.names.values())
    counts = [
        count
        for count in dict.fromkeys(each for expr in exprs for each in _tile_counts(expr))
        if all({*static.symbols(count)} <= call.keys() for call in calls)
    ]
    taken = in_grid.union(*map(static.symbols, counts))
    known: list[Expr] = [*map(Sym, values), *counts]
    columns = {name: [call.get(name) for call in calls] for name in launch.sizes}
    # One that equals a size of the grid is taken for that, by the proof itself.
    usual = [column for name, column in columns.items() if name in taken]
    for name, column in columns.items():
        equal = (each for each in known if [static.evaluate(each, c) for c in calls] == column)
        if column not in usual and (found := next(equal, None)):
            values[name] = static.substitute(found, values)
    return values


def _tile_counts(expr: Expr) -> Iterator[Call]:
    if isinstance(expr, Call) and expr.op == "cdiv":
        yield expr
    elif isinstance(expr, Call) and expr.op == "mul":
        yield from (count for arg in expr.args for count in _tile_counts(arg))


def _with_values(launch: Launch, values: Mapping[str, Expr]) -> Launch:
    return launch.with_numbers(lambda expr: static.substitute(expr, values))


def _within_checked_ranges(launch: Launch) -> Launch:
    """Clamp each loaded index to the range that the source has checked it to be in."""
    ranges = {name: arg for name, arg in launch.tensors().items() if _has_range(launch, arg)}
    if not ranges:
        return launch
    body, args, bindings = ir.copy(launch.kernel.body), dict(launch.args), Bindings(launch)
    builder = IRBuilder(body, {})
    for holder, load in [
        (b, op) for b in ir.blocks(body) for op in b.ops if isinstance(op, ir.Load)
    ]:
        arg = ranges.get(load.parameter)
        if not (arg and arg.checked) or load.mask or load.result.dtype != arg.dtype:
            continue
        last = Sym(f"last of {load.parameter}")
        args[last.name] = ScalarArg(static.call("sub", arg.checked.below, 1), arg.dtype, False)
        for block, at in _where_in_range(holder, load, arg.checked, bindings, body):
            with builder.aside() as clamping:
                inside = builder.binary("max", builder.binary("min", load.result, last), 0)
            ir.replace_uses(block, {load.result: inside})
            block.ops[at:at] = clamping
    return replace(launch, kernel=replace(launch.kernel, body=body), args=args)


def _has_range(launch: Launch, arg: TensorArg) -> bool:
    if not arg.checked or arg.buffer in launch.definitions():
        return False
    below, first = arg.checked.below, next(iter(launch.hints.values()))
    return {*static.symbols(below)} <= {*launch.sizes} and type(
        static.evaluate(below, first)
    ) is int


def _where_in_range(
    holder: Block, load: ir.Load, checked: CheckedRange, bindings: Bindings, body: Block
) -> list[tuple[Block, int]]:
    """Return each block in which the loaded value is in range, and from which operation on."""
    if checked.unless is None:
        return [(holder, holder.ops.index(load) + 1)]
    defs = ir.defining_ops(body)

    def is_exception(value: Value) -> bool:
        known = ir.constant_of(value, defs)
        return known is not None and bindings.resolve(known) == checked.unless

    def tests_it(op: Op | None) -> bool:
        compares = op and op.fn in ("eq", "ne") and load.result in op.args
        return bool(op and compares and any(map(is_exception, op.args)))

    branches = (op for op in ir.find(holder, ir.If) if tests_it(defs.get(op.args[0])))
    return [(op.blocks[defs[op.args[0]].fn == "eq"], 0) for op in branches]
