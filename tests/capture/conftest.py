import itertools
import textwrap

import pytest

HEADER = """import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""
_numbers = itertools.count()


@pytest.fixture
def write(tmp_path):
    """Writes a source file below the usual imports, and returns its path."""

    def write(*parts, name=None):
        path = tmp_path / (name or f"source{next(_numbers)}.py")
        path.write_text(HEADER + "".join(map(textwrap.dedent, parts)))
        return path

    return write


@pytest.fixture
def capture(tmp_path):
    from max_evol.capture import run, spec

    def capture(source, *inputs, bench=(), seed=1):
        folder = tmp_path / f"capture{next(_numbers)}"
        return run.capture(spec.parse_source(str(source), inputs, bench), str(folder), seed)

    return capture


@pytest.fixture
def refused(capture):
    """The failure with which a source is refused."""
    from max_evol.failure import FailureError

    def refused(*args, **kwargs):
        with pytest.raises(FailureError) as caught:
            capture(*args, **kwargs)
        return caught.value.failure

    return refused


@pytest.fixture
def port(tmp_path, own_calls_only):
    """Port a source on its own calls alone, and check that the port matches on each."""
    import jax

    from max_evol.capture import data, run
    from max_evol.capture.spec import parse_source
    from max_evol.compiler.host.trace import trace
    from tests.compiler.host import harness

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


@pytest.fixture(params=["evaluated", pytest.param("compiled", marks=pytest.mark.gpu)])
def launch(request, write):
    """Runs a kernel's body on named arguments, and returns them as the kernel left them.

    A test that passes both ways shows that the evaluator has compiled Triton's semantics.
    """
    from max_evol.capture import tensors
    from max_evol.capture.cuda_shim import has_gpu
    from max_evol.capture.launch import Launches, intercepted
    from max_evol.capture.load import load
    from max_evol.capture.records import Source

    compiled = request.param == "compiled"
    if compiled and not has_gpu():
        pytest.skip("needs a GPU")

    def launch(body, grid=(1,), helpers="", **arguments):
        body = textwrap.indent(textwrap.dedent(body), "    ")
        kernel = f"\n@triton.jit\ndef kernel({', '.join(arguments)}):\n{body}\n"
        path = write(helpers, kernel, "def go(grid, args):\n    kernel[grid](*args)\n")
        arguments = tensors.mapped(lambda tensor: tensors.laid_out(tensor, None), arguments)
        go = load(Source(str(path), "go")).call
        with intercepted(Launches(compiled=compiled)):
            go(grid, arguments.values())
        return tensors.mapped(lambda tensor: tensor.cpu(), arguments)

    return launch
