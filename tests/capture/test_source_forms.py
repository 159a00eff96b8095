"""The forms in which people have a kernel. Each is captured, traced, and its port is run."""

import gc
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

from max_evol.capture import data, gradient_cases, recorded_examples, run, script
from max_evol.capture.call import CallInputs, call
from max_evol.capture.cuda_shim import has_gpu
from max_evol.capture.forward_cases import CaseCollector
from max_evol.capture.launch import Launches
from max_evol.capture.load import load
from max_evol.capture.records import Source
from max_evol.capture.spec import parse_source, read_source
from max_evol.compiler.host.trace import trace
from max_evol.failure import FailureError
from tests.compiler.host import harness

REPORTED = Path(__file__).parents[1] / "kernels/sources"
cpu_only = pytest.mark.skipif(has_gpu(), reason="a GPU runs every launch")
KERNEL = """
@triton.jit
def kernel(x, out, n, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * scale, mask=i < n)

def scaled(x, scale=2.0, dtype=None, *, block=16):
    out = torch.empty_like(x, dtype=dtype)
    kernel[(triton.cdiv(x.numel(), block),)](x, out, x.numel(), scale, BLOCK=block)
    return out
"""


@pytest.fixture
def port(tmp_path, monkeypatch):
    """Port a source on its own calls alone, and check that the port matches on each."""

    def own_calls(collector, bench):
        example = collector.own_calls()
        if example.run.first.launches.differentiable:
            gradient_cases.at_example(collector.kept, example)

    monkeypatch.setattr(CaseCollector, "collect", own_calls)

    def port(source, *inputs, **more):
        captured = run.capture(parse_source(str(source), inputs, **more), str(tmp_path / "data"), 1)
        module = harness.ported(trace(captured))
        module.captured = captured
        for case in (case for case in captured.cases if not case.gradient):
            arrays, entry = data.load(case.inputs_file), getattr(module, case.entry or "forward")
            got = jax.jit(lambda a, c=case, f=entry: f(*(data.build(t, a) for t in c.args)))(arrays)
            harness.assert_same(got, data.build(case.outputs, data.load(case.reference_file)))
        return module

    return port


def shapes(module):
    return [case.args[0].shape for case in module.captured.cases if not case.gradient]


X = np.arange(20, dtype=np.float32)


def test_arguments_by_name(port, write):
    inputs = "block=8", "dtype=f16", "x = f32[20]"
    module = port(f"{write(KERNEL)}:scaled", *inputs, bench_inputs=["x=f32[4096]"])
    got = module.scaled(X, 3.0, np.float16, block=4)
    assert got.dtype == np.float16 and (got == 3 * X).all()
    bench = module.captured.bench.args
    assert [bench[0].shape, *(arg.value for arg in bench[1:])] == [(4096,), 2.0, "float16", 8]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["x=f32[4]", "scael=2"], "has no scael; did you mean scale?"),
        (["scale=2"], "missing a required argument: 'x'"),
        (["f32[4]", "x=f32[4]"], "multiple values for argument 'x'"),
        (["x=f32[4]", "x=f32[4]"], "x is given twice"),
        (["x=f32[4]", "2"], "follows a named input"),
    ],
)
def test_mistakes_in_named_arguments(refused, write, inputs, message):
    assert message in refused(f"{write(KERNEL)}:scaled", *inputs).message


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


def test_a_notebook(port):
    assert (port(REPORTED / "notebook_cube.ipynb").cube(X) == X**3).all()


def notebook(path, *cells):
    listed = [{"cell_type": "code", "source": cell} for cell in cells]
    path.write_text(json.dumps({"cells": [{"cell_type": "markdown", "source": "#"}, *listed]}))
    return path


def test_ipythons_syntax_is_left_out(tmp_path):
    cells = [
        "!pip install 'triton \\\n  torch\n%matplotlib inline\nlen?",
        "%%bash\nexit 1",
        "%%time\na = (7\n% 4)\ntext = '''\n!kept'''",
        "if a:\n    files = !ls\n    %time b = a + 1\n%timeit -n 3 c = 5",
    ]
    exec(read_source(notebook(tmp_path / "N.IPYNB", *cells)), scope := {})
    assert [scope[name] for name in ("a", "b", "c", "text")] == [3, 4, 5, "\n!kept"]


@pytest.mark.parametrize("cell", ["a = 1\n1 / 0", "a = 1\ndef f(:"])
def test_a_notebooks_error_names_its_cell(refused, tmp_path, cell):
    assert refused(notebook(tmp_path / "n.ipynb", "b = 2", cell)).message.endswith("3, line 2)")


def test_a_broken_notebook(refused, tmp_path):
    (path := tmp_path / "n.ipynb").write_text("<html>")
    assert "save it again from Jupyter" in refused(path).message


