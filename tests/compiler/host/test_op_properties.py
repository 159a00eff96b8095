"""Every row of the table gives PyTorch's results and derivatives, at zeros and ties too."""

import math
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from max_evol.capture import tensors
from max_evol.capture.call import CallInputs
from max_evol.capture.cases import outline
from max_evol.capture.cuda_shim import on_device
from max_evol.capture.load import load
from max_evol.capture.records import Capture, Source
from max_evol.compiler.emit.module import ModuleWriter
from max_evol.compiler.host.ops.catalog import OPS
from max_evol.compiler.host.trace import trace
from max_evol.failure import FailureError
from tests.compiler.host.harness import imported, ported
from tests.compiler.host.op_calls import CALLS
from tests.compiler.sampling import sampled

TRACED, SHAPE = (4, 6), (3, 5)
COMPLEX = torch.arange(8) * (1 + 2j)
inf, UNPATCHED = math.inf, [F.logsigmoid]  # for the calls' texts
NUMPY_NAMES = {"dim=": "axis=", "keepdim=": "keepdims=", "input=": "x=", "other=": "x2="}

# Few values, so that zeros and ties are common.
FINITE = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -3.0, 0.1, 2.0**-30, 24.0]


def assigned(x, index, value):
    copy = x.clone()
    copy[index] = value
    return copy


def function_of(text):
    name = f"call_{abs(hash(text))}"
    exec(compile(f"def {name}(x, y, z, k, m, i, j): return {text}", __file__, "exec"), globals())
    return getattr(sys.modules[__name__], name)


def arguments(values):
    floats = arrays(float, SHAPE, elements=st.sampled_from(values))
    return st.tuples(
        *(floats, floats, floats),
        arrays(int, SHAPE, elements=st.integers(-3, 3)),
        arrays(int, SHAPE, elements=st.integers(1, 4)),
        arrays(int, 3, elements=st.integers(0, 2)),
        st.permutations(range(3)).map(np.array),
    )


def filled(shape, *floats):
    ones = np.ones(shape, int)
    return *(ones * value for value in floats), ones, ones, np.array([1, 1, 2]), np.arange(3)


def program_of(text, *, gradients):
    args = tuple(map(torch.tensor, filled(TRACED, 1.0, 1.0, 1.0)))
    case = outline("given", "given", 0, CallInputs(args, {}))[0]
    cases = (replace(case, gradient=gradients or None),)
    source = Source(__name__, function_of(text).__name__)
    return trace(Capture(source, "port", "", (), (), cases, case, "cpu", {}))


def port_of(text, *, gradients):
    program = program_of(text, gradients=gradients)
    writer = ModuleWriter(program, "JAX", {}, ("host",), needs_x64=True)
    return imported(writer.text({}, lambda launch: [])).forward


def leaves(result):
    nested = isinstance(result, list | tuple)
    return [leaf for item in result for leaf in leaves(item)] if nested else [result]


def weights(array):
    return np.cos(np.arange(math.prod(array.shape))).reshape(array.shape)


def in_pytorch(function, args):
    """The results, and the gradients of their weighted sum. None if PyTorch has no gradients."""
    given = [torch.tensor(arg, requires_grad=arg.dtype == float) for arg in args]
    with on_device(), warnings.catch_warnings(action="ignore"):
        results = leaves(function(*given))
    learned = [result for result in results if getattr(result, "requires_grad", False)]
    loss = sum((result * torch.tensor(weights(result))).sum() for result in learned)
    results = [tensors.to_numpy(r.detach()) if torch.is_tensor(r) else r for r in results]
    try:
        found = torch.autograd.grad(
            loss + 0 * given[0][:0].sum(), given[:3], materialize_grads=True
        )
    except RuntimeError as error:
        assert "not implemented" in str(error)
        return results, None
    return results, [gradient.numpy() for gradient in found]


def with_gradients(port):
    def loss(*args):
        results = leaves(port(*args))
        floats = [r for r in results if getattr(r, "dtype", None) in ("float32", "float64")]
        return sum(((result * weights(result)).sum() for result in floats), 0.0), results

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))


def assert_results(got, want):
    for mine, theirs in zip(got, want, strict=True):
        if isinstance(theirs, np.ndarray):
            assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        tolerance = 1e-5 if mine.dtype == "float32" else 1e-9
        np.testing.assert_allclose(*(np.array(v, float) for v in (mine, theirs)), *[tolerance] * 2)


def test_no_row_is_left_out():
    assert {name for name, _ in CALLS} == OPS.keys() - {"record_stream"}  # it needs a GPU


