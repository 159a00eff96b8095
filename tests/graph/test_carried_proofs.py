"""A module that runs the same programs as one that has passed takes over its proof."""

import ast
import hashlib
from types import SimpleNamespace

import pytest

from max_evol.compiler import build
from max_evol.compiler.emit.summary import write_summary
from max_evol.compiler.ir.program import Program
from max_evol.graph import proofs
from max_evol.tools.verify.records import Numerics
from tests.graph import world as scripted
from tests.tools.verify.rig import Rig, failure_of

SOURCE = "examples/rms_norm.py"


def test_a_note_names_the_same_code_in_the_new_module(tmp_path):
    def module(name, text):
        (tmp_path / name).write_text(text)
        digest = hashlib.sha256(text.encode()).hexdigest()
        return SimpleNamespace(path=tmp_path / name, sha256=digest)

    old, new = module("old", "a\nb\nc\nd\n"), module("new", "x\na\nb\ny\nz\nc\nd\n")
    proof = Numerics("checked", "cpu", old.sha256, (), (), ("Not at line 2, 4, in 3 cases.",))
    carried = proofs.carried_over(proof, old, new)
    assert (carried.sha256, carried.notes) == (new.sha256, ("Not at line 3, 7, in 3 cases.",))


@pytest.mark.parametrize(
    ("device", "said"),
    [("cpu", "has not been measured"), (scripted.GPU, "2.06 ms on NVIDIA H100, 0.73 times")],
)
def test_the_docstring_says_how_fast_the_port_is(world, monkeypatch, device, said):
    head = write_summary(Program("scale.py", None, (), "forward"), "Pallas", [], {})
    monkeypatch.setattr(build, "emit", lambda *args: f"{head}\n{world._emit(*args)}")
    world.device = device
    result = world.port(effort="none")
    code = world.module.read_bytes()
    assert said in " ".join(ast.get_docstring(ast.parse(code)).split())
    assert result.sha256 == hashlib.sha256(code).hexdigest()
    assert not result.timing or result.timing.sha256 == result.sha256


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("settled"))
    yield rig
    rig.close()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gpu", "gpu-triton", "tpu"])
def test_only_a_case_that_lowers_alike_is_settled(rig, target):
    text, ladder = rig.emit(SOURCE, target), rig.ladder(SOURCE, target)
    names = [case.name for case in (*rig.capture(SOURCE).cases, *rig.capture(SOURCE).extents)]
    first, moved = rig.write(text), rig.write(text, ("\nimport jax\n", "\n\n\nimport jax\n"))
    assert ladder.settle(first, moved, names)
    assert not ladder.settle(first, rig.write(text, ("+ eps", "+ 2 * eps")), names)
    if target == "gpu-triton":
        assert len({each.case for each in ladder.verify(moved).agreements}) == 2
        # It is wrong at the sizes that we invent alone.
        wrong = rig.write(text, ("+ eps", "+ (eps if width in (320, 5120) else 1.0)"))
        assert ladder.settle(first, wrong, names)
        assert failure_of(ladder.verify, wrong).kind == "mismatch"
