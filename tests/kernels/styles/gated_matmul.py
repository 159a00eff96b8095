"""Two products that share an operand, gated, with a scale for each row."""

import torch
import triton
import triton.language as tl


@triton.jit
def gated_kernel(x, gate, up, scale, y, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(1) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(0) * BN + tl.arange(0, BN)
    g = tl.zeros((BM, BN), tl.float32)
    u = tl.full((BM, BN), 1.0, tl.float32)
    for k in range(0, K, BK):
        ks = k + tl.arange(0, BK)[None, :]
        inside = (cols[:, None] < N) & (ks < K)
        g += tl.dot(tl.load(x + rows * K + ks, (rows < M) & (ks < K), 0.0), tl.load(gate + cols[:, None] * K + ks, inside, 0.0).T)
        u += tl.dot(tl.load(x + rows * K + ks, (rows < M) & (ks < K), 0.0), tl.load(up + cols[:, None] * K + ks, inside, 0.0).T)
    out = g * tl.sigmoid(g) * u * tl.load(scale + rows, mask=rows < M)
    tl.store(y + rows * N + cols[None, :], out, mask=(rows < M) & (cols[None, :] < N))


def gated(x, gate, up, scale):
    (M, K), N = x.shape, gate.shape[0]
    y = x.new_empty(M, N)
    gated_kernel[(triton.cdiv(N, 64), triton.cdiv(M, 128))](x, gate, up, scale, y, M, N, K, 128, 64, 32)
    return y


class Model(torch.nn.Module):
    def forward(self, x, gate, up, scale):
        return gated(x, gate, up, scale)


def get_inputs():
    return [*(torch.randn(n, 100).bfloat16() for n in (150, 70, 70)), torch.randn(150)]


def get_init_inputs():
    return []


def expected(x, gate, up, scale):
    g, u = x.float() @ gate.float().T, x.float() @ up.float().T + 1
    return (torch.nn.functional.silu(g) * u * scale[:, None]).to(x.dtype)
