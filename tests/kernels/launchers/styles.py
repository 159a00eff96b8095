"""Launchers as libraries write them."""

import functools
import math
from dataclasses import dataclass
from decimal import Decimal
from math import sqrt

import numpy as np
import torch
import torch.nn.functional as F
import triton
from triton import cdiv

from tests.kernels.launchers.small import (
    add_into_kernel,
    partial_sum_kernel,
    persistent_kernel,
    row_sum_kernel,
    scale_kernel,
    stretch_kernel,
    total_kernel,
)


def scaled(x, scale=2.0):
    """Multiplies x by a number."""
    y = torch.empty_like(x)
    n = x.numel()
    scale_kernel[(cdiv(n, 64),)](x, y, scale, n, BLOCK=64)
    return y


def add_into(x, y):
    rows, cols = x.shape
    add_into_kernel[(rows,)](x, y, *x.stride(), *y.stride(), cols, BLOCK=triton.next_power_of_2(cols))


@functools.lru_cache
def settings(n):
    block = triton.next_power_of_2(n)
    if block > 4096:
        raise RuntimeError(f'{n} is "too wide" {{for}} one block\n')
    warps = 4
    if block >= 2048:
        warps = 16
    elif block >= 512:
        warps = 8
    return block, warps


def row_sums(x):
    *batch, cols = x.shape
    x = x.view(-1, cols)
    block, warps = settings(cols)
    sums = x.new_empty(len(x))
    row_sum_kernel[(len(x),)](x, sums, cols, BLOCK=block, num_warps=warps)
    return sums.view(*batch), block


