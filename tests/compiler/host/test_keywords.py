"""Sizes read from tensors, and random numbers, as keywords that a port takes."""

import textwrap

import jax
import numpy as np
import pytest

from max_evol.capture import data, run
from max_evol.capture.spec import parse_source
from max_evol.compiler.host.trace import trace
from max_evol.failure import FailureError
from tests.compiler.conftest import HEAD, TAIL
from tests.compiler.host import harness
from tests.compiler.simulated import assert_matches, simulate

KERNEL = """
import random
import numpy as np

@triton.jit
def kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * tl.load(y + i, i < n), i < n)

def product(x, y):
    out = torch.empty_like(y)
    kernel[(triton.cdiv(len(y), 16),)](x, y, out, len(y), 16)
    return out

def get_inputs():
    return [torch.randn(40), torch.randint(5, 20, (3,))]

def get_bench_inputs():
    return [torch.randn(4000), torch.tensor([7, 3000])]
"""
LONGEST = """
def run(x, lengths):
    longest = int(lengths.max().item())
    return product(x, torch.ones(longest, device=x.device).cumsum(0))
"""
PIECES = """
def run(x, lengths):
    return product(x, torch.cat([x[:n] for n in (lengths // 2).tolist()]))
"""
DROPOUT = """
class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        noise = torch.rand_like(x)
        ctx.kept = (noise > 0.5).float()
        return product(x, ctx.kept)

    @staticmethod
    def backward(ctx, grad):
        return product(grad.contiguous(), ctx.kept)

def run(x, lengths):
    return Dropout.apply(x)
"""
X = np.arange(1, 51, dtype=np.float32)


@pytest.fixture
def port(tmp_path, own_calls_only):
    """Port a launcher on its example alone, and check it there with the keywords on offer."""

    def port(launcher):
        (path := tmp_path / "case.py").write_text(HEAD + KERNEL + textwrap.dedent(launcher) + TAIL)
        captured = run.capture(parse_source(str(path), ()), str(tmp_path / "data"), 1)
        module = harness.ported(trace(captured))
        module.captured = captured.passing(module.text)
        case = module.captured.cases[0]
        arrays = data.load(case.inputs_file)
        named = {name: data.build(tree, arrays) for name, tree in case.kwargs.items()}
        got = module.forward(*(data.build(tree, arrays) for tree in case.args), **named)
        harness.assert_same(got, data.build(case.outputs, data.load(case.reference_file)))
        return module

    return port


def test_a_size_from_item_is_a_static_keyword(port):
    module = port(LONGEST)
    jitted = jax.jit(module.forward, static_argnames="static_longest")
    assert (jitted(X, np.array([2, 33]), static_longest=33) == X[:33] ** 2).all()
    assert module.captured.bench.kwargs["static_longest"].value == 3000
    assert "Pass `static_longest`" in module.text
    with pytest.raises(TypeError, match="static_longest"):
        module.forward(X, np.array([2, 33]))


@pytest.mark.parametrize(
    "owners",
    [
        "torch.arange(len(lengths), device=x.device).repeat_interleave(lengths)",
        "torch.repeat_interleave(lengths)",
    ],
)
def test_the_sum_of_a_repeats_counts_is_a_static_keyword(port, owners):
    module = port(f"""
    def run(x, lengths):
        owners = {owners}
        return product(x[owners], x[owners + 1])
    """)
    got = module.forward(X, np.array([2, 0, 1]), static_owners=3)
    assert got.tolist() == [2, 2, 12]
    assert module.captured.bench.kwargs["static_owners"].value == 3007
    assert "Pass `static_owners`, the sum of counts" in module.text
    jitted = jax.jit(module.forward, static_argnames="static_owners")
    with pytest.raises(jax.errors.JaxRuntimeError, match="static_owners must be 3"):
        jitted(X, np.array([2, 0, 1]), static_owners=4).block_until_ready()
    assert_matches(simulate, module, module.captured.cases[0])  # which lowers it for another host


def test_sizes_from_tolist_are_a_static_tuple(port):
    module = port(PIECES)
    got = module.forward(X, np.array([2, 6, 4]), static_lengths=(1, 3, 2))
    assert got.tolist() == [1, 2, 6, 12, 5, 12]
    assert [n.value for n in module.captured.bench.kwargs["static_lengths"].items] == [3, 1500]


