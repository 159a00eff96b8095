"""Mosaic GPU ports by tile pass the ladder, whose simulator checks barriers and copies as well."""

import re

import jax
import pytest
import torch

from max_evol.compiler import build
from max_evol.compiler.backends.mosaic_gpu.choice import tile_obstacles
from max_evol.failure import FailureError
from max_evol.tools.verify.numerics import NumericsCheck
from tests.compiler.host.harness import imported
from tests.compiler.sampling import sampled
from tests.tools.verify.rig import ROOT

slow = pytest.mark.slow
ATTENTION = "examples/block_sparse_attention.py"
STYLES = "tests/kernels/styles/"
CHEAP = dict.fromkeys(("skip_masks", "fold_scales", "drop_fill", "approx_math"), True)
KERNELS = [
    str(path.relative_to(ROOT))
    for folder in ("examples", "examples/more", STYLES)
    for path in sorted((ROOT / folder).glob("*.py"))
]


@pytest.mark.parametrize("path", sampled(KERNELS, "examples/matmul.py", "examples/softmax.py"))
def test_the_plain_port(workbench, path):
    assert "plgpu.kernel" in workbench.port(path, "gpu", by_lane=False)


@pytest.fixture
def simulated_alone(request, monkeypatch):
    """Leaves Pallas's interpreter, which would run only the plain kernel, to the slow tests."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(NumericsCheck, "_interpret", lambda *_: None)


@pytest.mark.usefixtures("simulated_alone")
@pytest.mark.parametrize("path", sampled(KERNELS, "examples/rms_norm.py"))
def test_copies_by_a_warpgroup_of_their_own_on_a_resident_grid(workbench, path):
    values = {"warpgroups": 2, "blocks_per_core": 2, "free_rounds": 2, "outer_stages": 2}
    assert "_every_slot" in workbench.port(path, "gpu", **values, **CHEAP)


TWO = {"warpgroups": 3}
GRADIENTS = STYLES + "attention_key_gradients.py"
CHANGES = [
    (STYLES + "gated_matmul.py", TWO | {"store_columns": 32, "grid_order": 3}, "band_start", ()),
    (STYLES + "rotary.py", {"programs_per_block": 4, "num_stages": 3}, "ahead", ()),
    (STYLES + "two_stage_attention.py", TWO | CHEAP | {"take_turns": True}, "_meet(turn)", ()),
    (
        STYLES + "two_stage_attention.py",
        TWO | CHEAP | {"overlap_products": True},
        "_dot_before",
        (),
    ),
    (GRADIENTS, TWO | CHEAP | {"async_products": True}, "wait_n=1", ()),
    (GRADIENTS, {"async_products": True, "num_stages": 3}, "wait_n=1", slow),
    (GRADIENTS, TWO | {"num_stages": 3, "programs_per_block": 2}, "first_program", slow),
    (
        STYLES + "two_stage_attention.py",
        TWO | {"overlap_products": True, "async_products": True},
        "_keep_wait_below",
        slow,
    ),
    (STYLES + "row_blocks.py", {"warpgroups": 2}, "lax.cond(warpgroup == 1", slow),
    (STYLES + "looped_norm.py", {"programs_per_block": 2, "num_stages": 1}, "first_program", slow),
    (ATTENTION, TWO | {"grid_order": 1}, "num_programs_0 - 1", slow),
    (ATTENTION, CHEAP | {"grid_order": 2}, "lax.cond", slow),
    ("examples/matmul.py", TWO | {"BM": 256, "blocks_per_core": 1}, "round_number", slow),
]


@pytest.mark.usefixtures("simulated_alone")
@pytest.mark.parametrize(
    ("path", "values", "sign"),
    [row[:3] for row in CHANGES if not row[3]]
    + [pytest.param(*row[:3], marks=slow) for row in CHANGES],
)
def test_a_schedule_changes_the_kernel_and_not_its_result(workbench, path, values, sign):
    assert sign in workbench.port(path, "gpu", **values)
    assert sign not in workbench.text(path, "gpu", by_lane=False)


def test_a_kernel_that_the_interpreter_cannot_run_keeps_the_plain_one(workbench):
    path = STYLES + "two_stage_attention.py"
    for values, stand_ins in [
        (TWO | {"overlap_products": True}, 1),
        (TWO | {"take_turns": True}, 1),
        ({"by_lane": False, "skip_masks": True}, 0),
    ]:
        text = workbench.text(path, "gpu", **values)
        assert len(re.findall(r"def \w+_plain\(", text)) == stand_ins
        assert text.count("plgpu.kernel(") == 1


def test_a_left_operand_that_a_loop_reuses_is_staged_once(workbench):
    text = workbench.text(STYLES + "two_stage_attention.py", "gpu", by_lane=False)
    assert text.index("q_shared = _staged(") < text.index("def step") < text.index("_dot(q_shared")


@pytest.mark.usefixtures("simulated_alone")
def test_it_stays_in_registers_only_where_a_faulty_ptxas_cannot_compile_it(workbench):
    path = STYLES + "two_stage_attention.py"
    text = workbench.text(path, "gpu", left_in_registers=True)
    assert "q_shared" not in text and "ptxas newer than 13.0" in text
    workbench.ladder(path, "gpu").compile(workbench.write(text))
    unguarded = workbench.write(text.replace("    _refuse_old_ptxas()\n", ""))
    with pytest.raises(FailureError, match="stays in registers"):
        workbench.ladder(path, "gpu").compile(unguarded)


@pytest.mark.usefixtures("simulated_alone")
def test_two_warpgroups_do_not_share_the_scratch_of_a_reduction(workbench):
    path = STYLES + "row_blocks.py"
    with pytest.raises(FailureError, match="one scratch buffer"):
        workbench.text(path, "gpu", **TWO)
    # Here the copying warpgroup sums a tile too.
    summing = "jnp.sum(plgpu.layout_cast(jnp.ones((64, 8)), plgpu.Layout.WGMMA), 0)"
    stray = f"        pl.when({summing}.sum() < 0)(plgpu.commit_smem)\n\n    def compute():\n"
    text = workbench.text(path, "gpu", warpgroups=2).replace("    def compute():\n", stray, 1)
    with pytest.raises(FailureError, match="scratch buffer for reductions"):
        workbench.ladder(path, "gpu").numerics(workbench.write(text))


def test_a_port_by_tile_lowers_with_x64_on(workbench):
    port = imported(workbench.text("examples/matmul.py", "gpu", by_lane=False))
    args = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((256, 256), (256, 256), (256,))]
    with jax.enable_x64(True):
        lowered = jax.jit(port.forward).trace(*args).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


def test_a_recurrence_makes_each_product_once(program):
    traced = program(
        "at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]",
        "first, second = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)",
        "for n in range(M // 64):",
        "    w = tl.load(x + n * 4096 + at).to(tl.float16)",
        "    v = tl.dot(w, first.to(tl.float16)) + tl.dot(w, second.to(tl.float16))",
        "    tl.store(y + n * 4096 + at, v)",
        "    narrow = v.to(tl.float16)",
        "    first += tl.dot(w, narrow)",
        "    second -= tl.dot(w, narrow)",
        grid="1",
        inputs=[torch.randn(128, 64).half(), torch.randn(256, 64).half()],
    )
    text = build.emit(traced, build.Schedule({"by_lane": False}), "gpu")
    kernel = text[text.index("def step") : text.index("lax.fori_loop")]
    assert (kernel.count("_dot("), kernel.count("_staged(")) == (4, 3)


@pytest.mark.parametrize("warpgroups", [1, 3])
def test_loops_that_follow_each_other_share_their_slots(workbench, warpgroups):
    def needed(stages):
        schedule = build.Schedule({"warpgroups": warpgroups, "num_stages": stages})
        return build.min_smem_bytes(workbench.program(GRADIENTS), schedule, "gpu", "bench")

    assert needed(3) - needed(2) == 2 * 64 * 64 * 2 + 2 * 64 * 4


def test_a_product_is_not_put_off_past_another_reader_of_its_tile(program):
    def overlaps(*more):
        traced = program(
            "at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]",
            "q = tl.load(x + at)",
            "acc, sums = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)",
            "for n in range(M // 64):",
            "    k, v = tl.load(x + n * 4096 + at), tl.load(x + (n // 2) * 4096 + at)",
            "    acc = tl.dot(tl.exp(tl.dot(q, tl.trans(k))).to(v.dtype), v, acc * 0.5)",
            *more,
            "tl.store(y + at, acc + sums)",
            grid="1",
            inputs=[torch.randn(128, 64).half(), torch.randn(256, 64).half()],
        )
        values = {"warpgroups": 2, "overlap_products": True, "async_products": True}
        return "_dot_before(" in build.emit(traced, build.Schedule(values), "gpu")

    assert overlaps()
    assert not overlaps("    sums += v.to(tl.float32)")


def test_a_tile_that_two_products_share_is_copied_once(workbench):
    text = workbench.text(STYLES + "gated_matmul.py", "gpu", by_lane=False)
    assert "x_smem" in text and "x_smem_2" not in text


@pytest.mark.parametrize(
    ("values", "reason"),
    [(TWO | {"BM": 64}, "64 rows or more"), ({"num_stages": 1}, "holds one stage")],
)
def test_an_illegal_schedule_is_refused_before_it_runs(workbench, values, reason):
    with pytest.raises(FailureError, match=reason) as raised:
        workbench.text("examples/matmul.py", "gpu", **values)
    assert raised.value.failure.kind == "illegal_tile"


def test_shared_memory_counts_each_stage(workbench):
    def needed(stages):
        values = {"BM": 128, "BN": 256, "BK": 64, "num_stages": stages}
        return build.min_smem_bytes(
            workbench.program("examples/matmul.py"), build.Schedule(values), "gpu", "bench"
        )

    assert needed(4) - needed(3) == (128 + 256) * 64 * 2


ROWS = """
@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + lanes
    x = tl.load(x_ptr + at, mask=lanes < n, other=0.0)
    y = {}
    tl.store(out_ptr + at, {}, mask=lanes < n)

