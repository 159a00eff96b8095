import torch
import triton
import triton.language as tl


@triton.jit
def norm_kernel(x_ptr, b_ptr, y_ptr, n, IS_RMS: tl.constexpr, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + cols, cols < n, 0.0)
    if not IS_RMS:
        x = tl.where(cols < n, x - tl.sum(x) / n, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / n + 1e-5)
    if b_ptr is not None:
        y += tl.load(b_ptr + cols, cols < n)
    tl.store(y_ptr + row * n + cols, y, cols < n)


def norm(x, bias, is_rms):
    y = torch.empty_like(x)
    rows, n = x.shape
    norm_kernel[(rows,)](x, bias, y, n, is_rms, triton.next_power_of_2(n))
    return y
