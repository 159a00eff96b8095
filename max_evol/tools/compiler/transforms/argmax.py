"""Builds `argmax` and `argmin` from plain reductions, for a target that has neither."""

from max_evol.tools.compiler import ir, static
from max_evol.tools.compiler.ir import Op
from max_evol.tools.compiler.program import Launch
from max_evol.tools.compiler.transforms.rewriting import Draft


def without_argmax(launch: Launch) -> Launch:
    """The index is the first lane that holds the extreme, or the last if every lane is NaN."""
    if not any(map(_is_index, ir.walk(launch.kernel.body))):
        return launch
    draft = Draft(launch)
    make = draft.make

    def visit(op: Op) -> None:
        if _is_index(op):
            (x,), axis = op.args, op.attrs["axis"]
            length, kept = x.shape[axis], (*x.shape[:axis], 1, *x.shape[axis + 1 :])
            extreme = op.attrs["op"].removeprefix("arg")
            best = make.op("reduce", [x], x.dtype, kept, op=extreme, axis=axis, keep=True)
            lanes = make.op("arange", [], "int32", (length,))
            lanes = make.placed(lanes, [-1], [axis - len(x.shape)])
            last = make.constant(static.call("sub", length, 1))
            op.args = [
                make.op("select", [make.binary("eq", x, best), lanes, last], "int32", x.shape)
            ]
            op.attrs = op.attrs | {"op": "min"}
        make.ops.append(op)

    make.rewrite(draft.body, visit)
    return draft.finish()


def _is_index(op: Op) -> bool:
    return op.kind == "reduce" and op.attrs["op"].startswith("arg")
