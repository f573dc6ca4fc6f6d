"""Two accounts on two nodes: what keeps users apart, and their daily commands."""

import csv
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.service import eventually
from tests.support.shared_cluster import SERVICE_ACCOUNT, SharedCluster

FORBIDDEN_ACTIONS = Path(__file__).with_name("forbidden_actions.py")
NODES = ("head", "far")
CHECK = """#!/bin/sh
broken="$(dirname "$0")/broken-$DUETTO_CHECK-$DUETTO_NODE"
[ ! -e "$broken" ] || { cat "$broken"; exit 1; }
"""

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, only_if_slow):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "check").write_text(CHECK)
    (folder / "check").chmod(0o755)
    checks = [f"node.check_{when}=['{folder / 'check'}']" for when in ("before", "after")]
    with SharedCluster(folder, *checks, tls=True) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def bobs_job(cluster):
    """It runs on both nodes, and notes its process id and private folder on each."""
    script = 'echo secret; echo 1 2 >"$DUETTO_PROGRESS"; echo $$ $PPID "$DUETTO_JOB_DIR" >$DUETTO_NODE; exec sleep 1d'
    job = cluster.submit("bob", "--nodes", 2, "--", "sh", "-c", script, env={"API_KEY": "secret"})
    cluster.shell("bob", "mkdir code; cd code; echo secret >file; duetto submit --snapshot --host far --wait -- true")
    yield job, {node: noted(cluster.home("bob") / node).split() for node in NODES}
    cluster.run("bob", "cancel", job)


def noted(path):
    return eventually(lambda: path.exists() and path.read_text().endswith("\n") and path.read_text())


def output_of(cluster, user, *words, state="succeeded"):
    job = cluster.submit(user, *words)
    status, log = cluster.wait(user, job), cluster.run(user, "logs", job).stdout
    assert status["state"] == state, (status["reason"], log)
    return log


def listeners(host):
    """The TCP addresses and socket files on which the machine's processes listen, with their owners."""
    rows = [line.split() for line in host.run("root", ["ss", "-Hlnp", "-A", "inet,unix"]).stdout.splitlines()]
    assert {row[0] for row in rows} <= {"tcp", "u_str", "u_seq"}
    ports = {int(row[4].rpartition(":")[2]) for row in rows if row[0] == "tcp"}
    return ports, {row[4] for row in rows if row[0] != "tcp"}


