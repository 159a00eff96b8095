"""Moves the effects out of a `while` loop's test, where a spin lock has them. Mosaic takes none."""

from max_evol.tools.compiler import ir
from max_evol.tools.compiler.ir import Block, Op, Value
from max_evol.tools.compiler.transforms.maker import Maker


def rotate(body: Block, make: Maker) -> None:
    """The test runs before the loop and at the end of each pass, and its answer is carried."""
    for block in reversed(list(ir.blocks(body))):
        old, block.ops = block.ops, []
        with make.inside(block.ops):
            for op in old:
                if op.kind == "while" and any(o.kind in ir.MEMORY for o in ir.walk(op.blocks[0])):
                    _rotate(op, make)
                make.ops.append(op)


def _rotate(loop: Op, make: Maker) -> None:
    test, step = loop.blocks

    def answer(carries: list[Value]) -> Value:
        known = dict(zip(test.params, carries, strict=True))
        copy = make.clone(Block(ops=test.ops, yields=test.yields), known)
        make.ops += copy.ops
        return make.named(make.op("cast", copy.yields, "int32"), "waiting")

    loop.args.append(answer(loop.args))
    with make.inside(step.ops):
        step.yields.append(answer(step.yields))
    step.params.append(make.new("int32"))
    loop.results.append(make.new("int32"))
    test.params.append(make.named(make.new("int32"), "waiting"))
    test.ops = []
    with make.inside(test.ops):
        test.yields = [make.binary("ne", test.params[-1], 0)]
