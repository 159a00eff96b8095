"""Hardware counters, with a script standing in for Nsight Compute."""

import pytest

from max_evol.capture.records import Case
from max_evol.failure import FailureError
from max_evol.tools.bench import counter_worker, counters
from max_evol.tools.bench.records import PortJob

JOB = PortJob("port.py", "hash", ("forward",), Case("bench", "bench", 0, (), {}, None, "", ""), ())
REPORT = """==PROF== Connected to process 7
"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"
"0","sum_kernel","lts__t_sector_hit_rate.pct","%","n/a"
"0","sum_kernel","dram__bytes_read.sum","byte","1,048,576"
"0","sum_kernel","launch__grid_size","","48"
"1","sum_kernel","launch__grid_size","","1"
"""


@pytest.fixture
def install_ncu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script):
        (tmp_path / "ncu").write_text(f'#!/bin/sh\necho "$@" > arguments\n{script}\n')
        (tmp_path / "ncu").chmod(0o755)

    return install


def read():
    counter_worker.prepare(JOB, list(counters.METRICS))
    return counters.described(counter_worker.report())


def test_each_kernels_first_launch_is_described_and_the_clocks_are_left_alone(install_ncu):
    install_ncu(f"echo a warning; echo compiled; read go; echo '{REPORT}' > ncu-report.csv")
    assert read() == {"sum_kernel": "48 programs, 1,048,576 bytes read from memory"}
    with open("arguments") as arguments:
        assert "--clock-control none" in arguments.read()


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (None, "not on PATH"),
        ("exit 9", "it exited with 9"),
        (
            "echo compiled; read go; echo '==ERROR== ERR_NVGPUCTRPERM' > ncu-report.csv; exit 1",
            "ncu failed: ERR_NVGPUCTRPERM",
        ),
    ],
)
def test_why_there_are_none_is_said(install_ncu, script, said):
    if script:
        install_ncu(script)
    with pytest.raises(FailureError, match=said):
        read()
