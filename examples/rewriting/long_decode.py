"""One decoding step of multi-head attention over a long cache, one program per head."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    configs=[triton.Config({"STEP": s}, num_warps=w) for s, w in [(64, 4), (128, 8), (256, 16)]],
    key=["length", "DIM"],
)
@triton.jit
def decode_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, scale, length, DIM: tl.constexpr, STEP: tl.constexpr
):
    head = tl.program_id(0)
    dims = tl.arange(0, DIM)
    q = tl.load(q_ptr + head * DIM + dims).to(tl.float32) * scale
    top = -float("inf")
    total = 0.0
    out = tl.zeros([DIM], tl.float32)
    for start in range(0, length, STEP):
        keys = start + tl.arange(0, STEP)
        offsets = (head * length + keys[:, None]) * DIM + dims[None, :]
        k = tl.load(k_ptr + offsets, mask=keys[:, None] < length, other=0.0).to(tl.float32)
        v = tl.load(v_ptr + offsets, mask=keys[:, None] < length, other=0.0).to(tl.float32)
        logits = tl.where(keys < length, tl.sum(k * q[None, :], axis=1), -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, axis=0))
        weights = tl.exp(logits - new_top)
        decay = tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, axis=0)
        out = out * decay + tl.sum(weights[:, None] * v, axis=0)
        top = new_top
    tl.store(out_ptr + head * DIM + dims, out / total)


def long_decode(q, k, v):
    """q: [heads, dim]. k, v: [heads, length, dim]."""
    heads, length, dim = k.shape
    out = torch.empty_like(q)
    decode_kernel[(heads,)](q, k, v, out, dim**-0.5, length, DIM=dim)
    return out


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return long_decode(q, k, v)


def _inputs(heads, length):
    return [torch.randn(heads, 128).half(), *(torch.randn(heads, length, 128).half() for _ in "kv")]


def get_inputs():
    return _inputs(3, 300)


def get_bench_inputs():
    return _inputs(32, 8192)


def get_init_inputs():
    return []


def expected(q, k, v):
    logits = (k.float() @ q.float()[..., None]).mT * q.shape[-1] ** -0.5
    return (logits.softmax(-1) @ v.float())[:, 0].to(q.dtype)
