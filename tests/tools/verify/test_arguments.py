"""A port must not ignore an argument, wherever it stands and whatever the example gives for it."""

import pytest

from tests.compiler.sampling import sampled
from tests.tools.verify.rig import VERDICTS, failure_of

SOURCE = VERDICTS / "many_arguments.py"
RIGHT = """
import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl


def forward(
    x, options, terms=(1, 2), bias=None, gate=None, gated=False, both=False, num_warps=None,
    cache=None, mask=None, dtype=None, twice=False, last=1.5, *, shift=0.0, scale=None, table=None,
):
    rows, n = x.shape
    a = options["gain"] * (1 if scale is None else scale) * (2 if twice else 1) * last
    b = shift + terms[0] - terms[1] * 0.25 + (0 if table is None else table["offset"])
    block = pl.next_power_of_2(n)

    def kernel(x_ref, bias_ref, gate_ref, out_ref):
        out_ref[...] = (x_ref[...] * a + b + bias_ref[...]) * gate_ref[pl.program_id(0)]

    row = pl.BlockSpec((None, block), lambda i: (i, 0))
    out = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((rows, block), x.dtype),
        grid=(rows,),
        in_specs=[row, pl.no_block_spec, pl.no_block_spec],
        out_specs=row,
        interpret=jax.default_backend() == "cpu",
    )(
        jnp.pad(x, ((0, 0), (0, block - n))),
        jnp.zeros(block) if bias is None else jnp.pad(bias, (0, block - n)),
        gate if gated else jnp.ones(rows),
    )[:, :n]
    return (out, x) if both else out
"""
START = "    rows, n = x.shape\n"
# What a wrong port does first, and the case that shows it.
IGNORED = {
    'options = {"gain": 0.5}': "argument1_gain",
    "terms = terms[0], 2": "argument2_1",
    "bias = None": "argument3",
    "gated = False": "argument4",
    "both = False": "argument6",
    "twice = False": "argument_twice",
    "last = 1.5": "argument_last",
    "shift = 0.0": "argument_shift",
    "scale = None": "argument_scale",
    "table = None": None,
}


@pytest.fixture
def ladder(rig):
    return rig.ladder(SOURCE, delivering=False)


def test_a_right_port_passes_although_it_ignores_what_changes_no_result(rig, ladder):
    report = ladder.verify(rig.write(RIGHT))
    assert {*IGNORED.values()} - {each.case for each in report.agreements} == {None}
    (gap,) = (note for note in report.notes if note.startswith("Not checked"))
    assert "`table` other than None" in gap


@pytest.mark.parametrize("fault", sampled(IGNORED, "bias = None", "shift = 0.0", "table = None"))
def test_a_port_that_ignores_an_argument_fails(rig, ladder, fault):
    failure = failure_of(ladder.numerics, rig.write(RIGHT, (START, f"{START}    {fault}\n")))
    assert failure.evidence.get("case") == IGNORED[fault]
    assert IGNORED[fault] or "`table`, and the port takes it and ignores it" in failure.message


@pytest.mark.slow
def test_a_port_may_lack_an_argument_or_refuse_it_and_the_verdict_says_so(rig, ladder):
    refusal = f"{START}    shift = 0.0\n    if bias is not None:\n        raise ValueError('no')\n"
    report = ladder.verify(rig.write(RIGHT, ("shift=0.0, ", ""), (START, refusal)))
    notes = "".join(note for note in report.notes if note.startswith("Not checked"))
    assert "the case argument_shift" in notes and "the case argument3" in notes


@pytest.mark.slow
def test_the_compilers_port_passes(rig):
    report = rig.ladder(SOURCE).verify(rig.write(rig.emit(SOURCE)))
    assert "argument_shift" in {each.case for each in report.agreements}
