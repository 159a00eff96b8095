"""Several workers give the verdict that one would. With no GPU, the interpreter stands in."""

import threading
from dataclasses import replace

import pytest

from max_evol.tools.verify import outputs, pool
from max_evol.tools.verify.ladder import Ladder
from max_evol.tools.verify.workers import LadderWorkers
from tests.tools.verify.rig import VERDICTS, failure_of

SOURCE = VERDICTS / "softmax.py"
RIGHT = (VERDICTS / "softmax__good_masked.py").read_text()


@pytest.fixture
def calls(rig, monkeypatch):
    """The cases that each process has run on the device."""
    ran, real = {}, LadderWorkers.on_candidate
    has_gpu = rig.ladder(SOURCE).on_hardware

    def on_candidate(self, function, result, *args, **options):
        if function == "running:on_device":
            ran.setdefault(self.candidate.scratch.name, []).extend(case.name for case in args[1])
            if not has_gpu:
                function, args = "running:in_interpreter", (*args[:2], [])
        if function == "lowering:device" and not has_gpu:
            return "a card"
        return real(self, function, result, *args, **options)

    monkeypatch.setattr(LadderWorkers, "on_candidate", on_candidate)
    monkeypatch.setattr(pool, "affordable_workers", lambda most: most)
    return ran


@pytest.fixture
def ladder(rig, calls, tmp_path):
    capture = replace(rig.capture(SOURCE), device="a card")
    with Ladder(capture, "gpu-triton", tmp_path, most_workers=2) as made:
        yield made


def helpers_case(rig, ladder):
    capture = rig.capture(SOURCE)
    return ladder._pool.shares(capture, capture.cases)[1][-1]


def test_each_case_runs_once_and_on_the_worker_of_its_size(rig, ladder, calls):
    report = ladder.verify(rig.write(RIGHT))
    every = sorted(case.name for case in outputs.checked_cases(rig.capture(SOURCE)))
    assert sorted({a.case for a in report.agreements if a.run == "device"}) == every
    assert calls.keys() == {"candidate", "helper1"}
    assert sorted(name for names in calls.values() for name in names) == every
    assert any(agreement.run == "interpreter" for agreement in report.agreements)
    assert any("Hazards were looked for" in note for note in report.notes)


def test_a_fault_at_a_helpers_size_fails_the_port(rig, ladder):
    shape = helpers_case(rig, ladder).args[0].shape
    text = f"{RIGHT}\ndef forward(x):\n    return softmax(x * (1 + (x.shape == {shape})))\n"
    failure = failure_of(ladder.numerics, rig.write(text))
    assert failure.kind == "mismatch"
    assert ",".join(map(str, shape)) in failure.evidence["sizes"]


def test_a_helper_that_has_no_card_leaves_its_cases_to_the_lead(rig, ladder, calls, monkeypatch):
    def device(workers, job, step):
        return "cpu" if "helper" in workers.candidate.scratch.name else ladder.device

    monkeypatch.setattr(pool, "_device", device)
    ladder.numerics(rig.write(RIGHT))
    assert calls.keys() == {"candidate"}
    assert helpers_case(rig, ladder).name in calls["candidate"]


def test_a_helper_has_called_the_port_before(rig, ladder):
    kept = "FIRST = []\ndef forward(x):\n    FIRST.append(x.shape)\n"
    shape = rig.capture(SOURCE).cases[0].args[0].shape
    text = f"{RIGHT}\n{kept}    assert FIRST[0] == {shape}\n    return softmax(x)\n"
    case = helpers_case(rig, ladder)
    assert case.args[0].shape != shape
    with ladder._importing(rig.write(text), "shapes") as (job, claimed):
        arguments = "lowering:check_shapes", None, job, outputs.without_answers([case])
        task = 1, lambda workers: workers.on_candidate(*arguments, step="shapes") or workers
        (used,) = ladder._pool.run(job, claimed, "shapes", [task])
    assert used.candidate.scratch.name == "helper1"


def test_an_interrupt_ends_a_helper_whose_task_tries_again(rig, ladder):
    hanging = rig.write(f"{RIGHT}\nimport time\ntime.sleep(600)\n")
    began, endings = threading.Event(), []

    def retrying(workers):
        for _ in range(2):
            began.set()
            arguments = "lowering:import_module", None, ladder.job(hanging)
            ended = failure_of(lambda a: workers.on_candidate(*a, step="compile"), arguments)
            endings.append(ended.kind)

    def interrupted(workers):
        assert began.wait(120)
        raise KeyboardInterrupt

    with (
        ladder._importing(rig.write(RIGHT), "compile") as (job, claimed),
        pytest.raises(KeyboardInterrupt),
    ):
        ladder._pool.run(job, claimed, "compile", [(0, interrupted), (1, retrying)])
    assert endings == ["crash", "crash"]
