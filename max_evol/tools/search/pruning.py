"""Turns a proposal into a module, unless it can be settled without the device."""

from dataclasses import replace

from max_evol.compiler.schedule import Schedule
from max_evol.failure import Failure, FailureError
from max_evol.tools.search import archive, genomes
from max_evol.tools.search.genomes import Genome
from max_evol.tools.search.history import SearchHistory
from max_evol.tools.search.mutations import is_size
from max_evol.tools.search.records import Candidate, sha256
from max_evol.tools.search.space import Space
from max_evol.tools.search.strategy import Proposal

# Registers hold about as much as shared memory. Tiles far beyond both spill, and compile slowly.
_MOST_VOLUME = 4


def build_or_prune(
    proposal: Proposal, space: Space, history: SearchHistory, shared_memory: int
) -> tuple[Candidate, str | None]:
    """Return a proposal's candidate, and its code if it should be run.

    The candidate is then "pending". Otherwise it has its verdict already.
    """
    start = history.start
    history.seen.add(proposal.content)
    # What the debugger mended in the first port, its addressing say, stays mended. So do the
    # values of knobs that this search does not vary, such as a backward kernel's.
    first = start.schedule or Schedule()
    values = first.values | genomes.to_values(space.knobs, proposal.content)
    schedule = replace(first, values=values)
    candidate = Candidate(
        start.run_id, "", schedule, proposal.mutation, proposal.parent,
        device=start.device, versions=start.versions,
    )  # fmt: skip
    try:
        candidate = with_archive_cell(candidate, space, history)
        _check_memory(candidate, space.min_smem_bytes(schedule), history, shared_memory)
        code = space.write(schedule)
    except FailureError as error:
        if error.failure.kind == "unavailable":
            raise
        return replace(candidate, verdict="pruned", failure=error.failure), None
    candidate = replace(candidate, sha256=sha256(code))
    if candidate.sha256 in history.modules:
        return replace(candidate, verdict="duplicate"), None
    history.modules[candidate.sha256] = proposal.content
    return candidate, code


def with_archive_cell(candidate: Candidate, space: Space, history: SearchHistory) -> Candidate:
    """Fill in a candidate's tile volume, and its cell in the archive."""
    volume = space.tile_volume(candidate.schedule or Schedule())
    cell = archive.cell(space.knobs, history.genome(candidate), volume)
    return replace(candidate, tile_volume=volume, cell=cell)


def why_too_large(needed: int, volume: int, first_volume: int, limit: int) -> str | None:
    """Say why a schedule cannot fit on a chip with `limit` bytes of shared memory, if so."""
    if needed > limit:
        return f"needs at least {needed:,} bytes of shared memory, and the card has {limit:,}"
    if volume > max(_MOST_VOLUME * limit, first_volume):
        return f"its tiles hold {volume:,} bytes, far more than fits on chip"
    return None


def _check_memory(candidate: Candidate, needed: int, history: SearchHistory, limit: int) -> None:
    """Raise FailureError if the candidate cannot fit on chip."""
    volumes = candidate.tile_volume or 0, history.start.tile_volume or 0
    message = why_too_large(needed, *volumes, limit)
    if not message and (smaller := _smaller_overflow(candidate, history)):
        message = f"candidate {smaller.key} overflowed, and this one is only larger"
    if message:
        raise FailureError(Failure("evolve", "on_chip_memory", message))


def _smaller_overflow(candidate: Candidate, history: SearchHistory) -> Candidate | None:
    """Find a candidate that overflowed, and is no larger than this one in any knob."""
    genome = history.genome(candidate)

    def within(other: Genome) -> bool:
        return all(
            theirs <= ours if is_size(knob) else theirs == ours
            for knob, ours, theirs in zip(history.knobs, genome, other, strict=True)
        )

    for row in history.rows:
        if (
            row.verdict == "failed"
            and row.schedule
            and history.is_in_space(row)
            and row.failure
            and row.failure.kind == "on_chip_memory"
            and (row.tile_volume or 0) <= (candidate.tile_volume or 0)
            and within(history.genome(row))
        ):
            return row
    return None
