"""A first port gets the schedule that suits its kernels, and the plain one if that fails."""

import re
from dataclasses import replace

import jax
import pytest

from max_evol.agents.debugger import RuleDebugger
from max_evol.agents.planner import starting_schedules, with_values
from max_evol.agents.records import Attempt, Briefing, Plan, PortModule
from max_evol.compiler import build, ir
from max_evol.compiler.analysis.autotune_space import traced_configs
from max_evol.compiler.backends.mosaic_gpu.lanes.defaults import first_config
from max_evol.compiler.ir.static import Call, Sym
from max_evol.compiler.passes.branches import inline_decided_branches
from max_evol.failure import Failure
from tests.compiler.host.harness import imported
from tests.compiler.snippets import LOAD, STORE
from tests.tools.verify.rig import ROOT

ATTENTION = "tests/kernels/styles/two_stage_attention.py"


def changes(workbench, path):
    program = workbench.program(path)
    plain = build.default_schedule(program, "gpu").values
    return dict(build.first_schedule(program, "gpu").values.items() - plain.items())


def test_a_matmul_takes_the_largest_tiles_and_a_warpgroup_for_copies(workbench):
    wanted = {"BM": 128, "BN": 256, "warpgroups": 3, "num_stages": 4, "blocks_per_core": 1}
    assert wanted.items() <= changes(workbench, "examples/matmul.py").items()


def matmul_at(workbench, m, k, n):
    path = workbench.folder / f"matmul_{m}_{k}_{n}.py"
    text = (ROOT / "examples/matmul.py").read_text()
    path.write_text(text.replace("_inputs(8192, 4096, 8192)", f"_inputs({m}, {k}, {n})"))
    return str(path)


@pytest.mark.parametrize(
    ("sizes", "by_tile"),
    [
        ((4095, 4096, 4096), True),
        pytest.param((4096, 4104, 4104), True, marks=pytest.mark.slow),
        pytest.param((4096, 4095, 4096), False, marks=pytest.mark.slow),
    ],
)
def test_an_unaligned_benchmark_goes_by_tile_if_tma_can_load_it(workbench, sizes, by_tile):
    path = matmul_at(workbench, *sizes)
    text = workbench.text(path, "gpu", **changes(workbench, path))
    assert ("plgpu.copy_gmem_to_smem(" in text) == by_tile
    assert "_copy_rows(" not in text


@pytest.mark.parametrize(
    ("path", "dtype", "shapes"),
    [
        ("examples/matmul.py", "bfloat16", [(1001, 72), (72, 200), (200,)]),
        ("examples/matmul.py", "bfloat16", [(3, 77), (77, 1001), (1001,)]),
        (ATTENTION, "float16", [(3, 577, 64)] * 3),
    ],
)
def test_no_array_is_padded_at_any_size(workbench, path, dtype, shapes):
    text = workbench.text(path, "gpu", **changes(workbench, path))
    assert "plgpu.copy_gmem_to_smem(" in text
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    lowered = jax.jit(imported(text).forward).trace(*arrays).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()
    assert not re.search(r"stablehlo\.(pad|slice|concatenate)", lowered.as_text())


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [
        ((16, 4096, 4096), (64, 64, 2, 6)),
        pytest.param((64, 8192, 1024), (64, 64, 8, 6), marks=pytest.mark.slow),
        pytest.param((256, 4096, 2048), (64, 64, 1, 6), marks=pytest.mark.slow),
        pytest.param((16, 4096, 14336), (64, 128, 1, 6), marks=pytest.mark.slow),
    ],
)
def test_a_thin_matmul_fills_the_cores_with_small_tiles_before_shares(workbench, sizes, wanted):
    values = build.first_schedule(workbench.program(matmul_at(workbench, *sizes)), "gpu").values
    assert tuple(values[name] for name in ("BM", "BN", "split_k", "num_stages")) == wanted


def test_attention_overlaps_its_products_on_a_longer_tile(workbench):
    values = changes(workbench, ATTENTION)
    assert {"warpgroups": 3, "overlap_products": True, "coarsening": 2}.items() <= values.items()
    assert "_dot_before" in workbench.port(ATTENTION, "gpu", **values)


