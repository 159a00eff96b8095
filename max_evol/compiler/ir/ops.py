"""The operations that compute and branch, on every target. `memory_ops.py` has the accesses.

Promotions are explicit casts. Operands broadcast as in NumPy, and attributes count axes from 0.
"""

from dataclasses import dataclass, replace
from typing import Literal

from max_evol.compiler.ir import dtypes
from max_evol.compiler.ir.core import Block, Op
from max_evol.compiler.ir.functions import ARITY, COMPARISONS, FLOAT_TESTS, ElementwiseFn
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.ir.types import Shape, TypeChecker, Value

type ReduceFn = Literal["sum", "max", "min", "argmax", "argmin"]


@dataclass(eq=False, kw_only=True)
class Constant(Op):
    """A scalar that is a Python number by the time JAX traces the port."""

    NAME = "constant"
    expr: Expr

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 0)
        types.same_shape(self.result.shape, ())


@dataclass(eq=False, kw_only=True)
class ProgramId(Op):
    """The index of the source's program along one axis of its grid."""

    NAME = "program_id"
    axis: int

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 0)
        types.integers(self.results, scalar=True)


@dataclass(eq=False, kw_only=True)
class BlockId(Op):
    """The index of the hardware's block, where that is no longer the source's program."""

    NAME = "block_id"
    axis: int

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 0)
        types.integers(self.results, scalar=True)


@dataclass(eq=False, kw_only=True)
class Arange(Op):
    """The integers from 0, along one axis of the result."""

    NAME = "arange"
    axis: int = 0

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 0)
        types.integers(self.results)
        types.expect(self.axis < len(self.result.shape), "the result has no such axis")


@dataclass(frozen=True)
class Ptx:
    """Inline assembly, as the source wrote it."""

    asm: str
    constraints: str
    pack: int
    operands: int  # it takes this many of the operation's operands, from the end


@dataclass(eq=False, kw_only=True)
class Elementwise(Op):
    """One of the functions in `functions.py`, on each element."""

    function: ElementwiseFn
    ptx: Ptx | None = None  # the one instruction that the source wrote for it
    precise: bool = False  # of `div`, `sqrt` and `exp`: the source asks for no approximation
    nonnegative: bool = False  # of `idiv` and `rem`: Python's `//` and `%` give the same
    counts_trips: bool = False  # of `idiv`: it divides a loop's range by the step
    implicit: bool = False  # of `ge`: a block pointer's check, which the user did not write

    @property
    def name(self) -> str:
        return self.function

    @property
    def fn(self) -> ElementwiseFn:
        return self.function

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, ARITY[self.fn])
        types.broadcasts(self.args, self.result.shape)
        if self.fn == "select":
            types.expect(self.args[0].dtype == "bool", "the test should be bool")
            types.same_dtype(*self.args[1:], self.result)
        elif self.fn == "bitcast":
            bits = {dtypes.BITS[value.dtype] for value in (*self.args, self.result)}
            types.expect(len(bits) == 1, "it changes the number of bits")
        elif self.fn in (*COMPARISONS, *FLOAT_TESTS):
            types.same_dtype(*self.args)
            types.expect(self.result.dtype == "bool", "the result should be bool")
        elif self.fn != "cast":
            types.same_dtype(*self.args, self.result)


@dataclass(eq=False, kw_only=True)
class InlineAsm(Op):
    """Elementwise PTX whose meaning is not known."""

    NAME = "inline_asm"
    ptx: Ptx

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, self.ptx.operands)
        for result in self.results:
            types.broadcasts(self.args, result.shape)


class Rearranging(Op):
    """An operation that only moves or repeats the elements of its one operand."""

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 1)
        types.same_dtype(self.args[0], self.result)


class Broadcast(Rearranging):
    NAME = "broadcast"

    def check(self, types: TypeChecker) -> None:
        super().check(types)
        types.broadcasts(self.args, self.result.shape)


@dataclass(eq=False, kw_only=True)
class Expand(Rearranging):
    """Insert axes of length 1, at these positions of the result."""

    NAME = "expand"
    axes: tuple[int, ...]

    def check(self, types: TypeChecker) -> None:
        super().check(types)
        kept = tuple(size for i, size in enumerate(self.result.shape) if i not in self.axes)
        types.same_shape(kept, self.args[0].shape)
        types.same_size(kept, self.result.shape)


class Reshape(Rearranging):
    NAME = "reshape"

    def check(self, types: TypeChecker) -> None:
        super().check(types)
        types.same_size(self.args[0].shape, self.result.shape)


@dataclass(eq=False, kw_only=True)
class Transpose(Rearranging):
    NAME = "transpose"
    order: tuple[int, ...]

    def check(self, types: TypeChecker) -> None:
        super().check(types)
        shape = self.args[0].shape
        types.expect(sorted(self.order) == [*range(len(shape))], "the order is no permutation")
        types.same_shape(self.result.shape, tuple(shape[axis] for axis in self.order))


class Join(Op):
    """Stack two tiles along a new last axis."""

    NAME = "join"

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 2)
        types.same_dtype(*self.args, self.result)
        for half in self.args:
            types.same_shape(self.result.shape, (*half.shape, 2))


class Split(Op):
    """Take apart a last axis of length 2."""

    NAME = "split"

    def check(self, types: TypeChecker) -> None:
        types.count(self.results, 2, what="results")
        types.same_dtype(*self.args, *self.results)
        for half in self.results:
            types.same_shape(self.args[0].shape, (*half.shape, 2))


@dataclass(eq=False, kw_only=True)
class Flip(Op):
    NAME = "flip"
    axis: int

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.args, self.results)


