"""Steps 10 and 11: time the port on the hardware, then search for a faster one."""

import functools

from max_evol.agents.records import PortModule
from max_evol.compiler.targets import targets
from max_evol.failure import Failure, FailureError
from max_evol.graph import modules, search_devices
from max_evol.graph.context import RunContext
from max_evol.graph.contracts import Evolved, Timed, ToEvolve, ToTime
from max_evol.graph.design_bench import REWRITE, rating_of
from max_evol.graph.events import Event
from max_evol.graph.modules import pinned
from max_evol.graph.steps import capture, rivals, tpu
from max_evol.graph.toolbox import agents_for
from max_evol.tools.report import wording
from max_evol.tools.report.result import DoomLoop, SearchSummary
from max_evol.tools.search import islands
from max_evol.tools.search.fleet import Fleet
from max_evol.tools.search.loop import search
from max_evol.tools.search.records import Candidate, SearchOptions, SearchOutcome
from max_evol.tools.search.space import ScheduleSpace, Space
from max_evol.tools.search.text_space import TextSpace
from max_evol.tools.verify.cards import CARDS
from max_evol.tools.verify.records import Numerics

BUDGET_SECONDS = {"quick": 30.0, "full": 180.0}
_WITH_A_MODEL = 5  # times as long, for one reply can take all of a quick search
_FOR_THE_WHOLE_PORT = 0.5  # of the budget, where both kinds of search run


def benchmark(given: ToTime, context: RunContext) -> Timed:
    """Recheck the module at benchmark size and time it, or say why that cannot be done."""
    if targets()[given.module.target].platform == "tpu":
        return tpu.benchmark(given, context)
    module, proof, timing = given.module, given.proof, None
    why_not = _obstacle(given, context)
    if why_not is None:
        try:
            proof = proof.joined(context.ladder(module.target).recheck(pinned(module)))
            work = capture.work(given, context)
            timing = context.bench(module.target).measure(module.path, work, sha256=module.sha256)
        except FailureError as error:
            if error.failure.kind != "unavailable":
                raise
            why_not = error.failure.message
    modules.record_passed(context, module, proof, timing)
    not_timed = None if timing else f"nothing was timed: {why_not}"
    summary = wording.speed(timing) if timing else str(not_timed)
    return Timed(summary=summary, module=module, proof=proof, timing=timing, not_timed=not_timed)


def seconds_for(context: RunContext) -> tuple[float, float]:
    """Return the time for schedules, and then for a model's rewrites."""
    request = context.request
    usual = BUDGET_SECONDS.get(request.effort, 0.0)
    if not (usual and context.router.has("optimizer")):
        return usual and (request.budget or usual), 0.0
    whole = request.budget or usual * _WITH_A_MODEL
    return whole / _WITH_A_MODEL, whole - whole / _WITH_A_MODEL


def evolve(given: ToEvolve, context: RunContext) -> Evolved:
    """Search for a faster schedule. If the search fails, the first port stands."""
    seconds, for_rewrites = seconds_for(context)
    on_a_tpu = targets()[given.module.target].platform == "tpu"
    best = tpu.evolve(given, context, seconds) if on_a_tpu else _on_a_gpu(given, context, seconds)
    if not for_rewrites or _was_interrupted(best, context):
        return best
    if rating_of(best.timing, best.tpu):
        return best.model_copy(update={"next": "rewrite"})
    note = "No model was asked for rewrites, because there is no time or estimate to rank them by."
    return best.model_copy(update={"notes": (*best.notes, note)})


def _on_a_gpu(given: ToEvolve, context: RunContext, seconds: float) -> Evolved:
    """Search the whole port, or each kernel by itself where it has several.

    Only the former can use more than one GPU, or tune a kernel that no training step runs.
    """
    apart = 0.0
    if given.timing and not context.interrupted and rivals.can_tune_apart(given.module, context):
        shared = context.workers.executor.capacity() > 1 or rivals.has_inference_kernels(context)
        apart = seconds * (1 - _FOR_THE_WHOLE_PORT * shared)
    if apart and apart == seconds:
        best = _unchanged(given, "no kernel was faster with another config")
    else:
        best = _searched(given, context, seconds - apart)
    return (
        best if _was_interrupted(best, context) else rivals.challenge(best, given, context, apart)
    )


def _was_interrupted(best: Evolved, context: RunContext) -> bool:
    stopped = best.search.stopped if best.search else best.summary
    return context.interrupted or stopped == "interrupted"


def _unchanged(given: ToEvolve, summary: str, notes: tuple[str, ...] = ()) -> Evolved:
    return Evolved(
        summary=summary,
        module=given.module,
        proof=given.proof,
        timing=given.timing,
        not_timed=given.not_timed,
        notes=notes,
    )


