"""At a size where its own config overflows shared memory, a port takes one that fits."""

import contextvars
import re

import jax
import pytest

from max_evol.compat import jax_mlir
from max_evol.compiler import build
from max_evol.compiler.emit.runtime.gpu_fitting import _shared_bytes
from max_evol.failure import FailureError
from tests.compiler.host.harness import imported

ATTENTION = "tests/kernels/styles/two_stage_attention.py"


def first_port(workbench, path, **values):
    schedule = build.first_schedule(workbench.program(path), "gpu")
    return workbench.text(path, "gpu", **schedule.values | values)


def threads(text, dim):
    """Lower for a GPU, which raises on an overflow, and return the launch's warpgroups."""
    x = jax.ShapeDtypeStruct((2, 512, dim), "float16")
    traced = jax.jit(imported(text).forward).trace(x, x, x)
    traced.lower(lowering_platforms=("cuda",))
    return max(map(int, re.findall(r"num_threads=(\d)", str(traced.jaxpr))), default=1)


def test_attention_tuned_at_one_head_size_lowers_at_larger_ones(workbench):
    text = first_port(workbench, ATTENTION)
    assert (threads(text, 128), threads(text, 256)) == (3, 1)
    with pytest.raises(ValueError, match="exceeds available shared memory"):
        threads(re.sub(r"@_fitting\((?s:.*?)\n(?=@_launcher)", "", text), 128)


@pytest.mark.parametrize(
    ("path", "shapes", "dtype"),
    [
        (ATTENTION, [(2, 512, 64)] * 3, "float16"),
        ("examples/matmul.py", [(8192, 4096), (4096, 8192), (8192,)], "bfloat16"),
        ("examples/softmax.py", [(64, 4096)], "float32"),
    ],
)
def test_the_estimate_is_what_mosaic_asks_for_but_for_barriers(workbench, path, shapes, dtype):
    port = imported(first_port(workbench, path))
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    context = contextvars.copy_context()
    context.run(port._FOR_CPU.set, False)
    traced = context.run(jax.jit(port.forward).trace, *arrays)
    ((_, asked),) = jax_mlir.shared_memory(traced.lower(lowering_platforms=("cuda",)))
    assert 0 <= asked - _shared_bytes(traced.jaxpr) < 1024


def test_tiles_that_no_size_changes_have_no_fallback(workbench):
    assert "_fitting" not in first_port(workbench, "examples/matmul.py")


@pytest.mark.slow
def test_the_ladder_finds_a_hazard_in_the_kernel_that_only_a_larger_size_runs(workbench):
    tuned, heading, plain = first_port(workbench, ATTENTION).partition("_kernel_plain(\n")
    faulty = tuned + heading + re.sub(r"plgpu\.barrier_wait\(.*\)", "pass", plain, count=1)
    with pytest.raises(FailureError, match="SMALL_TILES"):
        workbench.ladder(ATTENTION, "gpu").verify(workbench.write(faulty))
