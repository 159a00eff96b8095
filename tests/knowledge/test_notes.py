"""Every snippet in the porting notes is run, and every kernel is lowered for its target."""

import re
import time

import numpy as np
import pytest

from max_evol.knowledge import notes
from max_evol.tools.executors.worker import Worker

SNIPPETS = {
    re.findall(r"^def (\w+)", code, re.M)[-1]: (code, note.target)
    for note in notes.passages()
    for code in re.findall(r"```python\n(.*?)```", note.text, re.S)
}


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int32)


def centred(x):
    return x - x.mean(1, keepdims=True)


def product(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)


# By the snippet's last function: its arguments, and the answer. Sizes are ragged where they may be.
CASES = {
    "centre": ([floats(5, 100)], centred),
    "matmul": ([floats(40, 70, dtype=np.float16), floats(70, 50, dtype=np.float16)], product),
    "take": ([floats(30), ints(*range(29, -1, -1), *[3] * 40)], lambda table, i: table[i]),
    "column_sums": ([floats(5, 16)], lambda x: x.sum(0)),
    "product": ([floats(70, 100, dtype=np.float16), floats(100, 64, dtype=np.float16)], product),
    "relu": ([floats(300)], lambda x: np.maximum(x, 0)),
    "double": ([floats(16, 128)], lambda x: 2 * x),
    "centre_rows": ([floats(20, 100)], centred),
    "tiled_matmul": ([floats(130, 200), floats(200, 128)], product),
    "take_pages": ([floats(3, 8, 128), ints(2, 0, 7)], lambda pages, _: pages[[2, 0, 2]]),
    "prefix_sums": (
        [ints(2, 0, 3), floats(3, 8)],
        lambda n, x: np.array([x[:i].sum(0) for i in n]),
    ),
    "bump_even_rows": ([floats(5, 8)], lambda x: x + ints(1, 0, 1, 0, 1)[:, None].astype("f")),
    "divide_like_triton": (
        [ints(-7, 7), ints(2, -2)],
        lambda *_: np.stack([ints(-3, -3), ints(-1, 1)]),
    ),
    "maximum_like_triton": ([np.float32([np.nan, 1, 2]), np.float32([0, np.nan, 3])], np.fmax),
    "scale_like_triton": ([np.float16([60000]), 2.0], lambda *_: np.float32([120000])),
    "masked_variance": ([np.float32([1, 3, np.nan]), np.arange(3) < 2], lambda *_: np.float32(1)),
}


def run_snippet(name: str) -> str:
    """In a worker. The simulator adds what the interpreter hides: races and overruns."""
    import os

    # If libtpu is installed, it must not look for a cloud's metadata server.
    os.environ.update(
        JAX_PLATFORMS="cpu",
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
    )
    from unittest import mock

    import jax
    from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

    from max_evol.tools.verify import targets
    from max_evol.tools.verify.simulator import host

    (code, target), (arguments, answer), scope = SNIPPETS[name], CASES[name], {}
    exec(code, scope)
    want = answer(*arguments)

    def compare(got):
        tolerance = 2e-3 if want.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(np.asarray(got), want, tolerance, tolerance, strict=True)

    compare(jax.jit(scope[name])(*arguments))
    if "pallas" not in code:
        return "ran"
    platform, chip = ("tpu", "TPU v5 lite") if target == "tpu" else ("gpu", "NVIDIA H100 80GB HBM3")
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(chip, 1, platform))
    with mock.patch.object(jax, "default_backend", lambda: platform), use_abstract_mesh(mesh):
        traced = jax.jit(lambda *given: scope[name](*given)).trace(*arguments)
        lowered = traced.lower(lowering_platforms=("tpu" if target == "tpu" else "cuda",)).as_text()
        if target == "tpu":
            assert "tpu_custom_call" in lowered
        else:
            backend, run = (
                targets.backend(target or "gpu-triton"),
                host.SimulatedCall(0, time.monotonic() + 60),
            )
            assert backend.custom_calls[0] in lowered
            compare(*host.simulate(traced.jaxpr, arguments, backend.launchers, run))
    return "lowered"


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with Worker("plain", tmp_path_factory.mktemp("snippets")) as worker:
        yield worker


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_gives_the_right_answer(worker, name):
    done = worker.call("tests.knowledge.test_notes:run_snippet", str, name, step="numerics")
    assert done == ("lowered" if "_kernel(" in SNIPPETS[name][0] else "ran")


def test_no_snippet_escapes_the_tests():
    assert sum(note.text.count("```") for note in notes.passages()) == 2 * len(CASES)
    assert SNIPPETS.keys() == CASES.keys()
