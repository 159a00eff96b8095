"""Tuning each kernel by its own time, on a SIMULATED compiler and device."""

import json
import math
import random
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from max_evol.compiler.schedule import Knob, Schedule
from max_evol.failure import Failure, FailureError
from max_evol.tools.search.launches import rounds
from max_evol.tools.search.launches.kernel_search import KernelSearch
from max_evol.tools.search.launches.rounds import Rounds

TILES = (16, 32, 64, 128)
WANTED = {"fwd": (128, 8), "fwd_o": (32, 2), "bwd": (64, 4), "bwd_dq": (16, 8)}  # tile and warps


class Space:
    def __init__(self, name):
        self.name, self.start = name, (16, 1, False)
        self.knobs = [
            Knob(f"{name}.tile", "tile", 16, TILES),
            Knob(f"{name}.warps", "warps", 1, (1, 2, 4, 8), "layout"),
            Knob(f"{name}.no_fill", "option", False, (False, True), "sparsity"),
        ]

    def smem_bytes(self, genome):
        return genome[0] * genome[1]

    def digest(self, genome):
        if genome[:2] == (128, 1):
            raise FailureError(Failure("evolve", "on_chip_memory", "too large"))
        return repr(genome if self.name == "bwd" else genome[:2])  # only one has a fill


def formula(values):
    times = {"fill": 0.01 if values["bwd.no_fill"] else 1.0}
    for name, wanted in WANTED.items():
        chosen = values[f"{name}.tile"], values[f"{name}.warps"]
        off = sum(abs(math.log2(a / b)) for a, b in zip(chosen, wanted, strict=True))
        slower = 1.05 if values[f"{name}.no_fill"] and name == "bwd" else 1
        times[f"{name}_mosaic_gpu_kernel"] = (1 + off / 4) * slower
    return times


class Timer:
    def __init__(self, workers=1, fault=lambda values: None, times=formula):
        self.workers, self.runs, self.interrupted = workers, [], threading.Event()
        self._fault, self._times = fault, times

    def kernel_times(self, code, *, training):
        self.runs.append(values := json.loads(code))
        if failure := self._fault(values):
            raise FailureError(failure)
        return self._times(values)

    def interrupt(self):
        self.interrupted.set()


def crash(message="simulated", kind="crash"):
    return Failure("benchmark", kind, message)


def prepared(timer, seeds=(), recalled=(), write=lambda schedule: json.dumps(schedule.values)):
    searches = [KernelSearch(Space(name), recalled, seeds, n) for n, name in enumerate(WANTED)]
    return Rounds(searches, Schedule(), write, timer, training=True)


def tuned(timer, seconds=600, **keywords):
    running = prepared(timer, **keywords)
    return running, running.run(seconds, lambda: None)


def bests(running):
    return {search.space.name: search.best[:2] for search in running.searches}


def every(**values):
    return {f"{name}.{knob}": value for name in WANTED for knob, value in values.items()}


@pytest.mark.parametrize("workers", [1, 4])
def test_every_kernel_finds_its_own_best_in_shared_rounds(workers):
    running, stopped = tuned(timer := Timer(workers))
    assert (bests(running), stopped) == (WANTED, "exhausted")
    assert running.tried["timed"] == 3 * 14 + 29
    assert len(timer.runs) <= 33


def test_a_slower_kernel_wins_if_it_saves_a_fill():
    running, _ = tuned(Timer())
    assert running.schedule({s: s.best for s in running.searches}).values["bwd.no_fill"]


def test_a_faster_kernel_loses_if_it_needs_a_copy():
    def times(values):
        return formula(values) | {"pad": 2.0 * (values["fwd.tile"] == 128)}

    assert bests(tuned(Timer(times=times))[0]) == WANTED | {"fwd": (64, 8)}


def test_noise_replaces_no_config():
    def times(values):
        rng = random.Random(repr(values))
        return {name: 1 + rng.random() / 100 for name in formula(values)}

    assert set(bests(tuned(Timer(times=times))[0]).values()) == {(16, 1)}


def test_a_disturbed_first_timing_flatters_no_candidate():
    def times(values):
        start = {name: 1.0 + (len(timer.runs) == 1) for name in formula(values)}
        return start if values == timer.runs[0] else dict.fromkeys(start, 1.2)

    timer = Timer(times=times)
    assert set(bests(tuned(timer)[0]).values()) == {(16, 1)}


def test_rounds_compile_side_by_side():
    together = threading.Barrier(5, timeout=60)

    def wait_for_the_others(values):
        if len(timer.runs) <= 5:
            together.wait()

    tuned(timer := Timer(5, wait_for_the_others))
    assert len({repr(each) for each in timer.runs[:5]}) == 5


