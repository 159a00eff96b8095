"""Scripts and test files as sources, with the calls that they make."""

import gc

import numpy as np
import pytest

from max_evol.capture import recorded_examples, run, script
from max_evol.capture.cuda_shim import has_gpu
from max_evol.capture.forward_cases import CaseCollector
from max_evol.capture.load import load
from max_evol.capture.records import Source
from max_evol.capture.spec import parse_source
from max_evol.compiler.host.trace import trace
from tests.capture.forms import KERNEL, REPORTED, X, shapes

cpu_only = pytest.mark.skipif(has_gpu(), reason="a GPU runs every launch")


def test_a_scripts_own_arguments(port, refused):
    text = REPORTED / "script_required_option.py"
    assert shapes(port(text, script_args=["--cols", "50"])) == [(8, 50)]
    assert "are required: --cols. Give the script's arguments after --" in refused(text).message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("n = sys.argv[1]", "`n = sys.argv[1]` does not find its arguments. Give the script's"),
        ("sys.exit('no data')", "it exits, saying 'no data'. Get it past that"),
        ("from torch._inductor import gone", "another release of PyTorch wrote this module"),
        ("n = [][0]", "out of range, in `n = [][0]`"),
        ("import absent.part", "no module absent. Install it, or pass --skip-import absent"),
    ],
)
def test_a_script_that_stops_says_why(refused, write, line, message):
    failure = refused(write(f"import sys; {line}\n".replace("; ", "\n"), KERNEL))
    assert message in failure.message and failure.line == 6


def test_a_second_launcher_survives_an_earlier_traces_garbage(port, write):
    text = """
    def negated(x):
        out = torch.empty_like(x)
        kernel[(1,)](x, out, len(x), -1.0, 32)
        return out

    scaled(torch.randn(20))
    negated(torch.randn(20))
    """
    path = write(KERNEL, text)
    load(parse_source(str(path), ()))
    gc.collect()
    gc.disable()  # a trace leaves copies of each function, which only a collection removes
    try:
        modules = [port(path) for _ in range(2)]
    finally:
        gc.enable()
    assert all((module.negated(X) == -X).all() for module in modules)


def test_a_parametrized_test(port):
    assert shapes(port(REPORTED / "script_parametrized.py")) == [(8, 100), (3, 64)]


def test_fixtures_classes_and_skips(port, write):
    tests = """
    import pytest

    @pytest.fixture(params=[5, 7, 9])
    def x(request):
        return torch.randn(request.param, device="cuda")

    class TestScaled:
        def test_values(self, x):
            if len(x) == 7:
                pytest.skip()
            assert torch.equal(scaled(x), 2 * x)
    """
    module = port(write(KERNEL, tests))
    assert shapes(module) == [(5,), (9,)] and not module.captured.dropped


@pytest.mark.parametrize("within", ["if __name__ == '__main__':", "def main():"])
def test_a_launch_outside_any_launcher(port, write, within):
    text = f"""
    {within}
        N = 20
        x = torch.randn(N, device="cuda")
        y = torch.empty_like(x)
        grid = lambda meta: (triton.cdiv(N, meta["BLOCK"]),)
        print(x)
        kernel[grid](x, y, x.numel(), 0.5, BLOCK=16)
    {"main()" * within.startswith("def")}
    """
    longer = np.arange(50, dtype=np.float32)
    assert (port(write(KERNEL, text)).launch_kernel(longer, 50) == longer / 2).all()


def test_an_output_that_the_script_fills_first_stays_an_argument(port, write):
    text = """
    x, n = torch.randn(20), 10
    y = torch.zeros(20)
    y[15] = 7
    kernel[(1,)](x, y, n, 2.0, 16)
    """
    got = port(write(KERNEL, text)).forward(X, X + 1, 10)
    assert (got == np.where(X < 10, 2 * X, X + 1)).all()


@pytest.fixture
def small_machine(monkeypatch):
    """One on which 1,000 rows are too many to evaluate."""
    monkeypatch.setattr(script, "MAX_WORK", 200_000)
    monkeypatch.setattr(script, "MAX_LAUNCH_WORK", 200_000)
    monkeypatch.setattr(recorded_examples, "MAX_EXAMPLE_ELEMENTS", 2000)


