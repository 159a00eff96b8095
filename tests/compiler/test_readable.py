"""A port reads like its source, and each rewrite for the reader keeps what the code does."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from max_evol.compiler.backends.mosaic_gpu.lanes.defaults import bench_symbols
from max_evol.compiler.emit.joining import join_ports
from max_evol.compiler.emit.shape_classes import ShapeClass, join_shape_classes
from max_evol.compiler.emit.summary import write_summary
from max_evol.compiler.emit.tidy.sizes import array_sizes
from max_evol.compiler.host import shared_sizes
from max_evol.compiler.ir.program import launches
from tests.compiler.transformed import imported

GATED = """
@triton.jit
def kernel(x_ptr, g_ptr, y_ptr, T: tl.constexpr, D: tl.constexpr, NEGATE: tl.constexpr):
    at = (tl.program_id(0) * T + tl.arange(0, T)[:, None]) * D + tl.arange(0, D)[None, :]
    # The gate's "sign" is kept.
    y = tl.load(x_ptr + at) * tl.load(g_ptr + at)
    # Only with the flag.
    if NEGATE:
        y = -y
    tl.store(y_ptr + at, y)

def run(x, g, bias=None, mode="plain"):
    B, T, D = x.shape
    y, z = torch.empty_like(x), torch.empty_like(x)
    kernel[(B,)](x, g, y, T, D, NEGATE=False)
    kernel[(B,)](y, g, z, T, D, NEGATE=True)
    return z

def get_inputs():
    return [torch.randn(4, 8, 128), torch.randn(4, 8, 128)]
"""


@pytest.mark.parametrize("target", ["gpu", "gpu-triton", "tpu"])
def test_a_port_has_the_users_comments_and_names_and_each_launch_once(workbench, target):
    text = workbench.text(workbench.case_file(GATED), target)
    assert text.count("\ndef kernel") == text.count("\ndef launch_") == 1
    lines = [line.strip() for line in text.splitlines()]
    assert lines.count('# The gate\'s "sign" is kept.') == 1
    assert lines[lines.index("# Only with the flag.") + 1].startswith("y = -")
    assert "g_dim" not in text and "#@" not in text and "_comment" not in text


def test_a_split_that_reads_a_shape_is_taken_only_where_it_holds(workbench, tmp_path):
    text = workbench.text(workbench.case_file(GATED), "gpu-triton")
    assert "x.shape == g.shape" in text
    (path := tmp_path / "gated_port.py").write_text(text)
    draw = np.random.default_rng(0).standard_normal
    x, run = draw((3, 2, 8, 128), np.float32), imported(path).run
    for gates, loops in [(2, False), (5, True)]:
        g = draw((3, gates, 8, 128), np.float32)
        for mapped, args in [
            (jax.vmap(run), (x, g)),
            (jax.vmap(jax.vmap(run)), (x[None], g[None])),
        ]:
            assert ("length=3" in str(jax.make_jaxpr(mapped)(*args))) is loops
        np.testing.assert_allclose(jax.vmap(run)(x, g), -x * g[:, :2] ** 2, 1e-6)
    with pytest.raises(ValueError, match="mode was ported as 'plain' only"):
        run(x[0], x[0], mode="other")


def test_a_launch_reads_the_sizes_of_its_arrays_from_them(workbench):
    text = workbench.text(workbench.case_file(GATED), "tpu")
    assert "def launch_kernel(x, g, *, config, NEGATE):\n    B, T, D = x.shape\n" in text


@pytest.mark.parametrize(("cut", "read"), [((0,), {"B", "T", "D"}), ((), {"T", "D"})])
def test_a_size_is_still_passed_if_a_part_of_its_array_would_not_have_the_parts(
    workbench, cut, read
):
    launch = launches(workbench.program(workbench.case_file(GATED)))[0]
    split = SimpleNamespace(sizes=("B",), axes=dict(zip("x", cut, strict=False)))
    assert {*array_sizes(launch, ["x"], [split], Counter("BTD")).named} == read


def test_a_fill_that_the_kernel_makes_is_still_there_when_no_program_runs(workbench, tmp_path):
    text = workbench.text("examples/moe_grouped_matmul.py", "tpu")
    (path := tmp_path / "idle_port.py").write_text(text)
    x, w = (np.ones(shape, jax.numpy.bfloat16) for shape in [(0, 128), (3, 128, 256)])
    assert imported(path).forward(x, w, np.zeros(0, np.int32)).shape == (0, 256)


def test_a_launchers_comments_stand_once_above_what_they_are_about(workbench):
    text = workbench.text("tests/kernels/gradients/shared_rows.py", "gpu-triton")
    lines = [line.strip() for line in text.splitlines()]
    for comment, start in [
        ("# An ignored row keeps this zero.", "loss_2 = "),
        ("# The label's own logit is subtracted.", "picked = "),
    ]:
        assert lines.count(comment) == 1 and lines[lines.index(comment) + 1].startswith(start)
    assert "_comment" not in text


TRAINED = """
@triton.jit
def kernel(x_ptr, y_ptr, T, BT: tl.constexpr):
    at = (tl.cdiv(T, BT) - 1 - tl.program_id(0)) * BT + tl.arange(0, BT)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, at < T), at < T)

def doubled(x, chunk):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), chunk),)](x, y, x.numel(), chunk)
    return y

