"""A sum of products becomes a dot only where that reads no more, and rounds no more."""

import itertools

import numpy as np
import pytest
import torch

from max_evol.capture import tensors
from max_evol.capture.call import CallInputs, call
from max_evol.capture.cases import outline
from max_evol.capture.launch import Launches
from max_evol.capture.load import load
from max_evol.capture.records import Source
from max_evol.compiler import build, ir
from max_evol.compiler.ir.program import launches
from max_evol.compiler.passes.dots.forming import form_dots
from max_evol.compiler.passes.runner import verify_unit
from max_evol.compiler.schedule import Schedule
from tests.compiler.conftest import HEAD, TAIL
from tests.compiler.host.harness import imported, traced
from tests.compiler.simulated import simulate

CONV1D = "examples/rewriting/conv1d.py"
KERNEL = """
@triton.jit
def kernel(A, B, T, C, K, DEPTH: tl.constexpr):
    i, j = tl.arange(0, 32), tl.arange(0, 32)
    acc, other = tl.full((32, 32), 0.5, tl.float32), tl.zeros((32, 32), tl.float32)
    total, count, at, step = tl.zeros((32,), tl.float32), 0.0, B + j, 0
    {}
    out = acc + other + total[None, :] + count + step
    tl.store(C + i[:, None] * 32 + j[None, :], out)

def run(a, b, table):
    out = torch.empty(32, 32, device=a.device)
    kernel[(1,)](a, b, table, out, a.shape[1], triton.next_power_of_2(a.shape[1]))
    return out

def get_inputs():
    return []
"""
LOOP = """
    for k in range(K):
        x = tl.load(A + i * K + k).to(tl.float32)
        w = tl.load(B + k * 32 + j).to(tl.float32)
        acc += x[:, None] * w[None, :]
"""
SUM = """
    k = tl.arange(0, 32)
    x = tl.load(A + i[:, None] * K + k[None, :], k[None, :] < K, 0.0).to(tl.float32)
    w = tl.load(B + k[:, None] * 32 + j[None, :], k[:, None] < K, 0.0).to(tl.float32)
    acc += tl.sum(x[:, :, None] * w[None, :, :], 1)
"""
PRODUCT, ADD, RANGE = "x[:, None] * w[None, :]", "acc += x[:, None] * w[None, :]", "range(K)"
TERMS = "x[:, :, None] * w[None, :, :]"
NEXT = "\n        "


