"""Writes a block of IR as Python. A back end subclasses it, and gives it a table of rules."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from max_evol.compiler import ir
from max_evol.compiler.emit.comments import tagged
from max_evol.compiler.emit.names import Names
from max_evol.compiler.ir import Block, Op, Opcode, Value, static
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.passes.integer_widths import Width
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.syntax import Code, binary, call, indented, tuple_of, unary

DEFAULT_INTEGER = "jnp.result_type(int)"
_OPPOSITE = {"lt": ">=", "le": ">", "gt": "<=", "ge": "<", "eq": "!=", "ne": "=="}

type LoweringRule = Callable[[Any, Any], Code]  # of the back end's printer and the operation


def dtype_code(dtype: str, width: Width) -> str:
    if dtype == "int64" and width != "wide":
        return DEFAULT_INTEGER
    return "jnp.bool_" if dtype == "bool" else f"jnp.{dtype}"


class PallasPrinter:
    """Writes control flow and names itself, and each other operation by its rule."""

    def __init__(
        self,
        rules: Mapping[Opcode, LoweringRule],
        names: Names,
        spelling: Mapping[Expr, str],
        width: Width = "narrow",
    ) -> None:
        self._rules = rules
        self.names = names
        self.used_statics: set[str] = set()
        self._spelling = spelling
        self._width = width
        self._texts: dict[Value, Code] = {}

    @functools.cached_property
    def quantises(self) -> bool:
        """Whether the kernel rounds so coarsely that a quotient's last bit can show."""
        ops = self.names.defs.values()
        casts = ((op.args[0].dtype, op.result.dtype) for op in ops if op.fn == "cast")
        coarse = any("float" in old and ("float8" in new or "int" in new) for old, new in casts)
        return coarse or any(op.fn in ("rint", "round", "floor", "ceil") for op in ops)

    def static(self, expr: Expr) -> Code:
        self.used_statics.update(static.symbols(expr))
        return static.code(expr, self._spelling)

    def dtype(self, dtype: str) -> str:
        return dtype_code(dtype, self._width)

    def shape(self, value: Value) -> Code:
        return tuple_of(map(self.static, value.shape))

    def text(self, value: Value) -> Code:
        if value in self._texts:
            return self._texts[value]
        return self.expression(self.names.defs[value])

    def constant(self, value: Value) -> Expr | None:
        return ir.constant_of(value, self.names.defs)

    def is_python(self, value: Value) -> bool:
        """Whether the value is a Python number in the port."""
        return self.constant(value) is not None

    def strong(self, value: Value) -> Code:
        """Write a value with its type spelled out, if it would otherwise be a Python number."""
        if not self.is_python(value):
            return self.text(value)
        dtype = self.dtype(value.dtype)
        if "(" in dtype:
            return call("jnp.asarray", self.text(value), dtype)
        return call(dtype, self.text(value))

    def weak(self, value: Value) -> Code:
        """Write a constant as a Python number, unless it could overflow JAX's default integer."""
        small = isinstance(number := self.constant(value), int) and number < 2**31
        return (
            self.strong(value) if value.dtype.startswith("uint") and not small else self.text(value)
        )

    def operands(self, op: Op) -> list[Code]:
        """Write the operands so that one at least has its type, which JAX gives to the others."""
        codes = [self.weak(arg) for arg in op.args]
        if all(map(self.is_python, op.args)):
            codes[0] = self.strong(op.args[0])
        return codes

    def expression(self, op: Op) -> Code:
        if op.opcode not in self._rules:
            raise RefusedError(f"this target has no `{op.name}` operation", op.line)
        return self._rules[op.opcode](self, op)

    def block(self, block: Block) -> list[str]:
        lines: list[str] = []
        for op in block.ops:
            if op.blocks:
                lines += tagged(self.region(op), op.line)
            elif not self.names.inlined.intersection(op.results):
                lines += tagged([self.assignment(op, self.expression(op))], op.line)
        return lines

    def region(self, op: Op) -> list[str]:
        """Write an operation that has blocks."""
        match op:
            case ir.Loop():
                return self._loop(op)
            case ir.While():
                return self._while(op)
            case ir.If():
                return self._if(op)
            case ir.Combining():
                return self._combining(op)
        raise RefusedError(f"this target has no `{op.name}` operation", op.line)

    def bind(self, values: Iterable[Value], position: int) -> list[str]:
        return [self.name(value, self.names.assign(value, position)) for value in values]

    def name(self, value: Value, name: str) -> str:
        self._texts[value] = Code(name)
        return name

    def assignment(self, op: Op, code: object) -> str:
        if not any(map(self.names.is_used, op.results)):
            return str(code)
        return f"{', '.join(self.bind(op.results, self.names.end[op]))} = {code}"

    def packed(self, values: list[Value]) -> Code:
        return self.strong(values[0]) if len(values) == 1 else tuple_of(map(self.strong, values))

    def returned(self, values: list[Value]) -> Code:
        """Write what a region gives back."""
        return self.packed(values)

    def function(self, name: str, op: Op, block: Block, loose: int) -> list[str]:
        """Write a block as a `def`. Parameters after the first `loose` arrive as one carry."""
        # The values of an earlier block of `op` are dead by now, so their names are free.
        params = self.bind(
            block.params, self.names.start[block.ops[0]] - 1 if block.ops else self.names.start[op]
        )
        head, carried = params[:loose], params[loose:]
        lines = []
        if len(carried) > 1:
            lines, carried = [f"{', '.join(carried)} = carry"], ["carry"]
        lines += self.block(block)
        if block.yields:
            returned = str(self.returned(block.yields))
            lines.append(f"return {returned[1:-1] if len(block.yields) > 1 else returned}")
        unique = [f"_{i}" if p == "_" and i else p for i, p in enumerate([*head, *carried])]
        return [f"def {name}({', '.join(unique)}):", *indented(lines), ""]

    def bounds(self, op: ir.Loop) -> list[Code]:
        """Write a loop's bounds. With x64 on, Python's integers would make its counter 64 bits."""
        return [(self.text if self._width == "narrow" else self.strong)(a) for a in op.args[:2]]

    def _loop(self, op: ir.Loop) -> list[str]:
        bounds = self.bounds(op)
        if not op.results:
            return [f"@{call('pl.loop', *bounds)}", *self.function("_", op, op.blocks[0], 1)]
        inits, name = self.packed(op.args[2:]), self.names.reserve("step")
        lines = self.function(name, op, op.blocks[0], 1)
        self.names.release(name)
        return [*lines, self.assignment(op, call("lax.fori_loop", *bounds, name, inits))]

    def _while(self, op: ir.While) -> list[str]:
        inits = self.packed(op.args)
        names = [self.names.reserve(wish) for wish in ("unfinished", "step")]
        lines = []
        for name, block in zip(names, op.blocks, strict=True):
            lines += self.function(name, op, block, 0)
        if not op.results:  # it waits on memory, and has nothing to carry
            lines = [
                line.replace("():", "(_):") if line.startswith("def") else line for line in lines
            ]
            inits = Code("None")
        return [*lines, self.assignment(op, call("lax.while_loop", *names, inits))]

    def _if(self, op: ir.If) -> list[str]:
        (test,), (then, otherwise) = op.args, op.blocks
        if (known := self.constant(test)) is not None:
            return self._python_if(op, known)
        if not op.results and not (then.ops and otherwise.ops):
            condition = self.text(test) if then.ops else self._negated(test)
            body = self.function("_", op, then if then.ops else otherwise, 0)
            return [f"@pl.when({condition})", *body]
        condition = self.text(test)
        if not then.ops and otherwise.ops and op.results:
            name = self.names.reserve(op.labels[1])
            kept = f"lambda: {self.returned(then.yields)}"
            lines = self.function(name, op, otherwise, 0)
            self.names.release(name)
            return [*lines, self.assignment(op, call("lax.cond", condition, kept, name))]
        names = [self.names.reserve(wish) for wish in op.labels]
        lines = []
        for name, block in zip(names, op.blocks, strict=True):
            lines += self.function(name, op, block, 0)
        for name in names:
            self.names.release(name)
        return [*lines, self.assignment(op, call("lax.cond", condition, *names))]

    def _negated(self, test: Value) -> Code:
        definition = self.names.defs.get(test)
        exact = definition and definition.name in _OPPOSITE and "int" in definition.args[0].dtype
        if definition and exact and test in self.names.inlined:
            return binary(_OPPOSITE[definition.name], *self.operands(definition))
        return unary("~", self.text(test))

    def _python_if(self, op: ir.If, test: Expr) -> list[str]:
        sides = [(self.block(b), [str(self.strong(y)) for y in b.yields]) for b in op.blocks]
        targets = self.bind(op.results, self.names.end[op])
        for lines, texts in sides:
            if pairs := [pair for pair in zip(targets, texts, strict=True) if pair[0] != pair[1]]:
                left, right = zip(*pairs, strict=True)
                lines.append(f"{', '.join(left)} = {', '.join(right)}")
        (then, _), (otherwise, _) = sides
        if not then:
            test, then, otherwise = static.call("not", test), otherwise, []
        rest = ["else:", *indented(otherwise)] if otherwise else []
        return [f"if {self.static(test)}:", *indented(then), *rest]

    def _combining(self, op: ir.Combining) -> list[str]:
        tiles, name = tuple_of(map(self.text, op.args)), self.names.reserve("combine")
        (block,) = op.blocks
        lines = self.function(name, op, block, len(block.params))
        self.names.release(name)
        flags = {flag: True for flag, value in op.attributes.items() if value is True}
        code = call(f"_{op.name}", name, tiles, op.axis, **flags)
        return [*lines, self.assignment(op, code.then("[0]") if len(op.results) == 1 else code)]
