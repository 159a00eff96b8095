"""The simulator's collective copies and cluster barriers, with a fault planted in each part."""

import itertools

import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests.tools.verify.test_simulator import hazard, simulate

X = np.arange(4 * 8 * 128, dtype=np.float32).reshape(4, 8, 128)
TILE = plgpu.SMEM(X.shape[1:], X.dtype)
PAIR = {"cluster": (2,), "cluster_names": ("pair",)}


def paired_sums(fault=None, size=2):
    """Each block sums all of X's tiles through two slots, and scales the sum by its own number."""

    def kernel(x_ref, o_ref, smem, ready, free):
        rank = lax.axis_index("pair")

        @pl.when(lax.axis_index("role") == 1)
        def _():
            @pl.loop(0, len(X) - rank * (fault == "fewer copies"))
            def _(i):
                plgpu.barrier_wait(free.at[i % 2])
                tile = (i + rank * (fault == "other tile")) % len(X)
                slot = (i + rank * (fault == "other slot")) % 2
                places = x_ref.at[tile], smem.at[slot], ready.at[i % 2]
                plgpu.copy_gmem_to_smem(*places, collective_axes="pair")

            for slot in range(0 if fault == "early exit" else 2):
                plgpu.barrier_wait(free.at[slot])

        @pl.when(lax.axis_index("role") == 0)
        def _():
            def step(i, total):
                plgpu.barrier_wait(ready.at[i % 2])
                if fault == "early release":
                    plgpu.commit_smem()
                    plgpu.barrier_arrive(free.at[i % 2])
                    return total + smem[i % 2]
                total += smem[i % 2]
                if fault != "no commit":
                    plgpu.commit_smem()
                arrives = (rank == 0) | (fault != "one never frees")
                pl.when(arrives)(lambda: plgpu.barrier_arrive(free.at[i % 2]))
                return total

            for slot in range(2):
                plgpu.barrier_arrive(free.at[slot])
            total = lax.fori_loop(0, len(X), step, lax.full(X.shape[1:], 0, X.dtype))
            o_ref[0 if fault == "one output" else rank] = total * (rank + 1)

    free = plgpu.ClusterBarrier(collective_axes=("pair",), num_barriers=2)
    scratch = (
        plgpu.SMEM((2, *X.shape[1:]), X.dtype),
        plgpu.Barrier(num_barriers=2),
        plgpu.Barrier(num_barriers=2) if fault == "local barrier" else free,
    )
    mesh = {"cluster": (size,), "cluster_names": ("pair",), "num_threads": 2, "thread_name": "role"}
    return simulate(plgpu.kernel(kernel, out_type=X[:size], scratch_types=scratch, **mesh), X)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_block_gets_the_whole_tile(size):
    want = X.sum(0) * np.arange(1, size + 1)[:, None, None]
    np.testing.assert_array_equal(paired_sums(size=size), want)


FAULTS = {
    "local barrier": "a collective copy writes shared memory",
    "early release": "a collective copy writes shared memory",
    "no commit": "may still be reading",
    "other tile": "copy different tiles",
    "other slot": "copy different tiles",
    "fewer copies": "never completes",
    "one never frees": "never completes",
    "early exit": "ends while another may still signal",
    "one output": "writes with another value",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault):
    kind, message = hazard(paired_sums, fault)
    assert (kind, FAULTS[fault] in message) == ("race", True), message


def test_a_copy_that_only_one_block_issues_and_none_awaits():
    def kernel(x_ref, o_ref, smem, ready):
        @pl.when(lax.axis_index("pair") == 0)
        def _():
            plgpu.copy_gmem_to_smem(x_ref.at[0], smem, ready, collective_axes="pair")

    call = plgpu.kernel(kernel, out_type=X, scratch_types=(TILE, plgpu.Barrier()), **PAIR)
    assert "that another does not" in hazard(simulate, call, X)[1]


def test_a_copy_may_not_reach_a_barrier_whose_last_phase_can_be_open():
    def twice(meets):
        def kernel(x_ref, o_ref, smem, ready, both):
            for i in range(2):
                plgpu.copy_gmem_to_smem(x_ref.at[i], smem.at[i], ready, collective_axes="pair")
                plgpu.barrier_wait(ready)
                if meets and not i:
                    plgpu.barrier_arrive(both)
                    plgpu.barrier_wait(both)
            o_ref[lax.axis_index("pair")] = smem[0] + smem[1]

        both = plgpu.ClusterBarrier(collective_axes=("pair",))
        scratch = plgpu.SMEM(X[:2].shape, X.dtype), plgpu.Barrier(), both
        return simulate(plgpu.kernel(kernel, out_type=X[:2], scratch_types=scratch, **PAIR), X)

    assert (twice(True) == X[0] + X[1]).all()
    assert "an earlier phase" in hazard(twice, False)[1]


def test_a_copy_is_shared_along_its_own_axis_alone():
    def outer_sums(axes):
        def kernel(x_ref, o_ref, left, right, ready):
            row, column = lax.axis_index("row"), lax.axis_index("column")
            plgpu.copy_gmem_to_smem(x_ref.at[row], left, ready, collective_axes=axes[0])
            plgpu.copy_gmem_to_smem(x_ref.at[2 + column], right, ready, collective_axes=axes[1])
            plgpu.barrier_wait(ready)
            o_ref[2 * row + column] = left[...] - 2 * right[...]

        scratch = TILE, TILE, plgpu.Barrier(num_arrivals=2)
        mesh = {"cluster": (2, 2), "cluster_names": ("row", "column")}
        return simulate(plgpu.kernel(kernel, out_type=X, scratch_types=scratch, **mesh), X)

    want = [left - 2 * right for left, right in itertools.product(X[:2], X[2:])]
    np.testing.assert_array_equal(outer_sums(("column", "row")), want)
    assert "different tiles" in hazard(outer_sums, ("row", "column"))[1]


def test_an_inner_scope_may_not_exist_in_the_other_block_yet():
    def kernel(x_ref, o_ref, ready):
        def copy(smem):
            plgpu.copy_gmem_to_smem(x_ref.at[0], smem, ready, collective_axes="pair")
            plgpu.barrier_wait(ready)

        pl.run_scoped(copy, TILE)

    call = plgpu.kernel(kernel, out_type=X, scratch_types=(plgpu.Barrier(),), **PAIR)
    kind, message = hazard(simulate, call, X)
    assert (kind, "`scratch_types`" in message) == ("unchecked", True), message
