"""Writes a launch as a `pallas_call` for the Triton back end."""

import functools
from collections.abc import Callable
from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.poly import Poly
from max_evol.compiler.backends.triton.kernel import write_kernel
from max_evol.compiler.backends.triton.passes import TritonOptions, run_passes
from max_evol.compiler.backends.triton.state import BlockWindow, TritonKernel
from max_evol.compiler.emit.launch import LaunchWriter
from max_evol.compiler.emit.module import ModuleWriter
from max_evol.compiler.emit.names import Names, free_name
from max_evol.compiler.emit.operations import LOWERING_RULES
from max_evol.compiler.emit.printer import PallasPrinter
from max_evol.compiler.ir import Block, static
from max_evol.compiler.ir.program import Launch, Program, launches
from max_evol.compiler.ir.static import Number
from max_evol.compiler.memory.refs import Ref
from max_evol.compiler.passes.materialise import Materialiser
from max_evol.compiler.passes.runner import PassRunner
from max_evol.compiler.schedule import Schedule
from max_evol.compiler.syntax import Code, call, tuple_of

_USUAL = {"num_warps": 4, "num_stages": 3}  # Triton's defaults


@functools.lru_cache(maxsize=64)
def lowered(launch: Launch, options: TritonOptions) -> TritonKernel:
    return run_passes(launch, options, PassRunner(launch))


def write_launch(
    module: ModuleWriter, schedule: Schedule, launch: Launch, respelled: Callable[[str], str] = str
) -> list[str]:
    """Return a launch's lines. `respelled` gives the module's names to Pallas and the helpers."""
    kernel = lowered(launch, TritonOptions.of(schedule, launch))
    launch, width = kernel.launch, kernel.width
    host = LaunchWriter(launch, kernel.indexing, "wide" if module.program.needs_x64 else width)
    refs = kernel.refs
    written = [ref for ref in refs if ref.written]
    lines = host.untouched(written)
    if not written:
        return lines
    text = write_kernel(kernel, module.needs_x64)
    name = module.add_kernel(launch, replace(text, body=tuple(map(respelled, text.body))))
    inputs = [ref for ref in refs if not ref.written] + [
        ref for ref in written if not ref.arg.fresh
    ]
    lines += host.checks(guard for ref in refs for guard in ref.guards)
    lines += host.index_check(refs, flat_too=kernel.measures_offsets)
    specs = {ref: _spec(module, host, kernel, ref) for ref in refs}
    lines += _share(specs, refs, module.host_names)
    blocked = any(window for windows in kernel.windows.values() for window in windows)

    def listed(items: list[object]) -> object:
        return items[0] if len(items) == 1 else f"[{', '.join(map(str, items))}]"

    position = {ref: i for i, ref in enumerate(inputs)}
    aliases = {position[ref]: i for i, ref in enumerate(written) if ref in position}
    options = {option: _option(module.program, launch, host, option) for option in _USUAL}
    bound = host.kernel(name, text, len(inputs), module.host_names)
    lines += bound.lines
    in_specs = [*(specs[ref] for ref in inputs), *bound.specs("pl.BlockSpec()")]
    code = call(
        "pl.pallas_call",
        bound.code,
        out_shape=listed([host.out_shape(ref) for ref in written]),
        grid=host.shape(launch.grid),
        in_specs=f"[{', '.join(in_specs)}]" if blocked else None,
        out_specs=listed([specs[ref] for ref in written]) if blocked else None,
        input_output_aliases=aliases or None,
        compiler_params=call(respelled("plgpu.CompilerParams"), **options),
        interpret="_on_cpu()",
    ).then(f"({', '.join([*map(host.operand, inputs), *bound.operands()])})")
    lines.append(f"{', '.join(ref.arg.buffer for ref in written)} = {code}")
    return lines + [line for ref in written for line in host.restore(ref, Code(ref.arg.buffer))]


def _share(specs: dict[Ref, str], refs: list[Ref], taken: set[str]) -> list[str]:
    """Gives a name to each spec that is written more than once."""
    lines = []
    for ref in refs:
        text = specs[ref]
        uses = sum(
            1 + (other.written and not other.arg.fresh) for other in refs if specs[other] == text
        )
        if uses > 1 and "lambda" in text:
            name = free_name(f"{ref.arg.buffer}_block", (*taken, *specs.values()))
            specs.update({key: name for key, spec in specs.items() if spec == text})
            lines.append(f"{name} = {text}")
    return lines


def fixed_option(program: Program, launch: Launch, name: str) -> Number | None:
    """Return the source's value, unless it follows the sizes or differs among launches."""
    if configured := [config[name] for config in launch.configs if name in config]:
        return configured[0]
    sharing = (other for other in launches(program) if other.prefix == launch.prefix)
    first, *others = {other.options.get(name, _USUAL[name]) for other in (launch, *sharing)}
    return first if isinstance(first, int) and not others else None


def _option(program: Program, launch: Launch, host: LaunchWriter, name: str) -> str:
    """Write an option.

    Where the source has no one value, 0 in the Config leaves each launch its own.
    """
    tuned, given = f"config.{launch.prefix}{name}", launch.options.get(name, _USUAL[name])
    if fixed_option(program, launch, name) is not None or given == static.Sym(tuned):
        return tuned
    return f"{tuned} or {host.code(given).at_least(2)}"


def _spec(module: ModuleWriter, host: LaunchWriter, kernel: TritonKernel, ref: Ref) -> str:
    launch, windows = kernel.launch, kernel.windows[ref]
    if not any(windows):
        return "pl.BlockSpec()"
    indexing = kernel.indexing

    def length(window: BlockWindow | None, size: static.Expr) -> object:
        if window is None:
            return host.code(size)
        return window.length and host.code(indexing.atoms.to_expr(window.length))

    shape = tuple_of(map(length, windows, host.sizes(ref)))
    builder = Materialiser(indexing, Block(), {}, on_host=True)
    block = Block(ops=builder.ops)
    wishes: dict[int, str] = {}
    for axis in range(len(launch.grid)):
        block.params.append(builder.new("int32", ()))
        builder.offer_as(indexing.program(axis), block.params[-1])
        wishes[block.params[-1].id] = _axis_name(launch, axis, module.host_names, wishes)
    block.yields = [builder.value(window.index if window else Poly()) for window in windows]
    names = Names(block, wishes, ())
    names.inlined |= {op.result for op in block.ops}
    printer = PallasPrinter(LOWERING_RULES, names, host.names)
    params = [printer.name(param, wishes[param.id]) for param in block.params]
    index = tuple_of(map(printer.text, block.yields))
    return f"pl.BlockSpec({shape}, lambda {', '.join(params)}: {index})"


def _axis_name(launch: Launch, axis: int, taken: set[str], chosen: dict[int, str]) -> str:
    names = dict(launch.kernel.names)
    ids = ir.find(launch.kernel.body, ir.ProgramId)
    wishes = [names[op.result.id] for op in ids if op.axis == axis and op.result.id in names]
    wish = next((name for name in wishes if name not in taken), "ijk"[axis])
    return free_name(wish, (*taken, *chosen.values()))