@pytest.mark.parametrize(
    "name",
    [
        "wrap_triton",
        *(
            pytest.param(f"inductor_{kind}", marks=pytest.mark.slow)
            for kind in ("lifted", "module", "output_code", "older")
        ),
    ],
)
def test_what_pytorch_wraps_or_writes(port, name):
    module = port(REPORTED / f"{name}.py")
    args = [torch.randn(arg.shape) for arg in module.captured.cases[0].args]
    expected = load(module.captured.source).module.expected(*args)
    harness.assert_same(harness.run(module, args), expected)
    if name != "wrap_triton":
        with pytest.raises((RuntimeError, ValueError), match=name):
            harness.run(module, [args[0][:5], args[1]])


@pytest.mark.slow
@pytest.mark.parametrize("call", ["tripled(x)", "torch.ops.forms.tripled(x)"])
def test_an_operator_keeps_its_registered_gradient(port, write, call):
    operator = f"""
    @torch.library.triton_op("forms::tripled", mutates_args=())
    def tripled(x: torch.Tensor, by: float = 3.0) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(kernel)[(triton.cdiv(len(x), 16),)](x, out, len(x), by, 16)
        return out

    def setup(ctx, inputs, output):
        ctx.by = inputs[1]

    tripled.register_autograd(lambda ctx, g: (scaled(g, ctx.by + 1), None), setup_context=setup)

    def entry(x):
        return {call}
    """
    module = port(f"{write(KERNEL, operator)}:entry", "f32[20]")
    assert any(case.gradient for case in module.captured.cases)
    for function in (module.forward, module.tripled):
        assert (jax.grad(lambda x, f=function: f(x).sum())(X) == 4).all()


def test_a_script_that_calls_an_operator_for_cuda_alone(port, write):
    text = """
    @torch.library.custom_op("forms::halved", mutates_args=(), device_types="cuda")
    def halved(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return scaled(x, 0.5)

    halved(torch.randn(20, device="cuda"))
    """
    assert (port(write(KERNEL, text)).forward(X) == X / 2).all()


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


OBJECTS = """
import dataclasses, enum

class Sign(enum.Enum):
    PLUS, MINUS = 1, -1

@dataclasses.dataclass(frozen=True)
class Options:
    scale: float
    sign: Sign
    bias: torch.Tensor

def layer(x, norm, options, config, dtype):
    x = x * norm.weight + options.bias + norm.eps
    return scaled(x, options.scale * options.sign.value, dtype, block=config.kwargs["BLOCK"])

for sign, dtype in ((Sign.PLUS, torch.float32), (Sign.MINUS, torch.float16)):
    options, config = Options(0.5, sign, torch.ones(20)), triton.Config({"BLOCK": 8})
    layer(torch.randn(20), torch.nn.RMSNorm(20, 0.25), options, config, dtype)
"""


def test_objects_become_dicts_and_constants_names(port, write):
    module = port(write(KERNEL, OBJECTS))
    norm = {"weight": X, "normalized_shape": (20,), "eps": 1.0, "elementwise_affine": True}
    options = {"scale": 2.0, "sign": "MINUS", "bias": X}
    config = {"kwargs": {"BLOCK": 4}, "num_warps": 4, "num_stages": 3}
    got = module.forward(X, norm, options, config, "float16")
    assert got.dtype == np.float16 and (got == -2 * (X * X + X + 1)).all()


def test_an_assignment_to_an_object_is_refused(refused, write):
    path = write(KERNEL, OBJECTS.replace("    x = x *", "    norm.eps = norm.eps / 2\n    x = x *"))
    assert "assigns to `eps` of a RMSNorm" in refused(path).message


def test_an_import_that_is_not_needed_can_be_skipped(port, write, tmp_path):
    (tmp_path / "needy").mkdir()
    (tmp_path / "needy/__init__.py").write_text(
        "from needy_cuda.ops import Base, fused, wrap\n"
        "class Layer(Base): pass\n"
        "@wrap(1)\ndef other(x: Base | None): pass\n"
    )
    uses = "from . import fused\ndef slow(x):\n    return scaled(fused(x))\n"
    path = write(KERNEL, uses, name="needy/ops.py")
    with pytest.raises(FailureError, match=r"__init__.py:1: .* --skip-import needy_cuda"):
        port(f"{path}:scaled", "f32[20]")
    assert (port(f"{path}:scaled", "f32[20]", skip_imports=["needy_cuda"]).scaled(X) == 2 * X).all()
    with pytest.raises(FailureError, match=r"needy_cuda\.ops\.fused is needed"):
        port(f"{path}:slow", "f32[20]", skip_imports=["needy_cuda"])


def test_a_huge_buffer_at_an_invented_size_is_never_allocated(write):
    path = write(KERNEL, "def square(x):\n    return scaled(x), x.new_empty(len(x), len(x))\n")
    inputs = CallInputs((torch.randn(1 << 20),), {})
    with pytest.raises(FailureError, match="allocates 1,099,511,627,776 elements") as caught:
        call(load(Source(str(path), "square")), inputs, Launches(budget=10**8))
    assert caught.value.failure.kind == "limit"


