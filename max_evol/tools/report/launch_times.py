"""Sets the profiles of a port and of its source side by side, kernel by kernel."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from max_evol.tools.bench.records import CallProfile, kernel_in
from max_evol.tools.report.result import LaunchTime

_NOISE = 1.02  # of one short profile


def paired(
    port: CallProfile, source: CallProfile, kernels: Collection[str], *, training: bool
) -> list[LaunchTime]:
    """Return a row for each of `kernels` that ran, in the source's order, and one for all else."""
    theirs, ours = (_by_kernel(profile, kernels) for profile in (source, port))
    return [
        LaunchTime(training=training, kernel=name, source_ms=theirs[name], port_ms=ours[name])
        for name in sorted(theirs | ours, key=lambda name: name is None)
    ]


def total(rows: Sequence[LaunchTime], *, training: bool) -> LaunchTime | None:
    """Return the sum of one call's rows, if it has any."""
    own = [row for row in rows if row.training == training]
    source, port = sum(row.source_ms for row in own), sum(row.port_ms for row in own)
    whole = LaunchTime(training=training, kernel=None, source_ms=source, port_ms=port)
    return whole if own else None


def is_slower(row: LaunchTime) -> bool:
    return row.port_ms > _NOISE * row.source_ms


def _by_kernel(profile: CallProfile, kernels: Collection[str]) -> dict[str | None, float]:
    totals: dict[str | None, float] = defaultdict(float)
    for name, ms in profile.kernels.items():
        totals[kernel_in(name, kernels)] += ms
    return totals
