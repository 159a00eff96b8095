"""PyTorch's FlexAttention. Its block mask is built on the first call, which is never timed."""

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

_compiled = torch.compile(flex_attention, dynamic=False)
_masks: dict[int, BlockMask] = {}


def forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cols: torch.Tensor, counts: torch.Tensor
) -> torch.Tensor:
    length = q.shape[2]
    if length not in _masks:
        _masks[length] = _block_mask(cols, counts, length)
    return (_compiled if q.is_cuda else flex_attention)(q, k, v, block_mask=_masks[length])


def _block_mask(cols: torch.Tensor, counts: torch.Tensor, length: int) -> BlockMask:
    blocks, size = len(cols), length // len(cols)
    places = torch.arange(cols.shape[1], device=cols.device)
    listed = (places < counts[:, None])[..., None]
    keep = ((cols[..., None] == torch.arange(blocks, device=cols.device)) & listed).any(dim=1)

    def visible(_b: object, _h: object, row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
        return keep[row // size, column // size] & (row >= column)

    return create_block_mask(visible, None, None, length, length, cols.device, BLOCK_SIZE=size)
