"""Programs that pair up into clusters, and copy once the tiles that both load."""

import math
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from max_evol.capture.records import Source
from max_evol.compiler import build
from max_evol.tools.verify import port, targets, walk
from max_evol.tools.verify.numerics import NumericsCheck
from max_evol.tools.verify.simulator import host
from max_evol.tools.verify.simulator.evaluate import HazardError, SimulatedCall
from tests.compiler.host.harness import imported, traced

slow = pytest.mark.slow
MATMUL, ATTENTION = "examples/matmul.py", "tests/kernels/clusters/attention.py"
COLLECTIVE = 'collective_axes="cluster"'
RESIDENT = {"blocks_per_core": 1}


def simulated(text, *arrays):
    """The port's result, and the size of its clusters. It must also lower for a GPU."""
    module, backend = imported(text), targets.backend("gpu")
    run = SimulatedCall(0, math.inf)
    with port.Port(module.forward, False, "gpu", for_cpu=module._FOR_CPU).running():
        call = jax.jit(module.forward).trace(*arrays)
        backend.validate(call.lower(lowering_platforms=("cuda",)))
        (result,) = host.simulate(call.jaxpr, arrays, backend.launchers, run)
    assert run.copies
    (launch,) = filter(walk.is_kernel, walk.equations(call.jaxpr))
    return result.astype(np.float32), math.prod(launch.params["meshes"][0].cluster)


def small_integers(*shapes):
    """Their products are exact in any order."""
    rng = np.random.default_rng(0)
    return [rng.integers(-1, 2, shape).astype(jnp.bfloat16) for shape in shapes]


def offered(program):
    knobs = build.knobs(program, "gpu")
    return next((knob.choices for knob in knobs if knob.name == "multicast"), (0,))


@pytest.mark.parametrize(
    ("path", "values"),
    [
        (MATMUL, {"multicast": 2, "warpgroups": 3, "BM": 128} | RESIDENT),
        (ATTENTION, {"multicast": 1, "warpgroups": 3, "overlap_products": True}),
        *(
            pytest.param(path, values, marks=slow)
            for path, values in [
                (MATMUL, {"multicast": 1, "warpgroups": 2, "programs_per_block": 2}),
                (ATTENTION, {"multicast": 1, "warpgroups": 3, "take_turns": True} | RESIDENT),
                (ATTENTION, {"multicast": 1, "warpgroups": 2, "async_products": True}),
                ("examples/more/batched_matmul.py", {"multicast": 2, "warpgroups": 2}),
                ("tests/kernels/styles/gated_matmul.py", {"multicast": 1, "warpgroups": 3}),
            ]
        ),
    ],
)
def test_a_clustered_port_passes_the_ladder(workbench, monkeypatch, path, values):
    monkeypatch.setattr(NumericsCheck, "_interpret", lambda *_: None)  # that is the plain kernel
    text = workbench.text(path, "gpu", **values)
    verdict = workbench.ladder(path, "gpu").verify(workbench.write(text))
    assert COLLECTIVE in text and verdict.status in ("checked", "verified")


@pytest.mark.parametrize(
    ("m", "n", "values", "size"),
    [
        (200, 136, {"multicast": 2}, 2),
        (136, 200, {"multicast": 2}, 1),
        (136, 200, {"multicast": 1, "grid_order": 1}, 2),
        (8, 8, {"multicast": 1}, 1),
        (330, 136, {"multicast": 2, "programs_per_block": 4}, 2),
        (1140, 580, {"multicast": 2} | RESIDENT, 2),
        (1200, 840, {"multicast": 2} | RESIDENT, 1),
    ],
)
def test_only_an_even_count_pairs_up_and_any_is_right(workbench, m, n, values, size):
    a, b, bias = small_integers((m, 136), (136, n), (n,))
    got = simulated(workbench.text(MATMUL, "gpu", warpgroups=2, **values), a, b, bias)
    want = np.maximum(a.astype(np.float32) @ b.astype(np.float32) + bias.astype(np.float32), 0)
    np.testing.assert_array_equal(got[0], want)
    assert got[1] == size


LOCAL = 'plgpu.ClusterBarrier(\n                    collective_axes=("cluster",),', "plgpu.Barrier("
WRONG = {
    "a collective copy writes": LOCAL,
    "different tiles": (
        "a_b_ready.at[slot],\n                )",
        f"a_b_ready.at[slot], {COLLECTIVE})",
    ),
    "may still signal": ("_every_slot(plgpu.barrier_wait, a_b_free)", "pass"),
    "never completes": ("_every_slot(plgpu.barrier_arrive, a_b_free)", "pass"),
}


@pytest.mark.parametrize("phrase", WRONG)
def test_a_fault_in_a_clustered_port_is_found(workbench, phrase):
    text = workbench.text(MATMUL, "gpu", multicast=2, warpgroups=3, BM=128, **RESIDENT)
    assert WRONG[phrase][0] in text
    with pytest.raises(HazardError, match=phrase):
        simulated(text.replace(*WRONG[phrase]), *small_integers((256, 256), (256, 64), (64,)))


