"""A port of two kernels, and stand-ins that judge its rewrites by their text. No time is real.

A kernel takes what its `work(...)` calls add up to. `work(2.0, config.rows)` takes twice as long
for each halving or doubling that `rows` is from 32. `fault("STEP")` fails that step.
"""

import math
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from max_evol import api
from max_evol.capture.records import Capture
from max_evol.graph import context, design_bench
from max_evol.graph.steps import tpu, tuning
from max_evol.tools.bench.records import CallProfile, Measurement, Roofline, Timing
from max_evol.tools.bench.tpu_records import Profile, TpuReport
from max_evol.tools.report import files
from max_evol.tools.search.db import KernelDB
from max_evol.tools.verify.properties import PropertyFinding
from max_evol.tools.verify.records import KernelResources
from tests.graph.world import GPU, refuse

PORT = '''"""Scales, and then sums."""

import dataclasses
import functools

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu


@dataclasses.dataclass(frozen=True)
class Config:
    rows: int = 8


def scale_kernel(x_ref, *, config):
    work(4.0)
    _edge(x_ref)


def sum_kernel(x_ref, *, config):
    work(1.0)


def launch_scale(x, *, config):
    return pl.pallas_call(functools.partial(scale_kernel, config=config))(_checked(x))


def launch_sum(x, *, config):
    return pl.pallas_call(functools.partial(sum_kernel, config=config))(_checked(x))


def forward(x, *, config=None):
    return launch_sum(launch_scale(x, config=config), config=config)


def _edge(x_ref):
    return plgpu.load(x_ref)


def _checked(x):
    """Raises for a wrong rank."""
    return x + 0
'''
BACKWARD = """

def grad_kernel(x_ref, *, config):
    work(6.0)


def launch_grad(x, *, config):
    return pl.pallas_call(functools.partial(grad_kernel, config=config))(x)


jax.custom_vjp(forward).defvjp(forward, launch_grad)
"""
SOURCE_MS = 3.0


def rewrite(*lines, kernel="scale_kernel", idea="Read once"):
    body = "".join(f"    {line}\n" for line in lines)
    return f"{idea}\n```python\ndef {kernel}(x_ref, *, config):\n{body}```\n"


def design_of(request):
    """The kernel that a request is about, and its turn in its conversation."""
    task = request["messages"][1]["content"]
    return re.search(r"# The kernel `(\w+)`", task)[1], len(request["messages"]) // 2


def kernel_ms(code, training=False):
    rows = int(re.search(r"rows: int = (\d+)", code)[1])
    return {
        name: sum(
            float(ms) * (2 ** abs(math.log2(rows / 32)) if tiled else 1)
            for ms, tiled in re.findall(r"work\(([\d.]+)(, config.rows)?\)", body)
        )
        for name, body in re.findall(r"def (\w+_kernel)\(.*\n((?:    .*\n)+)", code)
        if training or name != "grad_kernel"
    }


