"""A Function that refuses a gradient for one argument keeps those of the others."""

import jax
import numpy as np
import pytest

from tests.compiler.host.harness import imported

SOURCE = """
@triton.jit
def kernel(x_ptr, s_ptr, y_ptr, n):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(y_ptr + at, tl.load(x_ptr + at, at < n) * tl.load(s_ptr + at, at < n), at < n)

def times(x, scale):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 128),)](x, scale, y, x.numel())
    return y

class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return times(x, scale)

    @staticmethod
    def backward(ctx, dy):
        {}
        return times(dy.contiguous(), *ctx.saved_tensors), None

def run(x, scale):
    return Scaling.apply(x, scale.detach())

def get_inputs():
    return [torch.randn(300), torch.randn(300)]
"""
REFUSALS = [
    "assert not ctx.needs_input_grad[1], 'no gradient for the scale'",
    "if ctx.needs_input_grad[-1]:\n            raise NotImplementedError",
]


@pytest.mark.parametrize("refusal", REFUSALS, ids=["assert", "raise"])
def test_only_that_argument_is_refused(workbench, refusal):
    port = imported(workbench.port(workbench.case_file(SOURCE.format(refusal)), "gpu-triton"))
    x, scale = np.ones(200, "f"), np.arange(200, dtype="f")
    np.testing.assert_array_equal(jax.grad(lambda x: port.scaling(x, scale).sum())(x), scale)
    with pytest.raises(NotImplementedError, match="no gradient for `scale`"):
        jax.grad(lambda scale: port.scaling(x, scale).sum())(scale)


def test_a_check_of_sizes_under_such_a_test_refuses_no_gradient(workbench):
    check = "if ctx.needs_input_grad[0]:\n            assert len(dy) < 100_000"
    port = imported(workbench.text(workbench.case_file(SOURCE.format(check)), "gpu-triton"))
    x, scale = np.ones(200, "f"), np.arange(200, dtype="f")
    np.testing.assert_array_equal(jax.grad(lambda x: port.scaling(x, scale).sum())(x), scale)
