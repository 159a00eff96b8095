"""Looks for a mutant that passes the ladder although some input tells it from the original.

`python -m tests.tools.verify.hunt TARGET SAMPLE [SOURCE ...]` prints how they ended.
"""

import argparse
import contextlib
import importlib.util
import itertools
import math
import tempfile
import time
from collections import Counter
from pathlib import Path

from max_evol.capture.records import Case
from max_evol.failure import FailureError
from max_evol.tools.verify import outputs
from max_evol.tools.verify.ladder import LadderTimeouts
from tests.tools.verify.mutants import mutants
from tests.tools.verify.rig import ROOT, Rig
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


def unguarded_ports(rig, source, target, text):
    """The ports of the source less one guard each, where the compiler makes another one of it."""
    seen = {text}
    for mutant in without_a_guard((ROOT / source).read_text()):
        try:
            code = rig.emit(source, target, mutant.text)
        except FailureError:
            continue
        if code not in seen:
            seen.add(code)
            yield mutant._replace(text=code)


def hunt(rig, source, target, sample, start=0, deadline=math.inf):
    """How the mutants ended, and the description of each that passed although it is wrong.

    They are `sample` faults in the text of the source's port from number `start` on, and with the
    first of those the source less each guard.
    """
    began, text = time.monotonic(), rig.emit(source, target)
    ladder = rig.ladder(source, target, patience=PATIENCE)
    # Else every mutant would be caught for nothing.
    _verify(ladder, rig.write(text), target)
    assert not _screened(rig, source, ladder, rig.write(text))
    planted = list(itertools.islice(mutants(text), start, start + sample))
    endings, missed = Counter(), []
    for mutant in (*(() if start else unguarded_ports(rig, source, target, text)), *planted):
        if time.monotonic() > deadline:
            break
        ending, found = _ending(rig, source, target, text, mutant)
        if ending in ("missed", "harmless"):
            print(f"{ending}: {source}, {mutant.description}", found, flush=True)
        missed += [f"{source}, {mutant.description} ({found})"] * (ending == "missed")
        endings["planted" if mutant in planted else "unguarded", ending] += 1
    print(source, dict(endings), f"{time.monotonic() - began:.0f} s", flush=True)
    return endings, missed


def _ending(rig, source, target, text, mutant):
    """How a mutant ends, and the input that shows a miss. Few need the whole ladder."""
    ladder, candidate = rig.ladder(source, target, patience=PATIENCE), rig.write(mutant.text)
    found = "the search did not end"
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
    return "missed", found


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


def hunt_all(rig, sources, target, sample, start=0, deadline=math.inf):
    """The same for each of the sources that the target supports."""
    endings, missed = Counter(), []
    for source in itertools.takewhile(lambda _: time.monotonic() < deadline, sources):
        try:
            rig.emit(source, target)
        except FailureError as error:
            assert error.failure.kind == "unsupported"
            continue
        counts, more = hunt(rig, source, target, sample, start, deadline)
        endings, missed = endings + counts, missed + more
    return endings, missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("sample", type=int)
    parser.add_argument("sources", nargs="*", default=GUARDED)
    parser.add_argument("--start", type=int, default=0, help="go on after this many faults")
    parser.add_argument("--seconds", type=float, default=math.inf, help="then no mutant is begun")
    given = parser.parse_args()
    deadline = time.monotonic() + given.seconds
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder))
        try:
            endings, missed = hunt_all(
                rig, given.sources, given.target, given.sample, given.start, deadline
            )
        finally:
            rig.close()
    for (origin, ending), count in sorted(endings.items()):
        print(f"{origin:10} {ending:17} {count}")
    raise SystemExit(bool(missed))
