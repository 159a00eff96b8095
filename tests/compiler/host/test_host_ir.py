"""The host IR as data: what the tracer builds, the verifier, the printed form and the passes."""

import dataclasses
import math

import pytest
import torch

from max_evol import wire
from max_evol.capture.records import Source
from max_evol.compiler import stored
from max_evol.compiler.emit.host import write_function
from max_evol.compiler.emit.launchers import Launchers
from max_evol.compiler.emit.names import free_name
from max_evol.compiler.host import passes
from max_evol.compiler.ir import host, static
from max_evol.compiler.ir.host import Assign, Return, Var, operator
from max_evol.compiler.ir.host_printer import format_expr, format_function
from max_evol.compiler.ir.host_verifier import InvalidHostIRError, verify_function, verify_program
from max_evol.compiler.ir.program import (
    Branch,
    Function,
    HostParameter,
    Program,
    host_reads,
    launches,
)
from tests.compiler.host.harness import assert_same, host_only, run, traced
from tests.kernels.launchers import styles

X, Y, Z = Var("x"), Var("y"), Var("z")
TABLE = torch.tensor([[1.5, -math.inf], [math.nan, 0.0]])
PHASES = torch.tensor([1j, -2.5 - 1j])


def function_of(*body):
    parameters = (HostParameter("x", "positional", ("array",)),)
    return Function("f", parameters, ("array",), None, body)


def ones(*shape):
    return torch.ones(shape)


def program_of(function, *args):
    return traced(Source(function.__module__, function.__name__), args)


def rearranged(x):
    out = torch.full((x.shape[0], 4), 2.0)
    turned = x.t().half()
    out[:, 1:2] = x[:, :1]
    return out, turned.reshape(-1), x.sum(0)


def with_constants(x):
    return x + TABLE, torch.view_as_real(x[0] * PHASES * (2 - 1j))


def test_allocations_views_casts_and_operations_are_nodes():
    (function,) = program_of(rearranged, ones(3, 5)).functions
    found = {type(expr): expr for expr in host.expressions(function.body)}
    allocation = found[host.Allocate]
    assert (allocation.kind, allocation.dtype, allocation.fill) == ("full", "float32", 2.0)
    assert allocation.shape == host.tuple_of([host.SizeOf(X, 0), 4])
    assert found[host.TransposeView].order == (1, 0)
    assert found[host.ArrayCast].dtype == "float16"
    assert found[host.ReshapeView].shape == (-1,)
    assert found[host.SubscriptUpdate].index == (host.SliceOf(), host.SliceOf(1, 2))
    assert found[host.LibraryCall] == host.apply("jnp.sum", X, axis=0)


def test_a_rewrite_of_nodes_changes_the_port():
    def refilled(expr):
        return dataclasses.replace(expr, fill=7.0) if isinstance(expr, host.Allocate) else expr

    program = program_of(rearranged, ones(3, 5))
    (function,) = program.functions
    function = dataclasses.replace(function, body=host.rewrite_expressions(function.body, refilled))
    out, _, _ = run(host_only(dataclasses.replace(program, functions=(function,))), [ones(2, 3)])
    assert out.tolist() == [[7, 1, 7, 7]] * 2


def test_constants_survive_storage():
    program = stored.loads(wire.dumps(program_of(with_constants, ones(2, 2))))
    assert [constant.shape for constant in program.constants] == [(2, 2), (2,)]
    assert_same(run(host_only(program), [ones(2, 2)]), with_constants(ones(2, 2)))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ([Return(Y)], "Return uses y"),
        ([Branch(X, (Assign(Y, X),), ()), Return(Y)], "Return uses y"),
        ([Branch(X, (Return(X),), ())], "neither returns nor raises"),
        ([Return(X), Return(X)], "no path reaches"),
        ([Assign(host.ShapeOf(X), X), Return(X)], "cannot assign"),
        ([Return(host.tuple_of([host.Keyword("axis", 0)]))], "out of place"),
        ([Return(host.Allocate("full", host.ShapeOf(X), "int32"))], "has a fill"),
        ([Return(host.TransposeView(X, (0, 2)))], "no order of axes"),
        ([Return(host.Composite("unheard_of", (X,)))], "no formula"),
        ([Return(static.Sym("x"))], "from_static"),
    ],
)
def test_the_verifier_rejects(body, words):
    with pytest.raises(InvalidHostIRError, match=words):
        verify_function(function_of(*body))


def test_an_arm_that_ends_the_function_need_not_define_what_follows():
    branch = Branch(X, (Assign(Y, X),), (host.Raise("ValueError", host.constant("no")),))
    verify_function(function_of(branch, Return(Y)))
    with pytest.raises(InvalidHostIRError, match="uses z"):
        verify_function(function_of(branch, Return(Z)))


