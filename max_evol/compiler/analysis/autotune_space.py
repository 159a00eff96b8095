"""Finds the values that an autotuned parameter may take without changing the source's meaning."""

import functools
from collections.abc import Iterator

from max_evol.compiler import ir
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.ir import static
from max_evol.compiler.ir.program import Launch, Program, launches
from max_evol.compiler.ir.static import Call, Expr, Number, Sym
from max_evol.compiler.schedule import Knob

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_SMALLEST_TILE = 16


def source_knobs(launch: Launch) -> list[Knob]:
    """Return a knob for each parameter that the source autotunes, but for Triton's own options."""
    names = dict.fromkeys(name for config in launch.configs for name in config)
    return [_knob(launch, name) for name in names if name not in _OPTIONS]


@functools.lru_cache(maxsize=256)
def traced_configs(launch: Launch) -> list[dict[str, Number]]:
    """Return the source's configs that the port takes in every traced call."""
    return [config for config in launch.configs if takes(launch, config)] or [*launch.configs[:1]]


def takes(launch: Launch, config: dict[str, Number]) -> bool:
    """Whether some tuned values pass the launcher's checks, and are as traced for each guard."""
    tuned = {f"config.{launch.prefix}{name}": value for name, value in config.items()}
    checks = [fact for fact in launch.facts if tuned.keys() & set(static.symbols(fact))]
    known = (hints | tuned for hints in launch.hints.values())
    if any(static.substitute(check, values) is False for values in known for check in checks):
        return False
    return all(config.get(name, value) == value for name, value in _guarded(launch).items())


def _guarded(launch: Launch) -> dict[str, Number]:
    """Return the tuned values that a guard reads, as they were traced."""
    resolve = Bindings(launch).resolve
    read = {name for guard in launch.kernel.guards for name in static.symbols(resolve(guard))}
    first, prefix = next(iter(launch.configs), {}), f"config.{launch.prefix}"
    return {name: value for name, value in first.items() if prefix + name in read}


def config_seeds(program: Program) -> list[dict[str, Number]]:
    """Return the source's configs as schedules. The nth takes the nth config of each kernel."""
    configured = [launch for launch in launches(program) if launch.configs]
    return [
        {
            launch.prefix + name: value
            for launch in configured
            for name, value in launch.configs[n % len(launch.configs)].items()
        }
        for n in range(max((len(launch.configs) for launch in configured), default=0))
    ]


def _knob(launch: Launch, name: str) -> Knob:
    """Return its knob.

    A tile goes beyond the source's own values only if the kernel steps by it.
    """
    values = [config[name] for config in launch.configs if name in config]
    symbol, resolve = Sym(f"config.{launch.prefix}{name}"), Bindings(launch).resolve
    results = (result for op in ir.walk(launch.kernel.body) for result in op.results)
    if not any(symbol in map(resolve, result.shape) for result in results):
        return Knob(launch.prefix + name, "option", values[0], tuple(sorted(set(values))), "layout")
    counts = {count.op for count in tile_counts(launch, symbol)}
    low, high = int(min(values)), int(max(values))
    if counts:
        low = min(low, max(low // 2, _SMALLEST_TILE))
    if counts == {"cdiv"} and is_always_masked(launch, symbol):
        high *= 2
    powers = (1 << n for n in range(high.bit_length()) if 1 << n >= low)
    return Knob(launch.prefix + name, "tile", values[0], tuple(sorted({*values, *powers})))


def tile_counts(launch: Launch, tile: Sym) -> set[Call]:
    """Return the divisions by a tile's length that size the grid or bound a loop."""
    body, resolve = launch.kernel.body, Bindings(launch).resolve
    defs = ir.defining_ops(body)
    bounds = (ir.constant_of(loop.high, defs) for loop in ir.find(body, ir.Loop))
    trips = [resolve(bound) for bound in bounds if bound is not None]
    return {found for expr in (*launch.grid, *trips) for found in _divisions(expr, tile)}


def is_always_masked(launch: Launch, tile: Sym) -> bool:
    """Whether every access to a tile of this length has a mask."""
    resolve, accesses = Bindings(launch).resolve, ir.find(launch.kernel.body, ir.FlatAccess)
    return all(op.mask for op in accesses if tile in map(resolve, op.offset.shape))


def _divisions(expr: Expr, symbol: Sym) -> Iterator[Call]:
    if isinstance(expr, Call):
        if expr.op in ("cdiv", "floordiv") and symbol.name in static.symbols(expr.args[1]):
            yield expr
        for arg in expr.args:
            yield from _divisions(arg, symbol)
