"""Skips a launch that has nothing to do. Triton returns at once there, and Pallas would raise."""

import functools
from collections.abc import Container, Iterable, Mapping

from max_evol.compiler.emit.definitions import is_made_up
from max_evol.compiler.emit.generated import GeneratedCode
from max_evol.compiler.ir import static
from max_evol.compiler.ir.host import CONFIG, type_of
from max_evol.compiler.ir.program import Launch, ScalarArg, TensorArg
from max_evol.compiler.ir.static import Call, Expr, Sym
from max_evol.compiler.syntax import call, indented, literal, tuple_of


def unless_empty(launch: Launch, lines: list[str], fitted: Container[str]) -> list[str]:
    """Put a launch's lines under the test that it has a program to run and an element to write.

    A `fitted` tile is never longer than its axis, whatever its knob says.
    """
    names = {expr: name for name, expr in launch.names}
    tensors = launch.tensors()
    tests = _tests(launch, (_before_tiling(count, fitted) for count in launch.grid))
    shapes = (_tests(launch, tensors[name].buffer_shape) for name in launch.kernel.writes)
    first, *others = [[test for test in own if test not in tests] for own in shapes] or [[]]
    tests += [test for test in first if all(test in other for other in others)]
    if unchecked := _unchecked_sizes(launch, tests):
        lines = [str(call("_expect_nonempty", **_by_array(launch, unchecked))), *lines]
    if not tests:
        return lines
    # A back end may leave an output's fill to its kernel, and then never reads the array.
    read, written = GeneratedCode("\n".join(lines)).names, launch.definitions()
    outputs = {arg.buffer: arg for arg in tensors.values() if arg.buffer in written}
    results = [
        f"{name} = {_unwritten(arg, names)}"
        for name, arg in outputs.items()
        if arg.fresh or name not in read
    ]
    test = static.code(functools.reduce(functools.partial(static.call, "and"), tests), names)
    return [f"if {test}:", *indented(lines), *(["else:", *indented(results)] if results else [])]


def _unwritten(arg: TensorArg, names: Mapping[Expr, str]) -> object:
    """Write an output as it is when no program runs."""
    shape = tuple_of(static.code(size, names) for size in arg.buffer_shape)
    if arg.fresh:
        return call("jnp.empty", shape, type_of(arg.dtype).name)
    if arg.fill is None:
        return arg.buffer
    return call("jnp.full", shape, literal(arg.fill), type_of(arg.dtype).name)


def _before_tiling(count: Expr, fitted: Container[str]) -> Expr:
    """Return a count with each division by a fitted tile left out."""
    if not isinstance(count, Call):
        return count
    tile = count.args[-1]
    if count.op == "floordiv" and isinstance(tile, Sym) and tile.name in fitted:
        return count.args[0]
    return static.call(count.op, *(_before_tiling(arg, fitted) for arg in count.args))


def _tests(launch: Launch, counts: Iterable[Expr]) -> list[Expr]:
    """Return tests that all hold exactly where every count is positive."""
    found: list[Expr] = []
    for count in counts:
        if isinstance(count, Call) and count.op == "cdiv":
            found += _tests(launch, count.args[:1])
        elif isinstance(count, Call) and (count.op == "min" or _is_product(launch, count)):
            found += _tests(launch, count.args)
        elif isinstance(count, Sym) and count.name in launch.sizes:
            found.append(_representative(launch, count))
        elif not (isinstance(count, Sym) and count.name.startswith(CONFIG)):
            found.append(static.call("gt", count, 0))
    return [test for test in dict.fromkeys(found) if test is not True]


def _is_product(launch: Launch, count: Call) -> bool:
    """Whether it multiplies numbers that cannot both be negative."""
    symbols = static.symbols(count)
    return count.op == "mul" and all(n in launch.sizes or n.startswith(CONFIG) for n in symbols)


def _representative(launch: Launch, size: Sym) -> Sym:
    """Return one symbol for all the sizes that the host code has checked to be equal."""
    equal = {size.name}
    for fact in launch.facts * 2:
        if isinstance(fact, Call) and fact.op == "eq":
            sides = {arg.name if isinstance(arg, Sym) else "" for arg in fact.args}
            equal |= sides if sides & equal and sides <= {*launch.sizes} else set()
    return Sym(min(equal, key=lambda name: (len(name), name)))


def _unchecked_sizes(launch: Launch, tests: list[Expr]) -> list[str]:
    """Return the other sizes that the kernel's proofs take to be positive."""
    tensors, kernel = launch.tensors(), launch.kernel
    exprs = [arg.value for arg in launch.args.values() if isinstance(arg, ScalarArg)]
    exprs += [n for name in (*kernel.reads, *kernel.writes) for n in tensors[name].buffer_shape]
    sizes = (Sym(name) for expr in exprs for name in static.symbols(expr) if name in launch.sizes)
    kept = (_representative(launch, size) for size in sizes if not _is_fixed(launch, size))
    return [size.name for size in dict.fromkeys(kept) if size not in tests]


def _by_array(launch: Launch, sizes: list[str]) -> dict[str, str]:
    """Return what to check by its name: an array's count of elements, for several of its sizes."""
    checks: dict[str, str] = {}
    left = list(sizes)
    touched = (launch.tensors()[name] for name in (*launch.kernel.reads, *launch.kernel.writes))
    for arg in (arg for arg in touched if not arg.fresh):
        own = [
            size.name for size in arg.buffer_shape if isinstance(size, Sym) and size.name in left
        ]
        plain = all(
            isinstance(size, Sym) and size.name in launch.sizes for size in arg.buffer_shape
        )
        if plain and (len(own) > 1 or any(is_made_up(size, [arg.buffer]) for size in own)):
            checks[f"{arg.buffer}_elements"] = f"{arg.buffer}.size"
            left = [size for size in left if size not in own]
    return checks | {size: size for size in left}


def _is_fixed(launch: Launch, size: Sym) -> bool:
    """Whether the host code has checked that a size is some positive number."""
    facts = (fact for fact in launch.facts if isinstance(fact, Call) and fact.op == "eq")
    return any(f.args[0] == size and isinstance(f.args[1], int) and f.args[1] > 0 for f in facts)
