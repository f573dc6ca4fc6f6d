"""Runs the commands of the cluster's manual exactly as they are written, in private network namespaces."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.namespaces import Hosts
from tests.support.service import eventually
from tests.support.setup_steps import setup_steps

DOCS = Path(__file__).parents[2] / "docs"
TWO_NODES = "nodes: [{name: gpu, count: 2, cpus: 16, devices: [{kind: gpu, model: t4, count: 4}]}]"
TRAIN = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(ranks := torch.ones(1))
print(f"{int(ranks)} ranks")
dist.destroy_process_group()
"""
# These machines run neither systemd nor SSH. `benchmarks.cgroups` takes the head's steps under a real systemd.
STAND_INS = r"""
scp() { cp "/proc/HEAD/root${1#root@head:}" "$2"; }
systemctl() (
    setting() { sed -n "s/^$1=//p" /etc/systemd/system/duetto.service; }
    export "$(setting Environment)" "$(cat "$(setting EnvironmentFile)")"
    cd /
    setsid --fork sh -c "exec $(setting ExecStart)" </dev/null >/tmp/journal 2>&1
)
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


def test_the_guide_leads_from_bare_machines_to_a_shared_cluster(only_if_slow, tmp_path):
    with Hosts(tmp_path, emptied=["/var/lib", "/opt", "/usr/local/bin"]) as hosts:
        hosts.add_account("ann")
        head, far = hosts
        for host in hosts:
            install = f"ln -s {shlex.quote(sys.prefix)} /opt/duetto; ln -s /opt/duetto/bin/duetto /usr/local/bin/"
            host.shell("root", f"{install}; mkdir -p /etc/systemd/system")
        variables, stand_ins = {}, STAND_INS.replace("HEAD", str(head.pid))
        for step in setup_steps():
            for host in {"all": hosts, "head": [head], "node": [far]}[step.machines]:
                own = variables if (host, step.user) == (head, "root") else {}
                last = host.shell(step.user, stand_ins + step.script, env=own)
                own |= dict(re.findall(r"^export (\w+)=(.*)", step.script, re.MULTILINE))
            assert step.user == "root" or last.stdout == "ann\n"
        assert "run as their submitters" in last.stdout

        eventually(lambda: re.search(r"far +up", head.shell("ann", "duetto nodes").stdout), 240)
        assert far.shell("ann", "duetto submit --host far --wait -- sh -c 'whoami; hostname'").stdout == "ann\nfar\n"
        assert "max_time" in far.shell("ann", "duetto submit --time 3d -- true", status=2).stderr
        if shutil.which("systemd-analyze"):
            checked = head.shell("root", "systemd-analyze verify /etc/systemd/system/duetto.service", status=None)
            assert "duetto" not in checked.stderr


def test_torchrun_gets_a_rank_for_each_gpu_on_one_node_and_on_two(machines, tmp_path):
    head, _ = machines
    (tmp_path / "two.yaml").write_text(TWO_NODES)
    (tmp_path / "train.py").write_text(TRAIN)
    head.run("duetto up --topology two.yaml")
    single, gang = (
        head.run(f"duetto submit --nodes {nodes} --gpus 2 --cpus 8 -- torchrun train.py").strip() for nodes in (1, 2)
    )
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
            with head.start(f"{variables} {recipe('admin/nodes.md', '--ray-address')}"):
                eventually((tmp_path / "head/endpoint.json").exists)
                try:
                    head.run("duetto submit --cpus 0.5 --wait -- true")
                    (node,) = json.loads(head.run("duetto nodes --json"))
                    assert node["cpus"] <= len(os.sched_getaffinity(0)) / 2
                finally:
                    head.run("duetto down")
        finally:
            ray_head.terminate()