def test_recalled_values_come_first_and_then_styles_and_tilings_in_turn():
    seeds = [every(tile=tile, warps=warps) for warps in (2, 8) for tile in (64, 32)]
    level = Timer(times=lambda values: dict.fromkeys(formula(values), 1.0))
    tuned(level, seeds=seeds)
    tried = [(each["fwd.tile"], each["fwd.warps"]) for each in level.runs[1:]]
    assert tried[:4] == [(16, 1), (16, 2), (64, 1), (16, 8)]
    tuned(again := Timer(), seeds=seeds, recalled=[every(tile=32, warps=4)])
    assert again.runs[2].items() >= every(tile=32, warps=4).items()


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("message", ["no name", "in fwd_o_kernel", "in fwd_o and bwd"])
def test_a_failed_round_costs_only_the_candidate_at_fault(workers, message):
    timer = Timer(workers, lambda values: values["fwd_o.warps"] == 4 and crash(message))
    running, _ = tuned(timer)
    assert bests(running) == WANTED
    assert [search.tried["failed"] for search in running.searches] == [0, 4, 0, 0]
    assert running.tried["timed"] == 3 * 14 + 29 - 4
    if message == "in fwd_o_kernel":
        assert sum(each["fwd_o.warps"] == 4 for each in timer.runs) == 4


def test_an_overflow_is_blamed_on_the_kernel_that_needs_most():
    def overflows(values):
        return any(values[f"{name}.tile"] * values[f"{name}.warps"] > 512 for name in WANTED)

    timer = Timer(fault=lambda values: overflows(values) and crash(kind="on_chip_memory"))
    running, _ = tuned(timer)
    assert [search.tried["failed"] for search in running.searches] == [1, 1, 2, 1]
    assert sum(map(overflows, timer.runs)) == 5


def test_a_failure_is_traced_to_the_function_that_has_its_line():
    code = "def launch_a():\n    run(a_kernel)\n\n\ndef launch_b():\n    run(b_kernel)\n"
    place = rounds._place(code, Failure("compile", "compile", "no room", None, 6))
    assert "b_kernel" in place and "a_kernel" not in place


def test_a_port_that_cannot_be_written_costs_only_the_candidate_at_fault():
    def write(schedule):
        if schedule.values["bwd.tile"] == 32:
            raise FailureError(crash(kind="unsupported"))
        return json.dumps(schedule.values)

    running, _ = tuned(Timer(), write=write)
    assert (bests(running), running.tried["failed"]) == (WANTED, 8)


def test_the_start_gets_a_second_try_and_no_third():
    timer = Timer(fault=lambda values: len(timer.runs) == 1 and crash(kind="memory"))
    assert bests(tuned(timer)[0]) == WANTED
    with pytest.raises(FailureError):
        tuned(broken := Timer(fault=lambda values: crash()))
    assert len(broken.runs) == 2


def test_a_lost_device_leaves_what_was_found():
    timer = Timer(fault=lambda values: len(timer.runs) > 6 and crash(kind="unavailable"))
    running = prepared(timer)
    with pytest.raises(FailureError):
        running.run(600, lambda: None)
    assert len(running.results) == 6 and "failed" not in running.tried
    assert bests(running)["bwd"] != (16, 1)


def test_a_kernel_that_takes_no_time_is_left_alone():
    tuned(timer := Timer(times=lambda values: formula(values) | {"fwd_mosaic_gpu_kernel": 0.001}))
    assert {(each["fwd.tile"], each["fwd.warps"]) for each in timer.runs} == {(16, 1)}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(rounds, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize(("seconds", "count"), [(65, 6), (15, 3), (4, 1)])
def test_no_round_begins_that_cannot_end_in_time_but_the_first_candidate(clock, seconds, count):
    def ten_seconds_later():
        clock.now += 10

    running = prepared(timer := Timer())
    record = running._record
    running._record = lambda *given: (ten_seconds_later(), record(*given))
    assert (running.run(seconds, lambda: None), len(timer.runs)) == ("budget", count)


def test_a_round_that_hangs_spoils_no_other_and_is_ended(clock):
    def hang(values):
        if values["fwd.warps"] == 8 and hung.acquire(blocking=False):
            timer.interrupted.wait(60)
            return crash()

    def progress():
        clock.now = 601 if running.count >= 20 else 0

    hung = threading.Lock()
    running = prepared(timer := Timer(2, hang), seeds=[every(warps=8)])
    assert running.run(600, progress) == "budget"
    assert timer.interrupted.is_set() and "failed" not in running.tried
    assert len(running.results) == 20


def test_a_style_that_cannot_be_built_is_tried_with_a_seeds_tiling():
    space = Space("fwd")
    space.start = 128, 2, False
    search = KernelSearch(space, (), [every(tile=64, warps=1)], 0)
    assert search.propose() == (64, 1, False)


def test_styles_of_the_starts_structure_come_first():
    space = Space("bwd")
    space.knobs[2] = replace(space.knobs[2], structural=True)
    search = KernelSearch(space, (), [every(no_fill=True), every(warps=4)], 0)
    assert [search.propose(), search.propose()] == [(16, 4, False), (16, 1, True)]
