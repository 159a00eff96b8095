"""What a launcher takes: arguments by name, objects, seeds, and arrays that it may write."""

import numpy as np
import pytest
import torch

from max_evol.capture import run
from max_evol.capture.call import CallInputs, call
from max_evol.capture.forward_cases import CaseCollector
from max_evol.capture.launch import Launches
from max_evol.capture.load import load
from max_evol.capture.records import Source
from max_evol.capture.spec import parse_source
from max_evol.compiler.host.trace import trace
from max_evol.failure import FailureError
from tests.capture.forms import KERNEL, X
from tests.compiler.host import harness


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


@pytest.mark.parametrize(
    ("seed", "given"),
    [
        ("torch.cuda.default_generators[0].get_state().view(torch.int64)[0]", [3, 0]),
        ("torch.cuda.get_rng_state().clone().view(torch.int64)[1]", [0, 3]),
        ("torch.initial_seed()", 3),
        ("randint(0, 99)", 3),
    ],
)
def test_a_seed_from_a_generator_is_no_constant(write, tmp_path, monkeypatch, seed, given):
    monkeypatch.setattr(CaseCollector, "collect", lambda collector, _: collector.own_calls())
    path = write(
        KERNEL, f"from random import randint\ndef seeded(x):\n    return scaled(x, int({seed}))\n"
    )
    captured = run.capture(parse_source(f"{path}:seeded", ["f32[20]"]), str(tmp_path), 1)
    (name,) = (value.name for value in captured.cases[0].host_values if value.name[:7] == "random_")
    assert (harness.ported(trace(captured)).seeded(X, **{name: np.array(given)}) == 3 * X).all()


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
