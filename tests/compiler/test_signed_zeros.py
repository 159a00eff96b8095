"""The helpers that round keep the sign of a zero, as libdevice does."""

import jax
import numpy as np
import pytest

from max_evol.compiler.emit.runtime import arithmetic

X = np.array([-0.0, 0.0, -0.3, 0.3, -0.5, 0.5, -1.5, 2.5, -np.inf], np.float32)
AWAY = [-0.0, 0.0, -0.0, 0.0, -1, 1, -2, 3, -np.inf]


@pytest.mark.parametrize(("name", "want"), [("_rint", np.rint(X)), ("_round", np.float32(AWAY))])
def test_a_rounded_zero_has_its_operands_sign(name, want):
    got = np.asarray(jax.jit(getattr(arithmetic, name))(X))
    np.testing.assert_array_equal(got.view("u4"), want.view("u4"))
