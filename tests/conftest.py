import gc
import os
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

from max_evol.tools.executors.tpu_guard import tpu_guard

os.environ.update(tpu_guard(os.environ))  # before any test imports JAX
os.environ["VERIFY_MAX_EVOL_IR"] = "1"
os.environ["MAX_EVOL_NARROW"] = "1"  # a test that wants variants and properties asks for them
# A worker ends up with millions of JAX's objects, which each full collection would walk.
gc.set_threshold(50_000, 20, 100)

_THEIRS = (
    "MAX_EVOL_",
    "OPENAI_",
    "AZURE_OPENAI_",
    "ANTHROPIC_",
    "GEMINI_",
    "GOOGLE_",
    "OPENROUTER_",
)


def pytest_collection_modifyitems(config, items):
    """Skips the tests of a source with block pointers, where Triton has removed them."""
    if Version(version("triton")) < Version("3.9"):
        return
    for item in items:
        given = item.callspec.params.get("path") if hasattr(item, "callspec") else None
        path = config.rootpath / str(given)
        if os.path.isfile(path) and "make_block_ptr" in path.read_text():
            item.add_marker(pytest.mark.skip(reason="this Triton has no block pointers"))


@pytest.fixture(autouse=True, scope="module")
def without_stale_traces():
    """Lets JAX forget a file's programs, which the tracer's search of the heap would also walk."""
    yield
    if jax := sys.modules.get("jax"):
        jax.clear_caches()


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path_factory):
    """No test sees the settings or keys, or writes to the runs, of whoever runs it."""
    for name in [name for name in os.environ if name.startswith(_THEIRS)]:
        monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("MAX_EVOL_HOME", str(folder))
    monkeypatch.setenv("MAX_EVOL_EMBEDDER", "none")  # nothing is downloaded or embedded
    monkeypatch.setenv("MAX_EVOL_TOKENIZER", "none")
    monkeypatch.setenv("MAX_EVOL_NARROW", "1")
    return folder


@pytest.fixture
def own_calls_only(monkeypatch):
    """Capture derives no case from the source's own calls, but for the example's backward pass."""
    from max_evol.capture import gradient_cases
    from max_evol.capture.forward_cases import CaseCollector

    def own_calls(collector, bench):
        example = collector.own_calls()
        if example.run.first.launches.differentiable:
            gradient_cases.at_example(collector.kept, example)

    monkeypatch.setattr(CaseCollector, "collect", own_calls)


@pytest.fixture
def world(monkeypatch, tmp_path):
    """The real graph, agents, search and storage, around scripted tools."""
    from tests.graph.world import World

    monkeypatch.chdir(tmp_path)
    return World(monkeypatch, tmp_path)