@dataclass(eq=False, kw_only=True)
class Gather(Op):
    """Pick elements of the first operand along one axis, at the indices in the second."""

    NAME = "gather"
    axis: int

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 2)
        types.integers(self.args[1:])
        types.same_dtype(self.args[0], self.result)
        types.same_shape(self.result.shape, self.args[1].shape)


def reduced_shape(shape: Shape, axis: int | None, keep: bool) -> Shape:
    """Return what a reduction leaves of a shape."""
    sizes = [(size, axis in (None, i)) for i, size in enumerate(shape)]
    return tuple(1 if gone else size for size, gone in sizes if keep or not gone)


@dataclass(eq=False, kw_only=True)
class Reduce(Op):
    NAME = "reduce"
    combiner: ReduceFn
    axis: int | None  # None is all of them
    keep: bool = False  # the reduced axis stays, with length 1
    skips_nan: bool = True  # of a float `max` or `min`, as in Triton

    @property
    def noun(self) -> str:
        return self.combiner

    @property
    def is_float_extreme(self) -> bool:
        return self.combiner in ("max", "min") and dtypes.is_float(self.result.dtype)

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 1)
        types.same_shape(self.result.shape, reduced_shape(self.args[0].shape, self.axis, self.keep))
        if self.combiner.startswith("arg"):
            types.integers(self.results)
        else:
            types.same_dtype(self.args[0], self.result)


@dataclass(eq=False, kw_only=True)
class Cumsum(Op):
    NAME = "cumsum"
    axis: int
    reverse: bool = False

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.args, self.results)


@dataclass(eq=False, kw_only=True)
class Combining(Op):
    """Runs the user's own function along an axis. Its block takes two scalars for each operand."""

    axis: int

    def check(self, types: TypeChecker) -> None:
        types.count(self.blocks, 1, what="blocks")
        scalars = [replace(tile, shape=()) for tile in self.args]
        types.same_types(self.blocks[0].params, scalars * 2)
        types.same_types(self.blocks[0].yields, scalars)


@dataclass(eq=False, kw_only=True)
class Fold(Combining):
    """`tl.reduce`."""

    NAME = "fold"
    keep: bool = False

    def check(self, types: TypeChecker) -> None:
        super().check(types)
        left = [replace(x, shape=reduced_shape(x.shape, self.axis, self.keep)) for x in self.args]
        types.same_types(self.results, left)


@dataclass(eq=False, kw_only=True)
class Scan(Combining):
    """`tl.associative_scan`."""

    NAME = "scan"
    reverse: bool = False

    def check(self, types: TypeChecker) -> None:
        super().check(types)
        types.same_types(self.results, self.args)


@dataclass(eq=False, kw_only=True)
class Dot(Op):
    """A matrix product, plus a third operand where a pass has fused one in."""

    NAME = "dot"
    # Of float32. "split" sums three products of the high and low parts, as tf32x3 and bf16x3 do.
    precision: Literal["tf32", "split", "full"]
    formed: bool = False  # a pass made it, so the source does not promise sides of 16 or more

    def check(self, types: TypeChecker) -> None:
        types.count(self.args, 2, 3)
        left, right, *addend = self.args
        types.same_shape(left.shape[-1:], right.shape[-2:-1])
        types.broadcasts(
            [replace(left, shape=(*left.shape[:-1], right.shape[-1]))], self.result.shape
        )
        types.broadcasts(addend, self.result.shape)
        types.same_dtype(*addend, self.result)


class ControlFlow(Op):
    """A loop or a branch. Values pass through it as explicit carries."""

    def sources(self, index: int) -> list[Value]:
        """Return the values that one of its results can take."""
        return [self.args[index - len(self.results)], self.blocks[-1].yields[index]]

    def carriers(self, index: int) -> list[Value]:
        """Return the parameters that hold one of its results while it runs."""
        return [block.params[index - len(self.results)] for block in self.blocks]


class Loop(ControlFlow):
    """Count in ones between the first two operands. The others start the carries."""

    NAME = "loop"

    @property
    def low(self) -> Value:
        return self.args[0]

    @property
    def high(self) -> Value:
        return self.args[1]

    @property
    def inits(self) -> list[Value]:
        return self.args[2:]

    @property
    def body(self) -> Block:
        return self.blocks[0]

    @property
    def counter(self) -> Value:
        return self.body.params[0]

    def check(self, types: TypeChecker) -> None:
        types.count(self.blocks, 1, what="blocks")
        types.integers([self.low, self.high, self.counter], scalar=True)
        for carries in (self.inits, self.body.params[1:], self.body.yields):
            types.same_types(carries, self.results)


class While(ControlFlow):
    """Run the second block as long as the first yields true."""

    NAME = "while"

    def check(self, types: TypeChecker) -> None:
        types.count(self.blocks, 2, what="blocks")
        test, body = self.blocks
        types.same_types(test.yields, [Value(0, "bool", ())])
        for carries in (self.args, test.params, body.params, body.yields):
            types.same_types(carries, self.results)


@dataclass(eq=False, kw_only=True)
class If(ControlFlow):
    NAME = "if"
    labels: tuple[str, str] = ("then", "otherwise")  # for the functions that hold its sides

    @property
    def test(self) -> Value:
        return self.args[0]

    def sources(self, index: int) -> list[Value]:
        return [block.yields[index] for block in self.blocks]

    def carriers(self, index: int) -> list[Value]:
        return []

    def check(self, types: TypeChecker) -> None:
        types.same_types(self.args, [Value(0, "bool", ())])
        types.count(self.blocks, 2, what="blocks")
        for block in self.blocks:
            types.same_types(block.yields, self.results)
