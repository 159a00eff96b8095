"""An affine map of rows, with arguments of every kind that the example leaves at their defaults."""

import torch
import triton
import triton.language as tl


@triton.jit
def affine_kernel(x_ptr, bias_ptr, gate_ptr, out_ptr, n, a, b, GATED: tl.constexpr, N: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, N)
    y = tl.load(x_ptr + row * n + col, mask=col < n) * a + b
    if bias_ptr is not None:
        y += tl.load(bias_ptr + col, mask=col < n)
    if GATED:
        y *= tl.load(gate_ptr + row)
    tl.store(out_ptr + row * n + col, y, mask=col < n)


class Model(torch.nn.Module):
    def forward(
        self,
        x,
        options,
        terms=(1, 2),
        bias=None,
        gate=None,
        gated=False,
        both=False,
        num_warps=None,
        cache=None,
        mask=None,
        dtype=torch.float32,
        twice=False,
        last=1.5,
        *,
        shift=0.0,
        scale=None,
        table=None,
    ):
        assert mask is None
        rows, n = x.shape
        a = options["gain"] * (1 if scale is None else scale) * (2 if twice else 1) * last
        b = shift + terms[0] - terms[1] * 0.25 + (0 if table is None else table["offset"])
        out, block = torch.empty_like(x, dtype=dtype), triton.next_power_of_2(n)
        affine_kernel[(rows,)](x, bias, gate, out, n, a, b, gated, block, num_warps=num_warps or 4)
        return (out, x) if both else out


def get_inputs():
    return [torch.randn(5, 24), {"gain": 0.5}]
