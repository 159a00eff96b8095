"""Each kernel beside the source's, from made-up profiles."""

import pytest

from max_evol.tools.bench.records import CallProfile, Measurement, Timing
from max_evol.tools.report import launch_times, wording
from max_evol.tools.report.result import LaunchTime, Result


def test_kernels_are_paired_by_their_longest_name():
    source = {"fill": 0.5, "_fwd": 1.0, "_fwd_o": 2.0, "dropped": 4.0}
    port = {"fwd_o_mosaic_gpu_kernel": 3.0, "_fwd_float32": 0.25, "_fwd_traced": 0.5, "pad": 8.0}
    kernels = "_fwd_o", "_fwd", "dropped", "unused"
    rows = launch_times.paired(CallProfile(port, 0), CallProfile(source, 0), kernels, training=True)
    found = [(row.kernel, row.source_ms, row.port_ms) for row in rows]
    assert found == [("_fwd", 1, 0.75), ("_fwd_o", 2, 3), ("dropped", 4, 0), (None, 0.5, 8)]


@pytest.mark.parametrize(
    ("forward", "step", "opening"),
    [
        (1.004, 1.01, "the port matches"),
        (2.0, 0.5, "slower than the source, at 0.50 times its speed forward. The port matches"),
        (0.5, 2.0, "slower than the source, at 0.50 times its speed in a training step. The"),
        (2.0, 4.0, "slower than the source, at 0.50 times its speed forward and 0.25 times"),
    ],
)
def test_a_port_that_is_slower_says_so_first(forward, step, opening):
    timing = Measurement("", "card", Timing(forward, 0.0, 8), Timing(1.0, 0.0, 8), 1 / forward)
    row = LaunchTime(training=True, kernel="k", source_ms=1.0, port_ms=step)
    result = Result(status="verified", command="port", source="k", timing=timing, launches=(row,))
    assert wording.verdict(result).startswith(opening)
