"""Ports that are lowered by lane pass the ladder, and fail it once they are damaged."""

import re

import pytest
import torch

from max_evol.compiler import build
from max_evol.compiler.ir.program import launches
from max_evol.compiler.passes.integer_widths import needed_width
from max_evol.compiler.schedule import Schedule
from max_evol.failure import FailureError
from tests.compiler.sampling import sampled
from tests.tools.verify.rig import ROOT, failure_of

FOLDERS = "traps", "mosaic", "constructs", "gpu", "styles"
KERNELS = [
    str(path.relative_to(ROOT))
    for folder in FOLDERS
    for path in sorted((ROOT / "tests/kernels" / folder).glob("*.py"))
]
MATMUL = "tests/kernels/traps/grouped_matmul.py"
UPDATE = "tests/kernels/traps/inplace_update.py"
SWAPS = "tests/kernels/mosaic/compare_and_swap.py"
QUICK = (
    SWAPS,
    "tests/kernels/traps/atomic_histogram.py",
    *("tests/kernels/mosaic/splitk_last_arrival.py", "tests/kernels/constructs/pointer_casts.py"),
)


def by_lane(workbench, path, **values):
    return build.emit(workbench.program(path), Schedule(values, addressing="flat"), "gpu")


@pytest.mark.parametrize("path", sampled(KERNELS, *QUICK))
def test_a_kernel_ports_without_repair(workbench, path):
    text = by_lane(workbench, path)
    workbench.ladder(path, "gpu").verify(workbench.write(text))


@pytest.mark.parametrize(
    ("values", "sign"), [({"num_stages": 3, "warps": 8}, "_copy("), ({"num_stages": 1}, "_load(")]
)
def test_a_schedule_changes_the_kernel_and_not_its_result(workbench, values, sign):
    text = by_lane(workbench, MATMUL, **values)
    workbench.ladder(MATMUL, "gpu").verify(workbench.write(text))
    assert f" {sign}" in text.replace(f"def {sign}", "")


@pytest.mark.parametrize("path", sampled(KERNELS))
def test_small_programs_share_a_block(workbench, path):
    knobs = build.backend("gpu").knobs(workbench.program(path))
    fewest = {knob.name: 1 for knob in knobs if knob.name.endswith("warps") and 1 in knob.choices}
    if not fewest:
        pytest.skip("its tiles have work for four warps")
    workbench.ladder(path, "gpu").verify(workbench.write(by_lane(workbench, path, **fewest)))


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        (r"pl\.when\(n < math\.prod\(grid\)\)", "pl.when(n < math.prod(grid) - 1)", "mismatch"),
        (r"\* unit \* programs", "* unit", "out_of_bounds"),
    ],
    ids=["last program", "room"],
)
def test_a_damaged_sharing_of_blocks_fails(workbench, old, new, kind):
    path = workbench.case_file(SMALL_TRANSPOSES)
    text, ladder = by_lane(workbench, path, warps=1), workbench.ladder(path, "gpu")
    if kind == "out_of_bounds" and ladder.on_hardware:
        pytest.skip("the card faults on it")
    ladder.verify(workbench.write(text))
    damaged, count = re.subn(old, new, text)
    assert count == 1
    assert failure_of(ladder.numerics, workbench.write(damaged)).kind == kind


SMALL_TRANSPOSES = """
@triton.jit
def kernel(x_ptr, out_ptr):
    at = tl.program_id(0) * 256 + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    tl.store(out_ptr + at, tl.trans(tl.cumsum(tl.load(x_ptr + at), 0)))

def run(x):
    out = torch.zeros_like(x)
    kernel[(x.shape[0],)](x, out)
    return out

def get_inputs():
    return [torch.randn(7, 16, 16)]
"""


