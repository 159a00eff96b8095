"""Ports under `shard_map`, meshes, `vmap` and `jax.checkpoint`, on four CPU devices."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from max_evol.compiler import build
from max_evol.compiler.emit.joining import join_ports
from max_evol.compiler.schedule import Schedule
from max_evol.tools.executors import ptxas
from max_evol.tools.verify.records import CandidateFile
from tests.compiler import transformed
from tests.docs.manual import ROOT, fences

NORM = "tests/kernels/gradients/rms_train.py"
ROWS = (("a", "b"),)
MESHES = [("Auto", False), ("Explicit", False), ("Auto", True)]  # and whether in `shard_map`


@pytest.fixture(scope="module")
def elsewhere():
    """Calls a function in a process that has four devices."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), transformed.start) as pool:
        yield lambda *call: pool.submit(*call).result()


@pytest.fixture(scope="module")
def written(workbench, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ports")

    def write(source, target):
        path = folder / f"port{abs(hash((source, target)))}.py"
        path.write_text(build.emit(workbench.program(source), Schedule(), target))
        return str(path)

    return write


@pytest.fixture(scope="module", params=["gpu", "gpu-triton", "tpu"])
def norm(request, written):
    return written(NORM, request.param)


@pytest.mark.parametrize(("kind", "manual"), MESHES)
def test_sharded_rows_need_only_the_sum_for_a_shared_weight(elsewhere, norm, kind, manual):
    assert elsewhere(transformed.on_mesh, norm, kind, ROWS, manual) == {"all-reduce"}


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("gpu", "Auto"),
        ("gpu-triton", "Explicit"),
        pytest.param("tpu", "Auto", marks=pytest.mark.slow),
    ],
)
def test_rows_that_a_loop_shares_out_or_a_label_indexes(elsewhere, written, target, kind):
    path = written("tests/kernels/gradients/shared_rows.py", target)
    assert elsewhere(transformed.shared_rows, path, kind) == {"all-reduce"}


def test_checkpoint_inside_a_shard_map_over_explicit_axes(elsewhere, norm):
    assert elsewhere(transformed.on_mesh, norm, "Explicit", ROWS, True, True) == {"all-reduce"}


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_axis_that_the_kernel_reduces_is_gathered(elsewhere, norm, kind):
    assert "all-gather" in elsewhere(transformed.on_mesh, norm, kind, (None, "b"))


def test_a_sharded_input_without_jit(elsewhere, norm):
    elsewhere(transformed.eagerly, norm, "Explicit")


@pytest.mark.parametrize(("weights", "loops"), [(None, False), (0, True)])
def test_vmap_of_grad_is_one_launch_unless_a_weight_is_mapped(elsewhere, norm, weights, loops):
    assert elsewhere(transformed.vmapped, norm, (0, weights, 0)) is loops


def test_vmap_over_a_sharded_axis(elsewhere, norm):
    assert not elsewhere(transformed.vmapped, norm, (0, None, 0), "Explicit")


@pytest.mark.parametrize(("kind", "manual"), MESHES)
def test_a_step_compiles_for_four_tpus_with_no_gather(elsewhere, written, kind, manual):
    pytest.importorskip("libtpu")
    assert elsewhere(transformed.on_tpus, written(NORM, "tpu"), kind, manual) == {"all-reduce"}


@pytest.mark.parametrize(("kind", "manual"), MESHES)
@pytest.mark.parametrize("target", ["gpu", "gpu-triton"])
def test_each_of_four_gpus_gets_a_quarter(elsewhere, written, target, kind, manual):
    assert elsewhere(transformed.for_gpus, written(NORM, target), kind, manual) == {256 * 256}


@pytest.mark.skipif(not ptxas.has_plugin(), reason="needs the cuda extra")
@pytest.mark.parametrize(("kind", "manual"), MESHES)
@pytest.mark.parametrize("target", ["gpu", "gpu-triton"])
def test_a_step_compiles_for_two_h100s_with_no_gather(elsewhere, written, target, kind, manual):
    assert elsewhere(transformed.on_gpus, written(NORM, target), kind, manual) == {"all-reduce"}


@pytest.mark.parametrize(
    ("target", "platform", "call"),
    [
        ("gpu", "cuda", "mosaic_gpu_v2"),
        ("gpu-triton", "cuda", "__gpu$xla.gpu.triton"),
        ("tpu", "tpu", "tpu_custom_call"),
    ],
)
def test_an_export_from_a_cpu_holds_the_kernels(elsewhere, written, target, platform, call):
    assert elsewhere(transformed.exported, written(NORM, target), platform) == {call}


@pytest.mark.parametrize("target", ["gpu", "gpu-triton", "tpu"])
def test_only_one_helper_asks_for_the_hosts_platform(workbench, target):
    folder = ROOT / "max_evol/compiler/emit/runtime"
    asking = [file.name for file in folder.glob("*.py") if "default_backend" in file.read_text()]
    assert asking == ["platforms.py"]
    assert "default_backend" not in workbench.text(NORM, target).partition("def _on_cpu")[0]


