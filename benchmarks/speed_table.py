"""The figures of the speed benchmark, and their tables."""

import statistics
from dataclasses import dataclass, field

from benchmarks import tables
from max_evol.failure import Failure
from max_evol.tools.bench.records import Measurement, Timing

_RIVALS = {"defaults": "Pallas defaults", "xla": "Plain XLA", "flex": "FlexAttention"}


@dataclass
class Row:
    """The figures of one kernel."""

    kernel: str
    target: str
    status: str
    seconds: float  # of the whole command
    tried: dict[str, int] = field(default_factory=dict)
    stopped: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    timing: Measurement | None = None
    rivals: dict[str, Timing | Failure] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def render(rows: list[Row]) -> str:
    parts = [_speeds(rows), _summary(rows)]
    parts += [f"{row.kernel}: {problem}" for row in rows for problem in _problems(row)]
    return "\n\n".join(filter(None, parts))


def _speeds(rows: list[Row]) -> str:
    rivals = [name for name in _RIVALS if any(name in row.rivals for row in rows)]
    headings = ["Kernel", "Target", "Status", "Triton, ms", "Port, ms", "Ratio", "Roofline"]
    headings += [*(_RIVALS[name] for name in rivals), "Candidates"]
    lines = [
        [
            row.kernel,
            f"`{row.target}`",
            row.status,
            *_figures(row.timing),
            *(_ratio(row.timing, row.rivals.get(name)) for name in rivals),
            sum(row.tried.values()) or 1,
        ]
        for row in rows
    ]
    return tables.markdown(headings, lines)


def _figures(timing: Measurement | None) -> list[str]:
    if timing is None:
        return ["not timed", "not timed", "", ""]
    times = [f"{side.median_ms:.4g} ± {side.spread:.1%}" for side in (timing.source, timing.port)]
    roof = timing.roofline
    share = f"{'' if roof.exact else 'about '}{roof.share:.0%}, {roof.bound}" if roof else ""
    return [*times, f"{timing.speedup:.3f}", share]


def _ratio(timing: Measurement | None, rival: Timing | Failure | None) -> str:
    if isinstance(rival, Failure):
        return "failed"
    return f"{timing.source.median_ms / rival.median_ms:.2f}" if timing and rival else ""


def _summary(rows: list[Row]) -> str:
    timings = [row.timing for row in rows if row.timing]
    if not timings:
        return "Nothing was timed."
    mean = statistics.geometric_mean(timing.speedup for timing in timings)
    versions = {name: version for row in rows for name, version in row.versions.items()}
    libraries = ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
    return (
        f"Geometric mean of the ratio: {mean:.3f}, over {len(timings)} of {len(rows)} kernels."
        f" {timings[0].device}; {tables.host()}; {libraries}."
    )


def _problems(row: Row) -> list[str]:
    failed = [(name, rival) for name, rival in row.rivals.items() if isinstance(rival, Failure)]
    return row.problems + [f"{_RIVALS[name]}: {rival.message[:300]}" for name, rival in failed]
