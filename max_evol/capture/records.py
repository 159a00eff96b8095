"""What capture leaves behind. Standard library only: workers and the graph both read it."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Literal

FORMAT_VERSION = 1
# In a case of the purpose "unknown": an argument that the source reads, and that was always None.
UNKNOWN = "<not None>"

Purpose = Literal[
    "example",
    "seed",
    "size",
    "magnitude",
    "special",
    "given",
    "gradient",
    "extent",
    "probe",
    "stray",
    "unknown",
    "bench",
]


@dataclass(frozen=True)
class Source:
    """A case file, or a function with one `--input` text per argument."""

    location: str  # an absolute path, or an importable module's name
    function: str | None = None
    inputs: tuple[str, ...] = ()
    bench_inputs: tuple[str, ...] = ()
    script_args: tuple[str, ...] = ()  # what follows the file's name in `sys.argv`
    skip_imports: tuple[str, ...] = ()  # missing modules that the kernel does not need
    recording: str | None = None  # a `Recording` as JSON, whose calls are the inputs
    bench_size: int = 0  # which one to tune for, if it gives several


@dataclass(frozen=True)
class BenchSize:
    """One of several sizes that a source gives to tune for."""

    name: str
    shapes: tuple[tuple[int, ...], ...]  # of the arrays among its arguments


@dataclass(frozen=True)
class Array:
    """A tensor among a case's arguments or outputs, without its data."""

    key: str  # its name in the case's data file
    shape: tuple[int, ...]
    dtype: str  # as NumPy and ml_dtypes name it
    # In elements, for an input that the source was given in another layout than row-major.
    strides: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Scalar:
    """A number, a string or None among a case's arguments or outputs."""

    value: bool | int | float | str | None


@dataclass(frozen=True)
class Group:
    """A tuple, a list or a dict among a case's arguments or outputs."""

    kind: Literal["tuple", "list", "dict"]
    items: tuple["Tree", ...]
    keys: tuple[str, ...] = ()  # for a dict


type Tree = Array | Scalar | Group


@dataclass(frozen=True)
class Gradient:
    """Makes a case one of `jax.vjp`. Its outputs are a dict: each result that has a cotangent,
    under its key, and the gradient of each input K, under "grad_K"."""

    result: Tree  # what `forward` returns
    cotangents: dict[str, Array]  # by a result's key. Their data is among the case's inputs
    inputs: tuple[str, ...]  # the keys of those that are differentiated


@dataclass(frozen=True)
class HostValue:
    """Random numbers that the source drew, or an integer that it read from a tensor."""

    name: str  # the keyword by which a port may take it
    place: str  # of the expression that gave it
    tree: Tree  # an array's data is among the case's inputs


@dataclass(frozen=True)
class Case:
    """One call of the source. The port's `forward(*args, **kwargs)` must return `outputs`."""

    name: str  # short, unique in the capture, and safe in a file name
    purpose: Purpose
    seed: int
    args: tuple[Tree, ...]
    kwargs: dict[str, Tree]  # the model's parameters and buffers, with "." in a name as "_"
    # What the source returned, then each argument written in place and not yet returned.
    # None when the source was not run, as for benchmark sizes without a GPU.
    outputs: Tree | None
    # Absolute paths, in separate folders, because a candidate may see the first alone.
    inputs_file: str | None
    reference_file: str | None
    # The narrowest float format that the source's arithmetic passes through, "tf32" included.
    precision: str = "float32"
    # The capture's `operations` and `host_operations`, where this call's are others.
    operations: tuple[tuple[str, ...], ...] = ()
    gradient: Gradient | None = None
    entry: str | None = None  # a script's further launcher, which is called in place of `forward`
    # Where `inputs_file` is None: the integer inputs that were small enough to be made.
    tables_file: str | None = None
    host_values: tuple[HostValue, ...] = ()

    def passing(self, names: Container[str]) -> "Case":
        """Return the call that also passes those of its `host_values` that are in `names`."""
        asked = {value.name: value.tree for value in self.host_values if value.name in names}
        return replace(self, kwargs=self.kwargs | asked) if asked else self

    @property
    def held_out(self) -> bool:
        """Whether the case checks a port and never shapes one: the compiler does not see it."""
        return self.purpose in ("extent", "probe", "stray", "unknown")


@dataclass(frozen=True)
class GuardSide:
    """One way that a guard in the source's kernels can go, and the cases in which it does."""

    file: str
    line: int
    column: int
    guard: str  # "branch", "where", "mask", "minimum", "maximum", "clamp", "loop" or "atomic"
    side: str  # "true", "second operand", "above", "no pass", "collision" and so on
    cases: tuple[str, ...]


@dataclass(frozen=True)
class Capture:
    """All that is known of a source from running it: its cases, and what its kernels compute."""

    source: Source
    name: str  # an identifier: the port is NAME_pallas.py
    digest: str  # of the source's text, to recognise the same kernel in a later run
    launchers: tuple[str, ...]
    kernels: tuple[str, ...]
    cases: tuple[Case, ...]  # the example comes first
    bench: Case  # the example again where the source gives no benchmark sizes
    device: str  # "cpu" when Triton's IR was evaluated, otherwise the GPU's name
    versions: dict[str, str]
    # What the source's kernels compute, from Triton's IR: "dot", "exp", "reduce_max" and so on.
    operations: tuple[str, ...] = ()
    dropped: dict[str, str] = field(default_factory=dict)  # variations left out, and why
    # The ATen operations that the example's host code runs: "sum", "mm", "empty_like" and so on.
    host_operations: tuple[str, ...] = ()
    format_version: int = FORMAT_VERSION
    sides: tuple[GuardSide, ...] = ()  # of the kernels that the evaluator ran
    # The cases that are held out: very long or short along one axis, or probes of one more fault.
    extents: tuple[Case, ...] = ()
    bench_gradient: Case | None = None  # the backward pass of `bench`, unless that is the example
    bench_sizes: tuple[BenchSize, ...] = ()  # if there are several. `bench` is one of them

    def passing(self, names: Container[str]) -> "Capture":
        """Return the capture for a port that takes the host values with these names."""
        return replace(
            self,
            cases=tuple(case.passing(names) for case in self.cases),
            extents=tuple(case.passing(names) for case in self.extents),
            bench=self.bench.passing(names),
            bench_gradient=self.bench_gradient and self.bench_gradient.passing(names),
        )
