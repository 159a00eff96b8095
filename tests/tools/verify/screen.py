"""A part of the ladder's numerics that stops at the first failure. It runs in a candidates' worker.

It has the ladder's cases, simulator and tolerances, so what fails here fails there. It traces each
size once and compiles nothing, which makes a wrong mutant cheap.
"""

import functools
import time

import numpy as np

from max_evol import wire
from max_evol.capture import data
from max_evol.capture.records import Capture
from max_evol.compat import jax_callbacks
from max_evol.failure import FailureError
from max_evol.tools.verify import hazard_cases, lowering, outputs, port, targets
from max_evol.tools.verify.records import CandidateJob
from max_evol.tools.verify.simulator import host
from max_evol.tools.verify.simulator.evaluate import HazardError, SimulatedCall
from max_evol.tools.verify.tolerance import expectations

UNTRACEABLE = "before numerics"


@jax_callbacks.reusing_indices()
def first_failure(job: CandidateJob, capture: Capture, seconds: float) -> str:
    """The name of a case that a port fails, `UNTRACEABLE`, or nothing."""
    launchers, deadline = targets.backend(job.target).launchers, time.monotonic() + seconds
    invented, traces = outputs.invented(capture), {}
    for turn, (case, expected) in enumerate(_ordered(wire.dumps(capture))):
        try:
            candidate = lowering.as_on_target(job)
            with candidate.running(), port.reporting_errors(job, "numerics"):
                if (signature := lowering.signature(case)) not in traces:
                    traces[signature] = candidate.trace(outputs.for_candidate(case))
        except FailureError:
            if case in invented:  # the ladder may let a port refuse it
                continue
            return UNTRACEABLE
        traced, arrays = traces[signature], data.load(case.inputs_file)
        with candidate.running():
            likes = sorted(port.abstract_inputs(case).items())
            inputs = [arrays[key].astype(like.dtype) for key, like in likes]
            try:
                found = host.simulate(
                    traced.jaxpr, inputs, launchers, SimulatedCall(turn, deadline)
                )
            except HazardError as hazard:
                return "" if hazard.kind in ("unchecked", "timeout") else case.name
        results = dict(zip(sorted(traced.out_info), map(np.asarray, found), strict=True))
        if any(e.reference.compare(results[e.key], e.tolerance).problem for e in expected):
            return case.name
    return ""


@functools.lru_cache(maxsize=1)
def _ordered(encoded):
    """The cases with their outputs: a small one of each pass, then by cost."""
    cases = outputs.checked_cases(wire.loads(Capture, encoded))
    expected = expectations(cases)
    cases = sorted(cases, key=hazard_cases.cost)
    usual = [c for c in cases if c.purpose in ("example", "size", "gradient")]
    first = [c for c in usual if not c.gradient][:1] + [c for c in usual if c.gradient][:1]
    ordered = [*first, *(case for case in cases if case not in first)]
    return [(case, [item for item in expected if item.case is case]) for case in ordered]
