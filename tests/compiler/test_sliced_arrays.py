"""A Mosaic GPU port takes and gives slices that start anywhere in their arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.compiler.host.harness import imported


@pytest.fixture(params=[True, False], ids=["by lane", "by tile"])
def matmul(workbench, request):
    return imported(workbench.text("examples/matmul.py", "gpu", by_lane=request.param)).forward


def drawn(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.integers(-1, 2, shape), jnp.bfloat16) for shape in shapes]


@pytest.mark.parametrize(("width", "barriers"), [(72, 4), (128, 1)])
def test_only_arrays_whose_rows_may_be_misaligned_get_a_barrier(matmul, width, barriers):
    arrays = drawn((128, width), (width, width), (width,))
    lowered = jax.jit(matmul).trace(*arrays).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("stablehlo.optimization_barrier") == barriers


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() == "cpu", reason="XLA fuses slices only on a GPU")
@pytest.mark.parametrize("width", [72, 128])
def test_slices_run_on_a_card(matmul, width):
    def inside(product, out, a, b, bias):
        return out.at[1:].set(product(a[1:], b, bias[1:]))

    arrays = drawn((129, width), (129, width), (width, width), (width + 1,))
    got = jax.jit(lambda *arrays: inside(matmul, *arrays))(*arrays)
    want = inside(lambda a, b, bias: jnp.maximum(a @ b + bias, 0), *arrays)
    np.testing.assert_array_equal(got, want)
