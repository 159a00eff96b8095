"""Each expert's weight gradient and bias gradient, over tokens that a table picks."""

import torch
import triton
import triton.language as tl


@triton.jit
def segment_kernel(x_ptr, g_ptr, tokens_ptr, starts_ptr, dw_ptr, db_ptr, D: tl.constexpr):
    expert, d = tl.program_id(0), tl.arange(0, D)
    dw, db = tl.zeros((D, D), tl.float32), tl.zeros((D,), tl.float32)
    for slot in range(tl.load(starts_ptr + expert), tl.load(starts_ptr + expert + 1)):
        token = tl.load(tokens_ptr + slot)
        x = tl.load(x_ptr + token * D + d).to(tl.float32)
        g = tl.load(g_ptr + slot * D + d).to(tl.float32)
        dw += x[:, None] * g[None, :]
        db += g
    tl.store(dw_ptr + (expert * D + d[:, None]) * D + d[None, :], dw)
    tl.store(db_ptr + expert * D + d, db)


def run(x, g, tokens, starts):
    experts, D = len(starts) - 1, x.shape[1]
    dw = torch.empty(experts, D, D, device=x.device)
    db = torch.empty(experts, D, device=x.device)
    segment_kernel[(experts,)](x, g, tokens, starts, dw, db, D)
    return dw, db


class Model(torch.nn.Module):
    def forward(self, x, g, tokens, starts):
        return run(x, g, tokens, starts)


def _inputs(starts, width):
    starts = torch.tensor(starts, dtype=torch.int32)
    count = int(starts[-1])
    x, g = (torch.randn(count, width).half() for _ in range(2))
    return [x, g, torch.randperm(count).int(), starts]


def get_inputs():
    return _inputs([0, 3, 3, 140, 150], 32)


def get_bench_inputs():
    return _inputs(range(0, 131073, 512), 64)


def get_init_inputs():
    return []
