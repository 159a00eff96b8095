"""Writes the host's side of a launch, as far as every target shares it."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from max_evol.compiler.analysis.indexing import Indexing
from max_evol.compiler.emit.guards import check
from max_evol.compiler.emit.kernel import KernelText
from max_evol.compiler.emit.names import free_name
from max_evol.compiler.emit.printer import dtype_code
from max_evol.compiler.emit.traced_floats import kernel_floats
from max_evol.compiler.ir import static
from max_evol.compiler.ir.program import Launch, TensorArg
from max_evol.compiler.ir.static import Call, Expr
from max_evol.compiler.memory.refs import Ref
from max_evol.compiler.passes.integer_widths import Width
from max_evol.compiler.syntax import Code, call, tuple_of


@dataclass(frozen=True)
class KernelBinding:
    """A kernel with its keywords. Each float among them that is traced becomes one more input."""

    code: object
    lines: tuple[str, ...] = ()  # they precede the launch
    scalars: str | None = None  # the variable that holds those inputs, by keyword

    def operands(self) -> list[str]:
        """Return what follows the launch's own inputs."""
        return [f"*{self.scalars}.values()"] if self.scalars else []

    def specs(self, spec: str) -> list[str]:
        return [f"*[{spec}] * len({self.scalars})"] if self.scalars else []


class LaunchWriter:
    """Writes expressions and statements over the host's variables, for one launch."""

    def __init__(self, launch: Launch, indexing: Indexing, width: Width) -> None:
        self.names = {expr: name for name, expr in launch.names}
        self._launch = launch
        self._atoms = indexing.atoms
        self._width = width

    def code(self, expr: Expr) -> Code:
        return static.code(expr, self.names)

    def dtype(self, dtype: str) -> str:
        return dtype_code(dtype, self._width)

    def shape(self, exprs: Iterable[Expr]) -> Code:
        return tuple_of(map(self.code, exprs))

    def sizes(self, ref: Ref) -> list[Expr]:
        return ref.sizes(self._atoms, from_array=not ref.arg.fresh)

    def operand(self, ref: Ref, through: str | None = None) -> str:
        """Write an array in its ref's shape. `through` names a helper that takes it before that."""
        array = str(call(through, ref.arg.buffer)) if through else ref.arg.buffer
        if ref.keeps_shape(self._atoms):
            return array
        return f"{array}.{call('reshape', -1, *map(self.code, self.sizes(ref)[1:]))}"

    def out_shape(self, ref: Ref) -> Code:
        dtype = self.dtype(ref.arg.dtype) if ref.arg.fresh else f"{ref.arg.buffer}.dtype"
        return call("jax.ShapeDtypeStruct", self.shape(self.sizes(ref)), dtype)

    def kernel(
        self,
        name: str,
        text: KernelText,
        inputs: int,
        taken: Iterable[str],
        load: str | None = None,
    ) -> KernelBinding:
        """Bind a kernel to its statics, if only so that JAX reuses no other platform's trace.

        Its first `inputs` parameters precede any traced float, which the helper `load` reads.
        """
        statics = {key: self.code(expr) for key, expr in text.statics.items()}
        bound = call("functools.partial", name, **statics)
        if not (floats := {key: statics[key] for key in kernel_floats(self._launch, text)}):
            return KernelBinding(bound)
        scalars = free_name("scalars", taken)
        line = f"{scalars} = {call('_as_operands', **floats)}"
        return KernelBinding(
            call("_reading", bound, scalars, at=inputs, load=load), (line,), scalars
        )

    def checks(self, conditions: Iterable[Expr]) -> list[str]:
        reason = f"the port of {self._launch.kernel.name} needs"
        return [
            line
            for c in dict.fromkeys(part for each in conditions for part in _parts(each))
            if c is not True
            for line in check(c, self.names, reason)
        ]

    def index_check(
        self,
        refs: Iterable[Ref],
        *,
        follows_x64: bool = True,
        flat_too: bool = False,
        always: Container[Ref] = (),
    ) -> list[str]:
        """Write the check that each dimension fits an index of JAX's own width.

        Pallas widens whole addresses by itself. With `flat_too`, the kernel also computes with
        offsets into whole arrays. Those in `always` are checked even if the source takes 32 bits.
        """
        wide = [ref for ref in refs if ref.is_wide or ref in always]
        sizes = [self.sizes(ref) for ref in wide]
        if flat_too:  # no dimension is longer than its array, so that alone decides
            whole = [[static.product(ref.arg.buffer_shape)] for ref in wide]
            sizes = [*sizes, *whole] if follows_x64 else whole
        # Only a flat array may have a 64-bit index.
        ranked = (each if follows_x64 or len(each) > 1 else [1, *each] for each in sizes)
        shapes = dict.fromkeys(str(self.shape(each)) for each in ranked)
        return [str(call("_expect_indexable", *shapes))] if shapes else []

    def restore(self, ref: Ref, result: Code) -> list[str]:
        """Binds a result to the host's variable, in the shape that it had."""
        if not ref.keeps_shape(self._atoms):
            result = result.then(f".reshape({self.shape(ref.arg.buffer_shape)})")
        return [] if str(result) == ref.arg.buffer else [f"{ref.arg.buffer} = {result}"]

    def untouched(self, written: list[Ref]) -> list[str]:
        """Allocate the arrays from `empty` that the kernel takes and does not write."""
        done = {ref.arg.buffer for ref in written}
        tensors = (arg for arg in self._launch.args.values() if isinstance(arg, TensorArg))
        fresh = {arg.buffer: arg for arg in tensors if arg.fresh}
        return [
            f"{name} = jnp.empty({self.shape(arg.buffer_shape)}, {self.dtype(arg.dtype)})"
            for name, arg in fresh.items()
            if name not in done
        ]


def _parts(condition: Expr) -> list[Expr]:
    """Split a lower bound on a `min` into one for each operand, and drop one that a `max` meets."""
    match condition:
        case Call("ge", (Call("min", operands), int(bound))):
            return [part for each in operands for part in _parts(static.call("ge", each, bound))]
        case Call("ge", (Call("max", operands), int(bound))):
            if any(isinstance(each, int) and each >= bound for each in operands):
                return []
    return [condition]
