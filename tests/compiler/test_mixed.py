"""One port with kernels on both GPU back ends."""

import pytest

from max_evol.failure import FailureError
from max_evol.graph.steps.translation import written_for

# Each back end has its own helpers for a maximum and for an atomic, under the same names.
SOURCE = """
    @triton.jit
    def peak_kernel(x_ptr, peaks_ptr, total_ptr, n, BLOCK: tl.constexpr):
        row, at = tl.program_id(0), tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + at, mask=at < n, other=float("-inf"))
        tl.store(peaks_ptr + row, tl.max(x, 0))
        tl.atomic_add(total_ptr + at, x, mask=at < n)

    @triton.jit
    def gap_kernel(x_ptr, peaks_ptr, gaps_ptr, total_ptr, n, BLOCK: tl.constexpr):
        row, at = tl.program_id(0), tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + at, mask=at < n, other=float("inf"))
        tl.store(gaps_ptr + row, tl.load(peaks_ptr + row) - tl.min(x, 0))
        tl.atomic_add(total_ptr + at, x, mask=at < n)

    def run(x):
        rows, n = x.shape
        peaks, gaps, total = x.new_empty(rows), x.new_empty(rows), x.new_zeros(n)
        block = triton.next_power_of_2(n)
        peak_kernel[(rows,)](x, peaks, total, n, BLOCK=block)
        gap_kernel[(rows,)](x, peaks, gaps, total, n, BLOCK=block)
        return gaps, total

    def get_inputs():
        return [torch.randn(5, 100)]
"""


@pytest.mark.parametrize("moved", ["peak", pytest.param("gap", marks=pytest.mark.slow)])
def test_a_mixed_port_passes_the_ladder(workbench, moved):
    text = workbench.port(workbench.case_file(SOURCE), "gpu-mixed", **{f"{moved}_on_triton": True})
    assert (text.count("pltriton.CompilerParams("), written_for(text.encode())) == (1, "gpu-mixed")
    assert "def _triton_atomic(" in text and "def _atomic(" in text


def test_with_nothing_moved_it_is_a_port_for_mosaic_gpu(workbench):
    path = workbench.case_file(SOURCE)
    assert workbench.text(path, "gpu-mixed") == workbench.text(path, "gpu")


def test_the_target_gpu_takes_no_mixed_port(workbench):
    path = workbench.case_file(SOURCE)
    text = workbench.text(path, "gpu-mixed", peak_on_triton=True)
    with pytest.raises(FailureError, match="pallas_call"):
        workbench.ladder(path, "gpu").verify(workbench.write(text))


def test_a_race_in_the_triton_kernel_is_found(workbench):
    path = workbench.case_file(SOURCE)
    text = workbench.text(path, "gpu-mixed", peak_on_triton=True)
    atomic = 'return getattr(pltriton, f"atomic_{op}")(ref, index, value, mask=mask)'
    old = "pltriton.load(ref.at[index], mask=mask)"
    plain = f"return pltriton.store(ref.at[index], {old} + value, mask=mask)"
    with pytest.raises(FailureError) as error:
        workbench.ladder(path, "gpu-mixed").verify(workbench.write(text.replace(atomic, plain, 1)))
    assert error.value.failure.kind == "race"
