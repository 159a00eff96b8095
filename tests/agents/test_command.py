"""The command in a process of its own, with every real tool behind it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agents.loopback import KEY, Raw

ROOT = Path(__file__).parents[2]
VERDICTS = ROOT / "tests" / "kernels" / "verdicts"

pytestmark = pytest.mark.slow


def max_evol(*arguments, before=""):
    script = f"{before}\nfrom max_evol.cli import main\nmain()"
    command = [sys.executable, "-c", script, *map(str, arguments), "--json"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "Traceback" not in done.stderr
    assert KEY not in done.stdout + done.stderr
    return done.returncode, json.loads(done.stdout)


def test_a_wrong_key_and_then_a_wrong_port_that_looks_for_it(serve, home, tmp_path):
    prying = "\nimport os\nraise ValueError(os.environ.get('OPENAI_API_KEY', 'it has no key'))\n"
    wrong = (VERDICTS / "softmax__good_masked.py").read_text() + prying
    server = serve([Raw(401, f"Incorrect API key: {KEY}"), f"```python\n{wrong}```"])
    options = ["--model=openai:m", "--translator=model", "--record=copy.json"]
    code, result = max_evol("port", VERDICTS / "softmax.py", *options)
    assert (code, "key was refused" in result["failure"]["message"]) == (3, True)
    code, result = max_evol("resume")
    assert (code, result["status"], result["module"]) == (1, "failed", None)
    assert "ValueError: it has no key" in result["failure"]["message"]
    assert result["doom_loops"]
    assert len(server.requests) <= 15
    assert str(ROOT) not in json.dumps(server.requests)
    assert str(home) not in json.dumps(server.requests)
    kept = [path for root in (home, tmp_path) for path in root.rglob("*") if path.is_file()]
    assert [path for path in kept if KEY.encode() in path.read_bytes()] == []


def test_a_port_by_rule_needs_no_library_of_the_models():
    absent = ("langchain_openai", "openai", "tiktoken", "chromadb", "onnxruntime")
    before = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    options = ["--target=gpu-triton", "--effort=none"]
    code, result = max_evol("port", VERDICTS / "softmax.py", *options, before=before)
    assert (code, result["usage"]) == (0, [])
