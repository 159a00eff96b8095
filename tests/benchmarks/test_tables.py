"""The tables, from made-up figures."""

import json

from benchmarks import large_db, speed_table, tables
from benchmarks.speed_table import Row
from max_evol.failure import Failure
from max_evol.tools.bench.records import Measurement, Roofline, Timing
from max_evol.tools.search.db import KernelDB


def timed(name, ms, **more):
    roofline = Roofline(0.25, "memory", 0.25 / ms, 0, 1, exact=True)
    timing = Measurement("", "card", Timing(ms, 0.01, 24), Timing(1.0, 0.002, 24), 1 / ms, roofline)
    return Row(name, "gpu", "verified", 1.0, timing=timing, **more)


def test_shortfalls_and_failures_stay_in_the_table(tmp_path):
    rivals = {"xla": Timing(4.0, 0.0, 24), "flex": Failure("benchmark", "crash", "it broke")}
    rows = [
        timed("fast", 0.5, rivals=rivals),
        timed("slow", 8.0),
        Row("refused", "gpu", "unsupported", 1.0, problems=["no such operation"]),
    ]
    text = speed_table.render(rows)
    assert "| 1 ± 0.2% | 0.5 ± 1.0% | 2.000 | 50%, memory | 0.25 | failed |" in text
    assert "| refused | `gpu` | unsupported | not timed |" in text
    for part in ("0.500, over 2 of 3", "it broke", "no such operation"):
        assert part in text
    tables.save(tmp_path / "speed.json", {"kernels": rows})
    saved = json.loads((tmp_path / "speed.json").read_text())
    assert (saved["format_version"], saved["kernels"][1]["timing"]["speedup"]) == (1, 0.125)


def test_the_large_database_has_the_size_that_it_claims(tmp_path):
    large_db.measure(tmp_path / "db", 600)
    with KernelDB(tmp_path / "db") as db:
        assert 600 <= sum(db.count(run.id) for run in db.runs()) < 620
