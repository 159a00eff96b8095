"""Rewrites a launch whose programs share out rows in a loop as one with a program for each row.

    for row in range(p * R, min(p * R + R, n)):        row = p
        dx[row] = ...                            ->    dx[row] = ...
        dw += ...                                      atomic_add(partial[0], ...)
    partial[p] = dw

The two leave the same values, once `partial` is summed over its first axis. Only the proof that a
launch splits reads the new one.
"""

from collections.abc import Collection
from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.analysis import poly as polys
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.analysis.indexing import Indexing
from max_evol.compiler.analysis.poly import ZERO, Poly
from max_evol.compiler.ir import Block, Op, Value, static
from max_evol.compiler.ir.builder import IRBuilder
from max_evol.compiler.ir.program import Launch, ScalarArg, TensorArg
from max_evol.compiler.ir.static import Call, Expr, Sym


class _NoRowLoopError(Exception):
    pass


def one_row_each(launch: Launch, summed: Collection[str]) -> tuple[Launch, list[Expr]] | None:
    """Return such a launch, and the conditions under which it is the same. None if there is none.

    The host reads the buffers in `summed` only to sum them over their first axis.
    """
    if sum(isinstance(op, ir.Loop) for op in launch.kernel.body.ops) != 1:
        return None
    try:
        rewriter = _RowRewriter(launch, summed)
        return rewriter.rewritten(), rewriter.conditions
    except _NoRowLoopError:
        return None


def _require(holds: object) -> None:
    if not holds:
        raise _NoRowLoopError


