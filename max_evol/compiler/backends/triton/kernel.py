"""Writes a kernel for Pallas's Triton back end."""

import dataclasses

from max_evol.compiler import ir
from max_evol.compiler.backends.triton.state import TritonKernel
from max_evol.compiler.emit.kernel import KernelText, finish, ref_name, spell
from max_evol.compiler.emit.names import Names, free_name
from max_evol.compiler.emit.operations import LOWERING_RULES
from max_evol.compiler.emit.printer import LoweringRule, PallasPrinter
from max_evol.compiler.ir import Op, Opcode, Value, dtypes
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.syntax import Code, call, tuple_of

# Pallas fails to lower these on a literal, so they get the result of an operation.
_NO_LITERALS = {"neg": "jnp.negative", "not": "jnp.invert", "abs": "jnp.abs"}


class _Printer(PallasPrinter):
    refs: list[str]
    x64: bool

    def expression(self, op: Op) -> Code:
        if isinstance(op, ir.Elementwise | ir.InlineAsm) and op.ptx:
            return _assembly(self, op, op.ptx)
        if op.name in _NO_LITERALS and self._is_literal(op.args[0]):
            return call(_NO_LITERALS[op.name], call("_computed", self.strong(op.args[0])))
        return super().expression(op)

    def _is_literal(self, value: Value) -> bool:
        op = self.names.defs.get(value)
        return self.is_python(value) or bool(
            op and op.fn == "cast" and self._is_literal(op.args[0])
        )

    def returned(self, values: list[Value]) -> Code:
        """Write what a region gives back. Pallas fails to lower one that returns a literal."""
        codes = [
            call("_computed", self.strong(value))
            if self._may_be_literal(value)
            else self.strong(value)
            for value in values
        ]
        return codes[0] if len(codes) == 1 else tuple_of(codes)

    def _may_be_literal(self, value: Value) -> bool:
        op = self.names.defs.get(value)
        if value.shape or op is None or self._is_literal(value):
            return self._is_literal(value)
        if not (op.fn == "select" or isinstance(op, ir.If)) or not self.is_python(op.args[0]):
            return False
        sides = op.sources(op.results.index(value)) if isinstance(op, ir.If) else op.args[1:]
        return any(map(self._may_be_literal, sides))

    def bounds(self, op: ir.Loop) -> list[Code]:
        """Write a loop's bounds, with types if it selects among values of its counter.

        Python's integers give a weakly typed counter, and Pallas selects among those as booleans.
        """
        weak = {op.counter}
        for inner in ir.walk(op.body):
            if weak.intersection(inner.args) and not inner.blocks and len(inner.results) == 1:
                chosen = inner.args[1:] if inner.fn == "select" else inner.args
                if inner.fn != "cast" and all(a in weak or self.is_python(a) for a in chosen):
                    if inner.fn in ("select", "idiv", "rem"):
                        return [self.strong(op.low), self.strong(op.high)]
                    weak.add(inner.result)
        return super().bounds(op)


def _hints(op: ir.RefAccess) -> dict[str, object]:
    given = dataclasses.asdict(op.hints) if isinstance(op, ir.Read) else {}
    return {name: repr(value) for name, value in given.items() if value}


def _index(p: _Printer, op: ir.RefAccess, kind: ir.IndexKind, index: Value) -> Code:
    """Write one index.

    Under a mask, the interpreter takes no Python number, and with x64 no 32-bit start. A slice
    that starts at a Python number may not overhang its array, even under a mask.
    """
    masked = len(op.rest) > bool(op.stored) or _hints(op)
    if masked and kind == "point" and p.is_python(index):
        return call("np.asarray", p.text(index))
    if masked and kind == "slice" and p.is_python(index):
        return call("jnp.asarray", p.text(index))
    mixed = len(op.index) > 1 and "array" not in op.index and index.dtype == "int32"
    if p.x64 and mixed and not p.is_python(index):
        return p.text(index).then(".astype(int)")
    return p.text(index)


def _indices(p: _Printer, op: ir.RefAccess) -> list[str]:
    args, texts = iter(op.indices), []
    for d, kind in enumerate(op.index):
        text = ":" if kind == "all" else str(_index(p, op, kind, next(args)))
        texts.append(f"pl.ds({text}, {p.static(op.lengths[d])})" if kind == "slice" else text)
    return texts


def _subscript(p: _Printer, op: ir.RefAccess) -> str:
    indices = _indices(p, op)
    return f"{p.refs[op.ref]}[{'...' if set(indices) <= {':'} else ', '.join(indices)}]"


