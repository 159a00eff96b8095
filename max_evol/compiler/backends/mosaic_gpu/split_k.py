"""Shares a long sum out among more programs, where the source has too few to fill the card.

One launch leaves each share's sums in an array. A second adds them up, and does the rest. The
sums may be those of an online softmax, as in split-KV decoding.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.online_softmax import OnlineSoftmax, online_softmax
from max_evol.compiler.backends.mosaic_gpu.lanes.loops import close_inductions
from max_evol.compiler.backends.mosaic_gpu.wgmma import is_zero
from max_evol.compiler.emit.names import free_name
from max_evol.compiler.ir import Block, Op, Value, static
from max_evol.compiler.ir.program import Launch, TensorArg
from max_evol.compiler.ir.static import Expr, Sym, call
from max_evol.compiler.passes.cleanup import remove_dead_code
from max_evol.compiler.passes.state import KernelRewrite

KNOB = "split_k"
_PROGRAMS = 2048  # a launch with so many is not split, whatever the knob says


@functools.lru_cache(maxsize=128)
def split_reduction(launch: Launch, taken: frozenset[str] = frozenset()) -> tuple[Launch, ...]:
    """Return the two launches, or nothing if the kernel has no loop that only adds.

        %acc = loop 0, %n: add ...         first:   store sums[%share], (loop %from, %to: add ...)
        store out, (f %acc)          ->    second:  store out, (f (loop 0, shares: add sums[%i]))

    The new arrays avoid the names in `taken`.
    """
    if len(launch.grid) > 2 or _reads_next_axis(launch):
        return ()
    first, second = (_Split(launch, taken) for _ in range(2))
    if not first.sums:
        return ()
    parts = first.partial(), second.total()
    return () if _depends_on_writes(parts[0], launch) else parts


def write_shares(partial: Launch) -> str:
    """Write the host's line that counts the shares. Both launches use it."""
    *others, (name, count) = partial.names
    return f"{name} = {static.code(count, {expr: other for other, expr in others})}"


def _reads_next_axis(launch: Launch) -> bool:
    """Whether the kernel asks about the axis of the grid that the shares would take."""
    kernel, axis = launch.kernel, len(launch.grid)
    exprs = [op.expr for op in ir.find(kernel.body, ir.Constant)]
    exprs += [*kernel.guards, *(expr for _, expr in kernel.statics)]
    counts = any(ir.grid_size(axis).name in static.symbols(expr) for expr in exprs)
    return counts or any(op.axis >= axis for op in ir.find(kernel.body, ir.ProgramId))


def _depends_on_writes(partial: Launch, launch: Launch) -> bool:
    tensors, body = launch.tensors(), partial.kernel.body
    written = {tensors[name].buffer for name in launch.kernel.writes}
    loads = ir.find(body, ir.Load)
    may_change = any(op.hints.volatile or tensors[op.parameter].buffer in written for op in loads)
    return may_change or bool(ir.find(body, ir.Atomic))


@dataclass(frozen=True)
class _Sum:
    """A carry that is only added to, or one of an online softmax."""

    position: int
    value: Value  # what the rest of the kernel takes: the loop's result, or its sum along an axis
    reduce: Op | None


