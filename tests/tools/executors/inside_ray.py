"""Real Ray: two nodes that each claim a GPU. Run inside a network namespace."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import ray

from max_evol.tools.executors.registry import open_executor
from tests.tools.executors.contract import RemoteContract, site_in
from tests.tools.executors.placed import Probe
from tests.tools.executors.whole_port import port_and_kill

assert os.environ.get("ISOLATED"), "this file is run by test_networked.py"


RAY = Path(sys.executable).with_name("ray")
# Ray's own limits are too short for a busy machine.
os.environ |= {
    "RAY_raylet_start_wait_time_s": "60",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_health_check_timeout_ms": "300000",
}


def start(*flags):
    command = [RAY, "start", "--block", "--disable-usage-stats"]
    command += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
    command += ["--num-cpus=1", "--num-gpus=1", "--dashboard-agent-listen-port=0", *flags]
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables)
    node = psutil.Process(process.pid)
    try:
        assert any("Ray runtime started" in line for line in process.stdout)
    except BaseException:
        kill(node)
        raise
    return node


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
        started = [start(*head, "--include-dashboard=false")]
        try:
            started.append(start("--address=127.0.0.1:6379"))
            yield started
        finally:
            ray.shutdown()
            for node in started[::-1]:
                kill(node)


class TestCluster(RemoteContract):
    @pytest.fixture
    def address(self, nodes):
        return "ray://127.0.0.1:10001"

    def test_a_whole_port_outlives_its_node(self, address, nodes, monkeypatch, tmp_path, home):
        # The head's GPU is taken until the search, so that the run's own host is on the other node.
        ray.is_initialized() or ray.init(address)
        on_the_head = ray.remote(num_gpus=1, resources={"node:__internal_head__": 0.01})
        squatter = on_the_head(type("Squatter", (), {})).remote()
        ray.get(squatter.__ray_ready__.remote())

        def progress(event):
            if (event.step, event.kind) == ("numerics", "started"):
                ray.kill(squatter)

        def kill_the_second():
            for node in nodes:
                lines = (" ".join(child.cmdline()) for child in node.children(recursive=True))
                assert any("stdin.buffer.read" in line for line in lines), "the search has spread"
            kill(nodes[1])

        options = {"executor": address, "progress": progress}
        result = port_and_kill(monkeypatch, tmp_path, home, kill_the_second, **options)
        assert any("was lost" in note for note in result.notes)


def test_plain_ray_starts_a_cluster(tmp_path):
    try:
        with contextlib.closing(open_executor("ray", site_in(tmp_path))) as executor:
            assert executor.place(Probe).pid != os.getpid()
            assert len(ray.nodes()) == 1 and not executor.others()
    finally:
        ray.shutdown()
