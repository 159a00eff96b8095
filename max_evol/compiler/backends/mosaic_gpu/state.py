"""What the passes of the Mosaic GPU target share about one kernel."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Self

from max_evol.compiler import ir
from max_evol.compiler.analysis.poly import Poly
from max_evol.compiler.backends.mosaic_gpu.ops import TileIn
from max_evol.compiler.backends.mosaic_gpu.smem import SmemBuffer
from max_evol.compiler.emit.kernel import ref_name
from max_evol.compiler.emit.names import free_name
from max_evol.compiler.ir import static
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Expr, Number, Sym
from max_evol.compiler.memory.refs import Ref
from max_evol.compiler.passes.program_mapping import ProgramMapping
from max_evol.compiler.passes.state import KernelLowering


@dataclass(frozen=True)
class GpuOptions:
    """The knobs that change a kernel's text. Sizes are read from the Config instead."""

    warpgroups: int = 1  # with more than one, the last does the copying
    take_turns: bool = False
    overlap_products: bool = False
    async_products: bool = False
    left_in_registers: bool = False  # a left operand that a loop reuses
    coarsening: int = 1  # how many of the source's passes one pass of a loop makes
    skip_masks: bool = False
    fold_scales: bool = False
    drop_fill: bool = False
    approx_math: bool = False
    grid_order: int = 0
    programs_per_block: bool = False
    blocks_per_core: bool = False
    multicast: int = 0  # programs pair up along this axis of the grid, counted from 1

    @classmethod
    def of(cls, values: Mapping[str, Number], prefix: str) -> Self:
        given = {f.name: values.get(prefix + f.name, f.default) for f in fields(cls)}
        persistent = bool(given["blocks_per_core"])
        several = given["programs_per_block"] not in (0, 1) and not persistent
        if given["warpgroups"] == 1:  # only a copying warpgroup can wait for another block
            given["multicast"] = 0
        return cls(**given | {"programs_per_block": several, "blocks_per_core": persistent})  # type: ignore[arg-type]

    @property
    def computing(self) -> int:
        return max(self.warpgroups - 1, 1)


# The other knobs' values in the plain port.
PLAIN: dict[str, Number] = {"num_stages": 2, "outer_stages": 1, "store_columns": 256}


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes that the hardware sets."""

    condition: Expr  # over the kernel's names
    reason: str
    line: int
    checked_by_port: bool


@dataclass(frozen=True)
class Ordering:
    """What the accesses to one array must keep to, although copies are asynchronous."""

    stores: bool  # each must have landed before the program goes on
    loads: bool  # none may be issued ahead of its place


@dataclass(frozen=True)
class ClusterAxis:
    """Blocks that run neighbouring programs at the same time."""

    axis: int  # of the grid
    size: Sym  # the kernel's parameter: 2, or 1 at sizes where the programs do not pair up


class GpuKernel(KernelLowering):
    def __init__(self, launch: Launch, options: GpuOptions) -> None:
        super().__init__(launch, "proved")
        self.options = options
        self.statics = list(launch.kernel.statics)
        self.requirements: list[Requirement] = []
        self.buffers: list[SmemBuffer] = []
        self.barriers: dict[str, tuple[Expr, Expr]] = {}  # arrivals, and how many there are
        self.orderings = dict.fromkeys(self.refs, Ordering(stores=True, loads=True))
        self.lengths: dict[Poly, Expr] = {}  # of one-dimensional tiles, in registers
        self.fitted: dict[Poly, Expr] = {}  # the row that each of some lengths was cut to
        # The host moves one dimension of these last: each ref as it was, and that dimension.
        self.turned: dict[Ref, tuple[Ref, int]] = {}
        self.flat: dict[Ref, str] = {}  # those that TMA cannot serve, and why not
        self.row_barriers: dict[str, tuple[SmemBuffer, int]] = {}  # for cp.async, with arrivals
        self.mapping = ProgramMapping()
        self.shared_tiles: dict[int, list[TileIn]] = {}  # by the grid axis of the neighbours
        self.cluster: ClusterAxis | None = None
        self.cluster_barriers: set[str] = set()  # every block of the cluster arrives at these
        self.is_interpretable = True
        self.keeps_operand = False  # in registers throughout a loop
        self._taken = {*self.indexing.bindings.names}
        self.ref_names = [self.name(ref_name(ref.name, ())) for ref in self.refs]
        self.has_matrices = any(len(self.indexing.axes(v)) > 1 for v in ir.values(self.body))

    def in_clusters(self, grid: Iterable[Expr]) -> list[Expr]:
        """Return the sizes of a grid of programs, counted in clusters."""
        sizes = list(grid)
        if cluster := self.cluster:
            sizes[cluster.axis] = static.call("floordiv", sizes[cluster.axis], cluster.size)
        return sizes

    def name(self, wish: str) -> str:
        self._taken.add(name := free_name(wish, (*self._taken, *self.builder.parameters)))
        return name

    def buffer(self, parameter: str, dtype: str, shape: list[Expr]) -> SmemBuffer:
        self.buffers.append(SmemBuffer(self.name(ref_name(parameter, (), "smem")), dtype, shape))
        return self.buffers[-1]

    def parameter(self, wish: str, value: Expr) -> Sym:
        """Return a static argument that the host passes, and add it if it is new."""
        known = next((n for n, v in self.builder.parameters.items() if v == value), None)
        name = known or self.name(wish)
        self.builder.parameters[name] = value
        return Sym(name)

    def tuned(self, knob: str) -> Sym:
        return self.parameter(knob, Sym(f"config.{self.launch.prefix}{knob}"))

    def named_static(self, wish: str, expr: Expr) -> Expr:
        if not isinstance(expr, static.Call):
            return expr
        known = next((name for name, other in self.statics if other == expr), None)
        if known is None:
            self.statics.append((known := self.name(wish), expr))
        return Sym(known)

    def on_host(self, expr: Expr) -> Expr:
        for name, value in reversed(self.statics):
            expr = static.substitute(expr, {name: value})
        return static.substitute(expr, self.parameters)

    def require(
        self, condition: Expr, reason: str, line: int = 0, *, checked_by_port: bool = True
    ) -> None:
        """Note a condition on sizes. The port checks it where Mosaic would go wrong silently."""
        if self.on_host(condition) is not True:
            self.requirements.append(
                Requirement(condition, reason, line or self.builder.line, checked_by_port)
            )

    def require_multiple(
        self, size: Expr, factor: Expr, reason: str, line: int = 0, *, checked_by_port: bool = False
    ) -> None:
        whole, part = (self.indexing.atoms.of_expr(self.on_host(expr)) for expr in (size, factor))
        if whole.exact(part) is None:
            remainder = static.call("mod", size, factor)
            self.require(
                static.call("eq", remainder, 0), reason, line, checked_by_port=checked_by_port
            )