def run(x):
    out = torch.empty_like(x)
    kernel[(x.shape[0],)](x, out, x.shape[1], BLOCK=1 << (x.shape[1] - 1).bit_length())
    return out

def get_inputs():
    return [torch.randn(2, 50).round()]
"""


def test_argmax_is_the_first_of_equal_maxima(workbench):
    path = workbench.case_file(ROWS.format("tl.argmax(x, 0) * 100 + tl.argmin(x, 0)", "x + y"))
    assert "argm" not in workbench.port(path, "gpu", by_lane=False)


OWN = "tests/kernels/gpu/"


@pytest.mark.parametrize(
    "name", sampled(sorted(path.name for path in (ROOT / OWN).glob("*.py")), "reread_rows.py")
)
def test_ordered_accesses_atomics_and_short_tiles(workbench, name):
    knobs = build.knobs(workbench.program(OWN + name), "gpu")
    by_tile = {knob.name: False for knob in knobs if knob.name.endswith("by_lane")}
    assert "copy_gmem_to_smem" in workbench.port(OWN + name, "gpu", **by_tile)


def test_a_small_array_is_turned_for_the_copy_engine(workbench):
    text = workbench.port(OWN + "head_statistics.py", "gpu", by_lane=False)
    assert text.partition("# The rest")[0].count("jnp.moveaxis(") == 2


@slow
def test_a_left_operand_in_registers_may_be_shallower_than_the_swizzle(workbench):
    text = workbench.port(
        "tests/kernels/mosaic/causal_two_stage_attention.py", "gpu", by_lane=False
    )
    assert "_dot(" in text


@pytest.mark.parametrize("name", ["labelled_rows", "reread_rows"])
def test_accesses_that_keep_their_order_take_one_warpgroup(workbench, name):
    assert "plgpu.wait_smem_to_gmem(0)\n" in workbench.text(f"{OWN}{name}.py", "gpu", by_lane=False)
    with pytest.raises(FailureError, match="single warpgroup") as raised:
        workbench.text(f"{OWN}{name}.py", "gpu", warpgroups=2)
    assert raised.value.failure.kind == "illegal_tile"


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("tl.store(out_ptr + tl.program_id(0) * n, 1.0)", "by element"),
        ("tl.atomic_max(x_ptr + at, x, mask=lanes < n)", "add a tile"),
    ],
)
def test_what_no_wait_or_copy_can_do_is_lowered_by_lane(workbench, value, reason):
    path = workbench.case_file(ROWS.format(value, "x"))
    assert reason in "".join(tile_obstacles(workbench.launch(path)))
    assert "_launch(" in workbench.text(path, "gpu", by_lane=False)


def test_an_8_bit_left_operand_that_the_kernel_computes_is_staged(workbench):
    assert "_staged(" in workbench.port(STYLES + "quantized_scores.py", "gpu", by_lane=False)


def test_a_left_operand_is_opaque_only_where_a_mask_may_make_it_constant(workbench):
    path = workbench.folder / "masked_scores.py"
    text = (ROOT / STYLES / "quantized_scores.py").read_text()
    for old, new in [("int8", "float16"), ("int32", "float32"), (">> 6", "/ 64")]:
        text = text.replace(old, new)
    path.write_text(text)
    assert "_opaque(p)" in workbench.port(str(path), "gpu", by_lane=False)
    assert "_opaque(" not in workbench.text(STYLES + "two_stage_attention.py", "gpu", by_lane=False)
