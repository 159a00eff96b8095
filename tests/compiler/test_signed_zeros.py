"""Rounding and `%` give a zero the sign that it has on the card."""

import jax
import numpy as np
import pytest
import torch

from max_evol.capture.records import Source
from max_evol.compiler.emit.runtime import arithmetic
from tests.compiler.host import harness

X = np.array([-0.0, 0.0, -0.3, 0.3, -0.5, 0.5, -1.5, 2.5, -np.inf], np.float32)
AWAY = [-0.0, 0.0, -0.0, 0.0, -1, 1, -2, 3, -np.inf]


@pytest.mark.parametrize(("name", "want"), [("_rint", np.rint(X)), ("_round", np.float32(AWAY))])
def test_a_rounded_zero_has_its_operands_sign(name, want):
    got = np.asarray(jax.jit(getattr(arithmetic, name))(X))
    np.testing.assert_array_equal(got.view("u4"), want.view("u4"))


REMAINDERS = """
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(x_ptr, out_ptr):
    at = tl.arange(0, 8)
    x = tl.load(x_ptr + at)
    tl.store(out_ptr + at, x % 2.0)
    tl.store(out_ptr + 8 + at, x % 3.0)

def run(x):
    out = x.new_empty(16)
    kernel[(1,)](x, out)
    return out
"""


@pytest.mark.parametrize("target", ["gpu-triton", "gpu", "tpu"])
def test_a_zero_remainder_has_the_cards_sign(target, tmp_path):
    (path := tmp_path / "remainders.py").write_text(REMAINDERS)
    args = [torch.tensor([-0.0, 0.0, -6, 6, -5, 5, -12, -0.5])]
    port = harness.ported(harness.traced(Source(str(path), "run"), args), target)
    by_two, by_three = [-0.0, 0, -0.0, 0, -1, 1, -0.0, -0.5], [0, 0, 0, 0, -2, 2, 0, -0.5]
    got = np.asarray(harness.run(port, args))
    np.testing.assert_array_equal(got.view("u4"), np.float32(by_two + by_three).view("u4"))
