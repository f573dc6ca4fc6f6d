"""Runs the commands of the cluster's manual exactly as they are written, in private network namespaces."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.service import eventually

DOCS = Path(__file__).parents[2] / "docs"
TWO_NODES = "nodes: [{name: gpu, count: 2, cpus: 16, devices: [{kind: gpu, model: t4, count: 4}]}]"
TRAIN = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(ranks := torch.ones(1))
print(f"{int(ranks)} ranks")
dist.destroy_process_group()
"""


def recipe(page, containing):
    blocks = re.findall(r"^```\w+\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    (block,) = [block for block in blocks if containing in block]
    return block


class Machine:
    """A shell with its own network namespace and DUETTO_HOME."""

    def __init__(self, enter, folder, home):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        variables = {"PATH": path, "HOME": str(folder), "DUETTO_HOME": str(folder / home), "GLOO_SOCKET_IFNAME": "lo"}
        self._shell, self._options = [*enter, "bash", "-ec"], {"cwd": folder, "env": variables, "text": True}

    def run(self, script):
        return subprocess.check_output([*self._shell, script], timeout=280, **self._options)

    def start(self, command):
        return subprocess.Popen([*self._shell, f"exec {command}"], **self._options)


@pytest.fixture
def machines(only_if_slow, two_machines, tmp_path):
    head, other = (Machine(enter, tmp_path, home) for enter, home in zip(two_machines, ("head", "other"), strict=True))
    yield head, other
    head.run("duetto down --cancel")


def test_a_cluster_with_tls_a_joined_machine_and_a_remote_user(machines, tmp_path):
    head, other = machines
    certificate_and_start = recipe("security.md", "openssl")
    assert recipe("cluster.md", "duetto up --listen") in certificate_and_start
    head.run(certificate_and_start)
    shutil.copy(tmp_path / "head/ray-token", tmp_path)
    token = head.run("duetto token create ann").strip()
    as_ann = recipe("security.md", "DUETTO_TLS_CA").replace("duetto_...", token)
    with other.start(recipe("cluster.md", "--label rack=r2").replace("\n", " --name second")) as join:
        try:
            eventually(lambda: re.search(r"second +up", head.run("duetto nodes")), 240)
            assert other.run(as_ann + "duetto submit --label rack=r2 --wait -- printenv DUETTO_NODE") == "second\n"
        finally:
            join.terminate()
    assert "ann" in head.run(recipe("security.md", "token revoke"))


def test_torchrun_gets_a_rank_for_each_gpu_on_one_node_and_on_two(machines, tmp_path):
    head, _ = machines
    (tmp_path / "two.yaml").write_text(TWO_NODES)
    (tmp_path / "train.py").write_text(TRAIN)
    head.run("duetto up --topology two.yaml")
    single, gang = head.run(recipe("cluster.md", "torchrun")).split()
    head.run(f"duetto wait {single} {gang}")
    assert head.run(f"duetto logs {single}").count("2 ranks") == 2
    assert head.run(f"duetto logs {gang} --rank 1").count("4 ranks") == 2


def test_a_share_of_an_existing_ray_cluster(machines, tmp_path):
    head, _ = machines
    code = "from duetto.actors import ray_start; from pathlib import Path; import time\n"
    code += "with ray_start.head(Path('token'), port=6379): Path('ready').touch(); time.sleep(600)"
    (tmp_path / "ray_head.py").write_text(code)
    variables = "env RAY_ADDRESS=127.0.0.1:6379 RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$PWD/token"
    with head.start("python ray_head.py") as ray_head:
        try:
            eventually((tmp_path / "ready").exists)
            with head.start(f"{variables} {recipe('cluster.md', '--ray-address')}"):
                eventually((tmp_path / "head/endpoint.json").exists)
                try:
                    head.run("duetto submit --cpus 0.5 --wait -- true")
                    (node,) = json.loads(head.run("duetto nodes --json"))
                    assert node["cpus"] <= len(os.sched_getaffinity(0)) / 2
                finally:
                    head.run("duetto down")
        finally:
            ray_head.terminate()


def test_systemd_accepts_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    unit = recipe("cluster.md", "[Unit]").replace("/opt/duetto/bin", str(Path(sys.executable).parent))
    (tmp_path / "duetto.service").write_text(unit)
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / "duetto.service"], capture_output=True, text=True)
    complaints = [line for line in result.stderr.splitlines() if "duetto" in line]
    assert [line for line in complaints if "DelegateSubgroup" not in line] == []  # unknown before systemd 254
