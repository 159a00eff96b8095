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
    for folder in ("examples", "tests/kernels"):
        shutil.copytree(ROOT / folder, folder)
    for name, original in FILES.items():
        shutil.copy(ROOT / original, name)


def python(*words, exit_code=0):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("line", LINES)
def test_a_command_runs(line):
    words = shlex.split(line)[1:]
    printed = python("-m", "max_evol", *words)
    if words[0] in ("port", "verify"):
        assert printed.startswith(("checked:", "verified:"))
    else:
        expected = {"doctor": "triton", "knowledge": "1.", "explain": "rms_norm_kernel"}
        assert expected[words[0]] in printed


def test_the_wrong_port_fails_as_shown():
    page = ROOT / "docs/verification.md"
    line, shown = shell_lines(page)[0], fences(page, "text")[0]
    printed = python("-m", "max_evol", *shlex.split(line)[1:], exit_code=1)
    assert " ".join(shown.split()) in " ".join(printed.split())


def test_the_gradient_example_differentiates_its_port():
    page = ROOT / "docs/gradients.md"
    (line,), (code,) = shell_lines(page), fences(page, "python")
    python("-m", "max_evol", *shlex.split(line)[1:])
    assert code.endswith(f"# {python('-c', code)}\n")


def test_the_python_example_ports_a_kernel():
    (code,) = fences(ROOT / "docs/usage.md", "python")
    assert "pallas" in Path(python("-c", code)).read_text()
