"""A direct convolution over time, channels last: one outer product for each tap and channel."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_T": t, "BLOCK_O": o}, num_warps=w)
        for t, o, w in [(32, 64, 4), (64, 64, 4), (128, 64, 8)]
    ],
    key=["length", "channels", "filters"],
)
@triton.jit
def conv1d_kernel(
    x_ptr, w_ptr, y_ptr, length, channels, filters,
    TAPS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_O: tl.constexpr,
):  # fmt: skip
    times = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    outs = tl.program_id(1) * BLOCK_O + tl.arange(0, BLOCK_O)
    x_ptr += tl.program_id(2) * length * channels
    y_ptr += tl.program_id(2) * length * filters
    acc = tl.zeros([BLOCK_T, BLOCK_O], tl.float32)
    for tap in tl.static_range(TAPS):
        at = times + tap - TAPS // 2
        inside = (at >= 0) & (at < length)
        for channel in range(channels):
            x = tl.load(x_ptr + at * channels + channel, mask=inside, other=0.0)
            w_row = w_ptr + (tap * channels + channel) * filters
            w = tl.load(w_row + outs, mask=outs < filters, other=0.0)
            acc += x.to(tl.float32)[:, None] * w.to(tl.float32)[None, :]
    mask = (times[:, None] < length) & (outs[None, :] < filters)
    tl.store(y_ptr + times[:, None] * filters + outs[None, :], acc, mask=mask)


def conv1d(x, weight):
    """x: [batch, length, channels]. weight: [taps, channels, filters], with `taps` odd."""
    (batch, length, channels), (taps, _, filters) = x.shape, weight.shape
    y = torch.empty(batch, length, filters, dtype=x.dtype, device=x.device)

    def grid(meta):
        return triton.cdiv(length, meta["BLOCK_T"]), triton.cdiv(filters, meta["BLOCK_O"]), batch

    conv1d_kernel[grid](x, weight, y, length, channels, filters, TAPS=taps)
    return y


class Model(torch.nn.Module):
    def forward(self, x, weight):
        return conv1d(x, weight)


def get_inputs():
    return [torch.randn(2, 70, 12).half(), torch.randn(3, 12, 24).half()]


def get_bench_inputs():
    return [torch.randn(16, 4096, 64).half(), torch.randn(3, 64, 128).half()]


def get_init_inputs():
    return []


def expected(x, weight):
    y = torch.nn.functional.conv1d(x.float().mT, weight.float().permute(2, 1, 0), padding="same")
    return y.mT.to(x.dtype)
