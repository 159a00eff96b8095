"""Assembles a port: host functions around a target's launches, with the imports that it needs."""

import functools
import subprocess
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from ruff import find_ruff_bin

from max_evol.compiler import ir
from max_evol.compiler.emit.comments import with_real_comments
from max_evol.compiler.emit.definitions import runtime_definitions
from max_evol.compiler.emit.empty_launches import unless_empty
from max_evol.compiler.emit.generated import GeneratedCode
from max_evol.compiler.emit.host import taken_names, write_constant, write_function
from max_evol.compiler.emit.kernel import KernelText
from max_evol.compiler.emit.launchers import Launchers
from max_evol.compiler.emit.names import free_name
from max_evol.compiler.emit.suffixes import Suffixes, flags_of
from max_evol.compiler.emit.summary import write_summary
from max_evol.compiler.emit.tidy.hosts import tidy_hosts
from max_evol.compiler.emit.tidy.kernels import shorten_fills, tidy_kernel
from max_evol.compiler.emit.tidy.numbered import Renamings
from max_evol.compiler.emit.trees import reads, variables
from max_evol.compiler.emit.twins.flags import merge_flags
from max_evol.compiler.emit.twins.float_types import merge_float_types
from max_evol.compiler.emit.twins.forms import described_once, name_for_types, pullback_names
from max_evol.compiler.emit.twins.functions import KernelTraits, PortFunctions
from max_evol.compiler.emit.twins.platforms import merge_platforms, platform_branches
from max_evol.compiler.ir.program import Launch, Program, launches
from max_evol.compiler.ir.static import Number
from max_evol.compiler.notes import with_new_names
from max_evol.compiler.refusals import Refusals
from max_evol.compiler.syntax import call, indented

HELPERS_HEADING = "# The rest is not particular to these kernels."
_SMALL_HEADING = "# The checks also run with this, to reach what their small inputs would not."
_FORMER_HEADING = "# For code that was written against an earlier port."
_STAND_INS_HEADING = "# These stand in where a tuned kernel cannot run, as on a CPU."
# The helpers that run while a port is imported, and so cannot stand last with the others.
_DECORATING = "_Split", "_fitting", "_launcher", "_with_gradient", "_with_vjp"
_STANDARD = "contextvars", "dataclasses", "functools", "math", "operator"
_IMPORTS = (
    {
        **{name: f"import {name}" for name in _STANDARD},
        "Callable": "from collections.abc import Callable",
        "Sequence": "from collections.abc import Sequence",
        "ThreadPoolExecutor": "from concurrent.futures import ThreadPoolExecutor",
        "Any": "from typing import Any",
        "NamedTuple": "from typing import NamedTuple",
    },
    {
        "jax": "import jax",
        "jnp": "import jax.numpy as jnp",
        "np": "import numpy as np",
        "lax": "from jax import lax",
        "pl": "from jax.experimental import pallas as pl",
        "get_backend": "from jax.extend.backend import get_backend",
    },
)


