import torch
from norms.layer import layer_norm
from norms.rms import rms_norm
from norms.sparse import positive_rows

torch.manual_seed(0)
x = torch.randn(8, 100, device="cuda")
positive_rows(x)
layer_norm(x, x[0].clone())
rms_norm(x)
