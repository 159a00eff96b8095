"""Hardware counters of a port's kernels, from Nsight Compute where that is installed."""

import csv
import functools
from dataclasses import replace
from pathlib import Path

from max_evol.capture.records import Capture
from max_evol.tools.bench import lock
from max_evol.tools.bench.records import Card, PortJob
from max_evol.tools.bench.session import HasWorker
from max_evol.tools.bench.training import training_case

# Each of Nsight Compute's metrics, and how it is put in words.
METRICS = {
    "launch__grid_size": "{:,.0f} programs",
    "launch__waves_per_multiprocessor": "{:.2f} waves",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "{:.0f}% occupancy",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "memory {:.0f}% busy",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "multiprocessors {:.0f}% busy",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor cores {:.0f}% busy",
    "dram__bytes_read.sum": "{:,.0f} bytes read from memory",
    "lts__t_sector_hit_rate.pct": "{:.0f}% hits in L2",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum": "{:,.0f} bank conflicts",
}
_WORKER = "max_evol.tools.bench.counter_worker"
_SECONDS = 120.0


class CounterReader:
    """Profiles a candidate's call or training step, confined as the candidates' worker is."""

    def __init__(self, capture: Capture, ladder: HasWorker) -> None:
        self._capture, self._ladder = capture, ladder

    def read(self, path: Path, sha256: str, training: bool) -> dict[str, str]:
        """Describe each kernel's first launch, by its name. Raise FailureError if ncu cannot."""
        step = training_case(self._capture) if training else None
        case = replace(step or self._capture.bench, reference_file=None)
        job = PortJob(str(path), sha256, ("forward", *self._capture.launchers), case, ())
        call = functools.partial(self._ladder.worker.call, step="benchmark", timeout=_SECONDS)
        call(f"{_WORKER}:prepare", None, job, list(METRICS))
        with lock.exclusive(call("max_evol.tools.bench.driver:card", Card)):
            return described(call(f"{_WORKER}:report", str))


def described(report: str) -> dict[str, str]:
    """Put the table of `ncu --csv` in words. A metric that the card lacks is left out."""
    kernels: dict[str, dict[str, float]] = {}
    for row in csv.DictReader(line for line in report.splitlines() if line.startswith('"')):
        if row["Metric Value"] != "n/a":
            values = kernels.setdefault(row["Kernel Name"], {})
            values.setdefault(row["Metric Name"], float(row["Metric Value"].replace(",", "")))
    return {
        kernel: ", ".join(text.format(values[m]) for m, text in METRICS.items() if m in values)
        for kernel, values in kernels.items()
    }
