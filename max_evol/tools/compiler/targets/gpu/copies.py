"""Turns loads and stores into whole-tile copies between global and shared memory.

A copy takes no mask. It fills with zeros, or stops, at the array's edge, which serves for a mask
that says the same. Any other mask on a load is applied in registers.
"""

from max_evol.tools.compiler import dtypes, ir, static
from max_evol.tools.compiler.analysis import poly as polys
from max_evol.tools.compiler.analysis.layout import Access, Dim, Ref
from max_evol.tools.compiler.analysis.poly import Poly
from max_evol.tools.compiler.emit.refusals import Refusals, RefusedError
from max_evol.tools.compiler.ir import Block, Op, Value
from max_evol.tools.compiler.static import Expr, call
from max_evol.tools.compiler.targets.gpu import hazards
from max_evol.tools.compiler.targets.gpu.operations import lacking
from max_evol.tools.compiler.targets.gpu.plan import COPY_BYTES, Plan
from max_evol.tools.compiler.transforms import cleanup, masks

_ADDED = ("float32", "float16", "bfloat16", "int32", "uint32")


def make_copies(plan: Plan) -> None:
    refusals = Refusals()
    for op in ir.walk(plan.body):
        if name := lacking(op):
            refusals.add(RefusedError(f"the Mosaic GPU target has no {name}", op.line))
    copier = _Copier(plan, refusals)
    plan.make.rewrite(plan.body, copier.visit)
    refusals.raise_any()
    cleanup.replace_uses(plan.body, copier.replaced)
    if plan.structure.skip_masks:
        masks.branch_around(plan.body, plan.make)


