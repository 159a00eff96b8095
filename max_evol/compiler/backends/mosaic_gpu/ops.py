"""The operations that Mosaic GPU's passes add to the IR."""

from dataclasses import dataclass, field, replace
from typing import Literal

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu.adjacency import Adjacency
from max_evol.compiler.backends.mosaic_gpu.register_layout import LayoutKind, RegisterLayout
from max_evol.compiler.backends.mosaic_gpu.smem import SmemBuffer
from max_evol.compiler.ir import Op, TypeChecker, Value
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.memory.access_patterns import Dim


@dataclass(eq=False, kw_only=True)
class UsesSmem(Op):
    buffer: SmemBuffer


@dataclass(eq=False, kw_only=True)
class TileCopy(ir.RefAccess, UsesSmem):
    """A copy from global into shared memory, by TMA.

    With `rows` it is by `cp.async`, and takes each row's offset and then the rows' length.
    """

    copied: Expr | None = None  # how much of a row's buffer it fills, if not all
    rows: Adjacency | None = None
    multicast: bool = False  # each block of the cluster copies a part, into all of them

    @property
    def extents(self) -> list[Expr]:
        return self.buffer.shape if self.copied is None else [self.copied]


@dataclass(eq=False, kw_only=True)
class TileIn(TileCopy):
    """A copy and the wait for it, as one operation.

    Pipelining parts it: `CopyIn`, `Wait`, `Slot`.
    """

    NAME = "tile_in"
    dims: list[Dim] = field(repr=False)
    in_turn: bool = False  # it may not be issued ahead of its place
    in_flight: bool = False  # a wgmma still reads it when the loop's pass ends


@dataclass(eq=False, kw_only=True)
class CopyIn(TileCopy):
    """Start a copy. An operand after the indices is the slot."""

    NAME = "copy_in"
    barrier: str
    early: bool = False  # it has moved to the top of its block


@dataclass(eq=False, kw_only=True)
class TileStore(ir.RefAccess):
    """A store or an atomic sum of a whole tile, which has no buffer yet."""

    NAME = "tile_store"
    dims: list[Dim] = field(repr=False)
    limit: Expr | None = None  # where a row's mask ends, if before the array does
    masked: bool = False
    adds: bool = False
    waits: bool = False  # it must land before the program goes on

    @property
    def stored(self) -> Value:
        return self.rest[0]


@dataclass(eq=False, kw_only=True)
class TileOut(TileStore, UsesSmem):
    """A copy by TMA out of registers, through a buffer. A last operand picks the warpgroup's."""

    NAME = "tile_out"
    extents: list[Expr] = field(repr=False)
    phase: Expr = 0  # the static part of a row's start


@dataclass(eq=False, kw_only=True)
class _ByLane(ir.RefAccess):
    """An access at a tile of offsets into a flat array. A negative one masks its lane."""

    runs: Adjacency | None
    layout: LayoutKind = "matrix"

    def hold_as(self, layout: RegisterLayout) -> None:
        self.layout = layout.kind
        if layout.kind == "row" or (self.runs and self.runs.axis != layout.axes[-1]):
            self.runs = None  # a thread holds no neighbours


@dataclass(eq=False, kw_only=True)
class TileGather(_ByLane, ir.Read):
    NAME = "gather_tile"


@dataclass(eq=False, kw_only=True)
class TileScatter(_ByLane, ir.Write):
    NAME = "scatter_tile"


@dataclass(eq=False, kw_only=True)
class InitBarriers(UsesSmem):
    """Make a buffer into the barriers that copies by `cp.async` arrive at."""

    NAME = "init_barriers"
    arrivals: int

    def check(self, types: TypeChecker) -> None:
        types.count([*self.args, *self.results], 0)


class Slot(UsesSmem):
    """One stage of a buffer."""

    NAME = "slot"
    IS_VIEW = True

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 0, 1)
        types.integers(self.args, scalar=True)


@dataclass(eq=False, kw_only=True)
class Window(UsesSmem):
    """Part of a tile in shared memory, from the row in a second operand."""

    NAME = "window"
    IS_VIEW = True
    turned: bool = False

    def check(self, types: TypeChecker) -> None:
        types.same_dtype(self.args[0], self.result)
        types.integers(self.args[1:], scalar=True)


class Stage(UsesSmem):
    """Write registers into a buffer, for a wgmma to read.

    A second operand picks the warpgroup's.
    """

    NAME = "stage"
    STATEFUL = True

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.args[:1], self.results)
        types.integers(self.args[1:], scalar=True)


@dataclass(eq=False, kw_only=True)
class Fetch(Op):
    """Read a window into registers."""

    NAME = "fetch"
    STATEFUL = True
    layout: LayoutKind

    @property
    def noun(self) -> str:
        return "tile"

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.args, self.results)


@dataclass(eq=False, kw_only=True)
class Iota(Op):
    """`arange` along one axis, in a layout."""

    NAME = "iota"
    axis: int
    layout: LayoutKind

    def check(self, types: TypeChecker) -> None:
        ir.Arange(self.args, self.results, axis=self.axis).check(types)


