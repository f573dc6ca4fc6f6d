"""A job's Ray cluster, traced in a network namespace that has only loopback."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.tracing import assert_only_loopback, run_traced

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

folder, topology, gang, on_demand = Path.home(), *sys.argv[1:]
(folder / "topology.yaml").write_text(topology)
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
def test_no_job_that_uses_ray_contacts_anything_but_loopback(only_if_slow, tmp_path):
    output, calls = run_traced([sys.executable, "-c", SESSION, TOPOLOGY, GANG, ON_DEMAND], tmp_path, ROOT)
    gang, on_demand, stock = json.loads(output.splitlines()[-1])

    assert (gang[0], "seen 2.0 2.0 3" in gang[1]) == ("succeeded", True), gang
    assert (on_demand[0], "seen 1.0" in on_demand[1]) == ("succeeded", True), on_demand
    assert (stock[0], "gcs_server" in stock[1]) == ("failed", True), stock
    assert len(re.findall(r'execve\("[^"]*/raylet"', calls)) == 5  # the service's, the gang's two, and two more
    assert_only_loopback(calls)
    assert not re.search(r'execve\(.*"[^" ]*(dashboard/(dashboard|agent)|monitor)\.py"', calls)