SAVING = """
@triton.jit
def kernel(x, out, saved, n, SAVE: tl.constexpr):
    i = tl.arange(0, 32)
    tl.store(out + i, tl.load(x + i, i < n) * 2, i < n)
    if {test}:
        tl.store(saved + i, 1.0, i < n)

def saving(x, saved):
    out = torch.empty_like(x)
    kernel[(1,)](x, out, saved, len(x), {flag})
    return out

for n in (1, 20):
    saving(torch.randn(n), torch.randn(n))
"""


@pytest.mark.parametrize(
    ("test", "flag"),
    [("SAVE", "0"), ("SAVE", "len(x) > 25"), ("SAVE", "len(x) > 9"), ("n > 1", "0")],
)
def test_a_store_that_triton_folds_away_is_no_write(port, write, test, flag):
    module = port(write(SAVING.format(test=test, flag=flag)))
    assert module.forward(X[:1], X[:1]).shape == (1,)


def test_a_function_is_not_given_the_defaults_that_its_backward_omits(port, write):
    text = """
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, block=None):
            return scaled(x, block=block or 16)

        @staticmethod
        def backward(ctx, g):
            return scaled(g.contiguous(), 3.0)

    Doubled.apply(torch.randn(20))
    """
    module = port(write(KERNEL, text))
    assert (jax.grad(lambda x: module.forward(x).sum())(X) == 3).all()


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


def test_a_packages_init_can_be_skipped_and_its_modules_kept(port, write, tmp_path):
    (tmp_path / "fussy").mkdir()
    (tmp_path / "fussy/__init__.py").write_text("raise OSError('no driver')")
    (tmp_path / "fussy/sizes.py").write_text("SCALE = 3.0")
    uses = "from . import sizes, _C\ndef tripled(x):\n    return scaled(x, sizes.SCALE)\n"
    source = f"{write(KERNEL, uses, name='fussy/ops.py')}:tripled"
    with pytest.raises(FailureError, match=r"no driver. .* --skip-import fussy.__init__$"):
        port(source, "f32[20]")
    assert (port(source, "f32[20]", skip_imports=["fussy.__init__"]).tripled(X) == 3 * X).all()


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


def test_an_object_of_a_plain_class_becomes_a_dict(port, write):
    text = """
    class Options:
        def __init__(self):
            self.scale, self.tables = 3.0, [torch.randn(20)]

    class Linked:
        def __init__(self):
            self.next = self

    def layer(x, options):
        return scaled(x + options.tables[0], options.scale)

    def main(x, linked):
        layer(x, Options())

    main(torch.randn(20), Linked())
    """
    assert (port(write(KERNEL, text)).forward(X, {"scale": 0.5, "tables": [X]}) == X).all()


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


@pytest.mark.parametrize(
    ("seed", "given"),
    [
        ("torch.cuda.default_generators[0].get_state().view(torch.int64)[0]", [3, 0]),
        ("torch.cuda.get_rng_state().clone().view(torch.int64)[1]", [0, 3]),
        ("torch.initial_seed()", 3),
    ],
)
def test_a_seed_from_pytorchs_generator_is_no_constant(write, tmp_path, monkeypatch, seed, given):
    monkeypatch.setattr(CaseCollector, "collect", lambda collector, _: collector.own_calls())
    path = write(KERNEL, f"def seeded(x):\n    return scaled(x, int({seed}))\n")
    captured = run.capture(parse_source(f"{path}:seeded", ["f32[20]"]), str(tmp_path), 1)
    (name,) = (value.name for value in captured.cases[0].host_values if value.name[:7] == "random_")
    assert (harness.ported(trace(captured)).seeded(X, **{name: np.array(given)}) == 3 * X).all()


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


@pytest.mark.slow
def test_a_compiled_launcher_of_aten_overloads(port, write):
    text = """
    @torch.compile(fullgraph=True)
    def summed(x):
        return scaled(torch.ops.aten.sum.dim_IntList(torch.ops.aten.add.Tensor(x, x), [1]))

    summed(torch.randn(20, 3))
    """
    assert (port(write(KERNEL, text)).summed(X[:, None]) == 4 * X).all()


def test_a_librarys_own_object_stands_for_its_tensor(port, write):
    text = """
    class Buffer:
        def __init__(self, tensor):
            self.other, self.held, self.dtype = torch.ones(20), tensor, tensor.dtype

        def data_ptr(self):
            return self.held.data_ptr()

    def tail(x):
        out = torch.empty_like(x[4:])
        kernel[(1,)](Buffer(x[4:]), out=Buffer(out), n=len(out), scale=2.0, BLOCK=32)
        return out
    """
    assert (port(f"{write(KERNEL, text)}:tail", "f32[20]").tail(X) == 2 * X[4:]).all()
