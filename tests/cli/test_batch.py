import json
import threading

from max_evol.cli import batch
from tests.cli.test_commands import run


def test_one_failure_stops_no_other_source(world, tmp_path):
    (tmp_path / "broken.py").write_text("def f(:\n")
    (tmp_path / "_helper.py").write_text("")
    done = run("port", tmp_path, "--out", tmp_path / "all")
    assert done.exit_code == 1
    assert "syntax error" in done.stdout and "1 of 2 ported" in done.stdout
    assert (tmp_path / "all/scale/scale_pallas.py").is_file()


def test_sources_of_one_name_get_a_folder_each(world, tmp_path):
    twin = tmp_path / "other/scale.py"
    twin.parent.mkdir()
    twin.write_text("# another\n")
    done = run("port", world.source, twin, "--json")
    results = json.loads(done.stdout)["results"]
    assert done.exit_code == 0
    assert [result["module"].split("/")[-2] for result in results] == ["scale", "scale_2"]


def test_the_out_setting_holds_as_the_flag_does(world, tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_EVOL_OUT", "elsewhere")
    assert run("port", tmp_path).exit_code == 0
    assert (tmp_path / "elsewhere/scale/scale_pallas.py").is_file()


def test_a_bad_setting_fails_each_source(world, tmp_path, monkeypatch):
    (tmp_path / "other.py").write_text("# another\n")
    monkeypatch.setenv("MAX_EVOL_EFFORT", "ful")
    done = run("port", tmp_path)
    assert (done.stdout + done.stderr).count("Did you mean 'full'") == 2
    assert done.exit_code == 1


def test_a_folder_without_sources_is_bad_usage(tmp_path):
    done = run("port", tmp_path)
    assert done.exit_code == 2 and "no source in this folder" in done.stderr


def test_as_many_run_at_once_as_the_executor_has_devices(world, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "capacity", lambda _: 2)
    both = threading.Barrier(2, timeout=60)
    world.hooks["capture"] = both.wait
    (other := tmp_path / "other.py").write_text("# another\n")
    done = run("port", world.source, other, "--json")
    results = json.loads(done.stdout)["results"]
    assert done.exit_code == 0 and "other: " in done.stderr
    assert [result["module"].split("/")[-2] for result in results] == ["scale", "other"]
