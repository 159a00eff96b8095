"""Folds a transposed copy of an array into the accesses of the kernel that takes or gives it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.indexing import Indexing
from max_evol.compiler.analysis.poly import Poly
from max_evol.compiler.host import algebra
from max_evol.compiler.host.liveness import Variables, bound_in
from max_evol.compiler.ir import Op, host, static
from max_evol.compiler.ir.host import Assign, HostExpr, RaiseIf, TransposeView, Var
from max_evol.compiler.ir.program import Launch, Statement, TensorArg
from max_evol.compiler.ir.static import Expr, Sym
from max_evol.compiler.passes.state import KernelRewrite

type Order = tuple[int, ...]


@dataclass(frozen=True)
class _Transposed:
    """Says that a variable holds `base.transpose(order)`."""

    base: str
    order: Order


def fold_transposes(
    body: Sequence[Statement], variables: Variables, known: dict[str, _Transposed] | None = None
) -> tuple[Statement, ...]:
    """Let a kernel index an array in the order in which the host has it, or wants it.

        t = x.transpose(1, 0, 2); kernel(t); return t.transpose(1, 0, 2)   ->   kernel(x); return x

    Only orders that keep the last axis are folded, so that rows stay contiguous. What this makes
    dead is left for `remove_dead_assignments`.
    """
    known, done = dict(known or {}), list[Statement]()
    for at, original in enumerate(body):
        statement = _undoing(original, known)
        found: dict[str, _Transposed] = {}
        if isinstance(statement, Launch) and statement.kernel.body.ops:  # or it was refused
            done += _launch(statement, body[at + 1 :], known, found, variables)
        else:
            match statement:
                case Assign(Var(name), TransposeView(array, order)) if _keeps_rows(order):
                    found[name] = _Transposed(variables.new(f"{_stem(array, name)}_base"), order)
                    done.append(Assign(Var(found[name].base), array))
                case Assign(Var(name), Var(other)) if other in known:
                    found[name] = known[other]
            blocks = [fold_transposes(block, variables, known) for block in statement.blocks()]
            done.append(statement.with_blocks(blocks))
        bound = bound_in([statement])
        # A launch that writes a variable may have been made to write its base.
        written = (each for each in host.walk([statement]) if isinstance(each, Launch))
        stale = {known[n].base for each in written for n in each.definitions() if n in known}
        known = {n: t for n, t in known.items() if n not in bound and t.base not in stale} | found
    return tuple(done)


def _undoing(statement: Statement, known: dict[str, _Transposed]) -> Statement:
    """Rewrite each transpose that undoes a known one as the array that both came from."""

    def change(expr: HostExpr) -> HostExpr:
        match expr:
            case TransposeView(Var(name), order) if name in known:
                return Var(known[name].base) if order == _inverse(known[name].order) else expr
        return expr

    return statement.with_operands(lambda operand: host.rewrite(operand, change))


def _launch(
    launch: Launch,
    later: Sequence[Statement],
    known: dict[str, _Transposed],
    found: dict[str, _Transposed],
    variables: Variables,
) -> list[Statement]:
    """Fold what can be folded into a launch. `found` receives what is known of its outputs."""
    before: list[Statement] = []
    after: list[Statement] = []
    buffers = {arg.buffer: arg for arg in launch.tensors().values()}
    bases = [known[name].base for name in buffers if name in known]
    for buffer, arg in buffers.items():
        view = None if arg.fresh else known.get(buffer)
        written = buffer in launch.definitions()
        if written:
            wanted = _order_wanted(buffer, later)
            if arg.fresh and wanted:
                view = _Transposed(variables.new(f"{buffer}_base"), _inverse(wanted))
            if not view or wanted != _inverse(view.order) or bases.count(view.base) > 1:
                continue
        if not view or arg.by_value or len(view.order) != len(arg.buffer_shape):
            continue
        for checks in _assumptions(launch, arg):
            if folded := _reindexed(replace(launch, facts=(*launch.facts, *checks)), arg, view):
                launch = folded
                before += [_check(launch, test) for test in checks]
                if written:
                    after.append(Assign(Var(buffer), TransposeView(Var(view.base), view.order)))
                    found[buffer] = view
                break
    return [*before, launch, *after]


def _order_wanted(buffer: str, later: Sequence[Statement]) -> Order | None:
    """Return the order to which the next statement that reads an array transposes it."""
    for statement in host.walk(later):
        if buffer in (*statement.uses(), *statement.definitions()):
            exprs = (e for operand in statement.operands() for e in host.subexpressions(operand))
            views = (e for e in exprs if isinstance(e, TransposeView) and e.array == Var(buffer))
            return next((view.order for view in views if _keeps_rows(view.order)), None)
    return None


def _assumptions(launch: Launch, arg: TensorArg) -> Iterator[list[Expr]]:
    """Yield nothing to check, then each size of the array that always equals another array's."""
    yield []
    sizes: list[Expr] = [Sym(name) for name in launch.sizes]
    own = [size for size in arg.buffer_shape[::-1] if size in sizes]
    others = [size for size in sizes if size not in own]
    for test in (static.call("eq", *pair) for pair in itertools.product(own, others)):
        if all(static.evaluate(test, hints) for hints in launch.hints.values()):
            yield [test]


