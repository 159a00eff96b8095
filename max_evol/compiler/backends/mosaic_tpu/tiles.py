"""Lets autotuned tiles grow to a TPU's sizes, where the kernel steps by them."""

from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.autotune_space import (
    is_always_masked,
    source_knobs,
    takes,
    tile_counts,
)
from max_evol.compiler.analysis.axes import MIXING
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.ir import static
from max_evol.compiler.ir.program import Launch, Program, ScalarArg, host_reads, launches
from max_evol.compiler.ir.static import Expr, Number, Sym
from max_evol.compiler.schedule import Knob

_SIZES = (128, 256, 512, 1024)
_USUAL = 512


def grown(program: Program, launch: Launch) -> tuple[list[Knob], dict[str, Expr]]:
    """Return the source's knobs, and by name the value that stands for each that has no mask.

    Such a tile is used only where it divides its extent. Otherwise the extent is one tile.
    """
    knobs, fitted, chosen = [], {}, dict[str, Number]()
    for knob in source_knobs(launch):
        symbol, name = Sym(f"config.{knob.name}"), knob.name.removeprefix(launch.prefix)
        peers = [other for other in launches(program) if other.prefix == launch.prefix]
        steps = [_steps(peer, symbol) for peer in peers]
        if knob.kind != "tile" or None in steps or host_reads(program, knob.name):
            if knob.kind == "tile":
                allowed = (n for n in knob.choices if _all_take(peers, chosen | {name: n}))
                chosen[name] = max(allowed, default=knob.default)
            knobs.append(replace(knob, default=chosen.get(name, knob.default)))
            continue
        knobs.append(replace(knob, default=_USUAL, choices=_SIZES))
        if (extent := _steps(launch, symbol)) is not True and extent is not None:
            divides = static.call("eq", static.call("mod", extent, symbol), 0)
            fitted[name] = static.call("if", divides, symbol, extent)
    return knobs, fitted


def _all_take(peers: list[Launch], changes: dict[str, Number]) -> bool:
    """Whether the source's own checks, such as its pruner's, pass in every traced call."""
    return all(takes(peer, peer.configs[0] | changes) for peer in peers)


def substituted(launch: Launch, fitted: dict[str, Expr]) -> Launch:
    values = {f"config.{launch.prefix}{name}": expr for name, expr in fitted.items()}
    args = {
        name: replace(arg, value=static.substitute(arg.value, values))
        if isinstance(arg, ScalarArg)
        else arg
        for name, arg in launch.args.items()
    }
    grid = tuple(static.substitute(size, values) for size in launch.grid)
    facts = tuple(fact for fact in launch.facts if values.keys().isdisjoint(static.symbols(fact)))
    return replace(launch, args=args, grid=grid, facts=facts)


def _steps(launch: Launch, symbol: Sym) -> Expr | None:
    """Return True if any size is safe, the extent if any that divides it is, and otherwise None."""
    counts, resolve = tile_counts(launch, symbol), Bindings(launch).resolve
    guards = (static.symbols(resolve(guard)) for guard in launch.kernel.guards)
    if not counts or any(symbol.name in names for names in guards):
        return None
    if any(count.args[1] != symbol for count in counts):
        return None
    if {count.op for count in counts} == {"cdiv"} and is_always_masked(launch, symbol):
        return True
    extents = {count.args[0] for count in counts}
    mixes = any(isinstance(op, MIXING) for op in ir.walk(launch.kernel.body))
    return extents.pop() if len(extents) == 1 and not mixes else None
