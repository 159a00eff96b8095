"""The command as a user runs it, with every real tool behind it."""

import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from max_evol.compiler.build import TARGETS
from tests.compiler.tpu.harness import needs_libtpu

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
VERDICTS = ROOT / "tests" / "kernels" / "verdicts"
COMMAND = [sys.executable, "-m", "max_evol"]
PASSING = ("checked", "verified")

UNSUPPORTED = """\
import torch
import triton
import triton.language as tl


@triton.jit
def add_up(x_ptr, total_ptr):
    x = tl.load(x_ptr + tl.program_id(0)).to(tl.float16, fp_downcast_rounding="rtz")
    tl.atomic_add(total_ptr, x.to(tl.float32))


def run(x):
    total = torch.zeros(1, device=x.device)
    add_up[(x.numel(),)](x, total)
    return total
"""


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def max_evol(*arguments):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments), "--json"], capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done, json.loads(done.stdout)


def explain(*arguments):
    command = [*COMMAND, "explain", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def other_inputs(name, example):
    import torch

    make = example.get("_inputs")
    return {
        "softmax": lambda: [[torch.randn(5, 64)], [torch.randn(19, 1111)]],
        "rms_norm": lambda: [
            [torch.randn(shape).bfloat16(), torch.randn(shape[-1]).bfloat16()]
            for shape in [(2, 5, 1000), (1, 9, 64)]
        ],
        "matmul": lambda: [make(33, 200, 264), make(256, 64, 128)],
        "moe_grouped_matmul": lambda: [make(3, 5, 256, 512), make(6, 2, 64, 256)],
        "block_sparse_attention": lambda: [
            make(2, 1, 768, 64, 2, torch.bfloat16),
            make(1, 3, 256, 128, 1, torch.bfloat16),
        ],
    }[name]()


@pytest.mark.parametrize(
    "name",
    [
        "rms_norm",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("block_sparse_attention", "softmax", "matmul", "moe_grouped_matmul")
        ),
    ],
)
def test_an_example_ports_and_is_right_at_other_sizes(name, tmp_path):
    import jax
    import torch

    done, result = max_evol("port", EXAMPLES / f"{name}.py", "--effort", "none")
    assert (done.returncode, result["status"] in PASSING) == (0, True), done.stderr
    assert result["module"] == str(tmp_path / "ports" / name / f"{name}_pallas.py")
    example, port = runpy.run_path(EXAMPLES / f"{name}.py"), runpy.run_path(result["module"])
    torch.manual_seed(0)
    for inputs in other_inputs(name, example):
        arrays = [jax.device_put(jax.dlpack.from_dlpack(x), jax.devices()[0]) for x in inputs]
        got = np.asarray(jax.jit(port["forward"])(*arrays), np.float32)
        want = example["expected"](*inputs)
        # A few roundings to the output's dtype, for an element or for a typical one beside it.
        slack = max(4 * torch.finfo(want.dtype).eps, 1e-5)
        want = want.float().numpy()
        np.testing.assert_allclose(got, want, rtol=slack, atol=slack * np.abs(want).mean())


@pytest.mark.slow
def test_the_delivered_test_passes_alone_and_fails_for_a_broken_port():
    _, result = max_evol("port", EXAMPLES / "softmax.py", "--effort", "none")
    module = Path(result["module"])
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-x", result["tests"]]
    assert subprocess.run(pytest_command, capture_output=True).returncode == 0
    with module.open("a") as file:
        file.write("\n_right = forward\nforward = lambda x: _right(x) * 1.01\n")
    assert subprocess.run(pytest_command, capture_output=True).returncode == 1


@pytest.mark.parametrize(
    ("text", "code", "status", "told"),
    [
        (None, 2, "error", "kernel.py: no such file"),
        ("def run(x:\n", 2, "error", "kernel.py:1: syntax error"),
        ("def run(x):\n    return x + 1\n", 2, "error", "no Triton kernel"),
        (UNSUPPORTED, 1, "unsupported", 'kernel.py:8: fp_downcast_rounding="rtz"'),
    ],
    ids=["missing", "syntax", "no kernel", "unsupported"],
)
def test_a_bad_source_is_refused_in_a_few_words(text, code, status, told):
    if text:
        Path("kernel.py").write_text(text)
    done, result = max_evol("port", "kernel.py:run", "--input", "f32[8]")
    assert (done.returncode, result["status"], result["module"]) == (code, status, None)
    assert told in done.stderr
    assert len(result["failure"]["message"]) < 300
    explained = explain("kernel.py:run", "--input", "f32[8]")
    assert (explained.returncode, explained.stdout) == (code, "")
    assert told in explained.stderr


@pytest.mark.parametrize(("name", "code"), [("good_masked", 0), ("bad_no_max", 1)])
def test_verify(name, code):
    candidate = VERDICTS / f"softmax__{name}.py"
    done, result = max_evol("verify", VERDICTS / "softmax.py", candidate, "--target", "gpu-triton")
    assert (done.returncode, result["module"]) == (code, str(candidate)), done.stderr
    assert (result["failure"] or {}).get("kind") == ("mismatch" if code else None)
    assert not Path("ports").exists()


@pytest.mark.parametrize(
    "target",
    [pytest.param(name, marks=needs_libtpu) if name == "tpu" else name for name in TARGETS],
)
def test_each_command_runs_to_its_end(target):
    source = VERDICTS / "softmax.py"

    def passing(*arguments):
        done, result = max_evol(*arguments)
        assert (done.returncode, result["status"] in PASSING) == (0, True), done.stderr
        assert result["target"] == target
        return result

    brief, full = (explain(source, "--target", target, *flags) for flags in ([], ["--passes"]))
    assert (brief.returncode, full.returncode) == (0, 0), brief.stderr + full.stderr
    assert "softmax_kernel" in brief.stdout
    assert len(full.stdout) > len(brief.stdout)
    port = passing("port", source, "--target", target, "--effort", "none")
    assert passing("verify", source, port["module"], "--target", target)["sha256"] == port["sha256"]
    tuned = passing("optimize", source, port["module"], "--out", "tuned", "--budget", "5s")
    assert Path(tuned["module"]).parent.name == "tuned"
    assert passing("resume", tuned["run_id"]) == tuned


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_a_run_stopped_after_every_step_finishes_and_leaves_no_process(sent):
    arguments = ["port", str(EXAMPLES / "softmax.py"), "--effort", "none"]
    for step in ("capture", "analyse", "translate", "lint", "compile", "shapes"):
        with subprocess.Popen(
            [*COMMAND, *arguments],
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts its background jobs with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as run:
            next(line for line in run.stderr if line.split()[:2] == ["ok", step])
            workers = psutil.Process(run.pid).children(recursive=True)
            run.send_signal(sent)
            assert run.wait() == (130 if sent == signal.SIGINT else -sent)
        psutil.wait_procs(workers, timeout=10)
        assert [w for w in workers if w.is_running() and w.status() != psutil.STATUS_ZOMBIE] == []
        arguments = ["resume"]
    done, result = max_evol("resume")
    assert result["status"] in PASSING, done.stderr
    assert [each["step"] for each in result["steps"]].count("capture") == 1


@pytest.mark.slow
def test_doctor_names_the_protections():
    done, findings = max_evol("doctor")
    assert done.returncode == 0
    assert {"network", "writes", "sources", "ports", "home"} <= {each["name"] for each in findings}