def _view(p: _Printer, op: ir.RefAccess) -> str:
    indices, ref = _indices(p, op), p.refs[op.ref]
    return ref if set(indices) <= {":"} else f"{ref}.at[{', '.join(indices)}]"


def _read(p: _Printer, op: ir.Read) -> Code:
    options = _hints(op)
    if op.rest:
        mask, other = op.rest
        plain = isinstance(p.constant(other), float) or (
            str(p.text(other)) == "0" and other.dtype == "int32"
        )
        options = {
            "mask": p.strong(mask),
            "other": p.text(other) if plain else p.strong(other),
            **options,
        }
    return call("plgpu.load", _view(p, op), **options) if options else Code(_subscript(p, op))


def _write(p: _Printer, op: ir.Write) -> Code:
    value, *mask = map(p.strong, op.rest)
    if not mask:
        return Code(f"{_subscript(p, op)} = {value}")
    if "array" in op.index:
        return call("_scatter", p.refs[op.ref], tuple_of(_indices(p, op)), value, *mask)
    return call("plgpu.store", _view(p, op), value, mask=mask[0])


def _update(p: _Printer, op: ir.Update) -> Code:
    args = (p.refs[op.ref], tuple_of(_indices(p, op)), *map(p.strong, op.rest))
    dtype, name = op.result.dtype, op.combiner
    arithmetic, tile = name in ("add", "max", "min"), bool(op.result.shape)
    # Pallas takes a tile of integers for one of floats, unless the operation is bitwise.
    native = dtypes.is_float(dtype) or not tile or not arithmetic
    if dtypes.BITS[dtype] >= 32 or (dtype, name) == ("float16", "add"):
        if native and arithmetic:
            return call("_atomic", repr(name), *args)
        if native or name != "add" or p.names.is_used(op.result):
            return call("_atomic_bits" if native else "_atomic_lanes", repr(name), *args)
    if name == "add" and not p.names.is_used(op.result):
        return call("_accumulate", *args)
    what = f"`tl.atomic_{name}`" if name != "add" else "the result of `tl.atomic_add`"
    raise RefusedError(f"Pallas's Triton back end lacks {what} on {dtype}: use 32 bits", op.line)


def _assembly(p: _Printer, op: Op, ptx: ir.Ptx) -> Code:
    """Write the source's own PTX for a GPU, and for a CPU what it means, where that is known."""
    args = op.args[len(op.args) - ptx.operands :]
    types = (call("jax.ShapeDtypeStruct", p.shape(r), p.dtype(r.dtype)) for r in op.results)
    meaning = f"lambda: {LOWERING_RULES[op.fn](p, op)}" if op.fn else None
    given = repr(ptx.asm), repr(ptx.constraints), ptx.pack, tuple_of(map(p.strong, args))
    code = call("_ptx", *given, tuple_of(types), on_cpu=meaning)
    return code.then("[0]") if len(op.results) == 1 else code


def _dot(p: _Printer, op: ir.Dot) -> Code:
    a, b = map(p.text, op.args)
    exact = op.args[0].dtype == "float32" and op.precision != "tf32"
    if len(op.result.shape) == 2:
        return call("plgpu.dot", a, b, allow_tf32=False if exact else None)
    dot = "functools.partial(plgpu.dot, allow_tf32=False)" if exact else "plgpu.dot"
    return call("_batched", dot, a, b)


_RULES: dict[Opcode, LoweringRule] = {
    **LOWERING_RULES,
    ir.Read: _read,
    ir.Write: _write,
    ir.Update: _update,
    ir.Dot: _dot,
    ir.DebugBarrier: lambda p, op: call("_barrier"),
}


def write_kernel(kernel: TritonKernel, x64: bool) -> KernelText:
    """Write the kernel.

    It takes the inputs, the old values of in-place arrays, then the outputs.
    """
    source, parameters = kernel.launch.kernel, kernel.parameters
    spelling = spell(source, parameters)
    refs: list[str] = []
    for ref in kernel.refs:
        refs.append(ref_name(ref.name, (*refs, *spelling.values())))
    names = Names(kernel.body, kernel.names, (*refs, *spelling.values()))
    width = "either" if x64 and kernel.width == "narrow" else kernel.width
    printer = _Printer(_RULES, names, spelling, width)
    printer.refs, printer.x64 = refs, x64
    written = [ref for ref in kernel.refs if ref.written]
    signature = [
        *(refs[ref.number] for ref in kernel.refs if not ref.written),
        *(free_name(f"_old_{refs[ref.number]}", refs) for ref in written if not ref.arg.fresh),
        *(refs[ref.number] for ref in written),
    ]
    return finish(source, printer, signature, printer.block(kernel.body), parameters, spelling)