@cpu_only
@pytest.mark.parametrize(("rows", "checked"), [([1000], 31), ([3, 1000], 3)])
def test_a_scripts_large_call_is_the_size_to_tune_for(port, write, small_machine, rows, checked):
    module = port(write(KERNEL, f"for rows in {rows}: scaled(torch.randn(rows, 64))"))
    assert shapes(module) == [(checked, 64)] and module.captured.bench.args[0].shape == (1000, 64)
    assert "too large for the CPU" in module.captured.dropped["launch_of_kernel"]


@cpu_only
def test_tests_that_are_too_large_stop_no_other(port, write, small_machine):
    tests = """
    import pytest

    def test_helper(condition):
        assert condition

    @pytest.mark.parametrize("rows", [1000, 2])
    def test_values(rows):
        x = torch.randn(rows, 64)
        assert torch.equal(scaled(x), 2 * x)
    """
    module = port(write(KERNEL, tests))
    assert shapes(module) == [(2, 64)] and list(module.captured.dropped) == ["launch_of_kernel"]


@cpu_only
def test_a_timing_loop_is_not_evaluated_to_its_end(write, monkeypatch):
    monkeypatch.setattr(script, "MAX_LAUNCH_WORK", 200_000)
    loop = """
    def get_inputs():  # without a Model, this makes no case file
        return torch.randn(64)

    right = [torch.equal(scaled(x), 2 * x) for x in (get_inputs() for _ in range(30))]
    """
    loaded = load(Source(str(write(KERNEL, loop)), None))
    assert len(loaded.calls) == 1 and loaded.module.right[0] and not loaded.module.right[-1]


def test_a_scripts_backward_from_a_sum_does_not_cost_the_port(port, write):
    text = """
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, g: scaled(g))

    scaled(Doubled.apply(torch.randn(20)))
    Doubled.apply(torch.randn(20, requires_grad=True)).sum().backward()
    """
    assert shapes(port(write(KERNEL, text)))[0] == (20,)


def test_a_second_model_lends_the_first_no_inputs(port, write):
    text = """
    class Layer(torch.nn.Module):
        def __init__(self, n):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(n))

        def forward(self, x):
            kernel[(1,)](x * self.weight, x, len(x), 2.0, 32)

    for n in (20, 30):
        Layer(n)(torch.randn(n))
    """
    assert [args[0].shape for args in load(Source(str(write(KERNEL, text)), None)).calls] == [(20,)]


@pytest.mark.parametrize(
    "timing",
    [
        "triton.testing.do_bench(lambda: scaled(torch.randn(20)))",
        """
        by = ["absent", "ours"]
        @triton.testing.perf_report(triton.testing.Benchmark(["n"], [20, 9], "by", by, by, "", {}))
        def timed(n, by):
            x, function = torch.randn(n), {"ours": scaled}[by]
            return triton.testing.do_bench(lambda: function(x))

        timed.run(print_data=True)
        """,
    ],
)
def test_a_script_that_only_times_its_launcher(port, write, timing):
    assert shapes(port(write(KERNEL, timing))) == [(20,)]


def test_a_launcher_that_cannot_be_traced_costs_no_other(write, tmp_path, monkeypatch):
    text = """
    def choosy(x):
        return scaled(x) if x.sum() > 0 else scaled(-x)

    def negated(x):
        return scaled(x, -1.0)

    for launcher in (scaled, choosy, negated):
        launcher(torch.randn(20))
    """
    monkeypatch.setattr(CaseCollector, "collect", lambda collector, _: collector.own_calls())
    program = trace(run.capture(parse_source(str(write(KERNEL, text))), str(tmp_path), 1))
    assert {function.name for function in program.functions} == {"scaled", "negated"}
    assert program.notes[0].startswith("The script's choosy is not ported")


def test_a_file_that_starts_its_own_test_runner(port, write):
    text = """
    import sys, unittest

    class Scaled(unittest.TestCase):
        def test_it(self):
            scaled(torch.randn(20))

    if __name__ == "__main__":
        sys.exit(unittest.main())
    """
    assert shapes(port(write(KERNEL, text))) == [(20,)]