def guarded(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        args = [arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args]
        with torch.cuda.device(next(a for a in args if torch.is_tensor(a)).device.index):
            return function(*args, **kwargs)

    return wrapper


class RowMean(torch.autograd.Function):
    @staticmethod
    @guarded
    def forward(ctx, x):
        assert x.is_cuda and x.dtype == torch.float32
        sums, ctx.block = row_sums(x)
        ctx.save_for_backward(x)
        return sums / x.size(-1)


row_mean = RowMean.apply


def sized_by_python(x):
    n = int(x.numel())
    assert isinstance(n, int) and type(n) is int and x.shape[-1] in {3, 5, 7}
    units = torch.cuda.get_device_properties(x.device).multi_processor_count
    block = max(16, min(64, 1 << (math.ceil(n / units) - 1).bit_length()))
    y = torch.empty(int(torch.tensor(x.shape).prod()), device="cuda")
    scale_kernel[[(n + block - 1) // block]](x, y, 1 / sqrt(n) + math.log2(n), n, BLOCK=block)
    return y


def sized_by_numpy(x):
    n = int(np.prod(x.shape))
    y = torch.empty(torch.Size([n]), device=x.device).view_as(x)
    assert y.shape == torch.Size(x.shape) and isinstance(x.shape, torch.Size)
    print(f"scaling {n} elements")
    block = 64 if x.data_ptr() % 16 == 0 and x.data_ptr() != y.data_ptr() else 1
    scale_kernel[(cdiv(n, block),)](x, y, float(np.float32(2) / np.sqrt(n)), n, BLOCK=block)
    return y


def doubling(x):
    block = 16
    while block < x.shape[1]:
        block *= 2
    sums = torch.empty(x.shape[0], device=x.device)
    row_sum_kernel[(x.shape[0],)](x, sums, x.shape[1], BLOCK=block)
    return sums


def two_stage(x):
    rows, cols = x.shape
    if cols <= 32:
        sums = x.new_empty(rows)
        row_sum_kernel[(rows,)](x, sums, cols, BLOCK=32)
        return sums
    parts = x.new_empty(rows, cdiv(cols, 32))
    partial_sum_kernel[parts.shape](x, parts, cols, BLOCK=32)
    return parts.sum(1)


def padded(x):
    extra = -x.shape[1] % 16
    if extra:
        x = F.pad(x, (0, extra), value=1.0)
    return row_sums(x)[0]


def through_views(x, y):
    out = x.clone()
    odd = out[:, 1::2]
    add_into(y.t()[:, : odd.shape[1]], odd)
    out[0] *= 2
    return odd + 1, out


def same_twice(x):
    add_into(x, x)


def halves(x):
    left, right = x.chunk(2, dim=1)
    add_into(left, right)
    return x.sum(0)


def flattened_in_place(x):
    flat = x.view(-1)
    scale_kernel[(cdiv(flat.numel(), 64),)](flat, flat, 3.0, flat.numel(), BLOCK=64)
    return flat


def alias_then_write(x):
    y = x + 1
    flat = flattened_in_place(y)
    y.add_(1)
    return flat


def in_memory_order(x):
    return scaled(x.t() * 2)


def column_major(x):
    assert x.stride(0) == 1
    return scaled(x)


def chunked(x):
    out = torch.empty_like(x)
    for start in range(0, len(x), 4):
        out[start : start + 4] = scaled(x[start : start + 4], 1.0 + start)
    return out


def by_count(x, labels):
    assert (labels >= -1).all(), "a label is out of range"
    count = (labels != -1).sum().item()
    y = torch.empty_like(x)
    scale_kernel[(cdiv(x.numel(), 64),)](x, y, 1.0 / max(count, 1), x.numel(), BLOCK=64)
    return y


def optional(x, bias=None, negate=False):
    y = scaled(x, -1.0 if negate else 1.0)
    return y if bias is None else y + bias


def each_option(x, bias):
    return optional(x), optional(x, bias, negate=True), optional(x[0].half())


@dataclass
class Options:
    scale: float


def with_options(x, options, found):
    found.append(scaled(x, options.scale))


def objects(pair, config):
    found = []
    with_options(pair[0], Options(config["scale"]), found)
    return {"sum": found[0] + pair[1], "nothing": None}


OFFSETS = torch.tensor([1.0, float("-inf"), 3.0])
POSITIONS = {}


def cached(x):
    if "ones" not in POSITIONS:
        POSITIONS["ones"] = torch.ones(3, device=x.device)
    return scaled(x + OFFSETS.to(x.device)) + POSITIONS["ones"]


def by_table(x):
    block = {f"n{n}": 64 for n in range(64)}[f"n{x.numel()}"]
    y = torch.empty_like(x)
    scale_kernel[(1,)](x, y, 2.0, x.numel(), BLOCK=block)
    return y


def by_exact_type(x):
    n = x.numel()
    return scaled(x, float(Decimal(n)))


def zero_first(args):
    args["out_ptr"].zero_()


hooked = triton.autotune(
    configs=[triton.Config({"BLOCK": block}, pre_hook=zero_first) for block in (16, 32, 1024)],
    key=["n"],
    prune_configs_by={
        "early_config_prune": lambda configs, args, **_: [
            c for c in configs if c.kwargs["BLOCK"] <= 2 * args["n"] and c.num_warps < 8
        ]
    },
)(total_kernel)


def tuned_total(x):
    out = torch.full((1,), 7.0, device=x.device)
    n = x.numel()
    hooked[lambda meta: (cdiv(n, meta["BLOCK"]),)](x, out, n)
    return out, scaled(x)


def clamping(configs, args, **_):
    for config in configs:
        yield triton.Config({"BLOCK": min(config.kwargs["BLOCK"], args["n"])})


clamped = triton.autotune(
    configs=[triton.Config({"BLOCK": block}) for block in (64, 128)],
    key=["n"],
    prune_configs_by={"early_config_prune": clamping},
)(total_kernel)


def clamped_total(x):
    out = torch.zeros(1, device=x.device)
    clamped[lambda meta: (cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return out


tuned_scale = triton.autotune(
    configs=[triton.Config({"BLOCK": block}) for block in (16, 128)], key=["n"]
)(scale_kernel)


def grid_by_config(x):
    y = torch.empty_like(x)
    n = x.numel()

    def grid(meta):
        return (1,) if meta["BLOCK"] >= n else (cdiv(n, meta["BLOCK"]),)

    tuned_scale[grid](x, y, 2.0, n)
    return y


def by_best_config(x):
    y = grid_by_config(x)
    return y * tuned_scale.best_config.kwargs["BLOCK"]


def by_occupancy(x):
    rows, cols = x.shape
    y = torch.empty_like(x)
    block = triton.next_power_of_2(cols)
    kernel = persistent_kernel.warmup(x, y, rows, cols, BLOCK=block, num_warps=8, grid=(1,))
    kernel._init_handles()
    card = triton.runtime.driver.active.utils.get_device_properties(x.device.index)
    occupancy = card["max_num_regs"] // (kernel.n_regs * card["warpSize"] * 8)
    kernel[(min(occupancy, rows), 1, 1)](x, y, rows, cols, block)
    return y


def stretched(x, w):
    y = torch.empty_like(x)
    stretch_kernel[(1,)](x, w, y, len(x), len(w))
    return y


def merged_heads(x):
    return scaled(x.transpose(1, 2).reshape(len(x), x.shape[2], -1))


@torch.library.custom_op("max_evol_tests::tripled", mutates_args=())
def tripled(x: torch.Tensor) -> torch.Tensor:
    return scaled(x, 3.0)


def through_an_operator(x):
    return tripled(x) + torch.ops.max_evol_tests.tripled(x)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.GELU(), torch.nn.LayerNorm(6))
        self.register_buffer("steps", torch.zeros(1))
        self.gain = 0.5

    def forward(self, x):
        self.steps += 1
        return scaled(self.inner(x), self.gain)


layers = Layers()


def data_sized(x):
    return scaled(x[: int(x.abs().max().item())])


def data_branch(x):
    return scaled(x) if x.sum() > 0 else x


def unknown_operation(x):
    return scaled(torch.linalg.inv(x))


def masked(x):
    return scaled(x[x > 0])


def by_address(x):
    return scaled(x, torch.tensor([x.data_ptr() + 4], dtype=torch.int64))


def noisy(x):
    return scaled(x + torch.randn(x.shape, device=x.device))


SCRATCH = torch.zeros(4, 4)


def stateful(x):
    add_into(x, SCRATCH)
    return SCRATCH
