"""The proof that a launch may run in parts: what it accepts, and what it must not."""

import jax
import numpy as np
import pytest

from max_evol.compiler.analysis.partitioning import splits
from max_evol.tools.verify import lint, walk
from tests.compiler.host.harness import imported, ported
from tests.compiler.snippets import LOAD, STORE, TILES

ROW = LOAD.format(0.0)


def next_column(test):
    store = "        tl.store(y + row * N + k, tl.load(x + row * N + k + 1))"
    return ["for k in range(N):", f"    if {test}:", store]


@pytest.mark.parametrize(
    "lines",
    [
        [ROW, STORE.format("v / tl.sum(v) * N")],
        ["if row >= M:", "    return", ROW, STORE.format("v")],
        [ROW, "tl.atomic_add(y + row * N, tl.sum(v))"],
        ["p = y + row * N", "for k in range(N):", "    tl.store(p, 1.0)", "    p += 1"],
        next_column("k != N - 1"),
    ],
)
def test_rows_that_are_independent_split(launch, lines):
    assert [(split.sizes, split.axes) for split in splits(launch(*lines))] == [
        (("M",), {"x": 0, "y": 0})
    ]


@pytest.mark.parametrize(
    "lines",
    [
        [ROW, STORE.format("v + row")],
        [ROW, STORE.format("v / M")],
        [ROW, STORE.format("v / tl.num_programs(0)")],
        [ROW, STORE.format("v + tl.rand(1, row * N + j)")],
        [ROW, STORE.format("tl.where(row % 2 == 0, v, 0.0)")],
        [ROW, STORE.format("v + tl.load(x + j, j < N)")],
        [ROW, STORE.format("v + tl.load(x + row * N - N + j, (j < N) & (row > 0), 0.0)")],
        [ROW, "tl.store(y + (M - 1 - row) * N + j, v, j < N)"],
        [ROW, "tl.store(y + row + j * M, v, j < N)"],
        ["v = tl.load(x + row * N + j, j <= N, 0.0)", STORE.format("v + tl.sum(v)")],
        [ROW, "if row < M - 1:", "    " + STORE.format("v")],
        [ROW, "for _ in range(row):", "    v += 1", STORE.format("v")],
        [ROW, "k = row", "for _ in range(N):", "    k = k * 3 % 7", STORE.format("v + k")],
        [ROW, "k = row", "for _ in range(N):", "    k += 1", STORE.format("v + k")],
        [ROW, STORE.format("tl.load(x + row * N + v.to(tl.int32), j < N)")],
        [ROW, "tl.store(y + row * N + j, row * N + j, j < N)"],
        [ROW, STORE.format("v + tl.sum(tl.zeros([B], tl.int32) + row)")],
        *map(next_column, ["k != 0", "k != N - 2", "k == N - 1 and row < M - 1"]),
    ],
)
def test_a_kernel_that_can_tell_its_row_or_leaves_it_does_not(launch, lines):
    assert splits(launch(*lines)) == ()


def test_tiles_split_only_where_each_part_has_whole_ones(program):
    lines = [
        "at, on = i[:, None] * N + j, (i[:, None] < M) & (j < N)",
        "v = tl.load(x + at, on, 0.0)",
    ]
    port = ported(program(*lines, "tl.store(y + at, v - tl.sum(v, 0), on)", grid=TILES))
    assert "(while its length is a multiple of `64`)" in " ".join(port.__doc__.split())
    for rows, loops in [(128, False), (70, True)]:
        x = np.random.default_rng(0).standard_normal((3, rows, 50), np.float32)
        mapped = jax.jit(jax.vmap(port.forward))
        np.testing.assert_allclose(mapped(x), [*map(port.forward, x)], atol=1e-5)
        assert ("length=3" in str(mapped.trace(x).jaxpr)) is loops


def test_a_launch_can_be_rewritten_inside_its_wrappers(program):
    port = ported(program(ROW, STORE.format("v")))
    port._FOR_CPU.set(True)  # as the ladder traces it
    jaxpr = jax.make_jaxpr(port.forward)(np.ones((4, 8), "f"))
    marked = walk.with_kernels(jaxpr, lambda eqn: eqn.replace(params=eqn.params | {"name": "new"}))
    assert [eqn.params["name"] for eqn in walk.equations(marked) if walk.is_kernel(eqn)] == ["new"]


ADDED = """
@triton.jit
def kernel(x_ptr, y_ptr, out_ptr, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out_ptr + at, tl.load(x_ptr + at) + tl.load(y_ptr + at))

def run(x, y):
    out = torch.empty_like(x)
    kernel[(x.shape[0],)](x, y, out, N=x.shape[1])
    return out

def get_inputs():
    return [torch.randn(8, 128), torch.randn(8, 128)]
"""


def test_sizes_that_only_a_split_reads_are_defined(workbench):
    text = workbench.text(workbench.case_file(ADDED), "gpu")
    assert "x.shape == y.shape" in text
    lint.lint(workbench.write(text))


UNFLATTENED = """
@triton.jit
def kernel(x_ptr, y_ptr, B, T: tl.constexpr, P: tl.constexpr, D: tl.constexpr):
    pid = tl.program_id(0)
    b, part, t = pid % B, pid // B % P, pid // (B * P)
    at = ((b * T + t) * P + part) * D + tl.arange(0, D)
    tl.store(y_ptr + at, tl.load(x_ptr + at) + t, t < T)

def run(x):
    B, T, P, D = x.shape
    y = torch.zeros_like(x)
    kernel[(B * P * T,)](x, y, B, T, P, D)
    return y

def get_inputs():
    return [torch.randn(4, 3, 2, 64)]
"""


def test_a_program_id_of_three_digits_splits_on_its_last(workbench):
    port = imported(workbench.text(workbench.case_file(UNFLATTENED), "gpu-triton"))
    assert "shards for free on axes 0 and 2" in " ".join(port.__doc__.split())
    x = np.random.default_rng(0).standard_normal((2, 4, 3, 2, 64), np.float32)
    np.testing.assert_allclose(
        jax.vmap(port.forward)(x), x + np.arange(3)[:, None, None], atol=1e-6
    )
