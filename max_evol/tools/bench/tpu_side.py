"""In a candidate's worker: asks the TPU's compiler about a port, or times it on a chip."""

import os
import re
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from max_evol.tools.bench.tpu_records import Profile
from max_evol.tools.capture import data
from max_evol.tools.capture.records import Array, Case
from max_evol.tools.verify import lowering, port, walk
from max_evol.tools.verify.records import Job
from max_evol.tools.verify.tpu import compiler

_PROFILES = Path("profiles")
_ROUNDS, _CALLS = 7, 20
_VMEM = re.compile(r'"used_scoped_memory_configs":\[[^\]]*?"memory_space":"1"[^\]]*?"size":"(\d+)"')
_MOVE = re.compile(r"= (\w+\[[\d,]*\])\S* (?:copy|transpose|reshape|pad|slice|convert|fusion)\(")


def ask_for_cycles() -> None:
    """Before libtpu is loaded. The flag is undocumented, and can crash the compiler."""
    flag = f"--xla_jf_dump_static_llo_profile_to={_PROFILES.resolve()}"
    if flag not in (flags := os.environ.get("LIBTPU_INIT_ARGS", "")):
        os.environ["LIBTPU_INIT_ARGS"] = f"{flags} {flag}"


def profile(job: Job, case: Case, cycles: bool) -> Profile:
    if cycles:
        ask_for_cycles()
    candidate = lowering.as_on_target(job)
    with candidate.running(), port.blamed(job, "benchmark"):
        traced = candidate.trace(case)
        _forget()
        lowered = compiler.lower(traced, job.chip) if candidate.pretend else traced.lower()
        compiled = lowered.compile()
    lines = compiled.as_text().rpartition("\nENTRY ")[2].splitlines()
    kernels = "\n".join(line for line in lines if "tpu_custom_call" in line)
    launches = [eqn for eqn in walk.equations(traced.jaxpr) if walk.is_kernel(eqn)]
    return Profile(
        vmem_bytes=max(map(int, _VMEM.findall(kernels)), default=0),
        copies=tuple(found[1] for line in lines if (found := _MOVE.search(line))),
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
        cycles=_cycles(),
        complete=not any(map(_depends_on_data, launches)),
    )


def xla_cycles(chip: str, a: Array, b: Array) -> int | None:
    """For `a @ b`, with float32 operands kept as precise as a port keeps them."""
    ask_for_cycles()
    _forget()
    precision = "highest" if a.dtype == "float32" else None
    product = jax.jit(lambda x, y: jax.numpy.matmul(x, y, precision=precision))
    compiler.lower(product.trace(port.abstract(a), port.abstract(b)), chip).compile()
    return _cycles()


def measure(job: Job, case: Case) -> float | None:
    """The median milliseconds of a call, over rounds of queued calls.

    Where the benchmark's inputs were not kept, floats are drawn. Index tables cannot be.
    """
    candidate = lowering.as_on_target(job)
    with candidate.running(), port.blamed(job, "benchmark"):
        likes = port.abstract_inputs(case).items()
        if case.inputs_file:
            arrays = data.load(case.inputs_file)
        elif all("float" in like.dtype.name for _, like in likes):
            draw = np.random.default_rng(case.seed).standard_normal
            arrays = {key: draw(like.shape, np.float32) for key, like in likes}
        else:
            return None
        inputs = {key: jax.numpy.asarray(arrays[key], like.dtype) for key, like in likes}
        compiled = candidate.trace(case).lower().compile()
        jax.block_until_ready(compiled(inputs))
        rounds = []
        for _ in range(_ROUNDS):
            began = time.perf_counter()
            for _ in range(_CALLS):
                last = compiled(inputs)
            jax.block_until_ready(last)
            rounds.append((time.perf_counter() - began) * 1000 / _CALLS)
    return statistics.median(rounds)


def _depends_on_data(kernel: Any) -> bool:
    dynamic = getattr(kernel.params.get("grid_mapping"), "num_dynamic_grid_bounds", 0)
    return bool(dynamic) or any(eqn.primitive.name == "while" for eqn in walk.equations(kernel))


def _forget() -> None:
    for file in _PROFILES.glob("*"):
        file.unlink()


def _cycles() -> int | None:
    """Of every operation in the program, the copies outside its kernels too."""
    text = "".join(file.read_text() for file in _PROFILES.glob("*"))
    return sum(map(int, re.findall(r"estimated_cycles: (\d+)", text))) or None