def _check(launch: Launch, test: Expr) -> RaiseIf:
    message = host.constant(f"the port of {launch.kernel.name} needs {static.code(test)}")
    return RaiseIf(host.from_static(static.call("not", test)), "ValueError", message)


def _reindexed(launch: Launch, arg: TensorArg, view: _Transposed) -> Launch | None:
    """Return the launch with `view.base` in the place of a buffer, or None if that is unproved."""
    kernel = KernelRewrite(launch)
    indexing, builder = kernel.indexing, kernel.builder
    sizes = [indexing.atoms.of_expr(size) for size in arg.buffer_shape]
    shape = tuple(arg.buffer_shape[axis] for axis in _inverse(view.order))
    dense = algebra.dense_strides(shape)
    strides = [indexing.atoms.of_expr(dense[axis]) for axis in view.order]
    accesses = ir.find(kernel.body, ir.FlatAccess)
    own = [op for op in accesses if kernel.tensor(op).buffer == arg.buffer]
    split: dict[Op, list[Poly]] = {}
    for op in own:
        if (indices := _indices(indexing, op, sizes)) is None:
            return None
        split[op] = indices

    def visit(op: Op) -> None:
        if op in split:
            like, total = op.args[0], builder.zero(op.args[0].dtype)
            for at in _inverse(view.order):
                index = builder.value(split[op][at])
                index = index if index.dtype == like.dtype else builder.cast(index, like.dtype)
                term = builder.binary("mul", index, builder.expr(strides[at]))
                total = builder.binary("add", total, term)
            op.args[0] = (
                total if total.shape == like.shape else builder.broadcast(total, like.shape)
            )
        builder.ops.append(op)

    builder.rewrite(kernel.body, visit)
    whole = TensorArg(view.base, arg.dtype, shape, 0, shape, dense, arg.fresh)
    kernel.args |= {n: whole for n, each in launch.tensors().items() if each.buffer == arg.buffer}
    return kernel.finish() if own else None


def _indices(indexing: Indexing, op: ir.FlatAccess, sizes: Sequence[Poly]) -> list[Poly] | None:
    """Return an access's index along each axis, all but the first proved to be in range."""
    atoms, facts = indexing.atoms, indexing.facts(op, op.mask)
    rest = indexing.polys[op.offset] + atoms.of_expr(indexing.bindings.offsets[op.parameter])
    indices: list[Poly] = []
    for size in reversed(sizes[1:]):
        rest, index = rest.divmod(size)
        if not atoms.prover.holds(index, facts):
            return None
        if not atoms.prover.holds(size - 1 - index, facts):
            # A program's own number may be divided. It fits 32 bits, as no product of it need.
            if not any(index == Poly.atom(a) and atoms[a].from_grid for a in index.atoms):
                return None
            rest += indexing.derived("idiv", index, size)
            index = indexing.derived("rem", index, size)
        indices.insert(0, index)
    return [rest, *indices]


def _keeps_rows(order: Order) -> bool:
    return order[-1:] == (len(order) - 1,) and list(order) != sorted(order)


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _stem(array: HostExpr, default: str) -> str:
    return array.name if isinstance(array, Var) else default