ROWS = """
@triton.jit
def kernel(x_ptr, out_ptr):
    row = tl.program_id(0)
    tl.store(out_ptr + row, tl.sum(tl.load(x_ptr + row * 64 + tl.arange(0, 64))))

def run(x):
    out = torch.empty(x.shape[0], device=x.device)
    kernel[(x.shape[0],)](x, out)
    return out

def get_inputs():
    return [torch.randn(6, 64)]

def get_bench_inputs():
    return [torch.randn({rows}, 64)]
"""


def test_short_rows_share_blocks_only_if_there_are_many(workbench):
    many, few = (workbench.case_file(ROWS.format(rows=rows)) for rows in (65536, 32))
    assert (changes(workbench, many), changes(workbench, few)) == ({"warps": 1}, {})


@pytest.mark.parametrize(("outcome", "kept"), [(True, "sub"), (False, "div")])
def test_a_branch_that_a_guard_has_decided_is_taken_out(launch, outcome, kept):
    sides = (f"    {STORE.format(value)}" for value in ("v - 2", "v / 3"))
    either = launch(LOAD.format("0.0"), "if N > 45:", next(sides), "else:", next(sides))
    (branch,) = ir.find(either.kernel.body, ir.If)
    assert inline_decided_branches(either) is either
    test = ir.constant_of(branch.test, ir.defining_ops(either.kernel.body))
    guarded = replace(either, kernel=replace(either.kernel, guards=[Call("eq", (test, outcome))]))
    body = inline_decided_branches(guarded).kernel.body
    assert not ir.find(body, ir.If)
    assert ir.defining_ops(body)[ir.find(body, ir.Store)[0].stored].fn == kept


def test_a_carry_that_only_the_other_side_changed_is_no_carry(launch):
    loop = (
        "for i in range(3):",
        "    if N > 45:",
        "        v = v * 2",
        f"        {STORE.format('v')}",
        f"    {STORE.format('v + i')}",
    )
    either = launch(LOAD.format("0.0"), *loop)
    (branch,) = ir.find(either.kernel.body, ir.If)
    test = ir.constant_of(branch.test, ir.defining_ops(either.kernel.body))
    for outcome in True, False:
        kernel = replace(either.kernel, guards=[Call("eq", (test, outcome))])
        body = inline_decided_branches(replace(either, kernel=kernel)).kernel.body
        assert len(ir.find(body, ir.Loop)[0].results) == outcome


CHUNK = """
@triton.jit
def kernel(q_ptr, k_ptr, v_ptr, out_ptr, D: tl.constexpr, BD: tl.constexpr):
    rows = (tl.program_id(0) * 64 + tl.arange(0, 64))[:, None] * D
    scores = tl.zeros((64, 64), tl.float32)
    for start in range(0, D, BD):
        at = rows + start + tl.arange(0, BD)[None, :]
        scores += tl.dot(tl.load(q_ptr + at), tl.trans(tl.load(k_ptr + at)))
    for start in range(0, D, BD):
        at = rows + start + tl.arange(0, BD)[None, :]
        tl.store(out_ptr + at, tl.dot(scores.to(tl.bfloat16), tl.load(v_ptr + at)))

def run(q, k, v):
    out = torch.empty_like(q)
    kernel[(q.shape[0] // 64,)](q, k, v, out, q.shape[1], 128)
    return out

def get_inputs():
    return [torch.randn(128, {depth}).bfloat16() for _ in range(3)]

def get_bench_inputs():
    return [torch.randn({chunks} * 64, {depth}).bfloat16() for _ in range(3)]
"""


@pytest.mark.parametrize(
    ("depth", "chunks", "by_lane"), [(128, 1024, False), (256, 1024, True), (256, 64, False)]
)
def test_many_short_programs_leave_room_for_each_other(workbench, depth, chunks, by_lane):
    """Loops of one pass need one slot each. With two, a program by tile would take a core."""
    path = workbench.case_file(CHUNK.format(depth=depth, chunks=chunks))
    assert changes(workbench, path).get("by_lane", False) == by_lane


