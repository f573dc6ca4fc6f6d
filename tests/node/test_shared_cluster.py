"""Two accounts on two nodes: what keeps users apart, and their daily commands."""

import json
import socket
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
