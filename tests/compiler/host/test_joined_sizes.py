"""Axes that a launch sees only flattened become one size."""

from max_evol.compiler.analysis.partitioning import splits

SOURCE = """
@triton.jit
def kernel(x_ptr, g_ptr, y_ptr, period, DIM: tl.constexpr):
    row = tl.program_id(0)
    at = row * DIM + tl.arange(0, DIM)
    tl.store(y_ptr + at, tl.load(x_ptr + at) * tl.load(g_ptr + at) + row % period)

def run(x, g):
    flat = x.view(-1, x.shape[-1])
    n_rows, dim = flat.shape
    y = torch.empty_like(flat)
    kernel[(n_rows,)](flat, g.view(-1, dim), y, {period}, DIM=dim)
    return y

def get_inputs():
    return [torch.randn(2, 3, 16), torch.randn(2, 3, 16)]
"""


def test_the_users_name_stands_for_the_product_and_the_launch_shards_along_it(workbench):
    launch = workbench.launch(workbench.case_file(SOURCE.format(period=1).replace("row % ", "")))
    assert set(launch.sizes) == {"n_rows", "dim", "g_size0"}
    assert launch.hints["example"]["n_rows"] == launch.hints["example"]["g_size0"] == 6
    assert [split.sizes for split in splits(launch)] == [("n_rows", "g_size0")]


def test_a_size_that_the_kernel_also_takes_alone_is_kept(workbench):
    path = workbench.case_file(SOURCE.format(period="x.shape[1]"))
    assert "n_rows" not in workbench.launch(path).sizes
    workbench.port(path, "gpu-triton")
