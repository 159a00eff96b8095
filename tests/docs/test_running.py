"""Runs, as written, the manual's examples that need no model, network or other machine."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.manual import ROOT, fences, shell_lines

# What the manual calls the reader's own files.
FILES = {
    "kernels.py": "examples/rms_norm.py",
    "my_softmax.py": "tests/kernels/verdicts/softmax__good_masked.py",
}
LINES = {
    line: None
    for page, start in [
        ("README.md", "max-evol "),
        ("docs/usage.md", "max-evol "),
        ("docs/tpu.md", "max-evol "),
        ("docs/knowledge.md", "max-evol knowledge search "),
    ]
    for line in shell_lines(ROOT / page)
    if line.startswith(start)
}

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_project(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    shutil.copytree(ROOT / "examples", "examples")
    for name, original in FILES.items():
        shutil.copy(ROOT / original, name)


def python(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("line", LINES)
def test_a_command_runs(line):
    words = shlex.split(line)[1:]
    printed = python("-m", "max_evol", *words)
    if words[0] in ("port", "verify"):
        assert printed.startswith(("checked:", "verified:"))
    else:
        assert {"doctor": "triton", "knowledge": "1."}[words[0]] in printed


def test_the_python_example_ports_a_kernel():
    (code,) = fences(ROOT / "docs/usage.md", "python")
    assert "pallas" in Path(python("-c", code)).read_text()