def test_a_kernel_with_tma_runs_on_a_mesh_and_under_vmap(elsewhere, written):
    elsewhere(transformed.product, written("examples/matmul.py", "gpu"))


def test_a_kernel_that_writes_in_place_on_a_mesh_and_under_vmap(elsewhere, written):
    elsewhere(transformed.in_place, written("tests/kernels/gradients/scaled_norm.py", "gpu"))


def test_the_manuals_example(elsewhere, written):
    (code,) = fences(ROOT / "docs/using.md", "python")
    elsewhere(transformed.example, written(NORM, "gpu-triton"), code)


def test_a_traced_float_is_loaded_by_the_kernel(elsewhere, norm):
    elsewhere(transformed.with_traced_eps, norm)


PRODUCT = """
@triton.jit
def kernel(a_ptr, b_ptr, c_ptr, alpha, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(c_ptr + at, alpha * tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at)))

def run(a, b, alpha):
    assert a.shape == b.shape == (64, 64)
    c = torch.empty_like(a, dtype=torch.float32)
    kernel[(1,)](a, b, c, alpha, N=64)
    return c

def get_inputs():
    return [torch.randn(64, 64).bfloat16(), torch.randn(64, 64).bfloat16(), 0.5]
"""


@pytest.mark.slow
def test_a_kernel_with_tma_takes_a_traced_float(elsewhere, workbench, written):
    source = workbench.case_file(PRODUCT)
    assert "copy_gmem_to_smem" in workbench.text(source, "gpu")
    assert "mosaic_gpu" in elsewhere(transformed.scaled_product, written(source, "gpu"))


SHIFTED = """
@triton.jit
def kernel(x_ptr, y_ptr, scale, shift, N: tl.constexpr):
    y = tl.load(x_ptr + tl.arange(0, N)) * scale
    if {}:
        y += shift
    tl.store(y_ptr + tl.arange(0, N), y)

def run(x, scale, shift):
    y = torch.empty_like(x)
    kernel[(1,)](x, y, scale, {}, N=256)
    return y

def get_inputs():
    return [torch.randn(256), 2.0, 0.5]
"""


@pytest.mark.parametrize(
    "parts", [("shift > 0", "shift"), ("True", "max(shift, 0.0)")], ids=["kernel", "host"]
)
def test_a_float_that_decides_what_runs_says_what_to_do(elsewhere, workbench, written, parts):
    path = written(workbench.case_file(SHIFTED.format(*parts)), "gpu-triton")
    elsewhere(transformed.refuses_a_traced_scalar, path)


ARGMAX = """
@triton.jit
def kernel(x_ptr, out_ptr, N: tl.constexpr):
    row = tl.program_id(0)
    tl.store(out_ptr + row, tl.argmax(tl.load(x_ptr + row * N + tl.arange(0, N)), 0))

def run(x):
    out = x.new_empty(len(x), dtype=torch.int64)
    kernel[(len(x),)](x, out, N=256)
    return out

def get_inputs():
    return [torch.randn(8, 256)]
"""


@pytest.mark.parametrize("target", ["gpu", "gpu-triton", "tpu"])
def test_an_argmax_needs_no_x64_and_follows_it(elsewhere, workbench, written, target):
    path = written(workbench.case_file(ARGMAX), target)
    assert elsewhere(transformed.argmax, path) == ["int32", "int32" if target == "tpu" else "int64"]


@pytest.fixture(scope="module")
def joined(workbench, tmp_path_factory):
    path = tmp_path_factory.mktemp("joined") / "joined_port.py"
    path.write_text(join_ports(workbench.text(NORM, "gpu"), workbench.text(NORM, "tpu")))
    return str(path)


def test_a_module_for_two_targets_exports_the_kernels_of_each(elsewhere, joined):
    assert elsewhere(transformed.exported, joined, "cuda") == {"mosaic_gpu_v2"}
    assert elsewhere(transformed.exported, joined, "tpu") == {"tpu_custom_call"}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "manual"), MESHES)
def test_a_module_for_two_targets_shards_as_each_does(elsewhere, joined, kind, manual):
    assert elsewhere(transformed.on_mesh, joined, kind, ROWS, manual) == {"all-reduce"}


@pytest.mark.slow
def test_a_module_for_two_targets_passes_the_ladder(elsewhere, workbench, joined):
    assert workbench.ladder(NORM, "gpu").verify(CandidateFile.at(joined)).agreements
    assert not elsewhere(transformed.vmapped, joined, (0, None, 0))
    elsewhere(transformed.with_traced_eps, joined)


def test_a_second_derivative_says_what_to_do(elsewhere, norm):
    elsewhere(transformed.refuses_a_second_derivative, norm)


def test_a_port_has_its_free_axes_and_kernels_first_and_its_helpers_last(workbench):
    text = workbench.text(NORM, "gpu")
    marks = ["shard for free on axis 0 of `x`.", "def fwd_kernel", "def norm(", "def _expect("]
    assert sorted(marks, key=text.index) == marks
    assert text.count("def launch_fwd_kernel") == 1  # for both types, and for training too
