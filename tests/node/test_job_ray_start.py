"""A job's Ray cluster, traced in a network namespace that has only loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOPOLOGY = "nodes: [{name: n, count: 3, cpus: 2, devices: [{kind: gpu, model: v100, count: 2}]}]"
GANG = """
import os, ray
from ray.util.state import list_nodes
ray.init(runtime_env={"env_vars": {"A": "b"}})
before = ray.cluster_resources()
held = ray.util.placement_group([{"GPU": 1}] * 3)
assert ray.get(ray.remote(num_cpus=0)(lambda: os.environ["A"]).remote()) == "b"
assert held.wait(200)
print("seen", before["CPU"], before["GPU"], len(list_nodes()))
"""
ON_DEMAND = "import ray; ray.init('local'); print('seen', ray.cluster_resources()['CPU'])"
SESSION = """
import json, sys
from pathlib import Path
from tests.support.service import Service

folder, gang, on_demand = Path(sys.argv[1]), *sys.argv[2:]
with Service(folder, "--topology", folder / "topology.yaml", "--policy", "fifo") as service, service.client() as client:
    jobs = [
        client.submit([sys.executable, "-c", gang], ray=True, nodes=2, gpus=1),
        client.submit(["env", "-u", "RAY_ADDRESS", sys.executable, "-c", on_demand]),
        # `-E` keeps out Duetto's wrapper of `ray.init`, so this is a stock start.
        client.submit([sys.executable, "-E", "-c", on_demand], cpus=0.1),
    ]
    print(json.dumps([(job.state, client.logs(job.id).decode()) for job in client.wait(jobs)]))
"""


@pytest.mark.timeout(900)
def test_no_job_that_uses_ray_contacts_anything_but_loopback(only_if_slow, namespaces, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    (tmp_path / "topology.yaml").write_text(TOPOLOGY)
    trace = tmp_path / "trace"
    # The stock start would leave a folder in /tmp, and needs a shorter path than `tmp_path`.
    setup = 'ip link set lo up && export RAY_TMPDIR=$(mktemp -d) && "$@"; status=$?; rm -r "$RAY_TMPDIR"; exit $status'
    isolated = ["unshare", "--net", "sh", "-c", setup, "sh"]
    traced = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,execve", "-s", "200", "-o", trace]
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    session = [sys.executable, "-c", SESSION, tmp_path, GANG, ON_DEMAND]
    output = subprocess.check_output([*isolated, *traced, *session], env=environment, cwd=ROOT)
    gang, on_demand, stock = json.loads(output.splitlines()[-1])
    calls = trace.read_text(errors="replace")

    assert (gang[0], "seen 2.0 2.0 3" in gang[1]) == ("succeeded", True), gang
    assert (on_demand[0], "seen 1.0" in on_demand[1]) == ("succeeded", True), on_demand
    assert (stock[0], "gcs_server" in stock[1]) == ("failed", True), stock
    assert len(re.findall(r'execve\("[^"]*/raylet"', calls)) == 5  # the service's, the gang's two, and two more
    contacted = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    assert contacted
    assert contacted <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "htons(53)" not in calls
    assert not re.search(r'execve\(.*"[^" ]*(dashboard/(dashboard|agent)|monitor)\.py"', calls)