@dataclass
class ModuleWriter:
    """Collects the kernels and notes of a back end's launches, and writes the whole port."""

    program: Program
    description: str
    imports: Mapping[str, str]
    runtime: tuple[str, ...]  # the modules in `runtime` whose functions it may call
    notes: list[str] = field(default_factory=list)
    # The knobs, as symbols, that a launch replaces with the whole axis unless they divide it.
    fitted: set[str] = field(default_factory=set)
    needs_x64: bool = False
    has_64_bits: bool = True  # whether the target's kernels can have them
    # The changes to the Config that a launch tries where it would not fit on the chip.
    fallbacks: dict[Launch, list[dict[str, Number]]] = field(default_factory=dict)
    more_helpers: Mapping[str, str] = field(default_factory=dict)  # by name, beside `runtime`'s
    _kernels: dict[str, KernelText] = field(default_factory=dict)
    _traits: dict[str, KernelTraits] = field(default_factory=dict)  # of each of `_kernels`
    _renamed: Renamings = field(default_factory=dict)  # the host functions' variables

    @functools.cached_property
    def host_names(self) -> set[str]:
        """The names that the host code takes, which a new variable must avoid."""
        return {*taken_names(self.program, _expect()), "config", "Config", "forward"}

    @functools.cached_property
    def _suffixes(self) -> Suffixes:
        return Suffixes(self.program)

    @functools.cached_property
    def _variables(self) -> set[str]:
        return {
            *taken_names(self.program, _expect(), literals=False),
            "config",
            "Config",
            "forward",
        }

    @functools.cached_property
    def _known_helpers(self) -> dict[str, str]:
        modules = ("arguments", "scalars", "transforms", "platforms", *self.runtime, "derivatives")
        known = (pair for module in modules for pair in runtime_definitions(module).items())
        return {**dict(known), **self.more_helpers}

    def add_kernel(self, launch: Launch, text: KernelText) -> str:
        """Define a kernel and return its name. Launches that need the same text share one."""
        wish = launch.kernel.name
        for name, known in self._kernels.items():
            if self._traits[name].source == wish and known.named("") == text.named(""):
                return name
        wish += (form := self._suffixes.of(launch))
        # A check's message names its kernel, which must not cost the kernel that name.
        name = free_name(wish, (*self._variables, *self._kernels, *self._known_helpers))
        self._kernels[name], self._traits[name] = text, _traits(launch, form)
        return name

    def text(
        self,
        config: Mapping[str, Number],
        launch: Callable[[Launch], list[str]],
        small_tiles: Mapping[str, Number] | None = None,
    ) -> str:
        """Return the formatted port. `launch` gives the lines of each launch.

        The checks also run it with `small_tiles`, and with each launch's last fallback.
        """
        program = self.program
        refusals = Refusals()

        def attempt(statement: Launch) -> list[str]:
            lines: list[str] = []
            with refusals.noting(statement.kernel.file):
                lines = unless_empty(statement, launch(statement), self.fitted)
            return lines

        launchers = Launchers(
            self._new_name, self._suffixes.of, config, self._item_checks, self.fallbacks
        )
        # Forward kernels come first, and get the plain names.
        pullbacks = [name for function in program.functions for name in function.pullbacks]
        training = {*pullbacks, *(function.backward for function in program.functions)}
        ordered = sorted(
            program.functions, key=lambda each: (each.name in training, each.name in pullbacks)
        )
        written = {each.name: write_function(each, attempt, launchers) for each in ordered}
        refusals.raise_any()
        functions = [written[function.name] for function in program.functions]
        kernels = {name: text.named(name) for name, text in self._kernels.items()}
        outlined = [GeneratedCode(text) for text in launchers.texts.values()]
        read = {name for code in functions for name in code.tuned}
        read.update(*(code.tuned for code in outlined))
        fields = [f"{n}: {type(v).__name__} = {v!r}" for n, v in config.items() if n in read]
        least = {**(small_tiles or {}), **launchers.least}
        small = call("Config", **{name: value for name, value in least.items() if name in read})
        own = kernels | launchers.texts | {f.name: written[f.name].text for f in program.functions}
        own, stand_ins = self._tidied(own, [*launchers.texts], pullbacks)
        in_order = sorted((name for name in own if name in self._traits), key=stand_ins.count)
        kernels = described_once({name: own[name] for name in in_order}, self._traits)
        kernels = {name: with_real_comments(text) for name, text in kernels.items()}
        used = {"dataclasses", *(["np"] if program.constants else [])}
        used.update(*(GeneratedCode(text).names for text in own.values()))
        helpers = self._helpers(used)
        used.update(*(GeneratedCode(text).names for text in helpers.values()))
        former = [f"{f.former_name} = {f.name}" for f in program.functions if f.former_name]
        parts = [
            "\n".join(["@dataclasses.dataclass(frozen=True)", "class Config:", *indented(fields)]),
            *map(write_constant, program.constants),
            *(text for name, text in kernels.items() if name not in stand_ins),
            *(text for name, text in helpers.items() if name in _DECORATING),
            *(with_real_comments(text) for name, text in own.items() if name not in kernels),
            *([f"forward = {program.forward}"] if program.forward != "forward" else []),
            *["\n".join([_FORMER_HEADING, *former])] * bool(former),
            *[f"{_SMALL_HEADING}\nSMALL_TILES = {small}"] * bool(least.keys() & read),
            *[_STAND_INS_HEADING] * bool(stand_ins),
            *(kernels[name] for name in stand_ins),
            HELPERS_HEADING,
            *(text for name, text in helpers.items() if name not in _DECORATING),
        ]
        if self.needs_x64 or program.needs_x64:
            parts.insert(0, "REQUIRES_X64 = True")
        body = "\n\n\n".join(parts)
        head = write_summary(program, self.description, self._notes(), launchers.sharding)
        return formatted("\n\n".join([head, *self._imports(used), body]) + "\n")

    def _new_name(self, wish: str, others: Iterable[str] = ()) -> str:
        return free_name(wish, (*self.host_names, *self._kernels, *self._known_helpers, *others))

    def _item_checks(self, launch: Launch) -> list[str]:
        """Write a check of each int64 from `.item()` that the kernel takes as 32 bits."""
        tensors, body = launch.tensors(), launch.kernel.body
        items = {name for name, arg in tensors.items() if arg.by_value and arg.dtype == "int64"}
        # A cast on the line of the parameter itself is the front end's, and not the user's.
        casts = {(op.args[0], op.line) for op in ir.walk(body) if op.fn == "cast"}
        return [
            f"_expect_32_bits({op.parameter!r}, {tensors[op.parameter].buffer})"
            for op in ir.find(body, ir.Load)
            if op.parameter in items and ((op.result, op.line) in casts or not self.has_64_bits)
        ]

    def _helpers(self, used: set[str]) -> dict[str, str]:
        """Return the runtime functions among `used`, and those that they call."""
        known = self._known_helpers
        needed: set[str] = set()
        pending = [used]
        while pending:
            new = (pending.pop() & known.keys()) - needed
            needed |= new
            pending += [GeneratedCode(known[name]).names for name in new]
        return {name: code for name, code in known.items() if name in needed}

    def _imports(self, used: set[str]) -> list[str]:
        groups = (_IMPORTS[0], {**_IMPORTS[1], **self.imports})
        lines = ([line for name, line in group.items() if name in used] for group in groups)
        return ["\n".join(sorted(each, key=import_order)) for each in lines]

    def _notes(self) -> list[str]:
        wide = ["It computes in 64 bits: call it under `jax.enable_x64(True)`."]
        return [
            *(with_new_names(note, self._renamed) for note in self.program.notes),
            *self.notes,
            *wide * (self.needs_x64 or self.program.needs_x64),
        ]

    def _tidied(
        self, texts: dict[str, str], launchers: list[str], pullbacks: list[str]
    ) -> tuple[dict[str, str], list[str]]:
        """Return the port's functions, with those merged that differ in a type or a flag.

        The list has the kernels among them that only stand in for others.
        """
        functions = PortFunctions(texts, self._traits, [*launchers, *pullbacks])
        sources = [launch.kernel.name for launch in launches(self.program)]
        for name in self._kernels:
            shorten_fills(functions.trees[name])
        served: dict[str, set[str]] = {}
        if len(set(sources)) < len(sources):
            served = merge_float_types(functions)
            merge_flags(functions)
        trees = functions.trees
        for name in (name for name in trees if name in self._kernels):
            tidy_kernel(trees[name])
        hosts = {name: trees[name] for name in trees if name not in (*self._kernels, *launchers)}
        self._renamed = tidy_hosts(hosts, pullbacks)
        launch_trees = [trees[name] for name in launchers if name in trees]
        for name in (name for name in served if name in trees and name not in pullbacks):
            self._rename(functions, name, name_for_types(name, served[name]))
        for function in self.program.functions:
            own = [trees[name] for name in function.pullbacks if name in trees]
            for name, wish in pullback_names(own, [tree.name for tree in launch_trees]):
                self._rename(functions, name, wish)
        stand_ins = self._name_stand_ins(functions)
        for tree in launch_trees:
            merge_platforms(tree)
        return functions.texts(), stand_ins

    def _rename(self, functions: PortFunctions, name: str, wish: str) -> str:
        if wish == name:
            return name
        taken = {*functions.trees, *self._known_helpers}.union(
            *map(variables, functions.trees.values())
        )
        functions.rename(name, new := free_name(wish, taken - {name}))
        if name in self._traits:
            self._traits[new] = self._traits[name]
        return new

    def _name_stand_ins(self, functions: PortFunctions) -> list[str]:
        """Name each plain kernel after the tuned one that it stands in for."""
        trees, twins, on_cpu = functions.trees, dict[str, str](), Counter[str]()
        for _, branch in (found for tree in trees.values() for found in platform_branches(tree)):
            sides = reads(*branch.body), reads(*branch.orelse)
            tuned, plain = ([name for name in side if name in self._traits] for side in sides)
            twins |= dict(zip(plain, tuned, strict=False))
            on_cpu += sides[1]
        everywhere = reads(*trees.values())
        names = [name for name in twins if on_cpu[name] == everywhere[name]]
        return [self._rename(functions, name, f"{twins[name]}_plain") for name in names]


def import_order(line: str) -> tuple[bool, list[str]]:
    return line.startswith("from"), line.split()[1:]


def _traits(launch: Launch, form: str) -> KernelTraits:
    dtypes = tuple(arg.dtype for arg in launch.tensors().values() if not arg.by_value)
    return KernelTraits(launch.kernel.name, dtypes, flags_of(launch), form)


def _expect() -> str:
    return runtime_definitions("arguments")["_expect"]


def formatted(text: str) -> str:
    command = [find_ruff_bin(), "format", "--isolated", "--no-cache", "--line-length=100", "-"]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True)
    return done.stdout