class Workshop:
    """Runs `optimize` on PORT. `steps` has each step that was taken, with the module's text."""

    def __init__(self, world, monkeypatch):
        self.world, self.steps, self.port = world, [], Path("mine.py")
        self.spread, self.roofline, self.hooks = 0.0, None, {}
        world.device = GPU
        self.port.write_text(PORT)
        monkeypatch.setattr(context, "Ladder", lambda *a, **k: _Ladder(self))
        monkeypatch.setattr(context, "Bench", lambda *a: _Bench(self))
        monkeypatch.setattr(design_bench, "CounterReader", lambda *a: _CounterReader(self))
        monkeypatch.setattr(tpu, "TpuBench", lambda *a: _TpuBench(self))
        # The search over values has tests of its own.
        monkeypatch.setattr(tuning, "_search", lambda given, *_: _as_it_is(given))

    def optimize(self, model="openai:m", at_once=1, **more):
        Path("max-evol.toml").write_text(f"rewrites_at_once = {at_once}\n")
        return api.optimize(self.world.source, self.port, model=model, **{"seed": 1} | more)

    def add_gradients(self):
        self.port.write_text(PORT + BACKWARD)
        call = self.world.worker.call

        def with_gradients(*args, **more):
            found = call(*args, **more)
            is_capture = isinstance(found, Capture)
            return replace(found, bench_gradient=found.bench) if is_capture else found

        self.world.worker.call = with_gradients

    @property
    def delivered(self):
        return self.world.module.read_text()

    def taken(self, step):
        return [code for name, code in self.steps if name == step]

    def rows(self, home, result):
        with KernelDB(home / "kernel_db.sqlite") as db:
            return db.candidates(result.run_id)

    def take(self, step, path):
        code = Path(path).read_bytes().decode()
        self.steps.append((step, code))
        self.hooks.get(step, lambda _: None)(code)
        if f'fault("{step}")' in code:
            refuse("benchmark" if step == "recheck" else step, "mismatch", "9 elements differ")
        return code

    def timing(self, step, path):
        code = self.take(step, path)
        ms = sum(kernel_ms(code.replace("\r", "")).values())
        port, source = Timing(ms, self.spread, 8), Timing(SOURCE_MS, 0.0, 8)
        floor = self.roofline and Roofline(self.roofline, "memory", self.roofline / ms, 0, 64, True)
        return Measurement(files.digest(code.encode()), GPU, port, source, SOURCE_MS / ms, floor)


def _as_it_is(given):
    return tuning.Evolved(summary="", module=given.module, proof=given.proof, timing=given.timing)


class _Ladder:
    def __init__(self, shop):
        self._shop = shop

    def close(self): ...

    def properties(self, file, cases):
        code = self._shop.take("properties", file.path)
        wrong, raises = 'fault("vmap")' in code, 'fault("export")' in code
        return [
            PropertyFinding("vmap", not wrong, "9 elements differ" * wrong, wrong),
            PropertyFinding("export", not raises, "no lowering" * raises),
        ]

    def _step(self, name, file, quick=False):
        self._shop.take("numerics" if name == "verify" else name, file.path)
        if name == "compile":
            return SimpleNamespace(sizes=(), resources=_RESOURCES)
        proof = self._shop.world.proof(file.sha256)
        return type(proof)(**vars(proof) | {"resources": _RESOURCES})

    def __getattr__(self, name):
        return lambda file, **more: self._step(name, file, **more)


_RESOURCES = (KernelResources("scale_kernel", 255, 96, 1024),)


class _Bench:
    def __init__(self, shop):
        self._shop = shop

    def warm_up(self): ...

    def measure(self, path, work, *, sha256):
        return self._shop.timing("benchmark", path)

    def compare(self, entries):
        return [self._shop.timing("compare", each.path) for each in entries]

    def kernel_times(self, path, *, sha256, training):
        code = self._shop.take("training", path)
        return kernel_ms(code, training) | {"copy": 9.0 * ("spill_residuals()" in code)}

    def profile(self, entry, training=False):
        own = kernel_ms(entry.path.read_text(), training)
        return CallProfile(own, 0), CallProfile({"scale_kernel": 2.0, "sum_kernel": 1.0}, 0)


class _CounterReader:
    def __init__(self, shop):
        self._shop = shop

    def read(self, path, sha256, training):
        self._shop.take("counters", path)
        return {"scale_kernel": "8 programs"}


class _TpuBench:
    def __init__(self, shop):
        self._shop = shop

    def __enter__(self):
        return self

    def __exit__(self, *_): ...

    def beside_xla(self, report):
        return report

    def rate(self, file, estimate=True):
        code = self._shop.take("estimate", file.path)
        ms, profile = sum(kernel_ms(code).values()), Profile(1 << 20, (), 0, "while" not in code)
        return TpuReport("v5e", profile, int(ms * 1e6), ms, 0.5)
