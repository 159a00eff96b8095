import contextlib

import pytest

from max_evol.agents.models import line
from max_evol.knowledge import installed
from max_evol.knowledge.harvest import Harvest
from tests.agents.loopback import KEY, Loopback


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(line, "FIRST_WAIT", 0.01)
    # Reading the installed docstrings takes seconds, and tests/knowledge covers it.
    monkeypatch.setattr(installed, "read", lambda *_: Harvest([], []))


@pytest.fixture
def serve(monkeypatch):
    """Starts a loopback server, and points the `openai` provider at it."""
    with contextlib.ExitStack() as stack:

        def start(script):
            server = stack.enter_context(Loopback(script))
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            monkeypatch.setenv("OPENAI_API_KEY", KEY)
            return server

        yield start
