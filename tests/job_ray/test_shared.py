"""Jobs that use Ray under `run_as=submitter`, on two nodes in network namespaces."""

import json

import pytest

from tests.support.shared_cluster import SharedCluster

REPORT = """
import getpass, json, os, pwd, ray
ray.init()

@ray.remote(num_gpus=1)
class Holder:
    def where(self):
        return os.environ["DUETTO_NODE"], pwd.getpwuid(os.getuid()).pw_name, os.environ.get("RANK")

own = {name: ray.cluster_resources().get(name, 0) for name in ("CPU", "GPU")}
holders = [Holder.remote() for _ in range(2)]
report = {
    **own,
    "actors": sorted(ray.get([holder.where.remote() for holder in holders])),
    "address": os.environ["RAY_ADDRESS"],
    "token": open(os.environ["RAY_AUTH_TOKEN_PATH"]).read(),
    "home": os.environ["HOME"],
}
print("report", json.dumps(report))
"""


@pytest.fixture(scope="module")
def cluster(only_if_slow, tmp_path_factory):
    with SharedCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        (cluster.home("alice") / "project").mkdir()
        (cluster.home("alice") / "project/report.py").write_text(REPORT)
        yield cluster


def report_in(cluster, output):
    [line] = [line for line in output.splitlines() if line.startswith("report ")]
    report = json.loads(line.removeprefix("report "))
    assert report["token"] != (cluster.state["head"] / "ray-token").read_text()
    assert not report["address"].endswith(":6379")
    assert report["home"] == str(cluster.home("alice"))
    return report


def test_a_gang_is_one_cluster_and_its_command_runs_once(cluster):
    words = ["--ray", "--nodes", 2, "--cpus", 3, "--gpus", 1, "--wait", "--", "python", "project/report.py"]
    report = report_in(cluster, cluster.run("alice", "submit", *words).stdout)
    assert (report["CPU"], report["GPU"]) == (6, 2)
    assert report["actors"] == [["far", "alice", None], ["head", "alice", None]]


def test_ray_init_starts_a_cluster_that_the_processes_of_the_job_share(cluster):
    show = 'python -c \'import ray; print("address", ray.init(num_cpus=64)["gcs_address"])\' 2>&1 | cat'
    script = f"env | grep ^RAY_; {show}; python project/report.py"
    output = cluster.run("alice", "submit", "--cpus", 2, "--gpus", 2, "--wait", "--", "sh", "-c", script).stdout
    report = report_in(cluster, output)
    assert (report["CPU"], report["GPU"]) == (2, 2)
    assert f"address {report['address']}" in output
    assert "RAY_AUTH_TOKEN" not in output


def test_a_job_from_rays_client_gets_a_cluster_that_grows_on_another_node(cluster):
    env = {"RAY_API_SERVER_ADDRESS": cluster.http_address, "RAY_AUTH_MODE": "token"}
    env["RAY_AUTH_TOKEN"] = cluster.tokens["alice"]
    holder = cluster.submit("bob", "--host", "head", "--gpus", 1, "--", "sleep", 600)
    other = cluster.submit("bob", "--host", "far", "--gpus", 1, "--", "sleep", 600)
    output = cluster.shell("alice", "ray job submit --working-dir project -- python report.py", env=env).stdout
    cluster.run("bob", "cancel", holder, other)
    report = report_in(cluster, output)
    assert (report["CPU"], report["GPU"]) == (1, 0)
    assert report["actors"] == [["far", "alice", None], ["head", "alice", None]]


def test_a_further_job_gets_the_snapshot_of_the_first(cluster):
    script = """
        mkdir code; cd code; echo 'NAME = "as submitted"' > settings.py
        task='ray.remote(num_gpus=1)(lambda: __import__("settings").__file__)'
        duetto submit --ray --snapshot --wait -- python -c "import ray; print('from', ray.get($task.remote()))"
    """
    [line] = [line for line in cluster.shell("alice", script).stdout.splitlines() if line.startswith("from ")]
    assert line.endswith("/settings.py")
    assert str(cluster.home("alice") / "code") not in line