@pytest.mark.parametrize("node", NODES)
def test_a_job_can_do_nothing_that_belongs_to_the_service_or_another_user(cluster, bobs_job, node):
    job, noted_by_bob = bobs_job
    host, state, head_state = getattr(cluster, node), cluster.state[node], cluster.state["head"]
    pid, supervisor, folder = int(noted_by_bob[node][0]), int(noted_by_bob[node][1]), noted_by_bob[node][2]
    service = (cluster.service if node == "head" else cluster.joined).pid
    (log,) = eventually(lambda: list(state.glob(f"nodes/*/logs/0/{job}.1.*")))
    upload = next(state.glob("uploads/*/*.zip" if node == "head" else "nodes/*/uploads/*.zip"))
    (worker,) = (process.pid for process in host.processes() if "ray::Worker" in " ".join(process.cmdline()))
    (launcher,) = (process.pid for process in host.processes() if 0 in process.uids())
    ports, sockets = listeners(host)
    assert all(path.startswith("/") for path in sockets)  # An abstract socket would have no permissions.
    sockets = [path for path in sockets if not path.startswith("/proc/")]
    sockets += [str(path) for path in [*state.glob("launcher-*")]]
    ray_ports = ports - {7470, 7471}
    assert len(ray_ports) >= 4 and len(sockets) >= 3

    allowed = {
        SERVICE_ACCOUNT: {
            "the store": ["read", str(head_state / "queue.db")],
            "the store, to change it": ["write", str(head_state / "queue.db")],
            "the administrator's token": ["read", str(head_state / "token")],
            "Ray's token": ["read", str(head_state / "ray-token")],
            "the TLS key": ["read", str(cluster.folder / "key.pem")],
            "another's log": ["read", str(log)],
            "the copies of logs": ["read", str(head_state / "output-copies.db")],
            "another's upload": ["read", str(upload)],
            "the worker's environment": ["read", f"/proc/{worker}/environ"],
            "the service": ["send_signal", service],
            "the worker": ["send_signal", worker],
            "another's supervisor": ["send_signal", supervisor],
            "the service's account": ["take_account", cluster.uids[SERVICE_ACCOUNT]],
            **{path: ["connect", path] for path in sockets},
            **{f"port {p}": ["call_ray", [f"{host.address}:{p}", str(head_state / "ray-token")]] for p in ray_ports},
        },
        "bob": {
            "another's environment": ["read", f"/proc/{pid}/environ"],
            "another's private folder": ["read", f"{folder}/.progress"],
            "another's progress": ["write", f"{folder}/.progress"],
            "another's home": ["read", str(cluster.home("bob") / node)],
            "another's job": ["send_signal", pid],
        },
        "root": {
            "the launcher": ["send_signal", launcher],
            "a supervisor's environment": ["read", f"/proc/{supervisor}/environ"],
            "root's account": ["take_account", 0],
        },
    }
    for user, attempts in allowed.items():
        worked = json.loads(host.run(user, [sys.executable, FORBIDDEN_ACTIONS, json.dumps(attempts)]).stdout)
        assert [name for name in attempts if not worked[name]] == [], user

    attempts = {name: what for attempts in allowed.values() for name, what in attempts.items()}
    attempts["its own supervisor"] = ["send_signal", 0]
    log = output_of(cluster, "alice", "--host", node, "--", sys.executable, FORBIDDEN_ACTIONS, json.dumps(attempts))
    assert json.loads(log.splitlines()[-1]) == {name: [] if name.startswith("port") else False for name in attempts}


def test_a_job_has_its_users_account_and_groups_on_every_node(cluster):
    cluster.hosts.add_account("dana")
    for host in cluster.hosts:
        host.shell("root", "usermod -aG bob dana")
    cluster.add_token("dana")
    script = "grep -E '^(Uid|Groups|CapPrm)' /proc/self/status >/dev/stdout; env | grep -c ^RAY_AUTH_TOKEN; true"
    job = cluster.submit("dana", "--nodes", 2, "--output", "{node}", "--", "sh", "-c", script)
    assert cluster.wait("dana", job)["state"] == "succeeded"
    for node in NODES:
        output = cluster.home("dana") / node
        uid = str(output.stat().st_uid)
        assert uid == cluster.head.run("dana", ["id", "-u"]).stdout.strip()
        groups = [str(cluster.uids["bob"]), uid]
        assert output.read_text().split() == ["Uid:", *[uid] * 4, "Groups:", *groups, "CapPrm:", "0" * 16, "0"]


def test_no_job_runs_as_root_the_service_or_a_user_without_an_account(cluster):
    cluster.hosts.add_account("carol", [cluster.head])
    cluster.shell("root", "useradd -l -M -o -u 0 toor", on="far")
    code = """
import json, duetto
admin = duetto.Client()
for user, node in [("carol", "head"), *((user, "far") for user in ("carol", "root", "toor", "duetto-service"))]:
    client = duetto.Client(token=admin.create_token(user)["secret"])
    (job,) = client.wait(client.submit(["true"], hosts=node, cwd="/"))
    print(job.state, job.reason)
"""
    refused = "failed no job may run as this user on node far: "
    assert cluster.shell("root", f"python -c {shlex.quote(code)}").stdout.splitlines() == [
        "succeeded ",
        refused + "carol has no account",
        refused + "root is the superuser",
        refused + "toor is the superuser",
        refused + "duetto-service is the service's own account",
    ]


