"""Has the installed release write its samples: python -m tests.stored.write

Run it once for each release that changes a format. Earlier releases' samples are never rewritten.
"""

import contextlib
import importlib.metadata
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from max_evol import api
from max_evol.tools.executors.tpu_guard import tpu_guard
from max_evol.tools.search.db import KernelDB
from tests.graph.world import GPU, World, refuse
from tests.stored import samples

TESTS = Path(__file__).resolve().parents[1]
SETTINGS = """\
target = "gpu-triton"
effort = "none"
budget = "1m30s"
seed = 1
lanes = 2
keep-data = false
model = ["lab:large", "lab:small"]
model_timeout = "2m"
model_retries = 1
token_budget = 500000
cost_budget = 2.5
tokenizer = "none"
embedder = "none"
translator = "auto"
executor = "local"
source_executor = "local"
chip = "v6e"

[models]
planner = "none"

[providers.lab]
base_url = "http://localhost:8000/v1"
key_variable = "LAB_API_KEY"
context = 32768
reply_tokens = 4000
temperature = 0.2
price = [1.25, 10]
"""


def real_run(root, release):
    """A wrong port and its repair, by the real tools. It is kept unfinished, and then finished."""
    shutil.copy(TESTS / "kernels/verdicts/matmul.py", root)
    shutil.copy(TESTS / "agents/recordings/repair_precision.json", root / "replies.json")

    def stop(event):
        if event.step == "deliver":
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        api.port("matmul.py", model="replay:replies.json", translator="model", progress=stop)
    (run,) = root.glob("home/runs/*")
    with contextlib.closing(sqlite3.connect(run / "checkpoints.sqlite")) as db, db:
        for table in ("writes", "checkpoints"):  # a resume reads only the last
            last = "SELECT max(checkpoint_id) FROM checkpoints"
            db.execute(f"DELETE FROM {table} WHERE checkpoint_id < ({last})")
    kept = [*run.glob("*.json"), *run.glob("*.sqlite"), *run.glob("modules/*/*.py")]
    kept += [root / "matmul.py", root / "replies.json", *root.glob("home/knowledge/shelves/*")]
    samples.pack(root, [*kept, root / "home/kernel_db.sqlite"], release)
    return run.name


def never_fits_on_gpu(values):
    if values["target"] == "gpu":
        refuse("compile", "on_chip_memory")


def scripted_run(root, release):
    """A doom loop and a search, by scripted tools. Its times are made up."""
    with pytest.MonkeyPatch.context() as patch:
        world = World(patch, root)
        world.device = GPU
        world.hooks["compile"] = never_fits_on_gpu
        result = world.port(target="auto", effort="quick", model="none")
    with KernelDB(root / "home/kernel_db.sqlite") as db:
        db.record(db.best(result.run_id), island=1)
    kept = [*root.glob(f"home/runs/{result.run_id}/re*.json"), root / "home/kernel_db.sqlite"]
    samples.pack(root, [*kept, world.module, world.out / ".max-evol.json"], release)


def commands(root, release, unfinished):
    def run(*words, typed=""):
        command = [sys.executable, "-m", "max_evol", *words]
        subprocess.run(command, input=typed, text=True, check=True)

    run("chat", "--model", "none", typed=f"/resume {unfinished}\n")
    run("eval", "doom-loops", "--sample", "2", "--out", "eval")
    kept = [*root.glob("home/chats/*/*.json"), root / "eval/results.json"]
    samples.pack(root, [*kept, root / "max-evol.toml"], release)


def main():
    release = TESTS / "stored" / importlib.metadata.version("max-evol")
    release.mkdir()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        root = Path.cwd()
        os.environ.update(tpu_guard(os.environ), MAX_EVOL_HOME=str(root / "home"))
        (root / "max-evol.toml").write_text(SETTINGS)
        unfinished = real_run(root, release)
        scripted_run(root, release)
        api.resume(unfinished)
        samples.pack(root, [root / "ports/matmul/result.json"], release)
        commands(root, release, unfinished)


if __name__ == "__main__":
    main()