@pytest.mark.parametrize(
    "line",
    [
        "y = x[: lengths[0]]",
        "y = x[: lengths[0].item() + lengths[1].item()]",
        "y = x * (2 if lengths.max().item() < 100 else 3)",
        "y = x[: max(lengths.tolist())]",
        "y = torch.cat([x[:n] for n in (lengths // 2).tolist()])",
        "y = x[: triton.next_power_of_2(int(lengths[1]))]",
    ],
)
def test_other_uses_of_such_an_integer(port, line):
    module = port(f"def run(x, lengths):\n    {line}\n    return product(x, y)\n")
    assert module.captured.cases[0].kwargs


def test_an_item_that_need_not_be_static_is_not_asked_for(port):
    module = port("def run(x, lengths):\n    return product(x, x * lengths.max().item())\n")
    assert not module.captured.cases[0].kwargs


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y = torch.cat([x[: n.item()] for n in lengths[:2]])", "size depends on a tensor's"),
        ("y = x * (2 if x.max().item() > 0 else 3)", "branch depends on a tensor's"),
        ("y = sum(torch.rand_like(x) for _ in range(2))", "cannot be reproduced in JAX"),
        ("y = torch.bernoulli(x.sigmoid())", "pass its result as an argument"),
        ("y = x + torch.normal(0, 1, x.shape, device=x.device)", "cannot be reproduced in JAX"),
        ("y = torch.nn.functional.dropout(x)", "cannot be reproduced in JAX"),
        ("y = x * sum(random.randint(1, 99) for _ in range(2))", "cannot be reproduced in JAX"),
        ("y = x * (torch.arange(40, device=x.device) * random.random())", "Python's or NumPy's"),
    ],
)
def test_what_no_keyword_can_replace_is_refused(port, line, message):
    with pytest.raises(FailureError, match=message):
        port(f"def run(x, lengths):\n    {line}\n    return product(x, y)\n")


@pytest.mark.parametrize(
    "write", ["n.clamp_(max=30)", "n.data.clamp_(max=30)", "kernel[(1,)](n, n * 0 + 1, n, 1, 16)"]
)
def test_two_reads_around_a_write_share_no_keyword(port, write):
    launcher = f"""
    def head(x, n):
        return x[: n.item()]

    def run(x, lengths):
        n = lengths[:1].clone()
        first = head(x, n)
        {write}
        return product(x, first), product(x, head(x, n))
    """
    with pytest.raises(FailureError, match="read once"):
        port(launcher)


@pytest.mark.parametrize(
    "draw",
    [
        "torch.randn(len(x), device=x.device)",
        "torch.randint(9, (1,), device=x.device).item()",
        "torch.empty_like(x).uniform_(1, 2)",
        "torch.randperm(len(x), device=x.device)",
        "random.randint(1, 9999)",
        "np.random.randint(9999)",
    ],
)
def test_random_numbers_are_an_array_that_the_port_takes(port, draw):
    module = port(f"def run(x, lengths):\n    return product(x, x + {draw})\n")
    (name,) = module.captured.cases[0].kwargs
    assert name.startswith("random_") and "specialised" not in module.text


def test_a_dropout_that_is_off_draws_nothing(port):
    launcher = "def run(x, n):\n    return product(x, torch.nn.functional.dropout(x, 0.5, False))\n"
    assert not port(launcher).captured.cases[0].kwargs


def test_both_passes_see_the_same_random_numbers(port):
    module, noise = port(DROPOUT), X / 50
    got = jax.grad(lambda x: module.forward(x, np.arange(3), random_noise=noise).sum())(X)
    assert (got == (noise > 0.5)).all()
    with pytest.raises(ValueError, match=r"random numbers .* wrong shape"):
        module.forward(X, np.arange(3), random_noise=noise[:7])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [LONGEST, PIECES, DROPOUT], ids=["size", "sizes", "random"])
def test_they_pass_the_ladder(workbench, launcher):
    assert "Pass `" in workbench.port(workbench.case_file(KERNEL + launcher), "gpu-triton")
