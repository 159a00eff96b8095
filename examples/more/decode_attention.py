"""One decoding step of grouped-query attention, over caches of different lengths."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    configs=[
        triton.Config({"STEP": step}, num_warps=w, num_stages=s)
        for step, w, s in [(64, 4, 2), (64, 4, 4), (128, 4, 3), (128, 8, 3)]
    ],
    key=["capacity", "DIM"],
)
@triton.jit
def decode_kernel(
    Q, K, V, Lengths, Out, scale, capacity,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, batch = tl.program_id(0), tl.program_id(1)
    pair = batch * KV_HEADS + head
    length = tl.load(Lengths + batch)
    cache = pair.to(tl.int64) * capacity * DIM
    q_block = tl.make_block_ptr(
        Q + pair * GROUP * DIM, (GROUP, DIM), (DIM, 1), (0, 0), (GROUP, DIM), (1, 0)
    )
    k_block = tl.make_block_ptr(K + cache, (DIM, capacity), (1, DIM), (0, 0), (DIM, STEP), (0, 1))
    v_block = tl.make_block_ptr(V + cache, (capacity, DIM), (DIM, 1), (0, 0), (STEP, DIM), (1, 0))
    q = tl.load(q_block)
    top = tl.zeros([GROUP], tl.float32) - float("inf")
    total = tl.zeros([GROUP], tl.float32)
    out = tl.zeros([GROUP, DIM], tl.float32)
    for start in range(0, length, STEP):
        logits = tl.dot(q, tl.load(k_block, boundary_check=(1,))) * scale
        logits = tl.where((start + tl.arange(0, STEP) < length)[None, :], logits, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, axis=1))
        weights = tl.exp(logits - new_top[:, None])
        decay = tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, axis=1)
        out *= decay[:, None]
        out += tl.dot(weights.to(q.dtype), tl.load(v_block, boundary_check=(0,)))
        top = new_top
        k_block = tl.advance(k_block, (0, STEP))
        v_block = tl.advance(v_block, (STEP, 0))
    out_block = tl.make_block_ptr(
        Out + pair * GROUP * DIM, (GROUP, DIM), (DIM, 1), (0, 0), (GROUP, DIM), (1, 0)
    )
    tl.store(out_block, (out / total[:, None]).to(q.dtype))


def decode_attention(q, k, v, lengths):
    """q: [batch, kv_heads, group, dim]. k, v: [batch, kv_heads, capacity, dim]."""
    batch, kv_heads, group, dim = q.shape
    out = torch.empty_like(q)
    decode_kernel[(kv_heads, batch)](
        q, k, v, lengths, out, dim**-0.5, k.shape[2], KV_HEADS=kv_heads, GROUP=group, DIM=dim
    )
    return out


class Model(torch.nn.Module):
    def forward(self, q, k, v, lengths):
        return decode_attention(q, k, v, lengths)


def _inputs(batch, kv_heads, capacity):
    q = torch.randn(batch, kv_heads, 16, 128).half()
    k, v = (torch.randn(batch, kv_heads, capacity, 128).half() for _ in range(2))
    return [q, k, v, torch.randint(capacity // 2, capacity + 1, (batch,)).int()]


def get_inputs():
    return _inputs(2, 2, 200)


def get_bench_inputs():
    return _inputs(128, 4, 2048)


def get_init_inputs():
    return []


def expected(q, k, v, lengths):
    logits = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    unused = torch.arange(k.shape[2], device=q.device) >= lengths[:, None, None, None]
    return (logits.masked_fill(unused, float("-inf")).softmax(-1) @ v.float()).to(q.dtype)