@pytest.mark.parametrize(
    ("path", "old", "new", "kind", "message"),
    [
        (MATMUL, r"_wait\(num_stages - 2\)", "_wait(num_stages - 1)", "race", "while a copy fills"),
        (MATMUL, r"\n    _wait\(0\)", "", "race", "copies in flight"),
        (UPDATE, r"\n    _sync\(\)", "", "race", r"`_sync\(\)` is missing"),
        (UPDATE, r"run = math\.gcd\(4, \w+\)", "run = 4", "out_of_bounds", "in runs of 4"),
        (UPDATE, r', space="global"\)', ")", "race", "as constant"),
        (UPDATE, r"ld\.\{space\}", "ld.{space}.lu", "unchecked", "unchanged"),
        (
            UPDATE,
            r"return _inline\(_emit_arange, .*",
            "return plgpu.broadcasted_iota(jnp.int32, _held(shape), axis + 1,"
            " layout=_strided(_held(shape)))",
            "unchecked",
            "does not know",
        ),
    ],
    ids=["early", "late", "barrier", "vector", "constant", "helper", "iota"],
)
def test_a_damaged_port_fails(workbench, path, old, new, kind, message):
    text, count = re.subn(old, new, by_lane(workbench, path))
    assert count
    ladder = workbench.ladder(path, "gpu")
    if kind == "unchecked" and ladder.on_hardware:
        pytest.skip("the card judges what the simulator cannot")
    failure = failure_of(ladder.numerics, workbench.write(text))
    assert failure.kind == kind and re.search(message, failure.message)


SIGNS = """
@triton.jit
def kernel(x_ptr, out_ptr, N: tl.constexpr):
    at = tl.arange(0, N)
    x = tl.load(x_ptr + at)
    tl.store(out_ptr + at, x.to(tl.int32).to(tl.uint32, bitcast=True).to(tl.float32) * x)

def run(x):
    out = torch.empty_like(x)
    kernel[(1,)](x, out, 512)
    return out

def get_inputs():
    return [torch.randint(-9, 9, (512,)).bfloat16()]
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".astype(jnp.uint32)", ".view(jnp.uint32)", "keeps its operand's sign"),
        ("x.astype(jnp.int32).astype(jnp.uint32)", "lax.optimization_barrier(x)", "permutes"),
    ],
)
def test_what_mosaic_miscompiles_is_rejected(workbench, old, new, message):
    path = workbench.case_file(SIGNS)
    ladder, text = workbench.ladder(path, "gpu"), by_lane(workbench, path)
    ladder.compile(workbench.write(text))
    assert message in failure_of(ladder.compile, workbench.write(text, (old, new))).message


def test_the_first_port_is_by_lane_unless_tma_can_feed_a_product(workbench):
    assert "_launch(" in workbench.text("examples/softmax.py", "gpu")
    assert "_launch(" not in workbench.text("examples/softmax.py", "gpu", programs_per_block=2)
    assert "_launch(" not in workbench.text("examples/matmul.py", "gpu")
    assert "_launch(" in workbench.text("examples/matmul.py", "gpu", by_lane=True)


def test_a_kernel_has_its_sources_name(workbench):
    for values in ({"by_lane": True}, {"by_lane": False}):
        assert '"matmul_kernel"' in workbench.text("examples/matmul.py", "gpu", **values)


NAMES = """
@triton.jit
def _store(x_ptr, out_ptr, N: tl.constexpr):
    _arange = tl.arange(0, N)
    _load = tl.load(x_ptr + _arange)
    tl.store(out_ptr + _arange, _load + tl.load(x_ptr + tl.arange(0, N) // 2))

def _launch(_block):
    out = torch.empty_like(_block)
    _store[(1,)](_block, out, 64)
    return out

run = _launch

def get_inputs():
    return [torch.randn(64)]
"""


def test_the_users_names_give_way_to_the_helpers(workbench):
    assert "_load_ = _load(" in workbench.port(workbench.case_file(NAMES), "gpu")


@pytest.mark.parametrize("target", ["gpu-triton", "tpu"])
def test_only_lanes_have_a_general_compare_and_swap(workbench, target):
    schedule = build.default_schedule(workbench.program(SWAPS), target)
    with pytest.raises(FailureError, match="needs `--target gpu`") as raised:
        workbench.text(SWAPS, target, **schedule.values)
    assert (raised.value.failure.kind, raised.value.failure.line) == ("unsupported", 15)
    assert "_compare_and_swap(" in workbench.text(SWAPS, "gpu")


def test_what_a_swap_compares_keeps_its_64_bits(program):
    traced = program(
        "wanted = tl.load(x + row).to(tl.int64) * tl.load(x + row + 1).to(tl.int64)",
        "tl.atomic_cas(y + row, wanted, 7)",
        inputs=[torch.ones(4, 4, dtype=torch.int64)],
    )
    assert needed_width(launches(traced)[0].kernel.body) == "wide"
