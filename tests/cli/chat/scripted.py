"""The real `max-evol` command around the scripted tools of tests/graph/world.py.

Files in the working directory steer them: `hang` stalls the compile step, `wrong` fails numerics,
and `gpu` gives made-up timings.
"""

import time
from pathlib import Path

import pytest

from max_evol.cli import main
from tests.graph.world import GPU, World, refuse


def compile_(settings):
    while Path("hang").exists():
        time.sleep(0.05)
    if settings["BLOCK"] == 256:
        message = "Mosaic GPU kernel exceeds available shared memory: smem_bytes=524288"
        refuse("compile", "on_chip_memory", message)


def numerics(settings):
    if Path("wrong").exists():
        refuse("numerics", "mismatch", "output differs in 3 of 8 elements, only the last 3 columns")


world = World(pytest.MonkeyPatch(), Path.cwd())
world.hooks = {"compile": compile_, "numerics": numerics}
world.device = GPU if Path("gpu").exists() else "cpu"
main()
