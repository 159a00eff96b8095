"""Control flow and memory, where the programs of one batch go different ways."""

import pytest
import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from max_evol.failure import FailureError


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_each_program_has_its_own_loops_and_branches(launch):
    body = """
    n = tl.load(x + tl.program_id(0))
    if n < 0:
        return
    steps = 0
    while n > 1:
        if n % 2 == 0:
            n = n // 2
        else:
            n = 3 * n + 1
        steps += 1
    total = 0
    for i in range(steps, 0, -3):
        total += (i - 4) // 2
    tl.store(x + tl.program_id(0), steps * 1000 + total)
    """
    steps = {1: 0, 6: 8, 7: 16, 2: 1}
    expected = [s * 1000 + sum(int((i - 4) / 2) for i in range(s, 0, -3)) for s in steps.values()]
    assert launch(body, (5,), x=integers(*steps, -4))["x"].tolist() == [*expected, -4]


@pytest.mark.parametrize("options", ["", "(noinline=True)"])
def test_a_helper_returns_early_for_some_programs(launch, options):
    helpers = f"""
    @triton.jit{options}
    def clipped(p, MOST: tl.constexpr):  # which puts a comma into the function's name
        if tl.load(p) > MOST:
            return MOST
        return tl.load(p)
    """
    body = "p = x + tl.program_id(0); tl.store(p, 10 * clipped(p, 2))"
    assert launch(body, (3,), helpers, x=integers(1, 5, 0))["x"].tolist() == [10, 20, 0]


def test_program_ids_cover_a_grid_of_several_batches(launch):
    body = """
    i, j, k = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tl.store(out + (i * tl.num_programs(1) + j) * tl.num_programs(2) + k, i * 10000 + j * 100 + k)
    """
    out = launch(body, [30, 20, 25], out=torch.zeros(30, 20, 25))["out"]
    i, j, k = torch.meshgrid(*map(torch.arange, out.shape), indexing="ij")
    assert out.equal((i * 10000 + j * 100 + k).float())


def test_a_masked_load_without_other_reads_zero(launch):
    body = "i = tl.arange(0, 4); tl.store(out + i, tl.load(x + i, mask=i < 2))"
    assert launch(body, x=torch.ones(2), out=torch.full((4,), 7.0))["out"].tolist() == [1, 1, 0, 0]


def test_pointers_can_be_chosen_cast_and_passed_in_tuples(launch):
    body = """
    i = tl.arange(0, 4)
    chosen = tl.load(tl.where(i % 2 == 0, pair[0] + i, pair[1] + i))
    tl.store(out.to(tl.pointer_type(tl.int8)) + i, chosen.to(tl.int8))
    tl.store(flags + i, chosen > 2)
    """
    pair = integers(1, 0, 3, 0), integers(0, 2, 0, 4)
    after = launch(body, pair=pair, out=integers(0), flags=torch.zeros(4, dtype=torch.bool))
    assert after["out"].tolist() == [0x04030201]
    assert after["flags"].tolist() == [False, False, True, True]


def test_atomics_give_each_lane_its_own_turn(launch):
    body = """
    i = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(tickets + i, tl.atomic_add(counters + i % 2, 1))
    tl.atomic_add(counters + 2, 5)
    tl.atomic_max(peaks + i % 2, 3.0 - i * 4)
    tl.atomic_add(halves + i * 0, 1.0)
    """
    after = launch(
        body,
        (3,),
        tickets=torch.zeros(12),
        counters=integers(0, 10, 0),
        peaks=torch.full((2,), -100.0),
        halves=torch.tensor([256.0]).bfloat16(),
    )
    assert sorted(after["tickets"].tolist()) == [*range(6), *range(10, 16)]
    assert after["counters"].tolist() == [6, 16, 15]
    assert after["peaks"].tolist() == [3, -1]
    assert after["halves"].tolist() == [256]  # every sum is rounded, so none moves it


def test_a_lock_lets_one_program_in_at_a_time(launch):
    body = """
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total, tl.load(total, volatile=True) + tl.program_id(0))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)
    """
    assert launch(body, (9,), lock=integers(0), total=integers(0))["total"].tolist() == [36]


@pytest.mark.skipif(hasattr(tl, "advance"), reason="this Triton has block pointers")
def test_a_block_pointer_is_refused_with_the_triton_that_it_needs(launch):
    with pytest.raises(FailureError, match=r"pip install 'triton<3\.9'"):
        launch("tl.make_block_ptr(x, (4,), (1,), (0,), (4,), (0,))", x=torch.zeros(4))


@pytest.mark.skipif(not hasattr(tl, "advance"), reason="this Triton has no block pointers")
def test_a_block_pointer_pads_past_its_declared_shape(launch):
    body = """
    block = tl.make_block_ptr(x, (3,), (2,), (-2,), (4,), (0,))
    block = tl.advance(block, (3 * tl.program_id(0),))
    values = tl.load(block, boundary_check=(0,), padding_option="nan")
    tl.store(out + 4 * tl.program_id(0) + tl.arange(0, 4), tl.where(values == values, values, -1))
    """
    out = launch(body, (2,), x=torch.arange(16.0), out=torch.zeros(8))["out"]
    assert out.tolist() == [-1, -1, 0, 2, 2, 4, -1, -1]


def test_descriptors_clip_their_loads_stores_and_sums(launch):
    helpers = """
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    """
    body = """
    source = tl.make_tensor_descriptor(x, [10, 16], [16, 1], [8, 16])
    copy = tl.make_tensor_descriptor(y, [12, 16], [16, 1], [8, 16])
    total = tl.make_tensor_descriptor(z, [4, 16], [16, 1], [8, 16])
    block = source.load([8 * tl.program_id(0), 0])
    copy.store([8 * tl.program_id(0), 0], block + 1)
    total.atomic_add([0, 0], block)
    """
    x = torch.arange(256.0).view(16, 16)
    after = launch(body, (2,), helpers, x=x, y=torch.zeros(16, 16), z=torch.zeros(8, 16))
    assert after["y"].equal(torch.cat([x[:10] + 1, torch.ones(2, 16), torch.zeros(4, 16)]))
    assert after["z"].equal(torch.cat([x[:2] + x[8:10], x[2:4], torch.zeros(4, 16)]))


@pytest.mark.skipif(not hasattr(TensorDescriptor, "round_f32_to_tf32"), reason="an older Triton")
def test_a_descriptor_that_rounds_is_refused(launch):
    rounding = TensorDescriptor.from_tensor(torch.ones(16), [16], round_f32_to_tf32=True)
    with pytest.raises(FailureError, match="round_f32_to_tf32"):
        launch("x.store([0], x.load([0]))", x=rounding)
