import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from duetto.actors import ray_start
from duetto.platform.errors import DuettoError
from tests.support.tracing import assert_only_loopback, run_traced

TWO_NODES = """
import json, os, subprocess, sys, psutil, ray
from duetto.actors import ray_node, ray_start

@ray.remote(num_cpus=0, label_selector={ray_node.NAME_LABEL: "second"})
def on_second_node():
    return os.nice(0), ray_start.job_environment()

JOB = "import os, ray; ray.init(runtime_env={'env_vars': {'A': 'b'}}); "
JOB += "print(ray.get(ray.remote(lambda: os.environ['A']).remote()))"
with ray_start.head(cpus=1) as head:
    head.add_node("second", cpus=0)
    niceness, variables = ray.get(on_second_node.remote())
    job = subprocess.run([sys.executable, "-c", JOB], env=variables, stdout=subprocess.PIPE, text=True, check=True)
    family = psutil.Process().children(recursive=True)
    report = {
        "job": job.stdout.strip(),
        "added_niceness": niceness - os.nice(0),
        "programs": [" ".join(process.cmdline()[:3]) for process in family],
        "listening": [link.laddr.ip for link in psutil.net_connections() if link.status == "LISTEN"],
    }
report["left"] = len(psutil.wait_procs(family, timeout=60)[1])
print(json.dumps(report))
"""


def test_ray_and_a_job_that_uses_it_contact_only_loopback(tmp_path):
    output, calls = run_traced([sys.executable, "-c", TWO_NODES], tmp_path)
    report = json.loads(output.splitlines()[-1])

    assert_only_loopback(calls)
    assert set(report["listening"]) <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert any("raylet" in program for program in report["programs"])
    assert not [program for program in report["programs"] if re.search("dashboard|monitor", program, re.IGNORECASE)]
    assert "dashboard/dashboard.py" not in calls
    assert (report["job"], report["added_niceness"], report["left"]) == ("b", 0, 0)
    assert not (tmp_path / ".ray").exists()


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(DuettoError, match=f"127.0.0.1:{port}: Address already in use"), ray_start.head(port=port):
            pass


@pytest.mark.parametrize(("address", "cause"), [("head", "HOST:PORT"), ("ray://127.0.0.1:1", "HOST:PORT")])
def test_a_malformed_address_is_refused(address, cause):
    with pytest.raises(DuettoError, match=cause), ray_start.attached(address):
        pass


def test_a_missing_head_is_reported_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(DuettoError, match="no Ray head answers"), ray_start.attached(address):
            pass


def test_another_service_is_not_taken_for_a_head(tmp_path):
    (token := tmp_path / "token").write_text("any")
    server = grpc.server(ThreadPoolExecutor(1))
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with (
            pytest.raises(DuettoError, match="not answer as a Ray head"),
            ray_start.attached(address, token_file=token),
        ):
            pass
    finally:
        server.stop(None)