def edited(text, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def inputs(depth, types=(torch.float16, torch.float16)):
    """Small whole numbers, so that every order of a sum gives the same."""
    generator = torch.Generator().manual_seed(depth)
    a, b = (torch.randint(-4, 5, s, generator=generator) for s in ((32, depth), (depth, 32)))
    return [a.to(types[0]), b.to(types[1]), torch.randperm(depth, generator=generator).int()]


class Case:
    def __init__(self, folder, body, types=(torch.float16, torch.float16)):
        path = folder / "case.py"
        path.write_text(HEAD + KERNEL.format(body.strip()) + TAIL)
        self.source = Source(str(path))
        self.program = traced(self.source, inputs(40, types))
        (self.launch,) = launches(self.program)
        self.formed = form_dots(self.launch)
        verify_unit(self.formed)

    @property
    def operand_types(self):
        dots = ir.find(self.formed.kernel.body, ir.Dot)
        assert all(op.precision == "full" for op in dots)
        return {arg.dtype for op in dots for arg in op.args}

    def assert_matches(self, *calls, target="gpu"):
        """The simulator also fails a read outside an array."""
        values = {"form_dots": True, "dot_depth": 16, "by_lane": True}
        port = imported(build.emit(self.program, Schedule(values), target))
        for args in calls:
            given = CallInputs(tuple(args), {})
            (wanted,) = call(load(self.source), given, Launches()).outputs.values()
            case, found = outline("case", "given", 0, given)
            arrays = {key: tensors.to_numpy(tensor) for key, tensor in found.items()}
            (got,) = simulate(port, case, arrays, target).values()
            np.testing.assert_array_equal(got, tensors.to_numpy(wanted))


W = "tl.load(B + k * 32 + j)"
LOOPS = {
    "as it is usually written": LOOP,
    "the row first, and taken away": edited(LOOP, ADD, "acc = acc - w * x[:, None]"),
    "two terms": edited(LOOP, PRODUCT, f"{PRODUCT} - w[:, None] * x[None, :]"),
    "two sums": edited(LOOP, ADD, f"{ADD}{NEXT}other -= w[:, None] * w[None, :]"),
    "from 3, in threes": edited(LOOP, RANGE, "range(3, K, 3)"),
    "backward": edited(LOOP, RANGE, "range(K - 1, -1, -1)"),
    "bounds from memory": edited(LOOP, RANGE, "range(tl.load(T), K - tl.load(T + K - 1) // 4)"),
    "a gather": edited(LOOP, "i * K + k", "i * K + tl.load(T + k)"),
    "a pointer that goes on": edited(LOOP, W, "tl.load(at)", ADD, f"{ADD}{NEXT}at += 8 * 4")
    + "    total += tl.load(at - 32)",
    "a count that goes on": edited(LOOP, "k * 32", "step", ADD, f"{ADD}{NEXT}step += 32"),
    "another carry": edited(LOOP, ADD, f"{ADD}{NEXT}total = tl.maximum(total, w)"),
    "sums of a vector and of a scalar": edited(
        LOOP, ADD, f"total -= w + 1{NEXT}{ADD}{NEXT}count += tl.load(T + k) + 1.0"
    ),
    "ones under a mask": edited(LOOP, W, "tl.load(B + k * 32 + j, (j + k) % 3 > 0, 1.0)"),
    "a where": edited(LOOP, "x[:, None]", "tl.where(i > k, x, 0.0)[:, None]"),
    "an inner loop": edited(
        LOOP, ADD, f"for tap in range(K % 3 + 1):{NEXT}    {ADD} - x[:, None] * x[None, :]"
    ),
    "a pointer of an inner loop": edited(
        LOOP,
        ADD,
        f"row = B + k * 32 + j // 2{NEXT}for tap in range(2):"
        f"{NEXT}    acc += x[:, None] * tl.load(row).to(tl.float32){NEXT}    row += 16",
    ),
    "a branch that every pass takes alike": edited(
        LOOP, ADD, f"if tl.load(T) > 1:{NEXT}    acc += x[:, None] * {W}.to(tl.float32)"
    ),
    "an outer loop": "for tap in range(K % 4):"
    + edited(LOOP, "\n    ", "\n        ", "i * K + k", "(i + tap) % 32 * K + k"),
}
# Past the loop's end, these would be infinite, or not zero.
COMPUTED = {
    "a reciprocal": edited(LOOP, "x[:, None]", "(9 / (x * 0 + K - k) > 2)[:, None] * 2.0"),
    "an infinity": edited(LOOP, "x[:, None]", 'tl.where(k < K, x, float("inf"))[:, None]'),
    "an infinite fill": edited(LOOP, W, 'tl.load(B + k * 32 + j, k < K, float("inf"))'),
    "shifted factors": edited(LOOP, PRODUCT, "(x + 1)[:, None] * (w + k)[None, :]"),
    "a factor that stays": edited(LOOP, "w[None, :]", 'tl.where(j > 0, 1.0, float("inf"))'),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_of_outer_products_takes_the_tensor_cores(tmp_path, name):
    case = Case(tmp_path, LOOPS[name])
    assert case.operand_types == {"float16"}
    case.assert_matches(inputs(37), inputs(2))


@pytest.mark.parametrize(
    ("name", "loops", "is_first"),
    [("sums of a vector and of a scalar", 1, True), ("another carry", 2, False)],
)
def test_only_a_carry_that_is_no_sum_keeps_the_sources_loop(tmp_path, name, loops, is_first):
    case = Case(tmp_path, LOOPS[name])
    assert len(ir.find(case.formed.kernel.body, ir.Loop)) == loops
    assert build.first_schedule(case.program, "gpu").values["form_dots"] == is_first


@pytest.mark.parametrize(
    ("taps", "after", "loops"),
    [
        ("range(2, 5)", "", 1),
        ("range(4 - K % 7)", "", 2),
        ("range(3)", f"{NEXT}acc *= 2", 2),
        ("range(3)", f"{NEXT}other += acc", 2),
    ],
)
def test_a_nest_that_only_sums_becomes_one_loop(tmp_path, taps, after, loops):
    inner = edited(LOOP, "\n    ", NEXT, "i * K", "(i + tap) % 32 * K").rstrip()
    case = Case(tmp_path, f"for tap in {taps}:{inner}{after}")
    assert len(ir.find(case.formed.kernel.body, ir.Loop)) == loops
    case.assert_matches(inputs(37), inputs(6))


@pytest.mark.parametrize("name", COMPUTED)
def test_passes_past_the_end_add_nothing(tmp_path, name):
    case, (a, b, table) = Case(tmp_path, COMPUTED[name]), inputs(21)
    assert case.operand_types
    case.assert_matches([a.abs() + 1, b, table])


@pytest.mark.parametrize("target", ["gpu", "gpu-triton"])
def test_what_lies_past_the_end_is_not_read_and_an_infinity_spreads_no_further(tmp_path, target):
    a, b, table = inputs(40)
    a[:, 35:], b[35:], a[3, 34], b[33, 5] = torch.nan, torch.inf, torch.inf, torch.nan
    case = Case(tmp_path, edited(LOOP, RANGE, "range(K - 5)"))
    case.assert_matches([a, b, table], target=target)


NOT_A_PRODUCT = {
    "products of 16 bits": edited(LOOP, ".to(tl.float32)", ""),
    "a rounded product": edited(LOOP, PRODUCT, f"({PRODUCT}).to(tl.float16)"),
    "a scaled product": edited(LOOP, PRODUCT, f"{PRODUCT} * 0.1"),
    "a masked product": edited(LOOP, PRODUCT, f"tl.where(i[:, None] > k, {PRODUCT}, 0.0)"),
    "an outer sum": edited(LOOP, PRODUCT, "x[:, None] + w[None, :]"),
    "two rows": edited(LOOP, "x[:, None]", "x[None, :]"),
    "a matrix for a factor": edited(LOOP, "w[None, :]", "(w[None, :] + i[:, None])"),
    "a decay": edited(LOOP, "acc +=", "acc = acc * 0.5 +"),
    "alternating signs": edited(LOOP, ADD, f"acc = {PRODUCT} - acc"),
    "a maximum": edited(LOOP, ADD, f"acc = tl.maximum(acc, {PRODUCT})"),
    "only the last": edited(LOOP, "acc +=", "acc = other +"),
    "a delta rule": edited(LOOP, "w[None, :]", "(w - tl.sum(acc, 0))[None, :]"),
    "a sum that is read": edited(LOOP, ADD, f"{ADD}{NEXT}other += acc"),
    "a running factor": edited(LOOP, ADD, f"total += w{NEXT}acc += x[:, None] * total[None, :]"),
    "a factor's own maximum": edited(LOOP, "w[None, :]", "(w - tl.max(w))[None, :]"),
    "a step that grows": edited(LOOP, "k * 32", "step % K", ADD, f"{ADD}{NEXT}step += k"),
    "a division by the counter": edited(LOOP, "k * 32", "K // (K - k)"),
    "a store": edited(LOOP, ADD, f"{ADD}{NEXT}tl.store(C + j, w)"),
    "an atomic": edited(LOOP, ADD, f"{ADD}{NEXT}tl.atomic_add(C + j, w)"),
    "a volatile load": edited(LOOP, "32 + j)", "32 + j, volatile=True)"),
    "a branch on the pass": edited(
        LOOP, ADD, f"if k % 2:{NEXT}    acc += x[:, None] * {W}.to(tl.float32)"
    ),
    "a triangle": edited(LOOP, ADD, f"for _ in range(k % 3):{NEXT}    {ADD}"),
    "three passes": edited(LOOP, RANGE, "range(3)"),
    "a sum of 16-bit products": edited(SUM, ".to(tl.float32)", ""),
    "a sum over a factor's own axis": edited(SUM, "], 1)", "], 0)"),
    "a maximum of products": edited(SUM, "tl.sum", "tl.max"),
    "distances": edited(SUM, "] * w", "] - w"),
    "products under a mask of rows": edited(
        SUM, TERMS, f"tl.where(i[:, None, None] > k[None, :, None], {TERMS}, 0.0)"
    ),
    "ones under a mask": edited(SUM, TERMS, f"tl.where(k[None, :, None] > 3, {TERMS}, 1.0)"),
    "a short sum": edited(SUM, "arange(0, 32)", "arange(0, 4)"),
}


@pytest.mark.parametrize("name", NOT_A_PRODUCT)
def test_what_is_no_matrix_product_is_left_alone(tmp_path, name):
    case = Case(tmp_path, NOT_A_PRODUCT[name])
    assert case.formed is case.launch
    assert "form_dots" not in build.first_schedule(case.program, "gpu").values


def in_order(order):
    """The sum, with its three axes in this order."""

    def placed(name, axes):
        tile = name if order.index(axes[0]) < order.index(axes[1]) else f"tl.trans({name})"
        return f"{tile}[{', '.join(':' if axis in axes else 'None' for axis in order)}]"

    terms = f"{placed('w', 'kj')} * {placed('x', 'ik')}, {order.index('k')}"
    return edited(SUM, f"{TERMS}, 1", terms)


SUMS = {"".join(order): in_order(order) for order in itertools.permutations("ikj")} | {
    "keep_dims": edited(SUM, f"tl.sum({TERMS}, 1)", f"tl.sum(tl.sum({TERMS}, 1, True), 1)"),
    "loaded with three axes": edited(
        SUM, "x[:, :, None]", "tl.load(A + i[:, None, None] * K + k[None, :, None]).to(tl.float32)"
    ),
    "broadcast first": edited(SUM, "x[:, :, None]", "tl.broadcast_to(x[:, :, None], (32, 32, 32))"),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_of_broadcast_products_takes_the_tensor_cores(tmp_path, name):
    case = Case(tmp_path, SUMS[name])
    assert case.operand_types == {"float16"}
    case.assert_matches(inputs(33))


def test_masked_products_add_nothing_beside_an_infinity(tmp_path):
    case = Case(tmp_path, edited(SUM, TERMS, f"tl.where(k[None, :, None] < 20, {TERMS}, 0.0)"))
    a, b, table = inputs(32)
    a[:, 20:26], b[26:] = torch.inf, torch.nan
    assert case.operand_types == {"float16"}
    case.assert_matches([a, b, table])


@pytest.mark.parametrize("body", [LOOP, SUM], ids=["loop", "sum"])
@pytest.mark.parametrize(
    ("left", "right", "exact"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "int8", "bfloat16"),
        ("float16", "bfloat16", "float32"),
        ("float16", "int16", "float32"),
        ("float32", "float16", "float32"),
    ],
)
def test_operands_get_16_bits_only_where_those_hold_them(tmp_path, body, left, right, exact):
    types = getattr(torch, left), getattr(torch, right)
    case = Case(tmp_path, body, types)
    assert case.operand_types == {exact}
    for target in ("gpu", "gpu-triton"):
        first = build.first_schedule(case.program, target).values
        assert first["form_dots"] == (exact != "float32")
        assert not build.default_schedule(case.program, target).values["form_dots"]


@pytest.mark.parametrize("target", ["gpu", "gpu-triton"])
def test_float32_keeps_all_its_bits(tmp_path, target):
    case, (a, _, table) = Case(tmp_path, LOOP, (torch.float32,) * 2), inputs(32)
    case.assert_matches([a.float() + 2**-18, torch.eye(32), table], target=target)


def test_a_scaled_factor_stays_float32(tmp_path):
    case = Case(tmp_path, edited(LOOP, "x[:, None]", "(x * 0.1)[:, None]"))
    assert case.operand_types == {"float32"}


def test_a_tile_that_follows_a_size_may_be_short(tmp_path):
    text = edited(SUM, "arange(0, 32)", "arange(0, DEPTH)")
    case = Case(tmp_path, text)
    offered = {knob.name for knob in build.knobs(case.program, "gpu-triton")}
    assert case.operand_types == {"float16"} and "form_dots" not in offered
    case.assert_matches(inputs(1), inputs(3), inputs(20))


STYLES = "rank_one_updates", "conv2d", "segment_gradient", "broadcast_scores", "broadcast_matmul"


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gpu", "gpu-triton"])
@pytest.mark.parametrize("path", [CONV1D, *(f"tests/kernels/dots/{name}.py" for name in STYLES)])
def test_a_first_port_with_dots_passes_the_ladder(workbench, path, target):
    first = build.first_schedule(workbench.program(path), target).values
    text = workbench.port(path, target, **first | {"form_dots": True})
    has_dot = any(call in text for call in ("plgpu.dot(", "plgpu.wgmma(", "= _matmul("))
    assert has_dot == ("form_dots" in first)
