"""Jobs that stop and resume: the scheduler's records, and then real processes under a real service."""

import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec import structs

from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.jobs import Outcome
from duetto.platform.core.rules import LIVE_RULES, Resume
from duetto.platform.launch.messages import ProgressReport
from duetto.platform.topology import DeviceGroup, Node
from tests.support.moving import Moving
from tests.support.service import Service, eventually

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples/resumable"
TOPOLOGY = """
nodes:
  - {name: slow, cpus: 4, devices: [{kind: gpu, model: t4, count: 2}]}
  - {name: fast, cpus: 4, devices: [{kind: gpu, model: a100, count: 2}]}
"""


@pytest.fixture
def moving(unstarted):
    unstarted.policy, unstarted.rules = Moving, structs.replace(LIVE_RULES, resume=Resume())
    unstarted.nodes.append(Node("two", devices=(DeviceGroup("gpu", "a100"),)))
    yield unstarted.start()
    unstarted.store.close()


def work(bench, job, seconds, done):
    bench.now += seconds
    bench.scheduler.progressed([ProgressReport(job, bench.launches[job].attempt, done)])


def test_reports_cost_no_write_and_give_the_expected_end(moving):
    job = moving.submit(gpus=1)
    before = moving.store.setting("commits")
    for step in range(1, 101):
        work(moving, job, 1, step / 400)
    moving.scheduler.flush()
    assert moving.store.setting("commits") == before
    assert (moving.status(job).progress, moving.status(job).expected_end) == (0.25, pytest.approx(moving.now + 300))


def test_the_last_report_is_kept_when_the_one_before_it_arrived_late(moving):
    job = moving.submit(gpus=1)
    work(moving, job, 10, 0.98)  # It spent 0.3 s on its way, which its age leaves out.
    moving.now += 0.01
    moving.scheduler.progressed([ProgressReport(job, 1, 1.0, age=0.25)])
    moving.finish(job, Outcome.SUCCEEDED)
    assert moving.status(job).progress == 1


def test_a_stop_outlives_a_crash_and_costs_neither_a_retry_nor_waiting_time(moving):
    job = moving.submit(gpus=1, resumable=True, stop_signal="USR1", grace=7, time_limit=100)
    work(moving, job, 30, 0.3)
    moving.scheduler.flush()
    reason = moving.status(job).history[0].reason
    with moving.stopped():
        pass
    assert {(stop.outcome, stop.signal, stop.grace) for stop in moving.stops} == {(Outcome.STOPPED, signal.SIGUSR1, 7)}
    assert reason and f"is being stopped: {reason}" in moving.call("why", pb.JobId(id=job)).message
    work(moving, job, 0, 0.3)
    moving.scheduler.hold(job, True)
    moving.finish(job, Outcome.STOPPED, 1)
    with moving.stopped():
        moving.now += 1000
    status = moving.status(job)
    assert (status.state, status.progress, status.stops, status.history[0].reason) == (pb.PENDING, 0.3, 1, reason)
    assert reason in moving.call("why", pb.JobId(id=job)).message
    moving.call("release", pb.JobIds(ids=[job]))
    with moving.stopped():  # The launch may not have arrived, so it is sent again.
        pass
    assert (moving.launches[job].attempt, moving.launches[job].limit) == (2, pytest.approx(70))


def test_a_job_that_must_be_killed_is_no_longer_stopped_and_says_why(moving):
    job = moving.submit(gpus=1, resumable=True)
    for reports in ([0.1, 0.3], [0.1, 0.6]):  # Its second run starts from the beginning again.
        for done in reports:
            work(moving, job, 10, done)
        moving.scheduler.flush()
        moving.finish(job, Outcome.STOPPED, 137, killed=True)
    with moving.stopped():
        pass
    work(moving, job, 10, 0.1)
    work(moving, job, 10, 0.9)
    moving.scheduler.flush()
    assert not moving.stops
    assert "grace period" in moving.status(job).not_stoppable


def test_learnt_speeds_outlive_a_restart(moving):
    job = moving.submit(command=["/bin/train", "--fast"], gpus=1, resumable=True)
    for seconds, done in ((10, 0.1), (20, 0.3)):
        work(moving, job, seconds, done)
    moving.scheduler.flush()
    moving.finish(job, Outcome.STOPPED)
    for seconds, done in ((5, 0.4), (5, 0.5)):
        work(moving, job, seconds, done)
    learnt = moving.scheduler.core.learnt_speeds()
    assert [row.speed for row in learnt] == [1, pytest.approx(0.5, rel=0.1)]
    moving.scheduler.save_learnt()
    moving.store.commit()
    with moving.stopped():
        pass
    assert [row.speed for row in moving.scheduler.core.learnt_speeds()] == pytest.approx([row.speed for row in learnt])
    assert list(moving.scheduler.program_names.values()) == ["train --fast"]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resuming")
    (folder / "topology.yaml").write_text(TOPOLOGY)
    words = [
        "--topology",
        folder / "topology.yaml",
        "--policy",
        "tests.support.moving.Moving",
        "rules.resume.min_run=0",
    ]
    with Service(folder, *words, env={"PYTHONPATH": str(ROOT)}) as service:
        yield service