def test_no_path_or_link_leads_a_job_to_anothers_files(cluster, bobs_job):
    token, bobs = cluster.state["head"] / "token", cluster.home("bob") / "far"
    before = token.read_bytes(), bobs.read_bytes()
    code = """
import json, os, sys, duetto
client, token, bobs, progress = duetto.Client(), *sys.argv[1:]
os.symlink(token, "link")
tries = [{"output": "link"}, {"error": bobs}, {"input": "link"}, {"cwd": os.path.dirname(bobs)}, {"output": "own"}]
jobs = [client.submit(["cat"], **options) for options in tries] + [client.submit(["./link"])]
jobs.append(client.submit(["sh", "-c", 'ln -s "$0" "$DUETTO_PROGRESS"', progress], hosts="far"))
print(json.dumps([(job.reason.rpartition(": ")[2], job.progress) for job in client.wait(jobs)]))
"""
    words = [sys.executable, "-c", code, token, bobs, f"{bobs_job[1]['far'][2]}/.progress"]
    results = json.loads(cluster.head.run("alice", words, env=cluster.environment("alice")).stdout)
    denied, allowed = ["Permission denied", None], ["", None]
    assert results == [denied, denied, denied, denied, allowed, denied, allowed]
    assert (token.read_bytes(), bobs.read_bytes()) == before
    assert cluster.status("bob", bobs_job[0])["progress"] == 0.5


def test_a_job_calls_the_service_as_its_owner_and_only_while_it_runs(cluster, bobs_job):
    job = bobs_job[0]
    others = [f"logs {job}", f"cancel {job}", f"exec {job} -- true", "token create alice --admin", "drain far"]
    script = (
        "".join(f"duetto {words} 2>&1 | tail -1; " for words in others) + "duetto submit -- true; echo $DUETTO_TOKEN"
    )
    # The job must find the service and its certificate by itself.
    unset = "unset DUETTO_ADDRESS DUETTO_TOKEN DUETTO_TLS_CA"
    login = f"echo $DUETTO_TOKEN | duetto login $DUETTO_ADDRESS --tls-ca $DUETTO_TLS_CA; {unset}"
    submitted = cluster.shell("alice", f"{login}; duetto submit --wait --host far -- sh -c '{script}'; duetto logout")
    *refusals, child, token = submitted.stdout.splitlines()
    assert ["belongs to bob" in line for line in refusals] == [True, True, True, False, False]
    assert all("administrator" in line for line in refusals[3:])
    assert cluster.wait("alice", child)["user"] == "alice"
    assert token != cluster.tokens["alice"]
    assert "token" in cluster.run("alice", "list", env={"DUETTO_TOKEN": token}, status=2).stderr
    assert cluster.run("bob", "logs", job).stdout == "secret\n"


def test_a_node_that_fails_its_check_is_drained_and_the_job_runs_elsewhere(cluster):
    def node(name):
        return next(node for node in json.loads(cluster.admin("nodes", "--json").stdout) if node["name"] == name)

    (cluster.folder / "broken-before-far").write_text("GPU 1 has fallen off the bus\n")
    (cluster.folder / "broken-after-head").write_text("the disk is full\n")
    try:
        cluster.admin("drain", "head")
        job = cluster.submit("alice", "--", "hostname")
        eventually(lambda: "GPU 1 has fallen off the bus" in node("far")["reason"])
        assert node("far")["state"] != "up"
        cluster.admin("resume", "head")
        assert cluster.wait("alice", job)["state"] == "succeeded"
        assert cluster.run("alice", "logs", job).stdout == "head\n"
        assert f"the check after job {job} failed: the disk is full" in node("head")["reason"]
    finally:
        for path in cluster.folder.glob("broken-*"):
            path.unlink()
        cluster.admin("resume", "head", "far")


