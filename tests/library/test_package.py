"""The package, and what a second run does to it. Only the last test makes real ports."""

import importlib
import json
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

import max_evol
from max_evol.capture import recordings
from max_evol.capture.recordings import RecordedProcess, Recording
from max_evol.failure import Failure
from max_evol.library import linking, porting
from max_evol.tools.report import files
from max_evol.tools.report.result import Result
from max_evol.tools.verify.outputs import NO_GRADIENTS
from tests.cli.test_commands import run

ROOT = Path(__file__).parents[2]
PORT = '''"""A port."""

import math


class Config:
    step = 1


def _helper(x):
    return math.floor(x) * {factor}


def kernel(x):
    return _helper(x) + 1


def {name}(x):
    return kernel(x) + Config.step


forward = {name}
'''


class Library:
    """A folder whose "ports" multiply by the number in each launcher's file."""

    def __init__(self, root, monkeypatch):
        self.folder, self.out = root / "ops", root / "out"
        self.ported, self.status, self.hook = [], 0, lambda: None
        self.called = {"a.py": "first", "deep/b.py": "Second.apply", "c.py": "third"}
        self.callees = {}
        for file in self.called:
            files.write(self.folder / file, b"2")
        monkeypatch.setattr(porting, "record", self._record)
        monkeypatch.setattr(porting.api, "port", self._port)

    def _record(self, folder, command, skip_imports):
        seen = RecordedProcess(callees=self.callees)
        for file, name in self.called.items():
            path = str(folder / file)
            found = Recording(file[:-3].replace("/", "."), path, name, (), 0, ())
            exports = (
                (path, name),
                (str(folder / "__init__.py"), name.removesuffix(".apply").lower()),
            )
            hashes = {path: recordings.file_digest(path)}
            table = seen.inner if name in self.callees.get("first", ()) else seen.launchers
            table[name] = replace(found, exports=exports, files=hashes)
        return seen, self.status

    def _port(self, source, out, **options):
        place, name = source.removesuffix(".apply").split(":")
        file = place if place.endswith(".py") else self.folder / f"{place.replace('.', '/')}.py"
        self.ported.append(name)
        self.hook()
        known = {"command": "port", "source": source}
        if not (factor := Path(file).read_text()).isdigit():
            failure = Failure("capture", "source", "it is broken")
            status = factor if factor == "unsupported" else "error"
            raise max_evol.RunError(Result(status=status, failure=failure, **known))
        code = PORT.format(name=name, factor=factor).encode()
        files.deliver(out, {"p.py": code, "test_p.py": b"", "test_p.npz": b""})
        paths = {"module": out / "p.py", "tests": out / "test_p.py", "report": out / "report.html"}
        return Result(status="checked", sha256=files.digest(code), **paths, **known)

    def port(self, **options):
        self.ported.clear()
        return max_evol.port_library(self.folder, "train", out=self.out, **options)

    def edit(self, path, old, new):
        file = self.out / "ops_pallas" / path
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def values(self, *expressions):
        code = f"import ops_pallas as p, ops_pallas.deep.b as b; print({', '.join(expressions)})"
        printed = subprocess.check_output([sys.executable, "-SBc", code], cwd=self.out)
        return list(map(int, printed.split()))


@pytest.fixture
def library(tmp_path, monkeypatch):
    return Library(tmp_path, monkeypatch)


def test_the_package_mirrors_the_source_and_holds_a_kernel_once(library):
    (library.folder / "c.py").write_text("5")
    result = library.port()
    names = "p.first", "p.a.first", "p.second", "b.Second.apply", "p.third"
    assert library.values(*(f"{name}(10)" for name in names)) == [22, 22, 22, 22, 52]
    holders = [p.name for p in result.package.rglob("*.py") if "def kernel" in p.read_text()]
    assert sorted(holders) == ["_shared.py", "c_third.py"]
    assert 'href="launchers/deep.b.Second/report.html"' in result.report.read_text()


def test_a_launcher_that_is_unsupported_gives_way_to_those_that_it_calls(library):
    library.callees["first"] = ["third"]
    assert library.port().exit_code == 0 and "third" not in library.ported
    (library.folder / "a.py").write_text("unsupported")
    result = library.port()
    assert library.ported == ["first", "third"] and library.values("p.third(10)") == [22]
    assert result.launchers[1].remark == "in the place of a.first" and result.exit_code == 1