@pytest.fixture
def client(service):
    with service.client() as client:
        yield client


@pytest.mark.parametrize(
    ("program", "stop_signal"),
    [
        (["sh", "count.sh", "50"], "TERM"),
        ([sys.executable, "train.py", "--steps", "2500"], "USR1"),
        ([sys.executable, "train_lightning.py", "--epochs", "60"], "USR1"),
    ],
    ids=["shell", "torch", "lightning"],
)
def test_an_example_that_is_moved_ends_as_an_undisturbed_run_does(client, tmp_path, program, stop_signal, request):
    if program[0] != "sh":
        request.getfixturevalue("only_if_slow")

    def command(checkpoint):
        return [program[0], EXAMPLES / program[1], tmp_path / checkpoint, *program[2:]]

    job = client.submit(command("moved"), gpus=1, resumable=True, stop_signal=stop_signal, grace=60, cwd=tmp_path)
    undisturbed = subprocess.run(command("undisturbed"), capture_output=True, check=True, cwd=tmp_path).stdout
    client.wait(job)
    status = client.status(job)
    assert (status.state, status.progress) == ("succeeded", 1), client.logs(job)
    assert status.stops >= 1 and {attempt.allocation[0].node for attempt in status.history} == {"slow", "fast"}
    assert [attempt.exit_code for attempt in status.history] == [0] * status.attempts
    assert b" sum to " in undisturbed and undisturbed.splitlines()[-1] in client.logs(job).splitlines()


def test_speeds_are_learnt_shown_and_exported(service, client, tmp_path):
    (tmp_path / "steps.py").write_text(
        "import os, pathlib, time\n"
        "from duetto.job import progress, should_stop\n"
        "saved = pathlib.Path('saved')\n"
        "done = int(saved.read_text()) if saved.exists() else 0\n"
        "while done < 30 and not should_stop():\n"
        "    time.sleep({'slow': 0.24, 'fast': 0.12}[os.environ['DUETTO_NODE']])\n"
        "    progress(done := done + 1, 30)\n"
        "saved.write_text(str(done))\n"
    )
    job = int(service.run("submit", "--resumable", "--gpus", "1", sys.executable, "steps.py", cwd=tmp_path).stdout)
    eventually(lambda: client.status(job).expected_end)
    client.wait(job)
    status = client.status(job)
    shown = service.run("status", job).stdout
    assert "100%" in shown and all(attempt.reason in shown for attempt in status.history) and status.history[0].reason
    learnt = [row for row in json.loads(service.run("speeds", "--json").stdout) if "steps.py" in row["command"]]
    assert [(row["model"], row["speed"]) for row in learnt] == [("a100", 1), ("t4", pytest.approx(0.5, abs=0.2))]
    assert "steps.py" in service.run("speeds").stdout
    with service.client(client.create_token("bob")["secret"]) as other:
        assert other.speeds() == []

    trace, nodes = tmp_path / "history.csv", tmp_path / "nodes.yaml"
    service.run("export", trace, "--topology", nodes)
    with trace.open(newline="") as file:
        (row,) = [row for row in csv.DictReader(file) if row["id"] == str(job)]
    assert row["runs"].count("|") == status.stops and "@t4" in row["runs"] and "@a100" in row["runs"]
    assert float(row["true_speed.t4"]) / float(row["true_speed.a100"]) == pytest.approx(learnt[1]["speed"], rel=0.01)
    assert float(row["restart"]) >= 0 and float(row["reports"]) > 0
    assert not json.loads(service.run("simulate", trace, "-t", nodes, "-p", "planner", "--json").stdout)["skipped"]


def test_a_job_that_reported_all_its_work_is_not_run_again(client, tmp_path):
    script = """trap 'echo 9 9 >"$DUETTO_PROGRESS"; exit 0' TERM; echo 4 9 >"$DUETTO_PROGRESS"; sleep 600 & wait"""
    (job,) = client.wait(client.submit(["sh", "-c", script], gpus=1, resumable=True))
    assert (job.state, job.attempts, job.stops) == ("succeeded", 1, 0)


def test_a_gang_stops_and_resumes_as_one_for_a_higher_priority(client, tmp_path):
    script = "[ $DUETTO_ATTEMPT = 2 ] && exit; trap 'touch saved-$RANK; exit 1' USR2; touch $RANK; sleep 600 & wait"
    options = {"resumable": True, "preemptible": True, "stop_signal": "USR2"}
    gang = client.submit(["sh", "-c", script], nodes=2, gpus=2, cwd=tmp_path, **options)
    eventually(lambda: (tmp_path / "0").exists() and (tmp_path / "1").exists())
    urgent = client.submit(["test", "-e", "saved-0", "-a", "-e", "saved-1"], gpus=1, priority=1, cwd=tmp_path)
    assert [(job.state, job.stops) for job in client.wait([urgent, gang])] == [("succeeded", 0), ("succeeded", 1)]
