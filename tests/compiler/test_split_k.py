"""A long sum is shared out among more programs, and a loop that is more than a sum is not."""

import pytest

from max_evol.compiler import build
from max_evol.compiler.backends.mosaic_gpu.split_k import split_reduction

slow = pytest.mark.slow
LORA, BIAS = (f"examples/rewriting/{name}_gradient.py" for name in ("lora", "bias"))
KERNEL = """
@triton.jit
def kernel(x_ptr, counts_ptr, out_ptr, N: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, N)
    count = tl.load(counts_ptr + row)
    if count == 2:
        return
    at, total, other = x_ptr + N + lanes, tl.full((N,), 5.0, tl.float32), 0.0
    for i in range(1, count):
        x = tl.load(at)
        total += x * (row + i)
        {}
        at += N
    tl.store(out_ptr + row * N + lanes, tl.maximum(total, other))

def run(x, counts):
    out = x.new_ones(len(counts), 32)
    kernel[(len(counts),)](x, counts, out, N=32)
    return out

def get_inputs():
    return [torch.randn(30, 32), torch.tensor([30, 0, 2, 1, 4, 11])]
"""


def test_a_sum_with_bounds_from_memory_and_a_moving_pointer(workbench):
    path = workbench.case_file(KERNEL.format("other += tl.sum(x)"))
    assert "def kernel_total(" in workbench.port(path, "gpu", split_k=4)


@pytest.mark.parametrize(
    "line",
    [
        "other = tl.maximum(other, tl.max(x))",
        "other += tl.sum(total)",
        "total *= 0.5",
        "tl.store(out_ptr + row * N + lanes, x)",
        "other += tl.sum(tl.load(out_ptr + row * N + lanes))",
        "other += tl.program_id(1)",
        "other += tl.num_programs(1)",
    ],
)
def test_what_is_more_than_a_sum_stays_whole(workbench, line):
    assert not split_reduction(workbench.launch(workbench.case_file(KERNEL.format(line))))


@slow
@pytest.mark.parametrize(("path", "shares"), [(LORA, "split_k"), (BIAS, "bias_gradient_split_k")])
def test_the_first_port_of_a_sum_with_few_programs_is_split(workbench, path, shares):
    values = build.backend("gpu").first_schedule(workbench.program(path))
    assert values[shares] >= 8
    assert "_kernel_total(" in workbench.port(path, "gpu", **values)
