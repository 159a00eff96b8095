"""Finds that a launch is an earlier one at other arguments, so that they share a function.

A training pass holds the bodies of the functions that inference calls, so its launches have the
caller's numbers where theirs have parameters:

    kernel[cdiv(T_2, 64)](k, T_2, 64)    is    kernel[cdiv(T, BT)](x, T, BT)    at T=T_2, BT=64
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.atoms import Atoms
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.ir import static
from max_evol.compiler.ir.host import CONFIG
from max_evol.compiler.ir.program import Launch, ScalarArg, TensorArg
from max_evol.compiler.ir.static import Call, Expr, Sym


@dataclass(frozen=True)
class LaunchInstance:
    """What an earlier launch's variables stand for in a later one."""

    numbers: dict[str, Expr]
    buffers: dict[str, str]


def instance_of(general: Launch, launch: Launch) -> LaunchInstance | None:
    """Return how `general` computes what `launch` does, if it does and was traced for its calls."""
    if _outline(general) != _outline(launch):
        return None
    pairs = list(zip(_numbers(general), _numbers(launch), strict=True))
    numbers: dict[str, Expr] = {}
    for pattern, value in pairs:
        if isinstance(pattern, Sym) and not pattern.name.startswith(CONFIG):
            numbers.setdefault(pattern.name, value)
    for pattern, value in pairs:
        _bind_inside(pattern, value, numbers)
    if not {*general.uses()} <= {*numbers, *_buffers(general), *dict(general.names)}:
        return None
    atoms = Atoms(launch.sizes)

    def same(pattern: Expr, value: Expr) -> bool:
        given = static.substitute(pattern, numbers)
        sizes = [{*static.symbols(each)} for each in (given, value)]
        are_sizes = all(names and names <= {*launch.sizes} for names in sizes)
        return repr(given) == repr(value) or (
            are_sizes and atoms.of_expr(given) == atoms.of_expr(value)
        )

    if not all(same(*pair) for pair in pairs) or not _was_traced(general, launch, numbers):
        return None
    checked = {static.substitute(guard, numbers) for guard in _guards(general)} & _guards(launch)
    facts = {static.substitute(fact, numbers) for fact in general.facts} - checked
    if not all(fact is True or fact in launch.facts or _is_trivial(fact) for fact in facts):
        return None
    buffers = dict(zip(_buffers(general), _buffers(launch), strict=True))
    return LaunchInstance(numbers, buffers)


def _guards(launch: Launch) -> set[Expr]:
    """Return what the kernel itself checks, over the host's symbols."""
    return {*map(Bindings(launch).resolve, launch.kernel.guards)}


def _buffers(launch: Launch) -> list[str]:
    return [arg.buffer for arg in launch.tensors().values()]


def _outline(launch: Launch) -> object:
    """Return all of a launch but its numbers and the names of its variables."""
    buffers, kernel = _buffers(launch), launch.kernel
    args = {
        name: replace(arg, buffer=str(buffers.index(arg.buffer)), origin=None)
        if isinstance(arg, TensorArg)
        else arg
        for name, arg in launch.with_numbers(lambda _: 0).args.items()
    }
    settings = launch.prefix, launch.configs, [*launch.options], len(launch.grid)
    return kernel.name, kernel.file, args, settings, kernel.statics, _described(kernel.body, {})


def _described(block: ir.Block, numbers: dict[ir.Value, int]) -> object:
    def values(given: list[ir.Value]) -> object:
        return [(numbers.setdefault(v, len(numbers)), v.dtype, v.shape) for v in given]

    def operation(op: ir.Op) -> object:
        inner = [_described(each, numbers) for each in op.blocks]
        return type(op), repr(op.attributes), values(op.args), inner, values(op.results)

    return values(block.params), [*map(operation, block.ops)], values(block.yields)


def _numbers(launch: Launch) -> Iterator[Expr]:
    for arg in launch.args.values():
        if isinstance(arg, ScalarArg):
            yield arg.value
        else:
            yield from (*arg.buffer_shape, arg.offset, *arg.shape, *arg.strides)
            yield from arg.checked.numbers() if arg.checked else ()
    yield from (*launch.grid, *launch.options.values())


def _bind_inside(pattern: Expr, value: Expr, numbers: dict[str, Expr]) -> None:
    """Guess the variables that occur only inside expressions, such as the sizes of a product."""
    if isinstance(pattern, Sym) and not pattern.name.startswith(CONFIG):
        numbers.setdefault(pattern.name, value)
    elif isinstance(pattern, Call) and isinstance(value, Call) and pattern.op == value.op:
        for pair in zip(pattern.args, value.args, strict=False):
            _bind_inside(*pair, numbers)


def _was_traced(general: Launch, launch: Launch, numbers: Mapping[str, Expr]) -> bool:
    """Whether each traced call of `launch` is one of `general`, whose lowering then admits it."""
    symbols = {name for value in numbers.values() for name in static.symbols(value)}
    return all(
        symbols <= hints.keys()
        and {name: static.evaluate(value, hints) for name, value in numbers.items()}
        in general.hints.values()
        for hints in launch.hints.values()
    )


def _is_trivial(fact: Expr) -> bool:
    return isinstance(fact, Call) and fact.op == "eq" and fact.args[0] == fact.args[1]
