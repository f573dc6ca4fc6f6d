"""Whole services on more than one Ray node."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from duetto.actors import ray_start
from tests.support.nodes import JoinedNode
from tests.support.service import Service, eventually, is_running

EXAMPLE = Path(__file__).parents[2] / "examples/ray_submit"
HEAD, OTHER = "10.0.0.1", "10.0.0.2"  # as in the fixture two_machines
USES_RAY = (
    "import ray; ray.init(log_to_driver=False); print(len(ray.nodes()), ray.get(ray.remote(lambda: 6 * 7).remote()))"
)


def test_jobs_sent_over_grpc_run_on_both_nodes_of_an_existing_cluster_under_dual(tmp_path):
    (tmp_path / "two.yaml").write_text("nodes: [{name: a, cpus: 1}, {name: b, cpus: 1}]")
    token = tmp_path / "ray-token"
    with ray_start.head(token, name="a", cpus=1) as head:
        second = head.add_node("b")
        words = ["--ray-address", head.address, "--topology", tmp_path / "two.yaml", "--policy", "dual"]
        settings = [f"ray_token_file={token}", "decision_deadline=60s"]
        with Service(tmp_path, *words, *settings) as service, service.client() as client:
            eventually(lambda: [node["state"] for node in client.nodes()] == ["up", "up"])
            # Neither can end until both have started.
            meet = (
                "touch $DUETTO_NODE; until [ -e a -a -e b ]; do sleep 0.02; done; echo $RAY_ADDRESS $DUETTO_NODE_HOME"
            )
            jobs = client.wait(client.submit_many([{"command": ["sh", "-c", meet], "cwd": tmp_path}] * 2), timeout=120)
            assert [job.state for job in jobs] == ["succeeded"] * 2
            output = {job.allocation[0].node: client.logs(job.id).decode().split() for job in jobs}
            assert output["a"] == [head.address, str(service.home)]
            assert output["b"][1] != str(service.home)
            info = client.info()
            assert (info["policy"], info["fallbacks"]) == ("dual", 0)
            assert not any(node["emulated"] for node in info["nodes"])

            (job,) = client.wait(client.submit([sys.executable, "-c", USES_RAY]), timeout=120)
            assert client.logs(job.id).splitlines()[-1] == b"2 42"
        assert second.is_in_cluster()


class ServiceElsewhere(Service):
    """This process cannot reach it, so every call is a command in its namespace."""

    def info(self):
        return json.loads(self.run("info", "--json").stdout)

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.run("down", "--cancel")
        self.kill()


class NodeElsewhere(JoinedNode):
    def is_up(self):
        assert self.process.poll() is None, self.output.read_text()
        return any((node["name"], node["state"]) == (self.name, "up") for node in self.service.info()["nodes"])


def test_a_machine_joins_over_a_network_and_finds_its_way_back(only_if_slow, two_machines, tmp_path):
    first, second = two_machines
    with ServiceElsewhere(tmp_path, "--listen", HEAD, "--insecure", "--policy", "fifo", prefix=first) as service:
        (tmp_path / "wrong").write_text("not-the-token")
        join = [*second, sys.executable, "-m", "duetto", "join", f"{HEAD}:6379", "--token-file", tmp_path / "wrong"]
        refused = subprocess.run(join, capture_output=True, text=True, env=service.env)
        assert (refused.returncode, refused.stderr) == (2, f"duetto: the Ray head at {HEAD}:6379 refused the token\n")

        with NodeElsewhere(service, "far", "--label", "room=attic", prefix=second):
            script = "ip -brief address show wire; echo $$ >pid; until [ -e go ]; do sleep 0.05; done; exit 7"
            job = service.run("submit", "--label", "room=attic", "--", "sh", "-c", script, cwd=tmp_path).stdout.strip()
            eventually(lambda: (tmp_path / "pid").exists())
            assert OTHER in service.run("logs", job).stdout

            service.kill()
            service.start()
            assert is_running(int((tmp_path / "pid").read_text()))
            (tmp_path / "go").touch()
            subprocess.run([*first, sys.executable, "-m", "duetto", "wait", job], env=service.env, timeout=240)
            status = json.loads(service.run("status", job, "--json").stdout)
            assert (status["exit_code"], status["attempts"]) == (7, 1)


def test_the_ray_submit_example(tmp_path):
    cluster = yaml.safe_load((EXAMPLE / "cluster.yaml").read_text())
    validate_config(prepared := prepare_config(cluster))
    assert "ray start" not in str(prepared)

    # All but SSH: the launcher runs these commands in a shell on the head, and `ray submit` copies to ~ and runs.
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def on_head(command):
        head = {"HOME": str(tmp_path), "PATH": path}
        return subprocess.check_output(["bash", "-c", command], env=head, cwd=tmp_path, text=True, timeout=240)

    try:
        for command in prepared["head_start_ray_commands"]:
            on_head(command)
        shutil.copy(EXAMPLE / "script.py", tmp_path)
        assert on_head("python ~/script.py").splitlines()[-1] == "pi is about 3.14"
        listed = json.loads(on_head("python -m duetto list --all --json"))
        assert sorted((job["name"], job["state"]) for job in listed) == [(f"pi-{n}", "succeeded") for n in range(4)]
    finally:
        on_head("python -m duetto down --cancel")
