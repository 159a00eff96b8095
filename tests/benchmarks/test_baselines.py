"""A baseline that computed something else would make its column meaningless."""

import importlib
import runpy

import numpy as np
import pytest

from benchmarks.command import EXAMPLES, ROOT

NAMES = sorted(path.stem for path in (ROOT / "benchmarks" / "baselines").glob("[a-z]*.py"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", NAMES)
def test_a_baseline_computes_what_its_example_does(name):
    import jax.numpy as jnp
    import torch

    example = runpy.run_path(str(EXAMPLES / f"{name.removesuffix('_flex')}.py"))
    torch.manual_seed(0)
    inputs = [x.float() if x.is_floating_point() else x for x in example["get_inputs"]()]
    given = inputs if name.endswith("_flex") else [jnp.asarray(x.numpy()) for x in inputs]
    got = importlib.import_module(f"benchmarks.baselines.{name}").forward(*given)
    np.testing.assert_allclose(got, example["expected"](*inputs), rtol=1e-4, atol=1e-4)
