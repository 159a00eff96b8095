"""The search on one rig: explore, then hold the finals."""

import threading
from collections import Counter
from dataclasses import replace

from max_evol.tools.search import admission, archive, finals
from max_evol.tools.search.db import KernelDB
from max_evol.tools.search.evolution import Evolution
from max_evol.tools.search.explorer import Explorer, proposals_for
from max_evol.tools.search.jobs import Jobs
from max_evol.tools.search.ledger import Ledger, Progress
from max_evol.tools.search.records import Candidate, Options, Outcome, Stop
from max_evol.tools.search.rig import Rig
from max_evol.tools.search.space import Space
from max_evol.tools.search.strategy import Strategy


def search(
    space: Space,
    rig: Rig,
    db: KernelDB,
    start: Candidate,
    options: Options,
    *,
    strategy: Strategy | None = None,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
) -> Outcome:
    """Improves on `start`, which is verified, timed and recorded. Calling it again resumes.

    Ctrl-C, or `stop`, goes straight to the finals. A second Ctrl-C skips those too.
    """
    ledger = Ledger(db, start, space.knobs, progress)
    jobs = Jobs(rig, ledger)
    stopped: Stop = "interrupted"
    try:
        ledger.record(admission.placed(replace(start, verdict="verified"), space, ledger))
        proposals = proposals_for(space, db, ledger, options, strategy or Evolution(options.seed))
        explorer = Explorer(space, rig, ledger, jobs, options, proposals)
        stopped = explorer.run(stop or threading.Event())
    except KeyboardInterrupt:
        pass
    except BaseException:
        jobs.close()
        raise
    return save(conclude(ledger, jobs, rig, options, stopped), db)


def conclude(ledger: Ledger, jobs: Jobs, rig: Rig, options: Options, stopped: Stop) -> Outcome:
    """Holds the finals, and closes `jobs`."""
    try:
        deadline = 0.0 if stopped == "interrupted" else options.budget - finals.RETIME_SECONDS
        finals.verify_finalists(ledger, jobs, rig.lanes, deadline)
        jobs.abandon()
        field = finals.retime(ledger, rig)
    except KeyboardInterrupt:
        stopped, field = "interrupted", [ledger.start, ledger.fastest("verified")]
    finally:
        jobs.close()
    best = finals.winner(field, ledger.start)
    tied = {row.key for row in field if row.key != best.key and archive.is_tie(row, best)}
    tried = Counter[str](row.verdict for row in ledger.rows)
    return Outcome(best, ledger.start, tuple(sorted(tied)), dict(tried), stopped, ledger.seconds)


def save(outcome: Outcome, db: KernelDB) -> Outcome:
    if run := db.run(outcome.best.run_id):
        db.save_run(replace(run, best=outcome.best.key))
    return outcome
