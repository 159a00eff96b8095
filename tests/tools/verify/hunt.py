"""Looks for a mutant that passes the ladder although some input tells it from the original.

`python -m tests.tools.verify.hunt_all` runs it on many sources, and counts how the mutants ended.
"""

import contextlib
import importlib.util
import itertools
import math
import time
from typing import NamedTuple

from max_evol.capture.records import Case
from max_evol.failure import FailureError
from max_evol.tools.verify import outputs
from max_evol.tools.verify.ladder import LadderTimeouts
from tests.tools.verify.mutants import mutants
from tests.tools.verify.rig import ROOT
from tests.tools.verify.screen import UNTRACEABLE
from tests.tools.verify.source_mutants import without_a_guard

GUARDED = [
    *(f"tests/kernels/guards/{name}.py" for name in ("bag_mean", "fake_quant", "mean_loss")),
    "tests/kernels/guards/hidden_guards.py",
    *(f"tests/kernels/verdicts/{name}.py" for name in ("cross_entropy", "logsumexp")),
    "tests/kernels/verdicts/rms_backward.py",
    "tests/kernels/gradients/scaled_norm.py",
]
SOURCES = [
    *GUARDED,
    *sorted(f"examples/{path.name}" for path in (ROOT / "examples").glob("*.py")),
    "tests/kernels/verdicts/matmul.py",
    *(
        f"tests/kernels/traps/{name}.py"
        for name in ("atomic_histogram", "early_return", "inplace_update", "neg_div_mod")
    ),
    *(f"tests/kernels/traps/{name}.py" for name in ("partial_store", "varlen_loop")),
]
# Faults for each source in the whole test. The checks of Mosaic's two back ends are slower.
SAMPLES = {"gpu-triton": 50, "gpu": 16, "tpu": 10}
STEP = {"step": "numerics"}
PATIENCE = LadderTimeouts(simulating=45)  # some mutants loop for ever


def change(rig, source, text, mutant):
    """An input that the source accepts, and on which the mutant's result is another, if any."""
    unseen = rig.capture(source, seed=2)
    cases = [*unseen.cases, *unseen.extents]
    arguments = text, mutant.text, mutant.numbers, cases, str(rig.informed.scratch)
    search = "tests.tools.verify.oracle:search"
    found = rig.informed.call(search, list[Case], *arguments, **STEP)
    valid = "tests.tools.verify.valid_inputs:first_valid"
    return rig.source.call(valid, str, unseen.source, unseen.cases[0], found, **STEP)


def unguarded_ports(rig, source, target, text, done):
    """The ports of the source less one guard each, where the compiler makes another one of it."""
    seen = {text}
    for mutant in without_a_guard((ROOT / source).read_text()):
        if mutant.description in done:
            continue
        try:
            code = rig.emit(source, target, mutant.text)
        except FailureError:
            continue
        if code not in seen:
            seen.add(code)
            yield mutant._replace(text=code)


class Ending(NamedTuple):
    """What became of one mutant."""

    target: str
    source: str
    origin: str  # "planted" or "unguarded"
    mutant: str
    ending: str  # `UNTRACEABLE`, "forward", "backward", "harmless", "undecided" or "missed"
    shown_by: str = ""  # the input on which a missed one is wrong


def hunt(rig, source, target, sample, done=(), deadline=math.inf):
    """Yields the `Ending` of the source less each guard, and of `sample` faults in its port.

    It skips those whose descriptions are in `done`, and a source that the target refuses.
    """
    try:
        text = rig.emit(source, target)
    except FailureError as error:
        assert error.failure.kind == "unsupported"
        return
    ladder = rig.ladder(source, target, patience=PATIENCE)
    # Else every mutant would be caught for nothing.
    _verify(ladder, rig.write(text), target)
    assert not _screened(rig, source, ladder, rig.write(text))
    planted = (m for m in itertools.islice(mutants(text), sample) if m.description not in done)
    unguarded = unguarded_ports(rig, source, target, text, done)
    for origin, group in (("unguarded", unguarded), ("planted", planted)):
        for mutant in group:
            if time.monotonic() > deadline:
                raise TimeoutError
            ended = _ending(rig, source, target, text, mutant)
            yield Ending(target, source, origin, mutant.description, *ended)


def _ending(rig, source, target, text, mutant):
    """How a mutant ends, and the input that shows a miss. Few need the whole ladder."""
    ladder, candidate = rig.ladder(source, target, patience=PATIENCE), rig.write(mutant.text)
    found = ""
    with contextlib.suppress(FailureError):  # it may hang or crash, which the ladder will find too
        if case := _screened(rig, source, ladder, candidate):
            return case if case == UNTRACEABLE else _pass_of(case), ""
        if not (found := change(rig, source, text, mutant)):
            return "harmless", ""
    try:
        _verify(ladder, candidate, target)
    except FailureError as error:
        failure = error.failure
        assert failure.kind != "unavailable", failure
        before = failure.step != "numerics"
        return UNTRACEABLE if before else _pass_of(failure.evidence.get("case", "")), ""
    return "missed" if found else "undecided", found  # the search may run out of time


def _screened(rig, source, ladder, candidate):
    capture = outputs.claimed_by(rig.capture(source), candidate.read("numerics"))
    arguments = ladder.job(candidate), capture, PATIENCE.simulating
    rig.informed.refresh()
    screen = "tests.tools.verify.screen:first_failure"
    return rig.informed.call(screen, str, *arguments, timeout=2 * PATIENCE.simulating, **STEP)


def _verify(ladder, candidate, target):
    """Run the ladder. Without the TPU's compiler, that is all of it but the step `compile`."""
    compiles = target != "tpu" or importlib.util.find_spec("libtpu")
    steps = [ladder.syntax, ladder.lint, ladder.compile, ladder.shapes, ladder.numerics]
    for step in steps:
        if compiles or step != ladder.compile:
            step(candidate)


def _pass_of(case):
    return "backward" if case.startswith("gradient_") else "forward"
