"""Scripted stand-ins for the tools that need PyTorch, JAX or a GPU. Their times are made up."""

import os
import warnings
from pathlib import Path
from types import SimpleNamespace

from max_evol import api
from max_evol.capture.records import Capture, Case, Scalar
from max_evol.compiler import build
from max_evol.compiler.ir.program import Program
from max_evol.compiler.schedule import Knob, Schedule
from max_evol.failure import Failure, FailureError
from max_evol.graph import context, search_devices
from max_evol.graph.steps import capture, delivery
from max_evol.tools.bench.records import CallProfile, Measurement, Timing
from max_evol.tools.executors.executor import LocalExecutor
from max_evol.tools.search.records import sha256
from max_evol.tools.verify.records import Agreement, Numerics

GPU = "NVIDIA H100"
KNOBS = [
    Knob("BLOCK", "tile", 128, (16, 32, 64, 128, 256)),
    Knob("num_stages", "stages", 3, (1, 2, 3, 4), "pipelining"),
]


def refuse(step, kind, message="scripted", **more):
    raise FailureError(Failure(step, kind, message, **more))


def settings_of(code):
    return eval(code.partition("=")[2].strip())


def forked(function):
    """Starts `function` in a child, which has the scripted tools and need import nothing."""
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        code = 1
        try:
            code = function()
        finally:
            os._exit(code)
    return child


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class World:
    def __init__(self, monkeypatch, folder):
        self.source = folder / "scale.py"
        self.source.write_text("# the scripted worker never reads this\n")
        self.out = folder / "ports" / "scale"
        self.module = self.out / "scale_pallas.py"
        self.device = "cpu"
        # By step: a function of the module's settings, or of nothing before there is a module.
        self.hooks = {}
        self._log = folder / "calls.log"
        self.worker = worker = SimpleNamespace(call=self._call, close=lambda: None)
        workers = SimpleNamespace(source=worker, candidate=worker, baseline=worker)
        workers.executor, workers.close = LocalExecutor(), lambda: None
        workers.start = lambda: workers
        bench = SimpleNamespace(measure=self._measure, profile=self._profile, warm_up=lambda: None)
        monkeypatch.setattr(api, "Workers", lambda *a: workers)
        monkeypatch.setattr(context, "Ladder", lambda *a, **k: _Ladder(self))
        monkeypatch.setattr(context, "Bench", lambda *a: bench)
        monkeypatch.setattr(search_devices, "DeviceMeasurer", lambda *a, **k: _Measurer(self))
        monkeypatch.setattr(capture, "source_work", lambda *a: None)
        monkeypatch.setattr(delivery, "write_tests", self._write_tests)
        for name, value in {
            "emit": self._emit,
            "knobs": lambda *a: KNOBS,
            "default_schedule": lambda *a: Schedule({"BLOCK": 128, "num_stages": 3}),
            "first_schedule": lambda *a: Schedule({"BLOCK": 128, "num_stages": 3}),
            "seed_schedules": lambda *a: [],
            "tile_volume": lambda program, schedule, case: 4 * schedule.values["BLOCK"],
            "min_smem_bytes": lambda *a: 0,
        }.items():
            monkeypatch.setattr(build, name, value)

    @property
    def calls(self):
        return self._log.read_text().split() if self._log.exists() else []

    def port(self, **options):
        return api.port(self.source, **options)

    def delivered(self):
        return settings_of(self.module.read_text())

    def reach(self, step, *arguments):
        with self._log.open("a") as log:
            print(step, file=log)
        self.hooks.get(step, lambda *_: None)(*arguments)

    def proof(self, digest):
        status, run = ("checked", "interpreter") if self.device == "cpu" else ("verified", "device")
        agreement = Agreement("example", "output", run, 1e-7, 1e-6, 0.1)
        return Numerics(status, self.device, digest, ("float32[8]",), (agreement,))

    def timing(self, code):
        values = settings_of(code)
        time = 1 + abs(values["BLOCK"] - 32) / 100 + abs(values["num_stages"] - 2) / 10
        return Measurement(sha256(code), GPU, Timing(time, 0.0, 8), Timing(1.5, 0.0, 8), 1.5 / time)

    def _measure(self, path, work, **_):
        self.reach("benchmark", settings_of(path.read_text()))
        return self.timing(path.read_bytes().decode())

    def _profile(self, entry, training):
        ms = self.timing(entry.path.read_bytes().decode()).port.median_ms
        return CallProfile({"scale_kernel": ms}, 0), CallProfile({"scale_kernel": 1.5}, 0)

    def _call(self, target, kind, *arguments, step):
        if kind is str:
            return "def scale_kernel(x_ptr): ..."
        self.reach(step)
        if kind is Program:
            return Program("scale.py", None, (), "forward")
        case = Case("example", "example", 0, (Scalar(float("inf")),), {}, None, None, None)
        names = ("scale",), ("scale_kernel",)
        return Capture(arguments[0], "scale", "digest", *names, (case,), case, self.device, {})

    def _emit(self, program, schedule, target):
        values = {"target": target, "addressing": schedule.addressing, **schedule.values}
        values["wide"] = schedule.wide_integers
        self.reach("translate", values)
        return f"SETTINGS = {values!r}\n"

    def _write_tests(self, capture, folder, name, *_):
        self.reach("deliver")
        (folder / f"test_{name}.py").write_text("# scripted\n")
        return [folder / f"test_{name}.py"]


class _Ladder:
    def __init__(self, world):
        self._world = world

    def _step(self, name, candidate):
        self._world.reach(name, settings_of(Path(candidate.path).read_text()))
        return self._world.proof(candidate.sha256)

    def close(self): ...

    on_hardware = True

    def properties(self, candidate, checked):
        return []

    def __getattr__(self, name):
        return lambda candidate: self._step(name, candidate)


class _Measurer:
    workers = 1
    card = SimpleNamespace(name=GPU, shared_memory=1 << 20)

    def __init__(self, world):
        self._world = world

    def time(self, code, cutoff_ms):
        self._world.reach("evolve", settings_of(code))
        return self._world.timing(code)

    def compare(self, codes):
        return [self._world.timing(code) for code in codes]

    def __enter__(self): ...
    def __exit__(self, *exception): ...
    def check(self, code): ...
    def verify(self, code): ...
    def interrupt(self): ...
    def report(self, digest): ...