class _RowRewriter:
    """Each row must be taken once, and no result may tell which program took it."""

    def __init__(self, launch: Launch, summed: Collection[str]) -> None:
        self._launch, self._summed, self._body = launch, summed, ir.copy(launch.kernel.body)
        (self._loop,) = (op for op in self._body.ops if isinstance(op, ir.Loop))
        self._at = self._body.ops.index(self._loop)
        self._indexing = Indexing(launch, self._body)
        self._polys, self._atoms = self._indexing.polys, self._indexing.atoms
        self._program, self._programs = self._indexing.program(0), launch.grid[0]
        self._defs, self._uses = ir.defining_ops(self._body), ir.use_counts(self._body)
        self._builder, self._args = IRBuilder(self._body, {}), dict(launch.args)
        self.conditions: list[Expr] = []

    def rewritten(self) -> Launch:
        loop, ops, b = self._loop, self._body.ops, self._builder
        rows, row_poly = self._rows()
        row = b.program_id(0)
        zero = b.constant(0)
        # These differ from what the source has, so nothing may depend on them.
        unknown = {zero, loop.counter}
        ids = [op for op in ir.find(self._body, ir.ProgramId) if op.axis == 0]
        new = {op.result: zero for op in ids}
        inside = [*loop.body.params[:1], *ir.values(Block(ops=loop.body.ops))]
        for value in (v for v in inside if self._polys.get(v) == row_poly and not v.shape):
            new[value] = b.cast(row, value.dtype)
        _require(not any(map(ir.has_effect, ops[: self._at])))
        b.ops += ops[: self._at]
        exact = {*new.values()} - {zero}
        for param, init, last, result in zip(
            loop.body.params[1:], loop.inits, loop.body.yields, loop.results, strict=True
        ):
            if param in self._indexing.closed:
                new[param] = self._advanced(param, init, last, row)
                exact.add(new[param])
                unknown.add(result)
            else:
                self._check_accumulator(param, init, last, result)
                new |= {param: init, result: last}
        for op in ops[self._at + 1 :]:
            _require(not ir.has_effect(op) or isinstance(op, ir.Store | ir.Atomic))
        after = [self._adding(op) if ir.has_effect(op) else op for op in ops[self._at + 1 :]]
        body = Block(ops=[*b.ops, *loop.body.ops, *after])
        for block in ir.blocks(body):
            block.ops = [op for op in block.ops if op not in ids]
        ir.replace_uses(body, new)
        kernel = replace(self._launch.kernel, body=body, guards=[])
        grid = (rows, *self._launch.grid[1:])
        launch = replace(self._launch, kernel=kernel, grid=grid, args=self._args)
        self._check_independent(body, unknown, exact, after)
        body.ops = _live(body.ops)
        self._keep_constants(launch)
        return launch

    def _keep_constants(self, launch: Launch) -> None:
        """Pass as arguments those that read the number of programs, which has changed."""
        old, new = Bindings(replace(self._launch, args=self._args)), Bindings(launch)
        lengths = {length for value in ir.values(launch.kernel.body) for length in value.shape}
        _require(all(old.resolve(length) == new.resolve(length) for length in lengths))
        for op in ir.find(launch.kernel.body, ir.Constant):
            if (value := old.resolve(op.expr)) != new.resolve(op.expr):
                op.expr = self._argument(value, op.result)

    def _argument(self, value: Expr, like: Value) -> Sym:
        self._args[name := f"number {len(self._args)}"] = ScalarArg(value, like.dtype, False)
        return Sym(name)

    def _rows(self) -> tuple[Expr, Poly]:
        """Return the number of rows, and the row that a pass of the loop takes."""
        low, high, counter = map(
            self._polys.__getitem__, (*self._loop.args[:2], self._loop.counter)
        )
        bound = self._atoms[max(high.atoms)] if high.atoms else None
        if not bound or bound.kind != "derived" or high != Poly.atom(max(high.atoms)):
            raise _NoRowLoopError
        if bound.op == "idiv":  # `range(p, rows, programs)`
            programs = self._atoms.of_expr(self._programs)
            _require(low == ZERO and bound.operands[1] == programs)
            rows = self._static(bound.operands[0] + self._program - programs + 1)
            return rows, self._program + counter * programs
        each = low.exact(self._program)
        if bound.op != "min" or each is None or low + each not in bound.operands:
            raise _NoRowLoopError
        rows = self._static(bound.operands[bound.operands[0] == low + each])
        share = self._static(each)
        if not (_is_share(share, rows, self._programs) or _is_share(self._programs, rows, share)):
            self.conditions.append(static.call("ge", static.product([self._programs, share]), rows))
        return rows, counter

    def _static(self, poly: Poly) -> Expr:
        _require(all(map(self._atoms.is_static, poly.atoms)))
        return self._atoms.to_expr(poly)

    def _ignores_program(self, poly: Poly) -> bool:
        """Whether it is followed exactly, and does not hold the program's number."""
        atoms = [self._atoms[number] for number in poly.atoms]
        return not poly.atoms & self._program.atoms and all(
            atom.kind != "opaque" and all(map(self._ignores_program, atom.operands))
            for atom in atoms
        )

    def _advanced(self, param: Value, init: Value, last: Value, row: Value) -> Value:
        """Return a pointer that each pass advances, from where the first program starts it."""
        step = self._static(self._polys[last] - self._polys[param])
        _require(self._ignores_program(self._polys[param]) and self._polys[self._loop.low] != ZERO)
        moved = self._builder.binary("mul", row, self._argument(step, param))
        return self._builder.binary("add", init, moved)

    def _check_accumulator(self, param: Value, init: Value, last: Value, result: Value) -> None:
        """It starts at 0 and is only added to. Then it is summed, stored and no more."""
        while isinstance(start := self._defs.get(init), ir.Broadcast):
            (init,) = start.args
        _require(ir.constant_of(init, self._defs) == 0 and param.dtype == "float32")
        adding = self._defs.get(last)
        _require(adding and adding.fn == "add" and param in adding.args)
        _require(self._uses[param] == self._uses[last] == 1 and self._uses[result] <= 1)
        for op in self._body.ops[self._at + 1 :]:
            if result in ir.inputs(op) and not _is_stored(result, op):
                _require(isinstance(op, ir.Reduce) and op.combiner == "sum")
                result = op.result
                _require(self._uses[result] <= 1)

    def _adding(self, op: Op) -> Op:
        """Return the write of an accumulator as an atomic add to what all programs share."""
        assert isinstance(op, ir.Store | ir.Atomic)
        total = op.stored
        while isinstance(summing := self._defs.get(total), ir.Reduce):
            total = summing.args[0]
        _require(total in self._loop.results and total.dtype == "float32")
        arg = self._launch.tensors()[op.parameter]
        _require(arg.dtype == "float32")
        offset = self._polys[op.offset]
        if isinstance(op, ir.Store):
            offset -= self._program * self._own_slice(op, arg)
            whole = replace(arg, buffer_shape=(1, *arg.buffer_shape[1:]), fresh=False, fill=0)
            self._args[op.parameter] = whole
        _require(
            self._ignores_program(offset) and (isinstance(op, ir.Store) or op.combiner == "add")
        )
        if isinstance(op, ir.Atomic):
            return op
        return ir.Atomic([*op.args], parameter=op.parameter, combiner="add")

    def _own_slice(self, op: ir.Store, arg: TensorArg) -> Poly:
        """Return a slice's size, if each program alone writes its own slice of a summed array."""
        tensors = self._launch.tensors()
        accesses = ir.find(self._body, ir.FlatAccess)
        _require([a for a in accesses if tensors[a.parameter].buffer == arg.buffer] == [op])
        _require(arg.buffer in self._summed and arg.offset == 0)
        _require(arg.fresh or (arg.fill == 0 and static.is_number(self._programs)))
        first, *others = map(self._atoms.of_expr, arg.buffer_shape)
        _require(first == self._atoms.of_expr(self._programs))
        size = polys.product(others)
        rest, facts = (
            self._polys[op.offset] - self._program * size,
            self._indexing.facts(op, op.mask),
        )
        _require(all(self._atoms.prover.holds(goal, facts) for goal in (rest, size - 1 - rest)))
        return size

    def _check_independent(
        self, body: Block, unknown: set[Value], exact: set[Value], after: list[Op]
    ) -> None:
        """No effect may depend on the source's program, but where it picks a partial sum."""
        for op in body.ops:
            inputs = op.args[1:] if op in after and ir.has_effect(op) else ir.inputs(op)
            if not unknown.isdisjoint(inputs):
                _require(not ir.has_effect(op))
                unknown |= {*op.results} - exact


def _is_stored(value: Value, op: Op) -> bool:
    return isinstance(op, ir.Store | ir.Atomic) and op.stored == value


def _is_share(share: Expr, rows: Expr, count: Expr) -> bool:
    """Whether `share` is `rows / count`, rounded up."""
    return share in (Call("cdiv", (rows, count)), Call("ceil", (Call("truediv", (rows, count)),)))


def _live(ops: list[Op]) -> list[Op]:
    """Return the operations that an effect needs."""
    needed: set[Value] = set()
    kept = []
    for op in reversed(ops):
        if ir.has_effect(op) or not needed.isdisjoint(op.results):
            needed.update(ir.inputs(op))
            kept.append(op)
    return kept[::-1]
