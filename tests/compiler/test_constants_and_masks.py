"""Comparisons with a constant and products with a mask, where JAX's own rules differ."""

import math

import pytest
import torch
import triton
import triton.language as tl

from max_evol.capture.records import Source
from tests.compiler.host.harness import assert_matches_source, ported, traced
from tests.compiler.sampling import sampled

TARGETS = sampled(["gpu-triton", "gpu", "tpu"], "gpu-triton")


@triton.jit
def compared_kernel(x, out, LIMIT: tl.constexpr):
    i = tl.arange(0, 128)
    value = tl.load(x + i)
    tl.store(out + i, (value > LIMIT).to(tl.int32) + 2 * (value == LIMIT).to(tl.int32))


def compared(x):
    out = torch.empty(128, dtype=torch.int32)
    compared_kernel[(1,)](x, out, 0.1 if x.is_floating_point() else 200)
    return out


@triton.jit
def gated_kernel(x, gate, out):
    i = tl.arange(0, 128)
    value, kept = tl.load(x + i), tl.load(gate + i) > 0
    tl.store(out + i, value * kept.to(tl.float32))
    tl.store(out + 128 + i, kept * value)


def gated(x, gate):
    out = torch.empty(256)
    gated_kernel[(1,)](x, gate, out)
    return out


def check(function, args, target):
    source = Source(__file__, function)
    assert_matches_source(ported(traced(source, args), target), source, args)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8], ids=str)
def test_a_constant_is_not_narrowed_for_a_comparison(dtype, target):
    check("compared", [torch.tensor([0.1, -56, 0, 100] * 32).to(dtype)], target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_masks_zero_times_an_infinity_is_nan(target):
    x = torch.tensor([math.inf, math.nan, 2.0, 3.0] * 32)
    check("gated", [x, torch.tensor([-1.0, -1.0, -1.0, 1.0] * 32)], target)
