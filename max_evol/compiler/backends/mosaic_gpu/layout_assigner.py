"""Computes the values of a kernel in the register layouts that their users ask for."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu.ops import (
    Iota,
    PaddingSelect,
    Splat,
    Spread,
    TileIn,
    WarpgroupId,
)
from max_evol.compiler.backends.mosaic_gpu.register_layout import SCALAR, LayoutKind, RegisterLayout
from max_evol.compiler.backends.mosaic_gpu.smem import TILE_ROWS, WARPGROUP_ROWS, SmemBuffer
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.ir import Block, Op, Value
from max_evol.compiler.ir.static import Expr, call
from max_evol.compiler.refusals import RefusedError

type LayoutRule = Callable[["LayoutAssigner", Any, RegisterLayout], Value]


class LayoutAssigner:
    def __init__(self, kernel: GpuKernel, rules: Mapping[type[Op], LayoutRule]) -> None:
        """`rules` build the operations that do more than work on each element."""
        self._rules = rules
        self.kernel, self.builder, self.axes = kernel, kernel.builder, kernel.indexing.axes
        self.defs = ir.defining_ops(kernel.body)
        self._owners = {p: op for op in ir.walk(kernel.body) for b in op.blocks for p in b.params}
        self._built: dict[tuple[Value, RegisterLayout], Value] = {}
        self._places: dict[int, list[Op]] = defaultdict(list)  # by the id of an op or a block
        self._controls: dict[Op, Op] = {}
        self._unfed: list[Callable[[], None]] = []  # each builds the inputs of a new carry
        self.staged: dict[tuple[Value, RegisterLayout], tuple[Value, SmemBuffer]] = {}
        self._indices = self._index_tiles()
        self.warpgroup = self.builder.named(self.builder.new("int32"), "warpgroup")

    def rebuild(self, store: Callable[[Self, Op], None]) -> None:
        """Replace the body by what `store` builds for each store, and all that it needs."""
        for op in filter(ir.has_effect, ir.walk(self.kernel.body)):
            if op.blocks:
                self._control(op)
            else:
                with self.builder.inside(self._places[id(op)]):
                    self.builder.line = op.line
                    store(self, op)
        while self._unfed:
            self._unfed.pop(0)()
        first = WarpgroupId([], [self.warpgroup])
        self.kernel.body.ops = [first, *self._assembled(self.kernel.body)]

    def _assembled(self, block: Block) -> list[Op]:
        ops = []
        for op in block.ops:
            ops += self._places[id(op)]
            if new := self._controls.get(op):
                for old, inner in zip(op.blocks, new.blocks, strict=True):
                    inner.ops = self._assembled(old)
                ops.append(new)
        return ops + self._places[id(block)]

    def _index_tiles(self) -> set[Value]:
        """Return the tiles made from `arange` alone, which are cheaper to remake than to keep."""
        found: set[Value] = set()
        for op in ir.walk(self.kernel.body):
            is_computed = not isinstance(op, ir.RefAccess | ir.Reduce)
            plain = len(op.results) == 1 and not op.blocks and is_computed
            sources = (arg in found or not arg.shape for arg in op.args)
            if plain and op.result.shape and "float" not in op.result.dtype and all(sources):
                found.add(op.result)
        return found

    def get(self, value: Value, layout: RegisterLayout = SCALAR) -> Value:
        """Return the value in this layout, or as a scalar if it is the same throughout."""
        own = layout.narrowed()
        if value in self._indices and own != SCALAR:
            return self._named(self._build(self.defs[value], layout), value)
        if (value, own) not in self._built:
            op = self._owners.get(value) or self.defs[value]
            if isinstance(op, ir.ControlFlow):
                self._carry(op, value, own)
            else:
                line, self.builder.line = self.builder.line, op.line
                with self.builder.inside(self._places[id(op)]):
                    self._built[value, own] = self._named(self._build(op, own), value)
                self.builder.line = line
        new = self._built[value, own]
        if own == layout or not new.shape:
            return new
        return self.builder.add(
            Spread([new], axis=int(own.kind == "column")), new.dtype, layout.sizes
        )

    def full(self, value: Value, layout: RegisterLayout) -> Value:
        """Return the value in this layout, even if it is the same throughout."""
        new = self.get(value, layout)
        if new.shape or layout == SCALAR:
            return new
        splat = self.builder.add(Splat([new], layout=layout.kind), new.dtype, layout.sizes)
        return self._named(splat, value)

    def offsets(self, value: Value, layout: RegisterLayout) -> Value:
        """Return offsets in a layout, masked in the rows that were added to a short tile."""
        builder, new = self.builder, self.full(value, layout)
        rows = value.shape[layout.axes[0] or 0]
        if layout.sizes[0] == rows or (layout.split and self.kernel.options.computing > 1):
            return new
        row = builder.add(Iota(axis=0, layout=layout.kind), "int32", layout.sizes)
        return builder.select(builder.binary("lt", row, rows), new, builder.constant(-1), new.shape)

    def _named(self, new: Value, old: Value) -> Value:
        if old.id in self.builder.names and bool(new.shape) == bool(old.shape):
            self.builder.named(new, self.builder.names[old.id])
        return new

    def _build(self, op: Op, layout: RegisterLayout) -> Value:
        if isinstance(op, ir.Rearranging):
            if (moves := self.axes.moves(op)) is None:
                raise RefusedError("the Mosaic GPU target cannot reshape a tile", op.line)
            return self.get(op.args[0], layout.through({b: a for a, b in moves.items()}.get))
        if isinstance(op, ir.Arange):
            return self._iota(layout)
        if rule := self._rules.get(type(op)):
            return rule(self, op, layout)
        args = [self.get(arg, self.broadcasting(arg, layout)) for arg in op.args]
        shape = layout.sizes if any(arg.shape for arg in args) else ()
        new = (
            ir.Elementwise(args, function="select")
            if isinstance(op, PaddingSelect)
            else op.on(args)
        )
        return self.builder.add(new, op.result.dtype, shape)

    def beside(self, op: Op | None) -> AbstractContextManager[None]:
        """Builds where `op` is, or else here."""
        return self.builder.inside(self._places[id(op)] if op else self.builder.ops)

    def is_outer(self, value: Value, user: Op) -> bool:
        """Whether a loop holds `user` but not what makes `value`."""
        around = (loop for loop in ir.find(self.kernel.body, ir.Loop) if user in ir.walk(loop))
        return any(value not in set(ir.values(loop.body)) for loop in around)

    def broadcasting(self, arg: Value, layout: RegisterLayout) -> RegisterLayout:
        return layout.through({axis: axis for axis in self.axes(arg)}.get)

    def tile(self, op: TileIn) -> Value:
        """Return the copy that `op` stands for, made once however it is then read."""
        if (op.result, SCALAR) not in self._built:
            with self.builder.inside(self._places[id(op)]):
                new = op.on(self._row_operands(op) if op.rows else map(self.get, op.args))
                self._built[op.result, SCALAR] = self.builder.add(
                    new, op.result.dtype, op.result.shape
                )
                new.line = op.line
        return self._built[op.result, SCALAR]

    def _row_operands(self, op: TileIn) -> list[Value]:
        starts, limit = op.args
        layout = RegisterLayout("row", self.axes(starts), (self._padded(op.result.shape[0]),))
        return [self.offsets(starts, layout), self.get(limit)]

    def own_copy(self, buffer: SmemBuffer) -> list[Value]:
        """Give each computing warpgroup a copy of a buffer, and return the index of this one's."""
        count = self.kernel.options.computing
        buffer.copies = [count] if count > 1 else []
        return [self.warpgroup] if count > 1 else []

    def _iota(self, layout: RegisterLayout) -> Value:
        if layout == SCALAR:
            return self.builder.constant(0)
        axis = layout.axes.index(-1)
        lanes = self.builder.add(Iota(axis=axis, layout=layout.kind), "int32", layout.sizes)
        start = self.first_row(layout) if axis == 0 else None
        return self.builder.binary("add", start, lanes) if start else lanes

    def first_row(self, layout: RegisterLayout) -> Value | None:
        if not layout.split or self.kernel.options.computing == 1:
            return None
        return self.builder.binary("mul", self.warpgroup, layout.sizes[0], name_hint="first_row")

    def whole(
        self, value: Value, axes: tuple[int, ...], kind: LayoutKind, split: bool = False
    ) -> RegisterLayout:
        """Return the layout that holds these axes at their full sizes, or a share of the rows."""
        kernel, sizes = self.kernel, [value.shape[axis] for axis in axes]
        if kind == "strided":
            sizes = [kernel.lengths[kernel.indexing.static(sizes[0])]]
        elif split:
            sizes[0] = self._share(sizes[0])
        elif kind != "column":
            kernel.require_multiple(sizes[0], WARPGROUP_ROWS, "a warpgroup holds 64 rows at a time")
        if kind in ("column", "matrix"):
            kernel.require_multiple(sizes[-1], TILE_ROWS, "a warpgroup holds 8 columns at a time")
        return RegisterLayout(kind, axes, tuple(sizes), split)

    def entire(self, value: Value, axes: tuple[int, ...], kind: LayoutKind) -> RegisterLayout:
        """Return the layout of all of these axes, which is a lone warpgroup's share of them."""
        alone = self.kernel.options.computing == 1
        return self.whole(value, axes, kind, alone and kind in ("row", "matrix"))

    def _share(self, rows: Expr) -> Expr:
        """Return each warpgroup's rows. A lone one pads to 64, and never stores the added rows."""
        kernel, count = self.kernel, self.kernel.options.computing
        if count > 1:
            kernel.require_multiple(
                rows,
                WARPGROUP_ROWS * count,
                "each warpgroup takes 64 rows or more",
                checked_by_port=True,
            )
            return kernel.named_static("OWN_ROWS", call("floordiv", rows, count))
        return self._padded(rows, "OWN_ROWS")

    def _padded(self, rows: Expr, name: str = "HELD_ROWS") -> Expr:
        known = self.kernel.on_host(rows)
        enough = isinstance(known, int) and known >= WARPGROUP_ROWS
        return rows if enough else self.kernel.named_static(name, call("max", rows, WARPGROUP_ROWS))

    def _control(self, op: Op) -> Op:
        """Return the new loop or branch for an old one. It gains carries as they are asked for."""
        if op not in self._controls:
            new = self._controls[op] = type(op)(line=op.line, blocks=[Block() for _ in op.blocks])
            steering = op.args[:1]
            if isinstance(op, ir.Loop):
                counter = self._built[op.counter, SCALAR] = self.builder.new(
                    op.counter.dtype, (), op.counter
                )
                new.blocks[0].params.append(counter)
                steering = [op.low, op.high]
            with self.builder.inside(self._places[id(op)]):
                new.args[:0] = [self.get(arg) for arg in steering]
        return self._controls[op]

    def _carry(self, op: Op, value: Value, layout: RegisterLayout) -> None:
        new = self._control(op)
        if (value, layout) in self._built:  # the loop's index
            return
        i = op.results.index(value) if value in op.results else op.blocks[0].params.index(value) - 1
        slot = len(new.results)
        pairs = [(op.results[i], new.results)]
        if isinstance(op, ir.Loop):
            pairs.append((op.blocks[0].params[i + 1], new.blocks[0].params))
            new.args.append(value)
        for old, values in pairs:
            values.append(self.builder.new(old.dtype, layout.sizes, old))
            self._built[old, layout] = values[-1]
        for block in new.blocks:
            block.yields.append(value)
        # Its inputs may depend on the value that is being built, so they wait until that is done.
        self._unfed.append(functools.partial(self._feed, op, i, slot, layout))

    def _feed(self, op: Op, i: int, slot: int, layout: RegisterLayout) -> None:
        new, self.builder.line = self._controls[op], op.line
        if isinstance(op, ir.Loop):
            with self.builder.inside(self._places[id(op)]):
                init = op.args[i + 2]
                new.args[slot + 2] = self.full(init, self.broadcasting(init, layout))
        for before, block in zip(op.blocks, new.blocks, strict=True):
            with self.builder.inside(self._places[id(before)]):
                last = before.yields[i]
                block.yields[slot] = self.full(last, self.broadcasting(last, layout))
