"""Generated loops of products, whose accesses take every strategy of the lowering by tile."""

import itertools
import re

import jax
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, assume, given, reject, seed, settings
from hypothesis import strategies as st

from max_evol.capture import tensors
from max_evol.capture.call import CallInputs, call
from max_evol.capture.cases import outline
from max_evol.capture.launch import Launches
from max_evol.capture.load import load
from max_evol.capture.records import Source
from max_evol.compiler import build
from max_evol.failure import FailureError
from tests.compiler.host.harness import imported, traced
from tests.compiler.simulated import on_this_backend, simulate

PROGRAM = """import torch
import triton
import triton.language as tl


@triton.jit
def kernel(a_ptr, b_ptr, v_ptr, order_ptr, out_ptr, sums_ptr, M, K):
    h: tl.constexpr = {tile[0]}
    w: tl.constexpr = {tile[1]}
    d: tl.constexpr = {tile[2]}
    i, j = tl.program_id(0) * h + tl.arange(0, h), tl.arange(0, w)
    picked, shift = tl.load(order_ptr + i, i < M, 0), tl.load(order_ptr) % 5
    acc = tl.zeros((h, w), tl.float32)
    for start in range(0, K, d):
        k = start + tl.arange(0, d)
        at = ({row})[:, None] * K + k[None, :]
        a = tl.load(a_ptr + at, ({live})[:, None] & (k < {depth})[None, :], {fill})
        b = tl.load(b_ptr + {b_offsets}, (k < K)[:, None], 0)
        acc += tl.dot(a, b){each_pass}
    acc += {extra}
    mask = (i < M)[:, None] & {kept}
    tl.store(out_ptr + ({target})[:, None] * w + j[None, :], acc.to(out_ptr.dtype.element_ty), mask)
    tl.store(sums_ptr + {target}, tl.sum(acc, 1), i < M)


def run(a, b, v, order):
    out, sums = torch.zeros(len(order), {tile[1]}, dtype=torch.{stored}), torch.zeros(len(order))
    grid = (triton.cdiv(len(order), {tile[0]}),)
    kernel[grid](a, b, v, order, out, sums, len(order), a.shape[1])
    return out, sums
"""
CHOICES = {
    "tile": [(64, 32, 32), (128, 64, 64), (16, 16, 16), (32, 128, 128), (128, 16, 32)],
    "row": ["picked", "i + shift", "i", "picked // 2", "M - 1 - i"],
    "live": ["i < M", "(i < M) & (picked % 3 != 0)", "i < M - shift"],
    "depth": ["K", "K - shift"],
    "fill": [0, 0, 1],
    "b_offsets": [
        "k[:, None] * w + j[None, :]",
        "(k + shift)[:, None] * w + j[None, :]",
        "k[:, None] + (w - 1 - j)[None, :] * K",
        "tl.load(order_ptr + k % M)[:, None] % K * w + j[None, :]",
        "k[:, None] * w + j[None, :] // 2",
    ],
    "each_pass": ["", " * tl.load(v_ptr + (picked + start) % 64)[:, None]"],
    "extra": [
        "0.0",
        "tl.load(v_ptr + 2 * j + shift)[None, :]",
        "tl.load(v_ptr + (i[:, None] + j[None, :]) % 64, (i % 2 == 0)[:, None], 3.0)",
        "tl.load(v_ptr + j, j < shift + 9, 2.0)[None, :]",
    ],
    "target": ["picked", "i"],
    "kept": ["(j >= 0)[None, :]", "(j < w - shift)[None, :]", "(i[:, None] >= j[None, :])"],
    "stored": ["float32", "bfloat16"],
}
SCHEDULES = [
    {},
    {"num_stages": 3, "split_k": 2},
    {"warpgroups": 2, "num_stages": 3},
    {"warpgroups": 2, "blocks_per_core": 1},
    {"warpgroups": 3, "num_stages": 4, "skip_masks": True},
]
_files = itertools.count()

programs = st.builds(PROGRAM.format, **{name: st.sampled_from(c) for name, c in CHOICES.items()})


def arguments(dtype, rows, depth):
    """Small whole numbers, so that every sum is exact."""
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows + 8, depth), (depth + 8, 128), (272,)
    a, b, v = (torch.randint(-3, 4, shape, generator=generator) for shape in shapes)
    order = torch.randperm(rows, generator=generator).int()
    return a.to(dtype), b.to(dtype), v.float(), order


def compare(folder, text, dtype, size, values):
    path = folder / f"product{next(_files)}.py"
    path.write_text(text)
    source, inputs = Source(str(path), "run"), CallInputs(arguments(dtype, *size), {})
    program = traced(source, arguments(dtype, 40, 128), bench=arguments(dtype, 24, 72))
    try:
        port = build.emit(program, build.Schedule(values | {"by_lane": False}), "gpu")
    except FailureError:
        reject()  # the tile has too few rows for two warpgroups
    assume(re.search(r"\n +(\w+ = )?_(copy_rows|load_lanes|store_lanes)\(", port))
    module, (case, given) = imported(port), outline("case", "given", 0, inputs)
    arrays = tensors.mapped(tensors.to_numpy, given)
    runs = [simulate(module, case, arrays, "gpu")]
    if jax.default_backend() != "cpu":
        runs.append(on_this_backend(module, case, arrays))
    want = call(load(source), inputs, Launches()).outputs
    for got in runs:
        for mine, theirs in zip(got.values(), want.values(), strict=True):
            np.testing.assert_array_equal(mine, tensors.to_numpy(theirs), err_msg=text)


LONG = [pytest.param(count, marks=pytest.mark.slow) for count in range(30, 38)]


@pytest.mark.parametrize("count", [3, *LONG])
def test_a_port_by_tile_computes_what_triton_does(count, tmp_path):
    """Beside a GPU, the port also runs there."""

    @seed(count)
    @settings(max_examples=count, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(
        programs,
        st.sampled_from([torch.bfloat16, torch.float16]),
        st.sampled_from([(150, 256), (70, 72), (9, 67), (300, 330)]),
        st.sampled_from(SCHEDULES),
    )
    def check(text, dtype, size, values):
        compare(tmp_path, text, dtype, size, values)

    check()
