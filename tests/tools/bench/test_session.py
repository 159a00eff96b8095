"""Bench around SIMULATED workers, whose times are made up."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from max_evol.capture.records import Capture, Case, Source
from max_evol.failure import Failure, FailureError
from max_evol.tools.bench.records import CallProfile, Card, SourceFacts
from max_evol.tools.bench.session import Bench, BenchTimeouts, Entry

CARD = Card("simulated", "0", l2_bytes=10**6, shared_memory=1, driver="0")
CEILINGS = {"bandwidth": 1e12, "bfloat16": 1e14}
SPILLS = {"3.0": 900, "3.1": 1500, "3.2": 2000}


def work(flops=0, size=0, exact=True):
    return SimpleNamespace(flops={"bfloat16": flops}, bytes=size, exact=exact)


class Worker:
    """A module's name is its time in milliseconds, or the way in which it fails."""

    def __init__(self, source_ms=2.0):
        self.pid, self.calls, self.source_ms = 1, [], source_ms

    def call(self, target, result, *args, step, timeout=None):
        function = target.rpartition(".")[2]
        self.calls.append((function, *args))
        if function == "port_worker:time_round":
            if args[0].path == "crash":
                self.pid += 1
                raise FailureError(Failure(step, "crash", "simulated"))
            return [float(args[0].path)] * args[1]
        if function == "source_worker:time_round":
            if self.source_ms is None:
                raise FailureError(Failure(step, "crash", "simulated"))
            return [self.source_ms] * args[2]
        if function == "port_worker:prepare":
            return {"kernel": SPILLS.get(args[0].path, 0)}
        if function == "port_worker:profile":
            return CallProfile({"kernel": float(args[0].path)}, 0)
        if function == "ceilings:measure":
            return CEILINGS[args[0]]
        return {"driver:card": CARD, "source_worker:autotune": SourceFacts((), {})}.get(function)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def make(worker=None, inputs="inputs.npz"):
        worker = worker or Worker()
        case = Case("bench", "bench", 0, (), {}, None, inputs, "answers.npz")
        capture = Capture(Source("k.py"), "k", "", ("k",), (), (case,), case, CARD.name, {})
        return Bench(capture, SimpleNamespace(worker=worker), worker, tmp_path)

    return make


def kind_of(bench, path, counted):
    (result,) = bench.compare([Entry(Path(path), "hash", counted)])
    return result.kind if isinstance(result, Failure) else "timed"


@pytest.mark.parametrize(
    ("counted", "bound"), [(work(8 * 10**10, 10**6), "compute"), (work(1, 8 * 10**8), "memory")]
)
def test_a_measurement_has_its_ratio_and_its_roofline(bench, counted, bound):
    found = bench().measure(Path("1.0"), counted, sha256="hash")
    assert (found.sha256, found.device, found.speedup) == ("hash", "simulated", 2.0)
    assert (found.roofline.bound, found.roofline.share) == (bound, pytest.approx(0.8))


@pytest.mark.parametrize(
    ("ms", "counted", "kind"),
    [
        ("0.5", work(10**11), "too_fast"),
        ("0.5", work(size=10**9), "too_fast"),
        ("0.9", work(10**11), "timed"),  # a ceiling is a library's speed, which can be beaten
        ("0.5", work(10**11, exact=False), "timed"),
        ("1.9", work(10**13), "timed"),  # the source beats this floor too, so the count is wrong
        ("0.0", None, "too_fast"),
        ("nan", None, "too_fast"),
    ],
)
def test_a_time_below_the_roofline_is_an_error(bench, ms, counted, kind):
    assert kind_of(bench(), ms, counted) == kind


def test_a_crash_costs_only_its_own_candidate(bench):
    worker = Worker()
    entries = [Entry(Path(name), name, None) for name in ("1.0", "crash", "4.0")]
    first, crashed, last = bench(worker).compare(entries)
    assert (first.speedup, crashed.kind, last.speedup) == (2.0, "crash", 0.5)
    prepared = [call[1].path for call in worker.calls if call[0] == "port_worker:prepare"]
    assert prepared.count("1.0") == 2  # again in the new worker, and not inside a timed round


@pytest.mark.parametrize(
    ("first", "later", "drops", "is_timed"),
    [("1.0", "3.0", True, True), ("1.0", "3.1", True, False), ("1.0", "3.1", False, True),
     ("3.0", "3.1", True, True), ("3.0", "3.2", True, False)],
)  # fmt: skip
def test_a_search_drops_what_spills_far_more_than_the_first(bench, first, later, drops, is_timed):
    timer, patience = bench(), BenchTimeouts(drops_spills=drops)
    assert kind_of(timer, first, None) == "timed"
    (result,) = timer.compare([Entry(Path(later), "hash", None)], patience=patience)
    assert getattr(result, "kind", "timed") == ("timed" if is_timed else "on_chip_memory")


def test_a_candidate_is_not_told_where_the_answers_are(bench):
    worker = Worker()
    kind_of(bench(worker), "1.0", None)
    assert "answers" not in str([call for call in worker.calls if call[0].startswith("port")])


def test_ceilings_are_measured_once_and_again_if_their_file_is_damaged(bench, tmp_path):
    def measured():
        worker = Worker()
        kind_of(bench(worker), "1.0", work(1, 1))
        return sum(call[0] == "ceilings:measure" for call in worker.calls)

    assert (measured(), measured()) == (2, 0)
    next(tmp_path.glob("ceilings-*")).write_text("{")
    assert measured() == 2


def test_a_ceiling_from_a_busy_card_does_not_reject_a_fast_port(bench, monkeypatch):
    counted = work(5 * 10**10)
    with monkeypatch.context() as busy:
        busy.setitem(CEILINGS, "bfloat16", 3e13)
        assert kind_of(bench(), "1.9", counted) == "timed"
    assert kind_of(bench(), "0.6", counted) == "timed"


@pytest.mark.parametrize("arguments", [{"inputs": None}, {"worker": Worker(source_ms=None)}])
def test_without_a_timed_source_the_candidate_is_not_blamed(bench, arguments):
    with pytest.raises(FailureError) as caught:
        kind_of(bench(**arguments), "1.0", None)
    assert caught.value.failure.kind == "unavailable"


@pytest.mark.parametrize(("ms", "calls"), [(1, [1, 8, 8, 8]), (10, [1, 3, 3, 3]), (500, [1, 1])])
def test_a_slow_candidate_keeps_the_card_for_fewer_calls(bench, ms, calls):
    own = Worker()
    times = bench().kernel_times(Path(str(ms)), sha256="", training=False, worker=own)
    assert times == {"kernel": ms}
    assert [call[2] for call in own.calls if call[0] == "port_worker:profile"] == calls


def test_both_sides_of_a_profile_run_the_training_step(bench, monkeypatch):
    step = Case("training", "bench", 0, (), {}, None, "inputs.npz", None)
    monkeypatch.setattr("max_evol.tools.bench.session.training_case", lambda _: step)
    bench(worker := Worker()).profile(Entry(Path("1"), "", None), training=True)
    cases = [call[1].case if "port" in call[0] else call[2] for call in worker.calls[-3:]]
    assert cases == [step] * 3
