"""A team's daily commands, by real accounts on two nodes, through a restart of the service."""

import csv
import json
import subprocess

import pytest

from tests.support.service import eventually
from tests.support.shared_cluster import SharedCluster

pytestmark = pytest.mark.timeout(900)

UNTIL = "until [ -e {} ]; do sleep 0.1; done"
WEBHOOK = "json://127.0.0.1:8080/team"
KEEP_MESSAGES = """
import http.server, json
class Keep(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        title = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["title"]
        print(title, file=open("messages", "a"), flush=True)
        self.send_response(200)
        self.end_headers()
with http.server.HTTPServer(("127.0.0.1", 8080), Keep) as server:
    open("messages", "a").close()
    server.serve_forever()
"""
GROWING = """
import os, pathlib, ray, time
ray.init()
pathlib.Path("ray-began").write_text(f"{len(ray.nodes())} nodes")
while not os.path.exists("restarted"):
    time.sleep(0.1)
print("the task ran in job", ray.get(ray.remote(num_gpus=1)(lambda: os.environ["DUETTO_JOB_ID"]).remote()))
"""
SWEEP = """
import hydra, os, pathlib, time
@hydra.main(version_base=None)
def train(config):
    pathlib.Path(f"lr-{config.lr}").write_text(os.environ["DUETTO_NODE"])
    while not os.path.exists("restarted"):
        time.sleep(0.1)
train()
"""
FETCH = "import urllib.request; print(urllib.request.urlopen('http://127.0.0.1:9001/ray-began').read().decode())"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, only_if_slow):
    with SharedCluster(tmp_path_factory.mktemp("sharing"), f"notifications.destinations.team.url={WEBHOOK}") as cluster:
        yield cluster


def wait_for_text(path, text):
    eventually(lambda: path.exists() and text in path.read_text())


def test_changes_hold_through_a_restart(cluster):
    home = cluster.home("alice")
    cluster.admin("rules", "set", "limits.default_time=1h", "limits.max_time=2-00", "quotas.bob.gpu_models.v100=1")
    cluster.admin("maintenance", "add", "fans", "--start", "3h", "--duration", "1h", "--nodes", "far")
    (home / "job.sh").write_text(
        "#!/bin/sh\ntrap 'echo warned' USR1; trap 'echo signalled' USR2; echo began $DUETTO_ATTEMPT\n"
        f"{UNTIL.format('go')}\nduetto submit --hold --name child true > child\n{UNTIL.format('stop')}\n"
    )
    options = ["--host", "far", "--output", "out-{id}", "--append", "--warn-signal", "USR1", "--warn-before", "30m"]
    job = cluster.submit("alice", *options, "--script", "job.sh")
    (home / "job.sh").unlink()
    output = home / f"out-{job}"
    wait_for_text(output, "began 1")
    cluster.run("alice", "update", job, "--time", "+1h")
    assert "maintenance" in cluster.run("alice", "update", job, "--time", "4h", status=2).stderr
    late = cluster.submit("bob", "--host", "far", "--time", "4h", "true")

    cluster.restart()
    assert "quota" in cluster.run("bob", "submit", "--gpus", "V100:2", "true", status=2).stderr
    assert "belongs to alice" in cluster.run("bob", "signal", "USR2", job, status=2).stderr
    assert json.loads(cluster.run("bob", "why", late, "--json").stdout)["code"] == "maintenance"
    assert cluster.status("alice", job)["time_limit"] == 7200
    cluster.run("alice", "signal", "USR2", job)
    wait_for_text(output, "signalled")
    (home / "go").touch()
    wait_for_text(home / "child", "\n")
    child = cluster.status("bob", int((home / "child").read_text()))
    assert (child["user"], child["submitted_by"]) == ("alice", job)

    assert "warned" not in output.read_text()
    cluster.run("alice", "update", job, "--time", "30m")  # The warning is now due, which shows that the node knows.
    wait_for_text(output, "warned")
    cluster.run("alice", "update", job, "--time", "1h")  # Otherwise the next run is warned before it can listen.
    cluster.run("alice", "requeue", job)
    wait_for_text(output, "began 2")
    (home / "stop").touch()
    ended = cluster.wait("alice", job)
    assert [attempt["outcome"] for attempt in ended["history"]] == ["requeued", "succeeded"]
    assert ended["cpu_seconds"] > 0 and ended["peak_memory"] > 0 and ended["gpu_utilization"] is None
    assert "of CPU time" in cluster.run("alice", "status", job).stdout

    cluster.admin("maintenance", "remove", "fans")
    assert cluster.wait("bob", late)["state"] == "succeeded"
    assert len(json.loads(cluster.run("alice", "cancel", "--name", "child", "--json").stdout)["ids"]) == 2
    cluster.admin("rules", "reset", "limits", "quotas")