class _Copier:
    def __init__(self, plan: Plan, refusals: Refusals) -> None:
        self.replaced: dict[Value, Value] = {}
        self._plan, self._make, self._indexing = plan, plan.make, plan.indexing
        self._atoms = plan.indexing.atoms
        self._accesses = {id(a.op): (i, a) for i, r in enumerate(plan.refs) for a in r.accesses}
        self._refusals = refusals
        self._orders = [hazards.Order(stores=True, loads=True)] * len(plan.refs)
        for number, ref in enumerate(plan.refs):
            with refusals.noting():
                self._orders[number] = hazards.needed_order(plan, ref)
        self._uses = ir.use_counts(plan.body)
        self._makers = ir.makers(plan.body)

    def visit(self, op: Op) -> None:
        if op.kind in ("load", "store", "atomic"):
            with self._refusals.noting():
                self._memory(op)
        elif op.kind == "select":
            self._select(op, op.args)
        elif op.kind != "barrier":
            self._make.ops.append(op)

    def _select(self, op: Op, args: list[Value]) -> None:
        """`op`'s result, as a choice. It notes a scalar test for when the mask is all true."""
        lengths = {length: self._length(length) for length in self._plan.fitted}
        worst = masks.worst_cases(self._indexing, args[0], lengths) if args[0].shape else None
        new = Op("select", args, op.results, op.line)
        if worst is not None:
            facts = self._indexing.facts(op)
            open_ = [fact for fact in worst if not self._atoms.prover.holds(fact, facts)]
            fixed = all(self._atoms.is_static(atom) for fact in open_ for atom in fact.atoms)
            if self._plan.structure.skip_masks and (self._plan.has_matrices or fixed):
                new.args = [*args, self._make.test(open_)]
        self._make.ops.append(new)

    def _length(self, length: Poly) -> Poly:
        return self._atoms.of_expr(self._plan.on_host(self._plan.lengths[length]))

    def _memory(self, op: Op) -> None:
        number, access = self._accesses[id(op)]
        ref = self._plan.refs[number]
        slices = [dim for dim in access.dims if dim.lanes]
        if op.kind == "atomic" and not (slices and access.is_regular and self._only_adds(op)):
            message = "the only atomics on Mosaic GPU add a tile, and give no result"
            raise RefusedError(message, op.line)
        if slices:
            self._check_tile(ref, access, slices)
        starts = [self._make.value(dim.start) for dim in access.dims]
        index = tuple("slice" if dim.lanes else "point" for dim in access.dims)
        attrs = {"ref": number, "index": index, "changes": ref.written}
        order = self._orders[number]
        if op.kind != "load":
            self._store(access, ref, starts, attrs | {"ordered": order.stores})
        elif slices:
            self._load_tile(access, ref, starts, attrs | {"in_turn": order.loads})
        else:
            self._load_scalar(op, starts, attrs | {"parameter": op.attrs["parameter"]})

    def _only_adds(self, op: Op) -> bool:
        return op.attrs["op"] == "add" and op.result.dtype in _ADDED and not self._uses[op.result]

    def _check_tile(self, ref: Ref, access: Access, slices: list[Dim]) -> None:
        name, line = ref.parameters[0], access.op.line
        if not access.is_regular:
            raise RefusedError(
                f"`{name}` is gathered or strided, and copies move whole tiles", line
            )
        if len(slices) > 2 or not access.dims[-1].lanes:
            raise RefusedError(
                f"a tile of `{name}` must be one or two axes of adjacent elements", line
            )
        if ref.arg.dtype == "bool" or dtypes.BITS[ref.arg.dtype] == 64:
            raise RefusedError(f"the Mosaic GPU target has no tiles of {ref.arg.dtype}", line)
        for dim in slices:
            loaded = [Poly.atom(atom) for atom in dim.start.atoms if self._atoms[atom].loaded]
            given = [*self._indexing.facts(access.op), *loaded]
            if ir.mask_of(access.op) and not self._atoms.prover.holds(dim.start, given):
                raise RefusedError(f"a tile of `{name}` may start before its row does", line)

    def _sizes(self, ref: Ref) -> list[Poly]:
        inner = [size for size in ref.shape[1:] if size is not None]
        whole = static.product(ref.arg.buffer_shape), self._atoms.to_expr(polys.product(inner))
        return [ref.shape[0] or self._atoms.of_expr(call("floordiv", *whole)), *inner]

    def _beyond_edges(self, access: Access, ref: Ref) -> list[Poly | None]:
        """The parts of the mask that say more than that a lane is inside the array."""
        mask, rest = ir.mask_of(access.op), []
        dims = zip(access.dims, self._sizes(ref), strict=True)
        edges = [(size - 1 - dim.start - dim.lanes, size) for dim, size in dims if dim.lanes]
        for part in self._indexing.conditions[mask] if mask else ():
            if part is None or not (
                self._atoms.prover.holds(part, self._indexing.facts(access.op))
                or any(self._is_edge(part - edge, size) for edge, size in edges)
            ):
                rest.append(part)
        return rest

    def _is_edge(self, excess: Poly, size: Poly) -> bool:
        """Sizes that are equal in every traced call are required to be."""
        if not all(map(self._atoms.is_static, excess.atoms)):
            return False
        if excess and set(self._indexing.examples(excess)) == {0}:
            same = call("eq", self._make.expr(size + excess), self._make.expr(size))
            self._plan.require(same, "a mask ends where its array does")
            return True
        return not excess

    def _tile_shape(self, access: Access) -> tuple[list[int], list[Expr]]:
        axes = [dim.axis for dim in access.dims if dim.axis is not None]
        return axes, [access.op.args[0].shape[axis] for axis in axes]

    def _finish_load(self, op: Op, value: Value, masked: bool) -> None:
        if value.shape != op.result.shape:
            value = self._make.op("broadcast", [value], value.dtype, op.result.shape)
        if masked:
            self._select(op, [op.args[1], value, op.args[2]])
        else:
            self._make.ops.append(Op("broadcast", [value], op.results, op.line))

    def _load_tile(self, access: Access, ref: Ref, starts: list[Value], attrs: dict) -> None:
        op, (axes, shape) = access.op, self._tile_shape(access)
        held = (
            shape if len(axes) == 2 else [self._plan.lengths.get(access.dims[-1].length, shape[0])]
        )
        buffer = self._plan.buffer(op.attrs["parameter"], "in", ref.arg.dtype, list(held))
        tile = self._make.op("tile_in", starts, ref.arg.dtype, tuple(shape), buffer=buffer, **attrs)
        width = self._sizes(ref)[-1]
        room = width - 1 - access.dims[-1].start
        inside = not ir.mask_of(op) or self._atoms.prover.holds(room, self._indexing.facts(op))
        self._make.ops[-1].attrs |= {
            "dims": access.dims,
            "may_leave": None if inside else self._make.expr(width),
        }
        if len(axes) == 1 and (count := self._row_count(access.dims[-1], ref, shape[0])):
            self._make.ops[-1].attrs["lengths"] = [count]
        masked = False
        if mask := ir.mask_of(op):
            other = self._makers.get(op.args[2])
            zero = other is not None and other.kind == "static" and other.exprs[0] == 0
            # Only a matrix is filled with zeros, and an output's padding may hold anything.
            if zero and len(axes) == 2 and not ref.written:
                masked = bool(self._beyond_edges(access, ref))
            else:
                parts, facts = self._indexing.conditions[mask], self._indexing.facts(op)
                masked = not all(
                    p is not None and self._atoms.prover.holds(p, facts) for p in parts
                )
        self._finish_load(op, self._make.placed(tile, range(-len(axes), 0), axes), masked)

    def _row_count(self, dim: Dim, ref: Ref, length: Expr) -> Expr | None:
        """How much of a row's buffer to fill, if not all of it."""
        if dim.length not in self._plan.fitted:
            # Lanes that the source lacks may belong to another program.
            return length if ref.written else None
        step = COPY_BYTES // dtypes.size(ref.arg.dtype)
        return call("mul", call("cdiv", self._plan.fitted[dim.length], step), step)

    def _load_scalar(self, op: Op, starts: list[Value], attrs: dict) -> None:
        make, mask, dtype = self._make, ir.mask_of(op), op.result.dtype
        if mask is None:
            self._finish_load(op, make.op("read", starts, dtype, **attrs), False)
            return
        if self._indexing.axes(mask) or self._indexing.axes(op.args[2]):
            raise RefusedError("one element is loaded under a mask that varies", op.line)
        then, value = Block(), make.new(dtype, (), op.result)
        with make.inside(then.ops):
            then.yields = [make.op("read", starts, dtype, **attrs)]
        make.ops.append(
            Op("if", [mask], [value], op.line, blocks=[then, Block(yields=op.args[2:])])
        )
        self._finish_load(op, value, False)

    def _store(self, access: Access, ref: Ref, starts: list[Value], attrs: dict) -> None:
        op, make, (axes, shape) = access.op, self._make, self._tile_shape(access)
        if set(axes) != set(self._indexing.axes(op.args[0])):
            raise RefusedError("several lanes store to one element", op.line)
        value, mask = op.args[1], ir.mask_of(op)
        if op.kind == "atomic":
            value, mask = self._addend(op), None
        tile_axes = sorted(axes)
        if len(axes) != len(value.shape):
            value = make.op(
                "reshape", [value], value.dtype, tuple(value.shape[a] for a in tile_axes)
            )
        if axes != tile_axes:
            value = make.op("transpose", [value], value.dtype, tuple(shape), order=[1, 0])
        test = mask if mask and not self._indexing.axes(mask) else None
        if axes:
            attrs |= {
                "dims": access.dims,
                "parameter": op.attrs["parameter"],
                "limit": None,
                "masked": bool(ir.mask_of(op)),
                "adds": op.kind == "atomic",
            }
            if mask and test is None and (scalar := self._store_mask(access, ref, attrs)):
                test = make.test(scalar)
        kind = "tile_out" if axes else "write"
        if test is None:
            make.effect(kind, [*starts, value], **attrs)
        else:
            with make.when(test):
                make.effect(kind, [*starts, value], **attrs)

    def _addend(self, op: Op) -> Value:
        """The copy engine can add. A masked lane adds -0.0, which changes no number."""
        value, mask, dtype = op.args[1], ir.mask_of(op), op.result.dtype
        shape = op.args[0].shape
        if mask:
            nothing = self._make.constant(-0.0 if dtypes.is_float(dtype) else 0, dtype)
            return self._make.op("select", [mask, value, nothing], dtype, shape)
        return self._make.op("broadcast", [value], dtype, shape)

    def _store_mask(self, access: Access, ref: Ref, attrs: dict) -> list[Poly]:
        """Returns the parts that hold for a whole tile or none of it, and notes a row's limit."""
        last, scalar = access.dims[-1], []
        is_row = sum(bool(dim.lanes) for dim in access.dims) == 1
        for part in self._beyond_edges(access, ref):
            limit = None if part is None else part + last.start + last.lanes + 1
            if part is not None and not any(map(self._atoms.is_tile, part.atoms)):
                scalar.append(part)
            elif (
                limit
                and is_row
                and not attrs["limit"]
                and all(map(self._atoms.is_static, limit.atoms))
            ):
                attrs["limit"] = self._make.expr(limit)
                step = COPY_BYTES // dtypes.size(ref.arg.dtype)
                self._plan.require_multiple(
                    attrs["limit"], step, "a copy ends on 16 bytes", silent=True
                )
            else:
                message = (
                    f"the store to `{ref.parameters[0]}` is masked by more than the array's edges"
                )
                raise RefusedError(message, access.op.line)
        return scalar
