"""Small kernels for the launchers beside this file."""

import triton
import triton.language as tl


@triton.jit
def scale_kernel(x_ptr, y_ptr, scale, n, BLOCK: tl.constexpr):
    idx = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + idx, tl.load(x_ptr + idx, mask=idx < n) * scale, mask=idx < n)


@triton.jit
def add_into_kernel(x_ptr, y_ptr, x_row, x_col, y_row, y_col, cols, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_row + col * x_col, mask=col < cols)
    y_at = y_ptr + row * y_row + col * y_col
    tl.store(y_at, tl.load(y_at, mask=col < cols) + x, mask=col < cols)


@triton.jit
def row_sum_kernel(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * cols + col, mask=col < cols, other=0.0)
    tl.store(out_ptr + row, tl.sum(x, 0))


@triton.jit
def partial_sum_kernel(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row, part = tl.program_id(0), tl.program_id(1)
    col = part * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * cols + col, mask=col < cols, other=0.0)
    tl.store(out_ptr + row * tl.num_programs(1) + part, tl.sum(x, 0))


@triton.jit
def total_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    idx = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out_ptr, tl.sum(tl.load(x_ptr + idx, mask=idx < n, other=0.0), 0))


@triton.jit
def persistent_kernel(x_ptr, y_ptr, rows, cols, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        x = tl.load(x_ptr + row * cols + col, mask=col < cols)
        tl.store(y_ptr + row * cols + col, x + 1, mask=col < cols)


@triton.jit
def stretch_kernel(x_ptr, w_ptr, y_ptr, N: tl.constexpr, W: tl.constexpr):
    idx = tl.arange(0, N)
    tl.store(y_ptr + idx, tl.load(x_ptr + idx) * tl.load(w_ptr + tl.arange(0, W)))
