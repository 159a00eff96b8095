import torch
from _draws import normal
from torch.sparse._triton_ops import _scaled_dot_product_attention


class Model(torch.nn.Module):
    def forward(self, query, key, value, attn_mask):
        return _scaled_dot_product_attention(query, key, value, attn_mask)


def get_inputs():
    return [normal(1, 1, 64, 16), normal(1, 1, 64, 16), normal(1, 1, 64, 16), torch.ones(64, 64).tril().bool().to_sparse_bsr((16, 16))]
