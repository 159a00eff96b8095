"""The compile and shapes steps, in the candidate's worker."""

import functools
import re
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import jax
import jaxlib

from max_evol import wire
from max_evol.capture.records import Case
from max_evol.compat import jax_core
from max_evol.compat.jax_lowered_text import placeless_text
from max_evol.compiler.targets import targets
from max_evol.failure import Failure, FailureError, Kind
from max_evol.tools.verify import machine_code, outputs, port, structure, walk
from max_evol.tools.verify.cards import CARDS, card_of
from max_evol.tools.verify.compile_pool import compile_pool
from max_evol.tools.verify.records import CandidateJob, Compiled, SourceOperations
from max_evol.tools.verify.targets import TargetChecks, backend, compute_capability

_KEPT = 32  # executables
_executables: dict[tuple[CandidateJob, str], Any] = {}


def device(target: str, chip: str) -> str:
    """Return the name of the device that can run this target's ports for a chip, or "cpu"."""
    first = jax.devices()[0]
    if chip in CARDS:
        runs = compute_capability(first) == float(CARDS[chip].compute_capability)
    else:
        runs = backend(target).runs_on(first)
    return first.device_kind if runs else "cpu"


def can_assemble(chip: str) -> bool:
    """Return whether a GPU's machine code can be made here without the GPU."""
    return machine_code.device_of(card_of(chip)) is not None


def versions() -> dict[str, str]:
    return {"jax": jax.__version__, "jaxlib": jaxlib.__version__}


def as_on_target(job: CandidateJob) -> port.Port:
    """Import the candidate. Without the target's device, it is told that there is one."""
    with port.reporting_errors(job, "compile"):
        return port.load(job, assumed_chip(job) if device(job.target, job.chip) == "cpu" else None)


def assumed_chip(job: CandidateJob) -> str:
    return job.chip if targets()[job.target].platform == "tpu" else card_of(job.chip)


def lowered_alike(first: CandidateJob, second: CandidateJob, cases: list[Case]) -> list[str]:
    """Return the cases for which two modules lower to the same program, under `SMALL_TILES` too."""
    pairs = [(first, second)]
    if has_small_tiles(second):
        pairs.append((replace(first, small_tiles=True), replace(second, small_tiles=True)))

    def is_alike(case: Case) -> bool:
        tried = pairs[:1] if case.purpose == "bench" or case.held_out else pairs
        try:
            return all(_program(ours, case) == _program(theirs, case) for ours, theirs in tried)
        except FailureError:
            return False

    alike = {signature(case) for case in distinct(cases) if is_alike(case)}
    return [case.name for case in cases if signature(case) in alike]


def _program(job: CandidateJob, case: Case) -> str:
    """Return a call as it is lowered for the target, without the module's path and lines."""
    candidate, platform = as_on_target(job), targets()[job.target].platform
    with candidate.running(), port.reporting_errors(job, "compile"):
        traced = candidate.trace(case)
        return placeless_text(lambda: traced.lower(lowering_platforms=(platform,)))


def has_small_tiles(job: CandidateJob) -> bool:
    return as_on_target(job).small_tiles is not None


def import_module(job: CandidateJob) -> None:
    as_on_target(job)


def signature(case: Case) -> str:
    """Return a key that is equal for cases that trace to the same program."""
    return wire.dumps([case.args, case.kwargs, case.outputs, case.entry, bool(case.gradient)])


def distinct(cases: list[Case]) -> list[Case]:
    """Return the first case of each signature."""
    found: dict[str, Case] = {}
    for case in cases:
        found.setdefault(signature(case), case)
    return list(found.values())


