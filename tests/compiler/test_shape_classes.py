"""One module from the ports for several benchmark sizes."""

import jax.numpy as jnp
import pytest

from max_evol.compiler.emit.shape_classes import ShapeClass, are_alike, join_shape_classes
from max_evol.compiler.ir.program import launches
from max_evol.compiler.refusals import RefusedError
from tests.compiler.host import harness

NORM = "tests/kernels/gradients/rms_train.py"
PORT = '''"""Ported from scale.py.
- It scales.
- {note}
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Config:
    BLOCK: int = {block}
    {field}


def kernel():
    return {kernel!r}


def scale(x, *, config=None):
    config = config or Config()
    if len(x) % config.BLOCK:
        raise ValueError(f"it needs whole blocks of {{config.BLOCK}}")
    return kernel(), config.BLOCK


forward = scale
'''


def port(name, rows, block, kernel="plain", field="", note="It is fast."):
    text = PORT.format(block=block, kernel=kernel, field=field, note=note)
    return ShapeClass(name, ((rows, 8),), text)


CLASSES = [
    port("long", 4096, 64),
    port("one token", 2, 2, "split", "shares: int = 4", "It is split."),
    port("medium", 128, 16),
]


@pytest.fixture(scope="module")
def joined():
    return harness.imported(join_shape_classes(CLASSES))


@pytest.mark.parametrize(
    ("rows", "ran"),
    [(8192, ("plain", 64)), (256, ("plain", 16)), (4, ("split", 2)), (4098, ("split", 2))],
)
def test_a_call_runs_the_nearest_port_that_takes_it(joined, rows, ran):
    x = jnp.zeros((rows, 8))
    assert joined.forward(x) == joined.scale(x=x) == ran


def test_a_call_that_none_takes_gets_the_nearest_ones_error(joined):
    with pytest.raises(ValueError, match="blocks of 16"):
        joined.forward(jnp.zeros((129, 8)))


def test_a_given_config_goes_to_the_nearest_port(joined):
    assert joined.Config().shares == 4
    assert joined.forward(jnp.zeros((3, 8)), config=joined.Config(BLOCK=1)) == ("split", 1)


def test_what_is_alike_is_written_and_said_once(joined):
    assert [name for name in vars(joined) if "kernel" in name] == [
        "kernel_long",
        "kernel_one_token",
    ]
    assert joined.__doc__.count("It scales.") == 1
    assert "- For `one token`: It is split." in joined.__doc__


def test_ports_that_differ_only_in_their_docstrings_are_alike():
    assert are_alike([CLASSES[0], port("other", 8, 64, note="It is slow.")])
    assert not are_alike([CLASSES[0], CLASSES[2]])


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("forward =", "REQUIRES_X64 = True\nforward =", "enable_x64"),
        ("class Config", "class Tiles", "no `Config`"),
        (", *, config=None", "", "does not take a `config`"),
    ],
)
def test_ports_that_cannot_share_a_module(old, new, why):
    other = ShapeClass("other", ((8, 8),), CLASSES[0].text.replace(old, new))
    with pytest.raises(RefusedError, match=why):
        join_shape_classes([CLASSES[0], other])


@pytest.mark.slow
@pytest.mark.parametrize("nearest", [0, 1])
def test_each_of_two_real_ports_passes_the_ladder_in_their_module(workbench, nearest):
    prefix = launches(workbench.program(NORM))[0].prefix
    texts = workbench.text(NORM, "gpu"), workbench.text(NORM, "gpu", **{f"{prefix}warps": 8})
    classes = [
        ShapeClass(f"size{at}", () if at == nearest else ((1 << 20, 1),), text)
        for at, text in enumerate(texts)
    ]
    assert not are_alike(classes)
    report = workbench.ladder(NORM, "gpu").verify(workbench.write(join_shape_classes(classes)))
    assert any("gradient" in each.case for each in report.agreements)
