"""The verifier rejects each kind of broken IR, and the printed form reads as the manual says."""

from dataclasses import replace

import pytest

from max_evol import wire
from max_evol.compiler import ir
from max_evol.compiler.ir.static import Sym
from max_evol.compiler.ir.types import InvalidIRError
from max_evol.compiler.passes.runner import PassRunner, format_unit, verify_unit
from max_evol.compiler.passes.state import KernelState
from tests.compiler.snippets import LOAD, STORE

SUMMED = (
    "total = tl.zeros((B,), tl.float32)",
    "for k in range(row): total += tl.load(x + k * N + j, j < N, 0.0)",
    STORE.format("total - tl.max(total, 0)"),
)


def first(kernel, name):
    return next(op for op in ir.walk(kernel.body) if op.name == name)


def retyped(kernel, name, **changes):
    """Changes a result everywhere, as a careless pass would."""
    old = first(kernel, name).result
    ir.retype(kernel.body, lambda value: replace(value, **changes) if value == old else value)


def use_outside_its_loop(kernel):
    first(kernel, "store").args[1] = first(kernel, "load").result


def stale_type_at_a_use(kernel):
    op = first(kernel, "reduce")
    op.args = [replace(op.args[0], dtype="float16")]


FAULTS = {
    "use before definition": (lambda k: k.body.ops.reverse(), "not defined"),
    "use outside a region": (use_outside_its_loop, "`store` at line 12: .* not defined"),
    "defined twice": (lambda k: k.body.ops.append(first(k, "arange")), "defined twice"),
    "stale type": (stale_type_at_a_use, "mixes float16 and float32"),
    "no dtype": (lambda k: retyped(k, "arange", dtype="int31"), "no dtype"),
    "implicit promotion": (lambda k: retyped(k, "program_id", dtype="int64"), "mixes"),
    "shapes": (lambda k: retyped(k, "load", shape=(Sym("N"),)), r"\[50\] should be \[64\]"),
    "arity": (lambda k: first(k, "sub").args.pop(), "1 operands"),
    "a mask without a fill": (lambda k: first(k, "load").args.pop(), "2 operands"),
    "a lost carry": (lambda k: first(k, "loop").body.yields.pop(), "0 values should be 1"),
    "an attribute": (lambda k: setattr(first(k, "reduce"), "keep", True), "shape"),
}


@pytest.mark.parametrize(("damage", "message"), FAULTS.values(), ids=FAULTS)
def test_the_verifier_rejects(launch, damage, message):
    kernel = KernelState(launch(*SUMMED))
    verify_unit(kernel)
    damage(kernel)
    with pytest.raises(InvalidIRError, match=message):
        verify_unit(kernel)


def test_the_runner_names_the_pass_that_broke_the_ir(launch):
    run = PassRunner(source := launch(*SUMMED))
    kernel = run(KernelState, source)
    with pytest.raises(InvalidIRError, match="after use_outside_its_loop: `store`"):
        run(use_outside_its_loop, kernel)


def test_the_printed_form(launch):
    text = format_unit(launch(LOAD.format("0.0"), STORE.format("v - tl.sum(v, 0)")), lines=True)
    assert text.splitlines() == [
        "%row = program_id {axis=0} : int32  # line 8",
        "%j = arange : int32[B]",
        "%0 = mul %row, N : int32  # line 10",
        "%1 = add %0, %j : int32[B]",
        "%2 = lt %j, N : bool[B]",
        "%v = load x[%1], mask=%2, other=0.0 : float32[B]",
        "%3 = mul %row, N : int32  # line 11",
        "%4 = add %3, %j : int32[B]",
        "%5 = reduce %v {combiner=sum, axis=0} : float32",
        "%6 = sub %v, %5 : float32[B]",
        "%7 = lt %j, N : bool[B]",
        "store y[%4], %6, mask=%7",
    ]


def test_operations_keep_their_classes_and_attributes_as_json(launch):
    source = launch(*SUMMED)
    read = replace(source, kernel=wire.loads(ir.Kernel, wire.dumps(source.kernel)))
    assert format_unit(read, lines=True) == format_unit(source, lines=True)
    assert ir.find(read.kernel.body, ir.Reduce)[0].combiner == "max"


def test_a_dtype_has_a_value_as_any_constant_does(launch):
    body = launch(
        LOAD.format("0.0"), "kind: tl.constexpr = tl.float16", STORE.format("v.to(kind.value)")
    ).kernel.body
    assert "float16" in {value.dtype for value in ir.values(body)}
