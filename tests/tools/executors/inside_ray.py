"""Real Ray: a head, and two nodes that each claim a GPU. Run inside a network namespace."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import ray

from max_evol.tools.executors.machines import ray_cluster
from max_evol.tools.executors.registry import open_executor
from tests.tools.executors.contract import RemoteContract, site_in
from tests.tools.executors.placed import Probe
from tests.tools.executors.whole_port import port_and_kill

assert os.environ.get("ISOLATED"), "this file is run by test_networked.py"


RAY = Path(sys.executable).with_name("ray")


def start(*flags):
    command = [RAY, "start", "--block", "--disable-usage-stats"]
    command += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000", *flags]
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables)
    assert any("Ray runtime started" in line for line in process.stdout)
    return psutil.Process(process.pid)


def kill(node):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture(scope="class")
def nodes():
    subprocess.run([RAY, "get-auth-token", "--generate"], check=True, capture_output=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        head = ("--head", "--port=6379", "--ray-client-server-port=10001", f"--temp-dir={folder}")
        started = [start(*head, "--num-cpus=0", "--num-gpus=0", "--include-dashboard=false")]
        try:
            for _ in range(2):
                started.append(start("--address=127.0.0.1:6379", "--num-cpus=1", "--num-gpus=1"))
            yield started[1:]
        finally:
            ray.shutdown()
            for node in started[::-1]:
                kill(node)


class TestCluster(RemoteContract):
    @pytest.fixture
    def address(self, nodes):
        return "ray://127.0.0.1:10001"

    def test_a_whole_port_outlives_its_node(self, address, nodes, monkeypatch, tmp_path, home):
        monkeypatch.setattr(ray_cluster, "_SPARE_SECONDS", 20.0)

        def kill_the_first():
            hosts = {
                node: child.create_time()
                for node in nodes
                for child in node.children(recursive=True)
                if "stdin.buffer.read" in " ".join(child.cmdline())
            }
            assert len(hosts) == 2, "the search has spread to both nodes"
            kill(min(hosts, key=hosts.get))

        time.sleep(2)  # Ray learns late that the last test's devices are free
        result = port_and_kill(monkeypatch, tmp_path, home, kill_the_first, executor=address)
        assert any("was lost" in note for note in result.notes)


def test_plain_ray_starts_a_cluster(tmp_path):
    try:
        with contextlib.closing(open_executor("ray", site_in(tmp_path))) as executor:
            assert executor.place(Probe).pid != os.getpid()
            assert len(ray.nodes()) == 1 and not executor.others()
    finally:
        ray.shutdown()