def compile_all(
    job: CandidateJob, cases: list[Case], operations: SourceOperations, threads: int = 1
) -> Compiled:
    """Check the structure of each distinct case, lower it, and compile it where that can be done.

    The benchmark's case comes first, and then that of its backward pass.
    """
    target, checks = targets()[job.target], backend(job.target)
    candidate, name = as_on_target(job), device(job.target, job.chip)
    assembles = name == "cpu" and target.platform == "cuda" and can_assemble(job.chip)
    cases = distinct(cases)
    classify = functools.partial(_classify, checks)
    path, counts, lowered = job.candidate.path, [], []
    for case in cases:
        with outputs.naming(case), candidate.running():
            with port.reporting_errors(job, "compile", lambda text: classify(text, "exception")):
                traced = _trace(candidate, case)
            own = SourceOperations(*case.operations) if case.operations else operations
            found = structure.check(
                traced.jaxpr, own if structure.needs_launch(case) else None, path
            )
            for message, eqn in (fault for kernel in found for fault in checks.illegal(kernel)):
                line = walk.line_of(eqn, path)
                raise FailureError(Failure("compile", "illegal_tile", message, path, line))
            for message, eqn in (fault for kernel in found for fault in checks.inexact(kernel)):
                line = walk.line_of(eqn, path)
                raise FailureError(Failure("compile", "mismatch", message, path, line))
            with port.reporting_errors(job, "compile", classify):
                if checks.lower_for_chip and name == "cpu":
                    lowered.append(checks.lower_for_chip(traced.jaxpr, job.chip))
                    lowered[-1].compile()
                elif assembles:
                    lowered.append(machine_code.lower(traced.jaxpr, card_of(job.chip)))
                    checks.validate(lowered[-1])
                else:
                    lowered.append(traced.lower(lowering_platforms=(target.platform,)))
                    checks.validate(lowered[-1])
            if found and _custom_calls(lowered[-1]).isdisjoint(checks.custom_calls):
                message = f"its kernels are not compiled by {target.title}"
                raise FailureError(Failure("compile", "structure", message, path))
            counts.append(len(found))
    sizes = tuple(dict.fromkeys(map(outputs.sizes, cases)))
    if name == "cpu" and not assembles:
        return Compiled(name, sizes, counts[0])
    at_bench = sum(case.purpose == "bench" for case in cases)
    with machine_code.ptxas_log() as log:
        futures = _compiled(lowered[:at_bench], threads)
    futures += _compiled(lowered[at_bench:], threads)
    for case, future in zip(cases, futures, strict=True):
        with outputs.naming(case), port.reporting_errors(job, "compile", classify):
            compiled = future.result()
        if not assembles:
            _keep(job, case, compiled)
    return Compiled(name, sizes, counts[0], machine_code.resources(log[0], lowered[:at_bench]))


def executable(job: CandidateJob, case: Case) -> Any:
    """Return a case's compiled call, of the inputs and of donated buffers for the outputs.

    Donation is the way to poison outputs on a device.
    """
    if (job, signature(case)) not in _executables:
        classify = functools.partial(_classify, backend(job.target))
        with port.reporting_errors(job, "compile", classify):
            _keep(job, case, _trace(as_on_target(job), case).lower().compile())
    return _executables[job, signature(case)]


def check_shapes(job: CandidateJob, cases: list[Case]) -> None:
    """Trace each distinct case, and compare the types of its outputs with the source's."""
    candidate = as_on_target(job)
    for case in distinct([case for case in cases if case.outputs]):
        with outputs.naming(case), candidate.running(), port.reporting_errors(job, "shapes"):
            check_types(job, case, candidate.trace(case).out_info)


def check_types(job: CandidateJob, case: Case, found: dict[str, Any]) -> None:
    """Raise unless each output has the source's shape and dtype. Integers may be narrowed."""
    for label, leaf in outputs.labelled(case).items():
        got = found[leaf.key]
        narrowed = port.abstract(leaf).dtype.name if "int" in leaf.dtype else leaf.dtype
        if got.shape != leaf.shape or got.dtype.name not in (leaf.dtype, narrowed):
            message = (
                f"{label} is {got.dtype.name}{list(got.shape)},"
                f" but the source's is {leaf.dtype}{list(leaf.shape)}"
            )
            raise FailureError(Failure("shapes", "shape", message, job.candidate.path))


def _trace(candidate: port.Port, case: Case) -> Any:
    """Trace a case for lowering. Outputs of the wrong form are left for the next step to report."""
    try:
        traced = candidate.trace(case)
    except FailureError:
        return candidate.trace(replace(case, outputs=None))
    if candidate.pretend:
        return traced

    def call(arrays: dict[str, Any], _: dict[str, Any]) -> Any:
        flat = jax_core.eval_jaxpr(traced.jaxpr, *jax.tree.leaves(arrays))
        return dict(zip(sorted(traced.out_info), flat, strict=True))

    spare = {key: jax.ShapeDtypeStruct(o.shape, o.dtype) for key, o in traced.out_info.items()}
    jitted = jax.jit(call, donate_argnums=1, keep_unused=True)
    return jitted.trace(port.abstract_inputs(case), spare)


def _compiled(lowered: list[Any], threads: int) -> list[Future[Any]]:
    with compile_pool(threads) as pool:
        return [pool.submit(module.compile) for module in lowered]


def _keep(job: CandidateJob, case: Case, compiled: Any) -> None:
    _executables[job, signature(case)] = compiled
    if len(_executables) > _KEPT:
        del _executables[next(iter(_executables))]


def _custom_calls(lowered: Any) -> set[str]:
    return set(re.findall(r'stablehlo\.custom_call @"?([\w$.]+)', lowered.as_text()))


def _classify(checks: TargetChecks, text: str, otherwise: Kind = "compile") -> Kind:
    found = (kind for pattern, kind in checks.errors if re.search(pattern, text, re.I))
    return next(found, otherwise)
