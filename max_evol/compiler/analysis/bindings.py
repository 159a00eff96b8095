"""Binds the static names of a kernel to the host's symbols, and to each traced call's values."""

import functools
from collections.abc import Mapping

from max_evol.compiler import ir
from max_evol.compiler.ir import static
from max_evol.compiler.ir.program import Launch, ScalarArg, TensorArg
from max_evol.compiler.ir.static import Expr, Number


class Bindings:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        grid = (*launch.grid, 1, 1, 1)[:3]
        # What the host passes to the kernel.
        self.parameters: dict[str, Expr] = {
            **{name: arg.value for name, arg in launch.args.items() if isinstance(arg, ScalarArg)},
            **{ir.grid_size(axis).name: size for axis, size in enumerate(grid)},
        }
        # Where each view starts in its array, by the parameter that points there.
        self.offsets = {n: a.offset for n, a in launch.args.items() if isinstance(a, TensorArg)}
        self._values: dict[Expr, tuple[int, ...]] = {}
        self.names = dict(self.parameters)
        for name, expr in launch.kernel.statics:
            self.names[name] = self.resolve(expr)

    def resolve(self, expr: Expr) -> Expr:
        """Rewrite an expression over the kernel's names as one over the host's symbols."""
        return static.substitute(expr, self.names)

    @functools.cached_property
    def examples(self) -> list[dict[str, Number]]:
        """The host's symbols in each traced call, under each of the source's configs."""
        prefix = f"config.{self._launch.prefix}"
        return [
            {**hints, **{prefix + name: value for name, value in config.items()}}
            for hints in self._launch.hints.values()
            for config in self._launch.configs or ({},)
        ]

    def values_of(self, expr: Expr) -> tuple[int, ...]:
        """Return an integer's value in each of `examples`, or nothing if one of them has none."""
        if expr not in self._values:
            names = sorted(set(static.symbols(expr)))
            keys = [tuple(map(known.get, names)) for known in self.examples]
            distinct = dict(zip(keys, self.examples, strict=True))  # few, of a thousand
            try:
                found = {key: int(static.evaluate(expr, known)) for key, known in distinct.items()}
                self._values[expr] = tuple(found[key] for key in keys)
            except (KeyError, ZeroDivisionError):
                self._values[expr] = ()
        return self._values[expr]

    def symbols(self, case_name: str, tuned: Mapping[str, Number]) -> dict[str, Number] | None:
        """Return the host's symbols in one traced call, or None if it skips this launch."""
        hints = self._launch.hints.get(case_name)
        if hints is None:
            return None
        return {**hints, **{f"config.{name}": value for name, value in tuned.items()}}
