import torch
from _draws import ids, normal
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction


class Model(torch.nn.Module):
    def forward(self, embeddings, indices):
        return LigerEmbeddingFunction.apply(embeddings, indices)


def get_inputs():
    return [normal(50, 32), ids(50, 8)]
