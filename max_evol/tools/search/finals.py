"""The end of a search: verify the fastest few, time them side by side, and choose."""

from dataclasses import replace

from max_evol.tools.failure import Failure
from max_evol.tools.search import archive
from max_evol.tools.search.archive import latency
from max_evol.tools.search.jobs import Jobs
from max_evol.tools.search.ledger import Ledger
from max_evol.tools.search.records import Candidate
from max_evol.tools.search.rig import Rig

FINALISTS = 4
CLEAR_GAIN = 1.02
RETIME_SECONDS = 1.5  # kept back from the budget

_WITHIN_REACH = 1.03  # a first, short timing may be off by about this much
_LATE_TRIES = 3


def verify_finalists(ledger: Ledger, jobs: Jobs, lanes: int, deadline: float) -> None:
    """Past the deadline it waits only for a leader that is clearly ahead of all that is safe."""
    late_tries = _LATE_TRIES
    while True:
        wanted = [row for row in _finalists(ledger, lanes) if row.verdict != "verified"]
        if late := ledger.seconds >= deadline:
            safe = latency(ledger.fastest("verified"))
            wanted = [row for row in wanted if latency(row) * CLEAR_GAIN < safe]
            if jobs.running("verify") & {row.key for row in wanted}:
                jobs.collect(block=True)
                continue
            if not wanted or not late_tries:
                return
            jobs.abandon()
            late_tries -= 1
        elif not wanted and not jobs.running("time"):
            return
        for row in wanted:
            if jobs.has_room and row.key not in jobs.running():
                jobs.submit("verify", row)
        jobs.collect(block=not late)


def retime(ledger: Ledger, rig: Rig) -> list[Candidate]:
    """The first port and the fastest verified candidates, with times that can be compared."""
    verified = [row for row in ledger.contenders() if row.verdict == "verified"]
    field = [
        ledger.start,
        *(row for row in _shortlist(verified, FINALISTS) if row is not ledger.start),
    ]
    results = rig.compare([ledger.code(row) for row in field])
    for row, result in zip(field, results, strict=True):
        if not isinstance(result, Failure):
            ledger.record(replace(row, measurement=result))
        elif row is not field[0]:
            ledger.record(replace(row, verdict="failed", failure=result))
    return [ledger[row.key] for row in field if ledger[row.key].verdict == "verified"]


def winner(field: list[Candidate], start: Candidate) -> Candidate:
    """A gain within the noise is no reason to replace the first port, but smaller tiles are."""
    best = archive.fittest(field)
    level = archive.is_tie(start, min(field, key=latency))
    return start if level and (start.tile_volume or 0) <= (best.tile_volume or 0) else best


def _finalists(ledger: Ledger, lanes: int) -> list[Candidate]:
    contenders = ledger.contenders()
    reach = latency(contenders[0]) * _WITHIN_REACH
    return _shortlist([row for row in contenders if latency(row) <= reach], min(FINALISTS, lanes))


def _shortlist(fastest_first: list[Candidate], count: int) -> list[Candidate]:
    """Room is kept for the one that would win a tie with the leader."""
    rows = [fastest_first[0], archive.fittest(fastest_first), *fastest_first]
    return list({row.key: row for row in rows}.values())[:count]
