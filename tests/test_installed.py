"""The product as a user installs it, away from the checkout. It borrows only its dependencies."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

pytestmark = pytest.mark.slow


def run(*words, cwd=ROOT):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def wheel(folder):
    """By way of the source distribution, as a release is built."""
    run("git", "clone", "--quiet", ROOT, folder / "clone")
    run(sys.executable, "-m", "build", "--no-isolation", "-o", folder / "dist", folder / "clone")
    shutil.rmtree(folder / "clone")
    return next(folder.glob("dist/*.whl"))


@pytest.mark.parametrize("package", [wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_the_main_job_runs_when_installed(tmp_path, package):
    venv.create(prefix := tmp_path / "venv", symlinks=True)
    python, command = prefix / "bin/python", prefix / "bin/max-evol"
    (site,) = prefix.glob("lib/*/site-packages")
    # Python does not read the .pth files of a folder that is added so, the checkout's among them.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (prefix / "bin/ruff").symlink_to(Path(sysconfig.get_path("scripts"), "ruff"))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", "--no-compile", *offline, package(tmp_path), cwd=tmp_path)

    committed = run("git", "ls-tree", "-r", "--name-only", "HEAD", "max_evol").split("\n")
    assert [name for name in committed if not (site / name).is_file()] == []
    source = Path(run(command, "examples", cwd=tmp_path), "softmax.py")
    assert source.is_relative_to(site)
    result = json.loads(run(command, "port", source, "--effort=none", "--json", cwd=tmp_path))
    assert result["status"] in ("checked", "verified")
    assert "softmax_kernel" in Path(result["report"]).read_text()
    # A scripted repair goes through the prompts, the notes and a suite's kernels.
    words = ("eval", "debugging", "--only=removed-pl-load", "--model=scripted", "--json")
    (trial,) = json.loads(run(command, *words, cwd=tmp_path))["trials"]
    assert (trial["outcome"], trial["amounts"]["requests"]) == ("passed", 1)