class _Split:
    def __init__(self, launch: Launch, taken: frozenset[str]) -> None:
        self._kernel = kernel = KernelRewrite(launch)
        self._launch, self._taken, self._builder = launch, taken, kernel.builder
        close_inductions(kernel)
        remove_dead_code(kernel.body)
        self._defs, self.sums = ir.defining_ops(kernel.body), list[_Sum]()
        self._softmax: OnlineSoftmax | None = None
        repeated = [op for op in ir.walk(kernel.body) if isinstance(op, ir.Loop | ir.While)]
        outermost = [
            (block, loop)
            for block, loop in ir.loops(kernel.body)
            if not any(op is not loop and loop in ir.walk(op) for op in repeated)
        ]
        if len(outermost) == 1 and not ir.has_effect(outermost[0][1]):
            ((self._block, self._loop),) = outermost
            self.sums, self._builder.line = self._find_sums(), self._loop.line

    def _find_sums(self) -> list[_Sum]:
        loop, uses, found = self._loop, ir.use_counts(self._kernel.body), []
        others = []
        for position, (carry, last) in enumerate(
            zip(loop.body.params[1:], loop.body.yields, strict=True)
        ):
            add, total = self._defs.get(last), loop.results[position]
            is_sum = (
                add and add.fn == "add" and carry in add.args and uses[carry] == uses[last] == 1
            )
            if not is_sum or carry.dtype not in ("float32", "int32"):
                others.append(position)
                found.append(_Sum(position, total, None))
                continue
            user = next((op for op in self._block.ops if total in op.args), None)
            folds = isinstance(user, ir.Reduce) and user.combiner == "sum" and uses[total] == 1
            if user and folds and is_zero(loop.inits[position], self._defs):
                found.append(_Sum(position, user.result, user))
            else:
                found.append(_Sum(position, total, None))
        self._softmax = online_softmax(loop, others, self._kernel.indexing.axes, self._defs)
        return found if self._softmax or not others else []

    @functools.cached_property
    def _shares(self) -> Sym:
        """The number of shares, as a parameter of the kernel."""
        kernel, programs = self._kernel, call("max", static.product(self._launch.grid), 1)
        most = call(
            "min", Sym(f"config.{self._launch.prefix}{KNOB}"), call("cdiv", _PROGRAMS, programs)
        )
        if (passes := self._passes()) is not None:
            most = call("max", call("min", most, kernel.on_host(passes)), 1)
        name = free_name("SHARES", (*kernel.indexing.bindings.names, *kernel.args))
        self._builder.parameters[name] = most
        return Sym(name)

    def _passes(self) -> Expr | None:
        low, high = (ir.constant_of(bound, self._defs) for bound in self._loop.args[:2])
        return None if low is None or high is None else call("sub", high, low)

    def _array(self, each: _Sum) -> str:
        """Add the array of one sum to the launch, and return its parameter."""
        kernel, stem = self._kernel, self._kernel.names.get(each.value.id, "sum")
        names = *self._taken, *self._launch.uses(), *kernel.args, *kernel.indexing.bindings.names
        name = free_name(f"{stem}_shares", names)
        sizes = (self._shares, *each.value.shape)
        size = static.product([*map(kernel.on_host, sizes), *self._launch.grid])
        kernel.args[name] = TensorArg(name, each.value.dtype, (size,), 0, (size,), (1,))
        return name

    def _offsets(self, share: Value, each: _Sum) -> Value:
        builder, shape = self._builder, each.value.shape
        at = builder.cast(share, "int64")
        for axis in reversed(range(len(self._launch.grid))):
            at = builder.binary("mul", at, ir.grid_size(axis))
            at = builder.binary("add", at, builder.program_id(axis))
        for axis, size in enumerate(shape, start=-len(shape)):
            at = builder.binary("mul", at, size)
            at = builder.binary("add", at, builder.move_axes(builder.arange(size), (-1,), (axis,)))
        return at

    def _zeros(self, like: Value) -> Value:
        zero = self._builder.zero(like.dtype)
        return self._builder.broadcast(zero, like.shape) if like.shape else zero

    def _shift(self, top: Value, share: Value | None = None) -> Value:
        """Return a maximum, or 0 where it is -inf. A share may have seen nothing else."""
        builder = self._builder
        is_empty = builder.binary("eq", top, -math.inf)
        if share:  # the first starts as the source does, and gives NaN where that does
            is_empty = builder.binary("and", is_empty, builder.binary("gt", share, 0))
        return builder.named(
            builder.select(is_empty, builder.zero(top.dtype), top, top.shape), "shift"
        )

    def _start_the_softmax(self, softmax: OnlineSoftmax, first_top: Value, share: Value) -> None:
        builder, loop = self._builder, self._loop
        top, loop.args[softmax.maximum + 2] = loop.body.yields[softmax.maximum], first_top
        if not softmax.is_guarded:
            with builder.aside() as ops:
                shift = self._shift(top, share)
            ir.replace_uses(Block(ops=loop.body.ops), {top: shift})
            ir.insert(loop.body, self._defs[top], ops, after=True)

    def _merged(self, carries: list[Value], parts: list[Value]) -> list[Value]:
        """Add one share's sums to those so far. A softmax's get their common maximum first."""
        builder, softmax = self._builder, self._softmax
        if not softmax:
            return [builder.binary("add", *pair) for pair in zip(carries, parts, strict=True)]
        tops = carries[softmax.maximum], parts[softmax.maximum]
        top = builder.binary("max", *tops)
        shift, row = self._shift(top), softmax.row_axes[softmax.maximum]
        gaps = [builder.binary("sub", each, shift) for each in tops]
        ratios = [builder.apply(softmax.function, [gap], top.dtype, top.shape) for gap in gaps]

        def rescaled(value: Value, ratio: Value, position: int) -> Value:
            if position not in softmax.row_axes:
                return value
            if row is not None and (axis := softmax.row_axes[position]) is not None:
                ratio = builder.move_axes(ratio, (row,), (axis,))
            return builder.binary("mul", value, ratio)

        return [
            top
            if n == softmax.maximum
            else builder.binary("add", rescaled(carry, ratios[0], n), rescaled(part, ratios[1], n))
            for n, (carry, part) in enumerate(zip(carries, parts, strict=True))
        ]

    def _whole_copies(self) -> Iterator[Expr]:
        """Yield the checks that each vector's share starts on 16 bytes, as a copy by tile needs.

        A tuned length is checked with its schedule, and a traced one that fails is stored by lane.
        """
        kernel, vectors = self._kernel, [s.value for s in self.sums if len(s.value.shape) == 1]
        for (length,) in dict.fromkeys(each.shape for each in vectors):
            symbols = [*static.symbols(kernel.on_host(length))]
            is_size = symbols and not any(name.startswith("config.") for name in symbols)
            traced = kernel.indexing.examples(kernel.indexing.static(length))
            if is_size and ir.find(self._loop, ir.Dot) and not any(n % 4 for n in traced):
                yield call("eq", call("mod", length, 4), 0)

    def partial(self) -> Launch:
        builder, loop, kernel = self._builder, self._loop, self._kernel
        for block in list(ir.blocks(kernel.body)):
            block.ops = [op for op in block.ops if not _is_output(op, kernel.body)]
        with builder.aside() as before:
            share = builder.named(builder.program_id(len(self._launch.grid)), "share")
            if (passes := self._passes()) is not None:
                each_share = builder.constant(call("cdiv", passes, self._shares), loop.low.dtype)
            else:
                span = builder.binary("max", builder.binary("sub", loop.high, loop.low), 0)
                rounded = builder.binary("add", span, call("sub", self._shares, 1))
                each_share = builder.binary("idiv", rounded, self._shares)
            low = builder.binary("add", loop.low, builder.binary("mul", share, each_share))
            high = builder.binary("min", builder.binary("add", low, each_share), loop.high)
            inits, loop.args = loop.inits, [low, high, *map(self._zeros, loop.results)]
            if self._softmax:
                self._start_the_softmax(self._softmax, inits[self._softmax.maximum], share)
        ir.insert(self._block, loop, before)
        kernel.guards += self._whole_copies()
        arrays = [self._array(each) for each in self.sums]
        with builder.inside(self._block.ops):
            for each, name in zip(self.sums, arrays, strict=True):
                builder.append(ir.Store([self._offsets(share, each), each.value], parameter=name))
        new = self._finished(arrays)
        fresh = {name: replace(new.tensors()[name], fresh=True) for name in arrays}
        return replace(new, args=new.args | fresh, grid=(*new.grid, kernel.on_host(self._shares)))

    def total(self) -> Launch:
        builder, old = self._builder, self._loop
        with builder.aside() as ops:
            inits = [
                self._zeros(each.value) if each.reduce else old.inits[each.position]
                for each in self.sums
            ]
            count = builder.constant(self._shares)
            if self._softmax:  # a loop of no passes rescales nothing
                count = builder.binary("min", count, builder.binary("sub", old.high, old.low))
            bounds = (
                builder.constant(0),
                count if count.dtype == "int32" else builder.cast(count, "int32"),
            )
        share = builder.named(builder.new("int32"), "share")
        body = Block(
            [share, *(builder.new(s.value.dtype, s.value.shape, s.value) for s in self.sums)]
        )
        with builder.inside(body.ops):
            parts = []
            for each in self.sums:
                load = ir.Load([self._offsets(share, each)], parameter=self._array(each))
                parts.append(builder.add(load, each.value.dtype, each.value.shape))
            body.yields = self._merged(body.params[1:], parts)
        loop = ir.Loop(
            [*bounds, *inits], [each.value for each in self.sums], old.line, blocks=[body]
        )
        ir.replace_op(self._block, old, *ops, loop)
        self._block.ops = [op for op in self._block.ops if op not in (s.reduce for s in self.sums)]
        new = self._finished(self._launch.kernel.writes)
        about = f"Adds up the shares that `{new.kernel.name}` has left, and finishes its work."
        kernel = replace(new.kernel, name=f"{new.kernel.name}_total", docstring=about, comments=())
        return replace(new, kernel=kernel)

    def _finished(self, writes: list[str]) -> Launch:
        """Return the launch, with only the arrays that it still takes."""
        new, tensors = self._kernel.finish(), self._launch.tensors()
        body = new.kernel.body
        reads = list(dict.fromkeys(op.parameter for op in ir.find(body, ir.Load)))
        is_last = writes == self._launch.kernel.writes
        kept = {*reads, *writes, *(name for name, arg in tensors.items() if arg.fresh and is_last)}
        args = {name: arg for name, arg in new.args.items() if name in kept or name not in tensors}
        # The analyses take each tuned value from the source's configs.
        configs = tuple(config | {KNOB: 4} for config in new.configs or ({},))
        kernel = replace(new.kernel, reads=reads, writes=writes)
        name = free_name("shares", (*self._taken, *self._launch.uses()))
        names = *new.names, (name, self._kernel.on_host(self._shares))
        return replace(new, kernel=kernel, args=args, configs=configs, names=names)


def _is_output(op: Op, body: Block) -> bool:
    """Whether it only writes. An atomic whose result is used is more than that."""
    is_write = isinstance(op, ir.Store | ir.Atomic | ir.DebugBarrier)
    return is_write and not any(ir.use_counts(body)[value] for value in op.results)
