"""The hardware of a search: the run's own device, and whatever else its executor can spare."""

import contextlib
from collections.abc import Iterator

from max_evol.compiler.analysis.cost import WorkCount
from max_evol.compiler.schedule import TargetName
from max_evol.graph.context import RunContext
from max_evol.tools.bench.session import Bench
from max_evol.tools.executors.executor import Executor, LocalExecutor
from max_evol.tools.executors.worker import Worker
from max_evol.tools.search.device_measurer import DeviceMeasurer
from max_evol.tools.search.fleet import Fleet
from max_evol.tools.search.lowerer import Lowerer, without_data
from max_evol.tools.search.measurement_queue import MeasurementQueue
from max_evol.tools.search.records import Candidate
from max_evol.tools.verify.ladder import Ladder


def kernel_timer(context: RunContext, target: TargetName) -> DeviceMeasurer:
    """Return workers on the run's own device that time kernels, and check nothing."""
    folder, bench = context.folder.work / "launches" / target, context.bench(target)
    arguments = context.capture, target, folder, bench, None, context.request.lanes
    return context.workers.executor.place(DeviceMeasurer, *arguments, checking=False)


@contextlib.contextmanager
def opened(
    context: RunContext, target: TargetName, work: WorkCount | None, start: Candidate
) -> Iterator[DeviceMeasurer | Fleet]:
    """Start the measurer of a search: the local device, or a fleet on a remote executor."""
    capture, request, folder = context.capture, context.request, context.folder.work / "search"

    def measurer(executor: Executor, bench: Bench) -> DeviceMeasurer:
        ours = request.command == "port"
        arguments = capture, target, folder, bench, work, request.lanes
        return executor.place(DeviceMeasurer, *arguments, delivering=ours)

    def bench(executor: Executor) -> Bench:
        ladder = executor.place(Ladder, capture, target, folder / "ladder")
        source = executor.place(Worker, "source", folder / "source")
        return executor.place(Bench, capture, ladder, source, context.folder.home / "cache")

    executor = context.workers.executor
    own = measurer(executor, context.bench(target))
    if isinstance(executor, LocalExecutor):
        with own:
            yield own
        return
    with contextlib.ExitStack() as stack:
        others = [stack.enter_context(contextlib.closing(each)) for each in executor.others()]
        cpus = [stack.enter_context(contextlib.closing(each)) for each in executor.compilers()]
        placed = [executor.place(MeasurementQueue, own)]
        placed += [each.place(MeasurementQueue, measurer(each, bench(each))) for each in others]
        shapes = without_data(capture)
        lowerers = [each.place(Lowerer, shapes, target, folder / "lowerer") for each in cpus]
        with Fleet(placed, start.device, str(context.db.code(start)), lowerers) as fleet:
            yield fleet
