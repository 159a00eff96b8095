"""What the tests of the forms in which people have a kernel share."""

from pathlib import Path

import numpy as np

REPORTED = Path(__file__).parents[1] / "kernels/sources"


KERNEL = """
@triton.jit
def kernel(x, out, n, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * scale, mask=i < n)

def scaled(x, scale=2.0, dtype=None, *, block=16):
    out = torch.empty_like(x, dtype=dtype)
    kernel[(triton.cdiv(x.numel(), block),)](x, out, x.numel(), scale, BLOCK=block)
    return out
"""


def shapes(module):
    return [case.args[0].shape for case in module.captured.cases if not case.gradient]


X = np.arange(20, dtype=np.float32)