def test_the_daily_commands_work_across_both_nodes_and_a_restart(cluster):
    def alice(*words, **options):
        return cluster.run("alice", *words, **options).stdout

    def states(*jobs):
        listed = {job["id"]: job["state"] for job in json.loads(alice("list", "--all", "--json"))}
        return [listed[job] for job in jobs]

    home = cluster.home("alice")
    # This directory exists only on the head.
    cluster.shell("alice", "mkdir /tmp/code; cd /tmp/code; echo first >version; touch big; echo big >.gitignore")
    show = ["sh", "-c", "whoami; hostname; cat version; ls"]
    snapshot = cluster.submit("alice", "--snapshot", "--hold", "--host", "head", "--", *show, cwd="/tmp/code")
    wait = "echo >started-$DUETTO_NODE; until [ -e go ]; do sleep 0.1; done"
    gang = cluster.submit("alice", "--nodes", 2, "--gpus", 1, "--time", "1h", "--", "sh", "-c", wait)
    flaky = ["sh", "-c", "[ $DUETTO_ARRAY_INDEX = 0 -o -e go ] && echo $DUETTO_ARRAY_INDEX >>tasks"]
    array = cluster.submit("alice", "--array", "0-1", "--", *flaky)
    noted(home / "started-head"), noted(home / "started-far")
    assert cluster.wait("alice", array)["state"] == "failed"
    alice("update", gang, "--time", "2h")
    alice("update", snapshot, "--host", "far")
    cluster.admin("rules", "set", "limits.max_time=1d")
    cluster.admin("maintenance", "add", "firmware", "--start", "3h", "--duration", "1h", "--nodes", "far")
    overlapping = cluster.submit("alice", "--name", "long", "--host", "far", "--time", "5h", "--", "true")
    echo = [sys.executable, "-m", "duetto", "run", "--host", "far", "--time", "1h", "--", "sh", "-c", "cat; exit 3"]
    with cluster.popen("alice", echo, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as session:
        session.stdin.write(b"before\n")
        assert session.stdout.readline() == b"before\n"
        cluster.restart()
        assert (session.communicate(b"after\n", timeout=240)[0], session.returncode) == (b"after\n", 3)

    where = ["sh", "-c", "whoami; hostname; echo $DUETTO_JOB_ID"]
    assert alice("exec", gang, "--node", "far", "--", *where).split() == ["alice", "far", str(gang)]
    assert "max_time" in cluster.run("alice", "update", gang, "--time", "2d", status=2).stderr
    assert "firmware" in alice("why", overlapping)
    cluster.run("bob", "cancel", "--user", "alice", status=2)
    alice("cancel", "--name", "long", "--state", "pending")
    assert states(gang, overlapping) == ["running", "cancelled"]
    cluster.admin("maintenance", "remove", "firmware")

    (home / "go").touch()
    status = cluster.wait("alice", gang)
    assert (status["state"], status["attempts"], status["time_limit"]) == ("succeeded", 1, 7200)
    assert status["cpu_seconds"] > 0 and status["peak_memory"] > 0
    alice("wait", alice("rerun", array, "--failed").strip())
    assert (home / "tasks").read_text() == "0\n1\n"

    cluster.shell("alice", "echo second >/tmp/code/version")
    alice("release", snapshot)
    assert cluster.wait("alice", snapshot)["state"] == "succeeded"
    assert alice("logs", snapshot).split()[:4] == ["alice", "far", "first", "version"]

    count = "import ray; ray.init(); print(len(ray.nodes()), ray.cluster_resources()['GPU'])"
    assert "2 2.0" in alice("submit", "--ray", "--nodes", 2, "--gpus", 1, "--wait", "--", "python", "-c", count)
    usage = list(csv.DictReader(alice("usage", "--user", "alice", "--by-month", "--csv").splitlines()))
    assert sum(float(row["device_hours"]) for row in usage if row["model"] == "v100") > 0