QUICK = [
    ("abs", "torch.abs(input=x)"),
    ("clamp", "x.clamp(y, z)"),
    ("embedding", "F.embedding(i, x, 1)"),
    ("item", "x * y[0, 0].item()"),
    ("max", "x.max(1)"),
    ("norm", "x.norm(p=2, dim=1)"),
    ("pow", "x.pow(exponent=y)"),
    ("relu", "F.relu(x)"),
    ("sign", "torch.sign(input=x)"),
    ("std", "torch.std(x, 1)"),
]


@pytest.mark.parametrize("call", sampled(CALLS, *QUICK), ids=": ".join)
def test_results_and_derivatives_are_pytorchs(call):
    name, text = call
    function = function_of(text)
    with mock.patch.dict(OPS, {name: mock.create_autospec(OPS[name], side_effect=OPS[name])}):
        differentiable = with_gradients(port_of(text, gradients=True))
        assert OPS[name].called
    forward_only = jax.jit(port_of(text, gradients=False))

    @settings(
        max_examples=25,
        derandomize=True,
        phases=[Phase.explicit, Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(arguments(FINITE) | arguments([*FINITE, inf, -inf, math.nan]))
    @example(filled(SHAPE, 0.0, 0.0, 0.0))
    @example(filled(SHAPE, 0.1, 0.1, 1.0))
    @example(filled(SHAPE, math.nan, 1.0, 1.0))
    def check(args):
        if name.endswith("_mean") and np.isinf(args[0]).any():
            return  # PyTorch's running mean is infinite or NaN, by the order of the elements
        if name.startswith("conv") and not np.isfinite(args[:3]).all():
            return  # whether padding is multiplied or skipped depends on the library
        want, want_gradients = in_pytorch(function, args)
        with jax.enable_x64(True):
            gradients, got = differentiable(*args)
            assert_results(leaves(forward_only(*args)), want)
        assert_results(got, want)
        if name.startswith("std") and 0 < want[0].min() < 1e-15:
            return  # of equal elements: PyTorch differentiates its own rounding error
        if want_gradients and all(np.isfinite(np.array(a, float)).all() for a in (*args, *want)):
            for mine, theirs in zip(gradients, want_gradients, strict=True):
                defined = np.isfinite(theirs)
                np.testing.assert_allclose(np.asarray(mine)[defined], theirs[defined], 1e-5, 1e-6)

    check()


def numpy_spellings():
    for name, text in CALLS:
        spelled = text
        for own, other in NUMPY_NAMES.items():
            spelled = spelled.replace(f"({own}", f"({other}").replace(f" {own}", f" {other}")
        if spelled != text:
            yield name, text, spelled


SPELLINGS = list(numpy_spellings())


@pytest.mark.parametrize(
    "call", sampled(SPELLINGS, *SPELLINGS[::12]), ids=lambda call: f"{call[0]}: {call[2]}"
)
def test_numpys_names_for_arguments_give_the_same_port(call):
    _, text, spelled = call
    try:
        in_pytorch(function_of(spelled), filled(SHAPE, 1.0, 1.0, 1.0))
    except TypeError:
        pytest.skip("PyTorch does not take this spelling")
    first, second = (program_of(each, gradients=False).functions[-1] for each in (text, spelled))
    assert first.body == second.body


DECOMPOSED = [
    *(f"F.{name}(x)" for name in ("mish", "elu", "selu", "celu", "relu6", "hardswish")),
    *(f"F.{name}(x)" for name in ("hardsigmoid", "hardtanh", "tanhshrink", "softshrink")),
    "F.elu(x * 1, 0.5, inplace=True)",
    "F.softmin(x, dim=1)",
    "F.glu(x[:, :4])",
    "F.threshold(x, 0.5, 2.0)",
    "x.clone().addcdiv_(y, z, value=2)",
    "torch.hstack([x, y])",
    "torch.vstack([x, y])",
    "torch.atleast_3d(x)",
    "torch.logit(x, 0.01)",
    "torch.deg2rad(input=x)",
    "torch.fliplr(x)",
    "torch.frac(x)",
    "torch.isclose(x, y)",
    "torch.special.expit(x)",
    "torch.rsub(x, y)",
    "torch.heaviside(x, y)",
    "torch.addr(x, y[:, 0], z[0])",
    "F.scaled_dot_product_attention(x[None], y[None], z[None], is_causal=True)",
    "F.scaled_dot_product_attention(x, y, z, x @ y.T > 1, scale=0.3)",
    "F.cosine_similarity(x, y)",
]


@pytest.mark.parametrize("text", sampled(DECOMPOSED, "F.mish(x)", DECOMPOSED[-3]))
def test_an_operation_without_a_row_takes_pytorchs_definition(text):
    port, random = jax.jit(port_of(text, gradients=False)), np.random.default_rng(0)
    args = (*random.choice(FINITE, (3, *SHAPE)), *filled(SHAPE))
    with jax.enable_x64(True):
        assert_results(leaves(port(*args)), in_pytorch(function_of(text), args)[0])


COMPOSITE = [
    "F.cross_entropy(x[:3], i)",
    "F.cross_entropy(x[:3], i, ignore_index=1, label_smoothing=0.1, reduction='none')",
    "F.interpolate(x[None], scale_factor=2)",
    "F.interpolate(x[None, None], (len(i) + 4, x.shape[1] - 2), mode='bilinear')",
    "F.interpolate(x[None], 9, mode='linear', align_corners=True)",
    "F.adaptive_avg_pool2d(x[None, None], 1)",
    "torch.hstack([x, y])",
]


@pytest.mark.parametrize("text", sampled(COMPOSITE, *COMPOSITE[1:4:2]))
def test_a_smooth_definition_has_pytorchs_gradients_at_other_sizes(text):
    args = (*np.random.default_rng(0).choice(FINITE, (3, *SHAPE)), *filled(SHAPE))
    results, gradients = in_pytorch(function_of(text), args)
    with jax.enable_x64(True):
        got = with_gradients(port_of(text, gradients=True))(*args)
    assert_results(got[1], results)
    np.testing.assert_allclose(got[0], gradients, 1e-6, 1e-9)


def doubled_real_parts(x):
    numbers = COMPLEX[:3] * x[0, :3].float()
    torch.view_as_real(numbers)[:, 0] *= 2
    return torch.view_as_real(numbers * 1j)


def test_a_write_through_view_as_real_reaches_the_complex_tensor():
    text, args = "doubled_real_parts(x)", filled(SHAPE, 1.5, 1.0, 1.0)
    with jax.enable_x64(True):
        got = port_of(text, gradients=False)(*args)
    assert_results([got], in_pytorch(function_of(text), args)[0])


def test_a_tiny_divisor_has_finite_derivatives_in_float32():
    text = "x.float() / y.float()"
    args = filled(SHAPE, 1e-30, 1e-25, 0.0)
    with jax.enable_x64(True):
        gradients, _ = with_gradients(port_of(text, gradients=True))(*args)
    np.testing.assert_allclose(gradients, in_pytorch(function_of(text), args)[1], 1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x.round(decimals=1)", "this form of `round`"),
        ("x.type(torch.FloatTensor)", "only with a dtype"),
        ("x.norm('nuc')", "Frobenius"),
        ("torch.lgamma(x)", "`lgamma` is not supported"),
        ("F.max_pool2d(x[None], 2)", "`max_pool2d` is not supported.*PyTorch has no definition"),
        ("F.scaled_dot_product_attention(x, y, z, dropout_p=0.5)", "not supported"),
        ("F.embedding(i, x, max_norm=1)", "max_norm"),
        ("F.pad(x, (-1, 1), mode='reflect')", "crops"),
        ("x.scatter(0, m, 2, reduce='add')", "this form of `scatter`"),
    ],
)
def test_an_argument_that_is_not_honoured_is_refused(text, message):
    with pytest.raises(FailureError, match=message):
        program_of(text, gradients=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("F.embedding(i, x, None, None, 2.0, True)", "scale_grad_by_freq"),
        ("x.scatter_reduce(0, m, y, 'prod')", "scatter_reduce"),
        ("F.hardtanh(x)", "hardtanh"),
        ("F.cosine_similarity(x, y)", "at ties"),
        ("x.requires_grad_(False) * y", "requires_grad_"),
    ],
)
def test_a_derivative_that_jax_lacks_leaves_a_port_without_gradients(text, message):
    assert any(message in note for note in program_of(text, gradients=True).notes)


def test_gradients_through_a_kernel_are_pytorchs_on_a_row_of_zeros():
    source = Source(str(Path(__file__).parents[2] / "kernels/gradients/host_gradients.py"))
    module = load(source).module
    (x,) = module.probes()["a row of zeros"]
    case = outline("given", "given", 0, CallInputs((x,), {}))[0]
    cases = (replace(case, gradient=True),)
    port = ported(trace(Capture(source, "port", "", (), (), cases, case, "cpu", {})))
    got = jax.jit(jax.grad(lambda x: sum(y.sum() for y in port.forward(x))))(x.numpy())
    sum(y.sum() for y in module.expected(x.requires_grad_())).backward()
    np.testing.assert_allclose(got, x.grad, 1e-4, 1e-5)
