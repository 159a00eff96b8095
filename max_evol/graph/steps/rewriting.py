"""The end of step 11, with a model: evolve the code of the tuned port, one kernel at a time."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from max_evol.agents import design_context
from max_evol.agents.llm.router import NoModelError
from max_evol.agents.model_optimizer import ModelOptimizer, RewriteOptions
from max_evol.failure import FailureError
from max_evol.graph import modules
from max_evol.graph.context import RunContext
from max_evol.graph.contracts import Rewritten, ToEvolve
from max_evol.graph.design_bench import RunDesignBench, can_time_training, rating_of
from max_evol.graph.steps import capture, tuning
from max_evol.graph.steps import tpu as tpu_steps
from max_evol.graph.toolbox import RunTools
from max_evol.tools.report import wording
from max_evol.tools.report.result import DesignReport, DoomLoop
from max_evol.tools.search import designs
from max_evol.tools.search.designs import Design, DesignArchive, Rating

_AT_THE_ROOFLINE = (0.98, 1.1)  # far above 1, the count of the work is wrong and says nothing
_INTERRUPTED = "The rewriting was interrupted, so this is the port from before it."


def rewrite(given: ToEvolve, context: RunContext) -> Rewritten:
    """Have models rewrite kernels, and keep the best design if it clearly beats the tuned port."""
    kept = Rewritten(
        summary="", module=given.module, proof=given.proof, timing=given.timing, tpu=given.tpu
    )
    rating = rating_of(given.timing, given.tpu)
    assert rating
    if context.interrupted:
        return kept.model_copy(update={"summary": "interrupted", "notes": (_INTERRUPTED,)})
    trains = given.timing and can_time_training(given.module, context)
    if _is_at_the_roofline(rating) and not trains:  # the roofline is that of `forward`
        note = "No rewrite was asked for, because the port is at its roofline."
        return kept.model_copy(update={"summary": "skipped: at the roofline", "notes": (note,)})
    try:
        with _bench(given, context) as bench:
            return _evolved(bench.start(rating), bench, given, context)
    except KeyboardInterrupt:
        note = _INTERRUPTED
    except NoModelError:
        raise
    except FailureError as error:
        note = f"The rewriting failed, so this is the port from before it: {error.failure}"
    return kept.model_copy(update={"summary": "stopped", "notes": (note,)})


def _evolved(
    start: Design, bench: RunDesignBench, given: ToEvolve, context: RunContext
) -> Rewritten:
    seconds, began = tuning.seconds_for(context)[1], time.monotonic()
    if given.tpu and not given.tpu.tried:  # or a rewrite could win by its tuning alone
        start = _tuned(start, bench, seconds / 2)
        seconds -= time.monotonic() - began
    archive, target = DesignArchive(start), given.module.target
    request, at_once = context.request, context.settings.rewrites_at_once
    # A reply may take minutes, so the effort's own time does not throw one away.
    options = RewriteOptions(seconds, at_once, request.seed, is_deadline=bool(request.budget))
    optimizer = ModelOptimizer(
        context.router, RunTools(context), bench, context.briefing(given, target), archive, options
    )
    try:
        optimizer.evolve(lambda design: context.note(design_context.outcome(design)))
    except KeyboardInterrupt:
        optimizer.notes.append("The rewriting was interrupted, so this is the best so far.")
    best = archive.leader
    if best.number:
        start, best = bench.retimed([start, best])
        assert start.rating and best.rating
        best = best if best.rating.beats(start.rating) else start
    assert best.rating
    module, timing, tpu = bench.module(best), best.rating.timing, best.rating.tpu
    if best.number:
        modules.record_passed(context, module, bench.proof(best), timing, f"design {best.number}")
    reports = tuple(_report(each, start, best) for each in archive.designs[1:])
    stall = DoomLoop(
        pattern="stalled",
        attempt=len(reports),
        action="deliver",
        detail=optimizer.stalled or "",
        target=target,
    )
    return Rewritten(
        summary=wording.rewrites(reports),
        module=module,
        proof=bench.proof(best),
        timing=timing,
        tpu=tpu,
        designs=reports,
        doom_loops=(stall,) if optimizer.stalled else (),
        notes=tuple(optimizer.notes),
    )


def _tuned(start: Design, bench: RunDesignBench, seconds: float) -> Design:
    """Tune a port that no search has tuned, as each design will be."""
    assert start.rating
    code, rating = designs.tuned(
        start.code,
        start.rating,
        start.code,
        lambda trial: bench.rate(dataclasses.replace(start, code=trial)),
        seconds,
    )
    try:
        bench.verify(best := dataclasses.replace(start, code=code, rating=rating))
    except FailureError as error:
        if error.failure.kind == "unavailable":
            raise
        return start
    return best


def _report(design: Design, start: Design, best: Design) -> DesignReport:
    rating = best.rating if design.number == best.number else design.rating
    return DesignReport(
        number=design.number,
        kernel=design.kernel,
        idea=design.idea,
        author=design.author,
        parents=tuple(each.number for each in design.parents),
        verdict="delivered" if design.number == best.number else design.verdict,
        why=design.failure.message if design.failure else "",
        repairs=design.repairs,
        ms=rating.ms if rating else None,
        untuned_ms=design.untuned_ms,
        start_ms=start.ms,
        training_ms=_training_ms(rating),
        start_training_ms=_training_ms(start.rating),
        estimated=bool(start.rating and start.rating.is_estimate),
    )


def _training_ms(rating: Rating | None) -> float | None:
    return rating.training.median_ms if rating and rating.training else None


def _is_at_the_roofline(rating: Rating) -> bool:
    low, high = _AT_THE_ROOFLINE
    if rating.timing and (position := rating.timing.roofline):
        return position.exact and low <= position.share <= high and rating.timing.speedup >= 0.99
    return bool(rating.tpu and low <= (rating.tpu.roofline_ms or 0) / rating.ms <= high)


@contextlib.contextmanager
def _bench(given: ToEvolve, context: RunContext) -> Iterator[RunDesignBench]:
    work = capture.work(given, context)
    with tpu_steps.bench_for(given, context) if given.tpu else contextlib.nullcontext() as tpu:
        yield RunDesignBench(context, given.module, given.proof, work, tpu)
