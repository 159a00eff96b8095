"""Compilations in threads, with a switch between them at the worst moment."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np
from max_evol.tools.verify.compile_pool import compile_pool

making, second = threading.Event(), threading.Event()

def switch(event, args):
    if event == "object.__setattr__" and "device_iterator" in str(args[2]):
        making.set()
        if threading.current_thread() is not threading.main_thread():
            second.wait(60)

def later(module):
    making.wait(60)
    module.compile()
    second.set()

sys.addaudithook(switch)
one, two = (jax.jit(lambda x: 2 * x).lower(np.ones(n, np.float32)) for n in (1, 2))
with {pool}(2) as pool:
    futures = [pool.submit(one.compile), pool.submit(later, two)]
assert making.is_set() and not any(future.exception() for future in futures)
"""


def exit_code(pool):
    command = [sys.executable, "-c", SCRIPT.format(pool=pool)]
    return subprocess.run(command, capture_output=True, check=False).returncode


def test_the_first_compilations_of_a_process_may_overlap():
    assert exit_code("compile_pool") == 0


@pytest.mark.slow
def test_in_a_plain_pool_they_kill_it():
    """Once this fails, jaxlib is mended and `compile_pool` is no longer needed."""
    assert exit_code("ThreadPoolExecutor") < 0
