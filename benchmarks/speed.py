"""Ports kernels on a GPU, then times each delivered port beside autotuned Triton."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import command, speed_table, tables
from benchmarks.session import Session
from benchmarks.speed_table import Row
from max_evol.failure import Failure, FailureError
from max_evol.tools.bench.session import COMPARE_ROUNDS, SCREEN_ROUNDS
from max_evol.tools.report.result import Result


def main() -> int:
    options = _options()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(options.jobs) as pool:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = folder.resolve()
        ports = list(pool.map(lambda source: _port(source, folder, options), options.kernels))
        rows = [row for row, _ in ports]
        sessions = [
            (row, Session(folder / "home", result, stack)) for row, result in ports if result.timing
        ]
        # All compile first, so that the card is quiet for the figures that count.
        list(pool.map(lambda pair: _warm(pair[0], pair[1], options.baselines), sessions))
        for row, session in sessions:
            with _noted(row):
                timing, row.rivals = session.time(COMPARE_ROUNDS)
                if isinstance(timing, Failure):
                    raise FailureError(timing)
                row.timing = timing
        tables.save(options.json, {"budget": options.budget, "kernels": rows})
    print(speed_table.render(rows))
    return 0 if all(row.timing for row in rows) else 1


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("kernels", nargs="*", type=_source, help="examples' names or case files; default: all")
    add("--target", default="auto")
    add("--budget", default="30s", help="of search, for each kernel; 0 for none")
    add(
        "--jobs", type=command.positive, default=1, help="kernels at once; timings still take turns"
    )
    add("--baselines", action="store_true", help="also plain XLA, FlexAttention, Pallas's defaults")
    add("--json", type=Path, default=Path("build/speed.json"), help="where to write the figures")
    add("--keep", type=Path, metavar="DIR", help="keep the ports, logs and kernel_db here")
    options = parser.parse_args()
    options.kernels = options.kernels or sorted(command.EXAMPLES.glob("*.py"))
    options.jobs = min(options.jobs, len(options.kernels))
    return options


def _source(text: str) -> Path:
    for path in (Path(text), command.EXAMPLES / f"{text}.py"):
        if path.is_file():
            return path.resolve()
    raise argparse.ArgumentTypeError(f"{text!r} is neither a file nor the name of an example")


def _port(source: Path, folder: Path, options: argparse.Namespace) -> tuple[Row, Result]:
    run = command.kept_port(
        source, folder, folder / "home", options.target, options.budget, options.jobs
    )
    result = run.result()
    row = Row(source.stem, result.target or options.target, result.status, run.seconds)
    row.versions = result.versions
    if result.search:
        row.tried, row.stopped = result.search.tried, result.search.stopped
    elif result.timing and options.budget != "0":
        row.problems += result.notes
    if problem := result.failure or result.not_timed:
        row.problems.append(str(problem))
    # Said at once, so that a benchmark that is cut short has still shown something.
    speed = f"{result.timing.speedup:.3f} of Triton's speed" if result.timing else problem
    steps = {step.step: round(step.seconds) for step in result.steps if step.seconds > 1}
    print(f"{row.kernel}: {row.status}, {speed}", file=sys.stderr)
    print(f"  search: {row.stopped} {row.tried}; seconds: {steps}", file=sys.stderr)
    return row, result


def _warm(row: Row, session: Session, baselines: bool) -> None:
    with _noted(row):
        if baselines:
            session.add_baselines()
        session.time(SCREEN_ROUNDS)


@contextlib.contextmanager
def _noted(row: Row) -> Iterator[None]:
    """Record a failure in the kernel's row, so that it does not cost the others' figures."""
    try:
        yield
    except FailureError as error:
        row.problems.append(str(error))


if __name__ == "__main__":
    sys.exit(main())