def test_a_second_run_redoes_only_what_changed(library):
    library.port()
    (library.folder / "a.py").write_text("3")
    result = library.port()
    assert library.ported == ["first"] and library.values("p.first(10)", "p.third(10)") == [32, 22]
    assert [each.reused for each in result.launchers] == [False, True, True]
    library.port(target="tpu")
    assert len(library.ported) == 3


def test_an_edited_port_stays_and_keeps_the_helpers_that_it_imports(library):
    library.port()
    library.edit("_launchers/a_first.py", "step = 1", "step = 100")
    for file in library.called:
        (library.folder / file).write_text("3")
    result = library.port()
    assert library.values("p.first(10)", "p.third(10)") == [121, 32]
    assert [each.edited for each in result.launchers] == [True, False, False]
    library.port(force=True)
    assert library.values("p.first(10)") == [32]


def test_no_new_port_depends_on_an_edited_helper(library):
    library.port()
    library.edit("_shared.py", "* 2", "* 7")
    (library.folder / "c.py").write_text("20")
    result = library.port()
    assert library.values("p.first(10)", "p.third(10)") == [72, 202]
    assert [each.edited for each in result.launchers] == [True, False, True]


def test_a_failure_stops_no_other_and_leaves_no_stale_port(library):
    library.port()
    (library.folder / "a.py").write_text("broken")
    done = run("port", library.folder, "--from-run", "train", "--out", library.out)
    assert done.exit_code == 1 and "it is broken" in done.stdout and "2 of 3" in done.stdout
    assert library.values("p.third(10)", "+hasattr(p, 'first')") == [22, 0]
    assert not list((library.out / "ops_pallas").rglob("*first*"))


def test_a_command_that_fails_part_way_loses_nothing(library):
    library.port()
    library.status, library.called = 1, {"a.py": "first"}
    done = run("port", library.folder, "--from-run", "train", "--out", library.out, "--json")
    assert done.exit_code == 1 and "status 1" in json.loads(done.stdout)["notes"][0]
    assert library.values("p.third(10)") == [22]


def test_a_killed_run_loses_no_finished_port(library, monkeypatch):
    def die_in_the_third():
        if len(library.ported) == 3:
            raise KeyboardInterrupt

    library.hook = die_in_the_third
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(porting._Job, "_at_once", lambda *_: 1)
        patched.setattr(porting, "_deliver", lambda *_: None)  # as when nothing more can run
        library.port()
    assert '"finished": false' in (library.out / "result.json").read_text()
    library.hook = lambda: None
    assert library.port().exit_code == 0 and library.ported == ["third"]
    assert library.values("p.first(1)", "p.third(1)") == [4, 4]


def test_a_port_that_has_lost_its_gradients_says_so(library):
    first = library.port().launchers[0]
    result = first.result.model_copy(update={"verifier_notes": (NO_GRADIENTS,)})
    assert (first.remark, first.model_copy(update={"result": result}).remark) == (
        "",
        "no gradients",
    )


def test_launchers_port_side_by_side(library, monkeypatch):
    monkeypatch.setattr(porting, "capacity", lambda _: 3)
    library.hook = threading.Barrier(3, timeout=60).wait
    assert library.port(executor="ray").exit_code == 0


def test_a_function_that_a_statement_changes_is_not_shared():
    text = "def f():\n    pass\n\n\nf.rule = {}\n"
    linked, shared = linking.link({"a": text.format(1), "b": text.format(2)}, {}, "shared", "", [])
    assert "def f" in linked["a"] and "def f" not in shared


@pytest.mark.slow
def test_the_manuals_library(tmp_path, monkeypatch):
    example, command = ROOT / "examples/library", f"{sys.executable} train.py"
    monkeypatch.chdir(example)
    options = {"out": tmp_path, "target": "gpu-triton", "effort": "none"}
    first = max_evol.port_library("blocks", command, **options)
    assert first.exit_code == 0, first.to_json()
    assert [each.name for each in first.launchers] == ["activations.swish", "lookup.embed"]
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-k", "example"], cwd=tmp_path, check=True
    )
    monkeypatch.syspath_prepend(tmp_path)
    jax = importlib.import_module("jax")
    swish = importlib.import_module("blocks_pallas").swish
    assert jax.grad(lambda x: swish(x).sum())(jax.numpy.zeros((2, 3)))[0, 0] == 0.5
    assert all(
        each.reused for each in max_evol.port_library("blocks", command, **options).launchers
    )