SOURCE = """import torch
import triton
import triton.language as tl


@triton.jit
def kernel(a_ptr, b_ptr, ids_ptr, c_ptr, K):
    pid, lanes = tl.program_id(0), tl.arange(0, 64)
    square = lanes[:, None] * 64 + lanes[None, :]
    a = tl.load(a_ptr + pid * 4096 + square)
    acc = tl.zeros((64, 64), tl.float32)
{body}
    tl.store(c_ptr + pid * 4096 + square, acc)


def run(a, b, ids):
    c = torch.empty(a.shape, dtype=torch.float32)
    kernel[(a.shape[0],)](a, b, ids, c, b.shape[0])
    return c
"""
ADD = "acc += tl.dot(a, tl.load(b_ptr + ({}) * 4096 + square))".format
IDS = np.int32([2, 0, 3, 1])
# Each loop, whether a pair shares its tiles, and the tiles that a program adds.
LOOPS = {
    "the same tiles": (f"for k in range(K):\n {ADD('k')}", True, lambda _: range(4)),
    "one table": (f"for k in range(3):\n {ADD('tl.load(ids_ptr + k)')}", True, lambda _: IDS[:3]),
    "a common branch": (
        f"for k in range(K):\n if k % 2 == 0:\n  {ADD('k')}",
        True,
        lambda _: (0, 2),
    ),
    "a common loop after an own one": (
        f"for k in range(pid):\n {ADD('k')}\nfor k in range(K):\n {ADD('k')}",
        True,
        lambda pid: (*range(pid), *range(4)),
    ),
    "an own start": (f"for k in range(K):\n {ADD('(k + pid) % K')}", False, None),
    "an own table": (f"for k in range(K):\n {ADD('tl.load(ids_ptr + pid)')}", False, None),
    "an own count": (f"for k in range(pid):\n {ADD('k')}", False, None),
    "a count from memory": (f"for k in range(tl.load(ids_ptr + pid)):\n {ADD('k')}", False, None),
    "an own outer count": (f"for _ in range(pid):\n for k in range(K):\n  {ADD('k')}", False, None),
    "an own branch inside": (f"for k in range(K):\n if k != pid:\n  {ADD('k')}", False, None),
    "an own branch around": (f"if pid > 0:\n for k in range(K):\n  {ADD('k')}", False, None),
    "a carry that parts later": (
        f"at = 0\nfor k in range(K):\n {ADD('at')}\n at = (at + pid) % K",
        False,
        None,
    ),
    "a start that a branch chose": (
        f"at = 0\nif pid > 0:\n at = tl.load(ids_ptr)\nfor k in range(K):\n {ADD('at')}",
        False,
        None,
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_tile_is_shared_only_if_both_programs_surely_load_it(tmp_path, name):
    body, shared, tiles = LOOPS[name]
    (path := tmp_path / "loops.py").write_text(SOURCE.format(body=textwrap.indent(body, "    ")))
    example = *torch.ones(2, 4, 64, 64).bfloat16().clone(), torch.from_numpy(IDS)
    program = traced(Source(str(path), "run"), [x.clone() for x in example])
    text = build.emit(program, build.Schedule({"warpgroups": 2, "multicast": 1}), "gpu")
    assert "_every_slot" in text
    assert (offered(program), COLLECTIVE in text) == ((0, 1) if shared else (0,), shared)
    if shared:
        a, b = small_integers((4, 64, 64), (4, 64, 64))
        wide = b.astype(np.float32)
        want = [a[pid].astype(np.float32) @ wide[[*tiles(pid)]].sum(0) for pid in range(4)]
        got, size = simulated(text, a, b, IDS)
        np.testing.assert_array_equal(got, want)
        assert size == 2


BATCHED = """import torch
import triton
import triton.language as tl


@triton.jit
def kernel(a_ptr, b_ptr, c_ptr, M, N, K):
    pid, item, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, 64)
    per_group = 4 * tl.cdiv(N, 64)
    first = pid // per_group * 4
    height = tl.minimum(tl.cdiv(M, 64) - first, 4)
    rows = ((first + pid % height) * 64 + lanes)[:, None]
    cols = (pid % per_group // height * 64 + lanes)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        across, down = k + lanes[None, :], k + lanes[:, None]
        a = tl.load(a_ptr + (item * M + rows) * K + across, (rows < M) & (across < K), 0.0)
        b = tl.load(b_ptr + (item * K + down) * N + cols, (down < K) & (cols < N), 0.0)
        acc = tl.dot(a, b, acc)
    tl.store(c_ptr + (item * M + rows) * N + cols, acc, (rows < M) & (cols < N))


def run(a, b):
    (batch, M, K), N = a.shape, b.shape[2]
    assert b.shape[1] == K
    c = torch.empty((batch, M, N), dtype=torch.float32)
    kernel[(triton.cdiv(M, 64) * triton.cdiv(N, 64), batch)](a, b, c, M, N, K)
    return c
"""


def test_a_swizzled_grid_with_a_batch_pairs_its_rows_or_its_columns(tmp_path):
    (path := tmp_path / "batched.py").write_text(BATCHED)
    shapes = (3, 328, 128), (3, 128, 64)
    program = traced(Source(str(path), "run"), [torch.ones(n).bfloat16() for n in shapes])
    assert offered(program) == (0, 1, 2)
    a, b = small_integers(*shapes)
    text = build.emit(program, build.Schedule({"warpgroups": 2, "multicast": 2}), "gpu")
    got, size = simulated(text, a, b)
    np.testing.assert_array_equal(got, a.astype(np.float32) @ b.astype(np.float32))
    assert size == 2


def test_a_search_is_offered_each_axis_that_shares_a_tile(workbench):
    for path, axes in [(MATMUL, (0, 1, 2)), (ATTENTION, (0, 1))]:
        program = workbench.program(path)
        seeds = build.seed_schedules(program, "gpu")
        assert (
            offered(program) == tuple(sorted({seed.values["multicast"] for seed in seeds})) == axes
        )
    assert offered(workbench.program("tests/kernels/styles/two_stage_attention.py")) == (0,)


def test_a_lone_warpgroup_forms_no_cluster(workbench):
    assert workbench.text(MATMUL, "gpu", multicast=2) == workbench.text(MATMUL, "gpu")