def test_an_arrays_failed_tasks_run_again_and_are_charged(cluster):
    script = 'echo "task $DUETTO_ARRAY_INDEX"; [ "$DUETTO_ARRAY_INDEX" != 7 ] || [ "$MENDED" ]'
    array = cluster.submit("bob", "--array", "5-8", "--gpus", "1", "--exclude", "head", "--", "sh", "-c", script)
    assert cluster.wait("bob", array)["tasks"] == {"failed": 1, "succeeded": 3}
    again = int(cluster.run("bob", "rerun", array, "--failed", "--env", "MENDED=yes").stdout)
    assert cluster.wait("bob", again)["tasks"] == {"succeeded": 1}
    assert cluster.run("bob", "logs", f"{again}_7").stdout == "task 7\n"
    rows = csv.DictReader(cluster.admin("usage", "--by-month", "--csv").stdout.splitlines())
    assert sum(int(row["attempts"]) for row in rows if (row["user"], row["model"]) == ("bob", "v100")) == 5
    assert json.loads(cluster.admin("idle", "--json").stdout) == []


def test_ray_a_sweep_a_forwarded_port_and_notifications_go_on_through_a_restart(cluster):
    home, piped = cluster.home("bob"), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    webhook = cluster.popen("bob", ["python", "-c", KEEP_MESSAGES])
    eventually((home / "messages").exists)
    (home / "train.py").write_text(SWEEP)
    words = ["-m", "hydra/launcher=duetto", "+lr=1,2", "+hydra.launcher.hosts=far"]
    sweep = cluster.popen("bob", ["python", "train.py", *words], **piped)
    notify = ["--notify", "team", "--notify-on", "start", "--notify-on", "end"]
    growing = cluster.submit("bob", "--ray", "--nodes", 2, *notify, "--", "python", "-c", GROWING)
    server = cluster.submit("bob", "--host", "far", "--", "python", "-um", "http.server", 8001, "-b", "127.0.0.1")
    forward = cluster.popen("bob", ["duetto", "forward", server, "9001:8001"], **piped)
    assert any("Forwarding" in line for line in forward.stdout)
    for name, text in {"lr-1": "far", "lr-2": "far", "ray-began": "2 nodes", "messages": "started"}.items():
        wait_for_text(home / name, text)
    eventually(lambda: "Serving" in cluster.run("bob", "logs", server).stdout)

    cluster.restart()
    (home / "restarted").touch()
    assert cluster.head.run("bob", ["python", "-c", FETCH]).stdout == "2 nodes\n"
    cluster.run("bob", "cancel", server)
    for process in (sweep, forward):
        output, _ = process.communicate(timeout=240)
        assert process.returncode == 0, output
    ended, output = cluster.wait("bob", growing), cluster.run("bob", "logs", growing).stdout
    assert (ended["state"], ended["attempts"]) == ("succeeded", 1), output
    further = cluster.status("bob", output.partition("the task ran in job ")[2].split()[0])
    assert (further["user"], further["submitted_by"]) == ("bob", growing)
    wait_for_text(home / "messages", "succeeded")
    assert [line.split()[-1] for line in (home / "messages").read_text().splitlines()] == ["started", "succeeded"]
    webhook.kill()
    webhook.wait()


def test_a_resumable_job_goes_back_in_the_queue_at_its_limit(cluster):
    script = "[ $DUETTO_ATTEMPT != 1 ] || sleep 600"
    options = ["--host", "far", "--resumable", "--requeue-at-limit", "--time", "3s"]
    ended = cluster.wait("alice", cluster.submit("alice", *options, "--", "sh", "-c", script))
    assert (ended["state"], ended["attempts"]) == ("succeeded", 2)