def _searched(given: ToEvolve, context: RunContext, seconds: float) -> Evolved:
    unchanged = functools.partial(_unchanged, given)
    if context.request.effort == "none":
        return unchanged(summary="skipped: the effort is none")
    if given.timing is None:
        return unchanged(summary="skipped: a search needs timings")
    if context.interrupted:
        note = "The search was interrupted, so this is the first port that passed."
        return unchanged(summary="interrupted", notes=(note,))
    try:
        return _search(given, context, seconds)
    except FailureError as error:
        note = f"The search failed, so this is the first port that passed: {error.failure}"
        return unchanged(summary=f"stopped: {error.failure.message}", notes=(note,))


def _search(given: ToEvolve, context: RunContext, seconds: float) -> Evolved:
    first, request, db = given.module, context.request, context.db
    start = db.candidate(context.folder.id, modules.row(context, first).key)
    assert start is not None
    space = _space(first, given.timing.source_configs if given.timing else {}, context)
    briefing = context.briefing(given, first.target)
    strategy = agents_for(context).optimizer.strategy(briefing, request.seed)
    recall = "memory" not in request.experiment.without
    options = SearchOptions(budget=seconds, seed=request.seed, recall=recall)
    with search_devices.opened(
        context, first.target, capture.work(given, context), start
    ) as measurer:
        progress = functools.partial(_report_progress, context)
        if isinstance(measurer, Fleet):
            outcome = islands.search(
                space, measurer, db, start, options, strategy=strategy, progress=progress
            )
        else:
            outcome = search(
                space, measurer, db, start, options, strategy=strategy, progress=progress
            )
        report = measurer.report(outcome.best.sha256) if outcome.best.key != start.key else None
    # The devices are free now, so a lost host can have one again for the check below.
    best, module, proof = outcome.best, first, given.proof
    if best.key != start.key:
        module = _written(best, first, context)
        proof = report or _check_again(module, context)
    summary = SearchSummary(
        tried=outcome.tried,
        stopped=outcome.stopped,
        seconds=outcome.seconds,
        first_ms=outcome.start.latency_ms,
        tie=best.key == start.key or start.key in outcome.tied,
    )
    return Evolved(
        summary=wording.search(summary),
        module=module,
        proof=proof,
        timing=best.measurement,
        search=summary,
        doom_loops=_stalls(outcome, first),
        notes=tuple(measurer.notes) if isinstance(measurer, Fleet) else (),
    )


def _written(best: Candidate, first: PortModule, context: RunContext) -> PortModule:
    rewritten = best.mutation.startswith(REWRITE)  # in a run that release 0.1.0 began
    return modules.write(
        context,
        str(context.db.code(best)).encode(),
        target=first.target,
        schedule=best.schedule,
        mutation=best.mutation,
        author=best.mutation.removeprefix(REWRITE) if rewritten else first.author,
        parent=best.parent,
    )


def _stalls(outcome: SearchOutcome, first: PortModule) -> tuple[DoomLoop, ...]:
    stall = DoomLoop(
        pattern="stalled",
        attempt=sum(outcome.tried.values()),
        action="deliver",
        detail="the search had stopped finding gains",
        target=first.target,
    )
    return (stall,) if outcome.stopped == "stalled" else ()


def _obstacle(given: ToTime, context: RunContext) -> str | None:
    """Return why the port cannot be timed against its source, or None."""
    source, port = context.capture.device != "cpu", given.proof.status == "verified"
    if source and port:
        return None
    if source and context.request.chip in CARDS:
        return f"the port is for {context.request.chip}, and JAX sees no such card here"
    if source:
        return f"JAX cannot run this target on {context.capture.device}. See `max-evol doctor`"
    if port:
        return "PyTorch sees no GPU, so there is no source to time against"
    return "there is no accelerator here"


def _space(module: PortModule, chosen: dict[str, str], context: RunContext) -> Space:
    """Return what the search may vary: the schedule, or the literals of a module without one."""
    if module.schedule:
        return ScheduleSpace(context.program, module.target, context.capture.bench.name, chosen)
    try:
        return TextSpace(modules.read(module, "evolve").decode())
    except UnicodeDecodeError:
        raise FailureError(Failure("evolve", "usage", "it can only edit a UTF-8 file")) from None


def _check_again(module: PortModule, context: RunContext) -> Numerics:
    ladder = context.ladder(module.target)
    return ladder.verify(pinned(module)).joined(ladder.recheck(pinned(module)))


def _report_progress(context: RunContext, candidate: Candidate, best: Candidate) -> None:
    if candidate.key == best.key and best.latency_ms:
        context.emit(Event("evolve", "note", f"{best.latency_ms:.4g} ms by {best.mutation}"))
    tried = wording.count(context.db.count(context.folder.id), "candidate")
    text = f"{tried}, best {best.latency_ms or 0:.4g} ms (Ctrl-C delivers the best so far)"
    context.emit(Event("evolve", "started", text))
