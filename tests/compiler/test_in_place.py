"""XLA must not fuse a caller's slice into a Mosaic GPU launch that updates an array in place."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from max_evol.tools.executors import ptxas
from tests.compiler import transformed

DOUBLE = """
@triton.jit
def kernel(x_ptr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    if tl.program_id(0) != 1:
        tl.store(x_ptr + at, tl.load(x_ptr + at) * 2)

def run(x):
    kernel[(x.shape[0] // 256,)](x)
    return x

def get_inputs():
    return [torch.randn(1024)]
"""
both_lowerings = pytest.mark.parametrize("by_lane", [True, False], ids=["by lane", "by tile"])


def between_slices(workbench, by_lane, *, compiled, change=None):
    text = workbench.text(workbench.case_file(DOUBLE), "gpu", by_lane=by_lane)
    assert ("def _lay_out" in text) == by_lane
    path = workbench.write(text, *[change] * bool(change)).path
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), transformed.start) as pool:
        return pool.submit(transformed.between_slices, path, compiled).result()


@both_lowerings
def test_barriers_stand_on_both_sides_of_the_launch(workbench, by_lane):
    before, _, after = between_slices(workbench, by_lane, compiled=False).partition("mosaic_gpu_v2")
    assert "optimization_barrier" in before and "optimization_barrier" in after


@pytest.mark.skipif(not ptxas.has_plugin(), reason="needs the cuda extra")
@both_lowerings
def test_xla_fuses_the_slice_only_without_them(workbench, by_lane):
    assert "dynamic_slice_fusion" not in between_slices(workbench, by_lane, compiled=True)
    bare = "jax.new_ref(lax.optimization_barrier(array))", "jax.new_ref(array)"
    assert "dynamic_slice_fusion" in between_slices(workbench, by_lane, compiled=True, change=bare)
