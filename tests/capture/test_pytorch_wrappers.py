"""Kernels inside PyTorch's operators, its Functions and what `torch.compile` writes."""

import jax
import pytest
import torch

from max_evol.capture.load import load
from tests.capture.forms import KERNEL, REPORTED, X
from tests.compiler.host import harness


@pytest.mark.parametrize(
    "name",
    [
        "wrap_triton",
        *(
            pytest.param(f"inductor_{kind}", marks=pytest.mark.slow)
            for kind in ("lifted", "module", "output_code", "older")
        ),
    ],
)
def test_what_pytorch_wraps_or_writes(port, name):
    module = port(REPORTED / f"{name}.py")
    args = [torch.randn(arg.shape) for arg in module.captured.cases[0].args]
    expected = load(module.captured.source).module.expected(*args)
    harness.assert_same(harness.run(module, args), expected)
    if name != "wrap_triton":
        with pytest.raises((RuntimeError, ValueError), match=name):
            harness.run(module, [args[0][:5], args[1]])


@pytest.mark.slow
@pytest.mark.parametrize("call", ["tripled(x)", "torch.ops.forms.tripled(x)"])
def test_an_operator_keeps_its_registered_gradient(port, write, call):
    operator = f"""
    @torch.library.triton_op("forms::tripled", mutates_args=())
    def tripled(x: torch.Tensor, by: float = 3.0) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(kernel)[(triton.cdiv(len(x), 16),)](x, out, len(x), by, 16)
        return out

    def setup(ctx, inputs, output):
        ctx.by = inputs[1]

    tripled.register_autograd(lambda ctx, g: (scaled(g, ctx.by + 1), None), setup_context=setup)

    def entry(x):
        return {call}
    """
    module = port(f"{write(KERNEL, operator)}:entry", "f32[20]")
    assert any(case.gradient for case in module.captured.cases)
    for function in (module.forward, module.tripled):
        assert (jax.grad(lambda x, f=function: f(x).sum())(X) == 4).all()


def test_a_script_that_calls_an_operator_for_cuda_alone(port, write):
    text = """
    @torch.library.custom_op("forms::halved", mutates_args=(), device_types="cuda")
    def halved(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return scaled(x, 0.5)

    halved(torch.randn(20, device="cuda"))
    """
    assert (port(write(KERNEL, text)).forward(X) == X / 2).all()


def test_a_function_is_not_given_the_defaults_that_its_backward_omits(port, write):
    text = """
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, block=None):
            return scaled(x, block=block or 16)

        @staticmethod
        def backward(ctx, g):
            return scaled(g.contiguous(), 3.0)

    Doubled.apply(torch.randn(20))
    """
    module = port(write(KERNEL, text))
    assert (jax.grad(lambda x: module.forward(x).sum())(X) == 3).all()


@pytest.mark.slow
def test_a_compiled_launcher_of_aten_overloads(port, write):
    text = """
    @torch.compile(fullgraph=True)
    def summed(x):
        return scaled(torch.ops.aten.sum.dim_IntList(torch.ops.aten.add.Tensor(x, x), [1]))

    summed(torch.randn(20, 3))
    """
    assert (port(write(KERNEL, text)).summed(X[:, None]) == 4 * X).all()
