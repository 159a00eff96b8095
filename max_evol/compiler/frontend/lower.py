"""Turns a Triton kernel, with the arguments of one launch, into the tile IR."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from max_evol.compat.triton_runtime import JITFunction, place_of
from max_evol.compiler import ir
from max_evol.compiler.frontend.builder import KernelBuilder, TooLargeError
from max_evol.compiler.frontend.objects import imported
from max_evol.compiler.frontend.registry import RULES
from max_evol.compiler.frontend.statements import Evaluation, RetryError, SourceLine
from max_evol.compiler.frontend.values import BlockPointer, Pointer, Static
from max_evol.compiler.ir import static
from max_evol.compiler.ir.program import ScalarArg, TensorArg
from max_evol.compiler.ir.static import Expr, Number, Sym
from max_evol.compiler.passes.cleanup import remove_dead_code
from max_evol.failure import Failure, FailureError


def lower_kernel(
    function: JITFunction,
    args: Mapping[str, Any],
    hints: Mapping[str, Number],
    sizes: Sequence[str] = (),
    narrowed: Sequence[str] = (),
) -> ir.Kernel:
    """Evaluate a kernel into the tile IR, or raise FailureError with every line that it refuses.

    `args` holds a TensorArg, a ScalarArg or a Python constant for each parameter. Those in
    `narrowed` are passed by value as int64, and the kernel takes them as int32.
    """
    file, line = place_of(function)
    literal: set[SourceLine] = set()
    while True:
        try:
            evaluation = _evaluate(function, args, hints, sizes, narrowed, literal)
            break
        except RetryError as retry:
            if retry.place in literal:
                message = "the paths through this statement hold different tensors or types"
                raise _refusal({retry.place: message}) from None
            literal.add(retry.place)
        except TooLargeError as error:
            message = f"{function.__name__} is too large: {error}. Use `range` for long loops"
            raise FailureError(Failure("analyse", "limit", message, file, line)) from None
    if evaluation.refusals:
        raise _refusal(evaluation.refusals)
    b = evaluation.b
    remove_dead_code(b.block)

    def touched(*kinds: type[ir.FlatAccess]) -> list[str]:
        used = {op.parameter for kind in kinds for op in ir.find(b.block, kind)}
        return [name for name in args if name in used]

    return ir.Kernel(
        name=function.__name__,
        file=file,
        docstring=ast.get_docstring(function.parse().body[0]),
        body=b.block,
        names=list(b.names.items()),
        statics=b.statics,
        guards=b.guards,
        reads=touched(ir.Load, ir.Atomic),
        writes=touched(ir.Store, ir.Atomic),
        comments=tuple(evaluation.comments),
    )


def _evaluate(
    function: JITFunction,
    args: Mapping[str, Any],
    hints: Mapping[str, Number],
    sizes: Sequence[str],
    narrowed: Sequence[str],
    literal: set[SourceLine],
) -> Evaluation:
    bindings: dict[str, Expr] = {n: a.value for n, a in args.items() if isinstance(a, ScalarArg)}
    b = KernelBuilder(bindings, hints, [*sizes, *(ir.grid_size(axis).name for axis in range(3))])
    b.unbounded = {
        name: arg.dtype
        for name, arg in args.items()
        if isinstance(arg, ScalarArg) and _is_unbounded(arg, hints, sizes)
    }
    evaluation = Evaluation(b, place_of(function)[0], literal)
    given = {name: _argument(b, name, arg) for name, arg in args.items()}
    given |= {name: RULES["cast"](b, given[name], "int32") for name in narrowed}
    evaluation.inline(function, **{name: _whole(name, given) for name in function.arg_names})
    return evaluation


def _is_unbounded(arg: ScalarArg, hints: Mapping[str, Number], sizes: Sequence[str]) -> bool:
    """Whether it is an integer that is neither made of sizes nor the length of a tile."""
    free = [n for n in static.symbols(arg.value) if n not in sizes and not n.startswith("config.")]
    if not free or "int" not in arg.dtype:
        return False
    return not arg.constexpr or int(static.evaluate(arg.value, hints)).bit_count() != 1


def _whole(name: str, given: Mapping[str, Any]) -> Any:
    """Put together an argument that arrives in parts.

    A descriptor made on the host is NAME, NAME_size0, NAME_stride0 and so on. A tuple is
    NAME_item0, NAME_item1.
    """
    if f"{name}.tuple" in given:
        length, kind = given[f"{name}.tuple"]
        items = (_whole(f"{name}_item{index}", given) for index in range(length))
        return getattr(kind, "_make", tuple)(items)
    if f"{name}.descriptor" not in given:
        return given[name]
    rank, padding = given[f"{name}.descriptor"]
    sizes, strides, block = (
        tuple(given[f"{name}_{part}{axis}"] for axis in range(rank))
        for part in ("size", "stride", "block")
    )
    return BlockPointer(given[name], sizes, strides, (), tuple(n.expr for n in block), padding)


def _argument(b: KernelBuilder, name: str, arg: Any) -> Any:
    if isinstance(arg, TensorArg):
        pointer = Pointer(name, arg.dtype, Static(0, "int32"))
        if not arg.by_value:
            return pointer
        value = RULES["load"](b, pointer)
        b.name(name, value)
        return RULES["cast"](b, value, "float32") if "float" in arg.dtype else value
    if not isinstance(arg, ScalarArg):
        return imported(arg)
    if isinstance(arg.value, bool) and arg.constexpr:
        return arg.value
    # Triton makes a constexpr of an integer argument that equals 1.
    weak = arg.constexpr or (arg.dtype == "int32" and arg.value == 1)
    return Static(Sym(name), arg.dtype, weak)


def _refusal(refusals: Mapping[SourceLine, str]) -> FailureError:
    ((file, line), message), *others = refusals.items()
    more = "".join(f"\n{path}:{number}: {why}" for (path, number), why in others)
    return FailureError(Failure("analyse", "unsupported", message + more, file, line))
