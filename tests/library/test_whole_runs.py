"""Real ports of the library in `sample`, several at once."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import max_evol
from max_evol.library import porting


@pytest.mark.slow
def test_side_by_side_then_a_change_and_an_edit(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("sample"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(porting._Job, "_at_once", lambda *_: 3)
    events, package = [], tmp_path / "out/norms_pallas"

    def port():
        options = {"target": "gpu", "effort": "none", "narrow": True, "progress": events.append}
        result = max_evol.port_library("norms", f"{sys.executable} calls.py", out="out", **options)
        return [(each.passed, each.reused, each.edited) for each in result.launchers]

    assert port() == [(True, False, False), (True, False, False), (False, False, False)]
    before_delivery = events[: [event.step for event in events].index("deliver")]
    assert {event.text.partition(".")[0] for event in before_delivery} > {"layer", "rms", "sparse"}
    assert sum(file.read_text().count("rsqrt(") for file in package.rglob("*.py")) == 1
    subprocess.run([sys.executable, "-m", "pytest", "-qk", "example"], cwd="out", check=True)

    layer, rms = package / "_launchers/layer_layer_norm.py", tmp_path / "norms/rms.py"
    layer.write_text(layer.read_text() + "# mine\n")
    rms.write_text(rms.read_text().replace("return ", "return 2 * "))
    assert port() == [(True, True, True), (True, False, False), (False, False, False)]
    assert layer.read_text().endswith("# mine\n")
    subprocess.run([sys.executable, "-m", "pytest", "-qk", "example"], cwd="out", check=True)
