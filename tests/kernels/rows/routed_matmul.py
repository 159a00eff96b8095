"""A mixture of experts that gathers each block's tokens by a table, and scatters their results."""

import torch
import triton
import triton.language as tl

BM = 128


@triton.autotune(
    [triton.Config({"BN": n, "BK": 64}, num_warps=w, num_stages=4) for n, w in ((64, 4), (128, 8), (256, 8))],
    key=["N", "K"],
)
@triton.jit
def routed_matmul(
    x_ptr, w_ptr, gate_ptr, slots_ptr, experts_ptr, out_ptr, tokens, N, K,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(1)
    token = tl.load(slots_ptr + block * BM + tl.arange(0, BM))
    is_real = token < tokens
    columns, depths = tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, BK)
    x_at = x_ptr + token[:, None] * K + depths[None, :]
    w_at = w_ptr + (tl.load(experts_ptr + block) * N + columns[None, :]) * K + depths[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        left = K - step * BK
        x = tl.load(x_at, mask=is_real[:, None] & (depths[None, :] < left), other=0.0)
        w = tl.load(w_at, mask=(depths[:, None] < left) & (columns[None, :] < N), other=0.0)
        acc += tl.dot(x, w)
        x_at += BK
        w_at += BK
    acc *= tl.load(gate_ptr + token, mask=is_real, other=0.0)[:, None]
    mask = is_real[:, None] & (columns[None, :] < N)
    tl.store(out_ptr + token[:, None] * N + columns[None, :], acc.to(tl.bfloat16), mask=mask)


class Model(torch.nn.Module):
    def forward(self, x, w, gate, slots, experts):
        (tokens, depth), width = x.shape, w.shape[1]
        out = torch.zeros(tokens, width, dtype=x.dtype, device=x.device)

        def grid(meta):
            return triton.cdiv(width, meta["BN"]), len(experts)

        routed_matmul[grid](x, w, gate, slots, experts, out, tokens, width, depth, BM=BM)
        return out


def inputs(tokens, count, width, depth):
    chosen, slots, experts = torch.randint(count, (tokens,)), [], []
    for expert in range(count):
        own = (chosen == expert).nonzero()[:, 0].tolist()
        slots += own + [tokens] * (-len(own) % BM)
        experts += [expert] * triton.cdiv(len(own), BM)
    x, w = torch.randn(tokens, depth), torch.randn(count, width, depth) * depth**-0.5
    tables = (torch.tensor(each, dtype=torch.int32) for each in (slots, experts))
    return [x.bfloat16(), w.bfloat16(), torch.rand(tokens), *tables]


def get_inputs():
    return inputs(150, 2, 128, 136)


def get_bench_inputs():
    return inputs(16384, 8, 4096, 2048)


def get_init_inputs():
    return []
