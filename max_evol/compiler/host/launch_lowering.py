"""Turns a recorded launch into a `Launch`: over the port's names, with its kernel lowered."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from max_evol.compiler.frontend.lower import lower_kernel
from max_evol.compiler.host import algebra, tuning
from max_evol.compiler.host.autograd import BACKWARD
from max_evol.compiler.host.naming import NameScope, unique
from max_evol.compiler.host.recorder import TraceState
from max_evol.compiler.host.statements import KernelLaunch, LaunchSample
from max_evol.compiler.ir import Arange, If, Kernel, find, grid_size, static, walk
from max_evol.compiler.ir.host import CONFIG, variables
from max_evol.compiler.ir.program import Branch, Launch, ScalarArg, Statement, TensorArg
from max_evol.compiler.ir.static import Expr, Number, Sym
from max_evol.failure import Failure, FailureError


@dataclass
class LaunchLowering:
    """Lowers the launches of one program, and collects the refusals of all its kernels."""

    trace_state: TraceState
    stale: bool = False  # a kernel writes more than its trace assumed
    refusals: list[Failure] = field(default_factory=list)
    _kernels: dict[str, Kernel] = field(default_factory=dict)

    def prefix(self, identity: object) -> str:
        """Return what starts a kernel's fields in `Config`: nothing if it is the only kernel."""
        if len(self.trace_state.tunings) == 1:
            return ""
        prefixes: dict[object, str] = {}
        for key, tuned in self.trace_state.tunings.items():
            stem = tuned.name.replace("_kernel", "").strip("_") or "kernel"
            prefixes[key] = unique(stem if stem.isidentifier() else tuned.name, prefixes.values())
        return f"{prefixes[identity].rstrip('_')}_"

    def config_names(self) -> dict[str, str]:
        """Return the port's name for each tuned symbol."""
        return {
            tuned.symbol(name).name: f"config.{self.prefix(key)}{name}"
            for key, tuned in self.trace_state.tunings.items()
            for name in (tuning.values(tuned.configs[0]) if tuned.configs else ())
        }

    def statements(
        self, recorded: KernelLaunch, scope: NameScope, facts: Sequence[Expr]
    ) -> list[Statement]:
        """Return a recorded launch as statements: none if it writes nothing or is refused."""
        samples = [sample for sample in recorded.samples if sample.case]
        try:
            return self._split(recorded, samples, scope, list(facts))
        except FailureError as error:  # the other kernels may have more to say
            self.refusals.append(error.failure)
            return []

    def refuse(self) -> None:
        """Raise with every construct that any kernel was refused for."""
        if self.refusals:
            first, *others = self.refusals
            lines = (line for f in others for line in f"{f.file}:{f.line}: {f.message}".split("\n"))
            known = f"{first.file}:{first.line}: {first.message}".split("\n")
            more = [line for line in dict.fromkeys(lines) if line not in known]
            raise FailureError(replace(first, message="\n".join([first.message, *more])))

    def _split(
        self,
        recorded: KernelLaunch,
        samples: list[LaunchSample],
        scope: NameScope,
        facts: list[Expr],
    ) -> list[Statement]:
        """Lower a launch, under a branch on each guard of its kernel that some case fails."""
        launch = self._launch(recorded, samples, scope, facts)
        scalars = {n: arg.value for n, arg in recorded.args.items() if isinstance(arg, ScalarArg)}
        scalars |= {grid_size(at).name: size for at, size in enumerate((*recorded.grid, 1, 1)[:3])}
        for name, expr in launch.kernel.statics:
            scalars[name] = static.substitute(expr, scalars)
        for guard in launch.kernel.guards:
            test = static.substitute(guard, scalars)
            others = [sample for sample in samples[1:] if not static.evaluate(test, sample.hints)]
            if others:
                meeting = [sample for sample in samples if sample not in others]
                then = self._split(recorded, meeting, scope, [*facts, test])
                otherwise = self._split(recorded, others, scope, [*facts, algebra.negation(test)])
                return [Branch(scope.resolve(test), tuple(then), tuple(otherwise))]
        if all(str(sample.case).partition(BACKWARD)[0] == "bench" for sample in samples):
            note = f"Only the benchmark sizes reach one launch of {launch.kernel.name}"
            self.trace_state.notes[f"{note}, so only a run on an accelerator checks it."] = None
        written = frozenset(launch.kernel.writes)
        if not written <= recorded.writes:
            self.stale = True
            for sample in recorded.samples:
                known = self.trace_state.writes.get(sample.site, frozenset())
                self.trace_state.writes[sample.site] = known | written
        return [launch] if written else []

    def _launch(
        self,
        recorded: KernelLaunch,
        samples: list[LaunchSample],
        scope: NameScope,
        facts: list[Expr],
    ) -> Launch:
        named = recorded.with_operands(scope.named)
        args = dict(named.args)
        for name, arg in args.items():
            if isinstance(arg, TensorArg):
                origins = {sample.origins[name] for sample in samples}
                origin = origins.pop() if len(origins) == 1 else None
                args[name] = replace(arg, buffer=scope.names[arg.buffer], origin=origin)
        known = [fact for fact in facts if set(static.symbols(fact)) <= scope.names.keys()]
        used = dict.fromkeys(variables([*recorded.operands(), *known]))
        symbols = {name: scope.names[name] for name in used if name in samples[0].hints}
        # A pass may hand the kernel a float that only the host has used so far.
        floats = (n for n in scope.names if all(isinstance(s.hints.get(n), float) for s in samples))
        given = symbols | {name: scope.names[name] for name in floats}
        hints: dict[str, dict[str, Number]] = {}
        for sample in samples:
            values = {text: sample.hints[n] for n, text in given.items() if tuning.TUNED not in n}
            if sample.case not in hints or values not in hints.values():
                hints[unique(str(sample.case), hints)] = values
        sizes = tuple(text for name, text in symbols.items() if name.startswith(algebra.SIZE))
        first = {text: samples[0].hints[name] for name, text in symbols.items()}
        for at, size in enumerate((*named.grid, 1, 1)[:3]):
            first[grid_size(at).name] = static.evaluate(size, first)
        tuned = self.trace_state.tunings[recorded.identity]
        return Launch(
            kernel=self._lower(recorded, args, first, sizes),
            args={n: arg for n, arg in args.items() if isinstance(arg, TensorArg | ScalarArg)},
            grid=named.grid,
            prefix=self.prefix(recorded.identity),
            configs=tuple(map(tuning.values, tuned.kept)),
            options=named.options,
            facts=tuple(map(scope.named, known)),
            hints=hints,
            sizes=sizes,
            names=tuple(
                (name, scope.named(expr))
                for expr, name in scope.statics.items()
                if set(static.symbols(expr)) <= symbols.keys()
            ),
        )

    def _lower(
        self,
        recorded: KernelLaunch,
        args: dict[str, Any],
        hints: dict[str, Number],
        sizes: tuple[str, ...],
    ) -> Kernel:
        seen = {n: arg.dtype if isinstance(arg, TensorArg) else arg for n, arg in args.items()}
        key = repr((id(recorded.identity), seen, hints, sizes))
        if key not in self._kernels:
            self._kernels[key] = lower_kernel(recorded.function, args, hints, sizes)
        kernel = self._kernels[key]
        if lengths := [name for name in _tile_lengths(kernel, args) if name not in sizes]:
            # Triton has no tile of length 0, so a division by one needs no care for signs.
            return self._lower(recorded, args, hints, (*sizes, *lengths))
        narrowed: list[str] = []
        tensors = ((name, arg) for name, arg in args.items() if isinstance(arg, TensorArg))
        for name in (n for n, arg in tensors if arg.by_value and arg.dtype == "int64"):
            # Triton types the number by its value, which shows wherever a product can overflow.
            narrow = lower_kernel(recorded.function, args, hints, sizes, [*narrowed, name])
            if _wide_products(narrow) < _wide_products(kernel):
                kernel, limit = narrow, "must fit in 32 bits"
                narrowed.append(name)
            else:
                limit = "is cut to 32 bits, unless `jax.enable_x64` is on"
            self.trace_state.notes[f"{kernel.name}'s {name} comes from `.item()`, and {limit}."] = (
                None
            )
        return kernel


def _tile_lengths(kernel: Kernel, args: dict[str, Any]) -> list[str]:
    """Return the host's variables that are the length of a tile, outside any branch."""
    optional = {inner for op in find(kernel.body, If) for inner in walk(op)}
    lengths = (op.result.shape[0] for op in find(kernel.body, Arange) if op not in optional)
    given = (args.get(length.name) for length in lengths if isinstance(length, Sym))
    values = (arg.value for arg in given if isinstance(arg, ScalarArg))
    names = (value.name for value in values if isinstance(value, Sym))
    return [name for name in dict.fromkeys(names) if not name.startswith(CONFIG)]


def _wide_products(kernel: Kernel) -> int:
    return sum(op.fn in ("mul", "shl") and op.result.dtype == "int64" for op in walk(kernel.body))