def test_the_debugger_tries_the_plain_schedule_first(workbench):
    program = workbench.program(ATTENTION)
    first = build.first_schedule(program, "gpu")
    module = PortModule(path="port.py", sha256="", target="gpu", schedule=first, mutation="")
    attempt = Attempt(module=module, fingerprint="", failure=Failure("numerics", "mismatch", ""))
    plan = Plan(target="gpu", for_speed=changes(workbench, ATTENTION))
    draft = RuleDebugger().repair(Briefing(None, program, (attempt,), plan=plan))
    assert draft.code == workbench.text(ATTENTION, "gpu")


def test_a_tile_that_a_guard_reads_keeps_its_traced_size(workbench):
    launch = workbench.launch("examples/matmul.py")
    assert len({config["BM"] for config in traced_configs(launch)}) > 1
    guarded = replace(launch, kernel=replace(launch.kernel, guards=[Call("lt", (Sym("BM"), 99))]))
    assert {config["BM"] for config in traced_configs(guarded)} == {launch.configs[0]["BM"]}
    assert first_config(guarded)["BM"] == launch.configs[0]["BM"]


def test_a_tile_that_the_launcher_rejects_is_not_chosen(workbench):
    launch = workbench.launch("examples/matmul.py")
    best = first_config(launch)["BN"]
    pruned = replace(launch, facts=(Call("ne", (Sym("config.BN"), best)),))
    assert best not in {config["BN"] for config in traced_configs(pruned)}
    assert first_config(pruned)["BN"] != best


def test_advice_to_go_by_lane_wins_over_the_first_schedule(workbench):
    program = workbench.program("examples/matmul.py")
    plain = build.default_schedule(program, "gpu")
    schedules, faster = starting_schedules(plain, "gpu", None), build.first_schedule(program, "gpu")
    plan = Plan(target="gpu", schedules=schedules, for_speed=faster.values)
    advised = with_values(plan, {"by_lane": True}, build.knobs(program, "gpu"))
    assert "copy_gmem_to_smem" not in build.emit(program, advised.starting_points[0], "gpu")


def test_programs_that_share_a_block_share_its_room_for_buffers(workbench):
    values = {"by_lane": True, "BM": 64, "BN": 64, "BK": 64, "num_stages": 4}
    alone, four = (workbench.text("examples/matmul.py", "gpu", **values, warps=n) for n in (4, 1))
    assert " _copy(" in alone and " _copy(" not in four


def test_a_mask_that_no_tile_is_wholly_inside_gets_no_branch(workbench):
    def branches(limit):
        line = f"    scores = tl.where(tl.arange(0, 64)[:, None] >= {limit}, scores, 0.0)\n"
        first, loop, last = CHUNK.format(depth=128, chunks=8).rpartition("    for start")
        path = workbench.case_file(first + line + loop + last)
        text = workbench.text(path, "gpu", by_lane=False, skip_masks=True)
        return text[text.index("def kernel") :].partition("\n\n\n")[0].count("lax.cond")

    columns = "tl.arange(0, 64)[None, :]"
    assert (branches(columns), branches(f"{columns} - tl.program_id(0) * 64")) == (0, 1)


SUMS = """
@triton.autotune([triton.Config({{"BN": n}}) for n in (32, 128)], key=[])
@triton.jit
def kernel(a_ptr, b_ptr, out_ptr, N: tl.constexpr, BN: tl.constexpr):
    rows, k = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    a = tl.load(a_ptr + rows[:, None] * 64 + k[None, :])
    for start in range(0, N, BN):
        cols = start + tl.arange(0, BN)
        b = tl.load(b_ptr + k[:, None] * N + cols[None, :])
        w, x, y, z = tl.dot(a, b), tl.dot(a + 1, b), tl.dot(a + 2, b), tl.dot(a + 3, b)
        tl.store(out_ptr + rows[:, None] * N + cols[None, :], {result})

def run(a, b):
    out = torch.empty(a.shape[0], b.shape[1], device=a.device)
    kernel[(a.shape[0] // 64,)](a, b, out, b.shape[1])
    return out

def get_inputs():
    return [torch.randn(128, 64).half(), torch.randn(64, 256).half()]
"""


@pytest.mark.parametrize(("result", "columns"), [("w", 128), ("w * x * y * z", 32)])
def test_a_first_tile_by_lane_leaves_its_sums_in_registers(workbench, result, columns):
    launch = workbench.launch(workbench.case_file(SUMS.format(result=result)))
    assert first_config(launch)["BN"] == columns
