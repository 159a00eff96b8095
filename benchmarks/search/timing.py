"""Times a grid of one kernel's schedules on a GPU, and writes it as a table."""

import argparse
import ast
import contextlib
import itertools
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from benchmarks import command
from benchmarks.search.table import ScheduleTable
from max_evol.capture.records import Source
from max_evol.compiler import build
from max_evol.compiler.ir.static import Number
from max_evol.compiler.schedule import Knob, Schedule
from max_evol.failure import FailureError
from max_evol.graph.tracing import capture_source, trace_source
from max_evol.tools.bench.session import Bench
from max_evol.tools.executors.worker import Worker
from max_evol.tools.search import genomes
from max_evol.tools.search.device_measurer import DeviceMeasurer
from max_evol.tools.search.space import ScheduleSpace, Space
from max_evol.tools.verify.ladder import Ladder

type KnobChoices = tuple[str, tuple[Number, ...]]

_METHOD = "The sum of the kernels' CUPTI times, each the least of three means, by {} workers."
_POLL_SECONDS = 0.05


def main() -> int:
    began, options = time.monotonic(), _options()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        source = stack.enter_context(Worker("source", folder / "source")).start()
        try:
            capture = capture_source(source, Source(str(options.source)), folder / "capture", 0)
            if capture.bench.inputs_file is None:
                raise ValueError("there is no NVIDIA GPU here, so nothing can be timed")
            ladder = stack.enter_context(Ladder(capture, options.target, folder / "ladder"))
            bench = Bench(capture, ladder, source, folder / "cache")
            measurer = stack.enter_context(
                DeviceMeasurer(
                    capture, options.target, folder, bench, None, options.workers, checking=False
                )
            )
            space = ScheduleSpace(trace_source(source, capture), options.target, capture.bench.name)
            knobs, fixed = narrowed(space.knobs, options.knobs)
            bench.source_configs()  # before the threads, each of which would autotune the source
            print(f"ready after {time.monotonic() - began:.0f} s", file=sys.stderr)
            method = _METHOD.format(measurer.workers)
            empty = ScheduleTable(
                capture.name, options.target, bench.card.name, method, knobs, fixed, (), (), ()
            )
            table = timed(empty, space, measurer, began + options.seconds)
        except (FailureError, ValueError) as error:
            print(error, file=sys.stderr)
            return 1
        table.save(options.out)
        print(f"{options.out}: {len(table.ms)} modules, {table.ms.count(None)} of which failed")
    return 0 if any(table.ms) else 1


def narrowed(
    offered: Sequence[Knob], asked: Sequence[KnobChoices]
) -> tuple[tuple[Knob, ...], dict[str, Number]]:
    """Return the knobs that vary, and the values of the rest. Raise ValueError for a bad one."""
    knobs = {knob.name: replace(knob, choices=(knob.default,)) for knob in offered}
    allowed = {knob.name: knob.choices for knob in offered}
    for name, values in asked:
        if not set(values) <= set(allowed.get(name, ())):
            raise ValueError(f"{name} cannot take {values}. The knobs are {allowed}")
        choices = tuple(choice for choice in allowed[name] if choice in values)
        default = knobs[name].default if knobs[name].default in choices else choices[0]
        knobs[name] = replace(knobs[name], default=default, choices=choices)
    fixed = {name: knob.default for name, knob in knobs.items() if len(knob.choices) == 1}
    return tuple(knob for name, knob in knobs.items() if name not in fixed), fixed


def timed(
    empty: ScheduleTable, space: Space, measurer: DeviceMeasurer, deadline: float
) -> ScheduleTable:
    """Fill in a table, in random order, so that one which the deadline cuts short is a sample."""
    schedules = [
        Schedule(empty.fixed | genomes.to_values(empty.knobs, genome)) for genome in empty.grid
    ]
    codes: dict[int, str] = {}
    jobs: dict[str, Future[dict[str, float]]] = {}
    with ThreadPoolExecutor(measurer.workers) as pool:
        for index in random.Random(0).sample(range(len(schedules)), len(schedules)):
            if time.monotonic() > deadline:
                break
            with contextlib.suppress(FailureError):
                if space.min_smem_bytes(schedules[index]) <= measurer.card.shared_memory:
                    codes[index] = code = space.write(schedules[index])
                    if code not in jobs:
                        jobs[code] = pool.submit(measurer.kernel_times, code, training=False)
        done = wait(jobs.values(), max(deadline - time.monotonic(), 0)).done
        pool.shutdown(wait=False, cancel_futures=True)
        while any(job.running() for job in jobs.values()):
            measurer.interrupt()
            time.sleep(_POLL_SECONDS)
    if left := len(jobs) - len(done):
        print(f"out of time: at least {left} modules are left out", file=sys.stderr)
    finished = [code for code, job in jobs.items() if job in done]
    numbers = dict(zip(finished, itertools.count()))
    return replace(
        empty,
        modules=tuple(numbers.get(codes.get(index, "")) for index in range(len(schedules))),
        tile_volumes=tuple(space.tile_volume(schedule) or 0 for schedule in schedules),
        ms=tuple(_total_ms(jobs[code]) for code in finished),
    )


def _total_ms(job: Future[dict[str, float]]) -> float | None:
    try:
        return round(sum(job.result().values()), 5)
    except FailureError as error:
        if error.failure.kind == "unavailable":
            raise
        print(f"failed: {error.failure.message[:150]}", file=sys.stderr)
        return None


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search.timing", description=__doc__)
    add = parser.add_argument
    add("source", type=lambda text: Path(text).resolve(), help="a case file")
    add("knobs", nargs="+", type=_choices, metavar="KNOB=A,B", help="the rest keep their defaults")
    add("--out", type=Path, required=True, help="where to write the table")
    add("--target", default="gpu", choices=build.TARGETS)
    add("--workers", type=command.positive, help="default: as many as a search would have")
    add("--seconds", type=command.positive, default=3600, help="leave out what is not done by then")
    return parser.parse_args()


def _choices(text: str) -> KnobChoices:
    name, _, values = text.partition("=")
    try:
        return name, tuple(ast.literal_eval(f"[{values},]"))
    except (SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not like num_stages=2,3") from None


if __name__ == "__main__":
    sys.exit(main())