class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return doubled(x, 128)

    @staticmethod
    def backward(ctx, dy):
        return doubled(dy.contiguous(), {})

def run(x):
    return Doubling.apply(x)

def get_inputs():
    return [torch.randn(300)]
"""


@pytest.mark.parametrize(("chunk", "count"), [(128, 1), (256, 2)])
def test_training_calls_the_launch_of_inference_where_that_was_traced_for_it(
    workbench, tmp_path, chunk, count
):
    text = workbench.text(workbench.case_file(TRAINED.format(chunk)), "gpu-triton")
    assert text.count("\ndef launch_") == count and "abs(" not in text.partition("\nclass _")[0]
    (path := tmp_path / f"trained_{chunk}.py").write_text(text)
    x = np.arange(200, dtype="f")
    y, pull_back = jax.vjp(imported(path).forward, x)
    np.testing.assert_array_equal([y, *pull_back(-x)], [2 * x, -2 * x])


def test_a_function_keeps_the_name_that_the_release_gave_it(workbench, tmp_path):
    source = TRAINED.format(128).replace("Doubling", "ReLUTwice")
    text, tpu = (
        workbench.text(workbench.case_file(source), each) for each in ("gpu-triton", "tpu")
    )
    other = text.replace("class Config:", "class Config:\n    spare: int = 1")
    sizes = join_shape_classes([ShapeClass("a", ((1,),), text), ShapeClass("b", ((9,),), other)])
    ports = {"one": text, "two": join_ports(text, tpu), "all": join_ports(sizes, tpu)}
    x = np.arange(200, dtype="f")
    for name, each in ports.items():
        (path := tmp_path / f"{name}_target_port.py").write_text(each)
        port = imported(path)
        np.testing.assert_array_equal([port.relu_twice(x), port.re_lutwice(x)], [2 * x, 2 * x])


def test_the_docstring_names_each_type_once(workbench):
    ends = "def get_check_inputs():\n    return [[x.half() for x in get_inputs()]]"
    program = workbench.program(workbench.case_file(GATED + ends))
    assert "as 3-D float32 or float16." in write_summary(program, "Pallas", [], {})
    noted = replace(program, notes=("Also checked for: float16; a traced offset.",))
    text = write_summary(noted, "Pallas", noted.notes, {})
    assert "as 3-D float32." in text and text.count("float16") == 1


OVERWRITING = """
@triton.jit
def kernel(x_ptr, dy_ptr, n, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    x, dy = tl.load(x_ptr + at, at < n), tl.load(dy_ptr + at, at < n)
    tl.store(x_ptr + at, 2 * x * dy, at < n)

def times(x, dy):
    kernel[(triton.cdiv(x.numel(), 128),)](x, dy, x.numel(), 128)
    return x

class Squaring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return times(x / 2, x)

    @staticmethod
    def backward(ctx, dy):
        return times(ctx.saved_tensors[0], dy.contiguous())

def run(x):
    return Squaring.apply(x)

def get_inputs():
    return [torch.randn(300).bfloat16()]

def get_check_inputs():
    return [[torch.randn(300).half()]]
"""


def test_each_type_is_spared_the_copy_of_an_argument_that_a_kernel_overwrites(workbench):
    program = workbench.program(workbench.case_file(OVERWRITING))
    outputs = [each.args["x_ptr"] for each in launches(program)]
    assert {arg.dtype for arg in outputs if arg.fresh} == {"bfloat16", "float16"}


def test_another_types_kernel_is_made_for_the_benchmarks_size(workbench, monkeypatch):
    ends = "def get_bench_inputs():\n    return [torch.randn(1 << 20).bfloat16()]"
    program = workbench.program(workbench.case_file(OVERWRITING + ends))
    halves = [each for each in launches(program) if each.args["x_ptr"].dtype == "float16"]
    monkeypatch.setattr(shared_sizes, "is_variant", halves.__contains__)
    shared = replace(program, functions=tuple(shared_sizes.share_sizes(program.functions)))
    assert all(1 << 20 in bench_symbols(each, {}).values() for each in launches(shared))
    timed = (sum("bench" in each.hints for each in launches(p)) for p in (program, shared))
    assert len(set(timed)) == 1


def test_the_programs_own_notes_say_a_specialisation_once(workbench):
    source = TRAINED.format(128).replace(
        "    y = torch.empty_like",
        "    if x.numel() > 4096:\n        x = -x\n    y = torch.empty_like",
    )
    source = source.replace("doubled(dy.contiguous(), 128)", "2 * dy")
    notes = workbench.program(workbench.case_file(source)).notes
    assert [note.split()[0] for note in notes if "is specialised on" in note] == ["doubled"]


def test_the_list_of_program_ids_leaves_the_user_their_name(workbench):
    source = GATED.replace(
        "    at = (tl.program_id(0)", "    program_id = tl.program_id(0)\n    at = (program_id"
    )
    assert "program_id = program_ids[0]" in workbench.text(workbench.case_file(source), "gpu")


def test_a_kernel_and_its_stand_in_for_a_cpu_share_one_launch(workbench):
    text = workbench.text("examples/matmul.py", "gpu", warpgroups=3, BM=128)
    own = text.partition("\n# The rest")[0]
    assert own.count("plgpu.kernel(") == 1
    assert own.index("_kernel(") < own.index("\ndef launch_") < own.index("_kernel_plain(")