def test_the_verifier_rejects_a_call_of_no_function():
    caller = function_of(Return(host.FunctionCall("g", (X,))))
    with pytest.raises(InvalidHostIRError, match="g is not defined"):
        verify_program(Program("f.py", None, (caller,), "f"))


def test_the_verifier_rejects_a_launch_of_an_undefined_buffer():
    program = program_of(styles.tuned_total, ones(40))
    (function,) = (f for f in program.functions if launches(program)[0] in f.body)
    renamed = [dataclasses.replace(p, name=f"other_{p.name}") for p in function.parameters]
    launch = launches(program)[0]
    buffers = {arg.buffer for arg in launch.tensors().values() if not arg.fresh}
    sizes = [Assign(Var(name), 1) for name in launch.uses() if name not in buffers]
    broken = dataclasses.replace(function, parameters=renamed, body=(*sizes, launch, Return(1)))
    with pytest.raises(InvalidHostIRError, match=f"Launch uses {min(buffers)},"):
        verify_function(broken)


def test_a_pass_that_breaks_the_ir_is_named(monkeypatch):
    def drop_assignments(body, named):
        return tuple(statement for statement in body if not isinstance(statement, Assign))

    monkeypatch.setattr(passes, "host_passes", lambda: [drop_assignments])
    with pytest.raises(InvalidHostIRError, match="forward, after drop_assignments"):
        program_of(rearranged, ones(3, 5))


def test_dead_code_goes_and_an_unnamed_value_is_inlined():
    turned = host.TransposeView(X, (1, 0))
    body = (Assign(Z, X), Assign(Y, turned), Return(operator("*", Y, 2)))
    assert passes.run_passes(body, (), ["x"], "f") == (Return(operator("*", turned, 2)),)
    assert passes.run_passes(body, [Y], ["x"], "f") == body[1:]


def test_a_value_is_not_inlined_into_a_formula_that_repeats_it():
    body = (Assign(Y, operator("-", X)), Return(host.Composite("lerp", (Y, X, 0.25))))
    assert passes.fold_statements(body, ()) == body
    assert format_expr(body[1].value) == "y + 0.25 * (x - y)"


@pytest.mark.parametrize(
    "value", [-0.0, -3, 1e-9, 2j, -2j, 1.5 - 2j, b"\xff'", "a\n\"'", None, (1,), [(), True]]
)
def test_a_constant_prints_as_itself(value):
    assert repr(eval(format_expr(host.constant(value)))) == repr(eval(repr(value)))


def test_the_printed_form():
    function = function_of(
        host.ExpectArray(X, 2, "float32"),
        Assign(host.tuple_of([Y, host.DISCARD]), host.ShapeOf(X)),
        host.RaiseIf(operator(">", Y, 8), "ValueError", host.FormatString(("{", " rows"), (Y,))),
        Branch(host.TunedValue("SPLIT"), (Return(operator("**", -2, operator("-", Y, 1))),), ()),
        Return(host.tuple_of([host.TransposeView(X, (1, 0)), Y])),
    )
    assert format_function(function, pytest.fail).split("\n") == [
        "def f(x: jax.Array, *, config: Config | None=None) -> jax.Array:",
        "    _expect('x', x, 2, jnp.float32)",
        "    y, _ = x.shape",
        "    if y > 8:",
        "        raise ValueError(f'{{{y} rows')",
        "    if config.SPLIT:",
        "        return (-2) ** (y - 1)",
        "    return x.T, y",
    ]


def test_only_what_a_launch_or_the_result_needs_is_written():
    (launch, *_) = launches(program_of(styles.scaled, ones(3)))
    unused = Assign(Z, host.TunedValue("UNUSED"))
    function = function_of(Assign(Y, host.SizeOf(X, 0)), unused, launch, Return(X))
    lines, launchers = (
        ["spare = z", "x = pl.run(x, y, config.BLOCK)"],
        Launchers(free_name, lambda _: "", (), lambda _: [], {}),
    )
    written = write_function(function, lambda _: lines, launchers)
    assert written.text.split("\n")[1:] == [
        "    config = config or Config()",
        "    y = x.shape[0]",
        "    x = pl.run(x, y, config.BLOCK)",
        "    return x",
    ]
    assert written.tuned == {"BLOCK"}


def test_host_reads_tells_a_tuned_value_from_a_message_about_one():
    message = host.constant("config.QUOTED")
    check = host.RaiseIf(operator(">", host.TunedValue("BLOCK"), 8), "ValueError", message)
    program = Program("f.py", None, (function_of(Branch(X, (check,), ()), Return(X)),), "f")
    assert [host_reads(program, name) for name in ("BLOCK", "QUOTED", "B")] == [True, False, False]
