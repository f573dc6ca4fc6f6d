"""A team's daily commands, by real accounts on two nodes, through a restart of the service."""

import csv
import json

import pytest

from tests.support.service import eventually
from tests.support.shared_cluster import SharedCluster

pytestmark = pytest.mark.timeout(900)

UNTIL = "until [ -e {} ]; do sleep 0.1; done"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, only_if_slow):
    with SharedCluster(tmp_path_factory.mktemp("sharing")) as cluster:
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