@dataclass(eq=False, kw_only=True)
class Splat(ir.Broadcast):
    """A scalar, repeated in a layout."""

    NAME = "splat"
    layout: LayoutKind


@dataclass(eq=False, kw_only=True)
class Spread(Op):
    """A vector, repeated into a matrix in which it lies along `axis`."""

    NAME = "spread"
    axis: int

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.args, [replace(self.result, shape=(self.result.shape[self.axis],))])


class PaddingSelect(Op):
    """A `select` against lanes that the source lacks.

    The index analysis would call it always true.
    """

    NAME = "padding_select"

    def check(self, types: TypeChecker) -> None:
        ir.Elementwise(self.args, self.results, function="select").check(types)


class _Product(Op):
    STATEFUL = True

    @property
    def noun(self) -> str:
        return "product"


@dataclass(eq=False, kw_only=True)
class WgmmaDot(_Product):
    """A wgmma and the wait for it. A third operand is added to the product."""

    NAME = "wgmma_dot"
    shared: bool = False  # the left operand is in shared memory too
    then_meet: str | None = None  # a barrier at which the warpgroups meet once it is issued

    def check(self, types: TypeChecker) -> None:
        ir.Dot(self.args, self.results, precision="full").check(types)


class DotBefore(_Product):
    """Multiply the first two operands, and leave a `Wgmma` of the other three running."""

    NAME = "dot_before"

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 5)
        ir.Dot(self.args[:2], self.results, precision="full").check(types)
        Wgmma(self.args[2:]).check(types)


class StartDot(_Product):
    """A `WgmmaDot` without the wait. Only a `FinishDot` may use its result."""

    NAME = "start_dot"

    def check(self, types: TypeChecker) -> None:
        ir.Dot(self.args, self.results, precision="full").check(types)


@dataclass(eq=False, kw_only=True)
class FinishDot(_Product):
    """Wait for a `StartDot`. Further operands are the views of shared memory that it reads."""

    NAME = "finish_dot"
    pending: int  # products that were started since

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.args[:1], self.results)


class Wgmma(Op):
    """Start adding the product of the last two operands to the accumulator in the first."""

    NAME = "wgmma"

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 3)
        ir.Dot(self.args[1:], self.args[:1], precision="full").check(types)


class AccumulatingLoop(ir.Loop):
    """A loop whose every product only adds copied tiles to a carry."""


class AccumulatorScope(Op):
    """Run a block whose parameters are fresh accumulators of the tensor cores."""

    NAME = "scope"

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.blocks[0].yields, self.results)


@dataclass(eq=False, kw_only=True)
class ReadAccumulator(Op):
    NAME = "total"
    STATEFUL = True
    pending: int = 0  # later products that may still be running

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.args, self.results)


class WriteAccumulator(Op):
    NAME = "set_total"

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.args[:1], self.args[1:])


class Fence(Op):
    """Keep the compiler from moving the work behind these values past this point."""

    NAME = "fence"
    STATEFUL = True

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.args, self.results)


class SchedulingBarrier(Op):
    """A branch that is never taken. ptxas moves a wait for a wgmma up, but not past a branch."""

    NAME = "scheduling_barrier"

    def check(self, types: TypeChecker) -> None:
        types.count([*self.args, *self.results], 0)


class RefuseOldPtxas(Op):
    NAME = "refuse_old_ptxas"

    def check(self, types: TypeChecker) -> None:
        types.count([*self.args, *self.results], 0)


class WarpgroupId(Op):
    NAME = "warpgroup"

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 0)
        types.integers(self.results, scalar=True)


class ClusterRank(Op):
    """The block's number in its cluster."""

    NAME = "cluster_rank"

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 0)
        types.integers(self.results, scalar=True)


class _Synchronising(Op):
    """An operation with no result, whose only operand, if any, is a slot."""

    def check(self, types: TypeChecker) -> None:
        types.count(self.results, 0, what="results")
        types.count(self.args, 0, 1)
        types.integers(self.args, scalar=True)


@dataclass(eq=False, kw_only=True)
class _OnBarrier(_Synchronising):
    barrier: str


class Wait(_OnBarrier):
    NAME = "wait"


class Arrive(_OnBarrier):
    NAME = "arrive"


class Meet(_OnBarrier):
    """Arrive, and wait for the other warpgroup."""

    NAME = "meet"


@dataclass(eq=False, kw_only=True)
class EverySlot(_OnBarrier):
    NAME = "every_slot"
    action: Literal["arrive", "wait"]


@dataclass(eq=False, kw_only=True)
class WgmmaWait(_Synchronising):
    NAME = "wgmma_wait"
    pending: int  # products that may still be running


class CommitSmem(_Synchronising):
    """Order the threads' own use of shared memory before the copies that follow."""

    NAME = "commit"


class DrainStores(_Synchronising):
    """Wait until every copy out has read its buffer."""

    NAME = "drain"


@dataclass(eq=False, kw_only=True)
class SetRegisters(_Synchronising):
    NAME = "registers"
    count: int
    action: Literal["increase", "decrease"]
