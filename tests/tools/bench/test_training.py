"""A port's training step is timed on the cotangents that the source's gets."""

from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np

from max_evol.capture.records import Array, Case, Gradient
from max_evol.tools.bench import training
from max_evol.tools.verify.port import Port


def test_a_loss_is_pulled_back_from_1_and_not_from_itself():
    x, loss = Array("arg0", (3,), "float32"), Array("out", (), "float32")
    bench = Case("bench", "bench", 0, (x,), {}, loss, None, None)
    gradient = Gradient(inputs=("arg0",), result=loss, cotangents={"out": replace(loss, key="dy")})
    capture = SimpleNamespace(bench=bench, cases=[replace(bench, gradient=gradient)])
    case = training.training_case(capture)
    arrays = {"arg0": jnp.arange(3.0)} | training.cotangents(case)
    slope, value = Port(lambda x: (5 * x).sum(), False).outputs(case, arrays).values()
    assert value == 15
    np.testing.assert_array_equal(slope, [5, 5, 5])
